"""The parts of complex numbers. Each function takes real numbers too, as NumPy's does."""

from typing import Any

from tapewire.executor.ops.notation import conjugated, op
from tapewire.library.operands import tensor
from tapewire.library.registry import subject

elementwise = subject("Elementwise")


@elementwise
def complex_(real: Any, imag: Any) -> Any:
    """real + 1j * imag, where an infinity in one part leaves the other as it is."""
    return op("Complex", real, imag)


@elementwise
def real(x: Any) -> Any:
    """The real part."""
    x = tensor(x)
    return op("Real", x) if x._spec.is_complex else +x


@elementwise
def imag(x: Any) -> Any:
    """The imaginary part."""
    x = tensor(x)
    return op("Imag" if x._spec.is_complex else "ZerosLike", x)


@elementwise
def conj(x: Any) -> Any:
    """The complex conjugate."""
    return +conjugated(tensor(x))


@elementwise
def angle(x: Any) -> Any:
    """The angle from the positive real axis, in radians from -pi to pi."""
    return op("Angle", x)
