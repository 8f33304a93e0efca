"""Gradients of graphs, which are graphs: the ops are replayed under a tape, and its backward pass is traced."""

from collections.abc import Sequence
from typing import NamedTuple

from tapewire.executor.ir.graph import Graph, Tracer
from tapewire.executor.ir.graph_ops import bind_call, bind_scan, unchanged
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.backward import cotangents
from tapewire.gradients.masks.algebra import Cotangent, in_full
from tapewire.gradients.masks.step import GradientRequest
from tapewire.gradients.tape import GradientTape
from tapewire.wire.dtypes import BOOL

MaybeHandles = Sequence[Handle | None]
MaybeCotangents = Sequence[Cotangent | None]


def replayed(
    tracer: Tracer, graph: Graph, inputs: Sequence[Handle], watched: Sequence[bool]
) -> tuple[GradientTape, list[Handle], list[Handle]]:
    """A tape of the graph's ops traced again, its inputs as the tape knows them, and its outputs.

    Where a plan holds both copies of the ops, it keeps one.
    """
    tape, plain = GradientTape(), Dispatcher(tracer)
    inputs = [plain.op("Identity", handle) for handle in inputs]
    tape.seen.update((x.key, True) for x, here in zip(inputs, watched, strict=True) if here)
    return tape, inputs, graph.replay(Dispatcher(tracer, [tape]), inputs)


def pull_back(
    tracer: Tracer, graph: Graph, inputs: Sequence[Handle], gradients: MaybeCotangents, request: GradientRequest
) -> list[Cotangent | None]:
    """The gradient of each needed input."""
    return with_pull_back(tracer, graph, inputs, gradients, request)[1]


def with_pull_back(
    tracer: Tracer, graph: Graph, inputs: Sequence[Handle], gradients: MaybeCotangents, request: GradientRequest
) -> tuple[list[Handle], list[Cotangent | None]]:
    """The graph's outputs, and the gradient of each needed input."""
    tape, inputs, outputs = replayed(tracer, graph, inputs, request.needs)
    sources = {
        x.key: hazard for x, needed, hazard in zip(inputs, request.needs, request.upstream, strict=True) if needed
    }
    seeds = [(y.key, g) for y, g in zip(outputs, gradients, strict=True) if g is not None]
    found = cotangents(Dispatcher(tracer), tape.entries, seeds, sources, request.mode, request.past_pole)
    return outputs, [found.get(x.key) for x in inputs]


class PartialGraph(NamedTuple):
    """A graph whose outputs fill the positions in `present`; the other positions are null."""

    graph: Graph
    present: Sequence[bool]

    @classmethod
    def of(cls, tracer: Tracer, results: MaybeHandles) -> "PartialGraph":
        return cls(tracer.graph([h for h in results if h is not None]), [h is not None for h in results])

    def call(self, dispatcher: Dispatcher, inputs: Sequence[Handle]) -> list[Handle | None]:
        return spread(dispatcher.apply(bind_call(self.graph), list(inputs)), self.present)


def spread(handles: Sequence[Handle], present: Sequence[bool]) -> list[Handle | None]:
    remaining = iter(handles)
    return [next(remaining) if here else None for here in present]


def packed(gradients: MaybeCotangents) -> list[Handle | None]:
    """How derivatives enter and leave a graph: all the values, then all the masks, each in its value's shape."""
    values = [g and g.value.handle for g in gradients]
    return values + [
        None if g is None or g.mask is True else in_full(g.mask, g.value.handle.spec, g.value.dispatcher).handle
        for g in gradients
    ]


def unpacked(dispatcher: Dispatcher, handles: MaybeHandles) -> list[Cotangent | None]:
    def one(value: Handle, mask: Handle | None) -> Cotangent:
        if mask is None:
            return Cotangent(Term(dispatcher, value))
        # A later pass cannot see across the graph's edge.
        return Cotangent(Term(dispatcher, dispatcher.op("_AlreadyMasked", value, mask)), Term(dispatcher, mask))

    half = len(handles) // 2
    return [one(value, mask) if value else None for value, mask in zip(handles[:half], handles[half:], strict=True)]


def packed_placeholders(
    tracer: Tracer, specs: Sequence[Spec], present: Sequence[bool], with_mask: Sequence[bool]
) -> list[Cotangent | None]:
    pairs = zip([*specs, *(spec.with_dtype(BOOL) for spec in specs)], [*present, *with_mask], strict=True)
    return unpacked(Dispatcher(tracer), [tracer.placeholder(spec) if here else None for spec, here in pairs])


@cached_in_notes
def gradient_graph(graph: Graph, request: GradientRequest) -> PartialGraph:
    """From the graph's inputs, then its outputs' packed cotangents, to those of its inputs."""
    tracer = Tracer()
    inputs = [tracer.placeholder(spec) for spec in graph.input_specs]
    gradients = packed_placeholders(tracer, graph.output_specs, request.present, request.masked)
    return PartialGraph.of(tracer, packed(pull_back(tracer, graph, inputs, gradients, request)))


def filled(sparse: PartialGraph, specs: Sequence[Spec], present: Sequence[bool]) -> Graph:
    """A graph of derivatives for tensors with these specs, that gives just the packed results in `present`."""
    if list(sparse.present) == list(present):
        return sparse.graph
    tracer = Tracer()
    dispatcher = Dispatcher(tracer)
    found = sparse.call(dispatcher, [tracer.placeholder(spec) for spec in sparse.graph.input_specs])
    values = [(g, spec, 0) for g, spec in zip(found, specs, strict=False)]
    masks = [(found[len(specs) + i], spec.with_dtype(BOOL), found[i] is not None) for i, spec in enumerate(specs)]
    pairs = zip(values + masks, present, strict=True)
    return tracer.graph([handle or dispatcher.full(spec, fill) for (handle, spec, fill), here in pairs if here])


def scan(
    dispatcher: Dispatcher,
    body: Graph,
    inputs: Sequence[Handle],
    carries: int,
    rows: int,
    length: int,
    reverse: bool = False,
) -> list[Handle]:
    """Issues a Scan. A carry that never changes is passed whole instead."""
    same = unchanged(body)
    moving = [k for k in range(carries) if same.get(k) != k]
    order = [*moving, *range(carries, len(inputs)), *(k for k in range(carries) if k not in moving)]
    results = [*(body.outputs[k] for k in moving), *body.outputs[carries:]]
    arranged = body.with_ends([body.inputs[i] for i in order], results)
    outputs = dispatcher.apply(bind_scan(arranged, len(moving), rows, length, reverse), [inputs[i] for i in order])
    final = dict(zip(moving, outputs, strict=False))
    return [final.get(k, inputs[k]) for k in range(carries)] + outputs[len(moving) :]
