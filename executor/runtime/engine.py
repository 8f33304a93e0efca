"""One context's executor: joins the scheduler to the event loop and the kernel threads."""

import asyncio
import contextlib
import functools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from tapewire.executor.ops.record import INLINE_COST, BoundOp
from tapewire.executor.ops.spec import Spec, spec, spec_of
from tapewire.executor.overhead import Footprint
from tapewire.executor.resident import give_back_freed
from tapewire.executor.runtime.buffers import Buffer, Ledger
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle, new_key
from tapewire.executor.runtime.inline import Attemptable, InlineCalls
from tapewire.executor.runtime.kernels import Budget, Routine, aliases_input, finish
from tapewire.executor.runtime.peers import Peers
from tapewire.executor.runtime.runner import Runner
from tapewire.executor.runtime.runs import QueuedOp, Run, Updates, aborted_by
from tapewire.executor.runtime.scheduler import Scheduler
from tapewire.executor.runtime.timeline import TimelineRecorder
from tapewire.wire.dtypes import BOOL, Array
from tapewire.wire.errors import CancelledError, TapewireError
from tapewire.wire.limits import FIXED

_INLINE_BUDGET_S = 0.002
_MEMORY_POLL_S = 0.005
# If its own context holds what an op needs, it waits only for a release that may be on its way.
_RELEASE_WAIT_S = 0.5
_UNCOUNTED_OPS = 64
_QUEUED_OP_BYTES = 1000
_RETURNED_BYTES = 16 << 20
_TOKEN = spec(BOOL, ())


@dataclass(eq=False)
class _Barrier:
    """Waits for the ops up to `order`: those of one lane, or of all."""

    lane: "Lane | None"
    order: int
    remaining: int
    passed: asyncio.Future[None]


class Engine:
    """One context's executor. It feeds the scheduler, starts the runs that come out, and wakes those who wait.

    `routine_for` is the compiler's: it gives the current best way to run an op that runs graphs.
    """

    def __init__(
        self,
        ledger: Ledger,
        runner: Runner,
        routine_for: Callable[[BoundOp], Routine],
        abort: bool = False,
        forwarding: bool = True,
    ) -> None:
        self._best_routine = routine_for
        self.ledger = ledger
        self.abort = abort
        self.kernels_run = 0
        self.timeline = TimelineRecorder()
        self.scheduler = Scheduler(ledger, runner.threads, forwarding)
        self.peers: Peers | None = None
        # While it is, no run starts and none is counted as finished, so no buffer changes hands.
        self.frozen = False
        self.inline = InlineCalls(ledger, runner.loop_allowance)
        self._runner = runner
        # The keys of small tensors that queued ops have counted lately, as a loop reads the same ones again.
        self._counted: LRUCache[int, None] = LRUCache(1024)
        self._awaits_memory = False
        self._returned: deque[Run] = deque()
        self._loop = asyncio.get_running_loop()
        self._readers: dict[Handle, list[asyncio.Future[None]]] = {}
        self._barriers: list[_Barrier] = []

    def routine_for(self, bound: BoundOp) -> Routine:
        """A function that fitted while it was cold must not be refused once it has native code."""
        routine = self._best_routine(bound)
        if routine.scratch and routine.scratch + sum(x.nbytes for x in bound.outputs) > self.ledger.room():
            return getattr(routine, "leaner", None) or routine
        return routine

    def adopt(self, array: Array, described: Spec | None = None) -> Handle:
        """A tensor that takes `array` over. A large one must be held before the next `pump`."""
        handle = Handle(described or spec_of(array), new_key(), array)
        if handle.spec.large:
            handle.buffer = Buffer(self.ledger, array.nbytes)
            self.ledger.attach(handle.buffer, array.reshape(-1).view(np.uint8))
            self.ledger.allocations += 1
        return handle

    def computed(self, handle: Handle) -> asyncio.Future[None]:
        """Resolves once a pending tensor has its value or its error."""
        future = self._loop.create_future()
        readers = self._readers.setdefault(handle, [])
        readers[:] = [*(reader for reader in readers if not reader.done()), future]
        return future

    def drained(self, lane: "Lane | None" = None, spare: int = 0) -> asyncio.Future[None] | None:
        """Resolves once all but `spare` of the ops queued so far are done. None if they are already."""
        remaining = (len(self.scheduler.pending) if lane is None else lane.pending) - spare
        if remaining <= 0:
            return None
        self._barriers = [barrier for barrier in self._barriers if not barrier.passed.done()]
        self._barriers.append(_Barrier(lane, self.scheduler.submitted, remaining, self._loop.create_future()))
        return self._barriers[-1].passed

    def footprint_of(self, node: QueuedOp) -> Footprint:
        """In a long queue the ops count, and so do the small tensors that they may be alone in keeping."""
        fresh = [x for x in node.inputs if x.array is not None and x.buffer is None and x.key not in self._counted]
        footprint = Footprint()
        footprint.grow(_QUEUED_OP_BYTES + sum(x.spec.nbytes for x in fresh), "the queue of ops")
        self._counted.update((x.key, None) for x in fresh if x.key != CONSTANT_KEY)
        return footprint

    def cancel(self, lane: "Lane | None" = None) -> None:
        self.scheduler.cancel([node for node in self.scheduler.pending.values() if lane in (None, node.lane)])

    def cancel_orphans(self) -> None:
        if orphans := [node for node in self.scheduler.pending.values() if node.lane.orphaned]:
            self.scheduler.cancel(orphans)

    def cancel_unwanted(self, lane: "Lane") -> None:
        """Ends the work of a lane that is going away, except what a variable or someone else awaits."""
        lane.orphaned = True
        unwanted: set[QueuedOp] = set()
        for node in reversed(self.scheduler.pending.values()) if lane.pending else ():
            if node.lane is lane and not node.updates:
                read = any(not f.done() for handle in node.outputs for f in self._readers.get(handle, ()))
                needed = any(w not in unwanted for handle in node.produced() for w in handle.waiters or ())
                if not read and not needed:
                    unwanted.add(node)
        if unwanted:
            self.scheduler.cancel(unwanted)

    def pump(self) -> None:
        """Starts what can start. Ownership is judged now, so a release after an op still lets it forward."""
        if self.inline.in_use and not self.frozen:
            self.inline.release()
        if not self.scheduler.pending or self.frozen:
            return
        while self._returned:
            self._finish(self._returned.popleft())
        deadline = time.perf_counter() + _INLINE_BUDGET_S
        while run := self.scheduler.next_run():
            budget = Budget(self._runner.threads, self.ledger.limit - self.ledger.promised, self.ledger.pool)
            if run.cost >= INLINE_COST:
                if self.peers is not None:  # never for a run on the event loop, which could not hear their answer
                    budget = budget._replace(peers=self.peers)
                self._runner.submit(run.work(budget, self.timeline), functools.partial(self._post, run))
                continue
            with np.errstate(all="ignore"):
                finish(run.work(budget, self.timeline))
            self._finish(run)
            if time.perf_counter() > deadline:
                self._loop.call_soon(self.pump)
                return
        if self.scheduler.starved is not None and not self._awaits_memory:
            self._awaits_memory = True
            self._loop.call_later(_MEMORY_POLL_S, self._look_for_memory, self.scheduler.starved, self._loop.time())

    def _look_for_memory(self, node: QueuedOp, since: float, judged_s: float = 0) -> None:
        """Other contexts, or replies on their way, may hold what the op needs."""
        waited_s = self._loop.time() - since
        if self.scheduler.starved is node and not self.frozen:
            if is_due := waited_s > judged_s + _RELEASE_WAIT_S:
                judged_s = waited_s
            if waited_s > FIXED.memory_wait_s or (is_due and self.scheduler.blocks_itself(node)):
                self.scheduler.give_up(node)
        self.pump()
        if self.scheduler.starved is node:
            self._loop.call_later(_MEMORY_POLL_S, self._look_for_memory, node, since, judged_s)
        else:
            self._awaits_memory = False
            self.pump()

    def _post(self, run: Run) -> None:
        if run.temporaries > max(self.ledger.pool.limit // 8, _RETURNED_BYTES):
            give_back_freed()
        with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody waits any more
            self._loop.call_soon_threadsafe(self._completed, run)

    def _completed(self, run: Run) -> None:
        self._returned.append(run)
        self.pump()

    def _finish(self, run: Run) -> None:
        self.scheduler.finish(run)
        self.kernels_run += run.kernels_run
        for node in run.nodes:
            node.lane.pending -= 1
            if node.error is not None:
                node.lane.note_failure(node.error, node.epoch, node.order)
            for handle in node.outputs if self._readers else ():
                _resolve(self._readers.pop(handle, ()))
            for barrier in self._barriers:
                barrier.remaining -= node.order <= barrier.order and barrier.lane in (None, node.lane)
        _resolve(barrier.passed for barrier in self._barriers if barrier.remaining <= 0)
        self._barriers = [barrier for barrier in self._barriers if not barrier.passed.done()]


def _resolve(futures: Iterable[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


class Epoch(NamedTuple):
    number: int
    gate: Handle | None


class Lane:
    """One caller's ops within an engine: failures, `sync` and `cancel` reach no further than this."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.strictly_ordered = engine.abort
        self.pending = 0
        # Its scope is gone, or has no name, so only the context's own `cancel` can reach its work.
        self.orphaned = False
        # An epoch is the work between two syncs. Each keeps its first failure.
        self._epoch = 0
        self._failures: dict[int, tuple[int, TapewireError]] = {}
        self._last_cancelled: tuple[int, TapewireError] | None = None
        self._gate: Handle | None = None

    @property
    def idle(self) -> bool:
        return not self.pending and not self._failures

    def apply(self, bound: BoundOp, inputs: list[Handle], updates: Updates = ()) -> list[Handle]:
        """Runs a small op whose inputs are ready, and queues any other."""
        routine = self.engine.routine_for(bound) if bound.op.runs_graphs else None
        if isinstance(routine, Attemptable) and self.engine.inline.allowance.covers(routine.inline_s):
            return self._attempt(bound, inputs, updates, routine)
        is_small = bound.quick if routine is None else routine.simple and routine.cost < INLINE_COST
        if is_small and (self._gate is None or (self._gate.waiters is None and self._gate.error is None)):
            arrays = []
            for handle in inputs:
                if handle.array is None:
                    break
                arrays.append(handle.array)
            else:
                try:
                    results = routine.call(arrays) if routine else (bound.made_kernel or bound.kernel)(*arrays)
                except Exception:
                    pass  # the queue runs it again, and deals with the failure
                else:
                    self.engine.kernels_run += 1
                    if not bound.op.multiple and routine is None:
                        return [Handle(bound.outputs[0], new_key(), results)]
                    return [Handle(spec, new_key(), array) for spec, array in zip(bound.outputs, results, strict=True)]
        return self._queue(QueuedOp(bound, inputs, updates, self, self._epoch, routine))

    def value(self, handle: Handle) -> Array | None:
        return handle.array  # type: ignore[no-any-return]

    def _attempt(self, bound: BoundOp, inputs: list[Handle], updates: Updates, routine: Routine) -> list[Handle]:
        """Runs brief native code at once, if nothing stands in its way. A large variable is updated by the queue."""
        assert isinstance(routine, Attemptable)
        engine, needed = self.engine, routine.scratch + sum([x.nbytes for x in bound.outputs if x.large])
        arrays = [x.array for x in inputs if x.waiters is None and x.error is None and x.dense]
        is_ready = len(arrays) == len(inputs) and not (updates and any(inputs[i].buffer for i, _ in updates))
        is_open = self._gate is None or (self._gate.waiters is None and self._gate.error is None)
        has_room = not needed or (engine.ledger.has_room(needed) and engine.scheduler.leaves_room(needed))
        start, is_tried = time.perf_counter_ns(), is_ready and is_open and has_room
        if is_tried and (results := engine.inline.attempt(bound, routine, arrays)) is not None:
            engine.kernels_run += 1
            if not routine.simple:
                engine.timeline.add("kernels", bound.op.name, start, inputs=bound.inputs[:8])
            return results
        node = QueuedOp(bound, inputs, updates, self, self._epoch, routine)
        if is_tried:  # what follows a failed check is slow, and is for a kernel thread
            node.cost = max(node.cost, INLINE_COST)
        return self._queue(node)

    def admit(self, bound: BoundOp, inputs: Sequence[Handle], leaving: Sequence[Handle]) -> None:
        """Refuses an op whose results could not be held, given the names that go as it is queued."""
        ledger, name = self.engine.ledger, bound.op.name.lstrip("_")
        routine = self.engine.routine_for(bound) if bound.op.runs_graphs else None
        needed = routine.scratch if routine else 0
        for k, result in enumerate(bound.outputs):
            if bound.op.view is None or not aliases_input(bound, k, k < len(inputs) and inputs[k].dense):
                needed += result.nbytes
            elif result.nbytes > ledger.limit:  # a broadcast costs nothing until something reads it
                ledger.require(name, result.nbytes)
        if not ledger.could_promise(needed):
            ledger.require(name, needed, freed_bytes(leaving))
        if temporaries := (routine or bound).temporaries:
            held = ledger.pool.promised - (freed_bytes(leaving) if leaving else 0)
            if held + needed + temporaries > ledger.pool.ceiling:
                raise ledger.pool.no_room(name, needed + temporaries, held)

    def close_epoch(self) -> Epoch:
        closed = Epoch(self._epoch, self._gate)
        self._gate = None
        self._epoch += 1
        return closed

    def reopen(self, epoch: Epoch) -> None:
        """Its sync was abandoned, so under `abort` its failures go on stopping later ops."""
        self._gate = self._gate or epoch.gate

    def note_failure(self, error: TapewireError, epoch: int, order: int) -> None:
        if isinstance(error, CancelledError):
            self._last_cancelled = (epoch, error)
        elif order < self._failures.get(epoch, (order + 1,))[0]:
            self._failures[epoch] = (order, error)

    def note_refusal(self, error: TapewireError) -> None:
        """For a command whose sender has not waited, and to whom it is therefore a failure like any other."""
        self.note_failure(error, self._epoch, self.engine.scheduler.submitted)
        if self.engine.abort and not isinstance(error, CancelledError):
            self._gate = Handle(_TOKEN, 0, error=aborted_by(error))

    def take_failure(self, last: Epoch) -> TapewireError | None:
        """The first failure up to the end of that epoch. All of them are then forgotten."""
        found = [self._failures.pop(epoch) for epoch in sorted(self._failures) if epoch <= last.number]
        return found[0][1] if found else None

    def take_outcome(self, epoch: Epoch) -> TapewireError | None:
        """The failure, or else the cancellation, of that one epoch."""
        if epoch.number in self._failures:
            return self._failures.pop(epoch.number)[1]
        return self._last_cancelled[1] if self._last_cancelled and self._last_cancelled[0] == epoch.number else None

    def _queue(self, node: QueuedOp) -> list[Handle]:
        if len(self.engine.scheduler.pending) > _UNCOUNTED_OPS:
            node.footprint = self.engine.footprint_of(node)
        if self.engine.abort:
            node.gate = self._gate or Handle(_TOKEN, 0)
            node.next_gate = self._gate = Handle(_TOKEN, 0, waiters=[])
        self.engine.scheduler.submit(node)
        self.pending += 1
        return list(node.outputs)


def freed_bytes(leaving: Sequence[Handle]) -> int:
    """What comes free if each of these tensors loses one holder."""
    counts = Counter(handle.buffer for handle in leaving)
    small = sum(handle.spec.nbytes for handle in leaving if not handle.spec.large)
    return small + sum(buffer.nbytes for buffer, count in counts.items() if buffer and buffer.holders <= count)
