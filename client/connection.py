"""Opens and closes connections."""

import asyncio
import atexit
import contextlib
import functools
import ssl
import threading
from collections.abc import AsyncIterator
from typing import Any, Literal, Self, TypedDict, Unpack

import httpx
from anyio.from_thread import BlockingPortal, start_blocking_portal

from tapewire.client.context import Context
from tapewire.client.dispatch.current import as_default
from tapewire.client.dispatch.session import Session
from tapewire.client.transport.channel import Channel
from tapewire.client.transport.http import EPOCH_HEADER, HttpClient
from tapewire.client.transport.refusals import proxy_error
from tapewire.client.transport.websocket import OpenSocket, open_websocket
from tapewire.wire.commands import check_id
from tapewire.wire.errors import AlreadyExistsError, InvalidArgumentError, TapewireError, suggestion
from tapewire.wire.proxies import proxy_for

_HEARTBEAT_S = 45.0
_INTERRUPTED_LEAVE_S = 2.0
_UNREACHED = (TapewireError, httpx.RequestError, OSError)
_CLIENT_OPTIONS = ("context", "api_key", "transport", "tls", "retry_s")


class ConnectOptions(TypedDict, total=False):
    """The keywords of `connect`. Those from `mode` on are options of a new context, as in POST /v1/contexts."""

    context: str
    api_key: str
    transport: Literal["auto", "http"]
    tls: ssl.SSLContext
    retry_s: float
    mode: Literal["async", "sync"]
    on_error: Literal["isolate", "abort"]
    ttl_s: float
    memory_limit_bytes: int
    durable: bool
    restore: str
    replicas: int


@contextlib.asynccontextmanager
async def connect(url: str | None = None, **options: Unpack[ConnectOptions]) -> AsyncIterator[Context]:
    """For `async with`: a new context on the service at `url`, or with no URL on a service inside this process.

    It is deleted at the end of the block, unless it is `durable` or was named by `context`. `transport="http"` uses
    no WebSocket, and `retry_s` says for how long a broken connection or a busy service is tried again.
    """
    async with _connected(url, options, asyncio.current_task(), None) as context:
        with as_default(context._session):
            yield context


class BlockingContext(Context):
    """The `Context` that `connect_blocking` gives. It is open until `close`, the end of a `with` block, or exit."""

    def __init__(self, session: Session, name: str, opened: contextlib.ExitStack) -> None:
        super().__init__(session, name)
        self._opened = opened
        atexit.register(self.close)
        opened.callback(atexit.unregister, self.close)

    def __enter__(self) -> Self:
        self._opened.enter_context(as_default(self._session))
        return self

    def __exit__(self, *exception: Any) -> None:
        self._opened.__exit__(*exception)

    def close(self) -> None:
        """Ends the connection, as the end of its `with` block does. A second call does nothing."""
        self._opened.close()


def connect_blocking(url: str | None = None, **options: Unpack[ConnectOptions]) -> BlockingContext:
    """Like `connect`, for code without `await`. It has its own event loop, so it also works inside another.

    It connects at once, so `with` may be left out, as in a notebook.
    """
    with contextlib.ExitStack() as opened:
        portal = opened.enter_context(start_blocking_portal())
        connecting = _connected(url, options, threading.current_thread(), portal)
        context = opened.enter_context(portal.wrap_async_context_manager(connecting))
        opened.enter_context(as_default(context._session))
        return BlockingContext(context._session, context.id, opened.pop_all())


@contextlib.asynccontextmanager
async def _connected(
    url: str | None, options: ConnectOptions, caller: object, portal: BlockingPortal | None
) -> AsyncIterator[Context]:
    for name in options:
        if name not in (known := ConnectOptions.__annotations__):
            raise InvalidArgumentError(f"connect has no option {name!r}{suggestion(name, known)}")
    if url is None:  # only then is the service's own code loaded
        from tapewire.client.transport.embedded import embedded_service
    retry_s = options.get("retry_s", 30.0)
    async with embedded_service(retry_s) if url is None else _remote_service(url, options, retry_s) as (http, opener):
        limits = await _limits(http)
        info = await _create(http, options)
        if info.get("durable"):  # it may go back to its last sync, where a retry would repeat or skip work
            http.client.headers[EPOCH_HEADER] = str(info["epoch"])
        stays = "context" in options or options.get("durable", False)
        channel = Channel(http, info["id"], None if options.get("transport") == "http" else opener)
        session = Session(channel, limits, None if stays else caller, portal, info.get("replicas") or 0)
        is_interrupted = False
        try:
            if "ttl_s" not in options:
                channel.tasks.start(functools.partial(_keep_alive, session))
            await channel.connect()
            yield Context(session, info["id"])
        except (KeyboardInterrupt, asyncio.CancelledError):
            is_interrupted = True
            raise
        finally:
            try:
                await _leave(session, stays, is_interrupted)
            finally:
                await channel.close()
                if session.outbox is not None:
                    await session.outbox.close()


@contextlib.asynccontextmanager
async def _remote_service(
    url: str, options: ConnectOptions, retry_s: float
) -> AsyncIterator[tuple[HttpClient, OpenSocket]]:
    if not url.startswith(("http://", "https://")):
        raise InvalidArgumentError(f"the URL must start with http:// or https://, but it is {url!r}.")
    headers = {"Authorization": f"Bearer {options['api_key']}"} if options.get("api_key") else {}
    # Loading the default certificates takes longer than all the rest of connecting.
    tls = options.get("tls") or (
        httpx.create_ssl_context() if url.startswith("https") else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    )
    # A read may wait as long as its work takes, and must not keep a later frame from being sent.
    limits = httpx.Limits(max_connections=None)
    try:
        proxy = None if (named := proxy_for(url)) is None else httpx.Proxy(named)
        client = httpx.AsyncClient(
            base_url=url, headers=headers, verify=tls, limits=limits, proxy=proxy, trust_env=False
        )
    except (ValueError, ImportError, httpx.InvalidURL) as error:
        raise InvalidArgumentError(
            f"the URL, or its proxy in HTTP_PROXY, HTTPS_PROXY or ALL_PROXY, cannot be used: {error}"
        ) from None
    async with client:
        http = HttpClient(client, retry_s, tls, proxy)
        yield http, functools.partial(open_websocket, http)


async def _limits(http: HttpClient) -> Any:
    reply = await http.request("GET", "/v1/limits")
    with contextlib.suppress(ValueError):
        if "max_batch_commands" in (limits := reply.json()):
            return limits
    raise proxy_error(reply, reply.content)


async def _create(http: HttpClient, options: ConnectOptions) -> Any:
    body: dict[str, Any] = {name: value for name, value in options.items() if name not in _CLIENT_OPTIONS}
    if "context" in options:
        body["id"] = check_id(options["context"], "context id")
    try:
        return await http.json("POST", "/v1/contexts", body)
    except AlreadyExistsError:
        return await http.json("GET", f"/v1/contexts/{options['context']}")


async def _keep_alive(session: Session) -> None:
    """An open connection keeps its context from expiring. Not by a frame, whose loss would end the connection."""
    while True:
        await asyncio.sleep(_HEARTBEAT_S)
        with contextlib.suppress(*_UNREACHED):
            await session.http.once("POST", f"{session.path}/batch", [b'{"commands":[]}'])


async def _leave(session: Session, stays: bool, is_interrupted: bool) -> None:
    if is_interrupted:  # Ctrl-C must not wait for a service that is busy or gone
        with contextlib.suppress(TapewireError, TimeoutError):
            await asyncio.wait_for(_leave(session, stays, False), _INTERRUPTED_LEAVE_S)
    elif stays:
        await session.release_all()
    else:
        with contextlib.suppress(*_UNREACHED):  # the context then expires by itself
            await session.http.once("DELETE", session.path)
