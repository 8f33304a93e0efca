"""Complex tensors as JSON, base64, .npy and CSV, and through the client."""

import base64
import io

import numpy as np
import pytest
from support import answer, do, problem

ODD = np.array([complex(1, -0.0), complex(np.inf, 2), complex(-0.0, np.nan)])
WRITTEN = {"value": [1, "Infinity", -0.0], "imag": [-0.0, 2, "NaN"]}


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_each_form_keeps_both_parts_bit_for_bit(caller, dtype):
    array = ODD.astype(dtype)
    encoded, file = base64.b64encode(array.tobytes()).decode(), io.BytesIO()
    np.save(file, array.astype(array.dtype.newbyteorder(">")))
    caller.run(do("tensor", id="a", dtype=dtype, **WRITTEN), do("tensor", id="b", dtype=dtype, base64=encoded))
    answer(
        caller.http.put(
            f"{caller.path}/tensors/c", content=file.getvalue(), headers={"content-type": "application/x-npy"}
        )
    )
    for name in "abc":
        assert answer(caller.get(f"/tensors/{name}")) == {"id": name, "dtype": dtype, "shape": [3], **WRITTEN}
        assert answer(caller.get(f"/tensors/{name}?encoding=base64"))["base64"] == encoded
    reply = caller.http.get(f"{caller.path}/tensors/a", headers={"accept": "application/x-npy"})
    assert np.load(io.BytesIO(reply.content)).tobytes() == array.tobytes()
    problem(caller.http.get(f"{caller.path}/tensors/a", headers={"accept": "text/csv"}), "INVALID_ARGUMENT", "Imag")


def test_long_literals_by_columns(caller):
    parts = np.random.default_rng(0).normal(size=(2, 40_000))
    literal = {"value": parts[0].tolist(), "imag": parts[1].tolist(), "shape": [2, 20_000], "order": "F"}
    answer(caller.post("/tensors", id="z", **literal))
    echoed = answer(caller.http.post("/v1/grad", json={"expr": "z", "inputs": {"z": literal}}))["value"]
    for found in (answer(caller.get("/tensors/z")), echoed):
        assert np.array_equal([found["value"], found["imag"]], parts.reshape(2, -1, 2).mT)


def test_an_untyped_literal_takes_its_neighbours_precision(caller):
    one = {"value": 1, "dtype": "float32"}
    (found,) = answer(caller.post("/ops", op="Mul", inputs=[one, {"value": 0, "imag": 2}], fetch=True))["outputs"]
    assert (found["dtype"], found["value"], found["imag"]) == ("complex64", 0, 2)
    body = {"expr": "z * x", "inputs": {"z": {"value": 0, "imag": 2}, "x": 3}, "dtype": "float32"}
    assert answer(caller.http.post("/v1/grad?encoding=base64", json=body))["value"]["dtype"] == "complex64"


@pytest.mark.parametrize(
    ("literal", "words"),
    [
        ({"value": [1, 2], "imag": [1]}, "must match"),
        ({"value": [1, 2], "imag": [1, None]}, "'imag'"),
        ({"value": 1, "imag": 2, "dtype": "float64"}, "imaginary part"),
        ({"value": 1, "imag": 1e300, "dtype": "complex64"}, "beyond"),
        ({"imag": 1}, "'value'"),
        ({"base64": "AAAAAAAAAAA=", "imag": 1, "dtype": "complex64"}, "'imag'"),
    ],
)
def test_refusals(caller, literal, words):
    problem(caller.post("/tensors", **literal), "INVALID_ARGUMENT", words)


async def test_the_client(any_ctx):
    large = np.arange(20_000) * (1 + 2j)
    np.testing.assert_array_equal(await (any_ctx.tensor(large)[::-1] * 1j), large[::-1] * 1j, strict=True)
    assert (await any_ctx.tensor(ODD.tolist())).tobytes() == ODD.tobytes()
    assert await (any_ctx.tensor(1.0) + complex(np.inf, 2)) == complex(np.inf, 2)
