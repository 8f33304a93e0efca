"""Makes lazy tensors, and decides which must go through memory before they are read out of order."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tapewire.executor.compiler.native.host import TargetCpu
from tapewire.executor.compiler.native.llvm.elementwise import FORMULAS, weight_of
from tapewire.executor.compiler.native.llvm.ir import is_real
from tapewire.executor.compiler.native.lowering.affine import Affine, Index, along, dense, fixed, matching, squeezed
from tapewire.executor.compiler.native.lowering.tensors import (
    CHEAP,
    Allocation,
    Kind,
    LazyTensor,
    PartialWrite,
    Task,
    Write,
)
from tapewire.executor.ops.shapes import broadcast
from tapewire.executor.ops.spec import LARGE_BYTES, Spec, spec
from tapewire.wire.dtypes import BOOL, INT64, Array, DType, Shape

# A broadcast operand is computed again for every row, so it must be next to free.
_CHEAP_REPEATED = 5
CHECK = "fails if its input is true"
BARRIER = "does nothing, but later tasks follow the writes of its inputs"


class Builder:
    """What lowering rules call to make lazy tensors. `Translator` has one for each graph.

    It owns `items`, the list of every tensor, write and task, and gives each its level.
    """

    def __init__(self, host: TargetCpu, fusion_limit: int) -> None:
        """No loop takes much more than `fusion_limit` formulas, as LLVM's time grows faster than a loop's length."""
        # Each comes after those it reads.
        self.items: list[LazyTensor | Write | Task] = []
        self.host = host
        self.origin = -1
        # For a tensor assembled from its every n-th slices along an axis: by (tensor, axis, n), those slices.
        self.interleaved: dict[tuple[LazyTensor, int, int], list[LazyTensor]] = {}
        # What each assembled tensor was made of.
        self.pieces: dict[LazyTensor, list[LazyTensor]] = {}
        self._fusion_limit = fusion_limit
        self._formulas = 0
        self._made: dict[Hashable, LazyTensor] = {}
        self._floor = self._top = 0
        self._task_level = 0
        self._safe_level = 0
        self._read_until: dict[Allocation, int] = {}

    def _add(
        self, kind: Kind, dtype: DType, shape: Shape, detail: Any, *operands: LazyTensor, own: int = 1
    ) -> LazyTensor:
        level = max([self._floor, *(x.level for x in operands)])
        operands = tuple(x.stored if x.stored and x.stored.level <= level else x for x in operands)
        weight = min(own + sum(x.weight for x in operands), CHEAP + 1)
        tensor = LazyTensor(kind, dtype, shape, detail, operands, None, level, weight, self.origin)
        self.items.append(tensor)
        self._top = max(self._top, level)
        self._formulas += 1
        if self._formulas % self._fusion_limit == 0:
            self._floor = self._top + 1
        return tensor

    def shared(self, key: Hashable, make: Callable[[], LazyTensor]) -> LazyTensor:
        """Makes it only the first time, so that rules that need the same tensor compute it once."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def load(self, buffer: Allocation, shape: Shape, layout: Affine | None = None) -> LazyTensor:
        layout = layout or dense(shape)
        layout = Affine(layout.offset, tuple(s * (n != 1) for s, n in zip(layout.steps, shape, strict=True)))
        self.items.append(tensor := LazyTensor(Kind.LOAD, buffer.dtype, shape, layout, (), buffer, buffer.level, 1))
        return tensor

    def whole(self, buffer: Allocation, like: Spec) -> LazyTensor:
        """All of a buffer. A complex tensor is always this, and only tasks and `complex_parts.py` read it."""
        tensor = self.load(buffer, like.shape)
        tensor.dtype = like.dtype
        return tensor

    def number(self, value: Any, dtype: DType, shape: Shape = ()) -> LazyTensor:
        self.items.append(tensor := LazyTensor(Kind.NUMBER, dtype, shape, np.asarray(value, dtype).tobytes()))
        return tensor

    def constant(self, spec: Spec, array: Array) -> LazyTensor:
        if spec.size == 1 and (is_real(spec.dtype) or not spec.is_float):
            return self.number(array, spec.dtype, spec.shape)
        return self.whole(Allocation.of(spec, constant=np.ascontiguousarray(array)), spec)

    def position(self, shape: Shape, axis: int) -> LazyTensor:
        return self._add(Kind.POSITION, INT64, shape, along(axis, len(shape)))

    def inside(self, shape: Shape, position: Affine, size: int) -> LazyTensor:
        return self._add(Kind.INSIDE, BOOL, shape, (position, size))

    def map(self, name: str, *operands: LazyTensor | float, dtype: DType | None = None) -> LazyTensor:
        """A number takes the dtype of the last tensor."""
        tensors = [x for x in operands if isinstance(x, LazyTensor)]
        common = tensors[-1].dtype
        shapes = {x.shape for x in tensors if x.shape}
        shape = shapes.pop() if len(shapes) == 1 else broadcast(*shapes)
        size = math.prod(shape)
        ready = [self._repeatable(x, size) if isinstance(x, LazyTensor) else self.number(x, common) for x in operands]
        dtype = dtype or (BOOL if FORMULAS[name].predicate else common)
        key = (name, dtype, *((x.detail, x.dtype, x.shape) if x.kind is Kind.NUMBER else x for x in ready))
        return self.shared(key, lambda: self._add(Kind.MAP, dtype, shape, name, *ready, own=weight_of(name)))

    def cast(self, x: LazyTensor, dtype: DType) -> LazyTensor:
        return x if x.dtype == dtype else self.map("Cast", x, dtype=dtype)

    def _repeatable(self, x: LazyTensor, size: int) -> LazyTensor:
        if x.weight <= _CHEAP_REPEATED or x.size >= size or (x.size == 1 and x.weight <= CHEAP):
            return x
        return self.in_memory(x)

    def view(self, x: LazyTensor, shape: Shape, index: Index) -> LazyTensor:
        """`index` stays within x."""
        if x.kind is Kind.NUMBER:
            return self.number(x.number, x.dtype, shape)
        x = self.in_memory(x) if x.weight > CHEAP else self._repeatable(x, math.prod(shape))
        if x.kind is Kind.LOAD:
            return self.load(x.memory, shape, x.detail.of(index, len(shape)))
        return self.shifted(x, shape, index)

    def shifted(self, x: LazyTensor, shape: Shape, index: Index) -> LazyTensor:
        """Like `view`, where `index` may leave x."""
        index = tuple(fixed(0, len(shape)) if n == 1 else i for i, n in zip(index, x.shape, strict=True))
        return self._add(Kind.VIEW, x.dtype, shape, index, self.in_memory(x) if x.weight > CHEAP else x, own=0)

    def broadcast(self, x: LazyTensor, shape: Shape) -> LazyTensor:
        if x.size == math.prod(shape):
            return self.reshape(x, shape)
        rank, extra = len(shape), len(shape) - len(x.shape)
        return self.view(x, shape, tuple(along(extra + i, rank, int(n != 1)) for i, n in enumerate(x.shape)))

    def reshape(self, x: LazyTensor, shape: Shape) -> LazyTensor:
        if x.shape == shape:
            return x
        if x.kind is Kind.NUMBER:
            return self.view(x, shape, ())
        if squeezed(x.shape) != squeezed(shape):
            x = self.contiguous(x)
            return self.load(x.memory, shape, dense(shape).moved(x.detail.offset))
        if x.kind is Kind.LOAD:
            return self.view(x, shape, matching(x.shape, shape))
        return self._add(Kind.VIEW, x.dtype, shape, matching(x.shape, shape), x, own=0)

    def lookup(self, table: LazyTensor, axis: int, indices: LazyTensor) -> LazyTensor:
        """`indices` are int64, and in range."""
        table = self.in_memory(table)
        before, after = table.shape[:axis], table.shape[axis + 1 :]
        offset, steps = table.detail
        layout = Affine(offset, (*steps[:axis], *[0] * len(indices.shape), *steps[axis + 1 :]))
        shape = (*before, *indices.shape, *after)
        indices = self._repeatable(self.reshape(indices, (*indices.shape, *[1] * len(after))), math.prod(shape))
        result = self._add(Kind.LOOKUP, table.dtype, shape, (layout, steps[axis]), indices, own=8)
        result.buffer, result.level = table.memory, max(result.level, table.level)
        return result

    def in_memory(self, x: LazyTensor) -> LazyTensor:
        return x if x.kind is Kind.LOAD else self.contiguous(x)

    def contiguous(self, x: LazyTensor) -> LazyTensor:
        if x.kind is Kind.LOAD and x.detail.steps == dense(x.shape).steps:
            return x
        if x.stored is None:
            x.stored = self.load(Allocation(x.dtype, x.size, x.level + 1), x.shape)
        return x.stored

    def assemble(self, shape: Shape, pieces: Sequence[tuple[LazyTensor, Affine]]) -> LazyTensor:
        buffer = Allocation(pieces[0][0].dtype, math.prod(shape), max(x.level for x, _ in pieces) + 1)
        self.items += [Write(x, buffer, target, self.origin) for x, target in pieces if x.size]
        whole = self.load(buffer, shape)
        self.pieces[whole] = [x for x, _ in pieces if x.size]
        return whole

    def combine(
        self, name: str, x: LazyTensor, shape: Shape, target: Affine, scatter: LazyTensor | None = None, step: int = 0
    ) -> LazyTensor:
        scatter = scatter and self._repeatable(scatter, x.size)
        buffer = Allocation(x.dtype, math.prod(shape), max(x.level, (scatter or x).level) + 1)
        self.items.append(Write(x, buffer, target, self.origin, name, scatter, step))
        return self.load(buffer, shape)

    def reduce(self, name: str, x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
        """Keeps the axes, and works in x's dtype."""
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return self.shared((name, x, shape), lambda: self.combine(name, x, shape, dense(shape)))

    def task(
        self, what: Any, inputs: Sequence[LazyTensor], outputs: Sequence[Spec], risky: bool = False
    ) -> list[LazyTensor]:
        """Tasks keep their order: the first failure is the same one, and large results do not pile up."""
        inputs = [self.in_memory(x) for x in inputs]
        level = max([self._task_level, *(x.level for x in inputs)])
        task = Task(what, inputs, level=level, origin=self.origin)
        self.items.append(task)
        results = [self.whole(Allocation.of(x, level=level + 1), x) for x in outputs]
        task.outputs = results
        self._task_level = level + any(x.large for x in outputs)
        self._read_until.update((x.memory, level + 1) for x in inputs)
        if risky:
            self._safe_level = level + 1
        return results

    def write_part(self, what: PartialWrite, base: LazyTensor, *operands: LazyTensor) -> LazyTensor:
        return self.task(what, [self.contiguous(base), *operands], [spec(base.dtype, base.shape)])[0]

    def refuse(self, wrong: LazyTensor) -> None:
        """The program fails if any element is true."""
        if wrong.size > 1:
            wrong = self.reduce("Maximum", wrong, range(len(wrong.shape)))
        self.task(CHECK, [wrong], [], risky=True)

    def next_value(self, variable: LazyTensor, value: LazyTensor) -> LazyTensor:
        """Held back until nothing can fail or still needs the old value, so that it can go in its place."""
        value = self.broadcast(value, variable.shape)
        if variable.buffer is not None and variable.buffer.nbytes >= LARGE_BYTES:
            value = self._add(Kind.MAP, value.dtype, value.shape, "Identity", value, own=0)
            value.level = max(value.level, self._safe_level, self._read_until.get(variable.buffer, 0))
            value.update = True
        return value

    def output(self, x: LazyTensor, position: int) -> Allocation:
        loaded = self.contiguous(x)
        buffer = loaded.memory
        if buffer.given or buffer.output is not None or buffer.size != x.size or loaded.detail.offset:
            buffer = self.assemble(x.shape, [(x, dense(x.shape))]).memory
        buffer.output = position
        return buffer
