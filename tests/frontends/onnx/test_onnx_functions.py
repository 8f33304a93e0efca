"""An imported model works wherever another function does."""

import numpy as np
import pytest
import safetensors
from onnx_support import DATA, define, line, load, model
from service_support import client, embedded
from support import Caller, answer, op, problem, serving

import tapewire.client as tw

AT = {"input:0": [[1, 1], [3, 2]]}


def value(caller, name="f"):
    return answer(caller.post(f"/functions/{name}/grad", inputs=AT))["value"]


def test_the_reply_lists_params_outputs_and_variables(caller):
    assert answer(define(caller, line()))["variables"] == []
    found = answer(define(caller, line(), trainable=True))
    assert found["params"] == [{"name": "input:0", "dtype": "float32", "shape": [None, 2]}]
    assert found["returns"] == ["y"]
    assert found["variables"] == [
        {"id": "f.fc_w", "dtype": "float32", "shape": [2, 1], "name": "fc/w"},
        {"id": "f.b", "dtype": "float32", "shape": [1], "name": "b"},
    ]
    problem(
        caller.http.put(f"{caller.path}/functions/f?trainable=true", json={"expr": "1"}), "INVALID_ARGUMENT", "onnx"
    )


def test_grad_takes_inputs_and_weights_by_name(caller):
    answer(define(caller, line()))
    found = answer(caller.post("/functions/f/grad", inputs=AT, wrt=["input:0", "f.fc_w"], output_gradient=[[1], [2]]))
    assert found == {"value": [[1.5], [4.5]], "gradients": {"input:0": [[2, -1], [4, -2]], "f.fc_w": [[7], [5]]}}


def test_defining_it_again_leaves_earlier_callers_and_other_ids_alone(caller):
    answer(caller.post("/tensors", id="f.b", value=7))
    assert [x["id"] for x in answer(define(caller, line(), trainable=True))["variables"]] == ["f.fc_w", "f.b-2"]
    body = [op("Call", ["x"], "y", function="f")]
    answer(caller.http.put(f"{caller.path}/functions/g", json={"params": ["x"], "body": body, "returns": ["y"]}))
    caller.run(op("Assign", ["f.b-2", 10]))
    assert [x["id"] for x in answer(define(caller, line(), trainable=True))["variables"]] == ["f.fc_w", "f.b-2"]
    assert value(caller) == [[1.5], [4.5]]
    assert answer(caller.post("/functions/g/grad", inputs={"x": {"value": [[1, 1]], "dtype": "float32"}}))["value"] == [
        [11]
    ]
    assert caller.read("f.b") == 7


def test_it_is_fitted_and_checked_in_float64(caller):
    text = "g (float[2] p) => (float[2] y) { c = Cast <to = 1> (p)  e = Exp(c)  y = Sub(e, target) }"
    answer(define(caller, model(text, target=np.float32([2, 3]))))
    found = answer(caller.post("/functions/f/fit", inputs={"p": [0, 0]}, wrt=["p"]))
    np.testing.assert_allclose(found["solution"]["p"], np.log([2, 3]), rtol=1e-10)
    assert answer(caller.post("/functions/f/check", inputs={"p": [0.1, 0.2]}))["ok"]


def test_a_checkpoint_keeps_it_with_its_variables(http, caller, tmp_path):
    answer(define(caller, line(), trainable=True))
    caller.run(op("Assign", ["f.b", 10]))
    (tmp_path / "file").write_bytes(checkpoint := caller.get("/checkpoint").content)
    with safetensors.safe_open(tmp_path / "file", "np") as file:
        assert file.metadata()["tapewire.version"] == "3"
    other = Caller(http)
    answer(http.put(f"{other.path}/checkpoint", content=checkpoint))
    assert value(other) == [[11], [14]]
    other.run(op("Assign", ["f.b", 0]))
    assert value(other) == [[1], [4]]
    http.delete(other.path)


def test_a_file_of_version_3_opens(caller):
    """That file is never written again. It holds `line()` as a trainable f, with b set to 10, and as a fixed g."""
    answer(caller.http.put(f"{caller.path}/checkpoint", content=(DATA / "version-3.safetensors").read_bytes()))
    assert (value(caller), value(caller, "g")) == ([[11], [14]], [[1.5], [4.5]])
    assert [x["name"] for x in answer(caller.get("/functions/f"))["variables"]] == ["fc/w", "b"]


def test_only_a_named_model_outlives_its_python_object(blocking):
    unnamed = load(blocking, line(), trainable=True).weights["b"].id
    with pytest.raises(tw.NotFoundError):
        blocking.find(unnamed)
    load(blocking, line(), trainable=True, name="net").weights["b"].assign(3)
    assert blocking.find("net.b").numpy() == [3]


async def test_a_served_file_takes_any_batch_and_gives_um_bridge_one(tmp_path):
    (tmp_path / "line.onnx").write_bytes(line().SerializeToString())
    async with embedded(model=(str(tmp_path / "line.onnx"),)) as http:
        (described,) = answer(await http.get("/v1/models/line"))["inputs"]
        assert described == {"name": "input:0", "dtype": "float32", "shape": [1, 2], "free_axes": [0]}
        assert answer(await http.post("/v1/models/line/evaluate", json={"inputs": AT}))["outputs"] == [[[1.5], [4.5]]]
        asked = {"name": "line", "input": [[1, 1]], "outWrt": 0, "inWrt": 0, "sens": [1]}
        assert answer(await http.post("/umbridge/Gradient", json=asked))["output"] == [2, -1]
        answer(await http.put("/v1/models/copy/file", content=(await http.get("/v1/models/line/file")).content))
        assert answer(await http.post("/v1/models/copy/grad", json={"inputs": AT}))["value"] == [[1.5], [4.5]]


@pytest.mark.slow
def test_a_cluster_serves_it_and_a_durable_context_keeps_it(tmp_path):
    (tmp_path / "line.onnx").write_bytes(line().SerializeToString())
    flags = "--data-dir", tmp_path / "data", "--model", tmp_path / "line.onnx"
    with serving(*flags, "--workers", 2) as (url, _), client(url) as http:
        assert answer(http.post("/v1/models/line/evaluate", json={"inputs": AT}))["outputs"] == [[[1.5], [4.5]]]
        caller = Caller(http, durable=True)
        answer(define(caller, line(), trainable=True))
        caller.run(op("Assign", ["f.b", 10]))
        answer(caller.post("/sync"))
        answer(http.put("/v1/models/tuned", json={"context": caller.id, "function": "f"}))
    with serving(*flags) as (url, _), client(url) as caller.http:
        assert value(caller) == [[11], [14]]
        assert answer(caller.http.post("/v1/models/tuned/grad", json={"inputs": AT}))["value"] == [[11], [14]]
