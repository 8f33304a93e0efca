"""The elementwise ops as instructions. Each follows its NumPy kernel, for NaN and zeros too."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tapewire.executor.compiler.native.llvm import elementary, special, trigonometry
from tapewire.executor.compiler.native.llvm.foreign import from_c
from tapewire.executor.compiler.native.llvm.ir import Value, is_real, outlined, suffix, type_name
from tapewire.executor.ops.math.reductions import value_range
from tapewire.wire.dtypes import BOOL, INT32, DType

# From this weight a formula is worth a function of its own, and from the next it is not vectorised.
LONG = 12
LANE_BY_LANE = 400


class ScalarRule(NamedTuple):
    """How one elementwise op is computed: `emit` takes its operands and writes the instructions."""

    emit: Callable[..., Value]
    # Roughly how many vector instructions it takes.
    weight: int = 1
    # Whether it gives bool, whatever its operands are.
    predicate: bool = False


def cast(x: Value, dtype: DType) -> Value:
    if dtype == x.dtype:
        return x
    if dtype == BOOL:
        return x.ne(0)
    wider, signed = dtype.itemsize > x.dtype.itemsize, x.dtype.kind == "i"
    if is_real(x.dtype):
        return x.converted("fpext" if wider else "fptrunc", dtype) if is_real(dtype) else _truncated(x, dtype)
    if is_real(dtype):
        return x.converted("sitofp" if signed else "uitofp", dtype)
    if wider or x.dtype == BOOL:
        return x.converted("sext" if signed else "zext", dtype)
    return x.converted("trunc" if dtype.itemsize < x.dtype.itemsize else "bitcast", dtype)


def _truncated(x: Value, dtype: DType) -> Value:
    """What does not fit becomes what the CPU makes of it, as in NumPy."""
    wide = np.promote_types(dtype, INT32)
    if x.code.module.host.is_x86:
        lowest = int(np.iinfo(wide).min)
        return cast((abs(x) < -float(lowest)).select(x.converted("fptosi", wide), lowest), dtype)
    name = f"llvm.fptosi.sat.{suffix(wide, x.lanes)}.{suffix(x.dtype, x.lanes)}"
    return cast(Value(x.code, x.code.call(type_name(wide, x.lanes), name, x), wide, x.lanes), dtype)


def maximum(x: Value, y: Value | float) -> Value:
    larger = (x > y).select(x, y)
    return x.is_nan().select(x, larger) if is_real(x.dtype) else larger


def minimum(x: Value, y: Value | float) -> Value:
    smaller = (x < y).select(x, y)
    return x.is_nan().select(x, smaller) if is_real(x.dtype) else smaller


def _square(x: Value) -> Value:
    return x * x


def _sign(x: Value) -> Value:
    return (x > 0).select(1, (x < 0).select(-1, x.eq(0).select(0, x)))


def _rounding(name: str) -> ScalarRule:
    return ScalarRule(lambda x: x.intrinsic(name) if is_real(x.dtype) else x)


def _divmod(x: Value, y: Value) -> tuple[Value, Value]:
    """Rounded down. An integer divisor of zero is reported elsewhere; here it only must not trap."""
    if is_real(x.dtype):
        rest = from_c("fmod", x, y)
        crosses = rest.ne(0) & ((y < 0) ^ (rest < 0))
        near = (x - rest) / y
        near = crosses.select(near - 1, near)
        whole = near.intrinsic("floor")
        whole = (near - whole > 0.5).select(whole + 1, whole)
        whole = y.eq(0).select(x / y, near.eq(0).select(near.intrinsic("copysign", x / y), whole))
        return whole, rest.eq(0).select(rest.intrinsic("copysign", y), crosses.select(rest + y, rest))
    if x.dtype.kind == "u":
        safe = y.eq(0).select(1, y)
        return x.binary("udiv", safe), x.binary("urem", safe)
    safe = (y.eq(0) | y.eq(-1)).select(1, y)
    whole = x.binary("sdiv", safe)
    rest = x - whole * safe
    crosses = rest.ne(0) & ((y < 0) ^ (rest < 0))
    return y.eq(-1).select(-x, crosses.select(whole - 1, whole)), crosses.select(rest + y, rest)


def _share(x: Value, y: Value) -> Value:
    return (x > y).select(1, (x < y).select(0, x.eq(y).select(0.5, x.like(math.nan))))


def _passes_term(g: Value, term: Value) -> Value:
    return (abs(g) > 0) | abs(term).ne(math.inf)


def _binade(x: Value) -> Value:
    exponent = maximum(x, float(np.finfo(x.dtype).tiny)).bits() & x.like(math.inf).bits()
    return ((x > 0) & (x < math.inf)).select(exponent.converted("bitcast", x.dtype), 1)


def _log_cosh(x: Value) -> Value:
    near = abs(x) < 1
    log = elementary.log1p(near.select(-_square(elementary.tanh(x)), elementary.exp(abs(x) * -2)))
    return near.select(log / -2, abs(x) + log - math.log(2))


def _c(name: str) -> ScalarRule:
    return ScalarRule(functools.partial(from_c, name), LANE_BY_LANE)


# By the name of an op, or of a step that lowering rules use.
FORMULAS = {
    "Identity": ScalarRule(lambda x: x, 0),
    "AddV2": ScalarRule(operator.add),
    "Sub": ScalarRule(operator.sub),
    "Mul": ScalarRule(operator.mul),
    "RealDiv": ScalarRule(operator.truediv, 6),
    "DivNoNan": ScalarRule(lambda x, y: y.eq(0).select(0, x / y), 8),
    "FloorDiv": ScalarRule(lambda x, y: _divmod(x, y)[0], LANE_BY_LANE),
    "FloorMod": ScalarRule(lambda x, y: _divmod(x, y)[1], LANE_BY_LANE),
    "Maximum": ScalarRule(maximum, 2),
    "Minimum": ScalarRule(minimum, 2),
    "SquaredDifference": ScalarRule(lambda x, y: _square(x - y), 2),
    "Equal": ScalarRule(Value.eq, predicate=True),
    "NotEqual": ScalarRule(Value.ne, predicate=True),
    "Less": ScalarRule(operator.lt, predicate=True),
    "LessEqual": ScalarRule(operator.le, predicate=True),
    "Greater": ScalarRule(operator.gt, predicate=True),
    "GreaterEqual": ScalarRule(operator.ge, predicate=True),
    "LogicalAnd": ScalarRule(operator.and_),
    "LogicalOr": ScalarRule(operator.or_),
    "LogicalNot": ScalarRule(operator.invert),
    "SelectV2": ScalarRule(Value.select),
    "ClipByValue": ScalarRule(lambda x, low, high: minimum(maximum(x, low), high), 4),
    "ReluGrad": ScalarRule(lambda g, features: (features > 0).select(g, 0), 2),
    "_Masked": ScalarRule(lambda x, mask: (mask | (abs(x) < math.inf)).select(x, 0), 3),
    "_Weighted": ScalarRule(lambda x, weight: weight.eq(0).select(0, x * weight), 2),
    "_PassesTerm": ScalarRule(_passes_term, 3, predicate=True),
    "_PassesFactor": ScalarRule(lambda g, factor: _passes_term(g, factor) & factor.ne(0), 4, predicate=True),
    "_NanIfInfinite": ScalarRule(lambda x: abs(x).eq(math.inf).select(math.nan, x), 2),
    "_Binade": ScalarRule(_binade, 5),
    "_LogCosh": ScalarRule(_log_cosh, 110),
    "_Share": ScalarRule(_share, 5),
    "_OneMinusSquare": ScalarRule(lambda x: (1 - x) * (x + 1), 3),
    "Abs": ScalarRule(abs),
    "Neg": ScalarRule(operator.neg),
    "Square": ScalarRule(_square),
    "Relu": ScalarRule(lambda x: maximum(x, 0), 2),
    "Relu6": ScalarRule(lambda x: minimum(maximum(x, 0), 6), 4),
    "Sign": ScalarRule(_sign, 4),
    "Floor": _rounding("floor"),
    "Ceil": _rounding("ceil"),
    "Round": _rounding("roundeven"),
    "Sqrt": ScalarRule(lambda x: x.intrinsic("sqrt"), 8),
    "Rsqrt": ScalarRule(lambda x: 1 / x.intrinsic("sqrt"), 11),
    "Reciprocal": ScalarRule(lambda x: 1 / x, 6),
    "IsNan": ScalarRule(Value.is_nan, predicate=True),
    "IsInf": ScalarRule(lambda x: abs(x).eq(math.inf) if is_real(x.dtype) else x.ne(x), predicate=True),
    "IsFinite": ScalarRule(lambda x: abs(x) < math.inf if is_real(x.dtype) else x.eq(x), predicate=True),
    "Exp": ScalarRule(elementary.exp, 20),
    "Expm1": ScalarRule(elementary.expm1, 22),
    "Elu": ScalarRule(lambda x: (x > 0).select(x, elementary.expm1(x)), 24),
    "Log": ScalarRule(elementary.log, 32),
    "Log1p": ScalarRule(elementary.log1p, 42),
    "Tanh": ScalarRule(elementary.tanh, 28),
    "_TanhSlope": ScalarRule(elementary.tanh_slope, 28),
    "Sigmoid": ScalarRule(elementary.sigmoid, 28),
    "Softplus": ScalarRule(elementary.softplus, 64),
    "Sin": ScalarRule(trigonometry.sin, 26),
    "Cos": ScalarRule(trigonometry.cos, 26),
    "Tan": ScalarRule(trigonometry.tan, 34),
    "Asin": ScalarRule(trigonometry.asin, 44),
    "Acos": ScalarRule(trigonometry.acos, 44),
    "Atan": ScalarRule(trigonometry.atan, 35),
    "Atan2": ScalarRule(trigonometry.atan2, 52),
    "Sinh": ScalarRule(elementary.sinh, 38),
    "Cosh": ScalarRule(elementary.cosh, 27),
    "Erf": ScalarRule(elementary.erf, 50),
    "Pow": ScalarRule(elementary.power, 120),
    "Xlogy": ScalarRule(lambda x, y: x.eq(0).select(0, x * elementary.log(y)), 35),
    "_Hypot": _c("hypot"),
    "Erfc": ScalarRule(elementary.erfc, 60),
    "Xlog1py": ScalarRule(lambda x, y: x.eq(0).select(0, x * elementary.log1p(y)), 45),
    **{name: _c(name.lower()) for name in ("Log2", "Log10", "Cbrt", "Asinh", "Acosh", "Atanh")},
    **{name: _c(f"scipy.special.{name.lower()}") for name in ("Gamma", "Erfinv", "Erfcx", "Ndtri", "Betainc")},
    "LogNdtr": _c("scipy.special.log_ndtr"),
    "Igamma": _c("scipy.special.gammainc"),
    "Igammac": _c("scipy.special.gammaincc"),
    "BesselI0": _c("scipy.special.i0"),
    "BesselI1": _c("scipy.special.i1"),
    "_BesselOfOrder": _c("scipy.special.iv"),
    "_StudentT": _c("scipy.special.stdtr"),
    "Lgamma": ScalarRule(special.lgamma, LANE_BY_LANE),
    "Digamma": ScalarRule(special.digamma, LANE_BY_LANE),
    **{f"_Polygamma{n}": ScalarRule(functools.partial(special.polygamma, n), 130) for n in special.POLYGAMMA_ORDERS},
    "_LogHigh": ScalarRule(elementary.log_high, 70),
    "_LogLow": ScalarRule(elementary.log_low, 65),
    "_PowFromLog": ScalarRule(elementary.power_from_log, 45),
    "_Mantissa": ScalarRule(special.mantissa, 10),
    "_Exponent": ScalarRule(special.exponent, 10),
    "_Scaled": ScalarRule(special.ldexp, 24),
}


def weight_of(name: str) -> int:
    return FORMULAS[name].weight if name in FORMULAS else 1


def apply(name: str, operands: Sequence[Value], dtype: DType, inline: bool) -> Value:
    if name == "Cast":
        return cast(operands[0], dtype)
    formula = FORMULAS[name]
    return formula.emit(*operands) if inline or formula.weight < LONG else outlined(name, formula.emit, operands)


def neutral(name: str, dtype: DType) -> float:
    """What a reduction with this formula starts from."""
    if name in ("AddV2", "Mul"):
        return int(name == "Mul")
    return value_range(dtype)[name == "Minimum"]
