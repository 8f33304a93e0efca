"""Carries frames to a context and brings their answers back.

Each frame is kept until it is answered, and sent again if a connection breaks. The service runs each
sequence number once, in order, so a command is never applied twice; and if a frame cannot be delivered at
all, the channel fails for good rather than go on without it.
"""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import httpx
import msgspec

from tapewire.client.transport.http import HttpClient
from tapewire.client.transport.refusals import proxy_error
from tapewire.client.transport.retries import RETRIED_STATUSES
from tapewire.client.transport.splitting import Splitter
from tapewire.client.transport.tasks import ConnectionTasks
from tapewire.client.transport.websocket import FrameSocket, OpenSocket
from tapewire.wire import frames
from tapewire.wire.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    ResourceExhaustedError,
    TapewireError,
    from_problem,
)
from tapewire.wire.replies import Progress

# A WebSocket copies a frame several times over; HTTP streams it into its tensor.
SOCKET_BYTES = 4 << 20
# Only two frames of this size are on their way at once, or they would pile up in the service's memory.
_BULK_BYTES = 16 << 20
_HEADERS = {"Content-Type": frames.MEDIA_TYPE}
# A quiet socket is probed, and has four more ticks to answer, which is `Retries.grace_s`.
_PROBE_TICKS, _SILENT_TICKS = 2, 6
# The service reads no probe once it owes this many answers. It still sends pings, every 20 s.
_BACKLOG_FRAMES, _BACKLOG_SILENT_TICKS = 1024, 40
_LONGEST_RECONNECT_PAUSE_S = 30.0
_TURN_POLL_S = _PROGRESS_POLL_S = 0.1
_encode = msgspec.json.Encoder().encode


class RequestFrame(NamedTuple):
    seq: int
    parts: Sequence[frames.Bytes]
    nbytes: int
    # A proxy has answered 413 to it, and it has been tried on the socket since.
    was_refused: bool = False


class Channel:
    """One connection's stream of frames. It owns the socket, the unanswered frames and the background tasks.

    `Sender` and `Outbox` call it, on the event loop.
    """

    def __init__(self, http: HttpClient, context: str, open_socket: OpenSocket | None) -> None:
        self.http = http
        self.context_path = f"/v1/contexts/{context}"
        self.socket: FrameSocket | None = None
        self.failure: TapewireError | None = None
        self.tasks = ConnectionTasks(lambda error: self.fail(InternalError(f"the connection failed: {error!r}")))
        self._context = context
        self._open_socket = open_socket
        self._loop = asyncio.get_running_loop()
        self._stream = secrets.token_hex(8)
        self._next_seq = self._acknowledged = 0
        self._answered: set[int] = set()
        # By sequence number: the futures of unanswered frames, and those frames that went by the socket.
        self._waiting: dict[int, asyncio.Future[list[Any]]] = {}
        self._on_socket: dict[int, RequestFrame] = {}
        # The answers that are awaited to questions about frames, by the frames' numbers.
        self._reports: dict[int, asyncio.Future[frames.Answer]] = {}
        self._has_had_socket = False
        self._opening = asyncio.Lock()
        self._bulk_slots = asyncio.Semaphore(2)
        self._reconnect_pause_s = 0.1

    async def connect(self) -> None:
        self.tasks.start(self._watch)
        await self._open()

    def next_frame(self, parts: Sequence[frames.Bytes], timeout_s: float | None) -> RequestFrame:
        """Gives a batch, followed by its data, their place in the order."""
        envelope = frames.Envelope(stream=self._stream, seq=self._next_seq, ack=self._acknowledged, timeout_s=timeout_s)
        self._next_seq += 1
        return RequestFrame(envelope.seq, [_encode(envelope), *parts], sum(map(len, parts)))

    def send(self, frame: RequestFrame) -> asyncio.Future[list[Any]]:
        """The results of the frame's commands that wait."""
        future = self._waiting[frame.seq] = self._loop.create_future()
        if self.failure is not None:
            self.fail(self.failure)
        elif self.socket is not None and frame.nbytes <= SOCKET_BYTES:
            self._on_socket[frame.seq] = frame
            self.socket.send(frames.pack(frame.parts))
        else:
            self._start_post(frame)
        return future

    async def follow(self, sent: asyncio.Future[list[Any]], listener: Callable[[Progress], object] | None) -> list[Any]:
        """The results of a frame whose work is of use to nobody else, and so is stopped if this wait ends early."""
        seq, last = next((seq for seq, future in self._waiting.items() if future is sent), None), None
        if seq is None:
            return await sent
        try:
            while listener is not None and not (await asyncio.wait([sent], timeout=_PROGRESS_POLL_S))[0]:
                if (report := await self._progress(seq, sent)) not in (None, last):
                    listener(last := report)
            return await sent
        finally:
            sent.cancel()
            if seq in self._waiting:
                self._ask_about(seq, stop=True)

    async def _progress(self, seq: int, sent: asyncio.Future[list[Any]]) -> Any:
        """The latest report, or None. The question may be lost with a connection, and is then asked again."""
        answer = self._reports[seq] = self._loop.create_future()
        try:
            self._ask_about(seq, progress=True)
            await asyncio.wait([answer, sent], timeout=self.http.retries.grace_s, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._reports[seq]
        return next(iter((answer.result().progress or {}).values()), None) if answer.done() else None

    def _ask_about(self, seq: int, progress: bool = False, stop: bool = False) -> None:
        envelope = _encode(frames.Envelope(stream=self._stream, seq=seq, progress=progress, stop=stop))

        async def post() -> None:
            with contextlib.suppress(TapewireError, httpx.RequestError, OSError):
                self._note_progress(await self._post_once(seq, [envelope], None))

        if self.socket is None:
            self.tasks.start(post)
        else:
            self.socket.send(frames.pack([envelope]))

    def _note_progress(self, answer: frames.Answer) -> None:
        if (awaited := self._reports.get(answer.seq)) is not None and not awaited.done():
            awaited.set_result(answer)

    async def close(self) -> None:
        self.fail(closed_error())
        if self.socket is not None:
            self.socket.close()
        self.http.download_memory.release()
        await self.tasks.close()

    async def _open(self) -> None:
        async with self._opening:
            if self._open_socket is not None and self.socket is None:
                self.socket = await self._open_socket(self._context, self._deliver, self._lost)
                self._has_had_socket |= self.socket is not None

    async def _watch(self) -> None:
        """Gives up a socket that has fallen silent. No timer is set for a frame, since that would slow each one."""
        # It asks after a frame that will never be sent. A ping would not do, since a proxy may answer that itself.
        probe = frames.pack([_encode(frames.Envelope(stream=self._stream, seq=1 << 53))])
        while self.failure is None:
            await self.http.retries.tick()
            if self.socket is None or not self._on_socket:
                continue
            is_backlogged = len(self._on_socket) >= _BACKLOG_FRAMES
            ticks = self.socket.quiet_ticks(counts_pings=is_backlogged)
            if ticks == _PROBE_TICKS:
                self.socket.send(probe)
            elif ticks >= (_BACKLOG_SILENT_TICKS if is_backlogged else _SILENT_TICKS):
                self.socket.close()
                # A proxy may take every handshake, and then pass nothing on.
                self._reconnect_pause_s *= 10
                self._lost()

    def _start_post(self, frame: RequestFrame) -> None:
        self.tasks.start(functools.partial(self._post, frame))

    async def _post(self, frame: RequestFrame) -> None:
        try:
            try:
                async with self._bulk_slots if frame.nbytes >= _BULK_BYTES else contextlib.nullcontext():
                    self._resolve(await self._exchange(frame.seq, frame.parts))
            except ResourceExhaustedError as refusal:
                if refusal.status != 413 or not refusal.fields.get("from_proxy"):
                    raise
                await self._get_past_body_limit(frame, refusal)
        except TapewireError as error:
            self.fail(error)

    async def _exchange(self, seq: int, parts: Sequence[frames.Bytes]) -> frames.Answer:
        is_large = sum(map(len, parts)) > SOCKET_BYTES

        async def attempt(poll_s: float | None) -> frames.Answer:
            if is_large and poll_s is not None:  # the service may have it, and then its envelope is enough
                answer = await self._post_once(seq, parts[:1], poll_s)
                if _next_seq(answer) is None:
                    return answer
            return await self._post_once(seq, parts, poll_s)

        return await self.http.retries.run(attempt)

    async def _post_once(self, seq: int, parts: Sequence[frames.Bytes], poll_s: float | None) -> frames.Answer:
        if self.failure is not None:
            raise closed_error()
        reply = await self.http.once("POST", f"{self.context_path}/stream", frames.pieces(parts), poll_s, _HEADERS)
        try:
            answer = frames.unpack_answer(reply.content)
        except (InvalidArgumentError, msgspec.DecodeError):
            answer = None
        if answer is None or answer.seq != seq:
            raise proxy_error(reply, reply.content)
        if _needs_retry(answer):
            raise from_problem(answer.problem or {})
        return answer

    async def _get_past_body_limit(self, frame: RequestFrame, refusal: TapewireError) -> None:
        """By the socket, or else in smaller frames. Only a tensor that is too large by itself is given up."""
        if not frame.was_refused:
            if self.socket is None and self._has_had_socket:
                await self._open()
            if self.socket is not None:
                self._on_socket[frame.seq] = frame._replace(was_refused=True)
                return self.socket.send(frames.pack(frame.parts))
        envelope, splitter = frame.parts[0], Splitter(frame.parts[1:])
        if splitter.is_one_upload():
            missing_part = self.http.refused_uploads.add(refusal)
            return self._resolve(await self._exchange(frame.seq, [envelope, *splitter.without_data(missing_part)]))
        if not splitter.is_divisible():
            raise refusal
        # Later frames have their numbers already, so the pieces go on a stream of their own, in this frame's turn.
        # That would run them twice if an earlier attempt had got through, so the service is asked first.
        while (next_seq := _next_seq(answer := await self._exchange(frame.seq, [envelope]))) != frame.seq:
            if next_seq is None:
                return self._resolve(answer)
            await asyncio.sleep(_TURN_POLL_S)
        pieces, waiting = splitter.split()
        side = Channel(self.http, self._context, None)
        try:
            for parts in pieces:
                await side.send(side.next_frame(parts, None))
        finally:
            await side.tasks.close()
        self._resolve(await self._exchange(frame.seq, [envelope, *waiting]))

    def _deliver(self, message: bytes) -> None:
        answer = frames.unpack_answer(message)
        if answer.seq < 0:  # the service could not tell which frame it refused; over HTTP it can
            self._resend()
        elif answer.progress is not None:
            self._note_progress(answer)
        elif (frame := self._on_socket.pop(answer.seq, None)) is not None:
            if _needs_retry(answer):
                self._start_post(frame)
            else:
                self._resolve(answer)

    def _lost(self) -> None:
        self.socket = None
        if self.failure is None:
            self._resend()
            self.tasks.start(self._reconnect)

    def _resend(self) -> None:
        for seq in sorted(self._on_socket):
            self._start_post(self._on_socket[seq])
        self._on_socket.clear()

    async def _reconnect(self) -> None:
        pause = self._reconnect_pause_s
        while self.socket is None and self.failure is None:
            await asyncio.sleep(pause)
            await self._open()
            pause = min(2 * pause, _LONGEST_RECONNECT_PAUSE_S)

    def _resolve(self, answer: frames.Answer) -> None:
        error = None if answer.problem is None else from_problem(answer.problem)
        if error and error.fields.pop("index", None) is None and not isinstance(error, DeadlineExceededError):
            self.fail(error)  # not one command's failure: the frame as a whole did not run
        if (future := self._waiting.pop(answer.seq, None)) is None:
            return
        self._answered.add(answer.seq)
        while self._acknowledged in self._answered:
            self._answered.remove(self._acknowledged)
            self._acknowledged += 1
        if future.cancelled():
            return
        if error:
            future.set_exception(self.http.refused_uploads.explain(error))
        else:
            future.set_result(answer.results)

    def fail(self, error: TapewireError) -> None:
        self.failure = self.failure or error
        self._on_socket.clear()
        while self._waiting:
            _, future = self._waiting.popitem()
            if not future.done():
                future.set_exception(self.failure.with_fields())
                future.exception()  # nobody waits for a flush; the next read raises it


def closed_error() -> TapewireError:
    return FailedPreconditionError("the connection is closed; its `with` block has ended.")


def _next_seq(answer: frames.Answer) -> int | None:
    """The frame that the service awaits, if it says that it has not had the one whose envelope was sent."""
    return None if answer.problem is None else answer.problem.get("next_seq")


def _needs_retry(answer: frames.Answer) -> bool:
    return answer.problem is not None and answer.problem["status"] in RETRIED_STATUSES and "index" not in answer.problem
