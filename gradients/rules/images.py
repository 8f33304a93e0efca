"""Rules of convolution and pooling. Each op comes with its adjoints, whose rules are one another."""

from typing import Any

from tapewire.executor.dispatcher import Term
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import Site
from tapewire.gradients.registry import define


def _moving(name: str, site: Site, *operands: Term, **shape: Any) -> Any:
    """Another op whose windows move as the site's do."""
    return op(name, *operands, **{key: value for key, value in site.attrs.items() if key != "shape"}, **shape)


define(
    "Conv2D",
    lambda g, y, site: _moving("_Conv2DInput", site, g, y, shape=site.inputs[0].shape),
    lambda g, x, site: _moving("_Conv2DFilter", site, x, g, shape=site.inputs[1].shape),
)
define("MaxPool", lambda g, x, out, site: _moving("_MaxPoolScatter", site, g, x, out))
define("AvgPool", lambda g, site: _moving("_AvgPoolSpread", site, g, shape=site.inputs[0].shape))

define(
    "_Conv2DInput",
    lambda g, y, site: _moving("Conv2D", site, g, y),
    lambda g, x, site: _moving("_Conv2DFilter", site, g, x, shape=site.inputs[1].shape),
)
define(
    "_Conv2DFilter",
    lambda g, y, site: _moving("_Conv2DInput", site, y, g, shape=site.inputs[0].shape),
    lambda g, x, site: _moving("Conv2D", site, x, g),
)
define("_MaxPoolScatter", lambda g, y, z, site: _moving("_MaxPoolGather", site, g, y, z), None)
define("_MaxPoolGather", lambda g, y, z, site: _moving("_MaxPoolScatter", site, g, y, z), None)
define("_AvgPoolSpread", lambda g, site: _moving("AvgPool", site, g))
