"""Ops that combine elements along axes, or across several tensors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tapewire.executor.ops import attrs
from tapewire.executor.ops.math.complex_parts import joined
from tapewire.executor.ops.math.composite import defined_by
from tapewire.executor.ops.math.elementwise import elementwise
from tapewire.executor.ops.math.masking import surely_finite
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import (
    BoundOp,
    Kernel,
    Role,
    booleans,
    copies,
    countable,
    define,
    double,
    floats,
    fractions,
    numbers,
    per_element,
    widened,
    with_attrs,
)
from tapewire.executor.ops.shapes import replaced, require_same_shapes
from tapewire.executor.ops.spec import Spec, spec
from tapewire.executor.ops.tiles import TILE_ELEMENTS, collapsed, tiles
from tapewire.wire.dtypes import BOOL, FLOAT32, FLOAT64, INT64, Array, DType, Shape, real_dtype
from tapewire.wire.errors import InvalidArgumentError

# Up to this many terms, a float32 sum taken one by one stays within a few millionths.
_SHORT_SUM = 128
_SLABS = 32
# A float64 sum that overflows on the way to a mean is taken again, with its terms times this.
MEAN_HEADROOM = 2.0**-64
# Called with positional arguments, which is quicker, and which NumPy's type stubs do not allow.
_add_up: Kernel = np.add.reduce
_multiply_up: Kernel = np.multiply.reduce


def reduced_axes(bound: BoundOp) -> tuple[int, ...]:
    axis: tuple[int, ...] | None = bound.attrs["axis"]
    return tuple(range(bound.inputs[0].rank)) if axis is None else axis


def reduced_count(bound: BoundOp) -> int:
    return math.prod(bound.inputs[0].shape[axis] for axis in reduced_axes(bound))


def reduced_shape(shape: Shape, axis: tuple[int, ...] | None, keep_dims: bool) -> Shape:
    gone = range(len(shape)) if axis is None else axis
    return tuple(1 if i in gone else size for i, size in enumerate(shape) if keep_dims or i not in gone)


def accumulator(dtype: DType, terms: int) -> DType:
    """The dtype to add up in. NumPy adds pairwise only along a contiguous axis, and drifts elsewhere."""
    return dtype if dtype.kind not in "fc" or (real_dtype(dtype) == FLOAT32 and terms <= _SHORT_SUM) else double(dtype)


def value_range(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest value, from which a search for the largest and the smallest element starts."""
    if dtype.kind == "f":
        return -math.inf, math.inf
    return (False, True) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _column_sums(x: Array, rows: int) -> Any:
    """Short sums over slabs of rows first: NumPy is slow on many narrow rows, and slower when it widens."""
    flat, width = x.reshape(-1), x.size // rows
    whole = (rows - rows % _SLABS) * width
    partial = np.add.reduce(flat[:whole].reshape(_SLABS, -1), 0).reshape(-1, width)
    sums = np.add.reduce(partial, 0, FLOAT64)
    return sums + np.add.reduce(flat[whole:].reshape(-1, width), 0, FLOAT64) if whole < x.size else sums


def summing(bound: BoundOp, axes: tuple[int, ...]) -> Kernel:
    (x,), (result,) = bound.inputs, bound.outputs
    terms, dtype, keep = math.prod(x.shape[axis] for axis in axes), x.dtype, result.rank == x.rank
    wide = accumulator(dtype, terms)

    def plain(array: Array, out: Array | None = None) -> Any:
        if wide == dtype:
            return _add_up(array, axes, dtype, out, keep)
        return _add_up(array, axes, wide, None, keep).astype(dtype)

    def in_slabs(array: Array, out: Array | None = None) -> Any:
        if not array.flags.c_contiguous:
            return plain(array, out)
        return _column_sums(array, terms).astype(dtype).reshape(result.shape)

    leading = sorted(axes) == list(range(len(axes)))
    worthwhile = x.size >= 8192 and terms > _SHORT_SUM and (dtype == FLOAT32 or (dtype == FLOAT64 and result.size > 1))
    return in_slabs if leading and worthwhile else plain


def total(x: Array, axis: int | tuple[int, ...]) -> Any:
    """A sum that keeps its axes and does not drift."""
    terms = x.shape[axis] if isinstance(axis, int) else math.prod(x.shape[i] for i in axis)
    return np.add.reduce(x, axis, accumulator(x.dtype, terms), keepdims=True).astype(x.dtype, copy=False)


def _tiled_sum(terms: Callable[[Any], Any], shape: Shape, axes: tuple[int, ...]) -> Array:
    """The float64 sum, with its axes kept, of a tensor that `terms` gives a tile at a time."""
    sums = np.zeros(reduced_shape(shape, axes, True))
    for tile in tiles(shape):
        sums[collapsed(tile, axes)] += _add_up(terms(tile), axes, FLOAT64, None, True)
    return sums


def _per_result(count: float, of_input: float = 0) -> Callable[[BoundOp], float]:
    """Temporaries of `count` float64 for each element of the result, and a share of the input."""
    return lambda bound: 8 * count * bound.outputs[0].size + of_input * bound.inputs[0].nbytes


def _infer(x: Spec, axis: tuple[int, ...] | None, keep_dims: bool) -> Spec:
    return x.with_shape(reduced_shape(x.shape, axis, keep_dims))


def _mean(bound: BoundOp) -> Kernel:
    axes, count = reduced_axes(bound), reduced_count(bound)
    keep, dtype = bound.attrs["keep_dims"], bound.inputs[0].dtype

    wide = double(dtype)

    def kernel(x: Array, out: Array | None = None) -> Any:
        mean = _add_up(x, axes, wide, None, keep) / count
        if dtype == FLOAT64 and not surely_finite(mean):
            shrunk = _tiled_sum(lambda tile: x[tile] * MEAN_HEADROOM, x.shape, axes).reshape(np.shape(mean)) / count
            return np.where(np.isfinite(mean), mean, shrunk / MEAN_HEADROOM)
        return mean.astype(dtype)

    return kernel


def _exponents(x: Array, out: Array | None = None) -> Any:
    """Powers of 2 whose removal leaves the product of any run along the last axis near 1, zeros aside."""
    logs = np.log2(np.abs(x), dtype=FLOAT64)
    running = np.rint(np.cumsum(np.where(np.isfinite(logs), logs, 0), -1)).astype(INT64)
    return np.diff(running, prepend=0)


def _ldexp(x: Array, exponents: Array, out: Array | None = None) -> Any:
    if x.dtype.kind == "c":
        return joined(_ldexp(x.real, exponents), _ldexp(x.imag, exponents), out)
    return np.ldexp(x, np.clip(exponents, -9999, 9999).astype(np.intc), out=out)


def _product(bound: BoundOp) -> Kernel:
    axes, keep, (result,) = reduced_axes(bound), bound.attrs["keep_dims"], bound.outputs
    if not result.is_float:
        return lambda x, out=None: _multiply_up(x, axes, result.dtype, out, keep)
    wide = double(result.dtype)

    def kernel(x: Array, out: Array | None = None) -> Any:
        try:
            with np.errstate(over="raise", under="raise"):
                product = _multiply_up(x, axes, wide, None, keep)
        except FloatingPointError:  # perhaps only on the way to a result that fits
            rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*result.shape, -1).astype(wide)
            exponents = _exponents(rows)
            product = _ldexp(_ldexp(rows, -exponents).prod(-1), exponents.sum(-1))
        return product.astype(result.dtype)

    return kernel


def _choosing(ufunc: Any, lowest: bool) -> Callable[[BoundOp], Kernel]:
    """Over no elements the result is the dtype's `lowest` or highest value, as in TensorFlow."""

    def make(bound: BoundOp) -> Kernel:
        axes, keep, dtype = reduced_axes(bound), bound.attrs["keep_dims"], bound.inputs[0].dtype
        initial = value_range(dtype)[not lowest]
        return lambda x, out=None: ufunc.reduce(x, axes, None, out, keep, initial)

    return make


def _log_sum_exp(bound: BoundOp) -> Kernel:
    axes, shape = reduced_axes(bound), bound.outputs[0].shape

    def kernel(x: Array, out: Array | None = None) -> Any:
        peak = np.maximum.reduce(x, axes, keepdims=True, initial=-math.inf)
        at_peak = x == peak
        # Leaving the peak's own 1 out of the sum keeps a result near 0 accurate.
        rest = total(np.where(at_peak, 0, np.exp(x - peak)), axes)
        ties = np.add.reduce(at_peak, axes, keepdims=True) - 1
        return (peak + np.log1p(rest + ties.astype(x.dtype))).reshape(shape)

    def in_tiles(x: Array, out: Array | None = None) -> Any:
        peak = np.maximum.reduce(x, axes, keepdims=True).astype(np.promote_types(x.dtype, FLOAT32))

        def below_peak(tile: Any) -> Any:
            top = peak[collapsed(tile, axes)]
            return np.where(x[tile] == top, 0, np.exp(x[tile] - top))

        rest = _tiled_sum(below_peak, x.shape, axes)
        ties = _tiled_sum(lambda tile: x[tile] == peak[collapsed(tile, axes)], x.shape, axes) - 1
        return (peak + np.log1p(rest + ties)).astype(x.dtype).reshape(shape)

    return in_tiles if bound.inputs[0].size > TILE_ELEMENTS else widened(kernel, bound.inputs[0].dtype)


def _position_op(name: str, which: str, find: Kernel) -> None:
    def infer(x: Spec, axis: int) -> Spec:
        if x.shape[axis] == 0:
            raise InvalidArgumentError(f"axis {axis} of the shape {list(x.shape)} is empty, so it has no extreme.")
        return spec(INT64, replaced(x.shape, axis))

    doc = f"The position of the first {which} element along `axis`, as int64."
    define(
        name,
        doc,
        "x",
        infer,
        with_attrs(find),
        attrs={"axis": attrs.AXIS.optional(0)},
        temporaries=copies(1),
        differentiable=False,
    )


def _cumsum(x: Array, axis: int, exclusive: bool, reverse: bool, out: Array | None = None) -> Any:
    result = np.empty(x.shape, x.dtype) if out is None else out
    source, target = (np.moveaxis(array, axis, 0)[:: -1 if reverse else 1] for array in (x, result))
    if exclusive:
        target[:1] = 0
        source, target = source[:-1], target[1:]
    wide = accumulator(x.dtype, len(source))
    if wide == x.dtype:
        np.cumsum(source, 0, wide, target)
    elif x.size <= TILE_ELEMENTS:
        target[...] = np.cumsum(source, 0, wide)
    else:
        source, target = np.moveaxis(source, 0, axis), np.moveaxis(target, 0, axis)
        # Adding to -0 changes nothing, not even a zero's sign.
        carried = np.full(replaced(x.shape, axis, 1), -0.0, wide)
        for tile in tiles(source.shape):
            place = collapsed(tile, [axis])
            target[tile] = sums = np.cumsum(source[tile], axis, wide) + carried[place]
            carried[place] = sums.take([-1], axis)
    return result


def _cumsum_temporaries(bound: BoundOp) -> float:
    (x,) = bound.inputs
    length = max(x.shape[bound.attrs["axis"]], 1)
    return 0 if accumulator(x.dtype, length) == x.dtype else 8 * x.size / length


def _infer_add_n(*inputs: Spec) -> Spec:
    require_same_shapes(inputs)
    return inputs[0]


def _add_n(first: Array, *rest: Array, out: Array | None = None) -> Any:
    if len(rest) == 1:
        return np.add(first, rest[0], out=out)
    total = np.array(first, double(first.dtype) if first.dtype.kind in "fc" else first.dtype)
    for x in rest:
        total += x
    return total.astype(first.dtype, copy=False)


def _euclidean_norm(x: Any, axis: tuple[int, ...] | None, keep_dims: bool) -> Any:
    scale = op("_Binade", op("Max", abs(x), axis=axis, keep_dims=True))
    found = op("Sqrt", op("Sum", op("Square", x / scale), axis=axis, keep_dims=True)) * scale
    return found.reshape(reduced_shape(x.shape, axis, keep_dims))


def _reduction(name: str, doc: str, kernel: Callable[[BoundOp], Kernel], **fields: Any) -> None:
    over = {"axis": attrs.AXES.optional(), "keep_dims": attrs.FLAG}
    fields.setdefault("temporaries", _per_result(7, of_input=1 / _SLABS))
    define(name, f"{doc} over `axis`, or over all axes.", "x", _infer, kernel, attrs=over, **fields)


_reduction("Sum", "The sum", lambda bound: summing(bound, reduced_axes(bound)), dtypes=countable, cost=per_element(0.5))
_reduction("Mean", "The mean (float64 for integers)", _mean, dtypes=fractions)
_reduction("Prod", "The product", _product, dtypes=countable, temporaries=copies(6, 8))
_reduction("Max", "The largest element", _choosing(np.maximum, lowest=True))
_reduction("Min", "The smallest element", _choosing(np.minimum, lowest=False))
_reduction("All", "Whether all hold", _choosing(np.logical_and, False), dtypes=booleans, differentiable=False)
_reduction("Any", "Whether any holds", _choosing(np.logical_or, True), dtypes=booleans, differentiable=False)
_reduction("LogSumExp", "log(sum(exp(x))), without overflow,", _log_sum_exp, dtypes=floats, cost=per_element(8))
_reduction(
    "EuclideanNorm",
    "The root of the sum of squares, without overflow and with slope 0 at 0,",
    defined_by("EuclideanNorm", _euclidean_norm),
    dtypes=fractions,
    cost=lambda bound: 30_000 + 4 * bound.inputs[0].size,
    temporaries=copies(6, 8),
)
_position_op("ArgMax", "largest", np.argmax)
_position_op("ArgMin", "smallest", np.argmin)
define(
    "Cumsum",
    "Running sums along `axis`: from the end if `reverse`, without the element itself if `exclusive`.",
    "x",
    lambda x, **_: x,
    with_attrs(_cumsum),
    attrs={"axis": attrs.AXIS.optional(0), "exclusive": attrs.FLAG, "reverse": attrs.FLAG},
    dtypes=countable,
    cost=per_element(3),
    temporaries=_cumsum_temporaries,
)
define(
    "AddN",
    "The sum of tensors of one shape.",
    "*inputs",
    _infer_add_n,
    with_attrs(_add_n),
    dtypes=numbers,
    cost=lambda bound: 0.5 * sum(x.size + 1000 for x in bound.inputs),
    temporaries=lambda bound: _per_result(1.5)(bound) * (len(bound.inputs) != 2),
    overwrites=(0, 1),
)

define(
    "_Exponents",
    "For each element, a power of 2 to take out of it, so that products along the last axis stay in range.",
    "x",
    lambda x: x.with_dtype(INT64),
    with_attrs(_exponents),
    cost=lambda bound: 15_000 + per_element(15)(bound),
    temporaries=copies(5, 8),
    differentiable=False,
)
elementwise("_Ldexp", "x * 2^exponents, exactly.", {"x": Role.OPERAND, "exponents": Role.INDEX}, _ldexp, nanoseconds=6)
