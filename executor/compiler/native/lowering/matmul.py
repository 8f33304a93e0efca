"""Lowering rules of the matrix products."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from tapewire.executor.compiler.native.lowering.affine import dense
from tapewire.executor.compiler.native.lowering.builder import Builder
from tapewire.executor.compiler.native.lowering.contraction import Contraction, Labelled
from tapewire.executor.compiler.native.lowering.moves import permuted
from tapewire.executor.compiler.native.lowering.rules import rule, total
from tapewire.executor.compiler.native.lowering.tensors import Kind, LazyTensor
from tapewire.executor.ops.math.einsum import Equation, distinct, plan_products, read_equation
from tapewire.executor.ops.record import BoundOp
from tapewire.wire.dtypes import FLOAT64, Array, DType

# In multiplications. BLAS wins beyond these, and sooner where it has kernels tuned for narrower vectors.
_TINY = 256
_MOST_WITH_WIDE_VECTORS = 1 << 30
_MOST = 1 << 27
# A kernel also breaks up the team of threads around it.
_BLAS_CALL_COST, _BLAS_LEEWAY = 10_000, 1.25
_SMALL_EINSUM = 1 << 15


def _is_a_sum(rows: int, depth: int, columns: int) -> bool:
    """Such a product is best as a plain sum, which fuses with what is around it."""
    return 1 in (rows, depth, columns) or rows * depth * columns <= _TINY


def _is_for_blas(b: Builder, dtype: DType, batch: int, rows: int, depth: int, columns: int) -> bool:
    most = _MOST_WITH_WIDE_VECTORS if b.host.vector_bytes >= 64 else _MOST
    return dtype.kind != "f" or batch * rows * depth * columns > most


@rule("MatMul", "BatchMatMulV2")
def _product(b: Builder, bound: BoundOp, left: LazyTensor, right: LazyTensor) -> LazyTensor | None:
    result, flips = bound.outputs[0], list(bound.attrs.values())
    rows, columns = result.shape[-2:]
    depth = left.shape[-2 if flips[0] else -1]
    is_small, is_a_sum = result.size * depth <= _SMALL_EINSUM, _is_a_sum(rows, depth, columns)
    if result.is_float and not is_small:
        for identity, other, flip, axis in ((left, right, flips[1], -2), (right, left, flips[0], -1)):
            if identity.shape == (depth, depth) and _is_identity(identity):
                return _by_identity(b, flipped(b, other) if flip else other, axis)
    if not is_a_sum or (depth > 1 and not is_small):
        # Many vectors or matrices that share a matrix are one matrix themselves.
        terms = [f"...{term[::-1] if flip else term}" for term, flip in zip(("ij", "jk"), flips, strict=True)]
        equation = read_equation(f"{','.join(terms)}->...ik", bound.inputs)
        blas_cost = _BLAS_LEEWAY * bound.cost + _BLAS_CALL_COST  # few rows do not repay the packing
        found = _by_pairs(b, equation, [left, right], blas_cost)
        if found is not None or not is_a_sum:
            return found
    left, right = (flipped(b, x) if flip else x for x, flip in zip((left, right), flips, strict=True))
    left, right = b.reshape(left, (*left.shape, 1)), b.reshape(right, (*right.shape[:-2], 1, depth, columns))
    products = b.map("Mul", left, right)
    return b.map("AddV2", products, 0) if depth == 1 else total(b, products, [len(products.shape) - 2])


def _known(x: LazyTensor) -> Array | None:
    """Its elements, if it is a constant or a comparison of two, as the unit vectors of a Jacobian are."""
    if x.kind is Kind.LOAD and x.memory.constant is not None and x.detail == dense(x.shape):
        return x.memory.constant.reshape(-1)[: x.size].reshape(x.shape)
    if x.kind is not Kind.MAP or x.detail not in ("Cast", "Equal"):
        return None
    operands = [found for found in map(_known, x.operands) if found is not None]
    if len(operands) < len(x.operands):
        return None
    if x.detail == "Equal":
        return np.asarray(np.equal(*operands))
    return operands[0] if x.operands[0].dtype.kind == "b" else None


def _is_identity(x: LazyTensor) -> bool:
    found = _known(x)
    return found is not None and np.count_nonzero(found) == len(found) and bool((found.diagonal() == 1).all())


def _by_identity(b: Builder, x: LazyTensor, axis: int) -> LazyTensor:
    """As in the full product, an element is NaN if another along the summed axis is not finite."""
    faults = b.cast(b.map("LogicalNot", b.map("IsFinite", x)), FLOAT64)
    is_spoilt = b.map("Greater", b.reduce("AddV2", faults, [axis % len(x.shape)]), faults)
    return b.map("SelectV2", is_spoilt, math.nan, b.map("AddV2", x, 0))


@rule("Einsum")
def _einsum(b: Builder, bound: BoundOp, *inputs: LazyTensor) -> LazyTensor | None:
    """As one loop over all the labels, if that is small or no longer than a pass over an operand."""
    equation = read_equation(bound.attrs["equation"], bound.inputs)
    labels = distinct(equation.result + "".join(equation.terms))
    if equation.size(labels) > max(_SMALL_EINSUM, *(x.size for x in bound.inputs + bound.outputs)):
        return _by_pairs(b, equation, inputs)
    factors = [x.viewed(b, labels, equation.sizes) for x in map(Labelled, inputs, equation.terms)]
    terms, summed = functools.reduce(functools.partial(b.map, "Mul"), factors), range(len(equation.result), len(labels))
    return total(b, terms, summed) if summed else terms


def _by_pairs(
    b: Builder, equation: Equation, inputs: Sequence[LazyTensor], most_cost: float = math.inf
) -> LazyTensor | None:
    """As the kernel's matrix products. None unless they are all proper ones, on whole operands, and cheap enough."""
    reduced, steps = plan_products(equation)
    sizes = [list(map(equation.size, step[2:])) for step in steps]
    if reduced != equation.terms or any(_is_a_sum(*n[1:]) or _is_for_blas(b, inputs[0].dtype, *n) for n in sizes):
        return None
    operands = list(map(Labelled, inputs, equation.terms))
    last = next((label for label in reversed(equation.result) if equation.sizes[label] > 1), "")
    for first, second, batch, rows, depth, columns in steps:
        right, left = operands.pop(second), operands.pop(first)
        contraction = Contraction(left, right, batch, rows, depth, columns, equation.sizes)
        contraction = contraction.in_memory(b).better_way_round(b, last)
        if contraction.product(b).cost > most_cost:
            return None
        operands.append(contraction.as_product(b))
    return operands[0].viewed(b, equation.result, equation.sizes)


def flipped(b: Builder, x: LazyTensor) -> LazyTensor:
    rank = len(x.shape)
    return permuted(b, x, [*range(rank - 2), rank - 1, rank - 2])
