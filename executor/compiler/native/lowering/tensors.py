"""Lazy tensors: formulas for an element at any index, down to loads from buffers.

Work is ordered by level. A buffer is written below its own level, and read at that level or above.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tapewire.executor.compiler.native.lowering.affine import Affine
from tapewire.executor.ops.spec import Spec
from tapewire.wire.dtypes import Array, DType, Shape, real_dtype

# Up to this weight, computing an element again is no slower than storing it and loading it back.
CHEAP = 40


class Kind(enum.Enum):
    NUMBER = "one number everywhere; the detail is its bytes"
    LOAD = "the elements of `buffer` at the Affine in the detail"
    MAP = "the formula named in the detail, of operands that broadcast"
    VIEW = "the operand at the Index in the detail; what falls outside it is arbitrary"
    POSITION = "the Affine in the detail, as int64"
    INSIDE = "for the detail (Affine, size), whether 0 <= Affine < size"
    LOOKUP = "for the detail (Affine, step), the element of `buffer` at Affine + step * operand"


@dataclass(eq=False, slots=True)
class Allocation:
    """A buffer: an input, an output, a constant, or bytes in the frame at the `offset` that placement.py gives it."""

    dtype: DType
    size: int
    level: int = 0
    # Where it is, if not in the frame.
    input: int | None = None
    output: int | None = None
    constant: Array | None = None
    offset: int = 0

    @classmethod
    def of(cls, spec: Spec, **fields: Any) -> "Allocation":
        """Loops know only real numbers, so a complex tensor's buffer holds twice as many of those."""
        return cls(real_dtype(spec.dtype), spec.size * (1 + spec.is_complex), **fields)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def given(self) -> bool:
        return self.input is not None or self.constant is not None


@dataclass(eq=False, slots=True)
class LazyTensor:
    """A tensor as a formula for its element at any index. `Builder` makes it, and nothing is computed yet."""

    kind: Kind
    dtype: DType
    shape: Shape
    detail: Any
    operands: Sequence["LazyTensor"] = ()
    buffer: Allocation | None = None
    level: int = 0
    # The instructions for one element, counting shared operands each time, up to a cap.
    weight: int = 0
    # The position of the graph's step that it comes from.
    origin: int = -1
    # A load of its own elements, once something needs them in memory.
    stored: "LazyTensor | None" = None
    # Whether it is a variable's next value.
    update: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def number(self) -> Any:
        return np.frombuffer(self.detail, self.dtype)[0] if self.kind is Kind.NUMBER else None

    @property
    def memory(self) -> Allocation:
        assert self.buffer is not None
        return self.buffer


class Write(NamedTuple):
    """Puts each element of `value` at `target` in a buffer, or combines it with what is there."""

    value: LazyTensor
    buffer: Allocation
    target: Affine
    origin: int
    # The formula of a reduction; the buffer starts from its neutral element.
    combine: str | None = None
    # Adds `step * scatter` to the target. It broadcasts against `value`.
    scatter: LazyTensor | None = None
    step: int = 0
    # Whether the buffer has its other elements already, and the terms of a reduction go on top of them.
    partial: bool = False


class PartialWrite(NamedTuple):
    """A task that takes a base, values and perhaps indices, and gives the base with the values written as by `Write`.

    If nothing reads the base later, the result takes its place and the rest of it is not touched.
    """

    target: Affine
    combine: str | None
    step: int = 0


@dataclass(eq=False)
class Task:
    """Work that is not fused. Its inputs and outputs are loads."""

    what: Any
    inputs: Sequence[LazyTensor]
    outputs: Sequence[LazyTensor] = field(default_factory=list)
    level: int = 0
    origin: int = -1
