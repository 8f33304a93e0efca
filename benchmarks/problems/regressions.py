"""Regressions, on data made here. The curves are those of NIST's Statistical Reference Datasets of the same names."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Curve(NamedTuple):
    formula: str
    # The same, as a function of the library, the unknowns and x.
    function: Callable
    truth: list
    start: list
    x: np.ndarray
    noise: float

    @property
    def data(self):
        noise = np.random.default_rng(0).normal(0, self.noise, len(self.x))
        return {"x": self.x, "y": self.function(np, self.truth, self.x) + noise}


def _peaks(m, b, x):
    return b[0] * m.exp(-b[1] * x) + sum(b[i] * m.exp(-((x - b[i + 1]) ** 2) / b[i + 2] ** 2) for i in (2, 5))


CURVES = {
    "misra1a": Curve(
        "b[0] * (1 - exp(-b[1] * x))",
        lambda m, b, x: b[0] * (1 - m.exp(-b[1] * x)),
        [239, 5.5e-4],
        [500, 1e-4],
        np.linspace(75, 760, 14),
        0.1,
    ),
    "chwirut1": Curve(
        "exp(-b[0] * x) / (b[1] + b[2] * x)",
        lambda m, b, x: m.exp(-b[0] * x) / (b[1] + b[2] * x),
        [0.19, 0.0061, 0.0105],
        [0.1, 0.01, 0.02],
        np.linspace(0.5, 6, 214),
        3.4,
    ),
    "gauss1": Curve(
        "b[0] * exp(-b[1] * x) + b[2] * exp(-(x - b[3])^2 / b[4]^2) + b[5] * exp(-(x - b[6])^2 / b[7]^2)",
        _peaks,
        [98.8, 0.0105, 100.5, 67.5, 23.1, 72, 179, 18.4],
        [97, 0.009, 100, 65, 20, 70, 178, 16.5],
        np.linspace(1, 250, 250),
        2.3,
    ),
    "kirby2": Curve(
        "(b[0] + b[1] * x + b[2] * x^2) / (1 + b[3] * x + b[4] * x^2)",
        lambda _, b, x: (b[0] + b[1] * x + b[2] * x**2) / (1 + b[3] * x + b[4] * x**2),
        [1.67, -0.139, 0.0026, -0.0017, 2.2e-5],
        [2, -0.1, 0.003, -0.001, 1e-5],
        np.linspace(10, 370, 151),
        0.16,
    ),
    "mgh17": Curve(
        "b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4])",
        lambda m, b, x: b[0] + b[1] * m.exp(-x * b[3]) + b[2] * m.exp(-x * b[4]),
        [0.375, 1.94, -1.46, 0.0129, 0.0221],
        [0.5, 1.5, -1, 0.01, 0.02],
        np.linspace(0, 320, 33),
        0.0014,
    ),
    "mgh09": Curve(
        "b[0] * (x^2 + x * b[1]) / (x^2 + x * b[2] + b[3])",
        lambda _, b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
        [0.193, 0.191, 0.123, 0.136],
        [0.25, 0.39, 0.415, 0.39],
        np.geomspace(0.0625, 4, 11),
        0.003,
    ),
    "eckerle4": Curve(
        "b[0] / b[1] * exp(-((x - b[2]) / b[1])^2 / 2)",
        lambda m, b, x: b[0] / b[1] * m.exp(-(((x - b[2]) / b[1]) ** 2) / 2),
        [1.55, 4.09, 451.5],
        [1.5, 5, 450],
        np.linspace(430, 470, 35),
        0.007,
    ),
    "rat43": Curve(
        "b[0] / (1 + exp(b[1] - b[2] * x))^(1 / b[3])",
        lambda m, b, x: b[0] / (1 + m.exp(b[1] - b[2] * x)) ** (1 / b[3]),
        [700, 5.28, 0.76, 1.28],
        [700, 5, 0.75, 1.3],
        np.linspace(1, 15, 15),
        28,
    ),
}
# What each contender fits before the clock starts, so that it has loaded its libraries.
REHEARSAL = Curve("b[0] + sin(b[1] * x)", lambda m, b, x: b[0] + m.sin(b[1] * x), [1, 1], [0, 0.9], np.arange(5.0), 0.1)

MIXED_MODEL = """
odds = b[0] + b[1] * x + b[2] * treated + u[group]
sum(softplus(odds) - y * odds) - sum(normal_lpdf(u, 0, tau))
"""


def curve(name):
    return CURVES.get(name, REHEARSAL)


def grouped_outcomes(groups):
    """For a logistic regression with an intercept for each group, of ten rows on average."""
    rng, rows = np.random.default_rng(0), 10 * groups
    group = np.append(np.arange(groups), rng.integers(0, groups, rows - groups))
    x, treated = rng.normal(size=rows).round(4), rng.integers(0, 2, rows)
    odds = -0.5 + 0.8 * x + 0.4 * treated + rng.normal(size=groups)[group]
    return {"y": (rng.logistic(size=rows) < odds).astype(int), "x": x, "treated": treated, "group": group}
