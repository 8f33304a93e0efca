"""Turns a NumPy index into positions along one axis, so that reading or writing there costs only the part's size."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapewire.wire.dtypes import INT64, Shape

# Issues an op on literals, beside the tensor that is indexed: (name, *literals, **attrs).
Issue = Callable[..., Any]


class Subscript(NamedTuple):
    """An index with its ellipsis written out and its numbers checked."""

    # None for a new axis. For each axis of the tensor: a slice, an int, or a lookup, which is an array or a tensor.
    entries: Sequence[Any]
    # Whether the ints and lookups are neighbours. If not, NumPy puts the lookups' axes first.
    adjacent: bool


class Selection(NamedTuple):
    """A part of a tensor: its slices at `positions` along `axis`, once the tensor is reshaped to `merged`."""

    merged: Shape
    axis: int
    positions: Any
    # The shape that NumPy gives the part.
    shape: Shape
    # Whether it is known that no position is repeated.
    distinct: bool


def is_lookup(entry: Any) -> bool:
    return entry is not None and not isinstance(entry, slice | int)


def as_operand(lookup: Any) -> Any:
    if isinstance(lookup, np.ndarray | np.generic):
        return {"value": lookup.ravel().tolist(), "shape": list(lookup.shape), "dtype": "int64"}
    return lookup


def checked(issue: Issue, lookup: Any, size: int) -> Any:
    """The lookup as an int64 tensor. One that is out of range fails, before it is lost in a sum with others."""
    if isinstance(lookup, np.ndarray | np.generic):
        return issue("Identity", as_operand(lookup))
    zeros = issue("BroadcastTo", {"value": 0, "dtype": "int64"}, shape=[size])
    return zeros._op("GatherV2", (zeros, lookup), None) + lookup.astype(INT64)


def selection(issue: Issue, shape: Shape, subscript: Subscript) -> Selection:
    """The axes from the first that is indexed to the last become one."""
    entries = [entry for entry in subscript.entries if entry is not None]
    if not shape:
        shape, entries = (1,), [0]
    lookups = [entry for entry in entries if is_lookup(entry)]
    lookups_first = bool(lookups) and not subscript.adjacent
    indexed = [axis for axis, entry in enumerate(entries) if not (isinstance(entry, slice) and entry == slice(None))]
    first, last = (0 if lookups_first else indexed[0], indexed[-1]) if indexed else (0, 0)
    strides = {axis: math.prod(shape[axis + 1 : last + 1]) for axis in range(first, last + 1)}
    offset = sum(entries[axis] * stride for axis, stride in strides.items() if isinstance(entries[axis], int))

    # Each of these has axes of its own in the part: a slice, or all the lookups together.
    terms: list[Any] = []
    looked_up, place = None, 0
    for axis, stride in strides.items():
        if isinstance(entry := entries[axis], slice):
            part = range(shape[axis])[entry]
            start, step = (part.start * stride, part.step * stride or 1) if len(part) > 1 else (sum(part) * stride, 1)
            terms.append(issue("Range", start=start, limit=start + len(part) * step, delta=step, dtype="int64"))
        elif is_lookup(entry):
            alone = first == last and not isinstance(entry, np.ndarray | np.generic)
            term = entry if alone else checked(issue, entry, shape[axis])
            term = term if stride == 1 else term * stride
            looked_up, place = term if looked_up is None else looked_up + term, 0 if lookups_first else len(terms)
    if looked_up is not None:
        terms.insert(place, looked_up)
    positions = terms[0] if terms else issue("Identity", {"value": offset, "dtype": "int64"})
    for term in terms[1:]:
        positions = positions.reshape((*positions.shape, *[1] * term.ndim)) + term
    positions = positions + offset if terms and offset else positions

    merged = (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])
    block = () if looked_up is None else looked_up.shape
    distinct = math.prod(block) <= 1 or any(_are_distinct(lookup, block) for lookup in lookups)
    return Selection(merged, first, positions, _part_shape(shape, subscript, block), distinct)


def _are_distinct(lookup: Any, block: Shape) -> bool:
    return isinstance(lookup, np.ndarray) and np.unique(lookup).size == math.prod(block)


def _part_shape(shape: Shape, subscript: Subscript, block: Shape) -> Shape:
    """`block` is the shape that the lookups broadcast to."""
    sizes, part, place = iter(shape), list[int](), 0
    for entry in subscript.entries:
        size = 1 if entry is None else next(sizes)
        if entry is None or isinstance(entry, slice):
            part.append(len(range(size)[entry or slice(None)]))
        elif subscript.adjacent:
            place = len(part)
    return (*part[:place], *block, *part[place:])
