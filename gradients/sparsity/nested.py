"""Dependency rules of the ops that run graphs: calls, with or without rules of their own, branches and loops."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tapewire.executor.ir.graph import Graph
from tapewire.executor.ir.graph_ops import CALL, COUNTED, IF, SCAN, WHILE, unchanged
from tapewire.executor.ops.record import BoundOp, OpDef
from tapewire.executor.ops.spec import Spec
from tapewire.gradients.sparsity.elements import Nodes, no_nodes
from tapewire.gradients.sparsity.families import all_on_all
from tapewire.gradients.sparsity.index_data import Positions, needed_each_turn, needed_inputs
from tapewire.gradients.sparsity.walk import Known, NestedRule, Walk
from tapewire.gradients.transforms.custom import custom_rules
from tapewire.gradients.transforms.graphs import PartialGraph

# Up to this many turns are simply walked one by one.
_FEW_TURNS = 8
# A While that runs for longer is taken to run for any number of turns.
_MOST_COUNTED_TURNS = 50_000
# So is a loop whose copies would have more nodes and links than this.
_MOST_COPIED = 12_000_000


def _call(walk: Walk, bound: BoundOp, inputs: Sequence[Known], wanted: Positions) -> list[Known]:
    graph, rules = bound.attrs["graph"], custom_rules(bound)
    moving, floats = tuple(x.nodes is not None for x in inputs), tuple(spec.is_float for spec in bound.outputs)
    if not (rules.gradient or rules.tangent) or walk.by_value or not any(moving):
        return walk.through(graph, inputs, wanted)
    walk.custom_calls.append(bound)
    found = []
    if rules.gradient is not None:
        found.append(_by_custom_gradient(walk, bound, inputs, rules.gradient(graph, floats, moving)))
    if rules.tangent is not None:
        found.append(_by_custom_tangent(walk, inputs, rules.tangent(graph, moving, floats)))
    return [walk.merged(outputs, spec) for *outputs, spec in zip(*found, bound.outputs, strict=True)]


def _by_custom_tangent(walk: Walk, inputs: Sequence[Known], rule: PartialGraph) -> list[Known]:
    """An output depends on the inputs whose tangents change its own. Its slopes depend on those that the rule reads."""
    first_order, data = replace(walk, second_order=False), [Known(None, x.value) for x in inputs]
    tangents = [x for x in inputs if x.nodes is not None]
    outputs = replace(first_order, by_value=True).through(rule.graph, data + tangents)
    if walk.second_order:
        slopes = first_order.through(rule.graph, [*inputs, *[Known()] * len(tangents)])
        for k, (output, slope) in enumerate(zip(outputs, slopes, strict=True)):
            if output.nodes is not None and slope.nodes is not None:
                outputs[k] = Known(owners := walk.elements.copied(output.nodes))
                walk.elements.couple(owners, output.nodes, slope.nodes)
    remaining = iter(outputs)
    return [next(remaining) if here else Known() for here in rule.present]


def _by_custom_gradient(walk: Walk, bound: BoundOp, inputs: Sequence[Known], rule: PartialGraph) -> list[Known]:
    """An output depends on the inputs whose gradients its own gradient changes: the rule's links, backwards."""
    elements, mark = walk.elements, walk.elements.mark()
    outputs = [Known(elements.new(spec.shape) if spec.is_float else None) for spec in bound.outputs]
    seeds = [x for x in outputs if x.nodes is not None]
    given = [x.nodes for x, here in zip(inputs, rule.present, strict=True) if here]
    data = [Known(None, x.value) for x in inputs]
    gradients = replace(walk, second_order=False, by_value=True).through(rule.graph, data + seeds)
    elements.reverse_since(mark)
    slopes = [Known()] * len(gradients)
    if walk.second_order:
        slopes = replace(walk, second_order=False).through(rule.graph, [*inputs, *[Known()] * len(seeds)])
    for nodes, gradient, slope in zip(given, gradients, slopes, strict=True):
        if nodes is not None and gradient.nodes is not None:
            elements.link(nodes, gradient.nodes)
            if slope.nodes is not None:
                elements.couple(gradient.nodes, nodes, slope.nodes)
    return outputs


def _if(walk: Walk, bound: BoundOp, inputs: Sequence[Known], wanted: Positions) -> list[Known]:
    """The nodes are those of both branches, as with `where`."""
    then, otherwise = (walk.through(branch, inputs[1:], wanted) for branch in bound.attrs.values())
    condition = inputs[0].value
    return [
        walk.merged([a, b], spec)._replace(value=None if condition is None else (a if condition else b).value)
        for a, b, spec in zip(then, otherwise, bound.outputs, strict=True)
    ]


class _Loop(NamedTuple):
    """A body that takes `carries` carries, a row of each of the next `rows` inputs, and then the rest whole."""

    walk: Walk
    body: Graph
    carries: int
    rows: int
    reverse: bool = False

    def results(self, inputs: Sequence[Known], length: int | None, wanted: Positions) -> list[Known]:
        """A length of None stands for any."""
        wanted = needed_each_turn(self.body, self.carries, wanted)
        fixed = {k for k, i in unchanged(self.body).items() if k == i < self.carries}
        varying = [i for i in range(self.carries + self.rows) if i not in fixed]
        needed = needed_inputs(self.body, wanted)
        has_index_data = any(i in needed and inputs[i].value is not None for i in varying)
        if length is not None and (length <= _FEW_TURNS or has_index_data):
            return self._turn_by_turn(inputs, length, wanted)
        return self._by_copies(inputs, length, varying)

    def _turn_by_turn(self, inputs: Sequence[Known], length: int, wanted: Positions) -> list[Known]:
        whole, order = self.carries + self.rows, -1 if self.reverse else 1
        state, turns = inputs[: self.carries], []
        kept = sum(spec.size + 4 for spec in self.body.output_specs[self.carries :])
        self.walk.elements.budget.check(length * kept // 8)
        for turn in range(length)[::order]:
            rows = [Known(*(None if y is None else y[turn, ...] for y in x)) for x in inputs[self.carries : whole]]
            outputs = self.walk.through(self.body, [*state, *rows, *inputs[whole:]], wanted)
            state = outputs[: self.carries]
            turns.append(outputs[self.carries :])
        specs = self.body.output_specs[self.carries :]
        return [*state, *(_stacked([turn[k] for turn in turns[::order]], spec) for k, spec in enumerate(specs))]

    def _by_copies(self, inputs: Sequence[Known], length: int | None, varying: Sequence[int]) -> list[Known]:
        """The body is walked once, and its links are copied for each turn. Or one copy feeds itself."""
        elements, specs, order = self.walk.elements, self.body.input_specs, -1 if self.reverse else 1
        mark = elements.mark()
        entering = {
            i: elements.new(specs[i].shape)
            for i in varying
            if inputs[i].nodes is not None or (i < self.carries and (specs[i].is_float or self.walk.by_value))
        }
        outputs = self.walk.through(
            self.body, [Known(entering.get(i)) if i in varying else x for i, x in enumerate(inputs)]
        )
        most = min(_MOST_COPIED, elements.budget.most // 2)
        is_cycle = length is None or length * elements.size_since(mark) > most
        elements.has_cycles |= is_cycle
        copies = elements.repeat_since(mark, 1 if is_cycle or length is None else length)
        results = list(inputs[: self.carries])
        for i in varying:
            given, turns = _or_none(inputs[i], specs[i]), copies.of(entering.get(i, no_nodes(())))
            if i >= self.carries:
                if i in entering:
                    elements.link(given[::order], turns)
                continue
            results[i] = Known()
            if i in entering:
                leaving = copies.of(_or_none(outputs[i], specs[i]))
                elements.link(given, turns[0])
                elements.link(*((leaving, turns) if is_cycle else (leaving[:-1], turns[1:])))
                results[i] = Known((turns if is_cycle else leaving)[-1, ...])
        for x in outputs[self.carries :]:
            stacked = None if x.nodes is None else copies.of(x.nodes)[::order]
            results.append(
                Known(None if stacked is None else np.broadcast_to(stacked, (length or 0, *stacked.shape[1:])))
            )
        return results


def _or_none(x: Known, spec: Spec) -> Nodes:
    return no_nodes(spec.shape) if x.nodes is None else x.nodes


def _stacked(rows: Sequence[Known], spec: Spec) -> Known:
    values = [x.value for x in rows if x.value is not None]
    nodes = np.stack([_or_none(x, spec) for x in rows]) if any(x.nodes is not None for x in rows) else None
    return Known(nodes, np.stack(values) if values and len(values) == len(rows) else None)


def _scan(walk: Walk, bound: BoundOp, inputs: Sequence[Known], wanted: Positions) -> list[Known]:
    attrs = bound.attrs
    loop = _Loop(walk, attrs["body"], attrs["carries"], attrs["rows"], attrs["reverse"])
    return loop.results(inputs, attrs["length"], wanted)


def _while(walk: Walk, bound: BoundOp, inputs: Sequence[Known], wanted: Positions) -> list[Known]:
    body = bound.attrs["body"]
    carries, count = len(body.outputs), _turns(walk, body, inputs)
    results = _Loop(walk, body, carries, 0).results(inputs, count, wanted - {carries})
    return [*results, Known(None, None if count is None else np.array(count))]


def _turns(walk: Walk, body: Graph, inputs: Sequence[Known]) -> int | None:
    """How often a While runs, if that follows from index data."""
    state, wanted = [Known(None, x.value) for x in inputs], needed_each_turn(body, len(body.outputs), frozenset({0}))
    for count in range(_MOST_COUNTED_TURNS):
        if state[0].value is None:
            break
        if not state[0].value:
            return count
        state[: len(body.outputs)] = walk.through(body, state, wanted)
    return None


def _counted(walk: Walk, bound: BoundOp, inputs: Sequence[Known], wanted: Positions) -> list[Known]:
    if inputs[0].value is not None:
        return walk.through(bound.attrs["family"](int(inputs[0].value)), inputs[1:], wanted)
    moving = [i for i, x in enumerate(inputs) if x.nodes is not None]
    return walk.applied(all_on_all, bound, inputs, moving) if moving else [Known()] * len(bound.outputs)


NESTED: dict[OpDef, NestedRule] = {CALL: _call, IF: _if, SCAN: _scan, WHILE: _while, COUNTED: _counted}
