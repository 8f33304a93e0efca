"""Ops that make, join, cut and pad arrays."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapewire.executor.ops import attrs
from tapewire.executor.ops.record import NO_TEMPORARIES, BoundOp, Kernel, Role, copies, define, numbers, with_attrs
from tapewire.executor.ops.shapes import replaced, require_rank, require_same_shapes
from tapewire.executor.ops.spec import Spec, spec
from tapewire.executor.ops.tiles import tiles
from tapewire.wire.dtypes import BOOL, INT32, Array, DType, Shape
from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError
from tapewire.wire.json.literals import read_value
from tapewire.wire.limits import FIXED

# These kernels write straight to `out`.
_writing = functools.partial(define, temporaries=NO_TEMPORARIES)


def filled(result: Spec, value: Any, out: Array | None = None) -> Array:
    """`out`, or else a new array, with `value` broadcast into it."""
    if out is None:
        out = np.empty(result.shape, result.dtype)
    out[...] = value
    return out


def _from_spec(name: str, doc: str, infer: Callable[[Spec], Spec], value: Callable[[Spec], Any], **fields: Any) -> None:
    """An op whose result is known from its input's dtype and shape alone."""

    def make(bound: BoundOp) -> Kernel:
        return lambda *_, out=None: filled(bound.outputs[0], value(bound.inputs[0]), out)

    _writing(name, doc, "x", infer, make, differentiable=False, **fields)


def _describing(name: str, doc: str, value: Callable[[Spec], Any]) -> None:
    _from_spec(name, doc, lambda x: spec(INT32, read_value(value(x), INT32).shape), value, cost=lambda _: 0)


def _infer_fill(value: Spec, shape: Shape) -> Spec:
    require_rank("value", value, 0, 0)
    return value.with_shape(shape)


def _infer_range(start: float, limit: float, delta: float, dtype: DType) -> Spec:
    if dtype.kind == "c":
        raise InvalidArgumentError(f"the attribute 'dtype' must be real, but it is {dtype}; Cast the result.")
    if delta == 0 or (limit - start) * delta < 0:
        raise InvalidArgumentError(f"a 'delta' of {delta} never gets from {start} to {limit}.")
    if numbers(dtype).kind == "f":
        count = math.ceil(min((limit - start) / delta, 2.0**63))
    else:
        start, delta = int(read_value(start, dtype)), int(read_value(delta, np.dtype(np.int64)))
        count = int(-((start - limit) // delta))
    read_value([start, start + max(count - 1, 0) * delta], dtype)
    return spec(dtype, [count])


def _range(bound: BoundOp) -> Kernel:
    result = bound.outputs[0]
    start, delta = (bound.attrs[name] if result.is_float else int(bound.attrs[name]) for name in ("start", "delta"))
    wide = np.float64 if result.is_float else np.int64

    def kernel(out: Array | None = None) -> Array:
        out = np.empty(result.shape, result.dtype) if out is None else out
        for (cut,) in tiles(result.shape):
            out[cut] = start + delta * np.arange(cut.start, cut.stop, dtype=wide)
        return out

    return kernel


def _infer_concat(*inputs: Spec, axis: int) -> Spec:
    first = inputs[0]
    for i, x in enumerate(inputs):
        if x.rank != first.rank or replaced(x.shape, axis) != replaced(first.shape, axis):
            raise InvalidArgumentError(
                f"input {i} has shape {list(x.shape)}, but input 0 has {list(first.shape)}; "
                f"they may differ only along axis {axis}."
            )
    return first.with_shape(replaced(first.shape, axis, sum(x.shape[axis] for x in inputs)))


def _infer_pack(*inputs: Spec, axis: int) -> Spec:
    require_same_shapes(inputs)
    shape = inputs[0].shape
    return inputs[0].with_shape((*shape[:axis], len(inputs), *shape[axis:]))


def _pieces(piece: Spec, count: int) -> list[Spec]:
    if count > FIXED.max_op_outputs:
        raise ResourceExhaustedError(f"would have {count} outputs, past {FIXED.named('max_op_outputs')}.")
    return [piece] * count


def _infer_split(x: Spec, axis: int, num_split: int) -> list[Spec]:
    if x.shape[axis] % num_split:
        raise InvalidArgumentError(f"'num_split' {num_split} does not divide axis {axis} of {list(x.shape)}.")
    return _pieces(x.with_shape(replaced(x.shape, axis, x.shape[axis] // num_split)), num_split)


def _cut(bound: BoundOp) -> Kernel:
    axis, pieces = bound.attrs["axis"], bound.outputs

    def kernel(x: Array, out: Sequence[Array | None] | None = None) -> list[Array]:
        parts = np.split(x, len(pieces), axis) if pieces else []
        targets = out or [None] * len(pieces)
        return [filled(pieces[0], p.reshape(pieces[0].shape), t) for p, t in zip(parts, targets, strict=True)]

    return kernel


def _infer_unpack(x: Spec, axis: int) -> list[Spec]:
    return _pieces(x.with_shape(replaced(x.shape, axis)), x.shape[axis])


def _infer_pad(x: Spec, paddings: tuple[tuple[int, int], ...]) -> Spec:
    if len(paddings) != x.rank:
        raise InvalidArgumentError(f"'paddings' has {len(paddings)} pairs, but the shape is {list(x.shape)}.")
    return x.with_shape([size + sum(pair) for size, pair in zip(x.shape, paddings, strict=True)])


def _pad(bound: BoundOp) -> Kernel:
    pairs = zip(bound.attrs["paddings"], bound.inputs[0].shape, strict=True)
    inside = tuple(slice(before, before + size) for (before, _), size in pairs)

    def kernel(x: Array, out: Array | None = None) -> Array:
        result = filled(bound.outputs[0], 0, out)
        result[inside] = x
        return result

    return kernel


def _infer_tile(x: Spec, multiples: Shape) -> Spec:
    if len(multiples) != x.rank:
        raise InvalidArgumentError(f"'multiples' has {len(multiples)} entries, but the shape is {list(x.shape)}.")
    return x.with_shape([size * times for size, times in zip(x.shape, multiples, strict=True)])


def _tile(bound: BoundOp) -> Kernel:
    if bound.outputs[0].size == 0:  # NumPy would build the axes before the empty one in full
        return lambda x, out=None: filled(bound.outputs[0], 0, out)
    return lambda x, out=None: np.tile(x, bound.attrs["multiples"])


def _per_piece(bound: BoundOp) -> float:
    return sum(x.size + 1000 for x in bound.inputs + bound.outputs) / 2


def _joining(name: str, doc: str, infer: Callable[..., Spec], join: Kernel, axis: attrs.Attr, **fields: Any) -> None:
    kernel = with_attrs(lambda *inputs, axis, out=None: join(inputs, axis, out=out))
    _writing(name, doc, "*inputs", infer, kernel, attrs={"axis": axis.optional(0)}, cost=_per_piece, **fields)


def _cutting(name: str, doc: str, infer: Callable[..., list[Spec]], **others: attrs.Attr) -> None:
    _writing(
        name, doc, "x", infer, _cut, attrs={"axis": attrs.AXIS.optional(0), **others}, cost=_per_piece, multiple=True
    )


_describing("Shape", "The shape of x, as int32.", lambda x: x.shape)
_describing("Size", "The number of elements in x, as int32.", lambda x: x.size)
_describing("Rank", "The number of axes of x, as int32.", lambda x: x.rank)
_from_spec("ZerosLike", "Zeros of x's dtype and shape.", lambda x: x, lambda _: 0)
_from_spec("OnesLike", "Ones of x's dtype and shape.", lambda x: x, lambda _: 1)
_writing(
    "Fill",
    "A tensor of `shape` that holds one scalar throughout.",
    "value",
    _infer_fill,
    lambda bound: lambda value, out=None: filled(bound.outputs[0], value, out),
    attrs={"shape": attrs.integers(0)},
    cost=lambda bound: 0.4 * bound.outputs[0].size,
)
_writing(
    "Range",
    "The numbers from `start` up to, but without, `limit`, in steps of `delta`.",
    "",
    _infer_range,
    _range,
    attrs={
        "start": attrs.NUMBER.optional(0),
        "limit": attrs.NUMBER,
        "delta": attrs.NUMBER.optional(1),
        "dtype": attrs.DTYPE.optional("float64"),
    },
    differentiable=False,
)
_joining("ConcatV2", "The inputs joined along `axis`.", _infer_concat, np.concatenate, attrs.AXIS, aliases=("Concat",))
_joining("Pack", "The inputs stacked along a new axis.", _infer_pack, np.stack, attrs.NEW_AXIS)
_cutting("Split", "x cut into `num_split` equal parts along `axis`.", _infer_split, num_split=attrs.integer(1))
_cutting("Unpack", "The slices of x along `axis`, each without that axis.", _infer_unpack)
_writing("Pad", "x with zeros before and after each axis.", "x", _infer_pad, _pad, attrs={"paddings": attrs.PAIRS})
define(
    "Tile",
    "x repeated along each axis.",
    "x",
    _infer_tile,
    _tile,
    temporaries=copies(2),
    attrs={"multiples": attrs.integers(0)},
)

_writing(
    "_Done",
    "A token that is ready when its inputs are, and fails if one does, without holding their memory.",
    {"*inputs": Role.FREE},
    lambda *_: spec(BOOL, ()),
    with_attrs(lambda *_, out=None: np.True_),
    cost=lambda _: 0,
    differentiable=False,
)
