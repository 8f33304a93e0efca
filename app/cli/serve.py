"""`tapewire serve`."""

import dataclasses
import gc
import logging
import os
import secrets
import sys
from collections.abc import Sequence

from tapewire.app.cli.flags import read_settings
from tapewire.app.http.access import needs_key
from tapewire.app.http.logs import logging_to_stderr
from tapewire.app.settings import Settings
from tapewire.executor.compiler.policy import set_mode
from tapewire.wire.limits import LIMITS


def run(argv: Sequence[str]) -> None:
    serve(read_settings(argv, os.environ))


def serve(settings: Settings) -> None:
    from tapewire.app.http.application import create_app
    from tapewire.app.http.server import Server

    LIMITS.rank, LIMITS.nesting = settings.max_rank, settings.max_nesting
    # The formula parser takes up to a dozen frames for each level of nesting.
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + 12 * settings.max_nesting))
    set_mode(settings.compile)
    if needs_key(settings):
        settings = dataclasses.replace(settings, api_key=(secrets.token_hex(24),))
        print(
            f"{settings.host} can be reached from other machines, so requests need this header:\n\n"
            f"    Authorization: Bearer {settings.api_key[0]}\n\n"
            "The key is new at each start, and stored state belongs to its key. Set your own with --api-key.",
            flush=True,
        )

    def announce(url: str) -> None:
        logging.getLogger("tapewire").info(f"serving on {url}", extra={"fields": {"keys": len(settings.api_key)}})

    server = Server(create_app(settings), announce)
    # A kernel thread that runs Python must hand the GIL back to the event loop promptly.
    sys.setswitchinterval(0.001)
    # Tapes are many small objects without cycles; the collector would scan them over and over.
    # So it looks only at young objects by itself, which is quick, and `reclaiming` picks moments for the rest.
    gc.freeze()
    gc.set_threshold(15_000, 0, 1 << 30)
    with logging_to_stderr():
        server.run()
