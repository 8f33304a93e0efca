"""Rules of the ops that run graphs. Each is another such op, so derivatives of any order follow."""

import functools
from collections.abc import Callable, Sequence

from tapewire.executor.ir.graph import Graph, Tracer
from tapewire.executor.ir.graph_ops import CALL, COUNTED, IF, WHILE, bind_counted, bind_if
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.masks.algebra import Cotangent, Mask, either, masked
from tapewire.gradients.masks.step import GradientRequest
from tapewire.gradients.registry import define
from tapewire.gradients.transforms.custom import custom_gradient_graph, custom_rules
from tapewire.gradients.transforms.graphs import (
    MaybeCotangents,
    PartialGraph,
    filled,
    gradient_graph,
    packed,
    scan,
    spread,
    unpacked,
)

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
    branches = [gradient_graph(branch, request) for branch in bound.attrs.values()]
    present = _every_needed(request, shared_results(branches, request))
    choice = bind_if(*(filled(branch, bound.inputs[1:], present) for branch in branches))
    return [None, *unpacked(dispatcher, spread(dispatcher.apply(choice, operands(inputs, gs)), present))]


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

    @functools.lru_cache(_REMEMBERED_COUNTS)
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
        tracer = Tracer()
        arguments = [tracer.placeholder(spec) for spec in body.input_specs]
        return tracer.graph(scan(Dispatcher(tracer), body, arguments, len(body.outputs), 0, turns))

    request = request._replace(present=request.present[:-1], masked=request.masked[:-1])
    return _counted_gradient(repeated, outputs[-1], inputs, gs[:-1], request)


def _counted(gs: MaybeCotangents, inputs: Sequence[Term], bound: BoundOp, request: GradientRequest) -> MaybeCotangents:
    return [None, *_counted_gradient(bound.attrs["family"], inputs[0], inputs[1:], gs, _past_first(request))]


define(CALL, _call, check=_check_call)
define(IF, _if)
define(WHILE, _while)
define(COUNTED, _counted)
