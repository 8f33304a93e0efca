"""Batching rules of calls, branches and loops.

Where a condition is batched, every slice runs both branches, or every turn, and keeps what is its own. That is done
only if no op can fail, since a slice might fail on a way that it does not take. Otherwise the slices go one by one.
"""

import functools
from collections.abc import Sequence
from typing import Any

from tapewire.executor.ir.graph import Graph, Tracer
from tapewire.executor.ir.graph_ops import (
    CALL,
    COUNT,
    COUNTED,
    IF,
    SCAN,
    WHILE,
    bind_call,
    bind_counted,
    bind_if,
    bind_scan,
    bind_while,
)
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.transforms.batching.batcher import (
    Batchable,
    BatchedGraph,
    BatchedOp,
    Flags,
    batch_ops,
    batched_graph,
    batched_placeholders,
    moved,
    rule,
    stacked,
)
from tapewire.gradients.transforms.custom import CustomRule, custom_rules
from tapewire.gradients.transforms.graphs import PartialGraph

_REMEMBERED_COUNTS = 16


def _issued(call: BatchedOp, bound: BoundOp, inputs: Sequence[Term], batched: Sequence[bool]) -> list[Batchable]:
    results = call.dispatcher.apply(bound, [x.handle for x in inputs])
    return [Batchable(*pair) for pair in zip(results, batched, strict=True)]


def _given(call: BatchedOp) -> list[Batchable]:
    return [Batchable(x.handle, batched) for x, batched in zip(call.inputs, call.batched, strict=True)]


@rule(CALL)
def _call(call: BatchedOp) -> list[Batchable]:
    if call.attrs["custom"] is None:
        return batch_ops(call.dispatcher, call.attrs["graph"], _given(call), call.size)
    return _issued(
        call, _custom_call(call.bound, call.batched, call.size), call.inputs, [True] * len(call.bound.outputs)
    )


@cached_in_notes
def _custom_call(bound: BoundOp, batched: Flags, size: int) -> BoundOp:
    """Each slice follows the custom rules. A shared input's gradient is the sum of theirs."""
    graph = bound.attrs["graph"]

    def batched_rule(custom: CustomRule, is_gradient: bool) -> CustomRule:
        @functools.cache
        def for_batch(_: Graph, present: Flags, needs: Flags) -> PartialGraph:
            one = custom(graph, present, needs)
            seeds = [is_gradient or batched[i] for i, here in enumerate(present) if here]
            tracer = Tracer()
            dispatcher = Dispatcher(tracer)
            inputs = batched_placeholders(tracer, one.graph, (*batched, *seeds), size)
            results = [stacked(dispatcher, y, size) for y in batch_ops(dispatcher, one.graph, inputs, size)]
            shared = [is_gradient and not batched[i] for i, here in enumerate(one.present) if here]
            results = [
                dispatcher.op("Sum", y, axis=0) if summed else y for y, summed in zip(results, shared, strict=True)
            ]
            return one._replace(graph=tracer.graph(results))

        return for_batch

    every = (True,) * len(bound.outputs)
    return bind_call(batched_graph(graph, batched, size, every).graph, custom_rules(bound).changed(batched_rule))


def _chosen(condition: Term, then: Term, otherwise: Term) -> Term:
    found: Term = op("SelectV2", condition.reshape(-1, *[1] * (then.ndim - 1)), then, otherwise)
    return found


@rule(IF)
def _if(call: BatchedOp) -> Any:
    branches, batched, size, dispatcher = list(call.attrs.values()), call.batched[1:], call.size, call.dispatcher
    if not call.batched[0]:
        either = tuple(map(max, *(batched_graph(branch, batched, size).batched for branch in branches)))
        choice = bind_if(*(batched_graph(branch, batched, size, either).graph for branch in branches))
        return _issued(call, choice, call.inputs, either)
    if call.bound.may_fail:
        return None
    pairs = zip(*(batch_ops(dispatcher, branch, _given(call)[1:], size) for branch in branches), strict=True)
    return [_chosen(call.inputs[0], *(Term(dispatcher, stacked(dispatcher, y, size)) for y in pair)) for pair in pairs]


def _turn(body: Graph, batched: Flags, carries: int, size: int) -> BatchedGraph:
    """A carry is batched from the start if it becomes so in any turn."""
    while True:
        found = batched_graph(body, batched, size).batched
        if (widened := (*map(max, batched[:carries], found), *batched[carries:])) == batched:
            return batched_graph(body, batched, size, (*batched[:carries], *found[carries:]))
        batched = widened


def _starts(call: BatchedOp, carried: Sequence[bool]) -> list[Term]:
    return [call.stacked(i) if batched else call.inputs[i] for i, batched in enumerate(carried)]


@rule(SCAN)
def _scan(call: BatchedOp) -> list[Batchable]:
    carries, rows, length, reverse = (call.attrs[name] for name in ("carries", "rows", "length", "reverse"))
    body, batched = _turn(call.attrs["body"], call.batched, carries, call.size)
    cut = [moved(call.inputs[i], 0, 1) if call.batched[i] else call.inputs[i] for i in range(carries, carries + rows)]
    inputs = [*_starts(call, batched[:carries]), *cut, *call.inputs[carries + rows :]]
    results = _issued(call, bind_scan(body, carries, rows, length, reverse), inputs, batched)
    for k, y in enumerate(results[carries:], carries):
        if y.batched:
            results[k] = Batchable(moved(Term(call.dispatcher, y.handle), 1, 0).handle, True)
    return results


@rule(WHILE)
def _while(call: BatchedOp) -> Any:
    body, limit, size = call.attrs["body"], call.attrs["max_iterations"], call.size
    carries = len(body.outputs)
    turn, batched = _turn(body, call.batched, carries, size)
    if not batched[0]:
        inputs = [*_starts(call, batched), *call.inputs[carries:]]
        return _issued(call, bind_while(turn, limit), inputs, [*batched, False])
    if body.may_fail:
        return None
    state = _starts(call, [True] * carries)
    inputs = [op("Any", state[0]), *state, state[0].full(COUNT.stacked(size), 0), *call.inputs[carries:]]
    loop = bind_while(_lockstep(body, call.batched[carries:], size), limit)
    return _issued(call, loop, inputs, [False, *[True] * (carries + 1), False])[1:-1]


@cached_in_notes
def _lockstep(body: Graph, whole: Flags, size: int) -> Graph:
    """One turn of the slices that still run. It carries whether any does, their carries, and their counts."""
    tracer, carries = Tracer(), len(body.outputs)
    dispatcher = Dispatcher(tracer)
    tracer.placeholder(body.input_specs[0])
    state = [Term(dispatcher, tracer.placeholder(x.stacked(size))) for x in (*body.output_specs, COUNT)]
    turn = batched_graph(body, (True,) * carries + whole, size, (True,) * carries).graph
    inputs: list[Handle] = [x.handle for x in state[:-1]] + [tracer.placeholder(x) for x in turn.input_specs[carries:]]
    following = [*(Term(dispatcher, y) for y in turn.replay(dispatcher, inputs)), state[-1] + 1]
    kept = [_chosen(state[0], new, old) for new, old in zip(following, state, strict=True)]
    return tracer.graph([x.handle for x in (op("Any", kept[0]), *kept)])


@rule(COUNTED)
def _counted(call: BatchedOp) -> Any:
    if call.batched[0]:
        return None
    family, batched, size, every = call.attrs["family"], call.batched[1:], call.size, (True,) * len(call.bound.outputs)

    @functools.lru_cache(_REMEMBERED_COUNTS, typed=True)
    def for_batch(turns: int) -> Graph:
        return batched_graph(family(turns), batched, size, every).graph

    return _issued(call, bind_counted(for_batch), call.inputs, every)
