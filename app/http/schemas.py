"""The OpenAPI document's JSON schemas, in the forms from which generators make usable types."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from tapewire.wire import commands, replies
from tapewire.wire.errors import BY_CODE

Schema = dict[str, Any]

_REF = "#/components/schemas/{name}"
_RESULTS = (
    replies.TensorInfo,
    replies.Outputs,
    replies.Created,
    replies.Gradients,
    replies.FunctionInfo,
    replies.Evaluated,
    replies.Checked,
    replies.Done,
)


def reference(name: str) -> Schema:
    return {"$ref": _REF.format(name=name)}


def _list_of(items: Schema) -> Schema:
    return {"type": "array", "items": items}


# The wire types that are `Any` to msgspec, and refer to these by name.
_NAMED: dict[str, Schema] = {
    "Element": {
        "description": 'A number or a boolean. Non-finite numbers are strings; `?nonfinite=r` writes "Inf".',
        "anyOf": [
            {"type": "number"},
            {"type": "boolean"},
            {"type": "string", "enum": ["NaN", "Infinity", "-Infinity", "Inf", "-Inf"]},
        ],
    },
    # Spelled out by rank, since TypeScript refuses the type that openapi-typescript makes of a recursive one.
    "Values": {
        "description": "A tensor's elements as nested lists, or a bare one at rank 0.",
        "anyOf": [
            reference("Element"),
            _list_of(reference("Element")),
            _list_of(_list_of(reference("Element"))),
            _list_of(_list_of(_list_of({}))),
        ],
    },
    "Operand": {
        "description": "A tensor's id, or a literal. A bare string is always an id.",
        "anyOf": [{"type": "string"}, reference("Values"), reference("Literal")],
    },
    "Numbers": {
        "description": "Nested lists; or a Literal, if they are complex or with `?encoding=base64`.",
        "anyOf": [reference("Values"), reference("Literal")],
    },
    "Derivative": {
        "description": "Numbers, or with `sparse` a SparseBlock.",
        "anyOf": [reference("Values"), reference("Literal"), reference("SparseBlock")],
    },
    "Result": {
        "description": "What the command's own route would answer.",
        "anyOf": [reference(kind.__name__) for kind in _RESULTS],
    },
    "Code": {"type": "string", "enum": sorted(BY_CODE)},
}


def components_of(kinds: Sequence[Any]) -> dict[str, Schema]:
    """The schemas of these types, and of all that they lead to, by name."""
    _, components = msgspec.json.schema_components(
        [*kinds, commands.Literal, replies.SparseBlock, *_RESULTS], ref_template=_REF
    )
    for schema in components.values():
        _spell_out(schema)
    return components | _NAMED


def _spell_out(schema: Schema) -> None:
    # Generators take a field with a `default` to be always there, in requests too.
    default = schema.pop("default", None)
    if default not in (None, [], {}):
        schema["description"] = f"{schema.get('description', '')} Default: `{json.dumps(default)}`.".lstrip()
    if "enum" in schema and all(isinstance(choice, str) for choice in schema["enum"]):
        schema["type"] = "string"
    # They also take an object that lists no properties to be empty.
    if schema.get("type") == "object" and "properties" not in schema:
        schema.setdefault("additionalProperties", True)
    inner = [schema.get("items"), schema.get("additionalProperties"), *schema.get("anyOf", ())]
    for part in (*inner, *schema.get("properties", {}).values()):
        if isinstance(part, dict):
            _spell_out(part)
