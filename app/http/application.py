"""Assembles the FastAPI application: its routers, middleware, exception handlers and lifespan."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Response, WebSocket
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from tapewire.app.http import openapi
from tapewire.app.http.middleware.access import AccessPolicy
from tapewire.app.http.middleware.admission import AdmissionMiddleware
from tapewire.app.http.middleware.idempotency import IdempotencyCache
from tapewire.app.http.responses import problem_response
from tapewire.app.http.routes import (
    commands,
    contexts,
    formulas,
    functions,
    models,
    pages,
    service,
    storage,
    stream,
    tapes,
    tensors,
    umbridge,
)
from tapewire.app.http.routing import ApiRoute
from tapewire.app.http.traffic import Traffic
from tapewire.app.models.catalog import Catalog, open_catalog
from tapewire.app.service import Service, running
from tapewire.app.settings import Settings
from tapewire.wire.errors import (
    NotFoundError,
    ResourceExhaustedError,
    TapewireError,
    UnimplementedError,
    shown,
    suggestion,
)

# Routes are tried in this order, at a few microseconds each, so the busiest come first.
_MODULES = (formulas, commands, functions, stream, tensors, tapes, models, umbridge, contexts, storage, service, pages)
_ALL_ROUTES = [route for module in _MODULES for route in module.router.routes if isinstance(route, ApiRoute)]
# The routes that the OpenAPI document describes.
ROUTES = [route for route in _ALL_ROUTES if route.include_in_schema]

_fallbacks = APIRouter(route_class=ApiRoute, include_in_schema=False)
for _route in _ALL_ROUTES:
    if _route.method == "GET":
        _fallbacks.head(_route.path, openapi_extra=_route.spec)(_route.endpoint)


@_fallbacks.websocket("/{path:path}")
async def _no_socket(websocket: WebSocket) -> None:
    path = websocket.scope["path"]
    raise NotFoundError(f"there is no route {shown(path)}{suggestion(path, [stream.STREAM])}")


class Application(FastAPI):
    """The routes over one `Service`, which its lifespan owns, and the state that all their requests share.

    It lets anyone in, as a cluster's worker needs. `create_app` adds the middleware that admits requests.
    """

    service: Service
    catalog: Catalog

    def __init__(self, settings: Settings) -> None:
        super().__init__(
            title="Tapewire",
            summary="Tensors, eager ops and automatic differentiation as a service.",
            description=openapi.DESCRIPTION,
            version=version("tapewire"),
            openapi_tags=openapi.TAGS,
            generate_unique_id_function=lambda route: route.name,
            default_response_class=Response,
            lifespan=_lifespan,
            docs_url=None,
            redoc_url=None,
            redirect_slashes=False,
            # A trace would hold queries and errors' details, which the logs take care to leave out.
            telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        )
        self.settings = settings
        self.traffic = Traffic()
        self.idempotency: defaultdict[str, IdempotencyCache] = defaultdict(lambda: IdempotencyCache(settings))
        self.exception_handler(TapewireError)(_handle_error)
        self.exception_handler(MemoryError)(_handle_no_memory)
        self.exception_handler(HTTPException)(_handle_no_route)
        # An included router is matched twice, which the busiest routes cannot afford, so they have twins in front.
        self.router.routes[:0] = [
            ApiRoute(route.path, route.endpoint, methods=["POST"], openapi_extra=route.spec, include_in_schema=False)
            for route in ROUTES
            if route.name in ("grad", "function_grad")
        ]
        for router in (*(module.router for module in _MODULES), _fallbacks):
            self.include_router(router)

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            self.openapi_schema = openapi.extended(super().openapi(), ROUTES)
        return self.openapi_schema


def create_app(settings: Settings) -> Application:
    app = Application(settings)
    app.add_middleware(AdmissionMiddleware, settings, AccessPolicy(settings), app.traffic)
    return app


@asynccontextmanager
async def _lifespan(app: Application) -> AsyncIterator[None]:
    async with running(app.settings) as app.service, open_catalog(app.service) as app.catalog:
        yield


async def _handle_no_memory(request: HTTPConnection, _: MemoryError) -> Response:
    return problem_response(request, ResourceExhaustedError("the machine has no memory left for this request."))


async def _handle_error(request: HTTPConnection, error: TapewireError) -> Response:
    # Its frames hold the body, and would do so until the collector found the cycle.
    return problem_response(request, error.with_traceback(None))


async def _handle_no_route(request: HTTPConnection, error: HTTPException) -> Response:
    path, method = request.scope["path"], request.scope["method"]
    if error.status_code == 404:
        hint = suggestion(path, [route.path for route in _ALL_ROUTES if route.spec])
        return problem_response(request, NotFoundError(f"there is no route {shown(path)}{hint}"))
    # FastAPI's own `Allow` has only the methods of the path's first route.
    allowed = ", ".join(route.method for route in _ALL_ROUTES if route.path_regex.match(path)) or "GET"
    refusal = UnimplementedError(f"this path takes {allowed}, and not {shown(method)}.", status=405)
    return problem_response(request, refusal, allow=allowed)
