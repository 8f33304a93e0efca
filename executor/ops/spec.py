"""A tensor's dtype and shape, known before its value is."""

import math
import threading
import weakref
from collections.abc import Sequence

from tapewire.wire.dtypes import NAMES, Array, DType, DTypeName, Shape, checked_shape, complex_dtype
from tapewire.wire.errors import InvalidArgumentError

# Smaller tensors are plain immutable arrays; from here on they live in counted, pooled buffers.
LARGE_BYTES = 64 << 10


class Spec:
    """Made by `spec` or `parallel`, which intern them: equal specs are one object, and hash by identity.

    A parallel tensor has `shards`. Its `shape` is then the first replica's, and `nbytes` counts them all.
    """

    __slots__ = (
        *("__weakref__", "dtype", "dtype_name", "is_float", "large", "nbytes", "rank", "shape", "shards", "size"),
        *("is_complex", "shard_shapes", "stored_shape", "uneven"),
    )

    def __init__(self, dtype: DType, shape: Shape, shards: tuple["Spec", ...] = ()) -> None:
        self.dtype = dtype
        self.dtype_name: DTypeName = NAMES[dtype]
        self.shape = shape
        self.rank = len(shape)
        self.size = math.prod(shape)
        self.shards = shards
        self.shard_shapes: list[Shape] | None = None
        self.uneven, self.stored_shape, stored = False, shape, self.size
        if shards:
            stored = sum(shard.size for shard in shards)
            self.uneven, self.stored_shape = len(set(shards)) > 1, (stored,)
            self.shard_shapes = [shard.shape for shard in shards]
        self.nbytes = stored * dtype.itemsize
        self.large = self.nbytes >= LARGE_BYTES
        # Floating point, whether real or complex: what can have a derivative.
        self.is_float = dtype.kind in "fc"
        self.is_complex = dtype.kind == "c"

    def with_shape(self, shape: Sequence[int]) -> "Spec":
        """Always ordinary."""
        return spec(self.dtype, shape)

    def with_dtype(self, dtype: DType) -> "Spec":
        return parallel([x.with_dtype(dtype) for x in self.shards]) if self.shards else spec(dtype, self.shape)

    def stacked(self, length: int) -> "Spec":
        if self.shards:
            return parallel([x.stacked(length) for x in self.shards])
        return self.with_shape((int(length), *self.shape))  # `TURNS` is no plain int

    def row(self) -> "Spec":
        return parallel([x.row() for x in self.shards]) if self.shards else self.with_shape(self.shape[1:])

    def on(self, replica: int) -> "Spec":
        """What one replica sees of it."""
        return self.shards[replica] if self.shards else self

    def __repr__(self) -> str:
        if self.uneven:
            return f"parallel {' | '.join(map(repr, self.shards[:8]))}"
        if self.shards:
            return f"parallel {self.shards[0]}"
        return f"{self.dtype_name}{list(self.shape)}"


_interned: weakref.WeakValueDictionary[object, Spec] = weakref.WeakValueDictionary()
_interning = threading.RLock()


def spec(dtype: DType, shape: Sequence[int]) -> Spec:
    key = (dtype, tuple(shape))
    found = _interned.get(key)
    if found is None:
        with _interning:
            found = _interned.setdefault(key, Spec(dtype, checked_shape(shape)))
    return found


def parallel(shards: Sequence[Spec]) -> Spec:
    """Of a tensor that is `shards[k]` on replica k."""
    key, first = tuple(shards), shards[0]
    for k, shard in enumerate(key):
        if (shard.dtype, shard.rank) != (first.dtype, first.rank):
            raise InvalidArgumentError(
                f"replica {k} would have {shard}, but replica 0 {first}; they must agree in dtype and rank."
            )
    with _interning:
        return _interned.get(key) or _interned.setdefault(key, Spec(first.dtype, first.shape, key))


def derivative_spec(target: Spec, *sources: Spec) -> Spec:
    """Of a Jacobian, or a block of a Hessian. It has the last source's dtype, made complex if the target is."""
    dtype = complex_dtype(sources[-1].dtype) if target.is_complex else sources[-1].dtype
    return spec(dtype, sum((x.shape for x in sources), target.shape))


def spec_of(array: Array) -> Spec:
    return spec(array.dtype, array.shape)
