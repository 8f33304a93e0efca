"""Ops that put complex numbers together and take them apart. Those of one input read a real one as complex."""

import functools
from typing import Any

import numpy as np

from tapewire.executor.ops.math.elementwise import elementwise, elementwise_op
from tapewire.executor.ops.shapes import broadcast
from tapewire.executor.ops.spec import Spec, spec
from tapewire.wire.dtypes import Array, DType, complex_dtype, real_dtype


def part_dtype(dtype: DType) -> DType:
    """float32 or float64, of which complex numbers are made."""
    return real_dtype(complex_dtype(dtype))


def _infer_complex(real: Spec, imag: Spec) -> Spec:
    return spec(complex_dtype(real.dtype), broadcast(real.shape, imag.shape))


@elementwise_op("Complex", "real imag", infer=_infer_complex, dtypes=part_dtype)
def joined(real: Array, imag: Array, out: Array | None = None) -> Array:
    """real + i * imag, with each part exactly as it is given."""
    if out is None:
        out = np.empty(np.broadcast(real, imag).shape, complex_dtype(real.dtype))
    out.real, out.imag = real, imag
    return out


def _angle(x: Array, out: Array | None = None) -> Any:
    return np.arctan2(x.imag, x.real, out=out)


_of_complex = functools.partial(elementwise, inputs="x", dtypes=complex_dtype)
_to_real = functools.partial(_of_complex, infer=lambda x: x.with_dtype(real_dtype(x.dtype)))

# They copy, as a view would keep a buffer that may be written over.
_to_real("Real", "The real part.", kernel=lambda x, out=None: np.positive(x.real, out=out))
_to_real("Imag", "The imaginary part.", kernel=lambda x, out=None: np.positive(x.imag, out=out))
_to_real("Angle", "The angle from the positive real axis, from -pi to pi.", kernel=_angle, nanoseconds=2)
_to_real("ComplexAbs", "The absolute value. Its slope at 0 is 0.", kernel=np.absolute)
_of_complex("Conj", "The complex conjugate.", kernel=np.conjugate)
_of_complex(
    "_ComplexSign", "x / |x|, and 0 at 0. Unlike a real number's sign, it has a slope.", kernel=np.sign, nanoseconds=2
)
