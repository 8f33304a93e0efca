"""Functions that find elements: those that are not zero, the distinct ones, and those of a set.

How many are found decides a shape. Only that count is asked for ahead; the rest is done by ops.
"""

import math
from typing import Any

from tapewire.executor.ops.notation import op
from tapewire.library.operands import (
    Axes,
    flag,
    integer,
    positions,
    require_rank,
    select,
    tensor,
    tensors,
    truth,
)
from tapewire.library.registry import subject
from tapewire.library.sequences import searchsorted, sort
from tapewire.library.static import UnknownValueError, whole

arrays = subject("Arrays")

# Up to this many, comparing with every member of a set is quicker than sorting it.
_FEW_MEMBERS = 16


@subject("Reductions")
def count_nonzero(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """How many elements are true or not zero."""
    return op("Sum", truth(tensor(x)), axis=whole(axis, "the axis"), keep_dims=flag(keepdims, "keepdims"))


def _true_places(mask: Any, size: int | None) -> tuple[Any, Any]:
    """Where a vector is true. With a `size`, also which entries of that are found, and no mere filling."""
    count = op("Sum", mask)
    try:
        length = integer(count if size is None else size, "size", 0)
    except UnknownValueError:
        raise UnknownValueError(
            "how many elements it finds decides a shape, but is not known ahead; give a fixed size=. In Python, only "
            "eager code on a blocking connection can wait for that number."
        ) from None
    places = op("ArgSort", ~mask)[:length]
    if length > len(places):
        places = op("Pad", places, paddings=[(0, length - len(places))])
    return places, None if size is None else positions(mask, length) < count


def _filled(found: Any, is_found: Any, fill_value: Any) -> Any:
    if is_found is None:
        return found
    return select(is_found, found, tensors(found, fill_value)[1].astype(found.dtype))


@arrays
def nonzero(x: Any, size: int | None = None, fill_value: Any = 0) -> tuple[Any, ...]:
    """For each axis, the positions of the elements that are true or not zero, row after row.

    Their number must be known ahead, unless a size is given. They are then cut to that, or filled up with fill_value.
    """
    x = tensor(x)
    require_rank(x, "nonzero's argument", 1)
    places, is_found = _true_places(truth(x).reshape(x.size), size)
    if x.ndim == 1 or not x.size:
        return (_filled(places, is_found, fill_value), *(_filled(+places, is_found, fill_value) for _ in x.shape[1:]))
    along = (places // math.prod(x.shape[axis + 1 :]) % length for axis, length in enumerate(x.shape))
    return tuple(_filled(found, is_found, fill_value) for found in along)


def _rising_order(x: Any) -> Any:
    """Of a vector. Complex numbers go by their real parts, and then by their imaginary parts."""
    if x.dtype.kind != "c":
        return op("ArgSort", x)
    order = op("ArgSort", op("Imag", x))
    return op("GatherV2", order, op("ArgSort", op("GatherV2", op("Real", x), order)))


@arrays
def unique(
    x: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    equal_nan: bool = True,
    size: int | None = None,
    fill_value: Any = 0,
) -> Any:
    """The distinct elements, rising. A value's gradient goes to the first element that has it.

    On request also where each first occurs, which of them each element of x is, and how often each occurs. Their
    number must be known ahead, unless a size is given, as for nonzero.
    """
    x = tensor(x)
    flat = x.reshape(x.size)
    order = _rising_order(flat)
    rising = op("GatherV2", flat, order)
    differs = rising[1:] != rising[:-1]
    if flag(equal_nan, "equal_nan"):
        differs = differs & ~(op("IsNan", rising[1:]) & op("IsNan", rising[:-1]))
    is_first = op("ConcatV2", op("OnesLike", rising[:1]).astype(bool), differs)
    starts, is_found = _true_places(is_first, size)

    def at_starts(values: Any, filling: Any) -> Any:
        return _filled(
            op("GatherV2", values if x.size else op("Pad", values, paddings=[(0, 1)]), starts), is_found, filling
        )

    results, groups = [at_starts(rising, fill_value)], op("Cumsum", is_first) - 1
    if flag(return_index, "return_index"):
        results.append(at_starts(order, 0))
    if flag(return_inverse, "return_inverse"):
        results.append(op("ScatterUpdate", groups, order, groups, distinct=True).reshape(x.shape))
    if flag(return_counts, "return_counts"):
        kept = select(groups < len(starts), groups, -1)
        results.append(op("UnsortedSegmentSum", op("OnesLike", groups), kept, num_segments=len(starts)))
    return tuple(results) if len(results) > 1 else results[0]


@arrays
def isin(x: Any, members: Any, invert: bool = False) -> Any:
    """Whether each element of x is among the members, or with invert=True whether it is not."""
    x, members = tensors(x, members)
    members = members.reshape(members.size)
    if len(members) <= _FEW_MEMBERS or "c" in (x.dtype.kind, members.dtype.kind):
        found = op("Any", x[..., None] == members, axis=-1)
    else:
        members = sort(members)
        found = op("GatherV2", members, searchsorted(members[:-1], x)) == x
    return ~found if flag(invert, "invert") else found
