"""Runs many callers at once against a service that it starts on loopback, some of them badly behaved.

    python scripts/soak.py [--clients 200] [--seconds 600]

Every answer is checked against NumPy. It fails on a wrong answer, a hang, an error in the service's log,
memory left behind, or an RSS that is not flat. RSS is read from /metrics, which has it on Linux.
"""

import argparse
import asyncio
import contextlib
import io
import json
import secrets
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

import httptools
import msgspec
import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from websockets.asyncio.client import connect

from tapewire.wire import frames

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import do, op, serving

KEYS = [secrets.token_hex(16) for _ in range(4)]
STALL_S, HANG_S = 3, 60
# Short lives, so that whatever expires has reached its steady size early in the run.
FLAGS = ["--stall-timeout-s", STALL_S, "--idempotency-ttl-s", 30, "--scope-ttl-s", 10]
BAD_BODIES = [b"{", b"\xff\xfe\x00", b"[" * 5000, b'{"op":"Exp","inputs":[[1,[2]]]}', b'{"op":"Exp","inputs":[null]}']
BAD_BODIES += [b'{"op":"Nope"}', b'{"op":"Fill","inputs":[1],"attrs":{"shape":[1000000,1000000]}}', b"7" * 200_000]


def same(found, wanted):
    np.testing.assert_allclose(np.array(found, float), wanted, rtol=1e-9, atol=1e-12, strict=True)


class Line:
    """One HTTP connection, bare enough to be misused, and cheap enough to leave the CPU to the service."""

    def __init__(self, port, key):
        self.port, self.key, self.writer = port, key, None

    async def send(self, method, path, body=b"", cut=None, **headers):
        if self.writer is None or self.reader.at_eof():
            self.reader, self.writer = await asyncio.open_connection("127.0.0.1", self.port)
        body = body if isinstance(body, bytes) else msgspec.json.encode(body)
        headers = {"host": "localhost", "authorization": f"Bearer {self.key}", "content-length": len(body)} | headers
        lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
        self.writer.write((f"{method} {path} HTTP/1.1\r\n{lines}\r\n".encode() + body)[:cut])
        await self.writer.drain()

    async def call(self, *request, **headers):
        await self.send(*request, **headers)
        self.chunks, self.complete, parser = [], False, httptools.HttpResponseParser(self)
        while not self.complete:
            data = await self.reader.read(1 << 18)
            assert data, "the service closed a connection in good use"
            parser.feed_data(data)
        return parser.get_status_code(), b"".join(self.chunks)

    async def ok(self, *request, decode=json.loads, **headers):
        status, body = await self.call(*request, **headers)
        assert status == 200, body
        return decode(body)

    def on_body(self, chunk):
        self.chunks.append(chunk)

    def on_message_complete(self):
        self.complete = True

    def drop(self):
        if self.writer is not None:
            self.writer.transport.abort()
        self.writer = None


class Client:
    """It has a context with a counter, which it also keeps itself: any lost or doubled update shows."""

    def __init__(self, port, number):
        self.line, self.random = Line(port, KEYS[number % len(KEYS)]), np.random.default_rng(number)
        # Clients with different keys use the same ids.
        self.id = f"c{number // len(KEYS)}"
        self.path, self.socket = f"/v1/contexts/{self.id}", None

    async def begin(self):
        await self.line.ok("POST", "/v1/contexts", {"id": self.id})
        await self.batch(do("tensor", id="count", value=0, variable=True))
        self.count = self.seq = 0

    async def end(self):
        await self.close_socket()
        await self.line.ok("DELETE", self.path)

    async def batch(self, *commands, **headers):
        return (await self.line.ok("POST", f"{self.path}/batch", {"commands": commands}, **headers))["results"]

    async def open_socket(self):
        url, key = f"ws://127.0.0.1:{self.line.port}{self.path}/stream", {"authorization": f"Bearer {self.line.key}"}
        self.socket = self.socket or await connect(url, additional_headers=key, proxy=None, open_timeout=None)
        return self.socket

    async def close_socket(self):
        if self.socket is not None:
            self.socket.transport.abort()
        self.socket = None

    def increment(self):
        step = int(self.random.integers(1, 1000))
        self.count += step
        return [op("AssignAdd", ["count", step]), do("read", id="count")]

    def next_frame(self):
        x = self.random.normal(size=self.random.choice([4, 20_000]))
        listed = [do("tensor", id="f", part=0, dtype="float64", shape=x.shape), op("Square", ["f"], "f")]
        envelope = frames.Envelope(stream="soak", seq=self.seq, ack=self.seq)
        texts = [envelope, {"commands": [*listed, do("read", id="f"), *self.increment()]}]
        self.seq += 1
        return frames.pack([*map(msgspec.json.encode, texts), x.tobytes()]), x * x

    def check_frame(self, answer, squares):
        answer = frames.unpack_answer(answer)
        assert (answer.seq, answer.problem) == (self.seq - 1, None), answer
        same(answer.results[0], squares)
        assert answer.results[1] == self.count

    async def formula(self):
        x, a = self.random.normal(size=self.random.integers(1, 6)), int(self.random.integers(1, 2000))
        found = await self.line.ok(
            "POST", "/v1/grad", {"expr": f"sum({a}*sin(x))", "inputs": {"x": x.tolist()}, "wrt": "x"}
        )
        same(found["value"], (a * np.sin(x)).sum())
        same(found["gradients"]["x"], a * np.cos(x))

    async def tape_in_a_scope(self):
        x, w = self.random.normal(size=(2, 3, 3))
        forward = [do("tensor", id="w", value=w.tolist()), do("tape", id="t", watch=["w"])]
        forward += [op("MatMul", [x.tolist(), "w"], "y"), op("Tanh", ["y"], "y")]
        listed = [*forward, do("gradient", tape="t", targets=["y"], sources=["w"], fetch=True)]
        found = await self.line.ok(
            "POST", f"{self.path}/batch?scope=s{self.random.integers(1e9)}", {"commands": listed}
        )
        same(found["results"][-1]["gradients"][0]["value"], x.T @ np.cosh(x @ w) ** -2)

    async def file_and_long_json(self):
        x, file = self.random.normal(size=20_000), io.BytesIO()
        np.save(file, x)
        await self.line.ok("PUT", f"{self.path}/tensors/a", file.getvalue(), content_type="application/x-npy")
        await self.line.ok("POST", f"{self.path}/tensors", {"id": "b", "value": x[::-1].tolist()})
        found = await self.batch(op("Sub", ["a", "b"], "a", release="b"), do("read", id="a"))
        same(found[1]["value"], x - x[::-1])

    async def retry_after_a_disconnect(self):
        listed, key = self.increment(), secrets.token_hex(8)
        await self.line.send("POST", f"{self.path}/batch", {"commands": listed}, idempotency_key=key)
        await asyncio.sleep(self.random.choice([0, 0.01]))
        self.line.drop()
        assert (await self.batch(*listed, idempotency_key=key))[1]["value"] == self.count

    async def frame_on_a_socket(self):
        frame, squares = self.next_frame()
        await (await self.open_socket()).send(frame)
        self.check_frame(await self.socket.recv(), squares)

    async def frame_resent_by_post(self):
        frame, squares = self.next_frame()
        await (await self.open_socket()).send(frame)
        await self.close_socket()
        self.check_frame(await self.line.ok("POST", f"{self.path}/stream", frame, decode=bytes), squares)

    async def bad_input(self):
        status, body = await self.line.call(
            "POST", f"{self.path}/ops", BAD_BODIES[self.random.integers(len(BAD_BODIES))]
        )
        assert status in (400, 404, 413) and json.loads(body)["status"] == status, body
        assert (await self.line.call("GET", self.path, authorization="Bearer wrong"))[0] == 401
        await (await self.open_socket()).send(self.random.bytes(40))
        assert frames.unpack_answer(await self.socket.recv()).problem["code"] == "INVALID_ARGUMENT"

    async def stalled_sender(self):
        await self.line.send("PUT", f"{self.path}/tensors/a", bytes(300_000), cut=self.random.choice([20, 200_000]))
        with contextlib.suppress(ConnectionError):
            assert await self.line.reader.read() == b""
        self.line.drop()

    async def abandoned_read(self):
        await self.batch(op("BroadcastTo", [0.1], "wide", shape=[1_500_000]))
        await self.line.send("GET", f"{self.path}/tensors/wide", accept="application/x-npy")
        await self.line.reader.readexactly(100)
        await asyncio.sleep(self.random.choice([0, STALL_S + 1], p=[0.9, 0.1]))
        self.line.drop()
        await self.batch(do("release", id="wide"))

    async def new_context(self):
        assert (await self.batch(do("read", id="count")))[0]["value"] == self.count
        await self.end()
        await self.begin()


WEIGHTS = {"formula": 25, "tape_in_a_scope": 20, "frame_on_a_socket": 25, "retry_after_a_disconnect": 8, "bad_input": 8}
WEIGHTS |= {
    "frame_resent_by_post": 5,
    "file_and_long_json": 4,
    "new_context": 2,
    "stalled_sender": 2,
    "abandoned_read": 1,
}


async def run_client(client, end, pause_s, done):
    shares = np.array([*WEIGHTS.values()]) / sum(WEIGHTS.values())
    await asyncio.wait_for(client.begin(), HANG_S)
    while time.monotonic() < end:
        await asyncio.sleep(client.random.uniform(0, 2 * pause_s))
        action = str(client.random.choice([*WEIGHTS], p=shares))
        try:
            await asyncio.wait_for(getattr(client, action)(), HANG_S)
        except TimeoutError:
            raise AssertionError(f"{action} hung for {HANG_S} s") from None
        done[action] += 1
    await asyncio.wait_for(client.end(), HANG_S)
    client.line.drop()


async def figures(line):
    text = await asyncio.wait_for(line.ok("GET", "/metrics", decode=bytes.decode), HANG_S)
    found = Counter()
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            found[sample.name.removeprefix("tapewire_")] += sample.value
    return found


async def soak(port, arguments):
    start, done, rss, line = time.monotonic(), Counter(), [], Line(port, KEYS[0])
    end = start + arguments.seconds
    async with asyncio.TaskGroup() as group:
        for number in range(arguments.clients):
            group.create_task(run_client(Client(port, number), end, arguments.pause, done))
        for tick in range(1, 101):
            await asyncio.sleep(start + arguments.seconds * tick / 100 - time.monotonic())
            rss.append((await figures(line))["process_resident_memory_bytes"] / 2**20)
            if tick % 10 == 0:
                print(
                    f"{time.monotonic() - start:5.0f} s {done.total():8} actions  RSS {np.median(rss[-10:]):.0f} MiB",
                    flush=True,
                )
    await asyncio.sleep(1)
    last = await figures(line)
    print(", ".join(f"{name} {count}" for name, count in done.most_common()))
    print(", ".join(f"{name} {last[f'{name}_total']:.0f}" for name in ("requests", "frames", "stalls")))
    left = {name: last[name] for name in ("contexts", "queued_ops", "memory_promised_bytes", "memory_live_bytes")}
    assert not any(left.values()) and last["requests_in_flight"] == 1, f"left behind: {left}"
    # The first third is for caches and pools to fill.
    early, late = np.median(rss[33:55]), np.median(rss[78:])
    print(f"RSS {early:.0f} MiB after warming up, {late:.0f} MiB at the end, {max(rss):.0f} MiB at most")
    assert early > 0, "/metrics has no RSS on this system"
    assert late <= 1.1 * early, "RSS is not flat: it grew by more than a tenth"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--pause", type=float, default=1.5, help="a client's mean rest between actions (default: 1.5)")
    arguments = parser.parse_args()
    failed = False
    with tempfile.TemporaryFile("w+") as log:
        with serving(*FLAGS, *(f"--api-key={key}" for key in KEYS), stderr=log) as (url, process):
            try:
                asyncio.run(soak(urlsplit(url).port, arguments))
            except Exception:
                traceback.print_exc()
                failed = True
        log.seek(0)
        errors = [line for line in log if '"level": "info"' not in line]
    print(*errors[:10], sep="", end="")
    if failed or errors or process.returncode:
        sys.exit(f"FAILED, with {len(errors)} errors in the log and the exit status {process.returncode}")
    print("passed: no wrong answer, no hang, flat RSS")


if __name__ == "__main__":
    main()
