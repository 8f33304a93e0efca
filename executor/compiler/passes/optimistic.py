"""Rewrites a graph for the usual case, in which its gradients are finite.

A mask changes only what is not finite, yet working out the masks is often most of a backward pass. So they are left
out, and the graph fails instead wherever one might have mattered. Its caller then runs the graph as it was.
So are the units in which norms are taken (`unscaled_norms.py`).
"""

from collections.abc import Sequence

import numpy as np

from tapewire.executor.compiler.passes.loops.in_place import writes_a_part
from tapewire.executor.compiler.passes.simplify import runnable, simplified
from tapewire.executor.compiler.passes.unscaled_norms import is_unit, with_unscaled_norms
from tapewire.executor.ir.graph import Graph, Step, subgraphs
from tapewire.executor.ops.binding import bind_op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import Spec
from tapewire.wire.dtypes import FLOAT32, FLOAT64

_CHECKED_DTYPES = (FLOAT32, FLOAT64)
# These give their first input back if it is finite.
_GUARDS = frozenset(["_Masked", "_NanIfInfinite"])
# For each op, the inputs from which any infinity or NaN always leaves one in the result.
_PROPAGATING = {
    **dict.fromkeys(["AddV2", "AddN", "Sub", "Mul", "Neg", "Square", "Cast", "Sum", "Mean"], slice(None)),
    **dict.fromkeys(["MatMul", "BatchMatMulV2", "ConcatV2", "Pack", "Pad", "Tile", "_SliceAdd"], slice(None)),
    **dict.fromkeys(["Reshape", "ExpandDims", "Squeeze", "Transpose", "ReverseV2", "BroadcastTo"], slice(None)),
    **dict.fromkeys(["RealDiv", *_GUARDS], slice(1)),
    "_Conv2DFilter": slice(1, None),
    "ScatterAdd": slice(None, None, 2),
}


def _can_be_checked(bound: BoundOp) -> bool:
    return all(spec.size and spec.dtype in _CHECKED_DTYPES for spec in bound.outputs)


def _is_guard(bound: BoundOp) -> bool:
    return bound.op.name in _GUARDS and _can_be_checked(bound)


def has_guards(graph: Graph) -> bool:
    """Whether `optimistic` would change it, or one of the graphs that it runs."""
    bounds = (step.bound for step in graph.steps)
    return any(
        _is_guard(x) or is_unit(x) or x.op.name == "_AllFinite" or any(map(has_guards, subgraphs(x))) for x in bounds
    )


def optimistic(graph: Graph) -> Graph:
    """Takes a runnable graph. The result either fails, or gives what that does."""
    return runnable(_unguarded(graph)) if has_guards(graph) else graph


def _unguarded(graph: Graph) -> Graph:
    """The bodies go first, so that a loop no longer carries the masks that only they read."""
    graph = with_unscaled_norms(_taken_as_finite(graph))
    if any(has_guards(inner) for step in graph.steps for inner in subgraphs(step.bound)):
        changed = [step._replace(bound=_with_unguarded_bodies(step.bound)) for step in graph.steps]
        graph = simplified(Graph(graph.specs, graph.inputs, graph.constants, changed, graph.outputs))
    if not any(_is_guard(step.bound) for step in graph.steps):
        return graph
    specs, steps = list(graph.specs), []
    # All is well if these are finite. Until that is checked, whatever follows from a guard is in doubt.
    witnesses: dict[int, None] = {}
    doubtful: set[int] = set()

    def check() -> None:
        steps.extend([_checked(slot, specs) for slot in witnesses])
        witnesses.clear()
        doubtful.clear()

    for bound, reads, writes in _needed_without_masks(graph):
        name = bound.op.name
        # To check a tensor in the place of a small part of it would cost a pass over it in each turn of a loop.
        propagates = name in _PROPAGATING and _can_be_checked(bound) and not writes_a_part(bound)
        passed_on = reads[_PROPAGATING[name]] if propagates else ()
        # Nothing in doubt may decide a failure, the length of a loop or a variable's value.
        if (bound.may_fail or bound.op.runs_graphs or bound.op.updates) and (doubtful & {*reads} - {*passed_on}):
            check()
        if _is_guard(bound) or not witnesses.keys().isdisjoint(passed_on):
            for slot in passed_on:
                witnesses.pop(slot, None)
            witnesses[writes[0]] = None
        if _is_guard(bound) or not doubtful.isdisjoint(reads):
            doubtful.update(writes)
        if _is_guard(bound):
            bound = bind_op("BroadcastTo", bound.inputs[:1], shape=bound.outputs[0].shape)
        steps.append(Step(bound, reads, writes))
    check()
    return simplified(Graph(specs, graph.inputs, graph.constants, steps, graph.outputs))


def _taken_as_finite(graph: Graph) -> Graph:
    """Checks, in the place of each question whether tensors are finite. The branch for when they are not then goes."""
    specs, constants, steps = list(graph.specs), dict(graph.constants), []
    for step in graph.steps:
        if step.bound.op.name != "_AllFinite":
            steps.append(step)
            continue
        constants[step.outputs[0]] = np.array(True)
        for slot in step.inputs:
            steps.append(_checked(slot, specs))
    if len(constants) == len(graph.constants):
        return graph
    return simplified(Graph(specs, graph.inputs, constants, steps, graph.outputs))


def _checked(slot: int, specs: list[Spec]) -> Step:
    specs.append(specs[slot])
    return Step(bind_op("CheckNumerics", [specs[slot]]), (slot,), (len(specs) - 1,))


def _with_unguarded_bodies(bound: BoundOp) -> BoundOp:
    bodies = {name: _unguarded(simplified(x)) for name, x in bound.attrs.items() if isinstance(x, Graph)}
    return BoundOp(bound.op, {**bound.attrs, **bodies}, bound.inputs) if bodies else bound


def _needed_without_masks(graph: Graph) -> Sequence[Step]:
    """The guards among them have lost their masks."""
    live, kept = set(graph.outputs), []
    for step in reversed(graph.steps):
        if step.bound.may_fail or not live.isdisjoint(step.outputs):
            kept.append(step._replace(inputs=step.inputs[:1]) if _is_guard(step.bound) else step)
            live.update(kept[-1].inputs)
    return kept[::-1]
