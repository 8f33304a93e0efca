"""The elementwise functions and the densities: values, gradients and Hessians, at ordinary points and far out."""

import itertools

import mpmath as mp
import numpy as np
import pytest
from precise_library import ROWS

import tapewire.client as tw

DIGITS, STEP = 80, mp.mpf(10) ** -20


def differences(reference, point, moving):
    """The value, the gradient and the Hessian, by central differences in high precision."""
    steps = [STEP * (abs(mp.mpf(x)) or 1) for x in point]

    def at(*moves):
        moved = [mp.mpf(x) for x in point]
        for i, sign in moves:
            moved[i] += sign * steps[i]
        return reference(*moved)

    value, up, down = at(), {i: at((i, 1)) for i in moving}, {i: at((i, -1)) for i in moving}
    found = {(): value}
    for i in moving:
        found[i,] = (up[i] - down[i]) / (2 * steps[i])
        found[i, i] = (up[i] + down[i] - 2 * value) / steps[i] ** 2
    for i, j in itertools.combinations(moving, 2):
        corners = at((i, 1), (j, 1)) + at((i, -1), (j, -1)) - up[i] - down[i] - up[j] - down[j] + 2 * value
        found[i, j] = found[j, i] = corners / (2 * steps[i] * steps[j])
    return {key: float(x) for key, x in found.items()}


def derivatives(function, columns, moving):
    """The same, for all points at once: (key, tensor) by reverse mode twice, and by forward mode over reverse."""

    def slope(i):
        return tw.grad(lambda *xs: tw.sum(function(*xs)), i)

    yield (), function(*columns)
    for i in moving:
        yield (i,), slope(i)(*columns)
        yield from (((i, j), tw.grad(lambda *xs, i=i: tw.sum(slope(i)(*xs)), j)(*columns)) for j in moving if j >= i)
    for i in moving:

        def along(x, i=i):
            given = [*columns[:i], x, *columns[i + 1 :]]
            return function(*given), slope(moving[0])(*given)

        first, second = tw.jvp(along, (columns[i],), (tw.ones_like(columns[i]),))[1]
        yield from (((i,), first), ((i, moving[0]), second))


@pytest.mark.parametrize("name", ROWS)
def test_values_and_two_derivatives(blocking, name):
    reference, points, fixed = ROWS[name]
    points = np.array(points, float).reshape(len(points), -1)
    moving = range(fixed, points.shape[1])
    with mp.workdps(DIGITS):
        expected = [differences(reference, point, moving) for point in points]
    keys, found = zip(*derivatives(getattr(tw, name), [blocking.tensor(x) for x in points.T], moving), strict=True)
    for key, row in zip(keys, tw.stack(found).numpy(), strict=True):
        for point, wanted, got in zip(points, expected, row, strict=True):
            # A derivative is a sum of terms, and is rounded like one. These are the sizes of such terms.
            sizes = [abs(wanted[key[:k] + key[k + 1 :]] / max(abs(point[key[k]]), 1)) for k in range(len(key))]
            tolerance = 1e-9 * abs(wanted[key]) + 1e-12 * max(sizes, default=0) + 1e-300
            assert abs(got - wanted[key]) <= tolerance, (point.tolist(), key, got, wanted[key])
