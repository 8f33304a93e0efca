"""Rewrites a graph of parallel tensors as an ordinary one, with a tensor for each replica."""

from collections.abc import Sequence
from typing import TypeAlias

from tapewire.executor.compiler.passes.simplify import simplified
from tapewire.executor.compiler.passes.stages import in_stages
from tapewire.executor.ir.graph import Graph, Tracer, is_parallel
from tapewire.executor.ir.graph_ops import CALL, COUNTED, IF, SCAN, bind_counted, bind_if, bind_scan, bind_while
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle
from tapewire.wire.dtypes import FLOAT16

# A parallel tensor's shards, or an ordinary tensor alone.
Shards: TypeAlias = Sequence[Handle]


def flattened(graph: Graph) -> Graph:
    """Each parallel input and output becomes its shards, in order. The result is for running only."""
    return _flatten(graph) if graph.parallel else graph


@cached_in_notes
def _flatten(graph: Graph) -> Graph:
    tracer = Tracer()
    ops = Dispatcher(tracer)
    given = [tracer.placeholder(shard) for x in graph.input_specs for shard in x.shards or [x]]
    results = _inline(ops, graph, _grouped(ops, given, graph.input_specs))
    return in_stages(simplified(tracer.graph([x for value in results for x in value])))


def _count(specs: Sequence[Spec]) -> int:
    return sum(len(x.shards) or 1 for x in specs)


def _placed(ops: Dispatcher, shards: Shards) -> Shards:
    return [ops.op("_OnReplica", x, replica=k) for k, x in enumerate(shards)]


def _grouped(ops: Dispatcher, handles: Sequence[Handle], specs: Sequence[Spec]) -> list[Shards]:
    rest = iter(handles)
    return [_placed(ops, [next(rest) for _ in x.shards]) if x.shards else [next(rest)] for x in specs]


def _inline(ops: Dispatcher, graph: Graph, inputs: Sequence[Shards]) -> list[Shards]:
    values = dict(zip(graph.inputs, inputs, strict=True))
    values |= {slot: [Handle(graph.specs[slot], CONSTANT_KEY, array)] for slot, array in graph.constants.items()}
    for bound, reads, writes in graph.steps:
        values.update(zip(writes, _step(ops, bound, [values[slot] for slot in reads]), strict=True))
    return [values[slot] for slot in graph.outputs]


def _step(ops: Dispatcher, bound: BoundOp, inputs: list[Shards]) -> Sequence[Shards]:
    flat = [x for value in inputs for x in value]
    if not is_parallel(bound):
        return [[x] for x in ops.apply(bound, flat)]
    if bound.op.mapped:
        each = enumerate(bound.attrs["bound_ops"])
        return list(zip(*(ops.apply(inner, [x[k % len(x)] for x in inputs]) for k, inner in each), strict=True))
    if bound.op is CALL:
        return _inline(ops, bound.attrs["graph"], inputs)
    match bound.op.name:
        case "Identity":
            return inputs
        case "_After":
            return [[ops.op("_After", x, inputs[1][k % len(inputs[1])]) for k, x in enumerate(inputs[0])]]
        case "ParallelPack":
            return [_placed(ops, flat)]
        case "ParallelUnpack":
            return [[x] for x in flat]
        case "Replicate":
            return [flat * bound.attrs["replicas"]]
        case "_SumReplicas":
            return [[_reduced(ops, flat, "sum", bound.outputs[0])]]
        case "AllReduce":
            return [[_reduced(ops, flat, bound.attrs["reduction"], bound.outputs[0])] * len(flat)]
        case "_Agreed":
            return [[ops.op("_Replicas", *flat, **bound.attrs)]]
    return _grouped(ops, ops.apply(_control(bound), flat), bound.outputs)


def _reduced(ops: Dispatcher, shards: Shards, reduction: str, result: Spec) -> Handle:
    """Always in the replicas' order, so that the bits do not depend on which finished first."""
    wide = "float32" if result.dtype == FLOAT16 else result.dtype_name
    total = ops.op("AddN", *(ops.op("Cast", x, dtype=wide) for x in shards))
    combined = ops.op("RealDiv", total, len(shards)) if reduction == "mean" else total
    return ops.op("Cast", combined, dtype=result.dtype_name)


@cached_in_notes
def _control(bound: BoundOp) -> BoundOp:
    """A branch or a loop that all replicas go through together."""
    attrs = bound.attrs
    if bound.op is IF:
        return bind_if(*map(flattened, attrs.values()))
    if bound.op is COUNTED:
        return bind_counted(lambda count: flattened(attrs["family"](count)))
    if bound.op is SCAN:
        carries, rows = bound.inputs[: attrs["carries"]], bound.inputs[attrs["carries"] :][: attrs["rows"]]
        return bind_scan(flattened(attrs["body"]), _count(carries), _count(rows), attrs["length"], attrs["reverse"])
    return bind_while(flattened(attrs["body"]), attrs["max_iterations"])
