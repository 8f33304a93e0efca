"""Plain HTTP calls, retried wherever that is safe."""

import math
import secrets
import ssl
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import httpx
import msgspec

from tapewire.client.transport.download import DownloadMemory, read_into
from tapewire.client.transport.refusals import RefusedUploads, error_of, proxy_error, shown
from tapewire.client.transport.retries import SHORTEST_POLL_S, Retries, StillWorking
from tapewire.executor.ops.spec import Spec
from tapewire.wire import npy
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import DeadlineExceededError, FailedPreconditionError
from tapewire.wire.frames import Bytes
from tapewire.wire.leases import LEASED_BYTES, reuse_chunk_memory

EPOCH_HEADER = "Tapewire-Epoch"
_CHUNK_BYTES = 1 << 20
_CHECKPOINT = "application/octet-stream"
_json_objects = msgspec.json.Decoder(dict[str, msgspec.Raw])


class HttpClient:
    """A connection's httpx client, with its retries. It raises the service's problems as Tapewire's errors.

    `proxy` is the forward proxy that `client` was given, for the WebSocket to use too.
    """

    def __init__(
        self,
        client: httpx.AsyncClient,
        retry_s: float,
        tls: ssl.SSLContext | None = None,
        proxy: httpx.Proxy | None = None,
    ) -> None:
        reuse_chunk_memory()
        self.client, self.tls, self.proxy = client, tls, proxy
        self.download_memory = DownloadMemory()
        self.refused_uploads = RefusedUploads()
        route = "" if proxy is None else f" through the proxy {shown(proxy.url)}"
        self.retries = Retries(shown(client.base_url) + route, retry_s)

    async def request(
        self,
        method: str,
        path: str,
        content: bytes = b"",
        params: Mapping[str, Any] | None = None,
        media_type: str = "",
    ) -> httpx.Response:
        """A reply that holds a JSON object or a checkpoint."""
        headers = {} if method == "GET" else {"Idempotency-Key": secrets.token_hex(16)}
        headers |= {"Content-Type": media_type} if media_type else {}

        async def attempt(poll_s: float | None) -> httpx.Response:
            try:
                reply = await self.once(method, path, [content], poll_s, headers, params)
            except StillWorking as poll:
                if not poll.replayed:
                    raise
                # The first attempt never arrived, so a poll ran in its place, and gave up before it changed anything.
                headers["Idempotency-Key"] = secrets.token_hex(16)
                reply = await self.once(method, path, [content], None, headers, params)
            if not (reply.content and reply.headers.get("content-type") == _CHECKPOINT):
                try:
                    _json_objects.decode(reply.content)
                except (msgspec.DecodeError, UnicodeDecodeError):
                    raise proxy_error(reply, reply.content) from None
            return reply

        # Each GET of a checkpoint waits for the work that is queued by then, so its polls have to outgrow any queue.
        return await (self.retries.run(attempt, math.inf) if method == "GET" else self.retries.run(attempt))

    async def json(self, method: str, path: str, body: object = None) -> Any:
        return (await self.request(method, path, b"" if body is None else msgspec.json.encode(body))).json()

    async def once(
        self,
        method: str,
        path: str,
        pieces: Sequence[Bytes] = (),
        poll_s: float | None = None,
        headers: Mapping[str, str] | None = None,
        params: Mapping[str, Any] | None = None,
    ) -> httpx.Response:
        """One attempt, whose body is `pieces`."""
        reply = await self.client.send(self._build(method, path, pieces, poll_s, headers or {}, params or {}))
        self._require_success(reply, poll_s)
        return reply

    async def download(self, path: str, spec: Spec, timeout_s: float | None, may_bypass_httpx: bool) -> Array:
        """A tensor, written into its array as it arrives."""
        block = self.download_memory.block_for(spec)
        array = block.view(spec.dtype.newbyteorder("<")).reshape(spec.shape)
        target, header = block.data, npy.npy_header(array)
        headers = {"Accept": npy.MEDIA_TYPE, "Accept-Encoding": "identity"}
        is_direct = may_bypass_httpx and self.proxy is None and array.nbytes >= LEASED_BYTES
        deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)

        async def attempt(poll_s: float | None) -> None:
            if timeout_s is not None:
                poll_s = min(poll_s or self.retries.grace_s, max(deadline - time.monotonic(), 0))
            if is_direct:
                if await read_into(self._build("GET", path, (), poll_s, headers, {}), self.tls, header, target):
                    return
                poll_s = SHORTEST_POLL_S  # httpx is only to find out why, and not to wait all over again
            reply = await self.client.send(self._build("GET", path, (), poll_s, headers, {}), stream=True)
            try:
                if not reply.is_success:
                    await reply.aread()
                    self._require_success(reply, poll_s)
                await _copy_body(reply, header, target)
            except StillWorking:
                if time.monotonic() < deadline:
                    raise
                raise DeadlineExceededError(
                    f"the tensor was not ready within timeout_s, which is {timeout_s}."
                ) from None
            finally:
                await reply.aclose()

        await self.retries.run(attempt)
        return array.astype(spec.dtype, copy=False)

    def _build(
        self,
        method: str,
        path: str,
        pieces: Sequence[Bytes],
        poll_s: float | None,
        headers: Mapping[str, str],
        params: Mapping[str, Any],
    ) -> httpx.Request:
        nbytes = sum(map(len, pieces))
        return self.client.build_request(
            method,
            path,
            # The write timeout is for a chunk, so a slow upload is no failure.
            content=_in_chunks(pieces) if nbytes > _CHUNK_BYTES else b"".join(pieces),
            headers={**headers, "Content-Length": str(nbytes)} if nbytes else headers,
            params=(params or None) if poll_s is None else {**params, "timeout_s": round(poll_s, 3)},
            timeout=self.retries.timeout(poll_s, nbytes),
        )

    def _require_success(self, reply: httpx.Response, poll_s: float | None) -> None:
        if not reply.is_success:
            error = error_of(reply)
            if poll_s is not None and isinstance(error, DeadlineExceededError):
                raise StillWorking(replayed="idempotency-replayed" in reply.headers)
            raise self.refused_uploads.explain(error)


async def _copy_body(reply: httpx.Response, header: bytes, target: memoryview) -> None:
    """The body must be `header`, and then just what fills `target`."""
    start, position = b"", -len(header)
    async for chunk in reply.aiter_bytes():  # a proxy may compress it unasked
        if position < 0:
            start += chunk[:-position]
        data = memoryview(chunk)[max(-position, 0) :]
        position += len(chunk)
        if position > len(target):
            break
        if len(data):
            target[position - len(data) : position] = data
    if start != header or position != len(target):
        is_other_tensor = start != header and reply.headers.get("content-type") == npy.MEDIA_TYPE and position > 0
        if is_other_tensor:
            raise FailedPreconditionError(f"{shown(reply.url)} now names a tensor of another dtype or shape.")
        raise proxy_error(reply, b"" if start == header else start)


async def _in_chunks(pieces: Sequence[Any]) -> AsyncIterator[bytes]:
    for piece in pieces:
        for start in range(0, len(piece), _CHUNK_BYTES):
            yield piece[start : start + _CHUNK_BYTES]
