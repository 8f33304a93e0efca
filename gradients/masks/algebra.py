"""Masks as values. One is a bool tensor that broadcasts to its tensor's shape, or a plain bool for all of it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from tapewire.executor.ops.notation import op
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.wire.dtypes import BOOL

Mask: TypeAlias = Term | bool


class Cotangent(NamedTuple):
    """A gradient on its way back, and which of its elements can reach the target."""

    value: Term
    mask: Mask = True


# On its way forward, its mask says which elements can move.
Tangent: TypeAlias = Cotangent


def both(a: Mask, b: Mask) -> Mask:
    if isinstance(a, bool):
        return b if a else False
    if isinstance(b, bool):
        return a if b else False
    found: Term = a & b
    return found


def either(a: Mask, b: Mask) -> Mask:
    if isinstance(a, bool):
        return True if a else b
    if isinstance(b, bool):
        return True if b else a
    found: Term = a | b
    return found


def negated(mask: Mask) -> Mask:
    return not mask if isinstance(mask, bool) else ~mask


def masked(x: Term, mask: Mask) -> Term:
    """x without its infinities and NaNs where the mask is false."""
    found: Term = x if mask is True else op("_Masked", x, mask)
    return found


def nonzero(x: Term) -> Term:
    return x if x.dtype == BOOL else x != 0


def in_full(mask: Mask, like: Spec, dispatcher: Dispatcher) -> Term:
    """The mask as a tensor in the very shape of `like`."""
    spec = like.with_dtype(BOOL)
    if isinstance(mask, bool):
        return Term(dispatcher, dispatcher.full(spec, mask))
    found: Term = mask if mask.handle.spec is spec else op("BroadcastTo", mask, shape=spec.shape)
    return found


def with_rank(mask: Term, rank: int) -> Term:
    return mask if mask.ndim == rank else mask.reshape((1,) * (rank - mask.ndim) + mask.shape)


def any_along(mask: Term, axes: Iterable[int]) -> Term:
    """Keeps the axes."""
    long = [axis for axis in axes if mask.shape[axis] != 1]
    found: Term = op("Any", mask, axis=long, keep_dims=True) if long else mask
    return found


def unbroadcast(mask: Mask, shape: Sequence[int]) -> Mask:
    """For an input of `shape` that was broadcast: its element is reached if any copy is."""
    if isinstance(mask, bool) or mask.handle.spec.shards:
        return mask
    extra = mask.ndim - len(shape)
    mask = any_along(mask, (axis for axis in range(mask.ndim) if axis < extra or shape[axis - extra] == 1))
    return mask.reshape(mask.shape[extra:]) if extra > 0 else mask
