"""The dependency rule of each op. An elementwise op needs no line, unless it has fewer second derivatives than most."""

from tapewire.executor.ops.arrays.views import strided_index
from tapewire.executor.ops.record import OPS, OpDef
from tapewire.gradients.sparsity import families, windows
from tapewire.gradients.sparsity.families import Rule

RULES: dict[str, Rule] = {}


def _assign(names: str, rule: Rule) -> None:
    RULES.update(dict.fromkeys(names.split(), rule))


_assign("AddV2 Sub AddN BiasAdd Neg Cast BroadcastTo Fill _Masked _NanIfInfinite _Ldexp", families.piecewise_linear)
_assign("_AlreadyMasked Complex Real Imag Conj", families.piecewise_linear)
_assign("Abs Relu Relu6 LeakyRelu Maximum Minimum ClipByValue SelectV2 FloorMod", families.piecewise_linear)
_assign("Mul _Weighted", families.with_couples((0, 1)))
_assign("RealDiv DivNoNan Xlogy", families.with_couples((0, 1), (1, 1)))
_assign("Identity IdentityN CheckNumerics ReluGrad _After _Require", families.passes_through)
_assign(" ".join(name for name, record in OPS.items() if record.updates), families.passes_through)

_assign("Reshape ExpandDims Squeeze Transpose ReverseV2 Slice StridedSlice", families.moves)
_assign("ConcatV2 Pack Split Unpack Pad Tile", families.moves)
_assign("_Triangle", families.triangle)
_assign("GatherV2", families.gathers)
_assign("ScatterAdd", families.scatters)
_assign("ScatterUpdate", families.overwrites)
_assign("UnsortedSegmentSum", families.sums_segments)
_assign("_SliceAdd", families.adds_to_slice(lambda bound: strided_index(bound.inputs[0], **bound.attrs)))

_assign("Sum Mean Max Min", families.sums)
_assign("Prod LogSumExp EuclideanNorm", families.reduces)
_assign("BiasAddGrad", families.sums_to_last_axis)
_assign("Cumsum", families.accumulates)
_assign("FFT IFFT RFFT IRFFT", families.mixes_rows)

_assign("MatMul BatchMatMulV2 _ComplexBatchMatMul", families.contracts(families.matmul_equation))
_assign("Einsum", families.contracts(lambda bound: bound.attrs["equation"]))
_assign("Softmax LogSoftmax _Balance _Recenter", families.batched(1))
_assign("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits", families.batched(1))
_assign("Cholesky MatrixInverse LogMatrixDeterminant _LogDeterminantSlope", families.batched(2))
_assign("Eig SelfAdjointEigV2 Svd Qr MatrixPseudoInverse MatrixExponential", families.batched(2))
_assign("MatrixDeterminant _Cofactors _CofactorsSlope", families.batched(2))
_assign("MatrixSolve MatrixTriangularSolve", families.solves)

_assign("MaxPool AvgPool _MaxPoolGather", windows.pools)
_assign("_MaxPoolScatter _AvgPoolSpread", windows.unpools)
_assign("Conv2D", windows.convolves)
_assign("Conv2DTranspose", windows.convolves_back)
_assign("_Conv2DFilter", windows.correlates)

# Nodes do not tell one replica from another.
_assign("ParallelPack ParallelUnpack Replicate AllReduce _SumReplicas _SideBySide _Mapped", families.all_on_all)


def rule_of(op: OpDef) -> Rule | None:
    return RULES.get(op.name) or (families.elementwise if op.elementwise else None)
