"""Lowering rules of the matrix products."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from tapewire.executor.compiler.native.lowering.affine import along, dense, fixed
from tapewire.executor.compiler.native.lowering.builder import Builder
from tapewire.executor.compiler.native.lowering.moves import permuted
from tapewire.executor.compiler.native.lowering.rules import rule, total
from tapewire.executor.compiler.native.lowering.tensors import Kind, LazyTensor
from tapewire.executor.compiler.native.procedures.products import MatrixProduct
from tapewire.executor.ops.math.einsum import Equation, distinct, plan_products, read_equation
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.shapes import broadcast
from tapewire.executor.ops.spec import spec
from tapewire.wire.dtypes import FLOAT64, Array, DType, Shape

# In multiplications. BLAS wins beyond these, and sooner where it has kernels tuned for narrower vectors.
_TINY = 256
_MOST_WITH_WIDE_VECTORS = 1 << 30
_MOST = 1 << 21
_BLAS_CALL_COST = 10_000
_SMALL_EINSUM = 1 << 15


def _is_a_sum(rows: int, depth: int, columns: int) -> bool:
    """Such a product is best as a plain sum, which fuses with what is around it."""
    return 1 in (rows, depth, columns) or rows * depth * columns <= _TINY


def _is_for_blas(b: Builder, dtype: DType, batch: int, rows: int, depth: int, columns: int) -> bool:
    most = _MOST_WITH_WIDE_VECTORS if b.host.vector_bytes >= 64 else _MOST
    return not _is_a_sum(rows, depth, columns) and (dtype.kind != "f" or batch * rows * depth * columns > most)


def _multiply(b: Builder, left: LazyTensor, right: LazyTensor, most_cost: float = math.inf) -> LazyTensor | None:
    """None if it would cost more than `most_cost`."""
    batch, (rows, depth), columns = broadcast(left.shape[:-2], right.shape[:-2]), left.shape[-2:], right.shape[-1]
    if _is_a_sum(rows, depth, columns):
        left, right = b.reshape(left, (*left.shape, 1)), b.reshape(right, (*right.shape[:-2], 1, depth, columns))
        terms = b.map("Mul", left, right)
        return b.map("AddV2", terms, 0) if depth == 1 else total(b, terms, [len(terms.shape) - 2])
    left, right = (b.broadcast(b.in_memory(x), (*batch, *x.shape[-2:])) for x in (left, right))
    product = MatrixProduct(left.dtype, batch, rows, depth, columns, left.detail.steps, right.detail.steps, b.host)
    if product.cost > most_cost:
        return None
    return b.task(product, [left, right], [spec(left.dtype, (*batch, rows, columns))])[0]


@rule("MatMul", "BatchMatMulV2")
def _product(b: Builder, bound: BoundOp, left: LazyTensor, right: LazyTensor) -> LazyTensor | None:
    result, flips = bound.outputs[0], list(bound.attrs.values())
    *batch, rows, columns = result.shape
    depth = left.shape[-2 if flips[0] else -1]
    if result.is_float and result.size * depth > _SMALL_EINSUM:
        for identity, other, flip, axis in ((left, right, flips[1], -2), (right, left, flips[0], -1)):
            if identity.shape == (depth, depth) and _is_identity(identity):
                return _by_identity(b, flipped(b, other) if flip else other, axis)
    if _is_for_blas(b, result.dtype, math.prod(batch), rows, depth, columns):
        return None
    if not _is_a_sum(rows, depth, columns):
        left, right = b.in_memory(left), b.in_memory(right)
    elif depth > 1 and result.size * depth > _SMALL_EINSUM:
        # Many vectors that share a matrix are a matrix themselves.
        terms = [f"...{term[::-1] if flip else term}" for term, flip in zip(("ij", "jk"), flips, strict=True)]
        equation = read_equation(f"{','.join(terms)}->...ik", bound.inputs)
        if (found := _by_pairs(b, equation, [left, right])) is not None:
            return found
    left, right = (flipped(b, x) if flip else x for x, flip in zip((left, right), flips, strict=True))
    return _multiply(b, left, right, bound.cost + _BLAS_CALL_COST)  # few rows do not repay the packing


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
    shape, rank = tuple(equation.shape(labels)), len(labels)
    factors = [_labelled(b, x, term, shape, labels) for x, term in zip(inputs, equation.terms, strict=True)]
    terms = functools.reduce(functools.partial(b.map, "Mul"), factors)
    return total(b, terms, range(len(equation.result), rank)) if rank > len(equation.result) else terms


def _labelled(b: Builder, x: LazyTensor, term: str, shape: Shape, labels: str) -> LazyTensor:
    """x, whose axes longer than 1 have the labels in `term`, with an axis for each of `labels`."""
    axes, rank = map(labels.index, term), len(labels)
    return b.view(x, shape, tuple(fixed(0, rank) if n == 1 else along(next(axes), rank) for n in x.shape))


def _by_pairs(b: Builder, equation: Equation, inputs: Sequence[LazyTensor]) -> LazyTensor | None:
    """As the kernel's matrix products. None unless they are all proper ones, on whole operands."""
    reduced, steps = plan_products(equation)
    sizes = [list(map(equation.size, step[2:])) for step in steps]
    if reduced != equation.terms or any(_is_a_sum(*n[1:]) or _is_for_blas(b, inputs[0].dtype, *n) for n in sizes):
        return None

    def grouped(operand: tuple[LazyTensor, str], *groups: str) -> LazyTensor:
        (x, term), labels = operand, "".join(groups)
        ordered = _labelled(b, b.in_memory(x), term, tuple(equation.shape(labels)), labels)
        return b.reshape(ordered, tuple(map(equation.size, groups)))

    operands = list(zip(inputs, equation.terms, strict=True))
    for first, second, batch, rows, inner, columns in steps:
        right = grouped(operands.pop(second), *batch, inner, columns)
        left = grouped(operands.pop(first), *batch, rows, inner)
        # The right operand is copied into panels, so it should be the smaller one.
        if right.size > left.size:
            left, right, rows, columns = flipped(b, right), flipped(b, left), columns, rows
        product, labels = _multiply(b, left, right), batch + rows + columns
        assert product is not None
        operands.append((b.reshape(product, tuple(equation.shape(labels))), labels))
    ((x, term),) = operands
    return _labelled(b, x, term, tuple(equation.shape(equation.result)), equation.result)


def flipped(b: Builder, x: LazyTensor) -> LazyTensor:
    rank = len(x.shape)
    return permuted(b, x, [*range(rank - 2), rank - 1, rank - 2])
