"""The internal ops that stable rewrites are made of, beside the public ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapewire.executor.ops.attrs import FLAG, Attr
from tapewire.executor.ops.math.elementwise import elementwise_op
from tapewire.executor.ops.record import Role
from tapewire.wire.dtypes import Array

_FLOATS = Attr("list[float]", lambda value, _: tuple(value))


@elementwise_op("_LogCosh", "x", nanoseconds=15)
def _log_cosh(x: Array, out: Array | None = None) -> Any:
    """log(cosh(x)), accurate near 0 and far from it."""
    size = np.abs(x)
    return np.where(size < 1, np.log1p(-np.square(np.tanh(x))) / -2, size + np.log1p(np.exp(-2 * size)) - math.log(2))


@elementwise_op("_Binade", "x", attrs={"is_unit": FLAG}, nanoseconds=8, differentiable=False)
def _binade(x: Array, is_unit: bool, out: Array | None = None) -> Any:
    """The largest normal power of 2 up to x, by which x divides exactly; 1 unless x is positive and finite.

    If it `is_unit`, it only keeps a norm's squares in range, and any power of 2 that does so would serve.
    """
    power = np.ldexp(x.dtype.type(0.5), np.frexp(np.maximum(x, np.finfo(x.dtype).tiny))[1])
    return np.where((x > 0) & (x < math.inf), power, 1)


@elementwise_op("_NormRoot", {"x": Role.OPERAND, "moves": Role.CONDITION}, nanoseconds=2)
def _norm_root(x: Array, moves: Array, out: Array | None = None) -> Any:
    """The square root of a sum of squares. Its slope is 0 where `moves` is false, as they all vanish."""
    return np.sqrt(np.broadcast_arrays(x, moves)[0], out=out)


@elementwise_op("_Polynomial", "x", attrs={"coefficients": _FLOATS}, nanoseconds=12)
def _polynomial(x: Array, coefficients: Sequence[float], out: Array | None = None) -> Any:
    """The sum of coefficients[k] * x^k."""
    return np.polynomial.polynomial.polyval(x, np.array(coefficients, x.dtype))
