"""What a search found, and from that the estimates' errors and what must be said about them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tapewire.solvers.unknowns import Layout, Unknowns
from tapewire.wire.dtypes import Array

# A quantity is undetermined if more than this part of its gradient lies along a flat direction.
_FLAT_PART = 1e-5
# Gaps to a bound, as parts of an unknown's size: one that is none, a tiny one, and a small one.
_NO_GAP, _TINY_GAP, _SMALL_GAP = 1e-30, 1e-7, 1e-3
# As a part of a bound that is not 0, a gap within which a difference from it has lost many digits.
_SAME_DIGITS = 1e-5
# Changes, as parts of the value.
_TINY_CHANGE, _SMALL_CHANGE = 1e-12, 1e-6


class Curvature(NamedTuple):
    """A symmetric matrix between the free unknowns, by the eigenvectors that it has once they are scaled."""

    free: Array
    scales: Array
    values: Array
    vectors: Array
    # Which of the values are 0, as far as can be told.
    flat: Array

    @classmethod
    def of_hessian(cls, hessian: Array, free: Array, sizes: Array, precision: float) -> "Curvature":
        """`sizes` scale the unknowns that have no curvature of their own."""
        matrix = (hessian + hessian.T)[np.ix_(free, free)] / 2
        diagonal = np.sqrt(np.abs(np.diagonal(matrix)))
        scales = np.where(diagonal > 1e-150, 1 / diagonal, sizes[free])
        values, vectors = np.linalg.eigh(matrix * scales * scales[:, None])
        return cls(free, scales, values, vectors, np.abs(values) <= precision * np.abs(values).max(initial=0))

    @property
    def is_saddle(self) -> bool:
        return bool((self.values[~self.flat] < 0).any())

    def directions(self, chosen: Array) -> Array:
        """Some eigenvectors, as columns over all the unknowns."""
        columns = np.zeros((len(self.free), np.count_nonzero(chosen)))
        columns[self.free] = self.vectors[:, chosen] * self.scales[:, None]
        return columns

    def root(self) -> Array:
        """Times its transpose, the inverse along the directions that are not flat. Their signs are left out."""
        return self.directions(~self.flat) / np.sqrt(np.abs(self.values[~self.flat]))

    def leaves_open(self, gradients: Array) -> Array:
        """Which of the quantities with these rows change along a direction that is flat, or curves down."""
        along = np.linalg.norm(gradients @ self.directions(self.flat | (self.values < 0)), axis=1)
        return along > _FLAT_PART * np.linalg.norm(gradients[:, self.free] * self.scales, axis=1)  # type: ignore[no-any-return]

    def undetermined(self) -> Array:
        found = np.zeros(len(self.free), bool)
        found[self.free] = np.linalg.norm(self.vectors[:, self.flat], axis=1) > _FLAT_PART
        return found


class Outcome(NamedTuple):
    """Where a search ended."""

    x: Array
    value: float
    iterations: int
    # Whether the projected gradient is small.
    converged: bool
    # Whether it ran out of iterations.
    exhausted: bool
    on_bound: Array
    # The unknowns that a further step would still move.
    moving: Array
    # The inverse of the estimates' covariance, if that was worked out.
    curvature: Curvature | None
    # Whether the directions with no curvature are corners, and not flat.
    on_corner: bool = False

    @property
    def message(self) -> str:
        if self.converged:
            return "Converged: the projected gradient is small."
        if self.exhausted:
            return f"Not converged: it stopped at max_iterations, after {self.iterations}."
        return "Not converged: it found no better point, yet the gradient is not small or this is not a minimum."

    def warnings(self, layout: Layout) -> list[str]:
        found = []
        if self.exhausted and not self.converged:
            found.append("It has not converged, so this is no solution; raise max_iterations, or start from here.")
        elif not self.converged:
            which = f" The value still falls along {layout.listed(self.moving)}." if self.moving.any() else ""
            found.append(
                f"It has not converged, so this is no solution.{which} There may be no minimum, or a kink; if not, "
                "try another start."
            )
        if self.on_bound.any():
            found.append(f"{layout.listed(self.on_bound)} ended on a bound, where an error has no meaning.")
        # Where the value still falls, a lack of curvature says nothing of the data.
        undetermined = self.curvature.undetermined() & ~self.moving if self.curvature else np.zeros(0, bool)
        if self.on_corner:
            found.append(f"The value has a corner in {layout.listed(undetermined)}, where an error has no meaning.")
        elif undetermined.any():
            how = "which can change together" if undetermined.sum() > 1 else "which can change"
            found.append(
                f"The data cannot determine {layout.listed(undetermined)}, {how} with no effect here; fix or remove "
                "one, or add data. If the model is flat only here, try another start."
            )
        return found


def on_bounds(x: Array, value: float, gradient: Array, curvatures: Callable[[], Array], unknowns: Unknowns) -> Array:
    """The unknowns that a bound holds. `curvatures` gives the Hessian's diagonal, roughly.

    A function may be undefined on the bound itself, so near is enough, if the rest of the way would not change the
    value. It would for a rate of 1e-9 that started at 1, which is small and not on its bound of 0.
    """
    (lower, upper), sizes = unknowns.bounds, unknowns.sizes(x)
    gaps = np.minimum(x - lower, upper - x)
    pressed = ((x - lower == gaps) & (gradient >= 0)) | ((upper - x == gaps) & (gradient <= 0))
    held: Array = pressed & (gaps <= np.maximum(4 * np.spacing(np.abs(x)), _NO_GAP * sizes))
    if (near := ~held & (gaps > 0) & (gaps <= _SMALL_GAP * sizes)).any():
        slopes, tiny, small = np.abs(gradient), _TINY_CHANGE * abs(value), _SMALL_CHANGE * abs(value)
        changes = slopes * gaps + np.abs(curvatures()) * gaps**2
        # The slope's sign may be only rounding: beside a correlation of 1, and where a spread's minimum is at 0.
        is_beside = (gaps <= _SAME_DIGITS * np.abs(x)) | (pressed & (gaps <= _TINY_GAP * sizes))
        is_level = pressed | (slopes * sizes <= small)
        held |= near & ((is_beside & (changes <= small)) | (is_level & (changes <= tiny)))
    return held


def covariance_of(curvature: Curvature, reported: Array, variance: float = 1.0) -> Array:
    """Of the unknowns, and then by the delta method of the quantities whose gradients are the rows of `reported`."""
    gradients = np.vstack([np.eye(len(curvature.free)), reported])
    root = curvature.root()
    root = np.vstack([root, reported @ root])
    root[curvature.leaves_open(gradients) | (gradients[:, ~curvature.free] != 0).any(1)] = np.nan
    covariance: Array = root @ root.T * variance
    # With no direction left, the product has no terms to spoil.
    return covariance if root.shape[1] else np.where(gradients @ gradients.T != 0, np.nan, covariance)
