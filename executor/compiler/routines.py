"""Finds, or makes, the routine that runs a graph or a graph op."""

from tapewire.executor.compiler.loops import Branch, Counted, Scan, While
from tapewire.executor.compiler.plan import Plan
from tapewire.executor.compiler.simplify import simplified
from tapewire.executor.graph import Graph
from tapewire.executor.graph_ops import CALL, IF, SCAN, WHILE
from tapewire.executor.kernels import Routine
from tapewire.executor.ops.record import Site


def plan_for(graph: Graph) -> Plan:
    if Plan not in graph.notes:
        graph.notes[Plan] = Plan(simplified(graph))
    plan: Plan = graph.notes[Plan]
    return plan


def routine_for(site: Site) -> Routine:
    if site.op is CALL:
        return plan_for(site.attrs["graph"])
    if routine_for not in site.notes:
        site.notes[routine_for] = _composite(site)
    routine: Routine = site.notes[routine_for]
    return routine


def _composite(site: Site) -> Routine:
    attrs = site.attrs
    if site.op is IF:
        return Branch(site, plan_for(attrs["then"]), plan_for(attrs["otherwise"]))
    if site.op is SCAN:
        return Scan(site, plan_for(attrs["body"]))
    if site.op is WHILE:
        return While(site, plan_for(attrs["body"]))
    return Counted(site, lambda count: plan_for(attrs["family"](count)))


def fused_ops(graph: Graph) -> list[list[str]]:
    """The ops of each native loop in the graph's current plan."""
    return []
