"""Rules of biases, softmax and cross-entropy."""

import math
from collections.abc import Sequence
from typing import Any

from tapewire.executor.ops.notation import op
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.masks.algebra import masked
from tapewire.gradients.registry import define, define_tangent

Gradients = Sequence[Term | None]


def _row_sums(x: Term) -> Any:
    return op("Sum", x, axis=-1, keep_dims=True)


def _softmax(g: Term, x: Term, out: Term) -> Any:
    # A logit of -inf takes its class out. A probability that only underflowed to 0 does not.
    relative = op("_Recenter", masked(g, x != -math.inf), out)
    # Where a row is masked, a second derivative must find zeros here, whatever the row holds.
    return (relative - masked(_row_sums(relative * out), op("Any", relative != 0, axis=-1, keep_dims=True))) * out


def _softmax_tangent(t: Term, out: Term) -> Any:
    return _less_mean(t, out) * out


def _less_mean(t: Term, probabilities: Term) -> Any:
    relative = op("_Recenter", t, probabilities)
    return relative - _row_sums(relative * probabilities)


def _log_softmax(g: Term, x: Term) -> Any:
    return op("_Balance", g - _row_sums(g) * op("Softmax", x), x)


def _sum_present(*terms: Term | None) -> Any:
    first, *rest = (term for term in terms if term is not None)
    return sum(rest, first)


def _through_backprop(gs: Gradients, logits: Term) -> Any:
    return None if gs[1] is None else _softmax(gs[1], logits, op("Softmax", logits))


def _per_row(gs: Gradients, values: Any) -> Any:
    return None if gs[0] is None else op("ExpandDims", gs[0], axis=-1) * values


def _dense_logits(gs: Gradients, x: Term, y: Term) -> Any:
    # Not the op's second output, which is the gradient only if each row of labels sums to 1.
    through_loss = None if gs[0] is None else _log_softmax(-_per_row(gs, y), x)
    return _sum_present(through_loss, _through_backprop(gs, x))


def _dense_labels(gs: Gradients, x: Term) -> Any:
    return -_sum_present(_per_row(gs, op("LogSoftmax", x)), gs[1])


define("BiasAdd", lambda g: g, keeps_data=True)
define("BiasAddGrad", lambda g, bound: op("BroadcastTo", g, shape=bound.inputs[0].shape))
define("Softmax", _softmax)
define("LogSoftmax", _log_softmax)
define_tangent("Softmax", _softmax_tangent)
define_tangent("LogSoftmax", lambda t, x: _less_mean(t, op("Softmax", x)))
define("SoftmaxCrossEntropyWithLogits", _dense_logits, _dense_labels)
define(
    "SparseSoftmaxCrossEntropyWithLogits",
    lambda gs, x, aux: _sum_present(_per_row(gs, aux), _through_backprop(gs, x)),
    None,
)
define("_Balance", lambda g, y: op("_Recenter", g, y), None)
define("_Recenter", lambda g, y: op("_Balance", g, y), None)
