"""Whatever is sent, the service's memory stays near its limit. `scripts/peak_memory.py` does the same at full size."""

import asyncio
import dataclasses
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
from inprocess import Driver
from service_support import ENDLESS, client, embedded
from support import Caller, answer, do, op, peak_rss, problem, serving

from tapewire.app.contexts.execution import CommandBatch
from tapewire.executor.overhead import OVERHEAD, Cache, Footprint
from tapewire.executor.runtime import engine
from tapewire.executor.runtime.buffers import Pool
from tapewire.gradients.functions.interpreter.interpreter import Interpreter
from tapewire.wire import frames
from tapewire.wire.commands import Read, Tensor
from tapewire.wire.errors import ResourceExhaustedError
from tapewire.wire.limits import FIXED

LIMIT, ROOMY = 40_000_000, 160_000_000
MATRIX = f"m={[1] * 88};m=m[:,None]*m;"
SMALL = op("Fill", [1], "t", shape=[8000])


@pytest.fixture(scope="module")
def tight():
    with serving("--memory-limit", LIMIT) as served:
        yield served


@pytest.fixture
def http(tight):
    with client(tight.url) as http:
        yield http
    assert sys.platform != "linux" or peak_rss(tight.process) < 1.25 * LIMIT + 250e6


def refused(reply):
    problem(reply, "RESOURCE_EXHAUSTED", "limit")


def test_temporaries_are_tiled_or_counted(caller):
    caller.run(op("Fill", [{"value": 0, "dtype": "float16"}], "x", shape=[4000, 4000]), op("LogSumExp", ["x"], "y"))
    assert caller.read("y") == pytest.approx(16.588, abs=0.01)
    refused(caller.post("/ops", op="Cholesky", inputs=["x"], release=["x"]))
    caller.run(op("Softmax", ["x"], "x", release="x"), op("Max", ["x"], "y"))
    assert caller.read("y") == pytest.approx(1 / 4000, rel=1e-3)


def test_contexts_wait_for_each_others_scratch(http):
    def total(_):
        caller = Caller(http)
        caller.run(do("function", name="f", params=["x"], expr="sum(cumsum(x[:,None]*x, axis=0))"))
        caller.run(op("Fill", [1], "x", shape=[1500]), op("Call", ["x"], "y", function="f"))
        return caller.read("y"), answer(http.delete(caller.path))

    with ThreadPoolExecutor(12) as threads:
        assert [y for y, _ in threads.map(total, range(12))] == [1500 * 1500 * 1501 / 2] * 12


def test_folded_constants_are_not_all_kept(http):
    question = {"expr": MATRIX + "m=m+1;" * 4000 + "sum(x*m)", "inputs": {"x": 2}, "wrt": ["x"]}
    assert answer(http.post("/v1/grad", json=question))["gradients"] == {"x": 88 * 88 * 4001}


def test_nor_are_those_of_a_repeated_batch(caller):
    for _ in range(4):
        caller.run(do("tensor", id="m", value=[[1] * 88] * 88), *[op("Add", ["m", 1], "m")] * 4000)
        assert (caller.read("m") == 4001).all()


def test_cached_formulas_give_way_to_each_other_and_to_tensors(http, caller):
    for n in range(40):
        question = {"expr": MATRIX + f"m=m+{n};" + "m=m+1;x=x+m;" * 30 + "sum(x)", "inputs": {"x": 0}}
        assert answer(http.post("/v1/grad", json=question))["value"] == 88 * 88 * (30 * n + 495)
    caller.run(op("Fill", [1], "x", shape=[LIMIT // 8 - 10_000]), do("sync"))


@pytest.mark.parametrize(
    "commands",
    [
        [SMALL, do("tape", id="tape", watch=["t"]), *[op("Sin", ["t"], "t")] * 6000],
        [*ENDLESS, *[SMALL, op("Add", ["t", "never"], "y")] * 6000],
        [*[SMALL, do("read", id="t")] * 6000],
        [do("tensor", id="x", value=1), *[do("tape", watch=["x"])] * 500, *[op("Sin", ["x"], "x")] * 400],
    ],
    ids=["tape", "queue", "reply", "many tapes"],
)
def test_small_tensors_count_wherever_they_pile_up(caller, commands):
    refused(caller.post("/batch?encoding=base64", commands=commands))


def test_light_tapes_count_over_many_scopes(caller):
    commands = [SMALL, do("tape", watch=["t"]), *[op("Sin", ["t"], "t")] * 50]
    replies = (caller.post(f"/batch?scope=s{n}", commands=commands) for n in range(40))
    refused(next(reply for reply in replies if not reply.is_success))


def test_a_frames_answer_counts(caller):
    listed = [op("Fill", [1], "x", shape=[500_000]), *[do("read", id="x")] * 100]
    frame = frames.pack([b'{"stream":"s","seq":0}', msgspec.json.encode({"commands": listed})])
    found = frames.unpack_answer(caller.http.post(f"{caller.path}/stream", content=frame).content).problem
    assert (found["code"], "--memory-limit" in found["detail"]) == ("RESOURCE_EXHAUSTED", True)
    assert caller.read("x").sum() == 500_000


def test_a_refusal_names_a_published_limit(caller):
    functions = [do("function", name=f"f{n + 1}", params=["x"], expr=f"f{n}(f{n}(x))") for n in range(19)]
    caller.run(do("function", name="f0", params=["x"], expr="sin(x)"), *functions)
    limit = answer(caller.http.get("/v1/limits"))["max_graph_ops"]
    reply = caller.post("/ops", op="Call", inputs=[1], attrs={"function": "f19"})
    problem(reply, "RESOURCE_EXHAUSTED", "max_graph_ops", str(limit))


async def test_an_op_does_not_wait_for_memory_for_ever(monkeypatch):
    monkeypatch.setattr(engine, "FIXED", dataclasses.replace(FIXED, memory_wait_s=0.05))
    async with embedded(memory_limit=LIMIT) as http, asyncio.timeout(20):
        driver, pool = Driver(http.app.service), http.app.service.pool
        with pool.borrowed("a neighbour", pool.ceiling):
            await driver.run(op("Fill", [1], "x", shape=[100_000]))
            assert isinstance(await driver.read("x"), ResourceExhaustedError)
            await driver.run(op("Fill", [1], "x", shape=[100_000]))
        assert (await driver.read("x")).all()


def test_a_line_of_a_file_that_is_too_wide_to_split_is_refused(caller):
    refused(caller.http.put(f"{caller.path}/tensors/x", content=b"1," * 10**6, headers={"content-type": "text/csv"}))


def test_an_attribute_far_too_long_is_refused_unread(caller):
    reply = caller.post("/ops", op="Reshape", inputs=[1], attrs={"shape": ["?"] * 5000})
    problem(reply, "INVALID_ARGUMENT", "--max-rank")


def test_a_formula_too_large_for_the_limit_is_refused_and_what_it_leaves_behind_counts(http, caller):
    """It goes last, as Python keeps some of that memory, and later work gets less."""
    refused(http.post("/v1/grad", json={"expr": "x+" * 130_000 + "x", "inputs": {"x": 1}, "wrt": ["x"]}))
    refused(caller.post("/batch", commands=[*ENDLESS, *[SMALL, op("Add", ["t", "never"], "y")] * 6000]))


def filled(name, share, value=1):
    return op("Fill", [value], name, shape=[int(share * ROOMY) // 8])


async def test_a_later_op_leaves_an_earlier_one_its_memory():
    async with embedded(memory_limit=ROOMY) as http, asyncio.timeout(20):
        driver = Driver(http.app.service)
        await driver.run(*ENDLESS, filled("early", 0.7, "never"), do("release", id="early"), filled("late", 0.9))
        await driver.run(op("Fill", [1], "small", shape=[100]))
        assert driver.context.ledger.live == 0


async def test_an_upload_waits_while_the_queue_needs_its_memory():
    async with embedded(memory_limit=ROOMY) as http, asyncio.timeout(20):
        driver = Driver(http.app.service)

        async def upload():
            (await driver.actor.ask(CommandBatch([Tensor(id="x", part=0)], parts=[np.zeros(ROOMY // 20)]))).close()

        await driver.run(*ENDLESS)
        for _ in range(2):
            await upload()
            await driver.run(op("Mul", ["x", "never"], "y"), do("release", id="y"))
        third = asyncio.create_task(upload())
        await driver.run()
        await asyncio.sleep(0)
        assert not third.done()
        await driver.run(do("cancel"))
        await third


async def test_an_op_does_not_wait_for_what_its_own_context_names(monkeypatch):
    monkeypatch.setattr(engine, "_RELEASE_WAIT_S", 0)
    async with embedded(memory_limit=ROOMY) as http, asyncio.timeout(20):
        driver = Driver(http.app.service)
        await driver.run(filled("other", 0.45), filled("x", 0.5), do("sync"), op("Cumsum", ["x"], "x", release="x"))
        assert isinstance(await driver.read("x"), ResourceExhaustedError)


async def test_an_update_waits_for_the_reply_that_reads_its_variable(monkeypatch):
    monkeypatch.setattr(engine, "_RELEASE_WAIT_S", 0)
    async with embedded(memory_limit=ROOMY) as http, asyncio.timeout(20):
        driver = Driver(http.app.service)
        await driver.run(filled("x", 0.8), do("tensor", id="v", variable=True, **{"from": "x"}), do("release", id="x"))
        reply = await driver.actor.ask(CommandBatch([Read(id="v")]))
        await driver.run(op("AssignAdd", ["v", 1]))
        await asyncio.sleep(0.02)
        reply.close()
        assert (await driver.run(op("Min", ["v"], "least"), do("read", id="least"), do("sync")))[1] == 2


async def test_a_gradient_that_the_queue_refuses_holds_nothing(monkeypatch):
    def refuse(*_):
        raise ResourceExhaustedError("the queue of ops has no room.")

    async with embedded() as http:
        driver = Driver(http.app.service)
        await driver.run(filled("x", 0.01), do("tape", id="t", watch=["x"]), op("Sin", ["x"], "y"))
        monkeypatch.setattr(Interpreter, "bind_results", refuse)
        with pytest.raises(ResourceExhaustedError):
            await driver.run(do("gradient", tape="t", targets=["y"], sources=["x"]))
        await driver.run(do("release", ids=["x", "y"]))
        assert driver.context.ledger.promised == 0


class Plan:
    def __init__(self, nbytes):
        self.footprint = Footprint()
        self.footprint.grow(nbytes, "the plan")

    def forget(self):
        self.footprint = None


def test_the_entry_used_longest_ago_goes_first_whichever_cache_has_it(monkeypatch):
    OVERHEAD.shed(OVERHEAD.nbytes)
    monkeypatch.setattr(OVERHEAD, "is_counted", True)
    monkeypatch.setattr(OVERHEAD, "pool", Pool(3_500_000_000))
    monkeypatch.setattr(OVERHEAD, "peak", 0)
    first, second = Cache(8), Cache(8)
    for cache, key in [(first, "a"), (second, "b"), (first, "c")]:
        cache.add(key, Plan(10**9))
    first.get("a")
    second.add("d", Plan(10**9))
    assert [key for cache in (first, second) for key, _ in cache.uses()] == ["a", "c", "d"]
    with pytest.raises(ResourceExhaustedError, match="--memory-limit"):
        Plan(4 * 10**9)
