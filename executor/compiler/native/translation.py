"""Translates a simplified graph into a program."""

from collections.abc import Callable, Sequence

from tapewire.executor.compiler.native.host import TargetCpu
from tapewire.executor.compiler.native.lowering import linalg, matmul, sequences, softmax  # noqa: F401
from tapewire.executor.compiler.native.lowering.affine import dense
from tapewire.executor.compiler.native.lowering.builder import CHECK, Builder
from tapewire.executor.compiler.native.lowering.rules import lower
from tapewire.executor.compiler.native.lowering.tensors import Allocation, LazyTensor, Task
from tapewire.executor.compiler.native.nests.fusion import Group, fuse
from tapewire.executor.compiler.native.nests.instructions import (
    Assertion,
    ControlFlow,
    Instruction,
    Interpreted,
    Launch,
    NativeProgram,
    Pointer,
)
from tapewire.executor.compiler.native.nests.nesting import launches
from tapewire.executor.compiler.native.nests.placement import place
from tapewire.executor.compiler.native.pacing import NotCompiledError, yield_gil
from tapewire.executor.compiler.native.procedures.procedure import Procedure
from tapewire.executor.compiler.passes.optimistic import optimistic
from tapewire.executor.compiler.passes.simplify import simplified
from tapewire.executor.compiler.plans.layout import aligned
from tapewire.executor.ir.graph import Graph, subgraphs
from tapewire.executor.ir.graph_ops import IF
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.kernels import Routine
from tapewire.wire.dtypes import DTYPES

# The most formulas in a loop. A cut costs memory traffic, which only matters for large tensors.
_FUSION_LIMIT_SMALL = 128
_FUSION_LIMIT_LARGE = 1024
# A loop whose iteration takes longer than this loses little to Python, and gains the other cores.
_NATIVE_ITERATION_COST = 150_000
_MAX_LAZY_ITEMS = 400_000
_BYTE = DTYPES["uint8"]


class Translator:
    """Lowers a graph's steps, fuses them into loops, and places their buffers, for `compilation.compiled`.

    It keeps the programs of the branches and loop bodies that it meets, so that each is translated once.
    """

    def __init__(
        self, host: TargetCpu, routine_of: Callable[[BoundOp], Routine], fusion_limit: int | None, hopeful: bool
    ) -> None:
        """`routine_of` serves the graph ops that stay with Python. If `hopeful`, masks are left out."""
        self._hopeful = hopeful
        self._host = host
        self._routine_of = routine_of
        self._fusion_limit = fusion_limit
        self._bodies: dict[Graph, NativeProgram] = {}

    def translate(self, graph: Graph) -> NativeProgram:
        graph = optimistic(graph) if self._hopeful else graph
        large = any(spec.large for step in graph.steps for spec in step.bound.outputs)
        fusion_limit = self._fusion_limit or (_FUSION_LIMIT_LARGE if large else _FUSION_LIMIT_SMALL)
        b = Builder(self._host, fusion_limit)
        inputs = [Allocation(spec.dtype, spec.size, input=i) for i, spec in enumerate(graph.input_specs)]
        values = {slot: b.load(x, graph.specs[slot].shape) for slot, x in zip(graph.inputs, inputs, strict=True)}
        values |= {slot: b.constant(graph.specs[slot], array) for slot, array in graph.constants.items()}
        for b.origin, (bound, reads, writes) in enumerate(graph.steps):
            yield_gil()
            if len(b.items) > _MAX_LAZY_ITEMS:
                raise NotCompiledError("the graph is too long")
            values.update(zip(writes, self._lower(b, bound, [values[slot] for slot in reads]), strict=True))
        b.origin = -1
        outputs = [b.output(values[slot], k) for k, slot in enumerate(graph.outputs)]
        names = [step.bound.op.name for step in graph.steps]
        instructions: list[Instruction] = []
        for work in fuse(b.items, outputs, fusion_limit):
            if not isinstance(work, Group):
                instructions.append(self._instruction(work, names[work.origin]))
            elif 0 not in work.shape:
                instructions += launches(work, self._host, names)
        return place(graph, instructions, inputs, outputs)

    def _lower(self, b: Builder, bound: BoundOp, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        if (lowered := lower(b, bound, inputs)) is not None:
            return lowered
        if not bound.op.runs_graphs:
            return b.task(bound, inputs, bound.outputs, risky=bound.may_fail)
        bodies = self._native_bodies(bound)
        # Native code takes contiguous inputs, and a loop would copy any other in each iteration.
        return b.task((bound, bodies) if bodies else bound, list(map(b.contiguous, inputs)), bound.outputs, risky=True)

    def _native_bodies(self, bound: BoundOp) -> list[NativeProgram] | None:
        graphs = [simplified(graph) for graph in subgraphs(bound)]
        if any(spec.size == 0 for spec in bound.inputs + bound.outputs) or bound.attrs.get("length") == 0:
            return None
        # A loop copies its carries in each iteration.
        if bound.op is not IF and any(spec.large for graph in graphs for spec in graph.output_specs):
            return None
        for graph in graphs:
            if graph not in self._bodies:
                self._bodies[graph] = self.translate(graph)
        bodies = [self._bodies[graph] for graph in graphs]
        return bodies if all(map(_suits_a_native_loop, bodies)) else None

    def _instruction(self, task: Task, name: str) -> Instruction:
        reads, writes = [x.memory for x in task.inputs], [x.memory for x in task.outputs]
        pointers = [Pointer(x.memory, x.detail.offset) for x in task.inputs]
        if task.what is CHECK:
            return Assertion(reads, writes, pointers[0])
        if isinstance(task.what, Procedure):
            return Launch(reads, writes, task.what, [*pointers, *map(Pointer, writes)], [name])
        if isinstance(task.what, BoundOp):
            return self._interpreted(task, reads, writes)
        bound, bodies = task.what
        staged = 0 if bound.op is IF else 64 + sum(aligned(x.nbytes) for x in bodies[0].outputs)
        scratch = Allocation(_BYTE, staged + max(body.frame_bytes for body in bodies))
        return ControlFlow(reads, [*writes, scratch], bound, bodies, pointers, writes, scratch)

    def _interpreted(self, task: Task, reads: list[Allocation], writes: list[Allocation]) -> Interpreted:
        bound = task.what
        routine = self._routine_of(bound) if bound.op.runs_graphs else None
        scratch = Allocation(_BYTE, routine.scratch) if routine and routine.scratch else None
        shares = [
            (reads[i], writes[k])
            for i, k in (routine or bound).overwrites
            if bound.outputs[k].large and _is_all_of_its_buffer(task.inputs[i]) and reads.count(reads[i]) == 1
        ]
        written = [*writes, scratch] if scratch else writes
        return Interpreted(reads, written, bound, routine, task.inputs, task.outputs, scratch, shares=shares)


def _is_all_of_its_buffer(x: LazyTensor) -> bool:
    return x.detail == dense(x.shape) and x.size == x.memory.size


def _suits_a_native_loop(body: NativeProgram) -> bool:
    launched = sum(instruction.cost for instruction in body.instructions if isinstance(instruction, Launch))
    return body.wholly_native and launched < _NATIVE_ITERATION_COST
