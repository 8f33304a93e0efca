"""Rules of the special functions. Where a slope would cancel in a tail, an internal op computes it."""

import math
from typing import Any

from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.masks.algebra import masked
from tapewire.gradients.registry import define
from tapewire.gradients.rules.unary import bounded, unless_overflowed

_HALF_ROOT = math.sqrt(0.5)


def _log_ndtr_curvature(g: Term, x: Term, out: Term) -> Any:
    """-out * (x + out), where far to the left the sum cancels, but is the slope of log(erfcx)."""
    is_far = x < -4
    far = op("SelectV2", is_far, x, -4) * -_HALF_ROOT
    excess = op("_ErfcxSlope", far, order=1) / op("Erfcx", far) * -_HALF_ROOT
    return g * -(out * op("SelectV2", is_far, excess, bounded(x) + out))


def _bessel(x: Term, order: int) -> Any:
    return op("_BesselI", x, order=order) if order > 1 else op(f"BesselI{order}", x)


def _bessel_slope(x: Term, order: int) -> Any:
    """Unlike the form that divides by x, this one holds at 0."""
    return _bessel(x, order - 1) * 0.5 + _bessel(x, order + 1) * 0.5


def _partial(name: str, inputs: list[Term], i: int, orders: Any = None, **attrs: Any) -> Any:
    """The next partial derivative by input i, after those that `orders` counts."""
    return op(name, *inputs, orders=[n + (i == j) for j, n in enumerate(orders or [0] * len(inputs))], **attrs)


def _by_shape(probability: Term, name: str, inputs: list[Term], i: int, **attrs: Any) -> Any:
    """A probability of 0 stays 0 whatever the shape, though its logarithm has no slope.

    Where the density is 0 as well, any finite slope in its place also gives the right second derivatives.
    """
    *shapes, x = inputs
    is_flat = (probability == 0) & ((shapes[0] > 1) | (x > 0))
    slope_of_log = _partial(name, [*shapes, op("SelectV2", is_flat, 0.5, x)], i, **attrs)
    return masked(probability * slope_of_log, probability != 0)


def _gamma_density(a: Term, x: Term) -> Any:
    x = bounded(x)
    return op("Exp", op("Xlogy", a - 1, x) - x - op("Lgamma", a))


def _beta_density(a: Term, b: Term, x: Term) -> Any:
    is_less = a < b
    low, high = op("SelectV2", is_less, a, b), op("SelectV2", is_less, b, a)
    scale = op("LogRisingFactorial", high, low) - op("Lgamma", low)
    return op("Exp", op("Xlogy", a - 1, x) + op("Xlog1py", b - 1, -x) + scale)


def _igamma_by_shape(g: Term, x: Term, y: Term, out: Term, bound: BoundOp) -> Any:
    return g * _by_shape(out, "_LogIgammaPartial", [x, y], 0, upper=bound.op.name == "Igammac")


def _betainc_by_shape(g: Term, x: Term, y: Term, z: Term, out: Term, i: int) -> Any:
    return g * _by_shape(out, "_LogBetaincPartial", [x, y, z], i)


def _further(g: Term, inputs: list[Term], i: int, bound: BoundOp) -> Any:
    return g * _partial(bound.op.name, inputs, i, **bound.attrs)


define("Log2", lambda g, x: g / unless_overflowed(x) * (1 / math.log(2)))
define("Log10", lambda g, x: g / unless_overflowed(x) * (1 / math.log(10)))
define("Cbrt", lambda g, out: g / unless_overflowed(op("Square", out) * 3))
define("Asinh", lambda g, x: g / unless_overflowed(op("_Hypot", x, 1)))
define("Acosh", lambda g, x: g / op("Sqrt", unless_overflowed(x) - 1) / op("Sqrt", x + 1))
define("Atanh", lambda g, x: g / op("_OneMinusSquare", op("SelectV2", abs(x) > 1, math.nan, x)))
define("Gamma", lambda g, x, out: g * (out * op("Digamma", x)))
define("Erfinv", lambda g, out: g * (op("Exp", op("Square", out)) * (math.sqrt(math.pi) / 2)))
define("Ndtri", lambda g, out: g * (op("Exp", op("Square", out) * 0.5) * math.sqrt(math.tau)))
define("Xlog1py", lambda g, y: g * op("Log1p", y), lambda g, x, y: g * masked(x / unless_overflowed(y + 1), x != 0))

define("Erfcx", lambda g, x: g * op("_ErfcxSlope", x, order=1))
define("_ErfcxSlope", lambda g, x, bound: g * op("_ErfcxSlope", x, order=bound.attrs["order"] + 1))
define("LogNdtr", lambda g, x: g * op("_LogNdtrSlope", x))
define("_LogNdtrSlope", _log_ndtr_curvature)

define("BesselI0", lambda g, x: g * _bessel(x, 1))
define("BesselI1", lambda g, x: g * _bessel_slope(x, 1))
define("_BesselI", lambda g, x, bound: g * _bessel_slope(x, bound.attrs["order"]))

define(
    "LogRisingFactorial",
    lambda g, x, y: g * op("_LogRisingFactorialSlope", x, y, order=1),
    lambda g, x, y: g * op("Digamma", x + y),
)
define(
    "_LogRisingFactorialSlope",
    lambda g, x, y, bound: g * op("_LogRisingFactorialSlope", x, y, order=bound.attrs["order"] + 1),
    lambda g, x, y, bound: g * op("_Polygamma", x + y, **bound.attrs),
)

define("Igamma", _igamma_by_shape, lambda g, x, y: g * _gamma_density(x, y))
define("Igammac", _igamma_by_shape, lambda g, x, y: g * -_gamma_density(x, y))
define("Betainc", _betainc_by_shape, _betainc_by_shape, lambda g, x, y, z: g * _beta_density(x, y, z))
define("LogIgamma", lambda g, inputs, i, bound: g * _partial("_LogIgammaPartial", inputs, i, **bound.attrs))
define("LogStudentT", lambda g, inputs, i: g * _partial("_LogStudentTPartial", inputs, i))
define("_LogIgammaPartial", _further)
define("_LogBetaincPartial", _further)
define("_LogStudentTPartial", _further)
