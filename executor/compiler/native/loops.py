"""Emits loops that can return to Python between two iterations, and be resumed at that very spot."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tapewire.executor.compiler.native.llvm.entry import RESUME_AT
from tapewire.executor.compiler.native.llvm.ir import Cell, IrFunction, Value
from tapewire.executor.compiler.native.lowering.tensors import Allocation
from tapewire.executor.compiler.native.nests.instructions import (
    COPY_NS_PER_BYTE,
    ControlFlow,
    Instruction,
    NativeProgram,
)
from tapewire.executor.compiler.plans.layout import aligned
from tapewire.executor.compiler.plans.stacks import Record
from tapewire.executor.ir.graph_ops import IF, LOOPS, loop_of
from tapewire.wire.dtypes import BOOL, INT64

# What a function returns. From STOPPED on, it is that plus the position of a `Stop` in the driver's list.
DONE, PAUSED, FAILED, STOPPED = range(4)
_REGISTER_BYTES = 32

# Emits the code for an address. None is kept in a register, as a resumed loop would not have it.
Address = Callable[[], str]


class TooMany(NamedTuple):
    """A While has reached its limit."""

    limit: int


class Unmet(NamedTuple):
    """A `_Require` has failed. Its number is in the frame's header."""

    message: str


class StacksFull(NamedTuple):
    """A loop needs a longer block for its stacks. It goes on once its entry in the frame has one."""

    record: Record
    # The offset of three numbers: the block's address, how many records it holds, and how many are needed.
    entry: int


Stop = TooMany | Unmet | StacksFull


class EmitScope(NamedTuple):
    """Where the program, or the body of a branch or loop, finds its buffers."""

    inputs: Sequence[Address]
    outputs: Sequence[Address]
    # Where the program's buffers start in the frame.
    base: int
    # In an innermost loop, the buffers that are variables of the function instead, which LLVM keeps in registers.
    variables: dict[Allocation, str] | None = None


class EntryFunction:
    """A function of the frame while it is being written, with what its loops share."""

    def __init__(self, code: IrFunction, stops: list[Stop]) -> None:
        self.code = code
        # A loop returns to Python after about this many nanoseconds, so that it can be cancelled.
        self.fuel = Cell(Value(code, "%p1", INT64))
        # The labels at which it can be resumed. The frame names one by its position, from 1.
        self.resumes: list[str] = []
        self._stops = stops

    def status(self, reason: Stop) -> int:
        self._stops.append(reason)
        return STOPPED + len(self._stops) - 1

    def in_frame(self, offset: int) -> Address:
        return lambda: self.code.at("%p0", offset)

    def stored_at(self, offset: int) -> Address:
        return lambda: self.code.assign(f"load ptr, ptr {self.code.at('%p0', offset)}")

    def place(self, buffer: Allocation, offset: int, variables: dict[Allocation, str] | None) -> Address:
        """Of a buffer that has this offset in the frame."""
        if variables is None or buffer.nbytes > _REGISTER_BYTES:
            return self.in_frame(offset)
        if buffer not in variables:
            variables[buffer] = self.code.stack(f"[{buffer.nbytes} x i8]", _REGISTER_BYTES)
        return lambda: variables[buffer]

    def copy(self, target: Address, source: Address, nbytes: int) -> None:
        """Unless the two are one."""
        code, to, start = self.code, target(), source()

        def copy() -> None:
            code.copy(to, start, nbytes)
            self.fuel.set(self.fuel.get() - int(COPY_NS_PER_BYTE * nbytes))

        if nbytes <= _REGISTER_BYTES:  # cheaper than the test, and harmless
            code.copy(to, start, nbytes)
        else:
            code.either(code.value(f"icmp ne ptr {to}, {start}", BOOL), copy, None)


class LoopEmitter:
    """Writes one loop into an entry function, for `Driver`.

    The carries live in the loop's outputs, and the counter in the frame. The body writes over a carry, or else beside
    it. An innermost loop never returns within an iteration, so it keeps small values in variables until it does.
    """

    def __init__(
        self,
        function: EntryFunction,
        control: ControlFlow,
        scope: EmitScope,
        entry: int | None,
        iteration: Value | None = None,
    ) -> None:
        """`entry` is for a loop whose stacks are as `Stacks` describes them. Those of a Scan are tensors.

        A team counts the `iteration` itself, and takes the loop in parts: each is a function, so all is in the frame.
        """
        self._function, self._code, self._iteration = function, function.code, iteration
        self._control, self._scope, self._entry = control, scope, entry
        self._loop, (self._body,) = loop_of(control.bound), control.bodies
        self._record = Record.of(self._loop.stacked)
        nested = any(isinstance(step, ControlFlow) and step.bound.op in LOOPS for step in self._body.walk())
        self._variables: dict[Allocation, str] | None = None if nested or iteration is not None else {}
        self._counter = function.place(Allocation(INT64, 1), scope.base, self._variables)
        self._carries = list(scope.outputs[: self._loop.carries])
        # (variable, its place while the loop is not running, bytes)
        self._kept: list[tuple[Address, Address, int]] = []
        if self._variables is not None:
            self._kept.append((self._counter, function.in_frame(scope.base), INT64.itemsize))
            for k, buffer in enumerate(control.outputs[: self._loop.carries]):
                if buffer.nbytes <= _REGISTER_BYTES:
                    self._carries[k] = function.place(buffer, 0, self._variables)
                    self._kept.append((self._carries[k], scope.outputs[k], buffer.nbytes))

    def emit(self, emit_body: Callable[[Sequence[Instruction], EmitScope], None]) -> None:
        function, code, loop, body = self._function, self._code, self._loop, self._body
        self.start_carries()
        code.store(self._counter(), code.constant(0))
        resume, test, iteration, end = (code.fresh() for _ in range(4))
        function.resumes.append(resume)
        self._resume_at = len(function.resumes)
        code.emit(f"br label %{test}\n{resume}:")
        for variable, place, nbytes in self._kept:
            code.copy(variable(), place(), nbytes)

        code.enter(test)
        count = code.load(self._counter(), INT64)
        code.branch(code.load(self._carries[0](), BOOL) if loop.is_while else count < self._length(), iteration, end)
        code.emit(f"{iteration}:")
        if (limit := loop.max_iterations) is not None:
            code.leave_if(count >= min(limit, 2**62), f"i64 {function.status(TooMany(limit))}")
        if self._entry is not None and loop.stacked:
            self._require_room(self._entry, count + 1 if loop.is_while else self._length())
        emit_body(body.instructions, self.body_scope())
        self.pass_carries_on()
        code.store(self._counter(), code.load(self._counter(), INT64) + 1)
        function.fuel.set(function.fuel.get() - int(_own_cost(body) + COPY_NS_PER_BYTE * self._control.staged_bytes))
        code.either(function.fuel.get() <= 0, lambda: self._leave_for_now(PAUSED), None)
        code.emit(f"br label %{test}\n{end}:")

        self._put_back()
        if self._entry is not None:
            block = code.load(code.at("%p0", self._entry), INT64)
            for stack, offset in zip(self._scope.outputs[loop.carries :], self._record.offsets, strict=False):
                for i, number in enumerate([block, code.constant(offset), code.constant(self._record.nbytes)]):
                    code.store(code.at(stack(), 8 * i), number)
        if loop.is_while:
            code.store(self._scope.outputs[-1](), count)

    def start_carries(self) -> None:
        for carry, source, buffer in zip(self._carries, self._scope.inputs, self._body.outputs, strict=False):
            self._function.copy(carry, source, buffer.nbytes)

    def pass_carries_on(self) -> None:
        written = self.body_scope().outputs
        for k in self._control.staged:
            self._code.copy(self._carries[k](), written[k](), self._body.outputs[k].nbytes)

    def _length(self) -> Value:
        code, length = self._code, self._loop.length
        return code.load(self._scope.inputs[-1](), INT64) if length is None else code.constant(length)

    def _put_back(self) -> None:
        for variable, place, nbytes in self._kept:
            self._code.copy(place(), variable(), nbytes)

    def _leave_for_now(self, status: int) -> None:
        code = self._code
        self._put_back()
        code.store(code.at("%p0", RESUME_AT), code.constant(self._resume_at))
        code.emit(f"ret i64 {status}\n{code.fresh()}:")

    def _require_room(self, entry: int, records: Value) -> None:
        code = self._code

        def ask() -> None:
            code.store(code.at("%p0", entry + 16), records)
            self._leave_for_now(self._function.status(StacksFull(self._record, entry)))

        code.either(records > code.load(code.at("%p0", entry + 8), INT64), ask, None)

    def body_scope(self) -> EmitScope:
        code, loop, body, scope = self._code, self._loop, self._body, self._scope

        def position() -> Value:
            iteration = code.load(self._counter(), INT64) if self._iteration is None else self._iteration
            return self._length() - 1 - iteration if loop.reverse else iteration

        def row_of(stack: Address, row: Allocation) -> Address:
            return lambda: code.at(stack(), position() * row.nbytes)

        def popped(stack: Address, row: Allocation) -> Address:
            def address() -> str:
                offset, stride = (code.load(code.at(stack(), at), INT64) for at in (8, 16))
                return code.at(code.assign(f"load ptr, ptr {stack()}"), position() * stride + offset)

            return address

        def pushed(block: Address, offset: int) -> Address:
            return lambda: code.at(block(), position() * self._record.nbytes + offset)

        carries, whole = loop.carries, loop.carries + loop.rows
        rows = map(row_of if self._entry is None else popped, scope.inputs[carries:whole], body.inputs[carries:])
        inputs, outputs, base = [*self._carries, *rows, *scope.inputs[whole:]], list(self._carries), scope.base + 64
        for k in self._control.staged:
            outputs[k] = self._function.place(body.outputs[k], base, self._variables)
            base += aligned(body.outputs[k].nbytes)
        if self._entry is None:
            outputs += map(row_of, scope.outputs[carries:], body.outputs[carries:])
        else:
            outputs += [pushed(self._function.stored_at(self._entry), offset) for offset in self._record.offsets]
        return EmitScope(inputs, outputs, base, self._variables)


def _own_cost(body: NativeProgram) -> float:
    """Of one iteration, leaving out the loops inside it, which use up fuel themselves."""
    cost = 5.0
    for instruction in body.instructions:
        if not isinstance(instruction, ControlFlow):
            cost += instruction.cost
        elif instruction.bound.op is IF:
            cost += max(map(_own_cost, instruction.bodies))
    return cost
