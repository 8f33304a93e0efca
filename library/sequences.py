"""Functions of a sequence: differences and running products, sorting and searching, counts, and polynomials."""

import functools
import itertools
import math
import operator
from typing import Any

from tapewire.executor.ops.notation import op
from tapewire.executor.ops.shapes import replaced
from tapewire.library.operands import (
    along,
    as_dtype,
    axis_in,
    choice,
    flag,
    flat_or_along,
    inexact,
    integer,
    moved,
    positions,
    reals,
    require_rank,
    select,
    tensor,
    tensors,
    widened,
)
from tapewire.library.registry import subject
from tapewire.library.static import UnknownValueError, whole
from tapewire.wire.dtypes import FLOAT64, INT64, real_dtype
from tapewire.wire.errors import InvalidArgumentError
from tapewire.wire.pauses import paced

arrays = subject("Arrays")

# Up to this length, comparing with every element is quicker than halving; and adding shifted copies than Conv2D.
_SHORT = 16
_LONG_POLYNOMIAL = 256


@arrays
def diff(x: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    """The differences of neighbours along an axis, taken n times, with any values put at the ends first."""
    x = tensor(x)
    axis, times = axis_in(x.ndim, axis), integer(n, "n", 0)
    if times and (prepend is not None or append is not None):
        parts = tensors(*(part for part in (prepend, x, append) if part is not None))
        edge = replaced(x.shape, axis, 1)
        x = op("ConcatV2", *(part if part.ndim else op("BroadcastTo", part, shape=edge) for part in parts), axis=axis)
    if times >= x.shape[axis]:
        return along(x, axis, slice(0))
    for _ in paced(range(times)):
        x = op("NotEqual" if x.dtype.kind == "b" else "Sub", along(x, axis, slice(1, None)), along(x, axis, slice(-1)))
    return +x


def _running_products(x: Any) -> Any:
    """Along the first axis, by neighbouring pairs and with no division, so that zeros are right to any order."""
    count, half = len(x), len(x) // 2
    if count < 2:
        return +x
    odd = _running_products(x[: 2 * half : 2] * x[1::2])
    even = op("ConcatV2", x[:1], odd[: count - half - 1] * x[2::2])
    found = op("Pack", even[:half], odd, axis=1).reshape(2 * half, *x.shape[1:])
    return op("ConcatV2", found, even[half:]) if count % 2 else found


@arrays
def cumprod(x: Any, axis: int | None = None) -> Any:
    """Running products along an axis, or along the flattened tensor."""
    x, axis = flat_or_along(x, axis)
    return moved(_running_products(moved(widened(x), axis, 0)), 0, axis)


@arrays
def argsort(x: Any, axis: int | None = -1, descending: bool = False) -> Any:
    """The positions that would sort x along an axis. Equal elements keep their order, and NaN counts as largest."""
    x, axis = flat_or_along(x, axis)
    if not flag(descending, "descending"):
        return op("ArgSort", x, axis=axis)
    return x.shape[axis] - 1 - op("ReverseV2", op("ArgSort", op("ReverseV2", x, axis=axis), axis=axis), axis=axis)


def from_each_row(rows: Any, places: Any) -> Any:
    """Each row's elements at its own places along the last axis, which must be in range."""
    if batch := rows.shape[:-1]:
        places = places + (positions(rows, math.prod(batch)) * rows.shape[-1]).reshape(*batch, 1)
    return op("GatherV2", rows.reshape(-1), places)


@arrays
def sort(x: Any, axis: int | None = -1, descending: bool = False) -> Any:
    """x in rising order along an axis, or in falling order. Each element takes its gradient with it."""
    x, axis = flat_or_along(x, axis)
    rows = moved(x, axis, -1)
    return moved(from_each_row(rows, argsort(rows, -1, descending)), -1, axis)


def _count_before(a: Any, v: Any, or_equal: bool) -> Any:
    def comes_before(item: Any, value: Any) -> Any:
        if or_equal:
            return (item <= value) | op("IsNan", value)
        return (item < value) | (op("IsNan", value) & ~op("IsNan", item))

    if len(a) <= _SHORT:
        return op("Sum", comes_before(a, v[..., None]), axis=-1)
    # The count is at least `low`, and at most `span` more.
    low, span = op("ZerosLike", v).astype(INT64), len(a)
    while span > 1:
        middle = low + span // 2
        low, span = select(comes_before(op("GatherV2", a, middle), v), middle, low), span - span // 2
    return low + comes_before(op("GatherV2", a, low), v).astype(INT64)


@arrays
def searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    """Where each v belongs in the sorted vector a: before equal elements, or with side='right' after them."""
    a, v = tensors(a, v)
    require_rank(a, "the sorted vector", 1, 1)
    return _count_before(a, v, choice(side, "the side", "left", "right") == "right")


@arrays
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    """The broken line through the points (xp, fp), at x. xp rises; beyond its ends the line is level."""
    x, xp, fp = reals(x, xp, fp)
    if xp.ndim != 1 or xp.shape != fp.shape or not len(xp):
        raise InvalidArgumentError(
            f"xp and fp must be vectors of one length, not empty, but their shapes are {list(xp.shape)} and "
            f"{list(fp.shape)}."
        )
    below, above = x < xp[0], x > xp[-1]
    inside = select(below, xp[0], select(above, xp[-1], x))
    first = _count_before(xp[1:-1], inside, True)
    second = first + min(len(xp) - 1, 1)
    x0, x1, f0, f1 = (op("GatherV2", table, at) for table in (xp, fp) for at in (first, second))
    is_step = x0 == x1
    line = f0 + (inside - x0) * ((f1 - f0) / select(is_step, 1, x1 - x0))
    # At a point itself, a neighbour that is not finite has no say.
    at_point = select(inside == x0, f0, select(inside == x1, f1, line))
    found = select(op("IsFinite", line) & ~is_step, line, select(is_step & ~op("IsNan", x), f1, at_point))
    return select(below, fp[0] if left is None else left, select(above, fp[-1] if right is None else right, found))


@arrays
def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    """How often each whole number from 0 occurs in x, or the sum of its weights.

    Where x is not known ahead, as in a loop, the length is minlength and a larger x fails.
    """
    if weights is None:
        x = tensor(x)
        weights = op("OnesLike", x).astype(INT64)
    x, weights = tensors(x, weights)
    x = widened(x)
    if x.ndim != 1 or x.shape != weights.shape:
        raise InvalidArgumentError(
            f"x and its weights must be vectors of one length, but the shapes are {list(x.shape)} and "
            f"{list(weights.shape)}."
        )
    length = integer(minlength, "minlength", 0)
    try:
        extremes = [0, -1] if not len(x) else [op("Min", x), op("Max", x)]
        least, most = whole(extremes, "without minlength, the largest number that is counted")
    except UnknownValueError:
        if not length:
            raise
        x = select(x < 0, length, x)  # the op would leave it out, and not fail
    else:
        if least < 0:
            raise InvalidArgumentError(f"only numbers from 0 up can be counted, but one is {least}.")
        length = max(length, most + 1)
    return op("UnsortedSegmentSum", widened(weights), x, num_segments=length)


@arrays
def polyval(p: Any, x: Any) -> Any:
    """The polynomial with the coefficients p, highest power first, at x."""
    p, x = map(widened, tensors(p, x))
    require_rank(p, "the coefficients", 1)
    if len(p) > _LONG_POLYNOMIAL:  # Horner's rule would take an op for each coefficient
        p = p.reshape(len(p), *[1] * (x.ndim - p.ndim + 1), *p.shape[1:])
        return op(
            "Sum", p * x ** positions(p, len(p), real_dtype(x.dtype))[::-1].reshape(-1, *[1] * (p.ndim - 1)), axis=0
        )
    total = op("ZerosLike", x)
    for power in paced(range(len(p))):
        total = (total * x if power else total) + p[power]
    return total


@arrays
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    """The convolution of two vectors. The mode 'same' keeps the longer one's length, and 'valid' only full overlaps."""
    a, v = sorted((x.reshape(1) if x.ndim == 0 else x for x in tensors(a, v)), key=len, reverse=True)
    if a.ndim != 1 or v.ndim != 1 or not len(v):
        raise InvalidArgumentError(f"it takes two vectors, not empty, but the shapes are {a.shape} and {v.shape}.")
    width = len(v)
    margins = {"full": (width - 1, width - 1), "same": (width // 2, (width - 1) // 2), "valid": (0, 0)}
    margin = margins[choice(mode, "the mode", *margins)]
    a, v = widened(a), widened(v)
    if width <= _SHORT:
        before, count = width - 1 - margin[0], len(a) + sum(margin) - width + 1
        terms = (op("Pad", a * v[i], paddings=[(i, width - 1 - i)]) for i in range(width))
        return functools.reduce(operator.add, terms)[before : before + count]
    if a._spec.is_complex or v._spec.is_complex:  # the op takes real numbers
        parts = itertools.product(*([op("Real", x), op("Imag", x)] for x in inexact(a, v)))
        real_real, real_imag, imag_real, imag_imag = (convolve(x, y, mode) for x, y in parts)
        return op("Complex", real_real - imag_imag, real_imag + imag_real)
    is_whole = a.dtype == INT64 == v.dtype
    image = op("Pad", as_dtype(a, FLOAT64) if is_whole else a, paddings=[margin]).reshape(1, 1, -1, 1)
    found = op("Conv2D", image, v[::-1].reshape(1, width, 1, 1), strides=[1, 1, 1, 1], padding="VALID").reshape(-1)
    return found.astype(INT64) if is_whole else found
