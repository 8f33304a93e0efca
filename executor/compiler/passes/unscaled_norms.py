"""Rewrites a graph for the usual case, in which the squares under a norm are far from overflow and underflow.

A norm is taken in a unit near its largest term, which costs a pass to find and a division for each term. At ordinary
sizes a unit of 1 gives the same bits. So it becomes 1, and the graph fails if a size is not ordinary.
"""

import math
from typing import Any

import numpy as np

from tapewire.executor.compiler.passes.simplify import simplified
from tapewire.executor.ir.graph import Graph, Step, Tracer
from tapewire.executor.ir.graph_ops import bind_call
from tapewire.executor.ops.binding import bind_op
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.wire.dtypes import FLOAT32, FLOAT64

# Higher derivatives divide by powers of the norm. Those of a large one would underflow unseen, so it has less room.
_ORDINARY = {FLOAT32: (2.0**-40, 2.0**16), FLOAT64: (2.0**-300, 2.0**100)}
_MOST_TERMS = 2.0**20


def _can_be_checked(bound: BoundOp) -> bool:
    return bound.outputs[0].size > 0 and bound.outputs[0].dtype in _ORDINARY


def is_unit(bound: BoundOp) -> bool:
    return bound.op.name == "_Binade" and bound.attrs["is_unit"] and _can_be_checked(bound)


def _check(bound: BoundOp) -> BoundOp:
    """Of a unit's largest term, or of the sum under a root, whose weights may have taken it out of range."""
    ops = Dispatcher(tracer := Tracer())
    x, *moves = (Term(ops, tracer.placeholder(spec)) for spec in bound.inputs)
    least, most = _ORDINARY[x.dtype]
    is_ordinary: Any = (x >= least) & (x <= most) | (x == 0)
    if moves:
        is_ordinary = ((x >= least**2) | ~moves[0]) & (x <= most**2 * _MOST_TERMS)
    return bind_call(tracer.graph([op("CheckNumerics", op("SelectV2", is_ordinary, x, math.inf)).handle]))


def with_unscaled_norms(graph: Graph) -> Graph:
    """Takes a simplified graph. The result either fails, or gives what that does."""
    if not any(is_unit(step.bound) for step in graph.steps):
        return graph
    specs, constants, steps = list(graph.specs), dict(graph.constants), []
    for step in graph.steps:
        if is_unit(step.bound) or (step.bound.op.name == "_NormRoot" and _can_be_checked(step.bound)):
            steps.append(Step(check := _check(step.bound), step.inputs, (len(specs),)))
            specs += check.outputs
        if is_unit(step.bound):
            (unit,), one = step.bound.outputs, len(specs)
            specs.append(unit.with_shape(()))
            constants[one] = np.ones((), unit.dtype)
            step = Step(bind_op("BroadcastTo", [specs[one]], shape=unit.shape), (one,), step.outputs)
        steps.append(step)
    return simplified(Graph(specs, graph.inputs, constants, steps, graph.outputs))
