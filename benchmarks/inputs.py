"""The seeded data that every contender starts from."""

import numpy as np

RATE = 0.01
FILTERS = 32
BULK_BYTES = 256_000_000


def vector(size, dtype):
    return np.random.default_rng(0).normal(size=size).astype(dtype)


def _weights(rng, *shape):
    return (rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))).astype(np.float32)


def network(inputs, hidden, batch):
    """Weights, a batch and its labels."""
    rng = np.random.default_rng(0)
    weights = [_weights(rng, inputs, hidden), _weights(rng, hidden), _weights(rng, hidden, 10), _weights(rng, 10)]
    return weights, rng.normal(size=(batch, inputs)).astype(np.float32), rng.integers(0, 10, batch)


def conv_network(batch):
    """As in examples/train_digits_conv.py."""
    rng = np.random.default_rng(0)
    weights = [
        _weights(rng, 3, 3, 1, FILTERS),
        _weights(rng, FILTERS),
        _weights(rng, 16 * FILTERS, 10),
        _weights(rng, 10),
    ]
    return weights, rng.normal(size=(batch, 8, 8, 1)).astype(np.float32), rng.integers(0, 10, batch)


def chain(library, x, ops, shift=0.1):
    y = x
    for _ in range(ops // 4):
        y = library.tanh(y * 0.9 + shift) - x
        shift = 0.1
    return y


def smooth(library, x):
    return library.sum(library.tanh(1.5 * x + 0.5) * library.exp(-x * x) + 0.1 * x)


def rosenbrock(library, x):
    return library.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
