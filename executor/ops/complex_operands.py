"""Which ops take complex operands. Any other refuses them, so that no kernel or rule meets one unprepared.

`gradients/rules/complex_numbers.py` says how each is differentiated.
"""

from collections.abc import Sequence

from tapewire.executor.ops.record import OPS, OpDef, Role
from tapewire.executor.ops.spec import Spec
from tapewire.wire.errors import InvalidArgumentError

_FAMILIES = (
    "Real Imag Conj Angle ComplexAbs _ComplexSign FFT IFFT IRFFT Cast Round",
    "Neg Square Reciprocal Sqrt Rsqrt Exp Expm1 Log Log1p Log2 Log10",
    "Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh _TanhSlope",
    "AddV2 Sub Mul RealDiv DivNoNan Pow _Monomial _PowLog AddN SelectV2",
    "Equal NotEqual IsNan IsInf IsFinite CheckNumerics",
    "Sum Mean Prod Cumsum _Exponents _Ldexp",
    "MatMul _ComplexBatchMatMul Einsum Cholesky MatrixInverse MatrixSolve MatrixTriangularSolve _Triangle",
    "LogMatrixDeterminant _LogDeterminantSlope MatrixDeterminant _Cofactors _CofactorsSlope",
    "Eig SelfAdjointEigV2 Svd Qr MatrixPseudoInverse MatrixExponential",
    "Shape Size Rank ZerosLike OnesLike Fill ConcatV2 Pack Split Unpack Pad Tile",
    "GatherV2 UnsortedSegmentSum _SliceAdd ScatterAdd ScatterUpdate ResourceScatterAdd ResourceScatterUpdate",
    "Assign AssignAdd AssignSub _AssignAddRows ApplyGradientDescent ApplyMomentum _TouchedRows",
    "_Masked _AlreadyMasked _PassesTerm _PassesFactor _NanIfInfinite _AllFinite _Done _Replicas _OnReplica",
)
_TAKE_COMPLEX = frozenset(" ".join(_FAMILIES).split())

# On complex operands these mean more than the rules and passes that know their names assume. So they become other ops.
_COMPLEX_FORMS = {"Abs": "ComplexAbs", "Sign": "_ComplexSign", "BatchMatMulV2": "_ComplexBatchMatMul"}


def takes_complex(op: OpDef) -> bool:
    return op.name in _TAKE_COMPLEX or op.name in _COMPLEX_FORMS or op.view is not None or op.runs_graphs


def complex_form(op: OpDef, inputs: Sequence[Spec]) -> OpDef:
    """The op that stands for `op` on these inputs, of which some are complex."""
    for x, (name, role) in zip(inputs, op.roles(len(inputs)), strict=True):
        if x.is_complex and (role is Role.INDEX or not takes_complex(op)):
            raise InvalidArgumentError(
                f"input '{name}' must be real, but it is {x.dtype}; take its real part, its imaginary part or its "
                "absolute value first."
            )
    return OPS[_COMPLEX_FORMS[op.name]] if op.name in _COMPLEX_FORMS else op
