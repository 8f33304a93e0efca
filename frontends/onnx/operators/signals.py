"""Fourier transforms. ONNX has a complex number as a last axis of two, and a real one as a last axis of one."""

from typing import Any

from tapewire.executor.ops.notation import op
from tapewire.frontends.onnx.operators.layers import precise
from tapewire.frontends.onnx.operators.node import number
from tapewire.frontends.onnx.operators.registry import Fixed, operator
from tapewire.library.fourier import fft, ifft, irfft, rfft
from tapewire.library.operands import as_dtype, axis_in, positions, require_rank
from tapewire.wire.errors import InvalidArgumentError


def _transformed(x: Any, length: int | None, axis: int, inverse: int, onesided: int) -> Any:
    is_real = x.shape[-1] == 1
    if x.shape[-1] not in (1, 2) or axis == x.ndim - 1 or (onesided and not inverse and not is_real):
        raise InvalidArgumentError(
            f"the signal is {list(x.shape)}, but its last axis must hold a real part and, unless the transform is "
            "one-sided, perhaps an imaginary one. That axis is not transformed."
        )
    parts = op("Unpack", precise(x), axis=x.ndim - 1)
    signal = parts[0] if is_real else op("Complex", *parts)
    if inverse and onesided:
        return as_dtype(irfft(signal, length, axis)[..., None], x.dtype)
    found = (ifft if inverse else rfft if onesided else fft)(signal, length, axis)
    return as_dtype(op("Pack", op("Real", found), op("Imag", found), axis=found.ndim), x.dtype)


@operator("DFT")
def _dft(x: Any, length: Fixed = None, axis: Fixed = None, *, inverse: int, onesided: int) -> Any:
    require_rank(x, "the signal", 2)
    points = None if length is None else number(length, "dft_length")
    return _transformed(x, points, axis_in(x.ndim, -2 if axis is None else number(axis, "axis")), inverse, onesided)


@operator("STFT")
def _stft(x: Any, step: Fixed, window: Fixed = None, length: Fixed = None, *, onesided: int) -> Any:
    require_rank(x, "the signal", 2, 3)
    x, hop = x if x.ndim == 3 else x[..., None], number(step, "frame_step")
    width = number(length, "frame_length") if length is not None else x.shape[1] if window is None else window.size
    if hop < 1 or not 0 < width <= x.shape[1]:
        raise InvalidArgumentError(f"frames of {width}, every {hop}, do not fit a signal of {x.shape[1]}.")
    starts = positions(x, (x.shape[1] - width) // hop + 1) * hop
    frames = op("GatherV2", x, starts[:, None] + positions(x, width), axis=1)
    return _transformed(frames if window is None else frames * window.reshape(width, 1), None, 2, 0, onesided)
