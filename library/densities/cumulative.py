"""The logarithms of distribution functions, `_lcdf`, and of their complements, `_lccdf`.

Each stays in logarithms throughout, so it is finite long after the probability has underflowed.
"""

import math
from collections.abc import Callable
from typing import Any

from tapewire.executor.ops.notation import op
from tapewire.library.densities.continuous import standardised
from tapewire.library.densities.guards import Support, positive
from tapewire.library.elementary import log1mexp
from tapewire.library.operands import reals, select
from tapewire.library.registry import named, subject

cumulative = subject("Distribution functions")


def _both_tails(make: Callable[[bool], Callable[..., Any]]) -> None:
    """Adds the two functions that `make(upper)` gives. Its name is the distribution's."""
    name = make.__name__.lstrip("_")
    for ending, upper, words in (("lcdf", False, "at most"), ("lccdf", True, "more than")):
        doc = f"The log probability of {words} y, under {name}_lpdf."
        cumulative(named(make(upper), f"{name}_{ending}", doc))


def _facing(y: Any, mu: Any, sigma: Any, upper: bool) -> Any:
    """A symmetric distribution's upper tail is the lower one, mirrored."""
    z = standardised(y, mu, sigma)[0]
    return -z if upper else z


def _from_zero(y: Any, upper: bool, tail: Callable[[Any], Any], closed: bool = False) -> Any:
    """For a positive variate, which below 0 and at infinity has all its probability on one side."""
    below = Support(y, y < 0 if closed else y <= 0)
    beyond = Support(below.inside, y == math.inf)
    found = below.limited(tail(beyond.inside), 0 if upper else -math.inf)
    return beyond.limited(found, -math.inf if upper else 0)


@_both_tails
def _normal(upper: bool) -> Callable[..., Any]:
    def function(y: Any, mu: Any, sigma: Any) -> Any:
        return op("LogNdtr", _facing(y, mu, sigma, upper))

    return function


@_both_tails
def _lognormal(upper: bool) -> Callable[..., Any]:
    def function(y: Any, mu: Any, sigma: Any) -> Any:
        y, mu, sigma = reals(y, mu, sigma)
        return _from_zero(y, upper, lambda y: op("LogNdtr", _facing(op("Log", y), mu, sigma, upper)))

    return function


@_both_tails
def _student_t(upper: bool) -> Callable[..., Any]:
    def function(y: Any, nu: Any, mu: Any, sigma: Any) -> Any:
        y, nu, mu, sigma = reals(y, nu, mu, sigma)
        return op("LogStudentT", positive(nu), _facing(y, mu, sigma, upper))

    return function


@_both_tails
def _cauchy(upper: bool) -> Callable[..., Any]:
    def function(y: Any, mu: Any, sigma: Any) -> Any:
        z = _facing(y, mu, sigma, upper)
        is_low = z < 0
        smaller = op("Atan2", 1, select(is_low, -z, z)) / math.pi
        return select(is_low, op("Log", select(is_low, smaller, 1)), op("Log1p", -smaller))

    return function


@_both_tails
def _logistic(upper: bool) -> Callable[..., Any]:
    def function(y: Any, mu: Any, sigma: Any) -> Any:
        return -op("Softplus", _facing(y, mu, sigma, not upper))

    return function


@_both_tails
def _exponential(upper: bool) -> Callable[..., Any]:
    def function(y: Any, beta: Any) -> Any:
        y, beta = reals(y, beta)
        falling = -positive(beta)
        return _from_zero(y, upper, lambda y: falling * y if upper else log1mexp(falling * y), closed=upper)

    return function


@_both_tails
def _gamma(upper: bool) -> Callable[..., Any]:
    def function(y: Any, alpha: Any, beta: Any) -> Any:
        y, alpha, beta = reals(y, alpha, beta)
        return _from_zero(y, upper, lambda y: op("LogIgamma", positive(alpha), positive(beta) * y, upper=upper))

    return function


def _log_chance_of_event(log_hazard: Any) -> Any:
    """log(1 - exp(-exp(t))), also where exp(t) would underflow or overflow."""
    is_rare = log_hazard < -20
    hazard = op("Exp", select(log_hazard > 7, 7, log_hazard))
    return select(is_rare, log_hazard - hazard * 0.5, log1mexp(-select(is_rare, 1, hazard)))


@_both_tails
def _weibull(upper: bool) -> Callable[..., Any]:
    def function(y: Any, alpha: Any, sigma: Any) -> Any:
        y, alpha, sigma = reals(y, alpha, sigma)

        def tail(y: Any) -> Any:
            log_hazard = positive(alpha) * op("Log", y / positive(sigma))
            return -op("Exp", log_hazard) if upper else _log_chance_of_event(log_hazard)

        return _from_zero(y, upper, tail)

    return function
