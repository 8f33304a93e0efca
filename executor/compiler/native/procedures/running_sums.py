"""Running sums, added up in order as the kernel does."""

from dataclasses import dataclass

from tapewire.executor.compiler.native.llvm.elementwise import cast
from tapewire.executor.compiler.native.llvm.ir import Cell, IrFunction, Module
from tapewire.executor.compiler.native.procedures.procedure import Procedure
from tapewire.executor.ops.math.reductions import accumulator
from tapewire.wire.dtypes import DType

_MOST_LANES = 32


@dataclass(frozen=True)
class RunningSums(Procedure):
    """Along the middle axis of a contiguous tensor of the shape (outer, length, inner)."""

    dtype: DType
    outer: int
    length: int
    inner: int
    exclusive: bool
    reverse: bool

    @property
    def cost(self) -> float:
        return self.outer * self.length * (1 + 0.3 * self.inner)

    def emit(self, module: Module, name: str) -> None:
        code = IrFunction(module, name, "void", ["ptr", "ptr", "i64"], "noinline")
        source, target, _ = code.parameters
        dtype, wide = self.dtype, accumulator(self.dtype, self.length - self.exclusive)
        lanes = min(_MOST_LANES, 1 << (self.inner - 1).bit_length())
        with code.loop(0, self.outer) as block, code.loop(0, self.inner, lanes) as column:
            mask = column + code.steps(1, lanes) < self.inner if self.inner % lanes else None
            # Adding to -0 changes nothing, not even a zero's sign.
            total = Cell(code.constant(-0.0, wide).spread(lanes))
            with code.loop(0, self.length) as step:
                row = self.length - 1 - step if self.reverse else step
                offset = (block * self.length + row) * self.inner + column
                before = total.get()
                total.set(before + cast(code.load(code.at(source, offset, dtype), dtype, lanes, mask), wide))
                result = step.eq(0).select(0, before) if self.exclusive else total.get()
                code.store(code.at(target, offset, dtype), cast(result, dtype), mask)
        code.emit("ret void")
