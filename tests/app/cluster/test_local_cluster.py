"""`--workers`: training goes on through kills, and stopping leaves nothing behind."""

import contextlib
import os
import shutil
from pathlib import Path

import distributed
import numpy as np
import psutil
import pytest
from cluster_support import holdings, log_of, until_served
from service_support import client, eventually
from support import Caller, answer, do, op, problem, serving

import tapewire.client as tw

pytestmark = pytest.mark.slow

STEPS, SYNC_EVERY = 60, 10


@contextlib.contextmanager
def local_cluster(folder, workers):
    # Runs are compared bit for bit, and native code, which rounds differently, takes over at no fixed step.
    flags = ("--workers", workers, "--data-dir", folder / "data", "--compile", "never")
    with (folder / "log").open("w") as log, serving(*flags, stderr=log) as served:
        yield served


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def listening(process):
    return [c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN]


def front_ends(served):
    port = int(served.url.rpartition(":")[2])
    children = filter(is_running, psutil.Process(served.process.pid).children())
    return [child for child in children if any(address.port == port for address in listening(child))]


def train(url, mishaps):
    """Noisy gradient descent, which resumes as docs/scaling.md says. Gives the weights, and where it (re)started."""
    data = np.random.default_rng(0).normal(size=(STEPS, 16, 5))
    with tw.connect_blocking(url, context="job") as ctx:
        ctx.variable(np.zeros(4), name="w")
        ctx.variable(0, name="step")
        ctx.sync()
    starts = []
    while True:
        with contextlib.suppress(tw.FailedPreconditionError), tw.connect_blocking(url, context="job") as ctx:
            w, step = ctx.find("w"), ctx.find("step")
            starts.append(int(step))
            for i in range(starts[-1], STEPS):
                with ctx.tape() as tape:
                    loss = tw.mean((tw.tanh(data[i, :, :4] @ w) - data[i, :, 4]) ** 2)
                w.assign_sub(0.1 * tape.gradient(loss, w))
                step.assign_add(1)
                mishaps.pop(i, lambda: None)()
                float(loss)
                if (i + 1) % SYNC_EVERY == 0:
                    ctx.sync()
            return w.numpy(), starts


def reference_weights():
    w = np.zeros(4)
    for batch in np.random.default_rng(0).normal(size=(STEPS, 16, 5)):
        x, y = batch[:, :4], batch[:, 4]
        out = np.tanh(x @ w)
        w -= 0.1 * x.T @ (2 * (out - y) * (1 - out**2)) / len(y)
    return w


def test_training_through_kills_and_then_a_restart(tmp_path):
    with local_cluster(tmp_path, 2) as served, client(served.url) as http:
        supervisor = psutil.Process(served.process.pid)
        assert {a.ip for p in [supervisor, *supervisor.children(True)] for a in listening(p)} == {"127.0.0.1"}
        eventually(lambda: len(front_ends(served)) == 2)

        Caller(http, id="job", durable=True)
        undisturbed, starts = train(served.url, {})
        np.testing.assert_allclose(undisturbed, reference_weights(), rtol=1e-12)
        assert starts == [0]
        answer(http.delete("/v1/contexts/job"))

        def kill_front_ends():
            for process in front_ends(served):
                process.kill()

        def kill_worker():
            with distributed.Client(log_of(tmp_path / "log")[0]["scheduler"], set_as_default=False) as dask:
                psutil.Process(holdings(dask)["job"]).kill()

        Caller(http, id="job", durable=True)
        disturbed, starts = train(served.url, {14: kill_front_ends, 37: kill_worker})
        np.testing.assert_array_equal(disturbed, undisturbed)
        assert starts == [0, 30]

        with client(served.url) as fresh:
            unsynced = [op("AssignAdd", ["step", 5]), do("read", id="step")]
            answer(fresh.post("/v1/contexts/job/batch", json={"commands": unsynced}))
        children = supervisor.children(True)
        served.process.terminate()
        assert served.process.wait(60) == 0
        eventually(lambda: not any(map(is_running, children)))

    with local_cluster(tmp_path, 1) as served, client(served.url) as http:
        assert answer(http.get("/v1/contexts/job/tensors/step"))["value"] == STEPS + 5
        assert answer(http.get("/v1/contexts/job"))["epoch"] == 2
        children = psutil.Process(served.process.pid).children(True)
        served.process.kill()
        eventually(lambda: not any(map(is_running, children)))


def test_a_cluster_waits_out_a_fault_of_the_disk_and_exits_with_1_if_it_cannot_save(tmp_path):
    contexts, aside = tmp_path / "data" / "tenant-" / "contexts", tmp_path / "aside"
    shutil.copytree(Path(__file__).parents[1] / "storage" / "data" / "version-1", tmp_path / "data")
    (contexts / "njxwe.epoch").mkdir()  # which cannot be read
    with local_cluster(tmp_path, 1) as served, client(served.url) as http:
        problem(http.get("/v1/contexts/job"), "UNAVAILABLE", "epoch")
        eventually(lambda: http.get("/readyz").status_code == 503)
        (contexts / "njxwe.epoch").rmdir()
        answer(until_served(lambda: http.get("/readyz")))
        assert answer(http.get("/v1/contexts/job/tensors/w"))["value"] == [1, 2]
        contexts.rename(aside)
        contexts.touch()
    assert served.process.returncode == 1


def test_without_a_flag_nothing_imports_dask(tmp_path):
    with (tmp_path / "imports").open("w") as imports:
        environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
        with serving("--data-dir", tmp_path, stderr=imports, env=environment) as served, client(served.url) as http:
            Caller(http, durable=True).run(op("Exp", [1], "x"), do("sync"))
            assert http.get("/metrics").is_success
    modules = {line.rpartition("|")[2].strip() for line in (tmp_path / "imports").read_text().splitlines()}
    assert "tapewire.app.service" in modules
    assert not modules & {"dask", "distributed", "tornado", "tapewire.app.cluster"}
