import asyncio

import numpy as np
import pytest

import tapewire.client as tw


async def test_nested_tapes_give_higher_orders(ctx):
    x = ctx.tensor(2.0)
    with ctx.tape(x) as third:
        with ctx.tape(x) as second:
            with ctx.tape(x) as first:
                y = x**4
            d1 = first.gradient(y, x)
        d2 = second.gradient(d1, x)
    assert await ctx.read([d1, d2, third.gradient(d2, x)]) == [32, 48, 48]


async def test_a_mixed_second_derivative(ctx):
    x, w = ctx.tensor(2.0), ctx.tensor(5.0)
    with ctx.tape(w) as outer:
        with ctx.tape(x) as inner:
            y = x * x * w
        slope = inner.gradient(y, x)
    assert await outer.gradient(slope, w) == 4


async def test_nulls_are_none_and_explained(ctx):
    x, cut, unused, unwatched = (ctx.tensor(float(n)) for n in range(1, 5))
    whole = ctx.tensor(3, "int32")
    with ctx.tape(x, cut, unused, whole, persistent=True) as tape:
        y = x * tw.stop_gradient(cut * 2) * unwatched * whole
    found = tape.gradient(y, [x, cut, unused, unwatched, whole])
    assert found[1:] == [None] * 4 and await found[0] == 48
    reasons = [why and (why.reason, why.op) for why in tape.null_reasons]
    assert reasons == [None, ("cut", "StopGradient"), ("unrelated", None), ("not_watched", None), ("integer", None)]
    assert await tape.gradient(y, unused, unconnected="zero") == 0


async def test_a_tape_records_only_its_block(ctx):
    x = ctx.variable(3.0)
    with ctx.tape(persistent=True) as tape:
        inside = x * x
        with tape.paused():
            constant = x * x
        mixed = constant * x
    after = inside * x
    assert tape.gradient(after, x) is None
    assert await ctx.read([tape.gradient(y, x) for y in (inside, mixed)]) == [6, 9]
    assert await tape.gradient([inside, after], x) == 6


async def test_a_spent_tape_says_so_at_once(ctx):
    x = ctx.variable(3.0)
    with ctx.tape() as tape:
        y = x * x
    tape.gradient(y, x)
    with pytest.raises(tw.FailedPreconditionError, match="persistent"):
        tape.gradient(y, x)


async def test_products_jacobians_and_hessians(ctx):
    rng = np.random.default_rng(0)
    m, at, v, u = rng.normal(size=(5, 3)), rng.normal(size=3), rng.normal(size=3), rng.normal(size=5)
    x, s = ctx.tensor(at), ctx.tensor(2.0)
    with ctx.tape(x, s, persistent=True) as tape:
        y = tw.sin(m @ x) * s
        total = tw.sum(y)
    jacobian = 2 * np.cos(m @ at)[:, None] * m
    hessian = -2 * m.T @ (np.sin(m @ at)[:, None] * m)
    np.testing.assert_allclose(await tape.jacobian(y, x), jacobian)
    np.testing.assert_allclose(await tape.gradient(y, x, output_gradients=u), u @ jacobian)
    np.testing.assert_allclose(await tape.jvp(y, [x, s], [v, 1.0]), jacobian @ v + np.sin(m @ at))
    np.testing.assert_allclose(await tape.hvp(total, x, v), hessian @ v)
    blocks = await ctx.read(tape.hessian(total, {"x": x, "s": s}))
    np.testing.assert_allclose(blocks["x"]["x"], hessian)
    np.testing.assert_allclose(blocks["s"]["x"], jacobian.sum(0) / 2)
    assert blocks["s"]["s"] == 0


async def test_another_tasks_ops_are_not_on_my_tape(ctx):
    w, go = ctx.variable(3.0), asyncio.Event()

    async def stranger():
        await go.wait()
        return w * w

    task = asyncio.create_task(stranger())
    with ctx.tape() as tape:
        go.set()
        theirs = await task
        (mine,) = await asyncio.gather(asyncio.create_task(_times(w, theirs)))
    assert await tape.gradient(mine, w) == 9


async def _times(a, b):
    return a * b


def _adam(x, gradient, steps):
    m = v = 0
    for t in range(1, steps + 1):
        m, v = 0.9 * m + 0.1 * gradient(x), 0.999 * v + 0.001 * gradient(x) ** 2
        x = x - 0.1 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-7)
    return x


def _momentum(x, gradient, steps, keep=0.9):
    velocity = 0
    for _ in range(steps):
        velocity = keep * velocity + gradient(x)
        x = x - 0.1 * velocity
    return x


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("kind", "reference"), [(tw.Adam, _adam), (tw.Momentum, _momentum), (tw.SGD, lambda *a: _momentum(*a, keep=0))]
)
async def test_optimisers(ctx, kind, reference, traced):
    start = np.linspace(-1, 2, 9000)
    w, idle = ctx.variable(start), ctx.variable(1.0)
    optimizer = kind([w, idle], learning_rate=0.1)

    def step():
        with ctx.tape() as tape:
            loss = tw.sum(tw.cos(w))
        optimizer.step(tape.gradient(loss, [w, idle]))

    run = ctx.function(step) if traced else step
    for _ in range(12):
        run()
        await ctx.sync()
    np.testing.assert_allclose(await w, reference(start, lambda x: -np.sin(x), 12), rtol=1e-9, atol=1e-12)
    assert await idle == 1


async def test_watching_a_refused_tensor_does_not_unwatch_the_others(url):
    async with tw.connect(url, memory_limit_bytes=1 << 20) as ctx:
        x = ctx.tensor(3.0)
        with ctx.tape() as tape:
            tape.watch(tw.ops.Fill(x, shape=[1 << 20]), x)
            y = x * x
        assert await tape.gradient(y, x) == 6


@pytest.mark.parametrize("traced", [False, True])
def test_a_tape_may_watch_only_the_variables_that_it_is_told_to(blocking, traced):
    a, b, _unused, frozen = (blocking.variable(value, trainable=value < 5) for value in (2.0, 3.0, 4.0, 5.0))

    def slopes():
        with blocking.tape() as every, blocking.tape(watch_accessed_variables=False, persistent=True) as chosen:
            early = b * 10
            chosen.watch(frozen, b)
            y = a * b * frozen + early
        assert chosen.gradient(y, a) is None and chosen.null_reasons[0].reason == "not_watched"
        found = [*chosen.gradient(y, [a, b, frozen], unconnected="zero"), every.gradient(y, b)]
        assert [[x.id for x in tape.watched_variables()] for tape in (every, chosen)] == [
            [a.id, b.id],
            [b.id, frozen.id],
        ]
        return found

    assert blocking.read((blocking.function(slopes) if traced else slopes)()) == [0, 10, 6, 20]


@pytest.mark.parametrize("traced", [False, True])
def test_reset_forgets_what_was_recorded_and_revives_a_spent_tape(blocking, traced):
    def slopes(x, c):
        with blocking.tape(x) as tape:
            tape.watch(c)
            forgotten = x * x
            tape.reset()
            first, by_c = tape.gradient(forgotten * x * c, [x, c])
            tape.reset()
            y = x**3
        assert by_c is None
        return first, tape.gradient(y, x)

    assert blocking.read((blocking.function(slopes) if traced else slopes)(*map(blocking.tensor, (3.0, 2.0)))) == (
        18,
        27,
    )


@pytest.mark.parametrize("mode", ["auto", "forward"])
def test_batch_jacobian(blocking, mode):
    data, weights = np.random.default_rng(0).normal(size=(4, 3)), np.random.default_rng(1).normal(size=(3, 2))
    x = blocking.tensor(data)
    with blocking.tape(x) as tape:
        y = tw.sin(x @ weights)
    with pytest.raises(tw.InvalidArgumentError, match="same first axis"):
        tape.batch_jacobian(y.T, x)
    np.testing.assert_allclose(tape.batch_jacobian(y, x, mode=mode), np.cos(data @ weights)[..., None] * weights.T)
