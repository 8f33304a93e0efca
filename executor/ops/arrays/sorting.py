"""The op that finds the order of elements. Sorting is then a lookup, which gives it its gradient."""

import math

import numpy as np

from tapewire.executor.ops import attrs
from tapewire.executor.ops.record import copies, define, with_attrs
from tapewire.wire.dtypes import INT64

define(
    "ArgSort",
    "The positions that would sort x along `axis`, as int64. Equal elements keep their order, and NaN comes last.",
    "x",
    lambda x, axis: x.with_dtype(INT64),
    with_attrs(lambda x, axis, out=None: np.argsort(x, axis, kind="stable")),
    attrs={"axis": attrs.AXIS.optional(-1)},
    cost=lambda bound: 6 * bound.inputs[0].size * math.log2(bound.inputs[0].shape[bound.attrs["axis"]] + 2),
    temporaries=copies(4, 8),
    differentiable=False,
)
