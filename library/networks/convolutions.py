"""Convolution, its transpose and pooling, on [batch, *positions, channels] with one to three axes of positions.

The ops take two such axes. With one, the other has size 1. A third joins the batch, and is dealt with separately.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tapewire.executor.ops.notation import op, require_even
from tapewire.library.networks.layers import networks
from tapewire.library.operands import Sizes, integer, integers, real, require_rank, tensor, tensors, whole_array
from tapewire.wire.errors import InvalidArgumentError, shown
from tapewire.wire.pauses import paced

Padding: TypeAlias = str | int | Sequence[int] | Sequence[Sequence[int]]


class _Axis(NamedTuple):
    """How a window moves along one axis of positions."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def kept_same(self, size: int) -> "_Axis":
        missing = max((-(-size // self.stride) - 1) * self.stride + self.span - size, 0)
        return self._replace(before=missing // 2, after=missing - missing // 2)

    def steps(self, size: int) -> int:
        return (self.before + size + self.after - self.span) // self.stride + 1


def _for_each_axis(value: Sizes, what: str, count: int, least: int = 1) -> list[int]:
    found = integers(value, what, least)
    if len(found) not in (1, count):
        raise InvalidArgumentError(f"{what} must be one number, or one for each of {count} axes, but it is {found}.")
    return found * (count // len(found))


def _axes(window: Sequence[int], stride: Sizes, dilation: Sizes) -> list[_Axis]:
    strides, dilations = (
        _for_each_axis(stride, "stride", len(window)),
        _for_each_axis(dilation, "dilation", len(window)),
    )
    return list(map(_Axis, window, strides, dilations))


def _padded(axes: list[_Axis], padding: Padding, sizes: Sequence[int]) -> list[_Axis]:
    if isinstance(padding, str) and padding.upper() in ("SAME", "VALID"):
        return list(map(_Axis.kept_same, axes, sizes)) if padding.upper() == "SAME" else axes
    sides = np.array(-1) if isinstance(padding, str) else whole_array(padding, "padding")
    if (sides < 0).any() or sides.shape not in ((), (len(axes),), (len(axes), 2)):
        raise InvalidArgumentError(
            f'padding must be "VALID", "SAME", a number from 0 up, or a number or a [before, after] pair for each of '
            f"{len(axes)} axes, but it is {shown(padding if isinstance(padding, str) else sides.tolist())}."
        )
    pairs = np.broadcast_to(sides if sides.ndim == 2 else sides[..., None], (len(axes), 2)).tolist()
    return [axis._replace(before=before, after=after) for axis, (before, after) in zip(axes, pairs, strict=True)]


def _require_fit(axes: Sequence[_Axis], x: Any) -> None:
    if any(axis.steps(size) < 1 for axis, size in zip(axes, x.shape[1:], strict=False)):
        raise InvalidArgumentError(
            f"a window that spans {[axis.span for axis in axes]} does not fit in x, which is {list(x.shape)} with "
            "its channels last; make it smaller, or pad."
        )


def _moves(axes: Sequence[_Axis]) -> dict[str, Any]:
    """The attributes of an op on images, for the last two axes."""
    rows, columns = [_Axis(1), *axes][-2:]
    sides = [rows.before, rows.after, columns.before, columns.after]
    return {"strides": [rows.stride, columns.stride], "padding": "EXPLICIT", "explicit_paddings": sides}


def _dilations(axes: Sequence[_Axis]) -> list[int]:
    return [1, *(axis.dilation for axis in axes)][-2:]


def _batch_size(x: Any, times: int = 1) -> int:
    """For a reshape: -1 if it differs between replicas."""
    return -1 if x.shape[0] is None else int(x.shape[0] * times)


def _as_images(x: Any) -> Any:
    if x.ndim == 3:
        return x.reshape(_batch_size(x), 1, *x.shape[1:])
    return x if x.ndim == 4 else x.reshape(_batch_size(x, x.shape[1]), *x.shape[2:])


def _like(images: Any, x: Any) -> Any:
    """Undoes `_as_images(x)`."""
    if x.ndim == 3:
        return images.reshape(_batch_size(x), *images.shape[2:])
    return images if x.ndim == 4 else images.reshape(_batch_size(x), x.shape[1], *images.shape[1:])


def _require_even_images(x: Any) -> None:
    if None in x.shape[1:]:
        require_even(x, "the size of an image")


def _with_kernel(x: Any, kernel: Any) -> list[Any]:
    x, kernel = tensors(x, kernel)
    if not 3 <= x.ndim == kernel.ndim <= 5 or 0 in kernel.shape[:-2]:
        raise InvalidArgumentError(
            f"x must be [batch, *positions, channels] and the kernel [*window, channels, outputs], with 1 to 3 axes "
            f"of positions, but they are {list(x.shape)} and {list(kernel.shape)}. For two vectors, use convolve."
        )
    _require_even_images(x)
    return [x, kernel]


def _along_depth(x: Any, before: int, after: int) -> Any:
    return op("Pad", x, paddings=[(0, 0), (before, after), *[(0, 0)] * (x.ndim - 2)]) if before or after else x


@networks
def conv(
    x: Any, kernel: Any, stride: Sizes = 1, padding: Padding = "VALID", dilation: Sizes = 1, groups: int = 1
) -> Any:
    """Slides a kernel [*window, channels / groups, outputs] over x [batch, *positions, channels], unflipped.

    Padding is "VALID", "SAME", a number, or a number or a [before, after] pair for each axis of positions.
    """
    x, kernel = _with_kernel(x, kernel)
    count = integer(groups, "groups", 1)
    if kernel.shape[-2] * count != x.shape[-1] or kernel.shape[-1] % count:
        raise InvalidArgumentError(
            f"the kernel is {list(kernel.shape)}, but for x of shape {list(x.shape)}, channels last, it must be "
            f"[*window, {x.shape[-1]}{f' / {count}' * (count > 1)}, outputs{f' times {count}' * (count > 1)}]."
        )
    axes = _padded(_axes(kernel.shape[:-2], stride, dilation), padding, x.shape[1:])
    _require_fit(axes, x)

    def slid(part: Any, filters: Any) -> Any:
        return _like(op("Conv2D", _as_images(part), filters, **_moves(axes), dilations=_dilations(axes)), part)

    if x.ndim < 5:
        return slid(x, kernel if x.ndim == 4 else kernel[None])
    depth = axes[0]
    padded, reach = _along_depth(x, depth.before, depth.after), (depth.steps(x.shape[1]) - 1) * depth.stride + 1
    starts = enumerate(paced(range(0, depth.span, depth.dilation)))
    return functools.reduce(
        operator.add, (slid(padded[:, at : at + reach : depth.stride], kernel[i]) for i, at in starts)
    )


@networks
def conv_transpose(
    x: Any,
    kernel: Any,
    stride: Sizes = 1,
    padding: Padding = "VALID",
    dilation: Sizes = 1,
    groups: int = 1,
    output_padding: Sizes = 0,
) -> Any:
    """The adjoint of conv, with a kernel [*window, outputs / groups, channels]. A stride enlarges x.

    Padding is cut from the result, and `output_padding` lengthens its far end. "SAME" gives `stride` times the size.
    """
    x, kernel = _with_kernel(x, kernel)
    require_even(x, "the shape of the transposed convolution")
    count = integer(groups, "groups", 1)
    if kernel.shape[-1] != x.shape[-1] or x.shape[-1] % count:
        raise InvalidArgumentError(
            f"the kernel is {list(kernel.shape)}, but for x of shape {list(x.shape)}, channels last, it must be "
            f"[*window, outputs / groups, {x.shape[-1]}], and the {count} groups must divide those channels."
        )
    axes, given = _axes(kernel.shape[:-2], stride, dilation), x.shape[1:-1]
    enlarged = [size * axis.stride for size, axis in zip(given, axes, strict=True)]
    axes = _padded(axes, padding, enlarged)
    is_same = isinstance(padding, str) and padding.upper() == "SAME"
    full = [(size - 1) * axis.stride + axis.span for size, axis in zip(given, axes, strict=True)]
    sizes = enlarged if is_same else [size - axis.before - axis.after for size, axis in zip(full, axes, strict=True)]
    sizes = list(map(operator.add, sizes, _for_each_axis(output_padding, "output_padding", len(axes), 0)))
    # What the windows do not reach is zeros, which are added last.
    reached = [min(size, whole - axis.before) for size, whole, axis in zip(sizes, full, axes, strict=True)]
    if min(*reached, *given) < 1:
        raise InvalidArgumentError(f"with x of shape {list(x.shape)}, this padding would cut off the whole result.")
    axes = [a._replace(after=whole - a.before - n) for a, whole, n in zip(axes, full, reached, strict=True)]
    images = _as_images(x)
    shape = [len(images), *[1, *reached][-2:], kernel.shape[-2] * count]

    def spread(filters: Any) -> Any:
        return _like(op("Conv2DTranspose", images, filters, shape=shape, **_moves(axes), dilations=_dilations(axes)), x)

    if x.ndim < 5:
        found = spread(kernel if x.ndim == 4 else kernel[None])
    else:
        depth = axes[0]
        starts = enumerate(paced(range(0, depth.span, depth.dilation)))
        parts = (_along_depth(_spaced(spread(kernel[i]), depth.stride), at, depth.span - 1 - at) for i, at in starts)
        found = functools.reduce(operator.add, parts)[:, depth.before : depth.before + reached[0]]
    ends = [(0, size - n) for size, n in zip(sizes, reached, strict=True)]
    return found if sizes == reached else op("Pad", found, paddings=[(0, 0), *ends, (0, 0)])


def _spaced(x: Any, stride: int) -> Any:
    """With zeros between its slices along axis 1."""
    batch, depth, *rest = x.shape
    padded = _along_depth(x.reshape(batch * depth, 1, math.prod(rest)), 0, stride - 1)
    return padded.reshape(batch, depth * stride, *rest)[:, : (depth - 1) * stride + 1]


def _pooled(name: str, x: Any, window: Sizes, stride: Sizes | None, padding: Padding) -> Any:
    require_rank(x, "x", 3, 5)
    _require_even_images(x)
    taps = _for_each_axis(window, "the window", x.ndim - 2)
    axes = _padded(_axes(taps, taps if stride is None else stride, 1), padding, x.shape[1:])
    _require_fit(axes, x)
    found = _like(op(name, _as_images(x), ksize=[1, *taps][-2:], **_moves(axes)), x)
    if x.ndim < 5:
        return found
    batch, (_, depth, *rest) = _batch_size(x), found.shape
    found = op(name, found.reshape(batch, 1, depth, math.prod(rest)), ksize=[1, taps[0]], **_moves(axes[:1]))
    return found.reshape(batch, found.shape[2], *rest)


@networks
def max_pool(x: Any, window: Sizes, stride: Sizes | None = None, padding: Padding = "VALID") -> Any:
    """The largest element of each window over x [batch, *positions, channels]. The stride defaults to the window."""
    return _pooled("MaxPool", tensor(x), window, stride, padding)


@networks
def avg_pool(x: Any, window: Sizes, stride: Sizes | None = None, padding: Padding = "VALID") -> Any:
    """The mean of each window over x [batch, *positions, channels]. Padding is not counted."""
    return _pooled("AvgPool", real(x), window, stride, padding)
