"""Runs a function's graphs for one reply, with nothing stored or recorded. What one gives may call for another."""

import asyncio
from collections.abc import Awaitable, Callable, Generator, Sequence
from contextlib import AsyncExitStack, closing
from typing import Any, TypeAlias, TypeVar

from tapewire.app.concurrency import Disconnect, submit, within
from tapewire.app.contexts.state import ContextState
from tapewire.app.turns import Job, TurnQueue, on_thread
from tapewire.executor.ops.parallel import require_readable
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.engine import Lane
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.functions.static import PendingValueError, from_tensors
from tapewire.gradients.functions.tracing import ConcreteFunction, Traceable, value_of
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import TapewireError

T = TypeVar("T")
# Like a coroutine, but its first part can run at once, in order with the commands around it.
Stages: TypeAlias = Generator[asyncio.Future[Any], None, T]


class Invocation:
    """A function's arguments and captured values as of one moment, and a lane of its own for the work on them.

    Its `stages` give the reply, whose buffers stay as they are until `close`.
    """

    def __init__(
        self,
        context: ContextState,
        lane: Lane,
        function: Traceable,
        arguments: Sequence[Handle],
        stages: Callable[["Invocation"], Stages[Any]],
    ) -> None:
        self.lane = lane
        self._tasks = context.tasks
        self.arguments = list(arguments)
        self._captured = [value_of(context.local(capture)) for capture in function.captures]
        self._held = [x for x in self.arguments + self._captured if x.buffer is not None]
        self.facts: Any = None
        self._results: list[Handle] = []
        self._awaited: asyncio.Future[Any] | None = None
        for handle in self._held:
            handle.hold()
        self.stages = stages(self)

    @property
    def inputs(self) -> list[Handle]:
        return self.arguments + self._captured

    def keep(self, handle: Handle) -> Handle:
        """Holds a result until `close`. One that nothing holds would not outlast a pause."""
        handle.hold()
        self._held.append(handle)
        return handle

    def specialised(
        self, work: Traceable, arguments: Sequence[Handle | None], signature: Sequence[Spec] | None = None
    ) -> Stages[ConcreteFunction]:
        """The plan of `work`, which has the function's captures. It waits for any values that decide its shapes.

        An argument may be None, if the `signature` is given and its value must decide nothing.
        """
        specs = tuple(signature or [x.spec for x in arguments if x is not None])
        while True:
            try:
                return work.specialised(specs, from_tensors([*arguments, *self._captured]))
            except PendingValueError as pending:
                handle = pending.handle
            yield from self._arrays([handle])

    def call(self, work: Traceable, arguments: Sequence[Handle] | None = None) -> Stages[list[Array]]:
        """The results of `work`, which writes no capture. Its plan's facts are then in `facts`."""
        arguments = self.arguments if arguments is None else arguments
        concrete = yield from self.specialised(work, arguments)
        self.facts = concrete.facts
        for spec in concrete.bound.outputs if concrete.bound.attrs["graph"].parallel else ():
            require_readable("a value to answer with", spec)
        self.lane.admit(concrete.bound, [], [])
        results = self.lane.apply(concrete.bound, [*arguments, *self._captured])[: concrete.returns]
        for handle in results:
            if handle.buffer is not None:
                handle.buffer.users += 1
                self._results.append(handle)
        return (yield from self._arrays(results))

    def inputs_at(self, positions: Sequence[int]) -> Stages[list[Array]]:
        """The values of some of the arguments and captures, which are counted in that order."""
        inputs = self.inputs
        return self._arrays([inputs[i] for i in positions])

    def on_thread(self, work: Callable[[], T]) -> Stages[T]:
        """For long work that calls `pause`, and touches no engine. It ends soon after `close`."""
        return self.task(on_thread(work))

    def task(self, work: Awaitable[T]) -> Stages[T]:
        """It is cancelled at `close`."""
        self._awaited = outcome = submit(self._tasks, work)
        yield outcome
        return outcome.result()

    def _arrays(self, handles: Sequence[Handle]) -> Stages[list[Array]]:
        for handle in handles:
            while handle.waiters is not None:
                self._awaited = self.lane.engine.computed(handle)
                yield self._awaited
            if handle.error is not None:
                raise handle.error.with_fields()
        return [handle.array for handle in handles]

    def release_results(self) -> None:
        while self._results:
            buffer = self._results.pop().buffer
            assert buffer is not None
            buffer.finish_use()

    def close(self) -> None:
        self.stages.close()
        if self._awaited is not None:
            self._awaited.cancel()
        if self._results or self._held or self.lane.pending:
            self.release_results()
            while self._held:
                self._held.pop().drop()
            if self.lane.pending:
                self.lane.engine.cancel(self.lane)
            self.lane.engine.pump()


class Answer:
    """An invocation that a batch waits for: until nothing is `pending`, and then it takes the `reply`."""

    def __init__(self, invocation: Invocation) -> None:
        """Runs the stages as far as they go without waiting. A failure so far is a refusal, and is raised."""
        self._invocation = invocation
        self._job = Job(invocation.stages, TurnQueue.TRACING, invocation.lane.engine)
        self._awaited: asyncio.Future[None] | None = None
        self._error: TapewireError | None = None
        try:
            self._awaited = next(invocation.stages)
        except StopIteration as end:
            self._job.result = end.value
        except BaseException:
            self.close()
            raise

    def pending(self) -> asyncio.Future[None] | None:
        if self._awaited is not None and self._awaited.done():
            try:
                self._awaited = self._job.take_turn()
            except TapewireError as error:
                self._awaited, self._error = None, error
        return self._awaited

    def reply(self) -> Any:
        if self._error is not None:
            raise self._error.with_fields()
        return self._job.result

    def close(self) -> None:
        self._job.close()
        self._invocation.close()


async def invoke(
    context: ContextState,
    start: Callable[[], Invocation],
    cleanup: AsyncExitStack,
    timeout_s: float | None,
    disconnect: Disconnect | None,
) -> Any:
    """The reply, for a request that changes nothing and so needs no actor. If the caller leaves, even tracing ends."""

    def stages() -> Stages[Any]:
        invocation = start()
        cleanup.callback(invocation.close)
        return (yield from invocation.stages)

    job = Job(stages(), TurnQueue.TRACING, context.engine)
    if (awaited := job.take_turn()) is None:
        return job.result
    with closing(job):
        return await within(job.finish(awaited), timeout_s, disconnect)


def one_call(work: Traceable, reply: Callable[[list[Array]], T]) -> Callable[[Invocation], Stages[T]]:
    """The stages of an invocation that needs just one graph."""

    def stages(invocation: Invocation) -> Stages[T]:
        return reply((yield from invocation.call(work)))

    return stages
