"""Values that decide shapes: sizes, axes, counts and masks, which must be known before any op runs.

A function's parameter for such a value has an annotation other than `Any`, and is read with `static` or `whole`. A
formula passes it as it was written: a number, a tensor, or a list of either. If no argument at all is a tensor, the
first is made one, so that a function such as `zeros` always has a tensor to issue its ops beside.
"""

from typing import Any

import numpy as np

from tapewire.executor.ops.notation import Operand
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InvalidArgumentError, shown


class UnknownValueError(InvalidArgumentError):
    """A shape would depend on a value that is known only when the function runs."""


def static(x: Any, what: str) -> Array:
    """The value of a number, a tensor or a list of them. `what` names it in a refusal, as in "zeros: the shape".

    In a function, the plan is made for this value, and is not used for another.
    """
    if isinstance(x, Operand):
        if (value := x._known_value()) is None:
            raise UnknownValueError(
                f"{what} decides a shape, so it must be known ahead: it may follow from numbers and inputs, but not "
                "from what is differentiated, nor from what varies in a loop, a map or `points`."
            )
        return np.asarray(value)
    if isinstance(x, list | tuple):
        items = [static(item, what) for item in x]
        if len({item.shape for item in items}) <= 1:
            return np.array(items)
    elif isinstance(x, int | float | complex | np.ndarray | np.generic):
        return np.asarray(x)
    raise InvalidArgumentError(f"{what} must be a number or a list of numbers, but it is {shown(x)}.")


def whole(x: Any, what: str) -> Any:
    """The same as an int, or nested lists of ints, for a value that must be whole. None stays None."""
    if x is None or type(x) is int:
        return x
    value = static(x, what)
    if value.dtype.kind not in "iuf" or not np.all((value == np.round(value)) & (np.abs(value) < 2.0**63)):
        raise InvalidArgumentError(f"{what} must be whole, but it is {shown(value.tolist())}.")
    return value.astype(np.int64).tolist()
