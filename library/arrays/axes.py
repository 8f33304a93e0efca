"""Functions that move, split and broadcast axes."""

from typing import Any

from tapewire.executor.ops.notation import op
from tapewire.executor.ops.shapes import broadcast
from tapewire.library.operands import (
    Sizes,
    axes_in,
    axis_in,
    choice,
    flat_or_along,
    integers,
    positions,
    require_rank,
    tensor,
    tensors,
)
from tapewire.library.registry import subject
from tapewire.wire.errors import InvalidArgumentError

arrays = subject("Arrays")


@arrays
def moveaxis(x: Any, source: Sizes, destination: Sizes) -> Any:
    """x with some axes moved to other places. The rest keep their order."""
    x = tensor(x)
    moving, places = axes_in(x.ndim, source), axes_in(x.ndim, destination)
    if not len(moving) == len(places) == len(set(moving)) == len(set(places)):
        raise InvalidArgumentError(f"each axis needs a place of its own, but {moving} are to go to {places}.")
    order = [axis for axis in range(x.ndim) if axis not in moving]
    for place, axis in sorted(zip(places, moving, strict=True)):
        order.insert(place, axis)
    return op("Transpose", x, perm=order)


@arrays
def swapaxes(x: Any, axis1: int, axis2: int) -> Any:
    """x with two of its axes exchanged."""
    x = tensor(x)
    first, second = axis_in(x.ndim, axis1), axis_in(x.ndim, axis2)
    return op("Transpose", x, perm=[{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


@arrays
def matrix_transpose(x: Any) -> Any:
    """Each matrix transposed: x with its last two axes exchanged."""
    x = tensor(x)
    require_rank(x, "a matrix", 2)
    return swapaxes(x, -2, -1)


@arrays
def unstack(x: Any, axis: int = 0) -> tuple[Any, ...]:
    """The slices of x along an axis, each without that axis."""
    x = tensor(x)
    axis = axis_in(x.ndim, axis)
    return tuple(op("Unpack", x, axis=axis)) if x.shape[axis] else ()


@arrays
def broadcast_to(x: Any, shape: Sizes) -> Any:
    """x repeated to fill a shape."""
    return op("BroadcastTo", tensor(x), shape=integers(shape, "a size", 0))


@arrays
def broadcast_arrays(*operands: Any) -> tuple[Any, ...]:
    """Each tensor, repeated to fill the shape that they broadcast to."""
    given = tensors(*operands)
    shape = broadcast(*(x.shape for x in given))
    return tuple(op("BroadcastTo", x, shape=shape) for x in given)


@arrays
def meshgrid(*operands: Any, indexing: str = "xy") -> tuple[Any, ...]:
    """For each vector, its value at every point of the grid that they span.

    The first varies along the columns and the second down the rows. With indexing='ij', each along its own axis.
    """
    given, places = tensors(*operands), list(range(len(operands)))
    if choice(indexing, "indexing", "xy", "ij") == "xy":
        places[:2] = places[1::-1]
    return broadcast_arrays(*(_on_axis(x, place, len(given)) for x, place in zip(given, places, strict=True)))


def _on_axis(x: Any, axis: int, rank: int) -> Any:
    return x.reshape([x.size if other == axis else 1 for other in range(rank)])


@arrays
def take_along_axis(x: Any, indices: Any, axis: int | None = -1) -> Any:
    """From each row along an axis, the elements at that row's own positions, such as those that argsort gives."""
    x, indices = tensors(x, indices)
    x, axis = flat_or_along(x, axis)
    require_rank(indices, "the indices", x.ndim, x.ndim)
    return x[tuple(indices if i == axis else _on_axis(positions(x, n), i, x.ndim) for i, n in enumerate(x.shape))]
