"""A command is applied exactly once, whatever happens to the connections that carry it."""

import asyncio
import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import msgspec
import numpy as np
import pytest
from support import do, free_port, op

import tapewire.client as tw
from tapewire.wire import frames
from tapewire.wire.leases import LEASED_BYTES


class Relay:
    """Passes bytes between the client and the test's own service, and cuts connections at random."""

    def __init__(self, url, seed):
        self.port = urlsplit(url).port
        self.random = random.Random(seed)
        self.risk = 0.0
        self.cuts = 0
        self.websockets = True

    async def serve(self, reader, writer):
        upstream, to_upstream = await asyncio.open_connection("127.0.0.1", self.port)
        pumps = [asyncio.create_task(self.pump(*ends)) for ends in ((reader, to_upstream), (upstream, writer))]
        try:
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for pump, end in zip(pumps, (writer, to_upstream), strict=True):
                pump.cancel()
                end.close()

    async def pump(self, reader, writer):
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                if not self.websockets and b"upgrade: websocket" in data.lower():
                    return
                if self.random.random() < self.risk:
                    self.cuts += 1
                    writer.write(data[: self.random.choice([0, len(data) // 2, len(data)])])
                    return
                writer.write(data)


@pytest.fixture
async def relay(url):
    relay = Relay(url, seed=0)
    server = await asyncio.start_server(relay.serve, "127.0.0.1", 0)
    relay.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    yield relay
    server.close()


@pytest.mark.parametrize("transport", ["auto", "http"])
async def test_updates_survive_cut_connections_once_each_and_in_order(relay, transport):
    async with tw.connect(relay.url, transport=transport) as ctx:
        counters = [ctx.variable(np.int64(0)) for _ in range(3)]
        relay.risk = 0.06

        async def count(variable):
            expected = 0
            for i in range(400):
                if i >= 40 and relay.cuts > 5:  # a busy machine sends fewer, longer pieces
                    break
                variable.assign((variable * 3 + i) % 1_000_003)
                expected = (expected * 3 + i) % 1_000_003
                assert await variable == expected
                await asyncio.sleep(0.005)

        await asyncio.gather(*map(count, counters))
        relay.risk = 0
    assert relay.cuts > 5


async def test_long_transfers_that_are_cut_start_again_and_apply_once(relay):
    array = np.arange(LEASED_BYTES // 4, dtype=np.int32)
    async with tw.connect(relay.url) as ctx:
        total = ctx.variable(array)
        await ctx.sync()
        relay.risk, count = 0.004, 1
        while relay.cuts < 6:
            total.assign_add(array)
            count += 1
            assert np.array_equal(await total, array * count)
        relay.risk = 0


async def test_http_is_used_where_websockets_do_not_get_through(relay):
    relay.websockets = False
    async with tw.connect(relay.url) as ctx:
        assert (ctx.transport, await (ctx.tensor(2.0) * 3)) == ("http", 6)


async def test_a_frame_that_cannot_be_delivered_fails_the_connection_for_good(relay):
    async with tw.connect(relay.url, retry_s=0.2) as ctx:
        v = ctx.variable(0.0)
        relay.risk = 1
        v.assign_add(1)
        with pytest.raises(tw.NetworkError):
            await v
        relay.risk = 0
        with pytest.raises(tw.NetworkError):
            await v


async def test_a_wrong_address_fails_at_once():
    with pytest.raises(tw.NetworkError, match="no answer from"):
        async with tw.connect(f"http://127.0.0.1:{free_port()}"):
            pass


async def test_a_deleted_context_is_reported(any_ctx):
    await any_ctx._session.http.json("DELETE", any_ctx._session.path)
    with pytest.raises(tw.NotFoundError, match=any_ctx.id):
        await any_ctx.tensor(1.0)


def test_frames_run_once_and_by_sequence_number(caller):
    def send(seq, *commands, ack=0):
        parts = [
            msgspec.json.encode(part) for part in ({"stream": "s", "seq": seq, "ack": ack}, {"commands": commands})
        ]
        return frames.unpack_answer(caller.http.post(f"{caller.path}/stream", content=frames.pack(parts)).content)

    with ThreadPoolExecutor(1) as pool:
        second = [op("AssignAdd", ["v", 1]), do("read", id="v")]
        early = pool.submit(send, 1, *second)
        send(0, do("tensor", id="v", value=10, variable=True))
        assert early.result().results == send(1, *second).results == [11]
    assert send(2, do("read", id="v"), ack=2).results == [11]
    assert send(1, *second).problem["code"] == "FAILED_PRECONDITION"
