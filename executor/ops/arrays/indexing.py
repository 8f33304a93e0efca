"""Ops that look up, add into or overwrite some positions of a tensor."""

import functools
import math
from typing import Any

import numpy as np

from tapewire.executor.ops import attrs
from tapewire.executor.ops.arrays.building import filled
from tapewire.executor.ops.arrays.views import STRIDED_ATTRS, strided_index
from tapewire.executor.ops.math.reductions import accumulator
from tapewire.executor.ops.record import NO_TEMPORARIES, BoundOp, Kernel, Role, define, numbers, per_element, with_attrs
from tapewire.executor.ops.shapes import checked_indices, like_input, replaced, whole_numbers
from tapewire.executor.ops.spec import Spec, spec
from tapewire.wire.dtypes import FLOAT64, Array
from tapewire.wire.errors import InvalidArgumentError


def _along(axis: int, indices: Array) -> Any:
    return (*[slice(None)] * axis, indices)


def _gather(params: Array, indices: Array, axis: int, out: Array | None = None) -> Any:
    checked = checked_indices("indices", indices, params.shape[axis])
    if not params.flags.c_contiguous:  # np.take would first copy the whole table
        return np.array(params[_along(axis, checked)], order="C")
    # Any mode but the default lets NumPy write straight into `out`.
    return np.take(params, checked, axis, out, mode="clip")


def add_rows(target: Array, indices: Array, rows: Array) -> None:
    """`target[indices] += rows` with repeats added up, at a cost that does not depend on the target."""
    if indices.size == 0 or rows.size == 0:
        return
    order = np.argsort(indices, axis=None, kind="stable")
    ordered = indices.reshape(-1)[order]
    starts = np.flatnonzero(np.concatenate(([True], ordered[1:] != ordered[:-1])))
    rows = rows.reshape(indices.size, *target.shape[1:])[order]
    if len(starts) < len(order):
        rows = np.add.reduceat(rows, starts, 0, accumulator(rows.dtype, len(order) - len(starts) + 1))
    target[ordered[starts]] += rows


def _infer_segment_sum(data: Spec, segment_ids: Spec, num_segments: int) -> Spec:
    if data.shape[: segment_ids.rank] != segment_ids.shape:
        raise InvalidArgumentError(
            f"'segment_ids' has shape {list(segment_ids.shape)}, which must be how the shape of 'data', "
            f"{list(data.shape)}, begins."
        )
    return data.with_shape((num_segments, *data.shape[segment_ids.rank :]))


def _segment_sum(bound: BoundOp) -> Kernel:
    def kernel(data: Array, segment_ids: Array, out: Array | None = None) -> Array:
        ids = whole_numbers("segment_ids", segment_ids)
        kept = ids >= 0
        if not kept.all():
            ids, data = ids[kept], np.asarray(data)[kept]
        result = filled(bound.outputs[0], 0, out)
        add_rows(result, checked_indices("segment_ids", ids, len(result)), data)
        return result

    return kernel


def writable_copy(x: Array, out: Array | None) -> Array:
    """x in `out`. When the executor has handed over x's own buffer, nothing is copied."""
    if out is None:
        return np.array(x, order="C")
    if not np.may_share_memory(x, out):
        np.copyto(out, x)
    return out


def _slice_add(bound: BoundOp) -> Kernel:
    index: Any = (*strided_index(bound.inputs[0], **bound.attrs), ...)

    def kernel(base: Array, addend: Array, out: Array | None = None) -> Array:
        result = writable_copy(base, out)
        result[index] += addend
        return result

    return kernel


def infer_scatter(base: Spec, indices: Spec, values: Spec, axis: int, **_: Any) -> Spec:
    if values.shape != (wanted := replaced(base.shape, axis, *indices.shape)):
        raise InvalidArgumentError(
            f"the values have shape {list(values.shape)}, but the slices at the indices have {list(wanted)}."
        )
    return base


def scatter_add(base: Array, indices: Array, addend: Array, axis: int, out: Array | None = None) -> Array:
    checked = checked_indices("indices", indices, base.shape[axis])
    result = writable_copy(base, out)
    if checked.size == 1:
        result[_along(axis, checked)] += addend.reshape(replaced(base.shape, axis, *checked.shape))
        return result
    rows = addend.reshape(replaced(base.shape, axis, checked.size))
    add_rows(np.moveaxis(result, axis, 0), checked, np.moveaxis(rows, axis, 0))
    return result


def scatter_update(
    base: Array, indices: Array, values: Array, axis: int, distinct: bool, out: Array | None = None
) -> Array:
    checked = checked_indices("indices", indices, base.shape[axis]).reshape(-1)
    rows = values.reshape(replaced(base.shape, axis, checked.size))
    if not distinct and checked.size > 1:  # NumPy does not promise which of several writes stays
        checked, from_end = np.unique(checked[::-1], return_index=True)
        rows = np.take(rows, indices.size - 1 - from_end, axis)
    result = writable_copy(base, out)
    result[_along(axis, checked)] = rows
    return result


def _one_hot(bound: BoundOp) -> Kernel:
    depth = bound.attrs["depth"]

    def kernel(indices: Array, out: Array | None = None) -> Array:
        columns = whole_numbers("indices", indices).reshape(-1)
        rows = np.flatnonzero(columns != -1)
        checked_indices("indices", np.where(indices == -1, 0, indices) if len(rows) else rows, depth)
        result = filled(bound.outputs[0], 0, out)
        result.reshape(len(columns), depth)[rows, columns[rows]] = 1
        return result

    return kernel


def adding_temporaries(indices: Spec, rows: Spec) -> float:
    """The indices are sorted, and the rows are copied, perhaps widened, and summed."""
    return 64 * indices.size + rows.size * (3 * rows.dtype.itemsize + 16 * (rows.dtype != FLOAT64))


def _lookup_cost(bound: BoundOp) -> float:
    return 5000 + 10 * bound.inputs[1].size + 2 * bound.outputs[0].size


def _sorting_cost(bound: BoundOp) -> float:
    count = bound.inputs[1].size
    return 15_000 + 8 * count * math.log2(count + 2) + per_element(3)(bound)


define(
    "GatherV2",
    "The slices of `params` along `axis` at `indices`. An index out of range, or negative, fails.",
    {"params": Role.OPERAND, "indices": Role.INDEX},
    lambda params, indices, axis: params.with_shape(replaced(params.shape, axis, *indices.shape)),
    with_attrs(_gather),
    attrs={"axis": attrs.AXIS.optional(0)},
    cost=_lookup_cost,
    temporaries=lambda bound: 24 * bound.inputs[1].size + 2 * bound.outputs[0].nbytes,
    may_fail=True,
    aliases=("Gather",),
)
define(
    "UnsortedSegmentSum",
    "Row i is the sum of the data whose id is i. Negative ids are left out; one too large fails.",
    {"data": Role.OPERAND, "segment_ids": Role.INDEX},
    _infer_segment_sum,
    _segment_sum,
    attrs={"num_segments": attrs.integer(0)},
    dtypes=numbers,
    cost=_sorting_cost,
    temporaries=lambda bound: adding_temporaries(*bound.inputs[::-1]),
    may_fail=True,
)
define(
    "OneHot",
    "A new last axis of `depth`, with 1 at each index. -1 gives zeros; any other out of range fails.",
    {"indices": Role.INDEX},
    lambda indices, depth, dtype: spec(dtype, (*indices.shape, depth)),
    _one_hot,
    attrs={"depth": attrs.integer(0), "dtype": attrs.DTYPE.optional("float64")},
    temporaries=lambda bound: 48 * bound.inputs[0].size,
    may_fail=True,
    differentiable=False,
)

# Each writes into a copy of its first input, or into that input itself once nothing else needs it.
_adding = functools.partial(
    define, infer=like_input(0), temporaries=lambda bound: adding_temporaries(*bound.inputs[1:]), overwrites=(0,)
)
_adding(
    "_SliceAdd",
    "`base` with `addend` added to a strided slice of it: the adjoint of StridedSlice.",
    "base addend",
    kernel=_slice_add,
    attrs=STRIDED_ATTRS,
    temporaries=NO_TEMPORARIES,
)
_adding(
    "ScatterAdd",
    "`base` with `addend` added to its slices along `axis` at `indices`, once for each time that they are named.",
    {"base": Role.OPERAND, "indices": Role.INDEX, "addend": Role.OPERAND},
    infer=infer_scatter,
    kernel=with_attrs(scatter_add),
    attrs={"axis": attrs.AXIS.optional(0)},
    cost=_sorting_cost,
    may_fail=True,
)
_adding(
    "ScatterUpdate",
    "`base` with `values` at `indices` along `axis`. Of repeats the last stays; `distinct` promises there are none.",
    {"base": Role.OPERAND, "indices": Role.INDEX, "values": Role.OPERAND},
    infer=infer_scatter,
    kernel=with_attrs(scatter_update),
    attrs={"axis": attrs.AXIS.optional(0), "distinct": attrs.FLAG},
    cost=_sorting_cost,
    may_fail=True,
)
_adding(
    "_AssignAddRows",
    "Adds rows to a variable at `indices`, which a lookup has already found to be in range.",
    {"variable": Role.VARIABLE, "indices": Role.INDEX, "rows": Role.OPERAND},
    kernel=lambda bound: functools.partial(scatter_add, axis=0),
    cost=_sorting_cost,
)
