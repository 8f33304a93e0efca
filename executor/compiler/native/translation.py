"""Translates a simplified graph into a program."""

from collections import Counter
from collections.abc import Callable, Sequence

from tapewire.executor.compiler.native.host import TargetCpu
from tapewire.executor.compiler.native.lowering import (  # noqa: F401
    convolution,
    formulas,
    indexed,
    linalg,
    matmul,
    powers,
    sequences,
    softmax,
)
from tapewire.executor.compiler.native.lowering.affine import dense, squeezed
from tapewire.executor.compiler.native.lowering.builder import BARRIER, CHECK, Builder
from tapewire.executor.compiler.native.lowering.complex_parts import as_reals
from tapewire.executor.compiler.native.lowering.rules import Requirement, lower
from tapewire.executor.compiler.native.lowering.tensors import Allocation, Kind, LazyTensor, PartialWrite, Task, Write
from tapewire.executor.compiler.native.nests.fusion import Group, fuse
from tapewire.executor.compiler.native.nests.instructions import (
    Assertion,
    ControlFlow,
    Copy,
    Instruction,
    Interpreted,
    Launch,
    NativeProgram,
    Pointer,
)
from tapewire.executor.compiler.native.nests.nesting import launches
from tapewire.executor.compiler.native.nests.placement import place
from tapewire.executor.compiler.native.pacing import NotCompiledError, yield_gil
from tapewire.executor.compiler.native.procedures.procedure import CHUNK_COST, SCAN_CHUNK_COST, Procedure
from tapewire.executor.compiler.native.teams import repays_a_team
from tapewire.executor.compiler.passes.complex_parts import in_real_parts
from tapewire.executor.compiler.passes.loops.in_place import PartialWrites, is_big
from tapewire.executor.compiler.passes.loops.products import products_after_loops
from tapewire.executor.compiler.passes.optimistic import optimistic
from tapewire.executor.compiler.passes.simplify import runnable
from tapewire.executor.compiler.plans.layout import aligned
from tapewire.executor.ir.graph import Graph, subgraphs
from tapewire.executor.ir.graph_ops import IF, SCAN, TURNS, loop_of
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
        self,
        host: TargetCpu,
        routine_of: Callable[[BoundOp], Routine],
        fusion_limit: int | None,
        hopeful: bool,
        has_room: bool,
    ) -> None:
        """`routine_of` serves the graph ops that stay with Python. If `hopeful`, masks are left out.

        If it `has_room`, it may spend memory to save time.
        """
        self._hopeful, self._has_room = hopeful, has_room
        self._host = host
        self._routine_of = routine_of
        self._fusion_limit = fusion_limit
        self._bodies: dict[tuple[Graph, int], NativeProgram] = {}

    def translate(self, graph: Graph, is_body: bool = False, chunk_cost: int = CHUNK_COST) -> NativeProgram:
        graph = in_real_parts(graph)
        graph = optimistic(graph) if self._hopeful else graph
        if self._has_room:
            graph = products_after_loops(graph, runnable)
        large = any(spec.large for step in graph.steps for spec in step.bound.outputs)
        fusion_limit = self._fusion_limit or (_FUSION_LIMIT_LARGE if large else _FUSION_LIMIT_SMALL)
        b = Builder(self._host, fusion_limit)
        inputs = [Allocation.of(spec, input=i) for i, spec in enumerate(graph.input_specs)]
        values = {slot: b.whole(x, graph.specs[slot]) for slot, x in zip(graph.inputs, inputs, strict=True)}
        values |= {slot: b.constant(graph.specs[slot], array) for slot, array in graph.constants.items()}
        self._lower_steps(b, graph, values)
        results = [as_reals(b, values[slot]) for slot in graph.outputs]
        # In a loop, an input that is handed on is most likely in its place already.
        copied = {k: x.memory for k, x in enumerate(results) if is_big(graph.output_specs[k]) and _is_an_input(x)}
        copied = copied if is_body else {}
        outputs = [
            Allocation(x.dtype, x.size, output=k) if k in copied else b.output(x, k) for k, x in enumerate(results)
        ]
        names = [step.bound.op.name for step in graph.steps]
        instructions: list[Instruction] = []
        for work in fuse(b.items, outputs, fusion_limit):
            if not isinstance(work, Group):
                instructions += self._instructions(work, names)
            elif 0 not in work.shape:
                instructions += launches(work, self._host, names, chunk_cost)
        instructions += [Copy([x], [outputs[k]], Pointer(x), shares=[(x, outputs[k])]) for k, x in copied.items()]
        return place(graph, instructions, inputs, outputs)

    def _lower_steps(self, b: Builder, graph: Graph, values: dict[int, LazyTensor]) -> None:
        """What is read from a tensor that is then written in part is stored first, so that the tensor is free."""
        writes, stored = PartialWrites(graph), list[LazyTensor]()
        pending = Counter(slot for targets in writes.writers.values() for slot in targets)
        for b.origin, step in enumerate(graph.steps):
            yield_gil()
            if len(b.items) > _MAX_LAZY_ITEMS:
                raise NotCompiledError("the graph is too long")
            pending.subtract(writes.writers.get(step, ()))
            if step in writes.writers and stored:
                b.task(BARRIER, stored, [])
                stored = []
            results = self._lower(b, step.bound, [values[slot] for slot in step.inputs])
            if not step.bound.op.runs_graphs and any(pending[slot] for slot in writes.read_by(step)):
                results = [_stored(b, x) for x in results]
                stored += results
            values.update(zip(step.outputs, results, strict=True))
        b.origin = -1

    def _lower(self, b: Builder, bound: BoundOp, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        if (lowered := lower(b, bound, inputs)) is not None:
            return lowered
        if not bound.op.runs_graphs:
            return b.task(bound, inputs, bound.outputs, risky=bound.may_fail)
        bodies = self._native_bodies(bound)
        # Native code takes contiguous inputs, and a loop would copy any other in each iteration.
        return b.task((bound, bodies) if bodies else bound, list(map(b.contiguous, inputs)), bound.outputs, risky=True)

    def _native_bodies(self, bound: BoundOp) -> list[NativeProgram] | None:
        graphs, length = subgraphs(bound), bound.attrs.get("length")
        if any(spec.size == 0 for spec in bound.inputs + bound.outputs) or length == 0 or length is TURNS:
            return None
        bodies = [self._body(graph, CHUNK_COST) for graph in graphs]
        if not all(map(_suits_a_native_loop, bodies)):
            return None
        is_flat = not any(isinstance(step, ControlFlow) for step in bodies[0].instructions)
        if bound.op is SCAN and is_flat and repays_a_team(bodies[0].cost, bound.attrs["length"]):
            shared = self._body(graphs[0], SCAN_CHUNK_COST)
            return [shared] if _suits_a_native_loop(shared) else None
        return bodies

    def _body(self, graph: Graph, chunk_cost: int) -> NativeProgram:
        if (graph, chunk_cost) not in self._bodies:
            self._bodies[graph, chunk_cost] = self.translate(runnable(graph), True, chunk_cost)
        return self._bodies[graph, chunk_cost]

    def _instructions(self, task: Task, names: Sequence[str]) -> Sequence[Instruction]:
        reads, writes = [x.memory for x in task.inputs], [x.memory for x in task.outputs]
        pointers = [Pointer(x.memory, x.detail.offset) for x in task.inputs]
        if task.what is BARRIER:
            return []
        if task.what is CHECK:
            return [Assertion(reads, writes, pointers[0])]
        if isinstance(task.what, Requirement):
            return [Assertion(reads, writes, pointers[0], task.what.message, pointers[1])]
        if isinstance(task.what, Procedure):
            return [Launch(reads, writes, task.what, [*pointers, *map(Pointer, writes)], [names[task.origin]])]
        if isinstance(task.what, BoundOp):
            return [self._interpreted(task, reads, writes)]
        if isinstance(task.what, PartialWrite):
            (target, combine, step), (_, values, *indices) = task.what, task.inputs
            write = Write(values, writes[0], target, task.origin, combine, next(iter(indices), None), step, True)
            copy = Copy(reads[:1], writes, pointers[0], shares=_shares(task, [(0, 0)]))
            return [copy, *launches(Group(0, squeezed(values.shape), [write]), self._host, names)]
        bound, bodies = task.what
        if bound.op is IF:
            changed = sorted(bodies[0].continued | bodies[1].continued)
            staged, pairs = [], [(i + 1, k) for i, k in changed if all(body.may_share(i, k) for body in bodies)]
        else:
            carries = range(loop_of(bound).carries)
            staged, pairs = [k for k in carries if not bodies[0].may_share(k, k)], [(k, k) for k in carries]
        own = 0 if bound.op is IF else 64 + sum(aligned(writes[k].nbytes) for k in staged)
        scratch = Allocation(_BYTE, own + max(body.frame_bytes for body in bodies))
        shares = _shares(task, [(i, k) for i, k in pairs if is_big(bound.outputs[k])])
        return [ControlFlow(reads, [*writes, scratch], bound, bodies, pointers, writes, scratch, staged, shares=shares)]

    def _interpreted(self, task: Task, reads: list[Allocation], writes: list[Allocation]) -> Interpreted:
        bound = task.what
        routine = self._routine_of(bound) if bound.op.runs_graphs else None
        scratch = Allocation(_BYTE, routine.scratch) if routine and routine.scratch else None
        shares = _shares(task, [(i, k) for i, k in (routine or bound).overwrites if bound.outputs[k].large])
        written = [*writes, scratch] if scratch else writes
        return Interpreted(reads, written, bound, routine, task.inputs, task.outputs, scratch, shares=shares)


def _shares(task: Task, pairs: Sequence[tuple[int, int]]) -> list[tuple[Allocation, Allocation]]:
    """The buffers of those (input, output) pairs in which the input is a whole buffer that the task reads only once."""
    reads = Counter(x.memory for x in task.inputs)
    found = ((task.inputs[i], task.outputs[k]) for i, k in pairs)
    return [(x.memory, y.memory) for x, y in found if _is_all_of_its_buffer(x) and reads[x.memory] == 1]


def _stored(b: Builder, x: LazyTensor) -> LazyTensor:
    """A complex result has a buffer of its own already."""
    return b.assemble(x.shape, [(x, dense(x.shape))]) if x.size and x.dtype.kind != "c" else x


def _is_an_input(x: LazyTensor) -> bool:
    return x.kind is Kind.LOAD and x.memory.input is not None and _is_all_of_its_buffer(x)


def _is_all_of_its_buffer(x: LazyTensor) -> bool:
    return x.detail == dense(x.shape) and x.size * x.dtype.itemsize == x.memory.nbytes


def _suits_a_native_loop(body: NativeProgram) -> bool:
    launched = sum(instruction.cost for instruction in body.instructions if isinstance(instruction, Launch))
    return body.wholly_native and launched < _NATIVE_ITERATION_COST
