"""Publishing models, using them, and keeping them."""

import asyncio
import contextlib
import gzip
import random
import subprocess
import sys

import httpx
import numpy as np
import pytest
import safetensors.numpy
from model_support import (
    NETWORK,
    POINT,
    SHAPES,
    VERSION_1,
    WEIGHTS,
    assert_is_network,
    evaluate,
    formula,
    jacobian,
    params,
    publish,
)
from support import answer, do, op, problem, serving

import tapewire.client as tw
from tapewire.app.http.application import create_app
from tapewire.app.settings import Settings

INPUTS = {name: x.tolist() for name, x in zip(SHAPES, POINT, strict=True)}


def client(url, **options):
    return httpx.Client(base_url=url, timeout=30, trust_env=False, **options)


def body(*commands):
    return do("function", name="f", params=params(x=[2]), body=commands, returns=["y"])


def test_a_model_is_described_listed_replaced_and_deleted(http):
    info = answer(publish(http, "life", *NETWORK))
    assert info == answer(http.get("/v1/models/life"))
    assert info["inputs"] == [{"name": name, "dtype": "float64", "shape": shape} for name, shape in SHAPES.items()]
    assert [output["shape"] for output in info["outputs"]] == [[2, 2], []]
    assert {"name": "life", "bytes": len(http.get("/v1/models/life/file").content)} in http.get("/v1/models").json()[
        "models"
    ]
    assert_is_network(http, "life")
    answer(publish(http, "life", formula("x + 1", x=[])))
    assert answer(evaluate(http, "life", x=2)) == {"outputs": [3]}
    answer(http.delete("/v1/models/life"))
    for reply in (http.delete("/v1/models/life"), http.get("/v1/models/life/file"), evaluate(http, "life", x=2)):
        problem(reply, "NOT_FOUND", "'life'")


def test_it_keeps_the_values_of_its_moment_and_nothing_else(http, caller):
    caller.run(*NETWORK, do("tensor", id="private", value=[7]))
    answer(http.put("/v1/models/frozen", json={"context": caller.id, "function": "f"}))
    caller.run(op("Assign", ["w", 0]), do("function", name="layer", params=["a", "v"], expr="v"))
    assert_is_network(http, "frozen")
    (stored,) = safetensors.numpy.load(http.get("/v1/models/frozen/file").content).values()
    np.testing.assert_array_equal(stored, WEIGHTS)


def test_each_output_is_differentiated(http):
    answer(publish(http, "outputs", *NETWORK))

    def grad(**fields):
        return http.post("/v1/models/outputs/grad", json={"inputs": INPUTS, "wrt": ["a"], **fields})

    for output in range(2):
        np.testing.assert_allclose(np.ravel(answer(grad(output=output))["gradients"]["a"]), jacobian(output, 0).ravel())
    assert np.shape(answer(grad(output=1, hessian=True))["hessian"]["a"]["a"]) == (2, 3, 2, 3)
    assert answer(grad(output=1, points=[{"s": 0}, {"s": 0}]))["value"] == [0, 0]
    problem(grad(), "INVALID_ARGUMENT", "'output'")
    problem(grad(output=2), "INVALID_ARGUMENT", "has 2")
    problem(evaluate(http, "outputs", **INPUTS | {"v": [1]}), "INVALID_ARGUMENT", "'v' is declared with shape [2]")
    problem(evaluate(http, "outputs", a=INPUTS["a"]), "INVALID_ARGUMENT", "lacks 's'")


def test_custom_gradients_loops_and_seeded_draws_come_along(http):
    commands = [
        do("tensor", id="k", value=10),
        do("function", name="rule", params=["x", "g"], expr="k * g"),
        do("function", name="step", params=["x"], expr="x + 1", gradient="rule"),
        do("function", name="go", params=["x"], expr="x[0] < 3"),
        body(
            op("While", ["x"], "z", cond="go", body="step", max_iterations=9),
            op("RandomNormal", [], "noise", shape=[2], seed=1),
            op("Add", ["z", "noise"], "y"),
        ),
    ]
    answer(publish(http, "loop", *commands))
    first, second = (
        answer(http.post("/v1/models/loop/grad", json={"inputs": {"x": [1, 0]}, "wrt": "x"})) for _ in "12"
    )
    assert first == second
    assert first["gradients"] == {"x": [[100, 0], [0, 100]]}


@pytest.mark.parametrize(
    ("commands", "code", "words"),
    [
        ([], "NOT_FOUND", "no function 'f'"),
        ([do("function", name="f", params=["x"], expr="x")], "INVALID_ARGUMENT", "must declare its whole shape"),
        ([formula("x", x=[None])], "INVALID_ARGUMENT", "must declare its whole shape"),
        (
            [
                do("tensor", id="v", value=[0, 0], variable=True),
                body(op("AssignAdd", ["v", "x"]), op("Neg", ["v"], "y")),
            ],
            "INVALID_ARGUMENT",
            "writes the variable 'v'",
        ),
        ([body(op("RandomNormal", [], "y", shape=[2]))], "INVALID_ARGUMENT", "'seed'"),
        (
            [op("CheckNumerics", [{"value": "NaN"}], "k", message="lost"), formula("k * x", x=[])],
            "FAILED_PRECONDITION",
            "lost",
        ),
    ],
)
def test_what_cannot_be_a_model_leaves_the_old_one(http, commands, code, words):
    answer(publish(http, "kept", *NETWORK))
    problem(publish(http, "kept", *commands), code, words)
    assert_is_network(http, "kept")


def test_a_file_is_imported_and_is_also_a_checkpoint(http, caller):
    data = VERSION_1.read_bytes()
    answer(http.put("/v1/models/imported/file", content=data))
    assert_is_network(http, "imported")
    assert http.get("/v1/models/imported/file").content == data
    assert answer(http.put(f"{caller.path}/checkpoint", content=data))["functions"] == ["f"]
    caller.run(do("function", name="g", params=[], expr="1"))
    problem(
        http.put("/v1/models/imported/file", content=caller.get("/checkpoint").content), "INVALID_ARGUMENT", "has 2"
    )
    problem(http.put("/v1/models/-/file", content=data), "INVALID_ARGUMENT", "model name")


def test_a_file_that_was_spoilt_on_its_way_is_refused(http):
    data = VERSION_1.read_bytes()
    for spoilt, words in [
        (b"", "cut short or not safetensors"),
        (gzip.compress(data), "cut short or not safetensors"),
        (b"\xef\xbb\xbf" + data, "cut short or not safetensors"),
        (data.decode("latin-1").encode("utf-16"), "cut short or not safetensors"),
        (data.replace(b"\0", b""), "cut short or not safetensors"),  # by curl -d
        (http.get("/v1/models/none/file").content, "cut short or not safetensors"),  # saved by curl without -f
        (data + b"\r\n", "but 50 follow"),
        (safetensors.numpy.save(safetensors.numpy.load(data)), "this one has 0"),
    ]:
        problem(http.put("/v1/models/spoilt/file", content=spoilt), "INVALID_ARGUMENT", words)
    newer = data.replace(b'"tapewire.version":"1"', b'"tapewire.version":"9"')
    problem(http.put("/v1/models/spoilt/file", content=newer), "FAILED_PRECONDITION", "upgrade")
    problem(http.put("/v1/models/spoilt/file", content=data.replace(b"sin", b"cos")), "DATA_LOSS", "checksum")


def test_a_damaged_upload_is_refused_or_harmless(http):
    data, draws = VERSION_1.read_bytes(), random.Random(0)
    answer(http.put("/v1/models/fuzzed/file", content=data))
    for _ in range(150):
        at = draws.randrange(len(data))
        damaged = data[:at] + draws.choice([b"", draws.randbytes(1) + data[at + 1 :], data[at + 1 :]])
        reply = http.put("/v1/models/fuzzed/file", content=damaged)
        assert reply.is_success or reply.json()["code"] in ("INVALID_ARGUMENT", "DATA_LOSS", "FAILED_PRECONDITION")
        assert_is_network(http, "fuzzed")


def test_models_outlive_a_crash_and_damage_stays_apart(tmp_path):
    with serving("--data-dir", tmp_path) as (url, process), client(url) as http:
        for name in ("good", "gone"):
            answer(publish(http, name, *NETWORK))
        answer(http.delete("/v1/models/gone"))
        (good,) = tmp_path.glob("*/models/*")
        answer(publish(http, "bad", *NETWORK))
        process.kill()
    (bad,) = set(tmp_path.glob("*/models/*")) - {good}
    bad.write_bytes(bad.read_bytes()[:-1] + b"\0")
    with serving("--data-dir", tmp_path) as (url, _), client(url) as http:
        assert [model["name"] for model in answer(http.get("/v1/models"))["models"]] == ["bad", "good"]
        assert_is_network(http, "good")
        for path in ("/v1/models/bad", "/v1/models/bad/file"):
            problem(http.get(path), "DATA_LOSS", "'bad'", "checksum")
        reply = http.post("/umbridge/InputSizes", json={"name": "bad"})
        assert (reply.status_code, reply.json()["error"]["type"]) == (500, "InvalidOutput")
        answer(publish(http, "bad", *NETWORK))
        assert_is_network(http, "bad")


def test_a_served_file_is_shared_and_limits_are_each_keys():
    flags = ["--model", VERSION_1, "--api-key", "one", "--api-key", "two", "--max-models", 1]
    with serving(*flags) as (url, _):
        for key in ("one", "two"):
            with client(url, headers={"authorization": f"Bearer {key}"}) as http:
                assert_is_network(http, "network")
                problem(http.delete("/v1/models/network"), "FAILED_PRECONDITION", "--model")
                problem(publish(http, "network", *NETWORK), "FAILED_PRECONDITION", "--model")
                for _ in range(2):
                    answer(publish(http, key, *NETWORK))
                problem(publish(http, "more", *NETWORK), "RESOURCE_EXHAUSTED", "--max-models")
                assert answer(http.get("/umbridge/Info"))["models"] == ["network", key]


def test_a_bad_file_stops_the_start(tmp_path):
    (path := tmp_path / "cut.safetensors").write_bytes(VERSION_1.read_bytes()[:-3])
    command = [sys.executable, "-m", "tapewire.app", "serve", "--port", "0", "--model", path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr.count("\n")) == (2, 1)
    assert "cut.safetensors" in ended.stderr


@contextlib.asynccontextmanager
async def _embedded(**settings):
    app = create_app(Settings(threads=1, **settings))
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http,
    ):
        yield app, http


async def test_memory_is_counted_and_given_back():
    source = {"context": "default", "function": "f"}
    async with _embedded(memory_limit=8 << 20) as (app, http):
        commands = [op("Fill", [2.0], "k", shape=[1 << 17]), formula("sum(exp(k * x))", x=[])]
        answer(await http.post("/v1/contexts/default/batch", json={"commands": commands}))
        before = app.service.pool.promised
        for name in "abc":
            answer(await http.put(f"/v1/models/{name}", json=source))
        problem(await http.put("/v1/models/d", json=source), "RESOURCE_EXHAUSTED", "--memory-limit")
        for name in "bc":
            answer(await http.delete(f"/v1/models/{name}"))
        # The evaluation is on a kernel thread when its model goes.
        result, deleted = await asyncio.gather(evaluate(http, "a", x=0), http.delete("/v1/models/a"))
        assert (answer(result), answer(deleted)) == ({"outputs": [1 << 17]}, {})
        async with asyncio.timeout(30):
            while app.service.pool.promised != before:
                await asyncio.sleep(0.01)


async def test_stored_models_take_turns_in_a_small_memory(tmp_path):
    commands = [op("Fill", [2.0], "k", shape=[1 << 17]), formula("sum(k * x)", x=[])]
    async with _embedded(data_dir=str(tmp_path)) as (_, http):
        answer(await http.post("/v1/contexts/default/batch", json={"commands": commands}))
        for name in "abcde":
            answer(await http.put(f"/v1/models/{name}", json={"context": "default", "function": "f"}))
    async with _embedded(data_dir=str(tmp_path), memory_limit=3 << 20) as (_, http):
        for name in "abcdeab":
            assert answer(await evaluate(http, name, x=1)) == {"outputs": [1 << 18]}


def test_a_timeout_ends_the_work(http):
    loop = [
        do("function", name=name, params=["x"], expr=expr) for name, expr in (("go", "x[0] > 0"), ("step", "x + 1"))
    ]
    answer(publish(http, "endless", *loop, body(op("While", ["x"], "y", cond="go", body="step", max_iterations=2**53))))
    reply = http.post("/v1/models/endless/evaluate?timeout_s=0.05", json={"inputs": {"x": [1, 1]}})
    problem(reply, "DEADLINE_EXCEEDED")
    assert answer(evaluate(http, "endless", x=[0, 1])) == {"outputs": [[0, 1]]}
    answer(http.delete("/v1/models/endless"))


async def test_the_python_client_publishes(ctx, http):
    w = ctx.variable(WEIGHTS)

    def network(v, s, a):
        hidden = tw.tanh(a @ w) * v
        return hidden * s**2, tw.sum(tw.sin(hidden * s))

    await ctx.publish("traced", network, a=np.zeros((2, 3)), s=1, v=ctx.tensor([0, 0]))
    assert_is_network(http, "traced")
    assert [x["name"] for x in answer(http.get("/v1/models/traced"))["inputs"]] == ["a", "s", "v"]
    await ctx.publish("typed", ctx.formula("k * name", "name", k=3), name=np.zeros(1, "float32"))
    assert answer(evaluate(http, "typed", name=[0.1])) == {"outputs": [[float(np.float32(0.1) * 3)]]}
    with pytest.raises(tw.InvalidArgumentError, match="writes the variable"):
        await ctx.publish("writer", lambda x: (w.assign_add(x), x)[1], x=1)
    await ctx.sync()


async def test_what_replicas_trained_is_published(url, http):
    async with tw.connect(url, replicas=2) as ctx:
        w, shards = ctx.variable([1, 2], mirrored=True), ctx.shard(np.arange(4.0))
        await ctx.publish("mirrored", lambda x: w * x, x=0)
        assert answer(evaluate(http, "mirrored", x=3)) == {"outputs": [[3, 6]]}
        for function in (lambda x: tw.sum(shards), lambda x: tw.ops.Replicate(x)):
            with pytest.raises(tw.InvalidArgumentError, match="a model has no replicas"):
                await ctx.publish("mirrored", function, x=0)
