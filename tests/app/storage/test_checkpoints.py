import json
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import Caller, answer, do, op, problem

from tapewire.wire.dtypes import DTYPES

VERSION_1 = Path(__file__).parent / "data/version-1/tenant-/saves/mjsxg5a.safetensors"


def checkpoint(caller):
    reply = caller.get("/checkpoint")
    assert reply.is_success, reply.text
    return reply.content


def put(caller, content, query=""):
    return caller.http.put(f"{caller.path}/checkpoint{query}", content=content)


def copy_of(caller):
    other = Caller(caller.http)
    answer(put(other, checkpoint(caller)))
    return other


def call(caller, function, *inputs):
    return answer(caller.post("/ops", op="Call", inputs=inputs, attrs={"function": function}, fetch=True))["outputs"]


def raw_file(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def split(content):
    (length,) = struct.unpack("<Q", content[:8])
    return json.loads(content[8 : 8 + length]), content[8 + length :]


def test_every_dtype_and_layout_round_trips_and_the_library_reads_it(caller):
    rng = np.random.default_rng(0)
    arrays = {name: (rng.random((3, 5)) * 100).astype(name) for name in DTYPES if name != "complex128"}
    arrays |= {"scalar": np.array(-0.0), "empty": np.zeros((0, 3)), "large": rng.random((300, 400))}
    answer(put(caller, safetensors.numpy.save(arrays)))
    caller.run(op("Transpose", ["large"], "view", perm=[1, 0]), op("Sum", ["int32"], "sum"))
    arrays |= {"view": arrays["large"].T, "sum": caller.read("sum")}
    for found in map(safetensors.numpy.load, (checkpoint(caller), checkpoint(copy_of(caller)))):
        assert found.keys() == arrays.keys()
        for name, array in arrays.items():
            assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape)
            assert found[name].tobytes() == array.tobytes()


def assert_holds_the_complex_state(caller):
    assert answer(caller.get("/tensors/z"))["imag"] == [[2, -0.5], [0, "Infinity"]]
    assert answer(caller.get("/tensors/w")) == {"id": "w", "dtype": "complex64", "shape": [], "value": 3, "imag": 4}
    caller.run(op("AssignAdd", ["w", {"value": 0, "imag": 1}]))
    assert [call(caller, "turned", 2)[0][part] for part in ("value", "imag")] == [-10, 6]


def test_complex_tensors_round_trip_and_the_library_reads_them(caller):
    assert split(checkpoint(caller))[0]["__metadata__"]["tapewire.version"] == "1"
    caller.run(
        do("tensor", id="z", value=[[1, 0], [-3, 7]], imag=[[2, -0.5], [0, "Infinity"]]),
        do("tensor", id="w", value=3, imag=4, dtype="complex64", variable=True),
        do("tensor", id="none", shape=[0, 2], dtype="complex128"),
        do("function", name="turned", params=["x"], expr="1j * w * x"),
    )
    content = checkpoint(caller)
    assert split(content)[0]["__metadata__"]["tapewire.version"] == "2"
    plain = safetensors.numpy.load(content)
    assert (plain["w"], plain["z"].tolist()) == (3 + 4j, [[[1, 2], [0, -0.5]], [[-3, 0], [7, np.inf]]])
    assert_holds_the_complex_state(copy_of(caller))


def test_a_file_of_version_2_opens(caller):
    answer(put(caller, (Path(__file__).parent / "data/version-2.safetensors").read_bytes()))
    assert_holds_the_complex_state(caller)


def test_functions_keep_what_they_captured_and_called(caller):
    caller.run(
        do("tensor", id="k", value=2),
        do("tensor", id="w", value=3, variable=True),
        do("tensor", id="gone", value=5, variable=True),
        do("function", name="inner", params=["x"], expr="k * x"),
        do("function", name="outer", params=["x"], expr="inner(x) * w + gone"),
        do("function", name="bump", body=[op("AssignAdd", ["gone", 1])], returns=[]),
        do("tensor", id="k", value=100),
        do("function", name="inner", params=["x"], expr="k + x"),
        do("release", id="gone"),
    )
    other = copy_of(caller)
    other.run(op("AssignAdd", ["w", 1]))
    call(other, "bump")
    assert call(other, "outer", 7)[0]["value"] == 2 * 7 * 4 + 6
    assert call(other, "inner", 7)[0]["value"] == 107
    problem(other.get("/tensors/gone"), "NOT_FOUND")


def test_custom_gradients_trainable_flags_and_captured_identity_survive(caller):
    caller.run(
        do("tensor", id="c", value=4),
        do("tensor", id="free", value=1, variable=True),
        do("tensor", id="frozen", value=1, variable=True, trainable=False),
        do("function", name="rule", params=["x", "g"], expr="g * 42"),
        do("function", name="f", params=["x"], expr="x * c * frozen", gradient="rule"),
    )
    *_, found = copy_of(caller).run(
        do("tape", id="t", watch=["c"]),
        op("Call", ["free"], "y", function="f"),
        do("gradient", tape="t", targets=["y"], sources=["free", "c", "frozen"], fetch=True),
    )
    assert [g and g["value"] for g in found["gradients"]] == [42, 1, None]


def test_non_finite_literals_in_a_body_survive(caller):
    body = [op("Identity", [[float("nan"), -float("inf"), -0.0]], "y")]
    answer(caller.http.put(f"{caller.path}/functions/f", content=json.dumps({"body": body, "returns": ["y"]})))
    assert json.dumps(call(copy_of(caller), "f")[0]["value"]) == '["NaN", "-Infinity", -0.0]'


def test_the_random_stream_goes_on_where_it_was(caller):
    draw = op("RandomNormal", [], "r", shape=[4])
    caller.run(draw)
    other = copy_of(caller)
    first = caller.read("r")
    caller.run(draw), other.run(draw)
    assert caller.read("r").tolist() == other.read("r").tolist() != first.tolist()


def test_a_failed_tensor_stays_failed(caller):
    caller.run(op("Fill", [{"value": "NaN"}], "n", shape=[20_000]), op("CheckNumerics", ["n"], "bad", message="oops"))
    other = copy_of(caller)
    other.run(op("Neg", ["bad"], "worse"))
    problem(other.get("/tensors/worse"), "INVALID_ARGUMENT", "oops")


def test_ids_that_share_a_tensor_or_look_like_metadata_are_all_kept(caller):
    caller.run(
        do("tensor", id="__metadata__", value=[1, 2]),
        do("tensor", id="b", value=[3, 4]),
        do("tape", id="t", watch=["__metadata__", "b"]),
        op("AddV2", ["__metadata__", "b"], "y"),
        do("gradient", tape="t", targets=["y"], sources=["__metadata__", "b"], outputs=["da", "db"]),
    )
    other = copy_of(caller)
    assert [other.read(name).tolist() for name in ("__metadata__", "da", "db")] == [[1, 2], [1, 1], [1, 1]]


def test_existing_variables_are_assigned_in_place_or_nothing_changes(caller):
    caller.run(
        do("tensor", id="w", value=[1, 1], variable=True),
        do("tensor", id="a", value=0),
        do("function", name="f", expr="sum(w)"),
    )
    answer(put(caller, safetensors.numpy.save({"w": np.array([2.0, 3.0])})))
    assert call(caller, "f")[0]["value"] == 5
    for unfit in (np.ones(3), np.ones(2, np.float32)):
        refused = put(caller, safetensors.numpy.save({"a": np.ones(1), "w": unfit}))
        problem(refused, "INVALID_ARGUMENT", "'w'", "float64[2]")
    assert (caller.read("a").tolist(), caller.read("w").tolist()) == (0, [2, 3])


def test_a_scope_takes_the_tensors_and_is_not_kept(caller):
    answer(put(caller, safetensors.numpy.save({"x": np.ones(2)}), "?scope=s"))
    assert caller.read("x", "?scope=s").tolist() == [1, 1]
    assert safetensors.numpy.load(checkpoint(caller)) == {}


def test_the_memory_limit_counts_what_is_replaced_and_a_refusal_holds_nothing(http):
    caller = Caller(http, memory_limit_bytes=1_200_000)
    for _ in range(2):
        answer(put(caller, safetensors.numpy.save({"x": np.ones(100_000)})))
    problem(put(caller, safetensors.numpy.save({"y": np.ones(100_000)})), "RESOURCE_EXHAUSTED", "1200000")
    checkpoint(caller)
    assert caller.stats()["bytes_live"] == 800_000
    caller.run(do("release", id="x"))
    assert caller.stats()["bytes_live"] == 0


def test_other_frameworks_dtypes_and_names_load(caller):
    header = {
        "dense/kernel:0": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]},
        "u": {"dtype": "U16", "shape": [], "data_offsets": [4, 6]},
        "e4": {"dtype": "F8_E4M3", "shape": [3], "data_offsets": [6, 9]},
        "e5": {"dtype": "F8_E5M2", "shape": [1], "data_offsets": [9, 10]},
    }
    data = struct.pack("<3H4B", 0x3FC0, 0xC000, 65535, 0x7E, 0x81, 0x38, 0x7B)
    assert answer(put(caller, raw_file(header, data)))["renamed"] == {"dense/kernel:0": "dense_kernel_0"}
    found = [caller.read(name).tolist() for name in ("dense_kernel_0", "u", "e4", "e5")]
    assert found == [[1.5, -2], 65535, [448, -(2**-9), 1], [57344]]
    problem(put(caller, safetensors.numpy.save({"a/b": np.ones(1), "a:b": np.ones(1)})), "INVALID_ARGUMENT", "a_b")


@pytest.mark.parametrize(
    "content",
    [
        b"",
        struct.pack("<Q", 2**62) + b"{}",
        raw_file({"x": {"dtype": "F64", "shape": [2**40], "data_offsets": [0, 2**43]}}),
        raw_file({"x": {"dtype": "F64", "shape": [2], "data_offsets": [0, 8]}}, bytes(8)),
        raw_file({"x": {"dtype": "BOOL", "shape": [1], "data_offsets": [0, 1]}}, b"\2"),
        raw_file({"x": {"dtype": "C128", "shape": [1], "data_offsets": [0, 8]}}, bytes(8)),
        raw_file({}, b"extra"),
    ],
)
def test_a_header_is_not_believed(caller, content):
    problem(put(caller, content), "INVALID_ARGUMENT")


def test_damage_and_newer_versions_are_told_apart(caller):
    header, data = split(VERSION_1.read_bytes())
    problem(put(caller, raw_file(header, data[:-1] + bytes([data[-1] ^ 1]))), "DATA_LOSS", "checksum")
    header["__metadata__"]["tapewire.version"] = "99"
    problem(put(caller, raw_file(header, data)), "FAILED_PRECONDITION", "99", "upgrade")
    assert caller.stats()["tensors"] == 0


def test_a_checkpoint_waits_for_queued_work_within_its_timeout(caller):
    caller.run(
        do("function", name="always", params=["x"], expr="x > 0"),
        do("function", name="step", params=["x"], expr="x + 1"),
        op("While", [1], "y", cond="always", body="step", max_iterations=10**15),
    )
    problem(caller.get("/checkpoint?timeout_s=0.05"), "DEADLINE_EXCEEDED")
    caller.run(do("cancel"))
    problem(copy_of(caller).get("/tensors/y"), "CANCELLED")


def test_a_file_of_version_1_still_opens(caller):
    """The file is never rewritten: it stands for what users have stored."""
    assert sorted(answer(put(caller, VERSION_1.read_bytes()))["functions"]) == ["inner", "outer", "rule", "step"]
    assert caller.read("labels").tolist() == [[1, 2], [3, 4]]
    problem(caller.get("/tensors/bad"), "INVALID_ARGUMENT", "not finite")
    call(caller, "step")
    found = answer(caller.post("/functions/outer/grad", inputs={"x": 5}, wrt=["x"]))
    assert found == {"value": 2 * 5 * (2 + 3), "gradients": {"x": 42}}
    assert call(caller, "inner", 1)[0]["value"] == 101


def test_a_file_of_version_1_with_loops_solvers_and_a_tangent_still_opens(caller):
    """`model` sums three halvings of x, which an `ode` gives, and adds its square root and a normal log density."""
    answer(put(caller, (Path(__file__).parent / "data/version-1-language.safetensors").read_bytes()))
    found = answer(caller.post("/functions/model/grad", inputs={"x": 9}, wrt="x"))
    assert found["value"] == pytest.approx(9 * 7 / 8 + 3 - 25 / 2 - np.log(2 * np.pi) / 2)
    assert found["gradients"]["x"] == pytest.approx(7 / 8 + 1 / 6 - 5)
    assert answer(caller.post("/functions/ruled/grad", inputs={"x": 9}, wrt="x"))["gradients"] == {"x": 7}
    assert answer(caller.get("/functions/ruled"))["checkpoint"]
