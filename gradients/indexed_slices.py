"""The gradient of a large table that was only looked up, kept as the rows that it touches.

Scaling it, and applying it to a variable, then cost nothing in the table's size. Any other use makes it an
ordinary tensor first, so callers cannot tell.
"""

import math
from collections.abc import Sequence
from typing import Any

from tapewire.executor.ops.binding import bind, bind_op
from tapewire.executor.ops.connectivity import Entry
from tapewire.executor.ops.record import OPS, BoundOp
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Backend, Dispatcher
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle, ResourceVariable
from tapewire.gradients.backward import Path


class IndexedSlices:
    """Zeros of `spec`, with `values[i]` added to the row `indices[i]`."""

    # No tape can follow it until it is a tensor.
    key = CONSTANT_KEY

    def __init__(self, spec: Spec, indices: Handle, values: Handle, backend: Backend) -> None:
        self.spec = spec
        self.indices = indices
        self.values = values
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
        return self._ops.op("ScatterAdd", self._ops.full(self.spec, 0), self.indices, self.values, axis=0)

    def scaled(self, op: str, operands: Sequence[Any], backend: Backend) -> "IndexedSlices | None":
        """The result of an op that leaves zeros as they are, or None for any other."""
        others = [x for x in operands if x is not self]
        by_number = len(others) == 1 and type(others[0]) in (int, float) and 0 < abs(others[0]) < math.inf
        if not (op == "Neg" or (by_number and (op == "Mul" or (op == "RealDiv" and operands[0] is self)))):
            return None
        binding = bind(op, [self.spec if x is self else x for x in operands], None)
        if binding.bound.outputs[0] is not self.spec or any(array == 0 for _, _, array in binding.constants):
            return None
        values = Dispatcher(backend).op(op, *(self.values if x is self else x for x in operands))
        return IndexedSlices(self.spec, self.indices, values, backend)

    def update(self, op: str, operands: Sequence[Any], backend: Backend) -> tuple[BoundOp, list[Handle]] | None:
        """The op and inputs that do this update of a variable, or None if it needs the whole table."""
        if op not in ("AssignAdd", "AssignSub", "ApplyGradientDescent") or operands[-1] is not self:
            return None
        variable, *rate = (x.value if isinstance(x, ResourceVariable) else x for x in operands[:-1] or [None])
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
        step = ops.op("Mul", *rate, self.values) if rate else self.values
        inputs = [variable, self.indices, step if op == "AssignAdd" else ops.op("Neg", step)]
        return bind_op("_AssignAddRows", [x.spec for x in inputs]), inputs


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
