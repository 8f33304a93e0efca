"""The standard's `fft` extension."""

from collections.abc import Callable
from typing import Any

from tapewire.client.array_api.creation import size_in
from tapewire.client.array_api.dtypes import checked_dtype, require_device
from tapewire.client.array_api.table import named, part
from tapewire.client.dispatch.session import Session
from tapewire.client.tensor import Tensor
from tapewire.library.functions import FUNCTIONS
from tapewire.library.operands import Axes, as_dtype


def _along_one(transform: Callable[..., Any]) -> Callable[..., Any]:
    def function(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Any:
        return transform(x, n, axis, norm)

    return function


def _along_several(transform: Callable[..., Any]) -> Callable[..., Any]:
    def function(x: Tensor, /, *, s: Axes = None, axes: Axes = None, norm: str = "backward") -> Any:
        return transform(x, s, axes, norm)

    return function


def _shifting(shift: Callable[..., Any]) -> Callable[..., Any]:
    def function(x: Tensor, /, *, axes: Axes = None) -> Any:
        return shift(x, axes)

    return function


def _frequencies(make: Callable[..., Any]) -> Callable[..., Any]:
    def function(session: Session, n: int, /, *, d: Any = 1.0, dtype: Any = None, device: Any = None) -> Any:
        require_device(device)
        found = make(size_in(session, n), d)
        return found if dtype is None else as_dtype(found, checked_dtype(dtype))

    return function


for _family, _names in [
    (_along_one, "fft ifft rfft irfft hfft ihfft"),
    (_along_several, "fftn ifftn rfftn irfftn"),
    (_shifting, "fftshift ifftshift"),
    (_frequencies, "fftfreq rfftfreq"),
]:
    for _name in _names.split():
        part("`fft`", "fft")(named(_family(FUNCTIONS[_name]), _name))
