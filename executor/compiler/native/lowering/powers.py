"""Lowering rules of powers and their derivatives."""

import math

from tapewire.executor.compiler.native.lowering.affine import Affine, dense
from tapewire.executor.compiler.native.lowering.builder import Builder
from tapewire.executor.compiler.native.lowering.rules import rule
from tapewire.executor.compiler.native.lowering.tensors import LazyTensor
from tapewire.executor.compiler.native.procedures.powers import PowerTable
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.shapes import broadcast
from tapewire.executor.ops.spec import spec
from tapewire.wire.dtypes import FLOAT64

# Beyond this, NumPy's vector loops beat a call of the C library for each element.
_FEW_ELEMENTS = 256
# Repeated multiplication gives these within 4 ulp.
_MULTIPLIED_POWERS = (-2, -1, 1, 2, 3, 4, 5)
# With this many exponents for each base, or bases for each exponent, what they share is worked out once.
_MANY = 8


def _pow_is_slow(b: Builder, bound: BoundOp) -> bool:
    """Without FMA it is a call of the C library."""
    return not b.host.has_fma and bound.outputs[0].size > _FEW_ELEMENTS


@rule("Pow")
def _pow(b: Builder, bound: BoundOp, x: LazyTensor, y: LazyTensor) -> LazyTensor | None:
    if not bound.outputs[0].is_float:
        return None
    exponent, shape = y.number, bound.outputs[0].shape
    if exponent == 0.5 and y.size == 1:  # as in NumPy, which differs from pow at -0 and -inf
        return b.broadcast(b.map("Sqrt", x), shape)
    if exponent not in _MULTIPLIED_POWERS:
        return None if _pow_is_slow(b, bound) else _power(b, x, y)
    return b.broadcast(_whole_power(b, b.map("Reciprocal", x) if exponent < 0 else x, abs(int(exponent))), shape)


def _whole_power(b: Builder, x: LazyTensor, exponent: int) -> LazyTensor:
    if exponent == 1:
        return x
    square = b.map("Square", _whole_power(b, x, exponent // 2))
    return b.map("Mul", square, x) if exponent % 2 else square


def _power(b: Builder, x: LazyTensor, y: LazyTensor) -> LazyTensor:
    """Most of the work is the logarithm of x, which is taken only once for a base that has many exponents."""
    shape = broadcast(x.shape, y.shape)
    if not b.host.has_fma or math.prod(shape) < _MANY * x.size:
        return b.map("Pow", x, y)
    if x.size >= _MANY and x.size * y.size == math.prod(shape):  # every base with every exponent
        procedure = PowerTable(x.dtype, x.size, y.size, b.host.vector_bytes)
        (table,) = b.task(procedure, [b.contiguous(x), b.contiguous(y)], [spec(x.dtype, (y.size, x.size))])
        columns, rows = (dense((*[1] * (len(shape) - len(z.shape)), *z.shape)).steps for z in (x, y))
        steps = tuple(row * x.size + column for row, column in zip(rows, columns, strict=True))
        return b.load(table.memory, shape, Affine(0, steps))
    base, exponent = b.cast(x, FLOAT64), b.cast(y, FLOAT64)
    return b.cast(b.map("_PowFromLog", base, b.map("_LogHigh", base), b.map("_LogLow", base), exponent), x.dtype)


@rule("_Monomial")
def _monomial(b: Builder, bound: BoundOp, x: LazyTensor, y: LazyTensor, coefficient: LazyTensor) -> LazyTensor | None:
    return None if _pow_is_slow(b, bound) else b.map("_Weighted", _power(b, x, y), coefficient)


@rule("_PowLog")
def _pow_log(b: Builder, bound: BoundOp, x: LazyTensor, y: LazyTensor) -> LazyTensor | None:
    if _pow_is_slow(b, bound):
        return None
    power, log = _power(b, x, y), b.map("Log", x)
    logs = log if bound.attrs["order"] == 1 else b.map("Pow", log, bound.attrs["order"])
    vanishes = b.map("LogicalAnd", b.map("Equal", power, 0), b.map("GreaterEqual", x, 0))
    return b.map("SelectV2", vanishes, 0, b.map("Mul", power, logs))
