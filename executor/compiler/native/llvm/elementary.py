"""Transcendental functions on vectors of float32 or float64, each within 4 ulp.

None takes a branch, and a lane's result never depends on its neighbours.
`fma` may round twice, so a step that needs its product exact is `reduced`, or has another way for such CPUs.
"""

import functools
import math

import numpy as np

from tapewire.executor.compiler.native.llvm import fits
from tapewire.executor.compiler.native.llvm.foreign import from_c
from tapewire.executor.compiler.native.llvm.ir import Value, type_name
from tapewire.wire.dtypes import FLOAT32, FLOAT64, DType

_USUAL_ROUNDING = "i32 4"


def _mantissa_bits(dtype: DType) -> int:
    return int(np.finfo(dtype).nmant)


def polynomial(name: str, x: Value) -> Value:
    first, *rest = fits.polynomial(name, x.dtype)
    return functools.reduce(lambda total, c: total.fma(x, c), rest, x.like(first))


def nearest_whole(x: Value, factor: float) -> tuple[Value, Value]:
    """x * factor rounded, as a float and as an integer. Adding a big number pushes the fraction out."""
    big = x.like(1.5 * 2.0 ** _mantissa_bits(x.dtype))
    shifted = x.fma(factor, big)
    return shifted - big, shifted.bits() - big.bits()


def _halves(x: Value) -> tuple[Value, Value]:
    """Veltkamp's split into two numbers so short that the product of any two is exact."""
    shifted = x * (2.0 ** (_mantissa_bits(x.dtype) // 2 + 1) + 1)
    high = shifted - (shifted - x)
    return high, x - high


def reduced(x: Value, whole: Value, step: float, is_short: bool) -> Value:
    """x - whole * step, with nothing lost where they cancel. `is_short` says that `whole` needs no splitting."""
    if x.code.module.host.has_fma:
        return whole.fma(-step, x)
    high, low = _halves(x.like(step))
    if is_short:
        return x - whole * high - whole * low
    # Dekker's product: the rounded one, and its error.
    product, (upper, lower) = whole * step, _halves(whole)
    return (x - product) - (upper * high - product + upper * low + lower * high + lower * low)


def _two_to(k: Value, dtype: DType) -> Value:
    return ((k + (int(np.finfo(dtype).maxexp) - 1)) << _mantissa_bits(dtype)).converted("bitcast", dtype)


def scaled(x: Value, k: Value) -> Value:
    """x * 2^k in two steps, so that it rounds once when it is subnormal, and overflows only if it must."""
    half = k >> 1
    return x * _two_to(half, x.dtype) * _two_to(k - half, x.dtype)


def _scaled_by_whole(x: Value, whole: Value, k: Value) -> Value:
    """`scaled`, given k as a float too. AVX-512 has an instruction for it, which rounds in the same way."""
    code, width = x.code, 64 // x.dtype.itemsize
    if "+avx512f" not in code.module.host.features.split(",") or x.lanes < width:
        return scaled(x, k)
    name, kind = f"llvm.x86.avx512.mask.scalef.p{'d' if x.dtype == FLOAT64 else 's'}.512", type_name(x.dtype, width)
    parts = []
    for start in range(0, x.lanes, width):
        a, b = (y.shuffled(range(start, start + width)) for y in (x, whole))
        parts.append(Value(code, code.call(kind, name, a, b, a, f"i{width} -1", _USUAL_ROUNDING), x.dtype, width))
    while len(parts) > 1:
        (a, b, *parts), lanes = parts, 2 * parts[0].lanes
        picks = ", ".join(f"i32 {lane}" for lane in range(lanes))
        parts.append(code.value(f"shufflevector {a}, {b}, <{lanes} x i32> <{picks}>", x.dtype, lanes))
    return parts[0]


def _exp_limit(dtype: DType) -> float:
    return 110.0 if dtype == FLOAT32 else 750.0


def _not_below(x: Value, bound: float) -> Value:
    return (x < bound).select(bound, x)


def _not_above(x: Value, bound: float) -> Value:
    return (x > bound).select(bound, x)


def _exp_parts(x: Value, extra: Value | None = None) -> tuple[Value, Value]:
    """p and k with exp(x + extra) = (1 + p) * 2^k, for x within `_exp_limit`."""
    whole, k = nearest_whole(x, 1 / math.log(2))
    high, low = fits.pieces("ln2", x.dtype, 2)
    r = whole.fma(-low, reduced(x, whole, high, is_short=True))
    if extra is not None:
        r = r + extra
    return (r * r).fma(polynomial("exp", r), r), k


def _exp_within_limit(x: Value) -> Value:
    p, k = _exp_parts(x)
    return _scaled_by_whole(p + 1, nearest_whole(x, 1 / math.log(2))[0], k)


def _decay_parts(x: Value, rate: float) -> tuple[Value, Value]:
    return _exp_parts(_not_below(abs(x) * -rate, -_exp_limit(x.dtype)))


def _bounded(x: Value) -> Value:
    return _not_above(_not_below(x, -_exp_limit(x.dtype)), _exp_limit(x.dtype))


def exp(x: Value) -> Value:
    return _exp_within_limit(_bounded(x))


def expm1(x: Value) -> Value:
    largest = math.log(float(np.finfo(x.dtype).max)) + 0.1
    p, k = _exp_parts(_not_above(_not_below(x, -40), largest))
    half = _two_to(k - 1, x.dtype)  # 2^k itself may overflow
    return (abs(x) < 2.0**-60).select(x, half.fma(p, half - 0.5) * 2)


def tanh(x: Value) -> Value:
    # The same first steps as in `tanh_slope`, which a loop that holds both does once.
    p, k = _decay_parts(x, 2)
    scale = _two_to((k < -100).select(-100, k), x.dtype)
    less_one = scale.fma(p, scale - 1)
    return (less_one / (less_one + 2)).intrinsic("copysign", x)


def tanh_slope(x: Value) -> Value:
    p, k = _decay_parts(x, 2)
    fourfold = scaled(p + 1, k + 2)
    decay = fourfold * 0.25
    return fourfold / decay.fma(decay + 2, 1)


def _half_exp(x: Value) -> Value:
    """exp(|x|) / 2, which is finite a little longer than exp."""
    p, k = _exp_parts(_not_above(abs(x), _exp_limit(x.dtype)))
    return scaled(p + 1, k - 1)


def cosh(x: Value) -> Value:
    half = _half_exp(x)
    return half + 0.25 / half


def sinh(x: Value) -> Value:
    half, z = _half_exp(x), x * x
    return (abs(x) < 1).select((x * z).fma(polynomial("sinh", z), x), half - 0.25 / half).intrinsic("copysign", x)


def _decay(x: Value) -> Value:
    return _exp_within_limit(_not_below(-abs(x), -_exp_limit(x.dtype)))


def sigmoid(x: Value) -> Value:
    decay = _decay(x)
    return (x < 0).select(decay, 1) / (decay + 1)


def softplus(x: Value) -> Value:
    return (x > 0).select(x, 0) + log1p(_decay(x))


def log_parts(x: Value) -> tuple[Value, Value]:
    """f and k with x = (1 + f) * 2^k, where 1 + f is within a factor sqrt(2) of 1."""
    width = _mantissa_bits(x.dtype)
    subnormal = x < float(np.finfo(x.dtype).tiny)
    bits = subnormal.select(x * 2.0**width, x).bits()
    k = (bits - x.like(math.sqrt(0.5)).bits()) >> width
    f = (bits - (k << width)).converted("bitcast", x.dtype) - 1
    return f, subnormal.select(k - width, k).converted("sitofp", x.dtype)


def _log_edges(x: Value, usual: Value) -> Value:
    unusual = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(usual, unusual)


def _log_plus(x: Value, extra: Value | float) -> Value:
    f, k = log_parts(x)
    s = f / (f + 2)
    z = s * s
    high, low = fits.pieces("ln2", x.dtype, 2)
    # 2 s = f - s f, so the term that matters most is exact.
    small = s.fma(z.fma(polynomial("log", z), -f), k.fma(low, extra))
    return _log_edges(x, k.fma(high, f + small))


def log(x: Value) -> Value:
    return _log_plus(x, 0)


def log1p(x: Value) -> Value:
    rounded = x + 1
    return x.eq(0).select(x, _log_plus(rounded, (x - (rounded - 1)) / rounded))


def _exact_sum(large: Value, small: Value) -> tuple[Value, Value]:
    total = large + small
    return total, small - (total - large)


def _exact_product(a: Value, b: Value | float) -> tuple[Value, Value]:
    product = a * b
    return product, a.fma(b, -product)


def _double_log(x: Value) -> tuple[Value, Value]:
    """log(x) as a sum of two float64, good to about 64 bits."""
    f, k = log_parts(x)
    divisor, divisor_low = _exact_sum(f.like(2), f)
    inverse = 1 / divisor
    s = f * inverse
    s_low = (-s).fma(divisor_low, (-s).fma(divisor, f)) * inverse
    z, z_low = _exact_product(s, s)
    cube, cube_low = _exact_product(z, s)
    cube_low = cube_low + z_low.fma(s, z * s_low * 3)
    thirds, thirds_low = fits.pieces("two_thirds", x.dtype, 2)
    term, term_low = _exact_product(cube, thirds)
    rest = (cube * z).fma(polynomial("log_rest", z), cube.fma(thirds_low, cube_low.fma(thirds, term_low)))
    rest = (z * z * 2).fma(s_low, rest)
    series, series_low = _exact_sum(s * 2, term)
    high, low = fits.pieces("ln2", x.dtype, 2)
    octaves, octaves_low = _exact_product(k, high)
    total, total_low = _exact_sum(octaves, series)
    return _exact_sum(total, total_low + k.fma(low, octaves_low) + (series_low + s_low.fma(2, rest)))


def log_high(x: Value) -> Value:
    """With `log_low`, the logarithm of |x| for `power_from_log`."""
    return _log_edges(abs(x), _double_log(abs(x))[0])


def log_low(x: Value) -> Value:
    return _double_log(abs(x))[1]


def power_from_log(x: Value, high: Value, low: Value, y: Value) -> Value:
    product, error = _exact_product(high, y)
    p, k = _exp_parts(_bounded(product), (abs(product) < _exp_limit(x.dtype)).select(low.fma(y, error), 0))
    return _power_edges(x, y, scaled(p + 1, k))


def power(x: Value, y: Value) -> Value:
    if not x.code.module.host.has_fma:  # the exact products would cost more than the call
        return from_c("pow", x, y)
    if x.dtype == FLOAT32:
        wide = exp(log(abs(x).converted("fpext", FLOAT64)) * y.converted("fpext", FLOAT64))
        return _power_edges(x, y, wide.converted("fptrunc", FLOAT32))
    high, low = _double_log(abs(x))
    return power_from_log(x, _log_edges(abs(x), high), low, y)


def _power_edges(x: Value, y: Value, positive: Value) -> Value:
    """x^y, from the usual value of |x|^y."""
    result = abs(x).eq(1).select(1, positive)
    whole = y.intrinsic("floor").eq(y)
    odd = whole & (y * 0.5).intrinsic("floor").ne(y * 0.5)
    result = odd.select(result.intrinsic("copysign", x), result)
    result = ((x < 0) & (x > -math.inf) & ~whole).select(math.nan, result)
    return y.eq(0).select(1, result)


def erf(x: Value) -> Value:
    size = _not_above(abs(x), fits.ERF_END)
    square = size * size
    p, k = _exp_parts(-square)
    tail = polynomial("erf_tail", 1 / (size + fits.ERF_SHIFT) - fits.ERF_CENTRE)
    far = (-tail).fma((p + 1) * _two_to(k, x.dtype), 1)
    return (size < fits.ERF_SPLIT).select(size * polynomial("erf", square), far).intrinsic("copysign", x)


def _square_error(x: Value, square: Value) -> Value:
    if x.code.module.host.has_fma:
        return x.fma(x, -square)
    high, low = _halves(x)
    return (high * high - square) + high * low * 2 + low * low


def erfc(x: Value) -> Value:
    size = _not_above(abs(x), math.sqrt(_exp_limit(x.dtype)))
    square, inverse = size * size, 1 / (size + fits.ERFC_CENTRE)
    p, k = _exp_parts(-square, -_square_error(size, square))
    # Near -1 this rounds once, where (size - centre) * inverse would three times.
    scale = polynomial("erfc", (size * 2).fma(inverse, -1))
    tail = scaled((scale.fma(p, scale) + p + 1) / size.fma(2, 1), k)
    return (x < 0).select(2 - tail, tail)
