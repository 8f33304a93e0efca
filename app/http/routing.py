"""The route table. FastAPI's routes and the OpenAPI document are both made from it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tapewire.app.http.exchange import Exchange

Handler = Callable[[Exchange], Awaitable[None]]

CONTEXT = "/v1/contexts/{context}"

# Each query parameter's description and schema.
QUERY: dict[str, tuple[str, dict[str, Any]]] = {
    "scope": (
        "Keeps this caller's ids, tapes and failures apart. `once` lasts one request.",
        {"type": "string"},
    ),
    "timeout_s": ("The longest wait, in seconds.", {"type": "number", "minimum": 0}),
    "encoding": ("How values are written.", {"enum": ["json", "base64"]}),
    "nonfinite": ('`r` writes "Inf" for "Infinity".', {"enum": ["json", "r"]}),
}
_COMMON_QUERY = tuple(QUERY)


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Handler
    name: str
    summary: str
    # The types of the JSON body and reply, and an example of the body.
    body: Any = None
    reply: Any = None
    example: Any = None
    # Fields of the body's type that the path gives.
    path_fields: Sequence[str] = ()
    # The media types of files that it takes, and gives.
    takes: Sequence[str] = ()
    gives: Sequence[str] = ()
    own_query: Mapping[str, tuple[str, dict[str, Any]]] = field(default_factory=dict)
    # It changes nothing, so it may be cancelled and run again whatever its Idempotency-Key.
    pure: bool = False

    @property
    def query(self) -> dict[str, tuple[str, dict[str, Any]]]:
        common = {name: QUERY[name] for name in _COMMON_QUERY if name != "scope" or self.path.startswith(CONTEXT)}
        return common | dict(self.own_query)


ROUTES: list[Route] = []


def route(method: str, path: str, **fields: Any) -> Callable[[Handler], Handler]:
    """The handler's name and docstring are the operation's."""

    def add(handler: Handler) -> Handler:
        described = {"name": handler.__name__, "summary": handler.__doc__, **fields}
        ROUTES.append(Route(method, path, handler, **described))
        return handler

    return add
