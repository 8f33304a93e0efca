"""Tensors and variables, as Python holds them: an id, a dtype and a shape."""

import itertools
import math
import operator
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Protocol, Self

import numpy as np

from tapewire.client.warning import warn
from tapewire.executor.ops.notation import Operand
from tapewire.executor.ops.record import DEVICE
from tapewire.executor.ops.spec import Spec
from tapewire.wire.dtypes import FLOAT16, FLOAT32, Array
from tapewire.wire.errors import FailedPreconditionError, InvalidArgumentError

_SHOWN_CHARACTERS = 100
_SHOWN_ELEMENTS = 64
_new_key = itertools.count(1).__next__
_first = operator.itemgetter(0)


class TensorOwner(Protocol):
    """What a tensor needs of the `Session` that made it."""

    # The connection's `BatchBuilder`, which releases dropped ids; and its portal, if the connection blocks.
    batch: Any
    portal: Any

    @property
    def tracing(self) -> bool: ...
    def issue(self, name: str, operands: Sequence[Any], attrs: Mapping[str, Any] | None) -> Any: ...
    def read(self, tensors: Sequence["Tensor"], timeout_s: float | None, then: Callable[[list[Array]], Any]) -> Any: ...
    def records(self, tensor: "Tensor") -> bool: ...
    def variable_from(self, source: "Tensor", name: str | None, trainable: bool, mirrored: bool) -> "Variable": ...
    def set_trainable(self, variable: "Variable", trainable: bool) -> None: ...


class Tensor(Operand):
    """An immutable tensor on the service. It may not be computed yet; `await` it for its value.

    It has NumPy's operators and indexing. `id` is its name in the context, which is released when Python drops it.
    """

    __slots__ = ("__weakref__", "_builder", "_key", "_owned", "_session", "_value", "id")

    def __init__(self, session: TensorOwner, builder: Any, name: str, spec: Spec, owned: bool = True) -> None:
        self.id = name
        self._session = session
        # The `CommandBuilder` whose commands can name it.
        self._builder = builder
        self._spec = spec
        # Ids are reused, so tapes know a tensor by this.
        self._key = _new_key()
        # Whether dropping this object releases the id.
        self._owned = owned
        self._value: Array | None = None

    def __del__(self) -> None:
        batch = self._session.batch
        if self._owned and self._builder is batch:
            if self._spec.large or type(self) in _VARIABLES:
                batch.dropped.append(self.id)
            else:
                batch.dropped_small.append(self.id)

    def _op(self, name: str, operands: Sequence[Any], attrs: Mapping[str, Any] | None) -> Any:
        return self._session.issue(name, operands, attrs)

    @property
    def device(self) -> str:
        """Where it is computed, named as in TensorFlow; for a parallel tensor, the range of its replicas."""
        return f"{DEVICE}:0-{len(self._spec.shards) - 1}" if self._spec.shards else DEVICE

    def numpy(self, timeout_s: float | None = None) -> Any:
        """The value as a NumPy array. Await it, unless the connection is a blocking one."""
        return self._session.read((self,), timeout_s, _first)

    def __await__(self) -> Generator[Any, None, Array]:
        if self._session.portal is not None:
            raise FailedPreconditionError("this tensor belongs to a blocking connection; call .numpy() on it.")
        return self.numpy().__await__()  # type: ignore[no-any-return]

    def _now(self) -> Any:
        """For Python's conversions, which cannot await."""
        session = self._session
        if session.portal is None and not session.tracing and self._builder is session.batch:
            raise FailedPreconditionError("a tensor's value has to be awaited: use `await tensor`.")
        return self.numpy()

    def _known_value(self) -> Array | None:
        """A trace keeps what it is told, so it may be told only what is small, uploaded and no variable's."""
        if self._value is not None and self._value.shape == self.shape:
            return self._value
        session = self._session
        return self.numpy() if session.portal is not None and not session.tracing else None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = np.asarray(self._now(), dtype)
        if self._session.records(self):
            warn(
                "a tensor that a tape is recording was turned into a NumPy array, so no gradient will flow through "
                "what is computed from it. Use the tw functions to keep the gradient; or say that a constant is "
                "meant, with x.numpy() or tw.stop_gradient(x)."
            )
        return array

    def __bool__(self) -> bool:
        return bool(self._now())

    def __float__(self) -> float:
        return float(self._now())

    def __int__(self) -> int:
        return int(self._now())

    def __copy__(self) -> "Tensor":
        return self.__deepcopy__(None)

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self  # a copy would release the id a second time

    def _remember(self, array: Array) -> None:
        self._value = array.copy() if array.size <= _SHOWN_ELEMENTS else array.flat[:_SHOWN_ELEMENTS]

    def __repr__(self) -> str:
        text = f"{type(self).__name__}(id={self.id!r}, shape={self.shape}, dtype={self.dtype}, device={self.device!r}"
        if self._value is None:
            return text + ")"
        # Of a long tensor only the start is kept, so it is shown flat.
        value = " ".join(np.array2string(self._value, separator=", ").split())
        if len(value) > _SHOWN_CHARACTERS or self._value.size < self.size:
            value = value[:_SHOWN_CHARACTERS] + " [...]"
        return f"{text}, value={value})"


class WeakTensor(Tensor):
    """A Python float, or list of them, passed to a traced function. It takes its neighbours' dtype where it fits."""

    __slots__ = ()
    NARROWEST = FLOAT16
    _is_weak = True


class _LargeWeakTensor(WeakTensor):
    __slots__ = ()
    NARROWEST = FLOAT32


class Mirrored(Tensor):
    """Computed from mirrored variables and numbers alone, and so replicated wherever it meets a parallel tensor."""

    __slots__ = ()


def kind_of(value: Any) -> type[Tensor]:
    """The class of the placeholder that stands for an argument in a trace."""
    if type(value) is list:
        numbers = np.asarray(value)
        if numbers.dtype.kind == "b":
            return Tensor
        sizes = np.abs(numbers.astype(complex))
        value = float(sizes.max(initial=0, where=np.isfinite(sizes)))
    if type(value) is complex:
        value = max(abs(value.real), abs(value.imag))
    if type(value) is not float:
        return type(value) if isinstance(value, WeakTensor | Mirrored) else Tensor
    if not 65504 < abs(value) < math.inf:
        return WeakTensor
    return _LargeWeakTensor if abs(value) < 3.4e38 else Tensor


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


class Assignable(Tensor):
    """What can be updated. Every augmented assignment does so, in place."""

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

    def __pos__(self) -> Any:
        return self._op("Identity", (self,), None)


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


_VARIABLES = (Variable, MirroredVariable)
