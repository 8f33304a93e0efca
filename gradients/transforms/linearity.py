"""Whether a custom rule is linear in its seeds, as it must be to serve the other mode.

It need not be: a custom gradient may clip its seed, or iterate until it has converged.
"""

import enum
from collections.abc import Sequence

from tapewire.executor.ir.graph import Graph, subgraphs
from tapewire.executor.ir.graph_ops import CALL, COUNTED, IF, SCAN, WHILE
from tapewire.executor.ops.record import BoundOp
from tapewire.gradients.registry import bind_rule

# Each gives the same for all finite values.
_IGNORE_VALUES = frozenset(["ZerosLike", "OnesLike", "Shape", "Size", "Rank", "_Done", "IsFinite", "_AllFinite"])
_LINEAR_IN_SECOND = frozenset(["MatrixSolve", "MatrixTriangularSolve"])


class _Dependence(enum.IntEnum):
    """Of a value on the seeds."""

    NONE = 0
    LINEAR = 1
    OTHER = 2


_States = Sequence[_Dependence]


def is_linear(graph: Graph, seeds: Sequence[bool]) -> bool:
    """In the inputs that `seeds` marks."""
    return _Dependence.OTHER not in _through(graph, list(map(_Dependence, seeds)))


def _through(graph: Graph, inputs: _States) -> list[_Dependence]:
    states = dict(zip(graph.inputs, inputs, strict=True))
    for bound, reads, writes in graph.steps:
        given = [states.get(slot, _Dependence.NONE) for slot in reads]
        if any(given) and bound.op.name not in _IGNORE_VALUES:
            states.update(zip(writes, _step(bound, given), strict=True))
    return [states.get(slot, _Dependence.NONE) for slot in graph.outputs]


def _step(bound: BoundOp, given: _States) -> _States:
    other = [_Dependence.OTHER] * len(bound.outputs)
    if bound.op.mapped:
        return _step(bound.attrs["bound_ops"][0], given)
    if bound.op is CALL:
        return _through(bound.attrs["graph"], given)
    if bound.op is IF:
        return other if given[0] else list(map(max, *(_through(branch, given[1:]) for branch in subgraphs(bound))))
    if bound.op is COUNTED:
        return other if given[0] else _through(bound.attrs["family"](2), given[1:])
    if bound.op is SCAN:
        return _loop(bound.attrs["body"], given, bound.attrs["carries"])
    if bound.op is WHILE:
        carries = _loop(bound.attrs["body"], given, len(bound.outputs) - 1)
        return other if carries[0] else [*carries, _Dependence.NONE]
    if bound.op.name in ("_Masked", "_AlreadyMasked"):  # a mask changes no finite value
        return given[:1]
    return [_Dependence.LINEAR] * len(other) if _Dependence.OTHER not in given and _is_linear(bound, given) else other


def _loop(body: Graph, given: _States, carries: int) -> _States:
    while True:
        results = _through(body, given)
        widened = [*map(max, given[:carries], results), *given[carries:]]
        if widened == list(given):
            return [*widened[:carries], *results[carries:]]
        given = widened


def _is_linear(bound: BoundOp, moving: _States) -> bool:
    """An op is linear in some inputs if its gradient rule for them looks at neither them nor its result."""
    bits = sum(bool(state) << i for i, state in enumerate(moving))
    if bits & ~bound.differentiable_inputs:
        return False
    bound_rule = bind_rule(bound, bits)
    if bound.op.name in _LINEAR_IN_SECOND:
        return not moving[0]
    if bound.op.name == "Einsum":
        return bits.bit_count() == 1
    has_partials = len(bound_rule.calls) == bits.bit_count()
    return has_partials and not bound_rule.kept_outputs and not any(moving[i] for i in bound_rule.kept_inputs)
