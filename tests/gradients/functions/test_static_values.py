"""A value that decides a shape is never answered from a plan that was made for another."""

import numpy as np
import pytest
from support import answer, do, op, problem

import tapewire.client as tw
from tapewire.executor.ops.spec import spec_of
from tapewire.frontends.formula.function import formula_of

Y = [1.0, -2.0, 3.0, 4.0]
EXPR = "a^2 * (sum(y[:n]) + 100 * len(y[y > n]))"


def expected(n, y=Y):
    return sum(y[:n]) + 100 * sum(v > n for v in y)


def define(name, expr, *params):
    return do("function", name=name, params=params, expr=expr)


@pytest.mark.parametrize("n", [1, 3, 1, 0])
def test_every_kind_of_request(http, n):
    request = {"expr": EXPR, "inputs": {"a": 1, "y": Y, "n": n}, "wrt": "a"}
    assert answer(http.post("/v1/grad", json=request))["gradients"]["a"] == 2 * expected(n)
    found = answer(http.post("/v1/grad", json=request | {"points": [{"a": 1}, {"a": 2}]}))
    assert found["value"] == [expected(n), 4 * expected(n)]
    checked = answer(http.post("/v1/check", json=request | {"wrt": []}))
    assert (checked["worst"]["input"], checked["worst"]["analytic"]) == ("a", 2 * expected(n))
    sparse = request | {"expr": "sum(y[n:n+1]^2)", "wrt": "y", "sparse": True}
    assert answer(http.post("/v1/grad", json=sparse))["gradients"]["y"]["cols"] == [n]


def test_what_varies_or_is_differentiated_decides_no_shape_but_may_count_turns(http):
    request = {"expr": "sum(y[:n])", "inputs": {"y": Y, "n": 1}}
    points = {"points": [{"n": 1}, {"n": 3}]}
    for more in (points, {"wrt": "n"}):
        problem(http.post("/v1/grad", json=request | more), "INVALID_ARGUMENT", "known ahead")
    looping = request | points | {"expr": "s = 0\nfor i in range(n):\n  s += y[i]\ns"}
    assert answer(http.post("/v1/grad", json=looping))["value"] == [1, 2]


def test_a_call_reads_a_variable_each_time_even_in_a_repeated_batch(caller):
    caller.run(
        do("tensor", id="y", value=Y),
        do("tensor", id="n", value=0, variable=True),
        define("inner", EXPR, "a"),
        define("f", "inner(a)", "a"),
    )
    step = [op("AssignAdd", ["n", 1]), op("Call", [1], "z", function="f"), op("Neg", ["z"], "w"), do("read", id="z")]
    assert [caller.run(*step)[-1]["value"] for _ in range(6)] == [expected(n) for n in range(1, 7)]
    assert answer(caller.post("/functions/f/grad", inputs={"a": 1}))["value"] == expected(6)


def test_a_call_waits_for_a_pending_value_and_can_be_cancelled(caller):
    caller.run(
        do("tensor", id="y", value=Y),
        define("f", "sum(y[:n])", "n"),
        define("slow", "while k > 3:\n  k -= 1\nk", "k"),
    )
    calls = [op("Call", ["n"], "z", function="f"), do("read", id="z")]
    assert caller.run(op("Call", [3000], "n", function="slow"), *calls)[-1]["value"] == 2
    caller.run(op("Call", [3001], "n", function="slow"))
    assert answer(caller.post("/functions/f/grad", inputs={"n": "n"}))["value"] == 2
    caller.run(op("Call", [1e300], "n", function="slow"))
    problem(caller.post("/batch?timeout_s=0.1", commands=calls), "DEADLINE_EXCEEDED")
    answer(caller.post("/cancel"))
    assert caller.run(op("Call", [1], "z", function="f"), do("read", id="z"))[-1]["value"] == 1


def test_a_model_reads_its_inputs_at_each_call(caller):
    params = [{"name": name, "shape": []} for name in ("a", "n")]
    caller.run(do("tensor", id="y", value=Y), define("f", EXPR, *params))
    path = f"/v1/models/{caller.id}"
    answer(caller.http.put(path, json={"context": caller.id, "function": "f"}))
    for n in (3, 1):
        assert answer(caller.http.post(f"{path}/grad", json={"inputs": {"a": 1, "n": n}}))["value"] == expected(n)
    answer(caller.http.delete(path))


async def test_the_client_follows_its_arguments(ctx):
    f, positive = ctx.formula(EXPR, "a", "y", "n"), ctx.formula("y[y > 0]", "y")
    for n, y in [(2, Y), (3.0, Y), (2, Y[::-1])]:
        assert await f(1.0, np.array(y), n) == expected(int(n), y)
    assert [positive(y).shape for y in (Y, [1.0, -1.0, -1.0, 0.0])] == [(3,), (1,)]
    with pytest.raises(tw.InvalidArgumentError, match="NumPy array"):
        positive(ctx.tensor(Y) * 2)


async def test_the_client_has_the_whole_language(ctx):
    text = "h = y * 0\nfor t, v in enumerate(y):\n  if v > 0:\n    h[t] = a * v\n"
    text += "h, root(lambda u: u^2 - a, 1), grad(sin)(0)"
    f, a = ctx.formula(text, "a", y=Y), ctx.tensor(4, "float32")
    with ctx.tape(a) as tape:
        h, r, slope = ctx.function(lambda a: f(a))(a)
        total = tw.sum(h) + r
    assert (h.dtype, h.shape) == (np.float32, (4,))
    found = await ctx.read([h, r, slope, tape.gradient(total, a)])
    np.testing.assert_allclose(np.hstack(found), [4, 0, 12, 16, 2, 1, 8.25], rtol=1e-6)


def test_named_statements_are_further_results():
    function = formula_of("r = 2 * x\nfor v in x:\n  last = v\nsum(x)", ["x"]).reporting(["last", "r"])
    call = function.specialised((spec_of(np.ones(3)),))
    assert [x.shape for x in call.bound.outputs] == [(), (), (3,)]
