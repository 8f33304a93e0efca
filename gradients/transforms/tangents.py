"""Tangents of graphs, which are graphs: the ops are replayed under a tape, and a forward pass along it is traced."""

from collections.abc import Sequence

from tapewire.executor.ir.graph import Graph, Tracer
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.forward.families import Tangents
from tapewire.gradients.forward.walk import tangents
from tapewire.gradients.masks.step import TangentRequest
from tapewire.gradients.transforms.graphs import PartialGraph, packed, packed_placeholders, replayed


def push_forward(
    tracer: Tracer, graph: Graph, inputs: Sequence[Handle], ts: Tangents, request: TangentRequest
) -> tuple[list[Handle], Tangents]:
    """The graph's outputs, and their tangents."""
    tape, inputs, outputs = replayed(tracer, graph, inputs, request.needs)
    seeds = [(x.key, t) for x, t in zip(inputs, ts, strict=True) if t is not None]
    sources = [x.key for x, needed in zip(inputs, request.needs, strict=True) if needed]
    targets = [y.key for y in outputs]
    found = tangents(Dispatcher(tracer), tape.entries, seeds, sources, targets, request.mode, request.upstream)
    return outputs, [found.get(y.key) if y.spec.is_float else None for y in outputs]


@cached_in_notes
def tangent_graph(graph: Graph, request: TangentRequest) -> PartialGraph:
    """From the graph's inputs, then their packed tangents, to those of its outputs."""
    tracer = Tracer()
    inputs = [tracer.placeholder(spec) for spec in graph.input_specs]
    ts = packed_placeholders(tracer, graph.input_specs, request.present, request.masked)
    return PartialGraph.of(tracer, packed(push_forward(tracer, graph, inputs, ts, request)[1]))
