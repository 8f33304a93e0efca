"""Likelihoods with a loop, each as a formula and as the same steps for `lax.scan`.

A model takes a size. It gives the formula, the function of (library, unknowns, data), the unknowns and the data.
"""

import numpy as np

KALMAN = """
drift, noise = exp(p[:4]) * eye(4), exp(p[4:]) * eye(2)
mean, spread, loss = zeros(4), eye(4), 0
for seen in y:
    mean, spread = move @ mean, move @ spread @ move.T + drift
    error, shared = seen - look @ mean, look @ spread
    covariance = shared @ look.T + noise
    gain = solve(covariance, shared).T
    mean, spread = mean + gain @ error, spread - gain @ shared
    factor = cholesky(covariance)
    loss += sum(solve_triangular(factor, error, lower=True)^2) / 2 + sum(log(diagonal(factor)))
loss
"""

HIDDEN_MARKOV = """
moves, mu, sigma = softmax(reshape(p[:16], (4, 4))), p[16:20], exp(p[20:])
belief, loss = ones(4) / 4, 0
for seen in y:
    joint = (belief @ moves) * exp(-((seen - mu) / sigma)^2 / 2) / sigma
    loss -= log(sum(joint))
    belief = joint / sum(joint)
loss
"""

GARCH = """
mean, floor, shock, memory = p
variance, loss = 1, 0
for t in range(len(y)):
    error = y[t] - mean
    loss += log(variance) + error^2 / variance
    variance = floor + shock * error^2 + memory * variance
loss / 2
"""


def kalman(size):
    def loss(library, p, y, move, look):
        drift, noise = library.exp(p[:4]) * np.eye(4), library.exp(p[4:]) * np.eye(2)

        def step(belief, seen):
            mean, spread = move @ belief[0], move @ belief[1] @ move.T + drift
            error, shared = seen - look @ mean, look @ spread
            covariance = shared @ look.T + noise
            gain, factor = library.solve(covariance, shared).T, library.cholesky(covariance)
            term = library.sum(library.solve_lower(factor, error[:, None]) ** 2) / 2
            return (mean + gain @ error, spread - gain @ shared), term + library.sum(library.log(factor.diagonal()))

        return library.sum(library.scan(step, (np.zeros(4), np.eye(4)), y)[1])

    rng = np.random.default_rng(0)
    data = {"y": rng.normal(size=(size, 2)).cumsum(0), "move": np.eye(4) + np.eye(4, k=2) / 10, "look": np.eye(2, 4)}
    return KALMAN, loss, rng.normal(size=6) / 4, data


def hidden_markov(size):
    def loss(library, p, y):
        moves, mu, sigma = library.exp(p[:16].reshape(4, 4)), p[16:20], library.exp(p[20:])
        moves /= moves.sum(1, keepdims=True)

        def step(belief, seen):
            joint = (belief @ moves) * library.exp(-(((seen - mu) / sigma) ** 2) / 2) / sigma
            return joint / joint.sum(), library.log(joint.sum())

        return -library.sum(library.scan(step, np.ones(4) / 4, y)[1])

    rng = np.random.default_rng(0)
    return HIDDEN_MARKOV, loss, rng.normal(size=24) / 2, {"y": rng.normal(size=size)}


def garch(size):
    def loss(library, p, y):
        mean, floor, shock, memory = p

        def step(variance, error):
            return floor + shock * error**2 + memory * variance, library.log(variance) + error**2 / variance

        return library.sum(library.scan(step, np.float64(1), y - mean)[1]) / 2

    return GARCH, loss, np.array([0.05, 0.1, 0.15, 0.8]), {"y": np.random.default_rng(0).normal(size=size)}
