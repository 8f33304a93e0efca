"""Rules of the matrix products."""

import math
import string
from typing import Any

from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.registry import define

_FEW = 4096


def _product(bound: BoundOp, i: int, a: Term, flip_a: bool, b: Term, flip_b: bool) -> Any:
    """The gradient of input i."""
    wanted, batch = bound.inputs[i], bound.outputs[0].shape[:-2]
    unsummed = math.prod(batch) * math.prod(wanted.shape[-2:])
    if any(x.shards for x in bound.inputs) or unsummed <= max(wanted.size, a.size + b.size, _FEW) or len(batch) > 26:
        return op(bound.op.name, a, b, **dict(zip(bound.attrs, (flip_a, flip_b), strict=True)))
    # The input is shared by a batch, whose members' gradients are best added up without being stored.
    labels = string.ascii_uppercase[: len(batch)]
    left, right, own = (labels[len(labels) + 2 - len(x.shape) :] for x in (a, b, wanted))
    kept = "".join(label for label, size in zip(own, wanted.shape, strict=False) if size != 1)
    equation = f"{left}{'ji' if flip_a else 'ij'},{right}{'kj' if flip_b else 'jk'}->{kept}ik"
    return op("Einsum", a, b, equation=equation).reshape(wanted.shape)


def _left(g: Term, y: Term, bound: BoundOp) -> Any:
    flip_x, flip_y = bound.attrs.values()
    return _product(bound, 0, y, flip_y, g, True) if flip_x else _product(bound, 0, g, False, y, not flip_y)


def _right(g: Term, x: Term, bound: BoundOp) -> Any:
    flip_x, flip_y = bound.attrs.values()
    return _product(bound, 1, g, True, x, flip_x) if flip_y else _product(bound, 1, x, not flip_x, g, False)


define("MatMul", _left, _right)
define("BatchMatMulV2", _left, _right)
