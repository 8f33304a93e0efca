"""Schemathesis against the service's own document: no 500, and no reply outside its schema.

TAPEWIRE_FUZZ_EXAMPLES=300 makes it a long run.
"""

import os
import zlib

import hypothesis
import pytest
import schemathesis
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks
from service_support import client
from support import answer, do, op, serving

from tapewire.app.http.application import ROUTES

pytestmark = pytest.mark.slow

EXAMPLES = int(os.environ.get("TAPEWIRE_FUZZ_EXAMPLES", "4"))
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
KEY = {"Authorization": "Bearer fuzz"}
FURNITURE = [
    do("tensor", id="x", value=[1, 2]),
    do("tape", id="t", watch=["x"], persistent=True),
    op("Square", ["x"], "z"),
    op("Sum", ["z"], "y"),
    do("function", name="f", params=[{"name": "x", "shape": [2]}], expr="sum(x*x)"),
]
IN_PATH = {"context": "default", "id": "x", "tape": "t", "name": "f"}
IN_BODY = {"tape": ["t"], "name": ["f", "x"], "function": ["f"], "context": ["default"], "expr": ["sum(x*x)", "x", "1"]}
IN_BODY |= {name: ["x", "y", "z"] for name in ("id", "ids", "from", "watch", "targets", "sources", "inputs", "wrt")}

for media_type in {kind for route in ROUTES for kind in route.spec.takes}:
    schemathesis.openapi.media_type(media_type, st.binary() | st.text("01.,;\n -e").map(str.encode))


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    flags = ["--api-key", "fuzz", "--memory-limit", 1 << 29, "--data-dir", tmp_path_factory.mktemp("data")]
    with serving(*flags) as (url, _), client(url, headers=KEY) as http:
        names = IN_BODY | {"op": [entry["name"] for entry in answer(http.get("/v1/ops"))["ops"]]}
        yield http, schemathesis.openapi.from_url(f"{url}/openapi.json"), names


def with_real_names(node, names, field=None):
    """Random names would nearly all be refused as unknown, before anything else was looked at."""
    if isinstance(node, dict):
        return {key: with_real_names(item, names, key) for key, item in node.items()}
    if isinstance(node, list):
        return [with_real_names(item, names, field) for item in node]
    if isinstance(node, str) and field in names:
        return names[field][zlib.crc32(node.encode(errors="replace")) % len(names[field])]
    return node


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.name)
def test_replies_keep_to_the_document(service, route):
    http, schema, names = service
    operation = schema[route.path][route.method]

    def call(case):
        answer(http.delete("/v1/contexts/default"))
        answer(http.post("/v1/contexts/default/batch", json={"commands": FURNITURE}))
        if "model" in route.name or "umbridge" in route.name:
            answer(http.put("/v1/models/f", json={"context": "default", "function": "f"}))
        reply = case.call(headers=KEY)
        is_timeout = reply.status_code == 504 and "timeout_s" in case.query  # as the request asked
        case.validate_response(reply, checks=CHECKS[is_timeout:])

    @hypothesis.settings(
        max_examples=EXAMPLES,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(operation.as_strategy())
    def fuzz(case):
        call(case)
        case.path_parameters = {name: IN_PATH[name] for name in case.path_parameters}
        case.query.pop("scope", None)
        case.headers.pop("Idempotency-Key", None)
        case.headers.pop("Tapewire-Epoch", None)
        case.body = with_real_names(case.body, names)
        call(case)

    fuzz()
    if route.spec.body is not None:
        in_path = {name: value for name, value in IN_PATH.items() if f"{{{name}}}" in route.path}
        call(operation.Case(path_parameters=in_path, body=route.spec.example, media_type="application/json"))
