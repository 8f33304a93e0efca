"""The rule of Scan: a Scan the other way, which carries the carries' gradients and the whole inputs' totals."""

from collections.abc import Sequence
from typing import NamedTuple

from tapewire.executor.ir.graph import Graph, Tracer
from tapewire.executor.ir.graph_ops import SCAN, loop_of, unchanged
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.masks.algebra import Cotangent, in_full
from tapewire.gradients.masks.step import GradientRequest, Hazard, Mode
from tapewire.gradients.masks.table import hazard_of
from tapewire.gradients.registry import define
from tapewire.gradients.transforms.bodies import inlined, returning, threaded, with_invariants_outside
from tapewire.gradients.transforms.graphs import (
    MaybeCotangents,
    gradient_graph,
    packed,
    packed_placeholders,
    unpacked,
    with_pull_back,
)
from tapewire.gradients.transforms.residuals import split
from tapewire.gradients.transforms.undoing import logged_slots, undo_logs, undoing, with_log
from tapewire.wire.dtypes import BOOL


class _Turn(NamedTuple):
    """One turn backwards. It carries a gradient for each `threaded` input, then a mask for each `tracked` one.

    Its graph takes those, the stacked results' cotangents and the body's inputs. It gives the body's next carries,
    what it carries, and the rows' gradients.
    """

    graph: Graph
    # The inputs whose masks came out of the turn false anywhere.
    masked: list[int]


class _Reversal:
    """Sorts a Scan's inputs by how their gradients travel, and traces its body's gradient."""

    def __init__(self, bound: BoundOp, request: GradientRequest) -> None:
        self.loop = loop = loop_of(bound)
        self.specs, self.carries = loop.body.input_specs, loop.carries
        self.whole = self.carries + loop.rows
        same = unchanged(loop.body)
        self.changing = [k for k in range(self.carries) if same.get(k) != k]
        floats = (k for k in range(self.carries) if self.specs[k].is_float)
        self.carried = [k for k in floats if k in self.changing or request.needs[k]]
        self.summed = [i for i in range(self.whole, len(self.specs)) if request.needs[i]]
        self.stacked = [i for i in range(self.carries, self.whole) if request.needs[i]]
        self.threaded = self.carried + self.summed
        # A carry comes from the turn before, and so from everything.
        own = Hazard.NONE if request.mode is Mode.UNMASKED else hazard_of(loop.body)
        worst = max([own, *request.upstream])
        positions = range(len(self.specs))
        self.request = request._replace(
            needs=tuple(i in self.threaded or i in self.stacked for i in positions),
            upstream=tuple(worst if i in self.changing else request.upstream[i] for i in positions),
            past_pole=request.past_pole or own is Hazard.POLE,
        )
        # A whole input's total so far comes in as the gradient of a further result.
        self._body = threaded(returning(loop.body, self.summed), self.request.needs)

    def turn(self, tracked: Sequence[int]) -> _Turn:
        tracer = Tracer()
        plain, request = Dispatcher(tracer), self.request
        values = {i: tracer.placeholder(self.specs[i]) for i in self.threaded}
        masks = {i: tracer.placeholder(self.specs[i].with_dtype(BOOL)) for i in tracked}
        past = slice(self.carries, None)
        rows = packed_placeholders(tracer, self.loop.stacked, request.present[past], request.masked[past])
        arguments = [tracer.placeholder(spec) for spec in self.specs]
        carried, totals = (
            unpacked(plain, [table.get(i) for table in (values, masks) for i in positions])
            for positions in (range(self.carries), self.summed)
        )
        following, found = with_pull_back(tracer, self._body, arguments, carried + rows + totals, request)
        results = {i: found[i] or _nothing(plain, self.specs[i]) for i in self.threaded + self.stacked}
        unsure = () if self.loop.surely_turns else self.summed  # with no turn, nothing reaches them
        masked = [i for i, g in results.items() if (g.mask is not True or i in unsure) and request.upstream[i]]

        def mask(i: int) -> Handle:
            if i in self.summed and i not in masked:  # left as it is, so that the loop need not carry it
                return masks[i]
            return in_full(results[i].mask, self.specs[i], plain).handle

        outputs = [*following[: self.carries], *(results[i].value.handle for i in self.threaded), *map(mask, tracked)]
        outputs += [*(results[i].value.handle for i in self.stacked), *(mask(i) for i in self.stacked if i in masked)]
        return _Turn(tracer.graph(outputs), masked)

    def issue(
        self, dispatcher: Dispatcher, turn: Graph, state: list[Handle], seeds: list[Handle], inputs: list[Handle]
    ) -> list[Handle]:
        """The Scan again, to stack its residuals, and then the turns backwards.

        A plan merges the first with the original.
        """
        loop, graph = self.loop, inlined(turn)
        cotangents, primals = graph.inputs[: -len(inputs)], graph.inputs[-len(inputs) :]
        following, gradients = graph.outputs[: self.carries], graph.outputs[self.carries :]
        cut = range(self.carries, self.whole)
        parts = split(graph, cotangents, gradients, [primals[k] for k in self.changing], [primals[i] for i in cut])
        logs = undo_logs(graph, [(k, primals[k], following[k]) for k in self.changing if primals[k] in parts.residuals])
        undone, logged = [log.slot for log in logs], logged_slots(logs)
        residuals = [slot for slot in parts.residuals if slot not in undone]
        results: list[Handle] = []
        if parts.residuals:
            # The unchanged carries must be seen to be so, whatever reshapes they have been through.
            following = [slot if k in self.changing else primals[k] for k, slot in enumerate(following)]
            body = parts._replace(residuals=residuals + logged).forward(primals, following)
            results = dispatcher.apply(loop._replace(body=with_log(body, logs) if logs else body).bound(), inputs)
        saved, log_rows = results[self.carries :][: len(residuals)], results[self.carries + len(residuals) :]

        read = sorted((i for i, slot in enumerate(primals) if slot in parts.read), key=lambda i: i not in cut)
        count = len(state)
        slots = [*cotangents[:count], *undone, *cotangents[count:], *residuals, *(primals[i] for i in read)]
        body = parts.backward(slots, gradients)
        body = undoing(body, logs, count, [x.spec.row() for x in log_rows]) if logs else body
        rows = [*log_rows, *seeds, *saved, *(inputs[i] for i in read if i in cut)]
        backward = loop._replace(body=body, carries=count + len(logs), rows=len(rows), reverse=not loop.reverse)
        given = [*state, *(results[log.carry] for log in logs), *rows, *(inputs[i] for i in read if i not in cut)]
        found = dispatcher.apply(backward.bound(), given)
        return found[:count] + found[backward.carries :]


def _nothing(dispatcher: Dispatcher, spec: Spec) -> Cotangent:
    return Cotangent(Term(dispatcher, dispatcher.full(spec, 0)), False)


def _scan(gs: MaybeCotangents, inputs: Sequence[Term], bound: BoundOp, request: GradientRequest) -> MaybeCotangents:
    dispatcher = inputs[0].dispatcher
    if graph := with_invariants_outside(bound):
        given = [*(x.handle for x in inputs), *filter(None, packed(gs))]
        return unpacked(dispatcher, gradient_graph(graph, request).call(dispatcher, given))
    reversal = _Reversal(bound, request)
    specs, carries, carried, stacked = reversal.specs, reversal.carries, reversal.threaded, reversal.stacked
    start = {i: (gs[i] if i < carries else None) or _nothing(dispatcher, specs[i]) for i in carried}
    at_risk = [i for i in carried if reversal.request.upstream[i]]
    tracked = [i for i in at_risk if start[i].mask is not True]
    turn = reversal.turn(tracked)
    if any(i in turn.masked and i not in tracked for i in carried):
        turn = reversal.turn(tracked := at_risk)

    state = [start[i].value.handle for i in carried]
    state += [in_full(start[i].mask, specs[i], dispatcher).handle for i in tracked]
    seeds = list(filter(None, packed(gs[carries:])))
    results = iter(reversal.issue(dispatcher, turn.graph, state, seeds, [x.handle for x in inputs]))

    values = dict(zip(carried, results, strict=False))
    masks = dict(zip(tracked, results, strict=False))
    values.update(zip(stacked, results, strict=False))
    masks.update(zip((i for i in stacked if i in turn.masked), results, strict=True))
    masks = {i: mask for i, mask in masks.items() if i < carries or i in turn.masked}
    return unpacked(dispatcher, [table.get(i) for table in (values, masks) for i in range(len(specs))])


define(SCAN, _scan)
