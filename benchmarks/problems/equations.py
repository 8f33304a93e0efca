"""Squared errors of a differential equation's solution, each as a formula and as a right-hand side for Diffrax."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

RTOL, ATOL = 1e-8, 1e-10

LOTKA_VOLTERRA = f"""
birth, eaten, death, fed = p
def rates(t, z):
    hare, lynx = z
    return [hare * (birth - eaten * lynx), lynx * (fed * hare - death)]
sum(((ode(rates, y0, times, rtol={RTOL}, atol={ATOL}) - seen) / scales)^2)
"""

ROBERTSON = f"""
k = exp(p)
def rates(t, y):
    slow, fast, back = k[0] * y[0], k[1] * y[1]^2, k[2] * y[1] * y[2]
    return [back - slow, slow - back - fast, fast]
sum(((ode(rates, y0, times, rtol={RTOL}, atol={ATOL}, stiff=True) - seen) / scales)^2)
"""


class Equation(NamedTuple):
    formula: str
    # Takes the library, the unknowns and the state, and gives a list of slopes.
    rates: Callable
    stiff: bool
    unknowns: np.ndarray
    data: dict


def _data(y0, times, scales):
    seen = np.random.default_rng(0).uniform(size=(len(times), len(y0))) * scales
    return {"y0": np.array(y0), "times": times, "seen": seen, "scales": np.array(scales)}


def lotka_volterra(size):
    def rates(_, p, z):
        (birth, eaten, death, fed), (hare, lynx) = p, z
        return [hare * (birth - eaten * lynx), lynx * (fed * hare - death)]

    data = _data([30.0, 4.0], np.linspace(0, 20, size + 1), [80.0, 50.0])
    return Equation(LOTKA_VOLTERRA, rates, False, np.array([0.55, 0.028, 0.8, 0.024]), data)


def robertson(size):
    def rates(library, p, y):
        k = library.exp(p)
        slow, fast, back = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
        return [back - slow, slow - back - fast, fast]

    data = _data([1.0, 0.0, 0.0], np.append(0, np.geomspace(1e-4, 1e5, size)), [1.0, 4e-5, 1.0])
    return Equation(ROBERTSON, rates, True, np.log([0.04, 3e7, 1e4]), data)
