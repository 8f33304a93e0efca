"""Elementwise functions that take more than one op. Each branch is given only arguments that it is finite for."""

import math
from typing import Any

from tapewire.executor.ops.notation import op
from tapewire.library.operands import inexact, real, reals, select
from tapewire.library.registry import subject

elementwise = subject("Elementwise")

# sin(u) / u in powers of u^2, highest first. It is exact to rounding for |u| < 1, as are its first derivatives.
_SINC_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(10, -1, -1)]


@elementwise
def reciprocal(x: Any) -> Any:
    """1 / x."""
    return op("Reciprocal", x)


@elementwise
def exp2(x: Any) -> Any:
    """2 to the power x."""
    return 2 ** inexact(x)[0]


@elementwise
def hypot(x1: Any, x2: Any) -> Any:
    """sqrt(x1^2 + x2^2), without overflow. Its slope at the origin is 0."""
    pair = reals(x1, x2)
    # Beside an infinity even a NaN has no say.
    sides = (select(op("IsNan", x) & op("IsInf", other), 0, x) for x, other in (pair, pair[::-1]))
    return op("EuclideanNorm", op("Pack", *sides), axis=0)


def _ordered(a: Any, b: Any) -> tuple[Any, Any]:
    """The smaller and the larger. Minimum and Maximum would share a tie, and so lose second derivatives there."""
    is_less = a < b
    return select(is_less, a, b), select(is_less, b, a)


@elementwise
def logaddexp(x1: Any, x2: Any) -> Any:
    """log(exp(x1) + exp(x2)), without overflow."""
    low, high = _ordered(*reals(x1, x2))
    return high + op("Softplus", low - select(op("IsInf", high) & (low == high), 0, high))


@elementwise
def logit(x: Any) -> Any:
    """log(x / (1 - x)), the inverse of sigmoid."""
    x = real(x)
    is_central = abs(x - 0.5) < 0.25
    central = op("Atanh", select(is_central, x, 0.5) * 2 - 1) * 2
    return select(is_central, central, op("Log", x) - op("Log1p", -x))


@elementwise
def log_sigmoid(x: Any) -> Any:
    """log(sigmoid(x)), accurate in both tails."""
    return -op("Softplus", -real(x))


@elementwise
def log1mexp(x: Any) -> Any:
    """log(1 - exp(x)) for x below 0, accurate near 0 and far from it."""
    x = real(x)
    is_far = x < -1
    return select(
        is_far, op("Log1p", -op("Exp", select(is_far, x, -1))), op("Log", -op("Expm1", select(is_far, -1, x)))
    )


@elementwise
def sinc(x: Any) -> Any:
    """sin(pi * x) / (pi * x), and 1 at 0."""
    angle = real(x) * math.pi
    is_near = abs(angle) < 1
    square, far = op("Square", select(is_near, angle, 0)), select(is_near, 1, angle)
    series: Any = _SINC_SERIES[0]
    for coefficient in _SINC_SERIES[1:]:
        series = series * square + coefficient
    return select(is_near, series, op("Sin", far) / far)


@elementwise
def ndtr(x: Any) -> Any:
    """The standard normal distribution function."""
    return op("Erfc", real(x) * -math.sqrt(0.5)) * 0.5


@elementwise
def lbeta(a: Any, b: Any) -> Any:
    """The logarithm of the beta function, accurate also where one argument is huge."""
    low, high = _ordered(*reals(a, b))
    return op("Lgamma", low) - op("LogRisingFactorial", high, low)


@elementwise
def lchoose(n: Any, k: Any) -> Any:
    """The logarithm of the binomial coefficient, also for real n and k."""
    n, k = reals(n, k)
    low, high = _ordered(k, n - k)
    return op("LogRisingFactorial", high + 1, low) - op("Lgamma", low + 1)


@elementwise
def gammainc(a: Any, x: Any) -> Any:
    """The regularised lower incomplete gamma function."""
    return op("Igamma", *reals(a, x))


@elementwise
def gammaincc(a: Any, x: Any) -> Any:
    """1 - gammainc(a, x), accurate where that is small."""
    return op("Igammac", *reals(a, x))


@elementwise
def betainc(a: Any, b: Any, x: Any) -> Any:
    """The regularised incomplete beta function."""
    return op("Betainc", *reals(a, b, x))
