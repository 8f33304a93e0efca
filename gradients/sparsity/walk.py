"""Goes through a graph's steps, and gives each tensor its nodes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tapewire.executor.ir.graph import Graph, is_parallel
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.ops.record import BoundOp, OpDef
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.kernels import run_kernel
from tapewire.gradients.sparsity.elements import ElementGraph, Nodes, no_nodes
from tapewire.gradients.sparsity.families import Operands, Rule, all_on_all, index_positions, piecewise_linear
from tapewire.gradients.sparsity.index_data import FROM_SPEC, Positions, needed_results
from tapewire.gradients.sparsity.table import rule_of
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InvalidArgumentError
from tapewire.wire.pauses import pause

_is_parallel = cached_in_notes(is_parallel)


class Known(NamedTuple):
    """What is known of a tensor: its nodes if it depends on a source, and its value if that is index data."""

    nodes: Nodes | None = None
    value: Array | None = None


# The rule of an op that runs graphs. It is also told which outputs' values are needed.
NestedRule: TypeAlias = Callable[["Walk", BoundOp, Sequence[Known], Positions], list[Known]]


@dataclass(frozen=True)
class Walk:
    """Applies the dependency rules to graphs, adding to one `ElementGraph`. Index data is computed on the way."""

    elements: ElementGraph
    nested: Mapping[OpDef, NestedRule]
    second_order: bool = False
    # Whether to follow whatever changes a value, such as a comparison, and not only what passes a derivative.
    by_value: bool = False
    # The calls with rules of their own that it has met.
    custom_calls: list[BoundOp] = field(default_factory=list)

    def through(self, graph: Graph, inputs: Sequence[Known], wanted: Positions = frozenset()) -> list[Known]:
        """The outputs, with values for those `wanted` if they can be had."""
        known = {slot: Known(None, array) for slot, array in graph.constants.items()}
        known.update(zip(graph.inputs, inputs, strict=True))
        for (bound, reads, writes), needed in zip(graph.steps, needed_results(graph, wanted), strict=True):
            pause()
            found = self._step(bound, [known[slot] for slot in reads], needed)
            known.update(zip(writes, found, strict=True))
        return [known[slot] for slot in graph.outputs]

    def _step(self, bound: BoundOp, inputs: Sequence[Known], wanted: Positions) -> list[Known]:
        reaching = -1 if self.by_value else bound.differentiable_inputs
        moving = [i for i, x in enumerate(inputs) if x.nodes is not None and reaching >> i & 1]
        if not moving and not wanted:
            return [Known()] * len(bound.outputs)
        if not bound.quick:
            self.elements.budget.check(sum(spec.size for spec in bound.outputs) // 8)
        rule = self._rule(bound, moving)
        if rule is None:
            return self.nested[bound.op](self, bound, inputs, wanted)
        if moving and bound.op.name not in FROM_SPEC:
            return self.applied(rule, bound, inputs, moving)
        return _evaluated(bound, inputs) if wanted else [Known()] * len(bound.outputs)

    def _rule(self, bound: BoundOp, moving: Sequence[int]) -> Rule | None:
        """None for an op that has a nested rule."""
        op = bound.op
        if op.mapped or (op.runs_graphs and _is_parallel(bound)):
            return all_on_all
        if op in self.nested:
            steered = any(not bound.inputs[i].is_float for i in moving)
            return all_on_all if steered else None
        if self.by_value and (op.elementwise or op.name == "StopGradient"):
            return piecewise_linear
        if self.by_value and not set(moving).isdisjoint(index_positions(bound)):
            return all_on_all
        return rule_of(op) or all_on_all

    def applied(self, rule: Rule, bound: BoundOp, inputs: Sequence[Known], moving: Sequence[int]) -> list[Known]:
        given = {i: inputs[i].nodes for i in moving}
        nodes: list[Any] = [given[i] if i in given else no_nodes(x.shape) for i, x in enumerate(bound.inputs)]
        try:
            found = rule(Operands(self.elements, bound, nodes, moving, [x.value for x in inputs], self.second_order))
        except InvalidArgumentError:  # an index is out of range, so the op fails if it is ever run
            return [Known()] * len(bound.outputs)
        pairs = zip(found if isinstance(found, list) else [found], bound.outputs, strict=True)
        return [Known(shaped(result, spec) if spec.is_float or self.by_value else None) for result, spec in pairs]

    def merged(self, alternatives: Sequence[Known], spec: Spec) -> Known:
        """A tensor that may be any of these."""
        parts = [x.nodes for x in alternatives if x.nodes is not None]
        return Known(shaped(self.elements.merged(*parts), spec) if parts else None)


def shaped(nodes: Nodes, spec: Spec) -> Nodes:
    return np.asarray(nodes) if nodes.shape == spec.shape else np.broadcast_to(nodes, spec.shape)


def _evaluated(bound: BoundOp, inputs: Sequence[Known]) -> list[Known]:
    values: list[Any] = [x.value for x in inputs]
    is_known = bound.op.name in FROM_SPEC or all(value is not None for value in values)
    if is_known and not (bound.op.runs_graphs or bound.op.updates or _is_parallel(bound)):
        try:
            return [Known(None, value) for value in run_kernel(bound, values, [None] * len(bound.outputs))]
        except InvalidArgumentError:
            pass  # it must fail when it is run, which in a branch may be never
    return [Known()] * len(bound.outputs)
