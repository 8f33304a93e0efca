"""The service's resident memory, as Linux reports it."""

import re
from pathlib import Path

import numpy as np

import tapewire.client as tw
from benchmarks import inputs
from benchmarks.contenders import tapewire
from benchmarks.processes import tapewire_server
from benchmarks.rows import SMALL

STEPS = 20_000


def _megabytes(process, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6


async def over_training():
    with tapewire_server() as (address, process):
        async with tw.connect(f"http://{address}") as ctx:
            step, samples = tapewire.train(ctx, SMALL, traced=False), []
            for count in range(1, STEPS + 1):
                await step()
                if count % (STEPS // 4) == 0:
                    samples.append(_megabytes(process, "VmRSS"))
    return f"RSS after each quarter of {STEPS:,} eager training steps: {', '.join(f'{mb:.1f}' for mb in samples)} MB."


async def over_a_chain():
    with tapewire_server() as (address, process):
        async with tw.connect(f"http://{address}") as ctx:
            before, expected = _megabytes(process, "VmRSS"), np.float32(0.5)
            x = ctx.tensor(np.full(inputs.BULK_BYTES // 4, expected))
            for _ in range(25):
                x, expected = tw.sigmoid(tw.tanh(x * 1.5) + 0.1), 1 / (1 + np.exp(-(np.tanh(expected * 1.5) + 0.1)))
            np.testing.assert_allclose(await tw.mean(x), expected, rtol=1e-5)
            growth = _megabytes(process, "VmHWM") - before
    return (
        f"100 elementwise ops on a 256 MB tensor raise the peak RSS by {growth:.0f} MB, or {growth / 256:.2f} tensors."
    )
