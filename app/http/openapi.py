"""The OpenAPI document, generated from the route table and the types that bodies decode into."""

import copy
import functools
import json
import re
from importlib.metadata import version
from typing import Any

from tapewire.app.http.access import OPEN_PATHS
from tapewire.app.http.application import ROUTES
from tapewire.app.http.exchange import JSON, PROBLEM
from tapewire.app.http.idempotency import MAX_KEY_LENGTH
from tapewire.app.http.routing import CONTEXT, Route
from tapewire.app.http.schemas import schemas_of
from tapewire.wire import commands, replies, umbridge

_FILE = {"schema": {"type": "string", "format": "binary"}}
_BEARER = {"type": "http", "scheme": "bearer", "description": "One of the service's --api-key values, if it has any."}
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "A repeat with the same key and body gets the first answer, and is not run again.",
    "schema": {"type": "string", "minLength": 1, "maxLength": MAX_KEY_LENGTH},
}
_EPOCH = {
    "name": "Tapewire-Epoch",
    "in": "header",
    "description": "Runs the request only if the context is still in this epoch, and so has not been restored since.",
    "schema": {"type": "integer", "minimum": 0},
}
_REQUEST_ID = {"description": "Names the request in the logs. A caller may send its own.", "schema": {"type": "string"}}
_RETRY_AFTER = {"description": "With 429 and 503, the seconds to wait.", "schema": {"type": "integer"}}


@functools.cache
def document() -> dict[str, Any]:
    kinds = [kind for route in ROUTES for kind in (route.body, route.reply) if kind is not None]
    schemas, components = schemas_of([replies.Problem, umbridge.UmError, *kinds])
    paths: dict[str, dict[str, Any]] = {}
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas, components)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Tapewire",
            "summary": "Tensors, eager ops and automatic differentiation as a service.",
            "version": version("tapewire"),
        },
        "paths": dict(sorted(paths.items())),
        # A service on loopback may have no keys.
        "security": [{"apiKey": []}, {}],
        "components": {
            "schemas": dict(sorted(components.items())),
            "parameters": {"IdempotencyKey": _IDEMPOTENCY_KEY, "Epoch": _EPOCH},
            "headers": {"RequestId": _REQUEST_ID, "RetryAfter": _RETRY_AFTER},
            "securitySchemes": {"apiKey": _BEARER},
        },
    }


def _operation(route: Route, schemas: dict[Any, Any], components: dict[str, Any]) -> dict[str, Any]:
    parameters: list[dict[str, Any]] = [
        {
            "name": name,
            "in": "path",
            "required": True,
            "schema": {"type": "string", "pattern": f"^{commands.ID_PATTERN}$"},
        }
        | ({"example": "default"} if name == "context" else {})
        for name in re.findall(r"{(\w+)}", route.path)
    ]
    if route.path.startswith("/v1/"):
        parameters += [
            {"name": name, "in": "query", "description": description, "schema": schema}
            for name, (description, schema) in route.query.items()
        ]
    if route.method == "POST":
        parameters.append({"$ref": "#/components/parameters/IdempotencyKey"})
    if route.path.startswith(CONTEXT):
        parameters.append({"$ref": "#/components/parameters/Epoch"})
    headers = {"X-Request-Id": {"$ref": "#/components/headers/RequestId"}}
    replies_by_type = {JSON: {"schema": schemas[route.reply]}} if route.reply else {}
    operation: dict[str, Any] = {
        "operationId": route.name,
        "summary": route.summary,
        "parameters": parameters,
        "responses": {
            "200": {
                "description": "Done.",
                "headers": headers,
                "content": replies_by_type | dict.fromkeys(route.gives, _FILE),
            },
            "default": {
                "description": "A problem.",
                "headers": headers | {"Retry-After": {"$ref": "#/components/headers/RetryAfter"}},
                "content": {PROBLEM: {"schema": schemas[replies.Problem]}},
            },
        },
    }
    if umbridge.is_its_path(route.path):
        operation["responses"]["default"]["content"] = {JSON: {"schema": schemas[umbridge.UmError]}}
    if route.path in OPEN_PATHS:
        operation["security"] = []
    if route.body is not None:
        schema = _body_schema(route, schemas[route.body], components)
        operation["requestBody"] = {
            "required": True,
            "content": {JSON: {"schema": schema, "example": route.example}},
        }
    elif route.takes:
        operation["requestBody"] = {"required": True, "content": dict.fromkeys(route.takes, _FILE)}
    return operation


def _body_schema(route: Route, reference: dict[str, str], components: dict[str, Any]) -> dict[str, Any]:
    """A command on its own route needs neither `do` nor the fields that the path gives."""
    schema: dict[str, Any] = copy.deepcopy(components[route.body.__name__])
    if "do" not in schema["properties"] and not route.path_fields:
        return reference
    for name in ("do", *route.path_fields):
        schema["properties"].pop(name, None)
    schema["required"] = [name for name in schema["required"] if name in schema["properties"]]
    schema["title"] += "Body"
    return schema


if __name__ == "__main__":
    print(json.dumps(document(), indent=1))
