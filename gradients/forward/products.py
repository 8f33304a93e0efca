"""The tangent rule of matrix products, Einsum and convolutions.

A product adds rows up, so one infinity or NaN spoils results that an exact zero should hide it from: a zero in the data
hides an infinite tangent, and a masked tangent hides missing data. Finding those results takes several more products,
which run only if the plain one is not finite.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tapewire.executor.ir.graph import Graph, Tracer
from tapewire.executor.ir.graph_ops import bind_if
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.gradients.masks.algebra import Mask, Tangent, either, in_full, masked, negated
from tapewire.gradients.masks.products import Contraction, projected
from tapewire.gradients.masks.step import Hazard, PathStep


def product_term(pattern: Contraction, step: PathStep, i: int, t: Tangent) -> Tangent:
    """The term of the product rule in which input i moves."""
    operands = [t.value if j == i else step.recorded_input(j) for j in range(len(step.bound.inputs))]
    value = _product(step.bound, operands)
    hiding = pattern.hiding(step, i) if step.upstream[i] >= Hazard.OVERFLOW else []
    suspects = [i] if hiding else []
    if t.mask is not True:
        suspects += [j for j in range(len(operands)) if j != i and step.is_data(j)]
    if suspects:
        exact = {j: step.fixed(j) for j in hiding} | {i: negated(t.mask)}
        value = _mended_unless_finite(step.bound, value, operands, exact, suspects)
    labels = pattern.labels(step.bound)
    mask = projected(t.mask, labels.inputs[i], labels.result)
    return Tangent(masked(value, mask), mask)


def _product(bound: BoundOp, operands: Sequence[Term]) -> Any:
    return op(bound.op.name, *operands, **bound.attrs)


def _mended_unless_finite(
    bound: BoundOp, value: Term, operands: Sequence[Term], exact: Mapping[int, Mask], suspects: Sequence[int]
) -> Term:
    inner, outer = Dispatcher(tracer := Tracer()), value.dispatcher
    found = _mended(
        bound,
        Term(inner, tracer.placeholder(value.handle.spec)),
        [Term(inner, x.handle) for x in operands],
        {j: mask if isinstance(mask, bool) else Term(inner, mask.handle) for j, mask in exact.items()},
        suspects,
    )
    mended = tracer.graph([found.handle])
    kept = Graph(mended.specs, mended.inputs, {}, [], mended.inputs[:1])
    inputs = [op("_AllFinite", value).handle, value.handle, *tracer.captured]
    return Term(outer, outer.apply(bind_if(kept, mended), inputs)[0])


def _mended(
    bound: BoundOp, value: Term, operands: Sequence[Term], exact: Mapping[int, Mask], suspects: Sequence[int]
) -> Any:
    """`exact` says where an operand's zeros are exact. Those hide what is not finite in the `suspects`."""

    def counted(j: int) -> Term:
        x = operands[j]
        counts = either(negated(exact[j]), x != 0) if j in exact else True
        return in_full(counts, x.handle.spec, x.dispatcher).astype(x.dtype)

    spoiled: Mask = False
    for suspect in suspects:
        factors = [(~op("IsFinite", x)).astype(x.dtype) if j == suspect else counted(j) for j, x in enumerate(operands)]
        spoiled = either(spoiled, _product(bound, factors) != 0)
    cleaned = _product(bound, [masked(x, False) if j in suspects else x for j, x in enumerate(operands)])
    # A result that is rightly not finite stays the plain product, so that its own derivatives are not made up.
    return op("SelectV2", op("IsFinite", masked(value, spoiled)), cleaned, value)
