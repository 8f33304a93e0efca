"""Tangent rules of the ops that run graphs. A loop's is one loop, which carries each tangent beside its value."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tapewire.executor.ir.graph import Graph, Tracer
from tapewire.executor.ir.graph_ops import (
    CALL,
    COUNTED,
    IF,
    SCAN,
    WHILE,
    bind_call,
    bind_counted,
    bind_if,
    bind_while,
    graph_of,
)
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.ops.parallel import bind_mapped
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.forward.families import Tangents
from tapewire.gradients.masks.algebra import Tangent, in_full
from tapewire.gradients.masks.step import Mode, TangentRequest
from tapewire.gradients.masks.table import hazard_of
from tapewire.gradients.registry import MAPPED, define_tangent
from tapewire.gradients.rules.graphs import guessed, operands
from tapewire.gradients.transforms.custom import CustomRules, custom_rules, custom_tangent_graph
from tapewire.gradients.transforms.graphs import (
    PartialGraph,
    filled,
    packed,
    packed_placeholders,
    scan,
    spread,
    unpacked,
)
from tapewire.gradients.transforms.tangents import push_forward, tangent_graph

_REMEMBERED_COUNTS = 16


def _call(ts: Tangents, inputs: Sequence[Term], bound: BoundOp, request: TangentRequest) -> Tangents:
    dispatcher = inputs[0].dispatcher
    if (custom := custom_tangent_graph(bound, request.present)) is None:
        graph, present = tangent_graph(bound.attrs["graph"], request)
        call = bind_call(graph, CustomRules(checkpoint=True) if custom_rules(bound).checkpoint else None)
        return unpacked(dispatcher, spread(dispatcher.apply(call, operands(inputs, ts)), present))
    given = [t for t in ts if t is not None]
    results = custom.call(dispatcher, [x.handle for x in (*inputs, *(t.value for t in given))])
    return [guessed(Term(dispatcher, found), given) if found else None for found in results]


def _past_first(request: TangentRequest) -> TangentRequest:
    return request._replace(present=request.present[1:], masked=request.masked[1:], needs=request.needs[1:])


def _shared_results(alternatives: Sequence[PartialGraph], mode: Mode) -> list[bool]:
    """The packed results that several tangent graphs must all give, for one op to run any of them."""
    count = len(alternatives[0].present) // 2
    values = [any(found.present[k] for found in alternatives) for k in range(count)]
    partial = [any(found.present[count + k] or not found.present[k] for found in alternatives) for k in range(count)]
    return values + [values[k] and partial[k] and mode is Mode.MASKED for k in range(count)]


def _if(ts: Tangents, inputs: Sequence[Term], bound: BoundOp, request: TangentRequest) -> Tangents:
    dispatcher = inputs[0].dispatcher
    branches = [tangent_graph(branch, _past_first(request)) for branch in bound.attrs.values()]
    present = _shared_results(branches, request.mode)
    choice = bind_if(*(filled(branch, bound.outputs, present) for branch in branches))
    return unpacked(dispatcher, spread(dispatcher.apply(choice, operands(inputs, ts)), present))


def _mapped(ts: Tangents, inputs: Sequence[Term], bound: BoundOp, request: TangentRequest) -> Tangents:
    dispatcher, bound_ops, given = inputs[0].dispatcher, bound.attrs["bound_ops"], operands(inputs, ts)
    each = [tangent_graph(graph_of(inner), request) for inner in bound_ops]
    if not any(present := _shared_results(each, request.mode)):
        return [None] * len(bound.outputs)
    calls = [bind_call(filled(found, inner.outputs, present)) for found, inner in zip(each, bound_ops, strict=True)]
    return unpacked(dispatcher, spread(dispatcher.apply(bind_mapped(calls, [x.spec for x in given]), given), present))


def _counted(ts: Tangents, inputs: Sequence[Term], bound: BoundOp, request: TangentRequest) -> Tangents:
    dispatcher, floats = inputs[0].dispatcher, [spec.is_float for spec in bound.outputs]
    present = floats + [here and request.mode is Mode.MASKED for here in floats]

    @functools.lru_cache(_REMEMBERED_COUNTS, typed=True)
    def family(turns: int) -> Graph:
        return filled(tangent_graph(bound.attrs["family"](turns), _past_first(request)), bound.outputs, present)

    return unpacked(dispatcher, spread(dispatcher.apply(bind_counted(family), operands(inputs, ts)), present))


class _Turn(NamedTuple):
    """A loop's body with tangents. Its carries, rows and whole inputs are each followed by their packed tangents."""

    graph: Graph
    # With the tangents and masks that the carries come to have in any turn.
    request: TangentRequest
    # Which packed tangents of the stacked results follow the carries'.
    stacked: list[bool]


def _parts(carries: int, rows: int) -> list[slice]:
    return [slice(carries), slice(carries, carries + rows), slice(carries + rows, None)]


def _carried(dispatcher: Dispatcher, ts: Tangents, specs: Sequence[Spec], request: TangentRequest) -> list[Handle]:
    """The carries' tangents, packed just as the request says."""
    full = [t or Tangent(Term(dispatcher, dispatcher.full(x, 0)), False) for t, x in zip(ts, specs, strict=False)]
    values = [t.value for t, here in zip(full, request.present, strict=False) if here]
    masks = [in_full(t.mask, x, dispatcher) for t, x, here in zip(full, specs, request.masked, strict=False) if here]
    return [x.handle for x in values + masks]


@cached_in_notes
def _turn(body: Graph, carries: int, rows: int, request: TangentRequest) -> _Turn:
    tracer, specs = Tracer(), body.input_specs
    inputs, ts = list[Handle](), list[Tangent | None]()
    for part in _parts(carries, rows):
        inputs += [tracer.placeholder(spec) for spec in specs[part]]
        ts += packed_placeholders(tracer, specs[part], request.present[part], request.masked[part])
    outputs, found = push_forward(tracer, body, inputs, ts, request)
    present, with_mask = list(request.present), list(request.masked)
    for k, t in enumerate(found[:carries]):
        present[k] |= t is not None
        partial = t is None or t.mask is not True or not request.present[k]
        with_mask[k] |= present[k] and partial and request.mode is Mode.MASKED
    if (widened := request._replace(present=tuple(present), masked=tuple(with_mask))) != request:
        return _turn(body, carries, rows, widened)
    stacked = packed(found[carries:])
    results = [*outputs[:carries], *_carried(Dispatcher(tracer), found[:carries], specs, request)]
    return _Turn(tracer.graph([*results, *filter(None, stacked)]), request, [x is not None for x in stacked])


def _loop(ts: Tangents, inputs: Sequence[Term], bound: BoundOp, request: TangentRequest) -> Tangents:
    dispatcher, attrs, body = inputs[0].dispatcher, bound.attrs, bound.attrs["body"]
    carries, rows = attrs.get("carries", len(body.outputs)), attrs.get("rows", 0)
    # A carry comes from the turn before, and so from everything.
    needs = (*(spec.is_float for spec in bound.inputs[:carries]), *request.needs[carries:])
    worst = max(request.upstream, hazard_of(body)) if request.mode is Mode.MASKED else request.upstream
    turn = _turn(body, carries, rows, request._replace(needs=needs, upstream=worst))
    state = [x.handle for x in inputs[:carries]] + _carried(dispatcher, ts[:carries], bound.inputs, turn.request)
    cut, whole = (operands(inputs[part], ts[part]) for part in _parts(carries, rows)[1:])
    if bound.op is SCAN:
        given = state + cut + whole
        results = scan(dispatcher, turn.graph, given, len(state), len(cut), attrs["length"], attrs["reverse"])
    else:
        results = dispatcher.apply(bind_while(turn.graph, attrs["max_iterations"]), state + whole)
    final = spread(results[carries : len(state)], turn.request.present[:carries] + turn.request.masked[:carries])
    rest = unpacked(dispatcher, spread(results[len(state) :], turn.stacked)) if bound.op is SCAN else [None]
    return [*unpacked(dispatcher, final), *rest]


define_tangent(CALL, _call)
define_tangent(IF, _if)
define_tangent(MAPPED, _mapped)
define_tangent(COUNTED, _counted)
define_tangent(SCAN, _loop)
define_tangent(WHILE, _loop)
