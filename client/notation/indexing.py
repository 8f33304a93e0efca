"""Reads and writes parts of a tensor, with what an index may hold beyond those of the op table's notation.

That is a bool mask, and a tensor as a slice's bound. Both decide a shape, so eager code waits for them.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np

from tapewire.executor.ops.assignment import Scatter, scatter_of
from tapewire.executor.ops.notation import Operand, constant, op, packed, require_even
from tapewire.executor.ops.shapes import replaced
from tapewire.executor.ops.spec import parallel
from tapewire.executor.ops.subscripts import checked
from tapewire.library.arrays.searching import nonzero
from tapewire.library.operands import along, as_dtype, literal, select
from tapewire.library.static import UnknownValueError, whole
from tapewire.wire.dtypes import Array, Shape
from tapewire.wire.errors import InvalidArgumentError

# Up to this many, a mask is read and its positions are sent as a literal. A longer one stays on the service.
_FEW = 64
_LITERALS = frozenset([int, NoneType, EllipsisType])
_BASIC = _LITERALS | {slice, *(np.dtype(code).type for code in np.typecodes["AllInteger"])}


class IndexingError(InvalidArgumentError, IndexError):
    """An index does not fit. Code that was written for NumPy expects an IndexError."""


class Plain(NamedTuple):
    """An index without masks, and the shape that it applies to: the axes under each mask have become one."""

    shape: Shape
    items: tuple[Any, ...]


def _mask(item: Any) -> Any:
    """The item as a bool tensor or array, or None if it is no mask."""
    first = item = packed(item)
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, bool | np.bool_):
        item = np.asarray(item)
    return item if isinstance(item, Operand | np.ndarray) and item.dtype.kind == "b" else None


def _true_positions(x: Operand, mask: Any) -> Any:
    if isinstance(mask, np.ndarray):
        found = np.flatnonzero(mask)
        return found if found.size <= _FEW else constant(x, "Identity", found)
    if mask.size <= _FEW and (value := mask._known_value()) is not None:
        return np.flatnonzero(value)
    try:
        return nonzero(mask.reshape(mask.size))[0]
    except UnknownValueError:
        raise UnknownValueError(
            "a bool mask decides a shape, so only eager code on a blocking connection can wait for one. Give it as a "
            "NumPy array, as in x[await mask]; or keep the shape, with tw.where(mask, x, 0) or x.at[mask].set(0)."
        ) from None


def _bounded(item: Any) -> Any:
    if not isinstance(item, slice):
        return np.asarray(item, np.int64) if isinstance(item, range) else item
    bounds = item.start, item.stop, item.step
    return slice(*(whole(x, "a slice's bound") if isinstance(x, Operand) else x for x in bounds))


def plain(x: Operand, index: Any) -> Plain:
    items = index if type(index) is tuple else (index,)
    masks = [None if type(item) in (int, slice) else _mask(item) for item in items]
    if all(mask is None for mask in masks):
        return Plain(x.shape, tuple(map(_bounded, items)))
    require_even(x, "what a mask picks")
    widths = [int(i is not None and i is not ...) if m is None else m.ndim for i, m in zip(items, masks, strict=True)]
    shape, entries, left = list[int](), [], x.shape
    for item, mask, width in zip(items, masks, widths, strict=True):
        width = max(x.ndim - sum(widths), 0) if item is ... else width
        sizes, left = left[:width], left[width:]
        if mask is not None and mask.shape != sizes:
            raise InvalidArgumentError(f"a mask of shape {list(mask.shape)} cannot index axes of sizes {list(sizes)}.")
        shape += sizes if mask is None else [math.prod(sizes)]
        entries.append(_bounded(item) if mask is None else _true_positions(x, mask))
    return Plain((*shape, *left), tuple(entries))


def _in_shape(x: Any, shape: Shape) -> Any:
    return x if x.shape == shape else x.reshape(shape)


def _is_literal(index: Any) -> bool:
    """Whether it is all Python's own ints and slices, as most are."""
    for item in index if type(index) is tuple else (index,):
        kinds = {type(item.start), type(item.stop), type(item.step)} if type(item) is slice else {type(item)}
        if not kinds <= _LITERALS:
            return False
    return True


def read(x: Operand, index: Any) -> Any:
    try:
        if _is_literal(index):
            return Operand.__getitem__(x, index)
        shape, items = plain(x, index)
        return Operand.__getitem__(_in_shape(x, shape), items)
    except InvalidArgumentError as error:
        raise (IndexingError(error.detail) if type(error) is InvalidArgumentError else error) from None


def is_basic(index: Any) -> bool:
    """Whether NumPy would give a view for it."""
    items = index if type(index) is tuple else (index,)
    return _BASIC.issuperset(map(type, items))


def fitted(x: Operand, value: Any) -> Any:
    """The value as a tensor of x's dtype. Nothing is cut off but precision."""
    value = packed(value)
    if isinstance(value, np.ndarray | np.generic):
        value = constant(x, "Identity", value)
    if not isinstance(value, Operand):
        is_truth = x.dtype.kind == "b" and isinstance(value, int | float) and value in (0, 1)
        return literal(x, bool(value) if is_truth else value, x.dtype)
    if not np.can_cast(value.dtype, x.dtype, "same_kind") and not {value.dtype.kind, x.dtype.kind} <= {"i", "u"}:
        raise InvalidArgumentError(f"{value.dtype} values cannot be written into {x.dtype}; use astype on either.")
    return as_dtype(value, x.dtype)


def _under_mask(x: Any, index: Any, value: Any, combine: Callable[[Any, Any], Any] | None) -> Any:
    """The new x, if one value serves all that a mask picks: their number need not be known. Otherwise None."""
    items = index if type(index) is tuple else (index,)
    mask = _mask(items[0]) if len(items) == 1 else None
    if mask is None or mask.shape != x.shape[: mask.ndim]:
        return None
    rest = x.shape[mask.ndim :]
    if value.ndim > len(rest):
        return None
    value = op("BroadcastTo", value, shape=rest) if value.ndim else value
    new = fitted(x, combine(x, value)) if combine else value
    return select(mask.reshape(mask.shape + (1,) * len(rest)), new, x)


class _Seen(Operand):
    """A tensor's spec in another shape, for working out positions without a view that would hold its memory."""

    __slots__ = ("_beside",)

    def __init__(self, x: Operand, shape: Shape) -> None:
        self._beside, own = x, x._spec.with_shape(shape)
        self._spec = parallel([own] * len(x._spec.shards)) if x._spec.shards else own

    def _op(self, name: str, operands: Sequence[Any], attrs: Mapping[str, Any] | None) -> Any:
        return self._beside._op(name, operands, attrs)


def _totals_of_repeats(scatter: Scatter, combine: Callable[[Any, Any], Any]) -> Scatter:
    """The same positions in rising order, where the last of each run of equal ones has all its values combined."""
    part, values = scatter
    count, axis = part.positions.size, part.axis
    order = op("ArgSort", part.positions.reshape(count))
    places = op("GatherV2", part.positions.reshape(count), order)
    values = op("GatherV2", values.reshape(replaced(part.merged, axis, count)), order, axis=axis)
    for reach in (2**k for k in range(max(count - 1, 0).bit_length())):
        head, later, earlier = (along(values, axis, cut) for cut in (slice(reach), slice(reach, None), slice(-reach)))
        same = (places[reach:] == places[:-reach]).reshape(count - reach, *[1] * (values.ndim - axis - 1))
        values = op("ConcatV2", head, select(same, combine(earlier, later), later), axis=axis)
    return Scatter(part._replace(positions=places), values)


_maximum, _minimum = functools.partial(op, "Maximum"), functools.partial(op, "Minimum")
# How an old element and a value give the new one; and how two values for one place give one, if they are not added.
_WRITES: dict[str, tuple[Any, Any]] = {
    "set": (None, None),
    "add": (operator.add, None),
    "subtract": (operator.sub, None),
    "multiply": (operator.mul, operator.mul),
    "divide": (operator.truediv, operator.mul),
    "power": (operator.pow, operator.mul),
    "min": (_minimum, _minimum),
    "max": (_maximum, _maximum),
}


def _planned(x: Any, index: Any, value: Any, how: str) -> tuple[str, Scatter]:
    """The op that does a write, and its inputs."""
    shape, items = plain(x, index)
    combine, of_repeats = _WRITES[how]
    scatter = scatter_of(_Seen(x, shape), items, -value if how == "subtract" else value)
    if of_repeats is None:
        return "ScatterUpdate" if combine is None else "ScatterAdd", scatter
    part, values = scatter if scatter.part.distinct else _totals_of_repeats(scatter, of_repeats)
    old = op("GatherV2", _in_shape(x, part.merged), part.positions, axis=part.axis)
    return "ScatterUpdate", Scatter(part, fitted(x, combine(old, values)))


def written(x: Any, index: Any, value: Any, how: str) -> Any:
    """A new tensor: x with a part changed."""
    require_even(x, "the part that is written")
    value = fitted(x, value)
    if (found := _under_mask(x, index, value, _WRITES[how][0])) is not None:
        return found
    name, (part, values) = _planned(x, index, value, how)
    attrs = {"distinct": part.distinct} if name == "ScatterUpdate" else {}
    return _in_shape(op(name, _in_shape(x, part.merged), part.positions, values, axis=part.axis, **attrs), x.shape)


def write(variable: Any, index: Any, value: Any, how: str) -> None:
    """Changes a part of a variable, in place."""
    require_even(variable, "the part that is written")
    value = fitted(variable, value)
    if (found := _under_mask(variable, index, value, _WRITES[how][0])) is not None:
        variable.assign(found)
        return
    name, (part, values) = _planned(variable, index, value, how)
    # Another op refuses a bad position. One that cannot fail may write over the variable in a traced function too.
    places = part.positions
    if not is_basic(index):
        places = checked(functools.partial(constant, variable), places, part.merged[part.axis])
    op(f"Resource{name}", variable, places, values, shape=part.merged, axis=part.axis, drop=True)


class Part:
    """`x.at[index]`. Each method but `get` gives a new tensor, and a position that is repeated counts every time."""

    def __init__(self, x: Operand, index: Any) -> None:
        self._x, self._index = x, index

    def get(self) -> Any:
        return +self._x[self._index]

    def set(self, values: Any) -> Any:
        """Of several values for one position, the last stays."""
        return written(self._x, self._index, values, "set")

    def add(self, values: Any) -> Any:
        return written(self._x, self._index, values, "add")

    def subtract(self, values: Any) -> Any:
        return written(self._x, self._index, values, "subtract")

    def multiply(self, values: Any) -> Any:
        return written(self._x, self._index, values, "multiply")

    def divide(self, values: Any) -> Any:
        return written(self._x, self._index, values, "divide")

    def power(self, values: Any) -> Any:
        return written(self._x, self._index, values, "power")

    def min(self, values: Any) -> Any:
        return written(self._x, self._index, values, "min")

    def max(self, values: Any) -> Any:
        return written(self._x, self._index, values, "max")


class At:
    """`x.at`, which takes an index."""

    def __init__(self, x: Operand) -> None:
        self._x = x

    def __getitem__(self, index: Any) -> Part:
        return Part(self._x, index)


def coordinates(indices: Any) -> tuple[Any, ...]:
    """An index from rows of coordinates, as TensorFlow's `scatter_nd` takes them."""
    rows: Operand | Array = found if isinstance(found := packed(indices), Operand) else np.asarray(found)
    if not rows.ndim:
        raise InvalidArgumentError("the indices need a last axis, along which each gives its coordinates.")
    return tuple(rows[..., k] for k in range(rows.shape[-1]))
