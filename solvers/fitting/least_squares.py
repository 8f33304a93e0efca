"""The search for `fit`: SciPy's trust-region reflective method, judged by Bates and Watts's relative offset."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tapewire.solvers.fitting.estimates import Curvature, Outcome, on_bounds
from tapewire.solvers.fitting.plateaus import REAL_GAIN, level_on_bounds, lower_point, nudged
from tapewire.solvers.objective import Objective
from tapewire.solvers.unknowns import Unknowns
from tapewire.wire.dtypes import Array

# A singular value below this part of the largest is 0, once the Jacobian's columns have one length.
_FLAT = 1e-11
# Converged: a Gauss-Newton step would be this part of the standard errors, or else this part of each unknown.
_OFFSET, _STEP = 1e-4, 1e-9
# A search ends at a step that gains less than this part of the value.
_SETTLED = 1e-14
_ROUNDS = 4


class _Point(NamedTuple):
    x: Array
    residuals: Array
    jacobian: Array

    @property
    def value(self) -> float:
        return float(self.residuals @ self.residuals)

    @property
    def gradient(self) -> Array:
        return 2 * self.residuals @ self.jacobian  # type: ignore[no-any-return]


class _StopError(Exception):
    """Ends SciPy's loop from within."""


class LeastSquares:
    """One request's search. `on_iteration` is told the count and the value."""

    def __init__(
        self, objective: Objective, unknowns: Unknowns, max_iterations: int, on_iteration: Callable[[int, float], None]
    ) -> None:
        self._objective, self._unknowns = objective, unknowns
        self._max_iterations, self._on_iteration = max_iterations, on_iteration
        self._iterations = 0

    def run(self) -> Outcome:
        """Scaling by the Jacobian usually serves. Where it sends an unknown off along a plateau, the start scales."""
        start = _Point(self._unknowns.start, *self._objective.at_start(self._unknowns.start))
        outcomes: list[Outcome] = []
        for scales in (None, self._unknowns.typical):
            outcomes.append(outcome := self._from(start, scales))
            assert outcome.curvature is not None
            if outcome.exhausted or (outcome.converged and not outcome.curvature.flat.any()):
                break
        least = min(outcome.value for outcome in outcomes)
        best = max(outcomes, key=lambda outcome: (outcome.value <= least * (1 + 1e-9), outcome.converged))
        for _ in range(_ROUNDS):
            if best.value <= _SETTLED**2 * start.value or (other := self._from_elsewhere(best)) is None:
                break
            best = other
        return best._replace(iterations=self._iterations, exhausted=self._iterations >= self._max_iterations)

    def _at(self, x: Array) -> _Point | None:
        return None if (found := self._objective(x)) is None else _Point(x, *found)

    def _from_elsewhere(self, outcome: Outcome) -> Outcome | None:
        """A better outcome. A Jacobian cannot tell a flat valley from a plateau, or a saddle such as `a*b` has at 0."""
        assert outcome.curvature is not None
        unknowns, doubtful = self._unknowns, outcome.curvature.undetermined()
        if not outcome.converged:
            doubtful |= outcome.moving
        elif not outcome.iterations:  # a start with no slope may be a crest
            doubtful |= ~outcome.on_bound
        if outcome.on_bound.any() and (point := self._at(outcome.x)):
            doubtful |= level_on_bounds(point, point.gradient, outcome.on_bound, unknowns)
        if not doubtful.any() or self._iterations >= self._max_iterations:
            return None
        start = lower_point(self._at, outcome, doubtful, unknowns) or self._at(nudged(outcome.x, doubtful, unknowns))
        other = start and self._from(start, None)
        return other if other and other.value < outcome.value * (1 - REAL_GAIN) else None

    def _from(self, point: _Point, scales: Array | None) -> Outcome:
        """SciPy only nears a bound. So what a bound holds is put on it, and the rest are searched again."""
        lower, upper = self._unknowns.bounds
        free = lower < upper
        for _ in range(_ROUNDS):
            before, searched = point.value, free
            point = self._on_bounds(self._search(point, free, scales))
            outcome = self._judged(point)
            free = ~outcome.on_bound
            is_final = outcome.converged and (free == searched).all()
            if is_final or outcome.exhausted or (point.value >= before and (free == searched).all()):
                break
        return outcome

    def _search(self, best: _Point, free: Array, scales: Array | None) -> _Point:
        from scipy import optimize

        latest, origin, (lower, upper) = best, best.x, self._unknowns.bounds

        def residuals(chosen: Array) -> Array:
            nonlocal latest
            x = origin.copy()
            x[free] = chosen
            if not np.isfinite(chosen).all():  # SciPy has lost its way, and would go on to its limit
                raise _StopError
            if (point := self._at(x)) is None:
                return np.full(best.residuals.shape, math.nan)
            latest = point
            return latest.residuals

        def jacobian(_: Array) -> Array:
            """SciPy asks for it at each point that it accepts, just after that point's residuals."""
            nonlocal best
            gain, is_step = best.value - latest.value, latest.value < best.value
            best = latest if is_step else best
            self._iterations += is_step
            self._on_iteration(self._iterations, best.value)
            columns = latest.jacobian if free.all() else latest.jacobian[:, free]
            if self._iterations >= self._max_iterations or (is_step and gain < _SETTLED * best.value):
                raise _StopError
            return columns

        # It refuses a start whose residuals are not finite, and it starts just off any bound.
        with contextlib.suppress(_StopError, ValueError, np.linalg.LinAlgError):
            if free.any() and best.value > 0 and self._iterations < self._max_iterations:
                optimize.least_squares(
                    residuals,
                    origin[free],
                    jacobian,
                    bounds=(lower[free], upper[free]),
                    x_scale="jac" if scales is None else scales[free],
                    ftol=None,
                    xtol=1e-14,
                    gtol=None,
                    max_nfev=10 * self._max_iterations,
                )
        return best

    def _held(self, point: _Point) -> Array:
        return on_bounds(point.x, point.value, point.gradient, lambda: (point.jacobian**2).sum(0), self._unknowns)

    def _on_bounds(self, point: _Point) -> _Point:
        lower, upper = self._unknowns.bounds
        x = np.where(self._held(point), np.where(point.x - lower <= upper - point.x, lower, upper), point.x)
        moved = None if (x == point.x).all() else self._at(x)
        return moved if moved and moved.value <= point.value * (1 + 1e-12) else point

    def _judged(self, point: _Point) -> Outcome:
        free = ~self._held(point)
        sizes = np.maximum(np.abs(point.x), np.minimum(self._unknowns.typical, 1))
        columns = point.jacobian[:, free]
        lengths = np.linalg.norm(columns, axis=0)
        scales = np.where(lengths > 1e-150, 1 / lengths, sizes[free])
        # With fewer residuals than unknowns, rows of zeros bring out the remaining directions.
        rows = np.zeros((max(columns.shape), columns.shape[1]))
        rows[: len(columns)] = columns * scales
        left, singular, right = np.linalg.svd(rows, full_matrices=False)
        curvature = Curvature(free, scales, singular**2, right.T, singular <= _FLAT * singular.max(initial=0))
        explained = (point.residuals @ left[: len(columns)])[~curvature.flat]
        step = curvature.root() @ explained
        dof = len(point.residuals) - len(explained)
        is_within_errors = dof > 0 and explained @ explained <= _OFFSET**2 * len(explained) * point.value / dof
        # Residuals that are all rounding leave a step of their own size.
        noise = 1e-13 * np.linalg.norm(point.jacobian * point.x)
        is_small = bool((np.abs(step) <= _STEP * np.abs(point.x)).all() or np.linalg.norm(explained) <= noise)
        converged = bool(is_within_errors or is_small or not point.value > 1e-300)
        exhausted, moving = self._iterations >= self._max_iterations, np.abs(step) > _OFFSET * sizes
        return Outcome(point.x, point.value, self._iterations, converged, exhausted, ~free, moving, curvature)
