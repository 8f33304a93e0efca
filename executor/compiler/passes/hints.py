"""How to run a derivative well, as whoever traced it noted on its graph. `simplify.py` follows these hints."""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from tapewire.executor.ir.graph import Graph, Step, Tracer
from tapewire.executor.ir.graph_ops import bind_call, bind_if
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.wire.pauses import paced

# Each step should run as soon as its inputs are there. So forward mode keeps no intermediate for later.
INTERLEAVED = "interleaved"


class Unmasked(NamedTuple):
    """A note, under this class, on a derivative with masks: the same without them, on some of its inputs.

    Masks change nothing that is finite, and in a batch they cost many times the arithmetic. So this is tried first.
    """

    graph: Graph
    picks: Sequence[int]


@cached_in_notes
def unmasked_first(graph: Graph) -> Graph:
    """Runs the graph itself only if what its `Unmasked` note gives is not finite."""
    tracer, unmasked = Tracer(), graph.notes[Unmasked]
    ops = Dispatcher(tracer)
    inputs = [tracer.placeholder(spec) for spec in graph.input_specs]
    found = ops.apply(bind_call(unmasked.graph), [inputs[i] for i in unmasked.picks])
    finite = ops.op("_AllFinite", *found)
    specs, count = [*graph.specs, *graph.output_specs], len(graph.specs)
    given = [*range(count, len(specs)), *graph.inputs]
    kept = Graph(specs, given, {}, [], given[: len(found)])
    again = Graph(specs, given, graph.constants, graph.steps, graph.outputs, graph.footprint)
    return tracer.graph(ops.apply(bind_if(kept, again), [finite, *found, *inputs]))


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
