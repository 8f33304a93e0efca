"""Variables, and the ways to update one: all of it, or a part."""

import operator
import weakref
from collections.abc import Callable
from typing import Any, Self, cast

import numpy as np

from tapewire.client.notation.indexing import coordinates, write
from tapewire.client.tensor import Mirrored, Tensor, TensorOwner
from tapewire.executor.ops.spec import Spec
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InvalidArgumentError


def _untyped(value: Any) -> Any:
    """The variable's dtype cannot change, so NumPy's float64 in `w *= np.exp(-t)` is just a number."""
    return value.item() if isinstance(value, np.generic) else value


def _in_place(combine: Callable[[Any, Any], Any]) -> Any:
    def update(self: "Assignable", other: Any) -> "Assignable":
        value = combine(self, _untyped(other))
        if value.shape != self.shape:
            raise InvalidArgumentError(f"the result has shape {value.shape}, but the variable has {self.shape}.")
        self.assign(value)
        return self

    return update


class VariableSlice(Tensor):
    """`v[index]`: that part's value as of then, through which the same part of the variable can be assigned."""

    __slots__ = ("_index", "_variable")

    def __init__(self, part: Tensor, variable: "Assignable", index: Any) -> None:
        """It takes the place of `part`."""
        super().__init__(part._session, part._builder, part.id, part._spec, owned=False)
        self._swap(part)
        if part._view is not None:
            self._view, part._view.tensor = part._view, weakref.ref(self)
        # A snapshot must not keep the variable alive.
        self._variable, self._index = weakref.ref(variable), index

    def _update(self, value: Any, how: str) -> None:
        if (variable := self._variable()) is not None:
            write(variable, self._index, value, how)

    def assign(self, value: Any) -> None:
        self._update(value, "set")

    def assign_add(self, value: Any) -> None:
        self._update(value, "add")

    def assign_sub(self, value: Any) -> None:
        self._update(value, "subtract")


class _MirroredSlice(VariableSlice, Mirrored):
    __slots__ = ()


class Assignable(Tensor):
    """What can be updated: all of it, or a part, as by `v[i] = x` and `v[i].assign(x)`."""

    __slots__ = ()
    _is_assignable = True

    def __getitem__(self, index: Any) -> Self:
        part = super().__getitem__(index)
        return cast(Self, (_MirroredSlice if isinstance(part, Mirrored) else VariableSlice)(part, self, index))

    def __iter__(self) -> Any:
        return iter(self[...])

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


class Variable(Assignable):
    """A tensor that can be assigned. An op reads the value that it has when the op is issued.

    Every augmented assignment updates it in place. `mirrored` says whether all replicas read its one value.
    """

    __slots__ = ("_trainable",)
    mirrored = False

    def __init__(self, session: TensorOwner, builder: Any, name: str, spec: Spec, owned: bool, trainable: bool) -> None:
        super().__init__(session, builder, name, spec, owned)
        self._trainable = trainable
        if trainable and spec.is_float:  # tapes watch a negative key unasked
            self._key = -self._key

    @property
    def trainable(self) -> bool:
        """Whether tapes watch it unasked. Setting it also reaches the functions that have been traced."""
        return self._trainable

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        if bool(trainable) != self._trainable:
            self._session.set_trainable(self, bool(trainable))

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self._session.variable_from(self, None, self.trainable, self.mirrored)

    def _remember(self, array: Array) -> None:
        """A function call may change a variable unseen, so its value is never known."""


class MirroredVariable(Variable):
    __slots__ = ()
    mirrored = True
