"""Starts a task that has an owner. The event loop alone would not keep it alive."""

import asyncio
from collections.abc import Coroutine
from typing import Any


def spawn(owned: set[asyncio.Task[None]], work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """It is in `owned` until it ends."""
    task = asyncio.create_task(work)
    owned.add(task)
    task.add_done_callback(owned.discard)
    return task
