"""Works out from a file's first lines where its header and its numbers are.

A wrong guess must end in a refusal, so a line that could be a spoilt row of numbers is taken for one.
"""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tapewire.wire.csv_numbers import is_number, is_word
from tapewire.wire.csv_sample import CsvOptions, Row, first_lines, likeliest_separator
from tapewire.wire.csv_text import Block, blank_characters
from tapewire.wire.errors import InvalidArgumentError, shown

_WEIGHED_CELLS = 64


@dataclass(frozen=True)
class Layout:
    separator: str
    width: int
    first_line: int
    header_line: int | None
    # One for each column, if there is a header.
    names: list[str] | None
    row_names: bool
    # The first rows of numbers.
    sample: list[Row]


def find_layout(blocks: Iterable[Block], options: CsvOptions) -> Layout:
    start = options.first_line or (None if options.header_line is None else options.header_line + 1)
    above, lines, declared = first_lines(blocks, start or 1, options)
    separator = options.separator or declared or likeliest_separator(lines)
    before, rows = (
        [Row(number, line, separator) for number, line in part if line.strip(blank_characters(separator))]
        for part in (above, lines)
    )
    numeric = [row for row in rows if row.has_number and not row.is_comment]
    if not numeric:
        if not rows:
            raise InvalidArgumentError("the file holds no rows of numbers.")
        raise InvalidArgumentError(
            f"lines {rows[0].number} to {rows[-1].number} hold no numbers; the last is {shown(rows[-1].line)}."
        )
    table = _Table(separator, numeric)
    if start is None:
        before, rows = table.split_off_preamble(rows)
    header: Row | None
    if options.header_line:
        header = next((row for row in before if row.number == options.header_line), None)
        if header is None:
            raise InvalidArgumentError(f"?header_line={options.header_line} is blank, or not above the numbers.")
    else:
        header = None if options.header_line == 0 else table.header_among(before, rows[0])
    sample = [row for row in rows if not row.is_comment]
    if header is None and options.header_line is None:
        header = table.short_header(before, sample, options)
    if header is None and not (options.separator or declared):
        _refuse_if_one_column(table, before, sample)
    names = None if header is None else _names(header, table.width, options)
    row_names = options.row_names
    if row_names is None:
        row_names = header is not None and names is not None and not names[0] and _has_row_names(header, sample)
    width = table.width if names is None else len(names)
    return Layout(separator, width, sample[0].number, header.number if header else None, names, row_names, sample)


class _Table:
    def __init__(self, separator: str, numeric: Sequence[Row]) -> None:
        self.separator = separator
        weights: Counter[int] = Counter()
        for row in numeric:
            weights[row.width] += max(1, sum(map(is_number, row.cells[:_WEIGHED_CELLS])))
        self.width = max(weights, key=lambda width: (weights[width], width))
        self._typical = [row for row in numeric if row.width == self.width]
        self._labelled = all(row.starts_with_word for row in self._typical[len(self._typical) // 2 :])

    @functools.cached_property
    def _numeric_columns(self) -> list[int]:
        return [i for i in range(self.width) if any(is_number(row.cells[i]) for row in self._typical)]

    def split_off_preamble(self, rows: list[Row]) -> tuple[list[Row], list[Row]]:
        first = next((i for i, row in enumerate(rows) if self._is_surely_data(row)), rows.index(self._typical[0]))
        headers = [i for i in self._headers(rows[: first + 1]) if not rows[i].is_comment]
        for i in range(headers[-1] + 1 if headers else 0, first):
            row = rows[i]
            if not row.is_comment and (headers or self._could_be_data(row)) and not row.is_units:
                return rows[:i], rows[i:]
        return rows[:first], rows[first:]

    def _is_surely_data(self, row: Row) -> bool:
        if row.is_comment or row.is_text or not row.cells:
            return False
        if row.starts_with_word:
            return self._labelled and row.width >= self.width
        return row.has_number or row.width >= self.width or not any(map(str.isdigit, row.line))

    def _could_be_data(self, row: Row) -> bool:
        width = row.width or row.padded_width
        return width == self.width or (self._labelled and row.has_number and width > 1)

    def _headers(self, rows: Sequence[Row]) -> list[int]:
        """Which of these could be the header. The last is the first row of numbers."""
        found: list[int] = []
        for i, (row, below) in enumerate(itertools.pairwise(rows)):
            if self._could_head(row, below) and not (found and self._continues(rows[found[-1]], row)):
                found.append(i)
        return found

    def _continues(self, header: Row, row: Row) -> bool:
        """Whether `row` is right under what is more like a header than a title, and so may be a spoilt row."""
        if header.is_comment or not row.follows(header) or header.width != row.width or not all(header.cells[1:]):
            return False
        return self.separator != " " and (self.width > 1 or " " not in header.line)

    def _could_head(self, row: Row, below: Row) -> bool:
        if not row.is_text or row.is_units or not any(_is_heading(row.cell(i)) for i in self._numeric_columns):
            return False
        if row.width <= self.width or self.separator == " " or row.is_comment:
            return row.width == self.width
        return below.follows(row) or row.width <= below.padded_width

    def header_among(self, before: Sequence[Row], first: Row) -> Row | None:
        found = [before[i] for i in self._headers([*before, first])]
        return max(found, key=lambda row: (not row.is_comment, row.number), default=None)

    def short_header(self, before: Sequence[Row], rows: Sequence[Row], options: CsvOptions) -> Row | None:
        """R's `write.table` gives its row names no heading. Any other short header is a title or a fault."""
        if not before or not (row := before[-1]).is_text or row.is_comment or not rows[0].follows(row):
            return None
        if row.padded_width == self.width - 1 and options.row_names is not False:
            quoted = all(other.line.startswith('"') and not other.line.endswith('"') for other in rows)
            # With commas, an unquoted decimal comma would look just the same.
            labelled = self._labelled and self.separator != "," and row.width > 1
            if options.row_names or (quoted and row.line.startswith('"')) or labelled:
                return row
            if row.width > 1 and len(rows) > 1 and _counts_up(rows):
                raise _unclear_row_names(row)
        if 1 < row.padded_width < self.width and self.separator != " " and options.first_line is None:
            raise InvalidArgumentError(
                f"line {rows[0].number} has {self.width} cells, but the header on line {row.number} has {row.width}. "
                f"Quote numbers that hold a separator, or if that is a title, give ?first_line={rows[0].number}."
            )
        return None


def _is_heading(cell: str) -> bool:
    """`about 1.5` is more likely a spoilt number."""
    return is_word(cell) and not any(is_number(part) and not part.isalnum() for part in cell.split())


def _names(header: Row, width: int, options: CsvOptions) -> list[str]:
    if header.padded_width == width - 1 and options.row_names is not False:
        return ["", *header.cells]
    if header.padded_width < width:
        raise InvalidArgumentError(f"the header on line {header.number} names {header.width} of {width} columns.")
    return header.cells + [""] * (width - header.width)


def _counts_up(rows: Sequence[Row]) -> bool:
    return any(all(row.cell(0) == str(n) for n, row in enumerate(rows, start)) for start in (0, 1))


def _has_row_names(header: Row, rows: Sequence[Row]) -> bool:
    """For a first column without a heading, which is how R and pandas write them."""
    if not any(row.cell(0) for row in rows):
        return False
    if _counts_up(rows) or all(row.line.startswith('"') or not is_number(row.cell(0)) for row in rows):
        return True
    raise _unclear_row_names(header)


def _unclear_row_names(header: Row) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"line {header.number} gives the first column no name, so it may hold row names or data. "
        "Give ?row_names=true or ?row_names=false."
    )


def _refuse_if_one_column(table: _Table, before: Sequence[Row], rows: Sequence[Row]) -> None:
    if table.width == 1 or not all(is_number(row.line) and row.width > 1 for row in rows):
        return
    one_heading = before and before[-1].padded_width == 1 and rows[0].follows(before[-1])
    if one_heading or any(re.match(r"0\d", cell) for row in rows for cell in row.cells[1:]):
        name = "comma" if table.separator == "," else "space"
        raise InvalidArgumentError(
            f"line {rows[0].number}: {shown(rows[0].line)} is ambiguous, as it may be one number or several. "
            f"Give ?separator={name} for several, or ?separator=semicolon and ?decimal= for one."
        )
