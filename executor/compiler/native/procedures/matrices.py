"""The three steps that all solves are made of, on float64: in plain loops for small matrices, and LAPACK for others."""

from typing import NamedTuple, TypeAlias

from tapewire.executor.compiler.native.llvm.foreign import call_fortran
from tapewire.executor.compiler.native.llvm.ir import Cell, IrFunction, Value
from tapewire.wire.dtypes import BOOL, DTYPES, FLOAT64, INT32, INT64

Position: TypeAlias = Value | int
# Up to this many rows, a call of LAPACK costs more than it saves.
SMALL = 10


class Matrix(NamedTuple):
    """A contiguous matrix in generated code. Reading or writing an element emits the load or the store."""

    code: IrFunction
    pointer: str
    rows: int
    columns: int
    by_columns: bool = False

    @property
    def T(self) -> "Matrix":
        return Matrix(self.code, self.pointer, self.columns, self.rows, not self.by_columns)

    def _at(self, i: Position, j: Position) -> str:
        major, minor, step = (j, i, self.rows) if self.by_columns else (i, j, self.columns)
        return self.code.at(self.code.at(self.pointer, major * step, FLOAT64), minor, FLOAT64)

    def get(self, i: Position, j: Position) -> Value:
        return self.code.load(self._at(i, j), FLOAT64)

    def set(self, i: Position, j: Position, value: Value | float) -> None:
        self.code.store(self._at(i, j), value if isinstance(value, Value) else self.code.constant(value, FLOAT64))

    def swap_rows(self, i: Value, k: Value) -> None:
        with self.code.loop(0, self.columns) as j:
            first, second = self.get(i, j), self.get(k, j)
            self.set(i, j, second)
            self.set(k, j, first)


def _letter(code: IrFunction, letter: str) -> Value:
    return code.constant(ord(letter), DTYPES["uint8"])


def cholesky(a: Matrix) -> Value:
    """Factors the lower triangle in place. It gives whether the matrix is not positive definite."""
    code, n = a.code, a.rows
    if n > SMALL:
        size, status = code.constant(n, INT32), code.stack("i64")
        call_fortran(code, "lapack", "dpotrf", _letter(code, "UL"[a.by_columns]), size, a.pointer, size, status)
        return code.load(status, INT32).ne(0)
    failed = Cell(code.constant(0, BOOL))
    with code.loop(0, n) as i, code.loop(0, i + 1) as j:
        rest = Cell(a.get(i, j))
        with code.span(0, j) as k:
            rest.set(rest.get() - a.get(i, k) * a.get(j, k))

        def on_diagonal() -> None:
            failed.set(failed.get() | (rest.get() <= 0))
            a.set(i, i, rest.get().intrinsic("sqrt"))

        code.either(i.eq(j), on_diagonal, lambda: a.set(i, j, rest.get() / a.get(j, j)))
    return failed.get()


def factor(a: Matrix, pivots: str) -> None:
    """LU with partial pivoting, in place and by columns. `pivots` gets the int32 row, from 1, that each swaps with."""
    code, n = a.code, a.rows
    if n > SMALL:
        size = code.constant(n, INT32)
        return call_fortran(code, "lapack", "dgetrf", size, size, a.pointer, size, pivots, code.stack("i64"))
    with code.loop(0, n) as k:
        best, largest = Cell(k), Cell(abs(a.get(k, k)))
        with code.span(k + 1, n) as i:
            size = abs(a.get(i, k))
            better = size > largest.get()
            best.set(better.select(i, best.get()))
            largest.set(better.select(size, largest.get()))
        code.store(code.at(pivots, k, INT32), (best.get() + 1).converted("trunc", INT32))
        a.swap_rows(k, best.get())
        pivot = a.get(k, k)
        with code.span(k + 1, n) as i:
            a.set(i, k, ratio := pivot.eq(0).select(a.get(i, k), a.get(i, k) / pivot))
            with code.loop(k + 1, n) as j:
                a.set(i, j, a.get(i, j) - ratio * a.get(k, j))


def pivot_of(code: IrFunction, pivots: str, row: Value) -> Value:
    return code.load(code.at(pivots, row, INT32), INT32).converted("sext", INT64) - 1


def substitute(a: Matrix, x: Matrix, lower: bool, unit_diagonal: bool = False, first: Value | None = None) -> None:
    """Replaces x, which is stored by rows, by the solution for one triangle of a.

    If a is not small, `first` may limit that to so many of x's columns.
    """
    code, n = a.code, a.rows
    if n > SMALL or (n > 2 and x.columns > 8 * SMALL):
        # To Fortran x is transposed, so the matrix divides it from the right.
        triangle, flip, diagonal = "UL"[lower == a.by_columns], "NT"[a.by_columns], "NU"[unit_diagonal]
        size, columns, one = code.constant(n, INT32), code.constant(x.columns, INT32), code.constant(1, FLOAT64)
        if x.columns == 1:
            flags = (_letter(code, letter) for letter in (triangle, "TN"[a.by_columns], diagonal))
            return call_fortran(code, "blas", "dtrsv", *flags, size, a.pointer, size, x.pointer, columns)
        flags = (_letter(code, letter) for letter in ("R", triangle, flip, diagonal))
        count = columns if first is None else first.converted("trunc", INT32)
        return call_fortran(code, "blas", "dtrsm", *flags, count, size, one, a.pointer, size, x.pointer, columns)
    with code.loop(0, n) as step, code.loop(0, x.columns) as j:
        i = step if lower else n - 1 - step
        rest = Cell(x.get(i, j))
        with code.span(0, i) if lower else code.span(i + 1, n) as k:
            rest.set(rest.get() - a.get(i, k) * x.get(k, j))
        x.set(i, j, rest.get() if unit_diagonal else rest.get() / a.get(i, i))
