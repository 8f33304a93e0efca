"""The standard's functions that search, sort, and work on sets."""

from typing import Any, NamedTuple

from tapewire.client.array_api.table import TensorOrNumber, part
from tapewire.client.tensor import Tensor
from tapewire.library import basic, sequences
from tapewire.library.arrays import searching as library
from tapewire.library.operands import Axes

searching = part("Searching")
sorting = part("Sorting")
sets = part("Sets")


@searching
def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Any:
    return x.argmax(axis, keepdims=keepdims)


@searching
def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Any:
    return x.argmin(axis, keepdims=keepdims)


@searching
def count_nonzero(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Any:
    return library.count_nonzero(x, axis, keepdims)


@searching
def nonzero(x: Tensor, /) -> tuple[Any, ...]:
    return library.nonzero(x)


@searching
def searchsorted(x1: Tensor, x2: Any, /, *, side: str = "left", sorter: Any = None) -> Any:
    return sequences.searchsorted(x1 if sorter is None else x1[sorter], x2, side)


@searching
def where(condition: Tensor, x1: TensorOrNumber, x2: TensorOrNumber, /) -> Any:
    return basic.where(condition, x1, x2)


@sorting
def argsort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    return sequences.argsort(x, axis, descending)


@sorting
def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    return sequences.sort(x, axis, descending)


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


@sets
def isin(x1: TensorOrNumber, x2: TensorOrNumber, /, *, invert: bool = False) -> Any:
    return library.isin(x1, x2, invert)


@sets
def unique_all(x: Tensor, /) -> UniqueAllResult:
    return UniqueAllResult(*library.unique(x, True, True, True, equal_nan=False))


@sets
def unique_counts(x: Tensor, /) -> UniqueCountsResult:
    return UniqueCountsResult(*library.unique(x, return_counts=True, equal_nan=False))


@sets
def unique_inverse(x: Tensor, /) -> UniqueInverseResult:
    return UniqueInverseResult(*library.unique(x, return_inverse=True, equal_nan=False))


@sets
def unique_values(x: Tensor, /) -> Any:
    return library.unique(x, equal_nan=False)
