"""A sparse positive definite matrix's determinant, solves, and inverse on its own pattern.

Laplace's gradient needs that *selected inverse*, which SciPy's sparse factorisations cannot give for less than a solve
for each column. Here each level eliminates unknowns that are not linked to one another, all at once, and LAPACK takes
what is left. One grouping factor is one level; nested ones are a level each; a chain halves at each; and of crossed
ones the largest goes first.
"""

from typing import NamedTuple

import numpy as np

from tapewire.wire.dtypes import Array
from tapewire.wire.pauses import paced, pause

_SMALL = 64
# A level must take out this share of the unknowns.
_LEAST_SHARE = 0.05
_BYTES_PER_PAIR = 64


def _summed(places: Array, values: Array, count: int) -> Array:
    return np.bincount(places, values, count).astype(float, copy=False)


class _Level:
    """Eliminates the `pivots` from a symmetric pattern, whose entries are sorted by row and then column."""

    def __init__(self, rows: Array, columns: Array, is_pivot: Array) -> None:
        size, self.entries = len(is_pivot), len(rows)
        self.pivots, self.rest = np.flatnonzero(is_pivot), np.flatnonzero(~is_pivot)
        numbers = np.where(is_pivot, np.cumsum(is_pivot), np.cumsum(~is_pivot)) - 1
        self.diagonal = np.flatnonzero(is_pivot[rows] & (rows == columns))
        # The links from a pivot to the rest: where they are, whose they are, and where they lead.
        self.links = np.flatnonzero(is_pivot[rows] & (rows != columns))
        self.mirrors = np.searchsorted(rows * size + columns, columns[self.links] * size + rows[self.links])
        self.owners, self.ends = numbers[rows[self.links]], numbers[columns[self.links]]
        # Each two links of one pivot join their ends.
        degrees = np.bincount(self.owners, minlength=len(self.pivots))
        counts, firsts = degrees[self.owners], (np.cumsum(degrees) - degrees)[self.owners]
        self.left = np.repeat(np.arange(len(counts)), counts)
        self.right = np.arange(len(self.left)) + np.repeat(firsts - np.cumsum(counts) + counts, counts)
        self.kept, width = np.flatnonzero(~is_pivot[rows] & ~is_pivot[columns]), max(len(self.rest), 1)
        old = numbers[rows[self.kept]] * width + numbers[columns[self.kept]]
        keys, places = np.unique(
            np.concatenate([old, self.ends[self.left] * width + self.ends[self.right]]), return_inverse=True
        )
        self.kept_to, self.pairs_to = places[: len(old)], places[len(old) :]
        self.rows, self.columns = np.divmod(keys, width)


def _unlinked(rows: Array, columns: Array, size: int) -> Array:
    """Many unknowns with few links, and none between them. A factor's levels lie together, so their order is tried."""
    starts = np.searchsorted(rows, np.arange(size + 1))
    degrees = np.diff(starts)
    candidates = np.flatnonzero(degrees <= 4 * np.median(degrees))
    found = []
    for order in (candidates, candidates[::-1], candidates[np.argsort(degrees[candidates], kind="stable")]):
        chosen, blocked = np.zeros(size, bool), np.zeros(size, bool)
        for i in paced(order.tolist()):
            if not blocked[i]:
                chosen[i] = blocked[columns[starts[i] : starts[i + 1]]] = True
        found.append(chosen)
        if 2 * chosen.sum() > size:
            break
    return max(found, key=np.count_nonzero)


class Elimination:
    """The analysis of a pattern that is symmetric and has its whole diagonal."""

    def __init__(self, rows: Array, columns: Array, size: int, room: int) -> None:
        """It keeps within `room` bytes as long as it can choose, and `nbytes` is what it and a factor then take."""
        self.levels: list[_Level] = []
        self.nbytes = 0
        while size > _SMALL:
            pause()
            is_pivot = _unlinked(rows, columns, size)
            pairs, left = int(np.sum(np.bincount(rows)[is_pivot] ** 2)), size - int(is_pivot.sum())
            # LAPACK does some hundreds of operations in the time of one pair here.
            pays = 300 * pairs < size**3 - left**3 and is_pivot.mean() >= _LEAST_SHARE
            if not pays or self.nbytes + _BYTES_PER_PAIR * pairs > room / 2:
                break
            self.levels.append(level := _Level(rows, columns, is_pivot))
            self.nbytes += _BYTES_PER_PAIR * (pairs + len(rows))
            rows, columns, size = level.rows, level.columns, left
        self.rows, self.columns, self.size = rows, columns, size
        self.nbytes += 24 * size * size

    def factored(self, values: Array) -> "Factor | None":
        """None if the matrix with these entries is not positive definite."""
        steps = []
        for level in self.levels:
            pause()
            pivots, links = values[level.diagonal], values[level.links]
            if not (pivots > 0).all():
                return None
            steps.append(_Step(level, pivots, weights := links / pivots[level.owners]))
            kept, values = (
                values[level.kept],
                -_summed(level.pairs_to, weights[level.left] * links[level.right], len(level.rows)),
            )
            values[level.kept_to] += kept
        dense = np.zeros((self.size, self.size))
        dense[self.rows, self.columns] = values
        try:
            return Factor(self, steps, np.linalg.cholesky(dense))
        except np.linalg.LinAlgError:
            return None


class _Step(NamedTuple):
    level: _Level
    pivots: Array
    # Each link over its pivot.
    weights: Array


class Factor(NamedTuple):
    elimination: Elimination
    steps: list[_Step]
    # The Cholesky factor of what is left.
    lower: Array

    def log_determinant(self) -> float:
        return float(sum(np.log(step.pivots).sum() for step in self.steps) + 2 * np.log(np.diagonal(self.lower)).sum())

    def solve(self, side: Array) -> Array:
        from scipy import linalg

        owns = []
        for level, _, weights in self.steps:
            owns.append(own := side[level.pivots])
            side = side[level.rest] - _summed(level.ends, weights * own[level.owners], len(level.rest))
        x = linalg.cho_solve((self.lower.T, False), side, check_finite=False) if len(side) else side
        for (level, pivots, weights), own in zip(self.steps[::-1], owns[::-1], strict=True):
            whole = np.empty(len(own) + len(x))
            whole[level.rest] = x
            whole[level.pivots] = own / pivots - _summed(level.owners, weights * x[level.ends], len(own))
            x = whole
        return x

    def selected_inverse(self) -> Array:
        """The inverse's entries on the pattern, by Takahashi's recurrence."""
        from scipy import linalg

        rows, columns = self.elimination.rows, self.elimination.columns
        upper = linalg.lapack.dpotri(self.lower.T)[0] if len(rows) else self.lower
        inverse: Array = upper[np.minimum(rows, columns), np.maximum(rows, columns)]
        for level, pivots, weights in self.steps[::-1]:
            pause()
            whole = np.empty(level.entries)
            whole[level.kept] = inverse[level.kept_to]
            links = -_summed(level.left, weights[level.right] * inverse[level.pairs_to], len(weights))
            whole[level.links] = whole[level.mirrors] = links
            whole[level.diagonal] = 1 / pivots - _summed(level.owners, weights * links, len(pivots))
            inverse = whole
        return inverse
