"""The items that a loop or a comprehension runs over: a range, a tensor's rows, a list, or several side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tapewire.executor.ops.notation import Operand, op, require_even
from tapewire.frontends.formula.lowering.state import State
from tapewire.frontends.formula.lowering.values import Lazy, describe, stacked_shape
from tapewire.library.static import UnknownValueError, whole
from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError
from tapewire.wire.limits import FIXED


@dataclass(frozen=True, eq=False)
class Items(Lazy):
    state: State
    # An int, or a tensor if it is known only as the formula runs.
    count: Any

    def at(self, turn: Any) -> Any:
        """The item of a turn, which is an int or an int64 tensor."""
        raise NotImplementedError

    def columns(self, start: int, stop: int) -> list[Any]:
        """Tensors that have a row for each of these turns."""
        raise NotImplementedError

    def item(self, rows: Iterator[Any]) -> Any:
        """The item, from a row of each of the columns."""
        raise NotImplementedError

    def reversed(self) -> "Items":
        raise InvalidArgumentError("reversed takes a range, a list or a tensor; reverse each part of a zip.")

    def sources(self) -> Iterator["Items"]:
        yield self

    def fixed_count(self) -> int:
        if isinstance(self.count, int):
            return self.count
        raise UnknownValueError(
            "the length of this range decides a shape, so it cannot follow a loop's counter or what is "
            "differentiated; write a `for` loop that adds or assigns, or put sum(...) right around a comprehension."
        )

    def made(self) -> Any:
        columns = self.columns(0, self.fixed_count())
        return columns[0] if len(columns) == 1 else op("Pack", *columns, axis=1)


@dataclass(frozen=True, eq=False)
class Counting(Items):
    """A range. Its numbers are float64 tensors, which act as Python's ints do in `2^-i` and `i/2`."""

    start: Any
    step: Any

    def at(self, turn: Any) -> Any:
        number = turn if isinstance(turn, int) else turn.astype("float64")
        number = number if type(self.step) is int and self.step == 1 else number * self.step
        number = number if type(self.start) is int and self.start == 0 else number + self.start
        return self.state.arithmetic.weak(number) if isinstance(number, Operand) else number

    def columns(self, start: int, stop: int) -> list[Any]:
        turns = self.state.host.tensor(0)._op("Range", (), {"start": start, "limit": stop, "dtype": "int64"})
        return [self.at(turns)]

    def item(self, rows: Iterator[Any]) -> Any:
        return self.state.arithmetic.weak(next(rows))

    def reversed(self) -> Items:
        return Counting(self.state, self.count, self.at(self.count - 1), -self.step)


@dataclass(frozen=True, eq=False)
class Rows(Items):
    """A tensor along its first axis, or a list. A list that is no tensor has no columns, and must be unrolled."""

    values: Any

    @property
    def is_written(self) -> bool:
        return not isinstance(self.values, Operand)

    @property
    def is_ragged(self) -> bool:
        return stacked_shape(self.values) is None

    def at(self, turn: Any) -> Any:
        if isinstance(turn, int):
            return self.values[turn]
        return self.item(iter([op("GatherV2", self.state.arithmetic.tensor(self.values), turn)]))

    def columns(self, start: int, stop: int) -> list[Any]:
        x = self.state.arithmetic.tensor(self.values)
        return [x if (start, stop) == (0, self.count) else x[start:stop]]

    def item(self, rows: Iterator[Any]) -> Any:
        arithmetic, row = self.state.arithmetic, next(rows)
        is_weak = row._spec.is_float and arithmetic.is_weak(arithmetic.data(self.values))
        return arithmetic.weak(row) if is_weak else row

    def reversed(self) -> Items:
        return Rows(self.state, self.count, self.values[::-1])


@dataclass(frozen=True, eq=False)
class Zipped(Items):
    parts: Sequence[Items]

    def at(self, turn: Any) -> Any:
        self.state.step()
        return tuple(part.at(turn) for part in self.parts)

    def columns(self, start: int, stop: int) -> list[Any]:
        self.state.step()
        return [column for part in self.parts for column in part.columns(start, stop)]

    def item(self, rows: Iterator[Any]) -> Any:
        return tuple(part.item(rows) for part in self.parts)

    def sources(self) -> Iterator[Items]:
        for part in self.parts:
            self.state.step()
            yield from part.sources()


def items_of(state: State, value: Any) -> Items:
    if isinstance(value, Items):
        return value
    if isinstance(value, Operand):
        require_even(value, "the number of its rows")
    if isinstance(value, list | tuple) or (isinstance(value, Operand) and value.ndim):
        return Rows(state, len(value), value)
    raise InvalidArgumentError(f"there is nothing to loop over in {describe(value)}; write range(n) to count.")


def counting(state: State, start: Any, stop: Any, step: Any) -> Items:
    """Bounds that cannot be known ahead give a count that is a tensor."""
    start, stop, step = (_bound(state, x) for x in (start, stop, step))
    if isinstance(step, Operand):
        state.host.require(step != 0, "the step of range is 0.")
    elif step == 0:
        raise InvalidArgumentError("the step of range cannot be 0.")
    count = -((start - stop) // step)
    if isinstance(count, Operand):
        return Counting(state, op("Maximum", count, 0).astype("int64"), start, step)
    if count > FIXED.max_loop_turns:
        raise ResourceExhaustedError(f"the range has {count} numbers, which is past {FIXED.named('max_loop_turns')}.")
    return Counting(state, max(count, 0), start, step)


def _bound(state: State, value: Any) -> Any:
    value = state.arithmetic.data(value)
    if isinstance(value, list) or (isinstance(value, Operand) and value.ndim):
        raise InvalidArgumentError(f"range takes scalars, but {describe(value)} came; write range(len(x)).")
    try:
        return whole(value, "each argument of range")
    except UnknownValueError:
        x = value.astype("float64")
        state.host.require((op("Floor", x) == x) & (abs(x) < 2.0**53), "each argument of range must be whole.")
        return op("StopGradient", x)


def zipped(state: State, parts: Sequence[Items]) -> Items:
    """It ends with its shortest part."""
    count = parts[0].count
    for other in (part.count for part in parts[1:] if part.count is not count):
        count = min(count, other) if isinstance(count, int) and isinstance(other, int) else op("Minimum", count, other)
    return Zipped(state, count, parts)


def is_ragged(items: Items) -> bool:
    return any(isinstance(x, Rows) and x.is_ragged for x in items.sources())


def is_written(items: Items) -> bool:
    """Whether the text lists its items, so that to unroll it takes no more than the text does."""
    return isinstance(items.count, int) and any(isinstance(x, Rows) and x.is_written for x in items.sources())
