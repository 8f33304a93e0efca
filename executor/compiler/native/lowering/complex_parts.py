"""The ops that part and join complex tensors, all that `passes/complex_parts.py` leaves of their arithmetic."""

from tapewire.executor.compiler.native.lowering.affine import Affine, dense
from tapewire.executor.compiler.native.lowering.builder import Builder
from tapewire.executor.compiler.native.lowering.rules import rule
from tapewire.executor.compiler.native.lowering.tensors import LazyTensor
from tapewire.executor.ops.record import BoundOp
from tapewire.wire.dtypes import Shape


def _layout(shape: Shape, part: int) -> Affine:
    return Affine(part, tuple(2 * step for step in dense(shape).steps))


@rule("Real", "Imag")
def _part(b: Builder, bound: BoundOp, x: LazyTensor) -> LazyTensor:
    return b.load(x.memory, x.shape, _layout(x.shape, int(bound.op.name == "Imag")))


@rule("Complex")
def _joined(b: Builder, bound: BoundOp, *parts: LazyTensor) -> LazyTensor:
    (result,) = bound.outputs
    pieces = [(b.broadcast(x, result.shape), _layout(result.shape, k)) for k, x in enumerate(parts)]
    return b.whole(b.assemble((*result.shape, 2), pieces).memory, result)


def as_reals(b: Builder, x: LazyTensor) -> LazyTensor:
    """The same bytes, in a form that a loop can copy."""
    return b.load(x.memory, (x.memory.size,)) if x.dtype.kind == "c" else x
