"""A result's numbers and warnings, laid out as text or as HTML."""

import html
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

# For a vector, what each of its elements stands for.
Labels: TypeAlias = Mapping[str, Sequence[str]]

_MOST_ROWS_OF_A_NAME = 30
_LEAST_DIGITS, _MOST_DIGITS = 5, 12


class Table(NamedTuple):
    """Each row has a name, and then numbers. It may stop short of the last `headings`."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str]
    warnings: Sequence[str]

    def text(self) -> str:
        rows = [["", *self.headings], *self.rows]
        widths = [max(map(len, column)) for column in itertools.zip_longest(*rows, fillvalue="")]
        lines = ["  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in rows]
        return "\n".join([*map(str.rstrip, lines), "", *self.notes, *(f"Warning: {x}" for x in self.warnings)])

    def html(self) -> str:
        def tagged(tag: str, texts: Sequence[str], opening: str = "") -> str:
            return "".join(f"<{tag}>{opening}{html.escape(text)}</{tag}>" for text in texts)

        head = tagged("th", ["", *self.headings])
        body = "".join(f"<tr>{tagged('th', row[:1])}{tagged('td', row[1:])}</tr>" for row in self.rows)
        words = tagged("p", self.notes) + tagged("p", self.warnings, "<strong>Warning:</strong> ")
        return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{words}"


def rows_of(columns: Mapping[str, Sequence[Any]], cells: Callable[..., list[str]], labels: Labels) -> list[list[str]]:
    """A row for each element. Each name has some arrays of one shape, and `cells` takes a number from each."""

    def rows() -> Iterator[list[str]]:
        for name, arrays in columns.items():
            for index in itertools.islice(np.ndindex(np.shape(arrays[0])), _MOST_ROWS_OF_A_NAME):
                title = f"{name}[{', '.join(map(str, index))}]" if index else name
                if name in labels:
                    label = labels[name][index[0]]
                    title += f" {label if label.isprintable() else repr(label)}"
                yield [title, *cells(*(float(np.asarray(x)[index]) for x in arrays))]
            if (more := np.size(arrays[0]) - _MOST_ROWS_OF_A_NAME) > 0:
                yield [f"({more} more)"]

    return list(rows())


def number(x: float, error: float = math.nan) -> str:
    """With enough digits to show a change of a tenth of its error."""
    ratio = abs(x) / error if error > 0 else math.nan
    digits = math.ceil(math.log10(ratio)) + 2 if 1 < ratio < math.inf else 0
    return formatted(x, f".{min(max(digits, _LEAST_DIGITS), _MOST_DIGITS)}g")


def formatted(x: float, form: str) -> str:
    return "NaN" if math.isnan(x) else format(x, form)
