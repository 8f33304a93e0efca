"""The gradient of a large table that was only looked up, kept as the rows that it touches.

Scaling it, taking its norm, and subtracting it from a variable then cost nothing in the table's size. Momentum and
Adam move every row, but need no second table. Any other use makes it an ordinary tensor first, so callers cannot tell.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tapewire.executor.ops.binding import bind, bind_op
from tapewire.executor.ops.connectivity import Entry
from tapewire.executor.ops.record import OPS, BoundOp, OpDef
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Backend, Dispatcher
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle, ResourceVariable
from tapewire.executor.runtime.runs import Updates
from tapewire.gradients.backward import Path

_WITH_STATE = ("ApplyMomentum", "ApplyAdam", "ApplyAdamW")
# For a smaller table, the whole gradient costs less than the further ops that do without it.
_WORTH_ROWS_BYTES = 1 << 20


class IndexedSlices:
    """Zeros of `spec`, with `values[i]` added to the row `indices[i]`; times the scalar `scale`, if there is one."""

    # No tape can follow it until it is a tensor.
    key = CONSTANT_KEY

    def __init__(
        self, spec: Spec, indices: Handle, values: Handle, backend: Backend, scale: Handle | None = None
    ) -> None:
        self.spec = spec
        self.indices = indices
        self.values = values
        self.scale = scale
        self._ops = Dispatcher(backend)

    @classmethod
    def joined(
        cls, spec: Spec, lookups: Sequence[tuple[Handle, Handle]], token: Handle | None, backend: Backend
    ) -> "IndexedSlices":
        """From each lookup's indices and the gradient of its result. It fails if `token` does."""
        ops = Dispatcher(backend)
        indices = [ops.op("Cast", ops.op("Reshape", i, shape=[i.spec.size]), dtype="int64") for i, _ in lookups]
        values = [ops.op("Reshape", g, shape=(i.spec.size, *spec.shape[1:])) for i, g in lookups]
        all_indices, all_values = (ops.op("ConcatV2", *parts) for parts in (indices, values))
        return cls(spec, all_indices, ops.op("_After", all_values, token) if token else all_values, backend)

    def hold(self) -> None:
        self.indices.hold()
        self.values.hold()

    def drop(self) -> None:
        self.indices.drop()
        self.values.drop()

    def dense(self) -> Handle:
        zeros = self._ops.full(self.spec, 0)
        return self._times_scale(self._ops, self._ops.op("ScatterAdd", zeros, self.indices, self.values, axis=0))

    def _times_scale(self, ops: Dispatcher, x: Handle) -> Handle:
        return x if self.scale is None else ops.op("Mul", x, self.scale)

    def scaled(self, op: str, operands: Sequence[Any], dispatcher: Dispatcher) -> "IndexedSlices | None":
        """The result of an op that leaves zeros as they are, or that multiplies by a scalar. None for any other."""
        others, backend = [_value(x) for x in operands if x is not self], dispatcher.backend
        if op == "Mul" and len(others) == 1 and len(operands) == 2 and isinstance(others[0], Handle):
            # A tape would have to see the scalar being used.
            is_plain = others[0].spec is self.spec.with_shape(()) and self.scale is None and not dispatcher.recorders
            return IndexedSlices(self.spec, self.indices, self.values, backend, others[0]) if is_plain else None
        by_number = len(others) == 1 and type(others[0]) in (int, float) and 0 < abs(others[0]) < math.inf
        if not (op == "Neg" or (by_number and (op == "Mul" or (op == "RealDiv" and operands[0] is self)))):
            return None
        binding = bind(op, [self.spec if x is self else x for x in operands], None)
        if binding.bound.outputs[0] is not self.spec or any(array == 0 for _, _, array in binding.constants):
            return None
        values = Dispatcher(backend).op(op, *(self.values if x is self else x for x in operands))
        return IndexedSlices(self.spec, self.indices, values, backend, self.scale)

    def summary(self, op: str, backend: Backend) -> Handle | None:
        """The result of an op of this one input that needs only the rows, or None for any other."""
        ops = Dispatcher(backend)
        if op == "Size":
            size = ops.op("Size", ops.full(self.spec, 0))
            return ops.op("_After", size, _token(backend, [self.values, *filter(None, [self.scale])]))
        if op != "EuclideanNorm" or self.spec.is_complex:
            return None
        # Rows of one index are added up first.
        numbers = ops.op("Range", limit=self.indices.spec.size, dtype="int64")
        order = ops.op("ArgSort", self.indices)
        rising = ops.op("GatherV2", self.indices, order)
        before = ops.op("GatherV2", rising, ops.op("Maximum", ops.op("Sub", numbers, 1), 0))
        groups = ops.op("Cumsum", ops.op("NotEqual", rising, before))
        rows = ops.op("GatherV2", self.values, order)
        sums = ops.op("UnsortedSegmentSum", rows, groups, num_segments=numbers.spec.size)
        return ops.op("EuclideanNorm", self._times_scale(ops, sums))

    def optimize(self, op: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any] | None, backend: Backend) -> bool:
        """Does a step of an optimiser that keeps state, unless that needs the whole gradient.

        All rows take the step for a gradient of 0. The touched ones are then replaced by their own step's results.
        """
        if op.name not in _WITH_STATE or self.spec.nbytes < _WORTH_ROWS_BYTES or len(operands) != len(op.inputs):
            return False
        variables, others = operands[: op.updates], list(map(_value, operands[op.updates :]))
        if (
            [name for name, x in zip(op.inputs, operands, strict=True) if x is self] != ["grad"]
            or not all(isinstance(x, ResourceVariable) and x.spec is self.spec for x in variables)
            or len(set(variables)) < len(variables)
            or any(isinstance(x, Handle) and x.spec.shards for x in others)
        ):
            return False
        ops, tables = Dispatcher(backend), [x.value for x in variables]
        bind(op.name, [getattr(x, "spec", x) for x in (*tables, *others)], attrs)

        def step(state: Sequence[Handle], gradient: Handle, updates: Updates) -> list[Handle]:
            inputs = [*state, *(gradient if x is self else x for x in others)]
            binding = bind(op.name, [getattr(x, "spec", x) for x in inputs], attrs)
            return backend.apply(binding.bound, ops.prepare(binding, inputs), updates)

        inputs = [self.indices, self.values, *tables]
        sums, *rows = backend.apply(bind_op("_TouchedRows", [x.spec for x in inputs]), inputs)
        rows = step(rows, self._times_scale(ops, sums), ())
        zero = self._times_scale(ops, ops.op("_After", ops.full(self.spec.with_shape(()), 0), _token(backend, rows)))
        moved = step(tables, zero, tuple((i, i) for i in range(len(tables))))
        for variable, table in zip(variables, moved, strict=True):
            variable.advance(table)
        for variable, new in zip(variables, rows, strict=True):
            inputs = [variable.value, self.indices, new]
            write = bind_op("ResourceScatterUpdate", [x.spec for x in inputs], drop=True)
            variable.advance(backend.apply(write, inputs, ((0, 0),))[0])
        return True

    def update(self, op: str, operands: Sequence[Any], backend: Backend) -> tuple[BoundOp, list[Handle]] | None:
        """The op and inputs that do this update of a variable, or None if it needs the whole table."""
        if op not in ("AssignAdd", "AssignSub", "ApplyGradientDescent") or operands[-1] is not self:
            return None
        variable, *rate = map(_value, operands[:-1] or [None])
        if (
            not isinstance(operands[0], ResourceVariable)
            or variable.spec is not self.spec
            or any(x is self for x in rate)
        ):
            return None
        if any(isinstance(x, Handle) and x.spec.shards for x in rate):
            return None
        bind(op, [self.spec, *(x.spec if isinstance(x, Handle) else x for x in rate), self.spec], None)
        ops = Dispatcher(backend)
        step = self._times_scale(ops, self.values)
        step = ops.op("Mul", *rate, step) if rate else step
        inputs = [variable, self.indices, step if op == "AssignAdd" else ops.op("Neg", step)]
        return bind_op("_AssignAddRows", [x.spec for x in inputs]), inputs


def _value(operand: Any) -> Any:
    return operand.value if isinstance(operand, ResourceVariable) else operand


def _token(backend: Backend, handles: list[Handle]) -> Handle:
    """It is ready when they are, and fails if one does."""
    return backend.apply(bind_op("_Done", [x.spec for x in handles]), handles)[0]


def lookups_only(path: Path, targets: Sequence[Handle], sources: Sequence[Handle]) -> dict[int, list[Entry]]:
    """By key, the large sources that reach the targets only through lookups of few rows; and those lookups."""
    tables = {source.key: source.spec for source in sources if source.spec.large and not source.spec.shards}
    found: dict[int, list[Entry]] = {key: [] for key in tables.keys() - {target.key for target in targets}}
    for entry in (step.entry for step in path):
        if not found:
            break
        inputs = entry.inputs
        if entry.bound.op is OPS["GatherV2"] and entry.bound.attrs["axis"] == 0 and inputs[0] in found:
            found[inputs[0]].append(entry)
            inputs = inputs[1:]
        for key in (*inputs, *entry.outputs):
            found.pop(key, None)
    return {
        key: entries
        for key, entries in found.items()
        if entries and 4 * sum(entry.bound.outputs[0].nbytes for entry in entries) <= tables[key].nbytes
    }
