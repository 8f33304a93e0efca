"""A context's actor: one task and one bounded mailbox, through which every change to the context passes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import anyio

from tapewire.app.concurrency import Disconnect, within
from tapewire.app.contexts.execution import CommandBatch, Execution
from tapewire.app.contexts.state import ContextState
from tapewire.app.turns import Job, TurnQueue
from tapewire.executor.ops.spec import LARGE_BYTES
from tapewire.executor.overhead import OVERHEAD
from tapewire.gradients.backward import Steps
from tapewire.wire import commands
from tapewire.wire.errors import NotFoundError, ResourceExhaustedError
from tapewire.wire.limits import FIXED

T = TypeVar("T")

_log = logging.getLogger("tapewire")
# A queue this long is also full when the memory limit has no room for the ops of one more request.
_LONG_QUEUE, _REQUEST_BYTES = 1024, 16 << 20


class _Message(NamedTuple):
    job: Job[None]
    # What the job waits for, if it has had its first turn.
    awaited: asyncio.Future[Any] | None
    done: asyncio.Future[None]


class Actor:
    """The only writer of one context's state. Routes and streams hand it commands, and it runs them in order.

    It owns the mailbox and the task that empties it. That task runs in the service's task group until `close`.
    """

    def __init__(self, context: ContextState) -> None:
        self.context = context
        self.last_used = time.monotonic()
        self.requests = 0
        # Messages in the mailbox or in hand.
        self._unfinished = 0
        self._closed = False
        # In sync mode, the cancels that are in the mailbox.
        self._cancels: list[Execution] = []
        self._sender, self._mailbox = anyio.create_memory_object_stream[_Message](context.settings.max_mailbox)
        self._task = context.tasks.create_task(self._serve(), name=f"context {context.name}")

    async def ask(self, request: CommandBatch, disconnect: Disconnect | None = None) -> Execution:
        """Runs a request and waits for its results. The caller closes them once the reply is sent."""
        execution = Execution(self.context, request)
        try:
            accepted = None
            if not self.crowded(request):
                accepted = self.post(execution)
                if accepted is None and execution.pending() is None:
                    execution.conclude()
                    return execution
                await within(self.settle(execution, accepted), request.timeout_s, disconnect)
            else:
                await within(self._when_there_is_room(execution), request.timeout_s, disconnect)
        except BaseException:
            execution.close()
            raise
        return execution

    def crowded(self, request: CommandBatch) -> bool:
        scheduler = self.context.engine.scheduler
        queued = len(scheduler.pending)
        # Uploads take their memory at once, and the queue keeps those that it has yet to read, named or not.
        uploaded = sum(part.nbytes for part in request.parts) if queued else 0
        if uploaded >= LARGE_BYTES and not scheduler.leaves_room(uploaded):
            return True
        is_full = queued >= self.context.settings.max_queued_ops or (
            queued > _LONG_QUEUE and OVERHEAD.would_be_short(_REQUEST_BYTES)
        )
        return is_full and any(
            isinstance(command, commands.Op | commands.Derivative | commands.Point) for command in request.commands
        )

    async def room(self, request: CommandBatch) -> None:
        """Backpressure: a request that would add work, or take its memory, waits until the queue is half empty."""
        engine, most = self.context.engine, self.context.settings.max_queued_ops
        while self.crowded(request):
            await (engine.drained(spare=min(len(engine.scheduler.pending), most) // 2) or asyncio.sleep(0))

    def post(self, execution: Execution) -> asyncio.Future[None] | None:
        """None if its commands have all been run already; else a future for that."""
        if self.context.options.mode != "sync":
            if self.context.awaits_value:
                self._cancel_now(execution.request)
            return self._send(execution.steps())
        is_cancel = self._unfinished and self._cancel_now(execution.request)
        accepted = self._send(self._in_sync_mode(execution))
        if is_cancel:
            self._cancels.append(execution)
        return accepted

    async def settle(self, execution: Execution, accepted: asyncio.Future[None] | None) -> None:
        self.requests += 1
        try:
            if accepted is not None:
                await asyncio.shield(accepted)
            while (future := execution.pending()) is not None:
                await future
            execution.conclude()
        finally:
            self.requests -= 1
            self.last_used = time.monotonic()

    async def call(self, function: Callable[[ContextState], T]) -> T:
        """Runs `function` between two requests."""
        outcome: list[Any] = []

        def steps() -> Steps[None]:
            try:
                outcome.extend([function(self.context), None])
            except Exception as error:
                outcome.extend([None, error])
            yield from ()

        if (done := self._send(steps())) is not None:
            await asyncio.shield(done)
        if outcome[1] is not None:
            raise outcome[1]
        result: T = outcome[0]
        return result

    @contextlib.contextmanager
    def in_use(self) -> Iterator["Actor"]:
        """Keeps the context from expiring while a file is on its way."""
        self.requests += 1
        try:
            yield self
        finally:
            self.requests -= 1
            self.last_used = time.monotonic()

    def tidy(self, now: float) -> None:
        if not self._unfinished:
            self.context.expire_scopes(now)
            self.context.engine.pump()

    async def close(self) -> None:
        """Ends all its work, settles everyone who waits, and returns once its kernels have stopped."""
        with anyio.CancelScope(shield=True):  # its kernels must stop even if the service's task group has failed
            if not self._closed:
                self._closed = True
                self._task.cancel()
                await self._task.wait()
                self._sender.close()
                with self._mailbox:
                    async for message in self._mailbox:
                        message.job.close()
                        self._abandon(message)
                self.context.close()
                self.context.engine.pump()
            await (self.context.engine.drained() or asyncio.sleep(0))

    async def _when_there_is_room(self, execution: Execution) -> None:
        try:
            async with asyncio.timeout(FIXED.queue_wait_s):
                await self.room(execution.request)
        except TimeoutError:
            limit = self.context.settings.max_queued_ops
            raise ResourceExhaustedError(
                f"the context's queue is at --max-queued-ops, which is {limit}, or at --memory-limit; try again later.",
                status=429,
            ) from None
        await self.settle(execution, self.post(execution))

    def _in_sync_mode(self, execution: Execution) -> Steps[None]:
        """A cancel further back in the mailbox also ends the work that is queued after it came."""
        if execution in self._cancels:
            self._cancels.remove(execution)
        with contextlib.closing(execution.steps()) as steps:
            for awaited in steps:
                for cancel in self._cancels if awaited is not None else ():
                    self._cancel_now(cancel.request)
                yield awaited

    def _cancel_now(self, request: CommandBatch) -> bool:
        """The mailbox may be waiting for the very work that a cancel is to end. False if it is none."""
        context = self.context
        scope = context.root if request.scope is None else context.scopes.get(request.scope)
        match request.commands:
            case [commands.Cancel() as cancel]:
                name = ""
            case [commands.Lane(name=name), commands.Cancel() as cancel] if not name or commands.is_id(name):
                pass
            case _:
                return False
        if scope:
            context.cancel(scope.lane_named(name), cancel.all)
            context.engine.pump()
        return True

    def _send(self, steps: Steps[None]) -> asyncio.Future[None] | None:
        if self._closed:
            raise self._gone()
        self.last_used = time.monotonic()
        job, awaited = Job(steps, TurnQueue.COMMANDS, self.context.engine), None
        # An idle actor's first turn is taken here, which saves two task switches.
        if not self._unfinished and (awaited := job.take_turn()) is None:
            return None
        message = _Message(job, awaited, asyncio.get_running_loop().create_future())
        try:
            self._sender.send_nowait(message)
        except anyio.WouldBlock:
            limit = self.context.settings.max_mailbox
            raise ResourceExhaustedError(
                f"{limit} requests wait for this context, which is --max-mailbox; try again later.",
                status=429,
            ) from None
        self._unfinished += 1
        return message.done

    async def _serve(self) -> None:
        async for message in self._mailbox:
            try:
                await message.job.finish(message.awaited or message.job.take_turn())
                message.done.set_result(None)
            except Exception as error:
                _log.exception("a request failed outside any command")
                message.done.set_exception(error)
            finally:
                self._unfinished -= 1
                self._abandon(message)

    def _abandon(self, message: _Message) -> None:
        if not message.done.done():
            message.done.set_exception(self._gone())
            message.done.exception()  # its sender may have left, and asyncio would log that

    def _gone(self) -> NotFoundError:
        return NotFoundError(f"the context {self.context.name!r} has been deleted.")
