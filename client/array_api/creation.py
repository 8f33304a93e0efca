"""The standard's functions that make tensors. Unlike `ctx.tensor`, they make Python's ints int64."""

from typing import Any

import numpy as np

from tapewire.client.array_api.dtypes import astype, checked_dtype, require_device
from tapewire.client.array_api.table import named, part
from tapewire.client.dispatch.current import KnownSize
from tapewire.client.dispatch.session import Session
from tapewire.client.tensor import Tensor
from tapewire.client.values import as_array
from tapewire.executor.ops.notation import first_tensor, op, packed
from tapewire.library import making, shapes
from tapewire.library.arrays import axes
from tapewire.library.operands import Sizes, as_dtype, integers, literal, require_rank
from tapewire.library.static import static
from tapewire.wire.dtypes import FLOAT64
from tapewire.wire.errors import InvalidArgumentError

creation = part("Creation")


def size_in(session: Session, value: Any) -> Any:
    """A number that tells the library's function where to run."""
    return KnownSize(static(value, "a size"), session)


@creation
def asarray(session: Session, obj: Any, /, *, dtype: Any = None, device: Any = None, copy: bool | None = None) -> Any:
    require_device(device)
    is_ours = isinstance(obj, Tensor) and obj._session is session
    wanted = None if dtype is None else checked_dtype(dtype)
    if copy is False and not (is_ours and (wanted is None or wanted == obj.dtype)):
        raise InvalidArgumentError("asarray needs a copy for anything but a tensor of this connection and dtype.")
    if is_ours or (isinstance(obj, list | tuple) and first_tensor(obj) is not None):
        x = packed(obj)
        return astype(x, x.dtype if wanted is None else wanted, copy=bool(copy))
    tensor = session.upload(as_array(obj if np.ma.is_masked(obj) else np.asarray(obj, wanted), None))
    if not isinstance(obj, int | float | complex | list | tuple | range) or isinstance(obj, np.generic):
        for log in session.state.get().tapes:
            log.note_return(tensor)
    return +tensor if session.tracing else tensor  # a trace may write only to its own


@creation
def from_dlpack(session: Session, x: Any, /, *, device: Any = None, copy: bool | None = None) -> Any:
    if isinstance(x, Tensor):
        return asarray(session, x, device=device, copy=copy)
    if copy is False:
        raise BufferError("a tensor's memory is the service's, so an array can only be imported as a copy.")
    return asarray(session, np.from_dlpack(x), device=device)


@creation
def arange(
    session: Session,
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Any:
    require_device(device)
    if dtype is not None and checked_dtype(dtype).kind == "c":
        return making.arange(size_in(session, start), stop, step).astype(dtype)
    return making.arange(size_in(session, start), stop, step, dtype)


@creation
def linspace(
    session: Session,
    start: Any,
    stop: Any,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: Any = None,
    endpoint: bool = True,
) -> Any:
    found = making.linspace(asarray(session, start, device=device), asarray(session, stop), num, endpoint)
    return found if dtype is None else as_dtype(found, checked_dtype(dtype))


@creation
def eye(
    session: Session, n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: Any = None
) -> Any:
    require_device(device)
    return making.eye(size_in(session, n_rows), n_cols, k, dtype)


@creation
def full(session: Session, shape: Sizes, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    require_device(device)
    if isinstance(fill_value, int | float | complex | np.generic):
        number = np.asarray(fill_value, None if dtype is None else checked_dtype(dtype))
        value = literal(size_in(session, 0), number, checked_dtype(number.dtype))
    else:
        value = asarray(session, fill_value, dtype=dtype)
    return op("BroadcastTo" if value.ndim else "Fill", value, shape=integers(shape, "a size", 0))


@creation
def full_like(session: Session, x: Tensor, /, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    return full(session, x.shape, fill_value, dtype=x.dtype if dtype is None else dtype, device=device)


def _filling(name: str, value: int) -> None:
    def of_shape(session: Session, shape: Sizes, *, dtype: Any = None, device: Any = None) -> Any:
        return full(session, shape, value, dtype=FLOAT64 if dtype is None else dtype, device=device)

    def like(x: Tensor, /, *, dtype: Any = None, device: Any = None) -> Any:
        require_device(device)
        return (making.ones_like if value else making.zeros_like)(x, dtype)

    creation(named(of_shape, name))
    creation(named(like, f"{name}_like"))


_filling("empty", 0)
_filling("zeros", 0)
_filling("ones", 1)


@creation
def meshgrid(session: Session, *arrays: Any, indexing: str = "xy") -> tuple[Any, ...]:
    return axes.meshgrid(*(asarray(session, x) for x in arrays), indexing=indexing) if arrays else ()


@creation
def tril(x: Tensor, /, *, k: int = 0) -> Any:
    require_rank(x, "a matrix", 2)
    return shapes.tril(x, k)


@creation
def triu(x: Tensor, /, *, k: int = 0) -> Any:
    require_rank(x, "a matrix", 2)
    return shapes.triu(x, k)
