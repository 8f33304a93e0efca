"""Emits a nest as a function of its pointers and a chunk's number."""

import functools

import numpy as np

from tapewire.executor.compiler.native.llvm import elementwise
from tapewire.executor.compiler.native.llvm.ir import Cell, IrFunction, Module, Value, interleaved, is_real
from tapewire.executor.compiler.native.lowering.tensors import Kind
from tapewire.executor.compiler.native.nests.nest import MemoryAccess, Nest, NestTerm, RangeCheck, Sink
from tapewire.executor.compiler.native.pacing import yield_gil
from tapewire.wire.dtypes import INT32, INT64

# Long formulas are written out in place only where that pays and stays quick to compile.
_INLINE_WEIGHT = 600
_INLINE_VECTORS = 24
# A long row has a second copy of its body, with no masks, for the vectors that need none.
_TWO_BODIES_VECTORS = 3
_TWO_BODIES_TERMS = 200
# A long float sum is added up in blocks of this many vectors, which keeps its rounding errors small.
_BLOCK_VECTORS = 256


class NestEmitter:
    """Writes a nest into a module as the function `name`, as soon as `Driver` makes it.

    Each term is computed in the outermost loop that can hold it. A reduction's total waits in a register.
    """

    def __init__(self, module: Module, nest: Nest, name: str) -> None:
        self._nest = nest
        self._last = len(nest.shape) - 1
        tiny = nest.vectors == 1 and len(nest.terms) <= 100
        kinds = ["ptr"] * nest.pointers + ["i64"]
        self._code = code = IrFunction(module, name, "void", kinds, "alwaysinline" if tiny else "noinline")
        self._chunk = Value(code, code.parameters[-1], INT64)
        weight = sum(elementwise.weight_of(term.detail) for term in nest.terms if term.kind is Kind.MAP)
        self._inline = weight <= _INLINE_WEIGHT and nest.vectors >= _INLINE_VECTORS
        self._indices: list[Value] = []
        self._values: dict[int, Value] = {}
        self._totals: dict[Sink, Cell] = {}
        # Within a vector's body: whether no mask is needed, the lanes that are in the row, and other masks.
        self._interior = False
        self._in_row: Value | None = None
        self._masks: dict[RangeCheck, Value] = {}
        self._terms_at(-1)
        self._loop(0)
        code.emit("ret void")

    def _loop(self, axis: int) -> None:
        nest, code = self._nest, self._code
        start: Value | int = 0
        stop: Value | int = nest.shape[axis]
        if axis == 0 and nest.chunks > 1:
            start = self._chunk * nest.chunk_length
            stop = elementwise.minimum(start + nest.chunk_length, nest.shape[0])
        reductions = [sink for sink in nest.sinks if sink.combine and self._first_reduced(sink) == axis]
        for sink in reductions:
            self._totals[sink] = Cell(self._neutral(sink))
        if axis == self._last:
            self._row(start, stop)
        else:
            with code.loop(start, stop) as index:
                self._indices[axis:] = [index]
                self._terms_at(axis)
                self._loop(axis + 1)
        del self._indices[axis:]
        for sink in reductions:
            total = self._totals.pop(sink).get()
            if nest.affines[sink.access.position].steps[-1]:
                self._put(sink, total, self._lanes_in_row())
                continue
            while total.lanes > 1:
                half = total.lanes // 2
                total = self._combined(sink, total.shuffled(range(half)), total.shuffled(range(half, 2 * half)))
            self._put(sink, total, None)

    def _first_reduced(self, sink: Sink) -> int:
        """The axis from which on the target stays the same, so that its total can wait in a register."""
        steps = self._nest.affines[sink.access.position].steps
        if self._nest.shape[-1] <= self._nest.lanes:  # the whole row is one register
            steps = steps[:-1]
        scatter = -1 if sink.access.lookup is None else self._nest.depths[sink.access.lookup]
        return 1 + max([scatter, *(axis for axis, step in enumerate(steps) if step)])

    def _neutral(self, sink: Sink) -> Value:
        dtype = self._nest.terms[sink.term].dtype
        return self._code.constant(elementwise.neutral(sink.combine or "", dtype), dtype).spread(self._nest.lanes)

    def _combined(self, sink: Sink, a: Value, b: Value) -> Value:
        return elementwise.FORMULAS[sink.combine or ""].emit(a, b)

    def _row(self, start: Value | int, stop: Value | int) -> None:
        nest, code = self._nest, self._code
        block = _BLOCK_VECTORS * nest.lanes
        sums = [sink for sink in self._totals if sink.combine == "AddV2" and is_real(nest.terms[sink.term].dtype)]
        if not sums or nest.shape[-1] <= 2 * block:
            return self._vectors(start, stop)
        with code.loop(start, stop, block) as first:
            outer = {sink: self._totals[sink] for sink in sums}
            self._totals |= {sink: Cell(self._neutral(sink)) for sink in sums}
            self._vectors(first, elementwise.minimum(first + block, stop))
            for sink, total in outer.items():
                total.set(total.get() + self._totals[sink].get())
            self._totals |= outer

    def _vectors(self, start: Value | int, stop: Value | int) -> None:
        nest, code = self._nest, self._code
        extent, lanes = nest.shape[-1], nest.lanes
        inner = [term for term, depth in zip(nest.terms, nest.depths, strict=True) if depth == self._last]
        bounds = [bound for term in inner if term.kind is Kind.LOAD for bound in term.detail.bounds]
        bounds += [term.detail for term in inner if term.kind is Kind.INSIDE]
        with code.loop(start, stop, lanes) as index:
            self._indices[self._last :] = [index]
            if not bounds and extent % lanes == 0:
                self._body(True)
            elif extent < _TWO_BODIES_VECTORS * lanes or len(inner) > _TWO_BODIES_TERMS:
                self._body(False)
            else:
                interior = index <= extent - lanes
                for position, size in dict.fromkeys(bounds):
                    first = self._position(position)
                    last = first + (lanes - 1) * nest.affines[position].steps[-1]
                    interior = interior & first.within(size) & last.within(size)
                code.either(interior, functools.partial(self._body, True), functools.partial(self._body, False))

    def _lanes_in_row(self) -> Value | None:
        code, extent, lanes = self._code, self._nest.shape[-1], self._nest.lanes
        if extent % lanes == 0:
            return None
        left = code.constant(extent, INT32)
        if extent > lanes:
            left = elementwise.minimum(extent - self._indices[-1], lanes).converted("trunc", INT32)
        return code.steps(1, lanes, INT32) < left

    def _body(self, interior: bool) -> None:
        nest = self._nest
        self._interior, self._in_row, self._masks = interior, None if interior else self._lanes_in_row(), {}
        self._terms_at(self._last)
        # Every load comes before the first store, so a result may take the place of an operand.
        columns = nest.columns if self._in_row is None else []
        for sinks in columns:
            values = [self._values[sink.term].spread(nest.lanes) for sink in sinks]
            self._code.store(self._address(sinks[0].access, values[0].dtype), interleaved(values))
        for sink in nest.sinks:
            if any(sink in sinks for sinks in columns):
                continue
            value = self._values[sink.term].spread(nest.lanes)
            if total := self._totals.get(sink):
                old = total.get()
                new = self._combined(sink, old, value)
                total.set(new if self._in_row is None else self._in_row.select(new, old))
            else:
                self._put(sink, value, self._in_row)
        self._interior, self._in_row, self._masks = False, None, {}

    def _put(self, sink: Sink, value: Value, mask: Value | None) -> None:
        code = self._code
        pointer = self._address(sink.access, value.dtype)
        if sink.chunk_step:
            pointer = code.at(pointer, self._chunk * sink.chunk_step, value.dtype)
        stride = self._nest.affines[sink.access.position].steps[-1]
        if sink.access.lookup is not None and (index := self._values[sink.access.lookup]).lanes > 1:
            return self._scatter(sink, pointer, index * sink.access.step + code.steps(stride, index.lanes), value)
        if sink.revisits:
            value = self._combined(sink, code.load(pointer, value.dtype, value.lanes, mask, stride), value)
        code.store(pointer, value, mask, stride)

    def _scatter(self, sink: Sink, pointer: str, offsets: Value, values: Value) -> None:
        """One lane after another, since two may meet at one element."""
        code, dtype, lanes = self._code, values.dtype, values.lanes
        extent = self._nest.shape[-1]

        def combine(offset: Value, value: Value) -> None:
            target = code.at(pointer, offset, dtype)
            code.store(target, self._combined(sink, code.load(target, dtype), value) if sink.combine else value)

        if self._in_row is None or extent < lanes:
            for i in range(min(extent, lanes)):
                combine(offsets.shuffled([i]), values.shuffled([i]))
            return
        places = [code.stack(f"[{lanes} x i64]", 64) for _ in range(2)]
        code.store(places[0], offsets)
        code.store(places[1], values)
        with code.loop(0, elementwise.minimum(extent - self._indices[-1], lanes)) as lane:
            combine(
                code.load(code.at(places[0], lane, INT64), INT64), code.load(code.at(places[1], lane, dtype), dtype)
            )

    def _position(self, position: int) -> Value:
        """Of the first lane."""
        offset, steps = self._nest.affines[position]
        parts = [
            index if step == 1 else index * step for index, step in zip(self._indices, steps, strict=False) if step
        ]
        if offset or not parts:
            parts.append(self._code.constant(offset))
        return functools.reduce(Value.__add__, parts)

    def _lane_positions(self, position: int) -> Value:
        step = self._nest.affines[position].steps[-1]
        first = self._position(position)
        return first + self._code.steps(step, self._nest.lanes) if step else first

    def _mask(self, bound: RangeCheck) -> Value:
        if bound not in self._masks:
            self._masks[bound] = self._lane_positions(bound.position).within(bound.size)
        return self._masks[bound]

    def _address(self, access: MemoryAccess, dtype: np.dtype) -> str:
        offset = self._position(access.position)
        if access.lookup is not None and self._values[access.lookup].lanes == 1:
            offset = offset + self._values[access.lookup] * access.step
        return self._code.at(self._code.parameters[access.pointer], 0 if offset.name == "0" else offset, dtype)

    def _terms_at(self, depth: int) -> None:
        for i, term in enumerate(self._nest.terms):
            if self._nest.depths[i] == depth:
                yield_gil()
                self._values[i] = self._term(term)

    def _term(self, term: NestTerm) -> Value:
        if term.kind is Kind.MAP:
            return elementwise.apply(term.detail, [self._values[i] for i in term.operands], term.dtype, self._inline)
        if term.kind is Kind.NUMBER:
            return self._code.constant(np.frombuffer(term.detail, term.dtype)[0], term.dtype)
        if term.kind is Kind.POSITION:
            return self._lane_positions(term.detail)
        if term.kind is Kind.INSIDE:
            return self._code.constant(1, term.dtype) if self._interior else self._mask(term.detail)
        return self._load(term.detail, term.dtype)

    def _load(self, access: MemoryAccess, dtype: np.dtype) -> Value:
        code, lanes = self._code, self._nest.lanes
        stride = self._nest.affines[access.position].steps[-1]
        masks = [] if self._interior else [self._mask(bound) for bound in access.bounds]
        index = None if access.lookup is None else self._values[access.lookup]
        scattered = index is not None and index.lanes > 1
        varies = stride or scattered or any(mask.lanes > 1 for mask in masks)
        if varies and self._in_row is not None:
            masks.append(self._in_row)
        mask = functools.reduce(Value.__and__, masks) if masks else None
        pointer = self._address(access, dtype)
        if index is not None and scattered:
            return code.gather(pointer, index * access.step + code.steps(stride, lanes), dtype, mask)
        return code.load(pointer, dtype, lanes if varies else 1, mask, stride)
