"""Derives the constants and polynomials of the elementary functions, in 60-digit arithmetic."""

import decimal
import functools
import itertools
import math
from collections.abc import Callable
from decimal import Decimal

import numpy as np

from tapewire.executor.compiler.native.pacing import yield_gil
from tapewire.wire.dtypes import DType

_PRECISE = decimal.Context(prec=60)
_NEGLIGIBLE = Decimal("1e-55")
# Beyond this erf is computed from its tail, in the variable 1 / (x + ERF_SHIFT) - ERF_CENTRE.
ERF_SPLIT = 1.0
ERF_SHIFT = 2.0
ERF_CENTRE = 0.25
ERF_END = 6.0
# erfc is computed in the variable (x - ERFC_CENTRE) / (x + ERFC_CENTRE), and is 0 in float64 from _ERFC_END on.
ERFC_CENTRE = 3.0
_ERFC_END = 27.5


def _series(x: Decimal, coefficient: Callable[[int], Decimal]) -> Decimal:
    total, power = Decimal(0), Decimal(1)
    for n in itertools.count():
        term = coefficient(n) * power
        total += term
        power *= x
        if abs(term) < _NEGLIGIBLE:
            break
    return total


def _over_factorial(n: int) -> Decimal:
    return 1 / Decimal(math.factorial(n))


@functools.cache
def _pi() -> Decimal:
    """6 * atan(1 / sqrt(3))."""
    return 6 / Decimal(3).sqrt() * _series(Decimal(-1) / 3, lambda n: 1 / Decimal(2 * n + 1))


def _erf_over_x(square: Decimal) -> Decimal:
    return 2 / _pi().sqrt() * _series(-square, lambda n: _over_factorial(n) / (2 * n + 1))


def _erfcx(x: Decimal) -> Decimal:
    """exp(x^2) erfc(x). Where the series would cancel, it is Laplace's continued fraction."""
    if x <= 4:
        return (1 - x * _erf_over_x(x * x)) * (x * x).exp()
    return 1 / _pi().sqrt() / functools.reduce(lambda rest, n: x + n / (2 * rest), range(80, 0, -1), x)


def _erf_tail(t: Decimal) -> Decimal:
    return _erfcx(1 / (t + Decimal(ERF_CENTRE)) - Decimal(ERF_SHIFT))


def _erfc_scale(t: Decimal) -> Decimal:
    x = Decimal(ERFC_CENTRE) * (1 + t) / (1 - t)
    return (1 + 2 * x) * _erfcx(x) - 1


_CONSTANTS: dict[str, Callable[[], Decimal]] = {
    "ln2": lambda: Decimal(2).ln(),
    "half_pi": lambda: _pi() / 2,
    "two_thirds": lambda: Decimal(2) / 3,
}

# The function, its interval, and the error allowed in units of the dtype's epsilon.
_TARGETS: dict[str, tuple[Callable[[Decimal], Decimal], float, float, float]] = {
    # (exp(r) - 1 - r) / r^2
    "exp": (lambda r: _series(r, lambda n: _over_factorial(n + 2)), -0.35, 0.35, 0.25),
    # (2 atanh(s) - 2 s) / s^3, of z = s^2
    "log": (lambda z: _series(z, lambda n: Decimal(2) / (2 * n + 3)), 0, 0.0296, 4),
    # (2 atanh(s) - 2 s - 2 s^3 / 3) / s^5
    "log_rest": (lambda z: _series(z, lambda n: Decimal(2) / (2 * n + 5)), 0, 0.0296, 0.05),
    # (sin(r) - r) / r^3 and (cos(r) - 1) / r^2, of z = r^2
    "sin": (lambda z: -_series(-z, lambda n: _over_factorial(2 * n + 3)), 0, 0.64, 0.25),
    "cos": (lambda z: -_series(-z, lambda n: _over_factorial(2 * n + 2)), 0, 0.64, 0.1),
    # (sinh(x) - x) / x^3 and (atan(x) - x) / x^3, of z = x^2
    "sinh": (lambda z: _series(z, lambda n: _over_factorial(2 * n + 3)), 0, 1, 0.25),
    "atan": (lambda z: -_series(-z, lambda n: 1 / Decimal(2 * n + 3)), 0, 0.25, 0.5),
    "erf": (_erf_over_x, 0, ERF_SPLIT**2, 0.1),
    "erf_tail": (_erf_tail, 1 / (ERF_END + ERF_SHIFT) - ERF_CENTRE, 1 / (ERF_SPLIT + ERF_SHIFT) - ERF_CENTRE, 0.2),
    "erfc": (_erfc_scale, -1, (_ERFC_END - ERFC_CENTRE) / (_ERFC_END + ERFC_CENTRE), 0.1),
}


@functools.cache
def pieces(name: str, dtype: DType, count: int) -> tuple[float, ...]:
    """Numbers of `dtype` whose sum is the constant, the largest first."""
    with decimal.localcontext(_PRECISE):
        rest, found = _CONSTANTS[name](), []
        for _ in range(count):
            found.append(float(dtype.type(float(rest))))
            rest -= Decimal(found[-1])
    return tuple(found)


@functools.cache
def polynomial(name: str, dtype: DType) -> tuple[float, ...]:
    """The shortest interpolant at Chebyshev nodes that is close enough. The highest power comes first."""
    function, low, high, tolerance = _TARGETS[name]
    allowed = Decimal(tolerance * float(np.finfo(dtype).eps))
    with decimal.localcontext(_PRECISE):
        # Such an interpolant is furthest off at the ends of its interval.
        ends = {Decimal(x): function(Decimal(x)) for x in (low, high)}
        for count in itertools.count(3):
            angles = (math.pi * (i + 0.5) / count for i in range(count))
            nodes = [Decimal((low + high + (high - low) * math.cos(angle)) / 2) for angle in angles]
            coefficients = _interpolate(function, nodes)
            if all(abs(_horner(coefficients, x) - wanted) < allowed for x, wanted in ends.items()):
                break
    return tuple(map(float, coefficients))


def _horner(coefficients: list[Decimal], x: Decimal) -> Decimal:
    return functools.reduce(lambda total, c: total * x + c, coefficients)


def _interpolate(function: Callable[[Decimal], Decimal], nodes: list[Decimal]) -> list[Decimal]:
    differences = []
    for node in nodes:
        yield_gil()
        differences.append(function(node))
    for order in range(1, len(nodes)):
        for i in reversed(range(order, len(nodes))):
            differences[i] = (differences[i] - differences[i - 1]) / (nodes[i] - nodes[i - order])
    coefficients: list[Decimal] = []
    for node, difference in zip(reversed(nodes), reversed(differences), strict=True):
        shifted = zip([*coefficients, difference], [Decimal(0), *coefficients], strict=True)
        coefficients = [a - node * b for a, b in shifted]
    return coefficients
