"""Finds closing rows such as `Mean` and `SD`, which would pass for data since their labels are left out.

A label alone proves little (`SD` is also South Dakota), and a label may be in any language. So the numbers are
heard too: whether they are the sum, the mean or another statistic of the rows above.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapewire.wire.csv.numbers import is_missing, is_number
from tapewire.wire.dtypes import Array

# How many of the last rows are looked at.
CLOSING_ROWS = 24
# A longer table is summed only for a row that stands out among its last few.
_ALWAYS_SUMMED_ROWS, _FEW_ROWS = 5000, 6
_SUMMED_COLUMNS = 12

Statistic = Callable[[Array], Any]
_deviation: Statistic = functools.partial(np.std, ddof=1)
_COMMON_STATISTICS: tuple[Statistic, ...] = (np.sum, np.mean, _deviation)
_ALL_STATISTICS: tuple[Statistic, ...] = (
    *_COMMON_STATISTICS,
    *(np.median, np.min, np.max, np.ptp, len, np.std),
    lambda values: _deviation(values) ** 2,
    lambda values: _deviation(values) / math.sqrt(len(values)),
    lambda values: _deviation(values) / np.mean(values) * 100,
)

_SURE_WORDS = re.compile(
    r"(?:sub)?total(?:e|es|s|i|t)?|totaal|totaux|sums?|summe|summa|suma|somme|somma|soma|gesamt\w*|insgesamt|razem"
    r"|celkem|yhteensä|toplam|means?|averages?|avg|median|mittel(?:wert)?|durchschnitt|moyenne|promedio|média"
    r"|gemiddelde|medelvärde|średnia|průměr|ortalama|st(?:d|andard)? ?dev(?:iation)?|std|standard error|variance"
    r"|standardabweichung|écart type|итого|всего|сумма|среднее|σύνολο|合計|合计|总计|總計|平均[值値]?|합계|평균"
)
_LIKELY_WORDS = re.compile(
    r"s ?d|s ?e ?m?|c ?v|rsd|n|mw|ave?|var|min(?:imum)?|max(?:imum)?|range|count|all|overall|media|mediana"
    r"|summary|stabw|ø|σ"
)
_FILLERS = re.compile(r"\b(?:grand|overall|column|arithmetic|weighted|values?|of|all|the|général|general)\b")

# Few and plain, as every label of the file is searched for them.
_SUBTOTAL_WORDS = ("total", "sum", "summe", "ergebnis", "mean", "average", "mittelwert")
_has_subtotal_word = re.compile(rf"(?:{'|'.join(_SUBTOTAL_WORDS)})s?\b", re.IGNORECASE).search


class ClosingRow(NamedTuple):
    line: int
    cells: list[str]
    # Whether a blank or skipped line comes before it.
    set_apart: bool


class Summary(NamedTuple):
    line: int
    # Empty if the row has none.
    label: str


def summary_label(cells: Iterable[str]) -> str | None:
    """A cell that can hardly be anything but the label of a summary."""
    return next((cell.strip() for cell in cells if _SURE_WORDS.fullmatch(_words(cell))), None)


def possible_subtotal(labels: Sequence[str]) -> int | None:
    """The position of the first label such as `Subtotal` or `North Total`."""
    text = "\n".join(labels).lower()
    if not any(word in text for word in _SUBTOTAL_WORDS):
        return None
    return next((i for i, label in enumerate(labels) if _has_subtotal_word(label)), None)


def sums_up(pieces: Sequence[Array], above: int, cells: Sequence[str], columns: Mapping[int, int]) -> bool:
    """Whether the row after the first `above` is their sum or mean, as the first subtotal of a table is."""
    summed = dict(itertools.islice(columns.items(), _SUMMED_COLUMNS))
    table = np.concatenate([piece[:, list(summed)].real for piece in pieces])
    return _chance(table[:above], table[above], [cells[i] for i in summed.values()], (np.sum, np.mean)) < 0.6


def first_summary(rows: Sequence[ClosingRow], pieces: Sequence[Array], columns: Mapping[int, int]) -> Summary | None:
    """`rows` are the last of `pieces`. `columns` maps each column of numbers there to its place among the cells."""
    height = sum(map(len, pieces))
    labels = [[cell.strip() for cell in row.cells if not is_number(cell) and not is_missing(cell)] for row in rows]
    sure = list(map(summary_label, labels))
    named = [found or _likely_label(texts) for found, texts in zip(sure, labels, strict=True)]
    summed = dict(itertools.islice(columns.items(), _SUMMED_COLUMNS))
    table = functools.cache(lambda: np.concatenate([piece[:, list(summed)].real for piece in pieces]))

    def chance(i: int, above: int, statistics: Sequence[Statistic]) -> float:
        cells = [rows[i].cells[place] for place in summed.values()]
        return _chance(table()[:above], table()[i - len(rows)], cells, statistics)

    for i in range(1, len(rows)):
        above, left = height - len(rows) + i, len(rows) - i
        if above < 2:
            continue
        summary = Summary(rows[i].line, named[i] or next(iter(labels[i]), ""))
        # Blank lines that recur only part the rows into blocks.
        is_set_apart = rows[i].set_apart and not any(row.set_apart for row in rows[1:i])
        stands_out = is_set_apart or _breaks_the_pattern(labels[:i], labels[i])
        if (all(named[i:]) and any(sure[i:])) or (sure[i] and stands_out and left <= _FEW_ROWS):
            return summary
        # The likelier a summary is from its looks, the less its numbers need to prove.
        statistics = _COMMON_STATISTICS
        if named[i] or _mentions_a_summary(labels[i]):
            bar, statistics = 0.6 if sure[i] or left == 1 or named[i + 1] else 1e-2, _ALL_STATISTICS
        elif stands_out and not any(labels):
            bar = 0.02 if left <= 2 else 1e-4
        elif stands_out:
            bar = 0.2 if above > 2 or len(columns) > 1 else 0.05
        elif labels[i] and above > 2:
            bar = 5e-3 if left <= 2 else 1e-4
        elif above > 3 and len(columns) > 1 and left == 1:
            bar, statistics = 1e-3, (np.sum,)
        else:
            continue
        if height <= _ALWAYS_SUMMED_ROWS or (bar > 0.01 and left <= _FEW_ROWS):
            found = chance(i, above, statistics)
            if found < 1 and left > 1:  # a mean is often followed by its deviation
                found *= min(chance(i + 1, above, (_deviation,)), 1)
            if found < bar:
                return summary
    return Summary(rows[-1].line, sure[-1]) if sure[-1] else None


def _words(label: str) -> str:
    """`Grand total (n=12):` gives `total`."""
    bare = re.sub(r"[(\[].*[)\]]", "", label[:80].lower().replace("\u2211", "sum").replace("x\u0304", "mean"))
    text = re.sub(r"[\W_]+", " ", bare).strip()
    return " ".join(_FILLERS.sub("", text).split()) or text


def _likely_label(labels: Sequence[str]) -> str | None:
    return next((label for label in labels if _LIKELY_WORDS.fullmatch(_words(label))), None)


def _mentions_a_summary(labels: Sequence[str]) -> bool:
    words = (word for label in labels for word in re.findall(r"\w+", label[:80].lower()))
    return any(word in ("all", "overall") or _SURE_WORDS.fullmatch(word) for word in words)


def _breaks_the_pattern(above: Sequence[Sequence[str]], labels: Sequence[str]) -> bool:
    """As a word does below `s1`, `s2` and `s3`, a blank below names, or a label below rows that have none."""

    def pattern(texts: Sequence[str]) -> tuple[bool, ...]:
        return tuple(any(map(str.isdigit, text)) for text in texts)

    return pattern(labels) not in map(pattern, above[-3:])


def _chance(table: Array, row: Array, cells: Sequence[str], statistics: Sequence[Statistic]) -> float:
    """Roughly how often a row of data would be as near to a statistic of the table as this one is."""
    chance, misses = 1.0, 0
    for values, value, cell in zip(table.T, map(float, row), cells, strict=True):
        above = values[np.isfinite(values)].astype(np.float64)
        if len(above) < 2 or not math.isfinite(value):
            continue
        with np.errstate(all="ignore"):
            step = max(_last_digit(cell), abs(value) * 1e-6)
            if not any(abs(statistic(above) - value) <= 0.51 * step for statistic in statistics):
                misses += 1
            elif value and (spread := max(above.max(), value) - min(above.min(), value)):
                chance *= min(step / spread, 0.5)
    # A column of ratios or of serial numbers may be summed up in some other way.
    return 1.0 if 3 * misses > len(cells) else chance * 10**misses


def _last_digit(cell: str) -> float:
    """What one unit in the last place is worth: 0.01 for `3.25`."""
    found = re.search(r"(?:[.,](\d+))?(?:[eEdD]([+-]?\d{1,3}))?$", cell.strip())
    return float(f"1e{int(found[2] or 0) - len(found[1] or '')}") if found else 1.0
