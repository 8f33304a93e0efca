"""Rules of the elementwise ops of one input. Each is written to stay accurate in the tails."""

import math
from typing import Any

from tapewire.executor.dispatcher import Term
from tapewire.executor.ops.notation import op
from tapewire.gradients.registry import define
from tapewire.gradients.rules.chain import over, times, weighted

_ERF_SLOPE = 2 / math.sqrt(math.pi)


def _root_of_one_minus_square(x: Term) -> Any:
    return op("Sqrt", op("_OneMinusSquare", x))


def _atan(g: Term, x: Term) -> Any:
    length = op("_Hypot", x, 1)  # 1 + x^2 would overflow long before its reciprocal underflows
    return over(over(g, length), length)


define("Abs", lambda g, x: times(g, op("Sign", x)))
define("Neg", lambda g: -g)
define("Square", lambda g, x: times(g, x) * 2)
define("Exp", lambda g, out: times(g, out))
define("Expm1", lambda g, x: times(g, op("Exp", x)))
define("Log", lambda g, x: over(g, x))
define("Log1p", lambda g, x: over(g, x + 1))
define("Sqrt", lambda g, out: over(g, out * 2))
define("Rsqrt", lambda g, out: times(times(times(g * -0.5, out), out), out))
define("Reciprocal", lambda g, out: times(times(-g, out), out))
define("Sin", lambda g, x: times(g, op("Cos", x)))
define("Cos", lambda g, x: times(-g, op("Sin", x)))
define("Tan", lambda g, out: times(g, op("Square", out) + 1))
define("Asin", lambda g, x: over(g, _root_of_one_minus_square(x)))
define("Acos", lambda g, x: over(-g, _root_of_one_minus_square(x)))
define("Atan", _atan)
define("Sinh", lambda g, x: times(g, op("Cosh", x)))
define("Cosh", lambda g, x: times(g, op("Sinh", x)))
define("Tanh", lambda g, x: times(g, op("_TanhSlope", x)))
define("Sigmoid", lambda g, x: times(g, op("_TanhSlope", x * 0.5) * 0.25))
define("Softplus", lambda g, x: times(g, op("Sigmoid", x)))
define("Erf", lambda g, x: times(g, op("Exp", -op("Square", x)) * _ERF_SLOPE))
define("Erfc", lambda g, x: times(g, op("Exp", -op("Square", x)) * -_ERF_SLOPE))
define("Lgamma", lambda g, x: times(g, op("Digamma", x)))
define("Digamma", lambda g, x: times(g, op("_Polygamma", x, order=1)))
define("Relu", lambda g, out: op("ReluGrad", g, out))
define("Relu6", lambda g, out: op("SelectV2", (out > 0) & (out < 6), g, 0))
define("Elu", lambda g, x: times(g, op("Exp", op("SelectV2", x > 0, 0, x))))
define("LeakyRelu", lambda g, x, site: op("SelectV2", x > 0, g, weighted(g, site.attrs["alpha"])))
define("Cast", lambda g, site: g.astype(site.inputs[0].dtype))

define("_OneMinusSquare", lambda g, x: times(g, x) * -2)
define("_TanhSlope", lambda g, x, out: times(g, out * op("Tanh", x) * -2))
define("_Polygamma", lambda g, x, site: times(g, op("_Polygamma", x, order=site.attrs["order"] + 1)))
