"""Rewrites of roots and powers: of exponentials, and of sums of squares."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tapewire.executor.compiler.passes.stable import wide
from tapewire.executor.compiler.passes.stable.canonical import RESHAPES, Expr, Power, Product, scaled, total
from tapewire.executor.compiler.passes.stable.exponentials import is_pure, log_of_pure
from tapewire.executor.compiler.passes.stable.products import SQUARE
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.notes import cached_in_notes

_DEEPEST = 6
_HARMLESS_POWER = 64


def _power(x: Expr) -> Any:
    return {"Sqrt": 0.5, "Rsqrt": -0.5}.get(x.name) or x.inputs[1].value or x.inputs[1]


def power_of_exponential(x: Expr) -> Any:
    """exp(z)^n is exp(n * z), and sqrt(1 + a * exp(z)) is in range long after exp(z) is not."""
    base, power = x.inputs[0], _power(x)
    if x.product.factors[0].base is not x or base.value is not None:
        return None
    if is_pure(base.product):
        log = log_of_pure(base.product)
        return op("Exp", op("_Masked", log * power, power != 0) if isinstance(power, Expr) else log * power)
    if not wide.can_overflow(base):
        return None
    parts = wide.widened(base)
    far = (parts.mantissa > 0) & (parts.scale != 0) & op("IsFinite", parts.mantissa)
    return op("SelectV2", far, op("Exp", parts.log() * power), x)


def power_near_one(x: Expr) -> Any:
    """In (1 + r / n)^n, the power would magnify what the sum rounds away."""
    base, power = x.inputs
    if base.sum.constant != 1 or abs(power.value or math.inf) <= _HARMLESS_POWER or (small := base.less()) is None:
        return None
    lost = op("StopGradient", op("SelectV2", abs(small) < 0.5, (small - (base - 1)) / base, 0))
    return x.computed_as(x * op("Exp", op("_Masked", lost * power, lost != 0)))


class _Squares(NamedTuple):
    """A weighted sum of squares."""

    # The largest of the sizes that are squared. It is not differentiated.
    peak: Any
    # The sum, with each size divided by the given one.
    over: Callable[[Any], Any]


def norm(x: Expr) -> Any:
    """The root of a sum of squares keeps its range, and has slope 0 where they all vanish."""
    inside, power = x.inputs[0], _power(x)
    if isinstance(power, Expr) or power not in (0.5, -0.5) or not _is_squares(inside, _DEEPEST):
        return None
    squares = _squares(inside, _DEEPEST)
    unit = op("_Binade", squares.peak, is_unit=True)
    length = (op("_NormRoot", squares.over(unit), squares.peak != 0) * unit).opaque(SQUARE, inside)
    return length if power > 0 else 1 / length


def _inner(x: Expr) -> Expr | None:
    """What it reshapes, or adds up."""
    return x.inputs[0] if x.name in RESHAPES or (x.name in ("Sum", "Mean") and x.inputs[0].size) else None


def _even(product: Product) -> list[Power]:
    even = [factor for factor in product.factors if factor.exponent % 2 == 0]
    return even if any(power > 0 for _, power in even) else []


def _nested(product: Product, itself: Expr, depth: int) -> Power | None:
    """A factor that is a sum of squares."""
    return next(
        (f for f in product.factors if f.exponent == 1 and f.base is not itself and _is_squares(f.base, depth - 1)),
        None,
    )


@cached_in_notes
def _is_squares(x: Expr, depth: int) -> bool:
    if depth == 0 or x.value is not None:
        return False
    if (inner := _inner(x)) is not None:
        return _is_squares(inner, depth - 1)
    if x.product.factors and x.product.factors[0].base is not x:
        return x.product.coefficient > 0 and bool(_even(x.product) or _nested(x.product, x, depth))
    terms = x.sum.terms
    found = bool(terms) and all(k > 0 and t is not x and _is_squares(t, depth - 1) for k, t in terms)
    # A constant under a reduction is a guard against 0, as in a layer norm, and then nothing is at stake.
    return found and (x.sum.constant == 0 or (x.sum.constant > 0 and all(_even(t.product) for _, t in terms)))


def _squares(x: Expr, depth: int) -> _Squares:
    if (inner := _inner(x)) is not None:
        return _reduced(x, _squares(inner, depth - 1))
    if x.product.factors[0].base is x:
        parts = [(k, _squares(term, depth - 1)) for k, term in x.sum.terms]
        peaks = [part.peak for _, part in parts] + [x.sum.constant**0.5] * (x.sum.constant > 0)

        def over(unit: Expr) -> Any:
            constant = x.sum.constant / unit / unit if x.sum.constant else None
            return total([*(Product(k, (Power(part.over(unit), 1),)).issue() for k, part in parts), constant])

        return _Squares(functools.reduce(functools.partial(op, "Maximum"), peaks), over)
    if even := _even(x.product):
        size = Product(1, tuple(Power(base, power // 2) for base, power in even)).issue()
        plain = _Squares(abs(op("StopGradient", size)), lambda unit: op("Square", size / unit))
        return _weighted(x.product.without(*even), plain)
    factor = _nested(x.product, x, depth)
    assert factor is not None
    return _weighted(x.product.without(factor), _squares(factor.base, depth - 1))


def _weighted(weights: Product, squares: _Squares) -> _Squares:
    weight, peak = weights.issue(), squares.peak
    if not isinstance(weight, Expr):
        return _Squares(peak, lambda unit: scaled(weight, squares.over(unit)))
    # A size with no weight must not set the unit. It still counts as not vanishing, for the weight's own slope.
    peak = op("SelectV2", weight == 0, op("Minimum", peak, float(np.finfo(weight.dtype).tiny)), peak)
    return _Squares(peak, lambda unit: op("_Masked", weight * squares.over(unit), weight != 0))


def _reduced(x: Expr, inner: _Squares) -> _Squares:
    """It has a unit of its own, as the one that it is given may vary along axes that it has not got."""
    peak = inner.peak + op("ZerosLike", x.inputs[0])
    if x.name not in RESHAPES:
        peak = op("Max", peak, axis=x.attrs["axis"], keep_dims=True)
    own = op("_Binade", peak, is_unit=True)
    value, peak, own = x.redone(inner.over(own)), peak.reshape(x.shape), own.reshape(x.shape)
    # Where all vanish the value is 0 in any unit, and its own of 1 could be far above the given one.
    return _Squares(peak, lambda unit: value * op("Square", op("SelectV2", peak == 0, 1, own / unit)))
