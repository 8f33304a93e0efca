"""Rules of the ops that run graphs. Each is another such op, so derivatives of any order follow."""

import functools
from collections.abc import Callable, Sequence

from tapewire.executor.dispatcher import Dispatcher, Term
from tapewire.executor.graph import Graph, Tracer
from tapewire.executor.graph_ops import CALL, COUNTED, IF, SCAN, WHILE, counted_site, if_site
from tapewire.executor.handles import Handle
from tapewire.executor.ops.record import Site
from tapewire.gradients.graphs import Sparse, gradient_graph, pull_back, scan, spread
from tapewire.gradients.registry import define

Flags = Sequence[bool]
Gradients = Sequence[Term | None]

_REMEMBERED_COUNTS = 16


def _handles(*groups: Gradients) -> list[Handle]:
    return [term.handle for group in groups for term in group if term is not None]


def _present(gs: Gradients) -> list[bool]:
    return [g is not None for g in gs]


def _terms(dispatcher: Dispatcher, handles: Sequence[Handle | None]) -> list[Term | None]:
    return [None if handle is None else Term(dispatcher, handle) for handle in handles]


def _call_gradient(site: Site, present: Flags, needs: Flags) -> Sparse:
    derive: Callable[[Graph, Flags, Flags], Sparse] = site.attrs["custom"] or gradient_graph
    return derive(site.attrs["graph"], present, needs)


def _call(gs: Gradients, inputs: Sequence[Term], site: Site, needs: Flags) -> Gradients:
    dispatcher = inputs[0].dispatcher
    return _terms(dispatcher, _call_gradient(site, _present(gs), needs).call(dispatcher, _handles(inputs, gs)))


def dense_gradient(graph: Graph, present: Flags, needs: Flags) -> Graph:
    """Like `gradient_graph`, with zeros for a needed input that no gradient reaches."""
    sparse, tracer = gradient_graph(graph, present, needs), Tracer()
    dispatcher = Dispatcher(tracer)
    found = sparse.call(dispatcher, [tracer.placeholder(spec) for spec in sparse.graph.input_specs])
    triples = zip(found, graph.input_specs, needs, strict=True)
    return tracer.graph([g or dispatcher.full(spec, 0) for g, spec, needed in triples if needed])


def _if(gs: Gradients, inputs: Sequence[Term], site: Site, needs: Flags) -> Gradients:
    dispatcher = inputs[0].dispatcher
    branches = (dense_gradient(branch, _present(gs), needs[1:]) for branch in site.attrs.values())
    return _terms(dispatcher, spread(dispatcher.apply(if_site(*branches), _handles(inputs, gs)), needs))


def _scan(gs: Gradients, inputs: Sequence[Term], outputs: Sequence[Term], site: Site, needs: Flags) -> Gradients:
    """A Scan the other way, which carries the carries' gradients and the whole inputs' running totals."""
    body, carries, rows = site.attrs["body"], site.attrs["carries"], site.attrs["rows"]
    dispatcher, specs, whole = inputs[0].dispatcher, body.input_specs, carries + rows
    carried = [i for i in range(carries) if specs[i].is_float]
    summed = [i for i in range(whole, len(specs)) if needs[i]]
    stacked = [i for i in range(carries, whole) if needs[i]]
    seeded = [k for k in range(carries, len(gs)) if gs[k] is not None]

    tracer = Tracer()
    gradients = {k: tracer.placeholder(specs[k]) for k in carried}
    totals = {i: tracer.placeholder(specs[i]) for i in summed}
    gradients |= {k: tracer.placeholder(body.output_specs[k]) for k in seeded}
    arguments = [tracer.placeholder(spec) for spec in specs]
    wanted = [*carried, *summed, *stacked]
    found = pull_back(
        tracer,
        body,
        arguments,
        list(map(gradients.get, range(len(gs)))),
        [i in wanted for i in range(len(specs))],
        totals,
    )
    turn = tracer.graph([found[i] or Dispatcher(tracer).full(specs[i], 0) for i in wanted])

    given = [None if g is None else g.handle for g in gs]
    start = [given[k] or dispatcher.full(specs[k], 0) for k in carried] + [dispatcher.full(specs[i], 0) for i in summed]
    history = outputs[len(outputs) - carries :]
    operands = start + _handles(gs[carries:], history, inputs[carries:])
    length, reverse = site.attrs["length"], site.attrs["reverse"]
    results = scan(dispatcher, turn, operands, len(start), len(seeded) + whole, length, not reverse)
    by_input = dict(zip(wanted, results, strict=True))
    return _terms(dispatcher, [by_input.get(i) for i in range(len(specs))])


def _counted_gradient(
    family: Callable[[int], Graph], count: Term, inputs: Sequence[Term], gs: Gradients, needs: Flags
) -> Gradients:
    present = _present(gs)

    @functools.lru_cache(_REMEMBERED_COUNTS)
    def gradient(turns: int) -> Graph:
        return dense_gradient(family(turns), present, needs)

    results = count.dispatcher.apply(counted_site(gradient), _handles([count], inputs, gs))
    return _terms(count.dispatcher, spread(results, needs))


def _while(gs: Gradients, inputs: Sequence[Term], outputs: Sequence[Term], site: Site, needs: Flags) -> Gradients:
    body = site.attrs["body"]

    def repeated(turns: int) -> Graph:
        tracer = Tracer()
        arguments = [tracer.placeholder(spec) for spec in body.input_specs]
        return tracer.graph(scan(Dispatcher(tracer), body, arguments, len(body.outputs), 0, turns))

    return _counted_gradient(repeated, outputs[-1], inputs, gs[:-1], needs)


def _counted(gs: Gradients, inputs: Sequence[Term], site: Site, needs: Flags) -> Gradients:
    return [None, *_counted_gradient(site.attrs["family"], inputs[0], inputs[1:], gs, needs[1:])]


define(CALL, _call, check=_call_gradient)
define(IF, _if)
define(SCAN, _scan)
define(WHILE, _while)
define(COUNTED, _counted)
