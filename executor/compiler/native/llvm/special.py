"""The gamma functions on vectors, and the exact scalings by powers of 2. Each follows its kernel."""

import math
from collections.abc import Callable

from tapewire.executor.compiler.native.llvm import elementary
from tapewire.executor.compiler.native.llvm.foreign import from_c
from tapewire.executor.compiler.native.llvm.ir import Value, outlined, replaced_where
from tapewire.executor.ops.special.functions import BERNOULLI
from tapewire.wire.dtypes import FLOAT64, INT64

# The orders of Polygamma for which the series below reaches full precision.
POLYGAMMA_ORDERS = range(1, 9)
_DIRECT_TERMS = 12


def _in_float64(function: Callable[[Value], Value], x: Value) -> Value:
    return function(x) if x.dtype == FLOAT64 else function(x.converted("fpext", FLOAT64)).converted("fptrunc", x.dtype)


def lgamma(x: Value) -> Value:
    return x.eq(-math.inf).select(x, from_c("lgamma", x))


def digamma(x: Value) -> Value:
    def wide(x: Value) -> Value:
        offset = x - x.intrinsic("roundeven")
        reflects = (x < 0) & offset.ne(0)
        direct = from_c("scipy.special.psi", reflects.select(1 - x, x))
        return replaced_where(reflects, lambda: direct - math.pi / from_c("tan", offset * math.pi), direct)

    return _in_float64(wide, x)


def _hurwitz_zeta(s: int, q: Value) -> Value:
    """The sum of (q + k)^-s over all k from 0, for q >= 0: the first terms, and Euler-Maclaurin for the rest."""

    def power(base: Value, exponent: int) -> Value:
        return base if exponent == 1 else power(base, exponent - 1) * base

    def body(q: Value) -> Value:
        inverse = 1 / (q + _DIRECT_TERMS)
        square, series = inverse * inverse, q.like(0)
        for j, bernoulli in reversed(list(enumerate(BERNOULLI, 1))):
            series = (series + bernoulli * math.perm(s + 2 * j - 2, 2 * j - 1) / math.factorial(2 * j)) * square
        total = power(inverse, s - 1) * (series + inverse * 0.5 + 1 / (s - 1))
        for k in reversed(range(_DIRECT_TERMS)):
            total = total + power(1 / (q + k), s)
        return total

    return outlined((_hurwitz_zeta, s), body, [q])


def polygamma(order: int, x: Value) -> Value:
    def wide(x: Value) -> Value:
        direct = _hurwitz_zeta(order + 1, (x < 0).select(1 - x, abs(x)))

        def reflected() -> Value:
            offset = x - x.intrinsic("roundeven")
            near, far = _hurwitz_zeta(order + 1, abs(offset)), _hurwitz_zeta(order + 1, 1 - abs(offset))
            if order % 2:
                return near + far - direct
            return (near - far) * (offset > 0).select(1, (offset < 0).select(-1, offset)) + direct

        return replaced_where(x < 0, reflected, direct) * (math.factorial(order) * (1 if order % 2 else -1))

    return _in_float64(wide, x)


def _split(x: Value) -> tuple[Value, Value]:
    """m and k with x = m * 2^k, where |m| is within a factor sqrt(2) of 1. For 0, infinities and NaN, k is 0."""
    regular = (abs(x) > 0) & (abs(x) < math.inf)
    less_one, k = elementary.log_parts(abs(x))
    return regular.select((less_one + 1).intrinsic("copysign", x), x), regular.select(k, 0)


def mantissa(x: Value) -> Value:
    return _split(x)[0]


def exponent(x: Value) -> Value:
    return _split(x)[1]


def ldexp(x: Value, by: Value) -> Value:
    """Both are float64, and `by` is whole."""
    m, k = _split(x)
    k = k + by
    # Each half of this is a normal number's exponent, and the whole is beyond that of any number.
    most = 2000
    return elementary.scaled(
        m, (abs(k) < most).select(k, k.like(most).intrinsic("copysign", k)).converted("fptosi", INT64)
    )
