"""What a density does with an impossible parameter, and outside its support."""

import math
from typing import Any

from tapewire.executor.ops.notation import op
from tapewire.library.operands import select

HALF_LOG_TAU = 0.5 * math.log(math.tau)


def only_if(is_possible: Any, parameter: Any) -> Any:
    """The parameter, or NaN. As a sum, it makes the gradient NaN too, and needs no mask."""
    return parameter + select(is_possible, op("ZerosLike", parameter), math.nan)


def positive(parameter: Any) -> Any:
    return only_if(parameter > 0, parameter)


def degrees_of_freedom(nu: Any) -> Any:
    """Infinitely many give the normal distribution, from which these differ by less than rounding."""
    return select(nu == math.inf, 1e30, positive(nu))


def not_negative(parameter: Any) -> Any:
    return only_if(parameter >= 0, parameter)


def probability(parameter: Any) -> Any:
    return only_if((parameter >= 0) & (parameter <= 1), parameter)


class Support:
    """Where a variate lies outside its support. A NaN does not, and so stays NaN.

    A density is computed at `inside`, which has a harmless stand-in there, so that no slope is NaN on the way.
    """

    def __init__(self, y: Any, is_outside: Any, stand_in: Any = 1) -> None:
        self.is_outside = is_outside
        self.inside = select(is_outside, stand_in, y)

    def limited(self, value: Any, outside: float = -math.inf) -> Any:
        """The value, but a constant outside the support, unless an impossible parameter has made it NaN."""
        return select(self.is_outside & ~op("IsNan", value), outside, value)


def positive_axis(y: Any, closed: bool) -> Support:
    return Support(y, (y < 0 if closed else y <= 0) | (y == math.inf))


def counts(k: Any, most: Any = None) -> Support:
    is_outside = (k < 0) | (k > op("Floor", k))
    return Support(k, is_outside | (k == math.inf if most is None else k > most), 0)
