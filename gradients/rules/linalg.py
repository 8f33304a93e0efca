"""Rules of the factorisations and solves. A flip takes the conjugate transpose, so they serve complex matrices too."""

from collections.abc import Sequence
from typing import Any

from tapewire.executor.ops.notation import conjugated, op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.masks.algebra import Mask, masked
from tapewire.gradients.registry import define, define_complex, define_tangent
from tapewire.gradients.rules.matmul import summed_product


def product(a: Term, b: Term, flip_a: bool = False, flip_b: bool = False) -> Any:
    return op("BatchMatMulV2", a, b, adj_x=flip_a, adj_y=flip_b)


def transposed(x: Term) -> Any:
    return op("Transpose", x, perm=[*range(x.ndim - 2), -1, -2])


def adjoint_of(x: Term) -> Any:
    return conjugated(transposed(x))


def _cholesky(g: Term, out: Term) -> Any:
    """The input stands for a Hermitian matrix, so its gradient is Hermitian too."""
    middle = op("_Triangle", product(out, g, flip_a=True), lower=True, diagonal=0.5)
    half = op("MatrixTriangularSolve", out, middle, adjoint=True)
    whole = op("MatrixTriangularSolve", out, adjoint_of(half), adjoint=True)
    return (whole + adjoint_of(whole)) * 0.5


def _inverse(g: Term, out: Term, adjoint: bool) -> Any:
    flip = not adjoint
    return -product(out, product(g, out, adjoint, flip), flip)


def _solve(g: Term, x: Term, out: Term, bound: BoundOp, needs: Sequence[bool], request: Mask | None) -> list[Any]:
    adjoint = bound.attrs["adjoint"]
    for_rhs = op(bound.op.name, x, g, **{**bound.attrs, "adjoint": not adjoint})
    if not needs[0]:
        return [None, for_rhs]
    factors = [factor if request is None else masked(factor, request) for factor in (-for_rhs, out)]
    left, right = factors[::-1] if adjoint else factors
    for_matrix = summed_product(bound.inputs[0], left, False, right, True)
    if "lower" in bound.attrs:
        for_matrix = op("_Triangle", for_matrix, lower=bound.attrs["lower"])
    return [for_matrix, for_rhs]


def _log_determinant(gs: Sequence[Term | None], x: Term) -> Any:
    return None if gs[1] is None else gs[1].reshape(*gs[1].shape, 1, 1) * op("_LogDeterminantSlope", x)


def _complex_log_determinant(gs: Sequence[Any], x: Term, out: Term) -> Any:
    """The sign turns with the imaginary part of the logarithm."""
    by_turn = 0 if gs[0] is None else op("Imag", gs[0] * op("Conj", out))
    return _log_determinant([None, op("Complex", 0 if gs[1] is None else gs[1], by_turn)], x)


def _cholesky_tangent(t: Term, out: Term) -> Any:
    """As in the gradient, the tangent counts by its Hermitian part."""
    half = op("MatrixTriangularSolve", out, (t + adjoint_of(t)) * 0.5)
    return product(out, op("_Triangle", op("MatrixTriangularSolve", out, adjoint_of(half)), lower=True, diagonal=0.5))


def _solve_tangent(ts: Sequence[Term | None], x: Term, out: Term, bound: BoundOp) -> Any:
    of_matrix, of_rhs = ts
    if of_matrix is not None:
        if "lower" in bound.attrs:
            of_matrix = op("_Triangle", of_matrix, lower=bound.attrs["lower"])
        shift = product(of_matrix, out, flip_a=bound.attrs["adjoint"])
        of_rhs = -shift if of_rhs is None else of_rhs - shift
    return op(bound.op.name, x, of_rhs, **bound.attrs)


define("Cholesky", _cholesky)
define("MatrixInverse", lambda g, out, bound: _inverse(g, out, bound.attrs["adjoint"]))
define("MatrixSolve", _solve)
define("MatrixTriangularSolve", _solve)
define("LogMatrixDeterminant", _log_determinant)

define_complex("LogMatrixDeterminant", _complex_log_determinant)
define("_LogDeterminantSlope", lambda g, out: _inverse(g, out, True))
define("_Triangle", lambda g, bound: op("_Triangle", g, **bound.attrs))

define_tangent("Cholesky", _cholesky_tangent)
define_tangent("MatrixSolve", _solve_tangent)
define_tangent("MatrixTriangularSolve", _solve_tangent)
