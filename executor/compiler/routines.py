"""Finds, or makes, the routine that runs a graph or a graph op."""

from tapewire.executor.compiler.passes.flatten import flattened
from tapewire.executor.compiler.passes.simplify import runnable
from tapewire.executor.compiler.plans.loops import composite
from tapewire.executor.compiler.plans.plan import Plan, Planner
from tapewire.executor.compiler.plans.replicas import Sharded
from tapewire.executor.compiler.tiers import SteadyPlan, TieredPlan
from tapewire.executor.ir.graph import Graph
from tapewire.executor.ir.graph_ops import CALL, graph_of
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.kernels import Routine


@cached_in_notes
def plan_for(graph: Graph) -> Plan:
    """The plain plan."""
    return Plan(runnable(graph), Planner(plan_for, plain_routine))


def routine_for(bound: BoundOp) -> Routine:
    """The best there is by now. Ask again for each call."""
    return _best(bound.attrs["graph"] if bound.op is CALL else graph_of(bound))


@cached_in_notes
def steady_plan_for(graph: Graph) -> SteadyPlan:
    """Compiling starts at once. The graph must not be parallel."""
    return SteadyPlan(plan_for(graph))


@cached_in_notes
def plain_routine(bound: BoundOp) -> Routine:
    """For a step of a plain plan, whose layout depends on it. Such a step is never a Call."""
    return composite(bound, plan_for)


def fused_ops(graph: Graph) -> list[list[str]]:
    """The ops of each native loop in the graph's current plan."""
    tiers: TieredPlan | None = flattened(graph).notes.get(TieredPlan)
    return tiers.fused_ops() if tiers else []


def _best(graph: Graph) -> Routine:
    tiers: TieredPlan | None = graph.notes.get(TieredPlan)
    if tiers is None:
        if graph.parallel:
            return _best_parallel(graph)
        tiers = graph.notes.setdefault(TieredPlan, TieredPlan(plan_for(graph)))
    return tiers.current()


def _best_parallel(graph: Graph) -> Routine:
    inner = _best(flattened(graph))
    sharded: Sharded | None = graph.notes.get(Sharded)
    if sharded is None or sharded.inner is not inner:
        sharded = graph.notes[Sharded] = Sharded(graph, inner)
    return sharded
