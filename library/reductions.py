"""Sums, extremes and spreads, over all of a tensor or along some of its axes."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from tapewire.executor.ops.math.reductions import reduced_shape
from tapewire.executor.ops.notation import by_rows, op
from tapewire.library.operands import (
    Axes,
    axes_in,
    axis_in,
    flag,
    flat_or_along,
    inexact,
    number,
    tensor,
    widened,
)
from tapewire.library.registry import named, subject
from tapewire.library.static import whole

reduction = subject("Reductions")


def _counted(name: str, x: Any) -> Any:
    return widened(x) if name in ("Sum", "Prod", "Cumsum") and x.dtype.kind in "iu" else x


def _reducing(name: str) -> Callable[..., Any]:
    def function(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
        keeps = keepdims if type(keepdims) is bool else flag(keepdims, "keepdims")
        return op(name, _counted(name, tensor(x)), axis=whole(axis, "the axis"), keep_dims=keeps)

    return function


def _along(name: str) -> Callable[..., Any]:
    def function(x: Any, axis: int | None = None) -> Any:
        x, axis = flat_or_along(x, axis)
        return op(name, _counted(name, x), axis=axis)

    return function


def _locating(name: str) -> Callable[..., Any]:
    def function(x: Any, axis: int | None = None, keepdims: bool = False) -> Any:
        x = tensor(x)
        found = _along(name)(x, axis)
        if not flag(keepdims, "keepdims"):
            return found
        return found.reshape(reduced_shape(x.shape, tuple(axes_in(x.ndim, axis)), True))

    return function


def _normalising(name: str) -> Callable[..., Any]:
    def function(x: Any, axis: int = -1) -> Any:
        x = tensor(x)
        return by_rows(lambda rows: op(name, rows), x, (axis_in(x.ndim, axis),))

    return function


for _family, _name, _op, _doc in [
    (_reducing, "sum", "Sum", "The sum of all elements, or along some axes."),
    (_reducing, "mean", "Mean", "The mean."),
    (_reducing, "prod", "Prod", "The product."),
    (_reducing, "max", "Max", "The largest element. To compare two tensors, use maximum."),
    (_reducing, "min", "Min", "The smallest element. To compare two tensors, use minimum."),
    (_reducing, "logsumexp", "LogSumExp", "log(sum(exp(x))), without overflow."),
    (_reducing, "all", "All", "Whether every element is true."),
    (_reducing, "any", "Any", "Whether some element is true."),
    (_along, "cumsum", "Cumsum", "Running sums along an axis, or along the flattened tensor."),
    (_locating, "argmax", "ArgMax", "The position of the first largest element."),
    (_locating, "argmin", "ArgMin", "The position of the first smallest element."),
    (_normalising, "softmax", "Softmax", "exp(x) / sum(exp(x)) along an axis, without overflow."),
    (_normalising, "log_softmax", "LogSoftmax", "x - logsumexp(x) along an axis."),
]:
    reduction(named(_family(_op), _name, _doc))


def euclidean_norm(x: Any, axes: list[int], keepdims: bool) -> Any:
    """A complex x counts by its parts. By its absolute value, an element of 0 would have no second derivative."""
    if not x._spec.is_complex:
        return op("EuclideanNorm", x, axis=axes, keep_dims=keepdims)
    found = euclidean_norm(op("Pack", op("Real", x), op("Imag", x), axis=-1), [*axes, x.ndim], keepdims)
    return op("Squeeze", found, axis=-1) if keepdims else found


def _deviations(x: Any, axis: Axes, ddof: float) -> tuple[Any, list[int], float]:
    """x less its mean, the axes, and the degrees of freedom."""
    (x,) = inexact(x)
    axes = axes_in(x.ndim, axis)
    count = math.prod(x.shape[axis] for axis in axes)
    return x - op("Mean", x, axis=axes, keep_dims=True), axes, max(count - number(ddof, "ddof"), 0)


@reduction
def var(x: Any, axis: Axes = None, ddof: float = 0, keepdims: bool = False) -> Any:
    """The variance, divided by the count less ddof. R's var has ddof=1."""
    deviations, axes, freedom = _deviations(x, axis, ddof)
    parts = [op("Real", deviations), op("Imag", deviations)] if deviations._spec.is_complex else [deviations]
    squares = functools.reduce(operator.add, (op("Square", part) for part in parts))
    return op("Sum", squares, axis=axes, keep_dims=flag(keepdims, "keepdims")) / freedom


@reduction
def std(x: Any, axis: Axes = None, ddof: float = 0, keepdims: bool = False) -> Any:
    """The square root of var. Where all elements are equal, its slope is 0."""
    deviations, axes, freedom = _deviations(x, axis, ddof)
    return euclidean_norm(deviations, axes, flag(keepdims, "keepdims")) / math.sqrt(freedom)
