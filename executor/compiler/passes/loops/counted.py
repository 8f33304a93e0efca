"""Turns a `_Counted` op into loops that serve any count.

Its graph for `TURNS` has Scans of that length, which hand each other stacks of one row. Each becomes a loop whose
stacks are as long as the count. An op between two of them can only work row by row, so it moves into the reader.
"""

from collections.abc import Mapping, Sequence

from tapewire.executor.compiler.passes.loops.tidying import Simplify
from tapewire.executor.ir.graph import Graph, Step, Tracer
from tapewire.executor.ir.graph_ops import COUNT, COUNTED, SCAN, TURNS, bind_call, loop_of
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle
from tapewire.wire.errors import InternalError
from tapewire.wire.pauses import paced


def expanded(graph: Graph, simplify: Simplify) -> Graph:
    """A simplified graph with no `_Counted` step of its own. Those in its bodies stay."""
    while any(step.bound.op is COUNTED for step in paced(graph.steps)):
        steps = [
            step._replace(bound=bind_call(_loops(step.bound, simplify))) if step.bound.op is COUNTED else step
            for step in paced(graph.steps)
        ]
        graph = simplify(Graph(graph.specs, graph.inputs, graph.constants, steps, graph.outputs))
    return graph


@cached_in_notes
def _loops(bound: BoundOp, simplify: Simplify) -> Graph:
    graph, tracer = simplify(bound.attrs["family"](TURNS)), Tracer()
    count = tracer.placeholder(COUNT)
    values = {slot: tracer.placeholder(graph.specs[slot]) for slot in graph.inputs}
    values |= {slot: Handle(graph.specs[slot], CONSTANT_KEY, array) for slot, array in graph.constants.items()}
    stacks: dict[int, Handle] = {}
    by_rows: list[Step] = []

    def known(slots: Sequence[int]) -> list[Handle]:
        if not all(slot in values for slot in slots):
            raise InternalError("the derivative of a While uses its iterations' values other than row by row.")
        return [values[slot] for slot in slots]

    for step in graph.steps:
        if step.bound.op is SCAN and step.bound.attrs["length"] is TURNS:
            loop = loop_of(step.bound)
            body, cut, extra = _body(graph, step, by_rows, stacks)
            whole = known([*step.inputs[loop.carries + loop.rows :], *extra])
            inputs = [*known(step.inputs[: loop.carries]), *(stacks[slot] for slot in cut), *whole, count]
            results = tracer.apply(loop._replace(body=body, rows=len(cut), length=None).bound(), inputs)
            values.update(zip(step.outputs[: loop.carries], results, strict=False))
            stacks.update(zip(step.outputs[loop.carries :], results[loop.carries :], strict=True))
        elif all(slot in values for slot in step.inputs):
            values.update(zip(step.outputs, tracer.apply(step.bound, known(step.inputs)), strict=True))
        else:
            by_rows.append(step)
    return tracer.graph(known(graph.outputs))


def _body(
    graph: Graph, scan: Step, by_rows: Sequence[Step], stacks: Mapping[int, Handle]
) -> tuple[Graph, list[int], list[int]]:
    """The Scan's body after the steps that make its rows; the stacks that those read, and what else they read."""
    loop, tracer = loop_of(scan.bound), Tracer()
    ops, specs, whole = Dispatcher(tracer), loop.body.input_specs, loop.carries + loop.rows
    rows = scan.inputs[loop.carries : whole]
    wanted, steps = set(rows), list[Step]()
    for step in paced(reversed(by_rows)):
        if not wanted.isdisjoint(step.outputs):
            wanted = wanted.difference(step.outputs).union(step.inputs)
            steps.append(step)
    cut, extra = sorted(wanted.intersection(stacks)), sorted(wanted.difference(stacks))
    carries = [tracer.placeholder(spec) for spec in specs[: loop.carries]]
    given = [ops.op("Reshape", tracer.placeholder(x.row()), shape=x.shape) for x in (graph.specs[i] for i in cut)]
    others = [tracer.placeholder(spec) for spec in specs[whole:]]
    given += [tracer.placeholder(graph.specs[slot]) for slot in extra]
    made = Graph(graph.specs, cut + extra, {}, steps[::-1], rows).replay(ops, given)
    arguments = [*carries, *(ops.op("Reshape", x, shape=x.spec.shape[1:]) for x in made), *others]
    return tracer.graph(tracer.apply(bind_call(loop.body), arguments)), cut, extra
