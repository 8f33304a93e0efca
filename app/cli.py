"""The `tapewire` command."""

import argparse
import dataclasses
import gc
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

from tapewire.app.settings import Settings
from tapewire.executor.compiler.policy import set_mode
from tapewire.wire.limits import LIMITS

# Longer than any client keeps an idle connection: if the two were equal, closing would race with reuse.
_KEEP_ALIVE_S = 75


def _positive(kind: Callable[[str], Any], name: str) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = -1
        if not value > 0 and not (name == "port" and value == 0):
            raise argparse.ArgumentTypeError(f"{text!r} is not a positive {'whole ' * (kind is int)}number")
        return value

    return read


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tapewire", description="Tensors and exact gradients over HTTP.")
    parser.add_argument("--version", action="version", version=f"tapewire {version('tapewire')}")
    serve = parser.add_subparsers(dest="command", required=True).add_parser(
        "serve", help="start the service", epilog="Every flag is also a variable: --port is TAPEWIRE_PORT."
    )
    for setting in dataclasses.fields(Settings):
        has_default = setting.default is not dataclasses.MISSING
        serve.add_argument(
            "--" + setting.name.replace("_", "-"),
            type=str if setting.type is str else _positive(setting.type, setting.name),  # type: ignore[arg-type]
            default=os.environ.get("TAPEWIRE_" + setting.name.upper()) or None,
            metavar="N" if setting.type is not str else None,
            help=setting.metadata["help"] + (f" (default: {setting.default})" if has_default else ""),
        )
    return parser


def settings_from(arguments: argparse.Namespace) -> Settings:
    given = {setting.name: getattr(arguments, setting.name) for setting in dataclasses.fields(Settings)}
    return Settings(**{name: value for name, value in given.items() if value is not None})


def serve(settings: Settings) -> None:
    import uvicorn

    from tapewire.app.http.application import create_app

    LIMITS.rank, LIMITS.nesting = min(settings.max_rank, 64), settings.max_nesting
    # The formula parser takes up to a dozen frames for each level of nesting.
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + 12 * settings.max_nesting))
    set_mode(settings.compile)
    app = create_app(settings)
    # A kernel thread that runs Python must hand the GIL back to the event loop promptly.
    sys.setswitchinterval(0.001)
    # Tapes are many small objects without cycles; the collector would scan them over and over.
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)
    uvicorn.run(
        app,
        host=settings.host,
        port=settings.port,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=5,
        ws="websockets-sansio",
        ws_max_size=settings.max_body_bytes,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,
    )


def main(argv: Sequence[str] | None = None) -> None:
    # Read as BLAS loads, which for SciPy's copy is long after the start.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    serve(settings_from(_parser().parse_args(argv)))
