"""The functions that are one op each, and those that choose between values."""

from collections.abc import Callable
from typing import Any

from tapewire.executor.ops.notation import Operand, op
from tapewire.executor.ops.record import OPS
from tapewire.library.operands import as_dtype, real, select, tensor
from tapewire.library.registry import named, subject
from tapewire.wire.dtypes import INT64

elementwise = subject("Elementwise")


def _unary(name: str) -> Callable[..., Any]:
    def function(x: Any) -> Any:
        return x._op(name, (x,), None) if isinstance(x, Operand) else op(name, x)

    return function


def _binary(name: str) -> Callable[..., Any]:
    def function(x1: Any, x2: Any) -> Any:
        return op(name, x1, x2)

    return function


_UNARY = (
    "abs=Abs sign=Sign exp=Exp expm1=Expm1 log=Log ln=Log log1p=Log1p sqrt=Sqrt rsqrt=Rsqrt square=Square "
    "sin=Sin cos=Cos tan=Tan asin=Asin arcsin=Asin acos=Acos arccos=Acos atan=Atan arctan=Atan sinh=Sinh "
    "cosh=Cosh tanh=Tanh sigmoid=Sigmoid softplus=Softplus relu=Relu elu=Elu erf=Erf erfc=Erfc lgamma=Lgamma "
    "digamma=Digamma floor=Floor ceil=Ceil round=Round isnan=IsNan isinf=IsInf isfinite=IsFinite "
    "stop_gradient=StopGradient log2=Log2 log10=Log10 cbrt=Cbrt asinh=Asinh arcsinh=Asinh acosh=Acosh arccosh=Acosh "
    "atanh=Atanh arctanh=Atanh gamma=Gamma erfinv=Erfinv erfcx=Erfcx log_ndtr=LogNdtr ndtri=Ndtri i0=BesselI0 "
    "i1=BesselI1"
)
for _name, _op in (entry.split("=") for entry in _UNARY.split()):
    elementwise(named(_unary(_op), _name, OPS[_op].doc))
for _name, _op, _doc in [
    ("atan2", "Atan2", "The angle of the point (x2, x1)."),
    ("arctan2", "Atan2", "The angle of the point (x2, x1)."),
    ("xlogy", "Xlogy", "x1 * log(x2), and 0 where x1 is 0."),
    ("xlog1py", "Xlog1py", "x1 * log(1 + x2), and 0 where x1 is 0."),
    ("maximum", "Maximum", "The larger of the two. A tie shares the gradient evenly."),
    ("minimum", "Minimum", "The smaller of the two. A tie shares the gradient evenly."),
    ("power", "Pow", "x1 to the power x2."),
]:
    elementwise(named(_binary(_op), _name, _doc))


@elementwise
def where(condition: Any, x: Any, y: Any) -> Any:
    """x where the condition is true or not zero, y elsewhere."""
    if isinstance(condition, Operand) and condition.dtype.kind != "b":
        condition = condition != 0
    return select(condition, x, y)


@elementwise
def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    """x, held between the bounds. Either may be None."""
    if min is not None and max is not None:
        return op("ClipByValue", x, min, max)
    if min is not None:
        return select(op("Less", x, min), min, x)
    if max is not None:
        return select(op("Greater", x, max), max, x)
    return +x if isinstance(x, Operand) else x


@elementwise
def float_(x: Any) -> Any:
    """x as floats: a comparison becomes 0 or 1."""
    return +real(x)


@elementwise
def int_(x: Any) -> Any:
    """x as int64, rounded towards 0. It has no gradient."""
    return +as_dtype(tensor(x), INT64)
