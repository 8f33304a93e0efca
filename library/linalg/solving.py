"""Linear systems, inverses, determinants and functions of a matrix."""

import math
from collections.abc import Callable
from typing import Any

from tapewire.executor.ops.notation import conjugated, op
from tapewire.library.operands import flag, inexact, integer, offsets, require_rank, select, tensor
from tapewire.library.registry import subject
from tapewire.wire.errors import InvalidArgumentError, shown

linalg = subject("Linear algebra")


def _by_columns(solver: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """As in NumPy, only a right side of rank 1 is a vector."""
    a, b = inexact(a, b)
    return solver(a, b[:, None])[..., 0] if b.ndim == 1 else solver(a, b)


@linalg
def solve(a: Any, b: Any) -> Any:
    """The x with a @ x = b, where b is a vector or a matrix. A singular a fails."""
    return _by_columns(lambda a, b: op("MatrixSolve", a, b), a, b)


@linalg
def solve_triangular(a: Any, b: Any, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False) -> Any:
    """solve, reading only a's upper triangle, or its lower. With trans=1, a is transposed; with 2, conjugated too."""
    if (trans := trans if isinstance(trans, str) else integer(trans, "trans")) not in (0, 1, 2, "N", "T", "C"):
        raise InvalidArgumentError(f"trans must be 0 or 1 or 2, or 'N' or 'T' or 'C', but it is {shown(trans)}.")

    def solver(a: Any, b: Any) -> Any:
        require_rank(a, "the matrix", 2)
        if flag(unit_diagonal, "unit_diagonal"):
            a = select(offsets(a, *a.shape[-2:]) == 0, 1, a)
        a = conjugated(a) if trans in (1, "T") else a  # the op's flag conjugates it again
        return op("MatrixTriangularSolve", a, b, lower=flag(lower, "lower"), adjoint=trans not in (0, "N"))

    return _by_columns(solver, a, b)


@linalg
def cholesky(a: Any, upper: bool = False) -> Any:
    """The lower triangle L with L @ conj(L).T = a, or conj(L).T. It is NaN unless a is positive definite."""
    if flag(upper, "upper"):
        return transposed(op("Cholesky", transposed(*inexact(a))))
    return op("Cholesky", a)


@linalg
def cho_solve(L: Any, b: Any) -> Any:
    """solve(L @ conj(L).T, b), given the lower triangle L from cholesky."""

    def solver(factor: Any, b: Any) -> Any:
        return op("MatrixTriangularSolve", factor, op("MatrixTriangularSolve", factor, b), adjoint=True)

    return _by_columns(solver, L, b)


@linalg
def lstsq(a: Any, b: Any) -> Any:
    """The x that brings a @ x nearest to b; of several, the shortest. Only x is returned."""

    def solver(a: Any, b: Any) -> Any:
        inverse = op("MatrixPseudoInverse", a)
        if a.shape[-2] != b.shape[-2:][0] or b.ndim < 2:
            raise InvalidArgumentError(f"a has {a.shape[-2]} rows, and b must have as many.")
        rough = inverse @ b
        # A product with an inverse loses digits that a solver would keep. One correction gets them back.
        return rough + inverse @ (b - a @ rough)

    require_rank(inexact(a, b)[1], "b", 1)
    return _by_columns(solver, a, b)


@linalg
def inv(a: Any) -> Any:
    """The inverse. A singular matrix fails. To apply it to something, solve is quicker and more accurate."""
    return op("MatrixInverse", a)


@linalg
def det(a: Any) -> Any:
    """The determinant. Its first and second derivatives are right at a singular matrix too."""
    return op("MatrixDeterminant", a)


@linalg
def slogdet(a: Any) -> tuple[Any, Any]:
    """The sign of the determinant, and the logarithm of its size."""
    sign, size = op("LogMatrixDeterminant", a)
    return sign, size


@linalg
def logdet(a: Any) -> Any:
    """log(det(a)), without overflow. It is NaN where a real determinant is negative."""
    sign, size = slogdet(a)
    if sign._spec.is_complex:
        return op("Complex", size, op("Angle", sign))
    return size * select(sign < 0, math.nan, op("OnesLike", size))


@linalg
def matrix_power(a: Any, n: int) -> Any:
    """a multiplied by itself n times. A negative n raises the inverse."""
    a, power = tensor(a), integer(n, "the power")
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise InvalidArgumentError(f"the matrix must be square, but its shape is {list(a.shape)}.")
    if power == 0:
        return op("BroadcastTo", (offsets(a, *a.shape[-2:]) == 0).astype(a.dtype), shape=a.shape)
    found = base = inv(a) if power < 0 else a
    for digit in f"{abs(power):b}"[1:]:
        found = found @ found
        found = found @ base if digit == "1" else found
    return +found


@linalg
def expm(a: Any) -> Any:
    """The matrix exponential."""
    return op("MatrixExponential", a)


def transposed(x: Any) -> Any:
    require_rank(x, "the matrix", 2)
    return op("Transpose", x, perm=[*range(x.ndim - 2), -1, -2])
