"""A context's state at one batch boundary, on its way into a checkpoint."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import msgspec

from tapewire.app.concurrency import Disconnect, within
from tapewire.app.contexts.actor import Actor
from tapewire.app.contexts.state import ContextState
from tapewire.app.contexts.waits import Values
from tapewire.app.storage import container
from tapewire.app.storage.manifest import (
    ContextRecord,
    Failure,
    FunctionRecord,
    Manifest,
    RandomRecord,
    TensorRecord,
    checksum,
    to_metadata,
)
from tapewire.executor.runtime.handles import Handle, ResourceVariable
from tapewire.frontends.onnx.source import OnnxSource
from tapewire.gradients.functions.definition import Definition
from tapewire.gradients.functions.tracing import Capture, value_of
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import CancelledError
from tapewire.wire.json.encoding import byte_chunks

_UNFINISHED = CancelledError("the service stopped before this tensor was computed.")


class Encoded(NamedTuple):
    """A checkpoint, valid for as long as its snapshot is open. Equal headers mean equal files."""

    header: bytes
    arrays: list[Array]

    @classmethod
    def of(cls, manifest: Manifest, arrays: Mapping[str, Array]) -> "Encoded":
        keys = sorted(arrays, key=lambda key: -arrays[key].itemsize)  # which leaves every tensor aligned
        entries = ((key, arrays[key].dtype, arrays[key].shape) for key in keys)
        return cls(container.write_header(entries, to_metadata(manifest)), [arrays[key] for key in keys])

    @property
    def size(self) -> int:
        return len(self.header) + sum(array.nbytes for array in self.arrays)

    def chunks(self) -> Iterator[bytes | memoryview]:
        yield self.header
        for array in self.arrays:
            yield from byte_chunks(array)


class _Item(NamedTuple):
    key: str
    id: str | None
    tensor: Capture
    value: Handle


class Snapshot:
    """Tensors are immutable, so it copies nothing: it pins their buffers until `close`, while the context goes on."""

    def __init__(self, context: ContextState, function: str | None = None) -> None:
        """With a `function`, it holds only that, and what that calls and uses."""
        self._context = context
        self._items: list[_Item] = []
        self._keys: dict[Capture, str] = {}
        # Each function's position, which is after those that it calls.
        self._functions: dict[Definition, int] = {}
        named = list(context.functions.by_name.values()) if function is None else [context.function(function)]
        self._named_functions = set(named)
        names = context.root.interpreter.names
        for name in names.usable() if function is None else ():
            self._add_tensor(names.find(name), name)
        for definition in named:
            self._add_function(definition)
        random = RandomRecord(seed=context.random.seed, position=context.random.position)
        self._random = random if function is None else None
        self._pins = Values(context.engine, [item.value for item in self._items])

    def _add_tensor(self, tensor: Capture, name: str | None) -> None:
        # No id holds a colon, so these keys are free.
        key = f"tapewire:{len(self._items)}" if name is None or name == container.METADATA else name
        self._items.append(_Item(key, name, tensor, value_of(tensor)))
        self._keys.setdefault(tensor, key)

    def _add_function(self, definition: Definition) -> None:
        if definition not in self._functions:
            for callee in definition.callees.values():
                self._add_function(callee)
            for capture in definition.named.values():
                if capture not in self._keys:
                    self._add_tensor(capture, None)
            self._functions[definition] = len(self._functions)

    async def computed(self) -> None:
        for item in self._items:
            if item.value.waiters is not None:
                await self._context.engine.computed(item.value)

    def updates_pending(self) -> bool:
        return any(isinstance(item.tensor, ResourceVariable) and item.value.waiters is not None for item in self._items)

    def encode(self, context: ContextRecord | None = None) -> Encoded:
        """Reads every byte, so it belongs on a thread. A tensor that is still pending is kept as cancelled."""
        records: dict[str, TensorRecord] = {}
        arrays: dict[str, Array] = {}
        for key, name, tensor, value in self._items:
            record = records[key] = TensorRecord(id=name, dtype=value.spec.dtype_name, shape=value.spec.stored_shape)
            record.shards = value.spec.shard_shapes
            if isinstance(tensor, ResourceVariable):
                record.variable, record.trainable, record.mirrored = True, tensor.trainable, tensor.mirrored
            if error := (value.error if value.waiters is None else _UNFINISHED):
                record.failure = Failure(code=error.code, detail=error.problem()["detail"])
            else:
                record.sha256 = checksum(byte_chunks(value.array))
                arrays[key] = value.array
        functions = list(map(self._function_record, self._functions))
        return Encoded.of(Manifest(tensors=records, functions=functions, random=self._random, context=context), arrays)

    def _function_record(self, definition: Definition) -> FunctionRecord:
        return FunctionRecord(
            source=json.dumps(msgspec.to_builtins(definition.source), separators=(",", ":")),
            captures={name: self._keys[capture] for name, capture in definition.named.items()},
            callees={name: self._functions[callee] for name, callee in definition.callees.items()},
            named=definition in self._named_functions,
            onnx=isinstance(definition.source, OnnxSource),
        )

    def close(self) -> None:
        self._pins.close()
        self._context.engine.pump()


@asynccontextmanager
async def snapshot_of(actor: Actor, function: str | None = None) -> AsyncIterator[Snapshot]:
    taken: list[Snapshot] = []
    wanted = True

    def take(context: ContextState) -> None:
        if wanted:  # the mailbox runs this even if the caller has given up, and nobody would close it then
            taken.append(Snapshot(context, function))

    try:
        await actor.call(take)
        yield taken[0]
    finally:
        wanted = False
        for snapshot in taken:
            snapshot.close()


@asynccontextmanager
async def computed_snapshot(
    actor: Actor, timeout_s: float | None, disconnect: Disconnect | None, function: str | None = None
) -> AsyncIterator[Snapshot]:
    """Waits for its tensors, unless the time runs out or the caller goes away."""
    async with AsyncExitStack() as stack:
        stack.enter_context(actor.in_use())

        async def take() -> Snapshot:
            snapshot = await stack.enter_async_context(snapshot_of(actor, function))
            await snapshot.computed()
            return snapshot

        yield await within(take(), timeout_s, disconnect)
