"""Batching rules of the ops that work along axes, move elements or look them up."""

from typing import Any

from tapewire.executor.ops.math.reductions import reduced_axes
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import OPS
from tapewire.executor.ops.shapes import replaced
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.transforms.batching.batcher import Batchable, BatchedOp, moved, rule

rule("StopGradient Identity CheckNumerics OneHot")(lambda call: call.again(*call.inputs))
rule("Reshape ExpandDims Squeeze")(lambda call: call.inputs[0])
rule("AddN")(lambda call: call.again(*call.all_stacked()))
rule("BiasAdd")(lambda call: call.inputs[0] + call.aligned(1, call.bound.inputs[0].rank))
rule("Pad")(lambda call: call.again(*call.inputs, paddings=((0, 0), *call.attrs["paddings"])))
rule("Tile")(lambda call: call.again(*call.inputs, multiples=(1, *call.attrs["multiples"])))
rule("ReverseV2")(lambda call: call.again(*call.inputs, axis=tuple(axis + 1 for axis in call.attrs["axis"])))
# Each draws from its own key, and an update has scalars of its own.
rule("RandomUniform RandomNormal _TouchedRows", *(record for record in OPS.values() if record.updates))(
    lambda call: None
)


@rule("IdentityN _After")
def _passed(call: BatchedOp) -> list[Batchable]:
    found = call.again(*call.inputs)
    pairs = zip(found if call.bound.op.multiple else [found], call.batched, strict=False)
    return [Batchable(y.handle, batched) for y, batched in pairs]


@rule("_Require")
def _require(call: BatchedOp) -> list[Batchable]:
    return [Batchable(call.again(call.inputs[0], call.stacked(1), call.stacked(2)).handle, call.batched[0])]


@rule("Shape Size Rank ZerosLike OnesLike")
def _from_spec(call: BatchedOp) -> list[Batchable]:
    return [Batchable(call.again(call.inputs[0].full(call.bound.inputs[0], 0)).handle, False)]


rule("_Done _AllFinite")(lambda call: [Batchable(call.again(*call.inputs).handle, False)])


@rule("BroadcastTo Fill")
def _broadcast(call: BatchedOp) -> Any:
    (result,) = call.bound.outputs
    return op("BroadcastTo", call.aligned(0, result.rank), shape=(call.size, *result.shape))


@rule("Transpose")
def _transpose(call: BatchedOp) -> Any:
    order = call.attrs["perm"] or reversed(range(call.bound.inputs[0].rank))
    return call.again(*call.inputs, perm=(0, *(axis + 1 for axis in order)))


@rule("Sum Mean Prod Max Min All Any LogSumExp EuclideanNorm")
def _reduction(call: BatchedOp) -> Any:
    return call.again(*call.inputs, axis=tuple(axis + 1 for axis in reduced_axes(call.bound)))


@rule("BiasAddGrad")
def _bias_gradient(call: BatchedOp) -> Any:
    return op("Sum", *call.inputs, axis=list(range(1, call.bound.inputs[0].rank)))


@rule("ArgMax ArgMin ArgSort Cumsum ConcatV2 Pack Split Unpack")
def _along_axis(call: BatchedOp) -> Any:
    return call.again(*call.all_stacked(), axis=call.attrs["axis"] + 1)


@rule("Slice")
def _slice(call: BatchedOp) -> Any:
    return call.again(*call.inputs, begin=(0, *call.attrs["begin"]), size=(call.size, *call.attrs["size"]))


@rule("StridedSlice _SliceAdd")
def _strided(call: BatchedOp) -> Any:
    begin, end, strides = (call.attrs[name] for name in ("begin", "end", "strides"))
    rank = call.bound.inputs[0].rank
    others = (call.aligned(i, rank) if call.batched[i] else call.stacked(i) for i in range(1, len(call.inputs)))
    return call.again(
        call.stacked(0), *others, begin=(None, *begin), end=(None, *end), strides=(1, *(strides or [1] * len(begin)))
    )


def _numbered_through(call: BatchedOp, indices: Term, length: int) -> Any:
    """Each slice's indices, for the slices' axes of this length laid end to end. One out of range still fails."""
    checked = op("GatherV2", indices._op("Range", (), {"limit": length, "dtype": "int64"}), indices)
    starts = indices._op("Range", (), {"limit": call.size * length, "delta": length, "dtype": "int64"})
    return checked + starts.reshape(call.size, *[1] * (indices.ndim - 1))


def _end_to_end(call: BatchedOp, i: int, axis: int) -> Term:
    shape = call.bound.inputs[i].shape
    return moved(call.stacked(i), 0, axis).reshape(replaced(shape, axis, call.size * shape[axis]))


@rule("GatherV2")
def _gather(call: BatchedOp) -> Any:
    (params, indices), axis = call.inputs, call.attrs["axis"]
    if not call.batched[1]:
        return call.again(params, indices, axis=axis + 1)
    if call.batched[0]:
        params, indices = _end_to_end(call, 0, axis), _numbered_through(call, indices, params.shape[axis + 1])
    return moved(call.again(params, indices), axis, 0)


@rule("ScatterAdd ScatterUpdate")
def _scatter(call: BatchedOp) -> Any:
    axis, shape = call.attrs["axis"], call.bound.inputs[0].shape
    if not call.batched[1]:
        return call.again(call.stacked(0), call.inputs[1], call.stacked(2), axis=axis + 1)
    indices = _numbered_through(call, call.inputs[1], shape[axis])
    found = call.again(_end_to_end(call, 0, axis), indices, moved(call.stacked(2), 0, axis))
    return moved(found.reshape(replaced(shape, axis, call.size, shape[axis])), axis, 0)


@rule("UnsortedSegmentSum")
def _segment_sum(call: BatchedOp) -> Any:
    ids, count = call.inputs[1], call.attrs["num_segments"]
    if not call.batched[1]:
        return moved(call.again(moved(call.inputs[0], 0, ids.ndim), ids), 1, 0)
    numbered = op("SelectV2", ids < 0, -1, _numbered_through(call, op("Maximum", ids, 0), count))
    return call.again(call.stacked(0), numbered, num_segments=call.size * count)
