"""Sends a connection's buffered commands, and waits for their results with `await` or by blocking."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from types import CoroutineType
from typing import Any

from anyio.from_thread import BlockingPortal
from msgspec import json

from tapewire.client.dispatch.batch import BatchBuilder
from tapewire.client.dispatch.blocking import BlockingCall, Finish, Outbox
from tapewire.client.transport.channel import Channel
from tapewire.wire import commands
from tapewire.wire.errors import DeadlineExceededError, FailedPreconditionError
from tapewire.wire.replies import Progress

_CANCEL_AGAIN_S = 0.05
_LOCK_POLL_S = 0.01


class Sender:
    """The half of a `Session` that talks to the service. It owns the unsent batch, and the lock that guards it.

    A blocking connection has a `portal` and an `outbox` to the event loop's thread, and its callers are threads.
    Otherwise they are tasks. The `owner` is the caller that has the context's default lane; a shared context has none.
    """

    def __init__(
        self, channel: Channel, limits: Mapping[str, int], owner: object, portal: BlockingPortal | None
    ) -> None:
        self.channel, self.http, self.path = channel, channel.http, channel.context_path
        self.portal = portal
        self.outbox = None if portal is None else Outbox(channel)
        self.caller: Callable[[], object] = asyncio.current_task if portal is None else threading.current_thread
        self.lock = threading.RLock()
        self.batch = BatchBuilder(owner, limits)
        self._loop_thread = threading.get_ident()

    def on_event_loop(self) -> bool:
        """For a blocking connection, that is in a callback such as `progress`."""
        return threading.get_ident() == self._loop_thread

    def flush_if_full(self) -> None:
        if self.batch.is_full():
            self.flush()
        elif self.batch.ends_novel_block() and self.portal is None and self.channel.socket is not None:
            self.channel.send(self.channel.next_frame(self.batch.take([], midway=True), None))

    def flush(self) -> None:
        flushed = self.round_trip([], None, list)
        if asyncio.iscoroutine(flushed):
            flushed.close()

    def round_trip(self, waiting: list[Any], timeout_s: float | None, then: Callable[[list[Any]], Any]) -> Any:
        """Sends all that is buffered, then `waiting`. Gives `then` of their results, or an awaitable of that."""
        if timeout_s is None:
            return self._send(waiting, None, lambda sent: _finish(sent, then))
        grace_s = self.http.retries.grace_s
        return self._send(waiting, timeout_s, lambda sent: _finish_within(sent, then, timeout_s, grace_s))

    def long_trip(
        self,
        command: commands.Estimation,
        timeout_s: float | None,
        listener: Callable[[Progress], object] | None,
        then: Callable[[list[Any]], Any],
    ) -> Any:
        """A `round_trip` for work that reports its progress, and that ends if the caller stops waiting."""
        follow, grace_s = self.channel.follow, self.http.retries.grace_s
        if timeout_s is None:
            return self._send([command], None, lambda sent: _finish(follow(sent, listener), then))
        return self._send(
            [command], timeout_s, lambda sent: _finish_within(follow(sent, listener), then, timeout_s, grace_s)
        )

    def cancel(self, everything: bool) -> Any:
        """In order; and if that is held up, perhaps by the work to be cancelled, also past the frames before it."""
        command = commands.Cancel(all=everything)
        urgent = json.encode(commands.Batch(commands=[commands.Lane(name=self.batch.lane_of(self.caller())), command]))

        def overtake(_: float | None) -> Awaitable[object]:
            return self.http.once("POST", f"{self.path}/batch", [urgent], params={"timeout_s": _CANCEL_AGAIN_S})

        async def finish(sent: asyncio.Future[list[Any]]) -> None:
            while not (await asyncio.wait([sent], timeout=_CANCEL_AGAIN_S))[0]:
                with suppress(DeadlineExceededError):
                    await self.http.retries.run(overtake)
            await sent

        return self._send([command], None, finish)

    async def release_all(self) -> None:
        """The last frame to a context that lives on. It runs on the event loop, whatever the kind of connection."""
        while not self.lock.acquire(blocking=False):  # the thread that holds it may be waiting for this loop
            await asyncio.sleep(_LOCK_POLL_S)
        try:
            if self.outbox is not None:
                self.outbox.send_all()
            self.batch.release_all()
            sent = self.channel.send(self.channel.next_frame(self.batch.take([]), None))
        finally:
            self.lock.release()
        await sent

    def _send(self, waiting: list[Any], timeout_s: float | None, finish: Finish) -> Any:
        """`finish` of the frame's future; or, for a blocking connection, its result."""
        with self.lock:
            if (caller := self.caller()) is not self.batch.caller:
                self.batch.switch(caller)
            if self.outbox is None:
                return finish(self.channel.send(self.channel.next_frame(self.batch.take(waiting), timeout_s)))
            if self.on_event_loop():
                raise FailedPreconditionError("a callback cannot wait for the connection that is calling it.")
            if self.channel.failure is not None:
                self.batch.take([])
                raise self.channel.failure.with_fields()
            call = BlockingCall(timeout_s, finish)
            # In one statement, with no call between the two at which Ctrl-C could lose the batch.
            self.outbox.batches.append((self.batch.take(waiting), call))
        return self.outbox.wait(call)


async def _finish(results: Awaitable[list[Any]], then: Callable[[list[Any]], Any]) -> Any:
    outcome = then(await results)
    return await outcome if type(outcome) is CoroutineType else outcome


async def _finish_within(
    results: Awaitable[list[Any]], then: Callable[[list[Any]], Any], timeout_s: float, grace_s: float
) -> Any:
    """The service keeps to `timeout_s` itself, but its answer may not get through."""
    results = asyncio.ensure_future(results)
    try:
        await asyncio.wait_for(results, timeout_s + grace_s)
    except TimeoutError:
        raise DeadlineExceededError(
            f"no answer came within timeout_s, which is {timeout_s}; the commands are still being delivered."
        ) from None
    return await _finish(results, then)
