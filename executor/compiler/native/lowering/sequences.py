"""Lowering rules of the ops that go through a sequence in order: ranges, running sums, products and draws."""

import math

from tapewire.executor.compiler.native.llvm.foreign import numpy_distribution
from tapewire.executor.compiler.native.lowering.affine import Affine, along, fixed
from tapewire.executor.compiler.native.lowering.builder import Builder
from tapewire.executor.compiler.native.lowering.rules import rule, total
from tapewire.executor.compiler.native.lowering.tensors import LazyTensor
from tapewire.executor.compiler.native.procedures.draws import Draws
from tapewire.executor.compiler.native.procedures.running_sums import RunningSums
from tapewire.executor.ops.math.reductions import reduced_axes
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.shapes import replaced
from tapewire.executor.ops.spec import spec
from tapewire.wire.dtypes import FLOAT32, FLOAT64, INT64

_SHORT_CUMSUM = 8
# A product of this many numbers within a factor sqrt(2) of 1 stays in range.
_SAFE_FACTORS = 1024


def _running_sums(b: Builder, x: LazyTensor, axis: int, exclusive: bool, reverse: bool = False) -> LazyTensor:
    length, rank = x.shape[axis], len(x.shape) + 1
    if length > _SHORT_CUMSUM:
        outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        procedure = RunningSums(x.dtype, outer, length, inner, exclusive, reverse)
        return b.task(procedure, [b.contiguous(x)], [spec(x.dtype, x.shape)])[0]
    # As a sum of each element's predecessors, which fuses with what comes before it.
    shape = replaced(x.shape, axis, length, length)
    sign = -1 if reverse else 1
    distance = Affine(-exclusive, replaced(fixed(0, rank - 1).steps, axis, -sign, sign))
    terms = b.broadcast(b.reshape(x, replaced(x.shape, axis, length, 1)), shape)
    return b.reshape(total(b, b.map("SelectV2", b.inside(shape, distance, length), terms, 0), [axis]), x.shape)


@rule("Cumsum")
def _cumsum(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    return _running_sums(b, x, **bound.attrs)


def _in_blocks(b: Builder, x: LazyTensor, axis: int) -> LazyTensor:
    """With the axis cut into two, of which the second is short enough for a product. The last block ends in ones."""
    length, rank = x.shape[axis], len(x.shape) + 1
    shape = replaced(x.shape, axis, -(-length // _SAFE_FACTORS), _SAFE_FACTORS)
    position = Affine(0, replaced(fixed(0, rank - 1).steps, axis, _SAFE_FACTORS, 1))
    index = tuple(position if i == axis else along(i + (i > axis), rank) for i in range(rank - 1))
    return b.map("SelectV2", b.inside(shape, position, length), b.shifted(x, shape, index), 1)


def _scaled_product(b: Builder, x: LazyTensor, axis: int) -> tuple[LazyTensor, LazyTensor]:
    """m and k, with the axis kept, where the product along it is m * 2^k."""
    if x.shape[axis] <= _SAFE_FACTORS:
        return b.reduce("Mul", b.map("_Mantissa", x), [axis]), b.reduce("AddV2", b.map("_Exponent", x), [axis])
    blocks, inner = _scaled_product(b, _in_blocks(b, x, axis), axis + 1)
    product, outer = _scaled_product(b, blocks, axis)
    exponent, shape = b.map("AddV2", outer, b.reduce("AddV2", inner, [axis])), replaced(x.shape, axis, 1)
    return b.reshape(product, shape), b.reshape(exponent, shape)


@rule("Prod")
def _prod(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    """The scales of floats are kept apart, so as not to overflow on the way to a result that fits."""
    if x.dtype.kind != "f":
        return b.reduce("Mul", x, reduced_axes(bound))
    product, exponent = b.cast(x, FLOAT64), None
    for axis in sorted(reduced_axes(bound), reverse=True):
        product, more = _scaled_product(b, product, axis)
        exponent = more if exponent is None else b.map("AddV2", more, b.reduce("AddV2", exponent, [axis]))
    return x if exponent is None else b.cast(b.map("_Scaled", product, exponent), x.dtype)


@rule("_Exponents")
def _exponents(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    logs = b.map("Mul", b.map("Log", b.map("Abs", b.cast(x, FLOAT64))), 1 / math.log(2))
    logs = b.map("SelectV2", b.map("IsFinite", logs), logs, 0)
    up_to, before = (b.map("Round", _running_sums(b, logs, len(x.shape) - 1, exclusive)) for exclusive in (False, True))
    return b.cast(b.map("Sub", up_to, before), INT64)


@rule("_Ldexp")
def _ldexp(b: Builder, bound: BoundOp, x: LazyTensor, exponents: LazyTensor) -> LazyTensor:
    return b.cast(b.map("_Scaled", b.cast(x, FLOAT64), b.cast(exponents, FLOAT64)), x.dtype)


@rule("RandomUniform", "RandomNormal")
def _draws(b: Builder, bound: BoundOp, key: LazyTensor) -> LazyTensor | None:
    (result,), distribution = bound.outputs, bound.op.name.removeprefix("Random").lower()
    filler = numpy_distribution(f"random_standard_{distribution}_fill{'_f' * (result.dtype == FLOAT32)}")
    return b.task(Draws(filler, result.size), [b.contiguous(key)], [result])[0] if filler else None


@rule("Range")
def _range(b: Builder, bound: BoundOp) -> LazyTensor:
    (result,) = bound.outputs
    start, delta = (bound.attrs[name] if result.is_float else int(bound.attrs[name]) for name in ("start", "delta"))
    positions = b.cast(b.position(result.shape, 0), FLOAT64 if result.is_float else INT64)
    return b.cast(b.map("AddV2", b.map("Mul", positions, delta), start), result.dtype)
