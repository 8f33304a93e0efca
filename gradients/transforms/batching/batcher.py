"""The batching transform. Work that depends on no batched input is issued as it was, and so done once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tapewire.executor.ir.graph import Graph, Tracer
from tapewire.executor.ir.graph_ops import graph_of
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.ops.record import OPS, BoundOp, OpDef
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle
from tapewire.gradients.transforms.graphs import scan

Flags: TypeAlias = tuple[bool, ...]


class Batchable(NamedTuple):
    """A tensor in a batched graph: all the slices stacked, or one that they share."""

    handle: Handle
    batched: bool


class BatchedOp:
    """One op of a graph with its inputs, of which at least one is batched. A rule issues ops that serve all slices."""

    def __init__(self, dispatcher: Dispatcher, bound: BoundOp, inputs: Sequence[Batchable], size: int) -> None:
        self.dispatcher = dispatcher
        self.bound = bound
        self.attrs = bound.attrs
        self.size = size
        self.inputs = [Term(dispatcher, x.handle) for x in inputs]
        self.batched: Flags = tuple(x.batched for x in inputs)

    def stacked(self, i: int) -> Term:
        """Input i with a batch axis, even if it is shared."""
        return self.inputs[i] if self.batched[i] else repeated(self.inputs[i], self.size)

    def all_stacked(self) -> list[Term]:
        return [self.stacked(i) for i in range(len(self.inputs))]

    def aligned(self, i: int, rank: int) -> Term:
        """Input i, ready to broadcast against batches of slices of this rank."""
        x, missing = self.inputs[i], rank - self.bound.inputs[i].rank
        return x.reshape(self.size, *[1] * missing, *x.shape[1:]) if self.batched[i] and missing else x

    def again(self, *inputs: Term, **attrs: Any) -> Any:
        """The same op on other inputs, with some attributes changed."""
        bound = BoundOp(self.bound.op, {**self.attrs, **attrs}, [x.handle.spec for x in inputs])
        results = [Term(self.dispatcher, y) for y in self.dispatcher.apply(bound, [x.handle for x in inputs])]
        return results if bound.op.multiple else results[0]


# A rule gives the batched outputs, which may still need a Reshape; or a `Batchable` for each; or None to decline.
Rule: TypeAlias = Callable[[BatchedOp], Any]
R = TypeVar("R", bound=Rule)
RULES: dict[OpDef, Rule] = {}


def rule(*ops: str | OpDef) -> Callable[[R], R]:
    """Registers a function for these ops. A string holds names, split by spaces."""

    def register(function: R) -> R:
        for given in ops:
            records = [OPS[name] for name in given.split()] if isinstance(given, str) else [given]
            RULES.update(dict.fromkeys(records, function))
        return function

    return register


def repeated(x: Term, size: int) -> Term:
    found: Term = op("BroadcastTo", x, shape=(size, *x.shape))
    return found


def moved(x: Term, source: int, destination: int) -> Term:
    """As NumPy's moveaxis."""
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    found: Term = x if source == destination else op("Transpose", x, perm=order)
    return found


def elementwise(call: BatchedOp) -> Any:
    return call.again(*(call.aligned(i, call.bound.outputs[0].rank) for i in range(len(call.inputs))))


def rule_for(record: OpDef) -> Rule | None:
    return RULES.get(record) or (elementwise if record.elementwise else None)


def one_by_one(dispatcher: Dispatcher, graph: Graph, inputs: Sequence[Batchable], size: int) -> list[Handle]:
    """The graph's outputs for each slice, by a loop."""
    order = sorted(range(len(inputs)), key=lambda i: not inputs[i].batched)
    body = graph.with_ends([graph.inputs[i] for i in order], graph.outputs)
    return scan(dispatcher, body, [inputs[i].handle for i in order], 0, sum(x.batched for x in inputs), size)


def _batch_op(dispatcher: Dispatcher, bound: BoundOp, inputs: Sequence[Batchable], size: int) -> Sequence[Batchable]:
    if not any(x.batched for x in inputs):
        return [Batchable(y, False) for y in dispatcher.apply(bound, [x.handle for x in inputs])]
    found, batching = None, rule_for(bound.op)
    if batching is not None and (bound.op.runs_graphs or all(x.size for x in bound.inputs + bound.outputs)):
        found = batching(BatchedOp(dispatcher, bound, inputs, size))
    if found is None:
        return [Batchable(y, True) for y in one_by_one(dispatcher, graph_of(bound), inputs, size)]

    def result(y: Term | Batchable, shape: tuple[int, ...]) -> Batchable:
        if isinstance(y, Batchable):
            return y
        return Batchable((y if y.shape == shape else y.reshape(shape)).handle, True)

    pairs = zip([found] if isinstance(found, Term) else found, bound.outputs, strict=True)
    return [result(y, (size, *spec.shape)) for y, spec in pairs]


def batch_ops(dispatcher: Dispatcher, graph: Graph, inputs: Sequence[Batchable], size: int) -> list[Batchable]:
    """Issues the graph's ops for all the slices."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    for slot, array in graph.constants.items():
        values[slot] = Batchable(Handle(graph.specs[slot], CONSTANT_KEY, array), False)
    for bound, reads, writes in graph.steps:
        values.update(zip(writes, _batch_op(dispatcher, bound, [values[slot] for slot in reads], size), strict=True))
    return [values[slot] for slot in graph.outputs]


def batched_placeholders(tracer: Tracer, graph: Graph, batched: Flags, size: int) -> list[Batchable]:
    pairs = zip(graph.input_specs, batched, strict=True)
    return [Batchable(tracer.placeholder(x.stacked(size) if here else x), here) for x, here in pairs]


def stacked(dispatcher: Dispatcher, x: Batchable, size: int) -> Handle:
    return x.handle if x.batched else repeated(Term(dispatcher, x.handle), size).handle


class BatchedGraph(NamedTuple):
    graph: Graph
    # Which of its outputs are batched.
    batched: Flags


@cached_in_notes
def batched_graph(graph: Graph, batched: Flags, size: int, forced: Flags | None = None) -> BatchedGraph:
    """The outputs in `forced` get a batch axis even if all slices share them."""
    tracer = Tracer()
    dispatcher = Dispatcher(tracer)
    if forced is None:
        outputs = batch_ops(dispatcher, graph, batched_placeholders(tracer, graph, batched, size), size)
        return BatchedGraph(tracer.graph([y.handle for y in outputs]), tuple(y.batched for y in outputs))
    natural = batched_graph(graph, batched, size)
    wanted = tuple(map(max, natural.batched, forced))
    if wanted == natural.batched:
        return natural
    results = natural.graph.replay(dispatcher, [tracer.placeholder(spec) for spec in natural.graph.input_specs])
    triples = zip(results, natural.batched, forced, strict=True)
    results = [stacked(dispatcher, Batchable(y, here), size) if force else y for y, here, force in triples]
    return BatchedGraph(tracer.graph(results), wanted)
