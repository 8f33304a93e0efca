"""The standard's functions of dtypes, and what it can ask about the namespace. A dtype is NumPy's own."""

from typing import Any, NamedTuple

import numpy as np

from tapewire.client.array_api.table import part
from tapewire.client.tensor import Tensor
from tapewire.executor.ops.record import DEVICE
from tapewire.wire.dtypes import DTYPES, FLOAT64, INT64, DType, dtype_named
from tapewire.wire.errors import InvalidArgumentError
from tapewire.wire.limits import LIMITS

data_types = part("Data types")


def checked_dtype(dtype: Any) -> DType:
    return dtype_named(np.dtype(dtype).name)


def require_device(device: Any) -> None:
    if device not in (None, DEVICE):
        raise InvalidArgumentError(f"the only device is {DEVICE!r}, and not {device!r}.")


def _dtype_of(x: Any) -> Any:
    return x.dtype if isinstance(x, Tensor | np.ndarray) else x


@data_types
def astype(x: Tensor, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    require_device(device)
    return +x if copy and checked_dtype(dtype) == x.dtype else x.astype(checked_dtype(dtype), copy=False)


@data_types
def can_cast(from_: Any, to: Any, /) -> bool:
    return np.can_cast(_dtype_of(from_), to)


class FloatInfo(NamedTuple):
    """Python's numbers, which take a tensor's dtype, where NumPy's would promote it."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


@data_types
def finfo(type: Any, /) -> FloatInfo:
    info = np.finfo(_dtype_of(type))
    return FloatInfo(
        info.bits, float(info.eps), float(info.max), float(info.min), float(info.smallest_normal), info.dtype
    )


@data_types
def iinfo(type: Any, /) -> IntegerInfo:
    info = np.iinfo(_dtype_of(type))
    return IntegerInfo(info.bits, info.max, info.min, info.dtype)


@data_types
def isdtype(dtype: Any, kind: Any) -> bool:
    return np.isdtype(dtype, kind)


@data_types
def result_type(*arrays_and_dtypes: Any) -> DType:
    return np.result_type(*map(_dtype_of, arrays_and_dtypes))


class Info:
    """What `__array_namespace_info__` gives."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": LIMITS.rank}

    def default_device(self) -> str:
        return DEVICE

    def devices(self) -> tuple[str, ...]:
        return (DEVICE,)

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        require_device(device)
        floating = {"real floating": FLOAT64, "complex floating": DTYPES["complex128"]}
        return floating | {"integral": INT64, "indexing": INT64}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        """Only the standard's, which float16 is not."""
        require_device(device)
        listed = {name: dtype for name, dtype in DTYPES.items() if name != "float16"}
        return {name: dtype for name, dtype in listed.items() if kind is None or np.isdtype(dtype, kind)}


@part("Inspection")
def __array_namespace_info__() -> Info:
    return Info()
