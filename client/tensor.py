"""Tensors and variables, as Python holds them: an id, a dtype and a shape."""

import itertools
import math
from collections.abc import Generator, Mapping, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from tapewire.client.sheet import Sheet
from tapewire.executor.ops.notation import Operand
from tapewire.executor.ops.record import DEVICE
from tapewire.executor.ops.spec import Spec
from tapewire.wire.dtypes import FLOAT16, FLOAT32, Array
from tapewire.wire.errors import FailedPreconditionError

if TYPE_CHECKING:
    from tapewire.client.session import Session

_SHOWN_CHARACTERS = 100
_SHOWN_ELEMENTS = 64
_new_key = itertools.count(1).__next__
_first = itemgetter(0)


class Tensor(Operand):
    """An immutable tensor on the service. It may not be computed yet; `await` it for its value."""

    __slots__ = ("__weakref__", "_key", "_owned", "_session", "_sheet", "_value", "id")

    def __init__(self, session: "Session", sheet: Sheet, name: str, spec: Spec, owned: bool = True) -> None:
        self.id = name
        self._session = session
        self._sheet = sheet
        self._spec = spec
        # Ids are reused, so tapes know a tensor by this.
        self._key = _new_key()
        # Whether dropping this object releases the id.
        self._owned = owned
        self._value: Array | None = None

    def __del__(self) -> None:
        outbox = self._session.outbox
        if self._owned and self._sheet is outbox:
            if self._spec.large or type(self) in _VARIABLES:
                outbox.dropped.append(("tensor", self.id))
            else:
                outbox.dropped_small.append(self.id)

    def _op(self, name: str, operands: Sequence[Any], attrs: Mapping[str, Any] | None) -> Any:
        return self._session.issue(name, operands, attrs)

    @property
    def device(self) -> str:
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
        if session.portal is None and not session.tracing and self._sheet is session.outbox:
            raise FailedPreconditionError("a tensor's value has to be awaited: use `await tensor`.")
        return self.numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._now(), dtype)

    def __bool__(self) -> bool:
        return bool(self._now())

    def __float__(self) -> float:
        return float(self._now())

    def __int__(self) -> int:
        return int(self._now())

    # A copy would release the id a second time.
    def __copy__(self) -> "Tensor":
        return self

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self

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


class Number(Tensor):
    """A Python float passed to a traced function. Like that float, it takes its neighbours' dtype where it fits."""

    __slots__ = ()
    NARROWEST = FLOAT16


class _LargeNumber(Number):
    __slots__ = ()
    NARROWEST = FLOAT32


class Mirrored(Tensor):
    """Computed from mirrored variables and numbers alone, and so replicated wherever it meets a parallel tensor."""

    __slots__ = ()


def kind_of(value: Any) -> type[Tensor]:
    """The class of the placeholder that stands for an argument in a trace."""
    if type(value) is not float:
        return type(value) if isinstance(value, Number | Mirrored) else Tensor
    if not 65504 < abs(value) < math.inf:
        return Number
    return _LargeNumber if abs(value) < 3.4e38 else Tensor


class Variable(Tensor):
    """A tensor that can be assigned. An op reads the value that it has when the op is issued."""

    __slots__ = ("trainable",)
    mirrored = False

    def __init__(self, session: "Session", sheet: Sheet, name: str, spec: Spec, owned: bool, trainable: bool) -> None:
        super().__init__(session, sheet, name, spec, owned)
        self.trainable = trainable
        if trainable and spec.is_float:
            self._key = -self._key

    def assign(self, value: Any) -> None:
        self._op("Assign", (self, value), None)

    def assign_add(self, value: Any) -> None:
        self._op("AssignAdd", (self, value), None)

    def assign_sub(self, value: Any) -> None:
        self._op("AssignSub", (self, value), None)

    def __iadd__(self, value: Any) -> "Variable":  # type: ignore[misc]
        self.assign_add(value)
        return self

    def __isub__(self, value: Any) -> "Variable":  # type: ignore[misc]
        self.assign_sub(value)
        return self

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self._session.variable_from(self, None, self.trainable, self.mirrored)

    def _remember(self, array: Array) -> None:
        """A function call may change a variable unseen, so its value is never known."""


class MirroredVariable(Variable):
    __slots__ = ()
    mirrored = True


_VARIABLES = (Variable, MirroredVariable)


def signature_of(operands: Sequence[Any]) -> list[Any]:
    return [x._spec if isinstance(x, Tensor) else x for x in operands]
