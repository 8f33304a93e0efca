"""Custom rules: a function that the caller wrote stands in for a derived gradient, or a derived tangent.

What the function captured is no input, so its derivatives are still derived.
"""

from collections.abc import Sequence

from tapewire.executor.ir.graph import Graph
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.functions.tracing import STREAM, Trace, Traceable
from tapewire.gradients.masks.step import GradientRequest, Hazard, Mode, TangentRequest
from tapewire.gradients.transforms.custom import CustomRule, Flags
from tapewire.gradients.transforms.graphs import MaybeCotangents, PartialGraph, packed_placeholders, pull_back
from tapewire.gradients.transforms.tangents import push_forward
from tapewire.wire.errors import InvalidArgumentError, located


def custom_gradient(function: Traceable, gradient: Traceable, returns: int) -> CustomRule:
    return lambda graph, present, needs: _gradient_graph(graph, function, gradient, returns, present, needs)


def custom_tangent(function: Traceable, tangent: Traceable, returns: int) -> CustomRule:
    return lambda graph, present, _: _tangent_graph(graph, function, tangent, returns, present)


@cached_in_notes
def _gradient_graph(
    graph: Graph, function: Traceable, gradient: Traceable, returns: int, present: Flags, needs: Flags
) -> PartialGraph:
    count = len(graph.inputs) - len(function.captures)
    trace = Trace(graph.input_specs[:count], function.captures)
    inputs = [*trace.arguments, *trace.values()]
    request = GradientRequest.plain(present, [False] * count + list(needs[count:]))
    given = packed_placeholders(trace.tracer, graph.output_specs, request.present, request.masked)
    found: list[Handle | None] = [None] * len(inputs)
    if any(needs[count:]):
        found = [g and g.value.handle for g in pull_back(trace.tracer, graph, inputs, given, request)]
    with located(f"the custom gradient {gradient.name!r} of {function.name!r}"):
        results = trace.call(gradient, [*trace.arguments, *_or_zeros(trace, given, graph.output_specs[:returns])])
        _check(trace, function, results, graph.input_specs[:count], "gradient", "input")
    found[:count] = [result if needed else None for result, needed in zip(results, needs, strict=False)]
    return PartialGraph.of(trace.tracer, found)


@cached_in_notes
def _tangent_graph(graph: Graph, function: Traceable, tangent: Traceable, returns: int, present: Flags) -> PartialGraph:
    count = len(graph.inputs) - len(function.captures)
    trace = Trace(graph.input_specs[:count], function.captures)
    inputs = [*trace.arguments, *trace.values()]
    given = packed_placeholders(trace.tracer, graph.input_specs, present, [False] * len(present))
    found: list[Handle | None] = [None] * len(graph.outputs)
    if any(present[count:]):
        captured: MaybeCotangents = [*[None] * count, *given[count:]]
        request = TangentRequest.of(captured, [t is not None for t in captured], Mode.UNMASKED, Hazard.NONE)
        found = [t and t.value.handle for t in push_forward(trace.tracer, graph, inputs, captured, request)[1]]
    if any(present[:count]):
        with located(f"the custom tangent {tangent.name!r} of {function.name!r}"):
            results = trace.call(tangent, [*trace.arguments, *_or_zeros(trace, given, graph.input_specs[:count])])
            _check(trace, function, results, graph.output_specs[:returns], "tangent", "output")
        for k, (result, derived) in enumerate(zip(results, found, strict=False)):
            if graph.output_specs[k].is_float:
                found[k] = trace.dispatcher.op("AddV2", result, derived) if derived else result
    return PartialGraph.of(trace.tracer, found)


def _or_zeros(trace: Trace, seeds: MaybeCotangents, specs: Sequence[Spec]) -> list[Handle]:
    return [g.value.handle if g else trace.dispatcher.full(spec, 0) for g, spec in zip(seeds, specs, strict=False)]


def _check(
    trace: Trace, function: Traceable, results: Sequence[Handle], like: Sequence[Spec], kind: str, end: str
) -> None:
    if any(function.captures[i] is not STREAM for i in trace.written()):
        raise InvalidArgumentError(f"it writes a variable, which a {kind} must not.")
    if len(results) != len(like):
        raise InvalidArgumentError(f"it returns {len(results)} {kind}(s) for {len(like)} {end}(s).")
    for i, (result, spec) in enumerate(zip(results, like, strict=True)):
        if spec.is_float and result.spec is not spec:
            raise InvalidArgumentError(
                f"it returns {result.spec} for {end} {i}, which is {spec}; dtype and shape must match."
            )
