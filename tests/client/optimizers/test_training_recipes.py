"""AdamW, clipping, schedules, and an embedding's gradient with every optimiser."""

import contextlib

import numpy as np
import pytest

import tapewire.client as tw

GRADIENTS = np.random.default_rng(0).normal(size=(8, 2, 3))
SCHEDULE = tw.schedules.cosine_decay(0.1, 6, warmup_steps=2, final=0.02)
RATES = [0, 0.05, 0.1, 0.06 + 0.04 * 0.5**0.5, 0.06, 0.06 - 0.04 * 0.5**0.5, 0.02, 0.02]


def adamw_reference():
    """From ones, clipped to a norm of 2, with only the first row decayed."""
    x, m, v = np.ones((2, 3)), 0, 0
    for n, (g, rate) in enumerate(zip(GRADIENTS, RATES, strict=True), 1):
        g = g * min(1, 2 / np.linalg.norm(g))
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        x = x * [[1 - rate * 0.5], [1]] - rate * np.sqrt(1 - 0.999**n) / (1 - 0.9**n) * m / (np.sqrt(v) + 1e-7)
    return x


def training(ctx, traces, traced, order=1):
    w, b = (ctx.variable(np.ones(3), name=name) for name in "wb")
    optimizer = tw.AdamW(dict([("w", w), ("b", b)][::order]), SCHEDULE, weight_decay=0.5, no_decay=[b], clip_norm=2)

    def step(g):
        traces.append(optimizer.step({"w": g[0], "b": g[1]}))

    return [w, b], ctx.function(step) if traced else step


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("traced", [False, True])
def test_a_schedule_is_traced_once_skips_failures_and_survives_a_checkpoint(url, native_url, traced):
    traces = []
    with tw.connect_blocking(url) as ctx:
        _, step = training(ctx, traces, traced)
        for g in GRADIENTS[:4]:
            step(ctx.tensor(g))
        step(tw.ops.CheckNumerics(ctx.tensor(g) / 0))
        with pytest.raises(tw.InvalidArgumentError):
            ctx.sync()
        saved = ctx.checkpoint()
    with tw.connect_blocking(native_url) as ctx:
        variables, step = training(ctx, traces, traced, order=-1)
        ctx.load_checkpoint(saved)
        for g in GRADIENTS[4:]:
            step(ctx.tensor(g))
        np.testing.assert_allclose(ctx.read(variables), adamw_reference())
    assert len(traces) == (2 if traced else 9)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_schedule_and_clipping_on_replicas(url, mirrored, traced):
    with tw.connect_blocking(url, replicas=2) as ctx:
        w = ctx.variable(tw.replicate(np.zeros(2)), mirrored=mirrored)
        sgd = tw.SGD(w, tw.schedules.linear_decay(4, 4), clip_norm=5)
        step = ctx.function(sgd.step) if traced else sgd.step
        for _ in range(2):
            step(tw.replicate(np.array([6.0, 8.0])))
        ctx.sync()
        assert (w if mirrored else tw.shards(w)[1]).tolist() == [-21, -28]


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (SCHEDULE, RATES),
        (tw.schedules.linear_decay(4, 5, 1), [0, 4, 3, 2, 1, 0, 0]),
        (tw.schedules.exponential_decay(8, 2, 0.25), [8, 4, 2, 1]),
        (tw.schedules.exponential_decay(8, 2, 0.25, warmup_steps=1, staircase=True), [0, 8, 8, 2, 2]),
        (tw.schedules.piecewise_constant([1, 3], [5, 3, 1]), [5, 3, 3, 1]),
    ],
)
def test_schedules_take_numbers_and_tensors(blocking, schedule, rates):
    np.testing.assert_allclose([schedule(n) for n in range(len(rates))], rates, atol=1e-15)
    np.testing.assert_allclose(schedule(blocking.tensor(list(range(len(rates))))), rates, atol=1e-15)


def test_settings_may_change_to_and_from_a_schedule_in_a_traced_step(blocking):
    w = blocking.variable(np.zeros(4), "float32")
    sgd = tw.SGD(w, 1.0)
    step = blocking.function(lambda: sgd.step(-1.0))
    step()
    sgd.learning_rate = lambda n: 10 * (n + 1)
    step(), step()
    sgd.learning_rate, sgd.clip_norm = 200, 1
    step()
    sgd.clip_norm = None
    step()
    assert (w[0].item(), sgd.steps.item()) == (331, 4)


def test_clipping_keeps_structure_and_dtypes_and_does_not_overflow(blocking):
    big = {"a": blocking.tensor([3e30], "float32"), "none": None, "b": [blocking.tensor(4e30)]}
    clipped, norm = tw.clip_by_global_norm(big, 10)
    assert clipped["a"].dtype == "float32" and clipped["none"] is None
    np.testing.assert_allclose([clipped["a"].item(), clipped["b"][0].item(), norm.item()], [6, 8, 5e30], 1e-6)
    assert tw.clip_by_global_norm(blocking.tensor([0.0, 0.3]), 1)[0].tolist() == [0, 0.3]
    with pytest.raises(tw.InvalidArgumentError, match="above 0"):
        tw.clip_by_global_norm(big, 0)
    with pytest.raises(tw.InvalidArgumentError, match="above 0"):
        tw.SGD(blocking.variable(0.0), clip_norm=-1)


def test_clipping_float16_does_not_underflow(blocking):
    clipped = tw.clip_by_global_norm(blocking.tensor(np.full(400, 6e4), "float16"), 0.02)[0]
    np.testing.assert_allclose(clipped, np.full(400, 0.001, np.float16), 1e-3, strict=True)


OPTIMIZERS = {
    "sgd": (1, lambda x: tw.SGD(x, SCHEDULE, clip_norm=1)),
    "nesterov": (2, lambda x: tw.Momentum(x, 0.1, nesterov=True)),
    "adam": (3, lambda x: tw.Adam(x, 0.1)),
    "adamw": (3, lambda x: tw.AdamW(x, SCHEDULE, weight_decay=0.3, clip_norm=1)),
}


@pytest.mark.parametrize(("service", "traced"), [("url", False), ("url", True), ("native_url", True)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_embedding_trains_as_with_its_whole_gradient_but_without_it(request, service, name, traced):
    copies, make = OPTIMIZERS[name]
    start, found = np.sin(np.arange(160_000.0)).reshape(-1, 8), []
    for is_sparse in (True, False):
        with tw.connect_blocking(request.getfixturevalue(service)) as ctx:
            table = ctx.variable(tw.sin(tw.arange(160_000.0)).reshape(-1, 8))
            optimizer = make(table)

            def step(ids, table=table, optimizer=optimizer, is_sparse=is_sparse, ctx=ctx):
                with ctx.tape() as tape:
                    loss = tw.sum(table[ids] ** 3) + tw.sum(table[ids[:1]])
                gradient = tape.gradient(loss, table)
                optimizer.step(gradient if is_sparse else gradient + 0)

            run = ctx.function(step) if traced else step
            for ids in ([5, 9, 5], [9, 0, 19_999], [5, 20_000, 1], [1, 1, 1], [5, 0, 2]):
                run(ctx.tensor(ids, "int64"))
                with pytest.raises(tw.InvalidArgumentError) if 20_000 in ids else contextlib.nullcontext():
                    ctx.sync()
            assert not is_sparse or ctx.stats()["bytes_peak"] < (copies + 0.5) * start.nbytes
            found.append(table.numpy())
    assert np.abs(found[0] - start).max() > 0.01
    np.testing.assert_allclose(*found, rtol=1e-12)
