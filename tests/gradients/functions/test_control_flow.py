"""Branches and loops against the same computation written out in Python."""

import numpy as np
import pytest
from support import answer, do, op, problem

import tapewire.client as tw


async def _three_derivatives(ctx, function, point):
    x = ctx.tensor(point)
    with ctx.tape(x) as third:
        with ctx.tape(x) as second:
            with ctx.tape(x) as first:
                y = tw.mean(function(x))
            d1 = first.gradient(y, x)
            along = tw.sum(tw.sin(d1))
        d2 = second.gradient(along, x)
        along = tw.sum(d2)
    return await ctx.read([y, d1, d2, third.gradient(along, x)])


def _nested(x):
    def turn(i, y):
        def row(carry, k):
            a, b = carry
            return (tw.cond(k > 1, lambda: tw.sin(b) * x, lambda: b + x * k), a), a * k

        (a, b), rows = tw.scan(row, (y, x), np.arange(4.0))
        return i + 1, a * tw.cos(b) + tw.mean(rows, axis=0)

    return tw.while_loop(lambda i, y: i < 3, turn, (0, x))[1]


def _written_out(x):
    y = x
    for _ in range(3):
        a, b, rows = y, x, []
        for k in range(4):
            rows.append(a * k)
            a, b = (tw.sin(b) * x if k > 1 else b + x * k), a
        y = a * tw.cos(b) + tw.mean(tw.stack(rows), axis=0)
    return y


@pytest.mark.parametrize("size", [3, 9000])
@pytest.mark.slow
async def test_nested_loops_and_branches_to_third_order(ctx, size):
    point = np.linspace(-0.4, 0.7, size)
    expected = await _three_derivatives(ctx, _written_out, point)
    for function in (_nested, ctx.function(_nested)):
        for found, wanted in zip(await _three_derivatives(ctx, function, point), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-8, atol=1e-11 * np.abs(wanted).max())


async def test_loops_that_never_turn_and_branches_never_taken(ctx):
    x = ctx.tensor(-4.0)
    with ctx.tape(x, persistent=True) as tape:
        same = tw.while_loop(lambda y: y > 0, lambda y: y * y, x)
        last, none = tw.scan(lambda carry, row: (carry * row, carry), x, np.zeros(0))
        safe = tw.cond(x > 0, lambda: tw.ops.CheckNumerics(tw.sqrt(x)), lambda: 7.0)
    assert none.shape == (0,)
    assert await ctx.read([same, last, safe]) == [-4, -4, 7]
    assert await ctx.read([tape.gradient(y, x) for y in (same, last, safe)]) == [1, 1, 0]


async def test_forward_mode_through_a_loop(ctx):
    a = ctx.tensor(0.5)
    with ctx.tape(a) as tape:
        _, powers = tw.scan(lambda y, _: (y * a, y), 1.0, np.zeros(6))
    np.testing.assert_allclose(await tape.jacobian(powers, a), [n * 0.5 ** (n - 1) for n in range(6)])


async def test_variables_and_draws_inside_loops(ctx):
    count, w = ctx.variable(0.0, trainable=False), ctx.variable(2.0)

    def turn(y, _):
        tw.cond(y > 3, lambda: count.assign_add(1), lambda: None)
        return y * w, tw.ops.RandomUniform(shape=[])

    with ctx.tape() as tape:
        y, draws = tw.scan(turn, 1.0, np.zeros(5))
    assert await ctx.read([y, count, tape.gradient(y, w)]) == [32, 3, 80]
    assert len(set(await draws)) == 5


async def test_what_a_long_scan_saves_goes_with_its_tape(ctx):
    x = ctx.tensor(np.full(4, 0.5))
    with ctx.tape(x) as tape:
        last, _ = tw.scan(lambda y, _: (y + 1e-4 * y * y, None), x, np.zeros(10_000))
    slope = await tape.gradient(last, x)
    y, expected = 0.5, 1.0
    for _ in range(10_000):
        y, expected = y + 1e-4 * y * y, expected * (1 + 2e-4 * y)
    np.testing.assert_allclose(slope, expected, rtol=1e-10)
    await ctx.sync()
    stats = await ctx.stats()
    assert stats["bytes_live"] == 0 and stats["bytes_peak"] < 4 * 10_000 * 4 * 8


def test_what_control_ops_refuse(caller):
    for name, params, expr in (("small", "y", "y < 8"), ("double", "y", "2*y"), ("widen", "y", "stack([y, y])")):
        caller.run(do("function", name=name, params=params, expr=expr))

    def ask(name, inputs, **attrs):
        return caller.post("/ops", **op(name, inputs, **attrs), fetch=True)

    assert answer(ask("While", [1], cond="small", body="double", max_iterations=3))["outputs"][0]["value"] == 8
    problem(ask("While", [1], cond="small", body="double", max_iterations=2), "INVALID_ARGUMENT", "max_iterations")
    problem(ask("While", [1], cond="small", body="widen"), "INVALID_ARGUMENT", "float64[2]", "shape")
    problem(ask("While", [1], cond="double", body="double"), "INVALID_ARGUMENT", "bool")
    problem(ask("If", [True, 1], **{"then": "double", "else": "widen"}), "INVALID_ARGUMENT", "agree")
    problem(ask("If", [], **{"then": "double", "else": "double"}), "INVALID_ARGUMENT", "condition")
    problem(ask("Scan", [1], body="double", num_carry=0), "INVALID_ARGUMENT", "axis 0")
    problem(ask("Call", [1], function="doubel"), "NOT_FOUND", "'double'")
