"""Models on a cluster. Any worker evaluates any model, once the scheduler has said that its copy is current."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from typing import Any, NamedTuple, TypeVar

from tapewire.app.cluster.common.rpc import Method, NoAnswerError, ask, no_scheduler
from tapewire.app.cluster.scheduler.model_registry import FileVersion, ModelId, ModelRegistry
from tapewire.app.concurrency import off_loop
from tapewire.app.models.catalog import Catalog
from tapewire.app.models.files import DiskFiles, no_model
from tapewire.app.models.freezing import served_file
from tapewire.app.names import SERVED, ModelName
from tapewire.app.service import Service
from tapewire.app.settings import Settings
from tapewire.executor.runtime.buffers import Pool
from tapewire.wire.errors import TapewireError, UnavailableError

T = TypeVar("T")

_PIECE_BYTES = 2 << 20
_TIDY_S = 2.0


class _Registry(NamedTuple):
    """One service's part of the scheduler's `ModelRegistry`."""

    scheduler: Any
    service: str

    def id_of(self, model: ModelName) -> ModelId:
        return ModelId(self.service, *model)

    async def ask(self, method: Method[T], *arguments: Any) -> T:
        try:
            return await ask(self.scheduler, method, *arguments)
        except NoAnswerError:
            if method in (ModelRegistry.put_in_place, ModelRegistry.remove):
                detail = "the scheduler does not answer, and may or may not have changed the model; try again shortly."
                raise UnavailableError(detail, may_have_run=True) from None
            raise no_scheduler() from None


class _SchedulerFiles:
    """Files that the scheduler keeps in its memory: those of --model, and all others if there is no --data-dir."""

    def __init__(self, registry: _Registry, pool: Pool) -> None:
        self._registry = registry
        self._pool = pool

    async def sizes(self, tenant: str) -> dict[str, int]:
        return {name: file.size for name, file in (await self._held(tenant)).items()}

    async def read(self, model: ModelName) -> memoryview:
        """It starts again if the file is replaced meanwhile."""
        while (file := (await self._held(model.tenant)).get(model.name)) is not None:
            with self._pool.reserved(f"the file of the model {model.name!r}", file.size):
                data = bytearray()
                while piece := await self._registry.ask(ModelRegistry.piece_of, file.stamp, len(data) // _PIECE_BYTES):
                    data += piece
                    if len(data) == file.size:
                        return memoryview(data)
        raise no_model(model.name)

    async def write(self, model: ModelName, data: memoryview) -> str:
        model_id, file = self._registry.id_of(model), FileVersion(secrets.token_hex(16), len(data))
        for start in range(0, len(data), _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            await self._registry.ask(ModelRegistry.add_piece, model_id, file, piece, self._pool.limit)
        await self._registry.ask(ModelRegistry.put_in_place, model_id, file)
        return file.stamp

    async def remove(self, model: ModelName) -> None:
        if not await self._registry.ask(ModelRegistry.remove, self._registry.id_of(model)):
            raise no_model(model.name)

    async def stamp(self, model: ModelName) -> str:
        return await self._registry.ask(ModelRegistry.stamp_of, self._registry.id_of(model))

    async def _held(self, tenant: str) -> dict[str, FileVersion]:
        return await self._registry.ask(ModelRegistry.held_for, self._registry.service, tenant)


class _SharedDiskFiles(DiskFiles):
    """Files under a --data-dir that other workers write to too, so the scheduler hears of each change."""

    def __init__(self, service: Service, registry: _Registry, worker: str) -> None:
        super().__init__(service)
        self._registry = registry
        self._worker = worker

    async def write(self, model: ModelName, data: memoryview) -> str:
        """It gives no stamp, since another worker's write may have landed later."""
        async with self._changing(model):
            return await super().write(model, data)

    async def remove(self, model: ModelName) -> None:
        async with self._changing(model):
            await super().remove(model)

    async def stamp(self, model: ModelName) -> str:
        return await self._registry.ask(ModelRegistry.stamp_of, self._registry.id_of(model))

    @contextlib.asynccontextmanager
    async def _changing(self, model: ModelName) -> AsyncIterator[None]:
        """If the registry never hears of the end, requests read the file anew: slower, but never stale."""
        change = self._registry.id_of(model), self._worker
        try:
            await self._registry.ask(ModelRegistry.note_change, *change, False)
            yield
        finally:
            with contextlib.suppress(UnavailableError):
                await self._registry.ask(ModelRegistry.note_change, *change, True)


def catalog_on(worker: Any, service_id: str, service: Service) -> Catalog:
    """`worker` is Dask's."""
    registry = _Registry(worker.scheduler, service_id)
    on_scheduler = _SchedulerFiles(registry, service.pool)
    own = _SharedDiskFiles(service, registry, worker.address) if service.settings.data_dir else on_scheduler
    return Catalog(service, own, on_scheduler)


async def keep_tidy(catalog: Catalog) -> None:
    while True:
        await asyncio.sleep(_TIDY_S)
        with contextlib.suppress(TapewireError):
            await catalog.tidy()


async def offer_served(scheduler: Any, service_id: str, settings: Settings, replace: bool) -> None:
    """Hands a front end's --model files to the scheduler, so that workers need not have them."""
    files = _SchedulerFiles(_Registry(scheduler, service_id), Pool(settings.memory_limit))
    kept = {} if replace else await files.sizes(SERVED)
    for path, name in zip(settings.model, settings.model_names, strict=True):
        if name not in kept:
            await files.write(ModelName(SERVED, name), await off_loop(served_file, path))
