"""Whatever a proxy answers, refuses or drops, the client gives the right number or an error, and never hangs."""

import asyncio
import gzip
import json
import random
import socket
import time

import httpx
import numpy as np
import pytest
from mock_proxy import MockProxy, reply

import tapewire.client as tw
from tapewire.client.transport import retries
from tapewire.wire.leases import LEASED_BYTES
from tapewire.wire.proxies import proxy_for

pytestmark = pytest.mark.slow

PROBLEM = "application/problem+json"
BODIES = [
    (b"", "text/html"),
    (b"<html><h1>Sorry</h1></html>", "text/html"),
    (b"\xff\xfe{", PROBLEM),
    (b"[]", PROBLEM),
    (b'{"title": "Sorry", "status": 503}', PROBLEM),
    (b'{"title": "Sorry", "detail": "", "status": 429, "code": "QUOTA", "index": 0, "lost": true}', PROBLEM),
]
# Too large for a frame's answer, and so read by a request of its own.
LARGE = np.arange(600_000.0)


@pytest.fixture
async def proxy(url):
    async with MockProxy(url, "/a/b") as proxy:
        yield proxy


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(retries, "_LEAST_GRACE_S", 0.3)
    monkeypatch.setattr(retries, "_MOST_GRACE_S", 0.3)


async def never(request):
    await asyncio.Event().wait()


def answering(*arguments, **options):
    async def handle(request):
        return reply(*arguments, **options)

    return handle


def endless(ctx):
    return tw.while_loop(lambda x: x > 0, lambda x: x + 1, ctx.tensor(1.0), max_iterations=2**53)


@pytest.mark.parametrize("transport", ["websocket", "http"])
async def test_a_path_prefix_with_or_without_websockets(proxy, transport):
    proxy.passes_websockets = transport == "websocket"
    array = np.arange(LEASED_BYTES // 8)
    async with tw.connect(proxy.url + "/") as ctx:
        assert np.array_equal(await (ctx.tensor(array) + 1), array + 1)
        assert ctx.transport == transport


async def test_runs_of_a_proxys_replies_apply_each_update_once(proxy):
    faults = [reply(status, *body) for status in (200, 408, 429, 500, 502, 503, 504) for body in BODIES]
    chance = random.Random(0)
    chance.shuffle(faults)

    async def handle(request):
        if not faults or (len(proxy.seen) % 3 == 0):
            return await proxy.forward(request)
        if chance.random() < 0.5:
            await proxy.forward(request)
        return faults.pop()

    async with tw.connect(proxy.url, transport="http") as ctx:
        v, count, proxy.handle = ctx.variable(0.0), 0, handle
        while faults:
            v.assign_add(1)
            assert await v == (count := count + 1)


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (200, tw.InternalError),
        (302, tw.InternalError),
        (400, tw.InternalError),
        (401, tw.UnauthenticatedError),
        (403, tw.PermissionDeniedError),
        (429, tw.ResourceExhaustedError),
        (504, tw.UnavailableError),
    ],
)
async def test_a_lasting_refusal_is_an_error_that_names_the_proxy(proxy, status, kind):
    async with tw.connect(proxy.url, transport="http", retry_s=0.05) as ctx, asyncio.timeout(10):
        proxy.handle = answering(status, json.dumps({"title": "Sorry", "status": status}).encode(), PROBLEM)
        with pytest.raises(kind, match=r"proxy.*Sorry") as raised:
            await ctx.tensor(1.0)
        assert (raised.value.status, raised.value.fields["from_proxy"]) == (status, True)
        with pytest.raises(kind, match="proxy"):
            async with tw.connect(proxy.url, retry_s=0.05):
                pass


async def test_a_proxys_retry_after_is_kept_to_within_retry_s(proxy):
    async with tw.connect(proxy.url, transport="http", retry_s=0.2) as ctx, asyncio.timeout(10):
        proxy.handle, before = answering(429, extra="Retry-After: 3600\r\n"), len(proxy.seen)
        with pytest.raises(tw.ResourceExhaustedError):
            await ctx.tensor(1.0)
        assert len(proxy.seen) - before <= 3


async def test_an_earlier_frames_answer_is_not_taken_for_this_ones(proxy):
    answers = []

    async def stale_once(request):
        answers.append(await proxy.forward(request))
        return answers[0] if len(answers) == 2 else answers[-1]

    async with tw.connect(proxy.url, transport="http") as ctx, asyncio.timeout(10):
        proxy.handle = stale_once
        assert [await ctx.tensor(x) for x in (1.0, 2.0)] == [1, 2]


async def test_a_download_that_is_replaced_cut_short_or_compressed(proxy):
    changes = [
        lambda body: reply(200, gzip.compress(body, 0), "application/x-npy", "Content-Encoding: gzip\r\n"),
        lambda body: reply(200, body[:-8], "application/x-npy"),
        lambda body: reply(200, bytes(len(body))),
    ]

    async def handle(request):
        answer = await proxy.forward(request)
        return changes.pop()(answer.partition(b"\r\n\r\n")[2]) if request.method == "GET" else answer

    async with tw.connect(proxy.url) as ctx:
        proxy.handle = handle
        assert np.array_equal(await ctx.tensor(LARGE), LARGE) and not changes


async def test_a_checkpoint_that_arrives_late_is_not_loaded_again(proxy):
    async with tw.connect(proxy.url) as ctx:
        v = ctx.variable(1.0, name="v")
        await ctx.load_checkpoint(await ctx.checkpoint())
        v.assign_add(1)
        assert await v == 2
        await proxy.forward(next(request for request in proxy.seen if request.method == "PUT"))
        assert await v == 2


@pytest.mark.parametrize("fault", ["504", "cut", "silence"])
async def test_long_work_is_waited_for_past_a_proxys_timeout_and_retry_s(proxy, http, impatient, fault):
    async def handle(request):
        try:
            return await asyncio.wait_for(proxy.forward(request), 0.25)
        except TimeoutError:
            return await never(request) if fault == "silence" else reply(504) if fault == "504" else b""

    async with tw.connect(proxy.url, transport="http", retry_s=0.3) as ctx:
        ctx.variable(0.0, name="v")
        x = tw.ops.Identity(endless(ctx))
        await ctx.tensor(0.0)
        proxy.handle = handle
        waits = [asyncio.ensure_future(wait) for wait in (ctx.read(x), ctx.read(x + LARGE[:, None]), ctx.checkpoint())]
        done, _ = await asyncio.wait(waits, timeout=1.3)
        proxy.handle = proxy.forward
        http.post(f"/v1/contexts/{ctx.id}/cancel", json={"all": True})
        outcomes = await asyncio.gather(*waits, return_exceptions=True)
        assert not done, outcomes
        assert [type(outcome) for outcome in outcomes] == [tw.CancelledError, tw.CancelledError, bytes]


async def test_the_time_that_a_proxy_takes_to_time_out_does_not_count(proxy):
    statuses = [504, 408, 504]

    async def hold(request):
        if not statuses:
            return await proxy.forward(request)
        await asyncio.sleep(0.12)
        return reply(statuses.pop())

    async with tw.connect(proxy.url, transport="http", retry_s=0.1) as ctx:
        proxy.handle = hold
        assert await ctx.tensor(1.0) == 1


async def test_a_poll_that_ran_in_place_of_a_lost_request_is_made_again(proxy):
    async def lose_first(request):
        proxy.handle = proxy.forward
        return reply(502)

    async with tw.connect(proxy.url) as ctx, asyncio.timeout(10):
        x, proxy.handle = endless(ctx), lose_first
        publishing = asyncio.ensure_future(ctx.publish("late", lambda y: x * y, y=1.0))
        while len({request.headers["idempotency-key"] for request in proxy.seen if request.method == "PUT"}) < 2:
            await asyncio.sleep(0.02)
        await ctx.cancel()
        with pytest.raises(tw.FailedPreconditionError, match="cancelled"):
            await publishing


async def test_a_silent_socket_is_given_up_but_not_one_that_waits_for_work(proxy, impatient):
    async with tw.connect(proxy.url) as ctx, asyncio.timeout(10):
        v = ctx.variable(0.0)
        with pytest.raises(tw.DeadlineExceededError):
            await ctx.read(endless(ctx), timeout_s=0.7)
        await ctx.cancel()
        assert not [request for request in proxy.seen if request.method == "POST" and "/stream" in request.target]
        proxy.silence()
        v.assign_add(1)
        assert await v == 1


async def test_a_silent_download_starts_again(proxy, impatient):
    async def drop_first(request):
        proxy.handle = proxy.forward
        await never(request)

    async with tw.connect(proxy.url) as ctx, asyncio.timeout(10):
        x = tw.ops.Fill(ctx.tensor(7.0), shape=[LEASED_BYTES // 8])
        proxy.handle = drop_first
        assert (await x == 7).all()


async def test_total_silence_is_an_error_and_timeout_s_holds(proxy, impatient):
    async with tw.connect(proxy.url, retry_s=0.1) as ctx, asyncio.timeout(10):
        proxy.handle, x = never, ctx.tensor(1.0)
        proxy.silence()
        with pytest.raises(tw.DeadlineExceededError):
            await ctx.read(x, timeout_s=0.01)
        with pytest.raises(tw.NetworkError):
            await x


async def test_a_program_that_blocks_its_loop_is_not_taken_for_an_outage(impatient):
    policy, attempts = retries.Retries("the service", retry_s=0.01), []

    async def attempt(poll_s):
        attempts.append(poll_s)
        ticking = asyncio.ensure_future(policy.tick())
        await asyncio.sleep(0)
        if len(attempts) <= 2:
            time.sleep(0.16)
            await ticking
            raise httpx.ReadTimeout("late")
        ticking.cancel()

    await policy.run(attempt)


async def test_an_outage_while_idle_costs_nothing(proxy, monkeypatch):
    monkeypatch.setattr("tapewire.client.connection._HEARTBEAT_S", 0.02)
    async with tw.connect(proxy.url, retry_s=0.01) as ctx:
        proxy.handle, proxy.passes_websockets = answering(502), False
        proxy.cut()
        await asyncio.sleep(0.15)
        assert any(request.target.endswith("/batch") for request in proxy.seen)
        proxy.handle = proxy.forward
        assert await ctx.tensor(1.0) == 1


async def test_a_tensor_over_the_body_limit_goes_by_the_socket(proxy):
    proxy.body_limit = 50_000
    async with tw.connect(proxy.url) as ctx:
        assert await tw.sum(ctx.tensor(LARGE)) == LARGE.sum()


@pytest.mark.parametrize("sockets", ["none", "limited"])
async def test_a_tensor_that_cannot_pass_fails_alone(proxy, sockets):
    proxy.body_limit = proxy.message_limit = 50_000
    proxy.passes_websockets = sockets == "limited"
    async with tw.connect(proxy.url) as ctx, asyncio.timeout(10):
        v, small = ctx.variable(0.0), ctx.tensor([1.0, 2.0])
        await (ctx.tensor(LARGE[:9]) + 1)  # its id is used again, and must not go on naming this
        v.assign_add(1)
        large = ctx.tensor(LARGE)
        v.assign_add(1)
        for wait in (lambda: ctx.read(large), lambda: ctx.read(tw.sum(large)), ctx.sync):
            with pytest.raises(tw.ResourceExhaustedError, match=r"proxy.*413.*client_max_body_size"):
                await wait()
        with pytest.raises(tw.ResourceExhaustedError, match="proxy"):
            await ctx.load_checkpoint(bytes(60_000))
        assert (await (small * v)).tolist() == [2, 4]


@pytest.mark.parametrize("faults", [False, True])
async def test_a_frame_over_the_body_limit_is_split_and_runs_once_in_order(proxy, faults):
    has_run = set()

    async def run_then_refuse(request):
        answer = await proxy.forward(request)
        if b'"AssignAdd"' in request.body and request.body not in has_run:
            has_run.add(request.body)
            return reply(502)
        # Whatever has several commands could be split, and so run twice.
        return reply(413) if request.body in has_run and request.body.count(b'"do":"op"') > 1 else answer

    async with tw.connect(proxy.url, transport="http") as ctx, asyncio.timeout(20):
        proxy.body_limit, proxy.handle = 20_000, run_then_refuse if faults else proxy.forward

        async def count(steps):
            v, expected = ctx.variable(np.int64(0)), 0
            for i in range(steps):
                v.assign(v * 3 % 1_000_003)
                v.assign_add(tw.sum(ctx.tensor(np.full(1000 if i % 20 == 0 else 1, i))))
                expected = expected * 3 % 1_000_003 + i * (1000 if i % 20 == 0 else 1)
            assert await v == expected
            await ctx.sync()

        await asyncio.gather(count(100), count(30))


@pytest.fixture
def environment(monkeypatch):
    """Sets proxy variables. No name can be resolved, so none is dialled by mistake."""
    for name in ("http", "https", "all", "no"):
        monkeypatch.delenv(f"{name}_proxy", raising=False)
        monkeypatch.delenv(f"{name.upper()}_PROXY", raising=False)
    resolve = socket.getaddrinfo

    def loopback_only(host, *rest, **options):
        assert host in ("127.0.0.1", b"127.0.0.1")
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    return monkeypatch.setenv


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "ALL_PROXY"])
async def test_calls_the_socket_and_downloads_all_go_by_the_proxy_but_not_for_loopback(url, environment, variable):
    async with MockProxy(url) as proxy:
        environment(variable, proxy.url.replace("//", "//me:p%40ss@"))
        for address, is_proxied in ((url, False), ("http://service.invalid:81", True)):
            async with tw.connect(address) as ctx:
                assert (await tw.ops.Fill(ctx.tensor(7.0), shape=[LEASED_BYTES // 8]) == 7).all()
                assert (ctx.transport, bool(proxy.seen)) == ("websocket", is_proxied)
    outer = [request for request in proxy.seen if "upgrade" not in request.headers]
    assert {request.headers["proxy-authorization"] for request in outer} == {"Basic bWU6cEBzcw=="}
    assert [request.target for request in outer if request.method == "CONNECT"] == ["service.invalid:81"]
    assert any("/tensors/" in request.target for request in outer)


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        (
            "",
            "localhost LOCALHOST.:1 a.localhost 127.0.0.2 127.1 [::1] [::ffff:127.0.0.1] 0.0.0.0",
            "localhost.invalid",
        ),
        ("a.invalid, .b.invalid,*.c.invalid", "a.invalid x.a.invalid:1 x.b.invalid x.c.invalid", "xa.invalid"),
        ("a.invalid:81,http://b.invalid,https://c.invalid", "a.invalid:81 b.invalid", "a.invalid c.invalid"),
        ("192.0.2.0/25,2001:db8::1", "192.0.2.7:1 [2001:db8::1]", "192.0.2.200 [2001:db8::2]"),
        ("a.invalid,*", "b.invalid 192.0.2.1", ""),
    ],
)
def test_which_hosts_go_by_the_proxy(environment, no_proxy, direct, proxied):
    environment("HTTP_PROXY", "127.0.0.1:1")
    environment("NO_PROXY", no_proxy)
    expected = dict.fromkeys(direct.split()) | dict.fromkeys(proxied.split(), "http://127.0.0.1:1")
    assert {host: proxy_for(f"http://{host}/x") for host in expected} == expected
    assert proxy_for("https://d.invalid") is None


async def test_a_proxy_that_cannot_be_used_is_named(environment):
    environment("ALL_PROXY", "gopher://127.0.0.1:1")
    with pytest.raises(tw.InvalidArgumentError, match="ALL_PROXY"):
        async with tw.connect("http://service.invalid"):
            pass
