"""Decodes request bodies.

A well-formed body takes one strict msgspec pass. Any other is decoded loosely, bent into shape where
the meaning is plain (R and MATLAB box and unbox; Go writes null for an empty list), and otherwise
refused with the field's name.
"""

import codecs
import functools
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import inspect

from tapewire.wire.commands import Batch, Command, Literal, Malformed
from tapewire.wire.errors import InvalidArgumentError, shown, suggestion
from tapewire.wire.limits import LIMITS
from tapewire.wire.pauses import paced, pause

T = TypeVar("T")

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*"'
_STRINGS = re.compile(_STRING, re.DOTALL)
# Go and R write negative zero as -0, which JSON decoders read as the integer 0.
_NEGATIVE_ZERO = rb"-0(?![.\deE])(?<![eE]-0)"
_has_negative_zero = re.compile(_NEGATIVE_ZERO).search
_LOOSE_TOKENS = re.compile(rb"%b|%b|(?i:-?inf(?:inity)?|nan)" % (_STRING, _NEGATIVE_ZERO), re.DOTALL)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def parse(body: bytes, kind: type[T], path_fields: Mapping[str, str] | None = None) -> T:
    """`body` as a `kind`. A route gives the fields that its path holds."""
    if body.startswith(_BYTE_ORDER_MARKS):
        body = _as_utf8(body)
    body = body or b"{}"
    if body.count(b"[") + body.count(b"{") > LIMITS.nesting:
        _check_nesting(body)
    if not path_fields and not _has_negative_zero(body):
        try:
            return _decoder(kind).decode(body)  # type: ignore[arg-type, no-any-return]
        except (msgspec.DecodeError, UnicodeDecodeError):
            pass
    return from_document(loose_json(body), kind, path_fields)


def from_document(document: Any, kind: type[T], path_fields: Mapping[str, str] | None = None) -> T:
    """Decoded JSON as a `kind`."""
    if path_fields and (isinstance(document, dict) or document in (None, [])):
        document = dict(document or {})
        for name, value in path_fields.items():
            if document.setdefault(name, value) != value:
                raise InvalidArgumentError(f"'{name}' is {shown(document[name])}, but the path says {value!r}.")
        try:
            return msgspec.convert(document, kind)
        except msgspec.ValidationError:
            pass
    if kind is Batch and isinstance(document, dict) and isinstance(document.get("commands"), list):
        commands = [as_command(item) for item in document["commands"]]
        _coerce(document | {"commands": []}, _type_info(Batch), "")
        return Batch(commands=commands)  # type: ignore[return-value]
    return _convert(document, kind)  # type: ignore[no-any-return]


def as_literal(operand: Any) -> Literal:
    """What stands in an input position, when it is not an id."""
    if type(operand) is dict and "0" not in operand:  # with "0" it is a JavaScript typed array
        return _convert(operand, Literal)  # type: ignore[no-any-return]
    return Literal(value=operand)


@functools.cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind)


_type_info = functools.cache(inspect.type_info)


def _as_utf8(body: bytes) -> bytes:
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # what PowerShell saves
        return body.decode("utf-16", errors="replace").encode()
    return body.removeprefix(codecs.BOM_UTF8)


def _check_nesting(body: bytes) -> None:
    if b"\\" in body:
        body = _STRINGS.sub(b"", body)
    structure = body.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    if len(structure) <= LIMITS.nesting:
        return
    if b'"' in structure:
        structure = _STRINGS.sub(b"", structure)
    if _STEPS[np.frombuffer(structure, np.uint8)].cumsum(dtype=np.int32).max(initial=0) > LIMITS.nesting:
        raise too_deep()


def too_deep() -> InvalidArgumentError:
    return InvalidArgumentError(f"the body's JSON nests deeper than --max-nesting, which is {LIMITS.nesting}.")


def _respell(match: re.Match[bytes]) -> bytes:
    token = match[0]
    if token.startswith(b'"'):
        return token
    return b"-0.0" if token == b"-0" else b'{"\\u0000":"%b"}' % token


def _restore(node: Any) -> Any:
    """Turns the markers that `_respell` left into floats. A string would be read as an id."""
    if type(node) is list:
        return [_restore(item) if type(item) in (list, dict) else item for item in node]
    if type(node) is dict:
        token = node.get("\0")
        if len(node) == 1 and isinstance(token, str) and token.lower().lstrip("-") in ("nan", "inf", "infinity"):
            return float(token.replace("--", ""))
        return {key: _restore(item) for key, item in node.items()}
    return node


def loose_json(body: bytes) -> Any:
    """JSON with the bare NaN and Infinity that Python writes. Its nesting must have been checked."""
    try:
        try:
            if not _has_negative_zero(body):
                return msgspec.json.decode(body)
        except msgspec.DecodeError:
            pass
        return _restore(msgspec.json.decode(_LOOSE_TOKENS.sub(_respell, body)))
    except ValueError as error:
        raise InvalidArgumentError(f"the body could not be read as UTF-8 JSON: {error}.") from None


def as_command(document: Any) -> Any:
    """One of a batch's commands, or else a Malformed."""
    try:
        return _convert(document, Command)
    except InvalidArgumentError as error:
        return Malformed(error)


def _convert(document: Any, kind: Any) -> Any:
    try:
        coerced = _coerce(document, _type_info(kind), "")
        pause()
        return msgspec.convert(coerced, kind)
    except msgspec.ValidationError as error:
        raise InvalidArgumentError(f"{str(error).replace('$.', '')}.") from None


def _coerce(value: Any, info: inspect.Type, path: str) -> Any:
    match info:
        case inspect.Metadata():
            return _coerce(value, info.type, path)
        case inspect.AnyType():
            return value
        case inspect.UnionType():
            if value is None and info.includes_none:
                return None
            return _coerce(value, _member(value, info, path), path)
        case inspect.StructType():
            return _coerce_fields(_as_object(value, path), info, path)
        case inspect.ListType():
            items = value if isinstance(value, list) else [] if value in (None, {}) else [value]
            return [_coerce(item, info.item_type, f"{path}[{i}]") for i, item in enumerate(paced(items))]
        case inspect.DictType(value_type=inspect.ListType() as lists):
            return {name: _coerce(item, lists, f"{path}.{name}") for name, item in _as_object(value, path).items()}
        case inspect.DictType():
            return _as_object(value, path)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(info, inspect.IntType) and isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(info, inspect.LiteralType) and value not in info.values:
        known = [str(choice) for choice in info.values]
        raise InvalidArgumentError(f"'{path}' cannot be {shown(value)}{suggestion(str(value), known)}")
    return value


def _member(value: Any, union: inspect.UnionType, path: str) -> inspect.Type:
    structs = [member for member in union.types if isinstance(member, inspect.StructType)]
    if len(structs) < 2:
        return structs[0] if structs and isinstance(value, dict) else union.types[0]
    by_tag = {str(struct.tag): struct for struct in structs}
    place = f"'{path}'" if path else "the command"
    if not isinstance(value, dict) or "do" not in value:
        raise InvalidArgumentError(f"{place} must be an object with a 'do' field, but it is {shown(value)}.")
    tag = _coerce(value["do"], inspect.StrType(), path)
    if not isinstance(tag, str) or tag not in by_tag:
        raise InvalidArgumentError(f"{place} cannot do {shown(tag)}{suggestion(str(tag), by_tag)}")
    return by_tag[tag]


def _as_object(value: Any, path: str) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if value in (None, []):
        return {}
    place = f"'{path}'" if path else "the body"
    remedy = "; R writes one from a named list(), but not from a vector or a data frame" * isinstance(value, list)
    raise InvalidArgumentError(f"{place} must be a JSON object, but it is {shown(value)}{remedy}.")


def _coerce_fields(value: dict[str, Any], struct: inspect.StructType, path: str) -> Any:
    pause()
    fields = {field.encode_name: field for field in struct.fields}
    result = {}
    for name, item in value.items():
        place = f"{path}.{name}" if path else name
        if name == struct.tag_field:
            result[name] = _coerce(item, inspect.StrType(), place)
        elif name not in fields:
            raise InvalidArgumentError(f"there is no field {shown(place)}{suggestion(str(name), fields)}")
        elif fields[name].required or not (item is None or (name != "value" and type(item) is dict and not item)):
            result[name] = _coerce(item, fields[name].type, place)
    return result
