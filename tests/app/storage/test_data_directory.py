"""Named saves and durable contexts. Most tests restart a service in this process, which is quick."""

import asyncio
import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from storage_support import JOB, files, new_job, run, started, until, value
from support import Caller, answer, do, op, problem, serving

from tapewire.app.storage.store import Folder
from tapewire.wire.commands import NewContext
from tapewire.wire.errors import NotFoundError

ENDLESS = [
    do("function", name="always", params=["x"], expr="x > 0"),
    do("function", name="step", params=["x"], expr="x + 1"),
    op("While", [1], "y", cond="always", body="step", max_iterations=10**15),
]


@pytest.mark.parametrize("prefix", ["", "file://", "memory://", "simplecache::memory://", "filecache::"])
async def test_saves_are_listed_restored_and_deleted(tmp_path, prefix):
    async with started(f"{prefix}{tmp_path}") as http:
        await new_job(http, durable=True)
        for name in ("best", "Best", "a" * 128):
            saved = answer(await http.post(f"{JOB}/save", json={"name": name}))
            answer(await run(http, op("AssignAdd", ["w", 1])))
    async with started(f"{prefix}{tmp_path}") as http:
        assert await value(http) == 8
        listed = answer(await http.get("/v1/saves"))["saves"]
        assert [save["name"] for save in listed] == ["Best", "a" * 128, "best"]
        assert listed[1]["bytes"] == saved["bytes"] and listed[1]["saved_at"].endswith("Z")
        assert answer(await http.post("/v1/contexts", json={"id": "c", "restore": "Best"}))["epoch"] == 1
        assert await value(http, context="/v1/contexts/c") == 6
        answer(await http.delete("/v1/saves/Best"))
        problem(await http.delete("/v1/saves/Best"), "NOT_FOUND", "Best")
        problem(await http.post("/v1/contexts", json={"id": "d", "restore": "Best"}), "NOT_FOUND", "Best")
        problem(await http.get("/v1/contexts/d"), "NOT_FOUND")
        problem(await http.post(f"{JOB}/save", json={"name": "../x"}), "INVALID_ARGUMENT")
    assert bool(files(tmp_path)) == ("memory" not in prefix)


def test_without_a_data_directory_the_flag_is_named(http, caller):
    problem(caller.post("/save", name="x"), "FAILED_PRECONDITION", "--data-dir")
    problem(http.post("/v1/contexts", json={"durable": True}), "FAILED_PRECONDITION", "--data-dir")


async def test_a_durable_context_keeps_its_options_counts_restarts_and_can_be_deleted(tmp_path):
    async with started(tmp_path) as http:
        created = await new_job(http, durable=True, ttl_s=0.01, on_error="abort", memory_limit_bytes=100_000)
        assert (created["epoch"], created["durable"], created["ttl_s"]) == (0, True, None)
        answer(await run(http, op("BroadcastTo", [1], "a", shape=[10_000]), op("Identity", ["a"], "b")))
        http.service.tenant().tidy(1e12)
        assert await value(http) == 5
    for epoch in (1, 2):
        async with started(tmp_path) as http:
            assert http.service.ready
            found = answer(await http.get(JOB))
            assert (found["epoch"], found["on_error"], found["memory_limit_bytes"]) == (epoch, "abort", 100_000)
            listed = answer(await http.get("/v1/contexts"))["contexts"]
            assert [(c["id"], c["durable"], c["epoch"]) for c in listed] == [
                ("default", False, 0),
                ("job", True, epoch),
            ]
    async with started(tmp_path) as http:
        await asyncio.gather(run(http, op("AssignAdd", ["w", 1]), do("sync")), http.delete(JOB), http.delete(JOB))
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


async def test_a_sync_is_on_disk_when_it_answers_and_each_crash_is_a_new_epoch(tmp_path):
    async with started(tmp_path / "0") as http:
        await new_job(http, durable=True)
        replies = await asyncio.gather(*(run(http, op("AssignAdd", ["w", 1]), do("sync")) for _ in range(20)))
        assert all(reply.is_success for reply in replies)
        shutil.copytree(tmp_path / "0", tmp_path / "1")
    for epoch in (1, 2):
        async with started(tmp_path / str(epoch)) as http:
            assert (await value(http), answer(await http.get(JOB))["epoch"]) == (25, epoch)
            shutil.copytree(tmp_path / str(epoch), tmp_path / str(epoch + 1))


async def test_a_sync_that_changes_nothing_writes_nothing(tmp_path):
    async with started(tmp_path) as http:
        await new_job(http, durable=True)
        answer(await run(http, do("sync")))
        before = [path.stat().st_ino for path in files(tmp_path)]
        answer(await run(http, do("sync")))
        assert [path.stat().st_ino for path in files(tmp_path)] == before


async def test_damage_is_data_loss_and_stops_nothing_else(tmp_path):
    async with started(tmp_path) as http:
        await new_job(http, durable=True)
        answer(await http.post(f"{JOB}/save", json={"name": "s"}))
    durable, save = files(tmp_path)
    durable.write_bytes(durable.read_bytes()[:-1] + b"x")
    save.write_bytes(save.read_bytes()[:40])
    (save.parent / "0.partial").write_bytes(b"half")
    async with started(tmp_path) as http:
        assert files(tmp_path) == [durable, save]
        problem(await http.get(JOB), "DATA_LOSS", "job")
        problem(await http.post("/v1/contexts", json={"restore": "s"}), "DATA_LOSS", "'s'")
        problem(await http.post("/v1/contexts", json={"id": "job"}), "ALREADY_EXISTS")
        assert answer(await http.get("/v1/contexts"))["contexts"][1]["problem"]["code"] == "DATA_LOSS"
        answer(await http.delete(JOB))
        await new_job(http, durable=True)


async def test_a_full_disk_leaves_the_previous_files_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async with started(tmp_path) as http:
        await new_job(http, durable=True)
        answer(await run(http, do("sync")))
        answer(await http.post(f"{JOB}/save", json={"name": "s"}))
        before = files(tmp_path)
        monkeypatch.setattr(os, "fsync", full)
        problem(await run(http, op("AssignAdd", ["w", 1]), do("sync")), "RESOURCE_EXHAUSTED", "full")
        problem(await http.post(f"{JOB}/save", json={"name": "s"}), "RESOURCE_EXHAUSTED", "full")
        problem(await http.post("/v1/contexts", json={"id": "new", "durable": True}), "RESOURCE_EXHAUSTED")
        problem(await http.get("/v1/contexts/new"), "NOT_FOUND")
        assert await value(http) == 6
    assert http.service.unsaved
    monkeypatch.setattr("tapewire.app.service._REVIVAL_WAIT_S", 0.05)
    async with started(tmp_path) as http:
        await until(lambda: http.service.listed)
        answer(await http.post("/v1/contexts", json={"id": "c", "restore": "s"}))
        assert (await value(http, context="/v1/contexts/c"), files(tmp_path)) == (5, before)
        problem(await http.get(JOB), "UNAVAILABLE")  # its new epoch cannot be stored
        monkeypatch.undo()
        await until(lambda: http.service.ready)
        assert await value(http) == 5


@pytest.mark.parametrize("updates_after_the_loop, expected", [([], 6), ([op("AssignAdd", ["w", "y"])], 5)])
async def test_shutdown_does_not_wait_for_ever_or_save_half_a_batch(tmp_path, updates_after_the_loop, expected):
    async with started(tmp_path, shutdown_timeout_s=0.1) as http:
        await new_job(http, durable=True)
        answer(await run(http, do("sync")))
        answer(await run(http, op("AssignAdd", ["w", 1]), *ENDLESS, *updates_after_the_loop))
    assert bool(http.service.unsaved) == bool(updates_after_the_loop)
    async with started(tmp_path) as http:
        assert await value(http) == expected
        problem(await http.get(f"{JOB}/tensors/y"), "NOT_FOUND" if updates_after_the_loop else "CANCELLED")


async def test_tenants_keep_their_own_saves_and_contexts(tmp_path):
    async with started(tmp_path) as http:
        await new_job(http)
        answer(await http.post(f"{JOB}/save", json={"name": "s"}))
        await http.service.tenant("other").open(NewContext(id="theirs", durable=True))
    async with started(tmp_path) as http:
        problem(await http.get("/v1/contexts/theirs"), "NOT_FOUND")
        assert http.service.tenant("other").find("theirs").epoch == 1
        with pytest.raises(NotFoundError):
            await http.service.tenant("other").open(NewContext(restore="s"))


async def test_a_data_directory_of_version_1_still_opens(tmp_path):
    """The files are never rewritten: they stand for what users have stored."""
    shutil.copytree(Path(__file__).parent / "data" / "version-1", tmp_path / "data")
    async with started(tmp_path / "data") as http:
        answer(await http.post("/v1/contexts", json={"id": "c", "restore": "best"}))
        assert await value(http) == await value(http, context="/v1/contexts/c") == [1, 2]


async def test_contexts_that_are_slow_to_read_answer_503_until_they_are_back(tmp_path, monkeypatch):
    async with started(tmp_path) as http:
        await new_job(http, durable=True)
    go, read = asyncio.Event(), Folder.read

    async def slowly(folder, name):
        await go.wait()
        return await read(folder, name)

    monkeypatch.setattr(Folder, "read", slowly)
    monkeypatch.setattr("tapewire.app.service._REVIVAL_WAIT_S", 0.05)
    async with started(tmp_path) as http:
        problem(await http.get(JOB), "UNAVAILABLE")
        problem(await http.delete(JOB), "UNAVAILABLE")
        assert (await http.get("/readyz")).status_code == 503
        go.set()
        await until(lambda: http.service.ready)
        assert await value(http) == 5


def test_sigterm_finishes_queued_work_and_saves_it_or_exits_with_1(tmp_path):
    with serving("--data-dir", tmp_path) as served, httpx.Client(base_url=served.url, trust_env=False) as http:
        Caller(http, id="job", durable=True).run(
            do("tensor", id="w", value=0, variable=True),
            op("Fill", [1], "a", shape=[600, 600]),
            *[op("MatMul", ["a", "a"], "b"), op("Max", ["b"], "m"), op("AssignAdd", ["w", "m"])] * 10,
        )
    assert served.process.returncode == 0
    with serving("--data-dir", tmp_path) as served:
        assert httpx.get(f"{served.url}{JOB}/tensors/w", trust_env=False).json()["value"] == 6000
        shutil.rmtree(tmp_path / "tenant-")
        (tmp_path / "tenant-").touch()
    assert served.process.returncode == 1


@pytest.mark.slow
def test_kills_during_saves_lose_nothing_acknowledged():
    script = Path(__file__).parents[3] / "scripts" / "kill_saves.py"
    done = subprocess.run([sys.executable, script, "3"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "3 kills" in done.stdout, done.stdout + done.stderr
