"""Lowering rules of the matrix products."""

import functools
import math

from tapewire.executor.compiler.native.lowering.affine import along, fixed
from tapewire.executor.compiler.native.lowering.builder import Builder
from tapewire.executor.compiler.native.lowering.moves import permuted
from tapewire.executor.compiler.native.lowering.rules import rule, total
from tapewire.executor.compiler.native.lowering.tensors import LazyTensor
from tapewire.executor.compiler.native.procedures.products import MatrixProduct
from tapewire.executor.ops.math.einsum import distinct, read_equation
from tapewire.executor.ops.record import BoundOp

# In multiplications. BLAS wins beyond these, and sooner where it has kernels tuned for narrower vectors.
_TINY = 256
_MOST_WITH_WIDE_VECTORS = 1 << 30
_MOST = 1 << 21
_BLAS_CALL_COST = 10_000
_SMALL_EINSUM = 1 << 15


@rule("MatMul", "BatchMatMulV2")
def _product(b: Builder, bound: BoundOp, left: LazyTensor, right: LazyTensor) -> LazyTensor | None:
    result, flips = bound.outputs[0], list(bound.attrs.values())
    *batch, rows, columns = result.shape
    depth = left.shape[-2 if flips[0] else -1]
    as_sum = 1 in (rows, depth, columns) or rows * depth * columns <= _TINY
    most = _MOST_WITH_WIDE_VECTORS if b.host.vector_bytes >= 64 else _MOST
    if not as_sum and (not result.is_float or math.prod(result.shape) * depth > most):
        return None
    if not as_sum:
        left, right = b.in_memory(left), b.in_memory(right)
    left, right = (flipped(b, x) if flip else x for x, flip in zip((left, right), flips, strict=True))
    if as_sum:  # which fuses with what is around it
        left, right = b.reshape(left, (*left.shape, 1)), b.reshape(right, (*right.shape[:-2], 1, depth, columns))
        terms = b.map("Mul", left, right)
        return b.map("AddV2", terms, 0) if depth == 1 else total(b, terms, [len(terms.shape) - 2])
    left, right = b.broadcast(left, (*batch, rows, depth)), b.broadcast(right, (*batch, depth, columns))
    product = MatrixProduct(
        result.dtype, tuple(batch), rows, depth, columns, left.detail.steps, right.detail.steps, b.host
    )
    if product.cost > bound.cost + _BLAS_CALL_COST:  # few rows do not repay the packing
        return None
    return b.task(product, [left, right], [result])[0]


@rule("Einsum")
def _einsum(b: Builder, bound: BoundOp, *inputs: LazyTensor) -> LazyTensor | None:
    """As one loop over all the labels, if that is small or no longer than a pass over an operand."""
    equation = read_equation(bound.attrs["equation"], bound.inputs)
    labels = distinct(equation.result + "".join(equation.terms))
    shape, rank = tuple(equation.shape(labels)), len(labels)
    if math.prod(shape) > max(_SMALL_EINSUM, *(x.size for x in bound.inputs + bound.outputs)):
        return None
    factors = []
    for x, term in zip(inputs, equation.terms, strict=True):
        axes = map(labels.index, term)
        factors.append(b.view(x, shape, tuple(fixed(0, rank) if n == 1 else along(next(axes), rank) for n in x.shape)))
    terms = functools.reduce(functools.partial(b.map, "Mul"), factors)
    return total(b, terms, range(len(equation.result), rank)) if rank > len(equation.result) else terms


def flipped(b: Builder, x: LazyTensor) -> LazyTensor:
    rank = len(x.shape)
    return permuted(b, x, [*range(rank - 2), rank - 1, rank - 2])
