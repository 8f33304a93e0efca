"""Looks around a point where the derivatives say nothing: a plateau, a level saddle, a corner, a crest on a bound."""

from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

import numpy as np

from tapewire.solvers.unknowns import Unknowns
from tapewire.wire.dtypes import Array

# A gain of less than this part of the value may be rounding.
REAL_GAIN = 1e-9
_NUDGE = 0.01
# A term such as `exp(-k*t)` or a sigmoid is flat where its unknown is too large, often by powers of ten.
_SHRINKINGS = 0.1 ** np.arange(1, 13)
_MOST_TRIED_ALONE = 4


class _Valued(Protocol):
    @property
    def x(self) -> Array: ...

    @property
    def value(self) -> float: ...


P = TypeVar("P", bound=_Valued)


def nudged(x: Array, chosen: Array, unknowns: Unknowns, by: float = _NUDGE) -> Array:
    """Each moves by a different part of its size, which breaks any symmetry between them."""
    parts = by * chosen * np.random.default_rng(0).uniform(0.5, 1, len(x))
    return unknowns.bounds.clip(x + parts * unknowns.sizes(x))


def level_on_bounds(point: _Valued, gradient: Array, on_bound: Array, unknowns: Unknowns) -> Array:
    """The unknowns that no slope presses against their bound, as a spread at 0 is not, whatever the data."""
    lower, upper = unknowns.bounds
    pressure = np.where(point.x - lower <= upper - point.x, gradient, -gradient)
    is_level = pressure * _NUDGE**2 * unknowns.sizes(point.x) <= REAL_GAIN * abs(point.value)
    return on_bound & is_level & (lower < upper)


def lower_point(at: Callable[[Array], P | None], point: _Valued, doubtful: Array, unknowns: Unknowns) -> P | None:
    """The best of some trials that move only the `doubtful` unknowns, if it is really better."""
    trials = (at(x) for x in _trials(point.x, doubtful, unknowns) if (x != point.x).any())
    best = min(filter(None, trials), key=lambda trial: trial.value, default=None)
    return best if best and best.value < point.value - REAL_GAIN * abs(point.value) else None


def is_corner(at: Callable[[Array], P | None], point: _Valued, direction: Array, unknowns: Unknowns) -> bool:
    """Whether the value rises in proportion to the step, both ways, as `abs` does. That has no curvature either."""
    step = _NUDGE**3 * direction / np.abs(direction / unknowns.sizes(point.x)).max()
    trials = (at(unknowns.bounds.clip(point.x + times * step)) for times in (1, -1, 2, -2))
    rises = np.array([trial.value - point.value if trial else 0 for trial in trials])
    return bool((rises > REAL_GAIN * abs(point.value)).all() and np.allclose(rises[2:], 2 * rises[:2], 0.01, 0))


def _trials(x: Array, doubtful: Array, unknowns: Unknowns) -> Iterator[Array]:
    alone = [np.arange(len(x)) == i for i in np.flatnonzero(doubtful)[:_MOST_TRIED_ALONE]]
    for chosen in [*alone, doubtful] if len(alone) > 1 else alone:
        for by in (_NUDGE, -_NUDGE, _NUDGE**2, -(_NUDGE**2)):
            yield nudged(x, chosen, unknowns, by)
        for factor in _SHRINKINGS:
            if (np.abs(x) * factor > _SHRINKINGS[-1] * unknowns.typical / 2)[chosen].any():
                yield unknowns.bounds.clip(np.where(chosen, x * factor, x))
