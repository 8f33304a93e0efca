"""Discrete Fourier transforms along the last axis. `norm` is NumPy's: it says which direction divides by the length."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tapewire.executor.ops import attrs
from tapewire.executor.ops.math.complex_parts import part_dtype
from tapewire.executor.ops.record import BoundOp, Kernel, copies, define
from tapewire.executor.ops.shapes import require_rank
from tapewire.executor.ops.spec import Spec, spec
from tapewire.wire.dtypes import Array, complex_dtype, real_dtype
from tapewire.wire.errors import InvalidArgumentError

_NORM = {"norm": attrs.choice("backward", "ortho", "forward").optional("backward")}
_LENGTH = {"fft_length": attrs.integer(1).optional()}
# A length with a large prime factor is done as a convolution, in several complex128 arrays of over twice that length.
_ROW_BYTES = 320


def _points(x: Spec) -> int:
    require_rank("x", x, 1)
    if x.shape[-1] == 0:
        raise InvalidArgumentError(f"the last axis of the shape {list(x.shape)} is empty, so it has no transform.")
    return x.shape[-1]


def _infer_complex(x: Spec, norm: str) -> Spec:
    _points(x)
    return x


def _infer_half_spectrum(x: Spec, fft_length: int | None, norm: str) -> Spec:
    points = _points(x)
    return spec(complex_dtype(x.dtype), (*x.shape[:-1], (fft_length or points) // 2 + 1))


def _infer_signal(x: Spec, fft_length: int | None, norm: str) -> Spec:
    if _points(x) == 1 and fft_length is None:
        raise InvalidArgumentError("a spectrum of one element needs the length of the result, 'fft_length'.")
    return spec(real_dtype(x.dtype), (*x.shape[:-1], fft_length or 2 * (x.shape[-1] - 1)))


def transform_length(bound: BoundOp) -> int:
    """How many points the signal has."""
    signal = bound.outputs[0] if bound.op.name == "IRFFT" else bound.inputs[0]
    return bound.attrs.get("fft_length") or signal.shape[-1]


def _cost(bound: BoundOp) -> float:
    length = transform_length(bound)
    return 1000 + math.prod(bound.inputs[0].shape[:-1]) * length * math.log2(length + 1) / 2


def _temporaries(bound: BoundOp) -> float:
    """Half of them, as a complex op's count twice."""
    return (_ROW_BYTES * transform_length(bound) + copies(2, 16)(bound)) / 2


def _transform(name: str, doc: str, function: str, infer: Callable[..., Spec], **fields: Any) -> None:
    def make(bound: BoundOp) -> Kernel:
        transform, length, (result,) = getattr(np.fft, function), transform_length(bound), bound.outputs

        def kernel(x: Array, out: Array | None = None) -> Any:
            out = np.empty(result.shape, result.dtype) if out is None else out
            return transform(x, length, norm=bound.attrs["norm"], out=out)

        return kernel

    fields = {"attrs": _NORM, "dtypes": complex_dtype, **fields}
    define(name, doc, "x", infer, make, cost=_cost, temporaries=_temporaries, **fields)


_transform("FFT", "The discrete Fourier transform along the last axis.", "fft", _infer_complex)
_transform("IFFT", "The inverse of FFT.", "ifft", _infer_complex)
_transform(
    "RFFT",
    "The FFT of a real x, cut or padded to `fft_length`, at the frequencies from 0 up.",
    "rfft",
    _infer_half_spectrum,
    attrs=_LENGTH | _NORM,
    dtypes=part_dtype,
)
_transform(
    "IRFFT",
    "The inverse of RFFT: a real signal of `fft_length` points, or else of an even number.",
    "irfft",
    _infer_signal,
    attrs=_LENGTH | _NORM,
)
