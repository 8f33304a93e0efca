"""The service without its HTTP: the contexts, and the threads, memory and disk that they share."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import anyio.to_thread
import msgspec

from tapewire.app.actor import Actor
from tapewire.app.context import Context
from tapewire.app.settings import Settings
from tapewire.app.storage.durable import Keeper
from tapewire.app.storage.loading import load
from tapewire.app.storage.store import Store
from tapewire.app.streams import Streams
from tapewire.executor.buffers import Pool
from tapewire.executor.runner import Runner
from tapewire.wire.commands import NewContext, check_id
from tapewire.wire.errors import (
    AlreadyExistsError,
    DataLossError,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    TapewireError,
    UnavailableError,
    shown,
)
from tapewire.wire.replies import ContextInfo, ContextSummary

DEFAULT = "default"
_log = logging.getLogger("tapewire")
_TIDY_S = 0.5
_POOL_IDLE_S = 5.0
# The service starts to answer after this long even if stored contexts are still being read.
_REVIVAL_WAIT_S = 5.0
_REVIVAL_RETRY_S = 5.0


class Resident(NamedTuple):
    actor: Actor
    streams: Streams
    epoch: int = 0
    keeper: Keeper | None = None

    async def describe(self) -> ContextInfo:
        info = await self.actor.call(Context.describe)
        return msgspec.structs.replace(info, durable=self.keeper is not None, epoch=self.epoch)


class Tenant:
    """What one API key can see. A service without keys has one tenant, whose name is empty."""

    def __init__(self, service: "Service", name: str) -> None:
        self.name = name
        self.contexts: dict[str, Resident] = {}
        # Ids that are taken but cannot be used, and why: the context is being read, or its file could not be.
        self._withheld: dict[str, TapewireError] = {}
        self._service = service
        # Formulas that come with no context run in this one, which has no name that a route could reach.
        self.formulas = service.start("", NewContext()).actor

    def create(self, options: NewContext) -> Actor:
        """A context that needs no disk. `open` makes any kind."""
        if options.durable or options.restore is not None:
            raise InvalidArgumentError("'durable' and 'restore' wait for the disk, so they need Tenant.open.")
        name = self._free_name(options)
        self.contexts[name] = self._service.start(name, options)
        return self.contexts[name].actor

    async def open(self, options: NewContext) -> Resident:
        """A durable context is on disk by the time this returns. If anything fails, there is no context."""
        if not options.durable and options.restore is None:
            return self.contexts[self.create(options).context.name]
        store, name = self._service.store, self._free_name(options)
        if options.durable:
            options = msgspec.structs.replace(options, ttl_s=None)
        self._withheld[name] = _being_restored(name)
        resident = self._service.start(name, options)
        try:
            if options.durable and await store.contexts(self.name).holds(name):
                raise AlreadyExistsError(f"a durable context {name!r} is under --data-dir; choose another id.")
            if options.restore is not None:
                contents = await store.saves(self.name).read(check_id(options.restore, "save name"))
                await resident.actor.call(lambda context: load(contents, context))
                resident = resident._replace(epoch=1)
            if options.durable:
                keeper = Keeper(resident.actor, store.contexts(self.name), resident.epoch)
                await keeper.save()
                resident = resident._replace(keeper=keeper)
        except BaseException:
            self._service.retire(resident.actor)
            raise
        finally:
            del self._withheld[name]
        self.contexts[name] = resident
        return resident

    def _free_name(self, options: NewContext) -> str:
        name = f"c{secrets.token_hex(8)}" if options.id is None else check_id(options.id, "context id")
        if self.has(name) or name == DEFAULT:
            raise AlreadyExistsError(f"the context {name!r} exists; delete it first, or choose another id.")
        if options.id is not None and not self._service.listed:
            raise _unlisted()
        count = len(self.contexts) - (DEFAULT in self.contexts) + len(self._withheld)
        self._service.settings.require("max_contexts", count + 1, "contexts", 429)
        return name

    def find(self, name: str) -> Resident:
        if name not in self.contexts:
            if name in self._withheld:
                raise self._withheld[name].with_fields()
            if name != DEFAULT:
                if not self._service.listed:
                    raise _unlisted()
                raise NotFoundError(f"there is no context {shown(name)}; it may have been idle past its ttl_s.")
            self.contexts[name] = self._service.start(name, NewContext())
        return self.contexts[name]

    def summaries(self) -> list[ContextSummary]:
        self.find(DEFAULT)
        return self.held()

    def held(self) -> list[ContextSummary]:
        """Asks no actor, so that it neither waits for a busy context nor keeps an idle one alive."""
        found = [ContextSummary(name, True, problem=error.problem()) for name, error in self._withheld.items()]
        for name, resident in self.contexts.items():
            ledger, engine = resident.actor.context.ledger, resident.actor.context.engine
            figures = ledger.live, engine.kernels_run, len(engine.scheduler.pending), ledger.forwarded
            found.append(ContextSummary(name, resident.keeper is not None, resident.epoch, *figures))
        return sorted(found, key=lambda summary: summary.id)

    def has(self, name: str) -> bool:
        return name in self.contexts or name in self._withheld

    def require_epoch(self, name: str, wanted: bytes) -> None:
        """Keeps a caller from going on, unawares, with a context that has gone back to its last sync."""
        if not (wanted.isdigit() and len(wanted) < 20):
            raise InvalidArgumentError(f"Tapewire-Epoch must be a whole number, not {shown(wanted.decode('latin-1'))}.")
        if (epoch := self.find(name).epoch) != int(wanted):
            raise FailedPreconditionError(
                f"the context {name!r} is in epoch {epoch}, not {int(wanted)}: it has been restored, and may lack "
                "work since its last sync. Nothing of this ran; connect again, and read its state before going on."
            )

    def abandon(self, name: str) -> None:
        """Ends it here and leaves its file alone, for a context that is not this process's to serve."""
        self._withheld.pop(name, None)
        if name in self.contexts:
            self._service.retire(self.contexts.pop(name).actor)

    def is_stored(self, name: str) -> bool:
        if name in self._withheld:
            return not isinstance(self._withheld[name], UnavailableError)
        return name in self.contexts and self.contexts[name].keeper is not None

    def delete(self, name: str) -> asyncio.Task[None]:
        """The id is free at once, or if it `is_stored`, when the task has removed its file."""
        if self.is_stored(name):
            return self._service.see_through(self._erase(name))
        self.find(name)
        return self._service.retire(self.contexts.pop(name).actor)

    async def _erase(self, name: str) -> None:
        if not self.is_stored(name):  # another request deleted it first
            return
        if name in self._withheld:
            damage, self._withheld[name] = self._withheld[name], UnavailableError(f"{name!r} is being deleted.")
            try:
                await self._service.store.contexts(self.name).remove(name)
            except NotFoundError:
                pass
            except TapewireError:
                self._withheld[name] = damage
                raise
            del self._withheld[name]
        elif (keeper := (resident := self.contexts[name]).keeper) is not None:
            await keeper.erase()
            if self.contexts.get(name) is resident:
                self._service.retire(self.contexts.pop(name).actor)

    def expect(self, name: str) -> None:
        self._withheld[name] = _being_restored(name)

    async def revive(self, name: str) -> None:
        """Brings a durable context back. If it cannot be, its file stays, and its id answers with the reason."""
        try:
            self.contexts[name] = await self._read_durable(name)
            del self._withheld[name]
        except TapewireError as error:
            _log.error("%s", error.detail)
            self._withheld[name] = error.with_fields()
        except Exception as error:
            _log.exception("the context %r could not be restored", name)
            self._withheld[name] = InternalError(f"restoring the context {name!r} failed with {type(error).__name__}.")

    async def _read_durable(self, name: str) -> Resident:
        shelf = self._service.store.contexts(self.name)
        contents = await shelf.read(name)
        record = contents.manifest.context
        if record is None or record.id != name:
            raise DataLossError(f"the file of the context {name!r} holds something else.")
        epoch = await shelf.next_epoch(name, record.epoch)
        limit = record.memory_limit_bytes
        options = NewContext(
            mode=record.mode, on_error=record.on_error, memory_limit_bytes=limit, durable=True, replicas=record.replicas
        )
        actor, streams, *_ = self._service.start(name, options)
        # Views that cost the context nothing come back as whole tensors, which must not lock it out.
        ledger = actor.context.ledger
        own_limit, ledger.limit = ledger.limit, ledger.pool.limit
        try:
            await actor.call(lambda context: load(contents, context))
        except BaseException:
            self._service.retire(actor)
            raise
        ledger.limit = own_limit
        return Resident(actor, streams, epoch, Keeper(actor, shelf, epoch))

    def tidy(self, now: float) -> None:
        for name, (actor, _, _, keeper) in list(self.contexts.items()):
            ttl_s = actor.context.options.ttl_s or self._service.settings.context_ttl_s
            if name != DEFAULT and keeper is None and not actor.requests and now - actor.last_used > ttl_s:
                self.delete(name)
            else:
                actor.tidy(now)


def _being_restored(name: str) -> UnavailableError:
    return UnavailableError(f"the context {name!r} is being read from --data-dir; try again shortly.")


def _unlisted() -> UnavailableError:
    return UnavailableError("--data-dir has not been read yet, and may hold a context of this id; try again shortly.")


class Service:
    def __init__(self, settings: Settings, forwarding: bool = True) -> None:
        """`forwarding` can be turned off, so that tests can compare results with and without it."""
        self.settings = settings
        self.pool = Pool(settings.memory_limit)
        self.tenants: dict[str, Tenant] = {}
        self._store = Store(settings.data_dir, self.pool) if settings.data_dir else None
        # Whether the ids of the stored contexts are known, and whether those are back and nothing is closing.
        self.listed = self.ready = self._store is None
        self._forwarding = forwarding
        self._runner = Runner(settings.threads)
        self._closing: set[asyncio.Task[None]] = set()

    @property
    def store(self) -> Store:
        if self._store is None:
            raise FailedPreconditionError("saves and durable contexts need the service to be started with --data-dir.")
        return self._store

    def tenant(self, name: str = "") -> Tenant:
        if name not in self.tenants:
            self.tenants[name] = Tenant(self, name)
        return self.tenants[name]

    def start(self, name: str, options: NewContext) -> Resident:
        actor = Actor(Context(name, options, self.settings, self.pool, self._runner, self._forwarding))
        return Resident(actor, Streams(actor))

    def retire(self, actor: Actor) -> asyncio.Task[None]:
        return self.see_through(actor.close())

    def see_through(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """A task that `close` waits for."""
        task = asyncio.create_task(work)
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)
        return task

    async def revive(self) -> None:
        stored: list[tuple[str, str]] = []
        while not self.listed:
            try:
                stored = await self.store.survey()
                self.listed = True
            except TapewireError as error:
                _log.error("%s Trying again in %g s.", error.detail, _REVIVAL_RETRY_S)
                await asyncio.sleep(_REVIVAL_RETRY_S)
        for tenant, name in stored:
            self.tenant(tenant).expect(name)
        for tenant, name in stored:
            await self.tenant(tenant).revive(name)
        self.ready = True

    async def close(self) -> None:
        self.ready = False
        residents = [resident for tenant in self.tenants.values() for resident in tenant.contexts.values()]
        # Longer than requests get: a caller can try again, but queued work that is dropped is lost.
        patience_s = 2 * self.settings.shutdown_timeout_s
        try:
            await asyncio.gather(*(r.keeper.finish(patience_s) for r in residents if r.keeper is not None))
        finally:
            for tenant in self.tenants.values():
                self.retire(tenant.formulas)
                while tenant.contexts:
                    self.retire(tenant.contexts.popitem()[1].actor)
            while self._closing:
                await asyncio.wait(self._closing)
            await anyio.to_thread.run_sync(self._runner.close)

    async def keep_tidy(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_S)
            self.pool.trim(_POOL_IDLE_S)
            for tenant in self.tenants.values():
                tenant.tidy(time.monotonic())


@asynccontextmanager
async def running(settings: Settings, forwarding: bool = True) -> AsyncIterator[Service]:
    service = Service(settings, forwarding)
    janitor = asyncio.create_task(service.keep_tidy(), name="janitor")
    revival = asyncio.create_task(service.revive(), name="revival")
    try:
        await asyncio.wait([revival], timeout=_REVIVAL_WAIT_S)
        yield service
    finally:
        janitor.cancel()
        revival.cancel()
        await asyncio.wait([revival])
        await service.close()
