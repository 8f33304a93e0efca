"""Rules of the collectives, and of any op that runs on each replica."""

from collections.abc import Sequence

from tapewire.executor.dispatcher import Term
from tapewire.executor.graph_ops import call_site, graph_of
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.parallel import mapped_site
from tapewire.executor.ops.record import Site
from tapewire.gradients import registry
from tapewire.gradients.graphs import gradient_graph, spread
from tapewire.gradients.registry import define
from tapewire.gradients.rules.arrays import with_zeros
from tapewire.gradients.rules.graphs import Flags, Gradients, dense_gradient


def _mapped(gs: Gradients, inputs: Sequence[Term], site: Site, needs: Flags) -> Gradients:
    """Each replica's own gradient, for its own shapes. An input that they all read gets the sum."""
    present = [g is not None for g in gs]
    forward = [graph_of(inner) for inner in site.attrs["sites"]]
    sparse = [gradient_graph(graph, present, needs) for graph in forward]
    graphs, reached = [found.graph for found in sparse], sparse[0].present
    if any(found.present != reached for found in sparse):
        graphs, reached = [dense_gradient(graph, present, needs) for graph in forward], needs
    if not any(reached):
        return [None] * len(inputs)
    dispatcher, given = inputs[0].dispatcher, [x.handle for x in (*inputs, *gs) if x is not None]
    results = dispatcher.apply(mapped_site(list(map(call_site, graphs)), [x.spec for x in given]), given)
    return [
        None if g is None else Term(dispatcher, g if x.shards else dispatcher.op("_SumReplicas", g))
        for g, x in zip(spread(results, reached), site.inputs, strict=True)
    ]


define(registry.MAPPED, _mapped)
define("ParallelPack", lambda g, needs: op("ParallelUnpack", g))
define("ParallelUnpack", lambda gs, site: op("ParallelPack", *with_zeros(gs, site)))
define("Replicate", lambda g: op("_SumReplicas", g))
define("_SumReplicas", lambda g, site: op("Replicate", g, replicas=len(site.inputs[0].shards)))
define("AllReduce", lambda g, site: op("AllReduce", g, **site.attrs))
