"""uvicorn's HTTP and WebSocket protocols, with the limits that only a connection can apply.

No timer is set for a request or a frame. Connections count their progress, and the server looks them over.
"""

import asyncio
import logging
from typing import TYPE_CHECKING, Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from tapewire.app.http.claims import FREE_BYTES, Claim
from tapewire.app.http.gate import problem_reply, too_many_connections
from tapewire.app.http.inflow import Inflow
from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError, TapewireError

if TYPE_CHECKING:
    from tapewire.app.http.application import Application

_log = logging.getLogger("tapewire")
# Less than this in a whole --stall-timeout-s is a stall too.
_PROGRESS_BYTES = 1024
_SURPLUS_PATIENCE_S = 1.0
_JOINED_BYTES = 64 << 10
_MAX_PIPELINED = 256
_CLOSE_TOO_BIG, _CLOSE_TRY_LATER = 1009, 1013


class _Watched:
    """Drops a connection whose peer owes bytes, or room for bytes, and gives none."""

    transport: asyncio.Transport

    def watch(self, app: "Application") -> None:
        self._application = app
        self._patience_s = app.settings.stall_timeout_s
        self._received = self._drains = self._unsent = 0
        self._seen: tuple[object, ...] = ()
        self._since = 0.0

    def awaited(self) -> tuple[str, int] | None:
        """What the peer is in the middle of sending, and a number that changes as it gets on."""
        raise NotImplementedError

    def look_over(self, now: float) -> None:
        unsent = self.transport.get_write_buffer_size()
        # More may be written to a stalled peer, so only a buffer that shrinks is progress.
        shrank, self._unsent = unsent < self._unsent, unsent
        seen = ("reply", self._drains) if unsent else self.awaited()
        if seen is None or seen != self._seen or shrank:
            self._seen, self._since = seen or (), now
        elif now - self._since >= self._patience_s:
            self._application.traffic.stalls[seen[0]] += 1
            _log.info("dropped a connection past --stall-timeout-s", extra={"fields": {"phase": seen[0]}})
            self.transport.abort()


class _Corked:
    """Holds a reply's head back until its body comes. One write for both saves a system call at each end."""

    __slots__ = ("_head", "_transport", "cycle", "is_closing")

    def __init__(self, transport: asyncio.Transport, cycle: RequestResponseCycle) -> None:
        self._transport = transport
        self._head = b""
        # Set until the head has been written.
        self.cycle: RequestResponseCycle | None = cycle
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self.cycle is not None and self.cycle.response_started:
            self._head, self.cycle = data, None
        elif not self.is_closing():
            head, self._head = self._head, b""
            if len(data) <= _JOINED_BYTES:
                self._transport.write(head + data)
            else:
                self._transport.writelines([head, data])

    def close(self) -> None:
        if self._head:
            self.write(b"")
        self._transport.close()


class HttpConnection(_Watched, HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.watch(self.config.app)  # type: ignore[arg-type]
        self._settings = self._application.settings
        self._surplus = len(self.connections) > self._settings.max_connections
        if self._surplus:
            self._patience_s = min(self._patience_s, _SURPLUS_PATIENCE_S)
        self._phase: str | None = "headers"
        self._messages = 0
        # Requests that others were pipelined behind. uvicorn would not tell them of a lost connection.
        self._earlier: list[RequestResponseCycle] = []
        # The earlier reads of an unfinished head, and the read in hand.
        self._head_bytes = self._read_bytes = 0

    def connection_lost(self, exc: Exception | None) -> None:
        for cycle in self._earlier:
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def awaited(self) -> tuple[str, int] | None:
        cycle = self.cycle
        is_serving = cycle is not None and not cycle.response_complete
        if self.flow.read_paused or (is_serving and (cycle.waiting_for_100_continue or self._phase != "body")):
            return None
        if self._phase == "body":
            return "body", self._messages + self._received // _PROGRESS_BYTES
        if self._phase is None and self.timeout_keep_alive_task is not None:
            return None
        return "headers", self._messages

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._received += len(data)
        self._read_bytes = len(data)
        was_in_head, messages = self._phase == "headers", self._messages
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            cause = error.__context__
            unreadable = InvalidArgumentError(f"the request could not be read as HTTP/1.1: {cause or error}.")
            self._turn_away(cause if isinstance(cause, TapewireError) else unreadable)
        else:
            if self._messages != messages:
                self._head_bytes = 0
            elif was_in_head or self._phase == "headers":
                self._head_bytes += len(data)
                if self._head_bytes > self._settings.max_header_bytes:
                    self._turn_away(self._head_too_large())

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._phase = "headers"

    def on_headers_complete(self) -> None:
        limit = self._settings.max_header_bytes
        may_be_too_large = self._head_bytes + self._read_bytes > limit
        if may_be_too_large and len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > limit:
            raise self._head_too_large()
        self._phase = "body"
        self._messages += 1
        if self.parser.should_upgrade():
            self.scope["method"] = self.parser.get_method().decode()
            return
        if self.cycle is not None and not self.cycle.response_complete:
            self._earlier = [cycle for cycle in (*self._earlier, self.cycle) if not cycle.response_complete]
            if len(self._earlier) > _MAX_PIPELINED:
                raise ResourceExhaustedError(f"over {_MAX_PIPELINED} requests are pipelined on one connection.")
        super().on_headers_complete()
        if self._surplus:
            self.scope["surplus"] = True  # type: ignore[typeddict-unknown-key]
            self.cycle.keep_alive = False
        if self.scope["method"] not in ("HEAD", "OPTIONS"):  # these have no body to wait for
            self.cycle.transport = _Corked(self.transport, self.cycle)  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        """uvicorn copies each piece into a bytearray and out again. A long one that comes alone needs neither."""
        cycle: Any = self.cycle
        if len(body) > _JOINED_BYTES and not cycle.body and not cycle.response_complete:
            cycle.body, body = body, b""
            if self.scheme == "http":
                cycle.scope["receive_rest"] = self._receive_rest
        elif type(cycle.body) is bytes:
            cycle.body = bytearray(cycle.body)
        super().on_body(body)

    async def _receive_rest(self, scope: object, rest: memoryview) -> bool:
        """Fills what its Content-Length leaves to come, if it can now. The next message then ends the request."""
        cycle = self.cycle
        if cycle.scope is not scope or cycle.body or not cycle.more_body or self.transport.is_closing():
            return False
        inflow = Inflow(self.transport, self, rest, self._count)
        self.flow.pause_reading()
        self.transport.set_protocol(inflow)
        self.flow.resume_reading()
        try:
            if await inflow.ended and not self.transport.is_closing():
                self.transport.set_protocol(self)
                self.parser = httptools.HttpRequestParser(self)
                self.on_message_complete()
                self.transport.resume_reading()
        except BaseException:  # the parser no longer knows where in the body it is
            self.transport.abort()
            raise
        return True

    def _count(self, nbytes: int) -> None:
        self._received += nbytes

    def on_message_complete(self) -> None:
        self._phase = None
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def resume_writing(self) -> None:
        self._drains += 1
        super().resume_writing()

    def _upgrade(self, rest: bytes) -> None:
        if self._should_upgrade():
            if self._surplus:
                self._turn_away(too_many_connections(self._settings))
            else:
                self.handle_websocket_upgrade()
        elif self.scope["method"] == "CONNECT":
            self._turn_away(InvalidArgumentError("this service is no proxy, and takes no CONNECT."))
        else:
            # Java and `curl --http2` offer HTTP/2 like this. The parser has skipped the body, so it starts again.
            lines = [b"%b %b HTTP/1.1" % (self.scope["method"].encode(), self.url)]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _head_too_large(self) -> TapewireError:
        limit = self._settings.max_header_bytes
        return ResourceExhaustedError(f"the URL and headers are larger than --max-header-bytes, which is {limit}.")

    def _turn_away(self, error: TapewireError) -> None:
        _log.info("request", extra={"fields": {"status": error.status, "code": error.code}})
        # A problem must not pass for the answer to an earlier request, which may have run.
        is_at_fault = self._phase == "body" and self.cycle is not None and not self.cycle.response_started
        is_free = self.cycle is None or self.cycle.response_complete or is_at_fault
        if is_free and all(cycle.response_complete for cycle in self._earlier):
            headers, body = problem_reply(error)
            lines = b"".join(b"%b: %b\r\n" % header for header in [*headers, (b"connection", b"close")])
            self.transport.write(STATUS_LINE[error.status] + lines + b"\r\n" + body)
        if self.cycle is not None:
            self.cycle.disconnected = True
        self.transport.close()


class SocketConnection(_Watched, WebSocketsSansIOProtocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        app: Any = self.config.app
        self.watch(app)
        self._claim = Claim(app.traffic.bodies, app.service.pool)
        self._is_claiming = False

    def awaited(self) -> tuple[str, int] | None:
        is_mid_message = self.frames or self.conn.reader.buffer
        return ("body", self._received // _PROGRESS_BYTES) if is_mid_message and not self.read_paused else None

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)
        if self.frames or self._is_claiming or len(self.conn.reader.buffer) > FREE_BYTES:
            self._count_message()

    def send_receive_event_to_app(self) -> None:
        if self.queue.empty() and len(self.frames) == 1 and self.curr_msg_data_type == "bytes" and not self.close_sent:
            # The application keeps up, so there is no call to stop reading and start again for each frame.
            self.queue.put_nowait({"type": "websocket.receive", "bytes": self.frames.pop()})
        else:
            super().send_receive_event_to_app()

    def resume_writing(self) -> None:
        self._drains += 1
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._claim.close()
        self.frames = []
        self.conn.reader.discard()
        super().connection_lost(exc)

    def _count_message(self) -> None:
        if len(self.frames) > 1:  # countless empty fragments would take memory too
            whole = self.frames[0] if isinstance(self.frames[0], bytearray) else bytearray(self.frames[0])
            for fragment in self.frames[1:]:
                whole += fragment
            self.frames = [whole]  # type: ignore[list-item]
        size = len(self.conn.reader.buffer) + sum(map(len, self.frames))
        self._is_claiming = size > 0
        try:
            self._claim.grow_to(size)
        except TapewireError as error:
            if not self.transport.is_closing():
                code = _CLOSE_TRY_LATER if error.status == 429 else _CLOSE_TOO_BIG
                limit = self._application.settings.memory_limit
                self.conn.fail(code, f"the message does not fit --memory-limit, which is {limit}")
                self.handle_parser_exception()
