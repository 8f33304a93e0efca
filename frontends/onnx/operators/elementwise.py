"""Arithmetic, comparisons, activations and casts."""

import functools
import operator as python
from collections.abc import Callable
from typing import Any, Literal

from onnx import TensorProto

from tapewire.executor.ops.notation import op
from tapewire.frontends.onnx.operators.layers import precise
from tapewire.frontends.onnx.operators.node import Node
from tapewire.frontends.onnx.operators.registry import ElementType, Fixed, Setting, operator
from tapewire.library.basic import clip
from tapewire.library.networks.layers import gelu
from tapewire.library.operands import as_dtype, select
from tapewire.wire.dtypes import FLOAT32, FLOAT64, INT64


def _unary(name: str) -> Callable[..., Any]:
    return lambda x: as_dtype(op(name, x), x.dtype)


def _folded_over(name: str) -> Callable[..., Any]:
    return lambda *inputs: functools.reduce(functools.partial(op, name), inputs)


def _test(name: str) -> Callable[..., Any]:
    def test(*inputs: Fixed) -> Any:
        return op(name, *inputs)

    return test


_SAME_NAMES = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Erfc Exp Expm1 Floor Log Log1p Neg Reciprocal Relu Round "
    "Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh"
)
_FOLDS = {"Add": "AddV2", "Sum": "AddV2", "Sub": "Sub", "Mul": "Mul", "Max": "Maximum", "Min": "Minimum"}
_TESTS = (
    "Equal=Equal Less=Less LessOrEqual=LessEqual Greater=Greater GreaterOrEqual=GreaterEqual IsNaN=IsNan "
    "Not=LogicalNot And=LogicalAnd Or=LogicalOr Xor=NotEqual "
    "BitwiseAnd=BitwiseAnd BitwiseOr=BitwiseOr BitwiseXor=BitwiseXor BitwiseNot=Invert"
)
for _name in _SAME_NAMES.split():
    operator(_name)(_unary(_name))
for _name, _op in _FOLDS.items():
    operator(_name)(_folded_over(_op))
for _name, _op in (entry.split("=") for entry in _TESTS.split()):
    operator(_name)(_test(_op))


@operator("Mean")
def _mean(*inputs: Any) -> Any:
    return functools.reduce(python.add, inputs) / len(inputs)


def _rounded_away(a: Any, b: Any) -> Any:
    """Where the floor of a quotient of integers is not what truncation gives."""
    return (a % b != 0) & ((a < 0) != (b < 0))


@operator("Div")
def _div(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else a // b + _rounded_away(a, b).astype(a.dtype)


@operator("Mod")
def _mod(a: Any, b: Any, *, fmod: Literal[0, 1]) -> Any:
    if not fmod:
        return a % b
    if a.dtype.kind != "f":
        return select(_rounded_away(a, b), a % b - b, a % b)
    return select(a < 0, -(-a % abs(b)), a % abs(b))


@operator("Pow")
def _pow(x: Any, y: Setting) -> Any:
    if x.dtype.kind != "f" and y.dtype.kind != "f":  # the fraction that a negative power gives is cut off
        return as_dtype(select((y < 0) & (abs(x) != 1), 0, x ** abs(y)), x.dtype)
    return as_dtype(x ** (as_dtype(y, x.dtype) if x.dtype in (FLOAT32, FLOAT64) else y), x.dtype)


@operator("IsInf")
def _is_inf(x: Fixed, *, detect_negative: int, detect_positive: int) -> Any:
    return op("IsInf", x) & select(x > 0, bool(detect_positive), bool(detect_negative))


@operator("Where")
def _where(condition: Fixed, x: Any, y: Any) -> Any:
    return select(condition, x, y)


@operator("Clip")
def _clip(x: Any, min: Setting = None, max: Setting = None) -> Any:
    bounds = (bound if bound is None or isinstance(bound, float) else bound.reshape(()) for bound in (min, max))
    return as_dtype(clip(x, *bounds), x.dtype)


@operator("Cast", since=6)
def _cast(x: Any, *, node: Node, to: ElementType, saturate: int = 1, round_mode: str = "") -> Any:
    """The last two attributes are for types of eight bits."""
    x = as_dtype(x, node.dtype(to))
    return _rounded_to_bfloat16(x) if to == TensorProto.BFLOAT16 else x


def _rounded_to_bfloat16(x: Any) -> Any:
    """Eight bits are kept. The slope is 1, as that of any other cast between floats is."""
    finite = op("StopGradient", select(op("IsFinite", x), x, 0))
    exponents = op("Maximum", op("Floor", op("Log2", abs(finite).astype(FLOAT64))), -126).astype(INT64) - 7
    return x + (op("_Ldexp", op("Round", op("_Ldexp", finite, -exponents)), exponents) - finite)


@operator("CastLike")
def _cast_like(x: Any, like: Fixed, *, saturate: int = 1, round_mode: str = "") -> Any:
    return as_dtype(x, like.dtype)


@operator("LeakyRelu")
def leaky_relu(x: Any, *, alpha: float = 0.01) -> Any:
    return op("LeakyRelu", x, alpha=alpha)


@operator("PRelu", since=7)
def _prelu(x: Any, slope: Any) -> Any:
    return select(x > 0, x, x * slope)


@operator("Elu")
def elu(x: Any, *, alpha: float = 1.0) -> Any:
    return op("Elu", x) if alpha == 1 else select(x > 0, x, op("Elu", x) * alpha)


@operator("Selu")
def _selu(x: Any, *, alpha: float, gamma: float) -> Any:
    return elu(x, alpha=alpha) * gamma


@operator("Celu")
def _celu(x: Any, *, alpha: float) -> Any:
    return select(x > 0, x, op("Expm1", select(x > 0, 0, x) / alpha) * alpha)


@operator("HardSigmoid")
def hard_sigmoid(x: Any, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return clip(x * alpha + beta, 0, 1)


@operator("Softsign")
def softsign(x: Any) -> Any:
    return x / (abs(x) + 1)


@operator("ThresholdedRelu")
def thresholded_relu(x: Any, *, alpha: float = 1.0) -> Any:
    return select(x > alpha, x, 0)


@operator("Gelu")
def _gelu(x: Any, *, approximate: Literal["none", "tanh"]) -> Any:
    return as_dtype(gelu(precise(x), approximate == "tanh"), x.dtype)


@operator("BitShift")
def _bit_shift(x: Fixed, y: Fixed, *, direction: Literal["LEFT", "RIGHT"]) -> Any:
    return op("LeftShift" if direction == "LEFT" else "RightShift", x, y)
