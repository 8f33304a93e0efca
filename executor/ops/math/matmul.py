"""Matrix products."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapewire.executor.ops import attrs
from tapewire.executor.ops.record import OPS, BoundOp, Kernel, Part, copies, define, numbers, widened
from tapewire.executor.ops.shapes import broadcast, require_rank
from tapewire.executor.ops.spec import Spec
from tapewire.wire.dtypes import FLOAT16, FLOAT32, FLOAT64, Array
from tapewire.wire.errors import InvalidArgumentError

# BLAS adds up a thin product's terms in one run. Past this many, float32 would drift, so they go in pieces.
_LONG_SUM = 8192
_PIECE = 512
_THIN = 16
_COPIED_BYTES = 4 << 20


def _infer_product(a: Spec, b: Spec, flip_a: bool, flip_b: bool) -> Spec:
    rows, inner = a.shape[-2:][:: -1 if flip_a else 1]
    depth, columns = b.shape[-2:][:: -1 if flip_b else 1]
    if inner != depth:
        raise InvalidArgumentError(
            f"the left input {list(a.shape)}{' transposed' * flip_a} has {inner} columns, but the right input "
            f"{list(b.shape)}{' transposed' * flip_b} has {depth} rows; these must match."
        )
    return a.with_shape((*broadcast(a.shape[:-2], b.shape[:-2]), rows, columns))


def for_blas(x: Array) -> Array:
    """BLAS cannot follow a broadcast or reversed view, and NumPy's own loop is a hundred times slower."""
    return x if _suits_blas(x) else np.ascontiguousarray(x)


def _suits_blas(x: Array) -> bool:
    return x.flags.forc or min(x.strides[-2:]) == x.itemsize


def multiply(a: Array, b: Array, out: Array | None = None) -> Array:
    """`a @ b`, without drift."""
    terms = a.shape[-1]
    if terms <= _LONG_SUM or a.dtype != FLOAT32 or min(a.shape[-2], b.shape[-1]) > _THIN:
        return np.matmul(a, b, out=out)
    count, whole = terms // _PIECE, terms - terms % _PIECE
    left = a[..., :whole].reshape(*a.shape[:-1], count, _PIECE).swapaxes(-2, -3)
    right = b[..., :whole, :].reshape(*b.shape[:-2], count, _PIECE, b.shape[-1])
    sums: Array = np.add.reduce(left @ right, -3, FLOAT64) + a[..., whole:] @ b[..., whole:, :]
    if out is None:
        return sums.astype(FLOAT32)
    out[...] = sums
    return out


def _multiply_views(a: Array, b: Array, out: Array | None = None) -> Array:
    """`a @ b`, by halves where an operand would need a large copy."""
    copied = [x for x in (a, b) if x.nbytes > _COPIED_BYTES and not _suits_blas(x)]
    if not copied:
        return multiply(for_blas(a), for_blas(b), out)
    x = copied[0]
    if out is None:
        out = np.empty((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype)
    inner, outer = (-1, -2) if x is a else (-2, -1)
    axis = max([outer, *range(-x.ndim, -2)], key=x.shape.__getitem__)
    if x.shape[axis] <= _THIN and x.shape[inner] > _LONG_SUM:
        half = x.shape[inner] // 2
        _multiply_views(a[..., :half], b[..., :half, :], out)
        out += _multiply_views(a[..., half:], b[..., half:, :])
        return out
    for cut in (slice(x.shape[axis] // 2), slice(x.shape[axis] // 2, None)):
        index: Any = (..., cut, *[slice(None)] * (-1 - axis))
        left = a[index] if axis != -1 and a.ndim >= -axis and a.shape[axis] > 1 else a
        right = b[index] if axis != -2 and b.ndim >= -axis and b.shape[axis] > 1 else b
        _multiply_views(left, right, out[index])
    return out


def _as_one_product(a: Array, b: Array, out: Array) -> tuple[Array, Array, Array]:
    """Matrices that share `b` are the rows of one, so that BLAS packs `b` once."""
    if a.ndim > 2 == b.ndim and out.size and a.size and a.flags.c_contiguous and out.flags.c_contiguous:
        return a.reshape(-1, a.shape[-1]), b, out.reshape(-1, out.shape[-1])
    return a, b, out


def _product(bound: BoundOp) -> Kernel:
    flip_a, flip_b = bound.attrs.values()
    are_small = max(x.size for x in bound.inputs) <= _LONG_SUM

    def kernel(a: Array, b: Array, out: Array | None = None) -> Any:
        a, b = a.mT if flip_a else a, b.mT if flip_b else b
        if are_small:
            return np.matmul(for_blas(a), for_blas(b), out=out)
        out = np.empty(bound.outputs[0].shape, a.dtype) if out is None else out
        _multiply_views(*_as_one_product(a, b, out))
        return out

    return widened(kernel, FLOAT16) if bound.inputs[0].dtype == FLOAT16 else kernel


def _split(bound: BoundOp, inputs: Sequence[Array], out: Array, count: int) -> list[Part]:
    """BLAS runs on one thread, so a large product is cut along the result's longer side."""
    if out.dtype == FLOAT16:
        return [lambda: np.copyto(out, bound.kernel(*inputs))]
    a, b = (x.mT if flip else x for x, flip in zip(inputs, bound.attrs.values(), strict=True))
    a, b = (for_blas(x) if x.nbytes <= _COPIED_BYTES else x for x in (a, b))
    a, b, out = _as_one_product(a, b, out)
    rows, columns = out.shape[-2:]
    step = -(-max(rows, columns) // (16 * count)) * 16
    cuts = [slice(start, start + step) for start in range(0, max(rows, columns), step)]
    if rows >= columns:
        return [functools.partial(_multiply_views, a[..., cut, :], b, out=out[..., cut, :]) for cut in cuts]
    return [functools.partial(_multiply_views, a, b[..., cut], out=out[..., cut]) for cut in cuts]


def _cost(bound: BoundOp) -> float:
    a, b = bound.inputs
    flip_a, _ = bound.attrs.values()
    per_term = 0.005 * max(a.dtype.itemsize, 4) if a.is_float else 1.0
    terms = bound.outputs[0].size * a.shape[-2 if flip_a else -1]
    return per_term * terms + 0.2 * (a.size + b.size + bound.outputs[0].size)


def _temporaries(bound: BoundOp) -> float:
    (a, b), (result,) = bound.inputs, bound.outputs
    terms = a.shape[-2 if next(iter(bound.attrs.values())) else -1]
    thin = terms > _LONG_SUM and min(result.shape[-2:]) <= _THIN
    pieces = thin * result.size * (4 * terms / _PIECE + 24)
    return pieces + (result.dtype == FLOAT16) * (4 * (a.size + b.size) + 6 * result.size)


def _adjoint_product(bound: BoundOp) -> Kernel:
    product, flips = _product(bound), bound.attrs.values()
    return lambda *pair, out=None: product(*(x.conj() if f else x for x, f in zip(pair, flips, strict=True)), out=out)


def _product_op(name: str, doc: str, inputs: str, flags: str, most_axes: int | None = None) -> None:
    """`flags` names the two attributes that say whether to transpose the left and the right input."""

    def infer(a: Spec, b: Spec, **flips: bool) -> Spec:
        for input_name, x in zip(inputs.split(), (a, b), strict=True):
            require_rank(input_name, x, 2, most_axes)
        return _infer_product(a, b, *flips.values())

    op_attrs = dict.fromkeys(flags.split(), attrs.FLAG)
    define(
        name,
        doc,
        inputs,
        infer,
        _product,
        attrs=op_attrs,
        dtypes=numbers,
        cost=_cost,
        temporaries=_temporaries,
        split=_split,
    )


_product_op(
    "MatMul",
    "The product of two matrices, each transposed first if its flag is set.",
    "a b",
    "transpose_a transpose_b",
    most_axes=2,
)
_product_op(
    "BatchMatMulV2",
    "Matrix products over the last two axes; the axes before them broadcast. A flag takes the conjugate transpose.",
    "x y",
    "adj_x adj_y",
)
define(
    "_ComplexBatchMatMul",
    "BatchMatMulV2 of complex operands, whose flags do more than transpose.",
    "x y",
    OPS["BatchMatMulV2"].infer,
    _adjoint_product,
    attrs=OPS["BatchMatMulV2"].attrs,
    cost=_cost,
    temporaries=copies(1),
)
