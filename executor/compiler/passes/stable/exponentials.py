"""Recognises exponentials, sums of them, and their normalisers."""

import math
from collections.abc import Sequence
from typing import Any

from tapewire.executor.compiler.passes.stable.canonical import RESHAPES, Expr, Product, ratio, scaled, total
from tapewire.executor.ops.math.reductions import reduced_shape
from tapewire.executor.ops.notation import by_rows, op

_DEEPEST = 3


def is_exponential(x: Expr, depth: int = _DEEPEST) -> bool:
    """Whether it is exp(z), a positive number to a power, or a sum over an axis of products of those."""
    if x.moves:
        return is_exponential(x.inputs[0], depth)
    if x.name in ("Sum", "Mean"):
        return depth > 0 and x.inputs[0].size > 0 and is_pure(x.inputs[0].product, depth - 1)
    return x.name == "Exp" or (x.name == "Pow" and 0 < (x.inputs[0].value or 0) < math.inf)


def is_pure(product: Product, depth: int = _DEEPEST) -> bool:
    return product.coefficient > 0 and all(is_exponential(base, depth) for base, _ in product.factors)


def exponent(x: Expr) -> Any:
    """The logarithm of an exponential."""
    if x.moves:
        return x.redone(exponent(x.inputs[0]))
    if x.name in ("Sum", "Mean"):
        inner = x.inputs[0]
        count = inner.size // max(x.size, 1) if x.name == "Mean" else 1
        return total([op("LogSumExp", log_of_pure(inner.product), **x.attrs), -math.log(count)])
    return x.inputs[0] if x.name == "Exp" else x.inputs[1] * math.log(x.inputs[0].value or 1)


def log_of_pure(product: Product) -> Any:
    return total([*(scaled(power, exponent(base)) for base, power in product.factors), math.log(product.coefficient)])


def pure_terms(x: Expr) -> list[Product] | None:
    """The terms of a sum of exponentials, among which a positive constant counts. None for anything else."""
    terms = [product for _, product in x.monomials()] + [Product(x.sum.constant, ())] * (x.sum.constant != 0)
    return terms if len(terms) > 1 and all(map(is_pure, terms)) else None


def log_sum_exp(logs: Sequence[Any], like: Expr) -> Any:
    """Of expressions and numbers that broadcast to the shape of `like`."""
    numbers = [x for x in logs if not isinstance(x, Expr)]
    if len(logs) == 2 and numbers == [0]:
        return op("Softplus", total(logs))
    zeros = op("ZerosLike", like)
    return op("LogSumExp", op("Pack", *(zeros + x for x in logs)), axis=0)


def unshaped(x: Expr) -> Expr:
    while x.name in RESHAPES and x.moves:
        x = x.inputs[0]
    return x


def normalised(kind: str, picked: Expr, logits: Expr, reduction: Expr, spread: Expr) -> Any:
    """The Softmax or LogSoftmax of `logits` over the axes of `reduction`, at the elements that `picked` holds.

    `spread` is the reduction in the shape in which it meets them. None if these do not line up.
    """
    axes = reduction.attrs["axis"]
    axes = tuple(range(logits.ndim)) if axes is None else tuple(axes)
    if picked.moves and ratio(picked, logits) != 1:
        inner = normalised(kind, picked.inputs[0], logits, reduction, spread) if spread.size == 1 else None
        return None if inner is None else picked.redone(inner)
    kept = reduced_shape(logits.shape, axes, True)
    if ratio(picked, logits) != 1 or (1,) * (logits.ndim - spread.ndim) + spread.shape != kept or not logits.size:
        return None
    return by_rows(lambda rows: op(kind, rows), logits, axes)


def undone_shift(x: Expr) -> Any:
    """max(z) + logsumexp(z - max(z)). LogSumExp shifts by itself, and then no gradient has to cancel in the maximum."""
    if x.name != "AddV2":
        return None
    for spread, added in (x.inputs, x.inputs[::-1]):
        reduction = unshaped(spread)
        if reduction.name != "LogSumExp" or reduction.inputs[0].name != "Sub" or added.shape != spread.shape:
            continue
        (logits, taken), axis = reduction.inputs[0].inputs, reduction.attrs["axis"]
        kept = reduced_shape(logits.shape, axis, True)
        peaks = unshaped(taken), unshaped(added)
        if (1,) * (logits.ndim - taken.ndim) + taken.shape == kept and all(
            peak.name == "Max" and peak.inputs[0].number == logits.number and peak.attrs["axis"] == axis
            for peak in peaks
        ):
            return reduction.redone(logits).reshape(spread.shape)
    return None
