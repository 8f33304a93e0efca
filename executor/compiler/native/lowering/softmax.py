"""Lowering rules of softmax and its relatives. Each takes the same care as its NumPy kernel."""

from collections.abc import Sequence

import numpy as np

from tapewire.executor.compiler.native.lowering.builder import Builder
from tapewire.executor.compiler.native.lowering.indexed import checked_indices
from tapewire.executor.compiler.native.lowering.rules import rule, total
from tapewire.executor.compiler.native.lowering.tensors import LazyTensor
from tapewire.executor.ops.math.reductions import reduced_axes
from tapewire.executor.ops.record import BoundOp
from tapewire.wire.dtypes import INT32

# While they stay in a cache, loading the exponentials is quicker than computing them again.
_CACHED_BYTES = 4 << 20


def _last(x: LazyTensor) -> list[int]:
    return [len(x.shape) - 1]


def _columns(b: Builder, x: LazyTensor, axis: int) -> LazyTensor:
    position = b.position(x.shape, axis)
    return b.cast(position, INT32) if x.shape[axis] < 2**31 else position


def _first_at(b: Builder, x: LazyTensor, extreme: LazyTensor, axis: int) -> LazyTensor:
    """Where along the axis x first equals its extreme; a NaN is one."""
    found = b.map("LogicalOr", b.map("Equal", x, extreme), b.map("IsNan", x))
    return b.reduce("Minimum", b.map("SelectV2", found, _columns(b, x, axis), x.shape[axis]), [axis])


def _peaks(b: Builder, logits: LazyTensor) -> tuple[LazyTensor, LazyTensor]:
    """Each row's largest value, and a mask that is true at its first occurrence."""
    (axis,) = _last(logits)
    peak = b.reduce("Maximum", logits, [axis])
    return peak, b.map("Equal", _columns(b, logits, axis), _first_at(b, logits, peak, axis))


def _picked(b: Builder, mask: LazyTensor, x: LazyTensor) -> LazyTensor:
    return b.reduce("AddV2", b.map("SelectV2", mask, x, 0), _last(x))


def _normalise(b: Builder, logits: LazyTensor) -> tuple[LazyTensor, LazyTensor, LazyTensor]:
    """The logits less each row's peak; their exponentials; and the sum of those, less the peak's 1."""
    peak, at_peak = _peaks(b, logits)
    shifted = b.map("Sub", logits, peak)
    weights = b.map("Exp", shifted)
    return shifted, weights, total(b, b.map("SelectV2", at_peak, b.map("Sub", weights, 1), weights), _last(logits))


@rule("ArgMax", "ArgMin")
def _position(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    axis = bound.attrs["axis"]
    extreme = b.reduce("Maximum" if bound.op.name == "ArgMax" else "Minimum", x, [axis])
    return b.cast(_first_at(b, x, extreme, axis), bound.outputs[0].dtype)


def _exponentials(b: Builder, logits: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    return b.map("Exp", b.map("Sub", logits, b.reduce("Maximum", logits, axes)))


@rule("LogSumExp")
def _log_sum_exp(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    axes = reduced_axes(bound)
    # The gradient is the softmax of these, with which it then shares its exponentials.
    largest = float(np.finfo(x.dtype).max)
    logits = b.map("ClipByValue", x, -largest, largest)
    at_peak = b.map("Equal", logits, b.reduce("Maximum", logits, axes))
    rest = total(b, b.map("SelectV2", at_peak, 0, _exponentials(b, logits, axes)), axes)
    ties = b.map("Sub", total(b, b.cast(at_peak, x.dtype), axes), 1)
    return b.map("AddV2", b.reduce("Maximum", x, axes), b.map("Log1p", b.map("AddV2", rest, ties)))


@rule("Softmax")
def _softmax(b: Builder, bound: BoundOp, logits: LazyTensor) -> LazyTensor:
    weights = _exponentials(b, logits, _last(logits))
    sums = total(b, weights, _last(logits))
    if weights.size * weights.dtype.itemsize <= _CACHED_BYTES:
        weights = b.in_memory(weights)
    return b.map("RealDiv", weights, sums)


@rule("LogSoftmax")
def _log_softmax(b: Builder, bound: BoundOp, logits: LazyTensor) -> LazyTensor:
    shifted, _, rest = _normalise(b, logits)
    return b.map("Sub", shifted, b.map("Log1p", rest))


@rule("_Balance")
def _balance(b: Builder, bound: BoundOp, values: LazyTensor, logits: LazyTensor) -> LazyTensor:
    _, at_peak = _peaks(b, logits)
    others = total(b, b.map("SelectV2", at_peak, 0, values), _last(values))
    return b.map("SelectV2", at_peak, b.map("Neg", others), values)


@rule("_Recenter")
def _recenter(b: Builder, bound: BoundOp, values: LazyTensor, logits: LazyTensor) -> LazyTensor:
    _, at_peak = _peaks(b, logits)
    return b.map("SelectV2", at_peak, 0, b.map("Sub", values, _picked(b, at_peak, values)))


@rule("SoftmaxCrossEntropyWithLogits")
def _dense_loss(b: Builder, bound: BoundOp, logits: LazyTensor, labels: LazyTensor) -> list[LazyTensor]:
    logs = _log_softmax(b, bound, logits)
    loss = b.map("Neg", total(b, b.map("_Weighted", logs, labels), _last(logits)))
    elsewhere = b.map("Sub", b.map("Exp", logs), labels)
    return [loss, b.map("SelectV2", b.map("Equal", labels, 1), b.map("Expm1", logs), elsewhere)]


@rule("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_loss(b: Builder, bound: BoundOp, logits: LazyTensor, labels: LazyTensor) -> list[LazyTensor]:
    columns = _columns(b, logits, len(logits.shape) - 1)
    labels = b.cast(checked_indices(b, labels, logits.shape[-1]), columns.dtype)
    chosen = b.map("Equal", columns, b.reshape(labels, (*labels.shape, 1)))
    shifted, weights, rest = _normalise(b, logits)
    loss = b.map("Sub", b.map("Log1p", rest), _picked(b, chosen, shifted))
    probabilities = b.map("RealDiv", weights, b.map("AddV2", rest, 1))
    return [loss, b.map("SelectV2", chosen, b.map("Expm1", b.map("Neg", loss)), probabilities)]
