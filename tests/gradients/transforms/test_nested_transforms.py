"""Forward mode and batching through every kind of control flow, against reverse mode and Python's own loops."""

import numpy as np
import pytest

import tapewire.client as tw

close = np.testing.assert_allclose
TABLE = np.arange(1.0, 7.0).reshape(3, 2)


def _until_small(x):
    _, total = tw.while_loop(lambda v, _: v @ v > 0.5, lambda v, n: (tw.sin(v) * 0.8, n + v[0]), (x * 3, 0.0))
    return total * x


def _shifting(x):
    """A tangent takes three turns to reach the last carry."""

    def turn(state, row):
        a, b, c = state
        return (tw.tanh(a * row + x), a * row, b), c * a

    return tw.sum(tw.scan(turn, (np.zeros(2), np.ones(2), np.ones(2)), np.vstack([TABLE, TABLE]) / 5)[1], axis=0)


def _looked_up(x):
    """Its other branch would index out of range."""
    place = tw.floor(x[0] * 4)
    return tw.cond(place < 2, lambda: x[place] * x, lambda: tw.exp(x))


def _nested(x):
    def turn(i, v):
        return i + 1, tw.cond(v[0] > v[1], lambda: _until_small(v) / 4 + x, lambda: tw.cos(v) * x)

    return tw.while_loop(lambda i, _: i < 2, turn, (0, x))[1]


@tw.custom_gradient
def _tripled_slope(x):
    return tw.sin(x), lambda g: 3 * g * tw.cos(x)


PROGRAMS = {
    "a while": _until_small,
    "a scan": _shifting,
    "a branch": lambda x: tw.cond(x[0] > 0.4, lambda: tw.sqrt(x[0] - 0.4) * x, lambda: x[::-1] ** 3),
    "a branch that may fail": _looked_up,
    "nested loops": _nested,
    "a custom gradient": lambda x: _tripled_slope(x * x[0]),
    "a checkpoint": lambda x: tw.checkpoint(_shifting)(x * x),
}
POINTS = np.array([[0.3, 0.9], [0.8, 0.2], [0.1, 0.15]])


@pytest.mark.parametrize("name", PROGRAMS)
def test_transforms_agree(either_tier, name):
    f = either_tier.function(PROGRAMS[name])
    slope = tw.grad(lambda x: tw.sum(f(x)))
    rows = [either_tier.tensor(point) for point in POINTS]
    one_by_one = either_tier.function(lambda x: [f(x), *(tw.grad(lambda x, k=k: f(x)[k])(x) for k in range(2))])
    values, *gradients = (np.stack(part) for part in zip(*either_tier.read(list(map(one_by_one, rows))), strict=True))
    jacobians, points = np.stack(gradients, 1), either_tier.tensor(POINTS)
    close(tw.vmap(f)(points).numpy(), values)
    close(tw.vmap(tw.jacfwd(f))(points).numpy(), jacobians, atol=1e-14)
    close(tw.grad(lambda xs: tw.sum(tw.vmap(f)(xs)))(points).numpy(), jacobians.sum(1))
    close(tw.jacfwd(slope)(rows[0]).numpy(), tw.jacrev(slope)(rows[0]).numpy(), atol=1e-13)


@pytest.mark.parametrize("columns", [2, 3, 8, 11])
def test_a_large_jacobian_is_tried_without_masks_and_then_with_them(either_tier, columns):
    jacobian = either_tier.function(tw.jacfwd(lambda b, t: sum(tw.sqrt(b[k] * t) * (k + 1) for k in range(columns))))
    b = np.arange(1.0, columns + 1)
    for first in (1.0, 0.0, 1.0):
        t = np.linspace(first, 9, 9001)
        close(jacobian(either_tier.tensor(b), either_tier.tensor(t)).numpy(), np.sqrt(np.outer(t, b)) / 2)
