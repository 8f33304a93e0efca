"""Which of a file's tensors are trained."""

import numpy as np
import pytest
from onnx_support import DATA, define, load, model
from support import answer


def test_statistics_scales_and_shapes_are_no_weights(blocking):
    """The variance is the very initializer that the scale is, as an exporter leaves a new network."""
    text = """g (float[1, 2, 2] x) => (float[] y) {
        variance = Identity(ones)  a = BatchNormalization <epsilon = 0.0> (x, ones, bias, mean, variance)
        b = Resize(a, "", scales)  whole = Cast <to = 7> (sizes)  c = Reshape(b, whole)  y = Mul(c, gain)
    }"""
    floats = {
        "ones": [1, 1],
        "bias": [0, 0],
        "mean": [1, 1],
        "scales": [1, 1, 2],
        "sizes": [8],
        "gain": 1,
        "unused": [1],
    }
    function = load(blocking, model(text, **{name: np.float32(x) for name, x in floats.items()}), trainable=True)
    assert list(function.weights) == ["ones", "bias", "gain"]
    function.weights["ones"].assign(4)
    assert function(np.full((1, 2, 2), 2)).numpy().tolist() == [4] * 8


def exported_by(producer, nodes, **floats):
    found = model(f"g (float[2] x) => (float[2] y) {{ {nodes} }}", **{k: np.float32(x) for k, x in floats.items()})
    found.producer_name = producer
    return found


def test_parameters_that_were_merged_for_being_equal_get_their_own_gradients(blocking):
    """But two transposes of one parameter stay one."""
    nodes = """second = Identity(first)  "onnx::Mul_2" = Identity("onnx::Mul_1")
        a = Mul(x, first)  b = Add(a, second)  y = Sum(b, "onnx::Mul_1", "onnx::Mul_2")"""
    file = exported_by("pytorch", nodes, first=[1, 1], **{"onnx::Mul_1": [0, 0]})
    function = load(blocking, file, trainable=True)
    with blocking.tape() as tape:
        y = function([3, 4])
    found = {name: x.tolist() for name, x in blocking.read(tape.gradient(y, function.weights)).items()}
    assert found == {"first": [3, 4], "second": [1, 1], "onnx::Mul_1": [2, 2]}


@pytest.mark.parametrize(
    ("producer", "nodes", "floats", "weights"),
    [
        ("pytorch", "y = Sum(x, bias, mask)", {"bias": [0, 1], "mask": [0, -np.inf]}, ["bias"]),
        ("pytorch", "y = Pow(x, p)", {"p": [3]}, ["p"]),
        ("", "y = Pow(x, p)", {"p": [3]}, []),
        ("pytorch", 'y = Sum(x, gate, "onnx::Add_7")', {"gate": 0, "onnx::Add_7": 1e-5}, ["gate"]),
        ("", 'y = Sum(x, w, "/norm/Constant_1_output_0")', {"w": 0, "/norm/Constant_1_output_0": 1e-5}, ["w"]),
        ("skl2onnx", "y = Sum(x, intercept, unity)", {"intercept": [0], "unity": [1]}, ["intercept"]),
    ],
)
def test_numbers_in_a_networks_code_are_no_weights(blocking, producer, nodes, floats, weights):
    assert list(load(blocking, exported_by(producer, nodes, **floats), trainable=True).weights) == weights


def test_parameters_that_an_exporter_has_lost_or_split_are_warned_of(caller, blocking):
    file = exported_by("pytorch", "y = Sum(x, embedding, val_1)", embedding=[1, 2], val_1=[2, 1])
    signature = "p_embedding: PARAMETER target='embedding'\n p_gate: PARAMETER target='gate'"
    file.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value=signature)
    folded = file.graph.value_info.add(name="val_1")
    folded.metadata_props.add(key="pkg.onnxscript.optimizer.folded_from", value="['embedding']")
    lost, split = answer(define(caller, file, trainable=True))["warnings"]
    assert "['gate'] have no variables" in lost
    assert "['embedding'] are each in several" in split
    with pytest.warns(UserWarning, match="optimize=False"):
        load(blocking, file, trainable=True)
    assert "warnings" not in answer(define(caller, file))
    assert "warnings" not in answer(define(caller, (DATA / "recurrent-exported.onnx").read_bytes(), trainable=True))
