"""Map: a function called on every slice of its inputs at once."""

from collections.abc import Sequence
from typing import Any

from tapewire.executor.ir.graph_ops import graph_of
from tapewire.executor.ops.random import split_key
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.functions.tracing import STREAM, Trace, Traceable
from tapewire.gradients.transforms.batching.batcher import Batchable, moved
from tapewire.gradients.transforms.batching.chunks import mapped
from tapewire.wire.errors import InvalidArgumentError


class MapFunction(Traceable):
    """Takes the function's arguments, each shared or cut along its axis in `in_axes`. It stacks the results."""

    def __init__(self, function: Traceable, in_axes: Sequence[int | None] | None) -> None:
        super().__init__("Map", function.captures, function.chunk_bytes)
        self.collective = function.collective
        self._function, self._in_axes = function, in_axes or (0,)

    def dtype_of(self, position: int) -> str | None:
        return self._function.dtype_of(position)

    def emit(self, trace: Trace) -> tuple[list[Handle], Any]:
        axes = self._axes([x.spec for x in trace.arguments])
        inputs = [
            Batchable(x, False) if axis is None else Batchable(moved(Term(trace.dispatcher, x), axis, 0).handle, True)
            for x, axis in zip(trace.arguments, axes, strict=True)
        ]
        cut = [x.handle.spec for x in inputs if x.batched]
        if any(x is not x.row().stacked(cut[0].shape[0]) for x in cut):
            raise InvalidArgumentError(
                f"Map: the axes to cut along must have one length, but they have {[x.shape[0] for x in cut]}."
            )
        signature = tuple(x.handle.spec.row() if x.batched else x.handle.spec for x in inputs)
        ask = trace.asking(self, [None if x.batched else x.handle for x in inputs])
        call = self._function.specialised(signature, ask)
        if written := call.written_variables():
            raise InvalidArgumentError(
                f"Map: {self._function.name!r} writes the variable {written[0].name!r}, which slices that run at once "
                "cannot share; use Scan."
            )
        for capture, value in zip(self.captures, trace.values(), strict=True):
            if capture is STREAM:  # each slice draws afresh
                value = split_key(Term(trace.dispatcher, trace.draw()), cut[0].shape[0]).handle
            inputs.append(Batchable(value, capture is STREAM))
        graph = graph_of(call.bound)
        return mapped(
            trace.dispatcher, graph.with_ends(graph.inputs, graph.outputs[: call.returns]), inputs, self.chunk_bytes
        ), None

    def _axes(self, specs: Sequence[Spec]) -> list[int | None]:
        axes = list(self._in_axes) * (len(specs) if len(self._in_axes) == 1 else 1)
        if len(axes) != len(specs):
            raise InvalidArgumentError(
                f"Map: 'in_axes' has {len(axes)} entries for {len(specs)} inputs; give an axis or null for each."
            )
        if all(axis is None for axis in axes):
            raise InvalidArgumentError("Map: 'in_axes' must name an axis of at least one input, to cut it along.")
        for i, (axis, x) in enumerate(zip(axes, specs, strict=True)):
            if axis is not None and not -x.rank <= axis < x.rank:
                raise InvalidArgumentError(
                    f"Map: in_axes[{i}] is {axis}, but input {i} has shape {list(x.shape)}; give null to share it."
                )
        return [None if axis is None else axis % x.rank for axis, x in zip(axes, specs, strict=True)]
