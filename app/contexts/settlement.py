"""Waits for a frame's results by callbacks.

A task would be made just as the frame's kernel starts, and keep the GIL from it for a tenth of a short op's round trip.
"""

import asyncio
import time
from collections.abc import Callable

from tapewire.app.concurrency import timed_out
from tapewire.app.contexts.actor import Actor
from tapewire.app.contexts.execution import Execution
from tapewire.wire.errors import TapewireError


class Settlement:
    """Its `outcome` is what `answer` makes of a concluded execution, or of the error that kept it from concluding.

    The timeout is for the results only. It starts once the commands are `accepted`, as a frame in its turn always runs.
    """

    def __init__(
        self,
        actor: Actor,
        execution: Execution,
        accepted: asyncio.Future[None] | None,
        answer: Callable[[TapewireError | None], bytes],
    ) -> None:
        self.outcome: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._actor, self._execution, self._answer = actor, execution, answer
        self._timer: asyncio.TimerHandle | None = None
        self._begun = self._ended = False
        self.progress = execution.progress
        actor.requests += 1
        if accepted is None:
            self._begin(None)
        else:
            accepted.add_done_callback(self._begin)

    def time_out(self) -> None:
        """Now, or as soon as the commands are accepted."""
        self._execution.request.timeout_s = 0
        if self._begun and not self._ended:
            self._end(timed_out(0))

    def _begin(self, accepted: asyncio.Future[None] | None) -> None:
        self._begun = True
        if accepted is not None and (error := accepted.exception()) is not None:
            self._end(error)
            return
        if (timeout_s := self._execution.request.timeout_s) is not None:
            self._timer = self.outcome.get_loop().call_later(timeout_s, lambda: self._end(timed_out(timeout_s)))
        self._look()

    def _look(self, _: object = None) -> None:
        if self._ended:
            return
        try:
            if (awaited := self._execution.pending()) is not None:
                awaited.add_done_callback(self._look)
                return
            self._execution.conclude()
        except Exception as error:
            self._end(error)
        else:
            self._end(None)

    def _end(self, error: BaseException | None) -> None:
        self._ended = True
        self._actor.requests -= 1
        self._actor.last_used = time.monotonic()
        if self._timer is not None:
            self._timer.cancel()
        try:
            if error is not None and not isinstance(error, TapewireError):
                raise error
            answer = self._answer(error)
            if not self.outcome.done():
                self.outcome.set_result(answer)
        except Exception as bug:
            if not self.outcome.done():
                self.outcome.set_exception(bug)
