"""Maps a graph over the slices of some of its inputs, in batches that fit in a given number of bytes."""

import math
from collections.abc import Sequence

from tapewire.executor.compiler.passes.simplify import simplified
from tapewire.executor.ir.graph import Graph, subgraphs
from tapewire.executor.ir.graph_ops import COUNTED, IF, LOOPS, TURNS, bind_call, loop_of
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.transforms.batching.batcher import Batchable, Flags, batched_graph, one_by_one
from tapewire.wire.pauses import paced

# Larger batches are no faster.
MOST_CHUNK_BYTES = 32 << 20
# What a While is taken to last, before it has run.
_LIKELY_TURNS = 256


def chunk_bytes_for(memory_limit: int) -> int:
    return min(MOST_CHUNK_BYTES, memory_limit // 16)


def mapped(dispatcher: Dispatcher, graph: Graph, inputs: Sequence[Batchable], chunk_bytes: int) -> list[Handle]:
    """The graph's outputs for each slice along the first axis of the batched inputs, stacked."""
    batched = tuple(x.batched for x in inputs)
    size = next(x.handle.spec.shape[0] for x in inputs if x.batched)
    chunk = 1 if graph.parallel else _chunk_length(graph, batched, size, chunk_bytes)
    if chunk <= 1:
        return one_by_one(dispatcher, graph, inputs, size)

    def batch(length: int) -> Graph:
        return batched_graph(graph, batched, length, (True,) * len(graph.outputs)).graph

    def cut(start: int, *lengths: int) -> list[Batchable]:
        def part(x: Term) -> Handle:
            return x[start : start + math.prod(lengths)].reshape(*lengths, *x.shape[1:]).handle

        return [Batchable(part(Term(dispatcher, x.handle)), True) if x.batched else x for x in inputs]

    if chunk == size:
        return dispatcher.apply(bind_call(batch(size)), [x.handle for x in inputs])
    count, rest = divmod(size, chunk)
    chunks = one_by_one(dispatcher, batch(chunk), cut(0, count, chunk), count)
    results = [dispatcher.op("Reshape", y, shape=(count * chunk, *y.spec.shape[2:])) for y in chunks]
    if not rest:
        return results
    last = dispatcher.apply(bind_call(batch(rest)), [x.handle for x in cut(size - rest, rest)])
    return [dispatcher.op("ConcatV2", *pair) for pair in zip(results, last, strict=True)]


def _chunk_length(graph: Graph, batched: Flags, size: int, chunk_bytes: int) -> int:
    """A divisor of `size` if one will do. A shorter last chunk costs a second graph, and a copy of the results."""
    if size * _slice_bytes(graph, batched) <= chunk_bytes:  # even with the work that a plan will drop
        return size
    most = min(size, chunk_bytes // max(_slice_bytes(simplified(graph), batched), 1))
    divisor = next((n for n in paced(range(most, 0, -1)) if size % n == 0), 1)
    copy_fits = size * sum(spec.nbytes for spec in graph.output_specs) <= 4 * chunk_bytes
    return most if copy_fits and 4 * divisor < most else divisor


@cached_in_notes
def _slice_bytes(graph: Graph, batched: Flags) -> int:
    """About the most that one slice's intermediates take at once."""
    own = {slot for slot, here in zip(graph.inputs, batched, strict=True) if here}
    last_reader = {slot: i for i, step in enumerate(paced(graph.steps)) for slot in step.inputs}
    alive: dict[int, int] = {}
    total = peak = 0
    for i, (bound, reads, writes) in enumerate(paced(graph.steps)):
        if not own.isdisjoint(reads):
            own.update(writes)
            turns = _LIKELY_TURNS if bound.attrs.get("length") is TURNS else 1
            total += sum(alive.setdefault(slot, turns * graph.specs[slot].nbytes) for slot in writes)
            peak = max(peak, total + _inner_bytes(bound, tuple(slot in own for slot in reads)))
            total -= sum(alive.pop(slot, 0) for slot in reads if last_reader[slot] == i)
    return peak


def _inner_bytes(bound: BoundOp, batched: Flags) -> int:
    if bound.op is COUNTED:
        return _slice_bytes(bound.attrs["family"](TURNS), batched[1:])
    if bound.op is IF:
        batched = batched[1:]
    elif bound.op in LOOPS:  # any carry may become batched
        carries = loop_of(bound).carries
        batched = (True,) * carries + batched[carries:]
    return max((_slice_bytes(inner, batched) for inner in subgraphs(bound)), default=0)
