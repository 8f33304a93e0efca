"""Makes a model's file from a context's function, or from what --model names."""

import io
from pathlib import Path

import msgspec

from tapewire.app.concurrency import Disconnect, off_loop
from tapewire.app.contexts.actor import Actor
from tapewire.app.storage.manifest import FunctionRecord, Manifest, TensorRecord, checksum
from tapewire.app.storage.snapshot import Encoded, computed_snapshot
from tapewire.wire.commands import check_id
from tapewire.wire.dtypes import NAMES
from tapewire.wire.json.encoding import byte_chunks


async def model_file(
    actor: Actor, function: str, timeout_s: float | None = None, disconnect: Disconnect | None = None
) -> memoryview:
    """A checkpoint of only that function, what it calls and what those use, once their values are computed."""
    async with computed_snapshot(actor, timeout_s, disconnect, function) as snapshot:
        encoded = await off_loop(snapshot.encode)
        with actor.context.ledger.pool.reserved("the model's file", encoded.size):
            return await off_loop(_joined, encoded)


def served_file(path: str) -> memoryview:
    """An ONNX file is converted, so that all else knows only one kind of model file."""
    data = memoryview(Path(path).read_bytes())
    if Path(path).suffix.lower() != ".onnx":
        return data
    from tapewire.frontends.onnx.outline import outline_of
    from tapewire.frontends.onnx.reading import read_model

    imported = read_model(outline_of(data), trainable=False)
    source = imported.source(check_id(Path(path).stem, "model name"))
    arrays = {f"tapewire:{n}": array for n, array in enumerate(imported.arrays())}
    tensors = {
        key: TensorRecord(dtype=NAMES[x.dtype], shape=x.shape, sha256=checksum(byte_chunks(x)))
        for key, x in arrays.items()
    }
    captures = dict(zip(source.weights, arrays, strict=True))
    function = FunctionRecord(msgspec.json.encode(source).decode(), captures, callees={}, named=True, onnx=True)
    return _joined(Encoded.of(Manifest(tensors=tensors, functions=[function]), arrays))


def _joined(encoded: Encoded) -> memoryview:
    """A chunk at a time, since one `join` would hold the GIL throughout."""
    file = io.BytesIO()
    file.writelines(encoded.chunks())
    return file.getbuffer()
