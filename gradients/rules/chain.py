"""The chain rule's products.

A gradient of exactly zero says that an element does not reach the target: it was masked, or belongs to
another row of a Jacobian. It must stay zero even where the local slope is infinite or NaN.
"""

from typing import Any

from tapewire.executor.dispatcher import Term
from tapewire.executor.handles import CONSTANT_KEY


def times(g: Term, slope: Any) -> Any:
    return g._op("_Chain", (g, slope), None)


def over(g: Term, divisor: Any) -> Any:
    return g._op("_ChainDiv", (g, divisor), None)


def weighted(g: Term, weight: Any) -> Any:
    """Zero also where the weight is, for a weight that selects rather than scales."""
    return g._op("_ChainBoth", (g, weight), None)


def scalar_value(term: Term) -> float | None:
    """The value of a literal number; None for anything else."""
    handle = term.handle
    return float(handle.array) if handle.key == CONSTANT_KEY and handle.spec.rank == 0 else None
