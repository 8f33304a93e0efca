"""The scheduler's plugin. It gives each context its seat, and keeps the context's actor alive.

It holds no tensor, and a request passes through it only the first time a front end meets a context.
"""

import asyncio
import time
from collections import Counter
from typing import Any, Literal

import msgspec
from distributed import SchedulerPlugin, Status

from tapewire.app.cluster.calls import HANDLER, NoAnswerError, ask, handler_for, remote
from tapewire.app.cluster.errands import survey
from tapewire.app.cluster.placing import Vitals, load, wait_until_gone
from tapewire.app.cluster.register import Register
from tapewire.app.cluster.seats import KEY_PREFIX, Name, Seat, Seats
from tapewire.wire.errors import UnavailableError

BEAT_S = 0.5
# A worker serves its durable contexts for this long after a beat that was answered.
LEASE_S = 6.0
# Silence is counted in ticks, so that a scheduler that was itself held up blames nobody.
_QUIET_TICKS = 5
_EVICTED_TICKS = round((LEASE_S + 2) / BEAT_S)
# The client in whose name actors are held, as a published dataset's are.
_HOLDER = "tapewire-directory"

# What a worker says of a seat: its context is in memory only, or on disk too, or has ended; or, whatever became of
# the context, the worker does not serve it.
Holding = Literal["memory", "disk", "left", "abandoned"]
_FREED = ("left", "abandoned")


class Orders(msgspec.Struct):
    """The answer to a worker's beat."""

    # By the ids of the services.
    settings: dict[str, dict[str, Any]]
    # The keys of seats that are not this worker's, or no longer.
    void: list[str]
    workers: list[str]


class Overview(msgspec.Struct):
    settings: dict[str, Any]
    # Those that answer, and how many Dask knows of.
    workers: list[str]
    members: int
    # The smallest among the workers that answer.
    memory_limit: int | None
    # Whether the ids under --data-dir are known, and those of them that have no seat.
    listed: bool
    unseated: list[Name]


class Roll(msgspec.Struct):
    """One tenant's contexts, by id."""

    # With their workers.
    seated: dict[str, str]
    stored: list[str]
    lost: list[str]


class Directory(SchedulerPlugin):
    name = HANDLER
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self.register = Register()
        self._scheduler = scheduler
        self._services: dict[str, Seats] = {}
        self._surveys: dict[str, asyncio.Task[None]] = {}
        self._listed: set[str] = set()
        self._silence: Counter[str] = Counter()
        self._vitals: dict[str, Vitals] = {}
        self._leaving: dict[str, asyncio.Task[None]] = {}
        self._evicted: dict[str, set[str]] = {}
        self._reports: dict[str, dict[str, tuple[float, bytes]]] = {}
        self._ticking = asyncio.create_task(self._keep_ticking())
        scheduler.handlers[HANDLER] = handler_for(self)

    async def close(self) -> None:
        for task in (self._ticking, *self._surveys.values(), *self._leaving.values()):
            task.cancel()

    def remove_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        """Dask also removes workers that still run, so a durable context's seat is kept until its lease is over."""
        lease_left_s = (_EVICTED_TICKS - self._silence.pop(worker, 0)) * BEAT_S
        self._vitals.pop(worker, None)
        self._evicted.pop(worker, None)
        self.register.lose(worker)
        held = [(seats, s) for seats in self._services.values() for s in seats.by_key.values() if s.worker == worker]
        self._lose([(seats, seat) for seats, seat in held if seat.name not in seats.stored])

        async def see_off() -> None:
            await wait_until_gone(worker, lease_left_s)
            self._lose(held)
            if self._leaving.get(worker) is asyncio.current_task():
                del self._leaving[worker]

        if held:
            self._leaving[worker] = asyncio.create_task(see_off())

    def _lose(self, held: list[tuple[Seats, Seat]]) -> None:
        for seats, seat in held:
            if seat.key in seats.by_key:
                seats.lose(seat, time.monotonic())
                self._release(seat)

    @remote
    async def join(self, service: str, settings: dict[str, Any], overrules: bool) -> dict[str, Any]:
        """A front end's first call. Gives the settings that were in force."""
        seats = self._services.setdefault(service, Seats(settings))
        before = seats.settings
        if overrules:
            seats.settings = settings
            self.register.serve_only(service, settings["model"])
        if not settings["data_dir"]:
            self._listed.add(service)
        return before

    @remote
    async def overview(self, service: str) -> Overview:
        seats = self._seats(service)
        unseated = [name for name in seats.stored if name not in seats.by_name]
        workers, members = self._answering(), len(self._scheduler.workers)
        limits = [seats.settings["memory_limit"], *(self._vitals[worker].room for worker in workers)]
        memory_limit = min(filter(None, limits), default=None)
        return Overview(seats.settings, workers, members, memory_limit, service in self._listed, unseated)

    @remote
    async def find(self, service: str, name: Name) -> Seat | None:
        seats = self._listed_seats(service)
        if (seat := seats.by_name.get(name)) and seat.worker in self._leaving:
            await asyncio.wait([self._leaving[seat.worker]], timeout=BEAT_S)
            seat = seats.by_name.get(name)
        if seat and name in seats.stored and self._silence[seat.worker] > _EVICTED_TICKS and self._answering():
            # Its lease has run out, so it has stopped serving the context even if it still runs.
            self._evicted.setdefault(seat.worker, set()).add(seat.key)
            seats.free(seat)
            self._release(seat)
        return seats.find(name, self._choose, time.monotonic())

    @remote
    async def claim(self, service: str, tenant: str, context: str | None, retry_key: str | None) -> Seat:
        return self._listed_seats(service).claim(tenant, context, retry_key, self._choose, time.monotonic())

    @remote
    async def forget(self, service: str, name: Name) -> None:
        """Deletes a context that was lost."""
        self._seats(service).lost.pop(name, None)

    @remote
    async def roll(self, service: str, tenant: str) -> Roll:
        seats = self._listed_seats(service)
        # A seat that no actor has taken is no context: its creation may have been answered with 503.
        taken = (seat for seat in seats.by_name.values() if seat.taken and seat.name.tenant == tenant)
        seated = {seat.name.context: seat.worker for seat in taken}
        return Roll(seated, *([n.context for n in names if n.tenant == tenant] for names in (seats.stored, seats.lost)))

    @remote
    async def compare(self, group: str, front_end: str, report: bytes) -> list[tuple[float, bytes]]:
        """The latest report of each front end that shares a port with this one, and its age."""
        now, reports = time.monotonic(), self._reports.setdefault(group, {})
        reports[front_end] = now, report
        return [(now - when, report) for when, report in reports.values()]

    @remote
    async def beat(self, worker: str, vitals: Vitals, changes: dict[str, Holding]) -> Orders:
        evicted = self._evicted.get(worker, set())
        evicted -= {key for key, holding in changes.items() if holding in _FREED}
        void = [*evicted, *(key for key, holding in changes.items() if not self._note(worker, key, holding))]
        if worker in self._scheduler.workers:
            self._silence[worker], self._vitals[worker] = 0, vitals
            self._survey_by(worker)
        else:
            raise UnavailableError("the scheduler does not know this worker.")
        return Orders({service: seats.settings for service, seats in self._services.items()}, void, self._answering())

    def _note(self, worker: str, key: str, holding: Holding) -> bool:
        """False if the worker claims a seat that is not its own."""
        for seats in self._services.values():
            if (seat := seats.by_key.get(key)) is not None and seat.worker == worker:
                if holding == "disk":
                    seats.stored.add(seat.name)
                elif seat.taken and holding != "abandoned":  # a new actor has yet to look at the disk
                    seats.stored.discard(seat.name)
                if holding in _FREED:
                    seats.free(seat)
                    self._release(seat)
                elif not seat.taken:
                    seat.taken = True
                    self._scheduler.client_desires_keys([key], _HOLDER)
                return True
        return holding in _FREED

    def _release(self, seat: Seat) -> None:
        if seat.taken and _HOLDER in self._scheduler.clients:
            self._scheduler.client_releases_keys([seat.key], _HOLDER)

    def _seats(self, service: str) -> Seats:
        if service not in self._services:
            raise UnavailableError("the scheduler has just restarted, and nothing ran; try again shortly.")
        return self._services[service]

    def _listed_seats(self, service: str) -> Seats:
        seats = self._seats(service)
        if service not in self._listed:
            raise UnavailableError("no worker has read --data-dir yet, and nothing ran; try again shortly.")
        return seats

    def _answering(self) -> list[str]:
        return sorted(worker for worker, ticks in self._silence.items() if ticks <= _QUIET_TICKS)

    def _choose(self, wanted: str | None) -> str:
        # A worker that Dask has paused, for lack of memory, would not start an actor.
        workers = [w for w in self._answering() if self._scheduler.workers[w].status == Status.running]
        if not workers:
            raise UnavailableError("the cluster has no worker that takes work, and nothing ran; try again shortly.")
        return wanted if wanted in workers else min(workers, key=self._load)

    def _load(self, worker: str) -> float:
        state = self._scheduler.workers[worker]
        contexts = sum(seats.per_worker[worker] for seats in self._services.values())
        other_tasks = sum(task.prefix.name != KEY_PREFIX for task in state.processing)
        return load(self._vitals[worker], contexts, other_tasks, state.nthreads)

    def _survey_by(self, worker: str) -> None:
        for service in self._services.keys() - self._listed:
            if service not in self._surveys or self._surveys[service].done():
                self._surveys[service] = asyncio.create_task(self._survey(service, worker))

    async def _survey(self, service: str, worker: str) -> None:
        """Once, before any context is seated: it also clears away files that are half written."""
        try:
            found = await ask(self._scheduler.rpc(worker), survey, service, patience_s=None)
        except (NoAnswerError, UnavailableError):
            await asyncio.sleep(LEASE_S)  # the worker has logged why
        else:
            self._services[service].stored.update(found)
            self._listed.add(service)

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(BEAT_S)
            self._silence.update(list(self._silence))
            self.register.tidy()
            for seats in self._services.values():
                seats.tidy(time.monotonic())
