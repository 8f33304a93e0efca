"""Translates a simplified graph into a program."""

from collections.abc import Callable, Sequence

from tapewire.executor.compiler.native import lower_products, lower_rows  # noqa: F401
from tapewire.executor.compiler.native.affine import dense
from tapewire.executor.compiler.native.builder import CHECK, Builder
from tapewire.executor.compiler.native.fusion import Group, fuse
from tapewire.executor.compiler.native.host import Host
from tapewire.executor.compiler.native.instructions import (
    Check,
    Control,
    Instruction,
    Interpreted,
    Launch,
    Pointer,
    Program,
    aligned,
)
from tapewire.executor.compiler.native.lowering import lower
from tapewire.executor.compiler.native.nesting import launches
from tapewire.executor.compiler.native.pacing import NotCompiledError, breathe
from tapewire.executor.compiler.native.placement import place
from tapewire.executor.compiler.native.products import Product
from tapewire.executor.compiler.native.tensors import Buffer, Task, Tensor
from tapewire.executor.compiler.simplify import simplified
from tapewire.executor.graph import Graph, subgraphs
from tapewire.executor.graph_ops import IF
from tapewire.executor.kernels import Routine
from tapewire.executor.ops.record import Site
from tapewire.wire.dtypes import DTYPES

# The most formulas in a loop. A cut costs memory traffic, which only matters for large tensors.
_STRETCH_SMALL = 128
_STRETCH_LARGE = 1024
# A loop whose turn takes longer than this loses little to Python, and gains the other cores.
_NATIVE_TURN_COST = 150_000
_MAX_LAZY_ITEMS = 400_000
_BYTE = DTYPES["uint8"]


class Translator:
    def __init__(self, host: Host, routine_of: Callable[[Site], Routine], stretch: int | None = None) -> None:
        """`routine_of` serves the graph ops that stay with Python."""
        self._host = host
        self._routine_of = routine_of
        self._stretch = stretch
        self._bodies: dict[Graph, Program] = {}

    def translate(self, graph: Graph) -> Program:
        large = any(spec.large for step in graph.steps for spec in step.site.outputs)
        stretch = self._stretch or (_STRETCH_LARGE if large else _STRETCH_SMALL)
        b = Builder(self._host, stretch)
        inputs = [Buffer(spec.dtype, spec.size, input=i) for i, spec in enumerate(graph.input_specs)]
        values = {slot: b.load(x, graph.specs[slot].shape) for slot, x in zip(graph.inputs, inputs, strict=True)}
        values |= {slot: b.constant(graph.specs[slot], array) for slot, array in graph.constants.items()}
        for b.origin, (site, reads, writes) in enumerate(graph.steps):
            breathe()
            if len(b.items) > _MAX_LAZY_ITEMS:
                raise NotCompiledError("the graph is too long")
            values.update(zip(writes, self._lower(b, site, [values[slot] for slot in reads]), strict=True))
        b.origin = -1
        outputs = [b.output(values[slot], k) for k, slot in enumerate(graph.outputs)]
        names = [step.site.op.name for step in graph.steps]
        instructions: list[Instruction] = []
        for work in fuse(b.items, outputs, stretch):
            if not isinstance(work, Group):
                instructions.append(self._instruction(work, names[work.origin]))
            elif 0 not in work.shape:
                instructions += launches(work, self._host, names)
        return place(graph, instructions, inputs, outputs)

    def _lower(self, b: Builder, site: Site, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if (lowered := lower(b, site, inputs)) is not None:
            return lowered
        if site.op.routine is None:
            return b.task(site, inputs, site.outputs, risky=site.may_fail)
        bodies = self._native_bodies(site)
        # Native code takes contiguous inputs, and a loop would copy any other in each turn.
        return b.task((site, bodies) if bodies else site, list(map(b.contiguous, inputs)), site.outputs, risky=True)

    def _native_bodies(self, site: Site) -> list[Program] | None:
        graphs = [simplified(graph) for graph in subgraphs(site)]
        if any(spec.size == 0 for spec in site.inputs + site.outputs) or site.attrs.get("length") == 0:
            return None
        # A loop copies its carries in each turn.
        if site.op is not IF and any(spec.large for graph in graphs for spec in graph.output_specs):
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
            return Check(reads, writes, pointers[0])
        if isinstance(task.what, Product):
            return Launch(reads, writes, task.what, [*pointers, Pointer(writes[0])], [name])
        if isinstance(task.what, Site):
            return self._interpreted(task, reads, writes)
        site, bodies = task.what
        staged = 0 if site.op is IF else 64 + sum(aligned(x.nbytes) for x in bodies[0].outputs)
        scratch = Buffer(_BYTE, staged + max(body.frame_bytes for body in bodies))
        return Control(reads, [*writes, scratch], site, bodies, pointers, writes, scratch)

    def _interpreted(self, task: Task, reads: list[Buffer], writes: list[Buffer]) -> Interpreted:
        site = task.what
        routine = self._routine_of(site) if site.op.routine else None
        scratch = Buffer(_BYTE, routine.scratch) if routine and routine.scratch else None
        shares = [
            (reads[i], writes[k])
            for i, k in (routine or site).overwrites
            if site.outputs[k].large and _is_all_of_its_buffer(task.inputs[i]) and reads.count(reads[i]) == 1
        ]
        written = [*writes, scratch] if scratch else writes
        return Interpreted(reads, written, site, routine, task.inputs, task.outputs, scratch, shares=shares)


def _is_all_of_its_buffer(x: Tensor) -> bool:
    return x.detail == dense(x.shape) and x.size == x.memory.size


def _suits_a_native_loop(body: Program) -> bool:
    launched = sum(instruction.cost for instruction in body.instructions if isinstance(instruction, Launch))
    return body.wholly_native and launched < _NATIVE_TURN_COST
