"""Factorisations and solves, over the last two axes. They are computed in float64 or complex128, whatever the dtype.

They use NumPy's LAPACK, which runs a whole batch without the GIL and within the runner's limit on BLAS threads.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapewire.executor.ops import attrs
from tapewire.executor.ops.families import on_kernels
from tapewire.executor.ops.record import BoundOp, Kernel, copies, define, double, fractions, with_attrs
from tapewire.executor.ops.shapes import broadcast, require_rank
from tapewire.executor.ops.spec import Spec
from tapewire.wire.dtypes import FLOAT64, Array, real_dtype
from tapewire.wire.errors import InvalidArgumentError

# Singular to working precision: rounding the entries could move the determinant by a tenth of itself.
SINGULAR = 0.1 / np.finfo(FLOAT64).eps
# A solve whose probe cancels less than this is nowhere near that, and needs no inverse to tell.
SUSPECT = 1e7
_TRIANGLE_BLOCK = 32
_ADJOINT = {"adjoint": attrs.FLAG}
_LOWER = {"lower": attrs.FLAG.optional(True)}


def infer_square(matrix: Spec, **_: Any) -> Spec:
    require_rank("matrix", matrix, 2)
    if matrix.shape[-1] != matrix.shape[-2]:
        raise InvalidArgumentError(f"'matrix' must be square in its last two axes, but it is {list(matrix.shape)}.")
    return matrix


def _infer_solve(matrix: Spec, rhs: Spec, **_: Any) -> Spec:
    infer_square(matrix)
    require_rank("rhs", rhs, 2)
    if rhs.shape[-2] != matrix.shape[-1]:
        raise InvalidArgumentError(
            f"'matrix' {list(matrix.shape)} has {matrix.shape[-1]} rows, but 'rhs' {list(rhs.shape)} has "
            f"{rhs.shape[-2]}; these must match."
        )
    return rhs.with_shape((*broadcast(matrix.shape[:-2], rhs.shape[:-2]), *rhs.shape[-2:]))


def _cost(per_matrix: float, per_term: float) -> Callable[[BoundOp], float]:
    def cost(bound: BoundOp) -> float:
        matrix, last = bound.inputs[0], bound.inputs[-1]
        count = math.prod(broadcast(matrix.shape[:-2], last.shape[:-2]))
        rows, columns = last.shape[-2:]
        return 10_000 + count * (per_matrix + rows * (rows + columns) * (3 + per_term * rows))

    return cost


@on_kernels
def _in_double(name: str, doc: str, inputs: str, kernel: Kernel, **fields: Any) -> None:
    """An op on a square `matrix`, and perhaps an `rhs`. `kernel` gets them in double precision, and never empty."""

    def make(bound: BoundOp) -> Kernel:
        (result,) = bound.outputs

        def widening(*inputs: Array, out: Array | None = None) -> Array:
            if result.size == 0:
                return np.empty(result.shape, result.dtype)
            wide = kernel(*(x.astype(double(x.dtype), copy=False) for x in inputs), **bound.attrs)
            return np.asarray(wide, result.dtype, "C")

        return widening

    infer: Callable[..., Spec] = _infer_solve if "rhs" in inputs else infer_square
    define(name, doc, inputs, infer, make, dtypes=fractions, **{"temporaries": copies(7, 8), **fields})


def _refuse_singular(singular: Array) -> None:
    if singular.any():
        where = f" at {np.argwhere(singular)[0].tolist()}" if singular.ndim else ""
        raise InvalidArgumentError(f"the matrix{where} is singular, so it is not invertible.")


@_in_double("Cholesky", "matrix", cost=_cost(100, 0.01), temporaries=copies(3.5, 8))
def _cholesky(matrix: Array) -> Array:
    """The lower L with L L^H = matrix, from its lower triangle. One that is not positive definite gives NaN."""
    with contextlib.suppress(np.linalg.LinAlgError):
        return np.linalg.cholesky(matrix)
    factors = np.tril(np.full(matrix.shape, math.nan, matrix.dtype))
    if matrix.ndim > 2:
        for index in np.ndindex(matrix.shape[:-2]):
            with contextlib.suppress(np.linalg.LinAlgError):
                factors[index] = np.linalg.cholesky(matrix[index])
    return factors


def inverted(matrix: Array) -> tuple[Array, Array]:
    """The inverses, and which matrices are singular. Scaling rows or columns does not change that verdict."""
    exactly: Any = False
    try:
        inverse = np.linalg.inv(matrix)
    except np.linalg.LinAlgError:
        exactly = np.linalg.slogdet(matrix).sign == 0
        inverse = np.linalg.inv(np.where(exactly[..., None, None], np.eye(matrix.shape[-1]), matrix))
    sensitivity = np.abs(inverse * matrix.mT).sum((-2, -1))
    return inverse, exactly | ((sensitivity > SINGULAR) & (sensitivity < math.inf))


@_in_double("MatrixInverse", "matrix", attrs=_ADJOINT, cost=_cost(400, 0.04), may_fail=True)
def _inverse(matrix: Array, adjoint: bool) -> Array:
    """The inverse of each matrix, or of its conjugate transpose if `adjoint`. A singular matrix fails."""
    inverse, singular = inverted(matrix)
    _refuse_singular(singular)
    return inverse.mT.conj() if adjoint else inverse


@_in_double("_LogDeterminantSlope", "matrix", cost=_cost(400, 0.04))
def _log_determinant_slope(matrix: Array) -> Array:
    """The inverse's conjugate transpose, and NaN for a singular matrix."""
    inverse, singular = inverted(matrix)
    return np.where(singular[..., None, None], math.nan, inverse.mT.conj())


def probe(size: int) -> Array:
    """A right-hand side with no pattern, which a singular matrix is most unlikely to reach."""
    return np.cos(np.arange(size) ** 2)


@_in_double("MatrixSolve", "matrix rhs", attrs=_ADJOINT, cost=_cost(400, 0.03), may_fail=True)
def _solve(matrix: Array, rhs: Array, adjoint: bool) -> Array:
    """The x with matrix @ x = rhs, or with its conjugate transpose if `adjoint`. A singular matrix fails."""
    # LAPACK only notices a pivot of exactly zero, so one more column is solved for, to show a near one.
    matrix = matrix.mT.conj() if adjoint else matrix
    sizes = np.abs(matrix)
    scales = sizes.max(-1, keepdims=True)
    batch = np.broadcast_shapes(matrix.shape[:-2], rhs.shape[:-2])
    columns = np.empty((*batch, rhs.shape[-2], rhs.shape[-1] + 1), rhs.dtype)
    columns[..., :-1] = rhs
    columns[..., -1:] = scales * probe(rhs.shape[-2])[:, None]
    try:
        solved = np.linalg.solve(matrix, columns)
    except np.linalg.LinAlgError:
        return _inverse(matrix, False) @ rhs
    if (sizes @ np.abs(solved[..., -1:]) > SUSPECT * scales).any():
        _refuse_singular(inverted(matrix)[1])
    return solved[..., :-1]


def _back_substitute(upper: Array, x: Array) -> None:
    """In place and by halves, so that most of the work is matrix products."""
    size = upper.shape[-1]
    if size == 1:
        x /= upper
    elif size <= _TRIANGLE_BLOCK and np.isfinite(block := np.triu(upper)).all():
        x[...] = np.linalg.solve(block, x)  # with zeros below the diagonal, LU has nothing to do
    else:
        half = size // 2
        _back_substitute(upper[..., half:, half:], x[..., half:, :])
        x[..., :half, :] -= upper[..., :half, half:] @ x[..., half:, :]
        _back_substitute(upper[..., :half, :half], x[..., :half, :])


@_in_double("MatrixTriangularSolve", "matrix rhs", attrs=_LOWER | _ADJOINT, cost=_cost(200, 0.02), may_fail=True)
def _triangular_solve(matrix: Array, rhs: Array, lower: bool, adjoint: bool) -> Array:
    """MatrixSolve, reading only the lower or the upper triangle. A zero on the diagonal fails."""
    _refuse_singular((matrix.diagonal(0, -2, -1) == 0).any(-1))
    # A lower triangle is an upper one with its rows and columns in reverse.
    order = slice(None, None, -1 if lower != adjoint else 1)
    x = np.empty((*np.broadcast_shapes(matrix.shape[:-2], rhs.shape[:-2]), *rhs.shape[-2:]), rhs.dtype)
    x[...] = rhs[..., order, :]
    _back_substitute(np.ascontiguousarray((matrix.mT.conj() if adjoint else matrix)[..., order, order]), x)
    return x[..., order, :]


def _log_determinant(matrix: Array, out: Sequence[Array | None] | None = None) -> list[Any]:
    sign, size = np.linalg.slogdet(matrix.astype(double(matrix.dtype), copy=False))
    return [sign.astype(matrix.dtype), size.astype(real_dtype(matrix.dtype))]


def _infer_log_determinant(matrix: Spec) -> list[Spec]:
    sign = matrix.with_shape(infer_square(matrix).shape[:-2])
    return [sign, sign.with_dtype(real_dtype(sign.dtype))]


def _triangle(matrix: Array, lower: bool, diagonal: float, out: Array | None = None) -> Array:
    result = np.tril(matrix) if lower else np.triu(matrix)
    if diagonal != 1:
        steps = np.arange(matrix.shape[-1])
        result[..., steps, steps] *= diagonal
    return result


define(
    "LogMatrixDeterminant",
    "The sign of each determinant, and the logarithm of its size: 0 and -Infinity if it is singular.",
    "matrix",
    _infer_log_determinant,
    with_attrs(_log_determinant),
    dtypes=fractions,
    cost=_cost(100, 0.015),
    temporaries=copies(2, 8),
    multiple=True,
)

define(
    "_Triangle",
    "One triangle of each matrix, with the diagonal scaled by `diagonal`.",
    "matrix",
    infer_square,
    with_attrs(_triangle),
    attrs={"lower": attrs.FLAG, "diagonal": attrs.NUMBER.optional(1)},
    dtypes=fractions,
    cost=_cost(0, 0),
    temporaries=copies(2),
)
