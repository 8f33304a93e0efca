"""Takes the large tensors' data out of an ONNX file, and measures the rest, before protobuf parses any of it.

The parser cannot pause, copies all data, and makes a hundred bytes of a two-byte message. So it gets only a graph
that is known to be within the limits.
"""

import functools
import re
from typing import Any, NamedTuple

from onnx import ModelProto, StringStringEntryProto, TensorProto

from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError
from tapewire.wire.limits import FIXED
from tapewire.wire.pauses import pause

# Protobuf's wire types: the sizes of the fixed ones, and the two others.
_FIXED_SIZES, _VARINT, _DELIMITED = {1: 8, 5: 4}, 0, 2
_MOST_DEPTH = 96
MOST_INLINE_BYTES = 4096
_TENSOR = TensorProto.DESCRIPTOR
_DATA_FIELDS = {_TENSOR.fields_by_name[name].number: name for name in ("raw_data", "float_data", "double_data")}
_EXTERNAL_DATA = _TENSOR.fields_by_name["external_data"].number
# What the parser makes of a message, of any other field, and of each number in a list.
_MESSAGE_BYTES, _FIELD_BYTES, _NUMBER_BYTES = 320, 32, 32
# Each byte of a varint but its last is one of these.
_CONTINUING = bytes(range(128, 256))


class Payload(NamedTuple):
    """A tensor's little-endian data, still in the file, and the field that held it."""

    field: str
    data: memoryview


class Outline(NamedTuple):
    """A model in which each large tensor is external data, whose location is a position in `payloads`."""

    model: bytes
    payloads: list[Payload]
    # About what it takes once it is parsed.
    nbytes: int


def outline_of(file: memoryview) -> Outline:
    scanner = _Scanner(file, lifts=True)
    model = scanner.model()
    return Outline(model, scanner.payloads, scanner.nbytes + 2 * len(model))


def parsed_bytes(model: bytes) -> int:
    """What an outline's model will take. It may come from an uploaded checkpoint, so the limits hold again."""
    scanner = _Scanner(memoryview(model), lifts=False)
    scanner.model()
    return scanner.nbytes + len(model)


def reference(position: int) -> TensorProto:
    """The fields that make a tensor external, to be merged into one."""
    entry = StringStringEntryProto(key="location", value=str(position))
    return TensorProto(data_location=TensorProto.EXTERNAL, external_data=[entry])


def malformed(why: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"the file is not an ONNX model, or is cut short or damaged: {why}.")


def external_data() -> InvalidArgumentError:
    return InvalidArgumentError(
        "the model keeps tensors as external data, which is refused. Put them in the one file, as "
        "onnx.save(onnx.load(path), other_path) does, or export with external_data=False."
    )


@functools.cache
def _fields_of(descriptor: Any) -> dict[int, Any]:
    """By number: the descriptor of a message, or `str`, `bytes` or `int` (for any number)."""
    return {
        field.number: field.message_type or {field.TYPE_STRING: str, field.TYPE_BYTES: bytes}.get(field.type, int)
        for field in descriptor.fields
    }


@functools.cache
def _run_of(tag: int) -> re.Pattern[bytes]:
    """Matches many fields of one number. A tree ensemble has millions, each with its tag."""
    value = rb"[\x80-\xff]{0,9}[\x00-\x7f]" if tag & 7 == _VARINT else b".{%d}" % _FIXED_SIZES[tag & 7]
    return re.compile(b"(?:%b%b){1,4096}+" % (re.escape(bytes([tag])), value), re.DOTALL)


def _as_varint(number: int) -> bytes:
    digits = [number >> shift & 127 for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(digit | 128 for digit in digits[:-1]), digits[-1]])


class _Scanner:
    """One walk through a file's fields. If it `lifts`, it gathers the `payloads`, and leaves references to them."""

    def __init__(self, data: memoryview, lifts: bool) -> None:
        self.payloads: list[Payload] = []
        self.nbytes = 0
        self._data, self._lifts = data, lifts
        self._fields = self._listed = self._lifted = 0

    def model(self) -> bytes:
        changed = self._message(ModelProto.DESCRIPTOR, 0, len(self._data), 0)
        self._require_room(len(self._data))
        return bytes(self._data) if changed is None else changed

    def _message(self, descriptor: Any, start: int, end: int, depth: int) -> bytes | None:
        """Its new bytes, or None if nothing within it has been lifted."""
        if depth > _MOST_DEPTH:
            raise malformed(f"its messages nest deeper than {_MOST_DEPTH}")
        data, kinds, lifts = self._data, _fields_of(descriptor), self._lifts and descriptor is _TENSOR
        pieces: list[bytes | memoryview] = []
        at = copied = start
        while at < end:
            self._count_field(field := at)
            tag, at = self._varint(at, end)
            if tag & 7 != _DELIMITED:
                at = self._numbers(tag, field, at, end)
                continue
            size, body = self._varint(at, end)
            if (at := body + size) > end:
                raise malformed(f"the field at byte {field} runs past the end of what holds it")
            kind, replacement = kinds.get(tag >> 3, bytes), None
            if lifts and tag >> 3 == _EXTERNAL_DATA:
                raise external_data()
            if lifts and tag >> 3 in _DATA_FIELDS and size > MOST_INLINE_BYTES:
                replacement = reference(len(self.payloads)).SerializeToString()
                self.payloads.append(Payload(_DATA_FIELDS[tag >> 3], data[body:at]))
                self._lifted += size
            elif kind is str:
                self._require_text(body, at)
            elif kind is int:
                self._require_room(at)
                self._count_numbers(max(self._varints(body, at), size // 4))
            elif kind is not bytes:
                self.nbytes += _MESSAGE_BYTES
                if (inner := self._message(kind, body, at, depth + 1)) is not None:
                    replacement = _as_varint(tag) + _as_varint(len(inner)) + inner
            if replacement is not None:
                pieces += data[copied:field], replacement
                copied = at
        if not pieces:
            return None
        self._require_room(end)
        return b"".join([*pieces, data[copied:end]])

    def _count_field(self, at: int) -> None:
        self._fields += 1
        self.nbytes += _FIELD_BYTES
        if not self._fields % 256:
            pause()
            self._require_room(at)
        if self._fields > FIXED.max_onnx_fields:
            raise ResourceExhaustedError(f"the model's fields are past {FIXED.named('max_onnx_fields')}.")

    def _varints(self, start: int, end: int) -> int:
        return len(bytes(self._data[start:end]).translate(None, _CONTINUING))

    def _count_numbers(self, count: int) -> None:
        self._listed += count
        self.nbytes += _NUMBER_BYTES * count
        if self._listed > FIXED.max_onnx_listed_numbers:
            raise ResourceExhaustedError(f"the model's lists are past {FIXED.named('max_onnx_listed_numbers')}.")

    def _require_room(self, read: int) -> None:
        if read - self._lifted > FIXED.max_onnx_graph_bytes:
            raise ResourceExhaustedError(
                f"the model, less the raw data of its tensors, is past {FIXED.named('max_onnx_graph_bytes')}."
            )

    def _varint(self, at: int, end: int) -> tuple[int, int]:
        """Its value, and where it ends."""
        if at < end and (value := self._data[at]) < 128:
            return value, at + 1
        value = 0
        for count, byte in enumerate(self._data[at : min(at + 10, end)]):
            value |= (byte & 127) << 7 * count
            if byte < 128:
                return value, at + count + 1
        raise malformed(f"the number at byte {at} has no end")

    def _numbers(self, tag: int, field: int, at: int, end: int) -> int:
        """Where this field ends, with any of the same number that follow it."""
        if tag < 8 or (tag & 7 != _VARINT and tag & 7 not in _FIXED_SIZES):
            raise malformed(f"byte {field} starts no field")
        if tag < 128 and (run := _run_of(tag).match(self._data, field, end)):
            size = _FIXED_SIZES.get(tag & 7)
            self._count_numbers((run.end() - field) // (1 + size) if size else self._varints(field, run.end()) // 2)
            return run.end()
        at = self._varint(at, end)[1] if tag & 7 == _VARINT else at + _FIXED_SIZES[tag & 7]
        if at > end:
            raise malformed(f"the number at byte {field} has no end")
        return at

    def _require_text(self, start: int, end: int) -> None:
        """The parser would give bytes for such a string."""
        if end - start > MOST_INLINE_BYTES:
            self._require_room(end)
        try:
            str(self._data[start:end], "utf-8")
        except UnicodeDecodeError:
            raise malformed(f"the text at byte {start} is not UTF-8") from None
