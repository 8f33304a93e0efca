"""Rules of the ops that move elements about. Each is linear, and its rule is its adjoint."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tapewire.executor.ops.arrays.views import view_index
from tapewire.executor.ops.notation import constant, op
from tapewire.executor.ops.record import OPS, BoundOp
from tapewire.executor.ops.shapes import replaced
from tapewire.executor.ops.spec import spec
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.registry import AddInto, define, define_tangent
from tapewire.wire.dtypes import INT64


def with_zeros(gs: Sequence[Term | None], bound: BoundOp) -> list[Term]:
    present = next(g for g in gs if g is not None)
    return [
        present.full(like.with_dtype(present.dtype), 0) if g is None else g
        for g, like in zip(gs, bound.outputs, strict=True)
    ]


def _transpose(g: Term, bound: BoundOp) -> Any:
    perm = bound.attrs["perm"]
    return op("Transpose", g, perm=None if perm is None else [perm.index(axis) for axis in range(g.ndim)])


def _slice(g: Term, bound: BoundOp) -> AddInto:
    index = view_index(bound)
    begin, end, strides = ([getattr(part, name) for part in index] for name in ("start", "stop", "step"))
    return AddInto(lambda total: op("_SliceAdd", total, g, begin=begin, end=end, strides=strides))


def _concat(g: Term, bound: BoundOp, needs: Sequence[bool]) -> list[Any]:
    axis = bound.attrs["axis"]
    starts = accumulate((x.shape[axis] for x in bound.inputs), initial=0)
    return [
        op("Slice", g, begin=replaced((0,) * g.ndim, axis, start), size=x.shape) if needed else None
        for x, start, needed in zip(bound.inputs, starts, needs, strict=False)
    ]


def _tile(g: Term, bound: BoundOp) -> Any:
    shape = bound.inputs[0].shape
    for axis, times in enumerate(bound.attrs["multiples"]):
        if times != 1:
            g = op("Sum", g.reshape(replaced(g.shape, axis, times, shape[axis])), axis=axis)
    return g


def _segment_sum(g: Term, y: Term) -> Any:
    # Rows with a negative id were left out; they read a row of zeros put before the others.
    padded = op("Pad", g, paddings=[[1, 0]] + [[0, 0]] * (g.ndim - 1))
    return op("GatherV2", padded, op("Maximum", y.astype("int64"), -1) + 1)


def _not_overwritten(g: Term, y: Term, bound: BoundOp) -> Any:
    return op("ScatterUpdate", g, y, g.full(bound.inputs[2].with_dtype(g.dtype), 0), **bound.attrs)


def _written_last(g: Term, y: Term, bound: BoundOp) -> Any:
    """A value that a later one overwrote gets nothing."""
    axis, count = bound.attrs["axis"], y.size
    found = op("GatherV2", g, y, axis=axis)
    if bound.attrs["distinct"] or count <= 1:
        return found
    flat, order = y.reshape(count), constant(y, "Range", limit=count, dtype="int64")
    if count * count <= g.shape[axis]:
        last = op("Max", op("SelectV2", flat.reshape(count, 1) == flat, order, 0), axis=1)
    else:
        writers = op("ScatterUpdate", y.full(spec(INT64, [g.shape[axis]]), 0), flat, order, axis=0)
        last = op("GatherV2", writers, flat)
    stays = (last == order).reshape((*y.shape, *[1] * (g.ndim - axis - 1)))
    return op("SelectV2", stays, found, op("ZerosLike", found))


def _update(gs: Sequence[Term | None], i: int) -> Term | None:
    """Within a graph, every later read of a variable is still a read of that variable."""
    return gs[i] if i < len(gs) else None


for _name in ("Identity", "BroadcastTo", "Fill"):
    define(_name, lambda g: g)
for _name in ("Reshape", "ExpandDims", "Squeeze"):
    define(_name, lambda g, bound: g.reshape(bound.inputs[0].shape))
for _op in OPS.values():
    if _op.updates:
        define(_op, _update)
        define_tangent(_op, lambda ts, bound: ts[: len(bound.outputs)])
define("IdentityN", lambda gs, i: gs[i])
define_tangent("IdentityN", lambda ts: ts)
define("CheckNumerics", lambda g, bound: op("CheckNumerics", g, message=f"gradient of {bound.attrs['message']}"))
define("Transpose", _transpose)
define("Slice", _slice)
define("StridedSlice", _slice)
define("ReverseV2", lambda g, bound: op("ReverseV2", g, **bound.attrs))
define("ConcatV2", _concat)
define("Split", lambda gs, bound: op("ConcatV2", *with_zeros(gs, bound), axis=bound.attrs["axis"]))
define("Pack", lambda g, bound, needs: op("Unpack", g, **bound.attrs))
define("Unpack", lambda gs, bound: op("Pack", *with_zeros(gs, bound), **bound.attrs))
define(
    "Pad",
    lambda g, bound: op("Slice", g, begin=[p[0] for p in bound.attrs["paddings"]], size=bound.inputs[0].shape),
)
define("Tile", _tile)
define("GatherV2", lambda g, y, bound: AddInto(lambda total: op("ScatterAdd", total, y, g, **bound.attrs)), None)
define("UnsortedSegmentSum", _segment_sum, None)

define("_After", lambda g: g, None)
define("_Require", lambda g: g, None)
define("_SliceAdd", lambda g: g, lambda g, bound: op("StridedSlice", g, **bound.attrs))
define("ScatterAdd", lambda g: g, None, lambda g, y, bound: op("GatherV2", g, y, **bound.attrs))
define("ScatterUpdate", _not_overwritten, None, _written_last)
