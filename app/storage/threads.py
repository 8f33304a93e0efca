"""Runs blocking work away from the event loop."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


async def off_loop(function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """A thread cannot be stopped, so a cancelled caller waits for it, and keeps hold of what it reads."""
    work = asyncio.get_running_loop().run_in_executor(None, function, *arguments)
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        while not work.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([work])
        work.exception()  # nobody wants the outcome, and asyncio would log a failure
        raise
