"""Writes a matrix product: tiles of the result are held in registers, against a packed panel of the right matrix.

`products.py` defines the words, and chooses the sizes.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tapewire.executor.compiler.native.llvm.elementwise import minimum
from tapewire.executor.compiler.native.llvm.ir import Cell, IrFunction, Module, Value, transposed, type_name
from tapewire.wire.dtypes import INT64, DType

# The left matrix is packed this many tiles at a time.
_GROUP_TILES = 8


class Axis(NamedTuple):
    """Its size, and how far one step along it moves in each operand."""

    size: int
    left: int
    right: int


class Tiling(NamedTuple):
    # The size of each part, in the parts that it is made of.
    lanes: int
    tile_vectors: int
    tile_rows: int
    panel_strips: int
    packs_left: bool
    packs_right: bool
    run_length: int
    slab_runs: int
    piece_runs: int
    block_tiles: int
    # How many there are in one matrix.
    runs: int
    tiles: int
    panels: int
    blocks: int
    pieces: int


class _Run(NamedTuple):
    """Where it starts in each operand and in the slab, and its length."""

    left: Value
    right: Value
    place: Value
    length: Value | int


class ProductEmitter:
    """Writes a product into a module as the function `name`, as soon as it is made. A call does one chunk."""

    def __init__(
        self,
        module: Module,
        name: str,
        dtype: DType,
        batch: Sequence[Axis],
        rows: Sequence[Axis],
        depth: Sequence[Axis],
        columns: Axis,
        tiling: Tiling,
    ) -> None:
        self._dtype, self._rows, self._depth, self._columns, self._tiling = dtype, rows, depth, columns, tiling
        self._code = code = IrFunction(module, name, "void", ["ptr", "ptr", "ptr", "i64"], "noinline")
        self._width = tiling.tile_vectors * tiling.lanes
        self._row_tiles = -(-rows[-1].size // tiling.tile_rows)
        left, right, result, chunk = code.parameters
        rest, panel = _divide(Value(code, chunk, INT64), tiling.panels)
        matrix, block = _divide(rest, tiling.blocks)
        to_left, to_right, piece = _offsets(matrix, batch)
        self._left, self._right = self._at(left, to_left), self._at(right, to_right)
        self._result = self._at(result, matrix * (tiling.tiles // self._row_tiles * rows[-1].size * columns.size))
        self._first_column = panel * (tiling.panel_strips * self._width)

        # A packing that transposes writes whole squares, and so a little past the end.
        self._slab = tiling.slab_runs * tiling.run_length
        self._panel = self._space((tiling.panel_strips * self._slab + tiling.lanes) * self._width)
        first_run, first_tile = piece * tiling.piece_runs, block * tiling.block_tiles
        last_tile = minimum(first_tile + tiling.block_tiles, tiling.tiles)
        with code.loop(first_run, minimum(first_run + tiling.piece_runs, tiling.runs), tiling.slab_runs) as self._start:
            self._is_later = self._start > first_run if tiling.piece_runs > tiling.slab_runs else None
            if tiling.packs_right:
                self._pack_right()
            if tiling.packs_left:
                with code.loop(first_tile, last_tile, _GROUP_TILES) as group:
                    self._multiply(group, minimum(group + _GROUP_TILES, last_tile))
            else:
                self._multiply(first_tile, last_tile)
        code.emit("ret void")

    def _at(self, pointer: str, offset: Value | int) -> str:
        return self._code.at(pointer, offset, self._dtype)

    def _space(self, size: int) -> str:
        return self._code.stack(f"[{size} x {type_name(self._dtype)}]", 64)

    def _masks(self, first: Value, vectors: int, size: int) -> list[Value | None]:
        """For vectors in a row from `first` on, the lanes that are below `size`."""
        lanes = self._tiling.lanes
        return [first + v * lanes + self._code.steps(1, lanes) < size for v in range(vectors)]

    @contextlib.contextmanager
    def _each_run(self) -> Iterator[_Run]:
        """Of the slab."""
        tiling, (*outer, inner) = self._tiling, self._depth
        is_full = tiling.runs % tiling.slab_runs == 0
        count = tiling.slab_runs if is_full else minimum(tiling.runs - self._start, tiling.slab_runs)
        with self._code.loop(0, count) as i:
            rest, part = _divide(self._start + i, -(-inner.size // tiling.run_length))
            (left, right, _), first = _offsets(rest, outer), part * tiling.run_length
            is_ragged = inner.size % tiling.run_length
            length = minimum(inner.size - first, tiling.run_length) if is_ragged else tiling.run_length
            yield _Run(left + first * inner.left, right + first * inner.right, i * tiling.run_length, length)

    @contextlib.contextmanager
    def _each_strip(self) -> Iterator[tuple[Value, str, list[Value | None]]]:
        """Of the panel: its first column, where it is packed, and the masks of its vectors."""
        tiling, width, size = self._tiling, self._width, self._columns.size
        whole = tiling.panel_strips * width
        is_full = tiling.panel_strips == 1 or size % whole == 0
        with self._code.loop(0, whole if is_full else minimum(size - self._first_column, whole), width) as offset:
            column, vectors = self._first_column + offset, tiling.tile_vectors
            masks: list[Value | None] = self._masks(column, vectors, size) if size % width else [None] * vectors
            strip = self._at(self._panel, offset * self._slab) if tiling.packs_right else self._at(self._right, column)
            yield column, strip, masks

    def _pack_right(self) -> None:
        code, lanes, across, down = self._code, self._tiling.lanes, self._columns.right, self._depth[-1].right
        with self._each_strip() as (column, strip, masks), self._each_run() as run:
            source, target = self._at(self._right, run.right), self._at(strip, run.place * self._width)
            if across != 1 == down and self._tiling.run_length >= lanes // 2:
                return self._pack_transposed(source, target, column, run.length)
            with code.loop(0, run.length) as k:
                for v, mask in enumerate(masks):
                    pointer = self._at(source, k * down + (column + v * lanes) * across)
                    vector = code.load(pointer, self._dtype, lanes, mask, across)
                    code.store(self._at(target, k * self._width + v * lanes), vector)

    def _pack_transposed(self, source: str, target: str, column: Value, length: Value | int) -> None:
        """By squares that are turned in registers. Past the last column, it repeats that."""
        code, lanes, columns = self._code, self._tiling.lanes, self._columns
        with code.loop(0, self._width, lanes) as offset, code.loop(0, length, lanes) as k:
            mask = None if isinstance(length, int) and length % lanes == 0 else k + code.steps(1, lanes) < length
            starts = (minimum(column + offset + j, columns.size - 1) * columns.right + k for j in range(lanes))
            square = [code.load(self._at(source, start), self._dtype, lanes, mask) for start in starts]
            for i, vector in enumerate(transposed(square)):
                code.store(self._at(target, (k + i) * self._width + offset), vector)

    def _pack_left(self, first_row: Value) -> tuple[str, int]:
        """A copy of the slab of a group of tiles, and the step along its depth."""
        code, lanes = self._code, self._tiling.lanes
        vectors = -(-_GROUP_TILES * self._tiling.tile_rows // lanes)
        step = (vectors | 1) * lanes  # an odd number of vectors spreads over the cache
        packed, masks = self._space(self._slab * step), self._masks(first_row, vectors, self._rows[0].size)
        with self._each_run() as run, code.loop(0, run.length) as k:
            source = self._at(self._left, run.left + k * self._depth[-1].left + first_row)
            for v, mask in enumerate(masks):
                vector = code.load(self._at(source, v * lanes), self._dtype, lanes, mask)
                code.store(self._at(packed, (run.place + k) * step + v * lanes), vector)
        return packed, step

    def _multiply(self, first_tile: Value, last_tile: Value) -> None:
        """These tiles of the panel, over the slab."""
        code, height, (*outer, inner) = self._code, self._tiling.tile_rows, self._rows
        packed, step = self._pack_left(first_tile * height) if self._tiling.packs_left else (None, None)
        with self._each_strip() as (column, strip, masks), code.loop(first_tile, last_tile) as tile:
            line, position = _divide(tile, self._row_tiles)
            row = position * height
            if packed is None:
                left = self._at(self._left, _offsets(line, outer)[0] + row * inner.left)
            else:
                left = self._at(packed, row - first_tile * height)
            result = self._at(self._result, (line * inner.size + row) * self._columns.size + column)
            emit = functools.partial(self._tile, left, step, strip, result, masks)
            if short := inner.size % height:
                code.either(row < inner.size - short, lambda: emit(height), lambda: emit(short))
            else:
                emit(height)

    def _tile(
        self, left: str, packed_step: int | None, strip: str, result: str, masks: Sequence[Value | None], rows: int
    ) -> None:
        code, dtype, lanes = self._code, self._dtype, self._tiling.lanes
        zero = code.constant(0, dtype).spread(lanes)
        sums = [[Cell(zero) for _ in masks] for _ in range(rows)]

        def add_terms(run: _Run, k: Value) -> None:
            offset = (run.place + k) * packed_step if packed_step else run.left + k * self._depth[-1].left
            down = (run.place + k) * self._width if self._tiling.packs_right else run.right + k * self._depth[-1].right
            column, line = self._at(left, offset), self._at(strip, down)
            vectors = [code.load(self._at(line, v * lanes), dtype, lanes) for v in range(len(masks))]
            for i, row in enumerate(sums):
                factor = code.load(self._at(column, i * self._rows[-1].left), dtype).spread(lanes)
                for total, vector in zip(row, vectors, strict=True):
                    total.set(factor.fma(vector, total.get()))

        with self._each_run() as run:
            # With few registers a tile is small, and the loop's own instructions count.
            is_even = isinstance(run.length, int) and run.length % 2 == 0
            count = 2 if is_even and code.module.host.vector_registers < 32 else 1
            with code.loop(0, run.length, count) as k:
                for ahead in range(count):
                    add_terms(run, k + ahead)
        places = [
            (self._at(result, i * self._columns.size + v * lanes), total, mask)
            for i, row in enumerate(sums)
            for v, (total, mask) in enumerate(zip(row, masks, strict=True))
        ]

        def add_earlier() -> None:
            for pointer, total, mask in places:
                total.set(total.get() + code.load(pointer, dtype, lanes, mask))

        if self._is_later is not None:
            code.either(self._is_later, add_earlier, None)
        for pointer, total, mask in places:
            code.store(pointer, total.get(), mask)


def _divide(x: Value, by: int) -> tuple[Value, Value]:
    return (x, x.like(0)) if by == 1 else (x.binary("udiv", by), x.binary("urem", by))


def _offsets(index: Value, axes: Sequence[Axis]) -> tuple[Value, Value, Value]:
    """Of an index along these axes together, in each operand; and how often it has gone round them."""
    left = right = index.like(0)
    for axis in reversed(axes):
        index, position = _divide(index, axis.size)
        left, right = left + position * axis.left, right + position * axis.right
    return left, right, index
