"""The host of a model on the service. It spares the graph two kinds of op that exported models are full of."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapewire.executor.ops.binding import bind_op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.overhead import Footprint
from tapewire.executor.runtime.dispatcher import Term
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle
from tapewire.executor.runtime.kernels import run_kernel
from tapewire.executor.runtime.runs import Updates
from tapewire.frontends.formula.graph_host import GraphHost, Switch
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import FailedPreconditionError, TapewireError, UnimplementedError
from tapewire.wire.pauses import pause


def folded(x: Term) -> Array | None:
    return x.handle.array if x.handle.key == CONSTANT_KEY else None


def _channels_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def _channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


class _Folding(Switch):
    """Computes small ops on constants at once, which is most of a model's arithmetic on shapes.

    ONNX has channels first, and Conv2D has them last. So it also does an elementwise op before the Transpose that
    follows a convolution. That then meets the Transpose before the next one, and no plan keeps either.
    """

    __slots__ = ("_footprint", "_with_channels_last")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._footprint = Footprint()
        self._with_channels_last: dict[Handle, Handle] = {}

    def apply(self, bound: BoundOp, inputs: list[Handle], updates: Updates = ()) -> list[Handle]:
        if bound.quick and all(x.key == CONSTANT_KEY for x in inputs) and (results := self._computed(bound, inputs)):
            return results
        twins = self._with_channels_last
        if bound.op.name == "Transpose" and (rank := inputs[0].spec.rank) > 2 and not inputs[0].spec.shards:
            if inputs[0] in twins and bound.attrs["perm"] == _channels_last(rank):
                return [twins[inputs[0]]]
            results = super().apply(bound, inputs)
            if bound.attrs["perm"] == _channels_first(rank):
                twins[results[0]] = inputs[0]
            return results
        if bound.op.elementwise and self._suits_channels_last(bound, inputs):
            rank = bound.outputs[0].rank
            moved = [self._moved(x, rank) if x.spec.rank else x for x in inputs]
            (result,) = self.apply(bind_op(bound.op.name, [x.spec for x in moved], **_given(bound)), moved)
            return [self.op("Transpose", result, perm=_channels_first(rank))]
        return super().apply(bound, inputs, updates)

    def _computed(self, bound: BoundOp, inputs: Sequence[Handle]) -> list[Handle]:
        pause()
        try:
            with np.errstate(all="ignore"):
                arrays = run_kernel(bound, [x.array for x in inputs], [None] * len(bound.outputs))
        except TapewireError:
            return []  # it must fail when it is run, which in a branch may be never
        self._footprint.grow(sum(x.nbytes for x in bound.outputs), "the model's constants")
        return [Handle(x, CONSTANT_KEY, np.array(a, order="C")) for x, a in zip(bound.outputs, arrays, strict=True)]

    def _suits_channels_last(self, bound: BoundOp, inputs: Sequence[Handle]) -> bool:
        """One of the largest inputs has its channels last already, so nothing more is moved than would have been."""
        shape = bound.outputs[0].shape
        is_plain = not any(x.spec.shards for x in inputs)
        return is_plain and any(x in self._with_channels_last and x.spec.shape == shape for x in inputs)

    def _moved(self, x: Handle, rank: int) -> Handle:
        if x.spec.rank < rank:
            x = self.op("Reshape", x, shape=(1,) * (rank - x.spec.rank) + x.spec.shape)
        return self.op("Transpose", x, perm=_channels_last(rank))


def _given(bound: BoundOp) -> dict[str, Any]:
    """Its attributes as a caller writes them."""
    return {name: value.name if isinstance(value, np.dtype) else value for name, value in bound.attrs.items()}


class OnnxHost(GraphHost):
    switch = _Folding

    def draw(self) -> Term:
        """A body or a replica would get the same key as every other, and so the same numbers."""
        if self.in_body or any(x.spec.shards for x in self.trace.arguments):
            raise UnimplementedError("random draws within a loop, or on parallel tensors, are not supported.")
        try:
            return Term(self.dispatcher, self.trace.draw())
        except FailedPreconditionError:
            raise UnimplementedError("Dropout is supported in training mode only if that is a constant.") from None
