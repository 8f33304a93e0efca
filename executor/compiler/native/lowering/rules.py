"""Says each op in terms of lazy tensors. An op with no rule here, or whose rule declines, keeps its kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from tapewire.executor.compiler.native.llvm.elementwise import FORMULAS
from tapewire.executor.compiler.native.lowering.builder import Builder
from tapewire.executor.compiler.native.lowering.tensors import LazyTensor
from tapewire.executor.ops.math.reductions import MEAN_HEADROOM, accumulator, reduced_axes, reduced_count
from tapewire.executor.ops.record import OPS, BoundOp
from tapewire.wire.dtypes import FLOAT16, FLOAT64

# Called as `rule(builder, bound, *inputs)`. It declines by returning None.
Rule: TypeAlias = Callable[..., LazyTensor | Sequence[LazyTensor] | None]
R = TypeVar("R", bound=Rule)
RULES: dict[str, Rule] = {}
# The ops that only move elements, and so can take float16.
MOVES: set[str] = set()
_MOST_CHECKED_PIECES = 32


def rule(*names: str, moves: bool = False) -> Callable[[R], R]:
    def register(function: R) -> R:
        RULES.update(dict.fromkeys(names, function))
        MOVES.update(names if moves else ())
        return function

    return register


def lower(b: Builder, bound: BoundOp, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor] | None:
    name, specs = bound.op.name, bound.inputs + bound.outputs
    if name not in RULES or (bound.is_complex and name not in ("Real", "Imag", "Complex")):
        return None
    if any(x.size == 0 or (x.dtype == FLOAT16 and name not in MOVES) for x in specs):
        return None
    found = RULES[name](b, bound, *inputs)
    if found is None:
        return None
    results = [found] if isinstance(found, LazyTensor) else found
    return [b.reshape(x, spec.shape) for x, spec in zip(results, bound.outputs, strict=True)]


def total(b: Builder, x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    """A sum that keeps its axes and does not drift."""
    terms = math.prod(x.shape[axis] for axis in axes)
    return b.cast(b.reduce("AddV2", b.cast(x, accumulator(x.dtype, terms)), axes), x.dtype)


@rule(*FORMULAS.keys() & OPS.keys())
def _formula(b: Builder, bound: BoundOp, *inputs: LazyTensor) -> LazyTensor:
    if bound.may_fail:  # of these, only a division of integers
        b.refuse(b.map("Equal", inputs[1], 0))
    return b.map(bound.op.name, *inputs, dtype=bound.outputs[0].dtype)


@rule("_Polygamma")
def _polygamma(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor | None:
    name = f"_Polygamma{bound.attrs['order']}"
    return b.map(name, x) if name in FORMULAS else None


@rule("Cast")
def _cast(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    return b.cast(x, bound.outputs[0].dtype)


@rule("BiasAdd")
def _bias_add(b: Builder, bound: BoundOp, value: LazyTensor, bias: LazyTensor) -> LazyTensor:
    return b.map("AddV2", value, bias)


@rule("LeakyRelu")
def _leaky_relu(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    return b.map("SelectV2", b.map("Greater", x, 0), x, b.map("Mul", x, bound.attrs["alpha"]))


@rule("_NormRoot")
def _norm_root(b: Builder, bound: BoundOp, x: LazyTensor, moves: LazyTensor) -> LazyTensor:
    return b.broadcast(b.map("Sqrt", x), bound.outputs[0].shape)


@rule("_Polynomial")
def _polynomial(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    *lower, total = bound.attrs["coefficients"]
    for coefficient in reversed(lower):
        total = b.map("AddV2", b.map("Mul", x, total), coefficient)
    return total  # type: ignore[no-any-return]


@rule("AddN")
def _add_n(b: Builder, bound: BoundOp, *inputs: LazyTensor) -> LazyTensor:
    dtype = bound.outputs[0].dtype
    wide = FLOAT64 if dtype.kind == "f" and len(inputs) > 2 else dtype
    return b.cast(functools.reduce(functools.partial(b.map, "AddV2"), (b.cast(x, wide) for x in inputs)), dtype)


@rule("Assign")
def _assign(b: Builder, bound: BoundOp, variable: LazyTensor, value: LazyTensor) -> LazyTensor:
    return b.next_value(variable, value)


@rule("AssignAdd", "AssignSub")
def _assign_change(b: Builder, bound: BoundOp, variable: LazyTensor, value: LazyTensor) -> LazyTensor:
    return b.next_value(variable, b.map("AddV2" if bound.op.name == "AssignAdd" else "Sub", variable, value))


@rule("ApplyGradientDescent")
def _descend(b: Builder, bound: BoundOp, variable: LazyTensor, alpha: LazyTensor, delta: LazyTensor) -> LazyTensor:
    return b.next_value(variable, b.map("Sub", variable, b.map("Mul", alpha, delta)))


@rule("ApplyMomentum")
def _momentum(b: Builder, bound: BoundOp, *inputs: LazyTensor) -> list[LazyTensor]:
    variable, old, rate, grad, momentum = inputs
    step = new = b.next_value(old, b.map("AddV2", b.map("Mul", old, momentum), grad))
    if bound.attrs["use_nesterov"]:
        step = b.map("AddV2", grad, b.map("Mul", new, momentum))
    return [b.next_value(variable, b.map("Sub", variable, b.map("Mul", rate, step))), new]


@rule("ApplyAdam", "ApplyAdamW")
def _adam(b: Builder, bound: BoundOp, *inputs: LazyTensor) -> list[LazyTensor]:
    variable, m, v, beta1_power, beta2_power, rate, beta1, beta2, epsilon, *decay, grad = inputs
    decayed = b.map("Sub", variable, b.map("Mul", b.map("Mul", rate, *decay), variable)) if decay else variable
    rate = b.map("Mul", rate, b.map("Sqrt", b.map("Sub", 1, beta2_power)))
    rate = b.map("RealDiv", rate, b.map("Sub", 1, beta1_power))

    def moved(moment: LazyTensor, towards: LazyTensor, beta: LazyTensor) -> LazyTensor:
        change = b.map("Mul", b.map("Sub", towards, moment), b.map("Sub", 1, beta))
        return b.next_value(moment, b.map("AddV2", moment, change))

    m, v = moved(m, grad, beta1), moved(v, b.map("Square", grad), beta2)
    step = b.map("RealDiv", b.map("Mul", m, rate), b.map("AddV2", b.map("Sqrt", v), epsilon))
    return [b.next_value(variable, b.map("Sub", decayed, step)), m, v]


@rule("Sum")
def _sum(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    return total(b, x, reduced_axes(bound))


@rule("BiasAddGrad")
def _bias_add_grad(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    return total(b, x, range(len(x.shape) - 1))


@rule("Mean")
def _mean(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    axes, count = reduced_axes(bound), reduced_count(bound)
    mean = b.map("RealDiv", b.reduce("AddV2", b.cast(x, FLOAT64), axes), count)
    if x.dtype != FLOAT64:
        return b.cast(mean, x.dtype)
    shrunk = b.map("RealDiv", b.reduce("AddV2", b.map("Mul", x, MEAN_HEADROOM), axes), count)
    return b.map("SelectV2", b.map("IsFinite", mean), mean, b.map("RealDiv", shrunk, MEAN_HEADROOM))


@rule("Max", "Any", "Min", "All")
def _extreme(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    return b.reduce("Maximum" if bound.op.name in ("Max", "Any") else "Minimum", x, reduced_axes(bound))


@rule("CheckNumerics")
def _check_numerics(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    """An assembled tensor's pieces are checked as they are written, which saves a pass over it."""
    pieces = b.pieces.get(x, [x])
    if not len(pieces) <= _MOST_CHECKED_PIECES < pieces[0].size or len({piece.shape for piece in pieces}) > 1:
        pieces = [x]
    finite = functools.reduce(functools.partial(b.map, "LogicalAnd"), (b.map("IsFinite", piece) for piece in pieces))
    b.refuse(b.map("LogicalNot", finite))
    return x


class Requirement(NamedTuple):
    """A task that fails with its message. To run a solver again in the plain plan for that would take too long."""

    message: str


@rule("_Require", moves=True)
def _require(b: Builder, bound: BoundOp, x: LazyTensor, ok: LazyTensor, at: LazyTensor) -> LazyTensor:
    wrong, axes = b.map("LogicalNot", ok), range(len(ok.shape))
    if ok.size > 1:
        at = b.reduce("Minimum", b.map("SelectV2", wrong, b.broadcast(at, ok.shape), math.inf), axes)
        wrong = b.reduce("Maximum", wrong, axes)
    b.task(Requirement(bound.attrs["message"]), [wrong, at], [], risky=True)
    return x


@rule("ZerosLike", "OnesLike")
def _filled_like(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    return b.number(bound.op.name == "OnesLike", x.dtype, x.shape)


@rule("Shape", "Size", "Rank", "_Done")
def _known_ahead(b: Builder, bound: BoundOp, *inputs: LazyTensor) -> LazyTensor:
    return b.constant(bound.outputs[0], bound.kernel())
