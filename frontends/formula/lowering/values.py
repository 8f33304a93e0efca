"""What a name can hold, beside a tensor, a number, a string, None, and lists and tuples of any of these."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tapewire.executor.ops.notation import Operand
from tapewire.wire.errors import shown
from tapewire.wire.pauses import pause


class Missing(enum.Enum):
    # A name that has no value.
    ABSENT = enum.auto()
    # One that will not be read on this path, so that any value will do.
    UNUSED = enum.auto()


ABSENT, UNUSED = Missing.ABSENT, Missing.UNUSED


@dataclass(frozen=True, eq=False)
class Partial:
    """What a name holds if only some paths assign it. `is_set` is a bool tensor, which a read checks."""

    value: Any
    is_set: Any


@dataclass(frozen=True, eq=False)
class FunctionValue:
    """A `def`, a lambda, a built-in, or a transform of any of them. `call` takes the arguments and the keywords."""

    name: str
    call: Callable[[Sequence[Any], Mapping[str, Any]], Any]


class Sizes(tuple[int, ...]):
    """`x.shape`, whose items stay plain numbers."""

    __slots__ = ()


class Lazy:
    """Stands for a tensor that need not be made if it is only looped over, such as a `range`."""

    def made(self) -> Any:
        raise NotImplementedError


def describe(value: Any) -> str:
    if isinstance(value, Operand):
        return f"a tensor of shape {list(value.shape)}" if value.ndim else "a scalar"
    if isinstance(value, FunctionValue):
        return f"a function ({value.name})"
    if isinstance(value, list | tuple):
        return f"a {'list' if isinstance(value, list) else 'tuple'} of {len(value)}"
    if isinstance(value, Lazy):
        return "a range, a zip, an enumerate or a part whose length changes"
    return shown(value) if isinstance(value, str) else "a slice" if isinstance(value, slice) else str(value)


def stacked_shape(value: Any) -> tuple[int, ...] | None:
    """The shape of the tensor that a value stands for, or None if it can be none."""
    if isinstance(value, Operand):
        return value._spec.shape
    if not isinstance(value, list | tuple):
        return () if isinstance(value, int | float | complex) else None
    pause()
    rows = {()} if set(map(type, value)) <= {int, float} else set(map(stacked_shape, value))
    row = rows.pop() if len(rows) == 1 else None
    return None if row is None else (len(value), *row)
