"""Reads CSV cells as numbers. Whether 1,234 is about one or about a thousand is settled by the whole file."""

import contextlib
import math
import re
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

import msgspec
import numpy as np

from tapewire.wire.dtypes import FLOAT64, INT64, Array, DType
from tapewire.wire.errors import InvalidArgumentError, shown
from tapewire.wire.json.literals import EXACT_INTEGERS, NON_FINITE, convert, does_not_fit, is_a_float

DECIMAL_MARKS = {"point": ".", "comma": ","}

_MARK_NAMES = {mark: name for name, mark in DECIMAL_MARKS.items()}
_OTHER_MARK = {".": ",", ",": "."}
_WORDS = NON_FINITE | {"-nan": math.nan, "true": 1, "false": 0}
_MISSING = {"na", "n/a", "n.a.", "null", "none", "nil", "missing", "nd", "n.d.", "error", "err"}
_MISSING |= {".", "..", "...", "?", "-", "--", "---", "\u2013", "\u2014", "<na>", "\\n"}
_SPREADSHEET_ERROR = re.compile(r"#(?:N/[AV]|NV|[A-Z/0]+[!?])(?![^,;\t| ])|##+[,;\t|]")
# Not Unicode's own normal form, which would make 102 of ten squared.
_TO_ASCII = str.maketrans(
    {chr(0xFEE0 + ord(plain)): plain for plain in "0123456789+-.,"}
    | {"\u2212": "-", "\u2013": "-", "\xa0": " ", "\u2009": " ", "\u202f": " ", "\u2019": "'", "\u221e": "inf"}
)
_PLAIN = re.compile(r"[+-]?(?:\d+(?:\.\d*|,\d+)?|[.,]\d+)(?:[eE][+-]?\d+|[dD][+-]\d+)?", re.ASCII).fullmatch
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,' ])\d{3}(?:\1\d{3})*(?:(?!\1)([.,])\d+)?", re.ASCII).fullmatch
_TO_PYTHON = str.maketrans(",dD", ".ee")
_starts_with_letter = re.compile(r"[\W_]*[^\W\d_]").match
_has_negative_zero = re.compile(r"-0(?![.\d])").search
_FLOATS, _INTEGERS = msgspec.json.Decoder(list[float]), msgspec.json.Decoder(list[int])


def _tidied(cell: str) -> str:
    return cell.strip() if cell.isascii() else cell.strip().translate(_TO_ASCII)


def is_number(cell: str) -> bool:
    text = _tidied(cell)
    return bool(_PLAIN(text) or _GROUPED(text) or text.lower() in _WORDS)


def has_digits(cell: str) -> bool:
    """Whether it is a number that could not be a heading as well, as `INF`, `NaN` and `True` can."""
    return is_number(cell) and _tidied(cell).lower() not in _WORDS


def is_missing(cell: str) -> bool:
    text = cell.strip()
    return not text or text.lower() in _MISSING or starts_with_error(text)


def holes_among(cells: list[str]) -> set[str]:
    """No hole ends in a digit, which spares most cells a closer look."""
    return {cell for cell in cells if not cell[-1:].isdigit() and is_missing(cell)}


def starts_with_error(text: str) -> bool:
    return bool(_SPREADSHEET_ERROR.match(text))


def is_word(cell: str) -> bool:
    """Something that could be a name, unlike a number, a spoilt number such as `1.5kg`, or `NA`."""
    return bool(_starts_with_letter(cell)) and not is_missing(cell) and not is_number(cell)


class CellPlace(NamedTuple):
    # Counted from 0.
    column: int
    text: str


class CellError(InvalidArgumentError):
    """A fault of one cell. Its message starts with the cell's place."""

    column: int | None = None

    @classmethod
    def at(cls, place: CellPlace, fault: str) -> "CellError":
        error = cls(place.text + fault)
        error.column = place.column
        return error


class NoNumberError(Exception):
    """The reader of the rows explains it: the cell may be a hole, or belong to a header or a column of text."""

    def __init__(self, position: int) -> None:
        super().__init__(position)
        self.position = position


class NumberReader:
    """Converts the cells of one pass over a file, and learns from them which mark is the decimal one.

    `read_csv` gives it a block's cells at a time, and asks at the end whether the file must be read again.
    """

    def __init__(self, dtype: DType | None, given_mark: str | None, separator: str) -> None:
        self._dtype = dtype
        self._whole = dtype is not None and dtype.kind not in "fc"
        self._given = given_mark
        self._separator = separator
        # The decimal mark of a file that gives no sign of another.
        self._usual = "," if separator == ";" else "."
        # For each mark, the first cell in which it must be the decimal mark, and the first in which it may be.
        self._proof: dict[str, str] = {}
        self._doubt: dict[str, tuple[CellPlace, str]] = {}
        self._groups_thousands = False

    @property
    def mark(self) -> str:
        return self._given or next(iter(self._proof), self._usual)

    def read(self, cells: list[str], place: Callable[[int], CellPlace]) -> Array:
        """`place` names a cell by its position, for messages."""
        self._place = place
        array = self._read_at_once(cells)
        if array is None:
            array = np.array([self._value(cell, i) for i, cell in enumerate(cells)], INT64 if self._whole else FLOAT64)
        elif not self._whole:
            for i in np.flatnonzero(np.abs(array) >= EXACT_INTEGERS).tolist():
                array[i] = self._value(cells[i], i)
        return convert(array, self._dtype or FLOAT64, lambda i, why: self._refusal(cells[i], i, why))

    def mark_to_reread_with(self) -> str | None:
        """Called at the end. Doubtful marks were read as decimal marks; this says if they split thousands."""
        for mark, (place, text) in self._doubt.items():
            if mark == self.mark:
                continue
            if self._groups_thousands:
                return self.mark
            raise CellError.at(
                place,
                f": {shown(text)} is ambiguous: its {_MARK_NAMES[mark]} may mark decimals or thousands. "
                "Give ?decimal=point or ?decimal=comma.",
            )
        return None

    def _is_settled(self, mark: str) -> bool:
        """Whether more cells with this mark could teach nothing."""
        return mark == self._given or mark in self._proof or (mark == self._usual and mark in self._doubt)

    def _read_at_once(self, cells: list[str]) -> Array | None:
        """None unless every cell is a plain number. msgspec parses them several times faster than `float`."""
        text = "\n".join(cells)
        if not text.isascii() or text.replace("NaN", "").encode().translate(None, b"0123456789+-eE.,\n \t"):
            return None
        if any(mark in text and not self._is_settled(mark) for mark in ".,"):
            return None
        text = text.replace(",", ".")
        values: list[float] | list[int] = []
        with contextlib.suppress(ValueError):
            if self._whole or not _has_negative_zero(text):
                values = (_INTEGERS if self._whole else _FLOATS).decode("[" + text.replace("\n", ",") + "]")
        with contextlib.suppress(ValueError, OverflowError):
            if not values and not self._whole:  # JSON has no `.5`, `+1`, `007` or `NaN`
                values = list(map(float, text.split("\n")))
            if len(values) == len(cells):
                return np.array(values, INT64 if self._whole else FLOAT64)
        return None

    def _value(self, cell: str, position: int) -> int | float:
        text = _tidied(cell)
        word = _WORDS.get(text.lower())
        if word is not None:
            if self._whole and type(word) is not int:
                raise self._refusal(cell, position, does_not_fit(self._dtype or INT64))
            return word
        text = self._in_python_spelling(text, cell, position)
        if self._whole:
            with contextlib.suppress(InvalidOperation):
                if -(2**63) <= (exact := Decimal(text)) < 2**63 and exact == exact.to_integral_value():
                    return int(exact)
            raise self._refusal(cell, position, does_not_fit(self._dtype or INT64))
        value = float(text)
        if math.isinf(value):
            raise self._refusal(cell, position, does_not_fit(FLOAT64))
        is_large_integer = abs(value) >= EXACT_INTEGERS and text.lstrip("+-").isdecimal()
        if self._dtype is None and is_large_integer and not is_a_float(int(Decimal(text))):
            raise self._refusal(cell, position, "is beyond 2^53, where float64 rounds; give ?dtype=int64 or float64")
        return value

    def _in_python_spelling(self, text: str, cell: str, position: int) -> str:
        plain, grouped = _PLAIN(text), _GROUPED(text)
        if self._separator == "," and " " in cell.strip():  # as in `1,5 200,5`, which is split by spaces
            grouped = None
        if grouped and plain and self._given is None:
            if grouped[1] not in self._doubt:
                self._doubt[grouped[1]] = self._place(position), text
        elif grouped and not (plain and self._given == grouped[1]):
            self._groups_thousands |= grouped[1] in _OTHER_MARK
            if mark := grouped[2] or _OTHER_MARK.get(grouped[1]):
                self._prove(mark, cell, position)
            text = text.replace(grouped[1], "")
        elif not plain:
            raise NoNumberError(position)
        elif "." in text or "," in text:
            self._prove("." if "." in text else ",", cell, position)
        return text.translate(_TO_PYTHON)

    def _prove(self, mark: str, cell: str, position: int) -> None:
        if mark in self._proof:
            return
        other, needs = _OTHER_MARK[mark], f"needs a decimal {_MARK_NAMES[mark]}, but"
        if self._given == other:
            raise self._refusal(cell, position, f"{needs} the file is read with a decimal {_MARK_NAMES[other]}")
        if other in self._proof:
            raise self._refusal(cell, position, f"{needs} {self._proof[other]} needs a {_MARK_NAMES[other]}")
        self._proof[mark] = f"{shown(cell.strip())} at {self._place(position).text}"

    def _refusal(self, cell: str, position: int, why: str) -> InvalidArgumentError:
        return CellError.at(self._place(position), f": {shown(cell.strip())} {why}.")
