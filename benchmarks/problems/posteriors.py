"""Posteriors of the kinds in posteriordb, on data made here. `contenders/numpyro.py` has the same models."""

from typing import NamedTuple

import numpy as np

CHAINS, WARMUP, DRAWS = 4, 1000, 1000

HIERARCHY = """
prior = normal_lpdf(mu, 0, 5) + cauchy_lpdf(tau, 0, 5) + sum(normal_lpdf(z, 0, 1))
prior + sum(normal_lpdf(y, mu + tau * z, errors))
"""

AUTOREGRESSION = """
prior = normal_lpdf(alpha, 0, 10) + sum(normal_lpdf(beta, 0, 10)) + cauchy_lpdf(sigma, 0, 2.5)
prior + sum(normal_lpdf(y, alpha + lags @ beta, sigma))
"""

GARCH = """
total, variance = normal_lpdf(mu, 0, 10) + normal_lpdf(base, 0, 10), 1
for error in y - mu:
    total += normal_lpdf(error, 0, sqrt(variance))
    variance = base + shock * error^2 + share * (1 - shock) * variance
total
"""

GAUSSIAN_PROCESS = """
K = alpha^2 * exp(-((x[:, None] - x) / rho)^2 / 2) + noise * eye(len(x))
prior = gamma_lpdf(rho, 25, 4) + normal_lpdf(alpha, 0, 2) + normal_lpdf(noise, 0, 1)
prior + multi_normal_lpdf(y, zeros_like(y), K)
"""

MIXTURE = """
prior = normal_lpdf(low, 0, 2) + normal_lpdf(gap, 0, 5) + sum(normal_lpdf(sigma, 0, 2)) + beta_lpdf(theta, 5, 5)
prior + sum(logsumexp(log([theta, 1 - theta]) + normal_lpdf(y[:, None], [low, low + gap], sigma), axis=1))
"""


class Posterior(NamedTuple):
    label: str
    formula: str
    # Of each unknown.
    start: dict
    data: dict
    # The unknowns that are over 0, and those of them that are also under 1.
    positive: tuple = ()
    shares: tuple = ()


def rehearsal():
    """What each contender samples before the clock starts, so that it has loaded its libraries."""
    return Posterior("", "normal_lpdf(mu, 0, 1)", {"mu": 0.5}, {})


def hierarchy():
    rng = np.random.default_rng(0)
    errors = rng.uniform(9, 18, 8)
    data = {"y": rng.normal(rng.normal(5, 5, 8), errors), "errors": errors}
    return Posterior("hierarchy of 8 groups", HIERARCHY, {"mu": 0.0, "tau": 1.0, "z": [0.0] * 8}, data, ("tau",))


def autoregression():
    y = np.random.default_rng(0).normal(0, 0.15, 200)
    earlier = np.arange(5, len(y))[:, None] - np.arange(1, 6)
    for t, before in enumerate(earlier, 5):
        y[t] += y[before] @ [0.7, 0.4, 0.1, -0.05, -0.3]
    start, data = {"alpha": 0.0, "beta": [0.0] * 5, "sigma": 1.0}, {"y": y[5:], "lags": y[earlier]}
    return Posterior("AR(5), 200 steps", AUTOREGRESSION, start, data, ("sigma",))


def garch():
    errors, variance = np.random.default_rng(0).normal(size=200), 1
    for t in range(len(errors)):
        errors[t] *= np.sqrt(variance)
        variance = 1.5 + 0.5 * errors[t] ** 2 + 0.3 * variance
    start, shares = {"mu": 5.0, "base": 1.0, "shock": 0.3, "share": 0.5}, ("shock", "share")
    return Posterior("GARCH(1, 1), 200 steps", GARCH, start, {"y": 5 + errors}, ("base", *shares), shares)


def gaussian_process():
    x, start = np.linspace(-10, 10, 11), {"rho": 5.0, "alpha": 1.0, "noise": 1.0}
    data = {"x": x, "y": np.random.default_rng(0).normal(3 * np.sin(x / 4), 1.3)}
    return Posterior("Gaussian process, 11 points", GAUSSIAN_PROCESS, start, data, tuple(start))


def mixture():
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(np.where(rng.uniform(size=1000) < 0.6, -2.75, 2.75))}
    start = {"low": -1.0, "gap": 2.0, "sigma": [1.0, 1.0], "theta": 0.5}
    return Posterior("mixture of 2 normals, 1,000 points", MIXTURE, start, data, ("gap", "sigma", "theta"), ("theta",))


NAMES = ("hierarchy", "autoregression", "garch", "gaussian_process", "mixture")
