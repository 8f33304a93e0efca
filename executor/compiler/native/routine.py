"""A compiled program as a `Routine`."""

import ctypes
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapewire.executor.compiler.native import teams
from tapewire.executor.compiler.native.driver import Driver
from tapewire.executor.compiler.native.host import TargetCpu
from tapewire.executor.compiler.native.llvm import entry, jit
from tapewire.executor.compiler.native.llvm.ir import Module
from tapewire.executor.compiler.native.loops import FAILED, PAUSED, STOPPED, Stop, TooMany, Unmet
from tapewire.executor.compiler.native.lowering.tensors import Allocation, LazyTensor
from tapewire.executor.compiler.native.nests.instructions import ControlFlow, Interpreted, NativeProgram
from tapewire.executor.compiler.native.stages import in_stages
from tapewire.executor.compiler.plans.loops import too_many_iterations
from tapewire.executor.compiler.plans.plan import Plan
from tapewire.executor.compiler.plans.stacks import Stacks, with_stacks
from tapewire.executor.ir.graph_ops import LOOP
from tapewire.executor.ops.arrays.views import unmet
from tapewire.executor.ops.record import INLINE_COST
from tapewire.executor.ops.spec import LARGE_BYTES
from tapewire.executor.overhead import Footprint
from tapewire.executor.runtime.buffers import aligned_bytes
from tapewire.executor.runtime.inline import Attemptable, RunTimes
from tapewire.executor.runtime.kernels import (
    BETWEEN_KERNELS,
    TIME_SLICE_S,
    Budget,
    Outs,
    Routine,
    Work,
    compute,
    failure,
    finish,
    part_count,
    unless,
)
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InternalError, InvalidArgumentError

# What stays of a compilation, for each step of its graph and each line of its IR.
_STEP_BYTES, _LINE_BYTES = 400, 30
_ENTRY_COST = 2_000
_MAX_OWN_BLOCK = 4 * LARGE_BYTES
# On the event loop, loops look at the clock more often.
_ATTEMPT_FUEL = entry.FUEL // 4
_StacksEntry = ctypes.c_int64 * 3


class NativePlan(Attemptable):
    """A `Routine` that runs a graph as machine code, in stages that Python starts one after another.

    It owns the loaded code, and runs the `fallback` in its place if a check fails. `TieredPlan` calls it.
    """

    def __init__(
        self, plain: Plan, program: NativeProgram, host: TargetCpu, fallback: Callable[[], Routine] | None, draft: bool
    ) -> None:
        self.graph = graph = plain.graph
        self.program = program
        self._fallback = fallback or (lambda: plain)
        self._is_optimistic = fallback is not None
        module = Module(host)
        driver = Driver(module, program)
        stages = in_stages(program.instructions)
        names = {i: f"stage{i}" for i, stage in enumerate(stages) if not isinstance(stage[0], Interpreted)}
        for i, name in names.items():
            (driver.define_team if teams.is_shared(stages[i]) else driver.define_run)(name, stages[i])
        self._names, self._host = names, host
        self._load(module.text(), draft)
        self._footprint = Footprint(_STEP_BYTES * graph.size + _LINE_BYTES * self._code.lines)
        self._enter = entry.entrance()
        self._stages = [(stage[0], teams.workload(stage)) for stage in stages]
        self._constants = tuple(buffer.constant for buffer in driver.constants)
        self._nbytes = sum(buffer.nbytes for buffer in (*program.inputs, *program.outputs, *driver.constants))
        self._stops, self._entries, self._base = driver.stops, driver.entries, driver.base
        self._keeps_stacks = bool(driver.entries) or any(step.bound.op is LOOP for step in graph.steps)
        self._results = [(spec.shape, spec.dtype) for spec in graph.output_specs]

        self._block_bytes = entry.SLACK_BYTES + driver.base + program.frame_bytes
        large = any(spec.large for spec in graph.input_specs + graph.output_specs)
        most_outside_arena = LARGE_BYTES if plain.scratch else _MAX_OWN_BLOCK
        self.scratch = self._block_bytes if self._block_bytes > most_outside_arena else 0
        # For a call that has no room for that.
        self.leaner = plain if plain.scratch < self.scratch else None
        interpreted = (step for step in program.instructions if isinstance(step, Interpreted))
        self.temporaries = max(((step.routine or step.bound).temporaries for step in interpreted), default=0)
        self.cost = _ENTRY_COST + program.cost
        self.overwrites = self.loop_overwrites = program.overwrites
        self.simple = not large and self._block_bytes <= _MAX_OWN_BLOCK and self.cost < INLINE_COST
        alone = len(stages) == 1 and program.wholly_native and not (teams.is_shared(stages[0]) or self._keeps_stacks)
        self._is_one_call = alone
        self._times = RunTimes(self.cost, any(shared for _, shared in self._stages))
        self.inline_s = self._times.inline_s() if program.wholly_native else math.inf

    def _load(self, text: str, draft: bool) -> None:
        self._code = code = jit.load(text, list(self._names.values()), self._host, draft)
        self._functions = {i: entry.entry_to(code, name) for i, name in self._names.items()}
        self._drafted_text = text if code.is_draft else None

    def finish_compiling(self) -> None:
        """Replaces a draft. A paused loop keeps all its state in the frame, so it goes on in the new code."""
        if self._drafted_text is not None:
            self._load(self._drafted_text, draft=False)

    def fused_ops(self) -> list[list[str]]:
        return self.program.fused_ops()

    def call(self, inputs: Sequence[Array]) -> list[Array]:
        if not self._is_one_call:
            return finish(self.run(inputs, [None] * len(self._results), aligned_bytes(self.scratch), Budget(1, 0)))
        results = [np.empty(shape, dtype) for shape, dtype in self._results]
        block = np.empty(self._block_bytes, np.uint8)
        inputs, status = self._start(block, inputs, results, self._functions[0])
        if status:
            return finish(self.run(inputs, results, block, Budget(1, 0)))
        return results

    def pinned_to(self, inputs: Sequence[Array]) -> "Pinned | None":
        """For a simple plan that is one call, on contiguous arrays."""
        if not (self.simple and self._is_one_call and all(x.flags.c_contiguous for x in inputs)):
            return None
        results, block = self._memory_for([None] * len(self._results), None)
        if self._start(block, inputs, results, None)[1] == entry.REFUSED:
            return None
        return Pinned(self._functions[0], lambda: self._start(block, inputs, results, None)[1], results)

    def attempt(self, inputs: Sequence[Array], outs: Outs, arena: Array | None, budget: Budget) -> list[Array] | None:
        start, (results, block) = time.perf_counter(), self._memory_for(outs, arena)
        if self._is_one_call and self.cost < _ATTEMPT_FUEL:
            passed = not self._start(block, inputs, results, self._functions[0])[1]
        else:
            work = self._stages_on(inputs, results, block, _ATTEMPT_FUEL, budget)
            passed = bool(finish(unless(work, lambda: time.perf_counter() > start + TIME_SLICE_S, keep_inputs=False)))
        self._note_time(start, 1)
        return results if passed else None

    def run(self, inputs: Sequence[Array], outs: Outs, arena: Array | None, budget: Budget) -> Work[list[Array]]:
        start, (results, block) = time.perf_counter(), self._memory_for(outs, arena)
        if (yield from self._stages_on(inputs, results, block, entry.FUEL, budget)):
            self._note_time(start, budget.threads)
            return results
        return (yield from self._run_plainly(inputs, results, budget))

    def _note_time(self, start: float, threads: int) -> None:
        if self.program.wholly_native:
            self._times.add(time.perf_counter() - start, threads)
            self.inline_s = self._times.inline_s()

    def _memory_for(self, outs: Outs, arena: Array | None) -> tuple[list[Array], Array]:
        results = [np.empty(*result) if out is None else out for result, out in zip(self._results, outs, strict=True)]
        return results, arena if self.scratch and arena is not None else np.empty(self._block_bytes, np.uint8)

    def _stages_on(
        self, inputs: Sequence[Array], results: list[Array], block: Array, fuel: int, budget: Budget
    ) -> Work[bool]:
        """Whether all its checks passed."""
        run = functools.partial(self._run_stages, inputs, results, block, fuel)
        return with_stacks(run, budget) if self._keeps_stacks else run(budget)

    def _run_stages(
        self, inputs: Sequence[Array], results: list[Array], block: Array, fuel: int, budget: Budget
    ) -> Work[bool]:
        inputs, frame = self._start(block, inputs, results, None)
        if frame == entry.REFUSED:
            raise InternalError(f"a plan for {list(self.graph.input_specs)} was given arrays of other sizes.")
        if self._entries:
            ctypes.memset(frame + self._entries.start, 0, self._entries.stop - self._entries.start)
        memory, deadline = None, time.perf_counter() + TIME_SLICE_S
        for i, (first, shared) in enumerate(self._stages):
            if time.perf_counter() > deadline:
                yield BETWEEN_KERNELS
                deadline = time.perf_counter() + TIME_SLICE_S
            if isinstance(first, Interpreted):
                if memory is None:
                    memory = _Memory(inputs, results, block[frame - block.ctypes.data + self._base :])
                try:
                    yield from _interpret(first, memory, budget)
                    continue
                except InvalidArgumentError:
                    if first.routine is None or not self._is_optimistic:
                        raise
                    status = FAILED  # perhaps only at a check that stands for a mask
            elif shared:
                # A part may outlive this generator, so it holds the code and the memory itself.
                part = functools.partial(_share, self._functions[i], frame, (self, block, inputs, results))
                yield from _as_a_team(part, frame, shared, budget.threads, isinstance(first, ControlFlow))
                status = teams.status_of(frame)
            else:
                while (status := self._functions[i](frame, fuel)) == PAUSED or status >= STOPPED:
                    if status == PAUSED:
                        yield None
                    else:
                        _attend(self._stops[status - STOPPED], frame, budget.stacks)
            if status == FAILED:
                return False
        return True

    def _start(
        self, block: Array, inputs: Sequence[Array], results: list[Array], function: Any
    ) -> tuple[Sequence[Array], int]:
        """The inputs, copied if they were not contiguous, and what `entry.entrance` returns for them."""
        try:
            return inputs, self._enter((block, *inputs, *results, *self._constants), self._nbytes, function)
        except ValueError:
            inputs = [np.asarray(x, order="C") for x in inputs]
            return inputs, self._enter((block, *inputs, *results, *self._constants), self._nbytes, function)

    def _run_plainly(self, inputs: Sequence[Array], results: list[Array], budget: Budget) -> Work[list[Array]]:
        """Generated code knows only that a check failed. The plain plan meets the same values, and says why."""
        plain, specs = self._fallback(), self.graph.output_specs
        nbytes = plain.scratch + plain.temporaries + sum(spec.nbytes for spec in specs)
        with budget.borrowed("finding which of a function's checks failed", nbytes):
            outs = [np.empty(spec.shape, spec.dtype) if spec.large else None for spec in specs]
            found = yield from plain.run(inputs, outs, aligned_bytes(plain.scratch), budget)
        # Its rounding differs a little, so on the very edge of a check it may pass.
        for result, array in zip(results, found, strict=True):
            result[...] = array
        return results


class Pinned:
    """A plan's code with every address set once, for a caller that only changes what the inputs hold.

    Each call overwrites `results`, and releases the GIL.
    """

    def __init__(self, function: Any, new_frame: Callable[[], int], results: list[Array]) -> None:
        self.results, self._new_frame = results, new_frame
        self._call = functools.partial(function, ctypes.c_void_p(new_frame()), ctypes.c_int64(entry.FUEL))

    def succeeds(self) -> bool:
        """If not, a check failed or a loop ran long, and the call must be made in the usual way."""
        if self._call():
            self._new_frame()  # in the same place, but not in the middle of a loop
            return False
        return True


def _attend(stop: Stop, frame: int, stacks: Stacks) -> None:
    if isinstance(stop, TooMany):
        raise too_many_iterations(stop.limit)
    if isinstance(stop, Unmet):
        raise unmet(stop.message, ctypes.c_double.from_address(frame + entry.UNMET_AT).value)
    numbers = _StacksEntry.from_address(frame + stop.entry)
    numbers[0], numbers[1] = stacks.grown(numbers[0], stop.record, numbers[2])


def _share(function: Any, frame: int, held: object, most: int) -> None:
    function(frame, most)


def _as_a_team(
    part: Callable[[int], None], frame: int, load: teams.Workload, threads: int, is_loop: bool
) -> Work[None]:
    """`part` takes the most chunks that it may compute. A long loop goes in rounds, so that it can be cancelled."""
    teams.reset(frame)
    if is_loop:
        count, most = min(threads, load.widest), math.ceil(load.chunks * teams.ROUND_COST / load.cost)
    else:
        count = min(max(part_count(load.cost, threads), threads), load.widest)
        most = load.chunks if count <= threads else -(-load.chunks // count)
    while teams.chunks_done(frame) < load.chunks and not teams.status_of(frame):
        if count == 1:
            part(most)
        else:
            yield [functools.partial(part, most)] * count
        if is_loop and teams.chunks_done(frame) < load.chunks:
            yield None


class _Memory:
    """NumPy's view of a running program's buffers."""

    def __init__(self, inputs: Sequence[Array], outputs: Sequence[Array], frame: Array) -> None:
        self._inputs, self._outputs, self._frame = inputs, outputs, frame

    def view(self, x: LazyTensor) -> Array:
        if 0 in x.shape:
            return np.empty(x.shape, x.dtype)
        holder, start = self._find(x.memory)
        width = x.dtype.itemsize
        strides = [step * width for step in x.detail.steps]
        return np.ndarray(x.shape, x.dtype, holder, start + x.detail.offset * width, strides)

    def bytes_of(self, scratch: Allocation) -> Array:
        return self._frame[scratch.offset : scratch.offset + scratch.size]

    def _find(self, buffer: Allocation) -> tuple[Array, int]:
        if buffer.input is not None:
            return self._inputs[buffer.input], 0
        if buffer.output is not None:
            return self._outputs[buffer.output], 0
        return (self._frame, buffer.offset) if buffer.constant is None else (buffer.constant, 0)


def _interpret(step: Interpreted, memory: _Memory, budget: Budget) -> Work[None]:
    bound, inputs, targets = step.bound, list(map(memory.view, step.inputs)), list(map(memory.view, step.outputs))
    outs = [target if spec.large else None for target, spec in zip(targets, bound.outputs, strict=True)]
    try:
        if step.routine is None:
            results = yield from compute(bound, inputs, outs, budget.threads)
        else:
            arena = memory.bytes_of(step.scratch) if step.scratch else None
            results = yield from step.routine.run(inputs, outs, arena, budget)
    except Exception as error:
        raise failure(bound, error) from None
    for target, result, out in zip(targets, results, outs, strict=True):
        if out is None:
            target[...] = result
