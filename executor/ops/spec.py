"""A tensor's dtype and shape, known before its value is."""

import math
import threading
import weakref
from collections.abc import Sequence

from tapewire.wire.dtypes import NAMES, Array, DType, DTypeName, Shape, checked_shape

# Smaller tensors are plain immutable arrays; from here on they live in counted, pooled buffers.
LARGE_BYTES = 64 << 10


class Spec:
    """Made by `spec`, which interns them: equal specs are one object, and hash by identity."""

    __slots__ = ("__weakref__", "dtype", "dtype_name", "is_float", "large", "nbytes", "rank", "shape", "size")

    def __init__(self, dtype: DType, shape: Shape) -> None:
        self.dtype = dtype
        self.dtype_name: DTypeName = NAMES[dtype]
        self.shape = shape
        self.rank = len(shape)
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.large = self.nbytes >= LARGE_BYTES
        self.is_float = dtype.kind == "f"

    def with_shape(self, shape: Sequence[int]) -> "Spec":
        return spec(self.dtype, shape)

    def with_dtype(self, dtype: DType) -> "Spec":
        return spec(dtype, self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype_name}{list(self.shape)}"


_interned: weakref.WeakValueDictionary[tuple[DType, Shape], Spec] = weakref.WeakValueDictionary()
_interning = threading.RLock()


def spec(dtype: DType, shape: Sequence[int]) -> Spec:
    key = (dtype, tuple(shape))
    found = _interned.get(key)
    if found is None:
        with _interning:
            found = _interned.setdefault(key, Spec(dtype, checked_shape(shape)))
    return found


def spec_of(array: Array) -> Spec:
    return spec(array.dtype, array.shape)
