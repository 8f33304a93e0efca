"""Runs the application under uvicorn: listening, looking over connections, and shutting down."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
import time
from collections.abc import Callable

import uvicorn

from tapewire.app.http.application import Application
from tapewire.app.http.connections import HttpConnection, SocketConnection
from tapewire.app.http.reclaiming import keep_reclaiming

_log = logging.getLogger("tapewire")
# Longer than any client keeps an idle connection: if the two were equal, closing would race with reuse.
_KEEP_ALIVE_S = 75
_LOOK_OVER_S = 0.5
_DRAIN_POLL_S = 0.02
# Beyond --max-connections: for files, and for the connections that are being told 429.
_SPARE_DESCRIPTORS = 1024


class Server(uvicorn.Server):
    def __init__(self, app: Application, announce: Callable[[str], None]) -> None:
        """`announce` is given the service's URL once it listens."""
        settings = app.settings
        config = uvicorn.Config(
            app,
            host=settings.host,
            port=settings.port,
            ssl_certfile=settings.tls_cert or None,
            ssl_keyfile=settings.tls_key or None,
            http=HttpConnection,
            ws=SocketConnection,
            lifespan="on",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=1,
            ws_max_size=settings.max_body_bytes,
            ws_per_message_deflate=False,
            # A client may compute for minutes without running its event loop.
            ws_ping_timeout=None,
        )
        super().__init__(config)
        self._app = app
        self._announce = announce

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        _allow_descriptors(self._app.settings.max_connections + _SPARE_DESCRIPTORS)
        # uvicorn raises a signal again once it has shut down, which would make a clean exit look like a kill.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self.handle_exit)
        super().run(sockets)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started:
            chores = (self._look_over_connections(), keep_reclaiming(self._app.traffic))
            self._chores = [asyncio.create_task(chore) for chore in chores]
            self._announce(self._app.settings.url(self.servers[0].sockets[0].getsockname()[1]))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Goes on listening while requests finish, so that new ones are told 503 and not left to guess."""
        traffic = self._app.traffic
        traffic.draining = True
        _log.info("draining", extra={"fields": {"in_flight": traffic.in_flight}})
        deadline = time.monotonic() + self._app.settings.shutdown_timeout_s
        while self._is_busy() and time.monotonic() < deadline and not self.force_exit:
            await asyncio.sleep(_DRAIN_POLL_S)
        for task in [*self._chores, *(self.server_state.tasks if traffic.in_flight else ())]:
            task.cancel()
        await super().shutdown(sockets)
        _log.info("stopped")

    def _is_busy(self) -> bool:
        unsent = (connection.transport.get_write_buffer_size() for connection in self.server_state.connections)
        return bool(self._app.traffic.in_flight) or any(unsent)

    async def _look_over_connections(self) -> None:
        while True:
            await asyncio.sleep(min(_LOOK_OVER_S, self._app.settings.stall_timeout_s / 4))
            now = time.monotonic()
            self._app.traffic.connections = len(self.server_state.connections)
            for connection in list(self.server_state.connections):
                if isinstance(connection, HttpConnection | SocketConnection):
                    connection.look_over(now)


def _allow_descriptors(wanted: int) -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if 0 <= soft < allowed:
            with contextlib.suppress(ValueError, OSError):  # macOS has a lower cap than it reports
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
