"""Discrete Fourier transforms, with the arguments of `numpy.fft`."""

from collections.abc import Callable
from typing import Any

from tapewire.executor.ops.notation import conjugated, op, resized
from tapewire.library.operands import (
    Axes,
    anchor,
    axes_in,
    axis_in,
    choice,
    float_dtype,
    integer,
    integers,
    moved,
    positions,
    select,
    tensor,
)
from tapewire.library.registry import subject
from tapewire.library.shapes import roll
from tapewire.wire.errors import InvalidArgumentError

fourier = subject("Fourier transforms")

_OTHER_WAY = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _scaling(norm: str | None) -> str:
    return "backward" if norm is None else choice(norm, "norm", *_OTHER_WAY)


def _along(name: str, x: Any, n: Any, axis: Any, norm: str | None) -> Any:
    x = tensor(x)
    place, length = axis_in(x.ndim, axis), None if n is None else integer(n, "n", 1)
    rows = moved(x, place, -1)
    if name in ("RFFT", "IRFFT"):
        return moved(op(name, rows, fft_length=length, norm=_scaling(norm)), -1, place)
    return moved(op(name, resized(rows, length) if length else rows, norm=_scaling(norm)), -1, place)


@fourier
def fft(x: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
    """The discrete Fourier transform of x, cut or padded to n points. norm is 'backward', 'ortho' or 'forward'."""
    return _along("FFT", x, n, axis, norm)


@fourier
def ifft(x: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
    """The inverse of fft."""
    return _along("IFFT", x, n, axis, norm)


@fourier
def rfft(x: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
    """The fft of a real x, at the n // 2 + 1 frequencies from 0 up."""
    return _along("RFFT", x, n, axis, norm)


@fourier
def irfft(x: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
    """The inverse of rfft: a real signal of n points. Give n if that is odd."""
    return _along("IRFFT", x, n, axis, norm)


@fourier
def hfft(x: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
    """The real spectrum, of n points, of a signal with Hermitian symmetry whose first half is x."""
    return irfft(conjugated(tensor(x)), n, axis, _OTHER_WAY[_scaling(norm)])


@fourier
def ihfft(x: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
    """The inverse of hfft."""
    return conjugated(rfft(x, n, axis, _OTHER_WAY[_scaling(norm)]))


def _lengths_and_axes(x: Any, s: Any, axes: Any) -> list[tuple[int | None, int]]:
    """Sizes without axes are those of the last ones. A size of -1 is the whole axis."""
    sizes = None if s is None else integers(s, "a size in s", -1)
    places = axes_in(x.ndim, list(range(-len(sizes), 0)) if axes is None and sizes is not None else axes)
    if sizes is None:
        return [(None, place) for place in places]
    if len(sizes) != len(places):
        raise InvalidArgumentError(f"s has {len(sizes)} sizes, but there are {len(places)} axes.")
    return [(x.shape[place] if size == -1 else size, place) for size, place in zip(sizes, places, strict=True)]


def _in_turn(transform: Callable[..., Any], x: Any, steps: list[tuple[int | None, int]], norm: str | None) -> Any:
    for length, axis in steps:
        x = transform(x, length, axis, norm)
    return +x


def _some_axes(x: Any, s: Any, axes: Any) -> list[tuple[int | None, int]]:
    if not (steps := _lengths_and_axes(x, s, axes)):
        raise InvalidArgumentError("the transform of a real signal needs at least one axis.")
    return steps


@fourier
def fftn(x: Any, s: Axes = None, axes: Axes = None, norm: str | None = None) -> Any:
    """fft along all axes, or along the given ones, cut or padded to the sizes s."""
    x = tensor(x)
    return _in_turn(fft, x, _lengths_and_axes(x, s, axes)[::-1], norm)


@fourier
def ifftn(x: Any, s: Axes = None, axes: Axes = None, norm: str | None = None) -> Any:
    """The inverse of fftn."""
    x = tensor(x)
    return _in_turn(ifft, x, _lengths_and_axes(x, s, axes)[::-1], norm)


@fourier
def rfftn(x: Any, s: Axes = None, axes: Axes = None, norm: str | None = None) -> Any:
    """fftn of a real x, with only the frequencies from 0 up along the last of the axes."""
    x = tensor(x)
    *others, last = _some_axes(x, s, axes)
    return _in_turn(fft, rfft(x, *last, norm), others[::-1], norm)


@fourier
def irfftn(x: Any, s: Axes = None, axes: Axes = None, norm: str | None = None) -> Any:
    """The inverse of rfftn. Give s if its last size is odd."""
    x = tensor(x)
    *others, last = _some_axes(x, s, axes)
    return irfft(_in_turn(ifft, x, others, norm), *last, norm)


@fourier
def fft2(x: Any, s: Axes = None, axes: Axes = (-2, -1), norm: str | None = None) -> Any:
    """fftn along the last two axes."""
    return fftn(x, s, axes, norm)


@fourier
def ifft2(x: Any, s: Axes = None, axes: Axes = (-2, -1), norm: str | None = None) -> Any:
    """The inverse of fft2."""
    return ifftn(x, s, axes, norm)


@fourier
def rfft2(x: Any, s: Axes = None, axes: Axes = (-2, -1), norm: str | None = None) -> Any:
    """rfftn along the last two axes."""
    return rfftn(x, s, axes, norm)


@fourier
def irfft2(x: Any, s: Axes = None, axes: Axes = (-2, -1), norm: str | None = None) -> Any:
    """The inverse of rfft2."""
    return irfftn(x, s, axes, norm)


def _shifted(x: Any, axes: Axes, direction: int) -> Any:
    x = tensor(x)
    places = axes_in(x.ndim, axes)
    return roll(x, [direction * (x.shape[place] // 2) for place in places], places) if places else +x


@fourier
def fftshift(x: Any, axes: Axes = None) -> Any:
    """A spectrum with the frequency 0 moved to the middle of all axes, or of the given ones."""
    return _shifted(x, axes, 1)


@fourier
def ifftshift(x: Any, axes: Axes = None) -> Any:
    """The inverse of fftshift."""
    return _shifted(x, axes, -1)


def _frequencies(n: Any, d: Any, is_whole: bool) -> Any:
    length = integer(n, "n", 1)
    steps = positions(anchor(d, n), length if is_whole else length // 2 + 1)
    steps = select(steps * 2 < length, steps, steps - length) if is_whole else steps
    return steps.astype(float_dtype(d)) / length / d


@fourier
def fftfreq(n: int, d: Any = None) -> Any:
    """The frequency of each element of an fft of n points that are d apart, or 1. The negative ones come last."""
    return _frequencies(n, 1 if d is None else d, is_whole=True)


@fourier
def rfftfreq(n: int, d: Any = None) -> Any:
    """The frequency of each element of an rfft of n points that are d apart, or 1."""
    return _frequencies(n, 1 if d is None else d, is_whole=False)
