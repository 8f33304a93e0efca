"""Runs a `fit`, a `minimize` or a `sample`: its driver on a thread of its own, and its tracing on the event loop."""

import asyncio
import concurrent.futures
import functools
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any, TypeVar

import anyio

from tapewire.app.concurrency import background_tasks, submit
from tapewire.app.contexts import evaluations
from tapewire.app.contexts.invocation import Invocation, Stages
from tapewire.app.contexts.state import ContextState
from tapewire.app.turns import TurnQueue, in_turns
from tapewire.executor.compiler.routines import routine_for
from tapewire.executor.ops.parallel import require_readable
from tapewire.executor.ops.spec import LARGE_BYTES, Spec
from tapewire.executor.runtime.engine import Lane
from tapewire.executor.runtime.handles import Handle
from tapewire.executor.runtime.kernels import Budget
from tapewire.gradients.functions.definition import Definition
from tapewire.gradients.functions.interpreter.names import Names
from tapewire.gradients.functions.static import from_tensors
from tapewire.gradients.functions.tracing import ConcreteFunction, Traceable
from tapewire.solvers.fitting.requests import fit, minimize
from tapewire.solvers.host import BadStartError
from tapewire.solvers.sampling.requests import sample
from tapewire.wire import commands
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import CancelledError, InvalidArgumentError, ResourceExhaustedError
from tapewire.wire.limits import FIXED
from tapewire.wire.pauses import Pausable, pause
from tapewire.wire.replies import Progress

T = TypeVar("T")
Listener = Callable[[Progress], None]

_DRIVERS: dict[type, Callable[[Any, Any], Any]] = {
    commands.LeastSquares: fit,
    commands.Minimization: minimize,
    commands.Sampling: sample,
}
# A driver gives up its core and the GIL this often, for this long. Python alone would keep the GIL for 5 ms.
_SLICE_S, _BREAK_S = 0.001, 0.00002
_REPORT_EVERY_S = 0.1


def start(
    context: ContextState,
    names: Names | None,
    command: commands.Estimation,
    owner: Lane | None = None,
    listener: Listener | None = None,
) -> Invocation:
    """A `cancel` on the `owner` ends it. The listener is called on the event loop."""
    function, arguments = evaluations.function_and_arguments(context, names, command)
    stages = functools.partial(_solved, context, function, command, owner, listener)
    return Invocation(context, Lane(context.engine), function, arguments, stages)


def _solved(
    context: ContextState,
    function: Definition,
    command: commands.Estimation,
    owner: Lane | None,
    listener: Listener | None,
    run: Invocation,
) -> Stages[Any]:
    require_readable("an input", *(x.spec for x in run.inputs))
    driver = next(driver for kind, driver in _DRIVERS.items() if isinstance(command, kind))
    # A cancel may come before the task has begun, as it does in the same batch.
    cancelled = threading.Event()
    context.solves[cancelled] = owner

    async def unless_cancelled() -> Any:
        if cancelled.is_set():
            raise CancelledError("it was cancelled before it began.")
        solve = Solve(context, function, run.inputs, listener)
        return await solve.run(functools.partial(driver, solve, command), owner)

    try:
        yield from run.inputs_at(range(len(run.inputs)))
        return (yield from run.task(unless_cancelled()))
    except BadStartError as error:
        wrt = [*command.wrt, *getattr(command, "random", ())]
        why = yield from evaluations.what_is_not_finite(function, wrt, run)
        raise InvalidArgumentError(f"{error.detail} {why} Give a start where they are finite.") from None
    finally:
        del context.solves[cancelled]


class Solve:
    """One driver's `Host`. It holds the inputs and the memory that was reserved until the thread has really ended."""

    def __init__(
        self, context: ContextState, function: Definition, inputs: Sequence[Handle], listener: Listener | None
    ) -> None:
        self.function, count = function, len(function.params)
        self.arguments: Sequence[Array] = [x.array for x in inputs[:count]]
        self.captured: Sequence[Array] = [x.array for x in inputs[count:]]
        self.budget = Budget(1, context.ledger.room(), context.ledger.pool)
        self._context, self._inputs, self._listener = context, inputs, listener
        self._loop = asyncio.get_running_loop()
        self._stopped = threading.Event()
        self._reserved, self._reported_at = 0, 0.0

    async def run(self, driver: Callable[[], T], owner: Lane | None) -> T:
        context, turns = self._context, self._context.drivers
        if turns.running >= FIXED.max_solves:
            raise ResourceExhaustedError(
                f"the running fits and samplers are at {FIXED.named('max_solves')}.", status=429
            )
        turns.running += 1
        context.solves[self._stopped] = owner
        for handle in self._inputs:
            handle.hold()
        try:
            async with background_tasks() as tasks:  # which waits for the thread, even if this is cancelled
                work = anyio.to_thread.run_sync(self._drive, driver, turns.cores, limiter=anyio.CapacityLimiter(1))
                outcome = submit(tasks, work, "solve")
                # If this is cancelled, nobody takes the driver's error, and asyncio would log that.
                outcome.add_done_callback(lambda _: outcome.cancelled() or outcome.exception())
                try:
                    return await asyncio.shield(outcome)
                finally:
                    self._stopped.set()
        finally:
            turns.running -= 1
            del context.solves[self._stopped]
            context.ledger.promise(-self._reserved)
            for handle in self._inputs:
                handle.drop()
            context.engine.pump()

    def _drive(self, driver: Callable[[], T], cores: threading.Semaphore) -> T:
        def steps() -> Stages[T]:
            yield from ()
            return driver()

        with closing(Pausable(steps())) as pausable:
            try:
                while not self._stopped.is_set():
                    with cores:
                        pausable.advance(_SLICE_S)
                    time.sleep(_BREAK_S)
            except StopIteration as done:
                result: T = done.value
                return result
        raise CancelledError("it was cancelled before it had an answer.")

    @property
    def cores(self) -> int:
        return self._context.drivers.share

    def plan(self, work: Traceable, extras: Sequence[Spec]) -> ConcreteFunction:
        count = len(self.arguments)
        signature = (*(x.spec for x in self._inputs[:count]), *extras)
        ask = from_tensors([*self._inputs[:count], *[None] * len(extras), *self._inputs[count:]])

        def traced() -> ConcreteFunction:
            concrete = work.specialised(signature, ask)
            routine_for(concrete.bound)
            return concrete

        return self._on_loop(traced)

    def reserve(self, what: str, nbytes: int) -> None:
        def promised() -> None:
            self._context.ledger.require(what, nbytes)
            self._context.ledger.promise(nbytes)
            self._reserved += nbytes

        if nbytes >= LARGE_BYTES:
            self._on_loop(promised)

    def report(self, progress: Progress) -> None:
        if self._listener is not None and (now := time.monotonic()) > self._reported_at + _REPORT_EVERY_S:
            self._reported_at = now
            self._loop.call_soon_threadsafe(self._listener, progress)

    def _on_loop(self, work: Callable[[], T]) -> T:
        """Functions and ledgers belong to the event loop."""
        outcome = asyncio.run_coroutine_threadsafe(in_turns(work, TurnQueue.TRACING), self._loop)
        with ExitStack() as cleanup:
            cleanup.callback(outcome.cancel)
            while not concurrent.futures.wait([outcome], _SLICE_S).done:
                pause()
        return outcome.result()
