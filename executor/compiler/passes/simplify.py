"""Rewrites a graph to do less: calls inlined, constants folded, shared and dead work removed.

Results are unchanged, and an op that may fail is never dropped.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tapewire.executor.compiler.passes.hints import INTERLEAVED, Unmasked, interleaved, unmasked_first
from tapewire.executor.compiler.passes.loops import merging
from tapewire.executor.compiler.passes.loops.counted import expanded
from tapewire.executor.compiler.passes.loops.in_place import is_big, readers_first
from tapewire.executor.compiler.passes.loops.tidying import TIDY, pruned, tidied, whole_inputs, with_constants
from tapewire.executor.ir.graph import STEP_BYTES, STEP_IN_PROGRESS_BYTES, Graph, Step
from tapewire.executor.ir.graph_ops import CALL, IF, LOOPS
from tapewire.executor.ops.binding import bind_op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import LARGE_BYTES, Spec
from tapewire.executor.overhead import Footprint
from tapewire.executor.runtime.kernels import run_kernel
from tapewire.wire.dtypes import BOOL, Array
from tapewire.wire.errors import TapewireError
from tapewire.wire.pauses import paced, pause

# Every folded value is kept until the pass ends, where a plan would drop each after its last reader.
_MOST_FOLDED_BYTES = 2 << 20
_CONTROL_FLOW = (IF, *LOOPS)
# How many of the latest branches or loops with one key a new one is compared with.
_MERGE_TRIES = 4
# A lookup of at most one part in this many of a mask computes only that part, through at most this many steps.
_FEW, _DEEPEST_MASK = 16, 12
_ALIASES = frozenset(["Identity", "IdentityN", "StopGradient"])
_NO_OPS_WHEN_SPEC_IS_KEPT = frozenset(["Reshape", "BroadcastTo", "Cast"])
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


def runnable(graph: Graph) -> Graph:
    """As a plan runs it. Its stacks are addresses, so it must run whole and in one process."""
    return readers_first(expanded(simplified(graph), simplified))


def step_key(bound: BoundOp, reads: Sequence[int]) -> Hashable:
    """Equal for two steps that compute the same thing."""
    if bound.op.runs_graphs:
        return (bound, *reads)
    attrs = bound.outputs if bound.op.name == "Reshape" else repr(bound.attrs)  # a size may be given as -1
    return (bound.op, attrs, *reads)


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
        # The same for each Reshape, which another Reshape can read.
        self._unshaped: dict[int, int] = {}
        # And for each Conj, which another undoes.
        self._conjugates: dict[int, int] = {}
        # The step that makes each big mask elementwise, and how many such steps lead to it.
        self._masks: dict[int, tuple[Step, int]] = {}
        # By key of kinship: where each branch or loop is among the steps, and how many slots came before it.
        self._control_flow: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
        self._folded_bytes = 0
        self.early: set[int] = set()
        self._footprint = Footprint()

    def slot(self, spec: Spec) -> int:
        pause()
        self._footprint.grow(STEP_BYTES + STEP_IN_PROGRESS_BYTES, "the plan")
        self.specs.append(spec)
        return len(self.specs) - 1

    def inline(self, graph: Graph, inputs: Sequence[int]) -> list[int]:
        if Unmasked in graph.notes:
            graph = unmasked_first(graph)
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
        if bound.op in _CONTROL_FLOW:
            return self._branch_or_loop(bound, reads)
        if name in ("Squeeze", "ExpandDims") or (name == "Transpose" and _keeps_order(bound)):
            return [self._op("Reshape", reads, shape=bound.outputs[0].shape)]
        if name == "Reshape" and reads[0] in self._unshaped:
            return [self._op("Reshape", [self._unshaped[reads[0]]], shape=bound.outputs[0].shape)]
        if name in _ALIASES or (name in _NO_OPS_WHEN_SPEC_IS_KEPT and bound.inputs[0] is bound.outputs[0]):
            return reads
        if name == "Conj" and reads[0] in self._conjugates:
            return [self._conjugates[reads[0]]]
        if name == "_AlreadyMasked":
            return reads[:1]
        if name == "GatherV2" and reads[0] in self._masks and _FEW * bound.outputs[0].size <= bound.inputs[0].size:
            return [self._part_of_mask(bound, *reads)]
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
            elif name == "Reshape":
                self._unshaped[writes[0]] = reads[0]
            elif name == "Conj":
                self._conjugates[writes[0]] = reads[0]
            elif _makes_big_mask(bound):
                depth = 1 + max((self._masks[slot][1] for slot in reads if slot in self._masks), default=0)
                if depth <= _DEEPEST_MASK:
                    self._masks[writes[0]] = self.steps[-1], depth
        return self._step_slots[key]

    def _branch_or_loop(self, bound: BoundOp, reads: list[int]) -> Sequence[int]:
        if bound.op is IF and reads[0] in self.constants:
            return self.inline(bound.attrs["then" if self.constants[reads[0]] else "otherwise"], reads[1:])
        if given := {i: self.constants[reads[i]] for i in whole_inputs(bound) if self._is_small_constant(reads[i])}:
            if (key := step_key(bound, reads)) not in self._step_slots:
                others = [slot for i, slot in enumerate(reads) if i not in given]
                self._step_slots[key] = tuple(self._add(with_constants(bound, given), others))
            return self._step_slots[key]
        if bound.notes.get(TIDY) is not simplified:
            return self.inline(tidied(bound, simplified), reads)
        key, step = step_key(bound, reads), Step(bound, tuple(reads), ())
        if key not in self._step_slots and (writes := self._joined(step)) is not None:
            self._step_slots[key] = writes
        if key not in self._step_slots:
            place = len(self.steps), len(self.specs)
            writes = self._step_slots[key] = tuple(map(self.slot, bound.outputs))
            self.steps.append(step._replace(outputs=writes))
            for kin in dict.fromkeys(merging.kinship(self.steps[-1])):
                self._control_flow[kin].append(place)
        return self._step_slots[key]

    def _joined(self, step: Step) -> tuple[int, ...] | None:
        """The step's outputs, if an earlier branch or loop can be made to give them too."""
        places = {place for kin in merging.kinship(step) for place in self._control_flow[kin][-_MERGE_TRIES:]}
        for position, earlier_slots in sorted(places):
            first = self.steps[position]
            ready = all(slot < earlier_slots or slot in self.constants for slot in merging.operands(step))
            if ready and (found := merging.merged(first, step, simplified)):
                slots = dict(zip(found.first, first.outputs, strict=True))
                writes = [slots[k] if k in slots else self.slot(x) for k, x in enumerate(found.bound.outputs)]
                self.steps[position] = Step(found.bound, tuple(found.reads), tuple(writes))
                return tuple(writes[k] for k in found.second)
        return None

    def _part_of_mask(self, gather: BoundOp, mask: int, indices: int) -> int:
        """Computed from the same part of its operands, so that a loop need not compute all of it in each turn."""
        bound, reads, _ = self._masks[mask][0]
        parts = [self._op("GatherV2", [x, indices], **gather.attrs) if self.specs[x].rank else x for x in reads]
        return self._add(BoundOp(bound.op, bound.attrs, [self.specs[slot] for slot in parts]), parts)[0]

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

    def _is_small_constant(self, slot: int) -> bool:
        return slot in self.constants and not self.specs[slot].large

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


def _keeps_order(transpose: BoundOp) -> bool:
    """Whether it moves only axes of size 1, as batching often does."""
    shape, perm = transpose.inputs[0].shape, transpose.attrs["perm"]
    moved = [axis % len(shape) for axis in (reversed(range(len(shape))) if perm is None else perm) if shape[axis] != 1]
    return moved == sorted(moved)


def _makes_big_mask(bound: BoundOp) -> bool:
    if not bound.op.elementwise or bound.may_fail or bound.op.updates:
        return False
    mask = bound.outputs[0]
    return mask.dtype == BOOL and is_big(mask) and all(x.shape in ((), mask.shape) for x in bound.inputs)


def _live_steps(steps: Sequence[Step], outputs: Sequence[int]) -> list[Step]:
    live = set(outputs)
    kept = []
    for step in paced(reversed(steps)):
        if step.bound.may_fail or not live.isdisjoint(step.outputs):
            if step.bound.op in _CONTROL_FLOW:
                step = pruned(step, live, simplified)
            kept.append(step)
            live.update(step.inputs)
    return kept[::-1]
