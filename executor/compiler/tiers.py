"""A graph starts on its plain plan, and moves to native code once it has been used enough to be worth it."""

import atexit
import logging
import math
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np

from tapewire.executor.compiler import policy
from tapewire.executor.compiler.native import pacing
from tapewire.executor.compiler.passes.optimistic import has_guards
from tapewire.executor.compiler.plans.plan import Plan
from tapewire.executor.ir.graph_ops import LOOPS
from tapewire.executor.overhead import OVERHEAD
from tapewire.executor.runtime.buffers import aligned_bytes
from tapewire.executor.runtime.kernels import TIME_SLICE_S, Budget, Outs, Routine, Work, unless
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import ResourceExhaustedError

if TYPE_CHECKING:
    from tapewire.executor.compiler.native.routine import NativePlan, Pinned

_log = logging.getLogger("tapewire")

# A plan is hot once it has run for this long, where each call counts for a little more than it took.
_HOT_S = 0.02
_PER_CALL_S = 0.001
# About how long a draft takes, and before the first one, LLVM's start. A loop waits for up to `_PATIENCE` times that.
_COMPILING_S, _COMPILING_STEP_S, _STARTING_S = 0.015, 0.0003, 0.06
_PATIENCE = 10
# Each failed check adds 1 to a score, which decays whenever the code without masks is chosen. So it passes the limit if
# about a third of the recent calls failed. The code with masks is then chosen so many times, before the other is again.
_MISS_DECAY, _MOST_MISSES, _EXACT_CHOICES = 0.98, 8, 400
_NO_ROOM_PENALTY_S = 5.0
_IDLE_S = 5.0
_COMPILING_STEP_BYTES = 2000


class TieredPlan:
    """A `Routine` that times a graph's plain plan, and owns its native plan once there is one.

    `routines.py` keeps one for each graph, and asks `current` which of the two a new call should use.
    """

    def __init__(self, plain: Plan, hopeful: bool = True) -> None:
        """If `hopeful`, its native code leaves the masks out. The calls that need them warm up a plan of their own."""
        self.plain = plain
        self._hopeful = hopeful
        self._exact: _ExactTier | None = None
        self.cost, self.scratch, self.temporaries = plain.cost, plain.scratch, plain.temporaries
        self.overwrites, self.simple = plain.overwrites, plain.simple
        self._native: NativePlan | None = None
        self._spent_s = 0.0
        self._offered = self._is_awaited = False
        # Set while the compiler's thread does not have it.
        self.settled = threading.Event()
        self.settled.set()

    def current(self) -> Routine:
        if not self._offered and policy.current_mode() == "always":
            self._offered = True
            self.compile(only_if_faster=False)
        return (self._exact and self._exact.if_often_needed()) or self._native or self

    def fused_ops(self) -> list[list[str]]:
        return self._native.fused_ops() if self._native else []

    def call(self, inputs: Sequence[Array]) -> list[Array]:
        start = time.perf_counter()
        results = self.plain.call(inputs)
        self._count(time.perf_counter() - start + _PER_CALL_S)
        return results

    def run(self, inputs: Sequence[Array], outs: Outs, arena: Array | None, budget: Budget) -> Work[list[Array]]:
        """A long loop earns its code as it runs, and then starts over: until it ends, the inputs are untouched.

        If it may take longer than compiling, it idles through its time slices meanwhile. Its plain iterations would
        keep the GIL from the compiler, and then be thrown away.
        """
        start, compiling_s = time.perf_counter(), _COMPILING_S + _COMPILING_STEP_S * self.plain.graph.size
        compiling_s += 0 if BACKGROUND.has_started else _STARTING_S
        is_long = compiling_s < self.cost / 1e9 < math.inf
        # A While may be long, but must first show that it is not brief.
        idle_from = start if is_long else start + _HOT_S if self.cost == math.inf else math.inf
        idle_until = idle_from + _PATIENCE * compiling_s

        def native_can_take_over() -> bool:
            nonlocal start
            self._is_awaited = True
            self._count(_HOT_S if is_long else time.perf_counter() - start)
            start = time.perf_counter()
            return self._native is not None and _can_take_over(self._native, inputs, outs, budget)

        def is_compiling() -> bool:
            return idle_from <= time.perf_counter() < idle_until and not self.settled.wait(TIME_SLICE_S)

        plain = _idling(self.plain.run(inputs, outs, arena, budget), is_compiling)
        results = yield from unless(plain, native_can_take_over)
        if results is None:
            assert self._native is not None
            with budget.borrowed("a loop's native code", self._native.scratch):
                return (yield from self._native.run(inputs, outs, aligned_bytes(self._native.scratch), budget))
        self._is_awaited = False
        self._count(time.perf_counter() - start + _PER_CALL_S)
        return results

    def _count(self, seconds: float) -> None:
        self._spent_s += seconds
        if self._spent_s >= _HOT_S and not self._offered and policy.current_mode() == "hot":
            self._offered = True
            BACKGROUND.offer(self)

    def compile(self, only_if_faster: bool) -> None:
        """Whatever goes wrong, the plain plan goes on serving."""
        from tapewire.executor.compiler.native import compilation
        from tapewire.executor.compiler.native.llvm import jit

        try:
            # Native code is a luxury: no other plan is evicted for it, and no op refused.
            with OVERHEAD.if_spare(_COMPILING_STEP_BYTES * self.plain.graph.size):
                if self._hopeful and has_guards(self.plain.graph) and _has_room_to_run_twice(self.plain):
                    self._exact = _ExactTier(TieredPlan(self.plain, hopeful=False))
                exact = self._exact.after_a_miss if self._exact else None
                draft = self._is_awaited and any(step.bound.op in LOOPS for step in self.plain.graph.steps)
                self._native = compilation.compiled(self.plain, only_if_faster, None, exact, draft)
                self.settled.set()
                self._native.finish_compiling()
        except (jit.NoRoomError, ResourceExhaustedError):
            self._spent_s, self._offered = -_NO_ROOM_PENALTY_S, not only_if_faster
        except pacing.NotCompiledError as reason:
            _log.debug("a plan of %d steps is not compiled: %s", len(self.plain.graph.steps), reason)
        except Exception:
            _log.exception("a plan of %d steps failed to compile", len(self.plain.graph.steps))


class SteadyPlan:
    """One routine for all of a graph's calls, for a caller whose results must repeat to the last bit.

    A `TieredPlan` changes its code at moments that depend on the clock, and each code rounds in its own way.
    """

    def __init__(self, plain: Plan) -> None:
        self._tiers = TieredPlan(plain, hopeful=False)
        if policy.current_mode() != "never":
            BACKGROUND.offer(self._tiers)

    def routine(self, wait_s: float) -> Routine | None:
        """None while it is being compiled."""
        return (self._tiers._native or self._tiers.plain) if self._tiers.settled.wait(wait_s) else None

    def pinned_to(self, inputs: Sequence[Array]) -> "Pinned | None":
        """The same routine with less around it, where it is brief native code. Ask once there is a routine."""
        return self._tiers._native.pinned_to(inputs) if self._tiers._native else None


class _ExactTier:
    """A graph's plans with their masks, and how often they have been needed of late."""

    def __init__(self, tiers: TieredPlan) -> None:
        self._tiers = tiers
        self._misses = 0.0
        self._choices_left = 0

    def after_a_miss(self) -> Routine:
        """What to run for a call in which a check failed."""
        self._misses += 1
        if self._misses > _MOST_MISSES:
            self._choices_left = _EXACT_CHOICES
        return self._tiers.current()

    def if_often_needed(self) -> Routine | None:
        if self._choices_left > 0 and self._tiers._native is not None:
            self._choices_left -= 1
            return self._tiers._native
        self._misses *= _MISS_DECAY
        return None


def _idling(work: Work[list[Array]], idle: Callable[[], bool]) -> Work[list[Array]]:
    """The work, which stays at a stop between two iterations of a loop as long as `idle` holds."""
    with closing(work):
        try:
            parts = next(work)
            while True:
                try:
                    yield parts
                except Exception as error:
                    parts = work.throw(error)
                else:
                    parts = None if parts is None and idle() else next(work)
        except StopIteration as done:
            results: list[Array] = done.value
            return results


def _has_room_to_run_twice(plain: Plan) -> bool:
    """A call that needs its masks after all borrows memory for a second run, and must not be refused for that."""
    once = plain.scratch + plain.temporaries + sum(spec.nbytes for spec in plain.graph.output_specs)
    return not OVERHEAD.would_be_short(3 * once)


def _can_take_over(native: "NativePlan", inputs: Sequence[Array], outs: Outs, budget: Budget) -> bool:
    """Only a plan whose loops are native is so much faster that the work done so far does not matter."""
    pairs = ((i, k) for k, out in enumerate(outs) if out is not None for i in range(len(inputs)))
    shared = {(i, k) for i, k in pairs if np.may_share_memory(inputs[i], outs[k])}
    fits = native.scratch <= budget.nbytes and (budget.pool is None or budget.pool.is_under_limit(native.scratch))
    return native.program.has_native_control_flow and fits and shared <= set(native.overwrites)


class _CompilerThread:
    """The one thread that compiles. A plan that is dropped while it waits is skipped."""

    def __init__(self) -> None:
        self._waiting: queue.Queue[weakref.ref[TieredPlan]] = queue.Queue()
        self._starting = threading.Lock()
        self._busy = threading.Lock()
        self._thread: threading.Thread | None = None

    @property
    def has_started(self) -> bool:
        return self._thread is not None

    def offer(self, tiers: TieredPlan) -> None:
        tiers.settled.clear()
        self._waiting.put(weakref.ref(tiers))
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="tapewire-compiler", daemon=True)
                self._thread.start()
                atexit.register(self._stop)

    def drain(self) -> None:
        """Blocks until every plan offered so far has been dealt with."""
        self._waiting.join()

    def _serve(self) -> None:
        from tapewire.executor.compiler.native.llvm import jit

        pacing.take_breaks()
        while True:
            try:
                tiers = self._waiting.get(timeout=_IDLE_S)()
            except queue.Empty:
                with self._busy:
                    jit.free_unused()
                continue
            with self._busy:
                if tiers is not None:
                    tiers.compile(only_if_faster=True)
                    tiers.settled.set()
            del tiers
            self._waiting.task_done()

    def _stop(self) -> None:
        """The process must not unload LLVM while the thread is inside it."""
        pacing.stopping.set()
        self._busy.acquire()


BACKGROUND = _CompilerThread()
