"""Rewrites a graph to do less: calls inlined, constants folded, shared and dead work removed.

Results are unchanged, and an op that may fail is never dropped.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tapewire.executor.compiler.passes.interleave import INTERLEAVED, interleaved
from tapewire.executor.ir.graph import STEP_BYTES, STEP_IN_PROGRESS_BYTES, Graph, Step
from tapewire.executor.ir.graph_ops import CALL, IF, SCAN, bind_if, bind_scan
from tapewire.executor.ops.binding import bind_op
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import LARGE_BYTES, Spec
from tapewire.executor.overhead import Footprint
from tapewire.executor.runtime.kernels import run_kernel
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import TapewireError
from tapewire.wire.pauses import paced, pause

# Every folded value is kept until the pass ends, where a plan would drop each after its last reader.
_MOST_FOLDED_BYTES = 2 << 20
_ALIASES = frozenset(["Identity", "IdentityN", "StopGradient"])
_NO_OPS_WHEN_SPEC_IS_KEPT = frozenset(["Reshape", "BroadcastTo", "Cast", "Squeeze"])
# The positions at which a constant 1 leaves the other operand as it is.
_NEUTRAL_ONE = {"Mul": (0, 1), "LogicalAnd": (0, 1), "RealDiv": (1,), "Pow": (1,), "_Masked": (1,), "_Weighted": (1,)}


def simplified(graph: Graph) -> Graph:
    """The same inputs and outputs. The result is for running only: it has lost its gradient markers."""
    if (found := graph.notes.get(simplified, False)) is not False:
        return found or graph
    simplifier = _Simplifier()
    inputs = [simplifier.slot(spec) for spec in graph.input_specs]
    with np.errstate(all="ignore"):
        outputs = simplifier.inline(graph, inputs)
    steps = _live_steps(simplifier.steps, outputs)
    if simplifier.early:
        steps = interleaved(steps, simplifier.early)
    used = {slot for step in paced(steps) for slot in step.inputs}.union(outputs)
    constants = {slot: array for slot, array in simplifier.constants.items() if slot in used}
    footprint = Footprint(
        STEP_BYTES * len(simplifier.specs) + sum(x.nbytes for x in constants.values() if x.nbytes < LARGE_BYTES)
    )
    result = Graph(simplifier.specs, inputs, constants, steps, outputs, footprint)
    result.notes[simplified] = None  # itself, without the cycle
    return graph.notes.setdefault(simplified, result) or graph


def step_key(bound: BoundOp, reads: Sequence[int]) -> Hashable:
    """Equal for two steps that compute the same thing."""
    return (bound if bound.op.runs_graphs else (bound.op, repr(bound.attrs)), *reads)


class _Simplifier:
    """Copies a graph step by step for `simplified`, putting the cheapest equal form in the place of each step."""

    def __init__(self) -> None:
        self.specs: list[Spec] = []
        self.constants: dict[int, Array] = {}
        self.steps: list[Step] = []
        # The slots of what it has already, so that equal constants and equal steps are shared.
        self._constant_slots: dict[Hashable, int] = {}
        self._step_slots: dict[Hashable, tuple[int, ...]] = {}
        # What each BroadcastTo was made from: an elementwise op can read that instead.
        self._narrow: dict[int, int] = {}
        self._folded_bytes = 0
        self.early: set[int] = set()
        self._footprint = Footprint()

    def slot(self, spec: Spec) -> int:
        pause()
        self._footprint.grow(STEP_BYTES + STEP_IN_PROGRESS_BYTES, "the plan")
        self.specs.append(spec)
        return len(self.specs) - 1

    def inline(self, graph: Graph, inputs: Sequence[int]) -> list[int]:
        slots, first = dict(zip(graph.inputs, inputs, strict=True)), len(self.specs)
        slots |= {slot: self._constant(graph.specs[slot], array) for slot, array in graph.constants.items()}
        for bound, reads, writes in graph.steps:
            slots.update(zip(writes, self._add(bound, [slots[slot] for slot in reads]), strict=True))
        if INTERLEAVED in graph.notes:
            self.early.update(range(first, len(self.specs)))
        return [slots[slot] for slot in graph.outputs]

    def _constant(self, spec: Spec, array: Array) -> int:
        key = (spec, id(array) if spec.large else array.tobytes())
        if key not in self._constant_slots:
            slot = self._constant_slots[key] = self.slot(spec)
            self.constants[slot] = array
            self._footprint.grow(0 if spec.large else 2 * spec.nbytes, "the plan")
        return self._constant_slots[key]

    def _add(self, bound: BoundOp, reads: list[int]) -> Sequence[int]:
        pause()
        name = bound.op.name
        if bound.op is CALL:
            return self.inline(bound.attrs["graph"], reads)
        if bound.op is SCAN and bound.attrs["length"]:
            bound, reads = self._hoist(bound, reads)
        if name in _ALIASES or (name in _NO_OPS_WHEN_SPEC_IS_KEPT and bound.inputs[0] is bound.outputs[0]):
            return reads
        if name in ("ZerosLike", "OnesLike"):
            return [self._filled(bound.outputs[0], name == "OnesLike")]
        if bound.op.elementwise and not bound.op.updates and name != "BiasAdd":
            if any(slot in self._narrow for slot in reads):
                return [self._before_broadcast(bound, reads)]
            if (cheaper := self._with_constant(bound, reads)) is not None:
                return [cheaper]
        if name != "BroadcastTo" and (folded := self._fold(bound, reads)) is not None:
            return folded
        key = step_key(bound, reads)
        if key not in self._step_slots:
            writes = self._step_slots[key] = tuple(map(self.slot, bound.outputs))
            self.steps.append(Step(bound, tuple(reads), writes))
            if name == "BroadcastTo":
                self._narrow[writes[0]] = self._narrow.get(reads[0], reads[0])
        return self._step_slots[key]

    def _hoist(self, bound: BoundOp, reads: list[int]) -> tuple[BoundOp, list[int]]:
        """Takes what is the same in every turn out of a Scan, and passes it in as more inputs."""
        before, rest = _invariants(bound)
        return rest, reads + self.inline(before, reads[len(reads) - len(before.inputs) :])

    def _op(self, name: str, reads: list[int], **attrs: Any) -> int:
        return self._add(bind_op(name, [self.specs[slot] for slot in reads], **attrs), reads)[0]

    def _before_broadcast(self, bound: BoundOp, reads: list[int]) -> int:
        if bound.may_fail and bound.outputs[0].size == 0:  # the narrow op would meet values this one does not
            return self._constant(bound.outputs[0], np.empty(bound.outputs[0].shape, bound.outputs[0].dtype))
        narrow = [self._narrow.get(slot, slot) for slot in reads]
        (result,) = self._add(BoundOp(bound.op, bound.attrs, [self.specs[slot] for slot in narrow]), narrow)
        return self._op("BroadcastTo", [result], shape=bound.outputs[0].shape)

    def _with_constant(self, bound: BoundOp, reads: list[int]) -> int | None:
        name = bound.op.name
        values = [self.constants[slot].item() if self._is_scalar(slot) else None for slot in reads]
        for position in _NEUTRAL_ONE.get(name, ()):
            if values[position] == 1 and bound.inputs[1 - position] is bound.outputs[0]:
                return reads[1 - position]
        if name == "Pow" and values[1] == 2 and bound.inputs[0] is bound.outputs[0]:
            return self._op("Square", reads[:1])
        if name in ("_PassesTerm", "_PassesFactor") and values[1] and np.isfinite(values[1]):
            return self._filled(bound.outputs[0], True)
        if name == "LogicalOr" and True in values:
            return self._filled(bound.outputs[0], True)
        return None

    def _filled(self, like: Spec, value: float) -> int:
        scalar = self._constant(like.with_shape(()), np.array(value, like.dtype))
        return self._op("BroadcastTo", [scalar], shape=like.shape)

    def _is_scalar(self, slot: int) -> bool:
        return slot in self.constants and self.specs[slot].size == 1

    def _fold(self, bound: BoundOp, reads: list[int]) -> list[int] | None:
        if not bound.quick or not all(slot in self.constants for slot in reads):
            return None
        if (nbytes := sum(spec.nbytes for spec in bound.outputs)) > STEP_BYTES:  # more than the step that it saves
            self._folded_bytes += nbytes
            if self._folded_bytes > _MOST_FOLDED_BYTES:
                return None
        try:
            results = run_kernel(bound, [self.constants[slot] for slot in reads], [None] * len(bound.outputs))
        except TapewireError:
            return None  # it must fail when it is run, which in a branch may be never
        return [self._constant(spec, array) for spec, array in zip(bound.outputs, results, strict=True)]


@cached_in_notes
def _invariants(bound: BoundOp) -> tuple[Graph, BoundOp]:
    """A graph from a Scan's whole inputs to what its body derives from them alone, and the Scan without that."""
    attrs, body = bound.attrs, simplified(bound.attrs["body"])
    whole = body.inputs[attrs["carries"] + attrs["rows"] :]
    fixed = {*whole, *body.constants}
    before, inside = [], []
    for step in body.steps:
        if invariant := fixed.issuperset(step.inputs):
            fixed.update(step.outputs)
            before.append(step)
        if not invariant or step.bound.op.name == "BroadcastTo":  # free, and its readers can look through it
            inside.append(step)
    known = {*body.inputs, *body.constants, *(slot for step in inside for slot in step.outputs)}
    passed = sorted({slot for step in inside for slot in step.inputs}.union(body.outputs) - known)
    rest = Graph(body.specs, [*body.inputs, *passed], body.constants, inside, body.outputs)
    return (
        Graph(body.specs, whole, body.constants, before, passed),
        bind_scan(rest, attrs["carries"], attrs["rows"], attrs["length"], attrs["reverse"]),
    )


def _live_steps(steps: Sequence[Step], outputs: Sequence[int]) -> list[Step]:
    live = set(outputs)
    kept = []
    for step in paced(reversed(steps)):
        if step.bound.may_fail or not live.isdisjoint(step.outputs):
            if step.bound.op is SCAN:
                step = _pruned_scan(step, live)
            elif step.bound.op is IF:
                step = _pruned_if(step, live)
            kept.append(step)
            live.update(step.inputs)
    return kept[::-1]


def _keeping(graph: Graph, outputs: Sequence[int]) -> Graph:
    return simplified(graph.with_ends(graph.inputs, [graph.outputs[k] for k in outputs]))


def _pruned_if(step: Step, live: set[int]) -> Step:
    wanted = [k for k, slot in enumerate(step.outputs) if slot in live]
    bound = bind_if(*(_keeping(branch, wanted) for branch in step.bound.attrs.values()))
    return Step(bound, step.inputs, tuple(step.outputs[k] for k in wanted))


def _pruned_scan(step: Step, live: set[int]) -> Step:
    """Without the stacked outputs that nothing reads, and then the inputs that the body does not read."""
    attrs = step.bound.attrs
    carries, rows = attrs["carries"], attrs["rows"]
    wanted = [k for k, slot in enumerate(step.outputs) if k < carries or slot in live]
    body = _keeping(attrs["body"], wanted)
    read = {slot for inner in body.steps for slot in inner.inputs}.union(body.outputs)
    needed = [i for i, slot in enumerate(body.inputs) if i < carries or slot in read]
    body = body.with_ends([body.inputs[i] for i in needed], body.outputs)
    rows = sum(carries <= i < carries + rows for i in needed)
    bound = bind_scan(body, carries, rows, attrs["length"], attrs["reverse"])
    return Step(bound, tuple(step.inputs[i] for i in needed), tuple(step.outputs[k] for k in wanted))
