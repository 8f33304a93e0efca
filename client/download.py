"""Reads a reply's body from the socket straight into an array. Through httpx that takes six times as long."""

import asyncio
import contextlib
import re
import ssl

import httpx

_HEAD_BYTES = 64 << 10
_CONNECT_S = 5.0
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+) *\r\n", re.IGNORECASE)
_ENCODING = re.compile(rb"\r\n(content|transfer)-encoding:", re.IGNORECASE)


class _Receiver(asyncio.BufferedProtocol):
    """`ended` gives whether the body was `prefix`, and then exactly what fills `target`."""

    def __init__(self, prefix: bytes, target: memoryview) -> None:
        self.ended: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._prefix, self._target = prefix, target
        self._buffer = self._head = memoryview(bytearray(_HEAD_BYTES))
        self._filled = 0

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._head if self.ended.done() else self._buffer[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self._filled += nbytes
        if self._buffer is self._head and not self.ended.done():
            self._look_for_body()
        if self._filled >= len(self._buffer):
            self._end(self._buffer is self._target)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(False)

    def _look_for_body(self) -> None:
        head, blank_line, body = bytes(self._head[: self._filled]).partition(b"\r\n\r\n")
        if not blank_line:
            return
        length = _LENGTH.search(head + b"\r\n")
        expected = len(self._prefix) + len(self._target)
        if head[9:12] != b"200" or not length or int(length[1]) != expected or _ENCODING.search(head):
            self._end(False)
        elif body.startswith(self._prefix):
            self._buffer, self._filled = self._target, len(body) - len(self._prefix)
            self._target[: self._filled] = body[len(self._prefix) :]
        elif len(body) >= len(self._prefix):
            self._end(False)

    def _end(self, is_whole: bool) -> None:
        if not self.ended.done():
            self.ended.set_result(is_whole)


async def read_into(request: httpx.Request, tls: ssl.SSLContext, prefix: bytes, target: memoryview) -> bool:
    """False if anything is amiss: httpx can then ask again, and say what. `target` is longer than any head."""
    url, receiver = request.url, _Receiver(prefix, target)
    is_secure = url.scheme == "https"
    headers = [(name, value) for name, value in request.headers.raw if name.lower() != b"connection"]
    lines = [b"GET %s HTTP/1.1" % url.raw_path, *map(b": ".join, headers), b"Connection: close", b"", b""]
    with contextlib.suppress(OSError):
        async with asyncio.timeout(_CONNECT_S):
            transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: receiver, url.host, url.port or (443 if is_secure else 80), ssl=tls if is_secure else None
            )
        try:
            transport.write(b"\r\n".join(lines))
            return await receiver.ended
        finally:
            transport.abort()
    return False
