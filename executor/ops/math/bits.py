"""Elementwise ops on the bits of integers, and on the representation of floats."""

import functools

import numpy as np

from tapewire.executor.ops.math.elementwise import elementwise
from tapewire.executor.ops.record import floats
from tapewire.wire.dtypes import BOOL, DTYPES, DType
from tapewire.wire.errors import InvalidArgumentError


def _bits(dtype: DType) -> DType:
    if dtype.kind not in "biu":
        raise InvalidArgumentError(f"takes integers, but the input is {dtype}; Cast it first.")
    return dtype


_bitwise = functools.partial(elementwise, inputs="x y", dtypes=_bits, differentiable=False)
_shift = functools.partial(_bitwise, dtypes=lambda dtype: DTYPES["int8"] if dtype == BOOL else _bits(dtype))

_bitwise("BitwiseAnd", "The bits that are set in both x and y.", kernel=np.bitwise_and)
_bitwise("BitwiseOr", "The bits that are set in x or y.", kernel=np.bitwise_or)
_bitwise("BitwiseXor", "The bits that are set in just one of x and y.", kernel=np.bitwise_xor)
_bitwise("Invert", "x with every bit flipped.", inputs="x", kernel=np.invert)
_shift("LeftShift", "x with its bits moved up by y places. Those that pass the top are lost.", kernel=np.left_shift)
_shift("RightShift", "x with its bits moved down by y places, and its sign kept.", kernel=np.right_shift)
elementwise(
    "SignBit",
    "Whether the sign bit of x is set, as it is in -0.0.",
    "x",
    np.signbit,
    dtypes=floats,
    result=BOOL,
    differentiable=False,
)
elementwise(
    "NextAfter",
    "The float next to x in the direction of y. Its slope is 1 by x, and 0 by y.",
    "x y",
    np.nextafter,
    dtypes=floats,
    nanoseconds=6,
)
