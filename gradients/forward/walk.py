"""The forward pass: one walk along a tape's entries, for a dispatcher that traces."""

from collections.abc import Collection, Sequence
from contextlib import closing

from tapewire.executor.ops.connectivity import Entry
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.gradients.backward import find_path, run_through
from tapewire.gradients.forward.families import pushed
from tapewire.gradients.masks.algebra import Tangent, both, either, masked, negated
from tapewire.gradients.masks.step import Hazard, Mode, Pin
from tapewire.gradients.masks.survey import Survey
from tapewire.gradients.masks.table import pattern_of
from tapewire.wire.pauses import paced


def tangents(
    dispatcher: Dispatcher,
    entries: Sequence[Entry],
    seeds: Sequence[tuple[int, Tangent]],
    sources: Collection[int],
    targets: Collection[int],
    mode: Mode,
    upstream_hazard: Hazard = Hazard.NONE,
) -> dict[int, Tangent]:
    """The tangents, by key, of the tensors between the seeds and the targets.

    `sources` may name more tensors than have seeds. Those stand still, but their zeros are not exact, as data's are.
    """
    found: dict[int, Tangent] = {}
    for key, seed in paced(seeds):
        _add(found, key, seed)
    with closing(Survey(dispatcher, mode)) as survey:
        path = run_through(find_path(entries, targets, sources, check=False))
        run_through(survey.take_all(path, dict.fromkeys(sources, upstream_hazard)))
        for step in paced(survey.steps.values()):
            given: list[Tangent | None] = [None] * len(step.input_keys)
            for i in step.moving:
                given[i] = found.get(step.input_keys[i])
            if any(given):
                for key, result in zip(step.output_keys, pushed(pattern_of(step.bound), step, given), strict=True):
                    if result is not None:
                        _add(found, key, _unless_pinned(result, survey.pin(key)))
    return found


def _add(found: dict[int, Tangent], key: int, tangent: Tangent) -> None:
    old = found.get(key)
    found[key] = tangent if old is None else Tangent(old.value + tangent.value, either(old.mask, tangent.mask))


def _unless_pinned(tangent: Tangent, pin: Pin | None) -> Tangent:
    """A pinned infinity keeps its tangent, as `x + inf` has slope 1, until some op levels off to a finite value."""
    if pin is None:
        return tangent
    moves = negated(either(both(pin.fixed, negated(pin.infinite)), pin.zero))
    return Tangent(masked(tangent.value, moves), both(tangent.mask, moves))
