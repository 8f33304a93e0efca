"""Gradients of graphs, which are graphs: the ops are replayed under a tape, and its backward pass is traced."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tapewire.executor.dispatcher import Dispatcher
from tapewire.executor.graph import Graph, Tracer
from tapewire.executor.graph_ops import CALL, call_site, scan_site
from tapewire.executor.handles import Handle
from tapewire.gradients.backward import backward
from tapewire.gradients.tape import Tape

MaybeHandles = Sequence[Handle | None]


def pull_back(
    tracer: Tracer,
    graph: Graph,
    inputs: Sequence[Handle],
    gradients: MaybeHandles,
    needs: Sequence[bool],
    totals: Mapping[int, Handle] | None = None,
) -> list[Handle | None]:
    """The gradient of each needed input, added to its entry in `totals` if it has one.

    The forward ops are traced again. Where a plan holds both copies, it keeps one.
    """
    tape, plain = Tape(), Dispatcher(tracer)
    inputs = [plain.op("Identity", handle) for handle in inputs]
    sources = [handle for handle, needed in zip(inputs, needs, strict=True) if needed]
    for handle in sources:
        tape.watch(handle)
    outputs = graph.replay(Dispatcher(tracer, [tape]), inputs)
    seeds = [(inputs[i].key, total) for i, total in (totals or {}).items()]
    seeds += [(y.key, g) for y, g in zip(outputs, gradients, strict=True) if g is not None]
    found = iter(backward(plain, tape.entries, seeds, [handle.key for handle in sources]))
    return [next(found) if needed else None for needed in needs]


class Sparse(NamedTuple):
    """A graph whose outputs fill the positions in `present`; the other positions are null."""

    graph: Graph
    present: Sequence[bool]

    @classmethod
    def of(cls, tracer: Tracer, results: MaybeHandles) -> "Sparse":
        return cls(tracer.graph([h for h in results if h is not None]), [h is not None for h in results])

    def call(self, dispatcher: Dispatcher, inputs: Sequence[Handle]) -> list[Handle | None]:
        return spread(dispatcher.apply(call_site(self.graph), list(inputs)), self.present)


def spread(handles: Sequence[Handle], present: Sequence[bool]) -> list[Handle | None]:
    remaining = iter(handles)
    return [next(remaining) if here else None for here in present]


def gradient_placeholders(tracer: Tracer, graph: Graph, present: Sequence[bool]) -> list[Handle | None]:
    return [tracer.placeholder(spec) if here else None for spec, here in zip(graph.output_specs, present, strict=True)]


def gradient_graph(graph: Graph, present: Sequence[bool], needs: Sequence[bool]) -> Sparse:
    """From the graph's inputs, then the gradients of the `present` outputs, to those of its inputs."""
    key = (gradient_graph, tuple(present), tuple(needs))
    if key not in graph.notes:
        tracer = Tracer()
        inputs = [tracer.placeholder(spec) for spec in graph.input_specs]
        gradients = gradient_placeholders(tracer, graph, present)
        graph.notes[key] = Sparse.of(tracer, pull_back(tracer, graph, inputs, gradients, needs))
    found: Sparse = graph.notes[key]
    return found


def unchanged(graph: Graph) -> dict[int, int]:
    """The outputs that are simply one of the inputs, by position."""
    origin = {slot: i for i, slot in enumerate(graph.inputs)}
    for site, reads, writes in graph.steps:
        through = {}
        if site.op.name in ("Identity", "IdentityN"):
            through = {k: k for k in range(len(writes))}
        elif site.op is CALL and site.attrs["custom"] is None:
            through = unchanged(site.attrs["graph"])
        origin |= {writes[k]: origin[reads[i]] for k, i in through.items() if reads[i] in origin}
    return {k: origin[slot] for k, slot in enumerate(graph.outputs) if slot in origin}


def scan(
    dispatcher: Dispatcher,
    body: Graph,
    inputs: Sequence[Handle],
    carries: int,
    rows: int,
    length: int,
    reverse: bool = False,
) -> list[Handle]:
    """Issues a Scan that can be differentiated: its last outputs stack each turn's incoming carries.

    A plan drops those unless a gradient reads them. A carry that never changes is passed whole instead.
    """
    same = unchanged(body)
    moving = [k for k in range(carries) if same.get(k) != k]
    order = [*moving, *range(carries, len(inputs)), *(k for k in range(carries) if k not in moving)]
    history = [body.inputs[k] for k in moving]
    results = [*(body.outputs[k] for k in moving), *body.outputs[carries:]]
    arranged = body.with_ends([body.inputs[i] for i in order], results + history)
    outputs = dispatcher.apply(scan_site(arranged, len(moving), rows, length, reverse), [inputs[i] for i in order])
    final = dict(zip(moving, outputs, strict=False))
    return [final.get(k, inputs[k]) for k in range(carries)] + outputs[len(moving) : len(results)]
