"""Turns a group of writes into a nest: its terms, the order of its axes, its chunks and its reductions."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tapewire.executor.compiler.native.host import TargetCpu
from tapewire.executor.compiler.native.llvm.elementwise import neutral, weight_of
from tapewire.executor.compiler.native.lowering.affine import Affine, Index, fixed, matching
from tapewire.executor.compiler.native.lowering.tensors import Allocation, Kind, LazyTensor, Write
from tapewire.executor.compiler.native.nests.fusion import Group
from tapewire.executor.compiler.native.nests.instructions import Launch, Pointer
from tapewire.executor.compiler.native.nests.nest import MemoryAccess, Nest, NestTerm, RangeCheck, Sink, positions_in
from tapewire.executor.compiler.native.pacing import yield_gil
from tapewire.executor.compiler.native.procedures.procedure import CHUNK_COST, USUAL_CHUNKS
from tapewire.wire.dtypes import Shape

_LONG_CHUNK_COST = 5_000_000
_LONG_CHAIN = 600
_MAX_CHUNKS = 256


class _Terms:
    """Expands lazy tensors at the loop's indices."""

    def __init__(self, group: Group) -> None:
        self.shape = group.shape or (1,)
        self.terms: dict[NestTerm, int] = {}
        self.affines: dict[Affine, int] = {}
        # Each pointer starts where its buffer is first used, so that nests differ less.
        self.pointers: dict[Allocation, tuple[int, int]] = {}
        self.origins: set[int] = set()
        # For each buffer read, its only layout; None if there are several.
        self.layouts: dict[Allocation, Affine | None] = {}
        self._stored = group.stored
        self._found: dict[tuple[LazyTensor, Index], int] = {}
        self._zero = fixed(0, len(self.shape))

    def position(self, affine: Affine) -> int:
        return self.affines.setdefault(affine, len(self.affines))

    def access(self, buffer: Allocation, where: Affine) -> MemoryAccess:
        pointer, start = self.pointers.setdefault(buffer, (len(self.pointers), where.offset))
        return MemoryAccess(pointer, self.position(where.moved(-start)))

    def narrowed(self, shape: Shape, index: Index) -> Index:
        """The index into an operand of this shape, which broadcasts."""
        index = index[len(index) - len(shape) :]
        return tuple(self._zero if n == 1 else i for n, i in zip(shape, index, strict=True)) if 1 in shape else index

    def term(self, root: LazyTensor, root_index: Index) -> int:
        found, pending = self._found, [(root, root_index)]
        while pending:  # chains are too long for recursion
            yield_gil()
            x, index = key = pending[-1]
            if key not in found:
                x = self._stored.get(x, x)
                inner = tuple(i.of(index, len(self.shape)) for i in x.detail) if x.kind is Kind.VIEW else index
                operands = [(operand, self.narrowed(operand.shape, inner)) for operand in x.operands]
                if missing := [operand for operand in operands if operand not in found]:
                    pending += reversed(missing)
                    continue
                found[key] = self._make(x, index, tuple(found[operand] for operand in operands))
            pending.pop()
        return found[root, root_index]

    def _make(self, x: LazyTensor, index: Index, operands: tuple[int, ...]) -> int:
        self.origins.add(x.origin)
        kind, detail, rank = x.kind, x.detail, len(self.shape)
        if kind is Kind.VIEW:
            return operands[0]
        if kind is Kind.POSITION:
            detail = self.position(detail.of(index, rank))
        elif kind is Kind.INSIDE:
            affine, size = detail
            detail = RangeCheck(self.position(affine.of(index, rank)), size)
        elif kind is Kind.LOAD:
            detail = self._read(x, detail, index)
        elif kind is Kind.LOOKUP:
            layout, step = detail
            kind, detail = Kind.LOAD, self._read(x, layout, index)._replace(lookup=operands[0], step=step)
            self.layouts[x.memory] = None
        return self.terms.setdefault(NestTerm(kind, x.dtype, detail, operands), len(self.terms))

    def _read(self, x: LazyTensor, layout: Affine, index: Index) -> MemoryAccess:
        where = layout.of(index, len(self.shape))
        if self.layouts.setdefault(x.memory, where) != where:
            self.layouts[x.memory] = None
        triples = zip(index, x.shape, layout.steps, strict=True)
        bounds = [
            RangeCheck(self.position(i), n) for i, n, step in triples if step and not i.stays_within(n, self.shape)
        ]
        return self.access(x.memory, where)._replace(bounds=tuple(bounds))


def _merged(shape: Shape, affines: Sequence[Affine]) -> list[tuple[int, int]]:
    """(axis, extent) of each loop, where neighbouring axes that every position runs through are one."""
    loops = [(0, shape[0])]
    for axis in range(1, len(shape)):
        if all(a.steps[axis - 1] == a.steps[axis] * shape[axis] for a in affines):
            loops[-1] = (axis, loops[-1][1] * shape[axis])
        else:
            loops.append((axis, shape[axis]))
    return loops


def _arranged(terms: _Terms, sinks: Sequence[Sink], host: TargetCpu) -> Nest:
    listed, affines = tuple(terms.terms), list(terms.affines)
    accesses = [term.detail for term in listed if term.kind is Kind.LOAD] + [sink.access for sink in sinks]
    reals = [term.dtype.itemsize for term in listed if term.dtype.kind == "f"]
    widest = host.vector_bytes // max(4, min(reals, default=max(term.dtype.itemsize for term in listed)))
    work = 4 + sum(weight_of(term.detail) for term in listed if term.kind is Kind.MAP)
    # For each term, the axes that it varies along.
    axes: list[set[int]] = []
    for term in listed:
        own = {axis for i in positions_in(term) for axis, step in enumerate(affines[i].steps) if step}
        axes.append(own.union(*(axes[i] for i in term.operands)))

    def price(loop: tuple[int, int]) -> float:
        axis, extent = loop
        steps = [affines[access.position].steps[axis] for access in accesses]
        # Lanes far apart cost a cache line each; and a reduction along the lanes ends by folding them.
        scattered = sum(8 if abs(step) < 16 else 12 for step in steps if abs(step) > 1)
        scattered += sum(12 for access in accesses if access.lookup is not None and axis in axes[access.lookup])
        reductions = sum(not affines[sink.access.position].steps[axis] for sink in sinks)
        folds = reductions * 2 * min(extent, widest).bit_length()
        return (-(-extent // widest) * work + folds) / extent + scattered

    loops = _merged(terms.shape, affines)
    vector = min(reversed(loops), key=price)
    loops = [*(loop for loop in loops if loop is not vector), vector]
    shape = tuple(extent for _, extent in loops)
    # Several registers at a time hide the latency of a chain of formulas.
    registers = 1 if shape[-1] < 16 * widest else 2 if work < _LONG_CHAIN else 4
    lanes = min(widest * registers, 1 << (shape[-1] - 1).bit_length())
    moved = tuple(Affine(a.offset, tuple(a.steps[axis] for axis, _ in loops)) for a in affines)
    return Nest(shape, moved, listed, tuple(sinks), len(terms.pointers), lanes, shape[0])


def _chunk_length(nest: Nest, writes: Sequence[Write], chunk_cost: int) -> int:
    count = min(nest.cost // chunk_cost, max(USUAL_CHUNKS, min(nest.cost // _LONG_CHUNK_COST, _MAX_CHUNKS)))
    for sink, write in zip(nest.sinks, writes, strict=True):
        if write.partial:
            count = 1
        elif write.scatter or (write.combine and not nest.affines[sink.access.position].steps[0]):
            count = min(count, math.prod(nest.shape) // (16 * write.buffer.size))  # each needs its own copy
    unit = nest.lanes if len(nest.shape) == 1 else 1
    return -(-nest.shape[0] // (max(int(count), 1) * unit)) * unit


def launches(group: Group, host: TargetCpu, op_names: Sequence[str] = (), chunk_cost: int = CHUNK_COST) -> list[Launch]:
    """The group's loop, between those that start and finish its reductions."""
    terms, sinks, targets = _Terms(group), [], []
    for write in group.writes:
        index = matching(write.value.shape, terms.shape)
        scatter = terms.term(write.scatter, terms.narrowed(write.scatter.shape, index)) if write.scatter else None
        value = terms.term(write.value, index)
        targets.append(write.target.of(index, len(terms.shape)))
        access = terms.access(write.buffer, targets[-1])._replace(lookup=scatter, step=write.step)
        sinks.append(Sink(value, access, write.combine))
        terms.origins.add(write.origin)
    nest = _arranged(terms, sinks, host)
    nest = dataclasses.replace(nest, chunk_length=_chunk_length(nest, group.writes, chunk_cost))
    pointers = [Pointer(buffer, start) for buffer, (_, start) in terms.pointers.items()]

    before: list[Launch] = []
    after: list[Launch] = []
    written, shares = [], []
    for k, (sink, write, target) in enumerate(zip(sinks, group.writes, targets, strict=True)):
        buffer, steps = write.buffer, nest.affines[sink.access.position].steps
        if write.partial:
            sink = sink._replace(revisits=write.combine is not None)
        elif write.combine is None:
            shares += [(read, buffer) for read in _same_layout(terms, write, target)]
        else:
            if nest.chunks > 1 and (write.scatter or not steps[0]):
                buffer = Allocation(buffer.dtype, buffer.size * nest.chunks)
                pointers[sink.access.pointer] = pointers[sink.access.pointer]._replace(buffer=buffer)
                sink = sink._replace(chunk_step=write.buffer.size)
                after += launches(_folding(buffer, write), host)
            if _revisits(write, steps, nest.shape):
                sink = sink._replace(revisits=True)
                before += launches(_filling(buffer, write.combine), host)
        sinks[k] = sink
        written.append(buffer)
    ops = [op_names[origin] for origin in sorted(terms.origins) if 0 <= origin < len(op_names)]
    nest = dataclasses.replace(nest, sinks=tuple(sinks))
    return [*before, Launch(list(terms.layouts), written, nest, pointers, ops, shares=shares), *after]


def _same_layout(terms: _Terms, write: Write, target: Affine) -> list[Allocation]:
    """The large buffers that are only read at the very element that is being written."""
    buffer = write.buffer
    if write.value.size != buffer.size or buffer.size < 1024:
        return []
    alike = (read for read, layout in terms.layouts.items() if layout == target)
    return [read for read in alike if (read.dtype, read.size) == (buffer.dtype, buffer.size)]


def _revisits(write: Write, steps: Sequence[int], shape: Shape) -> bool:
    """False only if each element of the target is finished by one run of the innermost loops."""
    kept = [extent for step, extent in zip(steps, shape, strict=True) if step]
    return write.scatter is not None or not all(steps[: len(kept)]) or math.prod(kept) != write.buffer.size


def _filling(buffer: Allocation, combine: str) -> Group:
    start = np.asarray(neutral(combine, buffer.dtype), buffer.dtype).tobytes()
    value = LazyTensor(Kind.NUMBER, buffer.dtype, (buffer.size,), start)
    return Group(0, (buffer.size,), [Write(value, buffer, Affine(0, (1,)), -1)])


def _folding(copies: Allocation, write: Write) -> Group:
    """Combines the chunks' copies pairwise."""
    size, dtype = write.buffer.size, copies.dtype
    parts = [LazyTensor(Kind.LOAD, dtype, (size,), Affine(i, (1,)), buffer=copies) for i in range(0, copies.size, size)]
    while len(parts) > 1:
        parts = [*parts[2:], LazyTensor(Kind.MAP, dtype, (size,), write.combine, parts[:2])]
    return Group(0, (size,), [Write(parts[0], write.buffer, Affine(0, (1,)), -1)])
