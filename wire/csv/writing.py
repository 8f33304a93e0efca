"""Writes a tensor as CSV, in chunks small enough that none holds the GIL for long."""

from collections.abc import Iterator

import msgspec
import numpy as np

from tapewire.wire.dtypes import BOOL, Array
from tapewire.wire.errors import InvalidArgumentError

MEDIA_TYPE = "text/csv"
_CHUNK_ELEMENTS = 8192


def csv_chunks(array: Array) -> Iterator[bytes]:
    """A vector is one column. Refuses now, before a reply has begun, what has no rows and columns."""
    if array.dtype.kind == "c":
        raise InvalidArgumentError(
            f"CSV holds real numbers, but the tensor is {array.dtype}; read its Real and its Imag, or accept "
            "application/x-npy or JSON."
        )
    if array.ndim > 2:
        raise InvalidArgumentError(
            f"CSV holds rank 2 at most, but the tensor has the shape {list(array.shape)}; "
            "Reshape it, or accept application/x-npy."
        )
    return _chunks(array if array.ndim == 2 else np.reshape(array, (-1, 1))) if array.size else iter(())


def _chunks(matrix: Array) -> Iterator[bytes]:
    height, width = matrix.shape
    step = max(_CHUNK_ELEMENTS // width, 1)
    for top in range(0, height, step):
        for left in range(0, width, _CHUNK_ELEMENTS):
            part = matrix[top : top + step, left : left + _CHUNK_ELEMENTS]
            yield _text(part) + (b"\n" if left + _CHUNK_ELEMENTS >= width else b",")


def _text(part: Array) -> bytes:
    text = msgspec.json.encode((part.view(np.uint8) if part.dtype == BOOL else part).tolist())
    if b"null" in text:  # msgspec's spelling of every non-finite number
        spelled = part.astype(object)
        spelled[np.isnan(part)], spelled[part == np.inf], spelled[part == -np.inf] = "NaN", "Inf", "-Inf"
        text = msgspec.json.encode(spelled.tolist()).replace(b'"', b"")
    return text[2:-2].replace(b"],[", b"\n")
