"""Elementwise logic, the bits of integers, and the signs and neighbours of floats."""

from collections.abc import Callable
from typing import Any

from tapewire.executor.ops.notation import op
from tapewire.library.operands import reals, select, tensor, tensors, truth
from tapewire.library.registry import named, subject

elementwise = subject("Elementwise")


def _logical(name: str) -> Callable[..., Any]:
    def function(x1: Any, x2: Any) -> Any:
        return op(name, *map(truth, tensors(x1, x2)))

    return function


def _bitwise(name: str, on_bools: str | None = None) -> Callable[..., Any]:
    """The logical ops have native code, and so are preferred."""

    def function(x1: Any, x2: Any) -> Any:
        pair = tensors(x1, x2)
        return op(on_bools if on_bools and all(x.dtype.kind == "b" for x in pair) else name, *pair)

    return function


bitwise_and = named(_bitwise("BitwiseAnd", "LogicalAnd"), "bitwise_and", "The bits that are set in both integers.")
bitwise_or = named(_bitwise("BitwiseOr", "LogicalOr"), "bitwise_or", "The bits that are set in either integer.")
bitwise_xor = named(_bitwise("BitwiseXor", "NotEqual"), "bitwise_xor", "The bits that are set in just one of them.")
left_shift = named(_bitwise("LeftShift"), "left_shift", "The integer x1 with its bits moved up by x2 places.")
right_shift = named(_bitwise("RightShift"), "right_shift", "The integer x1 with its bits moved down by x2 places.")
for _function in [
    named(_logical("LogicalAnd"), "logical_and", "Whether both are true or not zero."),
    named(_logical("LogicalOr"), "logical_or", "Whether either is true or not zero."),
    named(_logical("NotEqual"), "logical_xor", "Whether just one of them is true or not zero."),
    *(bitwise_and, bitwise_or, bitwise_xor, left_shift, right_shift),
]:
    elementwise(_function)


@elementwise
def logical_not(x: Any) -> Any:
    """Whether x is false or zero."""
    return op("LogicalNot", truth(tensor(x)))


@elementwise
def invert(x: Any) -> Any:
    """The integer x with every bit flipped."""
    x = tensor(x)
    return op("LogicalNot" if x.dtype.kind == "b" else "Invert", x)


@elementwise
def signbit(x: Any) -> Any:
    """Whether x has a minus sign, as -0.0 does."""
    return op("SignBit", x)


@elementwise
def copysign(x1: Any, x2: Any) -> Any:
    """The size of x1 with the sign of x2."""
    x1, x2 = reals(x1, x2)
    return select(signbit(x1) == signbit(x2), x1, -x1)


@elementwise
def nextafter(x1: Any, x2: Any) -> Any:
    """The float next to x1 in the direction of x2."""
    return op("NextAfter", *reals(x1, x2))


@elementwise
def trunc(x: Any) -> Any:
    """x rounded towards 0, in its own dtype."""
    x = tensor(x)
    return select(x < 0, op("Ceil", x), op("Floor", x))
