"""Splits the gradient of a branch or of a loop's turn in two: what the forward pass saves, and the rest.

What is saved are the *residuals*. By default a turn saves its carries, and the backward pass computes the rest again.
A result is saved in its inputs' place if it is much smaller, as one element of a long carry is, or dear to compute.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tapewire.executor.compiler.passes.loops.in_place import is_big
from tapewire.executor.ir.graph import Graph, Step
from tapewire.executor.ops.record import BoundOp
from tapewire.wire.pauses import paced

_LOOKUPS = frozenset(["GatherV2", "Slice", "StridedSlice"])
_PRODUCTS = frozenset(["MatMul", "BatchMatMulV2", "Einsum", "Conv2D", "Conv2DTranspose"])
_SOLVES = frozenset(["Cholesky", "MatrixInverse", "MatrixSolve", "MatrixTriangularSolve", "LogMatrixDeterminant"])
# A dear result is not saved if it is more than this many times the size of what it would be computed from.
_MOST_GROWTH = 4
# Any other is saved if an input has this many times its elements.
_LEAST_SHRINKAGE = 2


class Split(NamedTuple):
    """The two parts of a graph. Its slots name the tensors of both."""

    graph: Graph
    # The steps that read no cotangent.
    known: Sequence[Step]
    residuals: Sequence[int]
    # The inputs that the backward part reads as they are.
    read: Collection[int]
    steps: Sequence[Step]

    def forward(self, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
        """Gives these outputs, then the residuals. It leaves out the checks that the first forward pass has made."""
        graph, live, steps = self.graph, {*outputs, *self.residuals}, []
        for step in paced(reversed(self.known)):
            if not live.isdisjoint(step.outputs):
                live.update(step.inputs)
                steps.append(step)
        return Graph(graph.specs, inputs, graph.constants, steps[::-1], [*outputs, *self.residuals], graph.footprint)

    def backward(self, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
        """`inputs` include the cotangents, the residuals and those in `read`."""
        return Graph(self.graph.specs, inputs, self.graph.constants, self.steps, outputs, self.graph.footprint)


def split(
    graph: Graph, cotangents: Sequence[int], gradients: Sequence[int], carries: Sequence[int], rows: Sequence[int]
) -> Split:
    """Each argument lists slots. Inputs that are in none are the same in every turn.

    A carry that the backward part reads becomes a residual. It can read a row at no cost.
    """
    unknown, carried, varying = set(cotangents), set(carries), {*carries, *rows}
    known, rest = list[Step](), list[Step]()
    for step in paced(graph.steps):
        for slots in (unknown, carried, varying):
            if not slots.isdisjoint(step.inputs):
                slots.update(step.outputs)
        (known if unknown.isdisjoint(step.inputs) else rest).append(step)

    needed, kept = set(gradients), set[Step]()
    for step in paced(reversed(rest)):
        if step.bound.may_fail or not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
            kept.add(step)
    saved, sums = [], _sums_of_products(graph, known, carried, varying)
    for step in paced(reversed(known)):
        if wanted := [slot for slot in step.outputs if slot in needed]:
            if wanted[0] in sums or _is_worth_saving(graph, step, wanted, carried, varying):
                saved.append(step)
            else:
                needed.update(step.inputs)
                kept.add(step)
    residuals = [slot for slot in carries if slot in needed]
    for step in paced(reversed(saved)):
        if all(slot in needed or slot in graph.constants for slot in step.inputs) and not _is_dear(step.bound):
            kept.add(step)  # all that it reads is there anyway
        else:
            residuals += [slot for slot in step.outputs if slot in needed]
    read = needed.intersection(graph.inputs).difference(cotangents, carries)
    return Split(graph, known, residuals, read, [step for step in paced(graph.steps) if step in kept])


def _is_dear(bound: BoundOp) -> bool:
    if bound.op.name in _PRODUCTS:
        return any(map(is_big, bound.inputs))
    return bound.op.name in _SOLVES or bound.op.runs_graphs


def _sums_of_products(
    graph: Graph, known: Sequence[Step], carried: Collection[int], varying: Collection[int]
) -> Collection[int]:
    """The sums that are no larger than a product in them which would be saved. Saving them spares the other terms."""
    readers, found = Counter(slot for step in paced(graph.steps) for slot in step.inputs), set[int]()
    for step in paced(known):
        if step.bound.op.name in ("AddV2", "BiasAdd"):
            alike = (slot for slot in step.inputs if graph.specs[slot] is step.bound.outputs[0] and readers[slot] == 1)
            found.update(() if found.isdisjoint(alike) else step.outputs)
        elif step.bound.op.name in _PRODUCTS and _is_dear(step.bound):
            found.update(step.outputs if _is_worth_saving(graph, step, step.outputs, carried, varying) else ())
    return found


def _is_worth_saving(
    graph: Graph, step: Step, wanted: Sequence[int], carried: Collection[int], varying: Collection[int]
) -> bool:
    def nbytes(slots: Sequence[int]) -> int:
        return sum(graph.specs[slot].nbytes for slot in slots)

    bound, own = step.bound, nbytes(wanted)
    if _is_dear(bound) and own <= _MOST_GROWTH * nbytes([slot for slot in step.inputs if slot in varying]):
        return True
    # What this loop only looks into may be a carry of the loop around it.
    looks_up = (bound.op.name in _LOOKUPS or bound.op.runs_graphs) and not any(graph.specs[x].large for x in wanted)
    looks_up = looks_up and (wanted[0] in varying or not any(is_big(graph.specs[slot]) for slot in wanted))
    sizes = (graph.specs[x].size for x in step.inputs if is_big(graph.specs[x]) and (looks_up or x in carried))
    return _LEAST_SHRINKAGE * sum(graph.specs[slot].size for slot in wanted) <= max(sizes, default=0)
