"""Moves tangents' steps up beside those of their values, so that forward mode keeps no intermediate for later."""

from collections import defaultdict
from collections.abc import Container, Sequence

from tapewire.executor.ir.graph import Step
from tapewire.wire.pauses import paced

# A note on a graph whose steps, once it is inlined, should each run as soon as their inputs are there.
INTERLEAVED = "interleaved"


def interleaved(steps: Sequence[Step], early: Container[int]) -> list[Step]:
    """`early` holds the outputs of the steps to move. The others keep their order."""
    # By slot, the position of the unmoved step that it follows.
    places: dict[int, int] = {}
    by_place: dict[int, list[Step]] = defaultdict(list)
    for place, step in enumerate(paced(steps)):
        if step.outputs and step.outputs[0] in early:
            place = max((places.get(slot, -1) for slot in step.inputs), default=-1)
        places.update(dict.fromkeys(step.outputs, place))
        by_place[place].append(step)
    return [step for place in sorted(by_place) for step in by_place[place]]
