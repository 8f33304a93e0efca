"""A program: instructions over buffers."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tapewire.executor.compiler.native.nests import Nest
from tapewire.executor.compiler.native.products import Product
from tapewire.executor.compiler.native.tensors import Buffer, Tensor
from tapewire.executor.kernels import Routine
from tapewire.executor.ops.record import Site

# What a step costs when Python has to start it, beyond the step itself.
_PYTHON_COST = 3000


class Pointer(NamedTuple):
    buffer: Buffer
    # In elements.
    offset: int = 0


@dataclass(eq=False)
class _Instruction:
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    # (read, written) pairs that may be the same memory.
    shares: Sequence[tuple[Buffer, Buffer]] = field(default=(), kw_only=True)


@dataclass(eq=False)
class Launch(_Instruction):
    kernel: Nest | Product
    pointers: Sequence[Pointer]
    ops: Sequence[str] = ()

    @property
    def cost(self) -> float:
        return self.kernel.cost


@dataclass(eq=False)
class Check(_Instruction):
    """Fails if the bool is true."""

    flag: Pointer
    cost = 1.0


@dataclass(eq=False)
class Control(_Instruction):
    """A branch or a loop whose bodies are wholly native. Its inputs are contiguous."""

    site: Site
    bodies: Sequence["Program"]
    inputs: Sequence[Pointer]
    outputs: Sequence[Buffer]
    # The counter, then a place for each of the body's outputs, then the body's frame.
    scratch: Buffer

    @property
    def turn_cost(self) -> float:
        moved = sum(buffer.nbytes for buffer in self.bodies[0].outputs)
        return max(body.cost for body in self.bodies) + 3 + 0.03 * moved

    @property
    def cost(self) -> float:
        if "max_iterations" in self.site.attrs:
            return math.inf
        length: int = self.site.attrs.get("length", 1)
        return self.turn_cost * length


@dataclass(eq=False)
class Interpreted(_Instruction):
    """An op that Python runs, through its NumPy kernel or its routine."""

    site: Site
    routine: Routine | None
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    scratch: Buffer | None

    @property
    def cost(self) -> float:
        return _PYTHON_COST + (self.routine or self.site).cost


Instruction: TypeAlias = Launch | Check | Control | Interpreted


@dataclass(eq=False)
class Program:
    instructions: Sequence[Instruction]
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    # The memory for all other buffers but constants; each has its offset in it.
    frame_bytes: int
    overwrites: tuple[tuple[int, int], ...]

    @functools.cached_property
    def cost(self) -> float:
        return sum(instruction.cost for instruction in self.instructions)

    @functools.cached_property
    def wholly_native(self) -> bool:
        return not any(isinstance(instruction, Interpreted) for instruction in self.instructions)


def aligned(nbytes: int) -> int:
    return -(-nbytes // 64) * 64
