"""What a checkpoint says about itself in its safetensors metadata. docs/stored-state.md describes it.

Files outlive releases. Any change to these records takes a new VERSION, and older ones must still be read.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Literal

import msgspec

from tapewire.wire.dtypes import DTypeName
from tapewire.wire.errors import DataLossError, FailedPreconditionError, InvalidArgumentError, shown

# Version 2 added the complex dtypes, and 3 ONNX functions. A file has the lowest version that can hold it, so that
# older releases open what they can.
VERSION = 3
_VERSION_KEY, _MANIFEST_KEY, _CHECKSUM_KEY = _KEYS = "tapewire.version", "tapewire.manifest", "tapewire.sha256"

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Record(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Failure(Record):
    code: str
    detail: str


class TensorRecord(Record, kw_only=True):
    """One with no `id` is only captured. One that failed has no data, and so no checksum."""

    id: str | None = None
    dtype: DTypeName
    shape: tuple[_Count, ...]
    variable: bool = False
    trainable: bool = True
    sha256: str | None = None
    failure: Failure | None = None
    mirrored: bool = False
    # Of a parallel tensor, each replica's shape. Its data is then flat: one replica's after another's.
    shards: list[tuple[_Count, ...]] | None = None


class FunctionRecord(Record):
    """`captures` holds keys of tensors, and `callees` the positions of earlier functions."""

    # The defining command, as JSON text: its literals may be NaN, which strict JSON cannot hold.
    source: str
    captures: dict[str, str]
    callees: dict[str, _Count]
    # False if it has been redefined or deleted, and lives on only in its callers.
    named: bool
    # Whether `source` is an `OnnxSource`.
    onnx: bool = False


class RandomRecord(Record):
    seed: _Count
    position: Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class ContextRecord(Record):
    """What a durable context needs beside its contents."""

    id: str
    mode: Literal["async", "sync"]
    on_error: Literal["isolate", "abort"]
    memory_limit_bytes: _Count | None
    epoch: _Count
    replicas: Annotated[int, msgspec.Meta(ge=1)] | None = None


class Manifest(Record):
    # By their keys in the file.
    tensors: dict[str, TensorRecord]
    functions: list[FunctionRecord] = msgspec.field(default_factory=list)
    random: RandomRecord | None = None
    context: ContextRecord | None = None


def checksum(chunks: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def _version_of(manifest: Manifest) -> int:
    if any(record.onnx for record in manifest.functions):
        return 3
    return 2 if any("complex" in record.dtype for record in manifest.tensors.values()) else 1


def to_metadata(manifest: Manifest) -> dict[str, str]:
    text = msgspec.json.encode(manifest)
    return {_VERSION_KEY: str(_version_of(manifest)), _MANIFEST_KEY: text.decode(), _CHECKSUM_KEY: checksum([text])}


def from_metadata(metadata: Mapping[str, str]) -> Manifest | None:
    """None for a plain safetensors file."""
    if not any(key in metadata for key in _KEYS):
        return None
    version = metadata.get(_VERSION_KEY, "")
    if version not in map(str, range(1, VERSION + 1)):
        if not (version.isascii() and version.isdecimal() and len(version) < 9 and int(version) > VERSION):
            raise DataLossError(f"its format version is {shown(version)}, which is no version.")
        raise FailedPreconditionError(
            f"it has format version {version}, but this release reads up to {VERSION}; upgrade Tapewire to open it."
        )
    text = metadata.get(_MANIFEST_KEY, "").encode()
    if checksum([text]) != metadata.get(_CHECKSUM_KEY):
        raise DataLossError("its manifest does not match its checksum.")
    try:
        return msgspec.json.decode(text, type=Manifest)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"its manifest cannot be read: {error}.") from None
