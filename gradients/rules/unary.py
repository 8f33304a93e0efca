"""Rules of the elementwise ops of one input. Each is written to stay accurate in the tails."""

import math
from typing import Any

import numpy as np

from tapewire.executor.ops.notation import op, real_part
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.registry import define, define_tangent

_ERF_SLOPE = 2 / math.sqrt(math.pi)


def bounded(x: Term) -> Any:
    """With the largest numbers in place of infinities, for a slope that has long since settled by then."""
    largest = float(np.finfo(x.dtype).max)
    return op("ClipByValue", x, -largest, largest)


def unless_overflowed(x: Any) -> Any:
    """For the divisor of a slope that falls off slowly. Dividing by an overflow would give a plausible 0."""
    return op("_NanIfInfinite", x)


def _root_of_one_minus_square(x: Term) -> Any:
    return op("Sqrt", op("_OneMinusSquare", x))


def _atan(g: Term, x: Term) -> Any:
    length = op("_Hypot", bounded(x), 1)  # 1 + x^2 would overflow long before its reciprocal underflows
    return g / length / length


def _bell(x: Term) -> Any:
    return op("Exp", -op("Square", bounded(x)))


def _polynomial(g: Term, x: Term, bound: BoundOp) -> Any:
    slopes = [k * coefficient for k, coefficient in enumerate(bound.attrs["coefficients"])][1:]
    return g * (op("_Polynomial", x, coefficients=slopes) if len(slopes) > 1 else slopes[0])


define("Abs", lambda g, x: g * op("Sign", x))
define("Neg", lambda g: -g)
define("Square", lambda g, x: g * x * 2)
define("Exp", lambda g, out: g * out)
define("Expm1", lambda g, x: g * op("Exp", x))
define("Log", lambda g, x: g / unless_overflowed(x))
define("Log1p", lambda g, x: g / unless_overflowed(x + 1))
define("Sqrt", lambda g, out: g / unless_overflowed(out * 2))
define("Rsqrt", lambda g, out: g * -0.5 * out * out * out)
define("Reciprocal", lambda g, out: -g * out * out)
define("Sin", lambda g, x: g * op("Cos", x))
define("Cos", lambda g, x: -g * op("Sin", x))
define("Tan", lambda g, out: g * (op("Square", out) + 1))
define("Asin", lambda g, x: g / _root_of_one_minus_square(x))
define("Acos", lambda g, x: -g / _root_of_one_minus_square(x))
define("Atan", _atan)
define("Sinh", lambda g, x: g * op("Cosh", x))
define("Cosh", lambda g, x: g * op("Sinh", x))
define("Tanh", lambda g, x: g * op("_TanhSlope", x))
define("Sigmoid", lambda g, x: g * (op("_TanhSlope", x * 0.5) * 0.25))
define("Softplus", lambda g, x: g * op("Sigmoid", x))
define("Erf", lambda g, x: g * (_bell(x) * _ERF_SLOPE))
define("Erfc", lambda g, x: g * (_bell(x) * -_ERF_SLOPE))
define("Lgamma", lambda g, x: g * op("Digamma", x))
define("Digamma", lambda g, x: g * op("_Polygamma", x, order=1))
define("Relu", lambda g, out: op("ReluGrad", g, out))
define("Relu6", lambda g, out: op("SelectV2", (out > 0) & (out < 6), g, 0))
define("Elu", lambda g, x: g * op("Exp", op("SelectV2", x > 0, 0, x)))
define("LeakyRelu", lambda g, x, bound: op("SelectV2", x > 0, g, op("_Weighted", g, bound.attrs["alpha"])))
define("Cast", lambda g, bound: (g if bound.inputs[0].is_complex else real_part(g)).astype(bound.inputs[0].dtype))
define_tangent("Cast", lambda t, bound: t.astype(bound.outputs[0].dtype))

define("_Polynomial", _polynomial)
define("_LogCosh", lambda g, x: g * op("Tanh", x))
# The mask leaves the second derivative at 0 undefined, as it is.
define("_NormRoot", lambda g, y, out: g * op("_Masked", 0.5 / unless_overflowed(out), y), None)
define("_NanIfInfinite", lambda g: g)
define("_OneMinusSquare", lambda g, x: g * x * -2)
define("_TanhSlope", lambda g, x, out: g * (out * op("Tanh", x) * -2))
define("_Polygamma", lambda g, x, bound: g * op("_Polygamma", x, order=bound.attrs["order"] + 1))
