"""Runs long computations on the event loop in short turns, so that everyone else is served meanwhile."""

import asyncio
import enum
import gc
import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, Generic, TypeVar

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import RunVar

from tapewire.app.concurrency import submit
from tapewire.executor.runtime.engine import Engine
from tapewire.gradients.backward import Steps
from tapewire.wire.pauses import Pausable

T = TypeVar("T")

# A job's first turn is taken at once, outside any queue. It is shorter, as many may come in one pass of the loop.
_FIRST_TURN_S = 0.001
_TURN_S = 0.002
_REPLIES_IN_A_PASS = 6


class TurnQueue(enum.Enum):
    """Each gives one turn in each pass of the event loop, first come, first served.

    So a hundred long jobs delay a small request no more than one does, and a crowd of one kind does not delay another.
    """

    COMMANDS = enum.auto()
    TRACING = enum.auto()
    DECODING = enum.auto()
    # It gives a few turns in a pass: a reply holds its tensors until it is out, and all its work is done.
    ENCODING = enum.auto()

    def __init__(self, _: int) -> None:
        self._waiting = RunVar[deque[asyncio.Future[None]]](self.name)

    def next_turn(self) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        if (waiting := self._waiting.get(None)) is None:
            self._waiting.set(waiting := deque())
        if not waiting:
            loop.call_soon(self._give_turns, waiting)
        waiting.append(loop.create_future())
        return waiting[-1]

    def _give_turns(self, waiting: deque[asyncio.Future[None]]) -> None:
        left = _REPLIES_IN_A_PASS if self is TurnQueue.ENCODING else 1
        while waiting and left:
            if not (turn := waiting.popleft()).done():
                turn.set_result(None)
                left -= 1
        if waiting:
            asyncio.get_running_loop().call_soon(self._give_turns, waiting)


class Job(Generic[T]):
    """Steps that take turns. Each yields None, or a future to wait for.

    After a turn it starts the ops that were queued on `engine`. Within a step, a command may have tensors in hand
    that nothing holds yet, so the engine is frozen while a job of the COMMANDS queue is paused there.
    """

    __slots__ = ("_engine", "_queue", "_seconds", "_steps", "result")

    result: T

    def __init__(self, steps: Steps[T], queue: TurnQueue, engine: Engine | None = None) -> None:
        self._steps = Pausable(steps)
        self._queue = queue
        self._engine = engine
        self._seconds = _FIRST_TURN_S

    def take_turn(self) -> asyncio.Future[Any] | None:
        """What to wait for before the next turn, or None once there is a `result`."""
        try:
            if (awaited := self._steps.advance(self._seconds)) is None:
                self._tidy()
            return awaited or self._queue.next_turn()
        except StopIteration as done:
            self.result = done.value
            return None
        finally:
            self._seconds = _TURN_S
            if self._engine is not None:
                if self._queue is TurnQueue.COMMANDS:
                    self._engine.frozen = self._steps.mid_step
                self._engine.pump()

    def _tidy(self) -> None:
        """Deals with what a long job piles up, a little after each turn."""
        if self._steps.mid_step:
            # Python counts allocations less frees, so its young objects could grow to a pause of 150 ms.
            gc.collect(1)
        if self._engine is not None:
            pool = self._engine.ledger.pool
            pool.make_way(max(pool.promised - pool.live, 0))

    async def finish(self, awaited: asyncio.Future[Any] | None) -> T:
        """Takes the turns that are left, where `awaited` is from the last. If this is cancelled, the steps end."""
        try:
            while awaited is not None:
                await asyncio.wait([awaited])
                awaited = self.take_turn()
            return self.result
        finally:
            self.close()

    def close(self) -> None:
        was_mid_step = self._steps.mid_step
        self._steps.close()
        if was_mid_step and self._engine is not None and self._queue is TurnQueue.COMMANDS:
            self._engine.frozen = False
            self._engine.pump()


async def in_turns(work: Callable[[], T], queue: TurnQueue) -> T:
    """For a plain function that calls `pause`, and touches no engine."""

    def steps() -> Steps[T]:
        yield from ()
        return work()

    job = Job(steps(), queue)
    return await job.finish(job.take_turn())


async def on_thread(work: Callable[[], T]) -> T:
    """Like `in_turns`, for work whose single steps on arrays may be long. If cancelled, it ends at its next `pause`."""
    abandoned = threading.Event()

    def steps() -> Steps[T]:
        yield from ()
        return work()

    def run() -> Any:
        with closing(Pausable(steps())) as pausable:
            try:
                while not abandoned.is_set():
                    pausable.advance(_TURN_S)
            except StopIteration as done:
                return done.value

    try:
        return await anyio.to_thread.run_sync(run, abandon_on_cancel=True)  # type: ignore[no-any-return]
    finally:
        abandoned.set()


def as_task(steps: Steps[T], engine: Engine, tasks: TaskGroup, name: str) -> Generator[Any, None, T]:
    """Steps that end before their first yield run in place. Others go on as a task, which the caller awaits."""
    try:
        next(steps)
    except StopIteration as done:
        result: T = done.value
        return result
    job = Job(steps, TurnQueue.COMMANDS, engine)
    task = submit(tasks, job.finish(TurnQueue.COMMANDS.next_turn()), name)
    try:
        yield task
    finally:
        if not task.done():
            task.cancel()
            job.close()
    return task.result()
