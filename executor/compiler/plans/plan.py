"""The plain plan: a simplified graph run kernel by kernel, with no checks, counts or queue between them."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapewire.executor.compiler.plans.layout import ArenaLayout, Storage
from tapewire.executor.compiler.plans.stacks import with_stacks
from tapewire.executor.ir.graph import STEP_BYTES, Graph
from tapewire.executor.ir.graph_ops import LOOP
from tapewire.executor.ops.record import BoundOp, Kernel
from tapewire.executor.overhead import Footprint
from tapewire.executor.runtime.kernels import (
    BETWEEN_KERNELS,
    TIME_SLICE_S,
    Budget,
    Outs,
    Routine,
    Work,
    compute,
    failure,
    view_of,
)
from tapewire.wire.dtypes import Array
from tapewire.wire.pauses import paced


class Planner(NamedTuple):
    """How a plan finds the plans of the graphs inside it, and the routines of its loops and branches."""

    plan_for: Callable[[Graph], "Plan"]
    routine_of: Callable[[BoundOp], Routine]


class Plan:
    """The plain plan: a `Routine` that runs a simplified graph with one NumPy kernel for each step.

    `routines.plan_for` makes it. It owns the graph's memory layout, and keeps nothing from one call to the next.
    """

    def __init__(self, graph: Graph, planner: Planner) -> None:
        self.planner = planner
        self.graph = graph
        self._footprint = Footprint()
        self._footprint.grow(STEP_BYTES * len(graph.specs), "the plan")
        self._layout = ArenaLayout(graph, planner.routine_of)
        self.scratch = self._layout.arena_bytes
        self.overwrites = self._layout.overwrites(atomic=True)
        # Fixed now, because the layout depends on their scratch and on what they overwrite.
        self._routines = self._layout.routines
        steps = graph.steps
        self._keeps_stacks = any(steps[i].bound.op is LOOP for i in self._routines)
        self.cost = sum(self._routines.get(i, step.bound).cost for i, step in enumerate(paced(steps)))
        large = any(spec.large for spec in graph.input_specs + graph.output_specs) or any(
            spec.large for step in paced(steps) for spec in step.bound.inputs + step.bound.outputs
        )
        self.simple = not large and all(routine.simple for routine in self._routines.values())
        self._initial: list[Any] = list(map(graph.constants.get, paced(range(len(graph.specs)))))
        # Small values are NumPy's to free, so each is dropped after the last step that reads it.
        last_reader = {slot: i for i, step in enumerate(paced(steps)) for slot in (*step.outputs, *step.inputs)}
        self._spent: list[tuple[int, ...]] = [()] * len(steps)
        results = set(graph.outputs)
        for slot, i in paced(last_reader.items()):
            if graph.specs[slot].nbytes > 1024 and slot not in results:
                self._spent[i] += (slot,)
        self.temporaries = self._peak_temporaries()

    def _peak_temporaries(self) -> int:
        graph, alive = self.graph, dict[int, int]()
        total = peak = 0
        for i, (bound, _, writes) in enumerate(paced(graph.steps)):
            for slot in writes:
                if not graph.specs[slot].large:
                    total += alive.setdefault(slot, graph.specs[slot].nbytes)
            peak = max(peak, total + self._routines.get(i, bound).temporaries)
            total -= sum(alive.pop(slot, 0) for slot in self._spent[i])
        return peak

    @functools.cached_property
    def loop_overwrites(self) -> tuple[tuple[int, int], ...]:
        """Like `overwrites`, for a caller that does not need its inputs back after a failure."""
        return self._layout.overwrites(atomic=False)

    @functools.cached_property
    def _calls(self) -> list[tuple[Any, ...]]:
        """What `call` needs for each step. Plain tuples unpack faster than named ones, and its loop is hot."""
        calls = []
        for i, (bound, reads, writes) in enumerate(self.graph.steps):
            kernel = _as_kernel(self._routines[i]) if i in self._routines else bound.kernel
            arity = len(reads) if len(reads) < 3 and not bound.op.multiple else 0
            calls.append((kernel, arity, reads, writes, bound, self._spent[i]))
        return calls

    def fused_ops(self) -> list[list[str]]:
        return []

    def call(self, inputs: Sequence[Array]) -> list[Array]:
        values = self._start(inputs)
        try:
            for kernel, arity, reads, writes, bound, spent in self._calls:
                if arity == 2:
                    values[writes[0]] = kernel(values[reads[0]], values[reads[1]])
                elif arity == 1:
                    values[writes[0]] = kernel(values[reads[0]])
                else:
                    result = kernel(*[values[slot] for slot in reads])
                    for slot, array in zip(writes, result if bound.op.multiple else [result], strict=True):
                        values[slot] = array
                for slot in spent:
                    values[slot] = None
        except Exception as error:
            raise failure(bound, error) from None
        return [values[slot] for slot in self.graph.outputs]

    def run(self, inputs: Sequence[Array], outs: Outs, arena: Array | None, budget: Budget) -> Work[list[Array]]:
        if self._keeps_stacks:
            return with_stacks(functools.partial(self._run, inputs, outs, arena), budget)
        return self._run(inputs, outs, arena, budget)

    def _run(self, inputs: Sequence[Array], outs: Outs, arena: Array | None, budget: Budget) -> Work[list[Array]]:
        values = self._start(inputs)
        written = self._layout.written
        deadline = time.perf_counter() + TIME_SLICE_S
        for i, (bound, reads, writes) in enumerate(self.graph.steps):
            if time.perf_counter() > deadline:
                yield BETWEEN_KERNELS
                deadline = time.perf_counter() + TIME_SLICE_S
            arrays = [values[slot] for slot in reads]
            try:
                if bound.quick and not bound.op.multiple:
                    results = [bound.kernel(*arrays)]
                else:
                    targets = [self._place(written.get(slot), slot, outs, arena) for slot in writes]
                    if i in self._routines:
                        part = self._layout.scratch.get(i)
                        inner = arena[part.offset :] if part and arena is not None else None
                        results = yield from self._routines[i].run(arrays, targets, inner, budget)
                    else:
                        results = yield from compute(bound, arrays, targets, budget.threads)
            except Exception as error:
                raise failure(bound, error) from None
            for slot, array in zip(writes, results, strict=True):
                values[slot] = array
            for slot in self._spent[i]:
                values[slot] = None
        results = [values[slot] for slot in self.graph.outputs]
        for k, out in enumerate(outs):
            if out is not None:
                storage = self._layout.filled_by(self.graph.outputs[k])
                if storage is None or storage.output != k:  # an input, a view, or a value returned twice
                    np.copyto(out, results[k])
                results[k] = out
        return results

    def _start(self, inputs: Sequence[Array]) -> list[Any]:
        values = self._initial.copy()
        for slot, array in zip(self.graph.inputs, inputs, strict=True):
            values[slot] = array
        return values

    def _place(self, storage: Storage | None, slot: int, outs: Outs, arena: Array | None) -> Array | None:
        if storage is None:
            return None
        if storage.output is not None:
            return view_of(outs[storage.output], self.graph.specs[slot])
        return view_of(arena, self.graph.specs[slot], storage.offset)


def _as_kernel(routine: Routine) -> Kernel:
    return lambda *inputs: routine.call(inputs)
