"""One request's commands on their way through a context."""

import asyncio
import functools
import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tapewire.app.contexts import evaluations, solving
from tapewire.app.contexts.invocation import Answer
from tapewire.app.contexts.replay import replay
from tapewire.app.contexts.segments import Segment
from tapewire.app.contexts.state import ContextState
from tapewire.app.contexts.waits import Completion, Delivery, Drain, Values, Wait
from tapewire.app.turns import as_task
from tapewire.executor.ops.parallel import require_readable
from tapewire.executor.overhead import Footprint
from tapewire.executor.runtime.engine import Lane
from tapewire.executor.runtime.handles import Handle, ResourceVariable
from tapewire.gradients.backward import Steps
from tapewire.gradients.functions.body import releases, writes
from tapewire.gradients.functions.interpreter.names import Refused
from tapewire.gradients.functions.interpreter.running import run_command, tensor_infos
from tapewire.gradients.functions.static import PendingValueError
from tapewire.gradients.functions.table import describe
from tapewire.wire import commands
from tapewire.wire.dtypes import DTYPES, Array, checked_shape
from tapewire.wire.errors import InternalError, InvalidArgumentError, ResourceExhaustedError, TapewireError
from tapewire.wire.json.literals import read_bytes
from tapewire.wire.replies import Done, Fetched, Progress, TensorInfo

_log = logging.getLogger("tapewire")
_DONE = Done()
_COMMANDS_PER_TURN = 64
_COMPUTING = (commands.Op, commands.Derivative, commands.Tensor)
_WAITING = (commands.Read, commands.Sync, commands.Point, commands.Malformed)


@dataclass(slots=True)
class CommandBatch:
    """Commands for one context, from a route, a batch or a frame."""

    commands: Sequence[commands.Runnable]
    scope: str | None = None
    timeout_s: float | None = None
    # The data that `tensor` commands name by `part`: raw bytes, or the array read from a file.
    parts: Sequence[memoryview | Array] = ()
    # The sender has not waited to hear that earlier commands were accepted. So a refusal does not stop the
    # batch but fails the ids it would have made, and only commands that wait have results.
    pipelined: bool = False
    # The commands' text, by which a repeated batch is recognised.
    text: bytes | None = None


class Execution:
    """One batch on its way through a context, and its results.

    `steps` runs in the actor; `conclude` follows once nothing is `pending`; `close` once the reply is out.
    """

    def __init__(self, context: ContextState, request: CommandBatch) -> None:
        self.context = context
        self.request = request
        self.results: list[Any] = []
        self.waits: list[Wait] = []
        # The latest report of each fit or sampler, by its command's index.
        self.progress: dict[int, Progress] = {}
        # The first command to be refused or to fail, and how many commands stand.
        self.error: TapewireError | None = None
        self.error_index = 0
        self.accepted = 0
        self.finished = self.closed = False
        self._places: dict[int, int] = {}
        self._footprint: Footprint | None = None

    def steps(self) -> Steps[None]:
        request, context = self.request, self.context
        if self.closed:
            return
        try:
            context.settings.require("max_batch_commands", len(request.commands), "commands in a batch")
            self.scope = context.scope(request.scope)
        except TapewireError as error:
            self.error, self.finished = error, True
            return
        self.interpreter = self.scope.interpreter
        self.scope.requests += 1
        self.use_lane(self.scope.lane)
        start = time.perf_counter_ns()
        try:
            yield from self._run()
        finally:
            context.engine.timeline.add("requests", _title(request.commands), start, commands=len(request.commands))
            if self.interpreter.tapes.by_id:
                self.interpreter.tapes.count_unswept()
            self.finished = True
            if self.closed:
                self._release()

    def use_lane(self, lane: Lane) -> None:
        self.lane = self.interpreter.dispatcher.backend = lane

    def _run(self) -> Steps[None]:
        request = self.request
        in_step = self.context.options.mode == "sync"
        quiet, run_op = request.pipelined and not in_step, self.interpreter.op
        segments, tapes = self._segments(), self.interpreter.tapes
        remaining = enumerate(request.commands)
        for index, command in remaining:
            if index in segments and (yield from self._replay(segments[index])):
                deque(islice(remaining, len(segments[index].commands) - 1), maxlen=0)
                continue
            if index % _COMMANDS_PER_TURN == _COMMANDS_PER_TURN - 1:
                yield
            try:
                if quiet and type(command) is commands.Op and not command.fetch:
                    try:
                        run_op(command)
                    except PendingValueError:
                        yield from self._interpret(index, command)
                elif type(command) is commands.Read:
                    self._read(index, command)
                else:
                    yield from self._command(index, command, in_step)
            except Exception as raised:
                error = _as_error(raised)
                if not request.pipelined or _waits(command):
                    if self.error is None:
                        self.error, self.error_index = error, index
                    if not request.pipelined:
                        self.accepted = index
                        return
                else:
                    self._poison(command, error)
            if tapes.sweep_is_due():
                tapes.sweep()
        self.accepted = len(request.commands)

    def _segments(self) -> dict[int, Segment]:
        """Sync mode and `abort` order ops by their failures, which a plan does not tell apart."""
        options, text = self.context.options, self.request.text
        if text is None or options.mode == "sync" or options.on_error == "abort":
            return {}
        script = self.context.repeated.sight(text, self.request.commands)
        return script.segments if script else {}

    def _replay(self, segment: Segment) -> Steps[bool]:
        try:
            data = [array for command in segment.uploads if (array := self.data(command)) is not None]
        except TapewireError:
            return False
        results = yield from replay(segment, self.context, self.interpreter, self.lane, data)
        if results is not None and not self.request.pipelined:
            self.results += results
        return results is not None

    def _command(self, index: int, command: commands.Runnable, in_step: bool) -> Steps[None]:
        if computes := in_step and isinstance(command, _COMPUTING):
            self.lane.reopen(self.lane.close_epoch())
        if isinstance(command, commands.BodyCommand):
            result = yield from self._interpret(index, command)
        else:
            result = self._manage(index, command)
        if computes:
            completion = Completion(index, self.lane)
            if index + 1 == len(self.request.commands) and not self.request.pipelined:
                self.waits.append(completion)
            else:
                yield completion.pending()
                try:
                    completion.conclude()
                except TapewireError as failure:
                    if not self.request.pipelined:
                        raise
                    self.lane.note_refusal(failure)
        self.answer(index, command, result)

    def answer(self, index: int, command: commands.Runnable, result: Any) -> None:
        if not self.request.pipelined or _waits(command):
            self._places[index] = len(self.results)
            self.results.append(result)

    def _interpret(self, index: int, command: commands.BodyCommand) -> Steps[Any]:
        """A command that a function's body could hold too."""
        context, tapes = self.context, self.interpreter.tapes
        if type(command) is commands.Tape and command.id not in tapes.by_id:
            tapes.forget_spent(context.settings.max_tapes)
            context.settings.require("max_tapes", len(tapes.by_id) + 1, "tapes")
        data = self.data(command) if type(command) is commands.Tensor else None
        while True:
            try:
                steps = run_command(self.interpreter, command, data)
                result = yield from as_task(steps, context.engine, context.tasks, "backward pass")
                break
            except PendingValueError as pending:
                handle = pending.handle
            yield from self._await(handle)
        if result.infos and getattr(command, "fetch", False):
            self._fetch(index, result.infos, result.handles)
        return result.reply

    def _await(self, handle: Handle) -> Steps[None]:
        """A call's shapes depend on this tensor's value, so the mailbox waits until it is computed."""
        self.context.awaits_value = True
        try:
            while handle.waiters is not None:
                yield self.context.engine.computed(handle)
        finally:
            self.context.awaits_value = False

    def _manage(self, index: int, command: commands.Runnable) -> Any:
        """A command that concerns the context as a whole."""
        context = self.context
        match command:
            case commands.FormulaGrad() | commands.Grad() | commands.Check() | commands.FormulaCheck():
                answer = Answer(evaluations.start(context, self.interpreter.names, command))
                self.waits.append(Delivery(index, answer, lambda reply: self._replace_result(index, reply)))
            case commands.Estimation():
                listener = functools.partial(self.progress.__setitem__, index)
                answer = Answer(solving.start(context, self.interpreter.names, command, self.lane, listener))
                self.waits.append(Delivery(index, answer, lambda reply: self._replace_result(index, reply)))
            case commands.Lane():
                self.use_lane(self.scope.lane_named(command.name))
            case commands.Sync():
                self.waits.append(Drain(index, self.lane, everyone=self.lane is context.root.lane))
                if context.after_sync is not None:
                    self.waits.append(context.after_sync(index))
            case commands.Cancel():
                context.cancel(self.lane, command.all)
            case commands.Function():
                self._limit_function(command)
                return describe(context.functions.define(command, self._capture), with_plans=False)
            case commands.DropFunction():
                context.functions.drop(command.name)
            case commands.Malformed():
                raise command.error
        return _DONE

    def _replace_result(self, index: int, result: Any) -> None:
        self.results[self._places[index]] = result

    def _read(self, index: int, command: commands.Read) -> None:
        handle = self.interpreter.names.tensor(command.id)
        if handle.spec.shards:
            require_readable(repr(command.id), handle.spec)
        if handle.array is None or handle.buffer is not None:
            (fetched,) = self._fetch(index, tensor_infos([command.id], [handle]), [handle])
        else:  # small and computed, so there is nothing to wait for or to pin
            self._count_reply([handle])
            fetched = Fetched(TensorInfo(command.id, handle.spec.dtype_name, handle.spec.shape))
            fetched.array = handle.array
        self.results.append(fetched)

    def _limit_function(self, command: commands.Function) -> None:
        settings, known = self.context.settings, self.context.functions.by_name
        settings.require("max_functions", len(known) + (command.name not in known), "functions")
        settings.require("max_formula_length", len(command.expr or ""), "characters in a formula")
        settings.require("max_batch_commands", len(command.body or ()), "commands in a body")

    def _capture(self, name: str) -> Handle | ResourceVariable:
        """A function outlives its scope, so the work behind what it captures must not end with that."""
        found = self.interpreter.names.find(name)
        if isinstance(found, Handle) and found.waiters is not None:
            self.context.engine.computed(found)
        return found

    def data(self, command: commands.Tensor) -> Array | None:
        if command.part is None:
            return None
        if command.part >= len(self.request.parts):
            detail = f"'part' is {command.part}, but {len(self.request.parts)} binary parts came."
            raise InvalidArgumentError(detail, part=command.part)
        part = self.request.parts[command.part]
        if not isinstance(part, memoryview):
            return part
        has_data = command.value is not None or command.imag is not None or command.base64
        if command.dtype is None or command.shape is None or has_data:
            raise InvalidArgumentError("'part' needs 'dtype' and 'shape', and no other data.")
        array = read_bytes(part, DTYPES[command.dtype], checked_shape(command.shape), command.order)
        # A view would keep the whole frame alive.
        return array if 2 * array.nbytes > memoryview(part.obj).nbytes else array.copy()

    def _fetch(self, index: int, fetched: list[Any], handles: Sequence[Handle | None]) -> list[Any]:
        """Turns a list of tensors' descriptions into one that will hold their values too."""
        self._count_reply(handles)
        fetched[:] = [Fetched(info) if info else None for info in fetched]

        def deliver(arrays: list[Array]) -> None:
            for slot, array in zip(filter(None, fetched), arrays, strict=True):
                slot.array = array

        self.waits.append(Delivery(index, Values(self.context.engine, list(filter(None, handles))), deliver))
        return fetched

    def _count_reply(self, handles: Sequence[Handle | None]) -> None:
        """A large tensor is counted by its buffer, but the reply may be all that keeps a small one."""
        if len(self.results) > _COMMANDS_PER_TURN:
            self._footprint = self._footprint or Footprint()
            self._footprint.grow(sum(x.spec.nbytes for x in handles if x and x.buffer is None), "the reply")

    def _poison(self, command: commands.Runnable, error: TapewireError) -> None:
        """Left as they were, the ids would give later commands some older tensor."""
        self.lane.note_refusal(error)
        names = self.interpreter.names
        names.release([name for name in releases(command) if name in names.by_id])
        for name in writes(command):
            if commands.is_id(name) and not isinstance(names.by_id.get(name), ResourceVariable):
                names.bind(name, Refused(error))
        if isinstance(command, commands.Function):
            self.context.functions.refuse(command.name, error)

    def pending(self) -> asyncio.Future[None] | None:
        for wait in self.waits:
            if (future := wait.pending()) is not None:
                return future
        return None

    def conclude(self) -> None:
        for wait in self.waits:
            if self.error is not None and wait.index > self.error_index:
                break
            try:
                wait.conclude()
            except TapewireError as error:
                self.error, self.error_index = error.with_fields(), wait.index

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            if self.finished:
                self._release()

    def _release(self) -> None:
        self._footprint = None
        while self.waits:
            self.waits.pop().close()
        if hasattr(self, "scope"):
            self.scope.requests -= 1
            self.scope.last_used = time.monotonic()
            if self.request.scope == "once":
                self.scope.close()
        self.context.engine.pump()


def _title(batch: Sequence[commands.Runnable]) -> str:
    """Small ops run within their request and take less time than recording them would, so they have no events."""
    if len(batch) != 1:
        return "batch"
    return batch[0].op[:64] if isinstance(batch[0], commands.Op) else type(batch[0]).__name__


def _waits(command: commands.Runnable) -> bool:
    return isinstance(command, _WAITING) or getattr(command, "fetch", False)


def _as_error(raised: Exception) -> TapewireError:
    if isinstance(raised, TapewireError):
        return raised.with_fields()
    if isinstance(raised, MemoryError):
        return ResourceExhaustedError("the machine has no memory left for this command.")
    _log.error("a command failed unexpectedly", exc_info=raised)
    return InternalError(f"the command failed unexpectedly with {type(raised).__name__}; this is a bug in Tapewire.")
