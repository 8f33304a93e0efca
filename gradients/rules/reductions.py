"""Rules of the reductions."""

from typing import Any

from tapewire.executor.ops.math.reductions import reduced_axes, reduced_count, reduced_shape
from tapewire.executor.ops.notation import by_rows, op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.registry import define
from tapewire.gradients.rules.unary import bounded, unless_overflowed
from tapewire.wire.dtypes import FLOAT16, FLOAT32


def _aligned(reduced: Term, bound: BoundOp) -> Any:
    """A reduction's result or gradient, in a shape that broadcasts against its input."""
    if bound.attrs["keep_dims"] or reduced.ndim == 0:
        return reduced
    return reduced.reshape(reduced_shape(bound.inputs[0].shape, bound.attrs["axis"], True))


def _spread(g: Term, bound: BoundOp) -> Any:
    return op("BroadcastTo", _aligned(g, bound), shape=bound.inputs[0].shape)


def _mean(g: Term, bound: BoundOp) -> Any:
    share = g / max(reduced_count(bound), 1)  # a count too large for float16 promotes
    return _spread(share if share.dtype == g.dtype else share.astype(g.dtype), bound)


def _extreme(g: Term, x: Term, out: Term, bound: BoundOp) -> Any:
    ties = (x == _aligned(out, bound)).astype(FLOAT32 if x.dtype == FLOAT16 else x.dtype)
    shares = ties / op("Sum", ties, axis=reduced_axes(bound), keep_dims=True)
    return op("_Weighted", _aligned(g, bound), shares if shares.dtype == x.dtype else shares.astype(x.dtype))


def _product_of_others(x: Term) -> Any:
    """Along the last axis, by neighbouring pairs and with no division, so that zeros are right to any order."""
    *batch, count = x.shape
    if count <= 1:
        return x.full(x.handle.spec, 1)
    if count % 2:
        x = op("ConcatV2", x, x.full(x.handle.spec.with_shape((*batch, 1)), 1), axis=-1)
    if count == 2:
        return op("ReverseV2", x, axis=-1)
    left, right = op("Unpack", x.reshape(*batch, x.shape[-1] // 2, 2), axis=-1)
    rest = _product_of_others(left * right)
    return op("Pack", rest * right, rest * left, axis=-1).reshape(x.shape)[..., :count]


def _product_slopes(x: Term) -> Any:
    """With the elements' scales taken out, as a part of the product can overflow where no slope does."""
    if x.shape[-1] <= 3:
        return _product_of_others(x)
    exponents = op("_Exponents", x)
    slopes = _product_of_others(op("_Ldexp", x, -exponents))
    return op("_Ldexp", slopes, op("Sum", exponents, axis=-1, keep_dims=True) - exponents)


def _log_sum_exp(g: Term, x: Term, bound: BoundOp) -> Any:
    """Infinite elements tie, as they do in Max."""
    return _aligned(g, bound) * by_rows(lambda rows: op("Softmax", bounded(rows)), x, reduced_axes(bound))


def _euclidean_norm(g: Term, x: Term, out: Term, bound: BoundOp) -> Any:
    """The mask leaves the second derivative at 0 undefined, as it is."""
    length = _aligned(out, bound)
    return _aligned(g, bound) * op("_Masked", x / unless_overflowed(length), length != 0)


define("Sum", _spread)
define("Mean", _mean)
define("Max", _extreme)
define("Min", _extreme)
define("Prod", lambda g, x, bound: _aligned(g, bound) * by_rows(_product_slopes, x, reduced_axes(bound)))
define("LogSumExp", _log_sum_exp)
define("EuclideanNorm", _euclidean_norm)
define("Cumsum", lambda g, bound: op("Cumsum", g, **{**bound.attrs, "reverse": not bound.attrs["reverse"]}))

define("_Ldexp", lambda g, y: op("_Ldexp", g, y), None)
