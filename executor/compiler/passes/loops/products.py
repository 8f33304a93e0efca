"""Takes the work on a shared weight out of a Scan's turns. Only the order of some additions changes.

A sum of products, such as the weight's gradient, becomes one product after the loop. Each turn then saves two thin
factors, where it read and wrote the whole sum. And the weight is transposed once before the loop, not in each product.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tapewire.executor.compiler.passes.loops.tidying import Simplify
from tapewire.executor.ir.graph import Graph, Step, Tracer
from tapewire.executor.ir.graph_ops import SCAN, Loop, bind_call, loop_of
from tapewire.executor.ops.binding import bind_op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.dispatcher import Dispatcher

# A smaller sum stays in the fastest cache.
_LEAST_ELEMENTS = 2048


class _Sum(NamedTuple):
    """A carry that each turn only adds a product to."""

    carry: int
    product: Step
    addition: Step
    # That it is finite. What is not stays so, and one check at the end will do.
    checks: Sequence[Step]


def products_after_loops(graph: Graph, runnable: Simplify) -> Graph:
    """Takes a runnable graph, and gives one."""
    steps = [step._replace(bound=_rewritten(step.bound)) if step.bound.op is SCAN else step for step in graph.steps]
    if all(new.bound is old.bound for new, old in zip(steps, graph.steps, strict=True)):
        return graph
    return runnable(Graph(graph.specs, graph.inputs, graph.constants, steps, graph.outputs))


def _sums(loop: Loop) -> Iterator[_Sum]:
    body, readers = loop.body, defaultdict[int, list[Step]](list)
    writers = {slot: step for step in body.steps for slot in step.outputs}
    for step in body.steps:
        for slot in step.inputs:
            readers[slot].append(step)

    def uses(slot: int) -> int:
        return len(readers[slot]) + list(body.outputs).count(slot)

    for k, (old, new) in enumerate(zip(body.inputs, body.outputs[: loop.carries], strict=False)):
        spec, addition = body.specs[old], writers.get(new)
        if spec.size < _LEAST_ELEMENTS or not spec.is_float or addition is None or addition.bound.op.name != "AddV2":
            continue
        if old not in addition.inputs or uses(old) > 1:
            continue
        term = addition.inputs[1 - addition.inputs.index(old)]
        product = writers.get(term)
        if product is None or product.bound.op.name != "MatMul" or uses(term) > 1 or body.specs[term] is not spec:
            continue
        checks = [x for x in readers[new] if x.bound.op.name == "CheckNumerics" and not uses(x.outputs[0])]
        if uses(new) == len(checks) + 1 and sum(x.size for x in product.bound.inputs) <= spec.size:
            yield _Sum(k, product, addition, checks)


def _rewritten(scan: BoundOp) -> BoundOp:
    """The Scan, or a Call that gives the same."""
    if not (loop := loop_of(scan)).surely_turns:
        return scan
    if (turned_body := _with_weights_transposed(loop)) is not None:
        scan = (loop := loop._replace(body=turned_body)).bound()
    if not (sums := list(_sums(loop))):
        return scan
    body, specs = loop.body, list(loop.body.specs)
    gone = {step.outputs for x in sums for step in (x.product, x.addition, *x.checks)}
    steps, outputs = [step for step in body.steps if step.outputs not in gone], list(body.outputs)
    # By factor, its position among the outputs, where its summed axis is the first.
    places: dict[tuple[int, bool], int] = {}
    for x in sums:
        outputs[x.carry] = body.inputs[x.carry]
        for slot, is_flipped in _factors(x.product):
            if places.setdefault((slot, is_flipped), len(outputs)) == len(outputs):
                turned = bind_op("Transpose", [specs[slot]], perm=(1, 0) if is_flipped else (0, 1))
                outputs.append(len(specs))
                steps.append(Step(turned, (slot,), (len(specs),)))
                specs += turned.outputs
    ops = Dispatcher(tracer := Tracer())
    saving = loop._replace(body=Graph(specs, body.inputs, body.constants, steps, outputs)).bound()
    results = ops.apply(saving, [tracer.placeholder(spec) for spec in scan.inputs])
    for x in sums:
        stacks = [results[places[factor]] for factor in _factors(x.product)]
        left, right = (ops.op("Reshape", stack, shape=(-1, stack.spec.shape[-1])) for stack in stacks)
        results[x.carry] = ops.op("AddV2", results[x.carry], ops.op("MatMul", left, right, transpose_a=True))
        for check in x.checks:
            ops.apply(check.bound, [results[x.carry]])
    return bind_call(tracer.graph(results[: len(scan.outputs)]))


def _with_weights_transposed(loop: Loop) -> Graph | None:
    """A body with a step for each such transpose, which tidying will move out. None if there is none."""
    body, specs, steps = loop.body, list(loop.body.specs), []
    whole = set(body.inputs[loop.carries + loop.rows :])
    for step in body.steps:
        bound, reads, writes = step
        is_flipped = bound.op.name == "MatMul" and bound.attrs["transpose_b"] and reads[1] in whole
        if is_flipped and bound.inputs[1].size >= _LEAST_ELEMENTS and min(bound.outputs[0].shape) > 1:
            steps.append(Step(bind_op("Transpose", bound.inputs[1:]), reads[1:], (len(specs),)))
            specs += steps[-1].bound.outputs
            product = bind_op("MatMul", [bound.inputs[0], specs[-1]], transpose_a=bound.attrs["transpose_a"])
            step = Step(product, (reads[0], len(specs) - 1), writes)
        steps.append(step)
    return Graph(specs, body.inputs, body.constants, steps, body.outputs) if len(steps) > len(body.steps) else None


def _factors(product: Step) -> list[tuple[int, bool]]:
    """Each operand's slot, and whether the summed axis is its last."""
    attrs = product.bound.attrs
    return [(product.inputs[0], not attrs["transpose_a"]), (product.inputs[1], attrs["transpose_b"])]
