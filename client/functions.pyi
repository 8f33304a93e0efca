# Made from the op table by `make generate`.
from collections.abc import Sequence
from typing import Any as _Any

from tapewire.client.tensor import Tensor

__all__ = [
    "abs",
    "acos",
    "all",
    "any",
    "arccos",
    "arcsin",
    "arctan",
    "arctan2",
    "argmax",
    "argmin",
    "asin",
    "atan",
    "atan2",
    "ceil",
    "clip",
    "concatenate",
    "cos",
    "cosh",
    "cumsum",
    "digamma",
    "elu",
    "erf",
    "erfc",
    "exp",
    "expm1",
    "floor",
    "isfinite",
    "isinf",
    "isnan",
    "lgamma",
    "log",
    "log1p",
    "log_softmax",
    "logsumexp",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "power",
    "prod",
    "relu",
    "reshape",
    "round",
    "rsqrt",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "softmax",
    "softplus",
    "sqrt",
    "square",
    "stack",
    "stop_gradient",
    "sum",
    "tan",
    "tanh",
    "transpose",
    "where",
    "xlogy",
]

def abs(x: _Any) -> Tensor:
    """The op Abs, with NumPy's arguments."""

def acos(x: _Any) -> Tensor:
    """The op Acos, with NumPy's arguments."""

def all(x: _Any, axis: int | Sequence[int] | None = ..., keepdims: bool = ...) -> Tensor:
    """The op All, with NumPy's arguments."""

def any(x: _Any, axis: int | Sequence[int] | None = ..., keepdims: bool = ...) -> Tensor:
    """The op Any, with NumPy's arguments."""

def arccos(x: _Any) -> Tensor:
    """The op Acos, with NumPy's arguments."""

def arcsin(x: _Any) -> Tensor:
    """The op Asin, with NumPy's arguments."""

def arctan(x: _Any) -> Tensor:
    """The op Atan, with NumPy's arguments."""

def arctan2(x1: _Any, x2: _Any) -> Tensor:
    """The op Atan2, with NumPy's arguments."""

def argmax(x: _Any, axis: int | Sequence[int] | None = ...) -> Tensor:
    """The op ArgMax, with NumPy's arguments."""

def argmin(x: _Any, axis: int | Sequence[int] | None = ...) -> Tensor:
    """The op ArgMin, with NumPy's arguments."""

def asin(x: _Any) -> Tensor:
    """The op Asin, with NumPy's arguments."""

def atan(x: _Any) -> Tensor:
    """The op Atan, with NumPy's arguments."""

def atan2(x1: _Any, x2: _Any) -> Tensor:
    """The op Atan2, with NumPy's arguments."""

def ceil(x: _Any) -> Tensor:
    """The op Ceil, with NumPy's arguments."""

def clip(x: _Any, min: _Any = ..., max: _Any = ...) -> Tensor:
    """x, held between the bounds. Either may be None."""

def concatenate(arrays: Sequence[_Any], axis: int | Sequence[int] | None = ...) -> Tensor:
    """Tensors joined along an axis they have."""

def cos(x: _Any) -> Tensor:
    """The op Cos, with NumPy's arguments."""

def cosh(x: _Any) -> Tensor:
    """The op Cosh, with NumPy's arguments."""

def cumsum(x: _Any, axis: int | Sequence[int] | None = ...) -> Tensor:
    """The op Cumsum, with NumPy's arguments."""

def digamma(x: _Any) -> Tensor:
    """The op Digamma, with NumPy's arguments."""

def elu(x: _Any) -> Tensor:
    """The op Elu, with NumPy's arguments."""

def erf(x: _Any) -> Tensor:
    """The op Erf, with NumPy's arguments."""

def erfc(x: _Any) -> Tensor:
    """The op Erfc, with NumPy's arguments."""

def exp(x: _Any) -> Tensor:
    """The op Exp, with NumPy's arguments."""

def expm1(x: _Any) -> Tensor:
    """The op Expm1, with NumPy's arguments."""

def floor(x: _Any) -> Tensor:
    """The op Floor, with NumPy's arguments."""

def isfinite(x: _Any) -> Tensor:
    """The op IsFinite, with NumPy's arguments."""

def isinf(x: _Any) -> Tensor:
    """The op IsInf, with NumPy's arguments."""

def isnan(x: _Any) -> Tensor:
    """The op IsNan, with NumPy's arguments."""

def lgamma(x: _Any) -> Tensor:
    """The op Lgamma, with NumPy's arguments."""

def log(x: _Any) -> Tensor:
    """The op Log, with NumPy's arguments."""

def log1p(x: _Any) -> Tensor:
    """The op Log1p, with NumPy's arguments."""

def log_softmax(x: _Any, axis: int | Sequence[int] | None = ...) -> Tensor:
    """The op LogSoftmax, with NumPy's arguments."""

def logsumexp(x: _Any, axis: int | Sequence[int] | None = ..., keepdims: bool = ...) -> Tensor:
    """The op LogSumExp, with NumPy's arguments."""

def matmul(a: _Any, b: _Any) -> Tensor:
    """`a @ b`: a vector is a row on the left and a column on the right, and leading axes broadcast."""

def max(x: _Any, axis: int | Sequence[int] | None = ..., keepdims: bool = ...) -> Tensor:
    """The op Max, with NumPy's arguments."""

def maximum(x1: _Any, x2: _Any) -> Tensor:
    """The op Maximum, with NumPy's arguments."""

def mean(x: _Any, axis: int | Sequence[int] | None = ..., keepdims: bool = ...) -> Tensor:
    """The op Mean, with NumPy's arguments."""

def min(x: _Any, axis: int | Sequence[int] | None = ..., keepdims: bool = ...) -> Tensor:
    """The op Min, with NumPy's arguments."""

def minimum(x1: _Any, x2: _Any) -> Tensor:
    """The op Minimum, with NumPy's arguments."""

def power(x1: _Any, x2: _Any) -> Tensor:
    """The op Pow, with NumPy's arguments."""

def prod(x: _Any, axis: int | Sequence[int] | None = ..., keepdims: bool = ...) -> Tensor:
    """The op Prod, with NumPy's arguments."""

def relu(x: _Any) -> Tensor:
    """The op Relu, with NumPy's arguments."""

def reshape(x: _Any, shape: int | Sequence[int]) -> Tensor:
    """The same elements in another shape, in which one size may be -1."""

def round(x: _Any) -> Tensor:
    """The op Round, with NumPy's arguments."""

def rsqrt(x: _Any) -> Tensor:
    """The op Rsqrt, with NumPy's arguments."""

def sigmoid(x: _Any) -> Tensor:
    """The op Sigmoid, with NumPy's arguments."""

def sign(x: _Any) -> Tensor:
    """The op Sign, with NumPy's arguments."""

def sin(x: _Any) -> Tensor:
    """The op Sin, with NumPy's arguments."""

def sinh(x: _Any) -> Tensor:
    """The op Sinh, with NumPy's arguments."""

def softmax(x: _Any, axis: int | Sequence[int] | None = ...) -> Tensor:
    """The op Softmax, with NumPy's arguments."""

def softplus(x: _Any) -> Tensor:
    """The op Softplus, with NumPy's arguments."""

def sqrt(x: _Any) -> Tensor:
    """The op Sqrt, with NumPy's arguments."""

def square(x: _Any) -> Tensor:
    """The op Square, with NumPy's arguments."""

def stack(arrays: Sequence[_Any], axis: int | Sequence[int] | None = ...) -> Tensor:
    """Tensors of one shape, along a new axis."""

def stop_gradient(x: _Any) -> Tensor:
    """The op StopGradient, with NumPy's arguments."""

def sum(x: _Any, axis: int | Sequence[int] | None = ..., keepdims: bool = ...) -> Tensor:
    """The op Sum, with NumPy's arguments."""

def tan(x: _Any) -> Tensor:
    """The op Tan, with NumPy's arguments."""

def tanh(x: _Any) -> Tensor:
    """The op Tanh, with NumPy's arguments."""

def transpose(x: _Any, axes: Sequence[int] | None = ...) -> Tensor:
    """x with its axes in the given order, or reversed."""

def where(condition: _Any, x: _Any, y: _Any) -> Tensor:
    """x where the condition is true or not zero, y elsewhere."""

def xlogy(x1: _Any, x2: _Any) -> Tensor:
    """The op Xlogy, with NumPy's arguments."""
