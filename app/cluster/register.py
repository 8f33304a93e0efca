"""What the scheduler knows of models: which file of each is current and, where no disk has it, the file itself.

Its calls are `remote`, so each is given the `Directory` first.
"""

import secrets
import time
from pathlib import PurePath
from typing import Any, NamedTuple

from tapewire.app.cluster.calls import remote
from tapewire.wire.errors import ResourceExhaustedError, UnavailableError

# How long an unfinished upload waits for its next piece.
_UPLOAD_S = 60.0
_MAX_STAMPS = 100_000


class Place(NamedTuple):
    service: str
    # None for a model that --model serves.
    tenant: str | None
    name: str


class Held(NamedTuple):
    stamp: str
    size: int


class Register:
    def __init__(self) -> None:
        self.held: dict[Place, Held] = {}
        # By stamp, in pieces so that no call holds the scheduler up; and when each unfinished one last grew.
        self.pieces: dict[str, list[bytes]] = {}
        self.uploads: dict[str, float] = {}
        self.size = 0
        # For files under --data-dir. One has no stamp while a worker changes it, so no copy counts as current.
        self.stamps: dict[Place, str] = {}
        self.changes: set[tuple[Place, str]] = set()

    def drop(self, place: Place) -> None:
        if place in self.held:
            self.discard(self.held.pop(place).stamp)

    def discard(self, stamp: str) -> None:
        self.uploads.pop(stamp, None)
        self.size -= sum(map(len, self.pieces.pop(stamp, ())))

    def serve_only(self, service: str, files: list[str]) -> None:
        names = {PurePath(file).stem for file in files}
        for place in [p for p in self.held if (p.service, p.tenant) == (service, None) and p.name not in names]:
            self.drop(place)

    def lose(self, worker: str) -> None:
        self.changes = {change for change in self.changes if change[1] != worker}

    def tidy(self) -> None:
        for stamp in [stamp for stamp, when in self.uploads.items() if time.monotonic() - when > _UPLOAD_S]:
            self.discard(stamp)


def _register(directory: Any) -> Register:
    register: Register = directory.register
    return register


@remote
async def is_current(directory: Any, place: Place, stamp: str) -> bool:
    register = _register(directory)
    return stamp == (register.held[place].stamp if place in register.held else register.stamps.get(place))


@remote
async def stamp_of(directory: Any, place: Place) -> str:
    """For a file under --data-dir that is about to be read."""
    register = _register(directory)
    if any(changed == place for changed, _ in register.changes):
        return ""
    if len(register.stamps) >= _MAX_STAMPS:
        register.stamps.clear()
    return register.stamps.setdefault(place, secrets.token_hex(16))


@remote
async def note_change(directory: Any, place: Place, worker: str, is_done: bool) -> None:
    register = _register(directory)
    register.stamps.pop(place, None)
    (register.changes.discard if is_done else register.changes.add)((place, worker))


@remote
async def held_for(directory: Any, service: str, tenant: str | None) -> dict[str, Held]:
    return {p.name: held for p, held in _register(directory).held.items() if (p.service, p.tenant) == (service, tenant)}


@remote
async def piece_of(directory: Any, stamp: str, index: int) -> bytes | None:
    """None once the file has been replaced or removed."""
    pieces = _register(directory).pieces.get(stamp)
    return None if pieces is None else pieces[index]


@remote
async def add_piece(directory: Any, place: Place, file: Held, piece: bytes, memory_limit: int) -> None:
    register = _register(directory)
    needed = register.size + len(piece) - (register.held[place].size if place in register.held else 0)
    if needed > memory_limit:
        register.discard(file.stamp)
        raise ResourceExhaustedError(
            f"the model's file has {file.size} bytes, and would take the files that the scheduler keeps past "
            f"--memory-limit, which is {memory_limit}; delete a model, or start the service with --data-dir."
        )
    register.pieces.setdefault(file.stamp, []).append(piece)
    register.uploads[file.stamp] = time.monotonic()
    register.size += len(piece)


@remote
async def put_in_place(directory: Any, place: Place, file: Held) -> None:
    register = _register(directory)
    if sum(map(len, register.pieces.get(file.stamp, ()))) != file.size:
        raise UnavailableError("the scheduler lost part of the model's file, and nothing changed; try again.")
    del register.uploads[file.stamp]
    register.drop(place)
    register.held[place] = file


@remote
async def remove(directory: Any, place: Place) -> bool:
    register = _register(directory)
    was_there = place in register.held
    register.drop(place)
    return was_there
