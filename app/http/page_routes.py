"""Serves the pages' files. They are no part of the API, so they are not in the route table."""

import anyio.to_thread
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tapewire.app.http.gate import refuse
from tapewire.app.page.files import FILE_NAMES, read_file
from tapewire.wire.errors import UnimplementedError, shown

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_POLICIES = {
    # With Trusted Types and no policy, the browser itself refuses to take any string as markup.
    "/": f"{_POLICY}; img-src 'self'; require-trusted-types-for 'script'; trusted-types 'none'",
    # Swagger UI's icons are inside its style sheet.
    "/docs": f"{_POLICY}; img-src 'self' data:",
}


class _FileEndpoint:
    def __init__(self, path: str) -> None:
        self._path = path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["template"] = self._path if self._path in _POLICIES else "/page/{name}"
        if scope["method"] not in ("GET", "HEAD"):
            error = UnimplementedError(f"this path takes GET, and not {shown(scope['method'])}.", status=405)
            await refuse(scope, send, error, (b"allow", b"GET"))
            return
        file = await anyio.to_thread.run_sync(read_file, FILE_NAMES[self._path])
        headers = {
            "content-security-policy": _POLICIES.get(self._path, _POLICY),
            "x-content-type-options": "nosniff",
            "referrer-policy": "same-origin",
            # Checked at each visit, so that a browser never mixes the files of two versions.
            "cache-control": "no-cache",
            "etag": file.etag,
        }
        if file.etag.encode() in scope["header_values"].get(b"if-none-match", b""):
            await Response(None, 304, headers)(scope, receive, send)
        else:
            await Response(file.content, 200, headers, file.media_type)(scope, receive, send)


PAGE_ROUTES = [Route(path, _FileEndpoint(path)) for path in FILE_NAMES]
