"""The ops that run graphs: a call, a branch, loops, and replicas side by side.

They are not in the op table, as their attributes are graphs. Bound ops for them are made here.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tapewire.executor.ir.graph import Graph, Step
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.ops.record import BoundOp, OpDef, Role
from tapewire.executor.ops.spec import Spec, spec
from tapewire.wire.dtypes import BOOL, INT64
from tapewire.wire.pauses import paced

COUNT = spec(INT64, ())
CONDITION = spec(BOOL, ())
# Stands for a stack whose length is a run-time value. `compiler/plans/stacks.py` says what the numbers are.
STACK = spec(INT64, (3,))


class _Turns(int):
    """An int that `is` tells from its equals."""


# The length of a Scan in a `_Counted` op's graph. Shapes are as for one turn, and a plan runs it for the count.
TURNS = _Turns(1)


class Share(NamedTuple):
    """One replica's work, and the positions of its inputs among those of all."""

    replica: int
    graph: Graph
    picks: tuple[int, ...]


def _op(name: str, infer: Callable[..., Sequence[Spec]], cost: Callable[..., float], may_fail: Any) -> OpDef:
    return OpDef(
        name,
        "",
        {"*inputs": Role.FREE},
        lambda *_, **attrs: infer(**attrs),
        {},
        cost=lambda bound: cost(**bound.attrs),
        may_fail=may_fail,
        multiple=True,
        runs_graphs=True,
    )


def _infer_scan(body: Graph, carries: int, length: int, **_: Any) -> list[Spec]:
    stacked = [row.stacked(length) for row in body.output_specs[carries:]]
    return [*body.output_specs[:carries], *stacked]


def _infer_loop(body: Graph, carries: int, max_iterations: int | None, **_: Any) -> list[Spec]:
    stacks = [STACK] * (len(body.outputs) - carries)
    return [*body.output_specs[:carries], *stacks, *[COUNT] * (max_iterations is not None)]


CALL = _op(
    "Call",
    lambda graph, **_: graph.output_specs,
    lambda graph, **_: graph.cost,
    lambda s: s.attrs["graph"].may_fail,
)
IF = _op(
    "If",
    lambda then, otherwise: then.output_specs,
    lambda then, otherwise: max(then.cost, otherwise.cost),
    lambda bound: any(graph.may_fail for graph in bound.attrs.values()),
)
SCAN = _op(
    "Scan",
    _infer_scan,
    lambda body, length, **_: (body.cost + 1000) * length,
    lambda s: s.attrs["body"].may_fail,
)
WHILE = _op("While", lambda body, **_: [*body.output_specs, COUNT], lambda **_: math.inf, True)
COUNTED = _op("_Counted", lambda results, **_: results, lambda **_: math.inf, True)
# Only in plans: a While that also stacks values, or a Scan whose length is its last input.
LOOP = _op(
    "_Loop",
    _infer_loop,
    lambda **_: math.inf,
    lambda bound: bound.attrs["max_iterations"] is not None or bound.attrs["body"].may_fail,
)
LOOPS = (SCAN, WHILE, LOOP)
SIDE_BY_SIDE = _op(
    "_SideBySide",
    lambda shares: [x for share in shares for x in share.graph.output_specs],
    lambda shares: sum(share.graph.cost for share in shares),
    lambda bound: any(share.graph.may_fail for share in bound.attrs["shares"]),
)


@cached_in_notes
def graph_of(bound: BoundOp) -> Graph:
    """One op on its own, so that it can be compiled or differentiated like a function."""
    inputs = tuple(range(len(bound.inputs)))
    outputs = tuple(range(len(inputs), len(inputs) + len(bound.outputs)))
    return Graph(bound.inputs + bound.outputs, inputs, {}, [Step(bound, inputs, outputs)], outputs)


def bind_side_by_side(shares: Sequence[Share], inputs: Sequence[Spec]) -> BoundOp:
    """The outputs are those of each share in turn."""
    return BoundOp(SIDE_BY_SIDE, {"shares": tuple(shares)}, inputs)


@cached_in_notes
def bind_call(graph: Graph, custom: Any = None) -> BoundOp:
    """`custom` is for the gradient rule: what stands in for the derived gradient."""
    return BoundOp(CALL, {"graph": graph, "custom": custom}, graph.input_specs)


def bind_if(then: Graph, otherwise: Graph) -> BoundOp:
    """Takes the condition, then the inputs of both branches."""
    return BoundOp(IF, {"then": then, "otherwise": otherwise}, [CONDITION, *then.input_specs])


def bind_scan(body: Graph, carries: int, rows: int, length: int, reverse: bool = False) -> BoundOp:
    """The body takes `carries` carries, a row of each of the next `rows` inputs, then the rest whole.

    It returns the next carries, then values to stack.
    """
    inputs = [x.stacked(length) if carries <= i < carries + rows else x for i, x in enumerate(body.input_specs)]
    attrs = {"body": body, "carries": carries, "rows": rows, "length": length, "reverse": reverse}
    return BoundOp(SCAN, attrs, inputs)


def bind_while(body: Graph, max_iterations: int) -> BoundOp:
    """Runs `body` while the first carry is true. It takes the carries, then the other inputs.

    The outputs are the carries, then the number of turns.
    """
    return BoundOp(WHILE, {"body": body, "max_iterations": max_iterations}, body.input_specs)


def bind_counted(family: Callable[[int], Graph]) -> BoundOp:
    """Takes a count, and gives what `family(count)` would for the other inputs.

    Once a While has run it is a Scan of known length, and this op is how its gradient uses that. A plan has only
    `family(TURNS)`. So the family must give its argument to its Scans as it is, and treat their stacks row by row.
    """
    sample = family(TURNS)
    return BoundOp(COUNTED, {"family": family, "results": sample.output_specs}, [COUNT, *sample.input_specs])


class Loop(NamedTuple):
    """Any loop's attributes, for code that treats the kinds alike."""

    body: Graph
    carries: int
    rows: int = 0
    # None if it is a run-time value: the last output of a While, and otherwise the last input.
    length: int | None = None
    reverse: bool = False
    # Only of a While.
    max_iterations: int | None = None

    @property
    def is_while(self) -> bool:
        return self.max_iterations is not None

    @property
    def surely_turns(self) -> bool:
        return bool(self.length) and self.length is not TURNS

    @property
    def stacked(self) -> tuple[Spec, ...]:
        """A row of each stack that it gives."""
        return self.body.output_specs[self.carries :]

    def bound(self) -> BoundOp:
        if self.length is not None:
            return bind_scan(self.body, self.carries, self.rows, self.length, self.reverse)
        if self.max_iterations is not None and not self.stacked:
            return bind_while(self.body, self.max_iterations)
        inputs = [*self.body.input_specs, *[COUNT] * (not self.is_while)]
        inputs[self.carries : self.carries + self.rows] = [STACK] * self.rows
        return BoundOp(LOOP, self._asdict(), inputs)


def loop_of(bound: BoundOp) -> Loop:
    return Loop(**{"carries": len(bound.attrs["body"].outputs), **bound.attrs})


@cached_in_notes
def unchanged(graph: Graph) -> dict[int, int]:
    """The outputs that are simply one of the inputs, by position."""
    origin = {slot: i for i, slot in enumerate(graph.inputs)}
    for bound, reads, writes in paced(graph.steps):
        origin |= {writes[k]: origin[reads[i]] for k, i in passed_through(bound).items() if reads[i] in origin}
    return {k: origin[slot] for k, slot in enumerate(graph.outputs) if slot in origin}


def passed_through(bound: BoundOp) -> dict[int, int]:
    """The same for one op."""
    if bound.op.name in ("Identity", "IdentityN") or (bound.op.name == "Reshape" and bound.inputs == bound.outputs):
        return {k: k for k in range(len(bound.outputs))}
    if bound.op is CALL and bound.attrs["custom"] is None:
        return unchanged(bound.attrs["graph"])
    if bound.op is IF:
        then, otherwise = map(unchanged, bound.attrs.values())
        return {k: i + 1 for k, i in then.items() if otherwise.get(k) == i}
    if bound.op in LOOPS:
        loop = loop_of(bound)
        return {k: k for k, i in unchanged(loop.body).items() if k == i < loop.carries}
    return {}
