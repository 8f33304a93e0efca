"""A table of powers, such as the Vandermonde matrix `t[:, None] ** arange(n)`."""

import math
from dataclasses import dataclass

from tapewire.executor.compiler.native.llvm import elementary, elementwise
from tapewire.executor.compiler.native.llvm.ir import Cell, IrFunction, Module, Value
from tapewire.executor.compiler.native.procedures.procedure import Procedure, chunk_count
from tapewire.wire.dtypes import FLOAT64, INT64, DType

# After this many multiplications a power is computed afresh, as their errors cannot be kept once it underflows.
_LONGEST_RUN = 64


@dataclass(frozen=True)
class PowerTable(Procedure):
    """Takes contiguous bases and exponents, and gives a row of powers for each exponent. It needs FMA.

    Where the exponents count up, each row is the last times the bases. The rounding errors of those products are
    carried along and added back, so it is as accurate as any other power.
    """

    dtype: DType
    bases: int
    exponents: int
    vector_bytes: int

    @property
    def _lanes(self) -> int:
        return min(self.vector_bytes // 2, 1 << (self.bases - 1).bit_length())

    @property
    def cost(self) -> float:
        return self.bases * (3 + 0.5 * self.exponents)

    @property
    def chunks(self) -> int:
        return chunk_count(self.cost, -(-self.bases // self._lanes))

    def emit(self, module: Module, name: str) -> None:
        code = IrFunction(module, name, "void", ["ptr", "ptr", "ptr", "i64"], "noinline")
        chunk, lanes = Value(code, code.parameters[-1], INT64), self._lanes
        first, last = ((k * -(-self.bases // lanes)).binary("udiv", self.chunks) * lanes for k in (chunk, chunk + 1))
        with code.loop(first, last, lanes) as column:
            self._columns(code, column)
        code.emit("ret void")

    def _columns(self, code: IrFunction, column: Value) -> None:
        (bases, exponents, table, _), dtype, lanes = code.parameters, self.dtype, self._lanes
        mask = column + code.steps(1, lanes) < self.bases if self.bases % lanes else None
        x = elementwise.cast(code.load(code.at(bases, column, dtype), dtype, lanes, mask), FLOAT64)
        log = elementary.log_high(x), elementary.log_low(x)
        power, error, previous = Cell(x), Cell(x), Cell(code.constant(math.nan, FLOAT64))
        with code.loop(0, self.exponents) as row:
            y = elementwise.cast(code.load(code.at(exponents, row, dtype), dtype), FLOAT64)

            def multiply() -> None:
                product = power.get() * x
                error.set(error.get().fma(x, power.get().fma(x, -product)))
                power.set(product)

            def start() -> None:
                power.set(elementary.power_from_log(x, *log, y))
                error.set(x.like(0))

            # From a negative exponent, a power that is out of range could come back into it.
            follows = y.intrinsic("floor").eq(y) & (y >= 1) & (y < 2.0**53) & (y - 1).eq(previous.get())
            code.either(follows & (row & (_LONGEST_RUN - 1)).ne(0), multiply, start)
            previous.set(y)
            result = (abs(power.get()) < math.inf).select(power.get() + error.get(), power.get())
            result = elementwise.cast(result.intrinsic("copysign", power.get()), dtype)
            code.store(code.at(table, row * self.bases + column, dtype), result, mask)
