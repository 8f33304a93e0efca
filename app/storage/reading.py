"""Reads a checkpoint, or a plain safetensors file, into checked arrays. No context is touched."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from tapewire.app.storage import container
from tapewire.app.storage.manifest import FunctionRecord, Manifest, TensorRecord, checksum, from_metadata
from tapewire.frontends.definitions import onnx_definition
from tapewire.frontends.onnx.source import OnnxSource
from tapewire.wire import commands
from tapewire.wire.dtypes import NAMES, Array, checked_shape
from tapewire.wire.errors import DataLossError, InvalidArgumentError, ResourceExhaustedError, TapewireError, shown
from tapewire.wire.json.parsing import parse


class Contents(NamedTuple):
    """A file that has been read and checked, ready for `load`."""

    manifest: Manifest
    # By key. A failed tensor has none.
    arrays: dict[str, Array]
    # One for each of the manifest's functions.
    sources: list[commands.Function]
    # The ids given to those keys of a plain file that are not ids themselves.
    renamed: dict[str, str]

    @classmethod
    def of_arrays(cls, arrays: dict[str, Array], renamed: Mapping[str, str] | None = None) -> "Contents":
        renamed = dict(renamed or {})
        records = {
            key: TensorRecord(id=renamed.get(key, key), dtype=NAMES[array.dtype], shape=array.shape)
            for key, array in arrays.items()
        }
        return cls(Manifest(tensors=records), arrays, [], renamed)


def read_upload(data: memoryview, memory_limit: int, title: str = "the checkpoint") -> Contents:
    try:
        return _read(container.MemorySource(data), len(data), memory_limit, plain=True)
    except TapewireError as error:
        raise error.within(title) from None


def read_stored(source: container.Source, size: int, memory_limit: int) -> Contents:
    """The service wrote this file itself, so whatever is wrong with it is damage."""
    try:
        return _read(source, size, memory_limit, plain=False)
    except (InvalidArgumentError, DataLossError) as error:
        raise DataLossError(f"its file is damaged: {error.detail}") from None


def _read(source: container.Source, size: int, memory_limit: int, plain: bool) -> Contents:
    header = container.read_header(source, size)
    manifest = from_metadata(header.metadata)
    if manifest is None and not plain:
        raise DataLossError("it has no manifest.")
    needed = sum(entry.loaded_bytes for entry in header.entries.values())
    if needed > memory_limit:
        raise ResourceExhaustedError(
            f"its tensors need {needed} bytes, but the memory limit (--memory-limit, or the context's "
            f"memory_limit_bytes) is {memory_limit}."
        )
    records = manifest.tensors if manifest else {}
    if manifest and (odd := header.entries.keys() ^ {key for key, record in records.items() if not record.failure}):
        raise DataLossError(f"its header and its manifest disagree about the tensor {shown(min(odd))}.")
    arrays = {}
    for key, entry in header.entries.items():
        try:
            arrays[key] = _read_tensor(source, entry, records.get(key))
        except TapewireError as error:
            raise error.within(f"tensor {shown(key)}") from None
    if manifest is None:
        return Contents.of_arrays(arrays, {key: _as_id(key) for key in arrays if not commands.is_id(key)})
    return Contents(manifest, arrays, list(map(_source_of, manifest.functions)), {})


def _source_of(record: FunctionRecord) -> commands.Function:
    if not record.onnx:
        return parse(record.source.encode(), commands.Function)
    onnx_definition()  # which is loaded here, off the event loop
    return parse(record.source.encode(), OnnxSource)


def _read_tensor(source: container.Source, entry: container.TensorEntry, record: TensorRecord | None) -> Array:
    data = container.read_data(source, entry)
    if record and checksum([data.data]) != record.sha256:
        raise DataLossError("its data does not match its checksum.")
    array = container.as_array(data, entry)
    if record and record.dtype == "complex128":
        array = container.from_pairs(array)
    checked_shape(array.shape)
    if record and (NAMES[array.dtype], array.shape, array.nbytes) != (record.dtype, record.shape, data.nbytes):
        raise DataLossError("its dtype or shape is not the one in the manifest.")
    return array


def _as_id(key: str) -> str:
    """TensorFlow's `dense/kernel:0` becomes `dense_kernel_0`."""
    return re.sub(r"^[.-]|[^A-Za-z0-9_.-]", "_", key)[-128:].lstrip(".-") or "_"
