"""The pattern of each op. An elementwise op that is not listed is taken to have poles, which is always safe."""

import math
from collections.abc import Iterator

from tapewire.executor.ir.graph import Graph, subgraphs
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.ops.record import OPS, BoundOp
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.masks.patterns import (
    Batched,
    Contribution,
    Cotangents,
    Elementwise,
    Linear,
    LinearByRows,
    Literals,
    Masking,
    Pattern,
    Reduction,
    Spectral,
    Writing,
    scales,
)
from tapewire.gradients.masks.products import Contraction, Convolution, convolution_labels, einsum_labels, matmul_labels
from tapewire.gradients.masks.step import Hazard, PathStep, is_ordinary
from tapewire.gradients.registry import real_value
from tapewire.wire.pauses import paced


class Nested(Pattern):
    """An op that runs graphs. Its rule takes and gives cotangents, and passes the masks through those graphs."""

    selects = True

    def hazard(self, bound: BoundOp, literals: Literals) -> Hazard:
        if bound.op.mapped:
            inner: BoundOp = bound.attrs["bound_ops"][0]
            return pattern_of(inner).hazard(inner, literals)
        opaque = bound.attrs.get("custom") is not None
        return Hazard.POLE if opaque else max(map(hazard_of, subgraphs(bound)), default=Hazard.POLE)

    def backward(self, step: PathStep, gs: Cotangents) -> Iterator[Contribution]:
        return (Contribution(i, *found) for i, found in step.partials(gs, request=step.request(gs)))


@cached_in_notes
def hazard_of(graph: Graph) -> Hazard:
    """The worst of its ops'."""
    numbers = {
        slot: x for slot, array in graph.constants.items() if array.ndim == 0 and (x := real_value(array)) is not None
    }
    hazards = (
        pattern_of(bound).hazard(bound, {i: numbers[slot] for i, slot in enumerate(reads) if slot in numbers})
        for bound, reads, _ in paced(graph.steps)
        if bound.differentiable_inputs
    )
    return max(hazards, default=Hazard.NONE)


def _divides(literals: Literals) -> Hazard:
    return Hazard.NONE if is_ordinary(literals.get(1)) else Hazard.POLE


def _raises(literals: Literals) -> Hazard:
    return Hazard.SLOPE if literals.get(1, 0) >= 1 and literals[1].is_integer() else Hazard.POLE


def _other(step: PathStep, i: int) -> Term:
    return step.input(1 - i)


def _quotient_factor(step: PathStep, i: int) -> Term:
    return step.input(0) if i else 1 / step.input(1)


def _power_factor(step: PathStep, i: int) -> Term:
    """A base of 0 or infinity leaves the exponent only its sign to decide, and one of 1 not even that."""
    if i == 0:
        return step.input(1)
    base = step.input(0)
    return op("SelectV2", (base == 0) | (base == math.inf), step.result(), base - 1)  # type: ignore[no-any-return]


def _clip_gate(step: PathStep, i: int) -> Term:
    x, low, high = map(step.input, range(3))
    above = op("Maximum", x, low) > high
    return above if i == 2 else ((x < low) if i else ~(x < low)) & ~above  # type: ignore[no-any-return]


PATTERNS: dict[str, Pattern] = {}


def _assign(names: str, pattern: Pattern) -> None:
    PATTERNS.update(dict.fromkeys(names.split(), pattern))


_assign(
    "Identity BroadcastTo Fill Neg Cast CheckNumerics AddN _After _Require _Ldexp _NanIfInfinite",
    Elementwise(Hazard.NONE),
)
_assign("Complex Real Imag Conj", Elementwise(Hazard.NONE))
_assign("ComplexAbs", Elementwise())
_assign("Abs Square Sin Cos Atan Tanh Sigmoid Softplus Erf Erfc Elu FloorMod", Elementwise())
_assign("_TanhSlope _OneMinusSquare _LogCosh", Elementwise())
_assign("Exp Expm1 Sinh Cosh", Elementwise(Hazard.OVERFLOW))
_assign("AddV2 Sub BiasAdd", Elementwise(Hazard.NONE, adds=True))
_assign("SquaredDifference", Elementwise(adds=True))
_assign("Mul", Elementwise(scales, factor=_other, proportional_to=(0, 1)))
_assign("RealDiv", Elementwise(_divides, factor=_quotient_factor, proportional_to=(0,)))
_assign("Pow _PowLog", Elementwise(_raises, factor=_power_factor))
_assign("Xlogy", Elementwise(Hazard.POLE, factor=lambda step, i: step.input(0) if i else op("Log", step.input(1))))
_assign("DivNoNan", Elementwise(Hazard.POLE, gate=lambda step, i: step.input(1) != 0))

_assign("SelectV2", Elementwise(Hazard.NONE, gate=lambda step, i: step.input(0) if i == 1 else ~step.input(0)))
_assign("Maximum", Elementwise(gate=lambda step, i: ~(step.input(i) < step.input(1 - i))))
_assign("Minimum", Elementwise(gate=lambda step, i: ~(step.input(i) > step.input(1 - i))))
_assign("ClipByValue", Elementwise(Hazard.NONE, gate=_clip_gate))
_assign("_Weighted", Elementwise(gate=lambda step, i: step.input(1) != 0))
# What it cleaned is still there before it, and spoils a gradient as a pole would.
_assign("_Masked _AlreadyMasked", Masking(Hazard.POLE, gate=lambda step, i: step.input(1)))
# These let a NaN through, so there is no missing data for them to hide, and a plain network needs no masks.
_assign("Relu", Elementwise(Hazard.NONE, lambda step, i: step.result() != 0, Hazard.OVERFLOW))
_assign("Relu6", Elementwise(Hazard.NONE, lambda step, i: (step.result() != 0) & (step.result() != 6), Hazard.OVERFLOW))
_assign("ReluGrad", Elementwise(Hazard.NONE, lambda step, i: ~(step.input(1) <= 0), Hazard.OVERFLOW))
_assign(
    "LeakyRelu",
    Elementwise(Hazard.NONE, lambda step, i: ~(step.input(0) <= 0) | (step.bound.attrs["alpha"] != 0), Hazard.OVERFLOW),
)

_assign("Reshape ExpandDims Squeeze Transpose ReverseV2 ConcatV2 Pack Tile Sum Mean", Linear())
_assign("_SliceAdd ScatterAdd", Writing())
_assign("Slice StridedSlice GatherV2 Split Unpack IdentityN ParallelUnpack", Linear(selects=True))
_assign("ParallelPack", Linear())
_assign("ScatterUpdate", Writing(selects=True))
_assign("Pad", Linear(pads=True))
_assign("BiasAddGrad Replicate AllReduce _SumReplicas", Linear(takes_bools=False))
_assign("Cumsum", Linear(selects=True, pads=True))
_assign(
    "UnsortedSegmentSum _Triangle AvgPool _AvgPoolSpread MaxPool _MaxPoolScatter _MaxPoolGather",
    Linear(selects=True, pads=True, takes_bools=False),
)
_assign(" ".join(name for name, record in OPS.items() if record.updates), Linear())

_assign("Max Min", Reduction(selects=True))
_assign("Prod LogSumExp EuclideanNorm", Reduction())
_assign("Softmax LogSoftmax", Batched(1))
_assign("_Balance _Recenter FFT IFFT RFFT IRFFT", LinearByRows(1))
_assign("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits", Batched(1))
_assign(
    "Cholesky MatrixInverse MatrixSolve MatrixTriangularSolve LogMatrixDeterminant _LogDeterminantSlope",
    Batched(2, Hazard.POLE),
)
_assign("Qr MatrixPseudoInverse MatrixExponential", Batched(2, Hazard.POLE))
_assign("MatrixDeterminant _Cofactors _CofactorsSlope", Batched(2))
_assign("Eig SelfAdjointEigV2 Svd", Spectral(2, Hazard.POLE))
_assign("MatMul BatchMatMulV2 _ComplexBatchMatMul", Contraction(matmul_labels))
_assign("Einsum", Contraction(einsum_labels))
_assign("Conv2D Conv2DTranspose", Convolution(convolution_labels))
_assign("_Conv2DFilter", Contraction(convolution_labels))

_NESTED, _WITH_POLES, _OPAQUE = Nested(), Elementwise(Hazard.POLE), Pattern()


def pattern_of(bound: BoundOp) -> Pattern:
    record = bound.op
    if record.mapped:
        return _NESTED
    if record.name in PATTERNS:
        return PATTERNS[record.name]
    return _NESTED if record.runs_graphs else _WITH_POLES if record.elementwise else _OPAQUE
