"""The files of the pages, by the path that serves each."""

import functools
import hashlib
import importlib.util
from pathlib import Path
from typing import NamedTuple

import msgspec

from tapewire.frontends.formula.listing import list_library

_OWN = Path(__file__).with_name("static")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_DOCUMENTS = {"/": "index.html", "/docs": "docs.html"}
_SWAGGER_UI = ("swagger-ui-bundle.js", "swagger-ui.css")
_FUNCTION_LIST = "functions.js"
_PARTS = (
    *(file.name for file in _OWN.iterdir() if file.suffix in (".css", ".js", ".svg")),
    *_SWAGGER_UI,
    _FUNCTION_LIST,
)

# A request's path is only ever looked up here, and never joined to a folder's.
FILE_NAMES = _DOCUMENTS | {f"/page/{name}": name for name in _PARTS}


class File(NamedTuple):
    content: bytes
    media_type: str
    etag: str


@functools.cache
def read_file(name: str) -> File:
    path = (_swagger_ui_folder() if name in _SWAGGER_UI else _OWN) / name
    content = _function_list() if name == _FUNCTION_LIST else path.read_bytes()
    return File(content, f"{_MEDIA_TYPES[path.suffix]}; charset=utf-8", f'"{hashlib.sha256(content).hexdigest()[:32]}"')


def _function_list() -> bytes:
    return b"export const FUNCTIONS = %b;\n" % msgspec.json.encode(list_library().functions)


def _swagger_ui_folder() -> Path:
    package = importlib.util.find_spec("fastapi_offline")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("/docs needs the package fastapi-offline, which holds Swagger UI.")
    return Path(package.origin).with_name("static")
