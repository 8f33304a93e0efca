"""Rewrites of products and quotients whose factors overflow, or vanish together."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tapewire.executor.compiler.passes.stable import wide
from tapewire.executor.compiler.passes.stable.canonical import Expr, Power, Product, proportion, ratio, total
from tapewire.executor.compiler.passes.stable.exponentials import (
    log_of_pure,
    normalised,
    pure_terms,
    unshaped,
)
from tapewire.executor.ops.notation import op

# A note on a norm: what it is the square root of.
SQUARE = "square"


class Tangent(NamedTuple):
    """A note on an expression: near z = 0 it is this function of z, which has slope 1 there."""

    function: str
    z: Expr


def _issued(product: Product) -> Any:
    """What is left of a product may hold another pattern."""
    found = product.issue()
    return found.stable() if isinstance(found, Expr) else found


def even_power(x: Expr) -> Any:
    """The square of a norm or of abs(x) is smooth at 0, though they are not."""
    for factor in x.product.factors:
        base, power = factor
        if power > 0 and power % 2 == 0 and (SQUARE in base.notes or base.name in ("Abs", "ComplexAbs")):
            plain = _without_root(base, power)
            smooth = _issued(x.product.without(factor).times(plain))
            # Taken out of its brackets, as in (r / a)^6, the power could overflow.
            return smooth if len(x.product.factors) == 1 else op("SelectV2", base == 0, smooth, x)
    return None


def _without_root(size: Expr, power: int) -> Power:
    if SQUARE in size.notes:
        return Power(size.notes[SQUARE], power // 2)
    (x,) = size.inputs
    if size.name == "ComplexAbs":
        return Power(op("Square", op("Real", x)) + op("Square", op("Imag", x)), power // 2)
    return Power(x, power)


def even_function(x: Expr) -> Any:
    """So is cos(abs(x))."""
    return x.redone(x.inputs[0].inputs[0]) if x.inputs[0].name == "Abs" else None


def share_of_a_sum(x: Expr) -> Any:
    """exp(a) / (exp(a) + exp(b)) and 1 / (1 + exp(z)) are sigmoids, and so on for more terms."""
    for divisor in x.product.factors:
        terms = pure_terms(divisor.base.spelled) if divisor.exponent < 0 else None
        if terms is None:
            continue
        above = {base.number: base for base, power in x.product.factors if power > 0}
        singles = [t for t in terms if len(t.factors) == 1 and t.factors[0].exponent == 1]
        found = [t for t in singles if t.factors[0].base.number in above] + [t for t in terms if not t.factors]
        if not found:
            continue
        own = found[0]
        logs = [log_of_pure(own), *(log_of_pure(term) for term in terms if term is not own)]
        if len(logs) == 2:
            share = op("Sigmoid", total([logs[0], -logs[1]]))
        else:
            zeros = op("ZerosLike", divisor.base)
            share = op("Softmax", op("Pack", *(zeros + log for log in logs), axis=-1))[..., 0]
        rest = x.product.without(Power(divisor.base, -1), *(Power(above[base.number], 1) for base, _ in own.factors))
        return _issued(rest.scaled(1 / own.coefficient).times(Power(share, 1)))
    return None


def softmax(x: Expr) -> Any:
    """exp(z) / sum(exp(z))"""
    for (above, m), (spread, n) in itertools.permutations(x.product.factors, 2):
        reduction = unshaped(spread)
        if m < 0 or n > 0 or above.function != "Exp" or reduction.name != "Sum" or reduction.inputs[0].name != "Exp":
            continue
        shares = normalised("Softmax", above.argument(), reduction.inputs[0].inputs[0], reduction, spread)
        if shares is not None:
            return _issued(x.product.without(Power(above, 1), Power(spread, -1)).times(Power(shares, 1)))
    return None


class Pair(NamedTuple):
    """`first(z) * second(k * z) ** power`"""

    first: str
    second: str
    k: float
    power: int


_PAIRS: dict[Pair, Callable[[Expr], Power]] = {
    Pair("Exp", "Sigmoid", -1, 1): lambda z: Power(op("Sigmoid", z), 1),
    Pair("Expm1", "Sigmoid", -1, 1): lambda z: Power(op("Tanh", z * 0.5), 1),
    Pair("Exp", "Expm1", 1, -1): lambda z: Power(-op("Expm1", -z), -1),
    Pair("Sinh", "Cosh", 1, -1): lambda z: Power(op("Tanh", z), 1),
    Pair("Sinh", "Cosh", -1, -1): lambda z: Power(op("Tanh", z), 1),
    Pair("Cosh", "Sinh", 1, -1): lambda z: Power(op("Tanh", z), -1),
}
_PAIRED = frozenset(pair[:2] for pair in _PAIRS)


def paired_functions(x: Expr) -> Any:
    """Two functions of one argument that are a third, as sinh / cosh is tanh."""
    for (a, m), (b, n) in itertools.permutations(x.product.factors, 2):
        if m > 0 and (a.function, b.function) in _PAIRED:
            z, sign = a.argument(), 1 if n > 0 else -1
            if joined := _PAIRS.get(Pair(a.function, b.function, ratio(b.argument(), z) or 0, sign)):
                return _issued(x.product.without(Power(a, 1), Power(b, sign)).times(joined(z)))
    return None


_TERMS = 12
# The Taylor coefficients of function(z) / z, and by item size how far from 0 they are exact.
_SERIES = {
    "Expm1": [1 / math.factorial(k + 1) for k in range(_TERMS)],
    "Log1p": [(-1) ** k / (k + 1) for k in range(_TERMS)],
    "Sin": [(1 - k % 2) * (-1) ** (k // 2) / math.factorial(k + 1) for k in range(_TERMS - 1)],
    "Sinh": [(1 - k % 2) / math.factorial(k + 1) for k in range(_TERMS - 1)],
    "Tanh": [1, 0, -1 / 3, 0, 2 / 15, 0, -17 / 315, 0, 62 / 2835, 0, -1382 / 155925],
}
_NEAR = {2: 0.25, 4: 0.25, 8: 1 / 32}


def removable_zero(x: Expr) -> Any:
    """(exp(k * t) - 1) / k and sin(x) / x have a limit at 0, and slopes that cancel near it."""
    for vanishing, m in x.product.factors:
        tangent: Tangent | None = vanishing.notes.get(Tangent)
        if tangent is None and vanishing.name not in _SERIES:
            continue
        (function, z), sign = tangent or (vanishing.name, vanishing.inputs[0]), 1 if m > 0 else -1
        if (found := _shared_zero(x.product, z, -sign)) is None:
            continue
        other, cofactor = found
        rest = x.product.divided(other, -sign)
        assert rest is not None
        slope = cofactor.times(Power(op("_Polynomial", z, coefficients=_SERIES[function]), 1)).issue()
        far = vanishing / other if sign > 0 else wide_quotient(other / vanishing) or other / vanishing
        quotient = op("SelectV2", abs(z) < _NEAR[z.dtype.itemsize], slope if sign > 0 else 1 / slope, far)
        return _issued(rest.without(Power(vanishing, sign)).times(Power(quotient, 1)))
    return None


def _shared_zero(product: Product, z: Expr, sign: int) -> tuple[Expr, Product] | None:
    """A part of the product, with an exponent of this sign, that z is a multiple of; and that multiple."""
    if product.divided(z, sign) is not None:
        return z, Product(1, ())
    for other in (base for base, power in product.factors if power * sign > 0):
        for base in (base for base, power in z.product.factors if power > 0):
            if k := proportion(base, other):
                return other, z.product.without(Power(base, 1)).scaled(k)
    return None


def wide_quotient(x: Expr) -> Any:
    """Exponentials that divide, or that multiply each other, may each be out of range where the result is not."""
    holding = [factor for factor in x.product.factors if wide.holds(factor.base)]
    divisors = [base for base, power in holding if power < 0]
    steep = sum(wide.is_exponential_itself(base) for base, _ in holding)
    if steep > 1 or (divisors and len(holding) > 1) or any(map(wide.can_overflow, divisors)):
        return wide.widened_product(x.product).narrowed()
    return None


def is_logarithm(x: Expr) -> bool:
    """Whether it is a sum of logarithms, which grow so slowly that a zero which multiplies it wins."""
    if x.spelled.name in ("Log", "Log1p", "LogSoftmax", "Xlogy") or is_logarithm in x.notes:
        return bool(x.notes.get(is_logarithm, True))
    if x.name == "Xlogy" and all(power > 0 for _, power in x.inputs[0].product.factors):
        return True
    parts = x.inputs[:1] if x.moves else [part for part in x.inputs if part.value is None] if x.sum.depth else []
    found = x.notes[is_logarithm] = bool(parts) and all(map(is_logarithm, parts))
    return found


def weighted_logarithm(x: Expr) -> Any:
    """q * log(p) is 0 where q is."""
    for weight, log in (x.inputs, x.inputs[::-1]):
        if is_logarithm(log) and not weight.value and weight.number != log.number:
            if log.name == "Log":
                return op("Xlogy", weight, log.inputs[0])
            return op("_Masked", x, weight != 0).opaque(is_logarithm, True)
    return None


def dot_product(x: Expr) -> Any:
    """Of two vectors, it is a sum of products, in which the patterns of those can then be seen."""
    a, b = map(unshaped, x.inputs)
    if x.shape != (1, 1) or a.ndim != 1 or b.shape != a.shape:
        return None
    if a.number != b.number and not any(is_logarithm(v) or wide.can_overflow(v) for v in (a, b)):
        return None
    return op("Sum", (a * b).stable()).reshape(1, 1)
