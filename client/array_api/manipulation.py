"""The standard's functions that move, join and pick elements."""

from collections.abc import Sequence
from typing import Any

from tapewire.client.array_api.creation import asarray
from tapewire.client.array_api.table import part
from tapewire.client.dispatch.session import Session
from tapewire.client.notation.views import link_reshaped
from tapewire.client.tensor import Tensor
from tapewire.executor.ops.shapes import broadcast
from tapewire.library import shapes
from tapewire.library.arrays import axes as library_axes
from tapewire.library.operands import Axes, Sizes, integers
from tapewire.wire.dtypes import Shape

manipulation = part("Manipulation")
indexing = part("Indexing")


def _tensors(session: Session, arrays: Sequence[Any]) -> list[Tensor]:
    return [x if isinstance(x, Tensor) else asarray(session, x) for x in arrays]


@manipulation
def broadcast_arrays(session: Session, *arrays: Any) -> tuple[Any, ...]:
    return library_axes.broadcast_arrays(*_tensors(session, arrays)) if arrays else ()


@manipulation
def broadcast_shapes(*shapes: Shape) -> Shape:
    return broadcast(*(tuple(integers(shape, "a size", 0)) for shape in shapes))


@manipulation
def broadcast_to(x: Tensor, /, shape: Sizes) -> Any:
    return library_axes.broadcast_to(x, shape)


@manipulation
def concat(session: Session, arrays: Sequence[Any], /, *, axis: int | None = 0) -> Any:
    parts = _tensors(session, arrays)
    return shapes.concatenate([x.ravel() for x in parts]) if axis is None else shapes.concatenate(parts, axis)


@manipulation
def expand_dims(x: Tensor, /, axis: Sizes = 0) -> Any:
    return shapes.expand_dims(x, axis)


@manipulation
def flip(x: Tensor, /, *, axis: Axes = None) -> Any:
    return shapes.flip(x, axis)


@manipulation
def moveaxis(x: Tensor, source: Sizes, destination: Sizes, /) -> Any:
    return library_axes.moveaxis(x, source, destination)


@manipulation
def permute_dims(x: Tensor, /, axes: Sizes) -> Any:
    return shapes.transpose(x, axes)


@manipulation
def repeat(x: Tensor, repeats: Any, /, *, axis: int | None = None) -> Any:
    return shapes.repeat(x, repeats, axis)


@manipulation
def reshape(x: Tensor, /, shape: Sizes, *, copy: bool | None = None) -> Any:
    found = shapes.reshape(+x if copy else x, shape)
    if copy is False:  # also where NumPy could give no view
        link_reshaped(x, found)
    return found


@manipulation
def roll(x: Tensor, /, shift: Sizes, *, axis: Axes = None) -> Any:
    return shapes.roll(x, shift, axis)


@manipulation
def squeeze(x: Tensor, /, axis: Axes) -> Any:
    return x.squeeze(axis)


@manipulation
def stack(session: Session, arrays: Sequence[Any], /, *, axis: int = 0) -> Any:
    return shapes.stack(_tensors(session, arrays), axis)


@manipulation
def tile(x: Tensor, repetitions: Sizes, /) -> Any:
    return shapes.tile(x, repetitions)


@manipulation
def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Any, ...]:
    return library_axes.unstack(x, axis)


@indexing
def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Any:
    return shapes.take(x, indices, axis)


@indexing
def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Any:
    return library_axes.take_along_axis(x, indices, axis)
