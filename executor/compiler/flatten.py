"""Rewrites a graph of parallel tensors as an ordinary one, with a tensor for each replica."""

from collections.abc import Sequence
from typing import TypeAlias

from tapewire.executor.compiler.simplify import simplified
from tapewire.executor.compiler.stages import in_stages
from tapewire.executor.dispatcher import Dispatcher
from tapewire.executor.graph import Graph, Tracer, is_parallel
from tapewire.executor.graph_ops import CALL, COUNTED, IF, SCAN, counted_site, if_site, scan_site, while_site
from tapewire.executor.handles import CONSTANT_KEY, Handle
from tapewire.executor.ops.record import Site
from tapewire.executor.ops.spec import Spec
from tapewire.wire.dtypes import FLOAT16

# A parallel tensor's shards, or an ordinary tensor alone.
Value: TypeAlias = Sequence[Handle]


def flattened(graph: Graph) -> Graph:
    """Each parallel input and output becomes its shards, in order. The result is for running only."""
    if not graph.parallel:
        return graph
    if flattened not in graph.notes:
        tracer = Tracer()
        ops = Dispatcher(tracer)
        given = [tracer.placeholder(shard) for x in graph.input_specs for shard in x.shards or [x]]
        results = _inline(ops, graph, _grouped(ops, given, graph.input_specs))
        graph.notes[flattened] = in_stages(simplified(tracer.graph([x for value in results for x in value])))
    found: Graph = graph.notes[flattened]
    return found


def _count(specs: Sequence[Spec]) -> int:
    return sum(len(x.shards) or 1 for x in specs)


def _placed(ops: Dispatcher, shards: Value) -> Value:
    return [ops.op("_OnReplica", x, replica=k) for k, x in enumerate(shards)]


def _grouped(ops: Dispatcher, handles: Sequence[Handle], specs: Sequence[Spec]) -> list[Value]:
    rest = iter(handles)
    return [_placed(ops, [next(rest) for _ in x.shards]) if x.shards else [next(rest)] for x in specs]


def _inline(ops: Dispatcher, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    values = dict(zip(graph.inputs, inputs, strict=True))
    values |= {slot: [Handle(graph.specs[slot], CONSTANT_KEY, array)] for slot, array in graph.constants.items()}
    for site, reads, writes in graph.steps:
        values.update(zip(writes, _step(ops, site, [values[slot] for slot in reads]), strict=True))
    return [values[slot] for slot in graph.outputs]


def _step(ops: Dispatcher, site: Site, inputs: list[Value]) -> Sequence[Value]:
    flat = [x for value in inputs for x in value]
    if not is_parallel(site):
        return [[x] for x in ops.apply(site, flat)]
    if site.op.mapped:
        each = enumerate(site.attrs["sites"])
        return list(zip(*(ops.apply(inner, [x[k % len(x)] for x in inputs]) for k, inner in each), strict=True))
    if site.op is CALL:
        return _inline(ops, site.attrs["graph"], inputs)
    match site.op.name:
        case "Identity":
            return inputs
        case "ParallelPack":
            return [_placed(ops, flat)]
        case "ParallelUnpack":
            return [[x] for x in flat]
        case "Replicate":
            return [flat * site.attrs["replicas"]]
        case "_SumReplicas":
            return [[_reduced(ops, flat, "sum", site.outputs[0])]]
        case "AllReduce":
            return [[_reduced(ops, flat, site.attrs["reduction"], site.outputs[0])] * len(flat)]
        case "_Agreed":
            return [[ops.op("_Replicas", *flat, **site.attrs)]]
    if _control not in site.notes:
        site.notes[_control] = _control(site)
    return _grouped(ops, ops.apply(site.notes[_control], flat), site.outputs)


def _reduced(ops: Dispatcher, shards: Value, reduction: str, result: Spec) -> Handle:
    """Always in the replicas' order, so that the bits do not depend on which finished first."""
    wide = "float32" if result.dtype == FLOAT16 else result.dtype_name
    total = ops.op("AddN", *(ops.op("Cast", x, dtype=wide) for x in shards))
    return ops.op(
        "Cast", ops.op("RealDiv", total, len(shards)) if reduction == "mean" else total, dtype=result.dtype_name
    )


def _control(site: Site) -> Site:
    """A branch or a loop that all replicas go through together."""
    attrs = site.attrs
    if site.op is IF:
        return if_site(*map(flattened, attrs.values()))
    if site.op is COUNTED:
        return counted_site(lambda count: flattened(attrs["family"](count)))
    if site.op is SCAN:
        carries, rows = site.inputs[: attrs["carries"]], site.inputs[attrs["carries"] :][: attrs["rows"]]
        return scan_site(flattened(attrs["body"]), _count(carries), _count(rows), attrs["length"], attrs["reverse"])
    return while_site(flattened(attrs["body"]), attrs["max_iterations"])
