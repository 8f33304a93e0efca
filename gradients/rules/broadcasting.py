"""Rules of the elementwise ops of several inputs. The backward pass sums over broadcast axes."""

from typing import Any

from tapewire.executor.dispatcher import Term
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import Site
from tapewire.gradients.registry import define
from tapewire.gradients.rules.chain import over, scalar_value, times, weighted


def _pow_base(g: Term, x: Term, y: Term) -> Any:
    exponent = scalar_value(y)
    if exponent == 2:
        return times(g, x) * 2
    # The exponent goes first, so that a zero one hides the pole of x^-1.
    return times(g, times(y, x ** (y - 1)))


def _pow_log(x: Term, y: Any, order: int) -> Any:
    return op("_PowLog", x, y, order=order) if order else x**y


def _pow_log_base(g: Term, x: Term, y: Term, site: Site) -> Any:
    order = site.attrs["order"]
    return times(g, times(y, _pow_log(x, y - 1, order)) + _pow_log(x, y - 1, order - 1) * order)


def _angle_slope(g: Term, side: Term, x: Term, y: Term) -> Any:
    length = op("_Hypot", x, y)
    return over(times(g, side / length), length)


def _clipped(g: Term, x: Term, y: Term, z: Term, i: int) -> Any:
    above = op("Maximum", x, y) > z
    below = (x < y) & ~above
    return op("SelectV2", [~(above | below), below, above][i], g, 0)


define("AddV2", lambda g: g)
define("AddN", lambda g: g)
define("Sub", lambda g: g, lambda g: -g)
define("Mul", lambda g, y: times(g, y), lambda g, x: times(g, x))
# g * out has the scale of the target, so it neither overflows nor underflows where g / y or out / y would.
define("RealDiv", lambda g, y: over(g, y), lambda g, y, out: -over(times(g, out), y))
define("DivNoNan", lambda g, y: op("DivNoNan", g, y), lambda g, y, out: -op("DivNoNan", times(g, out), y))
define("FloorMod", lambda g: g, lambda g, x, y: -times(g, x // y))
define("Pow", _pow_base, lambda g, x, y: times(g, _pow_log(x, y, 1)))
define(
    "Maximum",
    lambda g, x, y: weighted(g, op("_Share", x, y)),
    lambda g, x, y: weighted(g, op("_Share", y, x)),
)
define(
    "Minimum",
    lambda g, x, y: weighted(g, op("_Share", y, x)),
    lambda g, x, y: weighted(g, op("_Share", x, y)),
)
define("SquaredDifference", lambda g, x, y: times(g, x - y) * 2, lambda g, x, y: times(g, x - y) * -2)
define("Atan2", lambda g, x, y: _angle_slope(g, y, x, y), lambda g, x, y: _angle_slope(-g, x, x, y))
define("Xlogy", lambda g, y: times(g, op("Log", y)), lambda g, x, y: times(g, over(x, y)))
define("SelectV2", None, lambda g, x: op("SelectV2", x, g, 0), lambda g, x: op("SelectV2", x, 0, g))
define("ClipByValue", _clipped)
define("ReluGrad", lambda g, y: op("ReluGrad", g, y), None)

define("_Chain", lambda g, y: times(g, y), lambda g, x: weighted(g, x))
define("_ChainBoth", lambda g, y: weighted(g, y), lambda g, x: weighted(g, x))
define("_ChainDiv", lambda g, y: over(g, y), lambda g, y, out: -over(weighted(g, out), y))
define("_Hypot", lambda g, x, out: times(g, x / out), lambda g, y, out: times(g, y / out))
define("_PowLog", _pow_log_base, lambda g, x, y, site: times(g, _pow_log(x, y, site.attrs["order"] + 1)))
