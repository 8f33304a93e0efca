"""Reads JSON values into arrays, refusing whatever would be truncated, wrapped or guessed."""

import base64
import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import chain
from typing import Any, NoReturn

import numpy as np

from tapewire.wire.commands import Literal, is_id
from tapewire.wire.dtypes import (
    BOOL,
    COMPLEX128,
    DTYPES,
    FLOAT64,
    INT64,
    Array,
    DType,
    Shape,
    checked_shape,
    complex_dtype,
    real_dtype,
)
from tapewire.wire.errors import InvalidArgumentError, located, shown
from tapewire.wire.limits import LIMITS
from tapewire.wire.pauses import RUN_LENGTH, in_runs, paced

EXACT_INTEGERS = 2**53
NON_FINITE = {"nan": math.nan} | {
    sign + word: float(sign + "inf") for sign in ("", "+", "-") for word in ("inf", "infinity")
}
_NULL = 'is not a number; JavaScript, Julia and MATLAB write it for NaN and Inf, so send "NaN" or "Infinity"'


class ElementError(InvalidArgumentError):
    """One element of a literal is refused. It keeps the element's index, for a list that is read a run at a time."""

    _parts: tuple[str, list[int], str]

    @classmethod
    def at(cls, item: str, place: str, index: list[int], why: str) -> "ElementError":
        error = cls(f"{item} at value{place}{''.join(f'[{i}]' for i in index)} {why}.")
        error._parts = item, index, why
        return error

    def moved(self, place: str, first_index: int) -> "ElementError":
        """The same refusal, if the list that was read starts at `first_index` of the list at `place`."""
        item, (first, *rest), why = self._parts
        return self.at(item, place, [first + first_index, *rest], why)


def read_literal(literal: Literal, dtype: DType | None = None) -> Array:
    """The array that a literal spells. `dtype` is for a literal that names none."""
    if literal.dtype is not None:
        dtype = DTYPES[literal.dtype]
    shape = None if literal.shape is None else checked_shape(literal.shape)
    if literal.base64 is not None:
        if literal.value is not None:
            raise InvalidArgumentError("a literal takes 'value' or 'base64', but both came.")
        if literal.imag is not None:
            raise InvalidArgumentError("'imag' goes with 'value'; in 'base64', each element is its two parts in turn.")
        if literal.dtype is None or dtype is None:
            raise InvalidArgumentError("'base64' needs a 'dtype' to say how to read its bytes.")
        return read_bytes(_from_base64(literal.base64), dtype, shape, literal.order)
    if literal.value is None:
        if shape is not None and 0 in shape:  # Go writes an empty slice as null
            return np.empty(shape, dtype or FLOAT64)
        raise InvalidArgumentError(f"a literal needs 'value' or 'base64', but neither came. (null {_NULL}.)")
    array = read_value(literal.value, dtype) if literal.imag is None else _from_parts(literal, dtype)
    if array.ndim > 1 and literal.order == "F":
        raise InvalidArgumentError(
            "'order' applies to flat data with a 'shape', but 'value' is nested; "
            "send vec(A) from Julia, as.vector(A) from R, or A(:) from MATLAB."
        )
    if shape is None or shape == array.shape:
        return array
    if array.size != math.prod(shape) or (array.ndim > 1 and array.size):
        raise InvalidArgumentError(
            f"'shape' {list(shape)} needs {math.prod(shape)} values in a flat list, "
            f"but 'value' has the shape {list(array.shape)}."
        )
    return np.asarray(array.reshape(shape, order=literal.order), order="C")


def _from_parts(literal: Literal, dtype: DType | None) -> Array:
    whole = COMPLEX128 if dtype is None else complex_dtype(dtype)
    parts = None if dtype is None else real_dtype(whole)
    real = read_value(literal.value, parts)
    with located("'imag'"):
        imag = read_value(literal.imag, parts)
    if real.shape != imag.shape:
        raise InvalidArgumentError(
            f"'value' has the shape {list(real.shape)}, but 'imag' has {list(imag.shape)}; they must match."
        )
    array = np.empty(real.shape, whole)
    array.real, array.imag = real, imag  # `real + 1j * imag` would let an infinity in one part spoil the other
    return convert(array, dtype or whole)


def is_complex(literal: Literal) -> bool:
    """Whether it is written with imaginary parts: in `imag`, or as Python's complex numbers."""
    return literal.imag is not None or holds_complex(literal.value)


def holds_complex(value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return isinstance(value, complex | np.complexfloating)
    return not _distinct(type, value) <= {int, float} and any(map(holds_complex, paced(value)))


def is_boolean(value: Any) -> bool:
    """Whether a bare value is made of true and false."""
    while isinstance(value, list) and value:
        value = value[0]
    return type(value) is bool or (type(value) is np.ndarray and value.dtype == BOOL)


def read_bytes(data: bytes | memoryview, dtype: DType, shape: Shape | None, order: Any = "C") -> Array:
    """Little-endian data as an array, without a copy where the layout allows."""
    if shape is None:
        shape = (len(data) // dtype.itemsize,)
    needed = math.prod(shape) * dtype.itemsize
    if len(data) != needed:
        raise InvalidArgumentError(f"{dtype} data of shape {list(shape)} takes {needed} bytes, but {len(data)} came.")
    flat = np.frombuffer(data, dtype.newbyteorder("<"))
    if dtype == BOOL and flat.view(np.uint8).max(initial=0) > 1:
        raise InvalidArgumentError("bool data holds a byte that is neither 0 nor 1.")
    return np.asarray(flat.reshape(shape, order=order), dtype, order="C")


def read_value(value: Any, dtype: DType | None = None) -> Array:
    """A bare number, boolean or nested list as an array."""
    if type(value) is np.ndarray:  # a long list, which was read as it arrived
        return convert(value, dtype or value.dtype)
    flat, shape = _flatten(value)
    kinds = _distinct(type, flat)
    if kinds == {bool}:
        return _array(flat, dtype or BOOL).reshape(shape)
    if kinds == {bool, type(None)}:  # as R writes NA among logicals
        _refuse(None, flat.index(None), shape, "is a missing value among booleans")
    if not kinds <= {int, float}:
        flat = [_number(item, position, shape) for position, item in enumerate(paced(flat))]
        kinds = _distinct(type, flat)
    if complex in kinds:  # only Python code writes these
        array = _array(flat, COMPLEX128)
    elif int in kinds and dtype is not None and dtype.kind == "i":
        array = _integers(flat, shape, dtype, mixed=kinds != {int})
    else:
        array = _floats(flat, shape, exact=dtype is None and int in kinds)
    return array.reshape(shape) if dtype is None else convert(array.reshape(shape), dtype)


def convert(array: Array, dtype: DType, refusal: Callable[[int, str], Exception] | None = None) -> Array:
    """`array` in another dtype. Floats may round; anything else that would change is refused.

    `refusal` makes the error from a flat position and a reason, for data that did not come as nested lists.
    """
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        drops_imag = array.dtype.kind == "c" and dtype.kind != "c"
        kept = array.real if drops_imag else array
        result = kept.astype(dtype)
        if dtype.kind in "fc":
            lost = np.isinf(result) & np.isfinite(kept)
        else:
            lost = result != kept
            if kept.dtype.kind == "f":  # 2.0**63 compares equal to the int64 that it saturates to
                lost |= kept >= np.float64(2.0**63)
        if drops_imag:
            lost |= array.imag != 0
    if lost.any():
        position = int(np.argmax(lost))
        item = array.flat[position].item()
        why = f"has an imaginary part, which {dtype} cannot hold" if drops_imag and item.imag else does_not_fit(dtype)
        if refusal is not None:
            raise refusal(position, why)
        _refuse(item, position, array.shape, why)
    return result


def does_not_fit(dtype: DType) -> str:
    if dtype.kind in "fc":
        return f"is beyond {dtype}, whose largest value is {np.finfo(dtype).max}"
    if dtype == BOOL:
        return "is not a bool, which is true, false, 1 or 0"
    return f"does not fit {dtype}, which holds whole numbers from {np.iinfo(dtype).min} to {np.iinfo(dtype).max}"


def is_a_float(integer: int) -> bool:
    """Whether it is some float64's exact value or shortest spelling, as JavaScript and Go write large floats."""
    return integer == float(integer) or integer == Decimal(repr(float(integer)))


def _from_base64(text: str) -> bytes:
    try:
        # R and MIME encoders break their output into lines.
        return base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError as error:
        raise InvalidArgumentError(f"'base64' is not valid base64: {error}.") from None


def _flatten(value: Any) -> tuple[list[Any], Shape]:
    flat: list[Any] = [value]
    shape: Shape = ()
    while flat and type(flat[0]) in (list, tuple, dict):
        if type(flat[0]) is dict:
            flat = list(map(_as_list, flat))
            if type(flat[0]) is dict:
                break
        size = len(flat[0])
        if not _distinct(type, flat) <= {list, tuple} or _distinct(len, flat) != {size}:
            rows = enumerate(paced(flat))
            position = next(i for i, r in rows if type(r) not in (list, tuple) or len(r) != size)
            _refuse(flat[position], position, shape, f"makes the lists ragged: the first has {size} entries")
        if len(shape) == LIMITS.rank:
            raise InvalidArgumentError(f"the value's lists nest past --max-rank, which is {LIMITS.rank}.")
        flat = flat[0] if len(flat) == 1 else list(chain.from_iterable(paced(flat)))
        shape += (size,)
    return flat, shape


def _distinct(key: Callable[[Any], Any], items: Sequence[Any]) -> set[Any]:
    return set(map(key, items if len(items) <= RUN_LENGTH else paced(items)))


def _array(items: list[Any], dtype: DType) -> Array:
    if len(items) <= RUN_LENGTH:
        return np.array(items, dtype)
    return np.concatenate([np.array(run, dtype) for run in in_runs(items)])


def _as_list(item: Any) -> Any:
    """JavaScript writes a typed array as an object whose keys count from 0. `{}` is also R's NULL."""
    if type(item) is dict and item and all(str(i) in item for i in range(len(item))):
        return [item[str(i)] for i in range(len(item))]
    return item


def _number(item: Any, position: int, shape: Shape) -> int | float | complex:
    if isinstance(item, bool):
        _refuse(item, position, shape, "is a boolean among numbers")
    if isinstance(item, np.number):  # in a list that Python code made
        item = item.item()
    if isinstance(item, int | float | complex):
        return item
    if isinstance(item, str) and item.lower() in NON_FINITE:
        return NON_FINITE[item.lower()]
    if isinstance(item, list | tuple):
        _refuse(item, position, shape, "makes the lists ragged: a number was expected")
    _refuse(item, position, shape, _why_no_number(item, shape))


def _why_no_number(item: Any, shape: Shape) -> str:
    if item is None:
        return _NULL
    if item == "NA":
        return 'is a missing value; drop it, or send "NaN"'
    if isinstance(item, dict):
        return "is an object, where a number or a list was expected; send a data frame or a Buffer as plain lists"
    if isinstance(item, str) and re.fullmatch(r"\s*[+-]?[\d.,]+(?:[eE][+-]?\d+)?\s*", item):
        return "is text; send the number without quotes"
    if isinstance(item, str) and not shape and len(item) % 4 == 0 and re.fullmatch(r"[A-Za-z0-9+/]+=*", item):
        return "is not a number; if it is base64, as Go writes []uint8, send it as 'base64' with a 'dtype'"
    if isinstance(item, str) and shape == (1,) and is_id(item):
        return "is not a number; if it is an id, send it outside a list, as unbox() does in R"
    return 'is not a number (non-finite ones are "NaN", "Infinity" and "-Infinity")'


def _integers(flat: list[Any], shape: Shape, dtype: DType, mixed: bool) -> Array:
    """Whole numbers that never pass through float64, which would round those beyond 2^53."""
    if mixed or not -(2**63) <= min(flat) <= max(flat) < 2**63:
        for position, item in enumerate(paced(flat)):
            if not -(2**63) <= item < 2**63 or item != int(item):
                _refuse(item, position, shape, does_not_fit(dtype))
    return _array(flat, INT64)


def _floats(flat: list[Any], shape: Shape, exact: bool) -> Array:
    try:
        array = _array(flat, FLOAT64)
    except OverflowError:
        position = next(i for i, item in enumerate(flat) if type(item) is int and item.bit_length() > 1023)
        _refuse(flat[position], position, shape, does_not_fit(FLOAT64))
    if exact:
        for position in np.flatnonzero(np.abs(array) >= EXACT_INTEGERS).tolist():
            item = flat[position]
            if type(item) is int and not is_a_float(item):
                _refuse(item, position, shape, 'is beyond 2^53, where float64 rounds; give "dtype": "int64"')
    return array


def _refuse(item: Any, position: int, shape: Shape, why: str) -> NoReturn:
    raise ElementError.at(shown(item), "", list(map(int, np.unravel_index(position, shape))) if shape else [], why)
