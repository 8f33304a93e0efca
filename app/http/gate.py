"""The one middleware: it admits a request or turns it away, and names, counts and logs it."""

import logging
import random
import re
from collections.abc import Awaitable
from time import perf_counter

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tapewire.app.http.access import OPEN_PATHS, Access
from tapewire.app.http.exchange import refusal_at
from tapewire.app.http.logs import REQUEST_ID
from tapewire.app.http.traffic import Traffic, shutting_down
from tapewire.app.settings import Settings
from tapewire.wire.errors import ResourceExhaustedError, TapewireError

Headers = list[tuple[bytes, bytes]]

_log = logging.getLogger("tapewire.requests")
_is_request_id = re.compile(rb"[\w.:=/+-]{1,128}").fullmatch
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"})
# A service that is overloaded or draining must still be able to say so.
_ALWAYS_SERVED = frozenset({"/healthz", "/readyz", "/metrics"})
_CORS = [(b"vary", b"Origin"), (b"access-control-expose-headers", b"Retry-After, X-Request-Id, Idempotency-Replayed")]
_PREFLIGHT = [(b"access-control-allow-methods", b"GET, POST, PUT, DELETE"), (b"access-control-max-age", b"600")]
_LOGGED_PATH_LENGTH = 512


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings, access: Access, traffic: Traffic) -> None:
        self._app = app
        self._settings = settings
        self._access = access
        self._traffic = traffic
        self._random = random.Random()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        started, status = perf_counter(), 0
        headers = scope["header_values"] = dict(scope["headers"])
        request_id = headers.get(b"x-request-id")
        if request_id is None or not _is_request_id(request_id):
            request_id = b"%016x" % self._random.getrandbits(64)
        added = [(b"x-request-id", request_id)]
        held_id = [request_id.decode()]
        token = REQUEST_ID.set(held_id)

        def send_marked(message: Message) -> Awaitable[None]:
            nonlocal status
            if "status" in message:
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), *added]
            return send(message)

        try:
            try:
                is_preflight = self._admit(scope, headers, added)
            except TapewireError as error:
                await refuse(scope, send_marked, error)
                return
            if is_preflight:
                allowed = (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b""))
                await send_marked({"type": "http.response.start", "status": 204, "headers": [*_PREFLIGHT, allowed]})
                await send({"type": "http.response.body"})
            elif scope["type"] == "websocket":
                await self._app(scope, receive, send)  # its frames pass through nothing
                status = 404 if "problem" in scope else 101
            else:
                in_flight, tenant = self._traffic.requests_by_tenant, scope["tenant"]
                in_flight[tenant] += 1
                try:
                    await self._app(scope, receive, send_marked)
                finally:
                    in_flight[tenant] -= 1
        finally:
            self._record(scope, status or 500, perf_counter() - started)
            held_id.clear()
            REQUEST_ID.reset(token)

    def _admit(self, scope: Scope, headers: dict[bytes, bytes], added: Headers) -> bool:
        """Sets the tenant, and tells whether this is a CORS preflight, which comes with no key."""
        access, path, host = self._access, scope["path"], headers.get(b"host")
        access.check_host(host)
        if (origin := headers.get(b"origin")) is not None:
            access.check_origin(origin, host)
            added += [(b"access-control-allow-origin", origin), *_CORS]
            if scope.get("method") == "OPTIONS" and b"access-control-request-method" in headers:
                return True
        tenant = scope["tenant"] = "" if path in OPEN_PATHS else access.tenant(headers.get(b"authorization"), path)
        if path not in _ALWAYS_SERVED:
            if self._traffic.draining:
                raise shutting_down()
            if "surplus" in scope:
                raise too_many_connections(self._settings)
            if self._traffic.requests_by_tenant[tenant] >= (limit := self._settings.max_requests):
                raise ResourceExhaustedError(
                    f"{limit} requests are in flight, which is --max-requests; try again later.", status=429
                )
        return False

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        method = scope.get("method", "GET")
        if status != 101:  # how long a socket stayed open is no latency
            labels = (scope.get("template", "none"), method if method in _METHODS else "other", status)
            self._traffic.tallies[labels].add(seconds)
        if status >= 400 or self._settings.log_requests:
            # No header, query or body is logged, nor a problem's detail: they can hold keys and data.
            fields = {
                "method": method,
                "path": scope["path"][:_LOGGED_PATH_LENGTH],
                "status": status,
                "code": scope.get("problem"),
                "duration_ms": round(seconds * 1000, 3),
                "client": (scope.get("client") or [None])[0],
                "tenant": scope.get("tenant", "")[:8],
            }
            level = logging.ERROR if status == 500 else logging.INFO
            _log.log(level, "request", extra={"fields": {name: value for name, value in fields.items() if value}})


def too_many_connections(settings: Settings) -> ResourceExhaustedError:
    return ResourceExhaustedError(
        f"{settings.max_connections} connections are open, which is --max-connections; try again later.", status=429
    )


def problem_reply(error: TapewireError, path: str = "") -> tuple[Headers, bytes]:
    content, media_type = refusal_at(path, error)
    body = msgspec.json.encode(content)
    headers = [(b"content-type", media_type.encode()), (b"content-length", b"%d" % len(body))]
    if error.status in (429, 503):
        headers.append((b"retry-after", b"1"))
    if error.status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    return headers, body


async def refuse(scope: Scope, send: Send, error: TapewireError, *extra: tuple[bytes, bytes]) -> None:
    scope["problem"] = error.code
    headers, body = problem_reply(error, scope["path"])
    kind = "http.response" if scope["type"] == "http" else "websocket.http.response"
    await send({"type": f"{kind}.start", "status": error.status, "headers": [*headers, *extra]})
    await send({"type": f"{kind}.body", "body": body})
