"""The standard's elementwise functions. Most are the library's, or an operator, under the standard's name."""

import operator
from collections.abc import Callable
from typing import Any

from tapewire.client.array_api.table import TensorOrNumber, named, part
from tapewire.client.tensor import Tensor
from tapewire.executor.ops.math.reductions import value_range
from tapewire.executor.ops.notation import op
from tapewire.library.functions import FUNCTIONS
from tapewire.library.operands import as_dtype

elementwise = part("Elementwise")


def _unary(function: Callable[[Any], Any]) -> Callable[..., Any]:
    def call(x: Tensor, /) -> Any:
        return function(x)

    return call


def _binary(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def call(x1: TensorOrNumber, x2: TensorOrNumber, /) -> Any:
        return function(x1, x2)

    return call


_UNARY = (
    "abs acos acosh asin asinh atan atanh ceil conj cos cosh exp expm1 floor imag isfinite isinf isnan log log1p log2 "
    "log10 logical_not real reciprocal round sign signbit sin sinh sqrt square tan tanh trunc"
)
_BINARY = (
    "atan2 bitwise_and bitwise_or bitwise_xor copysign hypot logaddexp logical_and logical_or logical_xor maximum "
    "minimum nextafter"
)
_UNARY_OPERATORS: dict[str, Any] = {
    "bitwise_invert": operator.invert,
    "negative": operator.neg,
    "positive": operator.pos,
}
_BINARY_OPERATORS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "pow": operator.pow,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
}
for _name, _function in ({name: FUNCTIONS[name] for name in _UNARY.split()} | _UNARY_OPERATORS).items():
    elementwise(named(_unary(_function), _name))
for _name, _function in ({name: FUNCTIONS[name] for name in _BINARY.split()} | _BINARY_OPERATORS).items():
    elementwise(named(_binary(_function), _name))


@elementwise
def clip(x: Tensor, /, min: Any = None, max: Any = None) -> Any:
    lowest, highest = value_range(x.dtype)
    low, high = lowest if min is None else min, highest if max is None else max
    # A whole number past an integer dtype's range would make the result a float.
    low, high = (sorted([lowest, bound, highest])[1] if type(bound) is int else bound for bound in (low, high))
    found = op("ClipByValue", x, low, high)
    return as_dtype(found, x.dtype) if (found.dtype.kind == "f") == (x.dtype.kind == "f") else found
