"""Rewrites a branch or a loop's body for the backward pass. Unlike a simplified graph, it keeps its derivatives."""

from collections.abc import Hashable, Sequence

from tapewire.executor.compiler.passes.loops.in_place import is_big, readers_first
from tapewire.executor.compiler.passes.loops.tidying import TIDY, tidied
from tapewire.executor.compiler.passes.simplify import step_key
from tapewire.executor.ir.graph import Graph, Step, Tracer
from tapewire.executor.ir.graph_ops import CALL, IF, LOOPS, bind_if, loop_of, passed_through
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle
from tapewire.wire.pauses import paced

_RESHAPES = frozenset(["Reshape", "ExpandDims", "Squeeze"])


def inlined(graph: Graph) -> Graph:
    """With plain calls written out, one copy of each repeated step, and no output that is just an input again."""
    inliner = _Inliner()
    return inliner.tracer.graph(inliner.inline(graph, [inliner.tracer.placeholder(x) for x in graph.input_specs]))


class _Inliner:
    def __init__(self) -> None:
        self.tracer = Tracer()
        self._constants: dict[Hashable, Handle] = {}
        self._results: dict[Hashable, list[Handle]] = {}

    def inline(self, graph: Graph, inputs: Sequence[Handle]) -> list[Handle]:
        values = dict(zip(graph.inputs, inputs, strict=True))
        for slot, array in graph.constants.items():
            spec = graph.specs[slot]
            key = (spec, id(array) if spec.large else array.tobytes())
            values[slot] = self._constants.setdefault(key, Handle(spec, CONSTANT_KEY, array))
        for bound, reads, writes in paced(graph.steps):
            values.update(zip(writes, self._step(bound, [values[slot] for slot in reads]), strict=True))
        return [values[slot] for slot in graph.outputs]

    def _step(self, bound: BoundOp, inputs: list[Handle]) -> list[Handle]:
        if bound.op is CALL and bound.attrs["custom"] is None:
            return self.inline(bound.attrs["graph"], inputs)
        same = {k: inputs[i] for k, i in passed_through(bound).items()}
        if len(same) == len(bound.outputs) and not bound.may_fail:
            return [same[k] for k in range(len(same))]
        if (key := step_key(bound, [id(x) for x in inputs])) not in self._results:
            self._results[key] = [same.get(k, y) for k, y in enumerate(self.tracer.apply(bound, inputs))]
        return self._results[key]


@cached_in_notes
def threaded(graph: Graph, needs: tuple[bool, ...]) -> Graph:
    """The graph inlined, with each big tensor that needs a gradient handed on from one of its readers to the next.

    Going back, the gradient of a lookup is added into the tensor's total, at the cost of the lookup. But behind a
    Reshape, a branch or a loop it would start from zeros, and adding those would cost the whole tensor's size. So
    later readers get the tensor from that Reshape, or as a further result of that branch or loop.
    """
    graph, tracer = readers_first(inlined(graph)), Tracer()
    values = {slot: tracer.placeholder(graph.specs[slot]) for slot in graph.inputs}
    values |= {slot: Handle(graph.specs[slot], CONSTANT_KEY, array) for slot, array in graph.constants.items()}
    moving = {slot for slot, needed in zip(graph.inputs, needs, strict=True) if needed}
    # A reshape of a threaded tensor has no value of its own, but this source.
    sources: dict[int, int] = {}
    steps: list[Step] = []

    def is_threaded(slot: int) -> bool:
        return slot in moving and is_big(spec := graph.specs[slot]) and spec.is_float and not spec.shards

    for step in paced(graph.steps):
        if step.bound.differentiable_inputs and not moving.isdisjoint(step.inputs):
            moving.update(step.outputs)
        if step.bound.op.name in _RESHAPES and is_threaded(step.inputs[0]):
            sources[step.outputs[0]] = sources.get(step.inputs[0], step.inputs[0])
        else:
            steps.append(step)
    last_reads = {sources.get(slot, slot): i for i, step in enumerate(paced(steps)) for slot in step.inputs}
    last_reads |= {sources.get(slot, slot): len(steps) for slot in graph.outputs}

    def read(slot: int) -> Handle:
        source, spec = sources.get(slot, slot), graph.specs[slot]
        if values[source].spec is not spec:
            values[source] = Dispatcher(tracer).op("Reshape", values[source], shape=spec.shape)
        return values[source]

    for position, (bound, reads, writes) in enumerate(steps):
        inputs = list(map(read, reads))
        later = {sources.get(slot, slot): i for i, slot in enumerate(reads) if is_threaded(slot)}
        later = {source: i for source, i in later.items() if last_reads[source] > position}
        results, handed_on = _handing_on(tracer, bound, inputs, list(later.values()))
        values.update(zip(writes, results, strict=True))
        values.update((source, handed_on[i]) for source, i in later.items() if i in handed_on)
    return tracer.graph(list(map(read, graph.outputs)))


def with_invariants_outside(bound: BoundOp) -> Graph | None:
    """A loop as a graph that first computes what is the same in every turn, whose gradient is then taken only once.

    None if that would change nothing, or would take out a tensor that is threaded through the loop.
    """
    if bound.notes.get(TIDY) is inlined or any(is_big(bound.outputs[k]) for k in passed_through(bound)):
        return None
    graph = tidied(bound, inlined)
    return graph if any(step.bound.differentiable_inputs for step in graph.steps[:-1]) else None


def returning(graph: Graph, positions: Sequence[int]) -> Graph:
    """With these inputs as further outputs."""
    return graph.with_ends(graph.inputs, [*graph.outputs, *(graph.inputs[i] for i in positions)])


def _handing_on(
    tracer: Tracer, bound: BoundOp, inputs: list[Handle], positions: list[int]
) -> tuple[list[Handle], dict[int, Handle]]:
    """The op's results, and those of these inputs that it can give back."""
    count = len(bound.outputs)
    if bound.op is IF and positions:
        branches = (returning(branch, [i - 1 for i in positions]) for branch in bound.attrs.values())
        results = tracer.apply(bind_if(*branches), inputs)
        return results[:count], dict(zip(positions, results[count:], strict=True))
    if bound.op in LOOPS:
        loop = loop_of(bound)
        body, carries = loop.body, loop.carries
        if positions := [i for i in positions if i >= carries + loop.rows]:  # they become carries
            order = [*range(carries), *positions, *(i for i in range(carries, len(inputs)) if i not in positions)]
            outputs = [*body.outputs[:carries], *(body.inputs[i] for i in positions), *body.outputs[carries:]]
            body, end = body.with_ends([body.inputs[i] for i in order], outputs), carries + len(positions)
            results = tracer.apply(loop._replace(body=body, carries=end).bound(), [inputs[i] for i in order])
            return results[:carries] + results[end:], dict(zip(positions, results[carries:end], strict=True))
    return tracer.apply(bound, inputs), {}
