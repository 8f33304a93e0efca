"""Elementwise ops of one input."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tapewire.executor.ops import attrs
from tapewire.executor.ops.math.elementwise import elementwise, elementwise_op
from tapewire.executor.ops.record import BoundOp, Kernel, Role, booleans, floats, numbers, widened
from tapewire.executor.ops.spec import Spec
from tapewire.wire.dtypes import BOOL, FLOAT64, Array, DType
from tapewire.wire.errors import InvalidArgumentError


def _float_op(name: str, doc: str, kernel: Kernel | None = None, nanoseconds: float = 3, **fields: Any) -> None:
    elementwise(name, doc, "x", kernel, dtypes=floats, nanoseconds=nanoseconds, **fields)


def from_scipy(name: str) -> Callable[[BoundOp], Kernel]:
    """A function of `scipy.special`, which is imported only when the kernel is made."""

    def make(bound: BoundOp) -> Kernel:
        from scipy import special

        return widened(getattr(special, name), bound.inputs[0].dtype)

    return make


def _not_in_float16(kernel: Kernel) -> Callable[[BoundOp], Kernel]:
    return lambda bound: widened(kernel, bound.inputs[0].dtype)


def _rsqrt(x: Array, out: Array | None = None) -> Any:
    return np.reciprocal(np.sqrt(x), out=out)


def _sigmoid(x: Array, out: Array | None = None) -> Any:
    return np.divide(np.exp(np.minimum(x, 0)), 1 + np.exp(-np.abs(x)), out=out)


def _softplus(x: Array, out: Array | None = None) -> Any:
    return np.add(np.maximum(x, 0), np.log1p(np.exp(-np.abs(x))), out=out)


def _tanh_slope(x: Array, out: Array | None = None) -> Any:
    if x.dtype.kind == "c":  # the reciprocal of a complex infinity is NaN
        small = np.exp(np.where(x.real < 0, x, -x) * 2)
        return np.divide(4 * small, np.square(1 + small), out=out)
    return np.square(np.reciprocal(np.cosh(x)), out=out)


def _log1p(bound: BoundOp) -> Kernel:
    """NumPy's own adds 1 to a complex number first, and so loses a small one."""
    return from_scipy("log1p")(bound) if bound.is_complex else np.log1p


def _lgamma(bound: BoundOp) -> Kernel:
    from scipy import special

    orders = np.arange(2, 18)
    # The Taylor series at 2. Near its zeros, at 1 and 2, SciPy's result is accurate only absolutely.
    series = [*((-1.0) ** orders * special.zetac(orders) / orders)[::-1], 1 - np.euler_gamma, 0]

    def kernel(x: Array, out: Array | None = None) -> Any:
        result, near = special.gammaln(x), np.abs(np.abs(x - 1.5) - 0.5) < 0.1
        if not near.any():
            return result
        offset = x - np.round(x)
        return np.where(near, np.polyval(series, offset) - np.log1p(offset) * (x < 1.5), result) + 0.0

    return widened(kernel, bound.inputs[0].dtype, FLOAT64)


def _digamma(bound: BoundOp) -> Kernel:
    from scipy import special

    def kernel(x: Array, out: Array | None = None) -> Any:
        result, negative = special.digamma(x), x < 0
        if not negative.any():
            return result
        # SciPy's own reflection loses digits just above each pole.
        offset = x - np.round(x)
        reflected = special.digamma(1 - x) - np.pi / np.tan(np.pi * offset)
        return np.where(negative & (offset != 0), reflected, result)

    return widened(kernel, bound.inputs[0].dtype, FLOAT64)


def _polygamma(bound: BoundOp) -> Kernel:
    from scipy import special

    order = bound.attrs["order"]
    scale = (-1.0) ** (order + 1) * special.factorial(order)

    def kernel(x: Array, out: Array | None = None) -> Any:
        # SciPy's zeta takes a step for each unit below zero, so negative arguments are reflected.
        offset = x - np.round(x)
        near, far = special.zeta(order + 1, np.abs(offset)), special.zeta(order + 1, 1 - np.abs(offset))
        poles = near + far if order % 2 else np.sign(offset) * (near - far)
        reflected = poles + (-1) ** order * special.zeta(order + 1, 1 + np.abs(x))
        return scale * np.where(x < 0, reflected, special.zeta(order + 1, np.abs(x)))

    return widened(kernel, bound.inputs[0].dtype, FLOAT64)


def _relu(bound: BoundOp) -> Kernel:
    zero = np.zeros((), bound.inputs[0].dtype)
    return lambda x, out=None: np.maximum(x, zero, out=out)


def _relu6(x: Array, out: Array | None = None) -> Any:
    return np.minimum(np.maximum(x, 0), 6, out=out)


def _elu(x: Array, out: Array | None = None) -> Any:
    return np.where(x > 0, x, np.expm1(x))


def _leaky_relu(x: Array, alpha: float, out: Array | None = None) -> Any:
    return np.where(x > 0, x, x * alpha)


def _infer_cast(x: Spec, dtype: DType) -> Spec:
    if x.is_complex and dtype.kind not in "cb":
        raise InvalidArgumentError(
            f"{x.dtype} to {dtype} would drop the imaginary part; take the real part or the absolute value first."
        )
    return x.with_dtype(dtype)


@elementwise_op("Cast", {"x": Role.FREE}, attrs={"dtype": attrs.DTYPE}, infer=_infer_cast)
def _cast(x: Array, dtype: DType, out: Array | None = None) -> Any:
    """x in another dtype. Floats become integers by truncation, and integers wrap. No imaginary part is dropped."""
    if out is None:
        return x.astype(dtype)
    np.copyto(out, x, casting="unsafe")
    return out


def _rounding(kernel: Kernel) -> Callable[[BoundOp], Kernel]:
    return lambda bound: kernel if bound.inputs[0].is_float else np.positive


_number_op = functools.partial(elementwise, inputs="x", dtypes=numbers)
_step_op = functools.partial(_number_op, differentiable=False)
_test_op = functools.partial(elementwise, inputs="x", result=BOOL, differentiable=False)

_number_op("Abs", "The absolute value. Its slope at 0 is 0.", kernel=np.absolute)
_number_op("Neg", "-x.", kernel=np.negative)
_number_op("Square", "x * x.", kernel=np.square)
_number_op("Relu", "max(x, 0). Its slope at 0 is 0.", make=_relu)
_number_op("Relu6", "min(max(x, 0), 6). Its slope at 0 and at 6 is 0.", kernel=_relu6)
_step_op("Sign", "-1, 0 or 1.", kernel=np.sign)
_step_op("Floor", "The largest whole number not above x.", make=_rounding(np.floor))
_step_op("Ceil", "The smallest whole number not below x.", make=_rounding(np.ceil))
_step_op("Round", "The nearest whole number; halves go to the even one.", make=_rounding(np.rint))
_float_op("Exp", "e to the power x.", np.exp)
_float_op("Expm1", "exp(x) - 1, accurate near 0.", np.expm1)
_float_op("Log", "The natural logarithm.", np.log)
_float_op("Log1p", "log(1 + x), accurate near 0.", make=_log1p)
_float_op("Sqrt", "The square root.", np.sqrt, 1)
_float_op("Rsqrt", "1 / sqrt(x).", _rsqrt)
_float_op("Reciprocal", "1 / x.", np.reciprocal, 1)
_float_op("Sin", "The sine.", np.sin, 6)
_float_op("Cos", "The cosine.", np.cos, 6)
_float_op("Tan", "The tangent.", np.tan, 6)
_float_op("Asin", "The inverse sine.", np.arcsin)
_float_op("Acos", "The inverse cosine.", np.arccos)
_float_op("Atan", "The inverse tangent.", np.arctan)
_float_op("Sinh", "The hyperbolic sine.", np.sinh)
_float_op("Cosh", "The hyperbolic cosine.", np.cosh)
_float_op("Tanh", "The hyperbolic tangent.", np.tanh)
_float_op("Sigmoid", "1 / (1 + exp(-x)).", make=_not_in_float16(_sigmoid), nanoseconds=6)
_float_op("Softplus", "log(1 + exp(x)), without overflow.", make=_not_in_float16(_softplus), nanoseconds=6)
_float_op("Erf", "The error function.", make=from_scipy("erf"), nanoseconds=15)
_float_op("Erfc", "1 - erf(x), accurate for large x.", make=from_scipy("erfc"), nanoseconds=15)
_float_op("Lgamma", "log |gamma(x)|.", make=_lgamma, nanoseconds=25)
_float_op("Digamma", "The derivative of Lgamma.", make=_digamma, nanoseconds=25)
_float_op("Elu", "x above 0, exp(x) - 1 elsewhere.", _elu)
_float_op("LeakyRelu", "x above 0, alpha * x elsewhere.", _leaky_relu, attrs={"alpha": attrs.NUMBER.optional(0.2)})
_test_op("IsNan", "Whether x is NaN.", kernel=np.isnan)
_test_op("IsInf", "Whether x is infinite.", kernel=np.isinf)
_test_op("IsFinite", "Whether x is neither NaN nor infinite.", kernel=np.isfinite)
_test_op("LogicalNot", "Not x.", kernel=np.logical_not, dtypes=booleans)

_float_op("_TanhSlope", "1 / cosh(x)^2, which 1 - tanh(x)^2 rounds to 0 in the tails.", _tanh_slope)
_float_op("_Polygamma", "A derivative of Digamma.", None, 400, make=_polygamma, attrs={"order": attrs.integer(1)})
_float_op("_OneMinusSquare", "1 - x^2, accurate near 1 and -1.", lambda x, out=None: (1 - x) * (1 + x), 1)
