"""Counts the memory that is no tensor's: syntax trees, graphs, plans, and answers that are kept for retries.

Whatever grows with a caller's input has a `Footprint`. Whatever could be made again lives in a `Cache`, and gives way
when memory is short. The count is the whole process's, as its memory is.
"""

import gc
import math
import time
import weakref
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from tapewire.executor.resident import give_back_freed
from tapewire.wire.errors import ResourceExhaustedError
from tapewire.wire.limits import FIXED

# More is freed than is needed, so that the caches are not sorted again for each next step of a trace.
_MARGIN_BYTES = 8 << 20
_MEASURED_EVERY_BYTES = 2 << 20
_IDLE_S = 60.0
_BETWEEN_COLLECTIONS_S = 5.0


class Forgetful(Protocol):
    def forget(self) -> None:
        """Empties its caches, and so breaks their cycles. It stays usable."""


class Account(Protocol):
    limit: int
    promised: int

    def borrowed(self, what: str, nbytes: int) -> AbstractContextManager[None]: ...
    def is_process_full(self) -> bool: ...


K = TypeVar("K", bound=Hashable)
V = TypeVar("V", bound=Forgetful)


class Overhead:
    """The sum of all footprints. What is past `FIXED.uncounted_overhead_bytes` counts against the memory limit."""

    def __init__(self) -> None:
        self.nbytes = 0
        # The largest `excess` so far.
        self.peak = 0
        # Only a process that is the service's own counts it. In an embedded one, much of it is the client's.
        self.is_counted = False
        self.pool: Account | None = None
        self.caches: weakref.WeakValueDictionary[int, Cache[Any, Any]] = weakref.WeakValueDictionary()
        # These hold answers, which cannot be made again, and so go last.
        self.keepers: weakref.WeakValueDictionary[int, Forgetful] = weakref.WeakValueDictionary()
        self._collected = -math.inf
        # The most that there has been since the last collection.
        self.recent_peak = 0
        # How much there was when the process was last found to have room.
        self._measured = 0

    @property
    def excess(self) -> int:
        return max(self.nbytes - FIXED.uncounted_overhead_bytes, 0) if self.is_counted else 0

    def shortfall(self, nbytes: int = 0) -> int:
        """How much of it must go for the pool to promise `nbytes` more."""
        return min(self.excess, self.pool.promised + nbytes + self.excess - self.pool.limit) if self.pool else 0

    def would_be_short(self, nbytes: int) -> bool:
        """Whether `nbytes` more of it would be past the memory limit."""
        excess = self.nbytes + nbytes - FIXED.uncounted_overhead_bytes
        return self.is_counted and self.pool is not None and excess > max(self.pool.limit - self.pool.promised, 0)

    def if_spare(self, nbytes: int) -> AbstractContextManager[None]:
        """Counts what some work takes for a while, or refuses it if that would be short."""
        if self.would_be_short(nbytes):
            raise ResourceExhaustedError("the service's --memory-limit has no room to spare.")
        if self.pool is None or not self.is_counted or self.nbytes + nbytes <= FIXED.uncounted_overhead_bytes:
            return nullcontext()
        return self.pool.borrowed("work in the background", nbytes)

    def make_room(self, nbytes: int = 0) -> None:
        """Gives way to `nbytes`, as far as it can. Nothing is given up for what could not fit anyway."""
        is_hopeless = nbytes and self.pool and self.pool.promised + nbytes > self.pool.limit
        if not is_hopeless and (short := self.shortfall(nbytes)) > 0:
            self.shed(short)

    def shed(self, nbytes: int) -> None:
        enough = self.nbytes - nbytes
        self._evict(enough - _MARGIN_BYTES, math.inf)
        for keeper in _alive(self.keepers):
            if self.nbytes > enough:
                keeper.forget()
        has_fallen = self.recent_peak - self.nbytes > FIXED.uncounted_overhead_bytes
        if self.nbytes > enough and (has_fallen or time.monotonic() > self._collected + _BETWEEN_COLLECTIONS_S):
            gc.collect()  # a failed trace may be left in a cycle
            give_back_freed()
            self._collected, self.recent_peak = time.monotonic(), self.nbytes

    def require_room_in_process(self, what: str) -> None:
        """Measures, as it grows. Graphs cannot use the memory that small tensors have freed, nor those a graph's."""
        self._measured = min(self._measured, self.nbytes)
        if self.nbytes <= self._measured + _MEASURED_EVERY_BYTES or self.pool is None or not self.is_counted:
            return
        if self.pool.is_process_full():
            give_back_freed()
            # Unless there has been an excess, and there is much now, something else fills it.
            is_to_blame = self.peak and self.nbytes > _MARGIN_BYTES
            if is_to_blame and self.pool.is_process_full():
                self.shed(self.nbytes)
            if is_to_blame and self.pool.is_process_full():
                raise ResourceExhaustedError(
                    f"{what} has no room: graphs, queues and tapes take {self.nbytes} bytes, and the process is as "
                    f"large as the service's --memory-limit of {self.pool.limit} allows."
                )
        self._measured = self.nbytes

    def trim(self) -> None:
        """Call it now and then. Even where there is room, idle entries may not take more than an eighth of it."""
        most = max(FIXED.uncounted_overhead_bytes, self.pool.limit // 8 if self.pool else 0)
        if self.nbytes > most:
            self._evict(max(most, self.nbytes - _MARGIN_BYTES), time.monotonic() - _IDLE_S)

    def _evict(self, down_to: int, used_before: float) -> None:
        entries = [(used, cache, key) for cache in _alive(self.caches) for key, used in cache.uses()]
        for used, cache, key in sorted(entries, key=lambda entry: entry[0]):
            if self.nbytes <= down_to or used >= used_before:
                return
            cache.evict(key)


def _alive(registry: weakref.WeakValueDictionary[int, Any]) -> Iterator[Any]:
    return (value for reference in registry.valuerefs() if (value := reference()) is not None)


OVERHEAD = Overhead()


class Footprint:
    """An estimate of some Python objects' bytes, which counts for as long as it lives. Keep it beside them."""

    __slots__ = ("nbytes",)

    def __init__(self, nbytes: int = 0) -> None:
        self.nbytes = nbytes
        OVERHEAD.nbytes += nbytes

    def grow(self, nbytes: int, what: str) -> None:
        """Refuses `what` if the memory limit has no room for it, even with the caches emptied."""
        self.nbytes += nbytes
        OVERHEAD.nbytes += nbytes
        if OVERHEAD.nbytes > FIXED.uncounted_overhead_bytes:
            OVERHEAD.peak = max(OVERHEAD.peak, OVERHEAD.excess)
            OVERHEAD.recent_peak = max(OVERHEAD.recent_peak, OVERHEAD.nbytes)
            OVERHEAD.make_room()
            if OVERHEAD.pool is not None and OVERHEAD.shortfall() > 0:
                raise ResourceExhaustedError(
                    f"{what} has no room: graphs and plans take {OVERHEAD.nbytes} bytes and tensors "
                    f"{OVERHEAD.pool.promised}, and the service's --memory-limit is {OVERHEAD.pool.limit}."
                )
        OVERHEAD.require_room_in_process(what)

    def __del__(self, overhead: Overhead = OVERHEAD) -> None:  # the module's names may be gone at exit
        overhead.nbytes -= self.nbytes


@dataclass(slots=True)
class _Entry(Generic[V]):
    value: V
    used: float


class Cache(Generic[K, V]):
    """Keeps the `most` entries last used, and fewer when `OVERHEAD` needs room. An entry that leaves is forgotten."""

    __slots__ = ("__weakref__", "_entries", "_most")

    def __init__(self, most: int) -> None:
        self._entries: dict[K, _Entry[V]] = {}
        self._most = most

    def get(self, key: K) -> V | None:
        if (entry := self._entries.get(key)) is None:
            return None
        entry.used = time.monotonic()
        return entry.value

    def add(self, key: K, value: V) -> V:
        """Gives the value that was there, if another request was quicker."""
        OVERHEAD.caches[id(self)] = self
        kept = self._entries.setdefault(key, _Entry(value, time.monotonic())).value
        if len(self._entries) > self._most:
            self.evict(min(self.uses(), key=lambda use: use[1])[0])
        return kept

    def values(self) -> list[V]:
        return [entry.value for entry in list(self._entries.values())]

    def items(self) -> list[tuple[K, V]]:
        return [(key, entry.value) for key, entry in list(self._entries.items())]

    def latest(self) -> V | None:
        """The value that was used last."""
        return max(self._entries.values(), key=lambda entry: entry.used).value if self._entries else None

    def uses(self) -> list[tuple[K, float]]:
        """Each key, and when it was last used."""
        return [(key, entry.used) for key, entry in list(self._entries.items())]

    def evict(self, key: K) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            entry.value.forget()

    def forget(self) -> None:
        for key in list(self._entries):
            self.evict(key)
