"""Parts of a tensor whose length changes from turn to turn, such as `y[:i]` and `y[group == j]`.

No tensor has such a shape. So the rows are kept at the front of one that has room for the most there can be, beside
their count. Elementwise work goes over all of it, and a reduction leaves the padding out with `where`, which also keeps
its NaNs out of the gradients. Any other use is refused.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from tapewire.executor.ops.assignment import assigned
from tapewire.executor.ops.notation import op
from tapewire.frontends.formula.lowering.iteration import Items, Rows
from tapewire.frontends.formula.lowering.signatures import bind_arguments
from tapewire.frontends.formula.lowering.state import State
from tapewire.frontends.formula.lowering.values import stacked_shape
from tapewire.library.functions import FUNCTIONS
from tapewire.library.registry import is_elementwise
from tapewire.library.static import UnknownValueError, whole
from tapewire.wire.dtypes import BOOL, INT64

# What each reduction takes no notice of.
_NEUTRAL = {
    "sum": False,
    "mean": False,
    "any": False,
    "prod": True,
    "all": True,
    "logsumexp": -math.inf,
    "max": -math.inf,
    "min": math.inf,
}


@dataclass(frozen=True, eq=False)
class Selection(Items):
    """The first `count` rows of `padded`."""

    padded: Any
    # If it is `exp` of a selection: that one. Its padding then goes in as -inf, so that log(sum(...)) stays stable.
    exponent: "Selection | None" = None

    def filled(self, padding: Any) -> Any:
        """As a tensor, with this in the other rows."""
        if self.exponent is not None and padding is False:
            return self.state.arithmetic.call("exp", [self.exponent.filled(-math.inf)], {})
        x = self.padded
        kept = (_row_numbers(x, len(x)) < self.count).reshape((len(x),) + (1,) * (x.ndim - 1))
        if isinstance(padding, bool) and x.dtype != BOOL:
            padding = int(padding)
        return self.state.arithmetic.call("where", [kept, x, padding], {})

    def holding(self, padded: Any) -> "Selection":
        return Selection(self.state, self.count, padded)

    def at(self, turn: Any) -> Any:
        return Rows(self.state, self.count, self.padded).at(turn)

    def reversed(self) -> "Selection":
        return rows_at(self.state, self.padded, of_slice(self.state, slice(None, None, -1), self))

    def fixed_count(self) -> NoReturn:
        raise UnknownValueError(
            "a part such as x[:i] or x[g == j] changes its length as the formula runs, so it can go only into "
            "elementwise arithmetic with scalars and like parts, and then into sum, prod, mean, max, min, logsumexp, "
            "dot, len or a loop; otherwise keep the whole length, as in where(arange(len(x)) < i, x, 0)."
        )


def _row_numbers(beside: Any, count: int) -> Any:
    return beside._op("Range", (), {"limit": count, "dtype": "int64"})


def of_slice(state: State, item: slice, x: Any) -> Selection:
    """The positions that a slice takes from the first axis of a tensor or a selection, cut short as in NumPy."""
    room, size = (len(x.padded), x.count) if isinstance(x, Selection) else (len(x), len(x))
    step = whole(item.step, "a slice's step") or 1
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)

    def position(bound: Any, default: Any) -> Any:
        if bound is None:
            return state.arithmetic.tensor(default).astype(INT64)
        at = state.arithmetic.tensor(bound).astype("float64")
        state.host.require(op("Floor", at) == at, "a slice's bound must be whole.")
        return op("ClipByValue", op("SelectV2", at < 0, at + size, at), lowest, highest).astype(INT64)

    start, stop = map(position, (item.start, item.stop), (lowest, highest)[:: 1 if step > 0 else -1])
    count = op("Maximum", -((start - stop) // step), 0)
    return Selection(state, count, start + _row_numbers(start, -(-room // abs(step))) * step)


def of_mask(state: State, mask: Any) -> Selection:
    """The positions at which a vector is true."""
    ones, room = mask.astype(INT64), len(mask)
    places = op("SelectV2", mask, op("Cumsum", ones, axis=0) - 1, room)
    found = assigned(_row_numbers(mask, room + 1), (places,), _row_numbers(mask, room))
    return Selection(state, op("Sum", ones), found[:room])


def rows_at(state: State, x: Any, positions: Selection) -> Selection:
    found = x[positions.filled(0)]
    return positions.holding(state.arithmetic.weak(found) if state.arithmetic.is_weak(x) else found)


def with_rows(x: Any, positions: Selection, part: Any) -> Any:
    """x with these rows replaced. The padding is written to a spare row."""
    rows, part = _side_by_side([rows_at(positions.state, x, positions), part])
    places = positions.filled(len(x))[: len(rows)]
    return assigned(op("ConcatV2", x, x[:1], axis=0), (places,), part)[: len(x)]


def operate(state: State, symbol: str, *operands: Any) -> Any:
    """`Arithmetic.operate`, for operands that may be selections."""
    function = functools.partial(state.arithmetic.operate, symbol)
    return _product(function, *operands) if symbol == "@" else _elementwise(function, operands)


def compare(state: State, symbols: Sequence[str], operands: Sequence[Any]) -> Any:
    """`Arithmetic.compare`, for operands that may be selections. `is None` is about the whole."""
    if any(symbol.startswith("is") for symbol in symbols):
        return state.arithmetic.compare(symbols, operands)
    return _elementwise(lambda *values: state.arithmetic.compare(symbols, values), operands)


def call(state: State, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """`Arithmetic.call`, for arguments that may be selections."""
    if not any(_selections([*arguments, *keywords.values()])):
        return state.arithmetic.call(name, arguments, keywords)
    given = bind_arguments(name, FUNCTIONS[name], arguments, keywords).arguments

    def function(*values: Any) -> Any:
        return state.arithmetic.call(name, [], dict(zip(given, values, strict=True)))

    if name == "exp":
        return replace(_elementwise(function, [given["x"]]), exponent=given["x"])
    if is_elementwise(name):
        return _elementwise(function, list(given.values()))
    if name in ("dot", "matmul") and len(given) == 2:
        return _product(function, *given.values())
    if name in _NEUTRAL and isinstance(x := given["x"], Selection) and "keepdims" not in given:
        return _reduced(state, name, x, whole(given.get("axis"), "the axis"))
    return state.arithmetic.call(name, arguments, keywords)


def _elementwise(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    for first in _selections(operands):
        return first.holding(function(*_side_by_side(operands)))
    return function(*operands)


def _selections(values: Sequence[Any]) -> Iterator[Selection]:
    return (x for x in values if isinstance(x, Selection))


def _side_by_side(operands: Sequence[Any]) -> list[Any]:
    """Each as a tensor, with the selections' rows in line. Any other must be the same for every row."""
    first, *others = _selections(operands)
    rank, room = first.padded.ndim, _common_room(first, others)
    for x in operands:
        if isinstance(x, Selection):
            fits = x.padded.ndim == rank
        else:
            fits = x is None or ((shape := stacked_shape(x)) is not None and len(shape) < rank)
        if not fits:
            first.fixed_count()
    return [_shortened(x, room).padded if isinstance(x, Selection) else x for x in operands]


def _common_room(first: Selection, others: Sequence[Selection]) -> int:
    for other in others:
        if other.count is not first.count:
            first.state.host.require(other.count == first.count, "these parts must have one length, but they differ.")
    return min(len(x.padded) for x in (first, *others))


def _shortened(x: Selection, room: int) -> Selection:
    return x if len(x.padded) == room else x.holding(x.padded[:room])


def _product(function: Callable[..., Any], a: Any, b: Any) -> Any:
    """Over the rows of two selections, or of each row of one with a tensor."""
    if isinstance(a, Selection) and a.padded.ndim == 1 and isinstance(b, Selection) and b.padded.ndim <= 2:
        room = _common_room(a, [b])
        return function(*(_shortened(x, room).filled(False) for x in (a, b)))
    if isinstance(a, Selection) and a.padded.ndim == 2 and len(stacked_shape(b) or ()) in (1, 2):
        return a.holding(function(a.padded, b))
    return function(a, b)


def _reduced(state: State, name: str, x: Selection, axis: Any) -> Any:
    arithmetic, shape = state.arithmetic, x.padded.shape
    if isinstance(axis, list):
        x.fixed_count()
    if axis not in (None, 0, -len(shape)):
        return x.holding(arithmetic.call(name, [x.padded, axis], {}))
    if name in ("max", "min"):
        state.host.require(x.count > 0, f"{name} needs at least one element, but this part is empty.")
    found = arithmetic.call("sum" if name == "mean" else name, [x.filled(_NEUTRAL[name]), axis], {})
    if name != "mean":
        return found
    count = x.count.astype("float64") * (math.prod(shape[1:]) if axis is None else 1)
    return arithmetic.operate("/", found, arithmetic.weak(count))
