"""Lowering rules of the ops that read or write at indices which are run-time values."""

import math

from tapewire.executor.compiler.native.lowering.affine import Affine, dense
from tapewire.executor.compiler.native.lowering.builder import Builder
from tapewire.executor.compiler.native.lowering.rules import rule
from tapewire.executor.compiler.native.lowering.tensors import Kind, LazyTensor, PartialWrite
from tapewire.executor.compiler.passes.loops.in_place import writes_a_part
from tapewire.executor.ops.math.reductions import accumulator
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.shapes import replaced
from tapewire.wire.dtypes import FLOAT64, INT64, Shape

# An addition that is not in place visits all of its base, where NumPy visits the part. So the base must be small, or
# the part a fair share of it.
_SMALL_BASE = 4096
_SHARE = 16


def checked_indices(b: Builder, x: LazyTensor, size: int, lowest: float = 0) -> LazyTensor:
    """x as int64; the program fails unless it is whole and from `lowest` up to `size`. Then it gives 0."""
    x = b.cast(x, FLOAT64 if x.dtype.kind == "f" else INT64)
    valid = b.map("LogicalAnd", b.map("GreaterEqual", x, lowest), b.map("Less", x, size))
    if x.dtype == FLOAT64:
        valid = b.map("LogicalAnd", valid, b.map("Equal", b.map("Floor", x), x))
    b.refuse(b.map("LogicalNot", valid))
    return b.cast(b.map("SelectV2", valid, x, 0), INT64)


@rule("GatherV2")
def _gather(b: Builder, bound: BoundOp, params: LazyTensor, indices: LazyTensor) -> LazyTensor:
    axis = bound.attrs["axis"]
    indices = checked_indices(b, indices, params.shape[axis])
    if params.kind is Kind.NUMBER:
        return b.number(params.number, params.dtype, bound.outputs[0].shape)
    return b.lookup(params, axis, indices)


@rule("OneHot")
def _one_hot(b: Builder, bound: BoundOp, indices: LazyTensor) -> LazyTensor:
    depth = bound.attrs["depth"]
    chosen = b.reshape(checked_indices(b, indices, depth, -1), (*indices.shape, 1))
    return b.cast(b.map("Equal", chosen, b.position((depth,), 0)), bound.outputs[0].dtype)


def _scattering(shape: Shape, axis: int, indices: LazyTensor, combine: str | None) -> PartialWrite:
    steps = dense(shape).steps
    return PartialWrite(Affine(0, (*steps[:axis], *[0] * len(indices.shape), *steps[axis + 1 :])), combine, steps[axis])


def _against_rows(b: Builder, indices: LazyTensor, shape: Shape, axis: int) -> LazyTensor:
    return b.reshape(indices, (*indices.shape, *[1] * (len(shape) - axis - 1)))


def _scattered(b: Builder, rows: LazyTensor, shape: Shape, axis: int, indices: LazyTensor) -> LazyTensor:
    target, _, step = _scattering(shape, axis, indices, "AddV2")
    wide = b.cast(rows, accumulator(rows.dtype, indices.size))
    return b.cast(b.combine("AddV2", wide, shape, target, _against_rows(b, indices, shape, axis), step), rows.dtype)


def _written(
    b: Builder, base: LazyTensor, axis: int, indices: LazyTensor, values: LazyTensor, combine: str | None
) -> LazyTensor:
    """With the indices along one axis, they are gone through in order however the loops are nested."""
    indices = b.reshape(checked_indices(b, indices, base.shape[axis]), (indices.size,))
    rows = b.reshape(values, replaced(base.shape, axis, indices.size))
    what = _scattering(base.shape, axis, indices, combine)
    return b.write_part(what, base, rows, _against_rows(b, indices, base.shape, axis))


@rule("ScatterAdd", "_AssignAddRows")
def _scatter_add(
    b: Builder, bound: BoundOp, base: LazyTensor, indices: LazyTensor, addend: LazyTensor
) -> LazyTensor | None:
    axis = bound.attrs.get("axis", 0)
    if writes_a_part(bound) and accumulator(base.dtype, indices.size) == base.dtype:
        return _written(b, base, axis, indices, addend, "AddV2")
    if base.size > max(_SMALL_BASE, _SHARE * addend.size):
        return None
    rows = b.reshape(addend, replaced(base.shape, axis, *indices.shape))
    added = b.map("AddV2", base, _scattered(b, rows, base.shape, axis, checked_indices(b, indices, base.shape[axis])))
    return b.next_value(base, added) if bound.op.updates else added


@rule("ScatterUpdate")
def _scatter_update(
    b: Builder, bound: BoundOp, base: LazyTensor, indices: LazyTensor, values: LazyTensor
) -> LazyTensor:
    axis = bound.attrs["axis"]
    if writes_a_part(bound) or indices.size > 1:
        return _written(b, base, axis, indices, values, None)
    index = b.reshape(checked_indices(b, indices, base.shape[axis]), ())
    chosen = b.map("Equal", b.position(base.shape, axis), index)
    return b.map("SelectV2", chosen, b.reshape(values, replaced(base.shape, axis, 1)), base)


@rule("UnsortedSegmentSum")
def _segment_sum(b: Builder, bound: BoundOp, data: LazyTensor, ids: LazyTensor) -> LazyTensor:
    shape = bound.outputs[0].shape
    ids = checked_indices(b, ids, shape[0], math.nextafter(-(2.0**63), 0) if ids.dtype.kind == "f" else -(2**63))
    kept = b.reshape(b.map("GreaterEqual", ids, 0), (*ids.shape, *[1] * (len(shape) - 1)))
    return _scattered(b, b.map("SelectV2", kept, data, 0), shape, 0, b.map("Maximum", ids, 0))
