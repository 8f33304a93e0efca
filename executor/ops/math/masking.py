"""The internal ops with which a backward pass keeps infinities and NaNs to the elements that reach its target."""

import cmath
import math
from typing import Any

import numpy as np

from tapewire.executor.ops.math.elementwise import elementwise_op
from tapewire.executor.ops.record import Role, define, with_attrs
from tapewire.executor.ops.spec import spec
from tapewire.wire.dtypes import BOOL, Array


def surely_finite(x: Array) -> bool:
    """One cheap pass. Huge values count as not finite, which only costs the slower path."""
    return cmath.isfinite(x.dot(x) if x.ndim == 1 else np.vdot(x, x) if x.ndim else x)


@elementwise_op("_Masked", {"x": Role.OPERAND, "mask": Role.CONDITION})
def _masked(x: Array, mask: Array, out: Array | None = None) -> Any:
    """x, but 0 where the mask is false and x is not finite. It changes no finite value, so its slope is 1."""
    if surely_finite(x) and (mask.ndim == 0 or np.broadcast(x, mask).shape == x.shape):
        return x if out is x else np.positive(x, out=out)
    return np.where(mask | np.isfinite(x), x, 0)


@elementwise_op("_AlreadyMasked", {"x": Role.OPERAND, "mask": Role.CONDITION})
def _already_masked(x: Array, mask: Array, out: Array | None = None) -> Any:
    """x, which is 0 wherever the mask, of the same shape, is false. It shows that to a later pass; a plan drops it."""
    return x if out is x else np.positive(x, out=out)


@elementwise_op("_Weighted", "x weight")
def _weighted(x: Array, weight: Array, out: Array | None = None) -> Any:
    """x * weight, and 0 where the weight is 0, whatever x is."""
    product = x * weight
    return product if surely_finite(product) else np.where(weight == 0, 0, product)


@elementwise_op("_PassesTerm", "g term", result=BOOL, differentiable=False)
def _passes_term(g: Array, term: Array, out: Array | None = None) -> Any:
    """False where the term is infinite and the gradient g has levelled off to 0, or is NaN."""
    return np.logical_or(np.abs(g) > 0, ~np.isinf(term), out=out)


@elementwise_op("_PassesFactor", "g factor", result=BOOL, differentiable=False)
def _passes_factor(g: Array, factor: Array, out: Array | None = None) -> Any:
    """Like _PassesTerm, and also false where the factor is 0."""
    return np.logical_and(_passes_term(g, factor), factor != 0, out=out)


@elementwise_op("_NanIfInfinite", "x")
def _nan_if_infinite(x: Array, out: Array | None = None) -> Any:
    """x, but NaN for an infinity. Its slope is 1."""
    if surely_finite(x):
        return x if out is x else np.positive(x, out=out)
    return np.where(np.isinf(x), math.nan, x)


define(
    "_AllFinite",
    "Whether every element of every input is finite, as native code hopes.",
    {"*inputs": Role.FREE},
    lambda *_: spec(BOOL, ()),
    with_attrs(lambda *inputs, out=None: np.bool_(all(np.isfinite(x).all() for x in inputs))),
    differentiable=False,
)
