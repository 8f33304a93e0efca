"""The standard's products, and its `linalg` extension."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tapewire.client.array_api.table import part
from tapewire.client.tensor import Tensor
from tapewire.executor.ops.math.reductions import reduced_shape
from tapewire.library.arrays.axes import moveaxis
from tapewire.library.linalg import decompositions, products, solving
from tapewire.library.operands import Axes, Sizes, axes_in, choice, require_rank

linalg = part("`linalg`", "linalg")
also_main = part("Linear algebra")


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


@linalg
@also_main
def matmul(x1: Tensor, x2: Tensor, /) -> Any:
    return x1 @ x2


@linalg
@also_main
def matrix_transpose(x: Tensor, /) -> Any:
    return x.mT


@linalg
@also_main
def tensordot(x1: Tensor, x2: Tensor, /, *, axes: int | Sequence[Sizes] = 2) -> Any:
    return products.tensordot(x1, x2, axes)


@linalg
@also_main
def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Any:
    return products.vecdot(x1, x2, axis)


@linalg
def cholesky(x: Tensor, /, *, upper: bool = False) -> Any:
    return solving.cholesky(x, upper)


@linalg
def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Any:
    return products.cross(x1, x2, axis)


@linalg
def det(x: Tensor, /) -> Any:
    return solving.det(x)


@linalg
def diagonal(x: Tensor, /, *, offset: int = 0) -> Any:
    return x.diagonal(offset, -2, -1)


@linalg
def eig(x: Tensor, /) -> EigResult:
    return EigResult(*decompositions.eig(x))


@linalg
def eigh(x: Tensor, /) -> EigResult:
    return EigResult(*decompositions.eigh(x))


@linalg
def eigvals(x: Tensor, /) -> Any:
    return decompositions.eigvals(x)


@linalg
def eigvalsh(x: Tensor, /) -> Any:
    return decompositions.eigvalsh(x)


@linalg
def inv(x: Tensor, /) -> Any:
    return solving.inv(x)


@linalg
def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: float | str | None = "fro") -> Any:
    return decompositions.norm(x, ord, (-2, -1), keepdims)


@linalg
def matrix_power(x: Tensor, n: int, /) -> Any:
    return solving.matrix_power(x, n)


@linalg
def matrix_rank(x: Tensor, /, *, rtol: Any = None) -> Any:
    return decompositions.matrix_rank(x, rtol)


@linalg
def outer(x1: Tensor, x2: Tensor, /) -> Any:
    for x in (x1, x2):
        require_rank(x, "a vector", 1, 1)
    return products.outer(x1, x2)


@linalg
def pinv(x: Tensor, /, *, rtol: Any = None) -> Any:
    return decompositions.pinv(x, rtol)


@linalg
def qr(x: Tensor, /, *, mode: str = "reduced") -> QRResult:
    return QRResult(*decompositions.qr(x, choice(mode, "the mode", "reduced", "complete")))


@linalg
def slogdet(x: Tensor, /) -> SlogdetResult:
    return SlogdetResult(*solving.slogdet(x))


@linalg
def solve(x1: Tensor, x2: Tensor, /) -> Any:
    return solving.solve(x1, x2)


@linalg
def svd(x: Tensor, /, *, full_matrices: bool = True) -> SVDResult:
    return SVDResult(*decompositions.svd(x, full_matrices))


@linalg
def svdvals(x: Tensor, /) -> Any:
    return decompositions.svd(x, compute_uv=False)


@linalg
def trace(x: Tensor, /, *, offset: int = 0, dtype: Any = None) -> Any:
    return diagonal(x, offset=offset).sum(-1, dtype)


@linalg
def vector_norm(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Any:
    axes = axes_in(x.ndim, axis)
    moved = moveaxis(x, axes, list(range(len(axes))))
    columns = moved.reshape(math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :])
    return decompositions.norm(columns, ord, 0).reshape(reduced_shape(x.shape, tuple(axes), keepdims))
