"""A parsed formula: what it takes from outside, and its value."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tapewire.frontends.formula import foreign, habits, syntax
from tapewire.frontends.formula.flow import Flows, unbound
from tapewire.frontends.formula.lowering.builtins import BUILTINS, HIGHER_ORDER, as_called
from tapewire.frontends.formula.lowering.evaluation import Evaluation
from tapewire.frontends.formula.lowering.host import Host
from tapewire.frontends.formula.lowering.signatures import bind_arguments, split
from tapewire.frontends.formula.parsing.statements import parse
from tapewire.frontends.formula.syntax import CONSTANTS, SYMBOLS, normal
from tapewire.library.functions import FUNCTIONS
from tapewire.wire.errors import InvalidArgumentError, NotFoundError, TapewireError, shown, suggestion
from tapewire.wire.pauses import paced

# A context's function of one of these names has never been what a formula calls. Any other wins over a built-in.
_FIRST_FUNCTIONS = frozenset(
    "abs acos all any arccos arcsin arctan arctan2 argmax argmin asin atan atan2 ceil clip concatenate cos cosh cumsum "  # noqa: SIM905
    "digamma elu erf erfc exp expm1 floor isfinite isinf isnan lgamma log log1p log_softmax logsumexp matmul max "
    "maximum mean min minimum power prod relu reshape round rsqrt sigmoid sign sin sinh softmax softplus sqrt square "
    "stack stop_gradient sum tan tanh transpose where xlogy".split()
)
_NOT_PLAIN = (syntax.If, syntax.Loop, syntax.Function, syntax.Choice, syntax.Comprehension, syntax.Apply)


def is_builtin(name: str) -> bool:
    return name in FUNCTIONS or name in BUILTINS


class Formula:
    """`given` are the names that its caller will have values for, and `functions` those of a context's functions."""

    def __init__(self, text: str, given: Collection[str] = (), functions: Collection[str] = ()) -> None:
        self.given = given
        self._functions = {name for name in functions if name not in _FIRST_FUNCTIONS}
        self.program = parse(text, given, self._functions)
        flows = Flows()
        try:
            self._unbound = list(unbound(self.program.statements, flows))
            # The names that its statements assign, in order.
            self.assigned = list(flows.of_block(self.program.statements[:-1]).writes)
        except RecursionError:
            raise _too_deep() from None
        self._calls: list[syntax.Call] = []
        # Whether it is only assignments to names and expressions without branches, so that its ops are one list.
        self.is_plain = True
        # The names that stand for its own functions, and the uses of names that cannot.
        self._own_functions, self._computed_with = set[str](), set[syntax.SyntaxNode]()
        for node in self.program.nodes():
            self._survey(node)

    def _survey(self, node: syntax.SyntaxNode) -> None:
        if isinstance(node, syntax.Call):
            self._calls.append(node)
            self.is_plain &= node.name not in HIGHER_ORDER and node.name != "range"
        elif isinstance(node, syntax.Assignment):
            self.is_plain &= not any(isinstance(part, syntax.Index) for part in syntax.walk(node.targets))
            self._own_functions.update([node.name] * isinstance(node.operands[0], syntax.Function))
        elif isinstance(node, _NOT_PLAIN):
            self.is_plain = False
            self._own_functions.update(node.parameters if isinstance(node, syntax.Function) else ())
        if isinstance(node, syntax.Operation | syntax.Compare | syntax.Index | syntax.Attribute) or (
            isinstance(node, syntax.Call) and node.name in FUNCTIONS
        ):
            self._computed_with.update(x for x in node.operands if isinstance(x, syntax.Name))

    def free_names(self) -> Iterator[syntax.Name]:
        """The first use of each other name that it takes from outside. One that `may_be_missing` need be no tensor."""
        known = {*self.given, *CONSTANTS}
        for node in sorted(self._unbound, key=self._may_be_function):
            if isinstance(node, syntax.Name) and node.name not in known:
                known.add(node.name)
                yield node

    def may_be_missing(self, node: syntax.Name) -> bool:
        return node.name in SYMBOLS or self._may_be_function(node)

    def _may_be_function(self, node: syntax.Name | syntax.Call) -> bool:
        """As in `grad(sin)`. In `2 * gamma`, the name is an input that was left out."""
        is_function = isinstance(node, syntax.Name) and (is_builtin(node.name) or node.name in self._functions)
        if not is_function or node in self._computed_with:
            return False
        return not self.is_plain or any(call.name in self.assigned for call in self._calls)

    def needed_names(self) -> list[str]:
        return [node.name for node in self.free_names() if not self.may_be_missing(node)]

    def undefined(self, node: syntax.Name, outside: Iterable[str] = ()) -> TapewireError:
        known = [*self.given, *CONSTANTS, *self.assigned, *outside]
        hint = habits.for_undefined(self.program, node, known) or foreign.for_name(node.name)
        if hint is None and node.name in self.assigned:
            hint = "give it a value before this, as an input or by a statement"
        ending = f"; {hint}." if hint else suggestion(node.name, known)
        return self.program.locate(node, NotFoundError(f"the name {shown(node.name)} is not defined{ending}"), False)

    def called(self) -> list[str]:
        """Those of the context's functions that it calls, or passes on. Any other call is checked here."""
        for call in (node for node in paced(self._unbound) if isinstance(node, syntax.Call)):
            try:
                self._check(call, normal(call.name))
            except TapewireError as error:
                raise self.program.locate(call, syntax.with_remedy(error, habits.for_failure(call)), False) from None
        outside = {node for node in paced(self._unbound) if node.name not in self.given and self._may_be_function(node)}
        outside.update(node for node in self._unbound if isinstance(node, syntax.Call))
        outside.update(call for call in self._calls if call.name not in self._own_functions)
        names = (normal(node.name) for node in paced(sorted(outside, key=lambda node: node.span)))
        return [name for name in dict.fromkeys(names) if name in self._functions]

    def _check(self, call: syntax.Call, name: str) -> None:
        if name in self._functions:
            if call.keywords:
                raise InvalidArgumentError(f"{name} takes its arguments by position, without names.")
        elif is_builtin(name):
            function = as_called(name) if name in BUILTINS else FUNCTIONS[name]
            bind_arguments(name, function, *split(call.operands, call.keywords))
        else:
            known = [*FUNCTIONS, *BUILTINS, *self._functions, *self._own_functions]
            raise foreign.no_function(name, call.name in self.given, known)

    def evaluate(self, host: Host, values: Mapping[str, Any], reported: Sequence[str] = ()) -> list[Any]:
        """Its results: several, if it ends in a tuple; and then the last values of the `reported` names.

        `values` has every tensor that it takes from outside.
        """
        try:
            return Evaluation(self.program, host, {**SYMBOLS, **CONSTANTS, **values}).results(reported)
        except RecursionError:
            raise _too_deep() from None


def _too_deep() -> TapewireError:
    return InvalidArgumentError("the formula nests too deeply; name its inner parts.")
