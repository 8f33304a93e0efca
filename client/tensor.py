"""A tensor, as Python holds it: an id, a dtype and a shape."""

import itertools
import math
import operator
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, Self, cast

import numpy as np

from tapewire.client.notation import showing, views
from tapewire.client.notation.conversions import Conversions
from tapewire.client.notation.indexing import fitted, read, written
from tapewire.executor.ops.record import DEVICE
from tapewire.executor.ops.spec import Spec
from tapewire.wire.dtypes import FLOAT16, FLOAT32, Array
from tapewire.wire.errors import DeadlineExceededError, FailedPreconditionError, InvalidArgumentError, TapewireError

# A debugger asks for the `repr` of all that it sees, and must not hang on a long computation.
_REPR_WAIT_S = 2.0
_new_key = itertools.count(1).__next__
_first = operator.itemgetter(0)


class TensorOwner(views.Writer, Protocol):
    """What a tensor needs of the `Session` that made it."""

    # The connection's `BatchBuilder`, which releases dropped ids; and its portal, if the connection blocks.
    batch: Any
    portal: Any
    # Gives the array API's module for this connection.
    namespace: Callable[[str | None], Any]

    @property
    def tracing(self) -> bool: ...
    @property
    def current_builder(self) -> Any: ...
    @property
    def can_wait(self) -> bool: ...
    def issue(self, name: str, operands: Sequence[Any], attrs: Mapping[str, Any] | None) -> Any: ...
    def read(self, tensors: Sequence["Tensor"], timeout_s: float | None, then: Callable[[list[Array]], Any]) -> Any: ...
    def untraced(self) -> AbstractContextManager[None]: ...
    def note_conversion(self, tensor: "Tensor") -> None: ...
    def operand(self, x: Any) -> Any: ...
    def variable_from(self, source: "Tensor", name: str | None, trainable: bool, mirrored: bool) -> "Tensor": ...
    def set_trainable(self, variable: Any, trainable: bool) -> None: ...


def _augmented(combine: Callable[[Any, Any], Any]) -> Any:
    """`x += y` is `x = x + y`. Code for the array API may count on NumPy's meaning, so what that made is written to."""

    def update(self: "Tensor", other: Any) -> Any:
        if self._view is None or not self._view.in_place or self._why_unwritable():
            return combine(self, other)

        def change(now: "Tensor") -> Any:
            if (result := combine(now, other)).shape != now.shape:
                raise InvalidArgumentError(f"the result has shape {result.shape}, but is written into {now.shape}.")
            return fitted(now, result)

        self._write(change)
        return self

    return update


class Tensor(Conversions):
    """A tensor on the service. It may not be computed yet; `await` it for its value.

    It has NumPy's operators, indexing and methods. `id` is its name in the context, which is released when Python
    drops it. Values never change: `x[i] = v` makes this object, and its views, stand for new ones.
    """

    __slots__ = ("__weakref__", "_builder", "_key", "_owned", "_session", "_value", "_view", "id")
    _is_assignable = False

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
        self._view: views.View | None = None

    def __del__(self) -> None:
        batch = self._session.batch
        if self._owned and self._builder is batch:
            if self._spec.large or self._is_assignable:
                batch.dropped.append(self.id)
            else:
                batch.dropped_small.append(self.id)

    def _op(self, name: str, operands: Sequence[Any], attrs: Mapping[str, Any] | None) -> Any:
        result = self._session.issue(name, operands, attrs)
        if name in views.VIEW_OPS and operands[0] is self:
            views.link_result(self, result, name, attrs)
        return result

    @property
    def device(self) -> str:
        """Where it is computed, named as in TensorFlow; for a parallel tensor, the range of its replicas."""
        return f"{DEVICE}:0-{len(self._spec.shards) - 1}" if self._spec.shards else DEVICE

    def to_device(self, device: str, /, *, stream: None = None) -> Self:
        """For the array API. A tensor can only stay where it is."""
        if device != self.device or stream is not None:
            raise InvalidArgumentError(f"a tensor stays on the device {self.device!r}, and takes no stream.")
        return self

    def astype(self, dtype: Any, *, copy: bool = True) -> Self:
        """The same values in another dtype. With `copy=False`, a tensor that has that dtype gives itself."""
        # A variable gives a snapshot, since `x -= 1` would update it, unseen by any tape.
        return self if not (copy or self._is_assignable) and self.dtype == dtype else super().astype(dtype)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return self._session.namespace(api_version)

    def __pos__(self) -> Self:
        """Another object, since either may be written to."""
        same: Self = self._op("Identity", (self,), None)
        same._value = self._value
        return same

    def __getitem__(self, index: Any) -> Self:
        part: Self = read(self, index)
        views.link_part(self, part, index)
        return part

    def __setitem__(self, index: Any, value: Any) -> None:
        self._write(lambda now: written(now, index, value, "set"))

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    __iadd__ = _augmented(operator.add)
    __isub__ = _augmented(operator.sub)
    __imul__ = _augmented(operator.mul)
    __itruediv__ = _augmented(operator.truediv)
    __ifloordiv__ = _augmented(operator.floordiv)
    __imod__ = _augmented(operator.mod)
    __ipow__ = _augmented(operator.pow)
    __imatmul__ = _augmented(operator.matmul)
    __iand__ = _augmented(operator.and_)
    __ior__ = _augmented(operator.or_)
    __ixor__ = _augmented(operator.xor)
    __ilshift__ = _augmented(operator.lshift)
    __irshift__ = _augmented(operator.rshift)

    def _why_unwritable(self) -> str | None:
        """That depends on the tensor which a write to this one would change."""
        base = self if self._view is None else cast(Tensor, self._view.lineage()[0].tensor())
        if base._is_assignable:
            return (
                "this tensor is a snapshot of a variable, which a write to it would not reach; write v[i, j] = ... "
                "and not v[i][j] = ..., or take a .copy() first."
            )
        if base._builder is not self._session.current_builder:
            return (
                "a traced function runs its Python once, so it cannot write to a tensor from outside it; use a "
                "variable, x.at[index].set(values), or a .copy() that is made inside."
            )
        return None if base._owned else f"the named tensor {base.id!r} cannot change; write to x.copy()."

    def _write(self, change: Callable[["Tensor"], Any]) -> None:
        if why := self._why_unwritable():
            raise InvalidArgumentError(why)
        views.write_through(self, change, self._session)

    def _swap(self, other: "Tensor") -> None:
        """Each object now stands for what the other did."""
        for slot in ("id", "_builder", "_key", "_owned", "_spec", "_value"):
            mine, theirs = getattr(self, slot), getattr(other, slot)
            setattr(self, slot, theirs)
            setattr(other, slot, mine)

    def numpy(self, timeout_s: float | None = None) -> Any:
        """The value as a NumPy array. Await it, unless the connection is a blocking one."""
        return self._session.read((self,), timeout_s, _first)

    def __await__(self) -> Generator[Any, None, Array]:
        if self._session.portal is not None:
            raise FailedPreconditionError("this tensor belongs to a blocking connection; call .numpy() on it.")
        return self.numpy().__await__()  # type: ignore[no-any-return]

    def _read(self, then: Callable[[Array], Any]) -> Any:
        return self._session.read((self,), None, lambda arrays: then(arrays[0]))

    def _now(self) -> Any:
        session = self._session
        if session.portal is None and not session.tracing and self._builder is session.batch:
            raise FailedPreconditionError("a tensor's value has to be awaited: use `await tensor`.")
        return self.numpy()

    def _known_value(self) -> Array | None:
        """A trace keeps what it is told, so it may be told only what is small, uploaded and no variable's."""
        session = self._session
        if self._value is not None and self._value.shape == self.shape:
            if session.tracing:  # as a capture, so that a write to it has the function traced again
                session.operand(self)
            return self._value
        return self.numpy() if session.portal is not None and not session.tracing else None

    def _leaves_tapes(self) -> None:
        self._session.note_conversion(self)

    def __copy__(self) -> "Tensor":
        return self.__deepcopy__(None)

    def __deepcopy__(self, memo: object) -> "Tensor":
        return +self

    def _remember(self, array: Array) -> None:
        self._value = array.copy() if array.size <= showing.SHOWN_ELEMENTS else array.flat[: showing.SHOWN_ELEMENTS]

    def _can_wait(self) -> bool:
        return self._session.can_wait and self._builder is self._session.batch and not self._spec.shards

    def _described(self, last: str = "") -> str:
        fields = f"id={self.id!r}, shape={self.shape}, dtype={self.dtype}, device={self.device!r}{last}"
        return f"{type(self).__name__}({fields})"

    def __repr__(self) -> str:
        start = self._value
        if start is None and self._can_wait():
            try:
                with self._session.untraced():
                    start = showing.start_of(self).numpy(_REPR_WAIT_S)
            except TapewireError as error:
                return self._described("" if isinstance(error, DeadlineExceededError) else f", error={error.detail!r}")
        return self._described("" if start is None else f", value={showing.in_one_line(start, self.size)}")

    def __str__(self) -> str:
        if not self._can_wait():
            return repr(self)
        try:
            with self._session.untraced():
                return showing.as_numpy_prints(self, Tensor.numpy)
        except TapewireError as error:
            return self._described(f", error={error.detail!r}")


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
        return type(value) if isinstance(value, WeakTensor) else Mirrored if isinstance(value, Mirrored) else Tensor
    if not 65504 < abs(value) < math.inf:
        return WeakTensor
    return _LargeWeakTensor if abs(value) < 3.4e38 else Tensor
