"""Factorisations and solves of a batch of contiguous float64 matrices. Each follows its NumPy kernel."""

import abc
import math
from dataclasses import dataclass

from tapewire.executor.compiler.native.llvm.elementwise import maximum
from tapewire.executor.compiler.native.llvm.foreign import from_c
from tapewire.executor.compiler.native.llvm.ir import Cell, IrFunction, Module, Value
from tapewire.executor.compiler.native.procedures import matrices
from tapewire.executor.compiler.native.procedures.matrices import SMALL, Matrix
from tapewire.executor.compiler.native.procedures.procedure import Procedure, chunk_count
from tapewire.executor.ops.math.linalg import SUSPECT
from tapewire.executor.ops.spec import Spec, spec
from tapewire.wire.dtypes import BOOL, FLOAT64, INT64

# BLAS packs the matrix again for each block of right-hand sides.
_BLOCK_COLUMNS = 64


@dataclass(frozen=True)
class OnMatrices(Procedure):
    """Does the same to each of `count` square matrices. Its last output is scratch, of which each chunk has a row."""

    count: int
    size: int
    # Of the right-hand side, if there is one.
    columns: int = 0

    @property
    @abc.abstractmethod
    def _layout(self) -> tuple[list[Spec], list[Spec]]:
        """What it reads and what it writes, for one matrix."""

    @property
    @abc.abstractmethod
    def _multiplications(self) -> float: ...

    @abc.abstractmethod
    def _one(self, code: IrFunction, *pointers: str) -> None:
        """Takes what `_layout` lists, and then the scratch."""

    @property
    def _scratch(self) -> int:
        """In float64."""
        return 1

    @property
    def outputs(self) -> list[Spec]:
        results = [x.with_shape((self.count, *x.shape)) for x in self._layout[1]]
        return [*results, spec(FLOAT64, (self.chunks, self._scratch))]

    @property
    def cost(self) -> float:
        n, elements = self.size, self.size * (self.size + self.columns)
        each = 1.0 * self._multiplications + 10 * n if n <= SMALL else 300 + 0.05 * self._multiplications
        return self.count * (each + 2 * elements)

    @property
    def chunks(self) -> int:
        return chunk_count(self.cost, self.count)

    def emit(self, module: Module, name: str) -> None:
        parts = [x for side in self._layout for x in side]
        code = IrFunction(module, name, "void", ["ptr"] * (len(parts) + 1) + ["i64"], "noinline")
        *pointers, scratch, chunk_name = code.parameters
        chunk = Value(code, chunk_name, INT64)
        first, last = ((k * self.count).binary("udiv", self.chunks) for k in (chunk, chunk + 1))
        with code.loop(first, last) as index:
            own = [code.at(pointer, index * x.nbytes) for pointer, x in zip(pointers, parts, strict=True)]
            self._one(code, *own, code.at(scratch, chunk * self._scratch, FLOAT64))
        code.emit("ret void")

    @property
    def _square(self) -> Spec:
        return spec(FLOAT64, (self.size, self.size))

    @property
    def _lu(self) -> Spec:
        return spec(FLOAT64, (self.size + 1, self.size))

    @property
    def _sides(self) -> Spec:
        return spec(FLOAT64, (self.size, self.columns))


class _Lu:
    """The LU factors of a matrix, and then its pivots, in one block of memory."""

    def __init__(self, code: IrFunction, pointer: str, size: int) -> None:
        self._code, self._size = code, size
        self.factors = Matrix(code, pointer, size, size, by_columns=True)
        self.pivots = code.at(pointer, size * size, FLOAT64)

    def pivot(self, row: Value) -> Value:
        return matrices.pivot_of(self._code, self.pivots, row)

    def solve(self, x: Matrix, adjoint: bool = False) -> None:
        if adjoint:
            matrices.substitute(self.factors.T, x, lower=True)
            matrices.substitute(self.factors.T, x, lower=False, unit_diagonal=True)
        with self._code.loop(0, self._size) as step:
            i = self._size - 1 - step if adjoint else step
            x.swap_rows(i, self.pivot(i))
        if not adjoint:
            matrices.substitute(self.factors, x, lower=True, unit_diagonal=True)
            matrices.substitute(self.factors, x, lower=False)

    def invert(self, a: Matrix, inverse: Matrix) -> Value:
        """It gives how far rounding the entries of a could move its determinant, in units of that rounding."""
        code, n = self._code, self._size
        with code.loop(0, n) as i, code.loop(0, n) as j:
            inverse.set(i, j, i.eq(j).select(1, code.constant(0, FLOAT64)))
        self.solve(inverse)
        total = Cell(code.constant(0, FLOAT64))
        with code.loop(0, n) as i, code.loop(0, n) as j:
            total.set(total.get() + abs(inverse.get(i, j) * a.get(j, i)))
        sensitivity = (total.get() < math.inf).select(total.get(), 0)
        return _has_zero_on_diagonal(self.factors).select(math.inf, sensitivity)


def _has_zero_on_diagonal(a: Matrix) -> Value:
    found = Cell(a.code.constant(0, BOOL))
    with a.code.loop(0, a.rows) as i:
        found.set(found.get() | a.get(i, i).eq(0))
    return found.get()


_NUMBER = spec(FLOAT64, ())


@dataclass(frozen=True)
class Cholesky(OnMatrices):
    """Gives the lower factor."""

    @property
    def _layout(self) -> tuple[list[Spec], list[Spec]]:
        return [self._square], [self._square]

    @property
    def _multiplications(self) -> float:
        return self.size**3 / 6

    def _one(self, code: IrFunction, *pointers: str) -> None:
        n = self.size
        a, factor = (Matrix(code, pointer, n, n) for pointer in pointers[:2])
        with code.loop(0, n) as i, code.loop(0, n) as j:
            factor.set(i, j, (j <= i).select(a.get(i, j), 0))

        def spoil() -> None:
            with code.loop(0, n) as i, code.loop(0, i + 1) as j:
                factor.set(i, j, math.nan)

        code.either(matrices.cholesky(factor), spoil, None)


@dataclass(frozen=True)
class TriangularSolve(OnMatrices):
    """Gives the solution, and whether the diagonal has a zero."""

    lower: bool = True
    adjoint: bool = False

    @property
    def _layout(self) -> tuple[list[Spec], list[Spec]]:
        return [self._square, self._sides], [self._sides, spec(BOOL, ())]

    @property
    def _multiplications(self) -> float:
        return self.size**2 * self.columns / 2

    def _one(self, code: IrFunction, *pointers: str) -> None:
        matrix, sides, solution, singular, _ = pointers
        a, x = Matrix(code, matrix, self.size, self.size, self.adjoint), Matrix(code, solution, self.size, self.columns)
        code.store(singular, _has_zero_on_diagonal(a))
        code.copy(solution, sides, self._sides.nbytes)
        matrices.substitute(a, x, self.lower != self.adjoint)

    @property
    def _blocks(self) -> int:
        """Threads share one large solve by its right-hand sides."""
        return chunk_count(self.cost, self.columns // _BLOCK_COLUMNS) if self.count == 1 and self.size > SMALL else 1

    @property
    def chunks(self) -> int:
        return max(self._blocks, super().chunks)

    def emit(self, module: Module, name: str) -> None:
        if self._blocks == 1:
            return super().emit(module, name)
        code = IrFunction(module, name, "void", ["ptr"] * 5 + ["i64"], "noinline")
        (matrix, sides, solution, singular), chunk = code.parameters[:4], Value(code, code.parameters[-1], INT64)
        start, end = ((k * self.columns).binary("udiv", self._blocks) for k in (chunk, chunk + 1))
        a = Matrix(code, matrix, self.size, self.size, self.adjoint)
        b, x = (Matrix(code, code.at(p, start, FLOAT64), self.size, self.columns) for p in (sides, solution))
        code.either(chunk.eq(0), lambda: code.store(singular, _has_zero_on_diagonal(a)), None)
        with code.loop(0, self.size) as i, code.loop(0, end - start) as j:
            x.set(i, j, b.get(i, j))
        matrices.substitute(a, x, self.lower != self.adjoint, first=end - start)
        code.emit("ret void")


@dataclass(frozen=True)
class Factor(OnMatrices):
    """Gives the LU factors with their pivots, which the procedures below take, and so can share."""

    @property
    def _layout(self) -> tuple[list[Spec], list[Spec]]:
        return [self._square], [self._lu]

    @property
    def _multiplications(self) -> float:
        return self.size**3 / 3

    def _one(self, code: IrFunction, *pointers: str) -> None:
        n = self.size
        a, lu = Matrix(code, pointers[0], n, n), _Lu(code, pointers[1], n)
        with code.loop(0, n) as j, code.loop(0, n) as i:
            lu.factors.set(i, j, a.get(i, j))
        matrices.factor(lu.factors, lu.pivots)


@dataclass(frozen=True)
class LogDeterminant(OnMatrices):
    """Gives the determinant's sign, and the logarithm of its size."""

    @property
    def _layout(self) -> tuple[list[Spec], list[Spec]]:
        return [self._lu], [_NUMBER, _NUMBER]

    @property
    def _multiplications(self) -> float:
        return self.size

    def _one(self, code: IrFunction, *pointers: str) -> None:
        factors, sign_at, log_at, _ = pointers
        lu = _Lu(code, factors, self.size)
        sign, log = Cell(code.constant(1, FLOAT64)), Cell(code.constant(0, FLOAT64))
        with code.loop(0, self.size) as i:
            entry = lu.factors.get(i, i)
            sign.set(((entry < 0) ^ lu.pivot(i).ne(i)).select(-sign.get(), sign.get()))
            log.set(log.get() + from_c("log", abs(entry)))
        singular = _has_zero_on_diagonal(lu.factors)
        code.store(sign_at, singular.select(0, sign.get()))
        code.store(log_at, singular.select(-math.inf, log.get()))


@dataclass(frozen=True)
class Inverse(OnMatrices):
    """Gives the inverse, and the determinant's sensitivity."""

    @property
    def _layout(self) -> tuple[list[Spec], list[Spec]]:
        return [self._square, self._lu], [self._square, _NUMBER]

    @property
    def _multiplications(self) -> float:
        return self.size**3

    def _one(self, code: IrFunction, *pointers: str) -> None:
        matrix, factors, result, sensitivity, _ = pointers
        a, inverse = (Matrix(code, pointer, self.size, self.size) for pointer in (matrix, result))
        code.store(sensitivity, _Lu(code, factors, self.size).invert(a, inverse))


@dataclass(frozen=True)
class Solve(OnMatrices):
    """Gives the solution, and the determinant's sensitivity, or 0 where a probe shows that it is small.

    Its last input is the probe: a number of about 1 for each row.
    """

    adjoint: bool = False

    @property
    def _layout(self) -> tuple[list[Spec], list[Spec]]:
        # With no bytes, the probe is the same for every matrix.
        return [self._square, self._lu, self._sides, spec(FLOAT64, (0,))], [self._sides, _NUMBER]

    @property
    def _multiplications(self) -> float:
        return self.size**2 * (self.columns + 3)

    @property
    def _scratch(self) -> int:
        return self._lu.size

    def _one(self, code: IrFunction, *pointers: str) -> None:
        matrix, factors, sides, probe, solution, sensitivity, scratch = pointers
        n = self.size
        a, lu = Matrix(code, matrix, n, n), _Lu(code, factors, n)
        code.copy(solution, sides, self._sides.nbytes)
        lu.solve(Matrix(code, solution, n, self.columns), self.adjoint)
        code.store(sensitivity, code.constant(0, FLOAT64))
        suspect = _has_zero_on_diagonal(lu.factors) | _cancels(a, lu, self.adjoint, Matrix(code, probe, n, 1), scratch)
        code.either(suspect, lambda: code.store(sensitivity, lu.invert(a, Matrix(code, scratch, n, n))), None)


def _cancels(a: Matrix, lu: _Lu, adjoint: bool, probe: Matrix, scratch: str) -> Value:
    """Whether the terms of some row are far larger than their sum, at the solution for the scaled probe."""
    code, n, a = a.code, a.rows, a.T if adjoint else a
    x, scales = Matrix(code, scratch, n, 1), Matrix(code, code.at(scratch, n, FLOAT64), n, 1)
    with code.loop(0, n) as i:
        largest = Cell(code.constant(0, FLOAT64))
        with code.loop(0, n) as j:
            largest.set(maximum(abs(a.get(i, j)), largest.get()))
        scales.set(i, 0, largest.get())
        x.set(i, 0, largest.get() * probe.get(i, 0))
    lu.solve(x, adjoint)
    found = Cell(code.constant(0, BOOL))
    with code.loop(0, n) as i:
        total = Cell(code.constant(0, FLOAT64))
        with code.loop(0, n) as j:
            total.set(total.get() + abs(a.get(i, j) * x.get(j, 0)))
        found.set(found.get() | (total.get() > scales.get(i, 0) * SUSPECT))
    return found.get()
