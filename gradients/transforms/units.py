"""A pass that is linear in its seeds, applied to each of their unit vectors."""

import itertools
from collections.abc import Sequence

import numpy as np

from tapewire.executor.compiler.passes.simplify import simplified
from tapewire.executor.ir.graph import Graph, Step, Tracer
from tapewire.executor.ir.graph_ops import COUNT
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle
from tapewire.executor.runtime.kernels import run_kernel
from tapewire.wire.dtypes import Array
from tapewire.wire.pauses import paced

# Beyond these, a copy of the pass for each unit takes too long to trace and to compile.
_MOST_UNITS, _MOST_STEPS = 32, 600
# For each op, the inputs in which a zero makes the result zero.
_ZERO_FROM = {
    **dict.fromkeys(["Mul", "MatMul", "BatchMatMulV2", "_Weighted"], (0, 1)),
    **dict.fromkeys(["RealDiv", "Neg", "Sum", "Cast", "_Masked", "ReluGrad", "Slice", "StridedSlice"], (0,)),
    **dict.fromkeys(["Reshape", "ExpandDims", "Squeeze", "Transpose", "BroadcastTo", "Real", "Imag", "Conj"], (0,)),
}
_PICKS = frozenset(["Slice", "StridedSlice", "Unpack", "Split", "Reshape", "ExpandDims", "Squeeze", "Transpose"])


def by_position(graph: Graph, seeds: Sequence[Spec]) -> Graph:
    """Takes, in place of the seeds, the position of a single 1 among all their elements. So no identity is stored."""
    tracer = Tracer()
    position = Term(Dispatcher(tracer), tracer.placeholder(COUNT))
    inputs = [tracer.placeholder(spec) for spec in graph.input_specs[len(seeds) :]]
    units = []
    for seed, end in zip(seeds, itertools.accumulate(seed.size for seed in seeds), strict=True):
        own = position._op("Range", (), {"start": end - seed.size, "limit": end, "dtype": "int64"})
        units.append((own == position).astype(seed.dtype).reshape(seed.shape).handle)
    return tracer.graph(graph.replay(position.dispatcher, units + inputs))


def unrolled(graph: Graph, seeds: Sequence[Spec]) -> Graph | None:
    """From the other inputs, to the results for each unit in turn; or None if a batch would do about as little work.

    A few unknowns usually stand in separate terms of a model, and a unit's zeros then leave most of the pass out.
    The result is for running only.
    """
    count = sum(seed.size for seed in seeds)
    if count > _MOST_UNITS or graph.parallel:
        return None
    graph = simplified(graph)
    seeded, linear, shared = set(graph.inputs[: len(seeds)]), list[Step](), list[Step]()
    for step in paced(graph.steps):
        if seeded.isdisjoint(step.inputs):
            shared.append(step)
        else:
            seeded.update(step.outputs)
            linear.append(step)
    if len(linear) > _MOST_STEPS or any(step.bound.op.runs_graphs for step in linear):
        return None
    tracer = Tracer()
    values = {slot: tracer.placeholder(graph.specs[slot]) for slot in graph.inputs[len(seeds) :]}
    values |= {slot: Handle(graph.specs[slot], CONSTANT_KEY, array) for slot, array in graph.constants.items()}
    for bound, reads, writes in shared:
        values.update(zip(writes, tracer.apply(bound, [values[slot] for slot in reads]), strict=True))
    cuts = list(itertools.accumulate(seed.size for seed in seeds))[:-1]
    results, issued = [], list[Step]()
    for unit in np.eye(count):
        column = _Column(Dispatcher(tracer), values)
        for slot, seed, part in zip(graph.inputs, seeds, np.split(unit, cuts), strict=False):
            column.know(slot, seed, part.reshape(seed.shape).astype(seed.dtype))
        issued += [step for step in paced(linear) if column.issue(step)]
        if len(issued) > _MOST_STEPS:
            return None
        results += [column.values[slot] for slot in graph.outputs]
    is_sparse = 2 * sum(step.bound.cost for step in issued) <= count * sum(step.bound.cost for step in linear)
    return tracer.graph(results) if is_sparse else None


class _Column:
    """The pass for one unit. It works out what follows from the unit alone, and issues nothing for an exact zero."""

    def __init__(self, dispatcher: Dispatcher, shared: dict[int, Handle]) -> None:
        self.values = dict(shared)
        self._dispatcher = dispatcher
        self._zeros: set[int] = set()

    def know(self, slot: int, spec: Spec, array: Array) -> None:
        self.values[slot] = Handle(spec, CONSTANT_KEY, array)
        if not array.any():
            self._zeros.add(slot)

    def issue(self, step: Step) -> bool:
        """Whether it took any work."""
        bound, reads, writes = step
        name, inputs = bound.op.name, [self.values[slot] for slot in reads]
        zeros = [slot in self._zeros for slot in reads]
        if any(zeros[i] for i in _ZERO_FROM.get(name, ())) or (name == "AddV2" and all(zeros)):
            self.values[writes[0]] = self._dispatcher.full(bound.outputs[0], 0)
            self._zeros.add(writes[0])
        elif name == "AddV2" and any(zeros):
            other = inputs[zeros.index(False)]
            self.values[writes[0]] = self._dispatcher.op("BroadcastTo", other, shape=bound.outputs[0].shape)
        elif bound.quick and name in _PICKS and all(x.key == CONSTANT_KEY for x in inputs):
            found = run_kernel(bound, [x.array for x in inputs], [None] * len(writes))
            for slot, spec, array in zip(writes, bound.outputs, found, strict=True):
                self.know(slot, spec, np.asarray(array))
        else:
            self.values.update(zip(writes, self._dispatcher.apply(bound, inputs), strict=True))
            return True
        return False
