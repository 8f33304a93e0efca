"""Finds, or makes, the routine that runs a graph or a graph op."""

from tapewire.executor.compiler.flatten import flattened
from tapewire.executor.compiler.loops import Counted, composite
from tapewire.executor.compiler.plan import Plan
from tapewire.executor.compiler.replicas import Sharded
from tapewire.executor.compiler.simplify import simplified
from tapewire.executor.compiler.tiers import Tiers
from tapewire.executor.graph import Graph
from tapewire.executor.graph_ops import CALL, COUNTED, graph_of
from tapewire.executor.kernels import Routine
from tapewire.executor.ops.record import Site


def plan_for(graph: Graph) -> Plan:
    """The plain plan."""
    if Plan not in graph.notes:
        graph.notes[Plan] = Plan(simplified(graph), plain_routine)
    plan: Plan = graph.notes[Plan]
    return plan


def routine_for(site: Site) -> Routine:
    """The best there is by now. Ask again for each call."""
    return _best(site.attrs["graph"] if site.op is CALL else graph_of(site))


def plain_routine(site: Site) -> Routine:
    """For a step of a plain plan, whose layout depends on it. Such a step is never a Call."""
    if plain_routine not in site.notes:
        if site.op is COUNTED:
            site.notes[plain_routine] = Counted(site, lambda count: _best(site.attrs["family"](count)))
        else:
            site.notes[plain_routine] = composite(site, plan_for)
    routine: Routine = site.notes[plain_routine]
    return routine


def fused_ops(graph: Graph) -> list[list[str]]:
    """The ops of each native loop in the graph's current plan."""
    tiers: Tiers | None = flattened(graph).notes.get(Tiers)
    return tiers.fused_ops() if tiers else []


def _best(graph: Graph) -> Routine:
    tiers: Tiers | None = graph.notes.get(Tiers)
    if tiers is None:
        if graph.parallel:
            return _best_parallel(graph)
        tiers = graph.notes.setdefault(Tiers, Tiers(plan_for(graph)))
    return tiers.current()


def _best_parallel(graph: Graph) -> Routine:
    inner = _best(flattened(graph))
    sharded: Sharded | None = graph.notes.get(Sharded)
    if sharded is None or sharded.inner is not inner:
        sharded = graph.notes[Sharded] = Sharded(graph, inner)
    return sharded
