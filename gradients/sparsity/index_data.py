"""Which tensors' values decide a pattern: the indices, the conditions of While loops, and all that they come from."""

from collections.abc import Collection
from typing import TypeAlias

from tapewire.executor.ir.graph import Graph
from tapewire.executor.ir.graph_ops import CALL, COUNTED, IF, SCAN, WHILE
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.ops.record import BoundOp
from tapewire.gradients.sparsity.families import index_positions
from tapewire.wire.pauses import paced

# Among the inputs, or the outputs, of a graph or an op.
Positions: TypeAlias = frozenset[int]

# Their kernels look only at their input's dtype and shape.
FROM_SPEC = frozenset(["ZerosLike", "OnesLike", "Shape", "Size", "Rank"])


def positions_in(slots: Collection[int], chosen: Collection[int]) -> Positions:
    return frozenset(i for i, slot in enumerate(slots) if slot in chosen)


@cached_in_notes
def needed_slots(graph: Graph, outputs: Positions, sources: Positions | None) -> frozenset[int]:
    """For the rules, and for the values of these outputs. Without `sources`, any input may be one."""
    moving = {slot for i, slot in enumerate(graph.inputs) if sources is None or i in sources}
    for _, reads, writes in paced(graph.steps):
        if not moving.isdisjoint(reads):
            moving.update(writes)
    needed = {graph.outputs[k] for k in outputs}
    for bound, reads, writes in paced(graph.steps[::-1]):
        if (wanted := positions_in(writes, needed)) or not moving.isdisjoint(writes):
            needed.update(reads[i] for i in _needed_operands(bound, wanted, positions_in(reads, moving)))
    return frozenset(needed)


@cached_in_notes
def needed_results(graph: Graph, outputs: Positions) -> list[Positions]:
    """The same, as the needed outputs of each step."""
    needed = needed_slots(graph, outputs, None)
    return [positions_in(step.outputs, needed) for step in paced(graph.steps)]


def needed_inputs(graph: Graph, outputs: Positions, sources: Positions | None = None) -> Positions:
    return positions_in(graph.inputs, needed_slots(graph, outputs, sources))


@cached_in_notes
def needed_each_turn(body: Graph, carries: int, outputs: Positions) -> Positions:
    """The outputs of a loop's body whose values are needed: these, and the carries that the next turn needs."""
    while not (more := {i for i in needed_inputs(body, outputs) if i < carries}) <= outputs:
        outputs |= more
    return outputs


def _needed_operands(bound: BoundOp, wanted: Positions, moving: Positions) -> Collection[int]:
    attrs = bound.attrs
    if bound.op is CALL:
        # A custom rule is not traced yet, and may index by any of the integers.
        integers = [i for i, spec in enumerate(bound.inputs) if attrs["custom"] and spec.dtype.kind in "iu"]
        return needed_inputs(attrs["graph"], wanted, moving).union(integers)
    if bound.op is IF:
        arguments = {i + 1 for branch in attrs.values() for i in needed_inputs(branch, wanted)}
        return arguments | {0} if wanted else arguments
    if bound.op is COUNTED:
        return {0, *(i + 1 for i in needed_inputs(attrs["family"](1), wanted))}
    if bound.op in (SCAN, WHILE):
        body = attrs["body"]
        carries = attrs["carries"] if bound.op is SCAN else len(body.outputs)
        outputs = wanted if bound.op is SCAN else frozenset({0, *wanted} - {carries})
        outputs = needed_each_turn(body, carries, outputs)
        return needed_inputs(body, outputs).union(k for k in outputs if k < carries)
    return range(len(bound.inputs)) if wanted and bound.op.name not in FROM_SPEC else index_positions(bound)
