"""One HTTP request and its reply, straight on ASGI: tensor data never passes through pydantic."""

import asyncio
import math
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from typing import TypeVar
from urllib.parse import parse_qsl

import numpy as np
from starlette.types import Receive, Scope, Send

from tapewire.app.service import Service, Tenant
from tapewire.wire.encoding import JsonWriter
from tapewire.wire.errors import (
    CancelledError,
    InvalidArgumentError,
    ResourceExhaustedError,
    TapewireError,
    shown,
    suggestion,
)
from tapewire.wire.parsing import parse

T = TypeVar("T")
Chunks = Iterable[bytes | memoryview]

JSON = "application/json"
PROBLEM = "application/problem+json"


class Exchange:
    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self.service = service
        self.path: dict[str, str] = scope.get("path_params", {})
        self.query = dict(parse_qsl(scope["query_string"].decode("latin-1"), True)) if scope["query_string"] else {}
        self.replied = False
        self._scope = scope
        self._receive = receive
        self._send = send
        self._use_base64 = False
        self._infinity = "Infinity"
        self.timeout_s: float | None = None

    @property
    def tenant(self) -> Tenant:
        return self.service.tenant(self._scope.get("tenant", ""))

    def check_query(self, known: Collection[str]) -> None:
        for name in self.query:
            if name not in known:
                raise InvalidArgumentError(f"there is no query parameter {shown(name)}{suggestion(name, known)}")
        self._use_base64 = self.choice("encoding", "json", "base64") == "base64"
        self._infinity = "Inf" if self.choice("nonfinite", "json", "r") == "r" else "Infinity"
        if "timeout_s" in self.query:
            try:
                self.timeout_s = float(self.query["timeout_s"])
            except ValueError:
                self.timeout_s = math.nan
            if not 0 <= self.timeout_s < math.inf:
                raise InvalidArgumentError(
                    f"timeout_s must be a number of seconds, not {shown(self.query['timeout_s'])}."
                )

    def choice(self, name: str, *choices: str) -> str:
        """The first choice is the default."""
        value: str = self.query.get(name, choices[0]).lower()
        if value not in choices:
            raise InvalidArgumentError(f"?{name}= cannot be {shown(value)}{suggestion(value, choices)}")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        return self.choice(name, str(default).lower(), "true", "false", "1", "0", "") in ("true", "1", "")

    def header(self, name: bytes) -> str | None:
        for key, value in self._scope["headers"]:
            if key == name:
                return str(value.decode("latin-1"))
        return None

    def accepted_type(self, *offered: str) -> str:
        """The one that `Accept` likes best; the first, if it likes none."""
        ranked: list[tuple[str, int, str]] = []
        for item in (self.header(b"accept") or "").lower().split(","):
            kind, *options = (part.strip() for part in item.split(";"))
            quality = next((option[2:] for option in options if option.startswith("q=")), "1")
            if kind in offered and quality.strip("0."):
                ranked.append((quality.ljust(5, "0").replace(".", "0"), -len(ranked), kind))
        return max(ranked)[2] if ranked else offered[0]

    async def chunks(self) -> AsyncIterator[bytes]:
        received, more = 0, True
        self._check_size(self._declared_size())
        while more:
            message = await self._receive()
            if message["type"] != "http.request":
                raise CancelledError("the caller went away before its body was complete.")
            more = message.get("more_body", False)
            received += len(message.get("body", b""))
            self._check_size(received)
            yield message.get("body", b"")

    async def body(self) -> bytes:
        return b"".join([chunk async for chunk in self.chunks()])

    async def file(self) -> memoryview:
        """The body in one writable block, which a tensor can take over with no further copy."""
        size = self._declared_size()
        self._check_size(size)
        if not size:
            return memoryview(bytearray(await self.body()))
        # Pages are only taken as bytes arrive in them.
        block, filled = np.empty(size, np.uint8).data, 0
        async for chunk in self.chunks():
            block[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        return block[:filled]

    async def json(self, kind: type[T], path_fields: Mapping[str, str] | None = None) -> T:
        return parse(await self.body(), kind, path_fields)

    async def disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def reply(self, content: object, status: int = 200, media_type: str = JSON, **headers: str) -> None:
        encoded = JsonWriter(self._use_base64, self._infinity).encode(content)
        await self.send(encoded, media_type, status, **headers)

    async def refuse(self, error: TapewireError, **headers: str) -> None:
        if error.status in (429, 503):
            headers["retry_after"] = "1"
        await self.reply(error.problem(), error.status, PROBLEM, **headers)

    async def send(self, body: bytes | Chunks, media_type: str, status: int = 200, **headers: str) -> None:
        """Underscores in a header's name stand for hyphens."""
        lines = [(b"content-type", media_type.encode())]
        lines += [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
        if isinstance(body, bytes):
            lines.append((b"content-length", b"%d" % len(body)))
        self.replied = True
        await self._send({"type": "http.response.start", "status": status, "headers": lines})
        if isinstance(body, bytes):
            await self._send({"type": "http.response.body", "body": body})
        else:
            await self._stream(body)

    async def _stream(self, chunks: Chunks) -> None:
        gone = asyncio.ensure_future(self.disconnect())
        try:
            for chunk in chunks:
                # A transport may keep the chunk, and the tensor's buffer is reused once this returns.
                await self._send({"type": "http.response.body", "body": bytes(chunk), "more_body": True})
                await asyncio.sleep(0)
                if gone.done():
                    return
            await self._send({"type": "http.response.body", "body": b""})
        finally:
            gone.cancel()

    def _declared_size(self) -> int:
        declared = self.header(b"content-length")
        return int(declared) if declared and declared.isdecimal() else 0

    def _check_size(self, size: int) -> None:
        limit = self.service.settings.max_body_bytes
        if size > limit:
            raise ResourceExhaustedError(f"the body is larger than --max-body-bytes, which is {limit}.")
