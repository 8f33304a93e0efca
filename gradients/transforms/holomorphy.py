"""Whether a complex value has one complex derivative by a complex source. It is told from the ops between them."""

import enum
import functools
import operator
from collections.abc import Iterable, Sequence

from tapewire.executor.ir.graph import Graph, subgraphs
from tapewire.executor.ir.graph_ops import CALL, COUNTED, IF, SCAN, WHILE
from tapewire.executor.ops.connectivity import Entry
from tapewire.executor.ops.record import BoundOp
from tapewire.gradients.registry import flags
from tapewire.gradients.transforms.custom import custom_rules
from tapewire.wire.pauses import paced

# Their complex results depend on both an input and its conjugate, as any real result does.
_MIXING = frozenset(
    ["_ComplexSign", "Cholesky", "SelfAdjointEigV2", "Svd", "Qr", "MatrixPseudoInverse", "LogMatrixDeterminant"]
)


class _Dependence(enum.Flag):
    """Of a value on the source z. A backward pass conjugates twice, so a derivative can be holomorphic again."""

    NONE = 0
    ON_Z = 1
    ON_CONJUGATE = 2
    MIXED = 3


_States = Sequence[_Dependence]
_CONJUGATED = {_Dependence.ON_Z: _Dependence.ON_CONJUGATE, _Dependence.ON_CONJUGATE: _Dependence.ON_Z}


def is_holomorphic(entries: Sequence[Entry], target: int, source: int) -> bool:
    """Between the tensors with these keys."""
    states = {source: _Dependence.ON_Z}
    _follow(((entry.bound, entry.inputs, entry.outputs) for entry in entries), states)
    return _Dependence.ON_CONJUGATE not in states.get(target, _Dependence.NONE)


def _follow(steps: Iterable[tuple[BoundOp, Sequence[int], Sequence[int]]], states: dict[int, _Dependence]) -> None:
    for bound, reads, writes in paced(steps):
        pairs = zip(reads, flags(bound.differentiable_inputs, len(reads)), strict=True)
        given = [states.get(x, _Dependence.NONE) if passes else _Dependence.NONE for x, passes in pairs]
        if any(given):
            for y, spec, state in zip(writes, bound.outputs, _step(bound, given), strict=False):
                if state and spec.is_float:
                    states[y] = states.get(y, state) | (state if spec.is_complex else _Dependence.MIXED)


def _through(graph: Graph, inputs: _States) -> _States:
    states = dict(zip(graph.inputs, inputs, strict=True))
    _follow(graph.steps, states)
    return [states.get(slot, _Dependence.NONE) for slot in graph.outputs]


def _step(bound: BoundOp, given: _States) -> _States:
    if bound.op.mapped:
        return _step(bound.attrs["bound_ops"][0], given)
    if bound.op.name in _MIXING or (bound.op is CALL and (custom_rules(bound).gradient or custom_rules(bound).tangent)):
        return [_Dependence.MIXED] * len(bound.outputs)
    if bound.op.name == "Eig":  # its vectors are scaled by their lengths
        return [given[0], _Dependence.MIXED]
    if bound.op is CALL:
        return _through(bound.attrs["graph"], given)
    if bound.op is IF:
        return list(map(operator.or_, *(_through(branch, given[1:]) for branch in subgraphs(bound))))
    if bound.op is COUNTED:
        return _through(bound.attrs["family"](2), given[1:])
    if bound.op in (SCAN, WHILE):
        body = bound.attrs["body"]
        return _loop(body, given, bound.attrs.get("carries", len(body.outputs)))
    flips = _conjugated_inputs(bound)
    seen = (_CONJUGATED.get(state, state) if i in flips else state for i, state in enumerate(given))
    return [functools.reduce(operator.or_, seen)] * len(bound.outputs)


def _conjugated_inputs(bound: BoundOp) -> list[int]:
    if bound.op.name == "_ComplexBatchMatMul":
        return [i for i, flag in enumerate(bound.attrs.values()) if flag]
    return [0] if bound.op.name in ("Conj", "_LogDeterminantSlope") or bound.attrs.get("adjoint") else []


def _loop(body: Graph, given: _States, carries: int) -> _States:
    while True:
        results = _through(body, given)
        widened = [*map(operator.or_, given[:carries], results), *given[carries:]]
        if widened == list(given):
            return [*widened[:carries], *results[carries:]]
        given = widened
