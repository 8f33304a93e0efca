"""Rules of the ops that run graphs. Each is another such op, so derivatives of any order follow."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from tapewire.executor.ir.graph import Graph, Tracer
from tapewire.executor.ir.graph_ops import CALL, COUNTED, IF, WHILE, bind_counted, bind_if, bind_scan, graph_of
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.masks.algebra import Cotangent, Mask, either, masked
from tapewire.gradients.masks.step import GradientRequest
from tapewire.gradients.registry import define
from tapewire.gradients.transforms.bodies import inlined, threaded
from tapewire.gradients.transforms.custom import custom_gradient_graph, custom_rules
from tapewire.gradients.transforms.graphs import (
    MaybeCotangents,
    PartialGraph,
    filled,
    gradient_graph,
    packed,
    spread,
    unpacked,
)
from tapewire.gradients.transforms.residuals import split

_REMEMBERED_COUNTS = 16


def operands(inputs: Sequence[Term], gs: MaybeCotangents) -> list[Handle]:
    """What a gradient graph or a tangent graph takes."""
    return [*(x.handle for x in inputs), *filter(None, packed(gs))]


def shared_results(alternatives: Sequence[PartialGraph], request: GradientRequest) -> list[bool]:
    """The packed results that several gradient graphs must all give, for one op to run any of them."""
    count = len(request.needs)
    values = [any(found.present[i] for found in alternatives) for i in range(count)]
    partial = [any(found.present[count + i] or not found.present[i] for found in alternatives) for i in range(count)]
    return values + [values[i] and partial[i] and bool(request.upstream[i]) for i in range(count)]


def _check_call(bound: BoundOp, present: Sequence[bool], needs: Sequence[bool]) -> None:
    if custom_gradient_graph(bound, present, needs) is None:
        gradient_graph(bound.attrs["graph"], GradientRequest.plain(present, needs))


def _call(gs: MaybeCotangents, inputs: Sequence[Term], bound: BoundOp, request: GradientRequest) -> MaybeCotangents:
    dispatcher, given = inputs[0].dispatcher, [g for g in gs if g is not None]
    if custom_rules(bound).checkpoint:  # as other tensors, so that the plan computes from them again, and only now
        inputs = [op("_After", x, given[0].value) for x in inputs]
    if (custom := custom_gradient_graph(bound, request.present, request.needs)) is None:
        derived = gradient_graph(bound.attrs["graph"], request)
        return unpacked(dispatcher, derived.call(dispatcher, operands(inputs, gs)))
    results = custom.call(dispatcher, [x.handle for x in (*inputs, *(g.value for g in given))])
    pairs = zip(results, request.upstream, strict=True)
    return [guessed(Term(dispatcher, found), given if hazard else ()) if found else None for found, hazard in pairs]


def guessed(result: Term, given: Sequence[Cotangent]) -> Cotangent:
    """A custom rule has no pattern. Its zero is taken as exact only where no unmasked seed came in."""
    if not given or any(g.mask is True for g in given) or result.handle.spec.shards:
        return Cotangent(result)
    reached: Mask = result != 0
    for value, mask in given:
        if value.handle.spec.shards:
            return Cotangent(result)
        reached = either(reached, mask if value.shape == result.shape else op("Any", mask))
    return Cotangent(masked(result, reached), reached)


def _past_first(request: GradientRequest) -> GradientRequest:
    return request._replace(needs=request.needs[1:], upstream=request.upstream[1:])


def _if(gs: MaybeCotangents, inputs: Sequence[Term], bound: BoundOp, request: GradientRequest) -> MaybeCotangents:
    dispatcher, request = inputs[0].dispatcher, _past_first(request)
    branches = [gradient_graph(threaded(branch, request.needs), request) for branch in bound.attrs.values()]
    present = _every_needed(request, shared_results(branches, request))
    graphs = [inlined(filled(branch, bound.inputs[1:], present)) for branch in branches]
    results = _backward_branch(dispatcher, graphs, operands(inputs, gs), len(inputs) - 1)
    return [None, *unpacked(dispatcher, spread(results, present))]


def _backward_branch(dispatcher: Dispatcher, graphs: Sequence[Graph], given: list[Handle], count: int) -> list[Handle]:
    """The If again, for each branch's residuals, and then an If of the gradients.

    A plan merges the first with the original. `given` is the condition, `count` inputs, and the cotangents.
    """
    # The inputs cost nothing to keep here, but a loop around the If would have to stack those that are read.
    splits = [split(graph, graph.inputs[count:], graph.outputs, graph.inputs[:count], ()) for graph in graphs]
    places = [dict(zip(graph.inputs[:count], range(1, count + 1), strict=True)) for graph in graphs]
    read = sorted({at[slot] for part, at in zip(splits, places, strict=True) for slot in part.residuals if slot in at})
    made = [[slot for slot in part.residuals if slot not in at] for part, at in zip(splits, places, strict=True)]
    specs = [[graph.specs[slot] for slot in slots] for graph, slots in zip(graphs, made, strict=True)]
    forward, backward = [], []
    for i, (graph, part) in enumerate(zip(graphs, splits, strict=True)):
        own = part._replace(residuals=made[i]).forward(graph.inputs[:count], [])
        present = [j == i for j, some in enumerate(specs) for _ in some]
        forward.append(_padded(own, specs[0] + specs[1], present))
        # The other branch's residuals get slots that nothing reads.
        others = range(len(graph.specs), len(graph.specs) + len(made[1 - i]))
        residuals = [*others, *made[i]] if i else [*made[i], *others]
        found = part.backward([*(graph.inputs[k - 1] for k in read), *residuals, *graph.inputs[count:]], graph.outputs)
        backward.append(dataclasses.replace(found, specs=[*graph.specs, *specs[1 - i]]))
    saved = dispatcher.apply(bind_if(*forward), given[: count + 1]) if any(made) else []
    return dispatcher.apply(bind_if(*backward), [given[0], *(given[k] for k in read), *saved, *given[count + 1 :]])


def _padded(graph: Graph, specs: Sequence[Spec], present: Sequence[bool]) -> Graph:
    """With zeros between its outputs."""
    tracer = Tracer()
    dispatcher = Dispatcher(tracer)
    found = spread(graph.replay(dispatcher, [tracer.placeholder(spec) for spec in graph.input_specs]), present)
    return tracer.graph([handle or dispatcher.full(spec, 0) for handle, spec in zip(found, specs, strict=True)])


def _every_needed(request: GradientRequest, present: Sequence[bool] | None = None) -> list[bool]:
    """A needed input that no gradient reaches gets zeros, which are masked."""
    count = len(request.needs)
    masks = [present is None or present[count + i] or not present[i] for i in range(count)]
    triples = zip(request.needs, request.upstream, masks, strict=True)
    return [*request.needs, *(needed and bool(hazard) and mask for needed, hazard, mask in triples)]


def _counted_gradient(
    family: Callable[[int], Graph], count: Term, inputs: Sequence[Term], gs: MaybeCotangents, request: GradientRequest
) -> MaybeCotangents:
    present = _every_needed(request)

    @functools.lru_cache(_REMEMBERED_COUNTS, typed=True)
    def gradient(turns: int) -> Graph:
        graph = family(turns)
        return filled(gradient_graph(graph, request), graph.input_specs, present)

    results = count.dispatcher.apply(bind_counted(gradient), operands([count, *inputs], gs))
    return unpacked(count.dispatcher, spread(results, present))


def _while(
    gs: MaybeCotangents, inputs: Sequence[Term], outputs: Sequence[Term], bound: BoundOp, request: GradientRequest
) -> MaybeCotangents:
    body = bound.attrs["body"]

    def repeated(turns: int) -> Graph:
        return graph_of(bind_scan(body, len(body.outputs), 0, turns))

    request = request._replace(present=request.present[:-1], masked=request.masked[:-1])
    return _counted_gradient(repeated, outputs[-1], inputs, gs[:-1], request)


def _counted(gs: MaybeCotangents, inputs: Sequence[Term], bound: BoundOp, request: GradientRequest) -> MaybeCotangents:
    return [None, *_counted_gradient(bound.attrs["family"], inputs[0], inputs[1:], gs, _past_first(request))]


define(CALL, _call, check=_check_call)
define(IF, _if)
define(WHILE, _while)
define(COUNTED, _counted)
