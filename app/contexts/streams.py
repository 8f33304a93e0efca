"""Streams of frames: each runs once and in order, whichever connection brings it and however often."""

import asyncio
import weakref
from collections import OrderedDict
from typing import Any

from cachetools import LRUCache

from tapewire.app.concurrency import submit
from tapewire.app.contexts.actor import Actor
from tapewire.app.contexts.execution import CommandBatch, Execution
from tapewire.app.contexts.settlement import Settlement
from tapewire.app.turns import TurnQueue, in_turns
from tapewire.executor.overhead import OVERHEAD, Footprint
from tapewire.wire import frames
from tapewire.wire.commands import Batch, Malformed
from tapewire.wire.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    TapewireError,
    UnavailableError,
)
from tapewire.wire.json.long_bodies import LongBody
from tapewire.wire.json.parsing import parse
from tapewire.wire.limits import FIXED

_GAP_S = 30.0
# A frame of this size waits less long, as the missing one may have been turned away for the memory that it holds.
_BULKY_BYTES, _BULKY_GAP_S = 4 << 20, 1.0
_DECODED_AT_ONCE = 512 << 10
# What keeping an answer costs beside its bytes.
_ENTRY_BYTES = 256
_SMALL_ANSWER_BYTES = 4096


class _Stream:
    """How far one sender's numbered frames have got."""

    def __init__(self) -> None:
        self.next_seq = 0
        self.acknowledged = 0
        self.answers: dict[int, bytes | asyncio.Future[bytes]] = {}
        self.turns: dict[int, asyncio.Event] = {}
        # The frames that have had their turn, and whose results are awaited.
        self.unsettled: dict[int, Settlement] = {}

    def advance(self) -> None:
        self.next_seq += 1
        if self.next_seq in self.turns:
            self.turns[self.next_seq].set()


class _KeptAnswers:
    """Answers that a sender may ask for again. Past the limit the oldest go, and the large if memory is short."""

    def __init__(self, limit: int) -> None:
        self._room = limit
        self._footprints: OrderedDict[tuple[_Stream, int], Footprint] = OrderedDict()
        OVERHEAD.keepers[id(self)] = self

    def add(self, stream: _Stream, seq: int, answer: bytes) -> bytes:
        if seq >= stream.acknowledged:
            footprint = self._footprints[stream, seq] = Footprint(_ENTRY_BYTES + len(answer))
            if isinstance(awaited := stream.answers.get(seq), asyncio.Future):
                weakref.finalize(awaited, id, footprint)  # it counts until its socket has sent it, kept or not
            stream.answers[seq] = answer
            self._room -= footprint.nbytes
            while self._room < 0 and len(self._footprints) > 1:
                self.drop(*next(iter(self._footprints)))
            if len(answer) > _SMALL_ANSWER_BYTES:
                OVERHEAD.make_room()
        return answer

    def drop(self, stream: _Stream, seq: int) -> None:
        stream.answers.pop(seq, None)
        if (footprint := self._footprints.pop((stream, seq), None)) is not None:
            self._room += footprint.nbytes

    def forget(self) -> None:
        for key, footprint in list(self._footprints.items()):
            if footprint.nbytes > _SMALL_ANSWER_BYTES:
                self.drop(*key)


class Streams:
    """One context's streams. It puts their frames in order for the actor, and keeps the answers for retries."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._kept = _KeptAnswers(actor.context.settings.max_idempotency_bytes)
        self._streams: LRUCache[str, _Stream] = LRUCache(FIXED.max_streams)

    def receive(self, frame: frames.Bytes, scope: str | None) -> bytes | asyncio.Future[bytes]:
        """The answering frame, or a future of it. The work goes on even if the connection breaks."""
        parts = frames.unpack(frame)
        if not parts:
            raise InvalidArgumentError("a frame holds an envelope and a batch, but this has no parts.")
        envelope = frames.read_envelope(parts[0])
        if envelope.progress or envelope.stop:
            return self._about(envelope, len(parts))
        try:
            seq, stream = envelope.seq, self._streams[envelope.stream]
        except KeyError:
            seq, stream = envelope.seq, self._streams.setdefault(envelope.stream, _Stream())
        if seq in stream.answers:
            return stream.answers[seq]
        if seq < stream.next_seq:
            return _problem(seq, FailedPreconditionError(f"frame {seq} has run, but its answer is no longer kept."))
        if envelope.ack > stream.next_seq:
            cause = "the context has probably been lost or started again, so connect again"
            return _problem(seq, FailedPreconditionError(f"the stream of frame {seq} is no longer known; {cause}."))
        if len(parts) == 1:  # an envelope alone asks what became of its frame
            return _problem(seq, NotFoundError(f"frame {seq} has not come.", next_seq=stream.next_seq))
        while stream.acknowledged < envelope.ack:
            self._kept.drop(stream, stream.acknowledged)
            stream.acknowledged += 1
        if len(stream.answers) >= FIXED.max_waiting_frames and seq != stream.next_seq:
            cause = f"the frames that are waiting are past {FIXED.named('max_waiting_frames')}."
            return _problem(seq, ResourceExhaustedError(cause, status=429))
        text = bytes(parts[1])
        known = self._actor.context.repeated.known(text)
        is_long = known is None and len(text) > _DECODED_AT_ONCE
        batch = known.commands if known else () if is_long else _commands(text)
        request = CommandBatch(batch, scope, envelope.timeout_s, parts[2:], pipelined=True, text=text)
        execution = Execution(self._actor.context, request)
        if seq == stream.next_seq and not is_long and not self._actor.crowded(request):
            try:
                accepted = self._actor.post(execution)
            except TapewireError as error:
                return _problem(seq, error)
            stream.advance()
            if accepted is None and execution.pending() is None:
                execution.conclude()
                return self._kept.add(stream, seq, _answer(seq, execution))
            stream.answers[seq] = self._settle(stream, seq, execution, accepted)
        else:
            in_turn = self._in_turn(stream, seq, execution, text if is_long else None)
            stream.answers[seq] = submit(self._actor.context.tasks, in_turn)
        return stream.answers[seq]

    def _about(self, envelope: frames.Envelope, part_count: int) -> bytes:
        """A frame that has not begun, or has ended, has no progress and nothing to stop."""
        seq, stream = envelope.seq, self._streams.get(envelope.stream)
        if part_count > 1:
            cause = "'progress' and 'stop' are about a frame that was sent before, so their envelope comes alone."
            return _problem(seq, InvalidArgumentError(cause))
        settlement = stream.unsettled.get(seq) if stream else None
        if settlement and envelope.stop:
            settlement.time_out()
        return frames.pack_answer(frames.Answer(seq, progress=settlement.progress if settlement else {}))

    async def _in_turn(self, stream: _Stream, seq: int, execution: Execution, undecoded: bytes | None) -> bytes:
        try:
            if undecoded is not None:
                execution.request.commands = await in_turns(lambda: _commands(undecoded), TurnQueue.DECODING)
            is_bulky = sum(part.nbytes for part in execution.request.parts) > _BULKY_BYTES
            while seq != stream.next_seq:
                gap_s = _BULKY_GAP_S if is_bulky else _GAP_S
                try:
                    await asyncio.wait_for(stream.turns.setdefault(seq, asyncio.Event()).wait(), gap_s)
                except TimeoutError:
                    if stream.next_seq not in stream.answers:
                        raise UnavailableError(f"frame {stream.next_seq} never came; send it, then this.") from None
            await self._actor.room(execution.request)
            accepted = self._actor.post(execution)
        except TapewireError as error:
            del stream.answers[seq]  # nothing ran, so the frame may come again
            return _problem(seq, error)
        finally:
            stream.turns.pop(seq, None)
        stream.advance()
        return await self._settle(stream, seq, execution, accepted)

    def _settle(
        self, stream: _Stream, seq: int, execution: Execution, accepted: asyncio.Future[None] | None
    ) -> asyncio.Future[bytes]:
        def answer(error: TapewireError | None) -> bytes:
            stream.unsettled.pop(seq, None)
            if error is None:
                return self._kept.add(stream, seq, _answer(seq, execution))
            execution.close()
            return self._kept.add(stream, seq, _problem(seq, error))

        settlement = Settlement(self._actor, execution, accepted, answer)
        if not settlement.outcome.done():
            stream.unsettled[seq] = settlement
        return settlement.outcome


def _commands(text: bytes) -> Any:
    try:
        if len(text) <= _DECODED_AT_ONCE:
            return parse(text, Batch).commands
        # The route has made sure of room for all of it.
        return LongBody(memoryview(text), lambda nbytes: None, as_parts=False).read(Batch).commands
    except TapewireError as error:
        return [Malformed(error)]


def _problem(seq: int, error: TapewireError) -> bytes:
    return frames.pack_answer(frames.Answer(seq, problem=error.problem()))


def _answer(seq: int, execution: Execution) -> bytes:
    pool, claimed = execution.context.ledger.pool, 0

    def claim(nbytes: int) -> None:
        nonlocal claimed
        claimed += 2 * nbytes  # the frame is one copy, and the socket makes another
        if not pool.is_under_ceiling(claimed):
            raise pool.no_room("the answer", claimed, pool.in_use)

    try:
        if execution.error is not None:
            # Without an index, the sender knows that none of the frame's commands ran.
            fields = {"index": execution.error_index} if execution.accepted else {}
            return _problem(seq, execution.error.with_fields(**fields))
        return frames.pack_answer(frames.Answer(seq, execution.results), claim)
    except ResourceExhaustedError as error:
        return _problem(seq, error.with_fields(index=execution.accepted - 1))
    finally:
        execution.close()
