"""Assembles the FastAPI application from the route table."""

import asyncio
import functools
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.routing import Route as PathRoute
from starlette.routing import WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from tapewire.app.http import operation_routes, stream_routes  # noqa: F401
from tapewire.app.http.access import Access
from tapewire.app.http.exchange import Exchange
from tapewire.app.http.gate import Gate, refuse
from tapewire.app.http.idempotency import Replays
from tapewire.app.http.page_routes import PAGE_ROUTES
from tapewire.app.http.routes import ROUTES
from tapewire.app.http.routing import CONTEXT, Route
from tapewire.app.http.traffic import Traffic
from tapewire.app.models.catalog import Catalog, open_catalog
from tapewire.app.service import Service, running
from tapewire.app.settings import Settings
from tapewire.wire import umbridge
from tapewire.wire.errors import (
    CancelledError,
    InternalError,
    NotFoundError,
    ResourceExhaustedError,
    TapewireError,
    UnimplementedError,
    shown,
    suggestion,
)

__all__ = ["ROUTES", "Application", "create_app", "cut_short"]

_log = logging.getLogger("tapewire")
# Paths are tried in order, at a microsecond each.
_BUSIEST = ("/v1/grad", *(f"{CONTEXT}/{end}" for end in ("functions/{name}/grad", "batch", "stream", "ops")))


class Application(FastAPI):
    service: Service
    catalog: Catalog

    def __init__(self, settings: Settings, **options: Any) -> None:
        super().__init__(**options)
        self.settings = settings
        self.traffic = Traffic()
        self.replays: defaultdict[str, Replays] = defaultdict(lambda: Replays(settings))
        self._access = Access(settings)

    # FastAPI's own looks for OpenTelemetry's settings at every request, which is a fifteenth of a small one's work.
    __call__ = Starlette.__call__

    def build_middleware_stack(self) -> ASGIApp:
        """Endpoints answer their own errors, so FastAPI's layers for that would only slow each request and frame."""
        router = self.router
        fixed = {
            r.path: r.app
            for r in router.routes
            if isinstance(r, PathRoute) and isinstance(r.app, _Endpoint) and not r.param_convertors
        }

        def routed(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
            """A path without parameters needs no matching."""
            return (fixed.get(scope["path"], router) if scope["type"] == "http" else router)(scope, receive, send)

        app: ASGIApp = routed
        for kind, args, options in reversed(self.user_middleware):
            app = kind(app, *args, **options)
        return Gate(app, self.settings, self._access, self.traffic)

    def openapi(self) -> dict[str, Any]:
        from tapewire.app.http.openapi import document

        return document()


class _Endpoint:
    """All the methods of one path."""

    def __init__(self, app: Application, routes: Sequence[Route]) -> None:
        self._app = app
        self._path = routes[0].path
        self._by_method = {route.method: (route, set(route.query)) for route in routes}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, method = self._app, scope["method"]
        scope["template"] = self._path
        exchange = Exchange(app.service, app.traffic, scope, receive, send)
        found = self._by_method.get("GET" if method == "HEAD" else method)
        if found is None:
            allowed = ", ".join(self._by_method)
            error = UnimplementedError(f"this path takes {allowed}, and not {shown(method)}.", status=405)
            await exchange.refuse(error, allow=allowed)
            return
        route, known_query = found
        try:
            if exchange.query:
                exchange.check_query(known_query)
            if stream_routes.EPOCH in scope["header_values"] and "context" in exchange.path:
                exchange.tenant.require_epoch(exchange.path["context"], scope["header_values"][stream_routes.EPOCH])
            if method == "POST" and (key := exchange.header(b"idempotency-key")) is not None:
                run = functools.partial(_answer, route, exchange)
                await app.replays[scope["tenant"]].serve(exchange, key, route.pure, run)
            else:
                await route.handler(exchange)
        except Exception as error:
            await _report(exchange, error)
        except asyncio.CancelledError:
            if exchange.replied or not app.traffic.draining:
                raise
            await exchange.refuse(cut_short(app.settings))
        finally:
            exchange.close()


def cut_short(settings: Settings) -> CancelledError:
    """Not 503, which would promise that nothing ran."""
    return CancelledError(
        "the service shut down before the answer was ready, after waiting --shutdown-timeout-s, "
        f"which is {settings.shutdown_timeout_s}; accepted commands stand."
    )


async def _answer(route: Route, exchange: Exchange) -> None:
    try:
        await route.handler(exchange)
    except Exception as error:
        await _report(exchange, error)


async def _report(exchange: Exchange, error: Exception) -> None:
    if exchange.replied:
        raise error
    if isinstance(error, MemoryError):
        error = ResourceExhaustedError("the machine has no memory left for this request.")
    if not isinstance(error, TapewireError):
        _log.error("a request failed unexpectedly", exc_info=error)
        error = InternalError(f"the request failed with {type(error).__name__}; this is a bug in Tapewire.")
    # Its frames hold the body, and would do so until the collector found the cycle.
    await exchange.refuse(error.with_traceback(None))


class _Socket:
    def __init__(self, app: Application) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await stream_routes.serve_socket(self._app.service, self._app.traffic, scope, receive, send)


def create_app(settings: Settings, forwarding: bool = True) -> Application:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with running(settings, forwarding) as app.service, open_catalog(app.service) as app.catalog:
            yield

    async def not_found(scope: Scope, receive: Receive, send: Send) -> None:
        hint = suggestion(scope["path"], by_path if scope["type"] == "http" else [stream_routes.STREAM])
        await refuse(scope, send, NotFoundError(f"there is no route {shown(scope['path'])}{hint}"))

    app = Application(
        settings, title="Tapewire", lifespan=lifespan, docs_url=None, redoc_url=None, redirect_slashes=False
    )
    by_path: dict[str, list[Route]] = {path: [] for path in _BUSIEST}
    for route in ROUTES:
        by_path.setdefault(route.path, []).append(route)
    by_path |= {path: by_path[umbridge.ROOT + path] for path in sorted(umbridge.ENDPOINTS)}
    app.router.routes[:0] = [
        *(PathRoute(path, _Endpoint(app, routes)) for path, routes in by_path.items()),
        WebSocketRoute(stream_routes.STREAM, _Socket(app)),
        *PAGE_ROUTES,
    ]
    app.router.default = not_found
    return app
