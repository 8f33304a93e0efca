"""Groups a sparse matrix's columns, and its rows, so that a few products with it give every entry.

A *forward* pass multiplies the matrix by the sum of the unit vectors of one colour's columns. An entry can be read from
it if no other entry of its row has that colour. A *reverse* pass does the same for rows. A dense row would need a
colour for every column, so such a row is taken from a reverse pass, or by symmetry from its column.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tapewire.gradients.sparsity.patterns import Pattern
from tapewire.wire.dtypes import Array
from tapewire.wire.pauses import RUN_LENGTH, paced, pause


class PassCounts(NamedTuple):
    """All that the graph of the compressed passes depends on. The rest of a colouring is its input."""

    forward: int
    reverse: int


class Colouring(NamedTuple):
    """How to get each entry of a pattern, in the order of its rows and then its columns."""

    counts: PassCounts
    # The pass that each column, and each row, is seeded in; or -1.
    columns: Array
    rows: Array
    # Each entry's place in the flattened results of the forward passes, followed by those of the reverse passes.
    places: Array


def coloured(pattern: Pattern, allows_forward: bool = True) -> Colouring:
    matrix = pattern.matrix
    height, width = matrix.shape
    rows, columns = np.repeat(np.arange(height), np.diff(matrix.indptr)), matrix.indices.astype(np.int64)
    if pattern.symmetric:
        # Of an entry and its mirror image, the one in the shorter row is read.
        lengths = np.diff(matrix.indptr)
        mirrored = (lengths[rows] > lengths[columns]) | ((lengths[rows] == lengths[columns]) & (rows > columns))
        colours = _greedy(rows, columns, ~mirrored, height, width)
        places = np.where(mirrored, colours[rows] * height + columns, colours[columns] * height + rows)
        count, unused = int(colours.max(initial=-1)) + 1, np.full(height, -1)
        if allows_forward:
            return Colouring(PassCounts(count, 0), colours, unused, places)
        return Colouring(PassCounts(0, count), unused, colours, places)
    forward = np.zeros(len(rows), bool)
    if allows_forward:
        by_rows, by_columns = _split(rows, columns), _split(columns, rows)
        forward = by_rows.in_short_rows if by_rows.passes < by_columns.passes else ~by_columns.in_short_rows
    of_columns, of_rows = (
        _greedy(rows, columns, forward, height, width),
        _greedy(columns, rows, ~forward, width, height),
    )
    counts = PassCounts(int(of_columns.max(initial=-1)) + 1, int(of_rows.max(initial=-1)) + 1)
    in_reverse = counts.forward * height + of_rows[rows] * width + columns
    return Colouring(counts, of_columns, of_rows, np.where(forward, of_columns[columns] * height + rows, in_reverse))


class _Split(NamedTuple):
    # At least this many are needed.
    passes: float
    # For each entry.
    in_short_rows: Array


def _split(rows: Array, columns: Array) -> _Split:
    """The best way to take the short rows from forward passes, and the long ones from reverse passes."""
    lengths = np.bincount(rows)[rows]

    def splits() -> Iterator[_Split]:
        grades = np.frexp(lengths)[1]
        for grade in np.flatnonzero(np.bincount(grades, minlength=1))[::-1]:
            pause()
            short = grades <= grade
            forward, reverse = lengths[short].max(), np.bincount(columns[~short]).max(initial=0)
            # To trace and run both kinds costs about one more pass.
            yield _Split(forward + reverse + bool(reverse), short)

    return min(splits(), key=lambda split: split.passes, default=_Split(0, np.zeros(0, bool)))


def _greedy(rows: Array, columns: Array, is_read: Array, height: int, width: int) -> Array:
    """The first colour that will do for each column in turn, so that each entry that `is_read` is alone in its row."""
    colours = np.full(width, -1)
    seeded = np.flatnonzero(np.bincount(columns[is_read], minlength=width))
    relevant = np.isin(columns, seeded, kind="table") & (np.bincount(rows[is_read], minlength=height) > 0)[rows]
    order = np.argsort(columns[relevant], kind="stable")
    # Each row has two sets of colours, as bits: at 2 * row those of its entries that are read, and next those of all.
    sets = [0] * (2 * height)
    keys = (2 * rows + is_read)[relevant][order]
    ends = np.searchsorted(columns[relevant][order], seeded, "right")
    start = 0
    for first in range(0, len(seeded), RUN_LENGTH):
        found = []
        for end in paced(ends[first : first + RUN_LENGTH].tolist()):
            entries, taken = keys[start:end].tolist(), 0
            for key in entries:
                taken |= sets[key]
            free = ~taken & (taken + 1)
            for key in entries:
                sets[key | 1] |= free
                if key & 1:
                    sets[key - 1] |= free
            found.append(free.bit_length() - 1)
            start = end
            if len(entries) > 32:
                pause()
        colours[seeded[first : first + RUN_LENGTH]] = found
    return colours
