"""Graphs: ops on tensors of known dtype and shape, with no names, tapes or variables."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import Spec
from tapewire.executor.overhead import Footprint
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle, new_key
from tapewire.executor.runtime.runs import Updates
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import ResourceExhaustedError
from tapewire.wire.limits import FIXED
from tapewire.wire.pauses import RUN_LENGTH, pause

# What a step takes in a graph, and beside it while the graph is being made.
STEP_BYTES, STEP_IN_PROGRESS_BYTES = 250, 450
# A note on a graph whose own cache entry will forget it, so that its callers must not.
CACHED = "cached"


class Step(NamedTuple):
    """An op in a graph. Its inputs and outputs are slots: positions in the graph's `specs`."""

    bound: BoundOp
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A pure computation as a list of steps. A slot is the number of one of its tensors.

    Each slot is set once: by an input, a constant or a step. Steps come after those they read.
    """

    specs: Sequence[Spec]
    inputs: Sequence[int]
    constants: dict[int, Array]
    steps: Sequence[Step]
    outputs: Sequence[int]
    # Graphs that share their steps share this.
    footprint: Footprint | None = None
    # Where other layers cache what they derive from a graph.
    notes: dict[Any, Any] = field(default_factory=dict)

    @functools.cached_property
    def input_specs(self) -> tuple[Spec, ...]:
        return tuple(self.specs[slot] for slot in self.inputs)

    @functools.cached_property
    def output_specs(self) -> tuple[Spec, ...]:
        return tuple(self.specs[slot] for slot in self.outputs)

    @functools.cached_property
    def may_fail(self) -> bool:
        return any(step.bound.may_fail for step in self.steps)

    @functools.cached_property
    def cost(self) -> float:
        return sum(step.bound.cost for step in self.steps)

    @functools.cached_property
    def size(self) -> int:
        """How many ops it has, counting those of the graphs it calls."""
        return len(self.steps) + sum(_size(x.bound) - 1 for x in self.steps if x.bound.op.runs_graphs)

    @functools.cached_property
    def parallel(self) -> bool:
        """Whether it has a parallel tensor anywhere."""
        return any(x.shards for x in self.specs) or any(
            graph.parallel for step in self.steps for graph in subgraphs(step.bound)
        )

    def forget(self) -> None:
        """Empties its caches, and those of the graphs under it.

        They point back at their graph, so it would otherwise stay until Python's collector stops everything.
        """
        under = []
        for step in self.steps:
            if step.bound.op.runs_graphs and not any(CACHED in graph.notes for graph in subgraphs(step.bound)):
                under += subgraphs(step.bound)
                step.bound.notes.clear()
        under += [getattr(note, "graph", note) for note in list(self.notes.values())]
        self.notes.clear()
        for graph in under:
            if isinstance(graph, Graph) and graph.notes:
                graph.forget()

    def with_ends(self, inputs: Sequence[int], outputs: Sequence[int]) -> "Graph":
        return Graph(self.specs, inputs, self.constants, self.steps, outputs, self.footprint)

    def replay(self, dispatcher: Dispatcher, inputs: Sequence[Handle]) -> list[Handle]:
        """Issues the graph's ops again, on other tensors."""
        values = dict(zip(self.inputs, inputs, strict=True))
        values |= {slot: Handle(self.specs[slot], CONSTANT_KEY, array) for slot, array in self.constants.items()}
        for bound, reads, writes in self.steps:
            values.update(zip(writes, dispatcher.apply(bound, [values[slot] for slot in reads]), strict=True))
        return [values[slot] for slot in self.outputs]


def subgraphs(bound: BoundOp) -> list[Graph]:
    return [value for value in bound.attrs.values() if isinstance(value, Graph)] if bound.op.runs_graphs else []


def is_parallel(bound: BoundOp) -> bool:
    return any(x.shards for x in bound.inputs + bound.outputs) or any(graph.parallel for graph in subgraphs(bound))


def _size(bound: BoundOp) -> int:
    return 1 + sum(graph.size for graph in subgraphs(bound))


class Tracer:
    """A backend that writes ops into a graph instead of running them.

    A tensor from outside becomes an input as it is first used, and is listed in `captured`.
    """

    strictly_ordered = False

    def __init__(self) -> None:
        self.captured: list[Handle] = []
        self._slots: dict[Handle, int] = {}
        self._specs: list[Spec] = []
        self._inputs: list[Handle] = []
        self._constants: dict[int, Array] = {}
        self._steps: list[Step] = []
        self._size = 0
        self._kept, self._in_progress = Footprint(), Footprint()

    def placeholder(self, spec: Spec) -> Handle:
        pause()
        self._inputs.append(self._define(Handle(spec, new_key())))
        return self._inputs[-1]

    def apply(self, bound: BoundOp, inputs: list[Handle], updates: Updates = ()) -> list[Handle]:
        pause()
        self._size += _size(bound)
        if self._size > FIXED.max_graph_ops:
            raise ResourceExhaustedError(f"the graph's ops are past {FIXED.named('max_graph_ops')}; use a loop op.")
        weight = 1 + (len(inputs) + 4 * len(bound.outputs)) // 16
        self._kept.grow(weight * STEP_BYTES, "the graph")
        self._in_progress.grow(weight * STEP_IN_PROGRESS_BYTES, "the graph")
        reads = tuple(map(self._slot, inputs))
        outputs = [self._define(Handle(spec, new_key())) for spec in bound.outputs]
        self._steps.append(Step(bound, reads, tuple(self._slots[handle] for handle in outputs)))
        return outputs

    def admit(self, bound: BoundOp, inputs: Sequence[Handle], leaving: Sequence[Handle]) -> None:
        """Memory is checked when the graph is called."""

    def value(self, handle: Handle) -> Array | None:
        return handle.array if handle.key == CONSTANT_KEY else None

    def part(self, outputs: Sequence[Handle]) -> tuple[Graph, list[Handle]]:
        """The graph of just the steps that these tensors follow from, and the tensors that are its inputs."""
        results = [self._slot(handle) for handle in outputs]
        given = {self._slots[handle]: handle for handle in self._inputs + self.captured}
        read, steps = set(results), []
        wanted = {slot for slot in read if slot not in given and slot not in self._constants}
        for step in reversed(self._steps):
            pause()
            if not wanted:
                break
            if not wanted.isdisjoint(step.outputs):
                steps.append(step)
                read.update(step.inputs)
                wanted.difference_update(step.outputs)
                wanted.update(slot for slot in step.inputs if slot not in given and slot not in self._constants)
        inputs = sorted(read & given.keys())
        constants = {slot: self._constants[slot] for slot in read & self._constants.keys()}
        return Graph(self._specs, inputs, constants, steps[::-1], results), [given[slot] for slot in inputs]

    def graph(self, outputs: Sequence[Handle]) -> Graph:
        """Its inputs are the placeholders, then the captured tensors."""
        results = [self._slot(handle) for handle in outputs]
        inputs = [self._slots[handle] for handle in self._inputs + self.captured]
        graph = Graph(self._specs, inputs, self._constants, self._steps, results, self._kept)
        # A cached property holds a lock, and so cannot pause. Those of a long graph get a turn each.
        for summary in ("size", "cost", "may_fail", "parallel") if len(self._steps) > RUN_LENGTH else ():
            pause()
            getattr(graph, summary)
            pause()
        return graph

    def _define(self, handle: Handle) -> Handle:
        self._slots[handle] = len(self._specs)
        self._specs.append(handle.spec)
        return handle

    def _slot(self, handle: Handle) -> int:
        if handle not in self._slots:
            self._define(handle)
            if handle.key == CONSTANT_KEY:
                self._constants[self._slots[handle]] = handle.array
                self._kept.grow(STEP_BYTES + handle.spec.nbytes, "a constant of the graph")
            else:
                self.captured.append(handle)
        return self._slots[handle]
