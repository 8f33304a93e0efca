"""The ways to update a variable: all of it, or a part."""

import operator
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from tapewire.client.notation.indexing import coordinates, write
from tapewire.executor.ops.notation import Operand
from tapewire.wire.errors import InvalidArgumentError


def _untyped(value: Any) -> Any:
    """The variable's dtype cannot change, so NumPy's float64 in `w *= np.exp(-t)` is just a number."""
    return value.item() if isinstance(value, np.generic) else value


def _in_place(combine: Callable[[Any, Any], Any]) -> Any:
    def update(self: "Updates", other: Any) -> "Updates":
        value = combine(self, _untyped(other))
        if value.shape != self.shape:
            raise InvalidArgumentError(f"the result has shape {value.shape}, but the variable has {self.shape}.")
        self.assign(value)
        return self

    return update


class Updates(Operand):
    """The methods of what can be updated. Every augmented assignment does so, in place."""

    __slots__ = ()

    def assign(self, value: Any) -> None:
        """Sets the variable to `value`, which is broadcast to its shape."""
        self._op("Assign", (self, value), None)

    def assign_add(self, value: Any) -> None:
        """Adds `value` to the variable, as `+=` does."""
        self._op("AssignAdd", (self, value), None)

    def assign_sub(self, value: Any) -> None:
        """Subtracts `value` from the variable, as `-=` does."""
        self._op("AssignSub", (self, value), None)

    def __setitem__(self, index: Any, value: Any) -> None:
        write(self, index, value, "set")

    def scatter_update(self, indices: Any, updates: Any) -> None:
        """Sets the rows at `indices`. Of several updates for one row, the last stays."""
        write(self, (indices,), updates, "set")

    def scatter_add(self, indices: Any, updates: Any) -> None:
        """Adds to the rows at `indices`. A row that is named twice gets both updates."""
        write(self, (indices,), updates, "add")

    def scatter_sub(self, indices: Any, updates: Any) -> None:
        """Like `scatter_add`, but subtracts."""
        write(self, (indices,), updates, "subtract")

    def scatter_mul(self, indices: Any, updates: Any) -> None:
        """Like `scatter_add`, but multiplies."""
        write(self, (indices,), updates, "multiply")

    def scatter_div(self, indices: Any, updates: Any) -> None:
        """Like `scatter_add`, but divides."""
        write(self, (indices,), updates, "divide")

    def scatter_min(self, indices: Any, updates: Any) -> None:
        """Like `scatter_add`, but keeps the smallest."""
        write(self, (indices,), updates, "min")

    def scatter_max(self, indices: Any, updates: Any) -> None:
        """Like `scatter_add`, but keeps the largest."""
        write(self, (indices,), updates, "max")

    def scatter_nd_update(self, indices: Any, updates: Any) -> None:
        """Like `scatter_update`, where the last axis of `indices` holds coordinates along the first few axes."""
        write(self, coordinates(indices), updates, "set")

    def scatter_nd_add(self, indices: Any, updates: Any) -> None:
        """Like `scatter_add`, at coordinates."""
        write(self, coordinates(indices), updates, "add")

    def scatter_nd_sub(self, indices: Any, updates: Any) -> None:
        """Like `scatter_sub`, at coordinates."""
        write(self, coordinates(indices), updates, "subtract")

    def scatter_nd_min(self, indices: Any, updates: Any) -> None:
        """Like `scatter_min`, at coordinates."""
        write(self, coordinates(indices), updates, "min")

    def scatter_nd_max(self, indices: Any, updates: Any) -> None:
        """Like `scatter_max`, at coordinates."""
        write(self, coordinates(indices), updates, "max")

    def __iadd__(self, value: Any) -> Self:  # type: ignore[misc]
        self.assign_add(_untyped(value))
        return self

    def __isub__(self, value: Any) -> Self:  # type: ignore[misc]
        self.assign_sub(_untyped(value))
        return self

    __imul__ = _in_place(operator.mul)
    __itruediv__ = _in_place(operator.truediv)
    __ifloordiv__ = _in_place(operator.floordiv)
    __imod__ = _in_place(operator.mod)
    __ipow__ = _in_place(operator.pow)
    __imatmul__ = _in_place(operator.matmul)
    __iand__ = _in_place(operator.and_)
    __ior__ = _in_place(operator.or_)
    __ixor__ = _in_place(operator.xor)
    __ilshift__ = _in_place(operator.lshift)
    __irshift__ = _in_place(operator.rshift)
