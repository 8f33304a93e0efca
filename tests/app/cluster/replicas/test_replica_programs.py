"""Random programs on parallel tensors, against the same programs written out for each replica in a plain context."""

import numpy as np
import pytest

import tapewire.client as tw

pytestmark = pytest.mark.slow

LOCAL = [
    lambda x, y, w: tw.tanh(x) * y,
    lambda x, y, w: tw.sin(x @ w) + 0.5,
    lambda x, y, w: x - tw.mean(y, axis=0),
    lambda x, y, w: tw.softmax(x) @ (w * w).T,
    lambda x, y, w: tw.where(x > y, x * w[0], y),
    lambda x, y, w: x[::-1] / (1 + y**2),
    lambda x, y, w: tw.cumsum(x, axis=1) * 0.1 + w[[1, 1]][0],
    lambda x, y, w: tw.cond(tw.sum(x) > 0, lambda a, b: tw.sin(a @ w), lambda a, b: a * b, x, y),
    lambda x, y, w: tw.while_loop(lambda a: tw.max(abs(a)) > 0.4, lambda a: tw.sin(a) * 0.6, x),
    lambda x, y, w: tw.scan(lambda a, row: (tw.tanh(a * row), tw.sum(a)), x, y[:2])[0],
]


class Parallel:
    def __init__(self, ctx):
        self.ctx = ctx

    def variable(self, value):
        return self.ctx.variable(value, mirrored=True)

    def pack(self, tensors):
        return tw.ops.ParallelPack(*tensors)

    def unpack(self, x):
        return list(tw.shards(x))

    def each(self, function, *xs):
        return function(*xs)

    def replicate(self, x):
        return tw.replicate(x)

    def reduce(self, x, reduction):
        return tw.all_reduce(x, reduction)


class WrittenOut:
    """A list stands for a parallel tensor."""

    pack = unpack = list

    def __init__(self, ctx, replicas):
        self.ctx, self.variable, self.replicas = ctx, ctx.variable, replicas

    def each(self, function, *xs):
        return [function(*own) for own in zip(*xs, strict=True)]

    def replicate(self, x):
        return [x] * self.replicas

    def reduce(self, xs, reduction):
        return self.replicate(sum(xs) / (self.replicas if reduction == "mean" else 1))


def program(seed, way, w, b, shards):
    rng = np.random.default_rng(seed)
    made = [way.pack(shards)]
    for _ in range(5):
        x, y, choice = made[-1], made[rng.integers(len(made))], rng.integers(len(LOCAL) + 5)
        if choice < len(LOCAL):
            made.append(way.each(lambda x, y, local=LOCAL[choice]: local(x, y, w), x, y))
        elif choice < len(LOCAL) + 3:
            reduced = way.reduce(way.each(lambda y: tw.mean(y, axis=0), y), ["sum", "mean"][choice % 2])
            made.append(way.each(lambda x, total: x * tw.cos(total), x, reduced))
        elif choice == len(LOCAL) + 3:
            made.append(way.each(lambda x, b: x * b, x, way.replicate(tw.exp(b))))
        else:
            rows = way.unpack(way.each(lambda y: tw.mean(y, axis=0), y))
            made.append(way.each(lambda x, row: x + row, x, way.pack(rows[1:] + rows[:1])))
    return sum((k + 1) * loss for k, loss in enumerate(way.unpack(way.each(lambda x: tw.mean(x**2), made[-1]))))


async def answers(seed, way, rows, traced):
    ctx, rng = way.ctx, np.random.default_rng(seed)
    w, b = way.variable(rng.normal(size=(4, 4))), ctx.tensor(rng.normal(size=4))
    shards = [ctx.tensor(rng.normal(size=(count, 4))) for count in rows]

    def derivatives(b, *shards):
        sources = [w, b, *shards]
        with ctx.tape(sources) as outer:
            with ctx.tape(sources, persistent=True) as tape:
                loss = program(seed, way, w, b, shards)
            first = tape.gradient(loss, sources, unconnected="zero")
            norm = sum(tw.sum(g**2) for g in first)
        second = outer.gradient(norm, sources, unconnected="zero")
        return [loss, *first, *second, tape.jvp(loss, sources, sources, unconnected="zero")]

    return await ctx.read((ctx.function(derivatives) if traced else derivatives)(b, *shards))


async def compare(url, seed):
    """Gives the replicas' devices."""
    rows = [(3, 3), (2, 5, 3), (2100, 2100), (2, 2100), (4,), (1100, 1100)][seed % 6]
    async with tw.connect(url, replicas=len(rows)) as ctx, tw.connect(url) as plain:
        expected = await answers(seed, WrittenOut(plain, len(rows)), rows, False)
        for traced in (False, True):
            for found, wanted in zip(await answers(seed, Parallel(ctx), rows, traced), expected, strict=True):
                np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-11 * max(np.abs(wanted).max(), 1))
        return await ctx.devices()


@pytest.mark.parametrize("seed", range(18))
async def test_values_and_derivatives_are_those_of_the_unreplicated_program(url, seed):
    await compare(url, seed)
