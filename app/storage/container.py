"""The safetensors layout: a length, a JSON header, then each tensor's bytes.

The `safetensors` package (0.8) cannot do this for a service. Its readers hold the GIL while they copy a tensor, need a
path or `bytes`, and give NumPy neither bfloat16 nor float8. Its `save` holds the GIL and two more copies, and its
`save_file` cannot stream to a socket or a URL, or take a view. Nor can it check a header without a path or
the whole file as `bytes`. The tests check this file against it.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, NamedTuple, Protocol

import msgspec
import numpy as np

from tapewire.wire.dtypes import (
    BOOL,
    COMPLEX128,
    DTYPES,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    DType,
    Shape,
    checked_shape,
)
from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError, TapewireError, shown
from tapewire.wire.json.literals import convert
from tapewire.wire.limits import FIXED

METADATA = "__metadata__"
_READ_BYTES = 8 << 20

_CODES = {dtype: f"{dtype.kind.upper()}{dtype.itemsize * 8}" for dtype in DTYPES.values()} | {BOOL: "BOOL"}
# The format has no code for it, so it is written as F64, with a last axis for the two parts.
del _CODES[COMPLEX128]


def _from_e4m3(bits: Array) -> Array:
    # In a float16's fields the exponent's bias is 8 too high.
    wide = bits.astype(np.uint16)
    values = ((wide & 0x80) << 8 | (wide & 0x7F) << 7).view(FLOAT16) * np.float16(256)
    return np.where(wide & 0x7F == 0x7F, np.float16("nan"), values)


class _Encoding(NamedTuple):
    stored: DType
    dtype: DType
    widen: Callable[[Array], Array]


# What is no dtype here is read into one that holds its values exactly.
_ENCODINGS = {code: _Encoding(dtype.newbyteorder("<"), dtype, np.asarray) for dtype, code in _CODES.items()} | {
    "BF16": _Encoding(np.dtype("<u2"), FLOAT32, lambda bits: (bits.astype(np.uint32) << 16).view(FLOAT32)),
    "F8_E5M2": _Encoding(np.dtype("u1"), FLOAT16, lambda bits: (bits.astype(np.uint16) << 8).view(FLOAT16)),
    "F8_E4M3": _Encoding(np.dtype("u1"), FLOAT16, _from_e4m3),
    **{f"U{8 * n}": _Encoding(np.dtype(f"<u{n}"), INT64, lambda values: convert(values, INT64)) for n in (2, 4, 8)},
}


class Source(Protocol):
    def readinto(self, block: memoryview, /) -> int | None: ...


class MemorySource:
    """Unlike `io.BytesIO`, it does not copy the whole file first, and lets go of the GIL."""

    def __init__(self, data: memoryview) -> None:
        self._rest = np.frombuffer(data, np.uint8)

    def readinto(self, block: memoryview, /) -> int:
        taken, self._rest = self._rest[: len(block)], self._rest[len(block) :]
        np.copyto(np.frombuffer(block, np.uint8, len(taken)), taken)
        return len(taken)


_Size = Annotated[int, msgspec.Meta(ge=0)]


class TensorEntry(msgspec.Struct):
    """One tensor, as the header describes it."""

    code: str = msgspec.field(name="dtype")
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]

    @property
    def loaded_bytes(self) -> int:
        return math.prod(self.shape) * _ENCODINGS[self.code].dtype.itemsize


class Header(NamedTuple):
    metadata: dict[str, str]
    # In the order of their data.
    entries: dict[str, TensorEntry]


def write_header(tensors: Iterable[tuple[str, DType, Shape]], metadata: Mapping[str, str]) -> bytes:
    """All that comes before the data, which must follow in the order of `tensors`."""
    fields: dict[str, object] = {METADATA: metadata}
    end = 0
    for key, dtype, shape in tensors:
        start, end = end, end + math.prod(shape) * dtype.itemsize
        stored, shape = (FLOAT64, (*shape, 2)) if dtype == COMPLEX128 else (dtype, shape)
        fields[key] = TensorEntry(_CODES[stored], shape, (start, end))
    text = msgspec.json.encode(fields)
    text += b" " * (-len(text) % 8)
    if len(text) > FIXED.max_checkpoint_header_bytes:
        raise ResourceExhaustedError(
            f"the names and functions take {len(text)} bytes, past a safetensors header's size: "
            f"{FIXED.named('max_checkpoint_header_bytes')}."
        )
    return len(text).to_bytes(8, "little") + text


def read_header(source: Source, size: int) -> Header:
    """Checks every entry against `size`, the bytes that the file really has."""
    length = int.from_bytes(_take(source, 8).tobytes(), "little") if size >= 8 else size
    if length > min(size - 8, FIXED.max_checkpoint_header_bytes):
        raise InvalidArgumentError(f"the file is cut short or not safetensors: its {size} bytes hold no whole header.")
    try:
        fields = msgspec.json.decode(_take(source, length).data, type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(fields.pop(METADATA, b"null"), type=dict[str, str] | None)
        entries = [(key, msgspec.json.decode(text, type=TensorEntry)) for key, text in fields.items()]
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"the file's header is not that of safetensors: {error}.") from None
    entries.sort(key=lambda item: item[1].data_offsets)
    end = 0
    for key, entry in entries:
        try:
            end = _end_of(entry, end)
        except TapewireError as error:
            raise InvalidArgumentError(f"tensor {shown(key)}: {error.detail}") from None
    if end != size - 8 - length:
        raise InvalidArgumentError(f"the file's header promises {end} bytes of data, but {size - 8 - length} follow.")
    return Header(metadata or {}, dict(entries))


def _end_of(entry: TensorEntry, start: int) -> int:
    if entry.code not in _ENCODINGS:
        raise InvalidArgumentError(f"its dtype is {shown(entry.code)}, which is none of {', '.join(_ENCODINGS)}.")
    # The axis of a complex128's parts may be one past the rank that a tensor can have.
    checked_shape(entry.shape[:-1] if entry.shape[-1:] == (2,) else entry.shape)
    end = start + math.prod(entry.shape) * _ENCODINGS[entry.code].stored.itemsize
    if entry.data_offsets != (start, end):
        raise InvalidArgumentError(f"its data should lie at {[start, end]}, not {shown(list(entry.data_offsets))}.")
    return end


def read_data(source: Source, entry: TensorEntry) -> Array:
    """The bytes of the next entry, in a block of their own so that each tensor is freed alone."""
    return _take(source, entry.data_offsets[1] - entry.data_offsets[0])


def as_array(data: Array, entry: TensorEntry) -> Array:
    encoding = _ENCODINGS[entry.code]
    if encoding.dtype == BOOL and data.max(initial=0) > 1:
        raise InvalidArgumentError("bool data holds a byte that is neither 0 nor 1.")
    return np.asarray(encoding.widen(data.view(encoding.stored)), encoding.dtype).reshape(entry.shape)


def from_pairs(array: Array) -> Array:
    """The complex128 that was written as this array. One that cannot stand for any stays as it is."""
    return (
        array.view(COMPLEX128).reshape(array.shape[:-1])
        if (array.dtype, array.shape[-1:]) == (FLOAT64, (2,))
        else array
    )


def _take(source: Source, count: int) -> Array:
    block, filled = np.empty(count, np.uint8), 0
    while filled < count:
        if not (received := source.readinto(block[filled : filled + _READ_BYTES].data)):
            raise InvalidArgumentError("the file is cut short.")
        filled += received
    return block
