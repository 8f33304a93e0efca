"""A front end's connection to the cluster."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterable
from typing import Any, TypeVar

import anyio
import dask
import distributed
from cachetools import LRUCache

from tapewire.app.cluster.common.link import LINK_HANDLER, Link, LinkPool
from tapewire.app.cluster.common.rpc import PATIENCE_S, Method, NoAnswerError, ask, ask_each, no_scheduler
from tapewire.app.cluster.common.settings import service_id, shared_part
from tapewire.app.cluster.scheduler.assignments import ContextAssignment
from tapewire.app.cluster.scheduler.plugin import ClusterOverview, DirectoryPlugin
from tapewire.app.cluster.worker.actor import ContextActor
from tapewire.app.cluster.worker.models import offer_served
from tapewire.app.cluster.worker.plugin import HostPlugin
from tapewire.app.concurrency import background_tasks
from tapewire.app.names import ContextName
from tapewire.app.settings import Settings, flag_of
from tapewire.wire.errors import TapewireError

T = TypeVar("T")

_log = logging.getLogger("tapewire")
_CONNECT_S = 10.0
_REFUSED_S = 1.0
# Workers import the service when they get the plugin.
_INSTALL_S = 30.0
_WATCH_S = 1.0
_VERDICT_S = 10.0
_POLL_S = 0.05
_TLS_VARIABLES = "DASK_DISTRIBUTED__COMM__TLS__CA_FILE, ...__CLIENT__CERT and ...__CLIENT__KEY"
_MAX_KNOWN_ASSIGNMENTS = 100_000
# An actor starts ahead of the tasks of others who use the cluster.
_PRIORITY = 1000


class JoinError(Exception):
    """Its text is for the operator."""


class ClusterClient:
    """A front end's Dask client, its links to workers, and the assignments that it has met.

    All of it is a cache: a front end that starts with none of it serves the same. It works inside `joined`.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._address = settings.scheduler
        self._shared = shared_part(settings)
        self.service = service_id(self._shared)
        # Those that answered at the last look, a second ago at most.
        self.workers: list[str] = []
        self._client: Any = None
        self._has_had_data_dir = False
        self._assignments: LRUCache[ContextName, ContextAssignment] = LRUCache(_MAX_KNOWN_ASSIGNMENTS)

    @contextlib.asynccontextmanager
    async def joined(self) -> AsyncIterator[None]:
        """Installs the plugins, or raises JoinError. What is started in `tasks` ends with the block."""
        try:
            before = await self._connect(overrules=True)
            if changed := [flag_of(name) for name, value in self._shared.items() if before.get(name) != value]:
                _log.warning("this front end changes %s for the whole service", ", ".join(changed))
            await self._await_verdict()
            async with background_tasks() as self.tasks:
                greeting = {"op": LINK_HANDLER, "service": self.service}
                self.links = LinkPool(self.tasks, greeting, self._client.connection_args, _REFUSED_S, self._drop)
                self.tasks.start_soon(self._keep_joined)
                yield
        finally:
            await self._disconnect()

    async def ask_directory(self, method: Method[T], *arguments: Any) -> T:
        try:
            return await ask(self._client.scheduler, method, *arguments)
        except (NoAnswerError, AttributeError):  # a client that has closed has no scheduler
            raise no_scheduler() from None

    async def ask_workers(self, workers: Iterable[str], method: Method[T], *arguments: Any) -> dict[str, T]:
        return await ask_each(self._client.rpc, workers, method, *arguments)

    async def overview(self) -> ClusterOverview:
        overview = await self.ask_directory(DirectoryPlugin.overview, self.service)
        self.workers = overview.workers
        self._has_had_data_dir |= overview.listed
        return overview

    async def find(self, name: ContextName) -> ContextAssignment | None:
        if (assignment := self._assignments.get(name)) is None:
            assignment = await self.ask_directory(DirectoryPlugin.find, self.service, name)
            if assignment is not None:
                await self._start_actor(assignment)
        return assignment

    async def claim(self, tenant: str, context: str | None, retry_key: str | None) -> ContextAssignment:
        assignment = await self.ask_directory(DirectoryPlugin.claim, self.service, tenant, context, retry_key)
        await self._start_actor(assignment)
        return assignment

    def forget(self, name: ContextName) -> None:
        self._assignments.pop(name, None)

    async def _start_actor(self, assignment: ContextAssignment) -> None:
        """Front ends that race submit the same key, and so start one actor. The directory holds it from then on."""
        if not assignment.started:
            placing = {"key": assignment.key, "workers": [assignment.worker], "priority": _PRIORITY}
            try:
                future = self._client.submit(ContextActor, self.service, *assignment.name, actor=True, **placing)
            except distributed.client.ClosedClientError:
                raise no_scheduler() from None
            try:
                with contextlib.suppress(distributed.client.FuturesCancelledError):
                    await distributed.wait(future)  # if it failed, the worker will say that it has no such assignment
            finally:
                future.release()
        self._assignments[assignment.name] = assignment

    def _drop(self, worker: str, link: Link | None) -> None:
        if link is not None:
            _log.warning("lost the link to a worker", extra={"fields": {"worker": worker}})
        for name in [name for name, assignment in self._assignments.items() if assignment.worker == worker]:
            self.forget(name)

    async def _connect(self, overrules: bool) -> dict[str, Any]:
        if self._address.startswith("tls://") and not dask.config.get("distributed.comm.tls.ca-file"):
            raise JoinError(f"tls:// needs Dask's certificates; name them in {_TLS_VARIABLES}")
        try:
            self._client = distributed.Client(self._address, asynchronous=True, timeout=_CONNECT_S, name="tapewire")
            await asyncio.wait_for(self._client, 2 * _CONNECT_S)
        except Exception as error:
            cause = error.__cause__ or error
            raise JoinError(
                f"cannot reach a Dask scheduler at {self._address}: {str(cause) or 'it did not answer'}"
            ) from None
        try:
            await asyncio.wait_for(self._client.register_plugin(DirectoryPlugin()), _INSTALL_S)
            before = await ask(self._client.scheduler, DirectoryPlugin.join, self.service, self._shared, overrules)
            with contextlib.suppress(TimeoutError):  # one frozen worker must not keep a front end from starting
                await asyncio.wait_for(self._client.register_plugin(HostPlugin()), _INSTALL_S)
        except Exception as error:
            raise JoinError(
                f"the scheduler at {self._address} and all its workers need this release of Tapewire "
                f"installed, but setting it up there failed with {error!r}"
            ) from None
        if overrules or before["model"] == self._shared["model"]:
            await self._offer_models(overrules, before["model"] != self._shared["model"])
        return before

    async def _await_verdict(self) -> None:
        """Where a worker can tell soon whether --data-dir may be used, a refusal comes before anything listens."""
        with anyio.move_on_after(_VERDICT_S), contextlib.suppress(TapewireError):
            while (overview := await self.overview()).members and not overview.listed:
                self._heed_refusal(overview)
                await asyncio.sleep(_POLL_S)

    def _heed_refusal(self, overview: ClusterOverview) -> None:
        """Once it has served, a front end waits instead: the workers of a scheduler that died may still be saving."""
        if overview.refusal is not None and not self._has_had_data_dir:
            raise JoinError(f"its workers say that {overview.refusal}")

    async def _offer_models(self, replace: bool, names_changed: bool) -> None:
        try:
            await offer_served(self._client.scheduler, self.service, self._settings, replace)
            workers = (await self.overview()).workers if names_changed else []
        except (OSError, TapewireError) as error:
            raise JoinError(f"it could not be given the files of --model: {error}") from None
        await self.ask_workers(workers, HostPlugin.report)  # they take the new names now, not with their next heartbeat

    async def _disconnect(self) -> None:
        with contextlib.suppress(Exception):  # it may never have connected
            await asyncio.wait_for(self._client.close(), PATIENCE_S)

    async def _keep_joined(self) -> None:
        """A scheduler that has restarted has forgotten the plugins."""
        while True:
            await asyncio.sleep(_WATCH_S)
            try:
                self._heed_refusal(await self.overview())
            except TapewireError:
                self.workers = []
                await self._disconnect()
                try:
                    await self._connect(overrules=False)
                except JoinError as error:
                    _log.error("%s", error)
