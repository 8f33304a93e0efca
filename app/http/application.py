"""Assembles the FastAPI application from the route table."""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from starlette.routing import Route as PathRoute
from starlette.routing import WebSocketRoute
from starlette.types import Receive, Scope, Send

from tapewire.app.http import stream_routes
from tapewire.app.http.exchange import Exchange
from tapewire.app.http.routes import ROUTES
from tapewire.app.http.routing import Route
from tapewire.app.service import Service, running
from tapewire.app.settings import Settings
from tapewire.wire.errors import (
    InternalError,
    NotFoundError,
    TapewireError,
    UnimplementedError,
    shown,
    suggestion,
)

_log = logging.getLogger("tapewire")


class Application(FastAPI):
    service: Service

    def openapi(self) -> dict[str, Any]:
        from tapewire.app.http.openapi import document

        return document()


class _Endpoint:
    """All the methods of one path."""

    def __init__(self, app: Application, routes: Sequence[Route]) -> None:
        self._app = app
        self._by_method = {route.method: (route.handler, set(route.query)) for route in routes}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._app.service, scope, receive, send)
        found = self._by_method.get("GET" if scope["method"] == "HEAD" else scope["method"])
        if found is None:
            allowed = ", ".join(self._by_method)
            error = UnimplementedError(f"this path takes {allowed}, and not {shown(scope['method'])}.", status=405)
            await exchange.refuse(error, allow=allowed)
            return
        handler, known_query = found
        try:
            if exchange.query:
                exchange.check_query(known_query)
            await handler(exchange)
        except Exception as error:
            if exchange.replied:
                raise
            if not isinstance(error, TapewireError):
                _log.exception("a request failed unexpectedly")
                error = InternalError(f"the request failed with {type(error).__name__}; this is a bug in Tapewire.")
            await exchange.refuse(error)


class _Socket:
    def __init__(self, app: Application) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await stream_routes.serve_socket(self._app.service, scope, receive, send)


def create_app(settings: Settings, forwarding: bool = True) -> Application:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with running(settings, forwarding) as app.service:
            yield

    async def not_found(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close", "code": 1008})
            return
        hint = suggestion(scope["path"], by_path)
        await Exchange(app.service, scope, receive, send).refuse(
            NotFoundError(f"there is no route {shown(scope['path'])}{hint}")
        )

    app = Application(title="Tapewire", lifespan=lifespan, redoc_url=None, redirect_slashes=False)
    by_path: dict[str, list[Route]] = {}
    for route in ROUTES:
        by_path.setdefault(route.path, []).append(route)
    # Paths are tried in order, and the table starts with the ones called most.
    app.router.routes[:0] = [
        *(PathRoute(path, _Endpoint(app, routes)) for path, routes in by_path.items()),
        WebSocketRoute(stream_routes.STREAM, _Socket(app)),
    ]
    app.router.default = not_found
    return app
