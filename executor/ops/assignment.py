"""`x[index] = value` and `x[index] += value` for any `Operand`. Each gives a new tensor.

The index means what it does in NumPy. In a loop, a plan does the write in place.
"""

import functools
from typing import Any, NamedTuple

from tapewire.executor.ops.notation import Operand, constant, op, packed, require_even, subscript_of
from tapewire.executor.ops.shapes import replaced
from tapewire.executor.ops.subscripts import Selection, selection
from tapewire.wire.dtypes import Shape, complex_dtype
from tapewire.wire.errors import InvalidArgumentError
from tapewire.wire.json.literals import holds_complex


class Scatter(NamedTuple):
    """Where a write goes, and its values, shaped as the slices at those positions."""

    part: Selection
    values: Any


def assigned(x: Any, index: Any, value: Any) -> Any:
    """Where an index is repeated, the last value stays."""
    scatter = scatter_of(x, index, value)
    return _written("ScatterUpdate", x, scatter, distinct=scatter.part.distinct)


def incremented(x: Any, index: Any, value: Any) -> Any:
    """Where an index is repeated, every value is added, as by `np.add.at`."""
    return _written("ScatterAdd", x, scatter_of(x, index, value))


def scatter_of(x: Any, index: Any, value: Any) -> Scatter:
    """It issues no op on x itself."""
    require_even(x, "the part that is written")
    part = selection(functools.partial(constant, x), x.shape, subscript_of(x, index))
    values = _spread(_like(x, packed(value)), part.shape)
    return Scatter(part, _in_shape(values, replaced(part.merged, part.axis, *part.positions.shape)))


def _written(name: str, x: Any, scatter: Scatter, **attrs: Any) -> Any:
    part, values = scatter
    return _in_shape(op(name, _in_shape(x, part.merged), part.positions, values, axis=part.axis, **attrs), x.shape)


def _in_shape(x: Any, shape: Shape) -> Any:
    return x if x.shape == shape else x.reshape(shape)


def _like(x: Any, value: Any) -> Any:
    """A float tensor keeps its precision. Where NumPy would cut a fraction or an imaginary part, x is promoted."""
    is_complex = value._spec.is_complex if isinstance(value, Operand) else holds_complex(value)
    dtype = complex_dtype(x.dtype) if is_complex else x.dtype
    if isinstance(value, Operand):
        return value.astype(dtype) if x._spec.is_float and value.dtype != dtype else value
    return constant(x, "Identity", value if isinstance(value, dict) else {"value": value, "dtype": dtype.name})


def _spread(value: Any, shape: Shape) -> Any:
    extra = max(value.ndim - len(shape), 0)
    pairs = zip(value.shape[::-1], (*[1] * extra, *shape)[::-1], strict=False)
    if any(size not in (1, wanted) for size, wanted in pairs):
        raise InvalidArgumentError(
            f"a value of shape {list(value.shape)} does not fit the part that is written, of shape {list(shape)}."
        )
    value = _in_shape(value, value.shape[extra:])
    return value if value.shape == shape else op("BroadcastTo", value, shape=shape)
