"""Emits the functions that Python calls: runs of instructions, for one thread or for a team.

Each takes the frame, which starts with a header and a table of addresses, and then holds the buffers.
"""

import functools
from collections.abc import Callable, Sequence

from tapewire.executor.compiler.native import teams
from tapewire.executor.compiler.native.llvm.entry import HEADER_BYTES, RESUME_AT, UNMET_AT
from tapewire.executor.compiler.native.llvm.ir import IrFunction, Module, Value
from tapewire.executor.compiler.native.loops import (
    DONE,
    FAILED,
    Address,
    EmitScope,
    EntryFunction,
    LoopEmitter,
    Stop,
    Unmet,
)
from tapewire.executor.compiler.native.nests.emitter import NestEmitter
from tapewire.executor.compiler.native.nests.instructions import (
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
from tapewire.executor.ir.graph_ops import IF, LOOP
from tapewire.wire.dtypes import BOOL, FLOAT64, INT64


class Driver:
    """Writes a program's entry functions into a module, for `NativePlan`.

    It owns the layout of the frame's table of addresses, and emits each nest or product when it is first launched.
    """

    def __init__(self, module: Module, program: NativeProgram) -> None:
        self._module = module
        self.stops: list[Stop] = []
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
        code = self._begin(name, ["ptr", "i64"])
        code.emit("br label %dispatch\nstart:")
        self._emit(instructions, self._scope)
        code.emit(f"ret i64 {DONE}\ndispatch:")
        resume_at = code.load(code.at("%p0", RESUME_AT), INT64)
        code.store(code.at("%p0", RESUME_AT), code.constant(0))
        cases = " ".join(f"i64 {i}, label %{label}" for i, label in enumerate(self._function.resumes, 1))
        code.emit(f"switch {resume_at}, label %start [{cases}]")

    def define_team(self, name: str, instructions: Sequence[Instruction]) -> None:
        if not teams.is_shared_loop(scan := instructions[0]):
            phases = self._phases(f"own.{name}", instructions, lambda: self._scope)
            return teams.define_team(self._module, name, [teams.Repeat(phases, 1)])

        def turn() -> LoopEmitter:
            inner, iteration = self._inner(scan, self._scope), Value(self._code, "%p2", INT64)
            return LoopEmitter(self._function, scan, inner, None, iteration)

        first = self._phase(f"own.{name}.first", 1, lambda: turn().start_carries())
        phases = self._phases(f"own.{name}", scan.bodies[0].instructions, lambda: turn().body_scope())
        if scan.staged:
            phases.append(self._phase(f"own.{name}.last", 1, lambda: turn().pass_carries_on()))
        teams.define_team(self._module, name, [teams.Repeat([first], 1), teams.Repeat(phases, teams.turns_of(scan))])

    def _phases(self, name: str, run: Sequence[Instruction], scope: Callable[[], EmitScope]) -> list[teams.Phase]:
        def write(members: Sequence[Instruction]) -> None:
            if isinstance(members[0], Launch) and members[0].kernel.chunks > 1:
                self._launch(members[0], scope(), Value(self._code, "%p1", INT64))
            else:
                self._emit(members, scope())

        return [
            self._phase(f"{name}.{i}", teams.chunks_of(members[0]), functools.partial(write, members))
            for i, members in enumerate(teams.in_phases(run))
        ]

    def _phase(self, name: str, chunks: int, write: Callable[[], None]) -> teams.Phase:
        code = self._begin(name, ["ptr", "i64", "i64"], "noinline")
        write()
        code.emit(f"ret i64 {DONE}")
        return teams.Phase(name, chunks)

    def _begin(self, name: str, parameters: Sequence[str], attributes: str = "") -> IrFunction:
        self._code = IrFunction(self._module, name, "i64", parameters, attributes)
        self._function = EntryFunction(self._code, self.stops)
        return self._code

    def _from_table(self, slot: int) -> Address:
        return lambda: self._function.stored_at(HEADER_BYTES + 8 * slot)()

    def _address(self, pointer: Pointer, scope: EmitScope) -> Address:
        buffer, offset = pointer.buffer, pointer.offset * pointer.buffer.dtype.itemsize
        if buffer.input is not None:
            start = scope.inputs[buffer.input]
        elif buffer.output is not None:
            start = scope.outputs[buffer.output]
        elif buffer.constant is not None:
            start = self._from_table(self._slots[buffer])
        else:
            start = self._function.place(buffer, scope.base + buffer.offset, scope.variables)
        return lambda: self._code.at(start(), offset)

    def _emit(self, instructions: Sequence[Instruction], scope: EmitScope) -> None:
        code = self._code
        for instruction in instructions:
            yield_gil()
            if isinstance(instruction, Launch):
                with code.loop(0, instruction.kernel.chunks) as chunk:
                    self._launch(instruction, scope, chunk)
            elif isinstance(instruction, Assertion):
                self._assert(instruction, scope)
            elif isinstance(instruction, Copy):
                target, source = Pointer(instruction.writes[0]), instruction.source
                self._function.copy(self._address(target, scope), self._address(source, scope), target.buffer.nbytes)
            else:
                assert isinstance(instruction, ControlFlow)
                inner = self._inner(instruction, scope)
                if instruction.bound.op is IF:
                    self._branch(instruction, inner)
                else:
                    entry = next(self._unused_entries) if instruction.bound.op is LOOP else None
                    LoopEmitter(self._function, instruction, inner, entry).emit(self._emit)

    def _inner(self, control: ControlFlow, scope: EmitScope) -> EmitScope:
        inputs = [self._address(pointer, scope) for pointer in control.inputs]
        outputs = [self._address(Pointer(buffer), scope) for buffer in control.outputs]
        return EmitScope(inputs, outputs, scope.base + control.scratch.offset, scope.variables)

    def _assert(self, assertion: Assertion, scope: EmitScope) -> None:
        code, status = self._code, FAILED
        if assertion.message is not None and assertion.at is not None:
            code.store(code.at("%p0", UNMET_AT), code.load(self._address(assertion.at, scope)(), FLOAT64))
            status = self._function.status(Unmet(assertion.message))
        code.leave_if(code.load(self._address(assertion.flag, scope)(), BOOL), f"i64 {status}")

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
