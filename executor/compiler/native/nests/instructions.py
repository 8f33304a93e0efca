"""The instructions of a native program, each of which reads and writes buffers."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tapewire.executor.compiler.native.lowering.tensors import Allocation, LazyTensor
from tapewire.executor.compiler.native.nests.nest import Nest
from tapewire.executor.compiler.native.procedures.procedure import Procedure
from tapewire.executor.ir.graph_ops import IF, loop_of
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.kernels import Routine

# What a step costs when Python has to start it, beyond the step itself.
_PYTHON_COST = 3000
COPY_NS_PER_BYTE = 0.03


class Pointer(NamedTuple):
    buffer: Allocation
    # In elements.
    offset: int = 0


@dataclass(eq=False)
class _Instruction:
    reads: Sequence[Allocation]
    writes: Sequence[Allocation]
    # (read, written) pairs that may be the same memory.
    shares: Sequence[tuple[Allocation, Allocation]] = field(default=(), kw_only=True)


@dataclass(eq=False)
class Launch(_Instruction):
    """Runs one generated function, a loop nest or a procedure, on these pointers."""

    kernel: Nest | Procedure
    pointers: Sequence[Pointer]
    ops: Sequence[str] = ()

    @property
    def cost(self) -> float:
        return self.kernel.cost


@dataclass(eq=False)
class Assertion(_Instruction):
    """Fails if the bool is true."""

    flag: Pointer
    # For a `_Require`, which says why by itself: its message, and the number that goes in it.
    message: str | None = None
    at: Pointer | None = None
    cost = 1.0


@dataclass(eq=False)
class Copy(_Instruction):
    """Fills the buffer that it writes from `source`. It is meant to find that the two are one, and do nothing."""

    source: Pointer
    cost = 2.0


@dataclass(eq=False)
class ControlFlow(_Instruction):
    """A branch or a loop whose bodies are wholly native. Its inputs are contiguous."""

    bound: BoundOp
    bodies: Sequence["NativeProgram"]
    inputs: Sequence[Pointer]
    outputs: Sequence[Allocation]
    # Of a loop: the counter, then the next value of each staged carry, then the body's frame.
    scratch: Allocation
    # The carries that the body cannot write over, so that they are copied after each iteration.
    staged: Sequence[int] = ()

    @property
    def staged_bytes(self) -> int:
        return sum(self.outputs[k].nbytes for k in self.staged)

    @property
    def cost(self) -> float:
        length = 1 if self.bound.op is IF else loop_of(self.bound).length
        iteration = max(body.cost for body in self.bodies) + 3 + COPY_NS_PER_BYTE * self.staged_bytes
        return math.inf if length is None else iteration * length


@dataclass(eq=False)
class Interpreted(_Instruction):
    """An op that Python runs, through its NumPy kernel or its routine."""

    bound: BoundOp
    routine: Routine | None
    inputs: Sequence[LazyTensor]
    outputs: Sequence[LazyTensor]
    scratch: Allocation | None

    @property
    def cost(self) -> float:
        return _PYTHON_COST + (self.routine or self.bound).cost


Instruction: TypeAlias = Launch | Assertion | Copy | ControlFlow | Interpreted


@dataclass(eq=False)
class NativeProgram:
    """A graph as instructions whose buffers have their places. `Translator` makes it, and `Driver` emits it."""

    instructions: Sequence[Instruction]
    inputs: Sequence[Allocation]
    outputs: Sequence[Allocation]
    # The memory for all other buffers but constants; each has its offset in it.
    frame_bytes: int
    overwrites: tuple[tuple[int, int], ...]
    # Whether an input and an output may be one buffer, for a caller that does not need the input after a failure.
    may_share: Callable[[int, int], bool]
    # The pairs in which the output is that input with some changes, so that sharing saves a copy.
    continued: frozenset[tuple[int, int]]

    @functools.cached_property
    def cost(self) -> float:
        return sum(instruction.cost for instruction in self.instructions)

    def fused_ops(self) -> list[list[str]]:
        loops = []
        for instruction in self.instructions:
            if isinstance(instruction, Launch) and instruction.ops:
                loops.append(list(instruction.ops))
            elif isinstance(instruction, ControlFlow):
                inside = (name for body in instruction.bodies for loop in body.fused_ops() for name in loop)
                loops.append([instruction.bound.op.name, *inside])
            elif isinstance(instruction, Interpreted) and instruction.routine is not None:
                loops += instruction.routine.fused_ops()
        return loops

    def walk(self) -> Iterator[Instruction]:
        """Every instruction, with those inside its branches and loops."""
        for instruction in self.instructions:
            yield instruction
            for body in instruction.bodies if isinstance(instruction, ControlFlow) else ():
                yield from body.walk()

    @functools.cached_property
    def wholly_native(self) -> bool:
        return not any(isinstance(instruction, Interpreted) for instruction in self.instructions)

    @property
    def has_native_control_flow(self) -> bool:
        """Whether Python drives none of its branches and loops."""
        return not any(isinstance(step, Interpreted) and step.routine is not None for step in self.instructions)
