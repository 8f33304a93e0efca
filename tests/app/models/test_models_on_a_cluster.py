"""Models through several front ends of one Dask cluster."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import umbridge
from model_support import NETWORK, VERSION_1, assert_is_network, evaluate, formula, publish
from support import answer, op, problem, serving

pytestmark = pytest.mark.slow

distributed = pytest.importorskip("distributed")
# Enough requests to reach both workers.
SEVERAL = range(12)


@pytest.fixture(scope="module")
def cluster():
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as started:
        yield started


def client(url, key="one"):
    return httpx.Client(base_url=url, timeout=30, trust_env=False, headers={"authorization": f"Bearer {key}"})


def values(http, name):
    return {answer(evaluate(http, name, x=1))["outputs"][0] for _ in SEVERAL}


def promised(dask):
    return dask.run(
        lambda dask_worker: sum(h.service.pool.promised for h in dask_worker.plugins["tapewire"].hosts.values())
    )


@pytest.mark.parametrize("on_disk", [False, True])
def test_every_front_end_sees_one_set_of_models(cluster, tmp_path, monkeypatch, on_disk):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    flags = ["--scheduler", cluster.scheduler_address, "--api-key", "one", "--api-key", "two", "--max-models", 3]
    flags += ["--memory-limit", 32 << 20, *(["--data-dir", tmp_path / "data"] if on_disk else [])]
    served = shutil.copy(VERSION_1, tmp_path / "shared.v1.safetensors")
    with serving(*flags) as (url, _), client(url) as second, client(url, "two") as stranger:
        assert answer(second.get("/v1/models"))["models"] == []
        with serving(*flags, "--model", served) as (first_url, process), client(first_url) as first:
            (tmp_path / "shared.v1.safetensors").unlink()
            for _ in SEVERAL:
                assert_is_network(stranger, "shared.v1")
            problem(second.delete("/v1/models/shared.v1"), "FAILED_PRECONDITION", "--model")
            for k, (writer, reader) in enumerate([(first, second), (second, first)] * 2):
                answer(publish(writer, "m", formula(f"x + {k}", x=[])))
                assert values(reader, "m") == {1 + k}
            with ThreadPoolExecutor(4) as pool:
                for reply in pool.map(lambda k: publish([first, second][k % 2], "m", formula(f"x*{k}", x=[])), SEVERAL):
                    answer(reply)
            assert len(values(first, "m") | values(second, "m")) == 1
            # Several pieces, on its way to and from the scheduler.
            answer(publish(first, "big", op("Fill", [2.0], "k", shape=[600_000]), formula("sum(k * x)", x=[])))
            process.kill()
        assert values(second, "big") == {1_200_000}
        answer(second.put("/v1/models/copy/file", content=second.get("/v1/models/big/file").content))
        model = umbridge.HTTPModel(url.replace("//", "//key:one@"), "copy")
        assert model.gradient(0, 0, [[5]], [2]) == [2_400_000]
        problem(publish(second, "fourth", *NETWORK), "RESOURCE_EXHAUSTED", "--max-models")
        problem(second.put("/v1/models/m", json={"context": "none", "function": "f"}), "NOT_FOUND", "'none'")
        assert answer(second.get("/umbridge/Info"))["models"] == ["big", "copy", "m", "shared.v1"]
        assert answer(stranger.get("/umbridge/Info"))["models"] == ["shared.v1"]
        problem(stranger.delete("/v1/models/big"), "NOT_FOUND")
        for name in ("big", "copy", "m"):
            answer(second.delete(f"/v1/models/{name}"))
        for _ in SEVERAL:
            problem(evaluate(second, "m", x=1), "NOT_FOUND", "'m'")
        with distributed.Client(cluster) as dask:
            deadline = time.monotonic() + 30
            while max(promised(dask).values()) > 1 << 20:
                assert time.monotonic() < deadline, "a worker still holds a deleted model"
                time.sleep(0.1)
