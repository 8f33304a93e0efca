"""Schedules for a learning rate, as `tw.schedules`. Each gives a function from the count of steps so far to a rate.

The count may be a tensor, as it is in an optimiser, or a number or an array, as for a plot.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tapewire.client.tensor import Tensor
from tapewire.wire.errors import InvalidArgumentError

__all__ = ["cosine_decay", "exponential_decay", "linear_decay", "piecewise_constant"]

Schedule: TypeAlias = Callable[[Any], Any]


def _namespace(step: Any) -> Any:
    return step.__array_namespace__() if isinstance(step, Tensor) else np


def _after_warmup(peak: float, warmup_steps: int, decayed: Callable[[Any, Any], Any]) -> Schedule:
    """`decayed` takes the namespace, and the steps since the warmup."""
    if not warmup_steps >= 0:
        raise InvalidArgumentError(f"warmup_steps must be at least 0, but it is {warmup_steps}.")

    def schedule(step: Any) -> Any:
        xp = _namespace(step)
        rate = decayed(xp, xp.maximum(step - warmup_steps, 0))
        return xp.where(step < warmup_steps, step * (peak / warmup_steps), rate) if warmup_steps else rate

    return schedule


def _decay(peak: float, total_steps: int, warmup_steps: int, final: float, left: Callable[[Any, Any], Any]) -> Schedule:
    """`left` maps the share of the decay's steps that are done to the share of the fall that is still to come."""
    if not total_steps > warmup_steps:
        raise InvalidArgumentError(f"total_steps includes the warmup of {warmup_steps}, but it is {total_steps}.")
    span = total_steps - warmup_steps
    return _after_warmup(peak, warmup_steps, lambda xp, n: final + (peak - final) * left(xp, xp.minimum(n / span, 1)))


def cosine_decay(peak: float, total_steps: int, warmup_steps: int = 0, final: float = 0.0) -> Schedule:
    """Rises from 0 to `peak` over the warmup, falls along half a cosine to `final` at `total_steps`, and stays."""
    return _decay(peak, total_steps, warmup_steps, final, lambda xp, done: (1 + xp.cos(math.pi * done)) / 2)


def linear_decay(peak: float, total_steps: int, warmup_steps: int = 0, final: float = 0.0) -> Schedule:
    """Like `cosine_decay`, but it falls in a straight line."""
    return _decay(peak, total_steps, warmup_steps, final, lambda _, done: 1 - done)


def exponential_decay(
    peak: float, decay_steps: int, decay_rate: float, warmup_steps: int = 0, staircase: bool = False
) -> Schedule:
    """After any warmup, shrinks by the factor `decay_rate` in each `decay_steps`: smoothly, or at their end."""
    if not (decay_steps > 0 and decay_rate > 0):
        raise InvalidArgumentError(f"decay_steps and decay_rate must be above 0, not {decay_steps} and {decay_rate}.")
    return _after_warmup(
        peak,
        warmup_steps,
        lambda _, n: peak * float(decay_rate) ** (n // decay_steps if staircase else n / decay_steps),
    )


def piecewise_constant(boundaries: Sequence[int], values: Sequence[float]) -> Schedule:
    """`values[0]` at first, and `values[i + 1]` once `boundaries[i]` steps have been taken."""
    ends, rates = list(map(float, boundaries)), list(map(float, values))
    if len(rates) != len(ends) + 1 or any(a >= b for a, b in itertools.pairwise(ends)):
        raise InvalidArgumentError(
            f"the boundaries must rise, and there must be one value more, but they are {ends} and {rates}."
        )

    def schedule(step: Any) -> Any:
        xp, rate = _namespace(step), step * 0.0 + rates[0]
        for end, value in zip(ends, rates[1:], strict=True):
            rate = xp.where(step < end, rate, value)
        return rate

    return schedule
