"""Convolution and pooling. ONNX has channels first, and the library has them last."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from tapewire.executor.ops.notation import op
from tapewire.frontends.onnx.operators.indexing import elements
from tapewire.frontends.onnx.operators.layers import centred, precise
from tapewire.frontends.onnx.operators.node import Node, one_each
from tapewire.frontends.onnx.operators.registry import Fixed, operator
from tapewire.frontends.onnx.operators.shapes import bordered
from tapewire.library.networks.convolutions import avg_pool, conv, conv_transpose, max_pool
from tapewire.library.operands import as_dtype, moved, positions, require_rank, select
from tapewire.wire.dtypes import FLOAT32, INT32
from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError, UnimplementedError, shown
from tapewire.wire.limits import FIXED
from tapewire.wire.pauses import paced

_AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
_Sizes: TypeAlias = Sequence[int]


class _Axis(NamedTuple):
    """How a window moves along one axis of `size` positions."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def padded_by(self, total: int, auto_pad: str) -> "_Axis":
        """An odd total's extra goes after for SAME_UPPER, and otherwise before."""
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return self._replace(before=before, after=total - before)

    def steps(self, ceil_mode: int = 0) -> int:
        """A window that would start in the padding at the end does not count."""
        room = self.before + self.size + self.after - self.span
        count = (-(-room // self.stride) if ceil_mode else room // self.stride) + 1
        return count - bool(ceil_mode and (count - 1) * self.stride >= self.before + self.size)

    def overhang(self, ceil_mode: int) -> int:
        """How far the last window reaches past the padding."""
        return max((self.steps(ceil_mode) - 1) * self.stride + self.span - self.before - self.size - self.after, 0)


def _axes(x: Any, window: _Sizes, strides: _Sizes, dilations: _Sizes, pads: _Sizes, auto_pad: str) -> list[_Axis]:
    require_rank(x, "the input", 3)
    if (count := x.ndim - 2) > 3:
        raise UnimplementedError(f"windows along {count} axes are not supported; there may be 1 to 3.")
    given = {"kernel_shape": window, "strides": strides, "dilations": dilations}
    moves = [one_each(sizes or [1] * count, count, what) for what, sizes in given.items()]
    sides = one_each(pads if pads and auto_pad == "NOTSET" else [0] * 2 * count, 2 * count, "pads")
    if min(map(min, moves)) < 1 or min(sides) < 0:
        raise InvalidArgumentError(
            f"the window's sizes, strides, dilations and pads cannot be {shown([*moves, sides])}."
        )
    axes = list(map(_Axis, x.shape[2:], *moves, sides[:count], sides[count:]))
    if not auto_pad.startswith("SAME"):
        return axes
    return [a.padded_by(max((-(-a.size // a.stride) - 1) * a.stride + a.span - a.size, 0), auto_pad) for a in axes]


def _kernel(w: Any) -> Any:
    return op("Transpose", w, perm=[*range(2, w.ndim), 1, 0])


@operator("Conv")
def _conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    auto_pad: _AutoPad,
    group: int,
    kernel_shape: _Sizes = (),
    strides: _Sizes = (),
    dilations: _Sizes = (),
    pads: _Sizes = (),
) -> Any:
    require_rank(w, "W", x.ndim, x.ndim)
    _, _, stride, dilation, *sides = zip(*_axes(x, w.shape[2:], strides, dilations, pads, auto_pad), strict=True)
    y = conv(moved(x, 1, -1), _kernel(w), stride, list(zip(*sides, strict=True)), dilation, group)
    return moved(y if bias is None else y + bias, -1, 1)


@operator("ConvInteger")
def _conv_integer(
    x: Any,
    w: Any,
    x_zero: Fixed = None,
    w_zero: Fixed = None,
    *,
    auto_pad: _AutoPad,
    group: int,
    kernel_shape: _Sizes = (),
    strides: _Sizes = (),
    dilations: _Sizes = (),
    pads: _Sizes = (),
) -> Any:
    x, w = centred(x, x_zero, 1), centred(w, w_zero, 0)
    y = _conv(x, w, auto_pad=auto_pad, group=group, strides=strides, dilations=dilations, pads=pads)
    return op("Round", y).astype(INT32)


@operator("ConvTranspose")
def _conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    node: Node,
    auto_pad: _AutoPad,
    group: int,
    kernel_shape: _Sizes = (),
    strides: _Sizes = (),
    dilations: _Sizes = (),
    pads: _Sizes = (),
    output_padding: _Sizes = (),
    output_shape: _Sizes = (),
) -> Any:
    require_rank(w, "W", x.ndim, x.ndim)
    axes = _axes(x, w.shape[2:], strides, dilations, pads, auto_pad)
    extra = one_each(output_padding or [0] * len(axes), len(axes), "output_padding")
    if output_shape or auto_pad.startswith("SAME"):
        wanted = one_each(output_shape[-len(axes) :] or [a.size * a.stride for a in axes], len(axes), "output_shape")
        totals = [(a.size - 1) * a.stride + a.span + more - n for a, more, n in zip(axes, extra, wanted, strict=True)]
        # Where more is wanted than the windows reach, zeros follow.
        axes = [axis.padded_by(max(total, 0), auto_pad) for axis, total in zip(axes, totals, strict=True)]
        extra = [more + max(-total, 0) for more, total in zip(extra, totals, strict=True)]
    _, _, stride, dilation, *sides = zip(*axes, strict=True)
    y = conv_transpose(moved(x, 1, -1), _kernel(w), stride, list(zip(*sides, strict=True)), dilation, group, extra)
    return moved(y if bias is None else y + bias, -1, 1)


def _is_plain(axes: Sequence[_Axis]) -> bool:
    """Whether the library can pool so: every window is whole, and meets the input."""
    return all(a.dilation == 1 and max(a.before, a.after) < a.taps for a in axes)


def _pooled(pool: Callable[..., Any], x: Any, axes: Sequence[_Axis]) -> Any:
    _, taps, stride, _, *sides = zip(*axes, strict=True)
    return moved(pool(moved(x, 1, -1), taps, stride, list(zip(*sides, strict=True))), -1, 1)


def _taps(node: Node, x: Any, axes: Sequence[_Axis], border: Any = None) -> Any:
    """What each tap of the window sees, stacked on a new first axis."""
    if min(axis.steps() for axis in axes) < 1:
        raise InvalidArgumentError(f"a window that spans {[a.span for a in axes]} does not fit in {list(x.shape)}.")
    if (count := math.prod(axis.taps for axis in axes)) > FIXED.max_op_outputs:
        raise ResourceExhaustedError(f"a window of {count} taps is past {FIXED.named('max_op_outputs')}.")
    padded = bordered(node, x, [[0, 0], [0, 0], *([a.before, a.after] for a in axes)], border)
    cuts = [
        [slice(at, at + (a.steps() - 1) * a.stride + 1, a.stride) for at in paced(range(0, a.span, a.dilation))]
        for a in axes
    ]
    return op("Pack", *(padded[(..., *cut)] for cut in paced(itertools.product(*cuts))))


def _reaching(axes: Sequence[_Axis], ceil_mode: int) -> list[_Axis]:
    """With the further padding that rounding up needs."""
    return [a._replace(after=a.after + a.overhang(ceil_mode)) for a in axes]


@operator("MaxPool")
def _max_pool(
    x: Any,
    *,
    node: Node,
    auto_pad: _AutoPad,
    kernel_shape: _Sizes,
    strides: _Sizes = (),
    dilations: _Sizes = (),
    pads: _Sizes = (),
    ceil_mode: int = 0,
    storage_order: Literal[0, 1] = 0,
) -> Any:
    axes = _reaching(_axes(x, kernel_shape, strides, dilations, pads, auto_pad), ceil_mode and auto_pad == "NOTSET")
    data = x if x.dtype.kind == "f" else x.astype(FLOAT32)
    if node.outputs == 1 and _is_plain(axes):
        return as_dtype(_pooled(max_pool, data, axes), x.dtype)
    seen = _taps(node, data, axes, -math.inf)
    # Positions count through all of x, and with `storage_order` by columns within each channel.
    sizes = x.shape[2:][:: -1 if storage_order else 1]
    places = positions(x, x.size).reshape(*x.shape[:2], *sizes)
    places = op("Transpose", places, perm=[0, 1, *range(x.ndim - 1, 1, -1)]) if storage_order else places
    places = _taps(node, places, axes, -1)
    is_best = (places >= 0) & ((seen == op("Max", seen, axis=0)) | op("IsNan", seen))
    first = elements(op("ArgMax", is_best.astype(INT32), axis=0)[None], 0)
    return as_dtype(seen[first][0], x.dtype), places[first][0]


def _window_sums(node: Node, x: Any, axes: Sequence[_Axis]) -> Any:
    return op("Sum", _taps(node, x, axes), axis=0)


@operator("AveragePool")
def _average_pool(
    x: Any,
    *,
    node: Node,
    auto_pad: _AutoPad,
    kernel_shape: _Sizes,
    strides: _Sizes = (),
    dilations: _Sizes = (),
    pads: _Sizes = (),
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Any:
    axes = _axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    reaching = _reaching(axes, ceil_mode and auto_pad == "NOTSET")
    # PyTorch and ONNX Runtime do not count what rounding up adds, and ONNX's own test of a dilated window does.
    if count_include_pad and reaching != axes and any(a.dilation > 1 for a in axes):
        raise UnimplementedError("AveragePool with all of ceil_mode, count_include_pad and dilations is not supported.")
    if count_include_pad:
        x = bordered(node, x, [[0, 0], [0, 0], *([a.before, a.after] for a in axes)])
        pairs = zip(reaching, axes, x.shape[2:], strict=True)
        reaching = [far._replace(size=size, before=0, after=far.after - a.after) for far, a, size in pairs]
    if _is_plain(reaching):
        return _pooled(avg_pool, x, reaching)
    ones = node.filled([1, 1, *x.shape[2:]], 1, precise(x).dtype)
    return as_dtype(_window_sums(node, precise(x), reaching) / _window_sums(node, ones, reaching), x.dtype)


def _p_norm(x: Any, p: float, **over: Any) -> Any:
    if p == 2:
        return as_dtype(op("EuclideanNorm", precise(x), **over), x.dtype)
    total = op("Sum", abs(precise(x)) ** p, **over)
    return as_dtype(select(total == 0, 0, select(total == 0, 1, total) ** (1 / p)), x.dtype)


@operator("LpPool", since=2)
def _lp_pool(
    x: Any,
    *,
    node: Node,
    auto_pad: _AutoPad,
    kernel_shape: _Sizes,
    p: int,
    strides: _Sizes = (),
    dilations: _Sizes = (),
    pads: _Sizes = (),
    ceil_mode: int = 0,
) -> Any:
    axes = _reaching(_axes(x, kernel_shape, strides, dilations, pads, auto_pad), ceil_mode and auto_pad == "NOTSET")
    return _p_norm(_taps(node, x, axes), p, axis=0)


def _globally(reduce: Callable[..., Any], x: Any) -> Any:
    require_rank(x, "the input", 2)
    return moved(reduce(moved(x, 1, -1), axis=list(range(1, x.ndim - 1)), keep_dims=True), -1, 1) if x.ndim > 2 else x


operator("GlobalAveragePool")(lambda x: _globally(functools.partial(op, "Mean"), x))
operator("GlobalMaxPool")(lambda x: _globally(functools.partial(op, "Max"), x))
operator("GlobalLpPool")(lambda x, *, p: _globally(functools.partial(_p_norm, p=p), x))
