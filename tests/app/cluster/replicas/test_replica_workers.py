"""A context whose replicas sit on the workers of a real cluster, which are frozen and killed under it."""

import asyncio
import os
import signal

import numpy as np
import pytest
from cluster_support import Cluster
from service_support import eventually
from test_replica_programs import compare

import tapewire.client as tw

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
# Enough work to be worth sending away, even as native code with the widest vectors.
INPUTS, START = RNG.normal(size=(6001, 256)), RNG.normal(size=(256, 256)) / 24


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), []) as started:
        (started.http,) = started.start(workers=2, front_ends=1)
        yield started


@pytest.fixture
async def ctx(cluster):
    async with tw.connect(cluster.http.url, replicas=2) as context:
        await until_apart(context)
        yield context


async def until_apart(ctx):
    async with asyncio.timeout(30):
        while len({device["worker"] for device in await ctx.devices()}) < 2:
            await asyncio.sleep(0.05)


async def away(ctx):
    return (await ctx.devices())[1]


def replica_load(cluster, worker):
    """The bytes that a worker holds for replicas, and its unfinished ops for them."""

    def look(dask_worker):
        (server,) = dask_worker.plugins["tapewire"].replica_servers.values()
        engine = server._engine
        return engine.ledger.live, len(engine.scheduler.pending)

    return cluster.dask.run(look, workers=[worker])[worker]


class Training:
    """Each step is checked against NumPy's on the whole batch."""

    def __init__(self, ctx, inputs=INPUTS):
        self.w, self.expected = ctx.variable(START, mirrored=True), START
        self.x, self.inputs = ctx.shard(inputs), inputs
        self.issue = ctx.function(lambda x: self._descend(ctx, x))

    def _descend(self, ctx, x):
        with ctx.tape() as tape:
            loss = tw.sum(tw.sin(tw.ops.CheckNumerics(x, message="shard") @ self.w))
        self.w.assign_sub(1e-4 * tape.gradient(loss, self.w))

    async def step(self):
        self.issue(self.x)
        self.expected = self.expected - 1e-4 * self.inputs.T @ np.cos(self.inputs @ self.expected)
        np.testing.assert_allclose(await self.w, self.expected, rtol=1e-9, atol=1e-12)


async def test_a_context_without_replicas_names_its_worker(cluster):
    async with tw.connect(cluster.http.url) as plain:
        (device,) = await plain.devices()
    assert device["worker"] in cluster.dask.nthreads()


async def test_a_shard_travels_once_and_is_dropped_with_its_tensor(cluster, ctx):
    training = Training(ctx)
    for _ in range(2):
        await training.step()
    before = await away(ctx)
    await training.step()
    after = await away(ctx)
    assert after["remote_runs"] == before["remote_runs"] + 1
    assert after["bytes_moved"] == before["bytes_moved"] + 2 * START.nbytes
    assert replica_load(cluster, after["worker"])[0] >= INPUTS[3001:].nbytes
    # The new shards take the old ones' memory, and must not be taken for them.
    for scale in (2.0, -0.5):
        training.x, training.inputs = training.x * scale, training.inputs * scale
        for _ in range(2):
            await training.step()
    assert (await away(ctx))["remote_runs"] >= after["remote_runs"] + 2
    training.x = training.w = None
    await ctx.sync()
    eventually(lambda: replica_load(cluster, after["worker"])[0] <= START.nbytes)


async def test_light_work_stays_at_home(ctx):
    assert await tw.shards(tw.all_reduce(tw.sum(ctx.shard(INPUTS) > 0)))[0] == (INPUTS > 0).sum()
    assert (await away(ctx))["remote_runs"] == 0


async def test_a_failure_on_either_worker_is_reported_and_ends_the_others_loop(cluster, ctx):
    def count(start, spoiled_at):
        def turn(n):
            return tw.ops.CheckNumerics(n + 1 + 0 / (n - spoiled_at), message="shard")

        return tw.shards(tw.all_reduce(tw.while_loop(lambda n: n < np.inf, turn, start, max_iterations=2**60)))[0]

    peer, start = (await away(ctx))["worker"], ctx.shard([0.0, 0.0]).reshape(())
    for replica, spoiled_at in ((1, [-1.0, 30_000.0]), (0, [30_000.0, -1.0])):
        with pytest.raises(tw.InvalidArgumentError, match=f"replica {replica}.*shard"):
            await count(start, ctx.shard(spoiled_at).reshape(()))
        eventually(lambda: replica_load(cluster, peer)[1] == 0)
    endless = count(start, start - 1)
    await ctx.stats()
    eventually(lambda: replica_load(cluster, peer)[1] == 1)
    await ctx.cancel()
    with pytest.raises(tw.CancelledError):
        await endless
    eventually(lambda: replica_load(cluster, peer)[1] == 0)
    await Training(ctx).step()


async def test_two_contexts_that_wait_on_each_others_only_thread_both_finish(cluster, ctx):
    async with tw.connect(cluster.http.url, replicas=2) as other:
        await until_apart(other)
        pair = Training(ctx), Training(other)
        for _ in range(3):
            await asyncio.gather(*(training.step() for training in pair))
        assert min((await away(ctx))["remote_runs"], (await away(other))["remote_runs"]) >= 2


@pytest.fixture
def free_round_trips(cluster):
    """However light a replica's work is, it goes to that replica's worker."""

    def price(costs):
        from tapewire.app.cluster.replicas import placement

        before = placement._ROUND_TRIP_COST, placement._BYTE_COST
        placement._ROUND_TRIP_COST, placement._BYTE_COST = costs
        return before

    usual = cluster.dask.run(price, (0, 0)).popitem()[1]
    yield
    cluster.dask.run(price, usual)


async def test_random_programs_give_the_unreplicated_answers_across_workers(cluster, ctx, free_round_trips):
    for seed in (8, 15, 20):
        assert (await compare(cluster.http.url, seed))[1]["remote_runs"]


async def test_work_that_a_worker_has_no_room_for_is_done_at_home(cluster, ctx):
    def limit(dask_worker, nbytes):
        (host,) = dask_worker.plugins["tapewire"].hosts.values()
        before, host.service.pool.limit = host.service.pool.limit, nbytes
        return before

    peer, training = (await away(ctx))["worker"], Training(ctx)
    usual = cluster.dask.run(limit, nbytes=INPUTS.nbytes, workers=[peer])[peer]
    try:
        for _ in range(2):
            await training.step()
    finally:
        cluster.dask.run(limit, nbytes=usual, workers=[peer])
    device = await away(ctx)
    assert device["worker"] != peer and device["remote_runs"] == 0


async def test_training_goes_on_when_a_replicas_worker_freezes_or_dies(cluster, ctx):
    training, pids = Training(ctx), cluster.dask.run(os.getpid)
    for _ in range(2):
        await training.step()
    frozen = cluster.workers[pids[(await away(ctx))["worker"]]]
    frozen.send_signal(signal.SIGSTOP)
    cluster.add_worker()
    await asyncio.wait_for(training.step(), 30)
    frozen.kill()
    await until_apart(ctx)
    before = await away(ctx)
    await training.step()
    assert (await away(ctx))["remote_runs"] == before["remote_runs"] + 1
    doomed = cluster.workers[cluster.dask.run(os.getpid, workers=[before["worker"]])[before["worker"]]]
    doomed.send_signal(signal.SIGSTOP)
    step = asyncio.create_task(training.step())
    await asyncio.sleep(0.1)
    doomed.kill()
    await asyncio.wait_for(step, 30)
    await training.step()
    assert len({device["worker"] for device in await ctx.devices()}) == 1
