"""Maps the whole real line, where NUTS moves, onto what lies between an unknown's bounds."""

from typing import Any

import numpy as np
from scipy import special

from tapewire.executor.ops.notation import op
from tapewire.executor.runtime.dispatcher import Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.functions.definition import Definition
from tapewire.gradients.functions.tracing import Trace, Traceable
from tapewire.solvers.objective import Asked, Flattened
from tapewire.solvers.unknowns import Bounds
from tapewire.wire.dtypes import Array

# How far inside its bound an unknown starts, if the request puts it on it.
_MARGIN = 0.01
# Stands for a slope of 0, at which nutpie panics when it chooses a step size.
FLAT = 1e-100


class Support:
    """An element is `base + factor * f(z)`, where f is the identity, exp or the sigmoid for 0, 1 or 2 bounds."""

    def __init__(self, bounds: Bounds) -> None:
        has_lower, has_upper = np.isfinite(bounds)
        self._bounds, self.sides = bounds, np.isfinite(bounds).sum(axis=0)
        self._base = np.select([has_lower, has_upper], list(bounds), 0)
        self._factor = np.select([self.sides == 2, has_upper], [bounds.upper - self._base, -np.ones(1)], 1)
        # What `Unconstrained` takes.
        self.table = np.stack([self.sides, self._base, self._factor])

    def constrained(self, z: Array) -> Array:
        mapped = np.select([self.sides == 1, self.sides == 2], [np.exp(z), special.expit(z)], z)
        return self._bounds.clip(self._base + self._factor * mapped)

    def unconstrained(self, x: Array) -> Array:
        mapped = np.divide(x - self._base, self._factor, out=np.full_like(x, 0.5), where=self._factor != 0)
        mapped[(self.sides > 0) & (mapped == 0)] = _MARGIN
        mapped[(self.sides == 2) & (mapped == 1)] = 1 - _MARGIN
        z: Array = np.select([self.sides == 1, self.sides == 2], [np.log(mapped), special.logit(mapped)], mapped)
        return z


class Unconstrained(Traceable):
    """Takes the function's arguments, `z` and a `Support.table`. Gives the log density of `z`, and its gradient.

    The first is -inf where the function is not finite, and NaN where only its gradient is not.
    """

    def __init__(self, function: Definition, asked: Asked) -> None:
        super().__init__(function.name, function.captures, function.chunk_bytes)
        self._inner = function.derived(Flattened, asked)

    def emit(self, trace: Trace) -> tuple[list[Handle], Any]:
        z, table = (Term(trace.dispatcher, x) for x in trace.arguments[-2:])
        sides, base, factor = table[0], table[1], table[2]

        def by_sides(none: Any, one: Any, two: Any) -> Any:
            return op("SelectV2", sides == 0, none, op("SelectV2", sides == 1, one, two))

        rising, falling, grown = op("Sigmoid", z), op("Sigmoid", -z), op("Exp", z)
        arguments = [*trace.arguments[:-2], (base + factor * by_sides(z, grown, rising)).handle]
        inner = trace.specialised(self._inner, arguments)
        value, gradient = (Term(trace.dispatcher, x) for x in inner.issue(trace.dispatcher, arguments, trace))
        # The Jacobian leaves out the constant factor, so that equal bounds hold an unknown still.
        value = value + op("Sum", by_sides(0.0, z, -op("Softplus", z) - op("Softplus", -z)))
        gradient = gradient * factor * by_sides(1.0, grown, rising * falling) + by_sides(0.0, 1.0, falling - rising)
        gradient = op("SelectV2", gradient == 0, FLAT, gradient)
        usable = op("SelectV2", op("IsFinite", op("Sum", gradient)), value, np.nan)
        return [op("SelectV2", op("IsFinite", value), usable, -np.inf).handle, gradient.handle], inner.facts
