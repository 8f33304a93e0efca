"""Decides ahead of time where each large value of a graph lives: in an output, or in one shared arena."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from tapewire.executor.compiler.plans.overwrites import Pairs, offered
from tapewire.executor.ir.graph import Graph, Step
from tapewire.executor.ops.record import BoundOp, View
from tapewire.executor.runtime.kernels import Routine, aliases_input
from tapewire.wire.pauses import paced, pause


def aligned(nbytes: int) -> int:
    """Rounded up to whole cache lines."""
    return -(-nbytes // 64) * 64


@dataclass(eq=False)
class Storage:
    """Memory for a value, its views, and the values that overwrite it in turn."""

    nbytes: int
    # The steps that first write it and last read it.
    first: int
    last: int
    # Where it is: one of the graph's inputs or outputs, else at `offset` in the arena.
    input: int | None = None
    output: int | None = None
    offset: int = 0
    # Inputs of the graph that the first step may overwrite.
    may_replace: set[int] = field(default_factory=set)


class ArenaLayout:
    """Gives each large value of a `Plan` its `Storage`. The arena is the one block of scratch that a call gets.

    Values that are never alive together share bytes, and a kernel may write over an input that it reads last.
    """

    def __init__(self, graph: Graph, routine_of: Callable[[BoundOp], Routine]) -> None:
        self._routine_of = routine_of
        self._graph = graph
        # By slot, for large values that are written rather than viewed.
        self.written: dict[int, Storage] = {}
        # By step: the routines of ops that run graphs, and the scratch of those that need some.
        self.routines: dict[int, Routine] = {}
        self.scratch: dict[int, Storage] = {}
        self._storage: dict[int, Storage] = {}
        self._dense = {slot for slot, array in graph.constants.items() if array.flags.c_contiguous}
        # The inputs, and their views that hold the same elements in the same order.
        self._whole = set(graph.inputs)
        last_reads = self._last_reads()
        for i, slot in enumerate(graph.inputs):
            self._storage[slot] = Storage(0, -1, last_reads.get(slot, -1), input=i)
        for index, step in enumerate(graph.steps):
            pause()
            self._place_outputs(index, step, last_reads)
        for k, slot in enumerate(graph.outputs):
            if (storage := self.filled_by(slot)) and storage.output is None:
                storage.output = k
        self.arena_bytes = self._pack()

    def filled_by(self, slot: int) -> Storage | None:
        """The storage of a value that a step writes, or of a reshape of one."""
        return self._storage.get(slot) if slot in self._dense else None

    def overwrites(self, atomic: bool) -> Pairs:
        """(input, output) pairs that may be one array; if `atomic`, written only once nothing can fail."""
        graph = self._graph
        risky = [i for i, step in enumerate(paced(graph.steps)) if step.bound.may_fail or step.bound.op.runs_graphs]
        earliest = max(risky, default=-1) + 1 if atomic else 0

        def allowed(i: int, k: int) -> bool:
            if not atomic and graph.outputs[k] in self._whole:  # it stays where it is
                return self._storage[graph.outputs[k]].input == i
            storage = self.filled_by(graph.outputs[k])
            if storage is None or storage.output != k or storage.first < earliest:
                return False
            return self._storage[graph.inputs[i]].last + (i not in storage.may_replace) <= storage.first

        return offered(graph, allowed)

    def _last_reads(self) -> dict[int, int]:
        """For each slot, the last step that reads it or a view of it. Outputs are read after the last."""
        graph = self._graph
        last = dict.fromkeys(graph.outputs, len(graph.steps))
        for index, step in zip(reversed(range(len(graph.steps))), paced(reversed(graph.steps)), strict=True):
            for position, slot in enumerate(step.inputs):
                until = index
                if position < len(step.outputs) and aliases_input(step.bound, position, True):
                    until = last.get(step.outputs[position], index)
                last[slot] = max(last.get(slot, index), until)
        return last

    def _place_outputs(self, index: int, step: Step, last_reads: dict[int, int]) -> None:
        bound = step.bound
        routine = None
        if bound.op.runs_graphs:
            routine = self.routines[index] = self._routine_of(bound)
            if routine.scratch:
                self.scratch[index] = Storage(routine.scratch, index, index)
        if not any(spec.large for spec in bound.outputs):
            return
        sources = [self._storage.get(slot) for slot in step.inputs]
        reads = Counter(sources)
        ending = {
            position: source
            for position, source in enumerate(sources)
            if source and source.last == index and reads[source] == 1
        }
        for k, slot in enumerate(step.outputs):
            if not bound.outputs[k].large:
                continue
            last = last_reads.get(slot, index)
            if bound.op.view is not None and self._can_view(step, k):
                if source := sources[k]:
                    self._storage[slot] = source
                for alike in (self._dense, self._whole):
                    if step.inputs[k] in alike and bound.op.view is not View.STRIDED:
                        alike.add(slot)
                continue
            donors = [i for i, output in (routine or bound).overwrites if output == k and i in ending]
            if bound.op.updates:  # better in place on the variable than on its increment
                donors = [i for i in donors if i == k]
            own = next((i for i in donors if step.inputs[i] in self._dense and ending[i].input is None), None)
            if own is None:
                storage = Storage(bound.outputs[k].nbytes, index, last)
                whole = (ending[i].input for i in donors if step.inputs[i] in self._whole)
                storage.may_replace = {i for i in whole if i is not None}
            else:
                storage = ending.pop(own)
                storage.last = last
            self.written[slot] = self._storage[slot] = storage
            self._dense.add(slot)

    def _can_view(self, step: Step, k: int) -> bool:
        # An input's layout is unknown until run time; NumPy's reshape copies it by itself if it must.
        return aliases_input(step.bound, k, step.inputs[k] in self._dense or step.inputs[k] in self._whole)

    def _pack(self) -> int:
        """First fit, in order of birth."""
        storages = [s for s in dict.fromkeys([*self.written.values(), *self.scratch.values()]) if s.output is None]
        alive: list[Storage] = []
        total = 0
        for storage in sorted(storages, key=lambda s: (s.first, -s.nbytes)):
            pause()
            alive = sorted((other for other in alive if other.last >= storage.first), key=lambda s: s.offset)
            for other in alive:
                if storage.offset + storage.nbytes <= other.offset:
                    break
                storage.offset = aligned(other.offset + other.nbytes)
            alive.append(storage)
            total = max(total, storage.offset + storage.nbytes)
        return total
