"""Values and errors as they cross a real socket."""

import base64
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from hypothesis.strategies import sampled_from
from support import answer, as_array, do, op, problem

from tapewire.wire import frames
from tapewire.wire.commands import Literal
from tapewire.wire.dtypes import DTYPES
from tapewire.wire.errors import InvalidArgumentError
from tapewire.wire.json.encoding import JsonWriter
from tapewire.wire.json.literals import read_literal
from tapewire.wire.json.parsing import as_literal, parse


def written(array, **options):
    text = JsonWriter(**options).encode({"value": array})
    return text if isinstance(text, bytes) else b"".join(text)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(arrays(sampled_from(list(DTYPES.values())), array_shapes(min_dims=0, max_dims=3)))
def test_json_round_trips_every_value(array):
    literal = parse(written(array), Literal)
    found = read_literal(as_literal(literal.value), array.dtype)
    for ours, theirs in ((found.real, array.real), (found.imag, array.imag)):
        assert np.array_equal(ours, theirs, equal_nan=True)
        assert np.array_equal(np.signbit(ours[ours == 0]), np.signbit(theirs[theirs == 0]))


@pytest.mark.parametrize("shape", [(50_000,), (3, 20_000), (9_000, 2, 3), (20_000, 0)])
def test_large_values_are_written_in_chunks_that_join_up(shape):
    array = np.random.default_rng(0).normal(size=shape[::-1]).T
    array.flat[:2] = [np.nan, -np.inf][: array.size]
    assert np.array_equal(np.array(json.loads(written(array))["value"], float), array, equal_nan=True)
    assert base64.b64decode(json.loads(written(array, use_base64=True))["value"]["base64"]) == array.tobytes()


def test_reply_options(caller):
    caller.run(do("tensor", id="x", value=["inf", "-INF", 1.5], dtype="float32"))
    assert answer(caller.get("/tensors/x?nonfinite=r"))["value"] == ["Inf", "-Inf", 1.5]
    encoded = answer(caller.get("/tensors/x?encoding=base64"))
    assert base64.b64decode(encoded["base64"]) == np.array([np.inf, -np.inf, 1.5], "<f4").tobytes()
    problem(caller.get("/tensors/x?encodng=base64"), "INVALID_ARGUMENT", "'encoding'")


def test_loose_spellings(caller):
    body = b'{"op": ["Mul"], "inputs": [NaN, [-0, 1e-0]], "attrs": [], "outputs": null, "release": {}, "fetch": [true]}'
    assert answer(caller.http.post(caller.path + "/ops", content=body))["outputs"][0]["value"] == ["NaN", "NaN"]
    answer(caller.http.post(caller.path + "/tensors", content=b'{"id": "NaN-0", "value": [-0, 0]}'))
    assert np.signbit(caller.read("NaN-0")).tolist() == [True, False]
    results = caller.run(op("AddV2", [{"value": 0, "dtype": "int64"}, 2**53 + 1], "n"), do("read", id="n"))
    assert as_array(results[1]) == 2**53 + 1


def test_an_unreadable_command_is_refused_at_its_index(caller):
    for bad, word in (({"do": "opp"}, "'op'"), (op("Neg", [1]) | {"ouputs": []}, "'outputs'"), (7, "'do'")):
        found = problem(caller.post("/batch", commands=[op("Neg", [1], "a"), bad]), "INVALID_ARGUMENT", word)
        assert (found["index"], len(found["results"])) == (1, 1)


@pytest.mark.parametrize(
    "text", ["x" * 100_000, "\x01" * 5000, "\N{COLLISION SYMBOL}" * 5000], ids=["long", "escaped", "wide"]
)
def test_problems_stay_small_whatever_is_quoted(caller, text):
    for reply in (
        caller.post("/ops", op=text),
        caller.post("/ops", op="Neg", inputs=[text]),
        caller.post("/tensors", **{text: 1}),
        caller.post("/ops", op="CheckNumerics", inputs=[{"value": "NaN"}], attrs={"message": text}, fetch=True),
    ):
        assert 400 <= reply.status_code < 500 and len(reply.content) < 4096


def test_every_failure_is_a_problem(http):
    problem(http.get("/v1/context"), "NOT_FOUND", "/v1/contexts")
    problem(http.patch("/v1/grad"), "UNIMPLEMENTED", "POST")
    for body in (b"{", b"[1]", b"\xff", b'{"expr": 1}'):
        problem(http.post("/v1/grad", content=body), "INVALID_ARGUMENT")


def test_frames():
    parts = [b"{}", b"", b"x" * 17, b"y"]
    frame = frames.pack(parts)
    assert list(map(bytes, frames.unpack(frame))) == parts
    for damaged in (frame[:2], frame[:-1], frame + b"z", b"\xff" * 40):
        with pytest.raises(InvalidArgumentError):
            frames.unpack(damaged)
