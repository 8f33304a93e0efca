"""A nest is loops around a straight run of terms. It names no buffer, so equal nests share their code."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from tapewire.executor.compiler.native.llvm.elementwise import LANE_BY_LANE, weight_of
from tapewire.executor.compiler.native.llvm.ir import NEAR_STRIDE
from tapewire.executor.compiler.native.lowering.affine import Affine
from tapewire.executor.compiler.native.lowering.tensors import Kind
from tapewire.wire.dtypes import DType, Shape

_NS_PER_INSTRUCTION = 0.14
_NS_PER_BYTE = 0.015
_NS_PER_ROW = 1.0
_MOST_COLUMNS = 32


class RangeCheck(NamedTuple):
    """Holds where 0 <= position < size."""

    position: int
    size: int


class MemoryAccess(NamedTuple):
    """An element of one of the nest's pointers. Positions are indices into the nest's `affines`."""

    pointer: int
    position: int
    # Outside these there is nothing to read.
    bounds: tuple[RangeCheck, ...] = ()
    # A term, which times `step` is added to the position.
    lookup: int | None = None
    step: int = 0


class NestTerm(NamedTuple):
    """One value of a loop. By kind, the detail is bytes, a MemoryAccess, a formula, a position or a RangeCheck."""

    kind: Kind
    dtype: DType
    detail: Any
    operands: tuple[int, ...] = ()


class Sink(NamedTuple):
    """A store of a term, or a reduction of it by the formula `combine`."""

    term: int
    access: MemoryAccess
    combine: str | None = None
    # Whether a reduction visits its target more than once, and so must combine with what is there.
    revisits: bool = False
    # Each chunk has its own copy of the target, this many elements after the last.
    chunk_step: int = 0


@dataclass(frozen=True)
class Nest:
    """The last axis is vectorised. The first is cut into chunks, which threads may run side by side."""

    shape: Shape
    affines: tuple[Affine, ...]
    terms: tuple[NestTerm, ...]
    sinks: tuple[Sink, ...]
    pointers: int
    lanes: int
    chunk_length: int

    @property
    def chunks(self) -> int:
        return -(-self.shape[0] // self.chunk_length)

    @property
    def vectors(self) -> int:
        return math.prod(self.shape[:-1]) * -(-self.shape[-1] // self.lanes)

    @functools.cached_property
    def depths(self) -> list[int]:
        """For each term, the innermost axis that it varies along; -1 if there is none."""
        last = [max((axis for axis, step in enumerate(a.steps) if step), default=-1) for a in self.affines]
        depths: list[int] = []
        for term in self.terms:
            depths.append(max([-1, *(depths[i] for i in term.operands), *(last[i] for i in positions_in(term))]))
        return depths

    @functools.cached_property
    def columns(self) -> list[list[Sink]]:
        """The sets of stores that together fill short rows, one row for each lane. Each set is one wide store."""
        alike = defaultdict(list)
        for sink in self.sinks:
            if sink.combine is None and sink.access.lookup is None:
                alike[sink.access.pointer, self.affines[sink.access.position].steps].append(sink)
        found = []
        for (_, steps), sinks in alike.items():
            by_offset = {self.affines[sink.access.position].offset: sink for sink in sinks}
            row = range(min(by_offset), min(by_offset) + steps[-1])
            if self.lanes > 1 and 1 < len(row) <= _MOST_COLUMNS and by_offset.keys() == set(row):
                found.append([by_offset[offset] for offset in row])
        return found

    @functools.cached_property
    def cost(self) -> float:
        """Rough nanoseconds."""
        rank, size = len(self.shape), math.prod(self.shape)
        rows, vectors = size // self.shape[-1], self.vectors
        instructions, moved = 4.0 * vectors, 0
        for term, depth in zip(self.terms, self.depths, strict=True):
            weight = weight_of(term.detail) if term.kind is Kind.MAP else 0
            if depth < rank - 1:
                instructions += weight * math.prod(self.shape[: depth + 1])
            elif weight >= LANE_BY_LANE:
                instructions += weight * vectors * self.lanes / 4
            else:
                instructions += weight * vectors * max(1, self.lanes * term.dtype.itemsize / 64)
        accesses = [(t.detail, t.dtype) for t in self.terms if t.kind is Kind.LOAD]
        together = {sink.access for sinks in self.columns for sink in sinks}
        for access, dtype in accesses + [(sink.access, self.terms[sink.term].dtype) for sink in self.sinks]:
            steps = self.affines[access.position].steps
            moved += dtype.itemsize * math.prod(n for n, step in zip(self.shape, steps, strict=True) if step)
            gathered = access.lookup is not None and self.depths[access.lookup] == rank - 1
            if gathered or not (-1 <= steps[-1] <= NEAR_STRIDE or access in together):
                instructions += 6 * size
        if vectors == 1:  # nothing hides the latency of one formula after another
            instructions *= 2.5
        reductions = sum(sink.combine is not None for sink in self.sinks)
        return instructions * _NS_PER_INSTRUCTION + moved * _NS_PER_BYTE + rows * (1 + reductions) * _NS_PER_ROW


def positions_in(term: NestTerm) -> list[int]:
    if term.kind is Kind.LOAD:
        return [term.detail.position, *(position for position, _ in term.detail.bounds)]
    if term.kind is Kind.INSIDE:
        return [term.detail.position]
    return [term.detail] if term.kind is Kind.POSITION else []
