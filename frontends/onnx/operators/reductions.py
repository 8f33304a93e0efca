"""Operators that work along axes: reductions, running totals, softmax and the largest few."""

from collections.abc import Callable
from typing import Any

from tapewire.executor.ops.notation import by_rows, op
from tapewire.frontends.onnx.operators.indexing import elements
from tapewire.frontends.onnx.operators.node import Node, axes_of, number
from tapewire.frontends.onnx.operators.registry import Fixed, operator
from tapewire.library.networks.layers import top_k
from tapewire.library.operands import along, as_dtype, axis_in, moved, positions, real
from tapewire.library.sequences import cumprod
from tapewire.wire.errors import InvalidArgumentError

_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "Sum": lambda x, **over: op("Sum", x, **over),
    "Mean": lambda x, **over: op("Mean", x, **over),
    "Prod": lambda x, **over: op("Prod", x, **over),
    "Max": lambda x, **over: op("Any" if x.dtype.kind == "b" else "Max", x, **over),
    "Min": lambda x, **over: op("All" if x.dtype.kind == "b" else "Min", x, **over),
    "L1": lambda x, **over: op("Sum", abs(x), **over),
    "L2": lambda x, **over: op("EuclideanNorm", x, **over),
    "SumSquare": lambda x, **over: op("Sum", op("Square", x), **over),
    "LogSum": lambda x, **over: op("Log", op("Sum", real(x), **over)),
    "LogSumExp": lambda x, **over: op("LogSumExp", real(x), **over),
}


def _reducing(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Any, axes: Fixed = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Any:
        over = axes_of(x.ndim, axes)
        if not over and noop_with_empty_axes:
            return as_dtype(function(x[..., None], axis=-1), x.dtype)
        return as_dtype(function(x, axis=over or None, keep_dims=bool(keepdims)), x.dtype)

    return reduce


def _locating(name: str) -> Callable[..., Any]:
    def locate(x: Fixed, *, axis: int, keepdims: int, select_last_index: int = 0) -> Any:
        axis = axis_in(x.ndim, axis)
        if select_last_index:
            found = x.shape[axis] - 1 - op(name, op("ReverseV2", x, axis=axis), axis=axis)
        else:
            found = op(name, x, axis=axis)
        return op("ExpandDims", found, axis=axis) if keepdims else found

    return locate


def _normalising(function: Callable[[Any], Any]) -> Callable[..., Any]:
    def normalise(x: Any, *, node: Node, axis: int) -> Any:
        """Before opset 13, all the axes from this one on count as one."""
        axis = axis_in(x.ndim, axis)
        return by_rows(function, x, tuple(range(axis, x.ndim)) if node.version < 13 else (axis,))

    return normalise


def _hardmax(x: Any) -> Any:
    return (op("ArgMax", x, axis=-1)[..., None] == positions(x, x.shape[-1])).astype(x.dtype)


for _name, _function in _REDUCTIONS.items():
    operator(f"Reduce{_name}")(_reducing(_function))
for _name in ("ArgMax", "ArgMin"):
    operator(_name)(_locating(_name))
operator("Softmax")(_normalising(lambda x: op("Softmax", x)))
operator("LogSoftmax")(_normalising(lambda x: op("LogSoftmax", x)))
operator("Hardmax")(_normalising(_hardmax))


@operator("CumSum")
def _cumsum(x: Any, axis: Fixed, *, exclusive: int, reverse: int) -> Any:
    return op("Cumsum", x, axis=number(axis, "axis"), exclusive=bool(exclusive), reverse=bool(reverse))


@operator("CumProd")
def _cumprod(x: Any, axis: Fixed, *, exclusive: int, reverse: int) -> Any:
    axis = axis_in(x.ndim, number(axis, "axis"))
    rows = moved(x, axis, 0)[:: -1 if reverse else 1]
    if exclusive:
        rows = op("ConcatV2", op("OnesLike", rows[:1]), rows[:-1])
    return moved(as_dtype(cumprod(rows, 0), x.dtype)[:: -1 if reverse else 1], 0, axis)


@operator("TopK")
def _top_k(x: Any, k: Fixed, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Any, Any]:
    """Of equal elements, the earlier comes first."""
    axis, count = axis_in(x.ndim, axis), number(k, "k")
    if not 0 <= count <= x.shape[axis]:
        raise InvalidArgumentError(f"k is {count}, but the axis has {x.shape[axis]} elements.")
    if largest:
        return top_k(x, count, axis)
    chosen = along(op("ArgSort", x, axis=axis), axis, slice(count))
    return x[elements(chosen, axis)], chosen
