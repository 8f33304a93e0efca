"""Reads a request: its query, its `Accept` header, and its body, which counts against the memory limits."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import TypeVar

import numpy as np
from starlette.requests import Request
from starlette.types import Message

from tapewire.app.http.body_memory import FREE_BYTES, BodyReservation
from tapewire.app.turns import TurnQueue, in_turns
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import CancelledError, InvalidArgumentError, ResourceExhaustedError, shown, suggestion
from tapewire.wire.json.long_bodies import LongBody
from tapewire.wire.json.parsing import parse
from tapewire.wire.leases import LEASED_BYTES

T = TypeVar("T")

_DECODED_AT_ONCE = 128 << 10


class QueryOptions(dict[str, str]):
    """A request's query, with the options that every route takes already checked. `ApiRoute` puts it in the scope."""

    def __init__(self, given: Mapping[str, str], known: Collection[str]) -> None:
        super().__init__(given)
        for name in self:
            if name not in known:
                raise InvalidArgumentError(f"there is no query parameter {shown(name)}{suggestion(name, known)}")
        self.use_base64 = self.choice("encoding", "json", "base64") == "base64"
        self.infinity = "Inf" if self.choice("nonfinite", "json", "r") == "r" else "Infinity"
        try:
            self.timeout_s = float(self["timeout_s"]) if "timeout_s" in self else None
        except ValueError:
            self.timeout_s = math.nan
        if self.timeout_s is not None and not 0 <= self.timeout_s < math.inf:
            raise InvalidArgumentError(f"timeout_s must be a number of seconds, not {shown(self['timeout_s'])}.")

    def choice(self, name: str, *choices: str) -> str:
        """The first choice is the default."""
        value = self.get(name, choices[0]).lower()
        if value not in choices:
            raise InvalidArgumentError(f"?{name}= cannot be {shown(value)}{suggestion(value, choices)}")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        return self.choice(name, str(default).lower(), "true", "false", "1", "0", "") in ("true", "1", "")


NO_QUERY = QueryOptions({}, ())


def media_type_of(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def accepted_type(request: Request, *offered: str) -> str:
    """The one that `Accept` likes best; the first, if it likes none."""
    ranked: list[tuple[str, int, str]] = []
    for item in request.headers.get("accept", "").lower().split(","):
        kind, *options = (part.strip() for part in item.split(";"))
        quality = next((option[2:] for option in options if option.startswith("q=")), "1")
        if kind in offered and quality.strip("0."):
            ranked.append((quality.ljust(5, "0").replace(".", "0"), -len(ranked), kind))
    return max(ranked)[2] if ranked else offered[0]


async def wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def read_json(
    request: Request, kind: type[T], path_fields: Mapping[str, str] | None = None, as_parts: bool = False
) -> tuple[T, Sequence[Array]]:
    """The body as a `kind`; and with `as_parts`, the arrays that its long `tensor` commands now name by `part`."""
    data = await read_body(request)
    if len(data) <= _DECODED_AT_ONCE:
        return parse(bytes(data), kind, path_fields), ()
    reader = LongBody(memoryview(data), _reservation(request).add_decoded, as_parts)
    return await in_turns(lambda: reader.read(kind, path_fields), TurnQueue.DECODING), reader.parts


async def read_file(request: Request) -> memoryview:
    """The body in one writable block, which a tensor can take over with no further copy."""
    data = await read_body(request)
    return memoryview(bytearray(data)) if isinstance(data, bytes) else data


async def read_body(request: Request) -> bytes | memoryview:
    """It is read once, and kept until the scope's `cleanup` closes."""
    scope = request.scope
    if "body" not in scope:
        declared = dict(scope["headers"]).get(b"content-length", b"")
        size, limit = int(declared) if declared.isdigit() else 0, scope["app"].settings.max_body_bytes
        if size > limit:
            raise too_large(limit)
        if size > FREE_BYTES:
            _reservation(request).check(size)
        first = await request.receive()
        is_small = "body" in first and not first.get("more_body") and len(first["body"]) <= min(FREE_BYTES, limit)
        scope["body"] = first["body"] if is_small else await _collect(request, size, first)
        scope["cleanup"].callback(scope.pop, "body")
    body: bytes | memoryview = scope["body"]
    return body


async def _collect(request: Request, size: int, message: Message) -> memoryview:
    reservation, limit, filled = _reservation(request), request.app.settings.max_body_bytes, 0
    # Fresh pages are only taken, and counted, as bytes arrive in them. A body of unknown size grows instead.
    if size >= LEASED_BYTES:
        array, is_resident = request.app.service.pool.lend(size)
    else:
        array, is_resident = np.empty(size, np.uint8), False
    block = array.data if size else bytearray()
    while message["type"] == "http.request":
        chunk = message.get("body", b"")
        end = filled + len(chunk)
        if end > limit:
            raise too_large(limit)
        reservation.grow_to(size if is_resident else end)
        block[filled:end] = chunk
        if not message.get("more_body"):
            reservation.arrived()
            return memoryview(block)[:end]
        filled, message = end, await request.receive()
    raise CancelledError("the caller went away before its body was complete.")


def _reservation(request: Request) -> BodyReservation:
    scope, service = request.scope, request.app.service
    cleanup: AsyncExitStack = scope["cleanup"]
    if "reservation" not in scope:
        name = request.path_params.get("context") if scope.get("charges_context", True) else None
        context = service.tenant(scope["tenant"]).contexts.get(name)
        ledger = context and context.actor.context.ledger
        scope["reservation"] = BodyReservation(request.app.traffic.bodies, service.pool, ledger)
        cleanup.callback(lambda: scope.pop("reservation").close())
    reservation: BodyReservation = scope["reservation"]
    return reservation


def too_large(limit: int) -> ResourceExhaustedError:
    return ResourceExhaustedError(f"the body is larger than --max-body-bytes, which is {limit}.")
