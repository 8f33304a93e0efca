"""The CSV of `--data`, read by the same rules as an upload, but only as far as a formula needs it."""

import argparse
import contextlib
import dataclasses
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tapewire.executor.ops.formula import CONSTANTS
from tapewire.wire.csv_layout import find_layout
from tapewire.wire.csv_numbers import DECIMAL_MARKS
from tapewire.wire.csv_reading import Table, formula_names, read_csv
from tapewire.wire.csv_sample import CsvOptions
from tapewire.wire.csv_text import SEPARATORS, blocks_of, encoding_of
from tapewire.wire.dtypes import DTYPES, Array
from tapewire.wire.errors import InvalidArgumentError, TapewireError, shown

# The reader's messages name an upload's query parameters, which are flags here.
_PARAMETER = re.compile(r"\?(separator|decimal|header_line|first_line|last_line|row_names|dtype)=(\w*)")
_CELL = re.compile(r"line \d+, column (\d+)")
_LEAVE_OUT = re.compile(r" To leave that column out.*")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading --data, where the file leaves it unclear").add_argument
    add("--names", type=split_names, metavar="NAMES", help="a name for each column, like x,y, in place of headings")
    add("--separator", choices=SEPARATORS)
    add("--decimal", choices=DECIMAL_MARKS)
    add("--header-line", type=_line_from(0), metavar="N", help="counted from 1; 0 if there is no header")
    add("--first-line", type=_line_from(1), metavar="N", help="of the rows")
    add("--last-line", type=_line_from(1), metavar="N")
    add("--row-names", choices=["true", "false"], help="whether the first column names the rows")
    add("--dtype", choices=DTYPES, metavar="DTYPE", help="of the columns (default: float64)")


def split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")] if text else []


def _line_from(lowest: int) -> Callable[[str], int]:
    def line(text: str) -> int:
        if not (re.fullmatch("[0-9]{1,18}", text) and int(text) >= lowest):
            raise argparse.ArgumentTypeError(f"must be a whole number from {lowest} up, not {shown(text)}")
        return int(text)

    return line


class DataFile:
    def __init__(self, path: str, flags: argparse.Namespace) -> None:
        self.title = "standard input" if path == "-" else path
        self._dtype = flags.dtype and DTYPES[flags.dtype]
        self._options = CsvOptions(
            separator=SEPARATORS.get(flags.separator),
            decimal=DECIMAL_MARKS.get(flags.decimal),
            header_line=flags.header_line,
            first_line=flags.first_line,
            last_line=flags.last_line,
            row_names=flags.row_names and flags.row_names == "true",
        )
        with self._reporting():
            self._data = memoryview(sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes())
            layout = find_layout(blocks_of(self._data, encoding_of(self._data)), self._options)
            if flags.names is None and not layout.names:
                raise InvalidArgumentError(
                    f"no header was found; name its {layout.width} column(s), as in --names x,y. "
                    "If it has one with numbers in it, give --header-line too, or they are read as data."
                )
            if flags.names is not None and len(flags.names) != layout.width:
                raise InvalidArgumentError(f"it has {layout.width} column(s), but --names has {len(flags.names)}.")
        self._headings: Sequence[str] = flags.names or layout.names or ()
        self._ids = list(map(_id_of, self._headings))

    @property
    def names(self) -> list[str]:
        return list(filter(None, self._ids))

    def has(self, name: str) -> bool:
        return bool(self._positions(name))

    def read(self, names: Sequence[str], say: Callable[[str], None]) -> dict[str, Array]:
        if not names:
            return {}
        with self._reporting():
            for name in names:
                if (count := len(self._positions(name))) > 1:
                    raise InvalidArgumentError(f"{count} columns are called {shown(name)}; rename them with --names.")
            table, columns = self._columns([self._positions(name)[0] for name in names])
        for line in table.report.skipped:
            if line.reason == "text":
                say(f"note: {self.title}: skipped line {line.line}, {shown(line.text)}.")
        return dict(zip(names, columns, strict=True))

    def _positions(self, name: str) -> list[int]:
        exact = [i for i, heading in enumerate(self._headings) if heading == name]
        return exact or [i for i, known in enumerate(self._ids) if known == name]

    def _columns(self, positions: list[int]) -> tuple[Table, list[Array]]:
        """The other columns may show what `1,234` means, or put it in doubt; but a fault in them stops nothing."""
        try:
            table = read_csv(self._data, self._options, self._dtype, sys.maxsize, drop_text=True)
            left_out = {skipped.column - 1 for skipped in table.report.skipped_columns}
            if left_out.isdisjoint(positions):
                columns = table.columns()
                return table, [columns[i - sum(other < i for other in left_out)] for i in positions]
        except InvalidArgumentError as error:
            if (cell := _CELL.match(error.detail)) and int(cell[1]) - 1 in positions:
                raise
        table = read_csv(self._data, dataclasses.replace(self._options, columns=positions), self._dtype, sys.maxsize)
        return table, table.columns()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InvalidArgumentError(f"--data {self.title}: {error.strerror}.") from None
        except TapewireError as error:
            detail = _PARAMETER.sub(lambda found: f"--{found[1].replace('_', '-')} {found[2]}".strip(), error.detail)
            raise InvalidArgumentError(f"{self.title}: {_LEAVE_OUT.sub('', detail)}") from None


def _id_of(heading: str) -> str:
    try:
        return formula_names([heading], CONSTANTS)[0]
    except InvalidArgumentError:
        return heading if heading.isidentifier() else ""
