"""The special functions that NumPy or SciPy computes, and their slopes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tapewire.executor.ops import attrs
from tapewire.executor.ops.math.composite import composite_op
from tapewire.executor.ops.math.elementwise import elementwise, elementwise_op
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import BoundOp, Kernel, floats, widened
from tapewire.wire.dtypes import FLOAT64, Array

_ORDER = {"order": attrs.integer(1)}
# B(2), B(4), and so on.
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)
# From here on, Stirling's series reaches full precision.
_STIRLING_FROM = 10
# From here on, this many levels of Laplace's continued fraction do.
_LAPLACE_FROM, _LAPLACE_LEVELS = 3, 30


def _scipy(name: str) -> Callable[[BoundOp], Kernel]:
    """In float64, and with the attributes as its first arguments."""

    def make(bound: BoundOp) -> Kernel:
        from scipy import special

        function, leading = getattr(special, name), bound.attrs.values()
        return widened(lambda *xs, out=None: function(*leading, *xs), bound.inputs[0].dtype, FLOAT64)

    return make


for _name, _doc, _ufunc in [
    ("Log2", "The logarithm to base 2.", np.log2),
    ("Log10", "The logarithm to base 10.", np.log10),
    ("Cbrt", "The cube root, also of a negative number.", np.cbrt),
    ("Asinh", "The inverse hyperbolic sine.", np.arcsinh),
    ("Acosh", "The inverse hyperbolic cosine.", np.arccosh),
    ("Atanh", "The inverse hyperbolic tangent.", np.arctanh),
]:
    elementwise(_name, _doc, "x", _ufunc, dtypes=floats, nanoseconds=15)

for _name, _inputs, _doc, _source, _nanoseconds in [
    ("Gamma", "x", "The gamma function.", "gamma", 40),
    ("Erfinv", "x", "The inverse of the error function.", "erfinv", 40),
    ("Erfcx", "x", "exp(x^2) * erfc(x), without overflow.", "erfcx", 15),
    ("LogNdtr", "x", "The logarithm of the standard normal distribution function.", "log_ndtr", 40),
    ("Ndtri", "x", "The inverse of the standard normal distribution function.", "ndtri", 40),
    ("BesselI0", "x", "The modified Bessel function of the first kind and order 0.", "i0", 80),
    ("BesselI1", "x", "The modified Bessel function of the first kind and order 1.", "i1", 80),
    ("Igamma", "a x", "The regularised lower incomplete gamma function.", "gammainc", 400),
    ("Igammac", "a x", "1 - Igamma(a, x), accurate where that is small.", "gammaincc", 400),
    ("Betainc", "a b x", "The regularised incomplete beta function.", "betainc", 800),
]:
    elementwise(_name, _doc, _inputs, make=_scipy(_source), dtypes=floats, nanoseconds=_nanoseconds)

elementwise("_BesselI", "BesselI0, of a higher order.", "x", make=_scipy("iv"), attrs=_ORDER, nanoseconds=400)


@elementwise_op("Xlog1py", "x y", dtypes=floats, nanoseconds=8)
def _xlog1py(x: Array, y: Array, out: Array | None = None) -> Any:
    """x * log(1 + y), and 0 where x is 0."""
    return np.where(x == 0, 0, x * np.log1p(y))


@composite_op("_ErfcxSlope", "x", attrs=_ORDER, nanoseconds=80)
def _erfcx_slope(x: Any, order: int) -> Any:
    """A derivative of Erfcx. They obey a recurrence, which far out is stable only backwards, as their ratios."""
    far = before = op("Erfcx", x)
    twice = x * 2
    near = twice * before - 2 / math.sqrt(math.pi)
    for n in range(1, order):
        before, near = near, twice * near + before * (2 * n)
    ratio: Any = 0
    for n in range(_LAPLACE_LEVELS + order, 0, -1):
        ratio = 2 * n / (ratio - twice)
        far = far * ratio if n <= order else far
    return op("SelectV2", x < _LAPLACE_FROM, near, far)


def _stirling_error(x: Any, order: int) -> Any:
    """A derivative of lgamma(x) less Stirling's formula."""
    terms = [
        bernoulli / (2 * j * (2 * j - 1)) * math.perm(2 * j - 2 + order, order) * (-1) ** order
        for j, bernoulli in enumerate(BERNOULLI, 1)
    ]
    inverse = 1 / x
    return op("_Polynomial", inverse * inverse, coefficients=terms) * _power(inverse, order + 1)


def _power(x: Any, exponent: int) -> Any:
    return x if exponent == 1 else _power(x, exponent - 1) * x


def _log_gamma(x: Any, order: int) -> Any:
    return op("_Polygamma", x, order=order - 1) if order > 1 else op("Digamma" if order else "Lgamma", x)


@composite_op("LogRisingFactorial", "x k", nanoseconds=120)
def log_rising_factorial(x: Any, k: Any, order: int = 0) -> Any:
    """lgamma(x + k) - lgamma(x), accurate also for a huge x."""
    top = x + k
    growth = op("Log1p", k / x)

    def fall(exponent: int) -> Any:
        """top^-exponent - x^-exponent."""
        return op("Expm1", growth * -exponent) * _power(1 / x, exponent)

    if order == 0:
        bulk = (x - 0.5) * growth + k * (op("Log", x) + growth - 1)
    elif order == 1:
        bulk = growth + k / top / x * 0.5
    else:
        bulk = (fall(order - 1) + fall(order) * ((order - 1) / 2)) * (math.factorial(order - 2) * (-1) ** order)
    by_series = bulk + (_stirling_error(top, order) - _stirling_error(x, order))
    is_large = (x >= _STIRLING_FROM) & (top >= _STIRLING_FROM)
    return op("SelectV2", is_large, by_series, _log_gamma(top, order) - _log_gamma(x, order))


@composite_op("_LogRisingFactorialSlope", "x k", attrs=_ORDER, nanoseconds=900)
def _log_rising_factorial_slope(x: Any, k: Any, order: int) -> Any:
    """A derivative of LogRisingFactorial by x."""
    return log_rising_factorial(x, k, order)


@composite_op("_LogNdtrSlope", "x", nanoseconds=20)
def _log_ndtr_slope(x: Any) -> Any:
    """The normal density over its distribution function."""
    return math.sqrt(2 / math.pi) / op("Erfcx", x * -math.sqrt(0.5))
