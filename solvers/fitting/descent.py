"""The search for `minimize`: rounds of SciPy's L-BFGS-B, each scaled afresh, and then Newton steps that judge it."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from tapewire.solvers.fitting.estimates import Curvature, Outcome, on_bounds
from tapewire.solvers.fitting.plateaus import is_corner, level_on_bounds, lower_point
from tapewire.solvers.unknowns import Unknowns
from tapewire.wire.dtypes import Array

# With more unknowns than this, the search works from gradients alone.
MOST_DENSE = 400
_ROUNDS, _NEWTON_STEPS, _HALVINGS = 12, 20, 30
# As parts of an unknown's size: a Newton step not worth taking; one that has converged; and one that has, if it
# would also gain next to nothing, as where the function is itself computed to a tolerance.
_SETTLED, _CONVERGED, _ROUGH = 1e-10, 1e-6, 1e-3
_NO_GAIN = 1e-9
_DIFFERENCE = 1e-7


class Point(NamedTuple):
    x: Array
    value: float
    gradient: Array


class Smooth(Protocol):
    """A scalar function of a vector."""

    # The part of its Hessian's largest eigenvalue below which one counts as 0.
    precision: float

    def start(self, x: Array) -> Point:
        """It says why, where it has no value."""

    def at(self, x: Array) -> Point | None: ...

    def hessian(self, point: Point) -> Array | None: ...


class _Newton(NamedTuple):
    """Newton's step from a point, and what it shows."""

    step: Array
    sizes: Array
    free: Array
    curvature: Curvature | None = None
    # The unknowns along which the function falls with no curvature to stop it.
    sliding: Any = False


class _StopError(Exception):
    """Ends SciPy's loop from within."""


class Descent:
    """One request's search. `on_iteration` is told the count and the value."""

    def __init__(
        self, function: Smooth, unknowns: Unknowns, max_iterations: int, on_iteration: Callable[[int, float], None]
    ) -> None:
        self._function, self._unknowns = function, unknowns
        self._max_iterations, self._on_iteration = max_iterations, on_iteration
        self._iterations = 0
        self._is_dense = unknowns.layout.size <= MOST_DENSE
        self._latest: tuple[Array, Array | None] | None = None

    def run(self, needs_curvature: bool) -> Outcome:
        point = self._function.start(self._unknowns.start)
        for count in range(_ROUNDS):
            before = point.value
            point, newton = self._polished(self._quasi_newton(point, self._scales(point, count), count))
            relative = np.abs(newton.step) / newton.sizes
            gains_nothing = abs(point.gradient @ newton.step) <= _NO_GAIN * abs(point.value)
            moving = ~(relative <= (_ROUGH if gains_nothing else _CONVERGED)) | newton.sliding
            converged = not (moving.any() or (newton.curvature and newton.curvature.is_saddle))
            if self._is_exhausted:
                break
            if converged or not point.value < before:
                doubtful = self._doubtful(point, newton) | moving
                if (lower := lower_point(self._function.at, point, doubtful, self._unknowns)) is None:
                    break
                converged, moving = False, doubtful
                point = lower if count + 1 < _ROUNDS else point
        curvature = newton.curvature
        if needs_curvature and curvature is None and (hessian := self._hessian(point, newton.sizes)) is not None:
            curvature = Curvature.of_hessian(hessian, newton.free, newton.sizes, self._function.precision)
        exhausted, held = self._is_exhausted, ~newton.free
        flat = list(curvature.directions(curvature.flat).T) if curvature and converged else []
        on_corner = bool(flat) and all(is_corner(self._function.at, point, x, self._unknowns) for x in flat)
        return Outcome(point.x, point.value, self._iterations, converged, exhausted, held, moving, curvature, on_corner)

    def _doubtful(self, point: Point, newton: _Newton) -> Array:
        """The unknowns of which the derivatives cannot tell whether this is their minimum."""
        level = level_on_bounds(point, point.gradient, ~newton.free, self._unknowns)
        return level | newton.curvature.undetermined() if newton.curvature else level

    @property
    def _is_exhausted(self) -> bool:
        return self._iterations >= self._max_iterations

    def _count(self, point: Point) -> None:
        self._iterations += 1
        self._on_iteration(self._iterations, point.value)

    def _hessian(self, point: Point, sizes: Array) -> Array | None:
        """The last one still serves after a tiny step."""
        if (
            self._latest is None
            or (np.abs(point.x - self._latest[0]) > 1e-7 * np.minimum(sizes, np.abs(point.x))).any()
        ):
            self._latest = point.x, self._function.hessian(point)
        return self._latest[1]

    def _hessian_times(self, point: Point, direction: Array, sizes: Array) -> Any:
        length = _DIFFERENCE / max(float(np.abs(direction / sizes).max()), 1e-300)
        for step in (length, -length):
            x = point.x + step * direction
            if (self._unknowns.bounds.clip(x) == x).all() and (there := self._function.at(x)) is not None:
                return (there.gradient - point.gradient) / step
        return direction / sizes**2

    def _row_lengths(self, point: Point, sizes: Array) -> Array:
        """Roughly, of the Hessian, from a few products. They head away from any bound that is near."""
        probes = np.random.default_rng(0).choice([-1.0, 1.0], (4, len(sizes))) * sizes
        there = point.x + 2 * _DIFFERENCE * probes
        probes[self._unknowns.bounds.clip(there) != there] *= -1
        probes[:, np.equal(*self._unknowns.bounds)] = 0
        return np.mean([np.abs(self._hessian_times(point, z, sizes)) for z in probes], axis=0) / sizes  # type: ignore[no-any-return]

    def _scales(self, point: Point, count: int) -> Array:
        """Units in which every unknown has about the same curvature."""
        sizes = self._unknowns.sizes(point.x)
        if self._is_dense and (hessian := self._hessian(point, sizes)) is not None:
            curvatures = np.abs(np.diagonal(hessian))
        elif count:
            curvatures = self._row_lengths(point, sizes)
        else:
            return np.ones(len(sizes))
        curvatures = np.maximum(curvatures, np.abs(point.gradient) / sizes)
        scales = np.where(curvatures > 1e-300, curvatures**-0.5, sizes)
        # The first trial moves one unit, which should be no more than an unknown's own size.
        return scales * min(1.0, float((sizes / scales).min()) * 1e3)

    def _quasi_newton(self, best: Point, scales: Array, count: int) -> Point:
        from scipy import optimize

        origin, bounds, anchor = best.x, self._unknowns.bounds, best
        latest = best

        def scaled(z: Any) -> tuple[float, Array]:
            nonlocal best, latest
            x = origin + z * scales
            if is_bounded:  # rounding must not leave it just short of a bound
                x = np.select([z <= box.lb, z >= box.ub], list(bounds), bounds.clip(x))
            if (point := self._function.at(x) if z.any() else best) is None:
                # As if the line had curved up as much as it set out to fall, so that a shorter step is tried.
                fall = abs(anchor.gradient @ (x - anchor.x))
                return anchor.value + fall + abs(anchor.value) * 1e-12, -3 * anchor.gradient * scales
            best, latest = (point if point.value < best.value else best), point
            return point.value, point.gradient * scales

        def accepted(intermediate_result: Any) -> None:
            nonlocal anchor
            gain, anchor = anchor.value - latest.value, latest
            self._count(best)
            # Newton's steps finish sooner.
            if self._is_exhausted or (self._is_dense and gain <= 1e-11 * abs(latest.value)):
                raise _StopError

        is_bounded = np.isfinite(bounds).any()
        box: Any = optimize.Bounds(*((side - origin) / scales for side in bounds)) if is_bounded else None
        most = (30 + 3 * len(origin) if self._is_dense else 300) << count
        options: Any = {"maxiter": most, "maxfun": 10 * most, "ftol": 0, "gtol": 0, "maxls": 40}
        options["maxcor"] = 20 if self._is_dense else 10
        with contextlib.suppress(_StopError):
            if not self._is_exhausted:
                start = np.zeros(len(origin))
                optimize.minimize(
                    scaled, start, jac=True, method="L-BFGS-B", bounds=box, callback=accepted, options=options
                )
        return best

    def _polished(self, point: Point) -> tuple[Point, _Newton]:
        for _ in range(_NEWTON_STEPS if self._is_dense else 2):
            newton = self._newton(point)
            is_settled = (np.abs(newton.step) <= _SETTLED * newton.sizes).all()
            if is_settled or self._is_exhausted or (better := self._along(point, newton)) is None:
                return point, newton
            self._count(point := better)
        return point, self._newton(point)

    def _newton(self, point: Point) -> _Newton:
        typical, gradient = self._unknowns.typical, point.gradient
        sizes = self._unknowns.sizes(point.x)
        hessian = self._hessian(point, sizes) if self._is_dense else None

        def curvatures() -> Array:
            return self._row_lengths(point, sizes) if hessian is None else np.diagonal(hessian)

        free = ~on_bounds(point.x, point.value, gradient, curvatures, self._unknowns)
        if hessian is None:
            return _Newton(self._conjugate_gradients(point, free, sizes), sizes, free)
        curvature = Curvature.of_hessian(hessian, free, sizes, self._function.precision)
        # Near 0, an unknown's size is how far it can move before the value notices.
        sizes[free] = np.maximum(np.abs(point.x[free]), np.minimum(typical[free], curvature.scales))
        root, flat = curvature.root(), curvature.directions(curvature.flat)
        step = -root @ (gradient @ root)
        if curvature.is_saddle:
            down = curvature.directions(np.arange(len(curvature.values)) == 0)[:, 0]
            step += down / np.abs(down / sizes).max() * (-1 if gradient @ down > 0 else 1)
        flat = flat / np.abs(flat / sizes[:, None]).max(0, initial=1e-300)
        falls = np.abs(gradient @ flat) > _CONVERGED * (
            abs(point.value) + np.abs(np.diagonal(hessian)) @ sizes**2 * 1e-3
        )
        return _Newton(step, sizes, free, curvature, (np.abs(flat[:, falls]) > _ROUGH * sizes[:, None]).any(1))

    def _conjugate_gradients(self, point: Point, free: Array, sizes: Array) -> Array:
        """Infinite where the gradient shows no upward curve."""
        from scipy.sparse import linalg

        scales = free / np.sqrt(np.maximum(self._row_lengths(point, sizes), 1e-200))

        def product(z: Array) -> Any:
            return self._hessian_times(point, z * scales, sizes) * scales

        gradient = point.gradient * scales
        if not gradient.any():
            return gradient
        operator: Any = linalg.LinearOperator((len(free), len(free)), product, dtype=float)
        step = -linalg.cg(operator, gradient, rtol=1e-3, maxiter=50)[0]
        return step * scales if step @ gradient < 0 else np.where(gradient == 0, 0, np.inf)

    def _along(self, point: Point, newton: _Newton) -> Point | None:
        """Near the minimum the value no longer changes, and the gradient still does."""
        weights = newton.sizes * newton.free
        is_tiny = (np.abs(newton.step) <= _CONVERGED * newton.sizes).all()
        for halvings in range(1 if is_tiny else _HALVINGS if np.isfinite(newton.step).all() else 0):
            if (trial := self._function.at(self._unknowns.bounds.clip(point.x + newton.step / 2**halvings))) is None:
                continue
            is_level = trial.value <= point.value + 1e-13 * abs(point.value)
            is_flatter = np.linalg.norm(trial.gradient * weights) < np.linalg.norm(point.gradient * weights) / 2
            if trial.value < point.value - 1e-15 * abs(point.value) or (is_level and is_flatter):
                return trial
        return None
