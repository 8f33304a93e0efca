"""Interpolation: at places that follow from sizes, in Resize, and at places that are data, in GridSample."""

import functools
import itertools
import math
import operator as python
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tapewire.executor.ops.notation import op
from tapewire.frontends.onnx.operators.layers import precise
from tapewire.frontends.onnx.operators.node import Node, axes_of, lengthwise, numbers, one_each, require_table
from tapewire.frontends.onnx.operators.registry import Fixed, operator
from tapewire.library.operands import along, as_dtype, moved, positions, require_rank, select
from tapewire.wire.dtypes import FLOAT64, INT64, Array
from tapewire.wire.errors import InvalidArgumentError, UnimplementedError, shown
from tapewire.wire.pauses import in_runs, paced

_Coordinates: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# A place that misses a whole or a half by no more than rounding is taken to be on it.
_DECIMALS = 9


class _Axis(NamedTuple):
    """One axis that is resized, from the part between `start` and `end`, which are fractions of it."""

    size: int
    wanted: int
    scale: float
    start: float = 0
    end: float = 1

    def places(self, mode: str) -> Any:
        """Where each new element lies among the old."""
        size, wanted, scale, start, end = self
        new = np.arange(wanted, dtype=FLOAT64)
        if mode in ("align_corners", "tf_crop_and_resize"):
            lone = (start + end) / 2 if mode == "tf_crop_and_resize" else 0
            return (start + new * (end - start) / (wanted - 1) if wanted > 1 else new + lone) * (size - 1)
        if mode == "asymmetric" or (mode == "pytorch_half_pixel" and wanted == 1):
            return new / scale
        shifts = {"tf_half_pixel_for_nn": 0, "half_pixel_symmetric": (size - wanted / scale - 1) / 2}
        return (new + 0.5) / scale + shifts.get(mode, -0.5)


def _cubic(distance: Any, a: float, choose: Callable[..., Any]) -> Any:
    """Keys's kernel, for arrays or for tensors."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return choose(distance <= 1, near, choose(distance < 2, (((distance - 5) * distance + 8) * distance - 4) * a, 0))


def _weights(
    axis: _Axis, places: Array, cubic_a: float | None, antialias: int, exclude_outside: int
) -> tuple[Array, Array]:
    """The old positions that each new element is made of, and their weights. Each is [taps, new elements]."""
    squeeze = min(axis.scale, 1) if antialias else 1
    reach = math.ceil((1 if cubic_a is None else 2) / squeeze)
    require_table(2 * reach * len(places), "the interpolation")
    taps, weights = [], []
    for run in in_runs(places):
        taps.append(np.floor(run) + np.arange(1 - reach, reach + 1)[:, None])
        distance = np.abs(taps[-1] - run) * squeeze
        shares = np.maximum(1 - distance, 0) if cubic_a is None else _cubic(distance, cubic_a, np.where)
        if exclude_outside:
            shares = shares * ((taps[-1] >= 0) & (taps[-1] < axis.size))
        total = shares.sum(0)
        weights.append(shares / np.where(total == 0, 1, total))
    return np.hstack(taps), np.hstack(weights)


def _as_meant(scale: float) -> Fraction:
    """The simple fraction that was rounded to this float32, if there is one. So 0.7 of 10 is 7, and not 6."""
    simple = Fraction(scale).limit_denominator(1000)
    return simple if float(np.float32(float(simple))) == scale else Fraction(scale)


def _sized(sizes: list[int], scales: list[float], wanted: list[int], policy: str) -> list[_Axis]:
    """Only an axis that is empty already may be asked to be."""
    if bool(scales) == bool(wanted) or any(n <= 0 < size for n, size in zip(scales or wanted, sizes, strict=False)):
        raise InvalidArgumentError(f"it needs either scales or sizes above 0, not {shown(scales)} and {shown(wanted)}.")
    if scales:
        pairs = zip(sizes, map(_as_meant, one_each(scales, len(sizes), "scales")), strict=True)
        return [_Axis(size, math.floor(size * scale), float(scale)) for size, scale in pairs]
    lengths = zip(sizes, one_each(wanted, len(sizes), "sizes"), strict=True)
    axes = [_Axis(size, n, 1 if n == size else n / size) for size, n in lengths]
    if policy == "stretch":
        return axes
    scale = (min if policy == "not_larger" else max)(axis.scale for axis in axes)
    return [_Axis(size, int(size * scale + 0.5), scale) for size in sizes]


@operator("Resize")
def _resize(
    x: Any,
    roi: Fixed = None,
    scales: Fixed = None,
    sizes: Fixed = None,
    *,
    node: Node,
    mode: Literal["nearest", "linear", "cubic"],
    coordinate_transformation_mode: _Coordinates = "asymmetric",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] | None = None,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: list[int] | None = None,
) -> Any:
    """The defaults here are what Upsample does, and Resize in opset 10, whose second input is the scales."""
    roi, scales = (None, roi) if node.version <= 10 else (roi, scales)
    which = axes_of(x.ndim, range(x.ndim) if axes is None else axes)
    given = [x.shape[k] for k in which], numbers(scales, "scales"), numbers(sizes, "sizes")
    resized, outside = _sized(*given, keep_aspect_ratio_policy), []
    if is_cropped := coordinate_transformation_mode == "tf_crop_and_resize":
        ends = one_each(numbers(roi, "roi"), 2 * len(which), "roi")
        resized = [axis._replace(start=ends[i], end=ends[len(which) + i]) for i, axis in enumerate(resized)]
    y = x if mode == "nearest" else precise(x) if x.dtype.kind == "f" else x.astype(FLOAT64)
    for k, axis in zip(which, resized, strict=True):
        if axis == _Axis(axis.size, axis.size, 1):
            continue
        if not axis.wanted:
            y = along(y, k, slice(0))
            continue
        require_table(axis.wanted, "the interpolation")
        places = np.round(axis.places(coordinate_transformation_mode), _DECIMALS)
        if mode == "nearest":
            taps, weights = _ROUNDINGS[nearest_mode or ("floor" if axis.scale >= 1 else "ceil")](places)[None], None
        else:
            taps, weights = _weights(
                axis, places, cubic_coeff_a if mode == "cubic" else None, antialias, exclude_outside
            )
        y = _mixed(node, y, k, np.clip(taps, 0, axis.size - 1), weights)
        outside += [lengthwise(node.constant((places < 0) | (places > axis.size - 1)), k, x.ndim)] * is_cropped
    if outside:
        y = select(functools.reduce(python.or_, outside), node.constant(extrapolation_value, y.dtype), y)
    if y.dtype.kind != x.dtype.kind:
        y = op("ClipByValue", op("Round", y), *(float(end) for end in (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)))
    return as_dtype(y, x.dtype)


def _mixed(node: Node, x: Any, axis: int, taps: Array, weights: Array | None) -> Any:
    parts = (op("GatherV2", x, node.constant(row, INT64), axis=axis) for row in paced(taps))
    if weights is None:
        return next(parts)
    factors = (lengthwise(node.constant(row, x.dtype), axis, x.ndim) for row in weights)
    return functools.reduce(python.add, map(python.mul, parts, factors))


@operator("Upsample", since=7)
def _upsample(x: Any, scales: Fixed, *, node: Node, mode: Literal["nearest", "linear"]) -> Any:
    return _resize(x, scales, node=node, mode=mode)


def _reflected(place: Any, low: float, high: float) -> Any:
    if high <= low:
        return place * 0 + low
    turned = (place - low) % (2 * (high - low))
    return low + select(turned > high - low, 2 * (high - low) - turned, turned)


def _within(place: Any, size: int, padding_mode: str, align_corners: int) -> Any:
    if padding_mode == "reflection":
        place = _reflected(place, *((0, size - 1) if align_corners else (-0.5, size - 0.5)))
    return place if padding_mode == "zeros" else op("ClipByValue", place, 0, size - 1)


def _grid_taps(at: Any, size: int, mode: str, padding_mode: str, align_corners: int) -> list[tuple[Any, Any]]:
    """Along one axis: the position of each tap, and its weight. `at` runs from -1 to 1."""
    place = (at + 1) * ((size - 1) / 2) if align_corners else ((at + 1) * size - 1) / 2
    inside = functools.partial(_within, size=size, padding_mode=padding_mode, align_corners=align_corners)
    if "cubic" in mode:
        low = op("Floor", place)
        distances = [place - low + 1, place - low, low + 1 - place, low + 2 - place]
        taps = [(inside(low + (k - 1)), _cubic(distance, -0.75, select)) for k, distance in enumerate(distances)]
    elif "linear" in mode:
        low = op("Floor", place := inside(place))
        taps = [(low, low + 1 - place), (low + 1, place - low)]
    else:
        taps = [(op("Round", inside(place)), op("OnesLike", place))]
    found = [((tap >= 0) & (tap <= size - 1), tap, weight) for tap, weight in taps]
    return [(select(is_in, tap, 0).astype(INT64), weight * is_in.astype(weight.dtype)) for is_in, tap, weight in found]


@operator("GridSample")
def _grid_sample(
    x: Any,
    grid: Any,
    *,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
    align_corners: int,
) -> Any:
    require_rank(x, "the input", 3, 5)
    if x.dtype.kind != "f":
        raise UnimplementedError(f"GridSample of {x.dtype} is not supported.")
    if (grid.ndim, len(grid), grid.shape[-1]) != (x.ndim, len(x), x.ndim - 2):
        raise InvalidArgumentError(f"a grid of shape {list(grid.shape)} does not fit the input, {list(x.shape)}.")
    # The grid's coordinates go from the last axis to the first.
    axes = [
        _grid_taps(precise(grid[..., -1 - k]), size, mode, padding_mode, align_corners)
        for k, size in enumerate(x.shape[2:])
    ]
    pixels, batch = moved(precise(x), 1, -1), lengthwise(positions(x, len(x)), 0, x.ndim - 1)
    parts = (
        pixels[(batch, *(tap for tap, _ in taps))] * functools.reduce(python.mul, (w for _, w in taps))[..., None]
        for taps in itertools.product(*axes)
    )
    return moved(as_dtype(functools.reduce(python.add, parts), x.dtype), -1, 1)
