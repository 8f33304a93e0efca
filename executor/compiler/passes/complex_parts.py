"""Writes a graph's complex arithmetic as arithmetic on real and imaginary parts, which has native code.

Sums, products and quotients follow NumPy step by step, so that a zero keeps its sign at a branch cut. The formula of
any other function is right only where it is finite. So the graph fails elsewhere, and its caller runs the plain plan.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapewire.executor.compiler.passes.loops.in_place import writes_a_part
from tapewire.executor.compiler.passes.simplify import runnable
from tapewire.executor.ir.graph import Graph, Tracer
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import spec_of
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle
from tapewire.wire.dtypes import BOOL, Array, DType, real_dtype

_select = functools.partial(op, "SelectV2")
# Up to this, NumPy multiplies a whole power out.
_LARGEST_MULTIPLIED = 99


class _Parts(NamedTuple):
    """A complex tensor as two real ones. `number` is its value, if it is a scalar constant."""

    real: Any
    imag: Any
    number: complex | None = None


def _product(x: _Parts, y: _Parts) -> _Parts:
    return _Parts(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


def _smith(y: _Parts) -> tuple[Any, Any, Any]:
    """u, v and a scale with 1 / y = (u - i v) * scale, none of which overflows on the way."""
    is_wide = abs(y.real) >= abs(y.imag)
    large, small = _select(is_wide, y.real, y.imag), _select(is_wide, y.imag, y.real)
    ratio = small / large
    return _select(is_wide, 1, ratio), _select(is_wide, ratio, 1), 1 / (large + small * ratio)


def _quotient(x: _Parts, y: _Parts) -> _Parts:
    (u, v, scale), by_zero = _smith(y), _is_zero(y)
    real, imag = (x.real * u + x.imag * v) * scale, (x.imag * u - x.real * v) * scale
    return _Parts(_select(by_zero, x.real * math.inf, real), _select(by_zero, x.imag * math.inf, imag))


def _reciprocal(x: _Parts) -> _Parts:
    u, v, scale = _smith(x)
    return _Parts(u * scale, -v * scale)


def _is_zero(x: _Parts) -> Any:
    return (x.real == 0) & (x.imag == 0)


def _is_infinite(x: _Parts) -> Any:
    return op("IsInf", x.real) | op("IsInf", x.imag)


def _unless(is_zero: Any, x: _Parts) -> _Parts:
    return _Parts(_select(is_zero, 0, x.real), _select(is_zero, 0, x.imag))


def _size(x: _Parts) -> Any:
    return op("_Hypot", x.real, x.imag)


def _sign(x: _Parts) -> _Parts:
    size = op("_NanIfInfinite", _size(x))
    return _unless(_is_zero(x), _Parts(x.real / size, x.imag / size))


def _exp(x: _Parts) -> _Parts:
    size = op("Exp", x.real)
    return _Parts(size * op("Cos", x.imag), size * op("Sin", x.imag))


def _log(x: _Parts) -> _Parts:
    """Near the unit circle, the logarithm of a rounded size would keep few digits."""
    large, small, size = op("Maximum", abs(x.real), abs(x.imag)), op("Minimum", abs(x.real), abs(x.imag)), _size(x)
    near = op("Log1p", (large - 1) * (large + 1) + small * small) * 0.5
    return _Parts(_select(abs(size - 1) < 0.5, near, op("Log", size)), op("Atan2", x.imag, x.real))


def _sqrt(x: _Parts) -> _Parts:
    large = op("Sqrt", (abs(x.real) + _size(x)) * 2) * 0.5
    small, is_left = _select(large == 0, 0, abs(x.imag) / (large * 2)), x.real < 0
    imag, is_below = _select(is_left, large, small), (x.imag < 0) | (1 / x.imag < 0)
    return _Parts(_select(is_left, small, large), _select(is_below, -imag, imag))


def _power(x: _Parts, y: _Parts) -> _Parts:
    if y.number and not y.number.imag and y.number.real.is_integer() and abs(y.number) <= _LARGEST_MULTIPLIED:
        found = x
        for digit in f"{int(abs(y.number)):b}"[1:]:
            found = _product(found, found)
            found = _product(x, found) if digit == "1" else found
        return found if y.number.real > 0 else _quotient(_Parts(1, 0), found)
    return _unless(_is_zero(x) & (y.real > 0), _exp(_product(y, _log(x))))


def _power_times_log(x: _Parts, y: _Parts, order: int) -> _Parts:
    return _unless(_is_zero(x) & (y.real > 0), functools.reduce(_product, [_log(x)] * order, _power(x, y)))


def _tanh(x: _Parts) -> _Parts:
    rising, turning = op("Tanh", x.real), op("Tan", x.imag)
    divisor = op("Square", rising * turning) + 1
    return _Parts(rising * (turning * turning + 1) / divisor, turning * op("_TanhSlope", x.real) / divisor)


def _tanh_slope(x: _Parts) -> _Parts:
    small = _exp(_Parts(abs(x.real) * -2, _select(x.real < 0, x.imag, -x.imag) * 2))
    divisor = _Parts(small.real + 1, small.imag)
    return _quotient(_Parts(small.real * 4, small.imag * 4), _product(divisor, divisor))


def _crossed(first: Sequence[str], second: Sequence[str], sign: int = 1) -> Callable[[_Parts], _Parts]:
    """Each part is a function of the real part times one of the imaginary part."""
    return lambda x: _Parts(
        op(first[0], x.real) * op(first[1], x.imag), op(second[0], x.real) * op(second[1], x.imag) * sign
    )


def _cast(x: Any, dtype: DType) -> Any:
    if not isinstance(x, _Parts):
        real = x.astype(real_dtype(dtype))
        return _Parts(real, op("ZerosLike", real))
    return ~_is_zero(x) if dtype == BOOL else _Parts(x.real.astype(real_dtype(dtype)), x.imag.astype(real_dtype(dtype)))


def _passes_term(g: _Parts, term: _Parts) -> Any:
    return (abs(g.real) + abs(g.imag) > 0) | _is_infinite(g) | ~_is_infinite(term)


# Each takes the op's inputs, and its attributes by name.
_EXACT: dict[str, Callable[..., Any]] = {
    "Complex": _Parts,
    "Real": lambda x: x.real,
    "Imag": lambda x: x.imag,
    "Conj": lambda x: _Parts(x.real, -x.imag),
    "ComplexAbs": _size,
    "Angle": lambda x: op("Atan2", x.imag, x.real),
    "Cast": _cast,
    "Mul": _product,
    "Square": lambda x: _product(x, x),
    "RealDiv": _quotient,
    "Equal": lambda x, y: (x.real == y.real) & (x.imag == y.imag),
    "NotEqual": lambda x, y: (x.real != y.real) | (x.imag != y.imag),
    "IsFinite": lambda x: op("IsFinite", x.real) & op("IsFinite", x.imag),
    "IsInf": _is_infinite,
    "_PassesTerm": _passes_term,
    "_PassesFactor": lambda g, factor: _passes_term(g, factor) & ~_is_zero(factor),
    "_AllFinite": lambda *xs: op(
        "_AllFinite", *(part for x in xs for part in (x[:2] if isinstance(x, _Parts) else [x]))
    ),
}
_WHERE_FINITE: dict[str, Callable[..., _Parts]] = {
    "Reciprocal": _reciprocal,
    "Exp": _exp,
    "Log": _log,
    "Sqrt": _sqrt,
    "Rsqrt": lambda x: _reciprocal(_sqrt(x)),
    "Pow": _power,
    "_PowLog": _power_times_log,
    "_Monomial": lambda x, y, coefficient: _unless(_is_zero(coefficient), _product(coefficient, _power(x, y))),
    "Sin": _crossed(("Sin", "Cosh"), ("Cos", "Sinh")),
    "Cos": _crossed(("Cos", "Cosh"), ("Sin", "Sinh"), -1),
    "Sinh": _crossed(("Sinh", "Cos"), ("Cosh", "Sin")),
    "Cosh": _crossed(("Cosh", "Cos"), ("Sinh", "Sin")),
    "Tanh": _tanh,
    "_TanhSlope": _tanh_slope,
    "_ComplexSign": _sign,
}
# These do the same to both parts.
_LINEAR = frozenset(
    "AddV2 Sub Neg AddN SelectV2 Sum Mean Cumsum _Masked _NanIfInfinite CheckNumerics Reshape BroadcastTo Fill "  # noqa: SIM905
    "Transpose Slice StridedSlice ReverseV2 ConcatV2 Pack Split Unpack Pad Tile GatherV2 _SliceAdd ScatterAdd "
    "ScatterUpdate UnsortedSegmentSum".split()
)


def in_real_parts(graph: Graph) -> Graph:
    """Takes a runnable graph. The result either fails, or gives what that does, but for rounding."""
    if not any(step.bound.is_complex for step in graph.steps):
        return graph
    splitter = _Splitter(graph)
    for bound, reads, writes in graph.steps:
        splitter.values.update(zip(writes, splitter.results(bound, reads), strict=True))
    return runnable(splitter.tracer.graph(list(map(splitter.whole, graph.outputs))))


class _Splitter:
    """Holds each tensor of a graph as it was made, whole or in parts, and gives it in the form that a reader needs."""

    def __init__(self, graph: Graph) -> None:
        self.tracer = Tracer()
        self._ops = Dispatcher(self.tracer)
        self._constants = graph.constants
        self.values: dict[int, Any] = {
            x: Term(self._ops, self.tracer.placeholder(graph.specs[x])) for x in graph.inputs
        }
        self.values |= {slot: self._constant(array) for slot, array in graph.constants.items()}
        # To part and join a tensor that is written in place would cost its whole size in each turn of a loop.
        self._written = {step.inputs[0] for step in graph.steps if writes_a_part(step.bound)}

    def _constant(self, array: Array) -> Term:
        return Term(self._ops, Handle(spec_of(array), CONSTANT_KEY, array))

    def whole(self, slot: int) -> Handle:
        x = self.values[slot]
        found: Term = op("Complex", x.real, x.imag) if isinstance(x, _Parts) else x
        return found.handle

    def _parted(self, slot: int) -> Any:
        x = self.values[slot]
        if isinstance(x, _Parts) or not x._spec.is_complex:
            return x
        is_number = slot in self._constants and x.size == 1
        return _Parts(op("Real", x), op("Imag", x), np.asarray(self._constants[slot]).item() if is_number else None)

    def results(self, bound: BoundOp, reads: Sequence[int]) -> Sequence[Any]:
        name, formula = bound.op.name, _EXACT.get(bound.op.name) or _WHERE_FINITE.get(bound.op.name)
        if not bound.is_complex or not (formula or name in _LINEAR) or not self._written.isdisjoint(reads):
            return [Term(self._ops, y) for y in self._ops.apply(bound, list(map(self.whole, reads)))]
        inputs = list(map(self._parted, reads))
        if formula is None:
            real, imag = (self._on_part(bound, inputs, k) for k in range(2))
            return list(map(_Parts, real, imag))
        found = formula(*inputs, **bound.attrs)
        if not isinstance(found, _Parts):
            return [found]
        if name in _WHERE_FINITE:
            op("CheckNumerics", found.real + found.imag)
        return [_Parts(*(op("BroadcastTo", part, shape=bound.outputs[0].shape) for part in found[:2]))]

    def _on_part(self, bound: BoundOp, inputs: Sequence[Any], k: int) -> list[Term]:
        handles = [(x[:2][k] if isinstance(x, _Parts) else x).handle for x in inputs]
        found = self._ops.apply(BoundOp(bound.op, bound.attrs, [x.spec for x in handles]), handles)
        return [Term(self._ops, y) for y in found]
