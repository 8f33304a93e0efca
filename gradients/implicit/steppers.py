"""One step of y' = f(t, y). Each gives the next y and an estimate of its error."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tapewire.executor.ir.graph import Graph
from tapewire.executor.ops.notation import op
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.implicit.closures import call, choose, linearised

# Dormand and Prince (1980), of order 5 with an estimate of order 4. The last row is the result.
_DP_TIMES = (1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1)
_DP_ROWS = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_DP_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)

# Hairer and Wanner's RODAS, a Rosenbrock method of order 4 with an estimate of order 3. Both are L-stable.
_RODAS_GAMMA = 0.25
_RODAS_TIMES = (0.386, 0.21, 0.63, 1, 1)
_RODAS_DRIFTS = (0.25, -0.1043, 0.1035, -0.0362, 0, 0)
_RODAS_LAST = (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895)
_RODAS_ROWS = (
    (1.544,),
    (0.9466785280815826, 0.2557011698983284),
    (3.314825187068521, 2.896124015972201, 0.9986419139977817),
    _RODAS_LAST,
    (*_RODAS_LAST, 1),
)
_RODAS_COUPLINGS = (
    (-5.6688,),
    (-2.430093356833875, -0.2063599157091915),
    (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
    (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.7089089320616),
    (8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136, -6.058818238834054),
)


class Method(NamedTuple):
    # Takes f's graph, t, y, the step's length, and what f closes over.
    step: Callable[..., Sequence[Term]]
    # The power of the length by which its error estimate grows.
    order: int


def _combined(weights: Sequence[float], stages: Sequence[Term]) -> Any:
    return functools.reduce(operator.add, (k * weight for weight, k in zip(weights, stages, strict=True) if weight))


def _dormand_prince(f: Graph, t: Term, y: Term, h: Term, *params: Term) -> list[Term]:
    slopes = call(f, t, y, *params)
    for time, row in zip(_DP_TIMES, _DP_ROWS, strict=True):
        point = y + h * _combined(row, slopes)
        slopes += call(f, t + h * time, point, *params)
    return [point, h * _combined(_DP_ERROR, slopes)]


def _rodas(f: Graph, t: Term, y: Term, h: Term, *params: Term) -> list[Term]:
    slope, *partials = linearised(f, [t, y, *params], [0, 1])
    # An infinite slope, as of sqrt(y) at 0, is left to the error control.
    drift, jacobian = (choose(op("IsFinite", x), x, 0) for x in partials)
    positions = y._op("Range", (), {"limit": y.size})
    identity = (positions[:, None] == positions).astype(y.dtype)
    # This inverse is NaN for a singular matrix, so the step is shortened where a solve would fail.
    inverse = op("_LogDeterminantSlope", identity - jacobian.reshape(y.size, y.size) * (h * _RODAS_GAMMA))

    def solved(side: Term) -> Any:
        return op("MatMul", side.reshape(1, y.size), inverse).reshape(y.shape) * _RODAS_GAMMA

    stages = [solved(h * (slope + drift * (h * _RODAS_DRIFTS[0])))]
    for time, row, couplings, share in zip(_RODAS_TIMES, _RODAS_ROWS, _RODAS_COUPLINGS, _RODAS_DRIFTS[1:], strict=True):
        point = y + _combined(row, stages)
        (slope,) = call(f, t + h * time, point, *params)
        stages.append(solved(h * (slope + drift * (h * share) if share else slope) + _combined(couplings, stages)))
    return [point + stages[-1], stages[-1]]


EXPLICIT, STIFF = Method(_dormand_prince, 5), Method(_rodas, 4)
