"""Rules of the elementwise ops of several inputs. The backward pass sums over broadcast axes."""

from typing import Any

from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.masks.algebra import masked
from tapewire.gradients.registry import define, literal_value
from tapewire.gradients.rules.unary import bounded, unless_overflowed


def _pow_base(g: Term, x: Term, y: Term) -> Any:
    exponent = literal_value(y.handle)
    if exponent == 2:
        return g * x * 2
    if (exponent is None or abs(exponent) < 1) and not x._spec.is_complex:
        x = op("SelectV2", (y > 0) & (y < 1), unless_overflowed(x), x)
    return g * (y * x ** (y - 1) if exponent else op("_Monomial", x, y - 1, y))


def _pow_log(x: Term, y: Any, order: int) -> Any:
    return op("_PowLog", x, y, order=order) if order else x**y


def _times(coefficient: Term, power: Any) -> Any:
    return masked(coefficient * power, coefficient != 0)


def _pow_log_base(g: Term, x: Term, y: Term, bound: BoundOp) -> Any:
    order = bound.attrs["order"]
    return g * (_times(y, _pow_log(x, y - 1, order)) + _pow_log(x, y - 1, order - 1) * order)


def _angle_slope(g: Term, side: Term, other: Term) -> Any:
    side = bounded(side)
    length = op("_Hypot", side, bounded(other))
    return g * (side / length) / length


def _clipped(g: Term, x: Term, y: Term, z: Term, i: int) -> Any:
    above = op("Maximum", x, y) > z
    below = (x < y) & ~above
    return op("SelectV2", [~(above | below), below, above][i], g, 0)


def _share(g: Term, larger: Term, smaller: Term) -> Any:
    return op("_Weighted", g, op("_Share", larger, smaller))


define("AddV2", lambda g: g, keeps_data=True)
define("AddN", lambda g: g)
define("Sub", lambda g: g, lambda g: -g, keeps_data=True)
define("Mul", lambda g, y: g * y, lambda g, x: g * x)
# g * (x / y) has the scale of the target, so it neither overflows nor underflows where g / y or x / y^2 would.
define("RealDiv", lambda g, y: g / y, lambda g, x, y: -(g * (x / y) / y))
define("DivNoNan", lambda g, y: op("DivNoNan", g, y), lambda g, y, out: -op("DivNoNan", g * out, y))
define("FloorMod", lambda g: g, lambda g, x, y: -g * (x // y))
define("Pow", _pow_base, lambda g, x, y: g * _pow_log(x, y, 1))
define("Maximum", lambda g, x, y: _share(g, x, y), lambda g, x, y: _share(g, y, x))
define("Minimum", lambda g, x, y: _share(g, y, x), lambda g, x, y: _share(g, x, y))
define("SquaredDifference", lambda g, x, y: g * (x - y) * 2, lambda g, x, y: g * (x - y) * -2)
define("Atan2", lambda g, x, y: _angle_slope(g, y, x), lambda g, x, y: _angle_slope(-g, x, y))
define("Xlogy", lambda g, y: g * op("Log", y), lambda g, x, y: g * masked(x / unless_overflowed(y), x != 0))
define("SelectV2", None, lambda g, x: op("SelectV2", x, g, 0), lambda g, x: op("SelectV2", x, 0, g))
define("NextAfter", lambda g: g, None)
define("ClipByValue", _clipped)
define("ReluGrad", lambda g, y: op("ReluGrad", g, y), None)

# It names the mask so that the tape keeps it for its pattern.
define("_Masked", lambda g, y: g, None)
define("_AlreadyMasked", lambda g, y: g, None)
define("_Weighted", lambda g, y: op("_Weighted", g, y), None)
define("_Hypot", lambda g, x, out: g * (x / out), lambda g, y, out: g * (y / out))
define(
    "_Monomial",
    lambda g, x, y, z: g * op("_Monomial", x, y - 1, z * y),
    lambda g, x, y, z: g * _times(z, _pow_log(x, y, 1)),
    lambda g, x, y: g * x**y,
)
define("_PowLog", _pow_log_base, lambda g, x, y, bound: g * _pow_log(x, y, bound.attrs["order"] + 1))
