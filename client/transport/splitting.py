"""Cuts up a frame that is too large for a proxy."""

from collections.abc import Sequence
from typing import Any

import msgspec

from tapewire.wire.frames import Bytes

# The commands whose results a frame's answer holds. The client puts them last.
_WAITING = ("read", "sync", "cancel", "check", "fit", "minimize", "sample")


class _Batch(msgspec.Struct):
    commands: list[msgspec.Raw]


class _Command(msgspec.Struct):
    """As much of a command as cutting needs. The rest keeps its text, and so its numbers."""

    do: str
    part: int | None = None


class Splitter:
    """A frame's batch and data, from which it makes the batches and data of smaller frames."""

    def __init__(self, parts: Sequence[Bytes]) -> None:
        batch, *self._data = parts
        self._texts = msgspec.json.decode(batch, type=_Batch).commands
        self._commands = [msgspec.json.decode(text, type=_Command) for text in self._texts]
        self._work = [i for i, command in enumerate(self._commands) if command.do not in ("lane", *_WAITING)]
        self._waits = any(command.do in _WAITING for command in self._commands)

    def is_one_upload(self) -> bool:
        return len(self._work) == 1 and bool(self._data)

    def is_divisible(self) -> bool:
        return len(self._work) + self._waits > 1

    def without_data(self, missing_part: int) -> list[Bytes]:
        """Its one upload names a part that is not there, so the service refuses it, and all that depends on it."""
        texts = [_with_part(x, missing_part) if i in self._work else x for i, x in enumerate(self._texts)]
        return [msgspec.json.encode({"commands": texts})]

    def split(self) -> tuple[list[list[Bytes]], list[Bytes]]:
        """The work, cut on both sides of the command that holds its middle byte; and the commands that wait."""
        sizes = {i: self._size(i) for i in self._work}
        left = sum(sizes.values()) / 2
        middle = next(i for i in self._work if (left := left - sizes[i]) <= 0)
        end = self._work[-1] + 1
        spans = (range(middle), range(middle, middle + 1), range(middle + 1, end))
        pieces = [self._parts(span) for span in spans if any(i in sizes for i in span)]
        return pieces, self._parts(range(end, len(self._texts)))

    def _size(self, index: int) -> int:
        part = self._commands[index].part
        return len(self._texts[index]) + (0 if part is None else len(self._data[part]))

    def _parts(self, span: range) -> list[Bytes]:
        # Each frame starts in the default lane.
        texts: list[Any] = [self._texts[i] for i in range(span.start) if self._commands[i].do == "lane"][-1:]
        data: list[Bytes] = []
        for i in span:
            if (part := self._commands[i].part) is None:
                texts.append(self._texts[i])
            else:
                texts.append(_with_part(self._texts[i], len(data)))
                data.append(self._data[part])
        return [msgspec.json.encode({"commands": texts}), *data]


def _with_part(upload: msgspec.Raw, part: int) -> Any:
    return msgspec.json.decode(upload) | {"part": part}
