"""Reads a CSV file as a matrix, or as named columns. It is slow enough to belong on a thread."""

import bisect
import re
from collections import deque
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from tapewire.wire.csv.columns import Levels, is_missing_text, select_columns
from tapewire.wire.csv.comments import is_remark
from tapewire.wire.csv.layout import Layout, find_layout
from tapewire.wire.csv.numbers import (
    DECIMAL_MARKS,
    CellError,
    CellPlace,
    NoNumberError,
    NumberReader,
    holes_among,
    is_missing,
    is_number,
    is_word,
)
from tapewire.wire.csv.sample import CsvOptions, Row
from tapewire.wire.csv.summaries import (
    CLOSING_ROWS,
    ClosingRow,
    Summary,
    first_summary,
    possible_subtotal,
    summary_label,
    sums_up,
)
from tapewire.wire.csv.text import (
    SEPARATORS,
    Block,
    blank_characters,
    blocks_of,
    encoding_of,
    require_room_for_rows,
    split,
)
from tapewire.wire.dtypes import Array, DType
from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError, shown
from tapewire.wire.replies import CsvReport, SkippedLine

LEAVE_OUT_HINT = " To leave that column out, name the others in ?columns=."
_REPORTED_LINES, _REPORTED_LENGTH, _REPORTED_DROPS = 20, 100, 1000
_is_rule = re.compile(r"\s*[-=_*~`]{3,}\s*").fullmatch
_has_a_sentence = re.compile(r": |\w \w+ \w").search


class Table(NamedTuple):
    """The numbers of a file, and what is known of each column that was read."""

    # Runs of rows, which are joined only once it is known whether by row or by column.
    pieces: list[Array]
    report: CsvReport
    # For advice, if no header was found.
    likeliest_header_line: int
    units: list[str | None]
    levels: list[list[str] | None]

    def matrix(self) -> Array:
        return np.concatenate(self.pieces)

    def columns(self) -> list[Array]:
        return [np.concatenate([piece[:, i] for piece in self.pieces]) for i in range(self.pieces[0].shape[1])]


def read_csv(data: memoryview, options: CsvOptions, dtype: DType | None, memory_limit: int) -> Table:
    if options.missing == "nan" and dtype is not None and dtype.kind not in "fc":
        raise InvalidArgumentError(f"?missing=nan needs a float dtype, as {dtype} has no NaN; give ?missing=drop.")
    encoding = encoding_of(data)
    require_room_for_rows(data, encoding, memory_limit)
    layout = find_layout(data, encoding, options)
    mark = options.decimal
    while True:
        numbers = NumberReader(dtype, mark, layout.separator)
        reader = _Reader(layout, options, numbers, memory_limit)
        for block in blocks_of(data, encoding):
            if block.numbers and not reader.read(block):
                break
        reader.check_end()
        if (mark := numbers.mark_to_reread_with()) is None:
            return reader.table(encoding)


class _Subtotal(NamedTuple):
    line: int
    label: str
    cells: list[str]
    rows_above: int


class _Reader:
    """One pass over a file's blocks, which converts its rows and keeps account of every other line."""

    def __init__(self, layout: Layout, options: CsvOptions, numbers: NumberReader, memory_limit: int) -> None:
        self._pieces: list[Array] = []
        self._layout = layout
        self._options = options
        self._numbers = numbers
        self._memory_limit = memory_limit
        self._bytes = self._skipped_count = self._dropped_count = 0
        self._skipped: list[SkippedLine] = []
        self._dropped: list[int] = []
        self._blank = blank_characters(layout.separator)
        self._last_blank_line = 0
        # Why the first note under the table is at fault, should more rows follow it.
        self._note_fault: InvalidArgumentError | None = None
        self._closing_rows: deque[ClosingRow] = deque(maxlen=CLOSING_ROWS)
        self._columns, self._left_out = select_columns(layout, options)
        self._levels = {i: Levels() for i in self._columns if options.text == "codes" and layout.holds_text(i)}
        self._summed = {across: column for across, column in enumerate(self._columns) if column not in self._levels}
        self._label_columns = [i for i in range(layout.width) if layout.holds_text(i)]
        # The first row that is labelled as one.
        self._subtotal: _Subtotal | None = None
        if not self._columns:
            raise InvalidArgumentError("the file has no column of numbers.")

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
        is_plain = '"' not in text and text.isascii() and "#" not in text
        may_be_notes = self._note_fault or (numbers and numbers[0] == self._last_blank_line + 1)
        if is_plain and not may_be_notes and all(map(str.strip, lines, repeat(self._blank))):
            rows = list(map(str.split, lines, repeat(None if separator == " " else separator)))
            if set(map(len, rows)) == {width}:
                return numbers, rows
        kept: list[int] = []
        rows = []
        for number, line in zip(numbers, lines, strict=True):
            cells = split(line, separator)
            is_blank = not line.strip(self._blank)
            if is_blank or is_remark(number, line, cells, separator, width) or self._is_note(number, line):
                self._skip(number, line)
            elif self._note_fault or cells is None or len(cells) < width or "".join(cells[width:]).strip():
                if rows:  # a fault on an earlier line is reported first
                    self._convert(kept, rows)
                raise self._note_fault or self._misshapen(number, line, cells)
            else:
                kept.append(number)
                rows.append(cells[:width])
        return kept, rows

    def _is_note(self, number: int, line: str) -> bool:
        """Prose that a blank line sets apart, such as `Source: ...`, or a rule, is a closing note if no row follows."""
        is_rule = self._layout.width > 1 and bool(_is_rule(line))
        is_set_apart = number == self._last_blank_line + 1
        if number <= self._layout.first_line or not (self._note_fault or is_rule or is_set_apart):
            return False
        row = Row(number, line, self._layout.separator)
        if self._layout.separator == " ":
            could_be_a_row = row.width == self._layout.width and row.has_number
        else:
            could_be_a_row = row.has_number or (row.width > 1 and row.width == self._layout.width)
        if could_be_a_row or not (self._note_fault or is_rule or (is_word(line) and _has_a_sentence(line))):
            return False
        self._note_fault = self._note_fault or InvalidArgumentError(
            f"line {number}: {shown(line)} is text among the rows.{self._hint(number, row.cells)}"
        )
        return True

    def _misshapen(self, number: int, line: str, cells: list[str] | None) -> InvalidArgumentError:
        if cells is None:
            return InvalidArgumentError(f"line {number}: {shown(line)} has a quote out of place.")
        layout, count = self._layout, len(cells)
        hint = self._hint(number, cells)
        if is_number(line) and count > 1:
            hint = " If it is one number, give ?separator=semicolon."
        source = f"the header on line {layout.header_line} has" if layout.names else "the other rows have"
        return InvalidArgumentError(
            f"line {number}: {shown(line)} has {count} cell{'s' * (count != 1)}, but {source} {layout.width}.{hint}"
        )

    def _hint(self, number: int, cells: Sequence[str]) -> str:
        layout = self._layout
        if number == layout.first_line:
            if (header := layout.later_header_line or 0) > number:
                return f" If the table's header is line {header}, give ?header_line={header}."
            below = layout.sample[1].number if len(layout.sample) > 1 else number + 1
            return f" If that line is the header, give ?header_line={number}; to skip it, ?first_line={below}."
        # With ?last_line= no summary is looked for, so the advice must not leave one in.
        if summary := self._closing_summary():
            hint = f" Line {summary.line} seems to sum up the rows; to stop above, give ?last_line={summary.line - 1}."
        else:
            hint = f" If the table ends above it, give ?last_line={number - 1}."
        # A long list of settings may have passed for the table, whose own separator is then another.
        parts = [part for cell in cells for part in re.split(r"[,;\t|]", cell)]
        is_text = sum(map(is_word, parts)) > 1 and not any(map(is_number, [*cells, *parts]))
        if (header := layout.later_header_line or number * is_text) >= number:
            hint += f" If its header is line {header}, give ?header_line={header}."
        return hint

    def _convert(self, numbers: Sequence[int], rows: list[list[str]]) -> None:
        for blank in (left.column - 1 for left in self._left_out if left.reason == "blank"):
            for number, row in zip(numbers, rows, strict=True):
                if row[blank].strip():
                    raise CellError.at(
                        self._place(number, blank), f" has no heading, and is blank above.{self._hint(number, row)}"
                    )
        if self._options.missing == "drop":
            numbers, rows = self._without_holes(numbers, rows)
        if not rows:
            return
        self._subtotal = self._subtotal or self._first_subtotal(numbers, rows)
        columns, count = self._columns, len(self._columns)

        def place(position: int) -> CellPlace:
            return self._place(numbers[position // count], columns[position % count])

        try:
            self._pieces.append(self._numbers.read(self._cells(rows), place).reshape(-1, count))
        except NoNumberError as error:
            down, across = divmod(error.position, count)
            self._convert(numbers[:down], rows[:down])  # the advice depends on them
            raise self._no_number(numbers[down], rows[down], columns[across]) from None
        for number, row in zip(numbers[-CLOSING_ROWS:], rows[-CLOSING_ROWS:], strict=True):
            self._closing_rows.append(ClosingRow(number, row, set_apart=number == self._last_blank_line + 1))
        self._bytes += self._pieces[-1].nbytes
        if self._bytes > self._memory_limit:
            raise ResourceExhaustedError(
                f"by line {numbers[-1]} the numbers are past the memory limit (--memory-limit, or the "
                f"context's memory_limit_bytes), which is {self._memory_limit} bytes."
            )

    def _first_subtotal(self, numbers: Sequence[int], rows: list[list[str]]) -> _Subtotal | None:
        labels = [row[i] for row in rows for i in self._label_columns]
        if (position := possible_subtotal(labels)) is None:
            return None
        down = position // len(self._label_columns)
        return _Subtotal(numbers[down], labels[position].strip(), rows[down], sum(map(len, self._pieces)) + down)

    def _cells(self, rows: list[list[str]]) -> list[str]:
        """Row by row, with codes for text and NaN for holes where the options ask for them."""
        columns, count = self._columns, len(self._columns)
        cells = [row[i] for row in rows for i in columns]
        for across, column in enumerate(columns):
            if column in self._levels:
                cells[across::count] = map(self._levels[column].code, cells[across::count])
        if self._options.missing == "nan" and (holes := holes_among(cells)):
            cells = ["NaN" if cell in holes else cell for cell in cells]
        return cells

    def _without_holes(self, numbers: Sequence[int], rows: list[list[str]]) -> tuple[list[int], list[list[str]]]:
        dropped: set[int] = set()
        for column in set(self._columns):
            cells = [row[column] for row in rows]
            if holes := set(filter(is_missing_text, cells)) if column in self._levels else holes_among(cells):
                dropped.update(number for number, cell in zip(numbers, cells, strict=True) if cell in holes)
        self._dropped += sorted(dropped)[: _REPORTED_DROPS - len(self._dropped)]
        self._dropped_count += len(dropped)
        kept = [row for number, row in zip(numbers, rows, strict=True) if number not in dropped]
        return [number for number in numbers if number not in dropped], kept

    def _no_number(self, number: int, row: list[str], column: int) -> InvalidArgumentError:
        cell, layout = row[column].strip(), self._layout
        place, hint = self._place(number, column), self._hint(number, row)
        if number != layout.first_line and (label := summary_label(row)):
            return InvalidArgumentError(f"line {number} is labelled {shown(label)}, so it may sum up the rows.{hint}")
        if layout.holds_text(column) and column not in self._levels:
            hint = LEAVE_OUT_HINT
        elif is_missing(cell):
            may_be_no_row = (number == layout.first_line and not layout.names) or not any(map(is_number, row))
            return CellError.at(
                place,
                f" is {shown(cell) if cell else 'empty'}, which is a hole. Give ?missing=nan to read holes "
                f"as NaN, or ?missing=drop to leave their rows out.{hint * may_be_no_row}",
            )
        return CellError.at(place, f": {shown(cell)} is not a number.{hint}")

    def check_end(self) -> None:
        if not self._pieces:
            raise InvalidArgumentError(
                "every row has a hole, so ?missing=drop leaves none; give ?missing=nan."
                if self._dropped
                else "the file holds no rows of numbers."
            )
        if self._options.last_line is None:
            self._refuse_summaries()

    def _closing_summary(self) -> Summary | None:
        return first_summary(list(self._closing_rows), self._pieces, self._summed) if self._pieces else None

    def _refuse_summaries(self) -> None:
        summary = self._closing_summary()
        keep = f"?last_line={self._closing_rows[-1].line} to keep every row."
        # Ending the table above its closing summary would leave an earlier subtotal in.
        sub = self._subtotal
        comes_first = sub and (summary is None or sub.line < summary.line)
        if sub and comes_first and sums_up(self._pieces, sub.rows_above, sub.cells, self._summed):
            raise InvalidArgumentError(
                f"line {sub.line} is labelled {shown(sub.label)}, and seems to sum up the rows above. "
                f"Remove the subtotals from the file, or give {keep}"
            )
        if summary:
            sign = f"is labelled {shown(summary.label)}, and" if summary.label else "has no label, but"
            raise InvalidArgumentError(
                f"line {summary.line} {sign} seems to sum up the rows above. Give ?last_line={summary.line - 1} "
                f"to end the table above it, or {keep}"
            )

    def _place(self, number: int, column: int) -> CellPlace:
        name = self._layout.names and self._layout.names[column]
        return CellPlace(column, f"line {number}, column {column + 1}" + (f" ({shown(name)})" if name else ""))

    def _skip(self, number: int, line: str) -> None:
        self._skipped_count += 1
        is_blank = not line.strip(self._blank)
        if is_blank:
            self._last_blank_line = number
        if len(self._skipped) < _REPORTED_LINES:
            if number == self._layout.header_line:
                skipped = SkippedLine(number, "header", line[:_REPORTED_LENGTH])
            elif number == self._layout.units_line:
                skipped = SkippedLine(number, "units", line[:_REPORTED_LENGTH])
            elif not is_blank:
                skipped = SkippedLine(number, "text", line[:_REPORTED_LENGTH])
            else:
                skipped = SkippedLine(number, "blank", "")
            self._skipped.append(skipped)

    def table(self, encoding: str) -> Table:
        names, units = self._layout.names, self._layout.units
        report = CsvReport(
            encoding=encoding,
            separator=next(name for name, sign in SEPARATORS.items() if sign == self._layout.separator),
            decimal=next(name for name, mark in DECIMAL_MARKS.items() if mark == self._numbers.mark),
            header=names and [names[i] for i in self._columns],
            skipped=self._skipped,
            skipped_count=self._skipped_count,
            skipped_columns=self._left_out,
            dropped_lines=self._dropped,
            dropped_count=self._dropped_count,
        )
        levels = [self._levels[i].texts() if i in self._levels else None for i in self._columns]
        return Table(
            self._pieces, report, self._layout.likeliest_header_line, [units.get(i) for i in self._columns], levels
        )
