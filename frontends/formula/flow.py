"""Which names a piece of a formula reads and writes. That says what it needs, and what a loop has to carry."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tapewire.frontends.formula import syntax
from tapewire.frontends.formula.syntax import Block, SyntaxNode, walk
from tapewire.wire.pauses import pause


@dataclass(slots=True)
class Flow:
    """Of a statement or a block."""

    # The names that it may read before it has assigned them.
    reads: set[str] = field(default_factory=set)
    # Those that it may assign, in order; and those that it has surely assigned if it runs to its end.
    writes: dict[str, None] = field(default_factory=dict)
    kills: set[str] = field(default_factory=set)
    # Those that its functions close over, and so may read at any later time.
    closed_over: set[str] = field(default_factory=set)
    # The words by which it may be left, and whether it always is.
    jumps: set[str] = field(default_factory=set)
    always_jumps: bool = False

    def then(self, other: "Flow", surely: bool = True) -> None:
        """Adds what follows, or what may follow."""
        self.reads |= other.reads - self.kills
        self.writes |= other.writes
        self.closed_over |= other.closed_over
        self.jumps |= other.jumps
        if surely:
            self.kills |= other.kills
            self.always_jumps |= other.always_jumps


def as_loops(node: syntax.Comprehension, innermost: SyntaxNode) -> SyntaxNode:
    """A comprehension's clauses as statements, around one statement."""
    for target, items, conditions in reversed(node.clauses):
        for condition in reversed(conditions):
            innermost = syntax.If(node.span, [condition], [innermost], [])
        innermost = syntax.Loop(node.span, [items], target, [innermost])
    return innermost


def parts_of(target: SyntaxNode) -> tuple[list[syntax.Name], list[syntax.Name], list[SyntaxNode]]:
    """The names that a target binds anew, those that it changes a part of, and its subscripts."""
    bound, changed, subscripts = list[syntax.Name](), list[syntax.Name](), list[SyntaxNode]()
    pending = [(target, False)]
    while pending:
        node, indexed = pending.pop()
        if isinstance(node, syntax.Name):
            (changed if indexed else bound).append(node)
        elif isinstance(node, syntax.Index):
            pending.append((node.operands[0], True))
            subscripts += node.operands[1:]
        else:
            pending += [(part, False) for part in reversed(node.operands)]
    return bound, changed, subscripts


class Flows:
    """The flows of one evaluation's statements, each worked out once."""

    def __init__(self) -> None:
        self._known: dict[SyntaxNode, Flow] = {}

    def of_block(self, block: Block) -> Flow:
        flow = Flow()
        for statement in block:
            pause()
            flow.then(self.of(statement))
        return flow

    def of(self, node: SyntaxNode) -> Flow:
        if node not in self._known:
            self._known[node] = self._worked_out(node)
        return self._known[node]

    def of_turn(self, loop: syntax.Loop) -> Flow:
        """Of one turn: the target and the body, or the condition and the body."""
        flow = Flow()
        if loop.target is None:
            self._read(flow, loop.operands)
        else:
            self._assign(flow, loop.target, updates=False)
        flow.then(self.of_block(loop.body))
        return flow

    def _worked_out(self, node: SyntaxNode) -> Flow:
        flow = Flow()
        self._read(flow, node.operands)
        match node:
            case syntax.Assignment():
                for target in node.targets:
                    self._assign(flow, target, bool(node.symbol))
            case syntax.If():
                sides = [self.of_block(node.then), self.of_block(node.otherwise)]
                for side in sides:
                    flow.then(side, surely=False)
                ending = [side.kills for side in sides if not side.always_jumps]
                flow.kills, flow.always_jumps = set.intersection(*ending) if ending else set(), not ending
            case syntax.Loop():
                flow.then(self.of_turn(node), surely=False)
                flow.jumps &= {"return"}
            case syntax.Jump():
                flow.jumps, flow.always_jumps = {node.word}, True
            case syntax.Function():
                flow.then(Flow(closed_over=self.of_block(node.body).reads.difference(node.parameters)))
                flow.reads |= flow.closed_over
            case syntax.Comprehension():
                flow.reads = self.of(as_loops(node, node.element)).reads
            case syntax.Choice():
                self._read(flow, node.inner)
            case syntax.Name() | syntax.Call():
                flow.reads.add(node.name)
        return flow

    def _read(self, flow: Flow, expressions: Block) -> None:
        for node in walk(expressions, inner=False):
            if isinstance(node, syntax.Name | syntax.Call):
                flow.reads.add(node.name)
            elif isinstance(node, syntax.Choice):
                self._read(flow, node.inner)
            elif node.inner:
                flow.then(self.of(node))

    def _assign(self, flow: Flow, target: SyntaxNode, updates: bool) -> None:
        bound, changed, subscripts = parts_of(target)
        self._read(flow, [*subscripts, *changed, *bound * updates])
        flow.writes |= dict.fromkeys(node.name for node in bound + changed)
        flow.kills.update(node.name for node in bound + changed)


class Later(NamedTuple):
    """What follows a statement: the rest of its block from `start`, then `at_end`, then what is `outer`."""

    block: Block = ()
    start: int = 0
    outer: "Later | None" = None
    at_end: Collection[str] = ()
    # In a loop with a `break` or a `continue`, an assignment that follows may be skipped.
    may_skip: bool = False

    def rest_of(self, block: Block, start: int) -> "Later":
        return Later(block, start, self, (), self.may_skip)

    def reads(self, flows: Flows, name: str) -> bool:
        """Whether the value that the name has now may still be read."""
        for i in range(self.start, len(self.block)):
            pause()
            flow = flows.of(self.block[i])
            if name in flow.reads:
                return True
            if name in flow.kills and not self.may_skip:
                return False
        return name in self.at_end or (self.outer is not None and self.outer.reads(flows, name))


def unbound(block: Block, flows: Flows) -> Iterator[syntax.Name | syntax.Call]:
    """Each use of a name that nothing before it in the formula may have assigned. A function may be called later."""
    return _Scope(flows, block, None).uses(block)


class _Scope:
    """The names that the formula, a function or a comprehension may have assigned so far."""

    def __init__(self, flows: Flows, block: Block, outer: "_Scope | None", runs_later: bool = False) -> None:
        self.names: set[str] = set()
        self._flows, self._block, self._outer, self._runs_later = flows, block, outer, runs_later
        self._written: Collection[str] | None = None

    def _has(self, name: str, ever: bool = False) -> bool:
        if name in self.names or (ever and name in self._writes()):
            return True
        return self._outer is not None and self._outer._has(name, ever or self._runs_later)

    def _writes(self) -> Collection[str]:
        if self._written is None:
            self._written = self._flows.of_block(self._block).writes
        return self._written

    def uses(self, block: Block) -> Iterator[syntax.Name | syntax.Call]:
        for node in walk(block, inner=False):
            match node:
                case syntax.Name() | syntax.Call() if not self._has(node.name):
                    yield node
                case syntax.Assignment():
                    for bound, changed, subscripts in map(parts_of, node.targets):
                        yield from self.uses([*subscripts, *changed, *bound * bool(node.symbol)])
                        self.names.update(name.name for name in bound + changed)
                case syntax.Loop():
                    self.names.update(name.name for name in (parts_of(node.target)[0] if node.target else ()))
                    yield from self.uses(node.body)
                case syntax.Function():
                    inner = _Scope(self._flows, node.body, self, runs_later=True)
                    inner.names.update(node.parameters)
                    yield from inner.uses(node.body)
                case syntax.Comprehension():
                    yield from _Scope(self._flows, (), self).uses([as_loops(node, node.element)])
                case syntax.If() | syntax.Choice():
                    yield from self.uses(node.inner)
