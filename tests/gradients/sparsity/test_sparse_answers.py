"""`"sparse": true` on the `/grad` routes."""

import asyncio
import base64
import threading

import msgspec
import numpy as np
import pytest
from support import Caller, answer, do, op, problem

import tapewire.client as tw
from tapewire.gradients.functions.sparse import Differentiation
from tapewire.wire.pauses import pause

rng = np.random.default_rng(0)


def literal(array):
    array = np.asarray(array)
    return {"base64": base64.b64encode(array.tobytes()).decode(), "dtype": array.dtype.name, "shape": array.shape}


def decoded(x):
    return np.frombuffer(base64.b64decode(x["base64"]), x["dtype"]).reshape(x["shape"])


def blocks(reply):
    return [*reply["gradients"].values(), *(x for row in reply.get("hessian", {}).values() for x in row.values())]


def entries(block):
    rows, cols, values = (decoded(block[name]) for name in ("rows", "cols", "values"))
    assert (np.diff(rows.astype(int) * block["shape"][1] + cols) > 0).all()
    return rows, cols, values


def ask(http, path, inputs, **fields):
    given = {name: x if isinstance(x, str) else literal(x) for name, x in inputs.items()}
    return http.post(f"{path}/grad?encoding=base64", json={"inputs": given, "wrt": "x", **fields})


def compared(http, path, inputs, rtol=1e-9, **fields):
    """How many entries each block has. Their values must be the dense answer's."""
    dense, sparse = (answer(ask(http, path, inputs, sparse=flag, **fields)) for flag in (False, True))
    assert (sparse["value"], sparse.get("jvp"), "warnings" in sparse) == (
        dense["value"],
        dense.get("jvp"),
        "warnings" in dense,
    )
    for expected, block in zip(map(decoded, blocks(dense)), blocks(sparse), strict=True):
        rows, cols, values = entries(block)
        found = np.zeros((*values.shape[:-1], *block["shape"]), values.dtype)
        found[..., rows, cols] = values
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found.ravel(), expected.ravel(), rtol=rtol, atol=1e-12)
    return [block["rows"]["shape"][0] for block in blocks(sparse)]


X, G = rng.uniform(1, 2, 6), np.array([0, 0, 2, 5])


@pytest.mark.parametrize(
    ("expr", "counts"),
    [
        ("x[1:] * x[:-1]", [10]),
        ("x[g]^2", [4]),
        ("x[maximum(g - 1, 0)] * x[g]", [6]),
        ("x[argmax(x)]^2", [6, 36]),
        ("where(x > 1.5, x, x[::-1])", [12]),
        ("cumsum(x)[1:3]", [5]),
        ("x * stop_gradient(sum(x))", [6]),
        ("concatenate([x * x[0], reshape(sum(x^2), [1])])", [17]),
        ("g * 2.0", [0]),
        ("x[:0]", [0]),
        ("sum(x - mean(x)) + sum(abs(x))", [6, 0]),
        ("(x * sum(x))[0]", [6, 11]),
        ("sum(exp(x[g] + x[1]))", [4, 10]),
        ("sum((x[1:] - x[:-1]^2)^2)", [6, 16]),
        ("logsumexp(x[:2]) + x[3] / x[4]", [4, 7]),
    ],
)
def test_a_formulas_entries(http, expr, counts):
    assert compared(http, "/v1", {"x": X, "g": G}, expr=expr, hessian=len(counts) == 2) == counts


def test_several_inputs_of_different_dtypes(http):
    inputs = {"x": X.astype("f4").reshape(2, 3), "a": 2.0, "unused": X}
    found = compared(http, "/v1", inputs, 1e-5, expr="sum(sin(a * x[0]))", wrt=list(inputs), hessian=True)
    assert found == [3, 1, 0, 3, 3, 0, 3, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("expr", ["where(x > 0, sqrt(x), x[::-1])", "sqrt(abs(x))[1:] + x[:-1]", "log(x)[2:] * x[3]"])
def test_masks_and_poles_stay_in_their_entries(http, expr):
    compared(http, "/v1", {"x": [-1.0, 0, 4, 9]}, expr=expr)
    compared(http, "/v1", {"x": [-1.0, 0.5, 4, 9]}, expr=f"sum({expr})", hessian=True)


def test_changed_index_data_gets_a_pattern_of_its_own(caller):
    caller.run(do("tensor", id="g", value=[0, 1], dtype="int64", variable=True))
    caller.run(do("function", name="f", params=["x", "h"], expr="x[g] * x[h]"))
    for g, h in ([0, 1], [0, 1]), ([0, 1], [2, 3]), ([4, 4], [2, 3]), ([0, 1], [0, 1]):
        caller.run(op("Assign", ["g", g]), op("Identity", [h], "h"))
        assert compared(caller.http, f"{caller.path}/functions/f", {"x": X, "h": "h"}) == [2 if g == h else 4]
    problem(
        ask(caller.http, f"{caller.path}/functions/f", {"x": X, "h": [0, 6]}, sparse=True), "INVALID_ARGUMENT", "range"
    )


def test_with_points_a_direction_and_an_output_gradient(http):
    points = [{"x": rng.random(6).tolist(), "k": k} for k in (0, 3)]
    assert compared(http, "/v1", {"g": G}, expr="x[g]^2 * k", points=points) == [4]
    assert compared(http, "/v1", {}, expr="x[:2] * x[k]", points=points) == [12]
    fields = {"output_gradient": [1, 0, 2, 3, 4], "direction": {"x": X.tolist()}, "hessian": True}
    assert compared(http, "/v1", {"x": X}, expr="x[1:] * x[:-1]", **fields) == [6, 10]


def test_passes_go_in_chunks_under_a_memory_limit(http):
    caller = Caller(http, memory_limit_bytes=16 << 20)
    caller.run(do("function", name="f", params=["x"], expr="concatenate([softmax(x[:100]), x^2])"))
    x = rng.normal(size=12_000)
    rows, cols, values = entries(
        answer(ask(http, f"{caller.path}/functions/f", {"x": x}, sparse=True))["gradients"]["x"]
    )
    p = np.exp(x[:100]) / np.exp(x[:100]).sum()
    np.testing.assert_allclose(values, np.r_[(np.diag(p) - np.outer(p, p)).ravel(), 2 * x])
    assert (cols[10_000:] == rows[10_000:] - 100).all()
    http.delete(caller.path)


def test_dense_intermediates_are_never_expanded(http):
    x = rng.normal(size=30_000)
    reply = answer(
        ask(http, "/v1", {"x": x}, expr="sum(cumsum(x - mean(x))) + x[0] * sum(x^2)", hessian=True, sparse=True)
    )
    rows, cols, values = entries(reply["hessian"]["x"]["x"])
    assert len(values) == 3 * len(x) - 2
    np.testing.assert_allclose(values[1:], np.where(rows == cols, 2 * x[0], 2 * x[np.maximum(rows, cols)])[1:])


@pytest.mark.parametrize("expr", ["x - mean(x)", "cumsum(x)", "sum(x)^2"])
def test_a_pattern_too_large_for_memory_is_refused(http, expr):
    reply = ask(http, "/v1", {"x": np.ones(40_000)}, expr=expr, sparse=True, hessian="^" in expr)
    assert problem(reply, "RESOURCE_EXHAUSTED", "sparsity pattern")["status"] == 413


@tw.custom_gradient
def clipped_and_reversed(x):
    return x, lambda g: tw.clip(g, -0.5, 0.5)[::-1] * x


@tw.custom_jvp
def shifted(x):
    return tw.stop_gradient(x)


shifted.defjvp(lambda p, t: (shifted(*p), t[0][::-1] * tw.concatenate([p[0][1:], p[0][:1]])))


def lagged(x):
    return tw.scan(lambda before, now: (now, now * tw.sin(before)), x[0], x[1:])[1]


def by_counter(x):
    return tw.scan(lambda i, _: (i + 1, x[i] * x[i + 1]), 0, x[1:])[1]


def two_stencil_steps(x):
    return tw.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x * tw.concatenate([x[:1], x[:-1]])), (0, x))[1]


def until_large(x):
    return tw.while_loop(lambda y: tw.sum(y) < 100, lambda y: y * x[::-1], x)


@pytest.mark.parametrize(
    ("function", "counts"),
    [
        (lagged, [22, 33]),
        (by_counter, [22, 22]),
        (lambda x: tw.scan(lambda total, now: (total + now**2, total), 0.0, x)[1], [66, 11]),
        (tw.grad(lambda x: tw.sum(lagged(x))), [33, 33]),
        (two_stencil_steps, [33, 53]),
        (tw.grad(lambda x: tw.sum(two_stencil_steps(x))), None),
        (until_large, [24, 24]),
        (tw.grad(lambda x: tw.sum(until_large(x))), None),
        (lambda x: tw.cond(x[0] > 0, lambda: x**2, lambda: x[::-1]), [24, 12]),
        (lambda x: tw.vmap(lambda row: row * row[0])(x.reshape(4, 3)), [20, 20]),
        (tw.checkpoint(tw.sin), [12, 12]),
        (lambda x: clipped_and_reversed(x) ** 2, None),
        (lambda x: shifted(x) ** 2, None),
    ],
)
def test_control_flow_and_custom_rules(blocking, http, function, counts):
    x = rng.uniform(1.1, 1.4, 12)
    blocking.publish("sparse", lambda x: function(x), x=x)
    path = "/v1/models/sparse"
    weights = rng.normal(size=decoded(answer(ask(http, path, {"x": x}, wrt=[]))["value"]).shape).tolist()
    found = compared(http, path, {"x": x}) + compared(http, path, {"x": x}, hessian=True, output_gradient=weights)[1:]
    http.delete(path)
    assert counts in (None, found)


async def test_a_pattern_is_found_once_for_its_index_data_and_given_up_with_its_request(monkeypatch):
    layout, found, ended = Differentiation.layout, [], threading.Event()

    def counted(facts, graph, data, room):
        found.append([g.tolist() for g in data.values()])
        try:
            while found[-1] == [[2]]:
                pause()
            return layout(facts, graph, data, room)
        finally:
            ended.set()

    async def asked(x, g, **options):
        body = msgspec.json.encode(
            {"expr": "x[g] * k", "inputs": {"x": x, "g": g, "k": x[0]}, "wrt": "x", "sparse": True}
        )
        await ctx._session.http.request("POST", "/v1/grad", content=body, **options)

    monkeypatch.setattr(Differentiation, "layout", counted)
    async with tw.connect() as ctx:
        for x, g in ([1, 2, 3], [0]), ([4, 5, 6], [0]), ([4, 5, 6], [1]), ([7, 8, 9], [0]):
            await asked(x, g)
        assert found == [[[0]], [[1]]]
        ended.clear()
        with pytest.raises(tw.DeadlineExceededError):
            await asked([1, 2, 3], [2], params={"timeout_s": 0.1})
        assert await asyncio.to_thread(ended.wait, 10)
