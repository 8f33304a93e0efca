"""Receives the rest of a long body from the socket straight into its block, past the HTTP parser and its copies."""

import asyncio
from collections.abc import Callable

# The loop makes up to 32 reads in one turn, during which nobody else is served.
_READ_BYTES = 512 << 10


class Inflow(asyncio.BufferedProtocol):
    """Stands in for a connection's protocol. `ended` gives whether the target was filled."""

    def __init__(
        self, transport: asyncio.Transport, usual: asyncio.Protocol, target: memoryview, count: Callable[[int], None]
    ) -> None:
        self.ended: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._transport, self._usual, self._count = transport, usual, count
        self._left = target

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._left[:_READ_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        self._left = self._left[nbytes:]
        self._count(nbytes)
        if not self._left:  # what follows is the next request's
            self._transport.pause_reading()
            self._end(True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._usual.connection_lost(exc)
        self._end(False)

    def pause_writing(self) -> None:
        self._usual.pause_writing()

    def resume_writing(self) -> None:
        self._usual.resume_writing()

    def _end(self, is_filled: bool) -> None:
        if not self.ended.done():
            self.ended.set_result(is_filled)
