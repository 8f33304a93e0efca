"""NumPy's .npy format, read without trusting its header."""

import io
import math
import warnings
from collections.abc import Iterator

import numpy as np
from numpy.lib import format as npy_format

from tapewire.wire.dtypes import DTYPES, INT64, Array, DType, checked_shape
from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError
from tapewire.wire.json.encoding import byte_chunks
from tapewire.wire.json.literals import convert, read_bytes

MEDIA_TYPE = "application/x-npy"
_MAX_HEADER_BYTES = 16_384


def is_npy(data: memoryview) -> bool:
    return bytes(data[:6]) == npy_format.MAGIC_PREFIX


class NpyFile:
    """Making one checks the header, which is quick. `array` may convert every value, and suits a thread."""

    def __init__(self, data: memoryview, dtype: DType | None, memory_limit: int) -> None:
        shape, self._by_columns, stored, offset = _read_header(data)
        if stored.kind not in "biufc" or stored.itemsize > (16 if stored.kind == "c" else 8):
            raise InvalidArgumentError(f"the .npy file holds {stored}, but a tensor is one of {', '.join(DTYPES)}.")
        self._shape, self._stored, self._body = checked_shape(shape), stored, data[offset:]
        size = math.prod(shape)
        if len(self._body) != size * stored.itemsize:
            raise InvalidArgumentError(
                f"the .npy header promises {size * stored.itemsize} bytes of {stored} with shape {list(shape)}, "
                f"but {len(self._body)} follow it."
            )
        # The wider unsigned integers are no dtypes here, but their values usually fit int64.
        self._dtype = dtype or DTYPES.get(stored.name, INT64)
        if (needed := size * self._dtype.itemsize) > memory_limit:
            raise ResourceExhaustedError(
                f"the tensor needs {needed} bytes, but the memory limit (--memory-limit, or the context's "
                f"memory_limit_bytes) is {memory_limit}."
            )

    def array(self) -> Array:
        """It shares the file's memory unless its order, endianness or dtype must change."""
        array = read_bytes(self._body, self._stored.newbyteorder("="), self._shape, "F" if self._by_columns else "C")
        if self._stored.str.startswith(">"):
            # A cast, unlike `byteswap`, lets go of the GIL.
            array = array.view(self._stored).astype(array.dtype)
        return convert(array if array.flags.aligned else array.copy(), self._dtype)


def _read_header(data: memoryview) -> tuple[tuple[int, ...], bool, DType, int]:
    if bytes(data[:4]) == b"PK\3\4":
        raise InvalidArgumentError("the body is a zip archive such as .npz; send one array, saved with numpy.save.")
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
