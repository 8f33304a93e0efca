"""Lowering rules of the factorisations and solves."""

import math
from collections.abc import Sequence

from tapewire.executor.compiler.native.lowering.affine import Affine
from tapewire.executor.compiler.native.lowering.builder import Builder
from tapewire.executor.compiler.native.lowering.matmul import flipped
from tapewire.executor.compiler.native.lowering.rules import rule
from tapewire.executor.compiler.native.lowering.tensors import LazyTensor
from tapewire.executor.compiler.native.procedures import linalg
from tapewire.executor.ops.math.linalg import SINGULAR, probe
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import spec
from tapewire.wire.dtypes import FLOAT64

# Rounding moves the sensitivity of a matrix that is all but singular. From here on, the kernel has the last word.
_DOUBTFUL = SINGULAR / 64
# A matrix that a whole batch shares is copied for each member, up to this many elements in all.
_MOST_REPEATED = 1 << 16


def _run(b: Builder, procedure: linalg.OnMatrices, *inputs: LazyTensor) -> list[LazyTensor]:
    return b.task(procedure, [b.contiguous(b.cast(x, FLOAT64)) for x in inputs], procedure.outputs)[:-1]


def _sizes(matrix: LazyTensor) -> tuple[int, int]:
    return math.prod(matrix.shape[:-2]), matrix.shape[-1]


def _factors(b: Builder, matrix: LazyTensor) -> LazyTensor:
    """A solve, a determinant and their gradients all need these, and share them."""
    key = (linalg.Factor, matrix)
    return b.shared(key, lambda: _run(b, linalg.Factor(*_sizes(matrix)), matrix)[0])


@rule("Cholesky")
def _cholesky(b: Builder, bound: BoundOp, matrix: LazyTensor) -> LazyTensor:
    return b.cast(_run(b, linalg.Cholesky(*_sizes(matrix)), matrix)[0], matrix.dtype)


@rule("LogMatrixDeterminant")
def _log_determinant(b: Builder, bound: BoundOp, matrix: LazyTensor) -> Sequence[LazyTensor]:
    return [b.cast(x, matrix.dtype) for x in _run(b, linalg.LogDeterminant(*_sizes(matrix)), _factors(b, matrix))]


@rule("MatrixInverse")
def _inverse(b: Builder, bound: BoundOp, matrix: LazyTensor) -> LazyTensor:
    inverse, sensitivity = _run(b, linalg.Inverse(*_sizes(matrix)), matrix, _factors(b, matrix))
    b.refuse(b.map("Greater", sensitivity, _DOUBTFUL))
    return b.cast(flipped(b, inverse) if bound.attrs["adjoint"] else inverse, matrix.dtype)


@rule("_LogDeterminantSlope")
def _log_determinant_slope(b: Builder, bound: BoundOp, matrix: LazyTensor) -> LazyTensor:
    inverse, sensitivity = _run(b, linalg.Inverse(*_sizes(matrix)), matrix, _factors(b, matrix))
    singular = b.map("Greater", b.reshape(sensitivity, (sensitivity.size, 1, 1)), SINGULAR)
    return b.cast(b.map("SelectV2", singular, math.nan, flipped(b, inverse)), matrix.dtype)


@rule("MatrixSolve", "MatrixTriangularSolve")
def _solve(b: Builder, bound: BoundOp, matrix: LazyTensor, sides: LazyTensor) -> LazyTensor | None:
    *batch, size, columns = shape = bound.outputs[0].shape
    count = math.prod(batch)
    if count * size * size > max(matrix.size, _MOST_REPEATED):
        return None
    matrix, sides = b.broadcast(matrix, (*batch, size, size)), b.broadcast(sides, shape)
    if "lower" in bound.attrs:
        solution, singular = _run(b, linalg.TriangularSolve(count, size, columns, **bound.attrs), matrix, sides)
    else:
        numbers = b.constant(spec(FLOAT64, (size,)), probe(size))
        solve = linalg.Solve(count, size, columns, **bound.attrs)
        solution, sensitivity = _run(b, solve, matrix, _factors(b, matrix), sides, numbers)
        singular = b.map("Greater", sensitivity, _DOUBTFUL)
    b.refuse(singular)
    return b.cast(solution, sides.dtype)


@rule("_Triangle")
def _triangle(b: Builder, bound: BoundOp, matrix: LazyTensor) -> LazyTensor:
    square = matrix.shape[-2:]
    depth = Affine(0, (1, -1) if bound.attrs["lower"] else (-1, 1))
    if bound.attrs["diagonal"] != 1:
        matrix = b.map("SelectV2", b.inside(square, depth, 1), b.map("Mul", matrix, bound.attrs["diagonal"]), matrix)
    return b.map("SelectV2", b.inside(square, depth, square[0]), matrix, 0)
