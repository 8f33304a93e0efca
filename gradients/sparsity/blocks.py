"""A sparse matrix between several tensors, cut into a block for each pair of them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tapewire.executor.ops.spec import Spec
from tapewire.gradients.sparsity.colouring import Colouring, coloured
from tapewire.gradients.sparsity.passes import starts_of
from tapewire.gradients.sparsity.patterns import Pattern
from tapewire.wire.dtypes import Array, DType
from tapewire.wire.pauses import paced


class Block(NamedTuple):
    """The entries between two flattened tensors, by row and then column. `span` is their part of all the entries."""

    shape: tuple[int, int]
    dtype: DType
    rows: Array
    columns: Array
    span: slice


class BlockedMatrix(NamedTuple):
    """The blocks, row by row, and a colouring whose places are in their order."""

    blocks: list[Block]
    colouring: Colouring

    @classmethod
    def of(
        cls, pattern: Pattern, heights: Sequence[int], sources: Sequence[Spec], allows_forward: bool
    ) -> "BlockedMatrix":
        colouring, places = coloured(pattern, allows_forward), pattern.matrix.tocoo()
        (down, rows), (across, columns) = _located(places.row, heights), _located(places.col, [x.size for x in sources])
        numbers = down * len(sources) + across
        order = np.argsort(numbers, kind="stable")
        rows, columns = rows[order], columns[order]
        bounds = np.searchsorted(numbers[order], np.arange(len(heights) * len(sources) + 1)).tolist()
        spans = itertools.starmap(slice, itertools.pairwise(bounds))
        blocks = [
            Block((height, source.size), source.dtype, rows[span], columns[span], span)
            for (height, source), span in paced(zip(itertools.product(heights, sources), spans, strict=True))
        ]
        return cls(blocks, colouring._replace(places=colouring.places[order]))

    @property
    def nbytes(self) -> int:
        _, columns, rows, places = self.colouring
        return columns.nbytes + rows.nbytes + 2 * places.nbytes + 500 * len(self.blocks)


def _located(positions: Array, sizes: Sequence[int]) -> tuple[Array, Array]:
    """Which tensor each position is in, and where in it."""
    starts = np.array(starts_of(sizes))
    which = np.searchsorted(starts, positions, "right") - 1
    return which, (positions - starts[which]).astype(np.int32)
