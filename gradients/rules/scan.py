"""The rule of Scan: a Scan the other way, which carries the carries' gradients and the whole inputs' totals."""

from collections.abc import Sequence
from typing import NamedTuple

from tapewire.executor.ir.graph import Graph, Tracer
from tapewire.executor.ir.graph_ops import SCAN
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.masks.algebra import Cotangent, in_full
from tapewire.gradients.masks.step import GradientRequest, Hazard, Mode
from tapewire.gradients.masks.table import hazard_of
from tapewire.gradients.registry import define
from tapewire.gradients.transforms.graphs import MaybeCotangents, packed, packed_placeholders, pull_back, scan, unpacked
from tapewire.wire.dtypes import BOOL


class _Turn(NamedTuple):
    """One turn backwards. It carries a gradient for each `threaded` input, then a mask for each `tracked` one."""

    graph: Graph
    # The inputs whose masks came out of the turn false anywhere.
    masked: list[int]


class _Reversal:
    """Sorts a Scan's inputs by how their gradients travel, and traces its body's gradient."""

    def __init__(self, bound: BoundOp, request: GradientRequest) -> None:
        self.body: Graph = bound.attrs["body"]
        self.specs, self.carries = self.body.input_specs, bound.attrs["carries"]
        self.whole = self.carries + bound.attrs["rows"]
        self.carried = [i for i in range(self.carries) if self.specs[i].is_float]
        self.summed = [i for i in range(self.whole, len(self.specs)) if request.needs[i]]
        self.stacked = [i for i in range(self.carries, self.whole) if request.needs[i]]
        self.threaded = self.carried + self.summed
        # A carry comes from the turn before, and so from everything.
        own = Hazard.NONE if request.mode is Mode.UNMASKED else hazard_of(self.body)
        worst = max([own, *request.upstream])
        positions = range(len(self.specs))
        self.request = request._replace(
            needs=tuple(i in self.threaded or i in self.stacked for i in positions),
            upstream=tuple(worst if i < self.carries else request.upstream[i] for i in positions),
            past_pole=request.past_pole or own is Hazard.POLE,
        )

    def turn(self, tracked: Sequence[int]) -> _Turn:
        tracer = Tracer()
        plain, request = Dispatcher(tracer), self.request
        values = {i: tracer.placeholder(self.specs[i]) for i in self.threaded}
        masks = {i: tracer.placeholder(self.specs[i].with_dtype(BOOL)) for i in tracked}
        past = slice(self.carries, None)
        rows = packed_placeholders(tracer, self.body.output_specs[past], request.present[past], request.masked[past])
        arguments = [tracer.placeholder(spec) for spec in self.specs]
        carried = unpacked(plain, [table.get(k) for table in (values, masks) for k in range(self.carries)])
        totals = {i: Cotangent(Term(plain, values[i]), i not in masks or Term(plain, masks[i])) for i in self.summed}
        found = pull_back(tracer, self.body, arguments, carried + rows, request, totals)
        results = {i: found[i] or _nothing(plain, self.specs[i]) for i in self.threaded + self.stacked}
        masked = [i for i, g in results.items() if g.mask is not True and request.upstream[i]]

        def mask(i: int) -> Handle:
            if i in self.summed and i not in masked:  # left as it is, so that the loop need not carry it
                return masks[i]
            return in_full(results[i].mask, self.specs[i], plain).handle

        outputs = [*(results[i].value.handle for i in self.threaded), *map(mask, tracked)]
        outputs += [*(results[i].value.handle for i in self.stacked), *(mask(i) for i in self.stacked if i in masked)]
        return _Turn(tracer.graph(outputs), masked)


def _nothing(dispatcher: Dispatcher, spec: Spec) -> Cotangent:
    return Cotangent(Term(dispatcher, dispatcher.full(spec, 0)), False)


def _scan(
    gs: MaybeCotangents, inputs: Sequence[Term], outputs: Sequence[Term], bound: BoundOp, request: GradientRequest
) -> MaybeCotangents:
    dispatcher, reversal = inputs[0].dispatcher, _Reversal(bound, request)
    specs, carries, threaded, stacked = reversal.specs, reversal.carries, reversal.threaded, reversal.stacked
    start = {i: (gs[i] if i < carries else None) or _nothing(dispatcher, specs[i]) for i in threaded}
    at_risk = [i for i in threaded if reversal.request.upstream[i]]
    tracked = [i for i in at_risk if start[i].mask is not True]
    turn = reversal.turn(tracked)
    if any(i in turn.masked and i not in tracked for i in threaded):
        turn = reversal.turn(tracked := at_risk)

    state = [start[i].value.handle for i in threaded]
    state += [in_full(start[i].mask, specs[i], dispatcher).handle for i in tracked]
    seeds = list(filter(None, packed(gs[carries:])))
    primals = [x.handle for x in (*outputs[len(outputs) - carries :], *inputs[carries:])]
    length, reverse = bound.attrs["length"], bound.attrs["reverse"]
    rows = len(seeds) + reversal.whole
    results = iter(scan(dispatcher, turn.graph, state + seeds + primals, len(state), rows, length, not reverse))

    values = dict(zip(threaded, results, strict=False))
    masks = dict(zip(tracked, results, strict=False))
    values.update(zip(stacked, results, strict=False))
    masks.update(zip((i for i in stacked if i in turn.masked), results, strict=True))
    masks = {i: mask for i, mask in masks.items() if i < carries or i in turn.masked}
    return unpacked(dispatcher, [table.get(i) for table in (values, masks) for i in range(len(specs))])


define(SCAN, _scan)
