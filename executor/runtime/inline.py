"""Runs brief native code on the event loop, as the way to a kernel thread and back would take about as long."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Sequence

from tapewire.executor.ops.record import INLINE_COST, BoundOp
from tapewire.executor.runtime.buffers import Buffer, Ledger
from tapewire.executor.runtime.handles import Handle, new_key
from tapewire.executor.runtime.kernels import TIME_SLICE_S, Budget, Outs, view_of
from tapewire.wire.dtypes import Array

# What may run on the event loop in one pass of it. The rest goes to the threads, so many callers still use many cores.
PASS_S = 0.0015
_SMALL_S = INLINE_COST / 1e9
# What the way to a kernel thread and back adds to a call.
_HOP_S = 0.0003
# The shortest of this many calls counts, since any of them may have been interrupted.
_SAMPLES = 4
# Work that threads can share is tried both ways again after this many calls.
_ROUND = 256


class RunTimes:
    """A routine's recent times, from which it judges where its next call should run."""

    def __init__(self, cost: float, is_shareable: bool) -> None:
        # A While may be brief, which it costs little to find out.
        guess_s = PASS_S / 2 if cost == math.inf else cost / 1e9
        self._alone = deque([guess_s], _SAMPLES)
        self._shared = deque([0.0], _SAMPLES)
        self._is_shareable, self._is_worth_a_trial = is_shareable, guess_s <= TIME_SLICE_S
        self._calls = 0

    def add(self, seconds: float, threads: int) -> None:
        (self._shared if self._is_shareable and threads > 1 else self._alone).append(seconds)
        self._calls += 1

    def inline_s(self) -> float:
        """How long a call on the event loop is likely to take. Infinite if it had better go to the threads."""
        alone_s = min(self._alone)
        if not self._is_shareable or alone_s <= _HOP_S:
            return alone_s
        shared_s, phase = min(self._shared), self._calls % _ROUND // _SAMPLES
        if phase == 1 and self._is_worth_a_trial:
            return shared_s
        return alone_s if phase and alone_s <= shared_s + _HOP_S else math.inf


class Attemptable:
    """A `Routine` that knows how long it takes, and can be given up with nothing lost."""

    scratch: int
    # See `RunTimes`.
    inline_s: float

    def attempt(self, inputs: Sequence[Array], outs: Outs, arena: Array | None, budget: Budget) -> list[Array] | None:
        """Like `run`, with `outs` apart from the inputs. None if a check fails, or it outlasts a time slice."""
        raise NotImplementedError


class LoopAllowance:
    """Counts the time that attempts have taken in this pass of the event loop. A service's engines share one."""

    def __init__(self) -> None:
        self._spent_s = 0.0

    def covers(self, seconds: float) -> bool:
        return self._spent_s + seconds <= (TIME_SLICE_S if seconds < _SMALL_S else PASS_S)

    def spend(self, seconds: float) -> None:
        if not self._spent_s:
            asyncio.get_running_loop().call_soon(self._renew)
        self._spent_s += seconds

    def _renew(self) -> None:
        self._spent_s = 0.0


class InlineCalls:
    """One engine's attempts. Like a queued op, each is a user of its large results until the next `release`."""

    def __init__(self, ledger: Ledger, allowance: LoopAllowance) -> None:
        self.allowance = allowance
        self.in_use: list[Buffer] = []
        self._ledger = ledger

    def attempt(self, bound: BoundOp, routine: Attemptable, arrays: Sequence[Array]) -> list[Handle] | None:
        """The results. None if the op must be queued, which will also explain any failure."""
        ledger, start = self._ledger, time.perf_counter()
        buffers = [Buffer(ledger, spec.nbytes) if spec.large else None for spec in bound.outputs]
        arena, results = Buffer(ledger, routine.scratch), None
        try:
            for buffer in (*buffers, arena):
                if buffer is not None and buffer.nbytes:
                    ledger.allocate(buffer)
            outs = [view_of(x.block, spec) if x else None for x, spec in zip(buffers, bound.outputs, strict=True)]
            results = routine.attempt(arrays, outs, arena.block, Budget(1, ledger.limit - ledger.promised, ledger.pool))
        except Exception:
            pass
        arena.free()
        self.allowance.spend(time.perf_counter() - start)
        for buffer in filter(None, buffers):
            buffer.users = 1
            self.in_use.append(buffer)
        if results is None:
            return None
        return [
            Handle(spec, new_key(), x, buffer) for spec, x, buffer in zip(bound.outputs, results, buffers, strict=True)
        ]

    def release(self) -> None:
        while self.in_use:
            self.in_use.pop().finish_use()
