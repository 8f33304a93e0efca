"""Keeps an event loop polling for a moment when a message is about to come.

Waking a sleeping process takes some 30 microseconds, which is a third of a small round trip at each end.
"""

import asyncio
import os
import time

_WINDOW_S = 0.0004
# With one CPU, polling would only keep the other end from running.
_HAS_SPARE_CPU = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) > 1


class Poller:
    """It polls only while messages keep coming within the window, so a slow exchange costs nothing."""

    def __init__(self) -> None:
        self._call_soon = asyncio.get_running_loop().call_soon
        self._deadline = 0.0
        self._worthwhile = self._expecting = self._scheduled = False

    def expect(self) -> None:
        self._deadline = time.perf_counter() + _WINDOW_S
        self._expecting = self._worthwhile and _HAS_SPARE_CPU
        if self._expecting and not self._scheduled:
            self._scheduled = True
            self._call_soon(self._poll)

    def arrived(self) -> None:
        self._worthwhile = time.perf_counter() < self._deadline
        self._expecting = False

    def _poll(self) -> None:
        """A loop with a callback ready looks at its sockets without sleeping."""
        self._scheduled = self._expecting and time.perf_counter() < self._deadline
        if self._scheduled:
            os.sched_yield()
            self._call_soon(self._poll)
