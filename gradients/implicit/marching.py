"""Adaptive steps along an interval. A step's length is a share of the interval, and is not differentiated."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tapewire.executor.ops.notation import op
from tapewire.gradients.implicit.closures import choose

_SAFETY, _MOST_GROWTH, _MOST_SHRINKING = 0.9, 8.0, 0.1
# A step is lost in rounding below this part of the way that is done, or below this much at the very start.
_RESOLUTION, _SHORTEST = 4e-16, 1e-250


class Progress(NamedTuple):
    """How far a march has come, from 0 to 1, and the length of the step that it will try next."""

    done: Any
    length: Any

    @property
    def step(self) -> Any:
        return op("Minimum", self.length, 1 - self.done)

    def after(self, ratio: Any, order: int, longest: Any) -> tuple[Any, "Progress"]:
        """Whether a step is accepted whose error is `ratio` times the tolerance, and where that leaves the march."""
        ratio, step = ratio.astype("float64"), self.step
        accepted = ratio <= 1
        factor = op("ClipByValue", _SAFETY * ratio ** (-1 / order), _MOST_SHRINKING, _MOST_GROWTH)
        length = step * choose(op("IsNan", ratio), _MOST_SHRINKING, factor)
        # A step that was cut short at the interval's end says nothing against the longer one.
        ended = accepted & (self.length >= 1 - self.done)
        length = choose(ended & (factor >= 1), op("Maximum", length, self.length), length)
        return accepted, Progress(
            choose(ended, 1, choose(accepted, self.done + step, self.done)), op("Minimum", length, longest)
        )

    @property
    def can_go_on(self) -> Any:
        return (self.done < 1) & (self.length > _RESOLUTION * self.done + _SHORTEST)


def error_ratio(error: Any, result: Any, tolerance: Callable[[Any], Any]) -> Any:
    """The worst element's error as a multiple of its tolerance, given its size. NaN if the result is not finite."""
    ratios = choose(error == 0, 0, abs(error) / tolerance(abs(result)))
    return op("Max", choose(op("IsFinite", result), ratios, float("nan")))
