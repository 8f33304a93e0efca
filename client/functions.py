"""The formulas' functions, for tensors: `tw.sum`, `tw.tanh` and the rest."""

import builtins
import functools
import inspect
from collections.abc import Callable
from typing import Any

from tapewire.client.dispatch.current import KnownSize, session_of
from tapewire.client.tensor import Tensor
from tapewire.executor.ops.notation import first_tensor, packed
from tapewire.library.functions import FUNCTIONS
from tapewire.library.static import static


def _taking_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lists of tensors are packed. With no tensor among its arguments, the first that is no text is made one."""
    first = next(iter(inspect.signature(function).parameters.values()))
    place = builtins.int(first.annotation is str)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Tensor):
            return function(*args, **kwargs)
        given = list(map(packed, args or ([kwargs.pop(first.name)] if first.name in kwargs else [])))
        if len(given) > place and first_tensor([*given, *kwargs.values()]) is None:
            is_data = place or first.annotation is Any
            given[place] = (
                session_of(()).as_tensor(given[place]) if is_data else KnownSize(static(given[0], first.name))
            )
        return function(*given, **kwargs)

    return function if first.name == "arrays" else call


# `from tapewire.client import *` leaves Python's own float, int and complex alone.
__all__ = sorted(FUNCTIONS.keys() - {"complex", "float", "int"})
globals().update({name: _taking_arrays(function) for name, function in FUNCTIONS.items()})
