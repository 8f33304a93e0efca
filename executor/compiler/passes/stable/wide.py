"""Values beyond a float's range, for where exponentials meet in a quotient or a logarithm.

Each is `mantissa * exp(scale)`. The scale is not differentiated, and is 0 while the exponents are moderate, so
that the mantissa is then what the formula says, bit for bit.
"""

from typing import Any, NamedTuple

import numpy as np

from tapewire.executor.compiler.passes.stable.canonical import Expr, Power, Product, scaled, total
from tapewire.executor.ops.notation import op

# By item size: exponents beyond this go into the scale. Beside exp of it 1 is lost, and four of them still fit.
_MODERATE = {4: 20.0, 8: 150.0}
_DEEPEST = 12
GROWING = frozenset(["Exp", "Expm1", "Sinh", "Cosh"])
_VANISHING = frozenset(["Sigmoid", "Softplus", "Erfc"])


class Wide(NamedTuple):
    mantissa: Any
    scale: Any

    def narrowed(self) -> Expr:
        half = op("Exp", self.scale * 0.5)  # the whole could overflow where the value does not
        result: Expr = self.mantissa * half * half
        return result.opaque(Wide, self)

    def log(self) -> Any:
        return op("Log", self.mantissa) + self.scale


def _parts(x: Expr) -> list[Expr]:
    """What it is a move, a sum or a product of."""
    if x.moves or (x.name in ("Sum", "Mean") and x.inputs[0].size):
        return [x.inputs[0]]
    if x.name == "SelectV2" and x.spelled is not x:  # a rewrite's choice between two forms
        return list(x.inputs[1:])
    return list(x.inputs) if x.name in ("AddV2", "Sub") else [base for base, _ in x.product.factors if base is not x]


def holds(x: Expr, functions: frozenset[str] = GROWING | _VANISHING, depth: int = _DEEPEST) -> bool:
    """Whether one of these functions lies under its sums and products."""
    if x.dtype.itemsize not in _MODERATE:
        return False
    if x.name in functions or Wide in x.notes:
        return True
    if (key := (holds, functions, depth)) not in x.notes:
        x.notes[key] = depth > 0 and any(holds(part, functions, depth - 1) for part in _parts(x))
    found: bool = x.notes[key]
    return found


def can_overflow(x: Expr) -> bool:
    return holds(x, GROWING)


def is_exponential_itself(x: Expr) -> bool:
    """Whether it can both overflow and underflow, or is as steep."""
    return x.dtype.itemsize in _MODERATE and (x.function in ("Exp", "Sinh", "Cosh", "Erfc") or Wide in x.notes)


def widened(x: Expr, depth: int = _DEEPEST) -> Wide:
    if not holds(x, depth=depth):
        return Wide(x, 0.0)
    found: Wide | None = x.notes.get(Wide) or x.notes.get(widened)
    if found is None:
        found = x.notes[widened] = _widen(x, depth)
    return found


def widened_product(product: Product, depth: int = _DEEPEST) -> Wide:
    parts = [(_power(base) if is_free_power(base) else widened(base, depth), n) for base, n in product.factors]
    mantissas = product._replace(factors=tuple(Power(part.mantissa, power) for part, power in parts))
    return Wide(mantissas.issue(), total(scaled(power, part.scale) for part, power in parts))


def _widen(x: Expr, depth: int) -> Wide:
    if x.name in GROWING or x.name in _VANISHING:
        return _function(x)
    if x.moves or x.name in ("Sum", "Mean"):
        mantissa, scale = widened(x.inputs[0], depth - 1)
        scale = scale + op("ZerosLike", mantissa)
        if x.moves:
            return Wide(x.redone(mantissa), x.redone(scale))
        over = {"axis": x.attrs["axis"], "keep_dims": True}
        peak = op("Max", op("SelectV2", mantissa == 0, op("Min", scale, **over), scale), **over)
        return Wide(x.redone(_rescaled(Wide(mantissa, scale), peak)), peak.reshape(x.shape))
    if x.name == "SelectV2":
        forms = zip(*(widened(part, depth - 1) for part in x.inputs[1:]), strict=True)
        zeros = op("ZerosLike", x)
        return Wide(*(op("SelectV2", x.inputs[0], zeros + a, b) for a, b in forms))
    if x.name not in ("AddV2", "Sub"):
        return widened_product(x.product, depth - 1)
    a, b = (widened(part, depth - 1) for part in x.inputs)
    peak = op("Maximum", a.scale, b.scale)
    for part, other in [(a, b), (b, a)]:
        if _may_vanish(part.mantissa):
            peak = op("SelectV2", part.mantissa == 0, other.scale, peak)
    return Wide(op(x.name, _rescaled(a, peak), _rescaled(b, peak)), peak)


def _may_vanish(mantissa: Expr) -> bool:
    return mantissa.value is None and mantissa.name != "Exp"


def _rescaled(term: Wide, scale: Any) -> Any:
    """A term with a weight of 0 has no say in a sum's scale, so its own may be far above it."""
    mantissa = term.mantissa * op("Exp", term.scale - scale)
    return op("_Masked", mantissa, term.mantissa != 0) if _may_vanish(term.mantissa) else mantissa


def _as_scale(z: Expr) -> Any:
    """It stays finite, also when several are added."""
    largest = float(np.finfo(z.dtype).max) / 256
    return op("ClipByValue", op("StopGradient", z), -largest, largest)


def is_free_power(x: Expr) -> bool:
    """Whether it is b^y for a y that was not written out, and so may be as steep as an exponential."""
    return x.name == "Pow" and x.inputs[1].value is None


def _power(x: Expr) -> Wide:
    z = x.inputs[1] * op("Log", x.inputs[0]).stable()
    return _far_out(x, (abs(z) > _MODERATE[x.dtype.itemsize]) & op("IsFinite", z), z)


def _far_out(x: Expr, far: Expr, z: Expr, factor: Any = 1) -> Wide:
    """For an x that is `factor * exp(z)` to the last bit where `far`."""
    scale = op("SelectV2", far, _as_scale(z), 0)
    return Wide(op("SelectV2", far, op("Exp", z - scale) * factor, x), scale)


def _function(x: Expr) -> Wide:
    z, limit = x.inputs[0], _MODERATE[x.dtype.itemsize]
    match x.name:
        case "Erfc":
            power = -op("Square", op("Relu", z))
            return _far_out(x, power < -limit, power, op("Erfcx", z))
        case "Sinh" | "Cosh":
            return _far_out(x, abs(z) > limit, abs(z), op("Sign", z) * 0.5 if x.name == "Sinh" else 0.5)
        case "Sigmoid" | "Softplus":
            return _far_out(x, z < -limit, z)
    # These two are the commonest, and need only one exponential.
    far = (abs(z) if x.name == "Exp" else z) > limit
    scale = op("SelectV2", far, _as_scale(z), 0)
    mantissa = x.redone(z - scale)
    return Wide(mantissa if x.name == "Exp" else op("SelectV2", far, mantissa + 1, mantissa), scale)
