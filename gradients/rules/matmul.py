"""Rules of the matrix products."""

import math
import string
from typing import Any

from tapewire.executor.ops.notation import conjugated, op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.shapes import broadcast
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.registry import define

_FEW = 4096


def summed_product(wanted: Spec, a: Term, flip_a: bool, b: Term, flip_b: bool) -> Any:
    """BatchMatMulV2, as the gradient of an input. If a batch shares that, its members' are added up, never stored."""
    is_parallel = any(x.shards for x in (wanted, a.handle.spec, b.handle.spec))
    batch = () if is_parallel else broadcast(a.shape[:-2], b.shape[:-2])
    if is_parallel or math.prod(batch) * math.prod(wanted.shape[-2:]) <= max(wanted.size, _FEW) or len(batch) > 26:
        return op("BatchMatMulV2", a, b, adj_x=flip_a, adj_y=flip_b)
    a, b = conjugated(a) if flip_a else a, conjugated(b) if flip_b else b
    if flip_a and not flip_b and a.shape[:-1] == b.shape[:-1] and math.prod(wanted.shape[:-2]) == 1:
        rows = (x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in (a, b))
        return op("MatMul", *rows, transpose_a=True).reshape(wanted.shape)
    labels = string.ascii_uppercase[: len(batch)]
    left, right, own = (labels[len(labels) + 2 - len(x.shape) :] for x in (a, b, wanted))
    kept = "".join(label for label, size in zip(own, wanted.shape, strict=False) if size != 1)
    equation = f"{left}{'ji' if flip_a else 'ij'},{right}{'kj' if flip_b else 'jk'}->{kept}ik"
    return op("Einsum", a, b, equation=equation).reshape(wanted.shape)


def _product(bound: BoundOp, i: int, a: Term, flip_a: bool, b: Term, flip_b: bool) -> Any:
    """The gradient of input i."""
    if bound.op.name == "MatMul":
        return op("MatMul", a, b, transpose_a=flip_a, transpose_b=flip_b)
    return summed_product(bound.inputs[i], a, flip_a, b, flip_b)


def _left(g: Term, y: Term, bound: BoundOp) -> Any:
    flip_x, flip_y = bound.attrs.values()
    return _product(bound, 0, y, flip_y, g, True) if flip_x else _product(bound, 0, g, False, y, not flip_y)


def _right(g: Term, x: Term, bound: BoundOp) -> Any:
    flip_x, flip_y = bound.attrs.values()
    return _product(bound, 1, g, True, x, flip_x) if flip_y else _product(bound, 1, x, not flip_x, g, False)


define("MatMul", _left, _right)
define("BatchMatMulV2", _left, _right)
define("_ComplexBatchMatMul", _left, _right)
