"""Workers and front ends of a plain Dask cluster are killed, frozen and retired."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster_support import Cluster, holdings, until_served
from service_support import ENDLESS, eventually, metric
from support import Caller, answer, do, op, problem

import tapewire.client as tw

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with Cluster(folder, ["--data-dir", folder / "data"]) as started:
        (started.http,) = started.start(workers=1, front_ends=1)
        yield started


@pytest.fixture
def http(cluster):
    """Of a cluster with two workers, of which at least one joined after the front end."""
    for _ in range(2 - len(cluster.dask.nthreads())):
        cluster.add_worker()
    eventually(lambda: metric(cluster.http, "workers") == 2)
    yield cluster.http
    for context in answer(cluster.http.get("/v1/contexts"))["contexts"]:
        answer(until_served(lambda: cluster.http.delete(f"/v1/contexts/{context['id']}")))  # noqa: B023
    eventually(lambda: holdings(cluster.dask).keys() <= {"default"})


def counter(http, **options):
    """A context whose `v` is 1 as of its last sync, and 2 by now."""
    c = Caller(http, **options)
    c.run(do("tensor", id="v", value=1, variable=True), do("sync"))
    c.run(op("AssignAdd", ["v", 1]))
    return c


def counters_by_worker(cluster, http):
    """A durable context and a plain one on the same worker, and one on the other."""
    durable, *others = counter(http, durable=True), *(counter(http) for _ in range(3))
    held = holdings(cluster.dask)
    beside = {held[c.id] == held[durable.id]: c for c in others}
    return durable, beside[True], beside[False]


def timed(request):
    started = time.monotonic()
    return request(), time.monotonic() - started


def test_a_killed_worker_takes_only_its_plain_contexts_with_it(cluster, http):
    durable, plain, elsewhere = counters_by_worker(cluster, http)
    plain.run(*ENDLESS)
    seen = []
    with (
        ThreadPoolExecutor() as pool,
        pytest.raises(tw.FailedPreconditionError, match="epoch 1"),
        tw.connect_blocking(http.url, context=durable.id) as ctx,
    ):
        v = ctx.find("v")
        waiting = pool.submit(plain.get, "/tensors/never")
        eventually(lambda: metric(http, "requests_in_flight") == 2)
        cluster.worker_of(durable.id).kill()
        cut_short = waiting.result(5)
        seen.append(v.numpy())
    assert problem(cut_short, "UNAVAILABLE")["may_have_run"]
    assert not seen  # the client never shows the older value as if nothing had happened
    assert answer(until_served(durable.get))["epoch"] == 1 and durable.read("v") == 1
    assert answer(elsewhere.get())["epoch"] == 0 and elsewhere.read("v") == 2
    assert problem(plain.get(), "UNAVAILABLE", "create it again")["lost"]
    stale = http.post(f"{durable.path}/ops", json=op("AssignAdd", ["v", 1]), headers={"tapewire-epoch": "0"})
    problem(stale, "FAILED_PRECONDITION", "epoch 1")
    assert durable.read("v") == 1
    problem(Caller(http, id=plain.id).get("/tensors/v"), "NOT_FOUND")


def test_a_frozen_worker_hangs_nobody_and_does_not_get_its_durable_context_back(cluster, http):
    durable, plain, elsewhere = counters_by_worker(cluster, http)
    frozen = cluster.worker_of(durable.id)
    frozen.send_signal(signal.SIGSTOP)
    try:
        # The frozen worker finds this in its socket when it wakes.
        late = [op("Assign", ["v", 100]), do("sync")]
        reply, seconds = timed(lambda: durable.post("/batch", commands=late))
        assert problem(reply, "UNAVAILABLE")["may_have_run"] and seconds < 5
        reply, seconds = timed(plain.get)
        assert "may_have_run" not in problem(reply, "UNAVAILABLE") and seconds < 5
        assert elsewhere.read("v") == 2
        assert answer(until_served(durable.get))["epoch"] == 1
        durable.run(op("AssignAdd", ["v", 10]), do("sync"))
    finally:
        frozen.send_signal(signal.SIGCONT)
    assert answer(until_served(lambda: plain.get("/tensors/v")))["value"] == 2
    eventually(lambda: metric(http, "contexts") == 4)
    assert durable.read("v") == 11
    # What is on disk is the new owner's too.
    cluster.worker_of(elsewhere.id).kill()
    assert answer(until_served(durable.get))["epoch"] == 2 and durable.read("v") == 11


def test_a_worker_that_dask_removes_saves_before_its_context_moves(cluster, http):
    durable = counter(http, durable=True)
    leaving = cluster.worker_of(durable.id)
    pids = cluster.dask.run(os.getpid)
    address = next(address for address, pid in pids.items() if pid == leaving.pid)
    cluster.dask.sync(cluster.dask.scheduler.unregister, address=address, stimulus_id="test")
    eventually(lambda: durable.get().json().get("epoch") == 1)
    assert durable.read("v") == 2


def test_a_killed_front_end_loses_nothing(cluster, http):
    def clients():
        return cluster.dask.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.clients))

    doomed = cluster.front_end()
    c = counter(doomed)
    before = clients()
    doomed.process.kill()
    eventually(lambda: clients() < before)
    assert answer(http.get(f"{c.path}/tensors/v"))["value"] == 2


def test_without_workers_it_says_so(cluster):
    http = cluster.http
    with tw.connect_blocking(http.url) as ctx:
        x = ctx.tensor(1.0)
        assert float(x + 1) == 2
        for worker in cluster.workers.values():
            worker.kill()
        started = time.monotonic()
        with pytest.raises(tw.UnavailableError, match="lost with its worker"):
            float(x + 2)
        assert time.monotonic() - started < 20  # it would try a passing fault again for 30 s
    eventually(lambda: http.get("/readyz").status_code == 503)
    problem(http.post("/v1/contexts", json={}), "UNAVAILABLE", "no worker")
    assert answer(http.post("/v1/grad", json={"expr": "2 * x", "inputs": {"x": 4}}))["value"] == 8


def test_a_front_end_joins_the_cluster_that_replaces_a_dead_scheduler(tmp_path):
    with Cluster(tmp_path, ["--data-dir", tmp_path / "data"]) as cluster:
        (http,) = cluster.start(workers=1, front_ends=1)
        durable = counter(http, durable=True)
        cluster.dask.close()
        cluster.scheduler.kill()
        for worker in cluster.workers.values():
            worker.wait(60)
        problem(http.get("/readyz"), "UNAVAILABLE")
        cluster.start_scheduler()
        cluster.add_worker()
        assert answer(until_served(lambda: durable.get("/tensors/v")))["value"] == 2
        http.process.terminate()
        assert http.process.wait(30) == 0
