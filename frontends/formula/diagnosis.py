"""Finds the piece of a formula at which a NaN or an infinity in its answer arose.

The formula is run again with a flag for each piece. Only elements that reach the answer count, so the NaN of a
branch that was not taken is never blamed.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tapewire.executor.ops.notation import op
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.frontends.formula import syntax
from tapewire.frontends.formula.function import FormulaDefinition
from tapewire.frontends.formula.syntax import SyntaxNode
from tapewire.frontends.formula.tracing import TraceHost
from tapewire.gradients.backward import cotangents, ones
from tapewire.gradients.functions.tracing import Trace, Traceable
from tapewire.gradients.masks.step import Hazard
from tapewire.gradients.tape import GradientTape

# A longer formula would hold the service up while it is traced.
_MOST_PIECES = 2000
# The pieces that may have bodies, inside which there are no flags.
OPAQUE = (syntax.Loop, syntax.If, syntax.Choice, syntax.Comprehension)


class Fault(NamedTuple):
    """What is not finite in an answer."""

    # 0 for the value, 1 for a first derivative and 2 for a second.
    order: int
    is_nan: bool

    @property
    def word(self) -> str:
        return "NaN" if self.is_nan else "infinite"

    def in_general(self) -> str:
        return f"{['The value', 'A derivative', 'A second derivative'][self.order]} is {self.word}."


class Piece(NamedTuple):
    """One evaluation of a node, and which of the earlier pieces its operands are. A `def` has some for each call."""

    node: SyntaxNode
    operands: Sequence[int]


class _Probes(TraceHost):
    """Makes each piece's value a tensor of its own, and has a tape follow those that are wanted.

    A loop or a branch is one piece for each name that it assigns.
    """

    def __init__(self, trace: Trace, function: FormulaDefinition, wrt: Sequence[str] | None) -> None:
        super().__init__(trace, function.formula.program, function.called)
        self.tape = GradientTape()
        trace.stabilizer.recorders = [self.tape]
        self.pieces: list[Piece] = []
        self.positions: dict[Handle, int] = {}
        self._wrt = wrt

    def observe(self, node: SyntaxNode, value: Any, operands: Sequence[Any]) -> Any:
        is_copy = isinstance(node, syntax.Assignment | syntax.Jump) and not operands
        if not isinstance(value, Term) or not value.handle.spec.is_float or is_copy or self.in_body:
            return value
        probe: Term = op("Identity", value)
        if self._wrt is None or self.tape.watches(probe.handle.key):
            self.tape.watch(probe.handle)
            inputs = [self.positions[x.handle] for x in operands if isinstance(x, Term) and x.handle in self.positions]
            self.positions[probe.handle] = len(self.pieces)
            self.pieces.append(Piece(node, inputs))
        return probe


class _Tripwires(TraceHost):
    """Has the formula fail at the first statement in a loop or a branch whose value has the fault."""

    def __init__(self, trace: Trace, function: FormulaDefinition, fault: Fault) -> None:
        super().__init__(trace, function.formula.program, function.called)
        self._fault = fault

    def observe(self, node: SyntaxNode, value: Any, operands: Sequence[Any]) -> Any:
        is_statement = isinstance(node, syntax.Assignment | syntax.Jump)
        if is_statement and self.in_body and isinstance(value, Term) and value.handle.spec.is_float:
            ok = ~op("Any", op("IsNan" if self._fault.is_nan else "IsInf", value))
            why = f"{self._program.quote(node)}, at {self._program.place(node)}, is {self._fault.word}."
            self.fail_unless(ok, why)
        return value


class Tripwired(Traceable):
    """The formula, for a value whose fault arose in a loop or a branch. Its failure's message says where."""

    def __init__(self, function: FormulaDefinition, fault: Fault) -> None:
        super().__init__(function.name, function.captures, function.chunk_bytes)
        self.functions = function.functions
        self._function, self._fault = function, fault

    def emit(self, trace: Trace) -> tuple[list[Handle], Any]:
        given = dict(zip(self._function.param_names, trace.arguments, strict=True))
        return self._function.evaluate(_Tripwires(trace, self._function, self._fault), given), None


class Diagnosis(Traceable):
    """Gives a flag for each piece that reaches the answer: whether its value, or the gradient for it, has the fault.

    Its facts are all the pieces, and the positions of those.
    """

    def __init__(self, function: FormulaDefinition, fault: Fault, wrt: Sequence[str], output: int) -> None:
        super().__init__(function.name, function.captures, function.chunk_bytes)
        self.functions = function.functions
        self._function, self._fault, self._wrt, self._output = function, fault, wrt, output
        self._program = function.formula.program

    @staticmethod
    def suits(function: FormulaDefinition) -> bool:
        return sum(1 for _ in function.formula.program.nodes()) <= _MOST_PIECES

    def emit(self, trace: Trace) -> tuple[list[Handle], Any]:
        function, order, plain = self._function, self._fault.order, trace.dispatcher
        host = _Probes(trace, function, self._wrt if order else None)
        given = dict(zip(function.param_names, trace.arguments, strict=True))
        named = dict(zip(function.captures, trace.values(), strict=True))
        sources = [(given.get(name) or named[function.named[name]]).key for name in self._wrt]
        host.tape.seen.update(dict.fromkeys(sources, True))
        targets = [function.evaluate(host, given)[self._output]]
        if order == 2:
            recording = Dispatcher(trace.tracer, [host.tape])
            seeds = [(targets[0].key, ones(plain, targets[0]))]
            first = cotangents(recording, host.tape.entries[:], seeds, dict.fromkeys(sources, Hazard.NONE))
            targets = [gradient.value.handle for gradient in first.values()]
        seeds = [(x.key, ones(plain, x)) for x in targets if x.spec.is_float]
        keys = [*sources, *(x.key for x in host.positions)]
        found = cotangents(plain, host.tape.entries, seeds, dict.fromkeys(keys, Hazard.POLE))
        reached = {position: x for x, position in host.positions.items() if x.key in found}
        flags = []
        for x in reached.values():
            gradient, mask = found[x.key]
            if order:
                faulty = ~op("IsFinite", gradient)
            elif self._fault.is_nan:
                faulty = op("IsNan", Term(plain, x))
            else:  # an infinity at which the formula has levelled off is harmless
                faulty = op("IsInf", Term(plain, x)) & (gradient != 0)
            flags.append(op("Any", faulty & mask))
        return [op("Pack", *flags).handle] if flags else [], (host.pieces, list(reached))

    def culprit(self, facts: tuple[Sequence[Piece], Sequence[int]], flags: Sequence[bool]) -> SyntaxNode | None:
        pieces, faulty = facts[0], dict(zip(facts[1], flags, strict=True))
        if not self._fault.order:
            return next((pieces[i].node for i in faulty if faulty[i]), self._program.statements[-1])
        if self._function.formula.is_plain:
            return self._last_faulty_slope({pieces[i].node: flag for i, flag in faulty.items()})
        # Through calls there is no one way up the tree. The first piece that spoils a sound gradient is taken.
        sound = [pieces[i] for i in faulty if not faulty[i]]
        blocks = (x.node for x in reversed(sound) if isinstance(x.node, OPAQUE))
        return next((x.node for x in sound if any(map(faulty.get, x.operands))), None) or next(blocks, None)

    def sentence(self, node: SyntaxNode | None) -> str:
        program, word = self._program, self._fault.word
        if node is None:
            return self._fault.in_general()
        if self._fault.order:
            what = "second derivative" if self._fault.order == 2 else "slope"
            return f"The {what} of {program.quote(node)}, at {program.place(node)}, is {word}."
        if isinstance(node, syntax.Name) and node.name not in self._function.formula.assigned:
            return f"The input {program.quote(node)} holds {'NaN' if self._fault.is_nan else 'an infinity'}."
        return f"{program.quote(node)}, at {program.place(node)}, is {word}."

    def statement(self, node: SyntaxNode | None) -> str:
        """A sentence that names what the piece is assigned to, if anything."""
        around = (x for x in self._program.nodes() if isinstance(x, syntax.Assignment))
        found = [x for x in around if node and x.span.start <= node.span.start and node.span.end <= x.span.end]
        return "".join(f" It is in the statement for {self._program.quote(x.targets[0])}." for x in found[-1:])

    def _last_faulty_slope(self, flags: Mapping[SyntaxNode, bool]) -> SyntaxNode:
        """Climbs from an input whose gradient is spoilt to the piece whose own gradient is not."""
        program = self._program
        above: dict[SyntaxNode, SyntaxNode] = {}
        latest: dict[str, SyntaxNode] = {}
        for node in syntax.walk(program.statements, inner=False):
            above.update(dict.fromkeys(node.operands, node))
            if isinstance(node, syntax.Assignment):
                latest[node.name] = node
            # A statement's gradient is spoilt by a use whose is, unless a rewrite has gone around them all.
            elif (
                isinstance(node, syntax.Name)
                and node.name in latest
                and flags.get(node, latest[node.name] not in above)
            ):
                above[latest[node.name]] = node
        spoilt = (node for node, faulty in flags.items() if faulty)
        node = next(spoilt, program.statements[-1])
        while node in above and flags.get(node, self._fault.order == 1):
            node = above[node]
        return node
