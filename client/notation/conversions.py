"""The ways in which a tensor's value leaves for Python, NumPy and other libraries. Each waits for it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tapewire.client.notation.methods import ArrayMethods
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InvalidArgumentError

# NumPy's functions that call a method or an attribute of another name.
_OTHER_NAMES = ("amax", "amin", "around")
_NO_ARRAY = np.empty(0)


class Conversions(ArrayMethods):
    """What a `Tensor` can be turned into. The subclass says how its value is read."""

    __slots__ = ()

    def _read(self, then: Callable[[Array], Any]) -> Any:
        """`then` of its value; or an awaitable of that, unless the connection blocks."""
        raise NotImplementedError

    def _now(self) -> Array:
        """For Python's conversions, which cannot await."""
        raise NotImplementedError

    def _leaves_tapes(self) -> None:
        """Its value was taken by code that may not know of tapes."""

    def item(self) -> Any:
        """Its one element as a Python number. Await it, unless the connection is a blocking one."""
        if self.size != 1:
            raise InvalidArgumentError(f"item needs a tensor of one element, but the shape is {list(self.shape)}.")
        return self._read(lambda array: array.item())

    def tolist(self) -> Any:
        """The value as nested lists. Await it, unless the connection is a blocking one."""
        return self._read(lambda array: array.tolist())

    def __bool__(self) -> bool:
        return bool(self._now())

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __float__(self) -> float:
        return float(self._now())

    def __int__(self) -> int:
        return int(self._now())

    def __complex__(self) -> complex:
        return complex(self._now())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"only a scalar integer tensor can stand for an index, but this is {self._spec}.")
        return int(self._now())

    def __format__(self, spec: str) -> str:
        return format(self._now()[()], spec) if spec else str(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = np.asarray(self._now(), dtype)
        self._leaves_tapes()
        return array

    def __array_function__(self, func: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """NumPy's functions give NumPy's arrays. Left alone, `np.mean` and its kin would call the tensor's method."""
        name = func.__name__
        if name in _OTHER_NAMES or name in vars(ArrayMethods):
            args = [np.asarray(x) if isinstance(x, Conversions) else x for x in args]
            kwargs = {key: np.asarray(x) if isinstance(x, Conversions) else x for key, x in kwargs.items()}
        return _NO_ARRAY.__array_function__(func, (np.ndarray,), tuple(args), kwargs)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy is False:
            raise BufferError("a tensor's memory is the service's, so it can only be exported as a copy.")
        return self.__array__().__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _NO_ARRAY.__dlpack_device__()
