"""The kernel threads. None of them ever waits for another, or for the event loop, so one is enough."""

import functools
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable

import numpy as np
import threadpoolctl

from tapewire.executor.ops.record import Part
from tapewire.executor.runtime.inline import LoopAllowance
from tapewire.executor.runtime.kernels import Work
from tapewire.executor.runtime.peers import Wakeup

_log = logging.getLogger("tapewire")


class _SingleThreadedBlas:
    """Large kernels are split across the pool, so BLAS must not start threads of its own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runners = 0
        self._limits: list[threadpoolctl.threadpool_limits] = []

    def enter(self) -> None:
        with self._lock:
            self._runners += 1
        self.apply()

    def apply(self) -> None:
        with self._lock:
            if self._runners:
                self._limits.append(threadpoolctl.threadpool_limits(1, "blas"))

    def leave(self) -> None:
        with self._lock:
            self._runners -= 1
            while self._limits and not self._runners:
                self._limits.pop().restore_original_limits()


BLAS = _SingleThreadedBlas()


class _Job:
    __slots__ = ("done", "error", "parts", "unfinished", "work")

    def __init__(self, work: Work[None], done: Callable[[], None]) -> None:
        self.work = work
        self.done = done
        self.parts: deque[Part] = deque()
        self.unfinished = 0
        self.error: Exception | None = None


class Drivers:
    """The fits and samplers, which have threads of their own, but take turns on no more cores than the kernels have."""

    def __init__(self, threads: int) -> None:
        self.running = 0
        self.cores = threading.Semaphore(threads)
        self._threads = threads

    @property
    def share(self) -> int:
        """Of the threads, for each that is running."""
        return max(1, self._threads // max(1, self.running))


class Runner:
    """One queue, first in and first out. Each context keeps only a few jobs in it, so they take turns."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.drivers = Drivers(threads)
        # For the work that is kept from them.
        self.loop_allowance = LoopAllowance()
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._counting = threading.Lock()
        BLAS.enter()
        self._pool = [
            threading.Thread(target=self._serve, name=f"tapewire-kernel-{i}", daemon=True) for i in range(threads)
        ]
        for thread in self._pool:
            thread.start()

    def submit(self, work: Work[None], done: Callable[[], None]) -> None:
        """`done` is called on a kernel thread."""
        self._queue.put(functools.partial(self._advance, _Job(work, done)))

    def close(self) -> None:
        """Call it once all jobs are done. It blocks until the threads have ended."""
        pool, self._pool = self._pool, []
        for _ in pool:
            self._queue.put(None)
        for thread in pool:
            thread.join()
        if pool:
            BLAS.leave()

    def _serve(self) -> None:
        np.seterr(all="ignore")
        while task := self._queue.get():
            task()
            del task  # it would keep the last job's arrays alive

    def _advance(self, job: _Job) -> None:
        while True:
            error, job.error = job.error, None
            try:
                parts = job.work.throw(error) if error else next(job.work)
            except Exception as end:
                if not isinstance(end, StopIteration):
                    _log.exception("a job failed outside any kernel")
                job.done()
                return
            if parts:
                job.unfinished = len(parts)
                job.parts = deque(parts)
                for _ in range(min(len(parts), self.threads) - 1):
                    self._queue.put(functools.partial(self._help, job, job.parts))
                if not self._run_parts(job, job.parts):
                    return
            elif type(parts) is Wakeup:
                parts.when_rung(functools.partial(self._queue.put, functools.partial(self._advance, job)))
                return
            elif not self._queue.empty():
                self._queue.put(functools.partial(self._advance, job))
                return

    def _help(self, job: _Job, parts: deque[Part]) -> None:
        if self._run_parts(job, parts):
            self._advance(job)

    def _run_parts(self, job: _Job, parts: deque[Part]) -> bool:
        """Whether this thread finished the last one, and so must carry on with the job."""
        while True:
            try:
                part = parts.popleft()
            except IndexError:
                return False
            try:
                part()
            except Exception as error:
                job.error = error
            with self._counting:
                job.unfinished -= 1
                if job.unfinished == 0:
                    return True
            if parts and not self._queue.empty():
                self._queue.put(functools.partial(self._help, job, parts))
                return False
