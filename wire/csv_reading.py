"""Reads a CSV file as a matrix, or as named columns. It is slow enough to belong on a thread."""

import bisect
import keyword
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from tapewire.wire.csv_layout import Layout, find_layout
from tapewire.wire.csv_numbers import DECIMAL_MARKS, NoNumberError, NumberReader, is_missing, is_number
from tapewire.wire.csv_sample import CsvOptions, is_comment
from tapewire.wire.csv_text import SEPARATORS, Block, blank_characters, blocks_of, encoding_of, split
from tapewire.wire.dtypes import Array, DType
from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError, shown, suggestion
from tapewire.wire.replies import CsvReport, SkippedColumn, SkippedLine

_REPORTED_LINES, _REPORTED_LENGTH = 20, 100
_is_total = re.compile(r"\W*(?:(?:grand |sub)?totale?s?|sum|summe|gesamt|mean|average)\W*", re.IGNORECASE).fullmatch


class Table(NamedTuple):
    # Runs of rows, which are joined only once it is known whether by row or by column.
    pieces: list[Array]
    report: CsvReport

    def matrix(self) -> Array:
        return np.concatenate(self.pieces)

    def columns(self) -> list[Array]:
        return [np.concatenate([piece[:, i] for piece in self.pieces]) for i in range(self.pieces[0].shape[1])]


def read_csv(
    data: memoryview, options: CsvOptions, dtype: DType | None, memory_limit: int, drop_text: bool = False
) -> Table:
    """`drop_text` leaves out columns of text, which is safe only if the others are then known by name."""
    encoding = encoding_of(data)
    layout = find_layout(blocks_of(data, encoding), options)
    mark = options.decimal
    while True:
        numbers = NumberReader(dtype, mark, layout.separator)
        reader = _Reader(layout, options, numbers, memory_limit, drop_text)
        for block in blocks_of(data, encoding):
            if block.numbers and not reader.read(block):
                break
        reader.check_last_row()
        if (mark := numbers.mark_to_reread_with()) is None:
            return Table(reader.pieces, reader.report(encoding))


def formula_names(headings: Sequence[str], reserved: Collection[str]) -> list[str]:
    """An id that a formula can use for each heading: `Größe (cm)` becomes `Grosse_cm`."""
    names = []
    for heading in headings:
        letters = unicodedata.normalize("NFKD", heading.replace("ß", "ss"))
        name = "".join(letter for letter in letters if not unicodedata.combining(letter))
        if not (name.isascii() and name.isidentifier()):
            name = re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")
        if not name:
            raise InvalidArgumentError(f"the heading {shown(heading)} cannot be an id; name the columns with ?ids=.")
        names.append(("_" * name[0].isdigit() + name + "_" * (name in reserved or keyword.iskeyword(name)))[:128])
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise InvalidArgumentError(f"{count} columns would get the id {name!r}; name the columns with ?ids=.")
    return names


class _Reader:
    def __init__(
        self, layout: Layout, options: CsvOptions, numbers: NumberReader, memory_limit: int, drop_text: bool
    ) -> None:
        self.pieces: list[Array] = []
        self._layout = layout
        self._options = options
        self._numbers = numbers
        self._memory_limit = memory_limit
        self._bytes = self._skipped_count = 0
        self._skipped: list[SkippedLine] = []
        self._blank = blank_characters(layout.separator)
        self._last_row: tuple[int, list[str]] = (0, [])
        self._left_out: list[SkippedColumn] = []
        self._columns = self._usable_columns(drop_text) if options.columns is None else self._named_columns()
        if not self._columns:
            raise InvalidArgumentError("the file has no column of numbers.")

    def _usable_columns(self, drop_text: bool) -> list[int]:
        layout, columns = self._layout, []
        for i in range(layout.width):
            name = layout.names[i] if layout.names else ""
            if i == 0 and layout.row_names:
                self._left_out.append(SkippedColumn(1, "row_names", name))
            elif layout.names and not name and not any(row.cell(i) for row in layout.sample):
                self._left_out.append(SkippedColumn(i + 1, "blank", name))
            elif drop_text and self._holds_text(i):
                self._left_out.append(SkippedColumn(i + 1, "text", name))
            else:
                columns.append(i)
        return columns

    def _holds_text(self, column: int) -> bool:
        rows = self._layout.sample
        return not any(is_number(r.cell(column)) for r in rows) and not all(is_missing(r.cell(column)) for r in rows)

    def _named_columns(self) -> list[int]:
        names, width, columns = self._layout.names or [], self._layout.width, []
        for wanted in self._options.columns or ():
            if isinstance(wanted, int):
                columns.append(wanted)
            elif names.count(wanted) > 1:
                raise InvalidArgumentError(f"several columns are called {shown(wanted)}; give its position instead.")
            elif wanted in names:
                columns.append(names.index(wanted))
            elif re.fullmatch("[1-9][0-9]{0,8}", wanted) and int(wanted) <= width:
                columns.append(int(wanted) - 1)
            else:
                raise InvalidArgumentError(f"none of the {width} columns is {shown(wanted)}{suggestion(wanted, names)}")
        return columns

    def read(self, block: Block) -> bool:
        """Says whether later lines are wanted."""
        layout, last = self._layout, self._options.last_line
        start = bisect.bisect_left(block.numbers, layout.first_line)
        end = len(block.lines) if last is None else bisect.bisect_right(block.numbers, last)
        for number, line in zip(block.numbers[:start], block.lines[:start], strict=True):
            self._skip(number, line)
        numbers, rows = self._rows(block.numbers[start:end], block.lines[start:end])
        if rows:
            self._convert(numbers, rows)
        return end == len(block.lines)

    def _rows(self, numbers: Sequence[int], lines: list[str]) -> tuple[Sequence[int], list[list[str]]]:
        separator, width = self._layout.separator, self._layout.width
        text = "".join(lines)
        if '"' not in text and text.isascii() and "#" not in text and all(map(str.strip, lines, repeat(self._blank))):
            rows = list(map(str.split, lines, repeat(None if separator == " " else separator)))
            if set(map(len, rows)) == {width}:
                return numbers, rows
        kept: list[int] = []
        rows = []
        for number, line in zip(numbers, lines, strict=True):
            cells = split(line, separator)
            if not line.strip(self._blank) or self._is_remark(line, cells):
                self._skip(number, line)
            elif cells is None:
                raise InvalidArgumentError(f"line {number}: {shown(line)} has a quote out of place.")
            elif len(cells) < width or "".join(cells[width:]).strip():
                if rows:  # a fault on an earlier line is reported first
                    self._convert(kept, rows)
                raise self._ragged(number, line, len(cells))
            else:
                kept.append(number)
                rows.append(cells[:width])
        return kept, rows

    def _is_remark(self, line: str, cells: list[str] | None) -> bool:
        """Among the rows, a line that starts with # is a comment only if it could be nothing else."""
        if not is_comment(line.strip(), self._layout.separator):
            return False
        return cells is None or (line.lstrip().startswith("# ") and not any(map(is_number, cells)))

    def _ragged(self, number: int, line: str, count: int) -> InvalidArgumentError:
        layout = self._layout
        hint = self._hint(number)
        if is_number(line) and count > 1:
            hint = " If it is one number, give ?separator=semicolon."
        source = f"the header on line {layout.header_line} has" if layout.names else "the other rows have"
        return InvalidArgumentError(
            f"line {number}: {shown(line)} has {count} cell{'s' * (count != 1)}, but {source} {layout.width}.{hint}"
        )

    def _hint(self, number: int) -> str:
        if number != self._layout.first_line:
            return f" If the table ends above it, give ?last_line={number - 1}."
        return f" If that line is the header, give ?header_line={number}; to skip it, ?first_line={number + 1}."

    def _convert(self, numbers: Sequence[int], rows: list[list[str]]) -> None:
        columns, count = self._columns, len(self._columns)

        def place(position: int) -> str:
            return self._place(numbers[position // count], columns[position % count])

        for blank in (left.column - 1 for left in self._left_out if left.reason == "blank"):
            for number, row in zip(numbers, rows, strict=True):
                if row[blank].strip():
                    raise InvalidArgumentError(f"{self._place(number, blank)} has no heading, and is blank above.")
        if columns == list(range(self._layout.width)):
            cells = list(chain.from_iterable(rows))
        else:
            cells = [row[i] for row in rows for i in columns]
        try:
            self.pieces.append(self._numbers.read(cells, place).reshape(-1, count))
        except NoNumberError as error:
            down, across = divmod(error.position, count)
            raise self._no_number(cells[error.position].strip(), numbers[down], columns[across]) from None
        self._last_row = numbers[-1], rows[-1]
        self._bytes += self.pieces[-1].nbytes
        if self._bytes > self._memory_limit:
            raise ResourceExhaustedError(
                f"by line {numbers[-1]} the numbers are past the memory limit, which is {self._memory_limit} bytes."
            )

    def _no_number(self, cell: str, number: int, column: int) -> InvalidArgumentError:
        place, hint = self._place(number, column), self._hint(number)
        if is_missing(cell):
            could_be_header = number == self._layout.first_line and not self._layout.names
            return InvalidArgumentError(
                f"{place} is {shown(cell) if cell else 'empty'}, which is a hole. "
                f"Fill it, write NaN, or leave the row out.{hint * could_be_header}"
            )
        if self._holds_text(column):
            hint = " To leave that column out, name the others in ?columns=."
        return InvalidArgumentError(f"{place}: {shown(cell)} is not a number.{hint}")

    def check_last_row(self) -> None:
        """A spreadsheet's total would pass for data if its label is in a column that is left out."""
        number, cells = self._last_row
        if not self.pieces:
            raise InvalidArgumentError("the file holds no rows of numbers.")
        if self._options.last_line is None and (label := next(filter(_is_total, cells), None)):
            raise InvalidArgumentError(
                f"line {number} is labelled {shown(label)}, so it may sum up the rows above. "
                f"Give ?last_line={number - 1} to leave it out, or ?last_line={number} to keep it."
            )

    def _place(self, number: int, column: int) -> str:
        name = self._layout.names and self._layout.names[column]
        return f"line {number}, column {column + 1}" + (f" ({shown(name)})" if name else "")

    def _skip(self, number: int, line: str) -> None:
        self._skipped_count += 1
        if len(self._skipped) < _REPORTED_LINES:
            if number == self._layout.header_line:
                skipped = SkippedLine(number, "header", line[:_REPORTED_LENGTH])
            elif line.strip(self._blank):
                skipped = SkippedLine(number, "text", line[:_REPORTED_LENGTH])
            else:
                skipped = SkippedLine(number, "blank", "")
            self._skipped.append(skipped)

    def report(self, encoding: str) -> CsvReport:
        names = self._layout.names
        return CsvReport(
            encoding=encoding,
            separator=next(name for name, sign in SEPARATORS.items() if sign == self._layout.separator),
            decimal=next(name for name, mark in DECIMAL_MARKS.items() if mark == self._numbers.mark),
            header=names and [names[i] for i in self._columns],
            skipped=self._skipped,
            skipped_count=self._skipped_count,
            skipped_columns=self._left_out,
        )
