"""Evaluates expressions, runs statements and calls functions, each by issuing its ops."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tapewire.executor.ops.notation import Operand
from tapewire.frontends.formula import foreign, habits, syntax
from tapewire.frontends.formula.flow import Later
from tapewire.frontends.formula.lowering import indexing, selections
from tapewire.frontends.formula.lowering.branches import branch, choose, unless
from tapewire.frontends.formula.lowering.builtins import BUILTINS, as_called
from tapewire.frontends.formula.lowering.comprehensions import REDUCTIONS, comprehension, reduced
from tapewire.frontends.formula.lowering.host import Host
from tapewire.frontends.formula.lowering.iteration import items_of
from tapewire.frontends.formula.lowering.loops import run_loop
from tapewire.frontends.formula.lowering.signatures import bind_arguments, bind_parameters, split
from tapewire.frontends.formula.lowering.state import LEAVING, RESULT, SKIPPING, Frame, State
from tapewire.frontends.formula.lowering.values import ABSENT, FunctionValue, Partial, Sizes, describe, stacked_shape
from tapewire.frontends.formula.syntax import Block, Program, SyntaxNode, normal, with_remedy
from tapewire.library.functions import FUNCTIONS
from tapewire.wire.errors import (
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    TapewireError,
    shown,
)
from tapewire.wire.limits import FIXED
from tapewire.wire.pauses import pause


class Evaluation(State):
    """One evaluation of a formula. A `def` is evaluated anew at each call, so stable forms reach through it."""

    def __init__(self, program: Program, host: Host, names: Mapping[str, Any]) -> None:
        super().__init__(program, host, names)
        self._steps_left = len(program.text) + FIXED.max_formula_steps
        # The functions that are being called, each with those among its arguments.
        self._calls: list[tuple[Any, ...]] = []
        self._outside: dict[str, FunctionValue] = {}

    def results(self, reported: Collection[str]) -> list[Any]:
        """The formula's values, and then those of these names."""
        *statements, last = block = self.program.statements
        self.frame.closed_over = self.flows.of_block(block).closed_over if statements else ()
        self.run(statements, Later([last], 0, None, reported))
        value = self.evaluate(last)
        try:
            values = [*(value if type(value) is tuple else [value]), *map(self._read, reported)]
            return [self.arithmetic.tensor(x) for x in values]
        except TapewireError as error:
            raise self.program.locate(last, error) from None

    def step(self) -> None:
        pause()
        self._steps_left -= 1
        if self._steps_left < 0:
            raise ResourceExhaustedError(
                f"its functions are called past {FIXED.named('max_formula_steps')}; write a loop, which is traced once."
            )

    def evaluate(self, node: SyntaxNode) -> Any:
        stack, pending = list[Any](), [(node, False)]
        try:
            while pending:
                node, opened = pending.pop()
                if not opened and node.operands and not self._reduces(node):
                    pending += [(node, True), *((operand, False) for operand in reversed(node.operands))]
                    continue
                self.step()
                operands = [stack.pop() for _ in node.operands][::-1] if opened else []
                self.host.node = node
                stack.append(self.host.observe(node, self._value(node, operands), operands))
        except TapewireError as error:
            raise self._located(node, error) from None
        return stack[0]

    def _located(self, node: SyntaxNode, error: TapewireError) -> TapewireError:
        if "column" not in error.fields:
            return self.program.locate(node, with_remedy(error, habits.for_failure(node)))
        if isinstance(node, syntax.Call | syntax.Apply) and not self._calls and "\n" in self.program.text:
            return with_remedy(error, f"this is within the call at {self.program.place(node)}")
        return error

    def _reduces(self, node: SyntaxNode) -> bool:
        if not isinstance(node, syntax.Call) or node.name not in REDUCTIONS or node.keywords:
            return False
        is_alone = len(node.operands) == 1 and isinstance(node.operands[0], syntax.Comprehension)
        return is_alone and not isinstance(self.frame.find(node.name), FunctionValue)

    def _value(self, node: SyntaxNode, operands: list[Any]) -> Any:
        match node:
            case syntax.Constant():
                return node.value
            case syntax.Name():
                return self._read(node.name)
            case syntax.Operation(symbol="not"):
                return self.arithmetic.negation(operands[0])
            case syntax.Operation():
                return selections.operate(self, node.symbol, *operands)
            case syntax.Compare():
                return selections.compare(self, node.symbols, operands)
            case syntax.Elements():
                return self.arithmetic.measured(node.kind(operands))
            case syntax.Index():
                return indexing.read(self, operands[0], _items(node, operands[1:]))
            case syntax.Call(operands=[syntax.Comprehension() as inner]) if not operands:
                return reduced(self, node.name, inner)
            case syntax.Call():
                if habits.is_extreme_of_two(node) and isinstance(operands[1], Operand):
                    raise InvalidArgumentError(f"the second argument of {node.name} is an axis.")
                return self._function(node).call(*split(operands, node.keywords))
            case syntax.Apply():
                if not isinstance(operands[0], FunctionValue):
                    raise InvalidArgumentError(f"{describe(operands[0])} cannot be called; write * to multiply.")
                return operands[0].call(*split(operands[1:], node.keywords))
            case syntax.Attribute():
                return self._attribute(operands[0], node.name)
            case syntax.Choice():
                then, otherwise = (
                    (lambda: operands[0]) if side is None else functools.partial(self.evaluate, side)
                    for side in (node.then, node.otherwise)
                )
                return choose(self, self.arithmetic.truth(operands[0]), then, otherwise)
            case syntax.Function():
                return FunctionValue(node.name, functools.partial(self._call, node, self.frame, operands))
            case syntax.Comprehension():
                return comprehension(self, node)
        return slice(*operands)

    def _attribute(self, value: Any, name: str) -> Any:
        if name in ("T", "real", "imag"):
            return self.arithmetic.call("transpose" if name == "T" else name, [value], {})
        x = self.arithmetic.tensor(value)
        return Sizes(x._spec.shape) if name == "shape" and not x._spec.uneven else x.ndim if name == "ndim" else x.size

    def _read(self, name: str) -> Any:
        value = self.frame.find(name)
        if isinstance(value, Partial):
            remedy = "give it one before the branch or the loop that assigns it"
            self.host.require(value.is_set, f"{shown(name)} has no value on the path that was taken; {remedy}.")
            return value.value
        if value is ABSENT and (value := self._from_outside(name)) is None:
            raise NotFoundError(f"the name {shown(name)} has no value here; assign it before this, on every path.")
        return value

    def _function(self, node: syntax.Call) -> FunctionValue:
        """A tensor cannot be called, so an input `gamma` leaves `gamma(x)` as it is."""
        value = self.frame.find(node.name)
        if isinstance(value.value if isinstance(value, Partial) else value, FunctionValue):
            return self._read(node.name)  # type: ignore[no-any-return]
        if (found := self._from_outside(normal(node.name))) is None:
            raise foreign.no_function(node.name, value is not ABSENT, [*FUNCTIONS, *BUILTINS, *self.host.functions])
        return found

    def _from_outside(self, name: str) -> FunctionValue | None:
        if name not in self._outside:
            call: Callable[..., Any]
            if name in self.host.functions:
                call = self._call_in_context
            elif name in BUILTINS or name in FUNCTIONS:
                call = self._call_builtin if name in BUILTINS else functools.partial(selections.call, self)
            else:
                return None
            self._outside[name] = FunctionValue(name, functools.partial(call, name))
        return self._outside[name]

    def _call_in_context(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if keywords:
            raise InvalidArgumentError(f"{name} takes its arguments by position, without names.")
        results = self.host.call(name, [self.arithmetic.data(x) for x in arguments])
        return results[0] if len(results) == 1 else tuple(results)

    def _call_builtin(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        bound = bind_arguments(name, as_called(name), arguments, keywords)
        return BUILTINS[name](self, *bound.args, **bound.kwargs)

    def _call(
        self,
        function: syntax.Function,
        outer: Frame,
        defaults: Sequence[Any],
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> Any:
        names = bind_parameters(function, defaults, arguments, keywords)
        # `twice(lambda u: twice(f, u), x)` is no recursion, as it ends.
        call = (function, outer, *(x for x in names.values() if isinstance(x, FunctionValue)))
        if call in self._calls:
            raise InvalidArgumentError(f"{function.name} calls itself, and recursion is refused; write a loop.")
        if len(self._calls) >= FIXED.max_call_depth:
            raise InvalidArgumentError(f"calls nest deeper than {FIXED.named('max_call_depth')}; is it recursion?")
        node, frame = self.host.node, Frame(names, outer, self.flows.of_block(function.body).closed_over)
        self._calls.append(call)
        try:
            with self.within(frame):
                self.run(function.body, Later())
        finally:
            self._calls.pop()
            self.host.node = node
        result, why = frame.own(RESULT), f"{function.name} ends without a value; write `return` on every path."
        if result is ABSENT:
            raise InvalidArgumentError(why)
        if isinstance(result, Partial):
            self.host.require(result.is_set, why)
        return result.value if isinstance(result, Partial) else result

    def run(self, block: Block, later: Later) -> None:
        """After a jump that only some paths take, the rest of the block is a branch."""
        for i, statement in enumerate(block):
            self.step()
            after = later.rest_of(block, i + 1)
            try:
                if self._statement(statement, after) or (skipping := self.frame.own(SKIPPING)) is True:
                    return
                if skipping is not False and i + 1 < len(block):
                    rest = functools.partial(self.run, block[i + 1 :], later)
                    return unless(self, SKIPPING, rest, lambda name: self.is_live(name, later))
            except TapewireError as error:
                raise self.program.locate(statement, error) from None

    def _statement(self, node: SyntaxNode, after: Later) -> bool:
        """True if it has run the rest of its block too."""
        match node:
            case syntax.Assignment():
                value = self.host.observe(node, self.evaluate(node.operands[0]), ())
                for target in node.targets:
                    self.assign(target, value, node)
            case syntax.Jump(word="return"):
                value = self.host.observe(node, self.evaluate(node.operands[0]), ())
                self.frame.update({SKIPPING: True, LEAVING: True, RESULT: value})
            case syntax.Jump():
                self.frame.update({SKIPPING: True, LEAVING: node.word == "break"})
            case syntax.If() | syntax.Loop():
                return self._compound(node, after)
        return False

    def _compound(self, node: syntax.If | syntax.Loop, after: Later) -> bool:
        flow, frame, takes_rest = self.flows.of(node), self.frame, False
        # A function that updates a name from outside starts from its value there.
        frame.update({x: frame.find(x) for x in flow.writes if x in flow.reads and frame.own(x) is ABSENT})
        if isinstance(node, syntax.If):
            takes_rest = self._if(node, after)
        else:
            run_loop(self, node, after)
        for name in [*flow.writes, RESULT]:
            frame.update({name: self.host.observe(node, frame.own(name), ())})
        return takes_rest

    def _if(self, node: syntax.If, after: Later) -> bool:
        """If one side always jumps, the rest of the block goes on the other."""
        truth, blocks = self.arithmetic.truth(self.evaluate(node.operands[0])), [node.then, node.otherwise]
        jumps = [self.flows.of_block(block).always_jumps for block in blocks]
        if takes_rest := any(jumps) and not isinstance(truth, bool):
            rest, after = after.block[after.start :], after.outer or Later()
            blocks = [block if jumping else [*block, *rest] for block, jumping in zip(blocks, jumps, strict=True)]
        then, otherwise = (functools.partial(self.run, block, after) for block in blocks)
        branch(self, truth, then, otherwise, lambda name: self.is_live(name, after))
        return takes_rest

    def assign(self, target: SyntaxNode, value: Any, statement: syntax.Assignment | None = None) -> None:
        symbol = statement.symbol if statement else ""
        if isinstance(target, syntax.Elements):
            for part, item in zip(target.operands, self._unpacked(value, len(target.operands)), strict=True):
                self.assign(part, item)
            return
        chain: list[Sequence[Any]] = []
        while isinstance(named := target, syntax.Index):
            chain.insert(0, _items(named, [self.evaluate(x) for x in named.operands[1:]]))
            target = named.operands[0]
        assert isinstance(named, syntax.Name)
        if chain or symbol:
            old = self.evaluate(named)
            self.host.node = statement.targets[0] if statement else named
            value = self._updated(old, chain, value, symbol)
            value = self.host.observe(statement, value, [old]) if statement else value
        self.frame.update({named.name: value})

    def _updated(self, old: Any, chain: Sequence[Sequence[Any]], value: Any, symbol: str) -> Any:
        if not chain:
            return selections.operate(self, symbol, old, value)
        first, *later = chain
        if not later:
            return indexing.written(self, old, first, value, symbol)
        if stacked_shape(old) is not None and all(stacked_shape(item) == () for item in first):
            return self._updated(old, [[*first, *later[0]], *later[1:]], value, symbol)  # x[i][j] is x[i, j]
        part = self._updated(indexing.read(self, old, first), later, value, symbol)
        return indexing.written(self, old, first, part, "")

    def _unpacked(self, value: Any, count: int) -> list[Any]:
        if stacked_shape(value) == () or isinstance(value, FunctionValue | str | None):
            raise InvalidArgumentError(f"{describe(value)} cannot be unpacked into {count} names.")
        items = items_of(self, value)
        if items.fixed_count() != count:
            raise InvalidArgumentError(f"{items.count} values cannot be unpacked into {count} names.")
        return [items.at(i) for i in range(count)]


def _items(node: syntax.Index, values: Sequence[Any]) -> Sequence[Any]:
    is_whole = isinstance(values[0], tuple) and not node.has_comma
    return values[0] if is_whole else values
