"""The logarithms of distribution functions, `_lcdf`, and of their complements, `_lccdf`.

Each stays in logarithms throughout, so it is finite long after the probability has underflowed.
"""

import math
from collections.abc import Callable
from typing import Any

from tapewire.executor.ops.notation import op
from tapewire.library.densities.guards import Support, degrees_of_freedom, positive
from tapewire.library.elementary import log1mexp, log_sigmoid
from tapewire.library.operands import reals, select
from tapewire.library.registry import named, subject

cumulative = subject("Distribution functions")


def _both_tails(make: Callable[[bool], Callable[..., Any]]) -> None:
    """Adds the two functions that `make(upper)` gives. Its name is the distribution's."""
    name = make.__name__.lstrip("_")
    for ending, upper, words in (("lcdf", False, "at most"), ("lccdf", True, "more than")):
        doc = f"The log probability of {words} y, under {name}_lpdf."
        cumulative(named(make(upper), f"{name}_{ending}", doc))


def _between(is_below: Any, y: Any, upper: bool, tail: Callable[[Any], Any]) -> Any:
    """Below the support and at infinity, all the probability is on one side, whatever the parameters."""
    below = Support(y, is_below)
    beyond = Support(below.inside, y == math.inf)
    found = below.limited(tail(beyond.inside), 0 if upper else -math.inf)
    return beyond.limited(found, -math.inf if upper else 0)


def _symmetric(lower_tail: Callable[[Any], Any], y: Any, mu: Any, sigma: Any, upper: bool) -> Any:
    """Its upper tail is the lower one, mirrored."""
    y, mu, sigma = reals(y, mu, sigma)
    scale = -positive(sigma) if upper else positive(sigma)
    return _between(y == -math.inf, y, upper, lambda y: lower_tail((y - mu) / scale))


@_both_tails
def _normal(upper: bool) -> Callable[..., Any]:
    def function(y: Any, mu: Any, sigma: Any) -> Any:
        return _symmetric(lambda z: op("LogNdtr", z), y, mu, sigma, upper)

    return function


@_both_tails
def _lognormal(upper: bool) -> Callable[..., Any]:
    def function(y: Any, mu: Any, sigma: Any) -> Any:
        y, mu, sigma = reals(y, mu, sigma)
        scale = -positive(sigma) if upper else positive(sigma)
        return _between(y <= 0, y, upper, lambda y: op("LogNdtr", (op("Log", y) - mu) / scale))

    return function


@_both_tails
def _student_t(upper: bool) -> Callable[..., Any]:
    def function(y: Any, nu: Any, mu: Any, sigma: Any) -> Any:
        y, nu, mu, sigma = reals(y, nu, mu, sigma)
        return _symmetric(lambda z: op("LogStudentT", degrees_of_freedom(nu), z), y, mu, sigma, upper)

    return function


def _standard_cauchy(z: Any) -> Any:
    is_low = z < 0
    smaller = op("Atan2", 1, select(is_low, -z, z)) / math.pi
    return select(is_low, op("Log", select(is_low, smaller, 1)), op("Log1p", -smaller))


@_both_tails
def _cauchy(upper: bool) -> Callable[..., Any]:
    def function(y: Any, mu: Any, sigma: Any) -> Any:
        return _symmetric(_standard_cauchy, y, mu, sigma, upper)

    return function


@_both_tails
def _logistic(upper: bool) -> Callable[..., Any]:
    def function(y: Any, mu: Any, sigma: Any) -> Any:
        return _symmetric(log_sigmoid, y, mu, sigma, upper)

    return function


@_both_tails
def _exponential(upper: bool) -> Callable[..., Any]:
    def function(y: Any, beta: Any) -> Any:
        y, beta = reals(y, beta)
        falling = -positive(beta)
        if upper:
            return _between(y < 0, y, upper, lambda y: falling * y)
        return _between(y <= 0, y, upper, lambda y: log1mexp(falling * y))

    return function


@_both_tails
def _gamma(upper: bool) -> Callable[..., Any]:
    def function(y: Any, alpha: Any, beta: Any) -> Any:
        y, alpha, beta = reals(y, alpha, beta)
        return _between(y <= 0, y, upper, lambda y: op("LogIgamma", positive(alpha), positive(beta) * y, upper=upper))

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

        return _between(y <= 0, y, upper, tail)

    return function
