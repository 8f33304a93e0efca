"""The ops that run graphs: a call, a branch, three kinds of loop, and replicas side by side.

They are not in the op table, as their attributes are graphs. Sites for them are made here.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tapewire.executor.graph import Graph, Step
from tapewire.executor.ops.parallel import ROUTINE_FOR
from tapewire.executor.ops.record import Op, Role, Site
from tapewire.executor.ops.spec import Spec, spec
from tapewire.wire.dtypes import BOOL, INT64

COUNT = spec(INT64, ())
CONDITION = spec(BOOL, ())


@functools.cache
def _compiler() -> Any:
    # It reads these ops' records, so it can only be imported once they exist.
    from tapewire.executor.compiler import routines

    return routines


def _routine(site: Site) -> Any:
    return _compiler().routine_for(site)


ROUTINE_FOR.append(_routine)


class Share(NamedTuple):
    """One replica's work, and the positions of its inputs among those of all."""

    replica: int
    graph: Graph
    picks: tuple[int, ...]


def _op(name: str, infer: Callable[..., Sequence[Spec]], cost: Callable[..., float], may_fail: Any) -> Op:
    return Op(
        name,
        "",
        {"*inputs": Role.FREE},
        lambda *_, **attrs: infer(**attrs),
        {},
        cost=lambda site: cost(**site.attrs),
        may_fail=may_fail,
        multiple=True,
        routine=_routine,
    )


def _infer_scan(body: Graph, carries: int, length: int, **_: Any) -> list[Spec]:
    stacked = [row.stacked(length) for row in body.output_specs[carries:]]
    return [*body.output_specs[:carries], *stacked]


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
    lambda site: any(graph.may_fail for graph in site.attrs.values()),
)
SCAN = _op(
    "Scan",
    _infer_scan,
    lambda body, length, **_: (body.cost + 1000) * length,
    lambda s: s.attrs["body"].may_fail,
)
WHILE = _op("While", lambda body, **_: [*body.output_specs, COUNT], lambda **_: math.inf, True)
COUNTED = _op("_Counted", lambda results, **_: results, lambda **_: math.inf, True)
SIDE_BY_SIDE = _op(
    "_SideBySide",
    lambda shares: [x for share in shares for x in share.graph.output_specs],
    lambda shares: sum(share.graph.cost for share in shares),
    lambda site: any(share.graph.may_fail for share in site.attrs["shares"]),
)


def graph_of(site: Site) -> Graph:
    """One op on its own, so that it can be compiled or differentiated like a function."""
    if graph_of not in site.notes:
        inputs = tuple(range(len(site.inputs)))
        outputs = tuple(range(len(inputs), len(inputs) + len(site.outputs)))
        site.notes[graph_of] = Graph(site.inputs + site.outputs, inputs, {}, [Step(site, inputs, outputs)], outputs)
    graph: Graph = site.notes[graph_of]
    return graph


def side_by_side_site(shares: Sequence[Share], inputs: Sequence[Spec]) -> Site:
    """The outputs are those of each share in turn."""
    return Site(SIDE_BY_SIDE, {"shares": tuple(shares)}, inputs)


def call_site(graph: Graph, custom: Any = None) -> Site:
    """`custom` is for the gradient rule: what stands in for the derived gradient."""
    if custom is not None:
        return Site(CALL, {"graph": graph, "custom": custom}, graph.input_specs)
    if CALL not in graph.notes:
        graph.notes[CALL] = Site(CALL, {"graph": graph, "custom": None}, graph.input_specs)
    site: Site = graph.notes[CALL]
    return site


def if_site(then: Graph, otherwise: Graph) -> Site:
    """Takes the condition, then the inputs of both branches."""
    return Site(IF, {"then": then, "otherwise": otherwise}, [CONDITION, *then.input_specs])


def scan_site(body: Graph, carries: int, rows: int, length: int, reverse: bool = False) -> Site:
    """The body takes `carries` carries, a row of each of the next `rows` inputs, then the rest whole.

    It returns the next carries, then values to stack.
    """
    inputs = [x.stacked(length) if carries <= i < carries + rows else x for i, x in enumerate(body.input_specs)]
    attrs = {"body": body, "carries": carries, "rows": rows, "length": length, "reverse": reverse}
    return Site(SCAN, attrs, inputs)


def while_site(body: Graph, max_iterations: int) -> Site:
    """Runs `body` while the first carry is true. It takes the carries, then the other inputs.

    The outputs are the carries, then the number of turns.
    """
    return Site(WHILE, {"body": body, "max_iterations": max_iterations}, body.input_specs)


def counted_site(family: Callable[[int], Graph]) -> Site:
    """Takes a count, and runs `family(count)` on the other inputs; all have the same signature.

    Once a While has run it is a Scan of known length. This op is how its gradient uses that.
    """
    sample = family(1)
    return Site(COUNTED, {"family": family, "results": sample.output_specs}, [COUNT, *sample.input_specs])
