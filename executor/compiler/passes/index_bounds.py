"""Finds out beforehand whether a graph can fail, where only an index out of range could make it."""

from collections.abc import Sequence
from typing import Any

from tapewire.executor.ir.graph import Graph
from tapewire.executor.ir.graph_ops import SIDE_BY_SIDE
from tapewire.executor.ops.parallel import shards_of
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.shapes import checked_indices
from tapewire.executor.runtime.handles import Handle

# By the position of an input of a flattened graph: the length of the shortest axis that it indexes.
IndexBounds = dict[int, int]


def index_bounds(graph: Graph) -> IndexBounds | None:
    """None unless only small inputs, used as indices, can make the graph fail."""
    bounds: IndexBounds = {}
    for step in (step for step in graph.steps if step.bound.may_fail):
        found = _of_op(step.bound)
        if found is None or any(step.inputs[i] not in graph.inputs for i, _ in found):
            return None
        for i, size in found:
            position = graph.inputs.index(step.inputs[i])
            bounds[position] = min(size, bounds.get(position, size))
    return bounds


def _of_op(bound: BoundOp) -> list[tuple[int, int]] | None:
    if bound.op is SIDE_BY_SIDE:
        found = [(share.picks, index_bounds(share.graph)) for share in bound.attrs["shares"]]
        if all(bounds is not None for _, bounds in found):
            return [(picks[i], size) for picks, bounds in found for i, size in (bounds or {}).items()]
    elif bound.op.name in ("SparseSoftmaxCrossEntropyWithLogits", "GatherV2", "ScatterAdd", "ScatterUpdate"):
        return None if bound.inputs[1].large else [(1, bound.inputs[0].shape[bound.attrs.get("axis", -1)])]
    return None


def check_indices(bounds: IndexBounds, inputs: Sequence[Handle]) -> bool:
    """Raises for an index out of range. False if some are not computed yet."""
    arrays: list[Any] = []
    for x in inputs if bounds else ():
        is_whole = x.array is None or not x.spec.shards
        arrays += [x.array] * (len(x.spec.shards) or 1) if is_whole else shards_of(x.array, x.spec)
    if any(arrays[i] is None for i in bounds):
        return False
    for i, size in bounds.items():
        checked_indices("", arrays[i], size)
    return True
