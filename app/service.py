"""The service without its HTTP: the contexts, and the threads and memory that they share."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import anyio.to_thread

from tapewire.app.actor import Actor
from tapewire.app.context import Context
from tapewire.app.settings import Settings
from tapewire.app.streams import Streams
from tapewire.executor.buffers import Pool
from tapewire.executor.runner import Runner
from tapewire.wire.commands import NewContext, check_id
from tapewire.wire.errors import AlreadyExistsError, NotFoundError, shown

DEFAULT = "default"
_TIDY_S = 0.5
_POOL_IDLE_S = 5.0


class Resident(NamedTuple):
    actor: Actor
    streams: Streams


class Tenant:
    """What one API key can see. A service without keys has one tenant, whose name is empty."""

    def __init__(self, service: "Service", name: str) -> None:
        self.name = name
        self.contexts: dict[str, Resident] = {}
        self._service = service
        # Formulas that come with no context run in this one, which has no name that a route could reach.
        self.formulas = service.start("", NewContext()).actor

    def create(self, options: NewContext) -> Actor:
        name = f"c{secrets.token_hex(8)}" if options.id is None else check_id(options.id, "context id")
        if name in self.contexts or name == DEFAULT:
            raise AlreadyExistsError(f"the context {name!r} exists; delete it first, or choose another id.")
        self._service.settings.require("max_contexts", len(self.contexts.keys() - {DEFAULT}) + 1, "contexts", 429)
        self.contexts[name] = self._service.start(name, options)
        return self.contexts[name].actor

    def find(self, name: str) -> Resident:
        if name not in self.contexts:
            if name != DEFAULT:
                raise NotFoundError(f"there is no context {shown(name)}; it may have been idle past its ttl_s.")
            self.contexts[name] = self._service.start(name, NewContext())
        return self.contexts[name]

    def delete(self, name: str) -> asyncio.Task[None]:
        """The id is free at once. The task ends when the context's memory is, too."""
        self.find(name)
        return self._service.retire(self.contexts.pop(name).actor)

    def tidy(self, now: float) -> None:
        for name, (actor, _) in list(self.contexts.items()):
            ttl_s = actor.context.options.ttl_s or self._service.settings.context_ttl_s
            if name != DEFAULT and not actor.requests and now - actor.last_used > ttl_s:
                self.delete(name)
            else:
                actor.tidy(now)


class Service:
    def __init__(self, settings: Settings, forwarding: bool = True) -> None:
        """`forwarding` can be turned off, so that tests can compare results with and without it."""
        self.settings = settings
        self.pool = Pool(settings.memory_limit)
        self.tenants: dict[str, Tenant] = {}
        self._forwarding = forwarding
        self._runner = Runner(settings.threads)
        self._closing: set[asyncio.Task[None]] = set()

    def tenant(self, name: str = "") -> Tenant:
        if name not in self.tenants:
            self.tenants[name] = Tenant(self, name)
        return self.tenants[name]

    def start(self, name: str, options: NewContext) -> Resident:
        actor = Actor(Context(name, options, self.settings, self.pool, self._runner, self._forwarding))
        return Resident(actor, Streams(actor))

    def retire(self, actor: Actor) -> asyncio.Task[None]:
        task = asyncio.create_task(actor.close())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)
        return task

    async def close(self) -> None:
        for tenant in self.tenants.values():
            self.retire(tenant.formulas)
            for name in list(tenant.contexts):
                tenant.delete(name)
        await asyncio.gather(*self._closing)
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
    try:
        yield service
    finally:
        janitor.cancel()
        await service.close()
