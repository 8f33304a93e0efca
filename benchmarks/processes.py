"""The servers and the contenders' processes. Keeping them apart keeps one's thread pools out of another's way."""

import asyncio
import contextlib
import importlib
import inspect
import json
import multiprocessing
import socket
import subprocess
import sys
import time
from typing import NamedTuple

import numpy as np

# Steps whose answers are compared. In training, each depends on all the gradients before it.
COMPARED_STEPS = 4


@contextlib.contextmanager
def server(*arguments):
    """Runs `python -m` of the arguments and a free port. Gives its loopback address and its process."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = probe.getsockname()
    with subprocess.Popen([sys.executable, "-m", *arguments, str(address[1])], stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(1200):
                with contextlib.suppress(ConnectionError), socket.create_connection(address):
                    break
                time.sleep(0.05)
            yield "{}:{}".format(*address), process
        finally:
            process.kill()


def tapewire_server():
    return server("tapewire.app", "serve", "--port")


class Addresses(NamedTuple):
    url: str
    scheduler: str | None


@contextlib.contextmanager
def service(workers):
    """Tapewire on that many workers, of one thread each; with none, as one process."""
    flags = ["--host", "127.0.0.1", "--port", "0", "--workers", str(workers), "--threads", str(max(workers, 1))]
    with subprocess.Popen([sys.executable, "-m", "tapewire.app", "serve", *flags], stderr=subprocess.PIPE) as process:
        try:
            scheduler = None
            for entry in map(json.loads, process.stderr):
                scheduler = entry.get("scheduler", scheduler)
                if entry["message"].startswith("serving on "):
                    yield Addresses(entry["message"].split()[-1], scheduler)
                    return
            raise RuntimeError("the service did not start")
        finally:
            process.terminate()
            process.communicate()


class Steps(NamedTuple):
    # Each is a list of arrays.
    answers: list
    # In seconds.
    times: list


class Contender:
    """One of `contenders/`, in a process of its own, which prepares and times steps when it is told to."""

    def __init__(self, module, address):
        spawning = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawning.Pipe()
        self.process = spawning.Process(target=_main, args=(theirs, module, address), daemon=True)
        self.process.start()
        theirs.close()

    def prepare(self, work, arguments, steps=COMPARED_STEPS):
        """Sets the work up, and takes its first `Steps`."""
        self._pipe.send((work, arguments, steps))
        return self._pipe.recv()

    def time(self, seconds):
        """The time of each step, for about this long."""
        self._pipe.send(seconds)
        return self._pipe.recv()

    def close(self):
        self.process.kill()


def _main(pipe, module, address):
    asyncio.run(_obey(pipe, module, address))


async def _result(value):
    return await value if inspect.isawaitable(value) else value


async def _obey(pipe, module, address):
    contender = importlib.import_module(f"benchmarks.contenders.{module}")
    async with contextlib.AsyncExitStack() as stack:
        while True:
            order = await asyncio.to_thread(pipe.recv)
            if isinstance(order, tuple):
                await stack.aclose()
                target = (
                    await stack.enter_async_context(contender.tw.connect(address)) if module == "tapewire" else address
                )
                step = getattr(contender, order[0])(target, **order[1])
                if module == "tapewire":
                    await target.sync()  # the inputs are resident before the clock starts
                pipe.send(await _first_steps(step, order[2]))
            else:
                pipe.send(await _times(step, order))


async def _first_steps(step, count):
    answers, times = [], []
    for _ in range(count):
        start = time.perf_counter()
        answer = await _result(step())
        times.append(time.perf_counter() - start)
        answer = await _result(answer()) if callable(answer) else answer
        is_arrays = isinstance(answer, list) and hasattr(answer[0], "shape")
        answers.append([np.asarray(x, np.float64) for x in (answer if is_arrays else [answer])])
    return Steps(answers, times)


async def _times(step, seconds):
    times, awaits = [], inspect.iscoroutinefunction(step)
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        await step() if awaits else step()
        times.append(time.perf_counter() - start)
    return times
