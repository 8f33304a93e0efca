"""The logarithms of the gamma, beta and Student distribution functions, and their partial derivatives of any order.

SciPy has neither the logarithms, for where a probability underflows, nor derivatives by a shape. Here each function's
series or continued fraction (DLMF 8.7.1, 8.9.2 and 8.17.22) is run on jets.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tapewire.executor.ops import attrs
from tapewire.executor.ops.families import on_kernels
from tapewire.executor.ops.math.composite import computed
from tapewire.executor.ops.math.elementwise import elementwise
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import BoundOp, Kernel, floats
from tapewire.executor.ops.special.functions import log_rising_factorial
from tapewire.executor.ops.special.jets import Jet, by_cases, continued, partial, summed
from tapewire.wire.dtypes import FLOAT64, Array

# SciPy's probabilities are trusted down to here.
LEAST_PROBABILITY = 1e-290
_ORDERS = {"orders": attrs.integers(0)}
_UPPER = {"upper": attrs.FLAG}
# A block's jets stay in cache.
_BLOCK = 4096


def _gamma_tail(upper: bool, a: Jet, x: Jet) -> Jet:
    def below(a: Jet, x: Jet) -> Jet:
        series = summed(lambda n, term, a, x: (term * x / (a + n), a, x), a * 0 + 1, a, x)
        found = a * x.log() - x - (a + 1).lgamma() + series.log()
        return found.log1mexp() if upper else found

    def above(a: Jet, x: Jet) -> Jet:
        fraction = continued(lambda n, a, excess: ((a - n) * n, excess + (2 * n + 1)), x - a + 1, a, x - a)
        found = a * x.log() - x - a.lgamma() + fraction.log()
        return found if upper else found.log1mexp()

    return by_cases(x.value < a.value + 1, below, above, a, x)


def _beta_fraction(a: Jet, b: Jet, x: Jet) -> Jet:
    """The incomplete beta function over x^a (1 - x)^b / a. It converges quickly for x < (a + 1) / (a + b + 2)."""

    def level(n: int, a: Jet, b: Jet, x: Jet) -> tuple[Jet, float]:
        m = n // 2
        top = -((a + m) * (a + b + m)) if n % 2 else (b - m) * m
        return top * x / ((a + (n - 1)) * (a + n)), 1

    return continued(level, a * 0 + 1, a, b, x)


def _beta_tail(a: Jet, b: Jet, x: Jet) -> Jet:
    def below(a: Jet, b: Jet, x: Jet, powers: Jet) -> Jet:
        return powers - a.log() + _beta_fraction(a, b, x).log()

    powers = a * x.log() + b * (-x).log1p() + (a + b).lgamma() - a.lgamma() - b.lgamma()
    is_below = x.value * (a.value + b.value + 2) < a.value + 1
    return by_cases(is_below, below, lambda a, b, x, powers: below(b, a, -x + 1, powers).log1mexp(), a, b, x, powers)


def _student_tail(nu: Jet, t: Jet) -> Jet:
    """It is half an incomplete beta function of 1 / (1 + r^2), where r is t / sqrt(nu)."""

    def central(a: Jet, r: Jet, scale: Jet) -> Jet:
        square = r * r
        height = (scale - (a + 0.5) * square.log1p()).exp()
        return (r * height * _beta_fraction(a * 0 + 0.5, a, square / (square + 1)) + 0.5).log()

    def lower(a: Jet, size: Jet, scale: Jet) -> Jet:
        inverse = size.reciprocal()
        log_rest = -(inverse * inverse).log1p()
        log_x = by_cases(size.value < 1, lambda r, _: -(r * r).log1p(), lambda r, q: q - r.log() * 2, size, log_rest)
        return a * log_x + log_rest * 0.5 + scale - (a * 2).log() + _beta_fraction(a, a * 0 + 0.5, log_x.exp()).log()

    def outer(a: Jet, r: Jet, scale: Jet) -> Jet:
        return by_cases(r.value < 0, lambda a, r, s: lower(a, -r, s), lambda *x: lower(*x).log1mexp(), a, r, scale)

    a, r = nu * 0.5, t * (nu.log() * -0.5).exp()
    rising = a.mapped(lambda k: computed(log_rising_factorial, a.value, np.array(0.5), order=k) / math.factorial(k))
    return by_cases(r.value**2 * (a.value + 1) < 1.5, central, outer, a, r, rising - 0.5 * math.log(math.pi))


def _filled(found: Array, wanted: Array, tail: Callable[..., Jet], orders: tuple[int, ...], *inputs: Array) -> Array:
    """Computes those of the wanted elements whose shapes are positive, and whose inputs are all finite."""
    usable = [wanted, *(x > 0 for x in inputs[:-1]), *map(np.isfinite, inputs)]
    points = np.flatnonzero(functools.reduce(np.logical_and, usable))
    for start in range(0, len(points), _BLOCK):
        block = points[start : start + _BLOCK]
        found[block] = partial(tail, orders, *(x[block] for x in inputs))
    return found


@on_kernels
def _on_vectors(name: str, doc: str, inputs: str, kernel: Kernel, **fields: Any) -> None:
    """An elementwise op whose kernel gets float64 vectors of one length."""

    def make(bound: BoundOp) -> Kernel:
        def flattening(*given: Array, out: Array | None = None) -> Array:
            arrays = np.broadcast_arrays(*given)
            found: Array = kernel(*(x.astype(FLOAT64).reshape(-1) for x in arrays), **bound.attrs)
            return found.reshape(arrays[0].shape).astype(bound.outputs[0].dtype)

        return flattening

    # Even one element may take thousands of steps, so none of these runs on the event loop.
    elementwise(name, doc, inputs, make=make, dtypes=floats, cost=lambda b: 1e6 + 5000 * b.outputs[0].size, **fields)


def gamma_slope(a: Any, x: Any, log: Any, upper: bool) -> Any:
    """The derivative of LogIgamma by x, given its value, as a formula in ops."""
    hazard = op("Exp", (a - 1) * op("Log", x) - x - op("Lgamma", a) - log)
    return -hazard if upper else hazard


def student_slope(nu: Any, t: Any, log: Any) -> Any:
    """Likewise that of LogStudentT by t."""
    scale = op("LogRisingFactorial", nu * 0.5, 0.5) - op("Log", nu * math.pi) * 0.5
    return op("Exp", scale - (nu + 1) * 0.5 * op("Log1p", t * t / nu) - log)


def _logarithm(probability: Array, rest: Array) -> Array:
    return np.where(probability > 0.5, np.log1p(-rest), np.log(probability))


@_on_vectors("LogIgamma", "a x", attrs=_UPPER)
def _log_igamma(a: Array, x: Array, upper: bool) -> Array:
    """The logarithm of Igamma, or of Igammac if `upper`. It is finite also where those underflow."""
    from scipy import special

    probability, rest = [special.gammainc(a, x), special.gammaincc(a, x)][:: -1 if upper else 1]
    is_lost = (probability < LEAST_PROBABILITY) & (x > 0)
    return _filled(_logarithm(probability, rest), is_lost, functools.partial(_gamma_tail, upper), (0, 0), a, x)


@_on_vectors("_LogIgammaPartial", "a x", attrs=_UPPER | _ORDERS)
def _log_igamma_partial(a: Array, x: Array, upper: bool, orders: tuple[int, ...]) -> Array:
    """A partial derivative of LogIgamma."""
    is_level = (x == 0) & (a > orders[1]) if upper else (x == math.inf) & (a > 0)
    found, wanted = np.where(is_level, 0, math.nan), x > 0
    if orders == (0, 1):  # the usual one needs no series, unless the two logarithms are so large as to cancel
        log = _log_igamma(a, x, upper)
        is_plain = wanted & (x < math.inf) & (log > math.log(LEAST_PROBABILITY))
        found, wanted = np.where(is_plain, computed(gamma_slope, a, x, log, upper=upper), found), wanted & ~is_plain
    return _filled(found, wanted, functools.partial(_gamma_tail, upper), orders, a, x)


@_on_vectors("_LogBetaincPartial", "a b x", attrs=_ORDERS)
def _log_betainc_partial(a: Array, b: Array, x: Array, orders: tuple[int, ...]) -> Array:
    """A partial derivative of the logarithm of Betainc."""
    is_level = (x == 1) & (a > 0) & (b > orders[2])
    return _filled(np.where(is_level, 0, math.nan), (x > 0) & (x < 1), _beta_tail, orders, a, b, x)


@_on_vectors("LogStudentT", "nu t")
def _log_student_t(nu: Array, t: Array) -> Array:
    """The logarithm of Student's distribution function with nu degrees of freedom, finite also where it underflows."""
    from scipy import special

    smaller = special.stdtr(nu, -np.abs(t))
    found = np.where(t < 0, np.log(smaller), np.log1p(-smaller))
    return _filled(found, smaller < LEAST_PROBABILITY, _student_tail, (0, 0), nu, t)


@_on_vectors("_LogStudentTPartial", "nu t", attrs=_ORDERS)
def _log_student_t_partial(nu: Array, t: Array, orders: tuple[int, ...]) -> Array:
    """A partial derivative of LogStudentT."""
    found, wanted = np.where((t == math.inf) & (nu > 0), 0, math.nan), nu > 0
    if orders == (0, 1):
        log = _log_student_t(nu, t)
        is_plain = np.isfinite(t * t / nu) & (log > math.log(LEAST_PROBABILITY))
        found, wanted = np.where(is_plain, computed(student_slope, nu, t, log), found), wanted & ~is_plain
    return _filled(found, wanted, _student_tail, orders, nu, t)
