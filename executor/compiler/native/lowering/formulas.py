"""Lowering rules that are written with operators, as formulas in other ops."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tapewire.executor.compiler.native.lowering.builder import Builder
from tapewire.executor.compiler.native.lowering.rules import lower, rule
from tapewire.executor.compiler.native.lowering.tensors import LazyTensor
from tapewire.executor.ops.binding import bind
from tapewire.executor.ops.math.composite import DEFINITIONS
from tapewire.executor.ops.notation import Operand, constant, op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import spec
from tapewire.executor.ops.special.tails import LEAST_PROBABILITY, gamma_slope, student_slope
from tapewire.wire.dtypes import FLOAT64

# Larger matrices are left to LAPACK.
_MOST_ROWS = 16
_MOST_REFLECTIONS = 8
# The exponential's Taylor series of this degree is exact to rounding up to a norm of 1.
_TAYLOR_DEGREE = 18
_MOST_SQUARINGS = 12


class _DeclinedError(Exception):
    """The op keeps its kernel."""


class _Lazy(Operand):
    """A lazy tensor whose ops are lowered at once."""

    __slots__ = ("builder", "tensor")

    def __init__(self, builder: Builder, tensor: LazyTensor) -> None:
        self.builder = builder
        self.tensor = tensor
        self._spec = spec(tensor.dtype, tensor.shape)

    def _op(self, name: str, operands: Sequence[Any], attrs: Mapping[str, Any] | None) -> Any:
        b, binding = self.builder, bind(name, [x._spec if isinstance(x, _Lazy) else x for x in operands], attrs)
        inputs = [x.tensor if isinstance(x, _Lazy) else x for x in operands]
        for i, literal, array in binding.constants:
            inputs[i] = b.constant(literal, array)
        cast = [b.cast(x, wanted.dtype) for x, wanted in zip(inputs, binding.bound.inputs, strict=True)]
        if (found := lower(b, binding.bound, cast)) is None:
            raise _DeclinedError
        return tuple(_Lazy(b, x) for x in found) if binding.bound.op.multiple else _Lazy(b, found[0])

    def mapped(self, step: str, *others: "_Lazy") -> Any:
        """A formula that is no op."""
        return _Lazy(self.builder, self.builder.map(step, self.tensor, *(x.tensor for x in others)))

    def refuse(self) -> None:
        """Wherever this is true, the plain plan takes the call."""
        self.builder.refuse(self.tensor)


def _formula(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The formula takes float64 tensors, and the attributes by name."""

    def register(formula: Callable[..., Any]) -> Callable[..., Any]:
        @rule(name)
        def lowered(b: Builder, bound: BoundOp, *inputs: LazyTensor) -> list[LazyTensor] | None:
            try:
                found = formula(*(_Lazy(b, b.cast(x, FLOAT64)) for x in inputs), **bound.attrs)
            except _DeclinedError:
                return None
            return [b.cast(x.tensor, bound.outputs[0].dtype) for x in (found if bound.op.multiple else [found])]

        return formula

    return register


for _name, _definition in DEFINITIONS.items():
    _formula(_name)(_definition)

_select = functools.partial(op, "SelectV2")


@_formula("_BesselI")
def _bessel(x: Any, order: int) -> Any:
    return (op("ZerosLike", x) + order).mapped("_BesselOfOrder", x)


@_formula("LogIgamma")
def _log_igamma(a: Any, x: Any, upper: bool) -> Any:
    probability, rest = [op("Igamma", a, x), op("Igammac", a, x)][:: -1 if upper else 1]
    ((probability < LEAST_PROBABILITY) & (x > 0) & (x < math.inf)).refuse()
    return _select(probability > 0.5, op("Log1p", -rest), op("Log", probability))


@_formula("_LogIgammaPartial")
def _log_igamma_slope(a: Any, x: Any, upper: bool, orders: tuple[int, ...]) -> Any:
    if orders != (0, 1):
        raise _DeclinedError
    ((x <= 0) | (x == math.inf)).refuse()
    return gamma_slope(a, x, op("LogIgamma", a, x, upper=upper), upper)


@_formula("LogStudentT")
def _log_student_t(nu: Any, t: Any) -> Any:
    smaller = nu.mapped("_StudentT", -abs(t))
    ((smaller < LEAST_PROBABILITY) & op("IsFinite", t)).refuse()
    return _select(t < 0, op("Log", smaller), op("Log1p", -smaller))


@_formula("_LogStudentTPartial")
def _log_student_t_slope(nu: Any, t: Any, orders: tuple[int, ...]) -> Any:
    if orders != (0, 1):
        raise _DeclinedError
    (op("IsInf", t * t / nu) & op("IsFinite", t)).refuse()
    return student_slope(nu, t, op("LogStudentT", nu, t))


def _require_finite(matrix: Any) -> None:
    (~op("IsFinite", matrix)).refuse()


@_formula("MatrixDeterminant")
def _determinant(matrix: Any) -> Any:
    _require_finite(matrix)
    sign, size = op("LogMatrixDeterminant", matrix)
    return sign * op("Exp", size)


@_formula("_Cofactors")
def _cofactors(matrix: Any) -> Any:
    determinant = op("MatrixDeterminant", matrix)[..., None, None]
    found = determinant * op("_LogDeterminantSlope", matrix)
    ((determinant == 0) | ~op("IsFinite", found)).refuse()
    return found


def _row_numbers(matrix: Any) -> Any:
    if max(matrix.shape[-2:]) > _MOST_ROWS:
        raise _DeclinedError
    return constant(matrix, "Range", limit=matrix.shape[-2], dtype="int64")[:, None]


@_formula("MatrixExponential")
def _exponential(matrix: Any) -> Any:
    """By scaling and squaring."""
    rows = _row_numbers(matrix)
    identity = (rows == rows.T).astype(FLOAT64)
    size = op("Max", op("Sum", abs(matrix), axis=-2, keep_dims=True), axis=-1, keep_dims=True)
    scale = op("Maximum", op("_Binade", size) * 2, 1)
    (~(size < 2**_MOST_SQUARINGS)).refuse()
    small = matrix / scale
    found = identity + small * (1 / _TAYLOR_DEGREE)
    for k in range(_TAYLOR_DEGREE - 1, 0, -1):
        found = identity + small @ found * (1 / k)
    for k in range(_MOST_SQUARINGS):
        found = _select(scale > 2**k, found @ found, found)
    return found


@_formula("Qr")
def _qr(matrix: Any) -> tuple[Any, Any]:
    """By Householder's reflections, with LAPACK's signs."""
    rows, count = _row_numbers(matrix), min(matrix.shape[-2:])
    if count > _MOST_REFLECTIONS:
        raise _DeclinedError
    _require_finite(matrix)
    length = functools.partial(op, "EuclideanNorm", axis=-2, keep_dims=True)
    reflections, r = [], matrix
    for j in range(count):
        column, pivot = r[..., j : j + 1], r[..., j : j + 1, j : j + 1]
        below, size = _select(rows > j, column, 0), length(_select(rows >= j, column, 0))
        is_done = op("All", below == 0, axis=-2, keep_dims=True)
        image = _select(1 / pivot < 0, size, -size)
        axis = _select(rows == j, 1, below / _select(is_done, 1, pivot - image))
        reflections.append((axis, axis * _select(is_done, 0, (image - pivot) / image)))
        r = _reflected(r, *reflections[-1])
    q = op("BroadcastTo", (rows == rows[:count].T).astype(FLOAT64), shape=(*matrix.shape[:-1], count))
    for reflection in reversed(reflections):
        q = _reflected(q, *reflection)
    columns = constant(matrix, "Range", limit=matrix.shape[-1], dtype="int64")
    return q, _select(rows[:count] <= columns, r[..., :count, :], 0)


def _reflected(x: Any, axis: Any, scaled_axis: Any) -> Any:
    return x - scaled_axis * op("Sum", axis * x, axis=-2, keep_dims=True)
