"""Lowering rules of the ops that move elements: views, joins and padding."""

import functools
import itertools
from collections.abc import Sequence

from tapewire.executor.compiler.native.llvm.ir import NEAR_STRIDE
from tapewire.executor.compiler.native.lowering.affine import Index, along, dense
from tapewire.executor.compiler.native.lowering.builder import Builder
from tapewire.executor.compiler.native.lowering.rules import rule
from tapewire.executor.compiler.native.lowering.tensors import LazyTensor, PartialWrite
from tapewire.executor.compiler.passes.loops.in_place import writes_a_part
from tapewire.executor.ops.arrays.views import strided_index, view_index
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.shapes import replaced
from tapewire.wire.dtypes import FLOAT16, Shape

_LONG_AXIS = 256


def _ranges(shape: Shape, index: tuple[slice, ...]) -> list[range]:
    return [range(size)[index[axis]] if axis < len(index) else range(size) for axis, size in enumerate(shape)]


@rule("Identity", "StopGradient", "Reshape", "ExpandDims", "Squeeze", moves=True)
def _same(b: Builder, bound: BoundOp, x: LazyTensor, *others: LazyTensor) -> LazyTensor:
    return x


@rule("_After", moves=True)
def _after(b: Builder, bound: BoundOp, x: LazyTensor, other: LazyTensor) -> LazyTensor:
    """What is computed from it waits for the other's turn, as a checkpoint needs."""
    later = b.shifted(x, x.shape, tuple(along(axis, len(x.shape)) for axis in range(len(x.shape))))
    later.level = max(later.level, other.level)
    return later


@rule("BroadcastTo", "Fill", moves=True)
def _broadcast(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    return b.broadcast(x, bound.outputs[0].shape)


def permuted(b: Builder, x: LazyTensor, order: list[int]) -> LazyTensor:
    index = tuple(along(order.index(axis), len(order)) for axis in range(len(order)))
    return b.view(x, tuple(x.shape[axis] for axis in order), index)


@rule("Transpose", moves=True)
def _transpose(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    return permuted(b, x, list(bound.attrs["perm"] or reversed(range(len(x.shape)))))


def _index(ranges: list[range]) -> Index:
    return tuple(along(axis, len(ranges), part.step * (len(part) > 1), part[0]) for axis, part in enumerate(ranges))


def cut(b: Builder, x: LazyTensor, ranges: list[range]) -> LazyTensor:
    return b.view(x, tuple(map(len, ranges)), _index(ranges))


@rule("Slice", "StridedSlice", "ReverseV2", moves=True)
def _slice(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    return cut(b, x, _ranges(x.shape, view_index(bound)))


@rule("Split", "Unpack", moves=True)
def _split(b: Builder, bound: BoundOp, x: LazyTensor) -> list[LazyTensor]:
    axis = bound.attrs["axis"]
    length = x.shape[axis] // len(bound.outputs)
    cuts = (slice(start, start + length) for start in range(0, x.shape[axis], length))
    return [cut(b, x, _ranges(x.shape, (*[slice(None)] * axis, part))) for part in cuts]


@rule("ConcatV2", "Pack", moves=True)
def _join(b: Builder, bound: BoundOp, *inputs: LazyTensor) -> LazyTensor:
    axis, shape = bound.attrs["axis"], bound.outputs[0].shape
    if bound.op.name == "Pack":
        inputs = tuple(b.reshape(x, replaced(shape, axis, 1)) for x in inputs)
    long = [i for i, x in enumerate(inputs) if x.shape[axis] > 1]
    if len(long) == 1 and len(inputs) <= 3 and shape[axis] >= _LONG_AXIS and inputs[0].dtype != FLOAT16:
        return _with_boundaries(b, inputs, long[0], shape, axis)
    layout = dense(shape)
    starts = itertools.accumulate((x.shape[axis] for x in inputs), initial=0)
    return b.assemble(shape, [(x, layout.moved(i * layout.steps[axis])) for x, i in zip(inputs, starts, strict=False)])


def _with_boundaries(b: Builder, pieces: Sequence[LazyTensor], long: int, shape: Shape, axis: int) -> LazyTensor:
    """A long piece between single slices, as a shifted state is, stays a formula, so that it fuses.

    Each condition holds all along the long piece, where the loop then needs no masks.
    """
    rank, length = len(shape), pieces[long].shape[axis]
    _, joined = _embedded(b, pieces[long], shape, _ranges(shape, (*[slice(None)] * axis, slice(long, long + length))))
    for i in reversed(range(long)):
        is_later = b.inside(shape, along(axis, rank, offset=-i - 1), shape[axis])
        joined = b.map("SelectV2", is_later, joined, pieces[i])
    for end, piece in enumerate(pieces[long + 1 :], long + length):
        joined = b.map("SelectV2", b.inside(shape, along(axis, rank), end), joined, piece)
    return joined


@rule("Tile", moves=True)
def _tile(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    shape = tuple(itertools.chain(*zip(bound.attrs["multiples"], x.shape, strict=True)))
    return b.view(x, shape, tuple(along(2 * axis + 1, len(shape)) for axis in range(len(x.shape))))


def _embedded(b: Builder, x: LazyTensor, shape: Shape, ranges: list[range]) -> tuple[LazyTensor | None, LazyTensor]:
    """Where in `shape` the ranges of step 1 or -1 lie (None for everywhere), and x laid out there."""
    signs = [-1 if part.step < 0 else 1 for part in ranges]
    index = tuple(along(axis, len(shape), signs[axis], -signs[axis] * part[0]) for axis, part in enumerate(ranges))
    bounds = [b.inside(shape, i, n) for i, n, whole in zip(index, x.shape, shape, strict=True) if n != whole]
    inside = functools.reduce(functools.partial(b.map, "LogicalAnd"), bounds) if bounds else None
    return inside, b.shifted(x, shape, index)


def padded(b: Builder, x: LazyTensor, sides: Sequence[tuple[int, int]]) -> LazyTensor:
    shape = tuple(before + size + after for (before, after), size in zip(sides, x.shape, strict=True))
    if shape == x.shape:
        return x
    ranges = [range(before, before + size) for (before, _), size in zip(sides, x.shape, strict=True)]
    inside, placed = _embedded(b, x, shape, ranges)
    assert inside is not None
    return b.map("SelectV2", inside, placed, 0)


@rule("Pad")
def _pad(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    return padded(b, x, bound.attrs["paddings"])


@rule("_SliceAdd")
def _slice_add(b: Builder, bound: BoundOp, base: LazyTensor, addend: LazyTensor) -> LazyTensor:
    ranges = _ranges(base.shape, strided_index(bound.inputs[0], **bound.attrs))
    addend = b.broadcast(addend, tuple(map(len, ranges)))
    target = dense(base.shape).of(_index(ranges), len(ranges))
    if writes_a_part(bound):
        return b.write_part(PartialWrite(target, "AddV2"), base, addend)
    strided = [axis for axis, part in enumerate(ranges) if abs(part.step) > 1 and len(part) > 1]
    if not strided:
        return _added_into(b, base, addend, ranges)
    if len(strided) == 1 and abs(ranges[strided[0]].step) <= NEAR_STRIDE:
        return _added_into_stride(b, base, addend, ranges, strided[0])
    return b.map("AddV2", base, b.combine("AddV2", addend, base.shape, target))


def _added_into(b: Builder, base: LazyTensor, addend: LazyTensor, ranges: list[range]) -> LazyTensor:
    inside, placed = _embedded(b, addend, base.shape, ranges)
    added = b.map("AddV2", base, placed)
    return added if inside is None else b.map("SelectV2", inside, added, base)


def _added_into_stride(b: Builder, base: LazyTensor, addend: LazyTensor, ranges: list[range], axis: int) -> LazyTensor:
    """A slice of step n is a run of neighbours in one of the n interleaved slices `base[i::n]`."""
    part, count = ranges[axis], abs(ranges[axis].step)
    cuts = [_ranges(base.shape, (*[slice(None)] * axis, slice(i, None, count))) for i in range(count)]
    slices = list(b.interleaved.get((base, axis, count)) or (cut(b, base, part) for part in cuts))
    (first, chosen), step = divmod(part[0], count), part.step // count
    within = [*ranges[:axis], range(first, first + step * len(part), step), *ranges[axis + 1 :]]
    slices[chosen] = _added_into(b, slices[chosen], addend, within)
    targets = [dense(base.shape).of(_index(part), len(part)) for part in cuts]
    result = b.assemble(base.shape, list(zip(slices, targets, strict=True)))
    b.interleaved[result, axis, count] = slices
    return result
