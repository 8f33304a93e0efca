"""Runs a repeated segment of eager commands as one plan, wherever no caller could tell the difference.

The segment is traced like a function's body. What would differ is a failure: a plan fails whole, where eager
ops fail one by one. So a plan runs only if it cannot fail, or if it can be tried first with nothing at stake.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import anyio

from tapewire.app.concurrency import submit
from tapewire.app.contexts.segments import Segment
from tapewire.app.contexts.state import ContextState
from tapewire.executor.compiler.passes.flatten import flattened
from tapewire.executor.compiler.passes.index_bounds import check_indices, index_bounds
from tapewire.executor.compiler.routines import plan_for
from tapewire.executor.ir.graph import Graph
from tapewire.executor.ops.spec import Spec, spec_of
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.executor.runtime.engine import Lane
from tapewire.executor.runtime.handles import Handle, ResourceVariable, new_key
from tapewire.gradients.backward import Steps
from tapewire.gradients.functions.interpreter.interpreter import Interpreter
from tapewire.gradients.functions.interpreter.names import Names, Refused
from tapewire.gradients.functions.interpreter.replicas import ReplicaRules
from tapewire.gradients.functions.interpreter.running import run_command
from tapewire.gradients.functions.tracing import STREAM, Capture, Trace, value_of
from tapewire.gradients.indexed_slices import IndexedSlices
from tapewire.wire import commands
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import NotFoundError, ResourceExhaustedError, TapewireError

_SIGHTINGS_BEFORE_TRACING = 2
# Past this, dispatch is nothing beside the kernels, which do better running at once and being cancellable.
_HEAVIEST_COST = 20_000_000
_LONGEST_TRIAL_COST = 5_000_000
_PLANNED_IN_PLACE_OPS = 300
_COMMANDS_PER_TURN = 32


class Replay:
    """A segment, traced for one signature. Its graph takes the uploads, then the captures."""

    def __init__(self) -> None:
        self.sightings = 0
        self.ready = False
        self.replies: list[Any] = []

    def forget(self) -> None:
        if hasattr(self, "function"):
            self.function.forget()

    def trace(
        self,
        segment: Segment,
        context: ContextState,
        uploads: Sequence[Spec],
        read: dict[str, Capture],
        captures: list[Capture],
    ) -> Steps[None]:
        functions = {name: context.function(name) for name in segment.functions}
        trace = Trace(uploads, captures, functions, context.chunk_bytes)
        interpreter = Interpreter(Dispatcher(trace.tracer), Names(), trace, ReplicaRules(context.replicas))
        for name in segment.released:
            interpreter.names.bind(name, Refused(NotFoundError(name)))
        for name, capture in read.items():
            interpreter.names.bind(name, trace.local(capture))
        data = iter(trace.arguments)
        for index, command in enumerate(segment.commands):
            if index % _COMMANDS_PER_TURN == 0:
                yield
            upload = next(data) if getattr(command, "part", None) is not None else None
            result = yield from run_command(interpreter, command, upload)
            if result.handles and command.outputs is None:  # ids that the service makes up differ each time
                return
            self.replies.append(result.reply)
        if any(type(named) is IndexedSlices for named in interpreter.names.by_id.values()):
            return  # a plan's results are whole tensors, which would cost far more than it saves
        self.result_ids = [name for name in segment.written if isinstance(interpreter.names.by_id.get(name), Handle)]
        self.unbound = [name for name in segment.written | segment.released if name not in interpreter.names.by_id]
        self.tapes = {
            c.id: c.id in interpreter.tapes.by_id for c in segment.commands if isinstance(c, commands.Tape) and c.id
        }
        # Each run brings its own captures, and these would be kept alive for nothing.
        self.function = trace.finish(list(map(interpreter.names.tensor, self.result_ids)))._replace(captures=())
        graph, tensors = self.function.graph, [c for c in segment.commands if isinstance(c, commands.Tensor)]
        self.ops = len(graph.steps) - sum(c.part is None and c.source is None for c in tensors)
        if graph.size <= _PLANNED_IN_PLACE_OPS:
            self._plan(graph)
        else:
            submit(context.tasks, anyio.to_thread.run_sync(self._plan, graph), "planning a repeated batch")

    def _plan(self, graph: Graph) -> None:
        with contextlib.suppress(ResourceExhaustedError):  # the commands can do without a plan
            plan = plan_for(flattened(graph))
            self._bounds = index_bounds(plan.graph)
            self.ready = plan.cost <= _HEAVIEST_COST or (plan.simple and plan.cost < float("inf"))

    def run(self, interpreter: Interpreter, lane: Lane, data: list[Array], captures: list[Capture]) -> bool:
        """False if it did nothing, and the commands must be run one by one."""
        inputs = [Handle(spec_of(array), new_key(), array) for array in data] + [value_of(c) for c in captures]
        try:
            lane.admit(self.function.bound, [], [])
            outputs = self._apply(lane, inputs)
        except TapewireError:
            return False
        if outputs is None:
            return False
        lane.engine.kernels_run += self.ops
        results = self.function.write_back(outputs, captures)
        gone = [name for name in self.unbound if name in interpreter.names.by_id]
        interpreter.bind_results(self.result_ids, results, gone)
        for name, remains in self.tapes.items():
            interpreter.tapes.start(name, [], False)
            (interpreter.tapes.spend if remains else interpreter.tapes.drop)(name)
        return True

    def _apply(self, lane: Lane, inputs: list[Handle]) -> list[Handle] | None:
        if self._bounds is not None and check_indices(self._bounds, inputs):
            lane.engine.kernels_run -= 1
            return lane.apply(self.function.bound, inputs, self.function.updates)
        routine = lane.engine.routine_for(self.function.bound)
        if not routine.simple or routine.cost > _LONGEST_TRIAL_COST or any(x.array is None for x in inputs):
            return None
        arrays = routine.call([x.array for x in inputs])
        return [Handle(spec, new_key(), array) for spec, array in zip(self.function.bound.outputs, arrays, strict=True)]


def replay(
    segment: Segment, context: ContextState, interpreter: Interpreter, lane: Lane, data: list[Array]
) -> Steps[list[Any] | None]:
    """The commands' results, or None if they must be run one by one."""
    by_id = interpreter.names.by_id
    if interpreter.tapes.recording or len(interpreter.tapes.by_id) >= context.settings.max_tapes // 2:
        return None
    if any(type(by_id.get(name)) is ResourceVariable for name in segment.written):
        return None
    if any(type(by_id.get(name)) is IndexedSlices for name in segment.read):
        return None
    if any(type(by_id.get(name)) is not Handle for name in segment.released):
        return None
    try:
        read = {name: interpreter.names.find(name) for name in segment.read}
        functions = [context.function(name) for name in segment.functions]
    except TapewireError:
        return None
    captures = list(dict.fromkeys([*(c for function in functions for c in function.captures), *read.values()]))
    if STREAM in captures:
        return None
    for capture in captures:
        # A variable's pending value is as good as computed: if its update fails, it keeps the old one.
        if value_of(capture).error is not None or (type(capture) is Handle and capture.waiters is not None):
            return None
    uploads = [spec_of(array) for array in data]
    places = {capture: i for i, capture in enumerate(captures)}
    signature = (
        *uploads,
        *(function.serial for function in functions),
        *(capture.key if type(capture) is ResourceVariable else capture.spec for capture in captures),
        *(places[capture] for capture in read.values()),
    )
    plan: Replay = segment.replays.get(signature) or segment.replays.add(signature, Replay())
    plan.sightings += 1
    if plan.sightings == _SIGHTINGS_BEFORE_TRACING:
        try:
            yield from plan.trace(segment, context, uploads, read, captures)
        except TapewireError:  # run one by one, the commands will report it
            return None
    return plan.replies if plan.ready and plan.run(interpreter, lane, data, captures) else None
