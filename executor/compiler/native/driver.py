"""Emits the functions that Python calls: runs of instructions, for one thread or for a team.

Each takes the frame, which starts with a header and a table of addresses, and then holds the buffers. A loop
keeps all its state there, so it can return to Python in any iteration and be resumed at that very spot.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tapewire.executor.compiler.native import teams
from tapewire.executor.compiler.native.llvm.entry import HEADER_BYTES, RESUME_AT
from tapewire.executor.compiler.native.llvm.ir import Cell, IrFunction, Module, Value
from tapewire.executor.compiler.native.lowering.tensors import Allocation
from tapewire.executor.compiler.native.nests.emitter import NestEmitter
from tapewire.executor.compiler.native.nests.instructions import (
    Assertion,
    ControlFlow,
    Instruction,
    Launch,
    NativeProgram,
    Pointer,
)
from tapewire.executor.compiler.native.nests.nest import Nest
from tapewire.executor.compiler.native.pacing import yield_gil
from tapewire.executor.compiler.plans.layout import aligned
from tapewire.executor.ir.graph_ops import IF, SCAN
from tapewire.wire.dtypes import BOOL, INT64

# What a function returns. From TOO_MANY on, it is that plus the position of a While in `limits`.
DONE, PAUSED, FAILED, TOO_MANY = range(4)
# A loop returns to Python after about this many nanoseconds, so that it can be cancelled.
_FUEL = 2_000_000

# Emits the code for an address. Nothing is kept in registers, as a resumed loop would not have it.
Address = Callable[[], str]


class EmitScope(NamedTuple):
    """Where the program, or the body of a branch or loop, finds its buffers."""

    inputs: Sequence[Address]
    outputs: Sequence[Address]
    # Where the program's buffers start in the frame.
    base: int


class Driver:
    """Writes a program's entry functions into a module, for `NativePlan`.

    It owns the layout of the frame's table of addresses, and emits each nest or product when it is first launched.
    """

    def __init__(self, module: Module, program: NativeProgram) -> None:
        self._module = module
        self.limits: list[int] = []
        # The table holds the inputs, the outputs and then these.
        read = (buffer for instruction in program.walk() for buffer in instruction.reads)
        self.constants = list(dict.fromkeys(buffer for buffer in read if buffer.constant is not None))
        given = len(program.inputs) + len(program.outputs)
        self._slots = {buffer: given + i for i, buffer in enumerate(self.constants)}
        ends = [self._from_table(slot) for slot in range(given)]
        self.base = aligned(HEADER_BYTES + 8 * (given + len(self.constants)))
        self._scope = EmitScope(ends[: len(program.inputs)], ends[len(program.inputs) :], self.base)

    def define_run(self, name: str, instructions: Sequence[Instruction]) -> None:
        self._code = code = IrFunction(self._module, name, "i64", ["ptr", "i64"])
        self._fuel = Cell(code.constant(_FUEL))
        self._resumes: list[str] = []
        code.emit("br label %dispatch\nstart:")
        self._emit(instructions, self._scope)
        code.emit(f"ret i64 {DONE}\ndispatch:")
        resume_at = code.load(code.at("%p0", RESUME_AT), INT64)
        code.store(code.at("%p0", RESUME_AT), code.constant(0))
        cases = " ".join(f"i64 {i}, label %{label}" for i, label in enumerate(self._resumes, 1))
        code.emit(f"switch {resume_at}, label %start [{cases}]")

    def define_team(self, name: str, instructions: Sequence[Instruction]) -> None:
        phases = []
        for i, members in enumerate(teams.in_phases(instructions)):
            phases.append(phase := teams.Phase(f"own.{name}.{i}", teams.chunks_of(members[0])))
            self._code = code = IrFunction(self._module, phase.function, "i64", ["ptr", "i64"], "noinline")
            if isinstance(members[0], Launch) and phase.chunks > 1:
                self._launch(members[0], self._scope, Value(code, "%p1", INT64))
            else:
                self._emit(members, self._scope)
            code.emit(f"ret i64 {DONE}")
        teams.define_team(self._module, name, phases)

    def _from_table(self, slot: int) -> Address:
        return lambda: self._code.assign(f"load ptr, ptr {self._code.at('%p0', HEADER_BYTES + 8 * slot)}")

    def _in_frame(self, offset: int) -> Address:
        return lambda: self._code.at("%p0", offset)

    def _address(self, pointer: Pointer, scope: EmitScope) -> Address:
        buffer, offset = pointer.buffer, pointer.offset * pointer.buffer.dtype.itemsize
        if buffer.input is not None:
            start = scope.inputs[buffer.input]
        elif buffer.output is not None:
            start = scope.outputs[buffer.output]
        elif buffer.constant is not None:
            start = self._from_table(self._slots[buffer])
        else:
            return self._in_frame(scope.base + buffer.offset + offset)
        return lambda: self._code.at(start(), offset)

    def _emit(self, instructions: Sequence[Instruction], scope: EmitScope) -> None:
        code = self._code
        for instruction in instructions:
            yield_gil()
            if isinstance(instruction, Launch):
                with code.loop(0, instruction.kernel.chunks) as chunk:
                    self._launch(instruction, scope, chunk)
            elif isinstance(instruction, Assertion):
                code.leave_if(code.load(self._address(instruction.flag, scope)(), BOOL), f"i64 {FAILED}")
            else:
                assert isinstance(instruction, ControlFlow)
                inputs = [self._address(pointer, scope) for pointer in instruction.inputs]
                outputs = [self._address(Pointer(buffer), scope) for buffer in instruction.outputs]
                inner = EmitScope(inputs, outputs, scope.base + instruction.scratch.offset)
                (self._branch if instruction.bound.op is IF else self._loop)(instruction, inner)

    def _launch(self, launch: Launch, scope: EmitScope, chunk: Value) -> None:
        module, kernel = self._module, launch.kernel

        def define(name: str) -> None:
            NestEmitter(module, kernel, name) if isinstance(kernel, Nest) else kernel.emit(module, name)

        pointers = [f"ptr {self._address(pointer, scope)()}" for pointer in launch.pointers]
        self._code.call("void", module.once(kernel, define), *pointers, chunk)

    def _branch(self, control: ControlFlow, scope: EmitScope) -> None:
        then, otherwise = (body.instructions for body in control.bodies)
        inner = scope._replace(inputs=scope.inputs[1:])
        condition = self._code.load(scope.inputs[0](), BOOL)
        self._code.either(condition, lambda: self._emit(then, inner), lambda: self._emit(otherwise, inner))

    def _loop(self, control: ControlFlow, scope: EmitScope) -> None:
        """The carries live in the loop's outputs. The body writes the next ones beside them."""
        code, bound, (body,) = self._code, control.bound, control.bodies
        attrs, counter = bound.attrs, self._in_frame(scope.base)
        carries, rows = attrs.get("carries", len(body.outputs)), attrs.get("rows", 0)

        def row_of(stack: Address, row: Allocation) -> Address:
            def address() -> str:
                iteration = code.load(counter(), INT64)
                return code.at(
                    stack(), (attrs["length"] - 1 - iteration if attrs["reverse"] else iteration) * row.nbytes
                )

            return address

        inputs = [*scope.outputs[:carries], *scope.inputs[carries:]]
        inputs[carries : carries + rows] = map(row_of, inputs[carries : carries + rows], body.inputs[carries:])
        outputs, base = [], scope.base + 64
        for buffer in body.outputs[:carries]:
            outputs.append(self._in_frame(base))
            base += aligned(buffer.nbytes)
        outputs += map(row_of, scope.outputs[carries:], body.outputs[carries:])

        def set_carries(sources: Sequence[Address]) -> None:
            for target, source, buffer in zip(scope.outputs, sources, body.outputs[:carries], strict=False):
                code.copy(target(), source(), buffer.nbytes)

        set_carries(scope.inputs)
        code.store(counter(), code.constant(0))
        test, iteration, pause, end = (code.fresh() for _ in range(4))
        self._resumes.append(test)
        resume_at = len(self._resumes)
        code.enter(test)
        count = code.load(counter(), INT64)
        code.branch(count < attrs["length"] if bound.op is SCAN else code.load(inputs[0](), BOOL), iteration, end)
        code.emit(f"{iteration}:")
        if bound.op is not SCAN:
            code.leave_if(count >= min(attrs["max_iterations"], 2**62), f"i64 {TOO_MANY + len(self.limits)}")
            self.limits.append(attrs["max_iterations"])
        self._emit(body.instructions, EmitScope(inputs, outputs, base))
        set_carries(outputs)
        code.store(counter(), code.load(counter(), INT64) + 1)
        self._fuel.set(self._fuel.get() - _own_cost(body))
        code.branch(self._fuel.get() > 0, test, pause)
        code.emit(f"{pause}:")
        code.store(code.at("%p0", RESUME_AT), code.constant(resume_at))
        code.emit(f"ret i64 {PAUSED}\n{end}:")
        if bound.op is not SCAN:
            code.store(scope.outputs[-1](), count)


def _own_cost(body: NativeProgram) -> int:
    """Of one iteration, leaving out the loops inside it, which use up fuel themselves."""
    cost = 5 + 0.03 * sum(buffer.nbytes for buffer in body.outputs)
    for instruction in body.instructions:
        if not isinstance(instruction, ControlFlow):
            cost += instruction.cost
        elif instruction.bound.op is IF:
            cost += max(map(_own_cost, instruction.bodies))
    return int(cost)
