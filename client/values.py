"""Python's values, as arrays and as JSON."""

import math
from concurrent.futures import ThreadPoolExecutor
from types import NoneType
from typing import Any

import numpy as np

from tapewire.wire.dtypes import COMPLEX128, DTYPES, FLOAT64, INT64, Array, checked_shape, dtype_named
from tapewire.wire.errors import InvalidArgumentError
from tapewire.wire.json.literals import convert, holds_complex, read_value
from tapewire.wire.leases import LEASED_BYTES

_PLAIN = frozenset([int, bool, str, float, NoneType])


def as_array(value: Any, dtype: Any, copy: bool = True) -> Array:
    """Python numbers and lists are float64 or complex128, as on the wire; arrays keep their dtype."""
    wanted = None if dtype is None else dtype_named(dtype if isinstance(dtype, str) else np.dtype(dtype).name)
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, int | float | complex | str | list | tuple | None) and not isinstance(first, np.generic):
        return read_value(value, wanted)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InvalidArgumentError("the array has masked entries; fill them first.")
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise InvalidArgumentError(f"the data is {array.dtype}, but a tensor is one of {', '.join(DTYPES)}.")
    checked_shape(array.shape)
    fallback = {"u": INT64, "c": COMPLEX128}.get(array.dtype.kind, FLOAT64)
    result = convert(array, wanted or DTYPES.get(array.dtype.name, fallback))
    if not (copy and result is array):
        return np.asarray(result, order="C")
    return _snapshot(array)


def _snapshot(array: Array) -> Array:
    """One core copies at about half the speed that memory allows, so a large array gets two."""
    if array.nbytes < LEASED_BYTES or not array.flags.c_contiguous:
        return array.copy()
    copy = np.empty_like(array)
    source, target, half = array.reshape(-1), copy.reshape(-1), array.size // 2
    with ThreadPoolExecutor(1) as helper:
        first = helper.submit(np.copyto, target[:half], source[:half])
        target[half:] = source[half:]
        first.result()
    return copy


def plain(value: Any) -> Any:
    """Attributes and lists as JSON has them, and safe from later changes by the caller."""
    if type(value) in _PLAIN:
        return value
    if type(value) is tuple and _PLAIN.issuperset(map(type, value)):  # a shape, or a slice's bounds
        return list(value)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return [plain(item) for item in value] if isinstance(value, list | tuple | range) else value


def json_literal(value: Any, nested: bool = False) -> Any:
    """JSON has no NaN, and in an input's place a string would be an id. Nor has it complex numbers."""
    if not nested and holds_complex(value):
        value = {"value": value}
    if isinstance(value, dict):
        if holds_complex(value.get("value")):
            array = read_value(value["value"])
            value = {**value, "value": array.real.tolist(), "imag": array.imag.tolist()}
        return value | {part: json_literal(value[part], True) for part in ("value", "imag") if part in value}
    if isinstance(value, list | tuple):
        return [json_literal(item, True) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value) if nested else {"value": str(value)}
    return value
