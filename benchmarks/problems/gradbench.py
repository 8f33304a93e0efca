"""The problems of GradBench (github.com/gradbench/gradbench), on seeded data."""

import math

import numpy as np


def _normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


def llsq(library, size, terms=128):
    """Least squares of a polynomial against the sign function."""

    def loss(x, t):
        return library.sum((library.sign(t) - library.power_series(x, t)) ** 2) / 2

    return library.value_and_grad(loss), *_normal(terms), np.linspace(-1, 1, size)


def lse(library, size):
    def log_sum_exp(x):
        peak = library.max(x)
        return peak + library.log(library.sum(library.exp(x - peak)))

    return library.value_and_grad(log_sum_exp), *_normal(size)


def gmm(library, size, components=25, dimensions=20):
    """A Gaussian mixture's log posterior. Each precision has a triangular factor, with the log of its diagonal."""
    identity, below = np.eye(dimensions), np.tri(dimensions, k=-1)

    def log_posterior(unknowns, x):
        weights, means, logs, lower = unknowns
        factors = library.exp(logs)[:, :, None] * identity + lower * below
        whitened = (x - means[:, None, :]) @ factors
        each = (weights + library.sum(logs, axis=1))[:, None] - library.sum(whitened**2, axis=2) / 2
        prior = library.sum(logs) - library.sum(factors**2) / 2
        return library.sum(library.logsumexp(each, axis=0)) - size * library.logsumexp(weights) + prior

    rows = (components, dimensions)
    weights, means, logs, lower, x = _normal(components, rows, rows, (*rows, dimensions), (size, dimensions))
    return library.value_and_grad(log_posterior), (weights, means, logs / 4, lower / 4), x


def det(library, size):
    """Expansion by minors, with all the minors of one size side by side."""

    def determinants(matrices):
        n = matrices.shape[-1]
        if n == 1:
            return matrices[:, 0, 0]
        others = np.array([np.delete(np.arange(n), column) for column in range(n)])
        minors = library.transpose(matrices[:, 1:][:, :, others], (0, 2, 1, 3)).reshape(-1, n - 1, n - 1)
        cofactors = determinants(minors).reshape(-1, n) * (-1.0) ** np.arange(n)
        return library.sum(matrices[:, 0] * cofactors, axis=1)

    return library.value_and_grad(lambda a: determinants(a[None])[0]), *_normal((size, size))


def kmeans(library, size, clusters=50, dimensions=16):
    def cost(centres, x):
        squares = library.sum(x**2, axis=1)[:, None] + library.sum(centres**2, axis=1) - 2 * (x @ centres.T)
        return library.sum(library.min(squares, axis=1))

    return library.value_and_grad(cost), *_normal((clusters, dimensions), (size, dimensions))


def ba(library, size, cameras=49):
    """Bundle adjustment: the squared errors of `size` sightings of points by cameras with radial distortion."""

    def dot(a, b):
        return library.sum(a * b, axis=1, keepdims=True)

    def cross(a, b):
        return library.stack([a[:, i - 2] * b[:, i - 1] - a[:, i - 1] * b[:, i - 2] for i in range(3)], axis=1)

    def error(unknowns, camera_of, point_of, seen):
        camera, point, weights = unknowns[0][camera_of], unknowns[1][point_of], unknowns[2]
        turn, offset = camera[:, :3], point - camera[:, 3:6]
        angle = library.sqrt(dot(turn, turn))
        axis, cos = turn / angle, library.cos(angle)
        rotated = offset * cos + cross(axis, offset) * library.sin(angle) + axis * dot(axis, offset) * (1 - cos)
        flat = rotated[:, :2] / rotated[:, 2:]
        square = dot(flat, flat)
        image = flat * (1 + camera[:, 9:10] * square + camera[:, 10:] * square**2) * camera[:, 6:7] + camera[:, 7:9]
        return library.sum((weights[:, None] * (image - seen)) ** 2) + library.sum((1 - weights**2) ** 2)

    lenses, points, weights, seen = _normal((cameras, 11), (size // 4, 3), size, (size, 2))
    rng = np.random.default_rng(1)
    indices = rng.integers(0, cameras, size), rng.integers(0, len(points), size)
    return library.value_and_grad(error), (lenses / 10, points + np.array([0, 0, 10]), weights), *indices, seen


def lstm(library, size, layers=2, width=14):
    """The loss of predicting each next character's bits, by an LSTM whose weight matrices are diagonal."""

    def loss(unknowns, text):
        weights, biases, (scale_in, scale_out, shift_out) = unknowns

        def step(states, pair):
            x, following = pair[0] * scale_in, []
            for w, b, (hidden, cell) in zip(weights, biases, states, strict=True):
                forget, admit = library.sigmoid(x * w[0] + b[0]), library.sigmoid(hidden * w[1] + b[1])
                cell = cell * forget + admit * library.tanh(hidden * w[3] + b[3])
                x = library.sigmoid(x * w[2] + b[2]) * library.tanh(cell)
                following.append((x, cell))
            y = x * scale_out + shift_out
            return following, library.sum(pair[1] * (y - library.log(library.sum(library.exp(y)) + 2)))

        start = [(np.zeros(width), np.zeros(width))] * layers
        return -library.mean(library.scan(step, start, (text[:-1], text[1:]))[1]) / width

    *unknowns, text = _normal((layers, 4, width), (layers, 4, width), (3, width), (size, width))
    return library.value_and_grad(loss), tuple(unknowns), (text > 0).astype(float)


def ode(library, size, steps=10):
    """Runge-Kutta steps of y[0]' = x[0] and y[i]' = x[i] * y[i - 1], from 0."""
    h = 2 / steps

    def total(x):
        def slope(y):
            return x * library.concatenate([np.ones(1), y[:-1]])

        def step(y, _):
            k1 = slope(y)
            k2 = slope(y + h / 2 * k1)
            k3 = slope(y + h / 2 * k2)
            return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + h * k3)), None

        return library.sum(library.scan(step, np.zeros(size), np.zeros(steps))[0])

    return library.value_and_grad(total), np.random.default_rng(0).uniform(size=size)


def saddle(library, size):
    """The x that minimises the maximum over y, by gradient descent on the result of an inner descent."""

    def descend(f, gradient_of, start):
        """The rate doubles after ten good steps, and halves after a bad one."""

        def unsettled(state):
            _, _, slope, rate, _ = state
            length = library.sqrt(library.sum(slope**2))
            return (length > 1e-5) & (rate * length > 1e-5)

        def step(state):
            x, value, slope, rate, run = state
            trial = x - rate * slope
            found = f(trial)
            better = found < value
            x, value = library.where(better, trial, x), library.where(better, found, value)
            rate = rate * library.where(better, library.where(run == 9, 2.0, 1.0), 0.5)
            return x, value, gradient_of(f)(x), rate, library.where(better & (run < 9), run + 1, 0.0)

        state = (start, f(start), gradient_of(f)(start), np.float64(1e-4), np.float64(0))
        return library.while_loop(unsettled, step, state)[0]

    def payoff(x, y):
        return library.sum((x - 2) ** 2 - (y - 3) ** 2 + x * y / math.pi)

    def solve(start):
        def reply(x):
            return descend(lambda y: -payoff(x, y), library.grad, start)

        x = descend(lambda x: payoff(x, reply(x)), library.grad_through_while, start)
        return x, reply(x)

    return solve, np.linspace(0.5, 1, size)
