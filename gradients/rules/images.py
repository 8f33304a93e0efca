"""Rules of convolution and pooling. Each op comes with its adjoints, whose rules are one another."""

from typing import Any

from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.registry import define, define_tangent


def _moving(name: str, bound: BoundOp, *operands: Term, **shape: Any) -> Any:
    """Another op whose windows move as the bound op's do."""
    return op(name, *operands, **{key: value for key, value in bound.attrs.items() if key != "shape"}, **shape)


define(
    "Conv2D",
    lambda g, y, bound: _moving("Conv2DTranspose", bound, g, y, shape=bound.inputs[0].shape),
    lambda g, x, bound: _moving("_Conv2DFilter", bound, x, g, shape=bound.inputs[1].shape),
)
define("MaxPool", lambda g, x, out, bound: _moving("_MaxPoolScatter", bound, g, x, out))
define_tangent("MaxPool", lambda t, x, out, bound: _moving("_MaxPoolGather", bound, t, x, out))
define("AvgPool", lambda g, bound: _moving("_AvgPoolSpread", bound, g, shape=bound.inputs[0].shape))

define(
    "Conv2DTranspose",
    lambda g, y, bound: _moving("Conv2D", bound, g, y),
    lambda g, x, bound: _moving("_Conv2DFilter", bound, g, x, shape=bound.inputs[1].shape),
)
define(
    "_Conv2DFilter",
    lambda g, y, bound: _moving("Conv2DTranspose", bound, y, g, shape=bound.inputs[0].shape),
    lambda g, x, bound: _moving("Conv2D", bound, x, g),
)
define("_MaxPoolScatter", lambda g, y, z, bound: _moving("_MaxPoolGather", bound, g, y, z), None)
define("_MaxPoolGather", lambda g, y, z, bound: _moving("_MaxPoolScatter", bound, g, y, z), None)
define("_AvgPoolSpread", lambda g, bound: _moving("AvgPool", bound, g))
