"""Matrix products: tiles of the result are held in registers, against a packed panel of the right matrix."""

import functools
import math
from dataclasses import dataclass

from tapewire.executor.compiler.native.host import TargetCpu
from tapewire.executor.compiler.native.llvm.elementwise import minimum
from tapewire.executor.compiler.native.llvm.ir import Cell, IrFunction, Module, Value, type_name
from tapewire.executor.compiler.native.procedures.procedure import Procedure
from tapewire.wire.dtypes import INT64, DType, Shape

# A panel this deep stays near the core, and float32 is not summed for too long in one register.
_PANEL_DEPTH = 256
_BLOCK_ROWS = 384
_FEW_CHUNKS = 8


@dataclass(frozen=True)
class MatrixProduct(Procedure):
    """Takes the left, right and contiguous result. Steps are along the batch axes, then rows and columns."""

    dtype: DType
    batch: Shape
    rows: int
    depth: int
    columns: int
    left_steps: tuple[int, ...]
    right_steps: tuple[int, ...]
    host: TargetCpu

    @property
    def lanes(self) -> int:
        return min(self.host.vector_bytes // self.dtype.itemsize, 1 << (self.columns - 1).bit_length())

    @property
    def tile_vectors(self) -> int:
        return min(4 if self.host.vector_registers >= 32 else 2, -(-self.columns // self.lanes))

    @property
    def tile_rows(self) -> int:
        most = min(self.host.vector_registers * 3 // 4 // self.tile_vectors, 8)
        return -(-self.rows // -(-self.rows // most))

    @property
    def panels(self) -> int:
        return -(-self.columns // (self.tile_vectors * self.lanes))

    @functools.cached_property
    def block_rows(self) -> int:
        blocks = -(-self.rows // _BLOCK_ROWS)
        if self.cost > 50_000:
            blocks = max(blocks, min(_FEW_CHUNKS // (self.panels * math.prod(self.batch)), self.rows // 64))
        return -(-self.rows // (blocks * self.tile_rows)) * self.tile_rows

    @property
    def chunks(self) -> int:
        return math.prod(self.batch) * self.panels * -(-self.rows // self.block_rows)

    @property
    def cost(self) -> float:
        vectors = self.panels * self.tile_vectors
        packing = self.depth * vectors * (1 if self.right_steps[-1] == 1 else 1.2 * self.lanes)
        return math.prod(self.batch) * (10 + 0.18 * self.rows * (self.depth + 8) * vectors + packing)

    def emit(self, module: Module, name: str) -> None:
        _ProductEmitter(module, self, name)


class _ProductEmitter:
    """Writes a product into a module as the function `name`, as soon as it is made. A call does one chunk."""

    def __init__(self, module: Module, product: MatrixProduct, name: str) -> None:
        self._product = p = product
        self._code = code = IrFunction(module, name, "void", ["ptr", "ptr", "ptr", "i64"], "noinline")
        left, right, result, chunk = code.parameters
        self._width = width = p.tile_vectors * p.lanes
        rest, panel = _divide(Value(code, chunk, INT64), p.panels)
        rest, block = _divide(rest, -(-p.rows // p.block_rows))
        result = code.at(result, rest * (p.rows * p.columns) + panel * width, p.dtype)
        for axis in reversed(range(len(p.batch))):
            rest, index = _divide(rest, p.batch[axis])
            left = code.at(left, index * p.left_steps[axis], p.dtype)
            right = code.at(right, index * p.right_steps[axis], p.dtype)
        right = code.at(right, panel * (width * p.right_steps[-1]), p.dtype)
        self._masks: list[Value | None] = [None] * p.tile_vectors
        if p.columns % width and p.lanes > 1:
            starts = (panel * width + v * p.lanes for v in range(p.tile_vectors))
            self._masks = [start + code.steps(1, p.lanes) < p.columns for start in starts]

        slab = -(-p.depth // -(-p.depth // _PANEL_DEPTH))
        self._panel = code.stack(f"[{slab * width} x {type_name(p.dtype)}]", 64)
        first_row = block * p.block_rows
        last_row = minimum(first_row + p.block_rows, p.rows)
        with code.loop(0, p.depth, slab) as start:
            depth = minimum(p.depth - start, slab)
            self._pack(code.at(right, start * p.right_steps[-2], p.dtype), depth)
            with code.loop(first_row, last_row, p.tile_rows) as row:
                source = code.at(left, row * p.left_steps[-2] + start * p.left_steps[-1], p.dtype)
                target = code.at(result, row * p.columns, p.dtype)
                tile = functools.partial(self._tile, source, target, depth, start if slab < p.depth else None)
                if short := p.rows % p.tile_rows:
                    code.either(row < p.rows - short, lambda: tile(p.tile_rows), lambda: tile(short))
                else:
                    tile(p.tile_rows)
        code.emit("ret void")

    def _pack(self, right: str, depth: Value) -> None:
        p, code = self._product, self._code
        with code.loop(0, depth) as k:
            for v, mask in enumerate(self._masks):
                source = code.at(right, k * p.right_steps[-2] + v * p.lanes * p.right_steps[-1], p.dtype)
                target = code.at(self._panel, k * self._width + v * p.lanes, p.dtype)
                code.store(target, code.load(source, p.dtype, p.lanes, mask, p.right_steps[-1]))

    def _tile(self, left: str, result: str, depth: Value, start: Value | None, rows: int) -> None:
        """`start` is how deep the earlier panels went, if there can be any."""
        p, code = self._product, self._code
        zero = code.constant(0, p.dtype).spread(p.lanes)
        sums = [[Cell(zero) for _ in self._masks] for _ in range(rows)]
        with code.loop(0, depth) as k:
            column = code.at(left, k * p.left_steps[-1], p.dtype)
            packed = code.at(self._panel, k * self._width, p.dtype)
            vectors = [code.load(code.at(packed, v * p.lanes, p.dtype), p.dtype, p.lanes) for v in range(len(sums[0]))]
            for i, row in enumerate(sums):
                factor = code.load(code.at(column, i * p.left_steps[-2], p.dtype), p.dtype).spread(p.lanes)
                for total, vector in zip(row, vectors, strict=True):
                    total.set(factor.fma(vector, total.get()))
        places = [
            (code.at(result, i * p.columns + v * p.lanes, p.dtype), total, mask)
            for i, row in enumerate(sums)
            for v, (total, mask) in enumerate(zip(row, self._masks, strict=True))
        ]

        def add_earlier() -> None:
            for pointer, total, mask in places:
                total.set(total.get() + code.load(pointer, p.dtype, p.lanes, mask))

        if start is not None:
            code.either(start > 0, add_earlier, None)
        for pointer, total, mask in places:
            code.store(pointer, total.get(), mask)


def _divide(x: Value, by: int) -> tuple[Value, Value]:
    return x.binary("udiv", by), x.binary("urem", by)
