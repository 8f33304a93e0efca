"""The shape of a matrix product, and how it is cut up. `product_code.py` writes the loops.

chunk    a block of rows by a panel of columns, over one piece of the depth
slab     as much of that depth as is packed at a time, in runs along the innermost axis of depth
strip    the columns of a panel that a tile spans
tile     a few rows by a strip, held in registers
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tapewire.executor.compiler.native.host import TargetCpu
from tapewire.executor.compiler.native.llvm.ir import Module
from tapewire.executor.compiler.native.procedures.procedure import Procedure
from tapewire.executor.compiler.native.procedures.product_code import Axis, ProductEmitter, Tiling
from tapewire.wire.dtypes import DType

# A panel this deep stays near the core, and float32 is not summed for too long in one register.
_SLAB_DEPTH = 288
_PANEL_BYTES = 256
_BLOCK_ROWS = 384
_FEW_CHUNKS = 8
# For so few tiles, the right matrix is quicker to read where it lies than to pack.
_FEW_TILES = 6
_SHARED_COST = 50_000
# Columns of the left matrix that lie this far apart evict each other from the cache.
_FAR_BYTES = 512


def merged(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """Neighbours that both operands run straight through are one. There is at least one."""
    found: list[Axis] = []
    for axis in (axis for axis in axes if axis.size > 1):
        if found and found[-1][1:] == (axis.left * axis.size, axis.right * axis.size):
            axis = axis._replace(size=found.pop().size * axis.size)
        found.append(axis)
    return tuple(found) or (Axis(1, 0, 0),)


def _size(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _parts(size: int, most: int) -> int:
    return -(-size // most)


def _evenly(size: int, most: int) -> int:
    """The length of the fewest equal parts that are no longer than `most`."""
    return _parts(size, _parts(size, most))


class _Tile(NamedTuple):
    """The part of a tiling that the cost follows from. The rest follows from the cost."""

    lanes: int
    vectors: int
    rows: int
    panel_strips: int
    packs_left: bool


@dataclass(frozen=True)
class MatrixProduct(Procedure):
    """Takes the left and the right operand, and the result: a contiguous [pieces, *batch, *rows, columns].

    The pieces are still to be added up. With several axes of rows and of depth, it is also a convolution.
    """

    dtype: DType
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    depth: tuple[Axis, ...]
    columns: Axis
    host: TargetCpu

    @functools.cached_property
    def tiling(self) -> Tiling:
        lanes, vectors, tile_rows, panel_strips, packs_left = self._tile
        run = _evenly(self.depth[-1].size, _SLAB_DEPTH)
        runs = _size(self.depth[:-1]) * _parts(self.depth[-1].size, run)
        slab_runs = _evenly(runs, _SLAB_DEPTH // run)
        slabs, rows = _parts(runs, slab_runs), _size(self.rows)
        panels = _parts(self.columns.size, lanes * vectors * panel_strips)
        blocks, pieces = _parts(rows, _BLOCK_ROWS), 1
        if self.cost > _SHARED_COST:
            wanted = _FEW_CHUNKS // (panels * _size(self.batch))
            pieces = max(1, min(wanted // blocks, slabs // 2))
            blocks = max(blocks, min(wanted // pieces, rows // 64))
        tiles = _size(self.rows[:-1]) * _parts(self.rows[-1].size, tile_rows)
        block_tiles, piece_runs = _parts(tiles, blocks), _parts(slabs, pieces) * slab_runs
        packs_right = block_tiles > _FEW_TILES or self.columns.right != 1 or self.columns.size % (lanes * vectors) > 0
        return Tiling(
            lanes=lanes,
            tile_vectors=vectors,
            tile_rows=tile_rows,
            panel_strips=panel_strips,
            packs_left=packs_left,
            packs_right=packs_right,
            run_length=run,
            slab_runs=slab_runs,
            piece_runs=piece_runs,
            block_tiles=block_tiles,
            runs=runs,
            tiles=tiles,
            panels=panels,
            blocks=_parts(tiles, block_tiles),
            pieces=_parts(runs, piece_runs),
        )

    @functools.cached_property
    def _tile(self) -> _Tile:
        host, width, columns = self.host, self.dtype.itemsize, self.columns.size
        lanes = min(host.vector_bytes // width, 1 << (columns - 1).bit_length())
        vectors = _evenly(_parts(columns, lanes), 4 if host.vector_registers >= 32 else 2)
        rows = _evenly(self.rows[-1].size, min(host.vector_registers * 3 // 4 // vectors, 8))
        is_transposed = len(self.rows) == 1 and self.rows[0].left == 1 and self.rows[0].size > lanes
        packs_left = is_transposed and self.depth[-1].left * width >= _FAR_BYTES and self.depth[-1].size >= 32
        most_strips = max(1, _PANEL_BYTES * (1 + packs_left) // (vectors * lanes * width))
        return _Tile(lanes, vectors, rows, _evenly(_parts(columns, vectors * lanes), most_strips), packs_left)

    @property
    def chunks(self) -> int:
        return self.tiling.pieces * _size(self.batch) * self.tiling.blocks * self.tiling.panels

    @functools.cached_property
    def cost(self) -> float:
        tile, rows, depth = self._tile, _size(self.rows), _size(self.depth)
        vectors = _parts(self.columns.size, tile.vectors * tile.lanes) * tile.vectors
        per_packed = 1 if self.columns.right == 1 else 4 if self.depth[-1].right == 1 else 1.2 * tile.lanes
        packing = depth * vectors * per_packed * _parts(rows, _BLOCK_ROWS)
        return _size(self.batch) * (10 + 0.18 * rows * (depth + 8) * vectors + packing)

    def emit(self, module: Module, name: str) -> None:
        ProductEmitter(module, name, self.dtype, self.batch, self.rows, self.depth, self.columns, self.tiling)
