"""Binary frames: JSON beside raw tensor data, which the stream routes exchange.

A frame is a little-endian u32 count, a u64 length for each part, then the parts, each padded to start at a
multiple of 16 bytes. A request's parts are an Envelope, a batch, and the data that its `tensor` commands
name by `part`, counting from 0. A reply's are an Answer and the data that it names in the same way.
"""

import struct
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np

from tapewire.wire.commands import Body
from tapewire.wire.dtypes import DTYPES, NAMES, Array
from tapewire.wire.errors import InvalidArgumentError
from tapewire.wire.json.parsing import parse
from tapewire.wire.replies import Fetched, Progress

MEDIA_TYPE = "application/x-tapewire-frame"
Bytes: TypeAlias = bytes | memoryview

# Below this, a copy is quicker than a view.
_COPIED_BYTES = 16 << 10
_TINY_BYTES = 1 << 10
_LITTLE_ENDIAN = {name: dtype.newbyteorder("<") for name, dtype in DTYPES.items()}
_PADDING = [bytes(-length % 16) for length in range(16)]


class Envelope(Body):
    """A stream's frames run once each, in the order of `seq`, however they arrive and however often.

    A sender has the answers to all frames before `ack`, so the service may forget them. An envelope alone, with
    `progress` or `stop`, is about frame `seq`, and is answered at once with that frame's progress. So every message
    has one answer, which a cluster's front end counts on, and reports cannot pile up for a slow reader.
    """

    stream: Annotated[str, msgspec.Meta(max_length=128)]
    seq: Annotated[int, msgspec.Meta(ge=0)]
    ack: Annotated[int, msgspec.Meta(ge=0)] = 0
    timeout_s: Annotated[float, msgspec.Meta(ge=0)] | None = None
    progress: bool = False
    # Ends the wait for the frame's results, as its `timeout_s` would.
    stop: bool = False


class Answer(msgspec.Struct, omit_defaults=True):
    """The results of a frame's commands that wait, or the first problem among them."""

    seq: int
    results: list[Any] = msgspec.field(default_factory=list)
    problem: dict[str, Any] | None = None
    # Only for an envelope that asked: the latest report of each fit or sampler, by its command's index.
    progress: dict[int, Progress] | None = None


def pieces(parts: Sequence[Bytes]) -> list[Bytes]:
    """A frame, not yet joined."""
    head = struct.pack(f"<I{len(parts)}Q", len(parts), *map(len, parts))
    found: list[Bytes] = []
    previous: Bytes = head
    for part in parts:
        found += (previous, _PADDING[len(previous) % 16])
        previous = part
    return [*found, previous]


def pack(parts: Sequence[Bytes]) -> bytes:
    return b"".join(pieces(parts))


def unpack(frame: Bytes) -> list[memoryview]:
    view, parts = memoryview(frame), []
    try:
        (count,) = struct.unpack_from("<I", frame)
        end = 4 + 8 * count
        lengths = struct.unpack_from(f"<{count}Q", frame, 4) if end <= len(frame) else ()
    except struct.error:
        raise InvalidArgumentError("the frame is too short to hold its count of parts.") from None
    for length in lengths:
        start = end + -end % 16
        end = start + length
        parts.append(view[start:end])
    if end != len(frame):
        raise InvalidArgumentError(f"the frame's header promises {end} bytes, but {len(frame)} came.")
    return parts


_envelopes = msgspec.json.Decoder(Envelope)


def read_envelope(part: Bytes) -> Envelope:
    try:
        return _envelopes.decode(part)
    except ValueError:  # the general parser forgives more, and explains better
        return parse(bytes(part), Envelope)


def array_bytes(array: Array) -> Bytes:
    if array.nbytes < _COPIED_BYTES and sys.byteorder == "little":
        return array.tobytes()
    little = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return little.reshape(-1).view(np.uint8).data


def pack_answer(answer: Answer, claim: Callable[[int], None] = lambda nbytes: None) -> bytes:
    """`claim` is told the size of each array that is not tiny before it is copied, and may refuse it."""
    parts: list[Bytes] = [b""]

    def as_part(item: Any) -> dict[str, Any]:
        array = item.array if type(item) is Fetched else item
        if array.nbytes > _TINY_BYTES:
            claim(array.nbytes)
        parts.append(array_bytes(array))
        described = {"dtype": NAMES[array.dtype], "shape": array.shape, "part": len(parts) - 2}
        return {"id": item.info.id, **described} if type(item) is Fetched else described

    parts[0] = msgspec.json.encode(answer, enc_hook=as_part)
    return pack(parts)


_answers = msgspec.json.Decoder(Answer)


def unpack_answer(frame: Bytes) -> Answer:
    """With an array in place of each reference to a part."""
    head, *parts = unpack(frame) or [memoryview(b"")]
    answer = _answers.decode(head)
    if parts:
        answer.results = [_restored(result, parts) for result in answer.results]
    return answer


def _restored(node: Any, parts: Sequence[memoryview]) -> Any:
    if type(node) is not dict:
        return [_restored(item, parts) for item in node] if type(node) is list else node
    if type(node.get("part")) is int:
        return np.ndarray(node["shape"], _LITTLE_ENDIAN[node["dtype"]], parts[node["part"]]).astype(node["dtype"])
    return {key: _restored(item, parts) for key, item in node.items()}
