"""Residuals and likelihoods, on seeded data."""

import numpy as np


def jacobian(library, size):
    """Of the residuals of a decay and two peaks."""

    def residuals(b, t, y):
        peaks = b[2] * library.exp(-(((t - b[3]) / b[4]) ** 2)) + b[5] * library.exp(-(((t - b[6]) / b[7]) ** 2))
        return b[0] * library.exp(-b[1] * t) + peaks - y

    start = np.array([97, 0.009, 100, 65, 20, 70, 178, 16.5])
    return library.jacobian(residuals), start, np.linspace(1, 250, size), np.random.default_rng(0).normal(size=size)


def hessian(library, size, features=200):
    """Of a logistic regression's negative log-likelihood."""

    def loss(w, x, y):
        logits = x @ w
        return library.sum(library.softplus(logits) - y * logits)

    rng = np.random.default_rng(0)
    w, x = rng.normal(size=features) / np.sqrt(features), rng.normal(size=(size, features))
    return library.hessian(loss), w, x, rng.integers(0, 2, size).astype(float)


def _normal_loss(library, covariance, column):
    """Minus the log density of a column, less a constant."""
    factor, identity = library.cholesky(covariance), np.eye(len(column))
    diagonal = library.sum(factor * identity, axis=1)
    return library.sum(library.solve_lower(factor, column) ** 2) / 2 + library.sum(library.log(diagonal))


def gaussian_process(library, size):
    def loss(logs, t, y):
        scale, length, noise = library.exp(logs)
        covariance = scale * library.exp(-(((t[:, None] - t) / length) ** 2) / 2) + noise * np.eye(size)
        return _normal_loss(library, covariance, y[:, None])

    rng = np.random.default_rng(0)
    t = rng.uniform(0, 10, size)
    return library.value_and_grad(loss), np.log([1.5, 0.8, 0.1]), t, np.sin(t) + rng.normal(size=size) / 3


def groups(library, size, count=100):
    """A regression with an intercept for each group."""

    def loss(unknowns, group, x, y):
        intercepts, slope, log_noise, log_spread = unknowns
        errors = (y - intercepts[group] - slope * x) / library.exp(log_noise)
        prior = library.sum((intercepts / library.exp(log_spread)) ** 2) / 2 + count * log_spread
        return library.sum(errors**2) / 2 + size * log_noise + prior

    rng = np.random.default_rng(0)
    unknowns = (rng.normal(size=count), *rng.normal(size=3))
    return library.value_and_grad(loss), unknowns, rng.integers(0, count, size), *rng.normal(size=(2, size))


def garch(library, size):
    def loss(unknowns, returns):
        mean, floor, shock, memory = unknowns

        def step(variance, error):
            return floor + shock * error**2 + memory * variance, library.log(variance) + error**2 / variance

        return library.sum(library.scan(step, np.float64(1), returns - mean)[1]) / 2

    return library.value_and_grad(loss), np.array([0.05, 0.1, 0.15, 0.8]), np.random.default_rng(0).normal(size=size)


def kalman(library, size):
    """The likelihood of positions seen in a plane, with unknown noise in them and in the velocities."""
    move, look = np.eye(4) + np.eye(4, k=2) / 10, np.eye(2, 4)

    def loss(logs, seen):
        drift, noise = library.exp(logs[:4]) * np.eye(4), library.exp(logs[4:]) * np.eye(2)

        def step(belief, y):
            mean, spread = move @ belief[0], move @ belief[1] @ move.T + drift
            error, shared = y[:, None] - look @ mean, look @ spread
            covariance = shared @ look.T + noise
            gain = library.solve(covariance, shared).T
            return (mean + gain @ error, spread - gain @ shared), _normal_loss(library, covariance, error)

        return library.sum(library.scan(step, (np.zeros((4, 1)), np.eye(4)), seen)[1])

    rng = np.random.default_rng(0)
    return library.value_and_grad(loss), rng.normal(size=6) / 4, rng.normal(size=(size, 2)).cumsum(0)
