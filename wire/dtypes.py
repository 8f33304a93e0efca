"""The dtypes a tensor can have, and the bounds on its shape."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import numpy.typing as npt

from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError, shown, suggestion
from tapewire.wire.limits import LIMITS

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
DTypeName = Literal[
    "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex64", "complex128"
]

DTYPES: dict[str, DType] = {name: np.dtype(name) for name in get_args(DTypeName)}
BOOL, INT32, INT64 = DTYPES["bool"], DTYPES["int32"], DTYPES["int64"]
FLOAT16, FLOAT32, FLOAT64 = DTYPES["float16"], DTYPES["float32"], DTYPES["float64"]
COMPLEX64, COMPLEX128 = DTYPES["complex64"], DTYPES["complex128"]
# NumPy works `dtype.name` out afresh each time, which takes microseconds.
NAMES: dict[DType, Any] = {dtype: name for name, dtype in DTYPES.items()}

_MAX_ELEMENTS = 1 << 56


def dtype_named(name: object) -> DType:
    if isinstance(name, str) and name in DTYPES:
        return DTYPES[name]
    raise InvalidArgumentError(f"{shown(name)} is not a dtype{suggestion(str(name), DTYPES)}")


def real_dtype(dtype: DType) -> DType:
    """That of a complex number's parts. Any other dtype stays."""
    return dtype if dtype.kind != "c" else FLOAT32 if dtype == COMPLEX64 else FLOAT64


def complex_dtype(dtype: DType) -> DType:
    """What a tensor of this dtype becomes beside Python's `1j`, as in NumPy 2."""
    return np.promote_types(dtype, COMPLEX64) if dtype.kind in "fc" else COMPLEX128


def with_precision(dtype: DType, precision: DType) -> DType:
    """The float dtype `precision`, or the complex one with such parts if `dtype` is complex."""
    return complex_dtype(precision) if dtype.kind == "c" else precision


def checked_shape(dims: Sequence[int]) -> Shape:
    if len(dims) > LIMITS.rank:
        raise InvalidArgumentError(f"a tensor of rank {len(dims)} is past --max-rank, which is {LIMITS.rank}.")
    if any(size < 0 for size in dims):
        raise InvalidArgumentError(f"the shape {shown(list(dims))} has a negative size.")
    # An empty tensor's other axes count too: NumPy must be able to compute its strides.
    if math.prod(size or 1 for size in dims) > _MAX_ELEMENTS:
        raise ResourceExhaustedError(f"the shape {shown(list(dims))} is past any --memory-limit.")
    return tuple(dims)
