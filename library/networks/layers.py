"""Activations, normalisation, attention, an LSTM cell, and the largest few elements."""

import math
from typing import Any

from tapewire.executor.ops.notation import Operand, constant, op, packed, require_even
from tapewire.library.elementary import ndtr
from tapewire.library.operands import (
    Axes,
    along,
    anchor,
    as_dtype,
    axes_in,
    axis_in,
    flag,
    integer,
    moved,
    number,
    offsets,
    real,
    reals,
    require_rank,
    select,
    tensor,
    tensors,
)
from tapewire.library.registry import subject
from tapewire.library.sequences import from_each_row
from tapewire.library.static import static
from tapewire.wire.dtypes import FLOAT16, FLOAT32
from tapewire.wire.errors import InvalidArgumentError

networks = subject("Networks")


def _for_squares(x: Any) -> Any:
    """Those of float16 would overflow."""
    return as_dtype(x, FLOAT32) if x.dtype == FLOAT16 else x


@networks
def gelu(x: Any, approximate: bool = False) -> Any:
    """x times the normal distribution function of x, or with `approximate` the usual tanh form of that."""
    x = real(x)
    if flag(approximate, "approximate"):  # (1 + tanh(z)) / 2 is sigmoid(2 z), which does not cancel
        wide = _for_squares(x)
        return x * as_dtype(op("Sigmoid", wide * (wide * wide * 0.044715 + 1) * math.sqrt(8 / math.pi)), x.dtype)
    return x * ndtr(x)


@networks
def silu(x: Any) -> Any:
    """x * sigmoid(x), also called swish."""
    x = real(x)
    return x * op("Sigmoid", x)


def _real_beside(x: Any, *parameters: Any) -> Any:
    """The input of a first layer may be an array, and only its parameters tensors."""
    return real(tensors(x, anchor(x, *parameters))[0])


def _spread(x: Any, axes: list[int]) -> tuple[Any, Any, Any]:
    """The mean, x less that, and the variance."""
    x = _for_squares(x)
    mean = op("Mean", x, axis=axes, keep_dims=True)
    centred = x - mean
    return mean, centred, op("Mean", op("Square", centred), axis=axes, keep_dims=True)


def _normalised(x: Any, centred: Any, variance: Any, scale: Any, offset: Any, epsilon: float) -> Any:
    found = as_dtype(centred * op("Rsqrt", variance + number(epsilon, "epsilon")), x.dtype)
    found = found if scale is None else found * scale
    return found if offset is None else found + offset


@networks
def layer_norm(x: Any, scale: Any = None, offset: Any = None, axis: Axes = -1, epsilon: float = 1e-5) -> Any:
    """(x - mean) / sqrt(variance + epsilon) along these axes, times `scale`, plus `offset`."""
    x = _real_beside(x, scale, offset)
    _, centred, variance = _spread(x, axes_in(x.ndim, axis))
    return _normalised(x, centred, variance, scale, offset, epsilon)


@networks
def batch_norm(
    x: Any,
    scale: Any = None,
    offset: Any = None,
    mean: Any = None,
    variance: Any = None,
    momentum: float | None = None,
    epsilon: float = 1e-5,
) -> Any:
    """Normalises each channel, the last axis: by `mean` and `variance` if they are given, or else by the batch's own.

    For training, give `momentum` too: the batch's own are used, and the two variables move that far towards them.
    Each replica uses its own shard's, and mirrored variables move towards the replicas' average.
    """
    x = _real_beside(x, scale, offset, mean, variance)
    require_rank(x, "x", 2)
    if (mean is None) != (variance is None) or (mean is None and momentum is not None):
        raise InvalidArgumentError("batch_norm takes `mean` and `variance` together, and `momentum` only with them.")
    if mean is not None and momentum is None:
        x, mean, variance = reals(x, mean, variance)
        return _normalised(x, x - mean, variance, scale, offset, epsilon)
    own_mean, centred, own_variance = _spread(x, list(range(x.ndim - 1)))
    if momentum is not None:
        if any(math.prod(shard.shape[:-1]) < 2 for shard in x._spec.shards or [x._spec]):
            raise InvalidArgumentError(f"a variance needs two values of each channel, but x is {x._spec}.")
        size, share = as_dtype(op("Size", x), own_variance.dtype), number(momentum, "momentum")
        _move_towards(mean, own_mean, share)
        _move_towards(variance, own_variance * (size / (size - x.shape[-1])), share)
    return _normalised(x, centred, own_variance, scale, offset, epsilon)


def _move_towards(running: Any, own: Any, share: float) -> None:
    if not hasattr(running, "assign_add"):
        raise InvalidArgumentError("with `momentum`, `mean` and `variance` must be a client's variables.")
    own = own.reshape(-1)
    if own._spec.shards and not running._spec.shards:
        own = op("AllReduce", own, reduction="mean")
    running.assign_add(as_dtype(op("StopGradient", (own - running) * share), running.dtype))


@networks
def attention(query: Any, key: Any, value: Any, mask: Any = None, causal: bool = False, scale: Any = None) -> Any:
    """softmax(query @ key.mT * scale) @ value, on [..., position, feature]. The scale defaults to 1 / sqrt(features).

    A bool mask is true where a query may see a key, and a float mask is added to the scores. With `causal`, query i
    sees the keys up to i. A query that sees none gives zeros.
    """
    query, key, value = reals(query, key, value)
    for name, x in (("query", query), ("key", key), ("value", value)):
        require_rank(x, name, 2)
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    scores = op("BatchMatMulV2", query, key, adj_y=True) * scale
    seen = offsets(scores, *scores.shape[-2:]) <= 0 if flag(causal, "causal") else None
    if mask is None:
        return op("Softmax", scores if seen is None else select(seen, scores, -math.inf)) @ value
    if not isinstance(mask := packed(mask), Operand):  # beside the query, a list of bools would become floats
        mask = constant(query, "Identity", static(mask, "the mask"))
    if mask.dtype.kind not in "bf":
        raise InvalidArgumentError(f"the mask is {mask.dtype}, but must be bools, as `mask == 1` is, or floats to add.")
    if mask.dtype.kind == "f":
        scores, mask = scores + as_dtype(mask, scores.dtype), mask != -math.inf
    seen = mask if seen is None else seen & mask
    sees_any = op("Any", seen, axis=-1, keep_dims=True) if seen.ndim else seen
    hidden = as_dtype(select(sees_any, -math.inf, 0.0), scores.dtype)
    return select(sees_any, op("Softmax", select(seen, scores, hidden)) @ value, 0)


@networks
def lstm_cell(x: Any, h: Any, c: Any, input_weights: Any, state_weights: Any, bias: Any = None) -> tuple[Any, Any]:
    """The next (h, c). The columns of the weights are the input, forget, cell and output gates, in that order."""
    x, h, c, input_weights, state_weights = reals(x, h, c, input_weights, state_weights)
    gates = x @ input_weights
    gates = (gates if bias is None else gates + bias) + h @ state_weights
    if gates.shape[-1:] != tuple(4 * size for size in c.shape[-1:]):
        raise InvalidArgumentError(
            f"the weights give gates of shape {list(gates.shape)}, but need four columns for each of c, which is "
            f"{list(c.shape)}."
        )
    entering, kept, new, leaving = op("Split", gates, axis=-1, num_split=4)
    c = op("Sigmoid", kept) * c + op("Sigmoid", entering) * op("Tanh", new)
    return op("Sigmoid", leaving) * op("Tanh", c), c


@networks
def top_k(x: Any, k: int, axis: int = -1) -> tuple[Any, Any]:
    """The k largest elements along an axis, largest first, and their positions. Of equal ones the earlier is first."""
    x = tensor(x)
    require_even(x, "the number of rows that top_k searches")
    axis, count = axis_in(x.ndim, axis), integer(k, "k", 0)
    rows = moved(x, axis, -1)
    if count > (size := rows.shape[-1]):
        raise InvalidArgumentError(f"k is {count}, but the axis has only {size} elements.")
    # As a descending argsort, but cut first: a slice of that would keep the memory of the whole order.
    rising = op("ArgSort", op("ReverseV2", rows, axis=-1), axis=-1)
    places = size - 1 - along(op("ReverseV2", rising, axis=-1), rows.ndim - 1, slice(count))
    return moved(from_each_row(rows, places), -1, axis), moved(places, -1, axis)
