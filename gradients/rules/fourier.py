"""Rules of the Fourier transforms. Each is linear, and its adjoint is the inverse with the other's scaling."""

from typing import Any

from tapewire.executor.ops.math.fourier import transform_length
from tapewire.executor.ops.notation import constant, op, resized
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.registry import define
from tapewire.wire.dtypes import real_dtype

_ADJOINT_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _norm(bound: BoundOp) -> str:
    return _ADJOINT_NORM[bound.attrs["norm"]]


def _copies(g: Term, length: int) -> Any:
    """How often each element of a half spectrum stands in the whole one."""
    frequencies = constant(g, "Range", limit=length // 2 + 1, dtype="int64")
    return (frequencies * 2 % length != 0).astype(real_dtype(g.dtype)) + 1


def _of_signal(g: Term, bound: BoundOp) -> Any:
    length = transform_length(bound)
    found = op("IRFFT", g / _copies(g, length), fft_length=length, norm=_norm(bound))
    return resized(found, bound.inputs[0].shape[-1])


def _of_half_spectrum(g: Term, bound: BoundOp) -> Any:
    found = op("RFFT", g, norm=_norm(bound)) * _copies(g, transform_length(bound))
    return resized(found, bound.inputs[0].shape[-1])


define("FFT", lambda g, bound: op("IFFT", g, norm=_norm(bound)))
define("IFFT", lambda g, bound: op("FFT", g, norm=_norm(bound)))
define("RFFT", _of_signal)
define("IRFFT", _of_half_spectrum)
