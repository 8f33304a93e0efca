"""Ops that combine elements along axes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tapewire.executor.ops import attrs
from tapewire.executor.ops.record import (
    Kernel,
    Site,
    booleans,
    countable,
    define,
    floats,
    fractions,
    per_element,
    widened,
    with_attrs,
)
from tapewire.executor.ops.shapes import replaced
from tapewire.executor.ops.spec import Spec, spec
from tapewire.wire.dtypes import BOOL, FLOAT32, FLOAT64, INT64, Array, DType, Shape
from tapewire.wire.errors import InvalidArgumentError

# Up to this many terms, a float32 sum taken one by one stays within a few millionths.
_SHORT_SUM = 128


def reduced_axes(site: Site) -> tuple[int, ...]:
    axis: tuple[int, ...] | None = site.attrs["axis"]
    return tuple(range(site.inputs[0].rank)) if axis is None else axis


def reduced_count(site: Site) -> int:
    return math.prod(site.inputs[0].shape[axis] for axis in reduced_axes(site))


def reduced_shape(shape: Shape, axis: tuple[int, ...] | None, keep_dims: bool) -> Shape:
    gone = range(len(shape)) if axis is None else axis
    return tuple(1 if i in gone else size for i, size in enumerate(shape) if keep_dims or i not in gone)


def accumulator(dtype: DType, terms: int) -> DType:
    """The dtype to add up in. NumPy adds pairwise only along a contiguous axis, and drifts elsewhere."""
    return dtype if dtype.kind != "f" or (dtype == FLOAT32 and terms <= _SHORT_SUM) else FLOAT64


def total(x: Array, axis: int | tuple[int, ...]) -> Any:
    """A sum that keeps its axes and does not drift."""
    terms = x.shape[axis] if isinstance(axis, int) else math.prod(x.shape[i] for i in axis)
    return np.add.reduce(x, axis, accumulator(x.dtype, terms), keepdims=True).astype(x.dtype, copy=False)


def _infer(x: Spec, axis: tuple[int, ...] | None, keep_dims: bool) -> Spec:
    return x.with_shape(reduced_shape(x.shape, axis, keep_dims))


def _accumulating(ufunc: Any, average: bool = False) -> Callable[[Site], Kernel]:
    def make(site: Site) -> Kernel:
        axes, keep, count = reduced_axes(site), site.attrs["keep_dims"], reduced_count(site)
        dtype = site.inputs[0].dtype
        # A float32 mean or product can overflow on the way to a result that fits.
        wide = accumulator(dtype, count) if ufunc is np.add and not average else accumulator(dtype, 2**62)
        if wide == dtype and not average:
            return lambda x, out=None: ufunc.reduce(x, axes, dtype, out, keep)
        if average:
            return lambda x, out=None: (ufunc.reduce(x, axes, wide, None, keep) / count).astype(dtype)
        return lambda x, out=None: ufunc.reduce(x, axes, wide, None, keep).astype(dtype)

    return make


def _choosing(ufunc: Any, lowest: bool) -> Callable[[Site], Kernel]:
    """Over no elements the result is the dtype's `lowest` or highest value, as in TensorFlow."""

    def make(site: Site) -> Kernel:
        axes, keep, dtype = reduced_axes(site), site.attrs["keep_dims"], site.inputs[0].dtype
        bounds: tuple[float, float] = (-math.inf, math.inf)
        if dtype.kind != "f":
            bounds = (False, True) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        initial = bounds[not lowest]
        return lambda x, out=None: ufunc.reduce(x, axes, None, out, keep, initial)

    return make


def _log_sum_exp(site: Site) -> Kernel:
    axes, shape = reduced_axes(site), site.outputs[0].shape

    def kernel(x: Array, out: Array | None = None) -> Any:
        peak = np.maximum.reduce(x, axes, keepdims=True, initial=-math.inf)
        at_peak = x == peak
        # Leaving the peak's own 1 out of the sum keeps a result near 0 accurate.
        rest = total(np.where(at_peak, 0, np.exp(x - peak)), axes)
        ties = np.add.reduce(at_peak, axes, keepdims=True) - 1
        return (peak + np.log1p(rest + ties.astype(x.dtype))).reshape(shape)

    return widened(kernel, site.inputs[0].dtype)


def _infer_position(x: Spec, axis: int) -> Spec:
    if x.shape[axis] == 0:
        raise InvalidArgumentError(f"axis {axis} of the shape {list(x.shape)} is empty, so it has no extreme.")
    return spec(INT64, replaced(x.shape, axis))


def _cumsum(x: Array, axis: int, exclusive: bool, reverse: bool, out: Array | None = None) -> Any:
    result = np.empty(x.shape, x.dtype) if out is None else out
    source, target = (np.moveaxis(array, axis, 0)[:: -1 if reverse else 1] for array in (x, result))
    if exclusive:
        target[:1] = 0
        source, target = source[:-1], target[1:]
    target[...] = np.cumsum(source, 0, accumulator(x.dtype, len(source)))
    return result


def _reduction(name: str, doc: str, kernel: Callable[[Site], Kernel], **fields: Any) -> None:
    over = {"axis": attrs.AXES.optional(), "keep_dims": attrs.FLAG}
    define(name, f"{doc} over `axis`, or over all axes.", "x", _infer, kernel, attrs=over, **fields)


_reduction("Sum", "The sum", _accumulating(np.add), dtypes=countable, cost=per_element(0.5))
_reduction("Mean", "The mean (float64 for integers)", _accumulating(np.add, average=True), dtypes=fractions)
_reduction("Prod", "The product", _accumulating(np.multiply), dtypes=countable)
_reduction("Max", "The largest element", _choosing(np.maximum, lowest=True))
_reduction("Min", "The smallest element", _choosing(np.minimum, lowest=False))
_reduction("All", "Whether all hold", _choosing(np.logical_and, False), dtypes=booleans, differentiable=False)
_reduction("Any", "Whether any holds", _choosing(np.logical_or, True), dtypes=booleans, differentiable=False)
_reduction("LogSumExp", "log(sum(exp(x))), without overflow,", _log_sum_exp, dtypes=floats, cost=per_element(8))
for _name, _word, _find in (("ArgMax", "largest", np.argmax), ("ArgMin", "smallest", np.argmin)):
    define(
        _name,
        f"The position of the first {_word} element along `axis`, as int64.",
        "x",
        _infer_position,
        with_attrs(_find),
        attrs={"axis": attrs.AXIS.optional(0)},
        differentiable=False,
    )
define(
    "Cumsum",
    "Running sums along `axis`: from the end if `reverse`, without the element itself if `exclusive`.",
    "x",
    lambda x, **_: x,
    with_attrs(_cumsum),
    attrs={"axis": attrs.AXIS.optional(0), "exclusive": attrs.FLAG, "reverse": attrs.FLAG},
    dtypes=countable,
    cost=per_element(3),
)
