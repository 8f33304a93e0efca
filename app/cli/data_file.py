"""The CSV of `--data`, read by the same rules as an upload, but only as far as a formula needs it."""

import argparse
import contextlib
import dataclasses
import re
import sys
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from tapewire.frontends.formula.syntax import CONSTANTS
from tapewire.wire.csv.layout import find_layout
from tapewire.wire.csv.names import column_names
from tapewire.wire.csv.numbers import DECIMAL_MARKS, CellError
from tapewire.wire.csv.reading import LEAVE_OUT_HINT, Table, read_csv
from tapewire.wire.csv.sample import MISSING_CHOICES, TEXT_CHOICES, CsvOptions
from tapewire.wire.csv.text import SEPARATORS, encoding_of
from tapewire.wire.dtypes import DTYPES, Array
from tapewire.wire.errors import InvalidArgumentError, TapewireError, shown
from tapewire.wire.ids import id_for

# The reader's messages name an upload's query parameters, which are flags here.
_PARAMETER = re.compile(r"\?(separator|decimal|header_line|first_line|last_line|row_names|missing|dtype)=(\w*)")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading --data, where the file leaves it unclear").add_argument
    add("--names", type=split_names, metavar="NAMES", help="a name for each column, like x,y, in place of headings")
    add("--separator", choices=SEPARATORS)
    add("--decimal", choices=DECIMAL_MARKS)
    add("--header-line", type=_line_from(0), metavar="N", help="counted from 1; 0 if there is no header")
    add("--first-line", type=_line_from(1), metavar="N", help="of the rows")
    add("--last-line", type=_line_from(1), metavar="N")
    add("--row-names", choices=["true", "false"], help="whether the first column names the rows")
    add("--missing", choices=MISSING_CHOICES, default="refuse", help="read holes as NaN, or drop their rows")
    add("--text", choices=TEXT_CHOICES, default="skip", help="codes reads a column of text as whole numbers from 0")
    add("--dtype", choices=DTYPES, metavar="DTYPE", help="of the columns (default: float64)")


def split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")] if text else []


def _line_from(lowest: int) -> Callable[[str], int]:
    def line(text: str) -> int:
        if not (re.fullmatch("[0-9]{1,18}", text) and int(text) >= lowest):
            raise argparse.ArgumentTypeError(f"must be a whole number from {lowest} up, not {shown(text)}")
        return int(text)

    return line


def _look_alikes(labels: Sequence[str]) -> tuple[str, str] | None:
    """They are not merged, since `a` and `A` may well be two groups."""
    seen: dict[str, str] = {}
    for label in labels:
        if (first := seen.setdefault(unicodedata.normalize("NFKC", label).casefold().strip(".\0"), label)) != label:
            return first, label
    return None


class DataFile:
    """A file's columns by name. Its faults are reported with the flags that settle them.

    A column among the `groups` holds labels, as text or as numbers. It is read as codes from 0, and has `levels`.
    """

    def __init__(self, path: str, flags: argparse.Namespace, groups: Collection[str] = ()) -> None:
        self.levels: dict[str, list[str]] = {}
        # The groups whose labels are numbers other than their codes.
        self.renumbered: list[str] = []
        self._groups, self._codes_any_text = groups, flags.text == "codes"
        self.title = "standard input" if path == "-" else path
        self._dtype = flags.dtype and DTYPES[flags.dtype]
        self._options = CsvOptions(
            separator=SEPARATORS.get(flags.separator),
            decimal=DECIMAL_MARKS.get(flags.decimal),
            header_line=flags.header_line,
            first_line=flags.first_line,
            last_line=flags.last_line,
            row_names=flags.row_names and flags.row_names == "true",
            missing=flags.missing,
            text="codes" if groups else flags.text,
            needs_header=flags.names is None,
        )
        with self._reporting():
            self._data = memoryview(sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes())
            layout = find_layout(self._data, encoding_of(self._data), self._options)
            if flags.names is None and not layout.names:
                raise InvalidArgumentError(
                    f"no header was found; name its {layout.width} column(s), as in --names x,y. "
                    f"If it does have one, give --header-line {layout.likeliest_header_line}."
                )
            if flags.names is not None and len(flags.names) != layout.width:
                raise InvalidArgumentError(f"it has {layout.width} column(s), but --names has {len(flags.names)}.")
        self._headings: Sequence[str] = flags.names or layout.names or ()
        self._columns = column_names(self._headings, CONSTANTS)
        self._layout = layout
        self.names = [column.name for column in self._columns]

    def has(self, name: str) -> bool:
        return bool(self._positions(name))

    def read(self, names: Sequence[str], say: Callable[[str], None], nan_is_hole: bool = False) -> dict[str, Array]:
        if not names:
            return {}
        with self._reporting():
            positions = list(map(self._position, names))
            table, places = self._table(positions)
        for note in self._notes(table, dict(zip(names, places, strict=True))):
            say(f"note: {self.title}: {note}.")
        columns = table.columns()
        for name, place in zip(names, places, strict=True) if nan_is_hole else ():
            if (infinite := np.isinf(columns[place])).any():  # it may be meant, as the end of a censored interval is
                row = infinite.argmax() + 1
                say(f"note: {self.title}: row {row} of the data has an infinity in the column {shown(name)}.")
        if nan_is_hole and self._options.missing != "nan":
            kept = self._rows_without_nan({name: columns[i] for name, i in zip(names, places, strict=True)}, say)
            columns = [column[kept] for column in columns]
        return {
            name: self._coded(name, columns[place], table.levels[place]) if name in self._groups else columns[place]
            for name, place in zip(names, places, strict=True)
        }

    def _rows_without_nan(self, columns: Mapping[str, Array], say: Callable[[str], None]) -> Array:
        """The reader takes a cell that says NaN for a number, but NumPy and MATLAB write a missing value so."""
        holes = np.isnan(list(columns.values()))
        kept = np.asarray(~holes.any(axis=0))
        if kept.all():
            return kept
        if self._options.missing == "refuse" or not kept.any():
            row = kept.argmin()
            raise InvalidArgumentError(
                f"{self.title}: row {row + 1} of the data has NaN in the column "
                f"{shown(list(columns)[holes[:, row].argmax()])}; to leave such rows out, give --missing drop."
            )
        say(f"note: {self.title}: dropped {np.count_nonzero(~kept)} row(s) with NaN.")
        return kept

    def _coded(self, name: str, column: Array, texts: list[str] | None) -> Array:
        """Only the labels of the rows that were kept have a code."""
        if not np.isfinite(column).all():
            row = np.isfinite(column).argmin() + 1
            raise InvalidArgumentError(
                f"{self.title}: row {row} of the data has no {shown(name)}; give --missing drop."
            )
        found, codes = np.unique(column, return_inverse=True)
        self.levels[name] = [texts[int(x)] if texts else repr(x).removesuffix(".0") for x in found.tolist()]
        if not texts and (codes != column).any():
            self.renumbered.append(name)
        return codes

    def _positions(self, name: str) -> list[int]:
        """By the heading as it stands, or else by the name or the id that an upload would give."""
        names, ids = list(map(id_for, self.names)), [column.id for column in self._columns]
        for wanted, known in ((name, self._headings), (id_for(name), names), (name, ids)):
            if found := [i for i, other in enumerate(known) if other == wanted]:
                return found
        return []

    def _position(self, name: str) -> int:
        position, *others = self._positions(name)
        if others:
            choices = " or ".join(self.names[i] for i in [position, *others][:4])
            raise InvalidArgumentError(f"{len(others) + 1} columns are called {shown(name)}; write {choices}.")
        if self._layout.holds_text(position) and not (self._codes_any_text or name in self._groups):
            first = next(row for row in self._layout.sample if row.cell(position))
            raise InvalidArgumentError(
                f"line {first.number}, column {position + 1} ({shown(name)}): {shown(first.cell(position))} is not a "
                "number. To read a column of text as whole numbers from 0, give --text codes."
            )
        return position

    def _table(self, positions: list[int]) -> tuple[Table, list[int]]:
        """A table that holds these columns, and where each is in it.

        The other columns may show what `1,234` means, or put it in doubt. But a fault in them stops nothing, and a
        hole in them drops no row.
        """
        options = dataclasses.replace(self._options, columns=positions)
        try:
            table = read_csv(self._data, self._options, self._dtype, sys.maxsize)
            left_out = {skipped.column - 1 for skipped in table.report.skipped_columns}
            if left_out.isdisjoint(positions) and not table.report.dropped_count:
                return table, [i - sum(other < i for other in left_out) for i in positions]
        except InvalidArgumentError as error:
            if isinstance(error, CellError) and error.column in positions:
                raise
        return read_csv(self._data, options, self._dtype, sys.maxsize), list(range(len(positions)))

    def _notes(self, table: Table, places: Mapping[str, int]) -> Iterator[str]:
        report = table.report
        yield from (f"skipped line {line.line}, {shown(line.text)}" for line in report.skipped if line.reason == "text")
        if report.dropped_count:
            lines = ", ".join(map(str, report.dropped_lines[:20])) + ", ..." * (report.dropped_count > 20)
            yield f"dropped {report.dropped_count} row(s) with holes, on line(s) {lines}"
        for name, place in places.items():
            if (levels := table.levels[place]) and name not in self._groups:
                codes = ", ".join(f"{i} for {text!r}" for i, text in enumerate(levels))
                yield f"the codes of {shown(name)} are {codes}"
            if alike := _look_alikes(levels or ()):
                yield f"{alike[0]!a} and {alike[1]!a} in {shown(name)} look alike, but are taken as two labels"

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InvalidArgumentError(f"--data {self.title}: {error.strerror}.") from None
        except TapewireError as error:
            detail = _PARAMETER.sub(lambda found: f"--{found[1].replace('_', '-')} {found[2]}".strip(), error.detail)
            raise InvalidArgumentError(f"{self.title}: {detail.removesuffix(LEAVE_OUT_HINT)}") from None
