"""Makes a model's file from a context's function."""

import time
from contextlib import AsyncExitStack

import numpy as np

from tapewire.app.actor import Actor, Disconnect, within
from tapewire.app.models.files import reserved
from tapewire.app.storage.snapshot import Encoded, Snapshot, snapshot_of
from tapewire.app.storage.threads import off_loop


async def model_file(
    actor: Actor, function: str, timeout_s: float | None = None, disconnect: Disconnect | None = None
) -> memoryview:
    """A checkpoint of only that function, what it calls and what those use, once their values are computed."""
    taken: list[Snapshot] = []
    actor.requests += 1
    try:
        async with AsyncExitStack() as stack:

            async def take() -> None:
                taken.append(await stack.enter_async_context(snapshot_of(actor, function)))
                await taken[0].computed()

            await within(take(), timeout_s, disconnect)
            encoded = await off_loop(taken[0].encode)
            with reserved(actor.context.ledger.pool, "the model's file", encoded.size):
                return await off_loop(_joined, encoded)
    finally:
        actor.requests -= 1
        actor.last_used = time.monotonic()


def _joined(encoded: Encoded) -> memoryview:
    """A chunk at a time, since one `join` would hold the GIL throughout."""
    data, end = np.empty(encoded.size, np.uint8).data, 0
    for chunk in encoded.chunks():
        start, end = end, end + len(chunk)
        data[start:end] = chunk
    return data
