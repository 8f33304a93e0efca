"""Makes one request, to a service at a URL or to one that lives only for it."""

import asyncio
import re
import sys

import httpx

from tapewire.wire.errors import InvalidArgumentError, UnauthenticatedError, UnavailableError, from_reply
from tapewire.wire.proxies import proxy_for

_CONNECT_S = 10.0


def ask(path: str, body: bytes, url: str | None, api_key: str) -> bytes:
    """The JSON of the reply. Every failure is a TapewireError."""
    reply = _remote(url, api_key, path, body) if url else asyncio.run(_embedded(path, body))
    media_type = reply.headers.get("content-type", "").partition(";")[0]
    if reply.is_success and media_type == "application/json":
        return reply.content
    if reply.status_code == 401:
        raise key_refused(api_key)
    if error := from_reply(reply.status_code, reply.content):
        raise error
    raise UnavailableError(f"{_shown(reply.url)} answered {reply.status_code}, and not as Tapewire does; check --url.")


def key_refused(api_key: str) -> UnauthenticatedError:
    fault = "does not know that key" if api_key else "needs a key"
    return UnauthenticatedError(f"the service {fault}; give one as --api-key or TAPEWIRE_API_KEY.")


def checked_url(url: str, api_key: str, path: str = "") -> httpx.URL:
    if not re.fullmatch("[!-~]*", api_key):
        raise InvalidArgumentError("--api-key must be printable ASCII with no space.")
    try:
        target = httpx.URL(url.rstrip("/").removesuffix("/v1") + path)
    except (httpx.InvalidURL, ValueError):
        target = httpx.URL()
    if target.scheme not in ("http", "https") or not target.host or (target.port or 0) > 65_535:
        raise InvalidArgumentError("--url must be like http://127.0.0.1:8000.")
    return target


def _remote(url: str, api_key: str, path: str, body: bytes) -> httpx.Response:
    target = checked_url(url, api_key, path)
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    timeout = httpx.Timeout(None, connect=_CONNECT_S)
    try:
        # With a transport of its own, httpx does not choose a proxy too.
        with httpx.Client(transport=httpx.HTTPTransport(proxy=proxy_for(str(target))), timeout=timeout) as client:
            return client.post(target, content=body, headers=headers)
    except httpx.HTTPError as error:
        cause = str(error).rstrip(".") or type(error).__name__
        raise UnavailableError(f"no answer from {_shown(target)}: {cause}. Is `tapewire serve` running?") from None


async def _embedded(path: str, body: bytes) -> httpx.Response:
    from tapewire.app.http.application import create_app
    from tapewire.app.settings import Settings

    app = create_app(Settings(max_body_bytes=sys.maxsize))
    async with app.router.lifespan_context(app), httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        return await client.post(f"http://localhost{path}", content=body)


def _shown(url: httpx.URL) -> str:
    """With no password."""
    return f"{url.scheme}://{url.netloc.decode()}"
