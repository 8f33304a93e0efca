"""Finds the connection that an op belongs to: that of its tensors, or else the one whose block it is in."""

import contextvars
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tapewire.client.dispatch.session import Session
from tapewire.client.tensor import Tensor
from tapewire.executor.ops.notation import Operand, first_tensor
from tapewire.executor.ops.spec import spec
from tapewire.wire.dtypes import FLOAT64, Array
from tapewire.wire.errors import FailedPreconditionError

_open: list[Session] = []
_innermost: contextvars.ContextVar[Session | None] = contextvars.ContextVar("tapewire session", default=None)


@contextmanager
def as_default(session: Session) -> Iterator[None]:
    """Makes this the connection of ops that have no tensor among their inputs."""
    _open.append(session)
    outer = _innermost.get()
    _innermost.set(session)
    try:
        yield
    finally:
        _open.remove(session)
        if _innermost.get() is session:  # else one that was opened later is still open
            _innermost.set(outer)


def session_of(values: Sequence[Any]) -> Session:
    for value in values:
        if isinstance(value, Tensor):
            return value._session  # type: ignore[return-value]  # the one kind of TensorOwner
    if isinstance(nested := first_tensor(values), Tensor):
        return session_of([nested])
    session = _innermost.get()
    if session not in _open and len(set(_open)) != 1:
        raise FailedPreconditionError("no input is a tensor, and this is not inside the block of one tw.connect().")
    return session if session in _open else _open[0]


class KnownSize(Operand):
    """A size, as in `tw.zeros(3)`, through which ops can be issued although nothing was uploaded."""

    __slots__ = ("_session", "_value")

    def __init__(self, value: Array, session: Session | None = None) -> None:
        self._value, self._session = value, session
        self._spec = spec(FLOAT64, value.shape)

    def _known_value(self) -> Array:
        return self._value

    def _op(self, name: str, operands: Sequence[Any], attrs: Mapping[str, Any] | None) -> Any:
        return (self._session or session_of(operands)).issue(name, operands, attrs)
