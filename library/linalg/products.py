"""Products of vectors, matrices and tensors."""

import math
from collections.abc import Sequence
from typing import Any

from tapewire.executor.ops import notation
from tapewire.executor.ops.notation import conjugated, op
from tapewire.library.operands import Sizes, axes_in, axis_in, integer, moved, tensors
from tapewire.library.registry import subject
from tapewire.wire.errors import InvalidArgumentError, shown

linalg = subject("Linear algebra")


@linalg
def matmul(a: Any, b: Any) -> Any:
    """a @ b: a vector is a row on the left and a column on the right, and leading axes broadcast."""
    return notation.matmul(a, b)


@linalg
def dot(a: Any, b: Any) -> Any:
    """The sum of products over a's last axis and b's last but one: a @ b, for vectors and matrices."""
    a, b = tensors(a, b)
    if 0 in (a.ndim, b.ndim):
        return a * b
    if b.ndim <= 2:
        return a @ b
    columns = moved(b, -2, 0)
    return (a @ columns.reshape(len(columns), math.prod(columns.shape[1:]))).reshape(a.shape[:-1] + columns.shape[1:])


@linalg
def vecdot(a: Any, b: Any, axis: int = -1) -> Any:
    """The dot products of the vectors along an axis, with a conjugated. The other axes broadcast."""
    a, b = (moved(x, axis_in(x.ndim, axis), -1) for x in tensors(a, b))
    if a.shape[-1] != b.shape[-1]:
        raise InvalidArgumentError(f"the vectors must have one length, but they have {a.shape[-1]} and {b.shape[-1]}.")
    return op("Einsum", conjugated(a), b, equation="...i,...i->...")


@linalg
def tensordot(a: Any, b: Any, axes: int | Sequence[Sizes] = 2) -> Any:
    """The sum of products over so many of a's last axes and b's first, or over a pair of lists of axes."""
    a, b = tensors(a, b)
    if not isinstance(axes, list | tuple):
        count = integer(axes, "the number of axes", 0)
        if count > min(a.ndim, b.ndim):
            raise InvalidArgumentError(f"the shapes {list(a.shape)} and {list(b.shape)} lack {count} axes to sum over.")
        axes = list(range(-count, 0)), list(range(count))
    if len(axes) != 2:
        raise InvalidArgumentError(f"axes must be a count, or a pair of lists of axes, but it has {len(axes)} items.")
    left, right = axes_in(a.ndim, axes[0]), axes_in(b.ndim, axes[1])
    if (summed := [a.shape[i] for i in left]) != (other := [b.shape[i] for i in right]):
        raise InvalidArgumentError(f"the axes to sum over must match, but their sizes are {summed} and {other}.")

    def as_rows(x: Any, inner: list[int]) -> tuple[Any, list[int]]:
        free = [axis for axis in range(x.ndim) if axis not in inner]
        sizes = [x.shape[axis] for axis in free]
        return op("Transpose", x, perm=free + inner).reshape(math.prod(sizes), math.prod(summed)), sizes

    (rows, before), (columns, after) = as_rows(a, left), as_rows(b, right)
    return op("MatMul", rows, columns, transpose_b=True).reshape(before + after)


@linalg
def outer(a: Any, b: Any) -> Any:
    """The matrix of every product a[i] * b[j]."""
    a, b = tensors(a, b)
    return a.reshape(a.size, 1) * b.reshape(1, b.size)


@linalg
def cross(a: Any, b: Any, axis: int = -1) -> Any:
    """The cross product of vectors of 3 elements. Of vectors of 2, its only component."""
    pair = [moved(x, axis_in(x.ndim, axis), -1) for x in tensors(a, b)]
    if [x.shape[-1] for x in pair] not in ([2, 2], [3, 3]):
        raise InvalidArgumentError(
            f"it takes vectors of 3 elements, or of 2, but these have {pair[0].shape[-1]} and {pair[1].shape[-1]}."
        )
    u, v = (op("Unpack", x, axis=-1) for x in pair)
    last = u[0] * v[1] - u[1] * v[0]
    if len(u) == 2:
        return last
    return op("Pack", u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], last, axis=axis_in(last.ndim + 1, axis))


@linalg
def kron(a: Any, b: Any) -> Any:
    """The Kronecker product: a block a[i, j] * b for each element of a."""
    a, b = tensors(a, b)
    rank = max(a.ndim, b.ndim)
    left, right = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    blocks = a.reshape([n for size in left for n in (size, 1)]) * b.reshape([n for size in right for n in (1, size)])
    return blocks.reshape([m * n for m, n in zip(left, right, strict=True)])


@linalg
def einsum(subscripts: str, *operands: Any) -> Any:
    """Sums of products in Einstein's notation, such as einsum('ij,j->i', A, x)."""
    if not isinstance(subscripts, str) or not operands:
        raise InvalidArgumentError(f"it takes a text such as 'ij,j->i' and then tensors, but {shown(subscripts)} came.")
    return op("Einsum", *tensors(*operands), equation=subscripts)
