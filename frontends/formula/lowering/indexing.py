"""Reads and writes parts of tensors, with what NumPy's indices may hold beyond those of `notation.py`.

A mask becomes the positions where it is true, which must be known ahead. A slice that moves with a loop's counter
becomes positions too, if its length stays the same. In a loop, other slices and masks that move give a `Selection`.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapewire.executor.ops.assignment import assigned, incremented
from tapewire.executor.ops.notation import Operand, op
from tapewire.frontends.formula.lowering import selections
from tapewire.frontends.formula.lowering.arithmetic import narrowed
from tapewire.frontends.formula.lowering.selections import Selection
from tapewire.frontends.formula.lowering.state import State
from tapewire.frontends.formula.lowering.values import Lazy, Sizes, describe, stacked_shape
from tapewire.frontends.formula.syntax import with_remedy
from tapewire.library.static import UnknownValueError, static, whole
from tapewire.wire.dtypes import BOOL
from tapewire.wire.errors import InvalidArgumentError
from tapewire.wire.json.literals import holds_complex, is_boolean

FROM_ZERO = "indices count from 0, so the last is len(x) - 1, or -1"
# How many sums and products are looked through for a slice's length.
_DEEPEST = 8


def read(state: State, value: Any, items: Sequence[Any]) -> Any:
    if isinstance(value, list | tuple) and len(items) == 1 and (_stays_a_list(value) or _picks_one(value, items[0])):
        picked = value[_position(items[0], len(value))]
        return state.arithmetic.measured(type(value)(picked)) if isinstance(items[0], slice) else picked
    if isinstance(value, Selection):
        return _read_selection(state, value, items)
    x = state.arithmetic.tensor(value)
    try:
        found = x[_subscript(state, x, items)]
    except UnknownValueError:
        first = next(i for i, item in enumerate(items) if stacked_shape(item) != () or i == len(items) - 1)
        x = read(state, x, items[:first]) if first else x
        if (positions := _moving_rows(state, x, items[first])) is None:
            raise
        return _within_rows(state, selections.rows_at(state, x, positions), items[first + 1 :])
    return state.arithmetic.weak(found) if state.arithmetic.is_weak(x) else found


def written(state: State, value: Any, items: Sequence[Any], part: Any, symbol: str) -> Any:
    """The value with a part replaced, or with `symbol` applied to that part."""
    try:
        return _written(state, value, items, part, symbol)
    except UnknownValueError:
        *before, last = items
        if any(stacked_shape(item) != () for item in before) or isinstance(last, Selection):
            raise
        if before:
            return _written(state, value, before, written(state, read(state, value, before), [last], part, symbol), "")
        x = state.arithmetic.untyped_tensor(value)
        if not x._spec.is_float or (positions := _moving_rows(state, x, last)) is None:
            raise
    x = x.astype(state.arithmetic.float) if state.arithmetic.is_weak(x) else x
    part = selections.operate(state, symbol, selections.rows_at(state, x, positions), part) if symbol else part
    return selections.with_rows(x, positions, part if isinstance(part, Selection) else state.arithmetic.data(part))


def _moving_rows(state: State, x: Any, item: Any) -> Selection | None:
    """The positions on the first axis that a slice or a mask takes in this turn, if it can say."""
    if not state.in_body or not x.ndim or not len(x):
        return None
    if isinstance(item, Selection):
        return item if item.padded.ndim == 1 and item.padded.dtype != BOOL else None
    if _has_scalar_bounds(item):
        return selections.of_slice(state, item, x)
    mask = _as_mask(state, item)
    if mask is None or mask.shape != x.shape[:1] or not state.host.follows_data(mask):
        return None
    return selections.of_mask(state, mask)


def _has_scalar_bounds(item: Any) -> bool:
    """Whether it is a slice between scalars. Its step must be known ahead."""
    if not isinstance(item, slice):
        return False
    _fixed_slice(slice(None, None, item.step))
    return all(bound is None or stacked_shape(bound) == () for bound in (item.start, item.stop))


def _read_selection(state: State, x: Selection, items: Sequence[Any]) -> Any:
    first, *rest = items
    if stacked_shape(first) == ():
        at = state.arithmetic.tensor(first)
        state.host.require((at >= -x.count) & (at < x.count), f"the index is out of range for this part; {FROM_ZERO}.")
        return read(state, x.padded, [op("SelectV2", at < 0, at + x.count, at), *rest])
    if not _has_scalar_bounds(first):
        x.fixed_count()
    if any(bound is not None for bound in (first.start, first.stop, first.step)):
        x = selections.rows_at(state, x.padded, selections.of_slice(state, first, x))
    return _within_rows(state, x, rest)


def _within_rows(state: State, x: Selection, items: Sequence[Any]) -> Selection:
    """Indexes the later axes."""
    if not all(item is None or item is ... or isinstance(item, slice) or stacked_shape(item) == () for item in items):
        x.fixed_count()
    if not items:
        return x
    found = x.padded[_subscript(state, x.padded, [slice(None), *items])]
    return x.holding(state.arithmetic.weak(found) if state.arithmetic.is_weak(x.padded) else found)


def _written(state: State, value: Any, items: Sequence[Any], part: Any, symbol: str) -> Any:
    arithmetic = state.arithmetic
    if isinstance(value, list | tuple) and _stays_a_list(value) and len(items) == 1 and type(items[0]) is not slice:
        copy, at = list(value), _position(items[0], len(value))
        copy[at] = arithmetic.operate(symbol, copy[at], part) if symbol else part
        return arithmetic.measured(copy)
    x, part = arithmetic.untyped_tensor(value), arithmetic.data(part)
    if arithmetic.is_weak(x):
        x = narrowed(x, arithmetic.float)
    elif not x._spec.is_float and not isinstance(part, Operand) and not (x.dtype == BOOL and is_boolean(part)):
        is_whole = not holds_complex(part) and np.all(np.mod(part, 1) == 0)
        x = x if x.dtype != BOOL and is_whole and symbol != "/" else x.astype(arithmetic.float)
    if len(items) == 1 and (mask := _as_mask(state, items[0])) is not None and x.shape[: mask.ndim] == mask.shape:
        rest = x.shape[mask.ndim :]
        if len(stacked_shape(part) or ()) <= len(rest):  # one value for all, so their number does not matter
            new = arithmetic.operate(symbol, x, part) if symbol else part
            return op("SelectV2", mask.reshape(mask.shape + (1,) * len(rest)), new, x).reshape(x.shape)
    index = _subscript(state, x, items)
    if symbol in ("+", "-"):
        return incremented(x, index, arithmetic.operate(symbol, part))
    return assigned(x, index, arithmetic.operate(symbol, x[index], part) if symbol else part)


def _stays_a_list(value: Sequence[Any]) -> bool:
    return isinstance(value, Sizes) or stacked_shape(value) is None


def _picks_one(value: Sequence[Any], item: Any) -> bool:
    """Whether to stack the list would change nothing about this item, and only tie it to the others."""
    return type(item) is int and all(isinstance(x, Operand) and x._spec is value[0]._spec for x in value)


def _position(item: Any, length: int) -> Any:
    what = "an index into a list of functions or of different shapes"
    if isinstance(item, slice):
        return _fixed_slice(item)
    if not isinstance(position := whole(item, what), int) or not -length <= position < length:
        raise InvalidArgumentError(f"the index {describe(position)} is out of range for {length} items; {FROM_ZERO}.")
    return position


def _fixed_slice(item: slice) -> slice:
    bounds = [whole(x, "a slice's bound") for x in (item.start, item.stop, item.step)]
    if bounds[2] == 0 or any(isinstance(x, list) for x in bounds):
        raise InvalidArgumentError("a slice's bounds must be scalars, and its step cannot be 0.")
    return slice(*bounds)


def _as_mask(state: State, item: Any) -> Any:
    if isinstance(item, list | tuple) and item:
        item = state.arithmetic.data(item)
        item = state.host.tensor(item) if isinstance(item, list) and is_boolean(item) else item
    return item if isinstance(item, Operand) and item.dtype == BOOL and item.ndim else None


def _subscript(state: State, x: Any, items: Sequence[Any]) -> tuple[Any, ...]:
    """An index that `notation.py` takes."""
    masks = [_as_mask(state, item) for item in items]
    widths = [
        0 if item is None or item is ... else 1 if m is None else m.ndim for item, m in zip(items, masks, strict=True)
    ]
    if sum(widths) > x.ndim or sum(item is ... for item in items) > 1:
        raise InvalidArgumentError(f"{sum(widths)} indices came for the shape {list(x.shape)}; that is too many.")
    entries, windows, axis = list[Any](), dict[int, Any](), 0
    for item, mask, width in zip(items, masks, widths, strict=True):
        if mask is not None:
            entries += _positions(state, mask, x.shape[axis : axis + width])
        elif isinstance(item, slice):
            try:
                entries.append(_fixed_slice(item))
            except UnknownValueError:
                windows[len(entries)] = _window(state, item, x.shape[axis])
                entries.append(item)
        else:
            entries.append(item if item is None or item is ... else _lookup(state, item, x.shape[axis]))
        axis += x.ndim - sum(widths) if item is ... else width
    return _crossed(state, x, entries, windows) if windows else tuple(entries)


def _lookup(state: State, item: Any, size: int | None) -> Any:
    if not isinstance(item, Operand | list | tuple | Lazy | int | float):
        raise InvalidArgumentError(f"an index must be a whole number, but one is {describe(item)}.")
    if isinstance(item, int | float) and item == size:
        raise InvalidArgumentError(f"the index {size} is out of range for an axis of size {size}; {FROM_ZERO}.")
    return state.arithmetic.data(item)


def _positions(state: State, mask: Any, shape: tuple[int, ...]) -> list[Any]:
    if mask.shape != shape:
        raise InvalidArgumentError(f"a mask of shape {list(mask.shape)} cannot index axes of sizes {list(shape)}.")
    try:
        return [state.host.constant(x) for x in np.nonzero(static(mask, "a mask"))]
    except UnknownValueError as error:
        raise with_remedy(error, "use where(mask, a, b), as in sum(where(x > 0, x, 0))") from None


def _window(state: State, item: slice, size: int) -> Any:
    """The positions of a slice such as `t-k:t`. NumPy would cut short one that passes an end, so here that fails."""
    step = _fixed_slice(slice(None, None, item.step)).step or 1
    try:
        if any(stacked_shape(bound) != () for bound in (item.start, item.stop)):
            raise UnknownValueError("")
        terms = _terms(state, item.stop, _DEEPEST)
        for atom, factor in _terms(state, item.start, _DEEPEST).items():
            terms[atom] -= factor
        length = sum(
            factor * (1 if atom is None else float(static(atom, ""))) for atom, factor in terms.items() if factor
        )
    except UnknownValueError:
        raise UnknownValueError(
            "this slice's length is not known ahead. In a loop, that can be so for the first axis that is sliced; "
            "otherwise keep the whole length, as in sum(where(arange(len(x)) < t, x, 0)) for sum(x[:t])."
        ) from None
    length, start = whole(length, "a slice's length"), state.arithmetic.tensor(item.start)
    ok = (start >= max(0, -length)) & (start <= min(size, size - length))
    state.host.require(ok, f"a slice that moves must stay within its axis, from 0 to {size}.")
    count = len(range(0, min(max(length, -size), size), step))
    return start + start._op("Range", (), {"limit": count, "dtype": "int64"}) * step


def _terms(state: State, value: Any, depth: int) -> defaultdict[Any, float]:
    """A scalar as a sum: the factor of each tensor in it, and at None its constant."""
    if not isinstance(value, Operand):
        return defaultdict(float, {None: value})
    symbol, operands = state.arithmetic.origins.get(value, ("", ())) if depth else ("", ())
    parts: list[tuple[float, Any]] = []
    if symbol == "*":
        for factor, other in (operands, operands[::-1]):
            if not parts and (known := factor._known_value() if isinstance(factor, Operand) else factor) is not None:
                parts = [(float(known), other)]
    elif symbol:
        parts = [*((1.0, x) for x in operands[:-1]), (-1.0 if symbol == "-" else 1.0, operands[-1])]
    terms: defaultdict[Any, float] = defaultdict(float, {} if parts else {value: 1.0})
    for scale, part in parts:
        state.step()
        for atom, factor in _terms(state, part, depth - 1).items():
            terms[atom] += scale * factor
    return terms


def _crossed(state: State, x: Any, entries: Sequence[Any], windows: dict[int, Any]) -> tuple[Any, ...]:
    """Lookups pair up where slices cross. So each slice among them becomes a lookup along an axis of its own."""
    if any(entry is None or stacked_shape(entry) for entry in entries):
        raise InvalidArgumentError("a slice that moves cannot stand beside None or a list; index in two steps.")
    full: list[Any] = []
    for i, entry in enumerate(entries):
        full += [slice(None)] * (x.ndim - len(entries) + 1) if entry is ... else [windows.get(i, entry)]
    picking = [axis for axis, entry in enumerate(full) if not isinstance(entry, slice)]
    later_axes = 0
    for axis in reversed(range(picking[0], picking[-1] + 1)):
        if isinstance(entry := full[axis], slice):
            entry = state.host.constant(np.arange(*entry.indices(x.shape[axis])))
        if isinstance(entry, Operand) and entry.ndim:
            full[axis], later_axes = entry.reshape(entry.shape + (1,) * later_axes), later_axes + 1
    return tuple(full)
