"""An op is one record. A bound op is an op fixed to attributes and input specs, ready to run."""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from tapewire.executor.ops.attrs import Attr
from tapewire.executor.ops.spec import Spec
from tapewire.executor.overhead import Footprint
from tapewire.wire.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, Array, DType, with_precision
from tapewire.wire.errors import InvalidArgumentError

# Called as `kernel(*inputs)` or `kernel(*inputs, out=array)`, and returns its result; with several
# outputs, both `out` and the result are sequences. A kernel that returns something other than `out`
# has its result copied there. It never changes an input, except through `out`.
Kernel: TypeAlias = Callable[..., Any]
Part: TypeAlias = Callable[[], object]

DEVICE = "cpu"
# Costs are rough nanoseconds. Below this one, a hop to a thread would take longer than the work.
INLINE_COST = 200_000
_CALL_COST = 1_000
# Ops declare what real numbers take. Complex ones take about this many times as long, and twice the temporaries.
_COMPLEX_COST = 8
# With its kernel, its gradient rule and the bindings that lead to it.
_BOUND_OP_BYTES = 1600


class Role(enum.Enum):
    OPERAND = "promotes with the other operands"
    ALIKE = "must have the dtype of the others, which a literal takes"
    FREE = "keeps its own dtype"
    INDEX = "holds whole numbers"
    CONDITION = "is bool"
    VARIABLE = "is a variable, which the op updates"


class View(enum.Enum):
    """How an output shares its input's memory."""

    SAME = "same elements in the same order"
    RESHAPED = "the same, if the input is contiguous; else a copy"
    STRIDED = "some other arrangement"


def any_dtype(dtype: DType) -> DType:
    return dtype


def numbers(dtype: DType) -> DType:
    if dtype == BOOL:
        raise InvalidArgumentError("takes numbers, but the input is bool; Cast it first.")
    return dtype


def countable(dtype: DType) -> DType:
    return INT64 if dtype == BOOL else dtype


def floats(dtype: DType) -> DType:
    """Integers become the narrowest float that holds them, as in NumPy."""
    return np.promote_types(dtype, FLOAT16)


def fractions(dtype: DType) -> DType:
    return dtype if dtype.kind in "fc" else FLOAT64


def double(dtype: DType) -> DType:
    """float64, or complex128 for what is complex."""
    return with_precision(dtype, FLOAT64)


def booleans(dtype: DType) -> DType:
    if dtype != BOOL:
        raise InvalidArgumentError(f"takes bool, but the input is {dtype}; compare it or Cast it first.")
    return dtype


def per_element(nanoseconds: float) -> Callable[["BoundOp"], float]:
    return lambda bound: nanoseconds * max((spec.size for spec in bound.inputs + bound.outputs), default=0)


def copies(count: float, itemsize: int = 0) -> Callable[["BoundOp"], float]:
    """Temporaries of `count` times the largest input or output, in at least this many bytes for an element."""

    def nbytes(bound: "BoundOp") -> float:
        return count * max((x.size * max(x.dtype.itemsize, itemsize) for x in bound.inputs + bound.outputs), default=0)

    return nbytes


NO_TEMPORARIES = copies(0)


@dataclass(frozen=True, eq=False)
class OpDef:
    """One op of the table: its inputs, attributes, shape rule and kernel. `define` adds it.

    A name that starts with `_` is internal: rules and graphs use it, and callers cannot.
    """

    name: str
    doc: str
    # A name that starts with `*` is last, and stands for one or more inputs.
    inputs: Mapping[str, Role]
    # Takes the input specs, after promotion, and the attributes by name. Refuses what cannot run.
    infer: Callable[..., Spec | Sequence[Spec]]
    # By device: makes the kernel for a bound op.
    kernels: Mapping[str, Callable[["BoundOp"], Kernel]]
    attrs: Mapping[str, Attr] = field(default_factory=dict)
    # The dtype that the operands are cast to, given the one they promote to.
    dtypes: Callable[[DType], DType] = any_dtype
    cost: Callable[["BoundOp"], float] = field(default=per_element(1))
    # The most bytes that the kernel allocates beside `out`, leaving out a few MB of tiles. They count against the
    # memory limit, so the default is generous.
    temporaries: Callable[["BoundOp"], float] = field(default=copies(4, 8))
    differentiable: bool = True
    # The inputs that the kernel still reads correctly when `out` is that very array.
    overwrites: tuple[int, ...] = ()
    # Each output element depends only on the input elements that broadcast to its position.
    elementwise: bool = False
    view: View | None = None
    # Whether values can make it fail. Such an op is never optimised away.
    may_fail: Callable[["BoundOp"], bool] | bool = False
    # Cuts a large kernel into at most `count` parts: (bound op, inputs, out, count).
    split: Callable[["BoundOp", Sequence[Array], Array, int], list[Part]] | None = None
    # The kernel takes and returns sequences of outputs, even when there is only one.
    multiple: bool = False
    # The first input is a key from the context's random stream, which callers do not pass.
    draws: bool = False
    aliases: tuple[str, ...] = ()
    # It has no kernel. The compiler makes a `Routine` for it instead.
    runs_graphs: bool = False
    # The op of this name, run on each replica. Made by `parallel.bind_mapped`.
    mapped: bool = False

    @functools.cached_property
    def variadic(self) -> bool:
        return any(name.startswith("*") for name in self.inputs)

    @functools.cached_property
    def updates(self) -> int:
        """How many leading inputs are variables; the op's outputs are their new values."""
        return sum(role is Role.VARIABLE for role in self.inputs.values())

    def roles(self, count: int) -> list[tuple[str, Role]]:
        declared = list(self.inputs.items())
        if not self.variadic:
            return declared
        name, role = declared.pop()
        return declared + [(f"{name[1:]}[{i}]", role) for i in range(count - len(declared))]


class BoundOp:
    """An op with its attributes and its inputs' specs: all about running it that does not depend on values.

    `binding.bind` makes and caches these. Queued ops, tape entries and a graph's steps each refer to one.
    """

    def __init__(self, op: OpDef, attrs: Mapping[str, Any], inputs: Sequence[Spec]) -> None:
        self.op = op
        self.attrs = attrs
        self.inputs = tuple(inputs)
        inferred = op.infer(*inputs, **attrs)
        self.outputs: tuple[Spec, ...] = (inferred,) if isinstance(inferred, Spec) else tuple(inferred)
        self.is_complex = not op.runs_graphs and any(spec.is_complex for spec in self.inputs + self.outputs)
        self.cost = _CALL_COST + op.cost(self) * (_COMPLEX_COST if self.is_complex else 1)
        self.may_fail = op.may_fail if isinstance(op.may_fail, bool) else op.may_fail(self)
        # Small enough to run where it is submitted, with no buffer and no queue.
        large = any(spec.large for spec in self.inputs + self.outputs)
        self.quick = self.cost < INLINE_COST and not large and not op.runs_graphs
        self.temporaries = 0 if self.quick or op.runs_graphs or op.view else int(op.temporaries(self))
        self.temporaries *= 1 + self.is_complex
        # (input, output) pairs that may share one array.
        self.overwrites = tuple(
            (i, k)
            for i in op.overwrites
            for k in [i if i < op.updates else 0]
            if i < len(inputs) and inputs[i] is self.outputs[k]
        )
        # A bit for each input that a gradient can reach.
        self.differentiable_inputs = 0
        if op.differentiable and any(spec.is_float for spec in self.outputs):
            pairs = zip(inputs, op.roles(len(inputs)), strict=True)
            digits = "".join("01"[spec.is_float and role is not Role.INDEX] for spec, (_, role) in pairs)
            self.differentiable_inputs = int("0" + digits[::-1], 2)
        # Where other layers cache what they derive from a bound op.
        self.notes: dict[Any, Any] = {}
        self.made_kernel: Kernel | None = None
        self._footprint = Footprint(_BOUND_OP_BYTES)

    @property
    def kernel(self) -> Kernel:
        """Made on first use, so that a client, which only infers, never loads SciPy."""
        if self.made_kernel is None:
            self.made_kernel = self.op.kernels[DEVICE](self)
        return self.made_kernel

    def __repr__(self) -> str:
        return f"{self.op.name}({', '.join(map(repr, self.inputs))})"


OPS: dict[str, OpDef] = {}


def define(
    name: str,
    doc: str,
    inputs: str | Mapping[str, Role],
    infer: Callable[..., Spec | Sequence[Spec]],
    kernel: Callable[[BoundOp], Kernel],
    **fields: Any,
) -> OpDef:
    """Adds an op to the table. `inputs` as a string names operands only."""
    roles = dict.fromkeys(inputs.split(), Role.OPERAND) if isinstance(inputs, str) else inputs
    op = OpDef(name, doc, roles, infer, {DEVICE: kernel}, **fields)
    for key in (name, *op.aliases):
        if key in OPS:
            raise ValueError(f"the op {key} is defined twice")
        OPS[key] = op
    return op


def with_attrs(function: Kernel) -> Callable[[BoundOp], Kernel]:
    """For a kernel that needs nothing from its bound op but the attributes, by name."""
    return lambda bound: functools.partial(function, **bound.attrs) if bound.attrs else function


def widened(function: Kernel, dtype: DType, wide: DType = FLOAT32) -> Kernel:
    """`function`, computed in `wide` if its float inputs of `dtype` are narrower. For one output."""
    if dtype.itemsize >= wide.itemsize:
        return function

    def kernel(*inputs: Array, out: Array | None = None) -> Any:
        return function(*(x.astype(wide) if x.dtype == dtype else x for x in inputs)).astype(dtype)

    return kernel
