"""Map, custom tangents and chunked Jacobians, on the wire."""

import numpy as np
import pytest
from support import Caller, answer, do, op, problem

close = np.testing.assert_allclose


def formula(name, params, expr, **fields):
    return do("function", name=name, params=params.split(), expr=expr, **fields)


def tensor(name, value, **fields):
    return do("tensor", id=name, value=np.asarray(value).tolist(), **fields)


@pytest.mark.parametrize("in_axes", [[None, 1], [None, -1], [0, 1], 0, None])
def test_map_cuts_each_input_along_its_axis(caller, in_axes):
    w, x = np.arange(9.0).reshape(3, 3), np.arange(9.0).reshape(3, 3) ** 2
    axes = in_axes if isinstance(in_axes, list) else [0, 0]
    slices = [[a if axis is None else a.take(k, axis) for a, axis in zip((w, x), axes, strict=True)] for k in range(3)]
    caller.run(formula("f", "w x", "w @ x"), op("Map", [w.tolist(), x.tolist()], "y", function="f", in_axes=in_axes))
    close(caller.read("y"), [a @ b for a, b in slices])


def test_a_map_of_no_slices_is_empty(caller):
    caller.run(formula("f", "x", "sum(x) * [1, 2]"), op("Map", [{"value": [], "shape": [0, 3]}], "y", function="f"))
    assert caller.read("y").shape == (0, 2)


@pytest.mark.parametrize(
    ("inputs", "in_axes", "words"),
    [
        ([[1, 2], [1, 2, 3]], None, ["one length", "[2, 3]"]),
        ([[1, 2], 3], None, ["in_axes[1]", "null"]),
        ([[1, 2], 3], [None, None], ["at least one"]),
        ([[1, 2], 3], [0, None, 0], ["3 entries for 2 inputs"]),
    ],
)
def test_a_mistaken_map_is_named(caller, inputs, in_axes, words):
    commands = [formula("f", "w x", "w * x"), op("Map", inputs, function="f", in_axes=in_axes)]
    problem(caller.post("/batch", commands=commands), "INVALID_ARGUMENT", "Map", *words)


def test_a_map_reads_variables_but_writes_none(caller):
    writing = do("function", name="g", params=["x"], body=[op("AssignAdd", ["v", "x"])], returns=["x"])
    caller.run(tensor("v", 2, variable=True), formula("f", "x", "v * x"), writing, do("tape", id="t"))
    caller.run(op("Map", [[1, 2]], "y", function="f"), do("gradient", tape="t", targets="y", sources="v", outputs="d"))
    assert (caller.read("y").tolist(), caller.read("d")) == ([2, 4], 3)
    problem(caller.post("/batch", commands=[op("Map", [[1, 2]], function="g")]), "INVALID_ARGUMENT", "'v'", "Scan")


def test_each_slice_draws_afresh_and_a_gradient_sees_the_same_draws(caller):
    draw = [op("RandomNormal", [], "r", shape=[]), op("Mul", ["r", "x"], "y")]
    caller.run(
        do("function", name="f", params=["x"], body=draw, returns=["y"]),
        do("function", name="g", params=["x"], body=[op("Map", ["x"], "y", function="f")], returns=["y"]),
        tensor("x", np.ones((20, 20))),
        do("tape", id="t", watch="x"),
        op("Map", ["x"], "first", function="g"),
        op("Map", ["x"], "second", function="g"),
        do("gradient", tape="t", targets="first", sources="x", outputs="d"),
    )
    draws = np.stack([caller.read("first"), caller.read("second")])
    assert len(np.unique(draws)) == 800
    assert abs(draws.mean()) < 0.25
    assert abs(draws.std() - 1) < 0.2
    close(caller.read("d"), draws[0])


def test_a_tangent_gives_every_kind_of_derivative_and_survives_a_checkpoint(http, caller):
    caller.run(
        tensor("k", 5),
        formula("slope", "x t", "3 * x^2 * t"),
        formula("cube", "x", "stop_gradient(x)^3 + k^2", tangent="slope", checkpoint=True),
        formula("f", "x", "sum(cube(x)) + 0 * k"),
    )
    other = Caller(http)
    answer(http.put(f"{other.path}/checkpoint", content=caller.get("/checkpoint").content))
    shown = answer(other.get("/functions/cube"))
    assert (shown["tangent"], shown["checkpoint"]) == ("slope", True)
    asked = {"inputs": {"x": [1, 2]}, "wrt": ["x", "k"], "hessian": True, "direction": {"x": [1, 1], "k": 1}}
    found = answer(other.post("/functions/f/grad", **asked))
    assert found["gradients"] == {"x": [3, 12], "k": 20}
    assert (found["hessian"]["x"]["x"], found["jvp"]) == ([[6, 0], [0, 12]], 35)
    http.delete(other.path)


@pytest.mark.parametrize(
    ("params", "expr", "code", "words"),
    [
        ("x", "x", "INVALID_ARGUMENT", ["then their tangents"]),
        ("x t", "sum(t)", "INVALID_ARGUMENT", ["custom tangent 'slope'", "output 0"]),
        ("x t", "t * t", "UNIMPLEMENTED", ["linear"]),
    ],
)
def test_a_mistaken_tangent_is_named(caller, params, expr, code, words):
    commands = [formula("slope", params, expr), formula("f", "x", "x", tangent="slope")]
    asked = do("grad", name="f", inputs={"x": [1, 2]}, wrt="x")
    problem(caller.post("/batch", commands=[*commands, asked]), code, *words)


@pytest.mark.parametrize("size", [211, 240], ids=["with a last chunk", "in equal chunks"])
def test_a_jacobian_is_computed_in_chunks_under_the_memory_limit(http, size):
    """All its rows at once would take 17 MB."""
    context, x, t = Caller(http, memory_limit_bytes=8 << 20), np.linspace(0, 1, size), np.linspace(0, 1, 40)
    context.run(formula("f", "x t", "sum(sin(x[:, None] * t), axis=1) * mean(x)"))
    found = answer(context.post("/functions/f/grad", inputs={"x": x.tolist(), "t": t.tolist()}, wrt="x"))
    own = np.diag(np.cos(np.outer(x, t)) @ t) * x.mean()
    close(found["gradients"]["x"], own + np.sin(np.outer(x, t)).sum(1, keepdims=True) / size, atol=1e-13)
    http.delete(context.path)


@pytest.mark.parametrize("wrt", [["b"], ["b", "c"]])
def test_a_few_unknowns_in_separate_terms(http, wrt):
    t, b = np.linspace(0, 2, 9), [2, 0.5, 3, 0]
    asked = {"expr": "b[0] * exp(-b[1] * t) + b[2] * t^2 + c", "inputs": {"b": b, "c": 1, "t": t.tolist()}, "wrt": wrt}
    found = answer(http.post("/v1/grad", json=asked))["gradients"]
    close(found["b"], np.stack([np.exp(-t / 2), -2 * t * np.exp(-t / 2), t**2, 0 * t], 1))
    assert found.get("c", [1] * 9) == [1] * 9


@pytest.mark.parametrize("loop", [False, True], ids=["a chain", "a scan"])
def test_forward_mode_keeps_no_intermediates(http, loop):
    context, x = Caller(http), np.linspace(0, 1, 16_000)
    chain = [op("Sin", [f"y{i}"], f"y{i + 1}") for i in range(100)]
    scanned = [op("Scan", ["y0", list(range(100))], "y100", body="turn", num_carry=1)]
    jvp = do("jvp", tape="t", targets="y100", sources="y0", tangents="y0", outputs="moved")
    body = [do("tape", id="t", watch="y0"), *(scanned if loop else chain), jvp]
    function = do("function", name="f", params=["y0"], body=body, returns=["moved"])
    context.run(formula("turn", "y i", "sin(y)"), function, tensor("x", x), op("Call", ["x"], "t", function="f"))
    tangent = x
    for _ in range(100):
        x, tangent = np.sin(x), tangent * np.cos(x)
    close(context.read("t"), tangent)
    assert context.stats()["bytes_peak"] < 12 * x.nbytes
    http.delete(context.path)
