"""Updates of a part of a variable, which cost only that part's size, and the rows that such an update needs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapewire.executor.ops import attrs
from tapewire.executor.ops.arrays.indexing import (
    add_rows,
    adding_temporaries,
    infer_scatter,
    scatter_add,
    scatter_update,
    writable_copy,
)
from tapewire.executor.ops.record import BoundOp, Kernel, Role, define, numbers, with_attrs
from tapewire.executor.ops.shapes import checked_indices, replaced, whole_numbers
from tapewire.executor.ops.spec import Spec
from tapewire.wire.dtypes import Array, Shape
from tapewire.wire.errors import InvalidArgumentError


def _infer(variable: Spec, indices: Spec, updates: Spec, shape: Shape | None, axis: int, drop: bool) -> Spec:
    seen = variable if shape is None else variable.with_shape(shape)
    if seen.size != variable.size:
        raise InvalidArgumentError(f"a variable of shape {list(variable.shape)} cannot be seen as {list(seen.shape)}.")
    if axis >= seen.rank:
        raise InvalidArgumentError(f"the axis {axis} is out of range for the shape {list(seen.shape)}.")
    infer_scatter(seen, indices, updates, axis)
    return variable


def _rise(indices: Array) -> bool:
    """Those of a slice do, which shows without sorting that none is repeated."""
    return bool((np.diff(indices.reshape(-1)) > 0).all())


def _define(name: str, doc: str, scatter: Callable[[Array, Array, Array, int], object], **fields: Any) -> None:
    """`scatter` writes into its first argument."""

    def make(bound: BoundOp) -> Kernel:
        shape, axis = bound.attrs["shape"] or bound.inputs[0].shape, bound.attrs["axis"]

        def kernel(variable: Array, indices: Array, updates: Array, out: Array | None = None) -> Array:
            if bound.attrs["drop"]:
                indices = whole_numbers("indices", indices).reshape(-1)
                updates = updates.reshape(replaced(shape, axis, indices.size))
                if not (kept := (indices >= 0) & (indices < shape[axis])).all():
                    indices, updates = indices[kept], np.compress(kept, updates, axis)
            indices = checked_indices("indices", indices, shape[axis])
            result = writable_copy(variable, out)
            scatter(result.reshape(shape), indices, updates, axis)
            return result

        return kernel

    define(
        name,
        doc,
        {"variable": Role.VARIABLE, "indices": Role.INDEX, "updates": Role.OPERAND},
        _infer,
        make,
        attrs={"shape": attrs.integers(0).optional(), "axis": attrs.integer(0).optional(0), "drop": attrs.FLAG},
        # While anything else holds the variable's value, all of that is copied.
        cost=lambda bound: 15_000 + 100 * bound.inputs[1].size + 3 * bound.inputs[2].size + bound.inputs[0].size / 4,
        temporaries=lambda bound: adding_temporaries(*bound.inputs[1:]) + bound.inputs[2].nbytes,
        overwrites=(0,),
        # A function writes over a variable only once nothing can fail any more.
        may_fail=lambda bound: not bound.attrs["drop"] or bound.inputs[1].is_float,
        **fields,
    )


_define(
    "ResourceScatterUpdate",
    "ScatterUpdate in place, on the variable seen in `shape`. With `drop`, an index out of range is left out.",
    lambda x, indices, updates, axis: scatter_update(x, indices, updates, axis, _rise(indices), x),
)
_define(
    "ResourceScatterAdd",
    "ScatterAdd in place, on the variable seen in `shape`. With `drop`, an index out of range is left out.",
    lambda x, indices, updates, axis: scatter_add(x, indices, updates, axis, x),
    dtypes=numbers,
)


def _touched_rows(indices: Array, values: Array, *tables: Array, out: Any = None) -> Sequence[Array]:
    distinct, group = np.unique(indices, return_inverse=True)
    sums = np.zeros((len(distinct), *values.shape[1:]), values.dtype)
    add_rows(sums, group, values)
    return [sums[group], *(table[indices] for table in tables)]


define(
    "_TouchedRows",
    "For each index, the sum of the values at all like it; and each table's row, which a lookup has shown to exist.",
    {"indices": Role.INDEX, "values": Role.OPERAND, "*tables": Role.OPERAND},
    lambda indices, values, *tables: [values] * (1 + len(tables)),
    with_attrs(_touched_rows),
    cost=lambda bound: 50_000 + 200 * bound.inputs[0].size + 8 * bound.inputs[1].size,
    temporaries=lambda bound: adding_temporaries(*bound.inputs[:2]) * 2 + sum(x.nbytes for x in bound.outputs),
    multiple=True,
    differentiable=False,
)
