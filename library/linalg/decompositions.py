"""Eigenvalues, singular values and QR, and the norms, some of which need them."""

import math
from typing import Any

import numpy as np

from tapewire.executor.ops.math.reductions import reduced_shape
from tapewire.executor.ops.notation import conjugated, op
from tapewire.library.linalg.solving import transposed
from tapewire.library.operands import Axes, axes_in, choice, flag, inexact, number, positions, reals, select
from tapewire.library.reductions import euclidean_norm
from tapewire.library.registry import subject
from tapewire.wire.dtypes import FLOAT64, DType, real_dtype
from tapewire.wire.errors import InvalidArgumentError, shown

linalg = subject("Linear algebra")


@linalg
def eigh(a: Any, UPLO: str = "L") -> tuple[Any, Any]:
    """A symmetric or Hermitian matrix's rising eigenvalues, and eigenvectors as columns. It reads one triangle."""
    (a,) = inexact(a)
    values, vectors = op("SelfAdjointEigV2", a if choice(UPLO, "UPLO", "L", "U") == "L" else conjugated(transposed(a)))
    return values, vectors


@linalg
def eigvalsh(a: Any, UPLO: str = "L") -> Any:
    """A symmetric or Hermitian matrix's eigenvalues, rising."""
    return eigh(a, UPLO)[0]


@linalg
def eig(a: Any) -> tuple[Any, Any]:
    """A square matrix's eigenvalues, in no particular order, and its eigenvectors as columns. Both are complex."""
    values, vectors = op("Eig", a)
    return values, vectors


@linalg
def eigvals(a: Any) -> Any:
    """A square matrix's eigenvalues, as complex numbers in no particular order."""
    return eig(a)[0]


def _completed(basis: Any) -> Any:
    """Orthonormal columns, with more to make the matrix square.

    LAPACK's choice of those has no derivative. Here they are what remains of fixed columns with no pattern.
    """
    *batch, size, count = basis.shape
    if size == count:
        return basis
    rows, columns = positions(basis, size, FLOAT64)[:, None] + 1, positions(basis, size - count, FLOAT64) + 1
    fixed = op("BroadcastTo", op("Sin", rows * rows * columns).astype(basis.dtype), shape=(*batch, size, size - count))
    whole = op("Qr", op("ConcatV2", basis, fixed, axis=-1))[0]
    return op("ConcatV2", basis, whole[..., count:], axis=-1)


@linalg
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """U, the singular values s, falling, and Vt, where a = (U * s) @ Vt.

    For that product of a matrix that is not square, give full_matrices=False. compute_uv=False gives s alone.
    """
    values, left, right = op("Svd", a)
    if not flag(compute_uv, "compute_uv"):
        return values
    if flag(full_matrices, "full_matrices"):
        left, right = _completed(left), _completed(right)
    return left, values, conjugated(transposed(right))


def _above_noise(a: Any, values: Any, rtol: Any, dtype: DType) -> Any:
    """Which singular values exceed rtol times the largest. By default, that is what rounding to `dtype` may leave."""
    share = max(a.shape[-2:]) * float(np.finfo(dtype).eps) if rtol is None else reals(rtol, values)[0][..., None]
    return values > values[..., :1] * share


@linalg
def matrix_rank(a: Any, rtol: Any = None) -> Any:
    """How many singular values exceed rtol times the largest: by default the longer side times the dtype's epsilon."""
    (a,) = inexact(a)
    return op("Sum", _above_noise(a, op("Svd", a)[0], rtol, a.dtype), axis=-1)


@linalg
def pinv(a: Any, rtol: Any = None) -> Any:
    """The Moore-Penrose inverse. The singular values that matrix_rank does not count are taken as 0."""
    (a,) = inexact(a)
    direct = op("MatrixPseudoInverse", a)
    if rtol is None and np.finfo(a.dtype).bits == 64:
        return direct
    values, left, right = op("Svd", a)
    kept = _above_noise(a, values, rtol, a.dtype)
    inverses = select(kept, 1 / select(kept, values, 1), 0)
    cut = (right * inverses[..., None, :]) @ transposed(conjugated(left))
    # The op has a threshold of its own. Where that agrees it is preferred, for its derivative at repeated values.
    agrees = op("All", kept == _above_noise(a, values, None, FLOAT64), axis=-1)
    return select(agrees[..., None, None], direct, cut)


@linalg
def qr(a: Any, mode: str = "reduced") -> Any:
    """Q, with orthonormal columns, and the upper triangle R, where a = Q @ R.

    The mode 'complete' makes Q square, and 'r' gives R alone.
    """
    mode = choice(mode, "the mode", "reduced", "complete", "r")
    q, r = op("Qr", a)
    if mode == "complete":
        return _completed(q), op("Pad", r, paddings=[*[(0, 0)] * (r.ndim - 2), (0, q.shape[-2] - q.shape[-1]), (0, 0)])
    return r if mode == "r" else (q, r)


def _vector_norm(x: Any, order: float, axis: int) -> Any:
    """With the axis kept, as in `_matrix_norm`."""
    kept = {"axis": axis, "keep_dims": True}
    if order == 2:
        return euclidean_norm(x, [axis], True)
    if order in (0, 1) or not x.shape[axis]:
        return op("Sum", abs(x) if order else (x != 0).astype(real_dtype(x.dtype)), **kept)
    extreme = op("Max" if order > 0 else "Min", abs(x), **kept)
    if math.isinf(order):
        return extreme
    scale = op("StopGradient", select((extreme > 0) & (extreme < math.inf), extreme, 1))
    return op("Sum", (abs(x) / scale) ** order, **kept) ** (1 / order) * scale


def _matrix_norm(x: Any, order: float | str, axes: list[int]) -> Any:
    if order in (1, -1, math.inf, -math.inf):
        summed, compared = axes if order in (1, -1) else axes[::-1]
        sums = op("Sum", abs(x), axis=summed, keep_dims=True)
        return op("Max" if order in (1, math.inf) else "Min", sums, axis=compared, keep_dims=True)
    if order not in (2, -2, "nuc"):
        raise InvalidArgumentError(f"a matrix has the norms 'fro', 'nuc', 1, 2 and inf, but not {shown(order)}.")
    values = op("Svd", op("Transpose", x, perm=[axis for axis in range(x.ndim) if axis not in axes] + axes))[0]
    return op({2: "Max", -2: "Min", "nuc": "Sum"}[order], values, axis=-1)


@linalg
def norm(x: Any, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Any:
    """The root of the sum of squares, whose slope at 0 is 0; or another of NumPy's norms of a vector or a matrix."""
    (x,) = inexact(x)
    axes, keeps = axes_in(x.ndim, axis), flag(keepdims, "keepdims")
    order = ord if ord is None or isinstance(ord, str) else number(ord, "ord")
    if order is None or (order == "fro" and len(axes) == 2):
        return euclidean_norm(x, axes, keeps)
    if len(axes) == 1 and not isinstance(order, str):
        found = _vector_norm(x, order, axes[0])
    elif len(set(axes)) == 2 == len(axes):
        found = _matrix_norm(x, order, axes)
    else:
        raise InvalidArgumentError(f"there is no norm with ord={shown(order)} over the axes {axes} of {list(x.shape)}.")
    return found.reshape(reduced_shape(x.shape, tuple(axes), keeps))
