"""Truncated Taylor series in several variables. A formula that is run on them gives its partial derivatives too."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tapewire.wire.dtypes import Array

# The series and fractions here take about 9 sqrt(shape) terms at worst. One that needs more than this gives NaN.
MOST_TERMS = 8000
_TERMS_PER_CHECK = 4


class _Basis(NamedTuple):
    """The monomials that a jet keeps, and which pairs of them multiply to each."""

    powers: list[tuple[int, ...]]
    left: Array
    right: Array
    # A matrix of zeros and ones, which adds up the pairs' products.
    totals: Array


@functools.lru_cache(64)
def _basis(orders: tuple[int, ...]) -> _Basis:
    powers = list(itertools.product(*(range(order + 1) for order in orders)))
    pairs = itertools.product(enumerate(powers), repeat=2)
    sums = ((tuple(np.add(p, q).tolist()), i, j) for (i, p), (j, q) in pairs)
    places, left, right = np.array(sorted((powers.index(total), i, j) for total, i, j in sums if total in powers)).T
    return _Basis(powers, left, right, np.eye(len(powers))[:, places])


class Jet:
    """A row of `coefficients` for each monomial, and a column for each of many points."""

    __slots__ = ("basis", "coefficients")

    def __init__(self, basis: _Basis, coefficients: Array) -> None:
        self.basis = basis
        self.coefficients = coefficients

    @property
    def value(self) -> Array:
        return self.coefficients[0]  # type: ignore[no-any-return]

    def _like(self, coefficients: Array) -> Self:
        return type(self)(self.basis, coefficients)

    def __getitem__(self, points: Any) -> Self:
        return self._like(self.coefficients[:, points])

    def __add__(self, other: "Jet | float") -> Self:
        if isinstance(other, Jet):
            return self._like(self.coefficients + other.coefficients)
        return self._with_value(self.value + other)

    def __mul__(self, other: "Jet | float") -> Self:
        if not isinstance(other, Jet):
            return self._like(self.coefficients * other)
        _, left, right, totals = self.basis
        return self._like(totals @ (self.coefficients[left] * other.coefficients[right]))

    def __neg__(self) -> Self:
        return self._like(-self.coefficients)

    def __sub__(self, other: "Jet | float") -> Self:
        return self + -other

    def __truediv__(self, other: "Jet") -> Self:
        return self * other.reciprocal()

    def _with_value(self, value: Any) -> Self:
        coefficients = self.coefficients.copy()
        coefficients[0] = value
        return self._like(coefficients)

    def mapped(self, coefficient: Callable[[int], Any], scale: Any = 1.0) -> Self:
        """The function whose series, in the distance from the value divided by `scale`, has these coefficients."""
        degree = sum(self.basis.powers[-1])
        step = self._like(self.coefficients / scale)._with_value(0)
        found = step._like(step.coefficients * coefficient(degree))
        for k in range(degree - 1, 0, -1):
            found = found._with_value(coefficient(k)) * step
        return found._with_value(coefficient(0))

    def reciprocal(self) -> Self:
        return self.mapped(lambda k: (-1) ** k / self.value, self.value)

    def exp(self) -> Self:
        return self.mapped(lambda k: np.exp(self.value) / math.factorial(k))

    def log(self) -> Self:
        return self.mapped(lambda k: -((-1) ** k) / k if k else np.log(self.value), self.value)

    def log1p(self) -> Self:
        return (self + 1).log()._with_value(np.log1p(self.value))

    def log1mexp(self) -> Self:
        small = self.exp()
        rest = (-small)._with_value(-np.expm1(self.value)).log()
        return rest._with_value(np.where(self.value < -1, np.log1p(-small.value), rest.value))

    def lgamma(self) -> Self:
        from scipy import special

        x = self.value
        return self.mapped(lambda k: special.polygamma(k - 1, x) / math.factorial(k) if k else special.gammaln(x))


def partial(function: Callable[..., Jet], orders: tuple[int, ...], *points: Array) -> Array:
    """The function, differentiated by each argument as often as `orders` says, at vectors of points."""
    basis, variables = _basis(orders), []
    for i, values in enumerate(points):
        coefficients = np.zeros((len(basis.powers), len(values)))
        coefficients[0] = values
        if orders[i]:
            coefficients[basis.powers.index(tuple(int(i == j) for j in range(len(orders))))] = 1
        variables.append(Jet(basis, coefficients))
    return function(*variables).coefficients[-1] * math.prod(map(math.factorial, orders))  # type: ignore[no-any-return]


def by_cases(condition: Array, then: Callable[..., Jet], otherwise: Callable[..., Jet], *arguments: Jet) -> Jet:
    """Each function is run on its own points only."""
    found = arguments[0] * 0
    for points, function in ((condition, then), (~condition, otherwise)):
        if points.any():
            found.coefficients[:, points] = function(*(x[points] for x in arguments)).coefficients
    return found


def summed(step: Callable[..., Sequence[Jet]], first: Jet, *state: Jet) -> Jet:
    """An infinite sum, where `step(n, term, *state)` gives term n and the next state from those before."""
    found, points = first * math.nan, np.arange(len(first.value))
    total, term, sizes = first, first, np.abs(first.coefficients)
    for start in range(1, MOST_TERMS, _TERMS_PER_CHECK):
        recent = np.zeros_like(sizes)
        for n in range(start, start + _TERMS_PER_CHECK):
            term, *state = step(n, term, *state)  # type: ignore[assignment]
            total = total + term
            recent += np.abs(term.coefficients)
        sizes += recent
        goes_on = (recent > 1e-16 * sizes).any(0)
        if not goes_on.all():
            found.coefficients[:, points[~goes_on]] = total.coefficients[:, ~goes_on]
            points, sizes, total, term = points[goes_on], sizes[:, goes_on], total[goes_on], term[goes_on]
            state = tuple(x[goes_on] for x in state)
        if not len(points):
            break
    return found


def continued(level: Callable[..., tuple[Jet, Jet | float]], first: Jet, *arguments: Jet) -> Jet:
    """1 / (first + a1 / (b1 + a2 / (b2 + ...))) by Steed's method, where `level(n, *arguments)` gives an and bn."""

    def step(n: int, term: Jet, ratio: Jet, *given: Jet) -> Sequence[Jet]:
        a, b = level(n, *given)
        carried = a * ratio
        ratio = (carried + b).reciprocal()
        return -(term * carried * ratio), ratio, *given

    start = first.reciprocal()
    return summed(step, start, start, *arguments)
