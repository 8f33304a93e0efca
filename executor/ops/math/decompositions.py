"""Eigenvalues, singular values, QR, and the functions of a matrix that rest on them, over the last two axes.

They are computed in float64 or complex128. A matrix that holds an infinity or a NaN gives NaN throughout.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapewire.executor.ops.families import on_kernels
from tapewire.executor.ops.math.linalg import infer_square, inverted
from tapewire.executor.ops.record import BoundOp, Kernel, copies, define, double, fractions
from tapewire.executor.ops.shapes import require_rank
from tapewire.executor.ops.spec import Spec
from tapewire.wire.dtypes import FLOAT64, Array, complex_dtype, real_dtype


@on_kernels
def _on_matrices(name: str, doc: str, infer: Callable[..., Any], kernel: Kernel, work: float, **fields: Any) -> None:
    """`kernel` gets finite doubles, and no empty matrix. `work` is rough nanoseconds for each of rows^2 * columns."""
    inputs, read = fields.pop("inputs", "matrix"), fields.pop("read", np.asarray)

    def make(bound: BoundOp) -> Kernel:
        def guarded(matrix: Array, *others: Array, out: Any = None) -> Any:
            if matrix.size == 0:  # of these results, only a determinant has an element
                results = [np.ones(x.shape, x.dtype) for x in bound.outputs]
            else:
                matrix = read(matrix.astype(wide, copy=False))
                is_spoiled = ~np.isfinite(matrix).all((-2, -1))
                usable = np.where(is_spoiled[..., None, None], 0, matrix) if is_spoiled.any() else matrix
                found = kernel(usable, *(x.astype(wide, copy=False) for x in others))
                pairs = zip(found if bound.op.multiple else [found], bound.outputs, strict=True)
                results = [np.array(x, like.dtype, order="C") for x, like in pairs]
                for result in results:
                    result[is_spoiled] = math.nan
            return results if bound.op.multiple else results[0]

        wide = double(bound.inputs[0].dtype)
        return guarded

    def cost(bound: BoundOp) -> float:
        (*batch, rows, columns), size = bound.inputs[0].shape, bound.inputs[0].size
        return 40_000 + math.prod(batch) * 3000 * work + size * work * (100 + min(rows, columns))

    define(name, doc, inputs, infer, make, cost=cost, temporaries=copies(14, 8), **{"dtypes": fractions, **fields})


def _with_core(matrix: Spec, *core: int) -> Spec:
    return matrix.with_shape((*matrix.shape[:-2], *core))


def _values(matrix: Spec, count: int) -> Spec:
    return _with_core(matrix, count).with_dtype(real_dtype(matrix.dtype))


def _phases(vectors: Array) -> Any:
    """What turns each complex column's largest element positive. The phase that LAPACK leaves has no derivative."""
    return np.sign(np.take_along_axis(vectors, np.abs(vectors).argmax(-2, keepdims=True), -2)).conj()


def _sizes(matrix: Spec) -> tuple[int, int, int]:
    require_rank("matrix", matrix, 2)
    rows, columns = matrix.shape[-2:]
    return rows, columns, min(rows, columns)


def _infer_eigh(matrix: Spec) -> list[Spec]:
    return [_values(matrix, infer_square(matrix).shape[-1]), matrix]


def _infer_svd(matrix: Spec) -> list[Spec]:
    rows, columns, count = _sizes(matrix)
    return [_values(matrix, count), _with_core(matrix, rows, count), _with_core(matrix, columns, count)]


def _infer_qr(matrix: Spec) -> list[Spec]:
    rows, columns, count = _sizes(matrix)
    return [_with_core(matrix, rows, count), _with_core(matrix, count, columns)]


@_on_matrices("SelfAdjointEigV2", _infer_eigh, work=0.5, multiple=True, read=np.tril)
def _eigh(matrix: Array) -> Sequence[Array]:
    """A Hermitian matrix's eigenvalues, rising, and its eigenvectors as columns, from its lower triangle."""
    values, vectors = np.linalg.eigh(matrix)
    return values, vectors * _phases(vectors) if matrix.dtype.kind == "c" else vectors


@_on_matrices(
    "Eig", lambda x: [_with_core(x, infer_square(x).shape[-1]), x], work=5, multiple=True, dtypes=complex_dtype
)
def _eig(matrix: Array) -> Sequence[Array]:
    """A square matrix's complex eigenvalues, in no particular order, and its eigenvectors as columns of length 1."""
    # A real matrix's complex eigenvalues then come in exact pairs, and its real ones are real.
    values, vectors = np.linalg.eig(matrix if matrix.imag.any() else matrix.real)
    return values, vectors * _phases(vectors)


@_on_matrices("Svd", _infer_svd, work=1, multiple=True)
def _svd(matrix: Array) -> Sequence[Array]:
    """The singular values s, falling, and a column of u and of v for each: matrix = u diag(s) v^H."""
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    right = right.mT.conj()
    if matrix.dtype.kind == "c":
        phases = _phases(right)
        left, right = left * phases, right * phases
    return values, left, right


@_on_matrices("Qr", _infer_qr, work=0.3, multiple=True)
def _qr(matrix: Array) -> Sequence[Array]:
    """The reduced q, with orthonormal columns, and the upper triangle r: matrix = q r."""
    return np.linalg.qr(matrix)


@_on_matrices("MatrixPseudoInverse", lambda matrix: _with_core(matrix, *_sizes(matrix)[1::-1]), work=1)
def _pseudo_inverse(matrix: Array) -> Array:
    """The Moore-Penrose inverse. Singular values below max(rows, columns) * 2.2e-16 of the largest count as 0."""
    return np.linalg.pinv(matrix, rtol=max(matrix.shape[-2:]) * np.finfo(FLOAT64).eps)


@_on_matrices("MatrixExponential", infer_square, work=5)
def _exponential(matrix: Array) -> Any:
    """The matrix exponential."""
    from scipy import linalg

    return linalg.expm(matrix)


@_on_matrices("MatrixDeterminant", lambda matrix: _with_core(infer_square(matrix)), work=0.05)
def _determinant(matrix: Array) -> Any:
    """The determinant. Its first and second derivatives are right at a singular matrix too."""
    return np.linalg.det(matrix)


def _sums_of_others(terms: Array) -> Array:
    """Along the last axis, and without subtracting, since a term may be -inf."""
    found = np.zeros_like(terms)
    found[..., 1:] = np.cumsum(terms[..., :-1], -1)
    found[..., :-1] += np.cumsum(terms[..., :0:-1], -1)[..., ::-1]
    return found


def _rotated(matrix: Array) -> tuple[Array, Array, Array, Array]:
    """The conjugate of u, the logs of the singular values, v^T, and the determinant of u v^H."""
    left, values, right = np.linalg.svd(matrix)
    return left.conj(), np.log(values), right.conj(), np.sign(np.linalg.det(left @ right))[..., None, None]


@_on_matrices("_Cofactors", infer_square, work=1)
def _cofactors(matrix: Array) -> Any:
    """The gradient of the determinant. An inverse gives it accurately, however ill-conditioned, if there is one."""
    (inverse, singular), determinant = inverted(matrix), np.linalg.det(matrix)
    found = determinant[..., None, None] * inverse.mT
    if (lacking := singular | (determinant == 0) | ~np.isfinite(found).all((-2, -1))).any():
        left, logs, right, sign = _rotated(matrix[lacking])
        found[lacking] = sign * (left * np.exp(_sums_of_others(logs))[..., None, :]) @ right
    return found


@_on_matrices("_CofactorsSlope", lambda matrix, _: matrix, work=1.5, inputs="matrix direction")
def _cofactors_slope(matrix: Array, direction: Array) -> Any:
    """The determinant's Hessian times a direction. Between its singular vectors, the matrix is diagonal."""
    left, logs, right, sign = _rotated(matrix)
    is_diagonal, turned = np.eye(matrix.shape[-1], dtype=bool), left.mT @ direction @ right.mT
    minors = np.where(is_diagonal, 0, np.exp(_sums_of_others(np.where(is_diagonal, 0, logs[..., None, :]))))
    along_diagonal = minors @ turned.diagonal(0, -2, -1)[..., None]
    return sign * left @ np.where(is_diagonal, along_diagonal, -minors * turned.mT) @ right
