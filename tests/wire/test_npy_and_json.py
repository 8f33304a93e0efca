import io

import numpy as np
import pytest
from support import Caller, answer, problem


def upload(caller, array, save=np.save, **query):
    file = io.BytesIO()
    save(file, array)
    headers = {"content-type": "application/x-npy"}
    return caller.http.put(f"{caller.path}/tensors/x", content=file.getvalue(), params=query, headers=headers)


def post(caller, text):
    return caller.http.post(f"{caller.path}/tensors", content='{"id": "x", ' + text + "}")


@pytest.mark.parametrize("dtype", [">f8", "<f2", ">i2", "<u4", ">u8", "?"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3), (300, 301)])
def test_npy_in_any_order_and_endianness(caller, dtype, shape):
    array = np.array(np.random.default_rng(0).integers(0, 99, shape), dtype, order="F")
    assert answer(upload(caller, array))["shape"] == list(shape)
    found = np.load(io.BytesIO(caller.get("/tensors/x", headers={"accept": "application/x-npy"}).content))
    assert np.array_equal(found, array)


def test_npy_refusals_name_the_cause(http):
    caller = Caller(http, memory_limit_bytes=100_000)
    problem(upload(caller, np.ones(2), np.savez), "INVALID_ARGUMENT", ".npz")
    problem(upload(caller, np.ones(2, "datetime64[s]")), "INVALID_ARGUMENT", "datetime64")
    problem(upload(caller, np.array([2**63], np.uint64)), "INVALID_ARGUMENT", "int64")
    problem(upload(caller, np.ones(2), columns="1"), "INVALID_ARGUMENT", "?columns=")
    problem(upload(caller, np.ones(20_000, np.uint8), dtype="float64"), "RESOURCE_EXHAUSTED", "160000")


@pytest.mark.parametrize(
    "text, expected",
    [
        ('"value": {"0": 1.5, "1": 2}', [1.5, 2]),
        ('"value": [{"1": 2, "0": 1}, {"0": 3, "1": 4}]', [[1, 2], [3, 4]]),
        ('"value": [1, 3, 2, 4], "shape": [2, 2], "order": ["F"], "dtype": ["int32"]', [[1, 2], [3, 4]]),
        ('"value": 5, "shape": 1', [5]),
        ('"value": [5], "shape": []', 5),
        ('"value": null, "shape": [0]', []),
        ('"value": [1, "-Inf"], "shape": {}', [1, -np.inf]),
        ('"value": [1152921504606847000]', [2.0**60]),
    ],
)
def test_json_as_other_languages_write_it(caller, text, expected):
    answer(post(caller, text))
    assert caller.read("x").tolist() == expected


@pytest.mark.parametrize(
    "text, words",
    [
        ('"value": [[1, 2], [3, null]]', ["value[1][1]", '"NaN"']),
        ('"value": [1, "NA"]', ["value[1]", "missing"]),
        ('"value": [true, null]', ["value[1]", "missing"]),
        ('"value": ["1.5"]', ["without quotes"]),
        ('"value": "AQID"', ["base64"]),
        ('"value": {"0": 1, "2": 2}', ["object"]),
        ('"value": [{"a": 1}, {"a": 2}]', ["value[0]", "data frame"]),
        ('"value": [[1, 3], [2, 4]], "order": "F"', ["vec(A)"]),
    ],
)
def test_json_refusals_name_the_cause(caller, text, words):
    problem(post(caller, text), "INVALID_ARGUMENT", *words)


def test_a_typed_array_is_read_wherever_a_literal_stands(caller):
    typed = {"0": 1.5, "1": 2}
    formula = {"expr": "sum(x*x)", "inputs": {"x": typed}, "wrt": "x", "direction": {"x": typed}}
    assert answer(caller.http.post("/v1/grad", json=formula))["hvp"] == {"x": [3, 4]}
    assert answer(caller.post("/ops", op="Neg", inputs=[typed], fetch=True))["outputs"][0]["value"] == [-1.5, -2]
    problem(caller.post("/ops", op="Neg", inputs=[typed | {"dtype": "float32"}]), "INVALID_ARGUMENT", "object")


def test_what_r_boxes_or_strips_of_its_names_is_refused_with_the_remedy(caller):
    problem(caller.post("/ops", op="Neg", inputs=[["x"]]), "INVALID_ARGUMENT", "unbox()")
    formula = {"expr": "a * b", "inputs": [1, 2]}
    problem(caller.http.post("/v1/grad", json=formula), "INVALID_ARGUMENT", "'inputs'", "named list()")
