"""What every route of the API has in common: how it is described, and what is checked before its endpoint runs."""

import inspect
import logging
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from fastapi.routing import APIRoute
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tapewire.app.http.requests import NO_QUERY, QueryOptions
from tapewire.app.http.responses import JSON
from tapewire.app.http.schemas import Schema, reference
from tapewire.wire import umbridge
from tapewire.wire.errors import InternalError, TapewireError

_log = logging.getLogger("tapewire")

CONTEXT = "/v1/contexts/{context}"
EPOCH, IDEMPOTENCY_KEY = b"tapewire-epoch", b"idempotency-key"

# Each query parameter's description and schema.
QueryParameters = Mapping[str, tuple[str, Schema]]
COMMON_QUERY: QueryParameters = {
    "timeout_s": ("The longest wait, in seconds.", {"type": "number", "minimum": 0}),
    "encoding": ("How values are written.", {"enum": ["json", "base64"]}),
    "nonfinite": ('`r` writes "Inf" for "Infinity".', {"enum": ["json", "r"]}),
}
_SCOPE: QueryParameters = {
    "scope": ("Keeps this caller's ids, tapes and failures apart. `once` lasts one request.", {"type": "string"})
}
_FILE = {"schema": {"type": "string", "format": "binary"}}


@dataclass
class RouteSpec(dict[str, Any]):
    """A route's `openapi_extra`: what it takes and gives, which FastAPI cannot tell from its signature."""

    # The msgspec types of the JSON reply and body.
    reply: Any = None
    body: Any = None
    # A body that runs; or for a file, the text of one of the first type in `takes`.
    example: Any = None
    # The media types of files that it takes, and gives.
    takes: Sequence[str] = ()
    gives: Sequence[str] = ()
    query: QueryParameters = field(default_factory=dict)
    # It changes nothing, so it may be cancelled and run again whatever its Idempotency-Key.
    pure: bool = False
    # It takes an Idempotency-Key though it is no POST, since a repeat could undo what came between.
    keyed: bool = False

    def __post_init__(self) -> None:
        given = {JSON: {"schema": reference(self.reply.__name__)}} if self.reply else {}
        self["responses"] = {"200": {"description": "Done.", "content": given | dict.fromkeys(self.gives, _FILE)}}
        taken = {JSON: {"schema": reference(self.body.__name__)}} if self.body else {}
        if taken := taken | dict.fromkeys(self.takes, _FILE):
            self["requestBody"] = {"required": True, "content": taken}
            if self.example is None:
                self["requestBody"]["description"] = "For example, the file that `GET` gives at this path."
            else:
                taken[next(iter(taken))] = next(iter(taken.values())) | {"example": self.example}


class ApiRoute(APIRoute):
    """The class of every route. It checks the query, `Tapewire-Epoch` and `Idempotency-Key`, in that order.

    It gives the scope a `query`, a `template` for the metrics, and a `cleanup` that closes once the reply has been
    sent. As dependencies these would cost a small request a tenth of its time, and could not record its reply.
    """

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        super().__init__(path, endpoint, **options)
        (self.method,) = options["methods"]
        self.spec: RouteSpec | None = options.get("openapi_extra")
        self.takes_key = self.method == "POST" or bool(self.spec and self.spec.keyed)
        self.template = umbridge.ROOT + path if path in umbridge.ENDPOINTS else path
        own_query = self.spec.query if self.spec else {}
        self.query = {**(_SCOPE if path.startswith(CONTEXT) else {}), **COMMON_QUERY, **own_query}

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["template"] = self.template
        if self.spec is None or scope["method"] != self.method:
            return await super().handle(scope, receive, send)
        app, headers, query = scope["app"], dict(scope["headers"]), scope["query_string"]
        scope["query"] = QueryOptions(QueryParams(query), self.query) if query else NO_QUERY
        if EPOCH in headers and "context" in scope["path_params"]:
            app.service.tenant(scope["tenant"]).require_epoch(scope["path_params"]["context"], headers[EPOCH])
        async with AsyncExitStack() as scope["cleanup"]:
            if IDEMPOTENCY_KEY in headers and self.takes_key:
                cache, key = app.idempotency[scope["tenant"]], headers[IDEMPOTENCY_KEY]
                await cache.serve(super().handle, Request(scope, receive), send, key, self.spec.pure)
            else:
                await super().handle(scope, receive, send)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        # An endpoint that takes only the request has nothing to be solved, and finding so is a tenth of its time.
        takes_request = list(inspect.signature(self.endpoint).parameters) == ["request"] and not self.dependencies
        handler = self.endpoint if takes_request else super().get_route_handler()

        # A handler for `Exception` would run outside all middleware: its reply would have no id, and not be kept.
        async def reporting_bugs(request: Request) -> Response:
            try:
                return await handler(request)
            except (TapewireError, MemoryError, HTTPException):
                raise
            except Exception as error:
                _log.exception("a request failed unexpectedly")
                raise InternalError(
                    f"the request failed with {type(error).__name__}; this is a bug in Tapewire."
                ) from None

        return reporting_bugs
