"""Turns a function's arguments into tensors and axes, and makes constants beside them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tapewire.executor.ops.notation import Operand, constant, first_tensor, op, packed
from tapewire.library.static import static, whole
from tapewire.wire.dtypes import FLOAT64, INT64, Array, DType, complex_dtype, real_dtype
from tapewire.wire.errors import InvalidArgumentError, shown
from tapewire.wire.json.literals import holds_complex

Axes: TypeAlias = int | Sequence[int] | None
Sizes: TypeAlias = int | Sequence[int]


def anchor(*values: Any) -> Operand:
    """The first tensor among them, through which constants can be made."""
    found: Operand | None = first_tensor(values)
    if found is None:
        raise InvalidArgumentError("at least one argument must be a tensor, to say where the function runs.")
    return found


def tensors(*values: Any) -> list[Any]:
    """Numbers and lists become tensors, of the others' dtype where they fit it."""
    beside, given = anchor(*values), _typed(values)
    common = np.result_type(*(x.dtype for x in given if isinstance(x, Operand)))

    def made(value: Any) -> Any:
        kind = static(value, "an argument").dtype.kind
        if kind == "c":
            return literal(beside, value, complex_dtype(common))
        fits = common.kind in "fc" or (kind == "i" and common.kind in "iu")
        return literal(beside, value, common if fits else np.dtype(bool) if kind == "b" else FLOAT64)

    return [x if isinstance(x, Operand) else made(x) for x in given]


def tensor(value: Any) -> Any:
    return value if isinstance(value, Operand) else tensors(value)[0]


def inexact(*values: Any) -> list[Any]:
    """Tensors of one float or complex dtype: the widest among them, or else float64."""
    beside, given = anchor(*values), _typed(values)
    dtype = float_dtype(*given)
    if any(x._spec.is_complex if isinstance(x, Operand) else holds_complex(x) for x in given):
        dtype = complex_dtype(dtype)
    return [as_dtype(x, dtype) if isinstance(x, Operand) else literal(beside, x, dtype) for x in given]


def reals(*values: Any) -> list[Any]:
    """The same, for a function that takes no complex numbers."""
    found = inexact(*values)
    if found[0]._spec.is_complex:
        raise InvalidArgumentError(
            "this function takes real numbers, but an argument is complex; take its real part, its imaginary part or "
            "its absolute value first."
        )
    return found


def real(value: Any) -> Any:
    return reals(value)[0]


def _typed(values: Sequence[Any]) -> list[Any]:
    """Arrays, and lists that hold tensors, have a dtype of their own."""
    beside = anchor(*values)
    return [constant(beside, "Identity", x) if isinstance(x, np.ndarray | np.generic) else packed(x) for x in values]


def float_dtype(*values: Any) -> DType:
    """It is real: a complex tensor counts as its parts do."""
    dtypes = [real_dtype(x.dtype) for x in values if isinstance(x, Operand) and x._spec.is_float and not x._is_weak]
    return np.result_type(*dtypes) if dtypes else FLOAT64


def as_dtype(x: Any, dtype: DType) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


def widened(x: Any) -> Any:
    """The ops add and multiply integers in their own dtype, where NumPy takes int64."""
    return x if x._spec.is_float else as_dtype(x, INT64)


def literal(beside: Operand, value: Any, dtype: DType) -> Any:
    numbers = static(value, "an argument")
    numbers = numbers.astype(dtype) if numbers.dtype.kind == "b" else numbers
    return constant(beside, "Identity", {"value": numbers.tolist(), "dtype": dtype.name})


def positions(beside: Operand, count: int, dtype: DType = INT64) -> Any:
    return constant(beside, "Range", limit=count, dtype=dtype.name)


def offsets(beside: Operand, rows: int, columns: int) -> Any:
    """A matrix that says how far above the main diagonal each of its elements is."""
    return positions(beside, columns) - positions(beside, rows).reshape(rows, 1)


def integer(value: Any, what: str, least: int | None = None) -> int:
    found = whole(value, what)
    if type(found) is not int or (least is not None and found < least):
        bound = "" if least is None else f" from {least} up"
        raise InvalidArgumentError(f"{what} must be one whole number{bound}, but it is {shown(found)}.")
    return found


def integers(value: Any, what: str, least: int | None = None) -> list[int]:
    """A single one will do."""
    found = whole(value, what)
    return [integer(item, what, least) for item in (found if isinstance(found, list) else [found])]


def whole_array(value: Any, what: str) -> Array:
    return np.asarray(whole(static(value, what), what), INT64)


def number(value: Any, what: str) -> float:
    found = static(value, what)
    if found.ndim or found.dtype.kind == "c":
        raise InvalidArgumentError(
            f"{what} must be one {'real ' * (not found.ndim)}number, but it is {shown(found.tolist())}."
        )
    return found.item()  # type: ignore[no-any-return]


def flag(value: Any, what: str) -> bool:
    return value is not None and bool(number(value, what))


def choice(value: Any, what: str, *choices: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidArgumentError(f"{what} must be one of {', '.join(map(repr, choices))}, but it is {shown(value)}.")
    return value


def axis_in(rank: int, axis: Any) -> int:
    """Counted from the front."""
    found = integer(axis, "the axis")
    if not -rank <= found < rank:
        raise InvalidArgumentError(f"the axis {found} is out of range for rank {rank}.")
    return found % rank


def axes_in(rank: int, axes: Any) -> list[int]:
    return list(range(rank)) if axes is None else [axis_in(rank, axis) for axis in integers(axes, "the axis")]


def flat_or_along(x: Any, axis: Any) -> tuple[Any, int]:
    """With no axis, NumPy works along the flattened tensor."""
    x = tensor(x)
    return (x.reshape(-1), 0) if axis is None else (x, axis_in(x.ndim, axis))


def along(x: Any, axis: int, index: Any) -> Any:
    return x[(*[slice(None)] * axis, index)]


def moved(x: Any, axis: int, place: int) -> Any:
    order = [other for other in range(x.ndim) if other != axis % x.ndim]
    order.insert(place % x.ndim, axis % x.ndim)
    return x if order == sorted(order) else op("Transpose", x, perm=order)


def truth(x: Any) -> Any:
    return x if x.dtype.kind == "b" else x != 0


def select(condition: Any, x: Any, y: Any) -> Any:
    return op("SelectV2", condition, x, y)


def require_rank(x: Any, what: str, least: int, most: int | None = None) -> None:
    if x.ndim < least or (most is not None and x.ndim > most):
        wanted = f"at least {least}" if most is None else least if least == most else f"{least} to {most}"
        raise InvalidArgumentError(f"{what} must have rank {wanted}, but its shape is {list(x.shape)}.")
