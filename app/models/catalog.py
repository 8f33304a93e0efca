"""The models that each key can see. Files are the truth; a model is read from its file when it is first used."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from tapewire.app.concurrency import off_loop
from tapewire.app.models.files import DiskFiles, MemoryFiles, ModelFiles
from tapewire.app.models.freezing import served_file
from tapewire.app.models.model import Model
from tapewire.app.names import SERVED, ModelName
from tapewire.app.service import Service
from tapewire.app.storage.container import MemorySource
from tapewire.app.storage.reading import read_stored, read_upload
from tapewire.wire.commands import NewContext, check_id
from tapewire.wire.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
    TapewireError,
    located,
)
from tapewire.wire.replies import ModelInfo


class _LoadedModel(NamedTuple):
    model: Model
    # That of the file that it was read from.
    stamp: str


class Catalog:
    """Every tenant's models, and those that --model serves to all: their files, and those of them in memory.

    Routes ask it for a model by name. It unloads models when memory is short.
    """

    def __init__(self, service: Service, own_files: ModelFiles, served_files: ModelFiles) -> None:
        self._service = service
        self._own_files = own_files
        self._served_files = served_files
        self._loaded: dict[ModelName, _LoadedModel] = {}
        # By tenant. Its files are read and changed one at a time.
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def sizes(self, tenant: str) -> dict[str, int]:
        served = await self._served_files.sizes(SERVED) if self._service.settings.model else {}
        return dict(sorted((await self._own_files.sizes(tenant) | served).items()))

    @asynccontextmanager
    async def using(self, tenant: str, name: str) -> AsyncIterator[Model]:
        full_name = self._full_name(tenant, name)
        if (model := await self._current(full_name)) is None:
            async with self._locks[full_name.tenant]:
                model = await self._current(full_name) or await self._read(full_name)
        model.hold()
        try:
            yield model
        finally:
            model.drop()

    async def export(self, tenant: str, name: str) -> memoryview:
        """A damaged file is not handed out as if it were a backup."""
        full_name = self._full_name(tenant, name)
        data = await self._files(full_name).read(full_name)
        (await self._open(name, data, stored=True)).drop()
        return data

    def changeable(self, tenant: str, name: str) -> ModelName:
        """What a request may `put` or `delete`."""
        if (full_name := self._full_name(tenant, name)).tenant == SERVED:
            raise FailedPreconditionError(f"the model {name!r} is served by --model, so no request can change it.")
        return full_name

    async def put(self, full_name: ModelName, data: memoryview) -> ModelInfo:
        """If anything fails, an earlier model of that name stays."""
        (tenant, name), files = full_name, self._files(full_name)
        model = await self._open(name, data)
        try:
            async with self._locks[tenant]:
                if name not in (names := await files.sizes(tenant)):
                    self._service.settings.require("max_models", len(names) + 1, "models")
                self._forget(full_name)  # a write that fails late may have replaced the file
                self._loaded[full_name] = _LoadedModel(model, await files.write(full_name, data))
                model.hold()
            return model.describe(name)
        finally:
            model.drop()

    async def delete(self, full_name: ModelName) -> None:
        async with self._locks[full_name.tenant]:
            self._forget(full_name)
            await self._files(full_name).remove(full_name)

    async def tidy(self) -> None:
        """Frees the models that another process has replaced or deleted."""
        for full_name in list(self._loaded):
            await self._current(full_name)

    async def close(self) -> None:
        """Returns once the memory of those that no request is using is free. Their files stay, to be read again."""
        loaded, self._loaded = self._loaded, {}
        if closing := [task for model, _ in loaded.values() if (task := model.drop()) is not None]:
            await asyncio.wait(closing)

    async def _make_room(self) -> None:
        """Loaded models have warm plans, which a request that is simply too big must not cost everyone."""
        if sum(model.size for model, _ in self._loaded.values()) > self._service.pool.limit // 8:
            await self.close()

    def _full_name(self, tenant: str, name: str) -> ModelName:
        check_id(name, "model name")
        return ModelName(SERVED if name in self._service.settings.model_names else tenant, name)

    def _files(self, full_name: ModelName) -> ModelFiles:
        return self._served_files if full_name.tenant == SERVED else self._own_files

    async def _current(self, full_name: ModelName) -> Model | None:
        if (known := self._loaded.get(full_name)) is not None:
            stamp = await self._files(full_name).stamp(full_name)
            if self._loaded.get(full_name) is known:
                if stamp == known.stamp:
                    return known.model
                self._forget(full_name)
        return None

    async def _read(self, full_name: ModelName) -> Model:
        try:
            return await self._read_once(full_name)
        except ResourceExhaustedError:
            await self._make_room()
            return await self._read_once(full_name)

    async def _read_once(self, full_name: ModelName) -> Model:
        files = self._files(full_name)
        stamp = await files.stamp(full_name)  # first, so that a change during the read voids it
        model = await self._open(full_name.name, await files.read(full_name), stored=True)
        self._loaded[full_name] = _LoadedModel(model, stamp)
        return model

    async def _open(self, name: str, data: memoryview, stored: bool = False) -> Model:
        service = self._service
        with located(f"the model {name!r}"):
            with service.pool.reserved("its file", len(data)):
                if stored:
                    contents = await off_loop(read_stored, MemorySource(data), len(data), service.pool.limit)
                else:
                    contents = await off_loop(read_upload, data, service.pool.limit, "its file")
            actor = service.start("", NewContext()).actor
            try:
                close = functools.partial(service.retire, actor)
                return await actor.call(lambda context: Model(contents, len(data), context, close, self._make_room))
            except BaseException as error:
                service.retire(actor)
                if stored and isinstance(error, InvalidArgumentError):
                    raise DataLossError(f"its file holds no model: {error.detail}") from None
                raise

    def _forget(self, full_name: ModelName) -> None:
        if full_name in self._loaded:
            self._loaded.pop(full_name).model.drop()


@asynccontextmanager
async def open_catalog(service: Service) -> AsyncIterator[Catalog]:
    """That of a service in one process. Raises if a file that --model names cannot be served."""
    settings, in_memory = service.settings, MemoryFiles(service.pool)
    catalog = Catalog(service, DiskFiles(service) if settings.data_dir else in_memory, in_memory)
    try:
        for path, name in zip(settings.model, settings.model_names, strict=True):
            try:
                if settings.model_names.count(check_id(name, "model name")) > 1:
                    raise InvalidArgumentError(f"another file is also named {name!r}.")
                await catalog.put(ModelName(SERVED, name), await off_loop(served_file, path))
            except OSError as error:
                raise InvalidArgumentError(f"--model {path}: {error.strerror}.") from None
            except TapewireError as error:
                raise InvalidArgumentError(f"--model {path}: {error.detail}") from None
        yield catalog
    finally:
        await catalog.close()
