"""Finds the steps that change a small part of a big tensor, and puts that tensor's other readers before them.

A plan can then write into the tensor itself.
"""

from collections import defaultdict
from collections.abc import Sequence

from tapewire.executor.ir.graph import Graph, Step, subgraphs
from tapewire.executor.ir.graph_ops import IF, LOOPS, loop_of, unchanged
from tapewire.executor.ops.record import BoundOp, View
from tapewire.executor.ops.spec import Spec
from tapewire.wire.pauses import paced

# Up to this many elements, a pass over a tensor costs no more than finding one of them.
_FEW_ELEMENTS = 32
_SHARE = 8
_WRITES = frozenset(["ScatterAdd", "ScatterUpdate", "_SliceAdd"])
# How many steps a reader may move, which keeps the pass linear.
_FURTHEST = 2000


def is_big(x: Spec) -> bool:
    return x.size > _FEW_ELEMENTS


def writes_a_part(bound: BoundOp) -> bool:
    """Whether it is an indexed write that should not visit the rest of its first input."""
    return (
        bound.op.name in _WRITES and is_big(bound.inputs[0]) and bound.inputs[0].size > _SHARE * bound.inputs[-1].size
    )


def has_partial_writes(graph: Graph) -> bool:
    bounds = (step.bound for step in paced(graph.steps))
    return any(writes_a_part(bound) or any(map(has_partial_writes, subgraphs(bound))) for bound in bounds)


def keeps_layout(bound: BoundOp) -> bool:
    """Whether its one output is its first input, perhaps in another shape."""
    return bound.op.view in (View.SAME, View.RESHAPED) and not bound.op.multiple


def _overwritten(bound: BoundOp) -> list[int]:
    if bound.op is IF:
        same = [unchanged(branch) for branch in subgraphs(bound)]
        changed = {x for k, x in enumerate(bound.outputs) if k not in same[0] or same[0][k] != same[1].get(k)}
        candidates = [i for i, x in enumerate(bound.inputs) if x in changed]
    elif bound.op in LOOPS:
        loop = loop_of(bound)
        fixed = unchanged(loop.body)
        candidates = [k for k in range(loop.carries) if fixed.get(k) != k]
    else:
        return [0] if writes_a_part(bound) else []
    candidates = [i for i in candidates if is_big(bound.inputs[i])]
    return candidates if candidates and any(map(has_partial_writes, subgraphs(bound))) else []


class PartialWrites:
    """For a graph: which steps would write into which tensors. A tensor stands for its reshapes too."""

    def __init__(self, graph: Graph) -> None:
        self._sources: dict[int, int] = {}
        self.writers: dict[Step, list[int]] = {}
        repeated = set()
        for step in paced(graph.steps):
            if keeps_layout(step.bound):
                self._sources[step.outputs[0]] = self.source(step.inputs[0])
            elif step.bound.op.name == "BroadcastTo":  # it has no memory to write into
                repeated.add(step.outputs[0])
            elif targets := {self.source(step.inputs[i]) for i in _overwritten(step.bound)} - repeated:
                self.writers[step] = sorted(targets)
        self._targets = {slot for targets in self.writers.values() for slot in targets}

    def source(self, slot: int) -> int:
        return self._sources.get(slot, slot)

    def read_by(self, step: Step) -> set[int]:
        """The tensors that are written somewhere, and whose elements this step reads."""
        if not self._targets or keeps_layout(step.bound):
            return set()
        return self._targets.intersection(map(self.source, step.inputs))


def readers_first(graph: Graph) -> Graph:
    writes = PartialWrites(graph)
    if not writes.writers:
        return graph
    readers: dict[int, list[Step]] = defaultdict(list)
    for step in paced(graph.steps):
        for slot in writes.read_by(step):
            readers[slot].append(step)
    steps = list(graph.steps)
    places = {step: i for i, step in enumerate(paced(steps))}
    for writer, targets in paced(writes.writers.items()):
        for target in targets:
            start = places[writer]
            late = [step for step in readers[target][-_FURTHEST:] if places[step] > start]
            if late and (stop := 1 + max(places[step] for step in late)) - start <= _FURTHEST:
                steps[start:stop] = _pulled_ahead(steps[start:stop], late)
                places.update(zip(steps[start:stop], range(start, stop), strict=True))
    return Graph(graph.specs, graph.inputs, graph.constants, steps, graph.outputs, graph.footprint)


def _pulled_ahead(steps: Sequence[Step], readers: Sequence[Step]) -> Sequence[Step]:
    """The readers and what they need, then the other steps. Nothing moves if they need the first step."""
    early, needed = set(readers), set[int]()
    for step in paced(reversed(steps)):
        if step in early or not needed.isdisjoint(step.outputs):
            early.add(step)
            needed.update(step.inputs)
    return steps if steps[0] in early else sorted(steps, key=lambda step: step not in early)
