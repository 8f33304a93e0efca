"""The log probabilities of counts. A variate that is not whole is outside the support."""

import math
from typing import Any

from tapewire.executor.ops.notation import op
from tapewire.library.densities.guards import counts, not_negative, only_if, positive, probability
from tapewire.library.elementary import lchoose
from tapewire.library.operands import reals, select
from tapewire.library.registry import subject

density = subject("Densities")

# From this many times the count and the mean, a negative binomial's phi is taken by its series.
_HUGE = 10_000


def _times(count: Any, log: Any) -> Any:
    """What never happened adds 0, even if it could not have."""
    return count * select((count == 0) & op("IsInf", log), 0, log)


def _trials(n: Any) -> Any:
    return only_if((n >= 0) & (n == op("Floor", n)), n)


@density
def bernoulli_lpmf(k: Any, theta: Any) -> Any:
    """The log probability of 0 or 1, where 1 has the chance theta."""
    k, theta = reals(k, theta)
    theta, support = probability(theta), counts(k, 1)
    return support.limited(op("Xlogy", support.inside, theta) + op("Xlog1py", 1 - support.inside, -theta) + theta * 0)


@density
def bernoulli_logit_lpmf(k: Any, alpha: Any) -> Any:
    """bernoulli_lpmf, with the chance sigmoid(alpha)."""
    k, alpha = reals(k, alpha)
    support = counts(k, 1)
    return support.limited(-op("Softplus", (1 - support.inside * 2) * alpha))


@density
def binomial_lpmf(k: Any, n: Any, theta: Any) -> Any:
    """The log probability of k successes in n trials, each with the chance theta."""
    k, n, theta = reals(k, n, theta)
    n, theta, support = _trials(n), probability(theta), counts(k, n)
    k = support.inside
    # With no trials, neither power would pass on the NaN of an impossible theta.
    return support.limited(lchoose(n, k) + op("Xlogy", k, theta) + op("Xlog1py", n - k, -theta) + theta * 0)


@density
def binomial_logit_lpmf(k: Any, n: Any, alpha: Any) -> Any:
    """binomial_lpmf, with the chance sigmoid(alpha)."""
    k, n, alpha = reals(k, n, alpha)
    n, support = _trials(n), counts(k, n)
    k = support.inside
    return support.limited(lchoose(n, k) - _times(k, op("Softplus", -alpha)) - _times(n - k, op("Softplus", alpha)))


@density
def beta_binomial_lpmf(k: Any, n: Any, alpha: Any, beta: Any) -> Any:
    """binomial_lpmf, with a chance that is drawn from beta(alpha, beta)."""
    k, n, alpha, beta = reals(k, n, alpha, beta)
    n, alpha, beta, support = _trials(n), positive(alpha), positive(beta), counts(k, n)
    k = support.inside
    rising = op("LogRisingFactorial", alpha, k) + op("LogRisingFactorial", beta, n - k)
    return support.limited(lchoose(n, k) + rising - op("LogRisingFactorial", alpha + beta, n))


@density
def poisson_lpmf(k: Any, rate: Any) -> Any:
    """Poisson's log probability of the count k, with this mean."""
    k, rate = reals(k, rate)
    rate, support = not_negative(rate), counts(k)
    finite = select(rate == math.inf, 1, rate)
    return support.limited(op("Xlogy", support.inside, finite) - rate - op("Lgamma", support.inside + 1))


@density
def poisson_log_lpmf(k: Any, alpha: Any) -> Any:
    """poisson_lpmf, with the mean exp(alpha)."""
    k, alpha = reals(k, alpha)
    support, finite = counts(k), select(alpha == math.inf, 0, alpha)
    return support.limited(_times(support.inside, finite) - op("Exp", alpha) - op("Lgamma", support.inside + 1))


def _beyond_poisson(k: Any, mu: Any, inverse: Any) -> Any:
    """What a negative binomial adds to Poisson's log probability, in powers of 1 / phi.

    For a huge phi the usual terms cancel down to this, and would leave nothing of the derivative by phi.
    """
    pairs, square = k * (k - 1) * 0.5, mu * mu
    first = (op("Square", k - mu) - k) * 0.5
    second = square * (k * 0.5 - mu / 3) - pairs * (k - 0.5) / 3
    third = square * mu * (mu * 0.25 - k / 3) + pairs * pairs / 3
    return ((third * inverse + second) * inverse + first) * inverse


@density
def neg_binomial_2_lpmf(k: Any, mu: Any, phi: Any) -> Any:
    """The negative binomial log probability, with the mean mu and the variance mu + mu^2 / phi."""
    k, mu, phi = reals(k, mu, phi)
    mu, phi, support = not_negative(mu), positive(phi), counts(k)
    k = support.inside
    is_huge = (k + mu + 1) * _HUGE < phi
    limit = _beyond_poisson(*(select(is_huge, x, 0) for x in (k, mu, 1 / phi))) - mu
    rest = select(is_huge, limit, op("LogRisingFactorial", phi, k) - phi * op("Log1p", mu / phi))
    return support.limited(op("Xlogy", k, mu / select(is_huge, 1, mu + phi)) + rest - op("Lgamma", k + 1))


@density
def neg_binomial_2_log_lpmf(k: Any, eta: Any, phi: Any) -> Any:
    """neg_binomial_2_lpmf, with the mean exp(eta)."""
    k, eta, phi = reals(k, eta, phi)
    phi, support = positive(phi), counts(k)
    k, odds = support.inside, eta - op("Log", phi)
    is_huge = ((k + 1) * _HUGE < phi) & (odds < -math.log(_HUGE))
    mu = op("Exp", select(is_huge, eta, 0))
    limit = _beyond_poisson(select(is_huge, k, 0), mu, select(is_huge, 1 / phi, 0)) - mu + _times(k, eta)
    usual = op("LogRisingFactorial", phi, k) - _times(k, op("Softplus", -odds)) - phi * op("Softplus", odds)
    return support.limited(select(is_huge, limit, usual) - op("Lgamma", k + 1))
