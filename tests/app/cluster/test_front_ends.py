"""Two front ends of one cluster, over Dask's TLS, behave as one service."""

import asyncio
import io
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from cluster_support import Cluster, holdings
from service_support import ENDLESS, FORMULA, connect, eventually, head, metric, reply_on
from support import Caller, answer, do, op, problem

import tapewire.client as tw
from tapewire.app.storage.claims import Claim
from tapewire.app.storage.disks import disk_at

KEY, OTHER_KEY = "first-0123456789abcdef", "other-0123456789abcdef"
MAX_BODY, MAX_CONTEXTS = 40 << 20, 8


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    flags = ["--api-key", KEY, "--api-key", OTHER_KEY, "--data-dir", folder / "data"]
    flags += ["--max-body-bytes", MAX_BODY, "--max-contexts", MAX_CONTEXTS, "--max-saves", 2]
    with Cluster(folder, flags, tls=bool(shutil.which("openssl"))) as started:
        started.data_dir = folder / "data"
        started.front_ends = started.start(workers=2, front_ends=2)
        for http in started.front_ends:
            http.headers["authorization"] = f"Bearer {KEY}"
        yield started


@pytest.fixture
def one(cluster):
    http = cluster.front_ends[0]
    yield http
    for name in listed(http):
        if name != "default":
            answer(http.delete(f"/v1/contexts/{name}"))


@pytest.fixture
def two(cluster):
    return cluster.front_ends[1]


def listed(http):
    return [context["id"] for context in answer(http.get("/v1/contexts"))["contexts"]]


@pytest.mark.slow
def test_contexts_are_spread_over_the_workers_and_their_actors_end_with_them(cluster, one, two):
    names = [Caller(http).id for http in (one, two, two, one)]
    held = holdings(cluster.dask)
    assert sorted(Counter(held[name] for name in names).values()) == [2, 2]
    assert listed(one) == listed(two) == sorted([*names, "default"])
    assert (metric(one, "contexts"), metric(two, "workers")) == (4, 2)
    for name in names:
        answer(two.delete(f"/v1/contexts/{name}"))
    eventually(lambda: not holdings(cluster.dask))


def test_an_id_that_is_used_again_is_the_new_context_everywhere(one, two):
    for value in range(4):
        Caller(one, id="again").run(do("tensor", id="x", value=value))
        assert answer(two.get("/v1/contexts/again/tensors/x"))["value"] == value
        answer(one.delete("/v1/contexts/again"))
        Caller(one)  # so that it moves to the other worker
    problem(two.get("/v1/contexts/again"), "NOT_FOUND")


def test_of_those_who_race_to_create_an_id_one_does(one, two):
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda http: http.post("/v1/contexts", json={"id": "raced"}), [one, two] * 4)
        assert sorted(reply.status_code for reply in replies) == [200] + [409] * 7


def test_a_context_expires(one, two):
    name = Caller(one, ttl_s=0.2).id
    eventually(lambda: name not in listed(two))
    problem(one.get(f"/v1/contexts/{name}"), "NOT_FOUND")


def test_keys_keep_callers_apart(one, two):
    c, other = Caller(one, id="mine"), {"authorization": f"Bearer {OTHER_KEY}"}
    problem(two.get(c.path, headers={"authorization": "Bearer wrong"}), "UNAUTHENTICATED")
    problem(two.get(c.path, headers=other), "NOT_FOUND")
    assert answer(two.post("/v1/contexts", json={"id": "mine"}, headers=other))["id"] == "mine"
    answer(two.delete(c.path, headers=other))
    answer(c.get())


def test_limits_are_those_of_the_whole_service(one, two):
    for i in range(MAX_CONTEXTS):
        c = Caller((one, two)[i % 2])
    assert problem(one.post("/v1/contexts", json={}), "RESOURCE_EXHAUSTED", "--max-contexts")["status"] == 429
    chunks = (b" " * (1 << 20) for _ in range(MAX_BODY // (1 << 20) + 1))
    problem(one.post(f"{c.path}/tensors", content=chunks), "RESOURCE_EXHAUSTED", "--max-body-bytes")
    assert answer(two.get("/v1/limits"))["memory_limit"] == 1_280_000_000
    fill = c.post("/ops", op="Fill", inputs=[1], attrs={"shape": [200_000_000]})
    problem(fill, "RESOURCE_EXHAUSTED", "1280000000")


def test_a_body_that_cannot_fit_is_refused_before_any_of_it_comes(one):
    c = Caller(one, memory_limit_bytes=4 << 20)
    with connect(one.url) as connection:
        connection.sendall(head("PUT", f"{c.path}/tensors/x", 5 << 20, authorization=f"Bearer {KEY}"))
        problem(reply_on(connection), "RESOURCE_EXHAUSTED", "memory_limit_bytes")


def test_a_creation_that_is_refused_leaves_its_id_free(one, two):
    problem(one.post("/v1/contexts", json={"id": "x", "restore": "nothing"}), "NOT_FOUND")
    problem(one.post("/v1/contexts", json={"id": "x", "mdoe": "sync"}), "INVALID_ARGUMENT", "mode")
    problem(two.get("/v1/contexts/x"), "NOT_FOUND")
    Caller(two, id="x")


def test_a_retry_through_another_front_end_is_not_run_again(one, two):
    def twice(path, body, other_body):
        headers = {"idempotency-key": "k"}
        first, second = (http.post(path, json=body, headers=headers) for http in (one, two))
        assert answer(first) == answer(second) and second.headers["idempotency-replayed"] == "true"
        problem(two.post(path, json=other_body, headers=headers), "INVALID_ARGUMENT", "Idempotency-Key")
        return first.json()

    path = f"/v1/contexts/{twice('/v1/contexts', {}, {'mode': 'sync'})['id']}"
    answer(one.post(f"{path}/tensors", json={"id": "v", "value": 0, "variable": True}))
    twice(f"{path}/batch", {"commands": [op("AssignAdd", ["v", 1])]}, {"commands": []})
    assert answer(two.get(f"{path}/tensors/v"))["value"] == 1
    assert twice("/v1/grad", FORMULA, FORMULA | {"expr": "x"})["value"] == 8


def test_a_running_kernel_leaves_its_worker_answering_and_can_be_cancelled(one, two):
    c = Caller(one)
    c.run(*ENDLESS, do("tensor", id="x", value=3))
    problem(c.get("/tensors/never?timeout_s=0.05"), "DEADLINE_EXCEEDED")
    with pytest.raises(httpx.ReadTimeout):
        c.get("/tensors/never", timeout=0.05)
    eventually(lambda: metric(one, "requests_in_flight") == 1)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(c.get, "/tensors/never")
        assert c.read("x") == 3 and metric(two, "queued_ops") == 1
        answer(two.post(f"{c.path}/cancel"))
        problem(waiting.result(), "CANCELLED")


def test_bulk_passes_both_ways(one, two):
    c, array, file = Caller(one), np.random.default_rng(0).random(3_000_000), io.BytesIO()
    np.save(file, array)
    answer(one.put(f"{c.path}/tensors/x", content=file.getvalue(), headers={"content-type": "application/x-npy"}))
    with two.stream("GET", f"{c.path}/tensors/x", headers={"accept": "application/x-npy"}) as abandoned:
        next(abandoned.iter_raw())
    back = two.get(f"{c.path}/tensors/x", headers={"accept": "application/x-npy"})
    np.testing.assert_array_equal(np.load(io.BytesIO(back.content)), array)
    answer(one.delete(f"{c.path}/tensors/x"))
    eventually(lambda: c.stats()["bytes_live"] == 0)


def test_saves_are_shared(one, two):
    c = Caller(one)
    c.run(do("tensor", id="w", value=[1, 2], variable=True))
    answer(c.post("/save", name="best"))
    assert [save["name"] for save in answer(two.get("/v1/saves"))["saves"]] == ["best"]
    assert [Caller(two, restore="best").read("w").tolist() for _ in range(2)] == [[1, 2]] * 2
    answer(two.delete("/v1/saves/best"))


def test_a_quota_holds_over_all_the_workers(one):
    contexts = [Caller(one) for _ in range(6)]
    with ThreadPoolExecutor(len(contexts)) as pool:
        replies = list(pool.map(lambda c: c.post("/save", name=c.id), contexts))
    kept = answer(one.get("/v1/saves"))["saves"]
    assert len(kept) == sum(reply.is_success for reply in replies) == 2
    problem(contexts[0].post("/save", name="third"), "RESOURCE_EXHAUSTED", "--max-saves")
    for save in kept:
        answer(one.delete(f"/v1/saves/{save['name']}"))


def test_another_service_is_refused_the_directory(cluster, monkeypatch):
    monkeypatch.setattr("tapewire.app.storage.claims._PATIENCE_S", 0)
    with pytest.raises(tw.FailedPreconditionError, match="in use"):
        Claim(disk_at(str(cluster.data_dir)), "another").take()


@pytest.mark.parametrize("transport", ["auto", "http"])
async def test_the_client_works(one, transport):
    values = np.linspace(0, 1, 300_000)
    async with tw.connect(one.url, api_key=KEY, transport=transport) as ctx:
        assert ctx.transport == {"auto": "websocket"}.get(transport, transport)
        x = ctx.tensor(values)
        with ctx.tape(x) as tape:
            y = tw.sum(x**3)
        np.testing.assert_allclose(await tape.gradient(y, x), 3 * values**2)


async def test_a_search_reports_its_progress_and_is_cancelled_through_a_front_end(one):
    valley = "sum(100 * (x[1:] - x[:-1]^2)^2 + (1 - x[:-1])^2)"
    async with tw.connect(one.url, api_key=KEY) as ctx:
        reports = asyncio.Queue()
        search = ctx.minimize(valley, {"x": -np.ones(20_000)}, max_iterations=10**9, progress=reports.put_nowait)
        running = asyncio.ensure_future(search)
        assert (await reports.get()).stage == "searching"
        await ctx.cancel()
        with pytest.raises(tw.CancelledError):
            await running
        assert (await ctx.minimize(valley, {"x": [0, 0]})).solution["x"] == pytest.approx([1, 1])
