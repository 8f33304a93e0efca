"""What tracing needs to know about graphs of parallel tensors."""

from collections.abc import Sequence

from tapewire.executor.ir.graph import Graph, Tracer, is_parallel, subgraphs
from tapewire.executor.ir.graph_ops import CALL, IF, SCAN, WHILE, bind_call, bind_if, bind_scan, bind_while
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.ops.parallel import bind_mapped
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle
from tapewire.gradients.transforms.custom import CustomRule, Flags
from tapewire.gradients.transforms.graphs import PartialGraph
from tapewire.wire.errors import InvalidArgumentError


def replicated(dispatcher: Dispatcher, x: Handle, replicas: int) -> Handle:
    return x if x.spec.shards else dispatcher.op("Replicate", x, replicas=replicas)


def implicit_inputs(bound: BoundOp) -> Sequence[int]:
    """The ordinary inputs that, as they are, meet parallel tensors without passing through Replicate."""
    if bound.op.mapped:
        found: Sequence[int] = bound.attrs["implicit"]
        return found
    return sorted({i + (bound.op is IF) for graph in subgraphs(bound) if graph.parallel for i in _implicit(graph)})


@cached_in_notes
def _implicit(graph: Graph) -> list[int]:
    slots: set[int] = set()
    for bound, reads, writes in reversed(graph.steps):
        if bound.op.name in ("Identity", "Cast") and writes[0] in slots:
            slots.add(reads[0])
        slots.update(reads[i] for i in implicit_inputs(bound))
    return [i for i, slot in enumerate(graph.inputs) if slot in slots]


class _JoinsReplicasError(Exception):
    """One replica cannot run this alone."""


def each_on_its_own(
    graphs: Sequence[Graph], inputs: Sequence[Spec], max_iterations: int | None = None
) -> BoundOp | None:
    """An If of two graphs or a While of one, in which each replica follows its own condition, the first input.

    None if the graphs combine the replicas, which must then go the same way.
    """
    replicas = range(len(inputs[0].shards))
    try:
        own = [[_own_graph(graph, k) for graph in graphs] for k in replicas]
    except _JoinsReplicasError:
        return None
    bound_ops = [bind_if(*found) if max_iterations is None else bind_while(found[0], max_iterations) for found in own]
    implicit = {i + (max_iterations is None) for graph in graphs for i in _implicit(graph)}
    return bind_mapped(bound_ops, inputs, sorted(implicit))


def _own_graph(graph: Graph, k: int) -> Graph:
    """What replica k computes, with the ordinary steps that it needs."""
    if not graph.parallel:
        return graph
    tracer = Tracer()
    values = {slot: tracer.placeholder(graph.specs[slot].on(k)) for slot in graph.inputs}
    values |= {slot: Handle(graph.specs[slot], CONSTANT_KEY, array) for slot, array in graph.constants.items()}
    for bound, reads, writes in graph.steps:
        given = [values[slot] for slot in reads]
        if bound.op.name in ("Identity", "Replicate", "ParallelPack"):
            results = [Dispatcher(tracer).op("Identity", given[k % len(given)])]
        else:
            results = tracer.apply(_own_op(bound, k), given)
        values.update(zip(writes, results, strict=True))
    return tracer.graph([values[slot] for slot in graph.outputs])


def _own_op(bound: BoundOp, k: int) -> BoundOp:
    attrs = bound.attrs
    if not is_parallel(bound):
        return bound
    if bound.op.mapped:
        own: BoundOp = attrs["bound_ops"][k]
        return own
    graphs = [_own_graph(graph, k) for graph in subgraphs(bound)]
    if bound.op is CALL and attrs["custom"] is None:
        return bind_call(graphs[0])
    if bound.op is CALL:
        return bind_call(graphs[0], attrs["custom"].changed(lambda rule, _: _own_rule(rule, attrs["graph"], k)))
    if bound.op is IF:
        return bind_if(*graphs)
    if bound.op is SCAN:
        return bind_scan(graphs[0], attrs["carries"], attrs["rows"], attrs["length"], attrs["reverse"])
    if bound.op is WHILE:
        return bind_while(graphs[0], attrs["max_iterations"])
    raise _JoinsReplicasError


def _own_rule(rule: CustomRule, graph: Graph, k: int) -> CustomRule:
    def own(_: Graph, present: Flags, needs: Flags) -> PartialGraph:
        custom = rule(graph, present, needs)
        try:
            return custom._replace(graph=_own_graph(custom.graph, k))
        except _JoinsReplicasError:
            raise InvalidArgumentError(
                "a custom gradient or tangent combines the replicas, but is in a branch or a loop where each goes its "
                "own way; pass all that its function reads through Replicate."
            ) from None

    return own
