"""Gives memory back to the system from time to time.

`tapewire serve` has Python's collector run rarely, for speed. Deleted functions and contexts hold cycles,
so without this they would pile up for hours.
"""

import asyncio
import ctypes
import gc
import sys
import time

from tapewire.app.http.traffic import Traffic

_EVERY_S = 10.0
# A collection stops everything, so going over live objects gets only this share of the time.
_SHARE = 0.005
_POLL_S = 0.25


async def keep_reclaiming(traffic: Traffic, every_s: float = _EVERY_S) -> None:
    # glibc keeps freed memory that lies below any still in use.
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    rest_s, at_start = every_s, sys.getallocatedblocks()
    while True:
        await asyncio.sleep(rest_s)
        overdue = time.monotonic() + every_s
        while traffic.in_flight and time.monotonic() < overdue:
            await asyncio.sleep(_POLL_S)
        blocks, began = sys.getallocatedblocks() - at_start, time.thread_time()
        gc.collect()
        seconds = time.thread_time() - began
        # Time spent on garbage is not saved by resting longer, which would only make for more of it next time.
        surviving = min((sys.getallocatedblocks() - at_start) / max(blocks, 1), 1)
        rest_s = max(every_s, seconds * surviving / _SHARE)
        if trim is not None:
            await asyncio.to_thread(trim, ctypes.c_size_t(0))
