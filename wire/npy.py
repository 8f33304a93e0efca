"""NumPy's .npy format, read without trusting its header."""

import io
import math
import warnings
from collections.abc import Iterator

import numpy as np
from numpy.lib import format as npy_format

from tapewire.wire.dtypes import DTYPES, INT64, Array, DType, checked_shape
from tapewire.wire.encoding import byte_chunks
from tapewire.wire.errors import InvalidArgumentError
from tapewire.wire.literals import convert, read_bytes

MEDIA_TYPE = "application/x-npy"
_MAX_HEADER_BYTES = 16_384


def read_npy(data: memoryview, dtype: DType | None = None) -> Array:
    """The array in a file. It shares `data` unless its order, endianness or dtype must change."""
    shape, by_columns, stored, offset = _read_header(data)
    if stored.kind not in "biuf" or stored.itemsize > 8:
        raise InvalidArgumentError(f"the .npy file holds {stored}, but a tensor is one of {', '.join(DTYPES)}.")
    shape = checked_shape(shape)
    needed, body = math.prod(shape) * stored.itemsize, data[offset:]
    if len(body) != needed:
        raise InvalidArgumentError(
            f"the .npy header promises {needed} bytes of {stored} with shape {list(shape)}, but {len(body)} follow it."
        )
    native = stored.newbyteorder("=")
    array = read_bytes(body, native, shape, "F" if by_columns else "C")
    if stored.str.startswith(">"):
        array = array.byteswap()
    if not array.flags.aligned:
        array = array.copy()
    # The wider unsigned integers are no dtypes here, but their values usually fit int64.
    return convert(array, dtype or DTYPES.get(native.name, INT64))


def _read_header(data: memoryview) -> tuple[tuple[int, ...], bool, DType, int]:
    head = io.BytesIO(data[:_MAX_HEADER_BYTES])
    try:
        with warnings.catch_warnings(action="ignore"):
            version = npy_format.read_magic(head)
            if version not in ((1, 0), (2, 0), (3, 0)):
                raise ValueError(f"unknown version {version}")
            read = npy_format.read_array_header_1_0 if version == (1, 0) else npy_format.read_array_header_2_0
            shape, by_columns, stored = read(head)
    except Exception as error:  # NumPy's header parser lets many kinds through
        raise InvalidArgumentError(f"the body is not a .npy file: {str(error)[:200]}.") from None
    return tuple(map(int, shape)), by_columns, stored, head.tell()


def npy_header(array: Array) -> bytes:
    header = io.BytesIO()
    fields = {"descr": array.dtype.newbyteorder("<").str, "fortran_order": False, "shape": array.shape}
    npy_format.write_array_header_1_0(header, fields)
    return header.getvalue()


def npy_chunks(array: Array) -> Iterator[bytes | memoryview]:
    yield npy_header(array)
    yield from byte_chunks(np.asarray(array))
