"""Functions that make new tensors."""

import math
from typing import Any

import numpy as np

from tapewire.executor.ops.notation import Operand, constant, op
from tapewire.library.operands import (
    Sizes,
    anchor,
    as_dtype,
    flag,
    float_dtype,
    inexact,
    integer,
    integers,
    literal,
    number,
    offsets,
    positions,
    select,
    tensor,
    tensors,
)
from tapewire.library.registry import subject
from tapewire.wire.dtypes import INT64, DType, complex_dtype, dtype_named, real_dtype
from tapewire.wire.errors import InvalidArgumentError
from tapewire.wire.json.literals import holds_complex

making = subject("Making")


def _dtype(given: Any, otherwise: DType) -> DType:
    """A name, or one of NumPy's or Python's types."""
    if given is None:
        return otherwise
    return dtype_named(np.dtype(given).name if isinstance(given, type | np.dtype) else given)


def _holding(value: Any, precision: DType) -> DType:
    return complex_dtype(precision) if holds_complex(value) else precision


def _filled(shape: Any, value: int, dtype: Any) -> Any:
    scalar = literal(anchor(shape), value, _dtype(dtype, float_dtype(anchor(shape))))
    return op("Fill", scalar, shape=integers(shape, "a size", 0))


@making
def zeros(shape: Sizes, dtype: str | None = None) -> Any:
    """Zeros, given a length or a tuple of sizes."""
    return _filled(shape, 0, dtype)


@making
def ones(shape: Sizes, dtype: str | None = None) -> Any:
    """Ones, given a length or a tuple of sizes."""
    return _filled(shape, 1, dtype)


@making
def full(shape: Sizes, fill_value: Any, dtype: str | None = None) -> Any:
    """One value throughout, or a tensor broadcast to the shape."""
    beside = anchor(fill_value, shape)
    if isinstance(fill_value, Operand) or anchor(fill_value, beside) is not beside:
        value = tensor(fill_value)
    elif type(fill_value) is bool or isinstance(fill_value, np.ndarray | np.generic):
        value = constant(beside, "Identity", fill_value)
    else:
        value = literal(beside, fill_value, _dtype(dtype, _holding(fill_value, float_dtype(beside))))
    return op("BroadcastTo", as_dtype(value, _dtype(dtype, value.dtype)), shape=integers(shape, "a size", 0))


@making
def zeros_like(x: Any, dtype: str | None = None) -> Any:
    """Zeros of x's shape and dtype."""
    found = op("ZerosLike", x)
    return as_dtype(found, _dtype(dtype, found.dtype))


@making
def ones_like(x: Any, dtype: str | None = None) -> Any:
    """Ones of x's shape and dtype."""
    found = op("OnesLike", x)
    return as_dtype(found, _dtype(dtype, found.dtype))


@making
def eye(n: int, m: int | None = None, k: int = 0, dtype: str | None = None) -> Any:
    """The identity matrix; or n rows and m columns, with ones on the k-th diagonal above the main one."""
    beside, rows = anchor(n, m, k), integer(n, "the number of rows", 0)
    columns = rows if m is None else integer(m, "the number of columns", 0)
    return (offsets(beside, rows, columns) == integer(k, "k")).astype(_dtype(dtype, float_dtype(beside)))


@making
def arange(start: float, stop: float | None = None, step: float = 1, dtype: str | None = None) -> Any:
    """The numbers from start up to, but without, stop. A single argument is the stop, and the start is then 0."""
    beside = anchor(start, stop, step)
    first, limit = (0, number(start, "the stop")) if stop is None else (number(start, "start"), number(stop, "stop"))
    delta = number(step, "the step")
    if delta == 0 or not all(map(math.isfinite, (first, limit, delta))):
        raise InvalidArgumentError(f"a step of {delta} never gets from {first} to {limit}.")
    is_whole = all(type(value) is int for value in (first, limit, delta))
    kind = _dtype(dtype, INT64 if is_whole else float_dtype(start, stop, step))
    limit = first if (limit - first) * delta < 0 else limit
    return constant(beside, "Range", start=first, limit=limit, delta=delta, dtype=kind.name)


@making
def linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Any:
    """num evenly spaced numbers from start to stop, along a new first axis. It has a gradient for both ends."""
    if not any(isinstance(end, Operand | list | tuple | np.ndarray) for end in (start, stop)):
        start = literal(anchor(num, endpoint), start, _holding(start, float_dtype(num)))
    start, stop = inexact(start, stop)
    count, is_closed = integer(num, "num", 0), flag(endpoint, "endpoint")
    steps = positions(start, count, real_dtype(start.dtype)).reshape(count, *[1] * max(start.ndim, stop.ndim))
    found = start + steps * ((stop - start) / max(count - is_closed, 1))
    return select(steps == count - 1, stop, found) if is_closed and count > 1 else found


@making
def array(x: Any, dtype: str | None = None) -> Any:
    """A tensor from nested lists of numbers or tensors."""
    (found,) = tensors(x)
    return +as_dtype(found, _dtype(dtype, found.dtype))
