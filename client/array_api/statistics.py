"""The standard's reductions, running totals and differences."""

import math
from collections.abc import Callable
from typing import Any

from tapewire.client.array_api.table import named, part
from tapewire.client.tensor import Tensor
from tapewire.library import sequences, shapes
from tapewire.library.operands import Axes, axes_in, axis_in
from tapewire.wire.errors import InvalidArgumentError

statistical = part("Statistics")
utility = part("Utilities")


def _count(x: Tensor, axis: Axes) -> int:
    return math.prod(x.shape[i] for i in axes_in(x.ndim, axis))


def _plain(method: Callable[..., Any]) -> Callable[..., Any]:
    def function(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Any:
        return method(x, axis, keepdims=keepdims)

    return named(function, method.__name__)


def _extreme(method: Callable[..., Any]) -> Callable[..., Any]:
    def function(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Any:
        if not _count(x, axis):
            raise InvalidArgumentError(f"there is no {method.__name__} of no elements; the shape is {list(x.shape)}.")
        return method(x, axis, keepdims=keepdims)

    return named(function, method.__name__)


def _total(method: Callable[..., Any]) -> Callable[..., Any]:
    def function(x: Tensor, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Any:
        return method(x, axis, dtype, keepdims=keepdims)

    return named(function, method.__name__)


def _spread(method: Callable[..., Any]) -> Callable[..., Any]:
    def function(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Any:
        found = method(x, axis, ddof=correction, keepdims=keepdims)
        return found if _count(x, axis) > correction else found * math.nan

    return named(function, method.__name__)


def _running(name: str, method: Callable[..., Any], initial: int) -> Callable[..., Any]:
    def function(x: Tensor, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Any:
        if axis is None and x.ndim > 1:
            raise InvalidArgumentError(f"{name} needs an axis for the shape {list(x.shape)}.")
        found = method(x, axis, dtype)
        if not include_initial:
            return found
        along = axis_in(found.ndim, axis or 0)
        return shapes.pad(found, [(int(i == along), 0) for i in range(found.ndim)], constant_values=initial)  # type: ignore[misc]

    return named(function, name)


for _function in [
    *(_running("cumulative_sum", Tensor.cumsum, 0), _running("cumulative_prod", Tensor.cumprod, 1)),
    *(_extreme(Tensor.max), _extreme(Tensor.min), _plain(Tensor.mean), _total(Tensor.sum), _total(Tensor.prod)),
    *(_spread(Tensor.std), _spread(Tensor.var)),
]:
    statistical(_function)
utility(_plain(Tensor.all))
utility(_plain(Tensor.any))


@utility
def diff(x: Tensor, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None) -> Any:
    return sequences.diff(x, n, axis, prepend, append)
