"""The service's resident memory, as Linux reports it."""

import contextlib
import re
from pathlib import Path

import numpy as np

import tapewire.client as tw
from benchmarks import inputs
from benchmarks.contenders import tapewire
from benchmarks.processes import Contender, tapewire_server
from benchmarks.rows import NETWORKS, SMALL

STEPS = 20_000
# Long enough for a network to be compiled, and then to run.
TRAINING_S = 7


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


def _while_training(row, contender, process, seconds):
    """The peak RSS, and how far that is above the RSS before the first step."""
    with contextlib.closing(contender):
        contender.prepare(row.work, row.arguments, steps=0)
        before = _megabytes(process, "VmRSS")
        contender.time(seconds)
        peak = _megabytes(process, "VmHWM")
    return f"{peak:.0f} MB (+{peak - before:.0f})"


def over_networks():
    """Each in a fresh process."""
    lines = ["| Peak RSS, and its rise from before the first step | Tapewire | PyTorch |", "|---|--:|--:|"]
    for row in (row for row in NETWORKS if not row.arguments["is_plain"]):
        with tapewire_server() as (address, process):
            ours = _while_training(row, Contender("tapewire", f"http://{address}"), process, TRAINING_S)
        peer = Contender("torch", None)
        lines.append(f"| {row.title} | {ours} | {_while_training(row, peer, peer.process, 1)} |")
    return "\n".join(lines)
