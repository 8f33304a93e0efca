"""The formulas' functions, for tensors: `tw.sum`, `tw.tanh` and the rest."""

import builtins  # this module's own `any` is the tensor function
import functools
from collections.abc import Callable
from typing import Any

from tapewire.client.ambient import session_of
from tapewire.client.tensor import Tensor
from tapewire.client.values import as_array
from tapewire.executor.ops.functions import FUNCTIONS


def _as_tensor(value: Any) -> Any:
    if isinstance(value, list | tuple) and builtins.any(isinstance(item, Tensor) for item in value):
        return FUNCTIONS["stack"](value)
    return session_of(()).upload(as_array(value, None))


def _taking_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """With no tensor among its arguments, the first is made one."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (
            args
            and not isinstance(args[0], Tensor)
            and not builtins.any(isinstance(x, Tensor) for x in (*args, *kwargs.values()))
        ):
            args = (_as_tensor(args[0]), *args[1:])
        return function(*args, **kwargs)

    return function if function.__name__ in ("stack", "concatenate") else call


__all__ = sorted(FUNCTIONS)
globals().update({name: _taking_arrays(function) for name, function in FUNCTIONS.items()})
