"""A connection's background tasks put no demands on the program that opens and closes it."""

import asyncio
import subprocess
import sys

import pytest

import tapewire.client as tw


@pytest.fixture(params=["auto", "http", "embedded"])
def connect(request, url):
    if request.param == "embedded":
        return tw.connect
    return lambda **options: tw.connect(url, transport=request.param, **options)


async def test_it_may_be_opened_in_one_task_and_closed_in_another(connect):
    before = asyncio.all_tasks()
    connection = connect()
    ctx = await asyncio.create_task(connection.__aenter__())
    assert await (ctx.tensor(2.0) * 3) == 6
    await asyncio.create_task(connection.__aexit__(None, None, None))
    assert asyncio.all_tasks() <= before


async def test_connections_may_be_closed_in_the_order_that_they_were_opened(connect):
    first, second = connect(), connect()
    await first.__aenter__()
    ctx = await second.__aenter__()
    await first.__aexit__(None, None, None)
    assert await ctx.tensor(1.0) == 1
    await second.__aexit__(None, None, None)


async def test_an_error_leaves_the_block_as_itself(connect):
    with pytest.raises(KeyError):
        async with connect():
            raise KeyError


async def test_it_still_works_after_a_program_has_cancelled_all_other_tasks(url):
    before = asyncio.all_tasks()
    async with tw.connect(url, transport="http") as ctx, asyncio.timeout(10):
        assert await ctx.tensor(1.0) == 1
        for task in asyncio.all_tasks() - before:
            task.cancel()
        assert await ctx.tensor(2.0) == 2


async def test_a_background_failure_reaches_whoever_waits(url, monkeypatch):
    def unreadable(frame):
        raise ValueError("not a frame")

    async with tw.connect(url, transport="http") as ctx, asyncio.timeout(10):
        monkeypatch.setattr("tapewire.wire.frames.unpack_answer", unreadable)
        for _ in range(2):
            with pytest.raises(tw.InternalError, match="not a frame"):
                await ctx.tensor(1.0)


async def test_a_blocking_connection_needs_no_block_and_works_inside_a_loop(url, http):
    first, second = tw.connect_blocking(url), tw.connect_blocking(url)
    first.close()
    assert (tw.ones(2) + second.tensor(1.0)).tolist() == [2, 2]
    second.close()
    second.close()
    assert [http.get(f"/v1/contexts/{ctx.id}").status_code for ctx in (first, second)] == [404, 404]
    with pytest.raises(tw.TapewireError, match="closed"):
        second.tensor(1.0).numpy()


@pytest.mark.slow
def test_connections_left_open_end_with_the_program(url, http):
    program = (
        f"import tapewire.client as tw; a, b = tw.connect_blocking({url!r}), tw.connect_blocking()\n"
        "x = b.tensor([1.0] * 100_000) * 2; print(a.id, x.sum()); y = x + 1"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    name, total = result.stdout.split()
    assert (result.returncode, result.stderr, total) == (0, "", "200000.0")
    assert http.get(f"/v1/contexts/{name}").status_code == 404
