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
    COPY_NS_PER_BYTE,
    Assertion,
    ControlFlow,
    Copy,
    Instruction,
    Launch,
    NativeProgram,
    Pointer,
)
from tapewire.executor.compiler.native.nests.nest import Nest
from tapewire.executor.compiler.native.pacing import yield_gil
from tapewire.executor.compiler.plans.layout import aligned
from tapewire.executor.compiler.plans.stacks import Record
from tapewire.executor.ir.graph_ops import IF, LOOP, Loop, loop_of
from tapewire.wire.dtypes import BOOL, INT64

# What a function returns. From STOPPED on, it is that plus a position in `stops`.
DONE, PAUSED, FAILED, STOPPED = range(4)
# A loop returns to Python after about this many nanoseconds, so that it can be cancelled.
_FUEL = 2_000_000

# Emits the code for an address. Nothing is kept in registers, as a resumed loop would not have it.
Address = Callable[[], str]


class TooMany(NamedTuple):
    """A While has reached its limit."""

    limit: int


class StacksFull(NamedTuple):
    """A loop needs a longer block for its stacks. It goes on once its entry in the frame has one."""

    record: Record
    # The offset of three numbers: the block's address, how many records it holds, and how many are needed.
    entry: int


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
        self.stops: list[TooMany | StacksFull] = []
        # The table holds the inputs, the outputs and then these.
        read = (buffer for instruction in program.walk() for buffer in instruction.reads)
        self.constants = list(dict.fromkeys(buffer for buffer in read if buffer.constant is not None))
        given = len(program.inputs) + len(program.outputs)
        self._slots = {buffer: given + i for i, buffer in enumerate(self.constants)}
        ends = [self._from_table(slot) for slot in range(given)]
        # After it come the entries of the loops that keep stacks, which must start as zeros.
        start = HEADER_BYTES + 8 * (given + len(self.constants))
        count = sum(isinstance(step, ControlFlow) and step.bound.op is LOOP for step in program.walk())
        self.entries = range(start, start + 24 * count, 24)
        self._unused_entries = iter(self.entries)
        self.base = aligned(self.entries.stop)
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
            self._fuel = Cell(code.constant(_FUEL))
            if isinstance(members[0], Launch) and phase.chunks > 1:
                self._launch(members[0], self._scope, Value(code, "%p1", INT64))
            else:
                self._emit(members, self._scope)
            code.emit(f"ret i64 {DONE}")
        teams.define_team(self._module, name, phases)

    def _load_pointer(self, offset: int) -> str:
        return self._code.assign(f"load ptr, ptr {self._code.at('%p0', offset)}")

    def _from_table(self, slot: int) -> Address:
        return lambda: self._load_pointer(HEADER_BYTES + 8 * slot)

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
            elif isinstance(instruction, Copy):
                target = instruction.writes[0]
                self._copy(
                    self._address(Pointer(target), scope), self._address(instruction.source, scope), target.nbytes
                )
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

    def _copy(self, target: Address, source: Address, nbytes: int) -> None:
        """Unless the two are one."""
        code, to, start = self._code, target(), source()

        def copy() -> None:
            code.copy(to, start, nbytes)
            self._fuel.set(self._fuel.get() - int(COPY_NS_PER_BYTE * nbytes))

        code.either(code.value(f"icmp ne ptr {to}, {start}", BOOL), copy, None)

    def _stop(self, reason: TooMany | StacksFull) -> str:
        self.stops.append(reason)
        return f"i64 {STOPPED + len(self.stops) - 1}"

    def _branch(self, control: ControlFlow, scope: EmitScope) -> None:
        then, otherwise = (body.instructions for body in control.bodies)
        inner = scope._replace(inputs=scope.inputs[1:])
        condition = self._code.load(scope.inputs[0](), BOOL)
        self._code.either(condition, lambda: self._emit(then, inner), lambda: self._emit(otherwise, inner))

    def _loop(self, control: ControlFlow, scope: EmitScope) -> None:
        """The carries live in the loop's outputs. The body writes over them, or else beside them."""
        code, loop, (body,) = self._code, loop_of(control.bound), control.bodies
        counter, record = self._in_frame(scope.base), Record.of(loop.stacked)
        full = StacksFull(record, next(self._unused_entries)) if control.bound.op is LOOP else None
        inner = self._body_scope(control, scope, full)
        for target, source, buffer in zip(scope.outputs[: loop.carries], scope.inputs, body.outputs, strict=False):
            self._copy(target, source, buffer.nbytes)
        code.store(counter(), code.constant(0))

        test, iteration, end = (code.fresh() for _ in range(3))
        self._resumes.append(test)
        resume_at = code.constant(len(self._resumes))

        def leave_for_now(status: str) -> None:
            code.store(code.at("%p0", RESUME_AT), resume_at)
            code.emit(f"ret {status}\n{code.fresh()}:")

        code.enter(test)
        count = code.load(counter(), INT64)
        going = code.load(inner.inputs[0](), BOOL) if loop.is_while else count < self._length(loop, scope)
        code.branch(going, iteration, end)
        code.emit(f"{iteration}:")
        if loop.max_iterations is not None:
            code.leave_if(count >= min(loop.max_iterations, 2**62), self._stop(TooMany(loop.max_iterations)))
        if full and loop.stacked:
            needed = count + 1 if loop.is_while else self._length(loop, scope)

            def ask_for_room() -> None:
                code.store(code.at("%p0", full.entry + 16), needed)
                leave_for_now(self._stop(full))

            code.either(needed > code.load(code.at("%p0", full.entry + 8), INT64), ask_for_room, None)
        self._emit(body.instructions, inner)
        for k in control.staged:
            code.copy(scope.outputs[k](), inner.outputs[k](), body.outputs[k].nbytes)
        code.store(counter(), code.load(counter(), INT64) + 1)
        self._fuel.set(self._fuel.get() - int(_own_cost(body) + COPY_NS_PER_BYTE * control.staged_bytes))
        code.either(self._fuel.get() <= 0, lambda: leave_for_now(f"i64 {PAUSED}"), None)
        code.emit(f"br label %{test}\n{end}:")
        if full:
            for stack, offset in zip(scope.outputs[loop.carries :], record.offsets, strict=False):
                block = code.load(code.at("%p0", full.entry), INT64)
                for i, number in enumerate([block, code.constant(offset), code.constant(record.nbytes)]):
                    code.store(code.at(stack(), 8 * i), number)
        if loop.is_while:
            code.store(scope.outputs[-1](), count)

    def _length(self, loop: Loop, scope: EmitScope) -> Value:
        code = self._code
        return code.load(scope.inputs[-1](), INT64) if loop.length is None else code.constant(loop.length)

    def _body_scope(self, control: ControlFlow, scope: EmitScope, full: StacksFull | None) -> EmitScope:
        """`full` is for a loop whose stacks are as `Stacks` describes them. Those of a Scan are tensors."""
        code, loop, (body,) = self._code, loop_of(control.bound), control.bodies

        def position() -> Value:
            iteration = code.load(code.at("%p0", scope.base), INT64)
            return self._length(loop, scope) - 1 - iteration if loop.reverse else iteration

        def row_of(stack: Address, row: Allocation) -> Address:
            return lambda: code.at(stack(), position() * row.nbytes)

        def popped(stack: Address, row: Allocation) -> Address:
            def address() -> str:
                offset, stride = (code.load(code.at(stack(), at), INT64) for at in (8, 16))
                return code.at(code.assign(f"load ptr, ptr {stack()}"), position() * stride + offset)

            return address

        def pushed(entry: int, offset: int, stride: int) -> Address:
            return lambda: code.at(self._load_pointer(entry), position() * stride + offset)

        carries, whole = loop.carries, loop.carries + loop.rows
        rows = map(popped if full else row_of, scope.inputs[carries:whole], body.inputs[carries:])
        inputs, outputs = [*scope.outputs[:carries], *rows, *scope.inputs[whole:]], list(scope.outputs[:carries])
        base = scope.base + 64
        for k in control.staged:
            outputs[k] = self._in_frame(base)
            base += aligned(body.outputs[k].nbytes)
        if full:
            outputs += [pushed(full.entry, offset, full.record.nbytes) for offset in full.record.offsets]
        else:
            outputs += map(row_of, scope.outputs[carries:], body.outputs[carries:])
        return EmitScope(inputs, outputs, base)


def _own_cost(body: NativeProgram) -> float:
    """Of one iteration, leaving out the loops inside it, which use up fuel themselves."""
    cost = 5.0
    for instruction in body.instructions:
        if not isinstance(instruction, ControlFlow):
            cost += instruction.cost
        elif instruction.bound.op is IF:
            cost += max(map(_own_cost, instruction.bodies))
    return cost
