"""Slow, plain statements of the ops that NumPy and SciPy do not have."""

import math

import numpy as np
from scipy import linalg, special


def reduction(function, **fixed):
    def reference(x, axis=None, keep_dims=False):
        return function(x, axis=axis if axis is None else tuple(np.ravel(axis)), keepdims=keep_dims, **fixed)

    return reference


def extreme(function, end):
    """Over no elements the result is the dtype's other `end`."""

    def reference(x, **attrs):
        kinds = {"f": lambda: (-np.inf, np.inf), "b": lambda: (False, True)}
        ends = kinds.get(x.dtype.kind, lambda: (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max))()
        return reduction(function, initial=ends[end])(x, **attrs)

    return reference


def log_gamma(x):
    return math.inf if x <= 0 and x == round(x) else math.lgamma(x)


def mean(x, **attrs):
    return reduction(np.sum)(x, **attrs) / reduction(np.sum)(np.ones(x.shape), **attrs)


def cumsum(x, axis=0, exclusive=False, reverse=False):
    x = np.flip(x, axis) if reverse else x
    sums = np.cumsum(x, axis) - (x if exclusive else 0)
    return np.flip(sums, axis) if reverse else sums


def product(a, b, transpose_a=False, transpose_b=False, adj_x=False, adj_y=False):
    return np.einsum(
        "...ij,...jk", a.mT if transpose_a or adj_x else a, b.mT if transpose_b or adj_y else b, optimize=True
    )


def each_matrix(function, *stacks):
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in stacks))
    result = np.empty((*batch, *stacks[-1].shape[-2:]))
    for index in np.ndindex(batch if result.size else (0,)):
        result[index] = function(*(np.broadcast_to(x, (*batch, *x.shape[-2:]))[index] for x in stacks))
    return result


def solve(matrix, rhs, adjoint=False):
    return each_matrix(lambda a, b: linalg.lstsq(a.T if adjoint else a, b)[0], matrix, rhs)


def inverse(matrix, adjoint=False):
    return solve(matrix, np.eye(matrix.shape[-1]), adjoint)


def triangular_solve(matrix, rhs, lower=True, adjoint=False):
    return each_matrix(lambda a, b: linalg.solve_triangular(a, b, int(adjoint), lower), matrix, rhs)


def log_determinant(matrix):
    values = np.linalg.eigvals(matrix)
    return [np.sign(np.prod(values / abs(values), -1).real), np.log(abs(values)).sum(-1)]


def segment_sum(data, ids, num_segments):
    result = np.zeros((num_segments, *data.shape[ids.ndim :]), data.dtype)
    for index in np.ndindex(ids.shape):
        if ids[index] >= 0:
            result[int(ids[index])] += data[index]
    return result


def block(x, begin, size):
    return x[tuple(slice(start, None if n == -1 else start + n) for start, n in zip(begin, size, strict=True))]


def strided(x, begin, end, strides=None):
    return x[tuple(map(slice, begin, end, strides or [1] * len(begin)))]


def log_softmax(x):
    return x - special.logsumexp(x, -1, keepdims=True) if x.size else x


def cross_entropy(logits, labels):
    return [-(labels * log_softmax(logits)).sum(-1), np.exp(log_softmax(logits)) - labels]


def _by_pixels(x, window, strides, padding, sides, channels, function):
    """`function` of each window's part of the images, and of the slices of the window that this part is."""
    places = []
    for size, span, stride, (before, after) in zip(x.shape[1:3], window, strides[1:3], sides, strict=True):
        starts = range(0, size if padding == "SAME" else before + size + after - span + 1, stride)
        if padding == "SAME" and starts:
            before = max(starts[-1] + span - size, 0) // 2
        places.append([(s - before, max(s - before, 0), min(s - before + span, size)) for s in starts])
    result = np.zeros((len(x), *map(len, places), channels))
    for i, (top, a, b) in enumerate(places[0]):
        for j, (left, c, d) in enumerate(places[1]):
            if a < b and c < d:
                result[:, i, j] = function(x[:, a:b, c:d], (slice(a - top, b - top), slice(c - left, d - left)))
    return result


def conv2d(x, filters, strides=(1, 1, 1, 1), padding="VALID", explicit_paddings=(0,) * 4, dilations=(1, 1)):
    """With the filter in full: zeros between its taps, and between groups."""
    (height, width, in_group, outputs), (down, across) = filters.shape, dilations
    full = np.zeros(((height - 1) * down + 1, (width - 1) * across + 1, x.shape[3], outputs))
    groups = x.shape[3] // in_group if in_group else 1
    for group, cut in enumerate(np.split(np.arange(outputs), groups)):
        full[::down, ::across, group * in_group : (group + 1) * in_group, cut] = filters[..., cut]

    def window(part, taps):
        return np.tensordot(part.astype(float), full[taps], 3)

    return _by_pixels(x, full.shape[:2], strides, padding, np.reshape(explicit_paddings, (2, 2)), outputs, window)


def conv2d_transpose(maps, filters, shape, **moves):
    """By the matrix of Conv2D on one image, or for a large one by the full convolution."""
    size = int(np.prod(shape[1:]))
    if size > 1000:
        assert not moves
        margins = [(0, 0), *((taps - 1,) * 2 for taps in filters.shape[:2]), (0, 0)]
        return conv2d(np.pad(maps, margins), filters[::-1, ::-1].mT)
    matrix = conv2d(np.eye(size).reshape(size, *shape[1:]), filters, **moves)
    return np.tensordot(maps.astype(float), matrix, ([1, 2, 3], [1, 2, 3])).reshape(shape)


def pool(function):
    def reference(x, ksize, strides, padding="VALID", explicit_paddings=(0,) * 4):
        sides = np.reshape(explicit_paddings, (2, 2))
        return _by_pixels(x, ksize[1:3], strides, padding, sides, x.shape[3], lambda part, _: function(part, (1, 2)))

    return reference


def momentum(var, accum, lr, grad, rate, use_nesterov=False):
    accum = rate * accum + grad
    return [var - lr * (grad + rate * accum if use_nesterov else accum), accum]


def adam(var, m, v, power1, power2, lr, beta1, beta2, epsilon, grad):
    m, v = beta1 * m + (1 - beta1) * grad, beta2 * v + (1 - beta2) * grad**2
    return [var - lr * (1 - power2) ** 0.5 / (1 - power1) * m / (v**0.5 + epsilon), m, v]


def scatter(combine):
    def reference(base, indices, values, axis=0, shape=None, drop=False):
        result, before = np.array(base).reshape(shape or base.shape), (slice(None),) * axis
        for place, index in np.ndenumerate(indices):
            if 0 <= index < result.shape[axis]:
                result[(*before, index)] = combine(result[(*before, index)], values[(*before, *place)])
        return result.reshape(base.shape)

    return reference
