"""How ops are differentiated on complex operands. The gradient by z is df/dx + i df/dy.

An op that only moves or adds elements needs nothing more than its rule. Those of linear algebra take conjugate
transposes themselves. The rest are here: the holomorphic ops, and those that part and join complex numbers.
"""

from typing import Any

from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import OPS
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.registry import HOLOMORPHIC, define, define_complex, define_tangent
from tapewire.gradients.rules.unary import unless_overflowed

for _names in (
    "Square Reciprocal Sqrt Rsqrt Exp Expm1 Log Log1p Log2 Log10 Mul RealDiv DivNoNan Pow _Monomial _PowLog",
    "Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh _TanhSlope",
    "Prod MatMul Einsum MatrixDeterminant _Cofactors _CofactorsSlope",
):
    HOLOMORPHIC.update(OPS[name] for name in _names.split())


def _square_less(x: Term, zero: complex) -> Any:
    """x^2 - zero^2, accurate near both zeros."""
    return unless_overflowed((x - zero) * (x + zero))


def _root_near(square: Term, rough: Term) -> Any:
    """The root on the side of `rough`. On a branch cut, only the op's result still says which side it took."""
    root = op("Sqrt", square)
    return op("SelectV2", op("Real", root * op("Conj", rough)) < 0, -root, root)


def _turned(t: Term, x: Term, out: Term) -> Any:
    """The sign moves only along the unit circle. This is its own adjoint, and NaN at 0."""
    return out * op("Complex", 0, op("Imag", t / x))


# The real rules of these rest on an order, or on a root that is positive.
define_complex("Tan", lambda g, x: g * op("_TanhSlope", x * 1j))
define_complex("Asin", lambda g, x, out: g / _root_near(-_square_less(x, 1), op("Cos", out)))
define_complex("Acos", lambda g, x, out: -g / _root_near(-_square_less(x, 1), op("Sin", out)))
define_complex("Atan", lambda g, x: g / _square_less(x, 1j))
define_complex("Asinh", lambda g, x, out: g / _root_near(_square_less(x, 1j), op("Cosh", out)))
define_complex("Acosh", lambda g, x, out: g / _root_near(_square_less(x, 1), op("Sinh", out)))
define_complex("Atanh", lambda g, x: -g / _square_less(x, 1))

define("Complex", lambda g: op("Real", g), lambda g: op("Imag", g))
define("Real", lambda g: op("Complex", g, 0))
define("Imag", lambda g: op("Complex", 0, g))
define("Conj", lambda g: op("Conj", g))
define("Angle", lambda g, x: op("Complex", 0, g) / op("Conj", x))
define("ComplexAbs", lambda g, x: g * op("Sign", x))
define("_ComplexSign", lambda g, x, out: _turned(g, x, out))

define_tangent("Complex", lambda ts: op("Complex", *(0 if t is None else t for t in ts)))
define_tangent("Real", lambda t: op("Real", t))
define_tangent("Imag", lambda t: op("Imag", t))
define_tangent("Angle", lambda t, x: op("Imag", t / x))
define_tangent("ComplexAbs", lambda t, x: op("Real", t * op("Conj", op("Sign", x))))
