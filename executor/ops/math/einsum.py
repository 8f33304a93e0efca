"""Einsum, as a sequence of matrix products of two operands at a time."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapewire.executor.ops import attrs
from tapewire.executor.ops.math.matmul import for_blas, multiply
from tapewire.executor.ops.math.reductions import total
from tapewire.executor.ops.record import BoundOp, Kernel, define, numbers, widened
from tapewire.executor.ops.spec import Spec
from tapewire.wire.dtypes import FLOAT16, Array
from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError, shown
from tapewire.wire.limits import FIXED

# Planning runs on the event loop. Past this many operands it tries only the pairs with the last one.
_FEW_OPERANDS = 8
# The axes that `...` stands for get letters from here on, where there are thousands in a row.
_SPARE_LETTERS = 0x4E00


class Equation(NamedTuple):
    """With `...` spelled out. A term leaves out the axes of size 1, which broadcast; the result has them all."""

    terms: list[str]
    result: str
    sizes: dict[str, int]

    def shape(self, labels: Iterable[str]) -> list[int]:
        return [self.sizes[label] for label in labels]

    def size(self, labels: Iterable[str]) -> int:
        return math.prod(self.shape(labels))


def distinct(labels: Iterable[str]) -> str:
    return "".join(dict.fromkeys(labels))


def read_equation(text: str, inputs: Sequence[Spec]) -> Equation:
    if len(inputs) > FIXED.max_einsum_inputs:
        raise ResourceExhaustedError(f"{len(inputs)} inputs are past {FIXED.named('max_einsum_inputs')}.")
    if len(text) > FIXED.max_einsum_length:
        raise ResourceExhaustedError(f"the equation's length is past {FIXED.named('max_einsum_length')}.")
    left, arrow, result = "".join(text.split()).partition("->")
    terms = left.split(",")
    if not all(label.isalpha() for term in (*terms, result) for label in term.replace("...", "", 1)):
        raise InvalidArgumentError(f"the equation {shown(text)} must be like 'ij,jk->ik': letters, and '...'.")
    if len(terms) != len(inputs):
        raise InvalidArgumentError(f"the equation {shown(text)} has {len(terms)} terms, but {len(inputs)} inputs came.")
    hidden = [x.rank - len(term.replace("...", "")) for term, x in zip(terms, inputs, strict=True)]
    for term, x, count in zip(terms, inputs, hidden, strict=True):
        if count < 0 or (count and "..." not in term):
            raise InvalidArgumentError(f"the term {shown(term)} needs a letter for each axis of {list(x.shape)}.")
    spare = (letter for letter in map(chr, itertools.count(_SPARE_LETTERS)) if letter not in text)
    batch = "".join(itertools.islice(spare, max(hidden)))
    if not arrow:
        result = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    if batch and "..." not in result:
        raise InvalidArgumentError(f"the result of {shown(text)} needs '...', as the inputs have axes there.")
    terms = [term.replace("...", batch[len(batch) - count :]) for term, count in zip(terms, hidden, strict=True)]
    result, sizes = result.replace("...", batch), _sizes(terms, inputs, batch)
    if distinct(result) != result or not sizes.keys() >= set(result):
        raise InvalidArgumentError(f"the result of {shown(text)} may only have letters of the inputs, each once.")
    pairs = zip(terms, inputs, strict=True)
    return Equation(["".join(a for a, n in zip(t, x.shape, strict=True) if n != 1) for t, x in pairs], result, sizes)


def _sizes(terms: Sequence[str], inputs: Sequence[Spec], batch: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for term, x in zip(terms, inputs, strict=True):
        for axis, (label, size) in enumerate(zip(term, x.shape, strict=True)):
            known, first = sizes.get(label, 1), x.shape[term.index(label)]
            if size != first or (size != known and 1 not in (size, known)):
                raise InvalidArgumentError(
                    f"'{'...' if label in batch else label}' has size {size} on axis {axis} of the shape "
                    f"{list(x.shape)}, but {known} elsewhere; these must match."
                )
            sizes[label] = known if size == 1 else size
    return sizes


class PairProduct(NamedTuple):
    """Replaces two operands by their product, which goes last."""

    first: int
    second: int
    batch: str
    rows: str
    inner: str
    columns: str


def plan_products(equation: Equation) -> tuple[list[str], list[PairProduct]]:
    """What is left of each term once its own labels are summed; then the products, greedily by size."""
    uses = "".join(map(distinct, equation.terms)) + equation.result
    reduced = [distinct(label for label in term if uses.count(label) > 1) for term in equation.terms]
    terms, steps = list(reduced), []

    def step(i: int, j: int) -> PairProduct:
        shared = [label for label in terms[i] if label in terms[j]]
        batch = distinct(label for label in shared if uses.count(label) > 2)
        rows, columns = (distinct(label for label in terms[k] if label not in shared) for k in (i, j))
        return PairProduct(i, j, batch, rows, distinct(label for label in shared if label not in batch), columns)

    def growth(s: PairProduct) -> int:
        return equation.size(s.batch + s.rows + s.columns) - sum(equation.size(terms[k]) for k in s[:2])

    while len(terms) > 1:
        uses = "".join(terms) + equation.result
        last = len(terms) - 1
        pairs = itertools.combinations(range(last + 1), 2) if last < _FEW_OPERANDS else ((i, last) for i in range(last))
        best = min(itertools.starmap(step, pairs), key=growth)
        del terms[best.second], terms[best.first]
        terms.append(best.batch + best.rows + best.columns)
        steps.append(best)
    return reduced, steps


def _infer(*inputs: Spec, equation: str) -> Spec:
    parsed = read_equation(equation, inputs)
    result = inputs[0].with_shape(parsed.shape(parsed.result))
    limit = max(FIXED.max_einsum_product_bytes, 4 * max(x.nbytes for x in (*inputs, result)))
    for step in plan_products(parsed)[1]:
        if (nbytes := parsed.size(step.batch + step.rows + step.columns) * result.dtype.itemsize) > limit:
            raise ResourceExhaustedError(
                f"needs a product of {nbytes} bytes on the way, past four times its largest tensor and "
                f"{FIXED.named('max_einsum_product_bytes')}; use several ops."
            )
    return result


def _reduce(x: Array, term: str, kept: str) -> Array:
    """Takes the diagonals, and sums the labels that nothing else has."""
    labels = distinct(term)
    x = np.squeeze(x)
    if labels != term:
        strides = [sum(step for a, step in zip(term, x.strides, strict=True) if a == label) for label in labels]
        x = np.lib.stride_tricks.as_strided(x, [x.shape[term.index(label)] for label in labels], strides)
    gone = tuple(axis for axis, label in enumerate(labels) if label not in kept)
    return total(x, gone).squeeze(gone) if gone else x


def _kernel(bound: BoundOp) -> Kernel:
    equation, (result,) = read_equation(bound.attrs["equation"], bound.inputs), bound.outputs
    reduced, steps = plan_products(equation)

    def grouped(operand: tuple[Array, str], *groups: str) -> Array:
        x, labels = operand
        return x.transpose([labels.index(label) for label in "".join(groups)]).reshape([*map(equation.size, groups)])

    def kernel(*inputs: Array, out: Array | None = None) -> Any:
        operands = [(_reduce(*given), given[2]) for given in zip(inputs, equation.terms, reduced, strict=True)]
        for first, second, batch, rows, inner, columns in steps:
            b = grouped(operands.pop(second), batch, inner, columns)
            a = grouped(operands.pop(first), batch, rows, inner)
            product = multiply(for_blas(a), for_blas(b)) if inner else a * b
            operands.append((product.reshape(equation.shape(batch + rows + columns)), batch + rows + columns))
        ((x, labels),) = operands
        x = x.transpose([labels.index(label) for label in equation.result if label in labels]).reshape(result.shape)
        return x if out is not None else np.array(x, order="C", copy=None if steps else True)

    return widened(kernel, FLOAT16) if result.dtype == FLOAT16 else kernel


def _cost(bound: BoundOp) -> float:
    equation = read_equation(bound.attrs["equation"], bound.inputs)
    cost = sum(5000.0 + x.size for x in bound.inputs + bound.outputs)
    for step in plan_products(equation)[1]:
        batch, rows, inner, columns = map(equation.size, step[2:])
        cost += batch * (20 + rows * columns * (1 + inner * (0.04 if bound.outputs[0].is_float else 1)))
    return cost


def _temporaries(bound: BoundOp) -> float:
    """Each operand may be widened or summed, and then rearranged. So may each product on the way."""
    equation = read_equation(bound.attrs["equation"], bound.inputs)
    products = (equation.size(step.batch + step.rows + step.columns) for step in plan_products(equation)[1])
    elements = sum(x.size for x in bound.inputs) + 2 * sum(products) + bound.outputs[0].size
    dtype = bound.outputs[0].dtype
    return elements * (10 if dtype == FLOAT16 else dtype.itemsize)


define(
    "Einsum",
    "Sums of products of any number of inputs, written as in NumPy: 'ij,jk->ik', 'ii', '...i,...i->...'.",
    "*inputs",
    _infer,
    _kernel,
    attrs={"equation": attrs.TEXT},
    dtypes=numbers,
    cost=_cost,
    temporaries=_temporaries,
)
