"""What tracing needs to know about graphs of parallel tensors."""

from collections.abc import Sequence

from tapewire.executor.dispatcher import Dispatcher
from tapewire.executor.graph import Graph, Tracer, is_parallel, subgraphs
from tapewire.executor.graph_ops import CALL, IF, SCAN, WHILE, call_site, if_site, scan_site, while_site
from tapewire.executor.handles import CONSTANT_KEY, Handle
from tapewire.executor.ops.parallel import mapped_site
from tapewire.executor.ops.record import Site
from tapewire.executor.ops.spec import Spec
from tapewire.gradients.graphs import Sparse
from tapewire.wire.errors import InvalidArgumentError

# Each replica's draws start this much further along the stream than the one before it.
_DRAWS_APART = 1 << 40


def replica_keys(dispatcher: Dispatcher, key: Handle, replicas: int) -> Handle:
    offsets = ([0, 0, (k + 1) * _DRAWS_APART] for k in range(replicas))
    return dispatcher.op("ParallelPack", *(dispatcher.op("AddV2", key, offset) for offset in offsets))


def replicated(dispatcher: Dispatcher, x: Handle, replicas: int) -> Handle:
    return x if x.spec.shards else dispatcher.op("Replicate", x, replicas=replicas)


def implicit_inputs(site: Site) -> Sequence[int]:
    """The ordinary inputs that, as they are, meet parallel tensors without passing through Replicate."""
    if site.op.mapped:
        found: Sequence[int] = site.attrs["implicit"]
        return found
    return sorted({i + (site.op is IF) for graph in subgraphs(site) if graph.parallel for i in _implicit(graph)})


def _implicit(graph: Graph) -> list[int]:
    if _implicit not in graph.notes:
        slots: set[int] = set()
        for site, reads, writes in reversed(graph.steps):
            if site.op.name in ("Identity", "Cast") and writes[0] in slots:
                slots.add(reads[0])
            slots.update(reads[i] for i in implicit_inputs(site))
        graph.notes[_implicit] = [i for i, slot in enumerate(graph.inputs) if slot in slots]
    found: list[int] = graph.notes[_implicit]
    return found


class _JoinsReplicasError(Exception):
    """One replica cannot run this alone."""


def each_on_its_own(graphs: Sequence[Graph], inputs: Sequence[Spec], max_iterations: int | None = None) -> Site | None:
    """An If of two graphs or a While of one, in which each replica follows its own condition, the first input.

    None if the graphs combine the replicas, which must then go the same way.
    """
    replicas = range(len(inputs[0].shards))
    try:
        own = [[_own_graph(graph, k) for graph in graphs] for k in replicas]
    except _JoinsReplicasError:
        return None
    sites = [if_site(*found) if max_iterations is None else while_site(found[0], max_iterations) for found in own]
    implicit = {i + (max_iterations is None) for graph in graphs for i in _implicit(graph)}
    return mapped_site(sites, inputs, sorted(implicit))


def _own_graph(graph: Graph, k: int) -> Graph:
    """What replica k computes, with the ordinary steps that it needs."""
    if not graph.parallel:
        return graph
    tracer = Tracer()
    values = {slot: tracer.placeholder(graph.specs[slot].on(k)) for slot in graph.inputs}
    values |= {slot: Handle(graph.specs[slot], CONSTANT_KEY, array) for slot, array in graph.constants.items()}
    for site, reads, writes in graph.steps:
        given = [values[slot] for slot in reads]
        if site.op.name in ("Identity", "Replicate", "ParallelPack"):
            results = [Dispatcher(tracer).op("Identity", given[k % len(given)])]
        else:
            results = tracer.apply(_own_site(site, k), given)
        values.update(zip(writes, results, strict=True))
    return tracer.graph([values[slot] for slot in graph.outputs])


def _own_site(site: Site, k: int) -> Site:
    attrs = site.attrs
    if not is_parallel(site):
        return site
    if site.op.mapped:
        own: Site = attrs["sites"][k]
        return own
    graphs = [_own_graph(graph, k) for graph in subgraphs(site)]
    if site.op is CALL and attrs["custom"] is None:
        return call_site(graphs[0])
    if site.op is CALL:
        return call_site(graphs[0], lambda _, *flags: _own_gradient(site, k, *flags))
    if site.op is IF:
        return if_site(*graphs)
    if site.op is SCAN:
        return scan_site(graphs[0], attrs["carries"], attrs["rows"], attrs["length"], attrs["reverse"])
    if site.op is WHILE:
        return while_site(graphs[0], attrs["max_iterations"])
    raise _JoinsReplicasError


def _own_gradient(site: Site, k: int, present: Sequence[bool], needs: Sequence[bool]) -> Sparse:
    custom: Sparse = site.attrs["custom"](site.attrs["graph"], present, needs)
    try:
        return custom._replace(graph=_own_graph(custom.graph, k))
    except _JoinsReplicasError:
        raise InvalidArgumentError(
            "a custom gradient combines the replicas, but is in a branch or a loop where each goes its own way; "
            "pass all that its function reads through Replicate."
        ) from None
