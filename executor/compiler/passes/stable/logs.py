"""Rewrites of logarithms: of what overflows, of what underflows, and of what is close to 1."""

import math
from typing import Any, NamedTuple

from tapewire.executor.compiler.passes.stable import wide
from tapewire.executor.compiler.passes.stable.canonical import Expr, Power, Product, scaled, total
from tapewire.executor.compiler.passes.stable.exponentials import (
    exponent,
    is_exponential,
    log_of_pure,
    log_sum_exp,
    pure_terms,
)
from tapewire.executor.compiler.passes.stable.products import Tangent
from tapewire.executor.ops.notation import op

_DEEPEST = 6


class _Split(NamedTuple):
    """A product as `exp(log) * rest`. Only factors that cannot be negative go into the first part."""

    log: Any
    rest: Product


def logarithm(x: Expr) -> Any:
    """For the op Log, or Log1p."""
    argument = x.inputs[0]
    if x.name == "Log1p":
        if argument.sum.has_numbers and argument.sum.constant != -1:
            return None
        argument = (1 + argument).stable()
    found = _log(argument, _DEEPEST)
    return found if isinstance(found, Expr) and found.number != x.number else None


def weighted(x: Expr) -> Any:
    """For the op Xlogy."""
    weight, found = x.inputs[0], _log(x.inputs[1], _DEEPEST)
    return None if found is None else op("_Masked", weight * found, weight != 0)


def _log_or_plain(x: Expr, depth: int) -> Any:
    found = _log(x, depth)
    return op("Log", x) if found is None else found


def _log(x: Expr, depth: int) -> Any:
    """None if log(x) is best as it stands."""
    if depth == 0 or x.value is not None:
        return None
    log, rest = _split(x.product, depth)
    if log is not None:
        if not rest.factors:
            return total([log, math.log(rest.coefficient)]) if rest.coefficient > 0 else None
        return log + _log_or_plain(rest.issue(), depth - 1)
    if x.moves:
        if (key := (_log, depth)) not in x.inputs[0].notes:
            x.inputs[0].notes[key] = _log(x.inputs[0], depth - 1)
        inner = x.inputs[0].notes[key]
        return None if inner is None else x.redone(inner)
    if x.name == "SelectV2" and x.spelled is x:
        condition, *branches = x.inputs
        logs = [_log(branch, depth - 1) for branch in branches]
        if any(log is not None for log in logs):
            pairs = zip(logs, branches, strict=True)
            return op("SelectV2", condition, *(op("Log", branch) if log is None else log for log, branch in pairs))
    if x.name == "Prod":
        return _log_of_product(x, depth)
    far = wide.widened(x).log() if wide.holds(x) else None
    if (small := _beside_one(x)) is None:
        return far
    # In 1 - p + eps the 1 cancels first, and log1p would lose eps.
    if far is None and x.spelled is x and any(part.value == 1 for part in x.inputs):
        return op("Log1p", small)
    near = op("SelectV2", abs(small) < 0.5, op("Log1p", small), op("Log", x) if far is None else far)
    near.notes[Tangent] = Tangent("Log1p", small)
    return near


def _beside_one(x: Expr) -> Expr | None:
    """x - 1, if that is known without the subtraction."""
    if x.spelled.sum.constant == 1:
        return x.spelled.less()
    coefficient, factors, _ = x.product
    if len(factors) == 1 and coefficient == -1 and factors[0].exponent == 1 and factors[0].base.function == "Expm1":
        return -op("Exp", factors[0].base.argument())  # type: ignore[no-any-return]
    return None


def _split(product: Product, depth: int) -> _Split:
    logs, rest = [], product._replace(factors=())
    for base, power in product.factors:
        log, left = _log_of_factor(base, depth)
        if log is None and (signed := _sign_and_log(base)):
            logs.append(scaled(power, signed[1]))
            rest = rest.times(Power(signed[0], power))
        elif log is None:
            rest = rest.times(Power(base, power))
        else:
            logs.append(scaled(power, log))
            rest = rest.scaled(left**power)
    return _Split(total(logs) if logs else None, rest)


def _sign_and_log(x: Expr) -> Any:
    """For a function that overflows, and may be negative: its sign and the log of its size. Otherwise None."""
    if x.name == "Gamma":
        return op("Sign", x), op("Lgamma", x.inputs[0])
    return op("LogMatrixDeterminant", x.inputs[0]) if x.name == "MatrixDeterminant" else None


def _log_of_factor(x: Expr, depth: int) -> tuple[Any, float]:
    """For a positive function x = exp(log) * k: that log, which is accurate where it is near 0, and k."""
    if is_exponential(x):
        return exponent(x), 1
    if terms := pure_terms(x):
        common = terms[0].coefficient if len({term.coefficient for term in terms}) == 1 else 1
        logs = [log_of_pure(Product(term.coefficient / common, term.factors)) for term in terms]
        return log_sum_exp(logs, x), common
    match x.name:
        case "Sigmoid":
            return -op("Softplus", -x.inputs[0]), 1
        case "Softmax":
            return op("LogSoftmax", x.inputs[0]), 1
        case "Cosh":
            return op("_LogCosh", x.inputs[0]), 1
        case "_TanhSlope":
            return op("_LogCosh", x.inputs[0]) * -2, 1
        case "Igamma" | "Igammac":
            return op("LogIgamma", *x.inputs, upper=x.name == "Igammac"), 1
        case "Erfc" if wide.holds(x):
            z, (mantissa, scale) = x.inputs[0], wide.widened(x)
            return op("SelectV2", z < 0, op("Log1p", op("Erfc", -z) * -0.5), op("Log", mantissa * 0.5) + scale), 2
    if (x := x.spelled).name in ("Sqrt", "Pow") and depth > 1:
        log, rest = _split(x.inputs[0].product, depth - 1)
        if log is not None and not rest.factors and rest.coefficient > 0:
            log, power = total([log, math.log(rest.coefficient)]), x.inputs[-1]
            return log * 0.5 if x.name == "Sqrt" else op("_Masked", log * power, power != 0), 1
    return None, 1


def _log_of_product(x: Expr, depth: int) -> Any:
    """log(prod(p)) is a sum, and NaN if the product is negative."""
    log, rest = _split(x.inputs[0].product, depth - 1)
    left = op("ZerosLike", x.inputs[0]) + rest.issue()
    terms = total([log, op("Log", abs(left))])
    return op("Sum", terms, **x.attrs) + op("Log", op("Prod", op("Sign", left), **x.attrs))
