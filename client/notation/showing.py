"""A tensor's value as text. Of a large tensor, only the elements that are shown are read."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapewire.executor.ops.notation import op
from tapewire.wire.dtypes import Array

SHOWN_ELEMENTS = 64
_SHOWN_CHARACTERS = 100


def as_numpy_prints(x: Any, read: Callable[[Any], Array]) -> str:
    options = np.get_printoptions()
    edge = options["edgeitems"]
    if x.size <= options["threshold"] or not x.ndim:
        return str(read(x))
    for axis, size in enumerate(x.shape):
        if size > 2 * edge + 1:  # one more stays, for NumPy to write as "..."
            x = op("GatherV2", x, [*range(edge + 1), *range(size - edge, size)], axis=axis)
    return np.array2string(read(x), threshold=0)


def start_of(x: Any) -> Any:
    return x if x.size <= SHOWN_ELEMENTS else x.reshape(x.size)[:SHOWN_ELEMENTS]


def in_one_line(start: Array, size: int) -> str:
    """Of a long tensor only the start is given, so it is shown flat."""
    text = " ".join(np.array2string(start, separator=", ").split())
    return text[:_SHOWN_CHARACTERS] + " [...]" if len(text) > _SHOWN_CHARACTERS or start.size < size else text
