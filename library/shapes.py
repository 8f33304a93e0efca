"""Functions that move elements: reshaping, joining, repeating, padding, and the parts of a matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapewire.executor.ops.notation import Operand, op
from tapewire.executor.ops.shapes import replaced
from tapewire.library.operands import (
    Axes,
    Sizes,
    along,
    axes_in,
    axis_in,
    choice,
    flat_or_along,
    integer,
    integers,
    literal,
    offsets,
    positions,
    require_rank,
    select,
    tensor,
    tensors,
    whole_array,
    widened,
)
from tapewire.library.registry import subject
from tapewire.library.static import whole
from tapewire.wire.dtypes import INT64
from tapewire.wire.errors import InvalidArgumentError, shown
from tapewire.wire.pauses import paced

arrays = subject("Arrays")


@arrays
def transpose(x: Any, axes: Axes = None) -> Any:
    """x with its axes in the given order, or reversed."""
    return op("Transpose", x, perm=whole(axes, "the order of the axes"))


@arrays
def reshape(x: Any, shape: Sizes) -> Any:
    """The same elements in another shape, in which one size may be -1."""
    return op("Reshape", x, shape=whole(shape, "the shape"))


@arrays
def ravel(x: Any) -> Any:
    """The elements as a vector, row after row."""
    return op("Reshape", x, shape=-1)


@arrays
def squeeze(x: Any, axis: Axes = None) -> Any:
    """x without its axes of size 1, or without the given ones."""
    return op("Squeeze", x, axis=whole(axis, "the axis"))


@arrays
def expand_dims(x: Any, axis: Sizes) -> Any:
    """x with a new axis of size 1 at each given place."""
    x, given = tensor(x), integers(axis, "the axis")
    places = axes_in(x.ndim + len(given), given)
    if len(set(places)) < len(places):
        raise InvalidArgumentError(f"an axis is named twice: {shown(given)}.")
    for place in sorted(places):
        x = op("ExpandDims", x, axis=place)
    return x if places else +x


def _parts(name: str, parts: Any) -> Sequence[Any]:
    if not isinstance(parts, list | tuple):
        raise InvalidArgumentError(f"{name} takes a list of tensors, but {shown(parts)} came.")
    return parts


@arrays
def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Tensors of one shape, along a new axis."""
    return op("Pack", *_parts("stack", arrays), axis=whole(axis, "the axis"))


@arrays
def concatenate(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Tensors joined along an axis they have."""
    return op("ConcatV2", *_parts("concatenate", arrays), axis=whole(axis, "the axis"))


@arrays
def flip(x: Any, axis: Axes = None) -> Any:
    """x reversed along all axes, or along the given ones."""
    x = tensor(x)
    return op("ReverseV2", x, axis=axes_in(x.ndim, axis))


@arrays
def roll(x: Any, shift: Sizes, axis: Axes = None) -> Any:
    """x shifted along an axis, or as if flat. What leaves at the end comes back at the start."""
    x, shifts = tensor(x), integers(shift, "the shift")
    if axis is None:
        return roll(x.reshape(-1), sum(shifts), 0).reshape(x.shape)
    axes = axes_in(x.ndim, axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise InvalidArgumentError(f"{len(shifts)} shifts came for {len(axes)} axes.")
    for steps, place in paced(np.broadcast(shifts, axes)):
        if cut := -int(steps) % max(x.shape[place], 1):
            x = op("ConcatV2", along(x, place, slice(cut, None)), along(x, place, slice(cut)), axis=int(place))
    return +x


@arrays
def tile(x: Any, reps: Sizes) -> Any:
    """The whole of x, repeated along each axis."""
    x, counts = tensor(x), integers(reps, "a count of repeats", 0)
    extra = len(counts) - x.ndim
    return op("Tile", x.reshape((*[1] * extra, *x.shape)), multiples=[1] * -extra + counts)


@arrays
def repeat(x: Any, repeats: Sizes, axis: int | None = None) -> Any:
    """Each element, repeated in its place: all equally often, or each by its own count."""
    x, axis = flat_or_along(x, axis)
    counts, size = whole_array(repeats, "a count of repeats").ravel(), x.shape[axis]
    if counts.size not in (1, size) or (counts < 0).any():
        raise InvalidArgumentError(f"repeats must be 1 or {size} counts from 0 up, but it is {shown(counts.tolist())}.")
    if counts.size == 1:
        copies = replaced(x.shape, axis, size, int(counts[0]))
        spread = op("BroadcastTo", x.reshape(replaced(x.shape, axis, size, 1)), shape=copies)
        return spread.reshape(replaced(x.shape, axis, size * int(counts[0])))
    # The source moves on by one at the end of each run.
    total = sum(counts.tolist())
    ends = op(
        "Cumsum", repeats.reshape(-1).astype(INT64) if isinstance(repeats, Operand) else literal(x, counts, INT64)
    )
    steps = op("UnsortedSegmentSum", op("OnesLike", ends), ends, num_segments=total + 1)
    return op("GatherV2", x, op("Cumsum", steps[:total]), axis=axis)


@arrays
def take(x: Any, indices: Any, axis: int | None = None) -> Any:
    """The elements at these positions of the flattened x, or the slices along an axis."""
    x = x if isinstance(x, Operand) or not isinstance(indices, Operand) else indices._op("Identity", (x,), None)
    found = along(*flat_or_along(x, axis), indices)
    return +found if isinstance(indices, int | np.integer) or getattr(indices, "ndim", 1) == 0 else found


def _mirrored(places: Any, period: int, last: int) -> Any:
    wrapped = places % max(period, 1)
    return op("Minimum", wrapped, last - wrapped)


# Where the element at a position outside an axis of this size comes from.
_SOURCES = {
    "edge": lambda places, size: op("ClipByValue", places, 0, size - 1),
    "wrap": lambda places, size: places % size,
    "reflect": lambda places, size: _mirrored(places, 2 * size - 2, 2 * size - 2),
    "symmetric": lambda places, size: _mirrored(places, 2 * size, 2 * size - 1),
}


@arrays
def pad(x: Any, pad_width: Sizes, mode: str = "constant", constant_values: Any = 0) -> Any:
    """x with a border: one width, (before, after), or such a pair for each axis.

    The mode may also be 'edge', 'wrap', 'reflect' or 'symmetric'.
    """
    x, given = tensor(x), whole_array(pad_width, "pad_width")
    if given.shape not in [(), (1,), (2,), (1, 1), (1, 2), (x.ndim, 1), (x.ndim, 2)] or (given < 0).any():
        raise InvalidArgumentError(
            f"pad_width must be a width from 0 up, a pair, or {x.ndim} pairs, but it is {shown(given.tolist())}."
        )
    widths = np.broadcast_to(given, (x.ndim, 2)).tolist() if x.ndim else []
    is_constant = choice(mode, "the mode", "constant", *_SOURCES) == "constant"
    if is_constant and type(constant_values) in (int, float) and constant_values == 0:
        return op("Pad", x, paddings=widths)
    for axis, (before, after) in enumerate(widths):
        size = x.shape[axis]
        places = positions(x, before + size + after) - before
        if is_constant:
            x = _bordered(x, axis, (before, after), places, constant_values)
        elif before or after:
            if size == 0:
                raise InvalidArgumentError(f"the empty axis {axis} can be padded only with a constant.")
            x = op("GatherV2", x, _SOURCES[mode](places, size), axis=axis)
    return +x


def _bordered(x: Any, axis: int, widths: tuple[int, int], places: Any, values: Any) -> Any:
    values = op("BroadcastTo", tensors(values, x)[0], shape=(x.ndim, 2))[axis]
    places = places.reshape(-1, *[1] * (x.ndim - 1 - axis))
    padded = op("Pad", x, paddings=[widths if other == axis else (0, 0) for other in range(x.ndim)])
    return select(places < 0, values[0], select(places >= x.shape[axis], values[1], padded))


@arrays
def diagonal(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    """The diagonal of two axes, as a new last axis. A positive offset is above the main one."""
    x, offset = tensor(x), integer(offset, "the offset")
    require_rank(x, "a matrix", 2)
    pair = [axis_in(x.ndim, axis1), axis_in(x.ndim, axis2)]
    if pair[0] == pair[1]:
        raise InvalidArgumentError("axis1 and axis2 must differ.")
    if pair != [x.ndim - 2, x.ndim - 1]:
        x = op("Transpose", x, perm=[axis for axis in range(x.ndim) if axis not in pair] + pair)
    *batch, rows, columns = x.shape
    row, column = max(-offset, 0), max(offset, 0)
    count = max(min(rows - row, columns - column), 0)
    start = row * columns + column if count else 0
    return x.reshape(*batch, rows * columns)[..., start : start + count * (columns + 1) : columns + 1]


@arrays
def diag(x: Any, k: int = 0) -> Any:
    """A matrix with this vector on its k-th diagonal; or, of a matrix, that diagonal."""
    x, k = tensor(x), integer(k, "k")
    require_rank(x, "diag's argument", 1, 2)
    if x.ndim == 2:
        return diagonal(x, k)
    size = len(x) + abs(k)
    row = op("Pad", x, paddings=[(max(k, 0), max(-k, 0))]) if k else x
    return select(offsets(x, size, size) == k, row, _zero(x))


@arrays
def trace(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    """The sum of a diagonal."""
    return op("Sum", widened(diagonal(x, offset, axis1, axis2)), axis=-1)


def _zero(x: Any) -> int | bool:
    return False if x.dtype.kind == "b" else 0


def _heights(x: Any) -> Any:
    require_rank(x, "a matrix", 1)
    return offsets(x, x.shape[-2:][0], x.shape[-1])


@arrays
def tril(x: Any, k: int = 0) -> Any:
    """Each matrix with zeros above its k-th diagonal."""
    x = tensor(x)
    return select(_heights(x) <= integer(k, "k"), x, _zero(x))


@arrays
def triu(x: Any, k: int = 0) -> Any:
    """Each matrix with zeros below its k-th diagonal."""
    x = tensor(x)
    return select(_heights(x) >= integer(k, "k"), x, _zero(x))
