"""Memory for large tensors: counted ownership, a size-class pool, and the limits on both.

All of it but `Pool.borrowed` is used from the event loop only. A kernel thread sees arrays, never counts.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tapewire.executor.overhead import OVERHEAD
from tapewire.executor.resident import resident_bytes
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import ResourceExhaustedError
from tapewire.wire.leases import is_lent, lend

_ALIGNMENT = 64
_MAX_IDLE_BYTES = 1 << 30
_HEADROOM_BYTES = 16 << 20
# Python with NumPy, SciPy and LLVM loaded, and the overhead that is not counted.
_BASE_BYTES = 205_000_000


def size_class(nbytes: int) -> int:
    """Eight classes to each doubling, so at most an eighth of a block is slack."""
    step = 1 << max(nbytes.bit_length() - 4, 0)
    return -(-nbytes // step) * step


def aligned_bytes(size: int) -> Array:
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size]


class Pool:
    """The idle blocks of a whole service, and its overall memory limit."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        # Work in progress may pass the limit up to here: an op's input beside the output that replaces it, say.
        self.ceiling = limit + limit // 4 + _HEADROOM_BYTES
        self.promised = 0
        self.live = 0
        # What running kernels may have allocated for themselves.
        self.temporaries = 0
        self._counting = threading.Lock()
        self.idle_bytes = 0
        self._idle: dict[int, deque[tuple[float, Array]]] = {}
        # Lent blocks that have come back, from any thread.
        self._returned: deque[Array] = deque()

    def lend(self, nbytes: int) -> tuple[Array, bool]:
        """Bytes for a body, which its tensors may take over; and whether they are in memory already."""
        size = size_class(nbytes)
        idle = self.take(size)
        return lend(aligned_bytes(size) if idle is None else idle, nbytes, self._returned.append), idle is not None

    @contextmanager
    def reserved(self, what: str, nbytes: int) -> Iterator[None]:
        """Counts bytes that are no context's against the limit, or refuses them."""
        ledger = Ledger(self, sys.maxsize)
        ledger.require(what, nbytes)
        ledger.promise(nbytes)
        try:
            yield
        finally:
            ledger.promise(-nbytes)

    @property
    def in_use(self) -> int:
        return self.live + self.temporaries + OVERHEAD.excess

    def is_under_limit(self, nbytes: int) -> bool:
        return self.in_use + nbytes <= self.limit and self.is_under_ceiling(nbytes)

    def is_under_ceiling(self, nbytes: int) -> bool:
        room = self.ceiling - self.in_use - nbytes
        return room >= 0 and (room >= OVERHEAD.peak or room >= self.stranded())

    def stranded(self) -> int:
        """What freed graphs still take, as Python gives a block of memory back only once no object lies in it."""
        unexplained = resident_bytes() - _BASE_BYTES - self.in_use - self.idle_bytes
        return max(min(unexplained, OVERHEAD.peak - OVERHEAD.excess), 0)

    def is_process_full(self) -> bool:
        """Whether it is close to the most that the limit promises."""
        return resident_bytes() - self.idle_bytes > self.ceiling + _BASE_BYTES + _HEADROOM_BYTES // 2

    def make_room_to_run(self, nbytes: int) -> None:
        """Has cached plans give way, if they would take an op with these needs past the ceiling."""
        if 0 < (short := self.in_use + nbytes - self.ceiling) <= OVERHEAD.excess:
            OVERHEAD.shed(short)
        if self.in_use + nbytes <= self.ceiling and not self.is_under_ceiling(nbytes):
            OVERHEAD.shed(OVERHEAD.nbytes)

    def no_room(self, what: str, nbytes: int, held: int) -> ResourceExhaustedError:
        return ResourceExhaustedError(
            f"{what} needs {nbytes} bytes while it runs, beside the {held} in use, but the service's --memory-limit "
            f"is {self.limit}."
        )

    def count_temporaries(self, nbytes: int) -> None:
        with self._counting:
            self.temporaries += nbytes

    def make_way(self, unbuffered: int = 0) -> None:
        """Gives idle blocks back, so that they and the memory in use stay under the limit together."""
        self._evict(min(_MAX_IDLE_BYTES, self.limit - self.in_use - unbuffered), older_than=np.inf)

    @contextmanager
    def borrowed(self, what: str, nbytes: int) -> Iterator[None]:
        """Counts bytes for a kernel thread whose need shows only as it runs, or refuses them."""
        self.count_temporaries(nbytes)
        try:
            if not self.is_under_ceiling(0):
                raise self.no_room(what, nbytes, self.in_use - nbytes)
            yield
        finally:
            self.count_temporaries(-nbytes)

    def take(self, size: int) -> Array | None:
        self._take_back()
        blocks = self._idle.get(size)
        if blocks:
            self.idle_bytes -= size
            return blocks.pop()[1]
        # Fresh memory is about to be taken; as much idle memory goes back, so the two do not add up.
        self._evict(self.idle_bytes - size, older_than=time.monotonic() - 0.05)
        return None

    def give(self, block: Array) -> None:
        if block.size == size_class(block.size) and block.flags.writeable and not is_lent(block):
            self._idle.setdefault(block.size, deque()).append((time.monotonic(), block))
            self.idle_bytes += block.size
            self.make_way()

    def trim(self, idle_s: float) -> None:
        self._take_back()
        self._evict(0, older_than=time.monotonic() - idle_s)

    def _take_back(self) -> None:
        while self._returned:
            self.give(self._returned.pop())

    def _evict(self, keep_bytes: int, older_than: float) -> None:
        while self.idle_bytes > max(keep_bytes, 0):
            oldest = min((blocks for blocks in self._idle.values() if blocks), key=lambda blocks: blocks[0][0])
            if oldest[0][0] > older_than:
                return
            self.idle_bytes -= oldest.popleft()[1].size


class Ledger:
    """One context's memory. `promised` is what its names and tapes will hold once its queue drains."""

    def __init__(self, pool: Pool, limit: int) -> None:
        self.pool = pool
        self.limit = limit
        self.promised = self.live = self.peak = 0
        self.forwarded = self.pool_hits = self.allocations = 0

    def promise(self, nbytes: int) -> None:
        self.promised += nbytes
        self.pool.promised += nbytes

    def room(self) -> int:
        return min(self.limit - self.promised, self.pool.limit - self.pool.promised - OVERHEAD.excess)

    def could_promise(self, nbytes: int) -> bool:
        return nbytes <= self.room()

    def require(self, what: str, nbytes: int, freed: int = 0) -> None:
        """Refuses `nbytes` more, less `freed`, if they would pass a limit."""
        if nbytes <= freed:
            return
        OVERHEAD.make_room(nbytes - freed)
        OVERHEAD.require_room_in_process(what)
        for held, limit, name in (
            (self.promised, self.limit, "the context's memory_limit_bytes"),
            (self.pool.promised + OVERHEAD.excess, self.pool.limit, "the service's --memory-limit"),
        ):
            if held + nbytes - freed > limit:
                raise ResourceExhaustedError(
                    f"{what} needs {nbytes} bytes beside the {held - freed} already held, but {name} is {limit}."
                )

    def has_room(self, nbytes: int, temporaries: int = 0) -> bool:
        """Temporaries are the service's, and no part of a context."""
        return self.live + nbytes <= self.limit and self.pool.is_under_limit(nbytes + temporaries)

    def allocate(self, buffer: "Buffer") -> None:
        size = size_class(buffer.nbytes)
        block = self.pool.take(size)
        if block is None:
            block = aligned_bytes(size)
            self.allocations += 1
        else:
            self.pool_hits += 1
        self.attach(buffer, block)

    def attach(self, buffer: "Buffer", block: Array) -> None:
        buffer.block = block
        self.live += buffer.nbytes
        self.pool.live += buffer.nbytes
        self.peak = max(self.peak, self.live)

    def detach(self, buffer: "Buffer") -> Array:
        block, buffer.block = buffer.block, None
        assert block is not None
        self.live -= buffer.nbytes
        self.pool.live -= buffer.nbytes
        return block


class Buffer:
    """The memory behind a large tensor and its views. It has no block until its op is about to run.

    `holders` are names, variables, functions and tapes, through which new readers can come. `users` are
    queued ops and replies being sent. With no holders, the last user may take the block over.
    """

    __slots__ = ("block", "holders", "ledger", "nbytes", "users")

    def __init__(self, ledger: Ledger, nbytes: int) -> None:
        self.ledger = ledger
        self.nbytes = nbytes
        self.block: Array | None = None
        self.holders = 0
        self.users = 0

    def hold(self) -> None:
        self.holders += 1
        if self.holders == 1:
            self.ledger.promise(self.nbytes)

    def drop(self) -> None:
        self.holders -= 1
        if self.holders == 0:
            self.ledger.promise(-self.nbytes)
            if self.users == 0:
                self.free()

    def finish_use(self) -> None:
        self.users -= 1
        if self.users == 0 and self.holders == 0:
            self.free()

    def free(self) -> None:
        if self.block is not None:
            self.ledger.pool.give(self.ledger.detach(self))
