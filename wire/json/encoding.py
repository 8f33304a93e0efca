"""Writes replies as JSON, in chunks small enough that none holds the GIL for long."""

import base64
import math
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from tapewire.wire.dtypes import NAMES, Array
from tapewire.wire.replies import Fetched, Results

_CHUNK_ELEMENTS = 16_384
_CHUNK_RESULTS = 512
_CHUNK_BYTES = 3 << 18  # a multiple of 3 and 16, so base64 chunks join without padding
# JSON escapes a NUL inside a string, so a bare one can only be this marker.
_GAP = msgspec.Raw(b"\0")


class JsonWriter:
    """Encodes one reply. Small arrays are written at once, and large ones as `chunks` is read."""

    def __init__(self, use_base64: bool = False, infinity: str = "Infinity") -> None:
        self._use_base64 = use_base64
        self._infinity = infinity
        self._room = _CHUNK_ELEMENTS
        self._deferred: list[Iterator[bytes]] = []

    def encode(self, reply: object) -> bytes | Iterator[bytes]:
        if type(reply) is Results and len(reply.results) > _CHUNK_RESULTS:
            reply = {"results": self._defer(reply.results)}
        elif type(reply) is dict and len(reply.get("results") or ()) > _CHUNK_RESULTS:  # a batch's problem
            reply = reply | {"results": self._defer(reply["results"])}
        text = msgspec.json.encode(reply, enc_hook=self._encode_data)
        return self._fill_gaps(text) if self._deferred else text

    def _defer(self, results: list[Any]) -> msgspec.Raw:
        self._deferred.append(self._result_chunks(results))
        return _GAP

    def _result_chunks(self, results: list[Any]) -> Iterator[bytes]:
        for start in range(0, len(results), _CHUNK_RESULTS):
            writer = JsonWriter(self._use_base64, self._infinity)
            text = msgspec.json.encode(results[start : start + _CHUNK_RESULTS], enc_hook=writer._encode_data)
            yield from writer._fill_gaps((b"," if start else b"[") + text[1:-1])
        yield b"]"

    def _fill_gaps(self, text: bytes) -> Iterator[bytes]:
        first, *pieces = text.split(b"\0")
        yield first
        for chunks, piece in zip(self._deferred, pieces, strict=True):
            yield from chunks
            yield piece

    def _encode_data(self, item: Any) -> Any:
        array = item.array if type(item) is Fetched else item
        if self._use_base64:
            fields = {"dtype": NAMES[array.dtype], "shape": array.shape, "base64": self._data(array)}
        elif array.dtype.kind == "c":
            fields = {"value": self._data(array.real), "imag": self._data(array.imag)}
        elif type(item) is Fetched:
            fields = {"value": self._data(array)}
        else:
            return self._data(array)
        if type(item) is Fetched:
            return {"id": item.info.id, "dtype": item.info.dtype, "shape": item.info.shape, **fields}
        return fields

    def _data(self, array: Array) -> Any:
        entries = array.size or _entries(array)
        if entries <= self._room:
            self._room -= entries
            return b"".join(byte_chunks(array)) if self._use_base64 else self._lists(array)
        self._deferred.append(_base64_chunks(array) if self._use_base64 else self._list_chunks(array))
        return _GAP

    def _lists(self, array: Array) -> msgspec.Raw:
        text = msgspec.json.encode(array.tolist())
        if b"null" in text:  # msgspec's spelling of every non-finite number
            spelled = np.array(array, dtype=object)
            spelled[np.isnan(array)] = "NaN"
            spelled[array == math.inf] = self._infinity
            spelled[array == -math.inf] = "-" + self._infinity
            text = msgspec.json.encode(spelled.tolist())
        return msgspec.Raw(text)

    def _list_chunks(self, array: Array) -> Iterator[bytes]:
        if _entries(array) <= _CHUNK_ELEMENTS:
            yield bytes(self._lists(array))
            return
        rows = _CHUNK_ELEMENTS // _entries(array[0])
        for start in range(0, len(array), rows or 1):
            opening = b"," if start else b"["
            if rows:
                yield opening + bytes(self._lists(array[start : start + rows]))[1:-1]
            else:
                yield opening
                yield from self._list_chunks(array[start])
        yield b"]"


def _entries(array: Array) -> int:
    """What writing costs: an empty array can still be a great many empty lists."""
    return math.prod(array.shape[: array.shape.index(0)] if array.size == 0 else array.shape)


def byte_chunks(array: Array, chunk_bytes: int = _CHUNK_BYTES) -> Iterator[memoryview]:
    """The array's little-endian bytes in C order: views if it is contiguous, else bounded copies."""
    array = np.asarray(array)
    little = array.dtype.newbyteorder("<")
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    step = chunk_bytes // array.itemsize
    for start in range(0, array.size, step):
        yield flat[start : start + step].astype(little, copy=False).view(np.uint8).data


def _base64_chunks(array: Array) -> Iterator[bytes]:
    yield b'"'
    yield from map(base64.b64encode, byte_chunks(array))
    yield b'"'
