"""The models that each key can see. Files are the truth; a model is read from its file when it is first used."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from tapewire.app.models.files import DiskFiles, Files, MemoryFiles, reserved
from tapewire.app.models.model import Model
from tapewire.app.service import Service
from tapewire.app.storage.container import MemorySource
from tapewire.app.storage.reading import read_stored, read_upload
from tapewire.app.storage.threads import off_loop
from tapewire.wire.commands import NewContext, check_id
from tapewire.wire.errors import DataLossError, FailedPreconditionError, InvalidArgumentError, TapewireError
from tapewire.wire.replies import ModelInfo

# The models that --model names, each with its file.
Served = Mapping[str, tuple[Model, memoryview]]


async def _open(service: Service, data: memoryview, stored: bool = False) -> Model:
    with reserved(service.pool, "its file", len(data)):
        if stored:
            contents = await off_loop(read_stored, MemorySource(data), len(data), service.pool.limit)
        else:
            contents = await off_loop(read_upload, data, service.pool.limit, "its file")
    actor = service.start("", NewContext()).actor
    try:
        return Model(contents, len(data), actor.context, lambda: service.retire(actor))
    except BaseException as error:
        service.retire(actor)
        if stored and isinstance(error, InvalidArgumentError):
            raise DataLossError(f"its file holds no model: {error.detail}") from None
        raise


class Models:
    """One key's own, and those that every key shares."""

    def __init__(self, service: Service, files: Files, served: Served) -> None:
        self._service = service
        self._files = files
        self._served = served
        # Each with the stamp of the file that it was read from.
        self._opened: dict[str, tuple[Model, str]] = {}
        self._changing = asyncio.Lock()

    async def sizes(self) -> dict[str, int]:
        found = await self._files.sizes() | {name: model.size for name, (model, _) in self._served.items()}
        return dict(sorted(found.items()))

    @asynccontextmanager
    async def using(self, name: str) -> AsyncIterator[Model]:
        model = await self._held(name)
        try:
            yield model
        finally:
            model.drop()

    async def export(self, name: str) -> memoryview:
        """A damaged file is not handed out as if it were a backup."""
        async with self.using(name):
            return self._served[name][1] if name in self._served else (await self._files.read(name)).data

    async def put(self, name: str, data: memoryview) -> ModelInfo:
        """If anything fails, an earlier model of that name stays."""
        self.check_own(name)
        try:
            model = await _open(self._service, data)
        except TapewireError as error:
            raise error.within(f"the model {name!r}") from None
        try:
            async with self._changing:
                if name not in (names := await self._files.sizes()):
                    self._service.settings.require("max_models", len(names) + 1, "models")
                self._forget(name)  # a write that fails late may have replaced the file
                self._opened[name] = model, await self._files.write(name, data)
                model.hold()
            return model.describe(name)
        finally:
            model.drop()

    async def delete(self, name: str) -> None:
        self.check_own(name)
        async with self._changing:
            self._forget(name)
            await self._files.remove(name)

    def check_own(self, name: str) -> None:
        if check_id(name, "model name") in self._served:
            raise FailedPreconditionError(f"the model {name!r} is served by --model, so no request can change it.")

    def close(self) -> None:
        for name in list(self._opened):
            self._forget(name)

    async def _held(self, name: str) -> Model:
        if name in self._served:
            model = self._served[name][0]
        elif (current := await self._current(name)) is not None:
            model = current
        else:
            async with self._changing:
                model = await self._current(name) or await self._read(check_id(name, "model name"))
        model.hold()
        return model

    async def _current(self, name: str) -> Model | None:
        known = self._opened.get(name)
        if known is not None and await self._files.is_current(name, known[1]) and self._opened.get(name) is known:
            return known[0]
        return None

    async def _read(self, name: str) -> Model:
        self._forget(name)
        data, stamp = await self._files.read(name)
        try:
            model = await _open(self._service, data, stored=True)
        except TapewireError as error:
            raise error.within(f"the model {name!r}") from None
        self._opened[name] = model, stamp
        return model

    def _forget(self, name: str) -> None:
        if name in self._opened:
            self._opened.pop(name)[0].drop()


class Catalog:
    def __init__(self, service: Service, files_of: Callable[[str], Files], served: Served) -> None:
        self._service = service
        self._files_of = files_of
        self._served = served
        self.tenants: dict[str, Models] = {}

    def of(self, tenant: str) -> Models:
        if tenant not in self.tenants:
            self.tenants[tenant] = Models(self._service, self._files_of(tenant), self._served)
        return self.tenants[tenant]


@asynccontextmanager
async def open_catalog(service: Service) -> AsyncIterator[Catalog]:
    """Raises if a file that --model names cannot be served."""

    def files_of(tenant: str) -> Files:
        return DiskFiles(service.store.models(tenant)) if service.settings.data_dir else MemoryFiles(service.pool)

    served: dict[str, tuple[Model, memoryview]] = {}
    catalog = Catalog(service, files_of, served)
    try:
        for path in map(Path, service.settings.model):
            try:
                if check_id(path.stem, "model name") in served:
                    raise InvalidArgumentError(f"another file is also named {path.stem!r}.")
                data = memoryview(await off_loop(path.read_bytes))
                served[path.stem] = await _open(service, data), data
                service.pool.promised += len(data)
            except OSError as error:
                raise InvalidArgumentError(f"--model {path}: {error.strerror}.") from None
            except TapewireError as error:
                raise error.within(f"--model {path}") from None
        yield catalog
    finally:
        for models in catalog.tenants.values():
            models.close()
        for model, _ in served.values():
            model.drop()
