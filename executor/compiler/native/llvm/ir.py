"""Writes LLVM IR as text, which is several times quicker than building it from llvmlite's objects."""

import contextlib
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from tapewire.executor.compiler.native.host import TargetCpu
from tapewire.wire.dtypes import BOOL, DTYPES, INT64, DType

_BYTE = DTYPES["uint8"]
# Up to this stride, moving the whole span and shuffling it beats a gather or a scatter.
NEAR_STRIDE = 4

Operand: TypeAlias = "Value | float"
_Method: TypeAlias = "Callable[[Value, Operand], Value]"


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


def _operator(real: str, signed: str = "", unsigned: str = "", bools: str = "", result: DType | None = None) -> _Method:
    """A method of `Value`, from its instruction for each kind of dtype. One left out is the same as the one before."""
    unsigned = unsigned or signed or real
    by_kind = {"i": signed or real, "b": bools or unsigned}

    def method(x: "Value", other: Operand) -> "Value":
        return x.binary(real if is_real(x.dtype) else by_kind.get(x.dtype.kind, unsigned), other, result)

    return method


class Value:
    """A scalar or a vector in the IR. Its operators emit instructions, so formulas read like arithmetic.

    A scalar beside a vector is repeated across its lanes; a Python number takes its neighbour's dtype.
    """

    __slots__ = ("code", "dtype", "lanes", "name")

    def __init__(self, code: "IrFunction", name: str, dtype: DType, lanes: int = 1) -> None:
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
        """Without the instruction it rounds twice, since LLVM would call the C library for each lane."""
        return self.intrinsic("fma", factor, addend) if self.code.module.host.has_fma else self * factor + addend

    def is_nan(self) -> "Value":
        return self.ne(self)

    eq = _operator("fcmp oeq", "icmp eq", result=BOOL)
    ne = _operator("fcmp une", "icmp ne", result=BOOL)
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult", result=BOOL)
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule", result=BOOL)
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt", result=BOOL)
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge", result=BOOL)
    __add__ = _operator("fadd", "add", bools="or")
    __sub__ = _operator("fsub", "sub")
    __mul__ = _operator("fmul", "mul", bools="and")
    __truediv__ = _operator("fdiv")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr")

    def within(self, size: int) -> "Value":
        """0 <= self < size."""
        return self.binary("icmp ult", size, BOOL)

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return self.code.value(f"fneg {self}", self.dtype, self.lanes) if is_real(self.dtype) else 0 - self

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs") if is_real(self.dtype) else (self < 0).select(-self, self)

    def __invert__(self) -> "Value":
        return self ^ 1


class Module:
    """The functions of one plan, which are compiled together."""

    def __init__(self, host: TargetCpu) -> None:
        self.host = host
        self.functions: list[IrFunction] = []
        self.declarations: dict[str, str] = {}
        self._names: dict[Hashable, str] = {}

    def once(self, key: Hashable, define: Callable[[str], object]) -> str:
        """The name of the function for `key`, which is defined the first time."""
        name = self._names.get(key)
        if name is None:
            name = self._names[key] = f"own.{len(self._names)}"
            define(name)
        return name

    def text(self) -> str:
        return "\n".join([*self.declarations.values(), *(function.text() for function in self.functions)])


class IrFunction:
    """A function being written, line by line. Pointers are plain names, and its parameters are `%p0`, `%p1`, ..."""

    def __init__(
        self, module: Module, name: str, returns: str, parameters: Sequence[str], attributes: str = ""
    ) -> None:
        self.module = module
        self.parameters = [f"%p{i}" for i in range(len(parameters))]
        listed = ", ".join(f"{kind} %p{i}" for i, kind in enumerate(parameters))
        linkage = "internal " if name.startswith("own.") else ""
        self._opening = [f"define {linkage}{returns} @{name}({listed}) nounwind {attributes} {{"]
        self._lines: list[str] = []
        self._count = 0
        self.emit = self._lines.append
        module.functions.append(self)

    def text(self) -> str:
        return "\n".join([*self._opening, *self._lines, "}"])

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def assign(self, instruction: str) -> str:
        self._count += 1
        self.emit(f"%v{self._count} = {instruction}")
        return f"%v{self._count}"

    def value(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        return Value(self, self.assign(instruction), dtype, lanes)

    def constant(self, number: float, dtype: DType = INT64) -> Value:
        return Value(self, literal(number, dtype), dtype)

    def steps(self, step: int, lanes: int, dtype: DType = INT64) -> Value:
        """0, step, 2 * step and so on."""
        listed = ", ".join(f"{type_name(dtype)} {lane * step}" for lane in range(lanes))
        return Value(self, f"<{listed}>" if lanes > 1 else "0", dtype, lanes)

    def call(self, returns: str, name: str, *arguments: Value | str) -> str:
        """An argument that is not a `Value` is its type, a space and its name."""
        if not name.startswith("own.") and name not in self.module.declarations:
            types = (x.type if isinstance(x, Value) else x.rpartition(" ")[0] for x in arguments)
            self.module.declarations[name] = f"declare {returns} @{name}({', '.join(types)})"
        return self.call_target(returns, f"@{name}", *arguments)

    def call_target(self, returns: str, target: str, *arguments: Value | str) -> str:
        text = f"call {returns} {target}({', '.join(map(str, arguments))})"
        if returns != "void":
            return self.assign(text)
        self.emit(text)
        return ""

    def stack(self, kind: str, alignment: int = 8) -> str:
        name = "%" + self.fresh()
        self._opening.append(f"{name} = alloca {kind}, align {alignment}")
        return name

    def at(self, pointer: str, offset: Value | int, dtype: DType = _BYTE) -> str:
        if isinstance(offset, int) and offset == 0:
            return pointer
        index = offset if isinstance(offset, Value) else f"i64 {offset}"
        return self.assign(f"getelementptr i{8 * dtype.itemsize}, ptr {pointer}, {index}")

    def load(self, pointer: str, dtype: DType, lanes: int = 1, mask: Value | None = None, stride: int = 1) -> Value:
        """Lanes outside the mask touch no memory, and are zero."""
        if dtype == BOOL:
            return self.load(pointer, _BYTE, lanes, mask, stride).ne(0)
        backwards = range(lanes - 1, -1, -1)
        if lanes > 1 and stride == -1:
            mask = mask and mask.spread(lanes).shuffled(backwards)
            return self.load(self.at(pointer, 1 - lanes, dtype), dtype, lanes, mask).shuffled(backwards)
        if lanes > 1 and 1 < stride <= NEAR_STRIDE:
            mask = _spaced((mask or self.constant(1, BOOL)).spread(lanes), stride)
            return self.load(pointer, dtype, mask.lanes, mask).shuffled(range(0, lanes * stride, stride))
        if lanes > 1 and stride != 1:
            return self.gather(pointer, self.steps(stride, lanes), dtype, mask)
        kind = type_name(dtype, lanes)
        if mask is None:
            return self.value(f"load {kind}, ptr {pointer}, align 1", dtype, lanes)
        if lanes == 1:
            zero = self.stack("i64")
            self.store(zero, self.constant(0))
            return self.load(self.assign(f"select {mask}, ptr {pointer}, ptr {zero}"), dtype)
        name = f"llvm.masked.load.{suffix(dtype, lanes)}.p0"
        loaded = self.call(kind, name, f"ptr {pointer}", "i32 1", mask.spread(lanes), f"{kind} zeroinitializer")
        return Value(self, loaded, dtype, lanes)

    def gather(self, pointer: str, offsets: Value, dtype: DType, mask: Value | None) -> Value:
        if dtype == BOOL:
            return self.gather(pointer, offsets, _BYTE, mask).ne(0)
        lanes, kind = offsets.lanes, type_name(dtype, offsets.lanes)
        pointers = f"<{lanes} x ptr> {self.at(pointer, offsets, dtype)}"
        mask = (mask or self.constant(1, BOOL)).spread(lanes)
        name = f"llvm.masked.gather.{suffix(dtype, lanes)}.v{lanes}p0"
        return Value(self, self.call(kind, name, pointers, "i32 1", mask, f"{kind} zeroinitializer"), dtype, lanes)

    def store(self, pointer: str, value: Value, mask: Value | None = None, stride: int = 1) -> None:
        if value.dtype == BOOL:
            value = value.converted("zext", _BYTE)
        lanes, kind = value.lanes, suffix(value.dtype, value.lanes)
        if lanes > 1 and 1 < stride <= NEAR_STRIDE:
            mask = _spaced((mask or self.constant(1, BOOL)).spread(lanes), stride)
            self.store(pointer, _spaced(value, stride), mask)
        elif lanes > 1 and stride != 1:
            pointers = f"<{lanes} x ptr> {self.at(pointer, self.steps(stride, lanes), value.dtype)}"
            mask = (mask or self.constant(1, BOOL)).spread(lanes)
            self.call("void", f"llvm.masked.scatter.{kind}.v{lanes}p0", value, pointers, "i32 1", mask)
        elif mask is None:
            self.emit(f"store {value}, ptr {pointer}, align 1")
        else:
            self.call("void", f"llvm.masked.store.{kind}.p0", value, f"ptr {pointer}", "i32 1", mask)

    def copy(self, target: str, source: str, nbytes: int) -> None:
        self.call("void", "llvm.memcpy.p0.p0.i64", f"ptr {target}", f"ptr {source}", f"i64 {nbytes}", "i1 0")

    def branch(self, condition: Value, then: str, otherwise: str) -> None:
        self.emit(f"br {condition}, label %{then}, label %{otherwise}")

    def enter(self, label: str) -> None:
        """Ends the current block by falling into a new one."""
        self.emit(f"br label %{label}\n{label}:")

    def leave_if(self, condition: Value, result: Value | str) -> None:
        then, rest = self.fresh(), self.fresh()
        self.branch(condition, then, rest)
        self.emit(f"{then}:\nret {result}\n{rest}:")

    def either(self, condition: Value, then: Callable[[], object], otherwise: Callable[[], object] | None) -> None:
        first, second, end = self.fresh(), self.fresh(), self.fresh()
        self.branch(condition, first, second)
        for label, write in ((first, then), (second, otherwise)):
            self.emit(f"{label}:")
            if write:
                write()
            self.emit(f"br label %{end}")
        self.emit(f"{end}:")

    @contextlib.contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """The body runs at least once."""
        first = self.constant(start) if isinstance(start, int) else start
        if isinstance(start, int) and isinstance(stop, int) and start + step >= stop:
            yield first
            return
        counter = Cell(first)
        body, end = self.fresh(), self.fresh()
        self.enter(body)
        current = counter.get()
        yield current
        following = current + step
        counter.set(following)
        self.branch(following < stop, body, end)
        self.emit(f"{end}:")

    @contextlib.contextmanager
    def span(self, start: Value | int, stop: Value | int) -> Iterator[Value]:
        """A loop that may be empty."""
        body, end = self.fresh(), self.fresh()
        self.branch((self.constant(start) if isinstance(start, int) else start) < stop, body, end)
        self.emit(f"{body}:")
        with self.loop(start, stop) as index:
            yield index
        self.enter(end)


def outlined(key: Hashable, body: Callable[..., Value], operands: Sequence[Value]) -> Value:
    """`body(*operands)`, as a call of a function that the module defines once for `key`. All have one dtype."""
    code, dtype, lanes = operands[0].code, operands[0].dtype, max(x.lanes for x in operands)
    kind = type_name(dtype, lanes)

    def define(name: str) -> None:
        inner = IrFunction(code.module, name, kind, [kind] * len(operands), "noinline")
        inner.emit(f"ret {body(*(Value(inner, parameter, dtype, lanes) for parameter in inner.parameters))}")

    function = code.module.once((key, dtype, lanes), define)
    return Value(code, code.call(kind, function, *(x.spread(lanes) for x in operands)), dtype, lanes)


def interleaved(values: Sequence[Value]) -> Value:
    """The first lane of each, then the second, and so on. It zips pairs, which CPUs do in one instruction."""
    count, lanes = len(values), values[0].lanes
    width = 1 << (count - 1).bit_length()
    parts = [*values, *[values[-1]] * (width - count)]
    while half := len(parts) // 2:
        size = parts[0].lanes
        picks = f"<{2 * size} x i32> <{', '.join(f'i32 {i // 2 + i % 2 * size}' for i in range(2 * size))}>"
        pairs = zip(parts[:half], parts[half:], strict=True)
        parts = [a.code.value(f"shufflevector {a}, {b}, {picks}", a.dtype, 2 * size) for a, b in pairs]
    return parts[0].shuffled([lane * width + k for lane in range(lanes) for k in range(count)])


def transposed(rows: Sequence[Value]) -> Sequence[Value]:
    """Of a square whose side is a power of two. Each round zips the first half of the rows with the second."""
    side, half = len(rows), len(rows) // 2

    def zipped(a: Value, b: Value, start: int) -> Value:
        picks = ", ".join(f"i32 {start + i // 2 + i % 2 * side}" for i in range(side))
        return a.code.value(f"shufflevector {a}, {b}, <{side} x i32> <{picks}>", a.dtype, side)

    for _ in range(half.bit_length()):
        rows = [zipped(a, b, start) for a, b in zip(rows[:half], rows[half:], strict=True) for start in (0, half)]
    return rows


def _spaced(x: Value, stride: int) -> Value:
    """The lanes `stride` apart with zeros between, in a vector whose length is a power of two."""
    positions = range(x.lanes << (stride - 1).bit_length())
    return x.shuffled([x.lanes if i % stride else min(i // stride, x.lanes) for i in positions])


class Cell:
    """A variable, which LLVM keeps in a register."""

    def __init__(self, first: Value) -> None:
        self._first = first
        self._pointer = first.code.stack(first.type)
        self.set(first)

    def get(self) -> Value:
        first = self._first
        return first.code.value(f"load {first.type}, ptr {self._pointer}, align 8", first.dtype, first.lanes)

    def set(self, value: Value) -> None:
        value.code.emit(f"store {value.spread(self._first.lanes)}, ptr {self._pointer}, align 8")


def replaced_where(condition: Value, other: Callable[[], Value], usual: Value) -> Value:
    """Like `select`, but `other` is only computed if some lane needs it."""
    result = Cell(usual)
    usual.code.either(condition.any(), lambda: result.set(condition.select(other(), usual)), None)
    return result.get()
