"""The circular functions and their inverses on vectors, each within 4 ulp. Only a huge angle takes a branch."""

import math

import numpy as np

from tapewire.executor.compiler.native.llvm import fits
from tapewire.executor.compiler.native.llvm.elementary import nearest_whole, polynomial, reduced
from tapewire.executor.compiler.native.llvm.foreign import from_c
from tapewire.executor.compiler.native.llvm.ir import Value, replaced_where
from tapewire.wire.dtypes import FLOAT32


def _quadrant(x: Value) -> tuple[Value, Value, Value]:
    """k, and the sine and cosine of what is left of x after k quarter turns."""
    whole, k = nearest_whole(x, 2 / math.pi)
    r = x
    for piece in fits.pieces("half_pi", x.dtype, 3):
        r = reduced(r, whole, piece, is_short=False)
    z = r * r
    return k, (r * z).fma(polynomial("sin", z), r), z.fma(polynomial("cos", z), 1)


def _unless_huge(usual: Value, name: str, x: Value) -> Value:
    return replaced_where(abs(x) > (2.0**15 if x.dtype == FLOAT32 else 2.0**30), lambda: from_c(name, x), usual)


def _circular(x: Value, name: str, quarter_turns: int) -> Value:
    k, sine, cosine = _quadrant(x)
    k = k + quarter_turns
    unsigned = (k & 1).eq(0).select(sine, cosine)
    return _unless_huge((k & 2).eq(0).select(unsigned, -unsigned), name, x)


def sin(x: Value) -> Value:
    return x.eq(0).select(x, _circular(x, "sin", 0))


def cos(x: Value) -> Value:
    return _circular(x, "cos", 1)


def tan(x: Value) -> Value:
    k, sine, cosine = _quadrant(x)
    even = (k & 1).eq(0)
    return x.eq(0).select(x, _unless_huge(even.select(sine, -cosine) / even.select(cosine, sine), "tan", x))


def _angle(y: Value, x: Value, mirrored: Value) -> Value:
    """Of the point (x, y), or (-x, y) if `mirrored`. Neither is negative, and their sum is finite unless one is not."""
    steep, flat = y * 0.5 > x, y <= x * 0.5
    # The tangent of what is left after 0, 1 or 2 eighths of a turn. The difference in it is exact.
    t = flat.select(y, steep.select(-x, y - x)) / flat.select(x, steep.select(y, y + x))
    eighths = flat.select(0, steep.select(2, x.like(1)))
    t, eighths = mirrored.select(-t, t), mirrored.select(4 - eighths, eighths)
    high, low = fits.pieces("half_pi", x.dtype, 2)
    z = t * t
    return eighths.fma(high / 2, (t * z).fma(polynomial("atan", z), eighths * (low / 2)) + t)


def atan(x: Value) -> Value:
    return _angle(abs(x), x.like(1), x.like(0) < 0).intrinsic("copysign", x)


def atan2(y: Value, x: Value) -> Value:
    rise, run, info = abs(y), abs(x), np.finfo(x.dtype)
    both_infinite, both_zero = rise.eq(math.inf) & run.eq(math.inf), rise.eq(0) & run.eq(0)
    rise, run = both_infinite.select(1, rise), (both_infinite | both_zero).select(1, run)
    # So that neither their sum overflows, nor their halves round.
    total = rise + run
    scale = (total < 1).select(2.0**info.nmant, ((rise > 1) & (run > 1)).select(0.25, x.like(1)))
    return _angle(rise * scale, run * scale, x.bits() < 0).intrinsic("copysign", y)


def _other_side(x: Value) -> Value:
    """sqrt(1 - x^2)."""
    has_fma = x.code.module.host.has_fma
    return ((-x).fma(x, 1) if has_fma else (1 - x) * (x + 1)).intrinsic("sqrt")


def asin(x: Value) -> Value:
    return _angle(abs(x), _other_side(x), x.like(0) < 0).intrinsic("copysign", x)


def acos(x: Value) -> Value:
    return _angle(_other_side(x), abs(x), x < 0)
