"""The tapes of one scope, by id."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from tapewire.executor.overhead import Footprint
from tapewire.executor.runtime.buffers import Ledger
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.functions.interpreter.names import Names, Refused
from tapewire.gradients.registry import ENTRY_BYTES
from tapewire.gradients.tape import GradientTape, sweep
from tapewire.wire.commands import check_id
from tapewire.wire.errors import FailedPreconditionError, NotFoundError, shown, suggestion

_FIRST_SWEEP_BYTES = 4 << 20
_serial = itertools.count(1)


class Tapes:
    """An interpreter's tapes. It tells the dispatcher which of them record, and counts what they keep as memory."""

    def __init__(
        self, names: Names, dispatcher: Dispatcher, ledger: Ledger | None, captured: Callable[[], Iterable[int]]
    ) -> None:
        """`captured` gives the keys of tensors that functions can still use, with or without a name."""
        self.by_id: dict[str, GradientTape] = {}
        self.recording: list[GradientTape] = []
        # Dead entries are swept out whenever the tapes' weight has doubled, so recording itself counts nothing.
        self.sweep_at = _FIRST_SWEEP_BYTES
        # Whether the last sweep found them past a memory limit. Each op must then `require_room`.
        self.overdrawn = False
        self._names = names
        self._dispatcher = dispatcher
        self._ledger = ledger
        self._captured = captured
        self._charged = 0
        self._unswept: Footprint | None = None

    def start(
        self, name: str | None, watched: Iterable[Handle], persistent: bool, watches_variables: bool = True
    ) -> str:
        if name is None:
            name = next(f"_{n}" for n in _serial if f"_{n}" not in self.by_id)
        tape = GradientTape(persistent, watches_variables)
        for handle in watched:
            tape.watch(handle)
        if check_id(name, "tape id") in self.by_id:
            self.drop(name)
        self.by_id[name] = tape
        self.refresh()
        return name

    def forget_spent(self, limit: int) -> None:
        """A spent tape stays only to explain a second use, so it gives way to a new one."""
        if len(self.by_id) >= limit:
            self.by_id = {name: tape for name, tape in self.by_id.items() if not tape.spent}

    def find(self, name: str) -> GradientTape:
        if name not in self.by_id:
            raise NotFoundError(f"there is no tape {shown(name)}{suggestion(name, self.by_id)}")
        return self.by_id[name]

    def usable(self, name: str) -> GradientTape:
        tape = self.find(name)
        if tape.spent:
            raise FailedPreconditionError(
                f"the tape {name!r} has given its gradient; create it with persistent: true to ask more than once."
            )
        return tape

    def set_paused(self, name: str, paused: bool) -> None:
        self.usable(name).paused = paused
        self.refresh()

    def spend(self, name: str) -> None:
        self.find(name).close()
        self.refresh()

    def drop(self, name: str) -> None:
        self.find(name).close()
        del self.by_id[name]
        self.refresh()

    def clear(self) -> None:
        for name in list(self.by_id):
            self.drop(name)

    @contextmanager
    def differentiating(self, tape: GradientTape, record: bool) -> Iterator[None]:
        """Pauses a tape during its own backward pass, unless it is persistent and is asked to `record` that."""
        was_paused = tape.paused
        tape.paused |= not (record and tape.persistent)
        self.refresh()
        try:
            yield
        finally:
            tape.paused = was_paused
            self.refresh()

    def refresh(self) -> None:
        self.recording = [tape for tape in self.by_id.values() if not tape.paused and not tape.spent]
        self._dispatcher.recorders = self.recording
        self._charge()

    def sweep_is_due(self) -> bool:
        weight = 0
        for tape in self.recording:  # quicker than `sum`, and this is asked after every command
            weight += tape.weight
        return weight > self.sweep_at

    def sweep(self) -> None:
        tapes = [tape for tape in self.by_id.values() if not tape.spent]
        tables = [self._names.by_id, self._names.parent.by_id if self._names.parent else {}]
        if tapes:
            named = (x.key for table in tables for x in table.values() if not isinstance(x, Refused))
            sweep(tapes, itertools.chain(named, self._captured()))
        # Counting the names as weight keeps the sweeps' cost in proportion to the recording.
        floor = _FIRST_SWEEP_BYTES + ENTRY_BYTES * sum(map(len, tables))
        self._charge()
        # They are counted only here, so they may not grow far beyond the room that is left before the next sweep.
        room = max(self._ledger.room(), floor) if self._ledger else sys.maxsize
        weight = sum(tape.weight for tape in tapes)
        self.sweep_at = max(floor, weight + min(weight, room + weight - sum(tape.small_bytes for tape in tapes)))

    def require_room(self) -> None:
        self.sweep()
        if self.overdrawn and self._ledger is not None:
            self._ledger.require("recording on a tape", ENTRY_BYTES)

    def count_unswept(self) -> None:
        """Call it after a request. Tapes that are too light for a sweep add up, over many scopes."""
        weight = sum([tape.weight - tape.small_bytes for tape in self.by_id.values()])
        self._unswept = Footprint(min(weight, _FIRST_SWEEP_BYTES)) if weight > 0 else None

    def _charge(self) -> None:
        charge = sum([tape.small_bytes for tape in self.by_id.values()])
        if self._ledger is not None and charge != self._charged:
            self._ledger.promise(charge - self._charged)
            self._charged = charge
        self.overdrawn = charge > _FIRST_SWEEP_BYTES and bool(
            self.recording and self._ledger and self._ledger.room() <= 0
        )
        if all(tape.spent for tape in self.by_id.values()):
            self.sweep_at, self._unswept = _FIRST_SWEEP_BYTES, None
