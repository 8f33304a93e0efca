"""For each network, its weights by name and then its batch, seeded. Channels come last."""

import itertools

import numpy as np

LAYERS, HEADS = 4, 4
# Of ResNet-8: each block's channels and stride.
BLOCKS = [(16, 1), (32, 2), (64, 2)]


def _weights(rng, **shapes):
    def drawn(name, shape):
        if len(shape) == 1:
            return np.full(shape, name.endswith("scale"), np.float32)
        return (rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))).astype(np.float32)

    return {name: drawn(name, shape) for name, shape in shapes.items()}


def _dense(name, inputs, outputs):
    return {name: (inputs, outputs), f"{name}_bias": (outputs,)}


def _norm(name, size):
    return {f"{name}_scale": (size,), f"{name}_offset": (size,)}


def _normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def transformer(size, width=128, length=64, vocabulary=256):
    rng = np.random.default_rng(0)
    shapes = {"tokens": (vocabulary, width), "places": (length, width)}
    for i in range(LAYERS):
        shapes |= _norm(f"first{i}", width) | _dense(f"qkv{i}", width, 3 * width) | _dense(f"mix{i}", width, width)
        shapes |= _norm(f"second{i}", width) | _dense(f"up{i}", width, 4 * width) | _dense(f"down{i}", 4 * width, width)
    shapes |= _norm("last", width) | _dense("head", width, vocabulary)
    return _weights(rng, **shapes), *rng.integers(0, vocabulary, (2, size, length))


def resnet(size):
    rng, before = np.random.default_rng(0), 16
    shapes = {"stem": (3, 3, 3, before)} | _norm("stem", before)
    for i, (channels, stride) in enumerate(BLOCKS):
        shapes |= {f"first{i}": (3, 3, before, channels), f"second{i}": (3, 3, channels, channels)}
        shapes |= _norm(f"first{i}", channels) | _norm(f"second{i}", channels)
        shapes |= {f"skip{i}": (1, 1, before, channels)} if stride > 1 else {}
        before = channels
    return (
        _weights(rng, **shapes, **_dense("head", before, 10)),
        _normal(rng, size, 32, 32, 3),
        rng.integers(0, 10, size),
    )


def lstm(size, steps=100, inputs=64, width=128):
    rng = np.random.default_rng(0)
    weights = _weights(rng, **_dense("input", inputs, 4 * width), state=(width, 4 * width), **_dense("head", width, 10))
    return weights, _normal(rng, steps, size, inputs), rng.integers(0, 10, size)


def _perceptron(rng, *sizes):
    layers = (_dense(f"layer{i}", *pair) for i, pair in enumerate(itertools.pairwise(sizes)))
    return _weights(rng, **{name: shape for layer in layers for name, shape in layer.items()})


def laplacian(size):
    rng = np.random.default_rng(0)
    return _perceptron(rng, 2, 64, 64, 64, 1), _normal(rng, size, 2), _normal(rng, size)


def per_example(size):
    rng = np.random.default_rng(0)
    return _perceptron(rng, 784, 128, 128, 10), _normal(rng, size, 784), rng.integers(0, 10, size)
