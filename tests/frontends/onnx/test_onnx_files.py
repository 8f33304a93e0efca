"""Files that are damaged, too large, or need what is not supported."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_support import DATA, define, line, load, model
from support import Caller, answer, problem

import tapewire.client as tw
from tapewire.frontends.onnx.outline import outline_of
from tapewire.frontends.onnx.reading import read_model
from tapewire.wire.errors import TapewireError
from tapewire.wire.limits import FIXED


def graph(nodes, opset=18):
    return model(f"g (float[N] x) => (float[N] y) {{ {nodes} }}", opset)


@pytest.mark.parametrize(
    ("file", "code", "words"),
    [
        (b"", "INVALID_ARGUMENT", ["not an ONNX model"]),
        (b'{"expr": "x"}', "INVALID_ARGUMENT", ["not an ONNX model"]),
        (line().SerializeToString()[:-30], "INVALID_ARGUMENT", ["cut short"]),
        (line().SerializeToString().replace(b"fc/w", b"fc\xff\xff"), "INVALID_ARGUMENT", ["UTF-8"]),
        (graph("z = own.Magic(x)  y = Multinomial(z)"), "UNIMPLEMENTED", ["own.Magic", "Multinomial"]),
        (graph("y = Relu(x)", opset=999), "UNIMPLEMENTED", ["opset 999"]),
        (graph("y = Gelu(x)"), "UNIMPLEMENTED", ["Gelu", "opset 18"]),
        (graph("y = Cast <to = 13> (x)"), "UNIMPLEMENTED", ["UINT64"]),
        (graph('y = Pad <mode = "mirror"> (x, x)'), "UNIMPLEMENTED", ["Pad", "mode='mirror'"]),
        (graph("y = Add <broadcast = 1> (x, x)", opset=6), "UNIMPLEMENTED", ["'broadcast' of Add"]),
        (model("g (string[1] x) => (string[1] y) { y = Identity(x) }"), "UNIMPLEMENTED", ["STRING"]),
        (model("g (seq(float[1]) x) => (int64 y) { y = SequenceLength(x) }"), "UNIMPLEMENTED", ["sequence"]),
        (graph("y = Relu(z)  z = Relu(y)"), "INVALID_ARGUMENT", ["Relu node 'y'", "'z'"]),
        (graph("y = Relu(x)  y = Relu(x)"), "INVALID_ARGUMENT", ["already"]),
        (graph("y = Elu <alpha = 1.0, alpha = 2.0> (x)"), "INVALID_ARGUMENT", ["two attributes", "'alpha'"]),
        (graph("y = Elu <alpha: float = @a> (x)"), "INVALID_ARGUMENT", ["is in none"]),
        (
            model("g (float x) => (float y) <float w = {1}, float w = {2}> { y = Add(x, w) }"),
            "INVALID_ARGUMENT",
            ["two initializers", "'w'"],
        ),
        (model("g (float[1, 1, 2] x, float a) => (float y) { y = GridSample(x, a) }"), "INVALID_ARGUMENT", ["not fit"]),
        (
            model(
                """g (bool c) => (float y) { y = own.F(c) }
                <domain: "own"> F <b: graph = b () => (float nowhere) {}> (c) => (y) {
                    y = If <then_branch: graph = @b, else_branch: graph = @b> (c)
                }"""
            ),
            "UNIMPLEMENTED",
            ["default"],
        ),
        (
            model(
                """g (float x) => (float y) {
                    y = Loop <body = b (int64 i, bool c, float v) => (bool c, float w) { w = Sin(v) }> (n, "", x)
                }""",
                n=10**11,
            ),
            "RESOURCE_EXHAUSTED",
            ["max_loop_turns"],
        ),
        (graph("y = Relu(x, x)"), "INVALID_ARGUMENT", ["2 input"]),
        (graph("y = Concat(x, x)"), "INVALID_ARGUMENT", ["'axis' is required"]),
        (graph("y = Softmax <axis = 0.5> (x)"), "INVALID_ARGUMENT", ["'axis'", "INT"]),
        (model("g (float[2] x, int64[2] n) => (float[2] y) { y = Add(x, n) }"), "INVALID_ARGUMENT", ["must agree"]),
        (model("g (float[2, 3] x) => (float[] y) { y = MatMul(x, x) }"), "INVALID_ARGUMENT", ["MatMul node 'y'"]),
        (
            model('g (float x) => (float y) { y = own.F(x) } <domain: "own"> F (x) => (y) { y = own.F(x) }'),
            "INVALID_ARGUMENT",
            ["'F' calls itself"],
        ),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_refusal_names_its_cause_and_changes_nothing(caller, file, code, words):
    problem(define(caller, file, trainable=True), code, *words)
    assert answer(caller.get("/functions"))["functions"] == answer(caller.get("/tensors"))["tensors"] == []


@pytest.mark.parametrize("location", ["weights.bin", "0"])
def test_external_data_is_refused(caller, location):
    found = line()
    weights = found.graph.initializer[0]
    weights.ClearField("raw_data")
    weights.data_location = TensorProto.EXTERNAL
    weights.external_data.add(key="location", value=location)
    problem(define(caller, found), "INVALID_ARGUMENT", "external data")


@pytest.mark.parametrize("count", [2, 2000])
def test_a_shape_is_not_believed_beyond_its_data(caller, count):
    found = model("g (float x) => (float[] y) { y = Add(x, w) }", w=np.ones(count, np.float32))
    found.graph.initializer[0].dims[0] = 10**14
    problem(define(caller, found), "INVALID_ARGUMENT", "'w'", "does not fill")


def test_large_tensors_are_read_wherever_and_however_they_are_kept(blocking):
    data = np.arange(3000, dtype=np.float32)
    found = model("g (float x) => (float[3000] y) { y = Sum(x, raw, listed, constant) }", raw=data)
    found.graph.initializer.append(helper.make_tensor("listed", TensorProto.FLOAT, [3000], 2 * data))
    found.graph.node.insert(0, helper.make_node("Constant", [], ["constant"], value=numpy_helper.from_array(4 * data)))
    assert len(outline_of(memoryview(found.SerializeToString())).model) < 1000
    function = load(blocking, found, trainable=True)
    assert list(function.weights) == ["raw", "listed"]
    assert function(1).numpy().tolist() == (1 + 7 * data).tolist()


def test_a_graph_past_its_limit_is_refused_before_it_is_parsed(caller):
    found = line()
    found.doc_string = " " * (FIXED.max_onnx_graph_bytes + 1)
    problem(define(caller, found), "RESOURCE_EXHAUSTED", "max_onnx_graph_bytes")


def test_numbers_of_one_byte_count_for_what_they_will_take(caller):
    def field(tag, body):
        length = [len(body) >> shift & 127 | 128 for shift in (0, 7, 14)]
        return bytes([tag, *length, len(body) >> 21]) + body

    # The model's graph, an initializer of that, and its int64_data.
    file = field(0x3A, field(0x2A, field(0x3A, b"\x01" * (FIXED.max_onnx_listed_numbers + 1))))
    problem(define(caller, file), "RESOURCE_EXHAUSTED", "max_onnx_listed_numbers")


def test_a_long_list_of_integers_is_kept_as_a_tensor_and_not_in_the_graph():
    found = model("g (int64 x) => (int64[3000] y) { y = Add(x, table) }")
    found.graph.initializer.append(helper.make_tensor("table", TensorProto.INT64, [3000], range(3000)))
    imported = read_model(outline_of(memoryview(found.SerializeToString())), trainable=True)
    assert len(imported.model) < 1000
    assert imported.arrays()[0].tolist() == list(range(3000))


def test_tiny_messages_count_for_what_they_will_take():
    empty_functions = b"\xca\x01\x00" * 10_000
    assert outline_of(memoryview(empty_functions)).nbytes > 50 * len(empty_functions)


@pytest.mark.slow
def test_a_flood_of_fields_is_refused(caller):
    problem(define(caller, b"\xca\x01\x00" * (FIXED.max_onnx_fields + 1)), "RESOURCE_EXHAUSTED", "max_onnx_fields")


@pytest.mark.slow
def test_functions_that_double_at_each_level_are_refused(caller):
    levels = [f'<domain: "own"> F{n} (x) => (y) {{ z = own.F{n + 1}(x)  y = own.F{n + 1}(z) }}' for n in range(40)]
    text = " ".join(["g (float x) => (float y) { y = own.F0(x) }", *levels, '<domain: "own"> F40 (x) => (x) {}'])
    problem(define(caller, model(text)), "RESOURCE_EXHAUSTED", "max_onnx_steps")


def test_weights_count_against_the_memory_limit(http):
    caller = Caller(http, memory_limit_bytes=1_000_000)
    file = model("g (float x) => (float[] y) { y = Add(x, w) }", w=np.ones(150_000, np.float32))
    for _ in range(2):  # the second takes the place of the first
        answer(define(caller, file, trainable=True))
    problem(define(caller, file, name="other"), "RESOURCE_EXHAUSTED", "memory_limit_bytes")
    assert caller.stats()["bytes_live"] == 600_000
    http.delete(caller.path)


def test_a_damaged_file_is_read_or_refused():
    rng, whole = np.random.default_rng(0), np.fromfile(DATA / "convolutional-scripted.onnx", np.uint8)
    refused = 0
    for _ in range(150):
        damaged = whole.copy()
        damaged[rng.integers(len(whole), size=2)] = rng.integers(256, size=2)
        try:
            read_model(outline_of(damaged.data), trainable=True)
        except TapewireError as error:
            refused += 1
            assert error.status in (400, 413)
    assert refused > 50


def test_python_reports_a_bad_call_at_its_line(blocking):
    function = load(blocking, line())
    with pytest.raises(tw.InvalidArgumentError, match="'input:0'"):
        function(x=[[1, 2]])
    with pytest.raises(tw.InvalidArgumentError, match=r"shape \[null, 2\]"):
        function([[1, 2, 3]])
    with pytest.raises(tw.InvalidArgumentError, match="declared float32"):
        function(blocking.tensor([[1, 2]]))
