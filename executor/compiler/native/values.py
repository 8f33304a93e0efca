"""Scalars and vectors in generated code, with operators that emit instructions."""

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from tapewire.wire.dtypes import BOOL, DType

if TYPE_CHECKING:
    from tapewire.executor.compiler.native.ir import Function

Operand: TypeAlias = "Value | float"


def is_real(dtype: DType) -> bool:
    """float16 is only ever moved, as bits."""
    return dtype.kind == "f" and dtype.itemsize > 2


def type_name(dtype: DType, lanes: int = 1) -> str:
    if is_real(dtype):
        scalar = "float" if dtype.itemsize == 4 else "double"
    else:
        scalar = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def suffix(dtype: DType, lanes: int) -> str:
    """How the names of intrinsics spell a type."""
    scalar = f"f{8 * dtype.itemsize}" if is_real(dtype) else type_name(dtype)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def literal(number: float, dtype: DType) -> str:
    if not is_real(dtype):
        return str(int(number))
    return "0x" + struct.pack(">d", float(dtype.type(number))).hex().upper()


class Value:
    """A scalar beside a vector is repeated across its lanes; a Python number takes its neighbour's dtype."""

    __slots__ = ("code", "dtype", "lanes", "name")

    def __init__(self, code: "Function", name: str, dtype: DType, lanes: int = 1) -> None:
        self.code = code
        self.name = name
        self.dtype = dtype
        self.lanes = lanes

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Operand) -> "Value":
        return other if isinstance(other, Value) else self.code.constant(other, self.dtype)

    def spread(self, lanes: int) -> "Value":
        if lanes <= self.lanes:
            return self
        if not self.name.startswith("%"):
            return Value(self.code, f"splat ({self})", self.dtype, lanes)
        vector = type_name(self.dtype, lanes)
        first = self.code.assign(f"insertelement {vector} poison, {self}, i32 0")
        text = f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.code.value(text, self.dtype, lanes)

    def shuffled(self, order: Sequence[int]) -> "Value":
        """A position just past the last lane gives zero."""
        if len(order) == 1:
            return self.code.value(f"extractelement {self}, i32 {order[0]}", self.dtype)
        picks = ", ".join(f"i32 {lane}" for lane in order)
        text = f"shufflevector {self}, {self.type} zeroinitializer, <{len(order)} x i32> <{picks}>"
        return self.code.value(text, self.dtype, len(order))

    def binary(self, instruction: str, other: Operand, dtype: DType | None = None) -> "Value":
        right = self.like(other)
        lanes = max(self.lanes, right.lanes)
        text = f"{instruction} {self.spread(lanes)}, {right.spread(lanes).name}"
        return self.code.value(text, self.dtype if dtype is None else dtype, lanes)

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        operands = [self, *map(self.like, others)]
        lanes = max(x.lanes for x in operands)
        full_name = f"llvm.{name}.{suffix(self.dtype, lanes)}"
        returned = self.code.call(type_name(self.dtype, lanes), full_name, *(x.spread(lanes) for x in operands))
        return Value(self.code, returned, self.dtype, lanes)

    def converted(self, instruction: str, dtype: DType) -> "Value":
        return self.code.value(f"{instruction} {self} to {type_name(dtype, self.lanes)}", dtype, self.lanes)

    def bits(self) -> "Value":
        return self.converted("bitcast", np.dtype(f"i{self.dtype.itemsize}"))

    def select(self, then: Operand, otherwise: Operand) -> "Value":
        typed = then if isinstance(then, Value) else otherwise
        assert isinstance(typed, Value)
        a, b = typed.like(then), typed.like(otherwise)
        lanes = max(self.lanes, a.lanes, b.lanes)
        return self.code.value(f"select {self}, {a.spread(lanes)}, {b.spread(lanes)}", a.dtype, lanes)

    def any(self) -> "Value":
        if self.lanes == 1:
            return self
        return Value(self.code, self.code.call("i1", f"llvm.vector.reduce.or.v{self.lanes}i1", self), BOOL)

    def fma(self, factor: Operand, addend: Operand) -> "Value":
        return self.intrinsic("fma", factor, addend)

    def is_nan(self) -> "Value":
        return self.ne(self)

    def eq(self, other: Operand) -> "Value":
        return self.binary("fcmp oeq" if is_real(self.dtype) else "icmp eq", other, BOOL)

    def ne(self, other: Operand) -> "Value":
        return self.binary("fcmp une" if is_real(self.dtype) else "icmp ne", other, BOOL)

    def within(self, size: int) -> "Value":
        """0 <= self < size."""
        return self.binary("icmp ult", size, BOOL)

    def _ordered(self, relation: str, other: Operand) -> "Value":
        kind = "fcmp o" if is_real(self.dtype) else "icmp s" if self.dtype.kind == "i" else "icmp u"
        return self.binary(kind + relation, other, BOOL)

    def __lt__(self, other: Operand) -> "Value":
        return self._ordered("lt", other)

    def __le__(self, other: Operand) -> "Value":
        return self._ordered("le", other)

    def __gt__(self, other: Operand) -> "Value":
        return self._ordered("gt", other)

    def __ge__(self, other: Operand) -> "Value":
        return self._ordered("ge", other)

    def __add__(self, other: Operand) -> "Value":
        return self.binary("fadd" if is_real(self.dtype) else "or" if self.dtype == BOOL else "add", other)

    def __sub__(self, other: Operand) -> "Value":
        return self.binary("fsub" if is_real(self.dtype) else "sub", other)

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __mul__(self, other: Operand) -> "Value":
        return self.binary("fmul" if is_real(self.dtype) else "and" if self.dtype == BOOL else "mul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return self.code.value(f"fneg {self}", self.dtype, self.lanes) if is_real(self.dtype) else 0 - self

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs") if is_real(self.dtype) else (self < 0).select(-self, self)

    def __and__(self, other: Operand) -> "Value":
        return self.binary("and", other)

    def __or__(self, other: Operand) -> "Value":
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> "Value":
        return self.binary("xor", other)

    def __invert__(self) -> "Value":
        return self ^ 1

    def __lshift__(self, count: int) -> "Value":
        return self.binary("shl", count)

    def __rshift__(self, count: int) -> "Value":
        return self.binary("ashr", count)
