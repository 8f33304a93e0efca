"""Every stable rewrite, by the op that completes its pattern. The first that applies wins.

A rewrite takes the result of an op, and gives an equal expression or None. docs/derivatives.md has an example of each.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tapewire.executor.compiler.passes.stable import exponentials, logs, products, roots, sums
from tapewire.executor.compiler.passes.stable.canonical import Expr

Rewrite: TypeAlias = Callable[[Expr], Any]

_OF_SUMS = [
    sums.offset_function,
    sums.cancelling_pair,
    sums.root_beside_its_bulk,
    sums.power_less_one,
    sums.cancelled_numbers,
]
_OF_PRODUCTS = [
    products.even_power,
    products.share_of_a_sum,
    products.softmax,
    products.paired_functions,
    products.removable_zero,
    products.wide_quotient,
]
_OF_ROOTS = [roots.power_of_exponential, roots.norm]

REWRITES: dict[str, Sequence[Rewrite]] = {
    "AddV2": [exponentials.undone_shift, *_OF_SUMS],
    "Sub": _OF_SUMS,
    "Mul": [*_OF_PRODUCTS, products.weighted_logarithm],
    "RealDiv": _OF_PRODUCTS,
    "Reciprocal": _OF_PRODUCTS,
    "Square": _OF_PRODUCTS,
    "Pow": [*_OF_PRODUCTS, *_OF_ROOTS, roots.power_near_one],
    "Sqrt": _OF_ROOTS,
    "Rsqrt": _OF_ROOTS,
    "Log": [logs.logarithm],
    "Log1p": [logs.logarithm],
    "Xlogy": [logs.weighted],
    "Cos": [products.even_function],
    "Cosh": [products.even_function],
    "MatMul": [products.dot_product],
}
