"""Operators that look elements up, or write them, at positions that are data."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from tapewire.executor.ops.assignment import assigned, incremented
from tapewire.executor.ops.notation import op
from tapewire.frontends.onnx.operators.node import Node, lengthwise, number, require_table
from tapewire.frontends.onnx.operators.registry import Fixed, operator
from tapewire.library.operands import (
    along,
    as_dtype,
    axis_in,
    flat_or_along,
    moved,
    positions,
    require_rank,
    select,
    truth,
)
from tapewire.library.static import static
from tapewire.wire.dtypes import FLOAT64, INT64
from tapewire.wire.errors import InvalidArgumentError

_Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]
_COMBINING = {"mul": "Mul", "max": "Maximum", "min": "Minimum"}


def elements(indices: Any, axis: int) -> tuple[Any, ...]:
    """The NumPy index that takes `indices` along one axis, and each of their own positions along the others."""
    return tuple(
        indices if other == axis else lengthwise(positions(indices, size), other, indices.ndim)
        for other, size in enumerate(indices.shape)
    )


def _tuples(x: Any, indices: Any, batch_dims: int = 0) -> tuple[Any, ...]:
    """The NumPy index of the slices whose positions lie along the last axis of `indices`."""
    require_rank(indices, "indices", batch_dims + 1)
    if batch_dims < 0 or batch_dims + indices.shape[-1] > x.ndim:
        raise InvalidArgumentError(f"indices of shape {list(indices.shape)} do not fit data of {list(x.shape)}.")
    batches = [lengthwise(positions(x, indices.shape[axis]), axis, indices.ndim - 1) for axis in range(batch_dims)]
    return (*batches, *(indices[..., k] for k in range(indices.shape[-1])))


@operator("Gather")
def _gather(x: Any, indices: Fixed, *, node: Node, axis: int) -> Any:
    axis, known = axis_in(x.ndim, axis), None if indices.ndim else node.folded(indices)
    if known is not None and -x.shape[axis] <= known < x.shape[axis]:
        return along(x, axis, int(known))  # a view, which cannot fail
    return along(x, axis, indices)


@operator("GatherElements")
def _gather_elements(x: Any, indices: Fixed, *, axis: int) -> Any:
    require_rank(indices, "indices", x.ndim, x.ndim)
    return x[elements(indices, axis_in(x.ndim, axis))]


@operator("GatherND")
def _gather_nd(x: Any, indices: Fixed, *, batch_dims: int = 0) -> Any:
    index, rest = _tuples(x, indices, batch_dims), x.shape[batch_dims + indices.shape[-1] :]
    if indices.shape[-1]:
        return x[index]
    apart = x.reshape(*x.shape[:batch_dims], *[1] * (indices.ndim - 1 - batch_dims), *rest)
    return op("BroadcastTo", apart, shape=(*indices.shape[:-1], *rest))


@operator("ScatterElements", "Scatter")
def _scatter_elements(x: Any, indices: Fixed, updates: Any, *, axis: int, reduction: _Reduction = "none") -> Any:
    require_rank(indices, "indices", x.ndim, x.ndim)
    return _scattered(x, elements(indices, axis_in(x.ndim, axis)), updates, reduction)


@operator("ScatterND")
def _scatter_nd(x: Any, indices: Fixed, updates: Any, *, reduction: _Reduction = "none") -> Any:
    if index := _tuples(x, indices):
        return _scattered(x, index, updates, reduction)
    return _scattered(x[None], (op("Sum", indices, axis=-1),), updates, reduction)[0]


def _scattered(x: Any, index: tuple[Any, ...], updates: Any, reduction: str) -> Any:
    if reduction == "none":
        return assigned(x, index, updates)
    if reduction == "add":
        return incremented(x, index, updates)
    if reduction == "mean":
        wide = FLOAT64 if x.dtype.kind == "f" else INT64
        total = incremented(x.astype(wide), index, updates.astype(wide))
        count = incremented(op("OnesLike", total), index, 1)
        return (total / count if wide == FLOAT64 else total // count).astype(x.dtype)
    places = positions(x, x.size).reshape(x.shape)[index]
    values = op("BroadcastTo", updates, shape=places.shape).reshape(-1)
    combined = _combined(
        lambda a, b: op(_COMBINING[reduction], a, b), x.reshape(-1), places.reshape(-1), values.reshape(-1)
    )
    return combined.reshape(x.shape)


def _combined(combine: Callable[[Any, Any], Any], x: Any, places: Any, values: Any) -> Any:
    """Sorted by place, each value takes in those before it, in doubling strides. The last of a place is written."""
    order = op("ArgSort", places)
    places, values = op("GatherV2", places, order), op("GatherV2", values, order)
    for stride in (1 << k for k in range(max(len(places) - 1, 0).bit_length())):
        later = values[stride:]
        merged = select(places[stride:] == places[:-stride], combine(later, values[:-stride]), later)
        values = op("ConcatV2", values[:stride], merged)
    return assigned(x, places, combine(op("GatherV2", x, places), values))


@operator("TensorScatter")
def _tensor_scatter(
    cache: Any, update: Any, starts: Fixed = None, *, axis: int, mode: Literal["linear", "circular"]
) -> Any:
    if (axis := axis_in(cache.ndim, axis)) == 0:
        raise InvalidArgumentError("the axis cannot be that of the batch.")
    places = positions(cache, update.shape[axis]) + (0 if starts is None else starts[:, None])
    places = places % cache.shape[axis] if mode == "circular" else places
    rows = positions(cache, len(cache))[:, None]
    return moved(assigned(moved(cache, axis, 1), (rows, places), moved(update, axis, 1)), 1, axis)


@operator("OneHot")
def _one_hot(indices: Fixed, depth: Fixed, values: Fixed, *, axis: int) -> Any:
    size, places = int(number(depth, "depth")), as_dtype(indices, INT64)
    hot = select(places < 0, places + size, places)[..., None] == positions(indices, size)
    return moved(select(hot, values[1], values[0]), -1, axis_in(hot.ndim, axis))


@operator("ReverseSequence")
def _reverse_sequence(x: Any, lengths: Fixed, *, batch_axis: Literal[0, 1], time_axis: Literal[0, 1]) -> Any:
    require_rank(x, "the input", 2)
    if batch_axis == time_axis:
        raise InvalidArgumentError("batch_axis and time_axis must differ.")
    steps, ends = lengthwise(positions(x, x.shape[time_axis]), time_axis, 2), lengthwise(lengths, batch_axis, 2)
    return x[elements(select(steps < ends, ends - 1 - steps, steps), time_axis)]


def _true_places(mask: Any, what: str) -> Any:
    """Only their count decides a shape, so one plan serves all the masks that have it."""
    count = number(op("Sum", mask), f"the count of {what}")
    return op("ArgSort", ~mask.reshape(-1))[:count]


@operator("NonZero")
def _non_zero(x: Fixed, *, node: Node) -> Any:
    places = _true_places(truth(x), "elements that are not zero")
    strides = [max(math.prod(x.shape[axis + 1 :]), 1) for axis in range(x.ndim)]
    sizes = [max(size, 1) for size in x.shape]
    return places // node.constant(strides, INT64)[:, None] % node.constant(sizes, INT64)[:, None]


@operator("Compress")
def _compress(x: Any, condition: Fixed, *, axis: int | None = None) -> Any:
    x, axis = flat_or_along(x, axis)
    return op("GatherV2", x, _true_places(condition, "true conditions"), axis=axis)


@operator("Unique")
def _unique(x: Any, *, node: Node, sorted: int, axis: int | None = None) -> tuple[Any, ...]:
    x, axis = flat_or_along(x, axis)
    require_table(8 * x.size, "sorting the input")
    value = static(x, "the input")
    _, firsts, inverse, counts = np.unique(value, True, True, True, axis=axis if x.ndim > 1 else None)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    found = [
        node.constant(table, INT64) for table in (firsts[order], np.argsort(order)[inverse.ravel()], counts[order])
    ]
    return op("GatherV2", x, found[0], axis=axis), *found
