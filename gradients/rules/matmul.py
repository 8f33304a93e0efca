"""Rules of the matrix products."""

from typing import Any

from tapewire.executor.dispatcher import Term
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import Site
from tapewire.gradients.registry import define


def _product(site: Site, a: Term, flip_a: bool, b: Term, flip_b: bool) -> Any:
    return op(site.op.name, a, b, **dict(zip(site.attrs, (flip_a, flip_b), strict=True)))


def _left(g: Term, y: Term, site: Site) -> Any:
    flip_x, flip_y = site.attrs.values()
    return _product(site, y, flip_y, g, True) if flip_x else _product(site, g, False, y, not flip_y)


def _right(g: Term, x: Term, site: Site) -> Any:
    flip_x, flip_y = site.attrs.values()
    return _product(site, g, True, x, flip_x) if flip_y else _product(site, x, not flip_x, g, False)


define("MatMul", _left, _right)
define("BatchMatMulV2", _left, _right)
