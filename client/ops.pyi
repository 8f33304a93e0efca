# Made from the op table by `make generate`.
from collections.abc import Sequence
from typing import Any as _Any

from tapewire.client.tensor import Tensor

def Abs(x: _Any, /) -> Tensor:
    """The absolute value. Its slope at 0 is 0."""

def Acos(x: _Any, /) -> Tensor:
    """The inverse cosine."""

def Acosh(x: _Any, /) -> Tensor:
    """The inverse hyperbolic cosine."""

def AddN(*inputs: _Any) -> Tensor:
    """The sum of tensors of one shape."""

def AddV2(x: _Any, y: _Any, /) -> Tensor:
    """x + y."""

Add = AddV2

def All(x: _Any, /, *, axis: int | Sequence[int] | None = ..., keep_dims: bool = ...) -> Tensor:
    """Whether all hold over `axis`, or over all axes."""

def AllReduce(x: _Any, /, *, reduction: str = ...) -> Tensor:
    """The `sum` or `mean` of the replicas' tensors, on every replica."""

def Angle(x: _Any, /) -> Tensor:
    """The angle from the positive real axis, from -pi to pi."""

def Any(x: _Any, /, *, axis: int | Sequence[int] | None = ..., keep_dims: bool = ...) -> Tensor:
    """Whether any holds over `axis`, or over all axes."""

def ApplyAdam(
    var: _Any,
    m: _Any,
    v: _Any,
    beta1_power: _Any,
    beta2_power: _Any,
    lr: _Any,
    beta1: _Any,
    beta2: _Any,
    epsilon: _Any,
    grad: _Any,
    /,
) -> None:
    """One step of Adam, which updates `var` and its moments `m` and `v`."""

def ApplyAdamW(
    var: _Any,
    m: _Any,
    v: _Any,
    beta1_power: _Any,
    beta2_power: _Any,
    lr: _Any,
    beta1: _Any,
    beta2: _Any,
    epsilon: _Any,
    weight_decay: _Any,
    grad: _Any,
    /,
) -> None:
    """var -= lr * weight_decay * var, and then ApplyAdam."""

def ApplyGradientDescent(var: _Any, alpha: _Any, delta: _Any, /) -> None:
    """var -= alpha * delta."""

def ApplyMomentum(var: _Any, accum: _Any, lr: _Any, grad: _Any, momentum: _Any, /, *, use_nesterov: bool = ...) -> None:
    """accum = accum * momentum + grad; var -= lr * accum."""

def ArgMax(x: _Any, /, *, axis: int = ...) -> Tensor:
    """The position of the first largest element along `axis`, as int64."""

def ArgMin(x: _Any, /, *, axis: int = ...) -> Tensor:
    """The position of the first smallest element along `axis`, as int64."""

def ArgSort(x: _Any, /, *, axis: int = ...) -> Tensor:
    """The positions that would sort x along `axis`, as int64. Equal elements keep their order, and NaN comes last."""

def Asin(x: _Any, /) -> Tensor:
    """The inverse sine."""

def Asinh(x: _Any, /) -> Tensor:
    """The inverse hyperbolic sine."""

def Assign(variable: _Any, value: _Any, /) -> None:
    """Sets a variable to `value`, which broadcasts."""

def AssignAdd(variable: _Any, value: _Any, /) -> None:
    """Adds `value` to a variable."""

def AssignSub(variable: _Any, value: _Any, /) -> None:
    """Subtracts `value` from a variable."""

def Atan(x: _Any, /) -> Tensor:
    """The inverse tangent."""

def Atan2(y: _Any, x: _Any, /) -> Tensor:
    """The angle of the point (x, y)."""

def Atanh(x: _Any, /) -> Tensor:
    """The inverse hyperbolic tangent."""

def AvgPool(
    input: _Any,
    /,
    *,
    ksize: int | Sequence[int],
    strides: int | Sequence[int],
    padding: str = ...,
    explicit_paddings: int | Sequence[int] | None = ...,
) -> Tensor:
    """The mean of each window of `ksize`. Padding is not counted."""

def BatchMatMulV2(x: _Any, y: _Any, /, *, adj_x: bool = ..., adj_y: bool = ...) -> Tensor:
    """Matrix products over the last two axes; the axes before them broadcast. A flag takes the conjugate transpose."""

def BesselI0(x: _Any, /) -> Tensor:
    """The modified Bessel function of the first kind and order 0."""

def BesselI1(x: _Any, /) -> Tensor:
    """The modified Bessel function of the first kind and order 1."""

def Betainc(a: _Any, b: _Any, x: _Any, /) -> Tensor:
    """The regularised incomplete beta function."""

def BiasAdd(value: _Any, bias: _Any, /) -> Tensor:
    """`value` plus a vector along its last axis."""

def BiasAddGrad(gradients: _Any, /) -> Tensor:
    """The sum over all axes but the last."""

def BitwiseAnd(x: _Any, y: _Any, /) -> Tensor:
    """The bits that are set in both x and y."""

def BitwiseOr(x: _Any, y: _Any, /) -> Tensor:
    """The bits that are set in x or y."""

def BitwiseXor(x: _Any, y: _Any, /) -> Tensor:
    """The bits that are set in just one of x and y."""

def BroadcastTo(x: _Any, /, *, shape: int | Sequence[int]) -> Tensor:
    """x repeated to fill `shape`."""

def Cast(x: _Any, /, *, dtype: _Any) -> Tensor:
    """x in another dtype. Floats become integers by truncation, and integers wrap. No imaginary part is dropped."""

def Cbrt(x: _Any, /) -> Tensor:
    """The cube root, also of a negative number."""

def Ceil(x: _Any, /) -> Tensor:
    """The smallest whole number not below x."""

def CheckNumerics(x: _Any, /, *, message: str = ...) -> Tensor:
    """x, unless it holds NaN or an infinity: then it fails with `message`. Its gradient is checked too."""

def Cholesky(matrix: _Any, /) -> Tensor:
    """The lower L with L L^H = matrix, from its lower triangle. One that is not positive definite gives NaN."""

def ClipByValue(x: _Any, low: _Any, high: _Any, /) -> Tensor:
    """min(max(x, low), high). On a bound, the gradient goes to x."""

def Complex(real: _Any, imag: _Any, /) -> Tensor:
    """real + i * imag, with each part exactly as it is given."""

def ComplexAbs(x: _Any, /) -> Tensor:
    """The absolute value. Its slope at 0 is 0."""

def ConcatV2(*inputs: _Any, axis: int = ...) -> Tensor:
    """The inputs joined along `axis`."""

Concat = ConcatV2

def Conj(x: _Any, /) -> Tensor:
    """The complex conjugate."""

def Conv2D(
    input: _Any,
    filter: _Any,
    /,
    *,
    strides: int | Sequence[int] = ...,
    padding: str = ...,
    explicit_paddings: int | Sequence[int] | None = ...,
    dilations: int | Sequence[int] = ...,
) -> Tensor:
    """Slides `filter` [height, width, channels / groups, outputs], unflipped, over the NHWC images in `input`."""

def Conv2DTranspose(
    input: _Any,
    filter: _Any,
    /,
    *,
    shape: int | Sequence[int],
    strides: int | Sequence[int] = ...,
    padding: str = ...,
    explicit_paddings: int | Sequence[int] | None = ...,
    dilations: int | Sequence[int] = ...,
) -> Tensor:
    """The adjoint of Conv2D with the same `filter` and attributes, for images of this `shape`."""

def Cos(x: _Any, /) -> Tensor:
    """The cosine."""

def Cosh(x: _Any, /) -> Tensor:
    """The hyperbolic cosine."""

def Cumsum(x: _Any, /, *, axis: int = ..., exclusive: bool = ..., reverse: bool = ...) -> Tensor:
    """Running sums along `axis`: from the end if `reverse`, without the element itself if `exclusive`."""

def Digamma(x: _Any, /) -> Tensor:
    """The derivative of Lgamma."""

def DivNoNan(x: _Any, y: _Any, /) -> Tensor:
    """x / y, and 0 where y is 0."""

def Eig(matrix: _Any, /) -> tuple[Tensor, ...]:
    """A square matrix's complex eigenvalues, in no particular order, and its eigenvectors as columns of length 1."""

def Einsum(*inputs: _Any, equation: str) -> Tensor:
    """Sums of products of any number of inputs, written as in NumPy: 'ij,jk->ik', 'ii', '...i,...i->...'."""

def Elu(x: _Any, /) -> Tensor:
    """x above 0, exp(x) - 1 elsewhere."""

def Equal(x: _Any, y: _Any, /) -> Tensor:
    """x == y."""

def Erf(x: _Any, /) -> Tensor:
    """The error function."""

def Erfc(x: _Any, /) -> Tensor:
    """1 - erf(x), accurate for large x."""

def Erfcx(x: _Any, /) -> Tensor:
    """exp(x^2) * erfc(x), without overflow."""

def Erfinv(x: _Any, /) -> Tensor:
    """The inverse of the error function."""

def EuclideanNorm(x: _Any, /, *, axis: int | Sequence[int] | None = ..., keep_dims: bool = ...) -> Tensor:
    """The root of the sum of squares, without overflow and with slope 0 at 0, over `axis`, or over all axes."""

def Exp(x: _Any, /) -> Tensor:
    """e to the power x."""

def ExpandDims(x: _Any, /, *, axis: int) -> Tensor:
    """x with a new axis of size 1."""

def Expm1(x: _Any, /) -> Tensor:
    """exp(x) - 1, accurate near 0."""

def FFT(x: _Any, /, *, norm: str = ...) -> Tensor:
    """The discrete Fourier transform along the last axis."""

def Fill(value: _Any, /, *, shape: int | Sequence[int]) -> Tensor:
    """A tensor of `shape` that holds one scalar throughout."""

def Floor(x: _Any, /) -> Tensor:
    """The largest whole number not above x."""

def FloorDiv(x: _Any, y: _Any, /) -> Tensor:
    """x / y, rounded down. Dividing an integer by zero fails."""

def FloorMod(x: _Any, y: _Any, /) -> Tensor:
    """The remainder of FloorDiv, with the sign of y."""

def Gamma(x: _Any, /) -> Tensor:
    """The gamma function."""

def GatherV2(params: _Any, indices: _Any, /, *, axis: int = ...) -> Tensor:
    """The slices of `params` along `axis` at `indices`. An index out of range, or negative, fails."""

Gather = GatherV2

def Greater(x: _Any, y: _Any, /) -> Tensor:
    """x > y."""

def GreaterEqual(x: _Any, y: _Any, /) -> Tensor:
    """x >= y."""

def IFFT(x: _Any, /, *, norm: str = ...) -> Tensor:
    """The inverse of FFT."""

def IRFFT(x: _Any, /, *, fft_length: int | None = ..., norm: str = ...) -> Tensor:
    """The inverse of RFFT: a real signal of `fft_length` points, or else of an even number."""

def Identity(x: _Any, /) -> Tensor:
    """x, as a new tensor."""

def IdentityN(*inputs: _Any) -> tuple[Tensor, ...]:
    """Each input, as a new tensor."""

def Igamma(a: _Any, x: _Any, /) -> Tensor:
    """The regularised lower incomplete gamma function."""

def Igammac(a: _Any, x: _Any, /) -> Tensor:
    """1 - Igamma(a, x), accurate where that is small."""

def Imag(x: _Any, /) -> Tensor:
    """The imaginary part."""

def Invert(x: _Any, /) -> Tensor:
    """x with every bit flipped."""

def IsFinite(x: _Any, /) -> Tensor:
    """Whether x is neither NaN nor infinite."""

def IsInf(x: _Any, /) -> Tensor:
    """Whether x is infinite."""

def IsNan(x: _Any, /) -> Tensor:
    """Whether x is NaN."""

def LeakyRelu(x: _Any, /, *, alpha: float = ...) -> Tensor:
    """x above 0, alpha * x elsewhere."""

def LeftShift(x: _Any, y: _Any, /) -> Tensor:
    """x with its bits moved up by y places. Those that pass the top are lost."""

def Less(x: _Any, y: _Any, /) -> Tensor:
    """x < y."""

def LessEqual(x: _Any, y: _Any, /) -> Tensor:
    """x <= y."""

def Lgamma(x: _Any, /) -> Tensor:
    """log |gamma(x)|."""

def Log(x: _Any, /) -> Tensor:
    """The natural logarithm."""

def Log10(x: _Any, /) -> Tensor:
    """The logarithm to base 10."""

def Log1p(x: _Any, /) -> Tensor:
    """log(1 + x), accurate near 0."""

def Log2(x: _Any, /) -> Tensor:
    """The logarithm to base 2."""

def LogIgamma(a: _Any, x: _Any, /, *, upper: bool = ...) -> Tensor:
    """The logarithm of Igamma, or of Igammac if `upper`. It is finite also where those underflow."""

def LogMatrixDeterminant(matrix: _Any, /) -> tuple[Tensor, ...]:
    """The sign of each determinant, and the logarithm of its size: 0 and -Infinity if it is singular."""

def LogNdtr(x: _Any, /) -> Tensor:
    """The logarithm of the standard normal distribution function."""

def LogRisingFactorial(x: _Any, k: _Any, /) -> Tensor:
    """lgamma(x + k) - lgamma(x), accurate also for a huge x."""

def LogSoftmax(logits: _Any, /) -> Tensor:
    """The logarithm of Softmax, accurate at any spread."""

def LogStudentT(nu: _Any, t: _Any, /) -> Tensor:
    """The logarithm of Student's distribution function with nu degrees of freedom, finite also where it underflows."""

def LogSumExp(x: _Any, /, *, axis: int | Sequence[int] | None = ..., keep_dims: bool = ...) -> Tensor:
    """log(sum(exp(x))), without overflow, over `axis`, or over all axes."""

def LogicalAnd(x: _Any, y: _Any, /) -> Tensor:
    """x and y."""

def LogicalNot(x: _Any, /) -> Tensor:
    """Not x."""

def LogicalOr(x: _Any, y: _Any, /) -> Tensor:
    """x or y."""

def MatMul(a: _Any, b: _Any, /, *, transpose_a: bool = ..., transpose_b: bool = ...) -> Tensor:
    """The product of two matrices, each transposed first if its flag is set."""

def MatrixDeterminant(matrix: _Any, /) -> Tensor:
    """The determinant. Its first and second derivatives are right at a singular matrix too."""

def MatrixExponential(matrix: _Any, /) -> Tensor:
    """The matrix exponential."""

def MatrixInverse(matrix: _Any, /, *, adjoint: bool = ...) -> Tensor:
    """The inverse of each matrix, or of its conjugate transpose if `adjoint`. A singular matrix fails."""

def MatrixPseudoInverse(matrix: _Any, /) -> Tensor:
    """The Moore-Penrose inverse. Singular values below max(rows, columns) * 2.2e-16 of the largest count as 0."""

def MatrixSolve(matrix: _Any, rhs: _Any, /, *, adjoint: bool = ...) -> Tensor:
    """The x with matrix @ x = rhs, or with its conjugate transpose if `adjoint`. A singular matrix fails."""

def MatrixTriangularSolve(matrix: _Any, rhs: _Any, /, *, lower: bool = ..., adjoint: bool = ...) -> Tensor:
    """MatrixSolve, reading only the lower or the upper triangle. A zero on the diagonal fails."""

def Max(x: _Any, /, *, axis: int | Sequence[int] | None = ..., keep_dims: bool = ...) -> Tensor:
    """The largest element over `axis`, or over all axes."""

def MaxPool(
    input: _Any,
    /,
    *,
    ksize: int | Sequence[int],
    strides: int | Sequence[int],
    padding: str = ...,
    explicit_paddings: int | Sequence[int] | None = ...,
) -> Tensor:
    """The largest element in each window of `ksize`. In a tie, the first gets the gradient."""

def Maximum(x: _Any, y: _Any, /) -> Tensor:
    """The larger of x and y. A tie shares the gradient evenly."""

def Mean(x: _Any, /, *, axis: int | Sequence[int] | None = ..., keep_dims: bool = ...) -> Tensor:
    """The mean (float64 for integers) over `axis`, or over all axes."""

def Min(x: _Any, /, *, axis: int | Sequence[int] | None = ..., keep_dims: bool = ...) -> Tensor:
    """The smallest element over `axis`, or over all axes."""

def Minimum(x: _Any, y: _Any, /) -> Tensor:
    """The smaller of x and y. A tie shares the gradient evenly."""

def Mul(x: _Any, y: _Any, /) -> Tensor:
    """x * y."""

def Ndtri(x: _Any, /) -> Tensor:
    """The inverse of the standard normal distribution function."""

def Neg(x: _Any, /) -> Tensor:
    """-x."""

def NextAfter(x: _Any, y: _Any, /) -> Tensor:
    """The float next to x in the direction of y. Its slope is 1 by x, and 0 by y."""

def NotEqual(x: _Any, y: _Any, /) -> Tensor:
    """x != y."""

def OneHot(indices: _Any, /, *, depth: int, dtype: _Any = ...) -> Tensor:
    """A new last axis of `depth`, with 1 at each index. -1 gives zeros; any other out of range fails."""

def OnesLike(x: _Any, /) -> Tensor:
    """Ones of x's dtype and shape."""

def Pack(*inputs: _Any, axis: int = ...) -> Tensor:
    """The inputs stacked along a new axis."""

def Pad(x: _Any, /, *, paddings: Sequence[Sequence[int]]) -> Tensor:
    """x with zeros before and after each axis."""

def ParallelPack(*shards: _Any) -> Tensor:
    """One parallel tensor, from an ordinary one for each replica. Their shapes may differ, but not in rank."""

def ParallelUnpack(x: _Any, /) -> tuple[Tensor, ...]:
    """Each replica's part of a parallel tensor."""

def Pow(x: _Any, y: _Any, /) -> Tensor:
    """x to the power y. A negative power of an integer fails."""

def Prod(x: _Any, /, *, axis: int | Sequence[int] | None = ..., keep_dims: bool = ...) -> Tensor:
    """The product over `axis`, or over all axes."""

def Qr(matrix: _Any, /) -> tuple[Tensor, ...]:
    """The reduced q, with orthonormal columns, and the upper triangle r: matrix = q r."""

def RFFT(x: _Any, /, *, fft_length: int | None = ..., norm: str = ...) -> Tensor:
    """The FFT of a real x, cut or padded to `fft_length`, at the frequencies from 0 up."""

def RandomNormal(
    *, shape: int | Sequence[int], dtype: _Any = ..., seed: int | None = ..., parallel: bool | None = ...
) -> Tensor:
    """Standard normal draws, fixed by `seed` or from the context's stream. With `parallel`, on each replica."""

def RandomUniform(
    *, shape: int | Sequence[int], dtype: _Any = ..., seed: int | None = ..., parallel: bool | None = ...
) -> Tensor:
    """Uniform draws from [0, 1), fixed by `seed` or from the context's stream. With `parallel`, on each replica."""

def Range(*, start: float = ..., limit: float, delta: float = ..., dtype: _Any = ...) -> Tensor:
    """The numbers from `start` up to, but without, `limit`, in steps of `delta`."""

def Rank(x: _Any, /) -> Tensor:
    """The number of axes of x, as int32."""

def Real(x: _Any, /) -> Tensor:
    """The real part."""

def RealDiv(x: _Any, y: _Any, /) -> Tensor:
    """x / y. Integers give float64."""

Div = RealDiv

def Reciprocal(x: _Any, /) -> Tensor:
    """1 / x."""

def Relu(x: _Any, /) -> Tensor:
    """max(x, 0). Its slope at 0 is 0."""

def Relu6(x: _Any, /) -> Tensor:
    """min(max(x, 0), 6). Its slope at 0 and at 6 is 0."""

def ReluGrad(gradients: _Any, features: _Any, /) -> Tensor:
    """The gradients where the features are above 0, else 0."""

def Replicate(x: _Any, /, *, replicas: int | None = ...) -> Tensor:
    """An ordinary tensor on every replica. Its gradient sums over them. `replicas` is always the context's."""

def Reshape(x: _Any, /, *, shape: int | Sequence[int]) -> Tensor:
    """The same elements in another shape, in which one size may be -1."""

def ResourceScatterAdd(
    variable: _Any,
    indices: _Any,
    updates: _Any,
    /,
    *,
    shape: int | Sequence[int] | None = ...,
    axis: int = ...,
    drop: bool = ...,
) -> None:
    """ScatterAdd in place, on the variable seen in `shape`. With `drop`, an index out of range is left out."""

def ResourceScatterUpdate(
    variable: _Any,
    indices: _Any,
    updates: _Any,
    /,
    *,
    shape: int | Sequence[int] | None = ...,
    axis: int = ...,
    drop: bool = ...,
) -> None:
    """ScatterUpdate in place, on the variable seen in `shape`. With `drop`, an index out of range is left out."""

def ReverseV2(x: _Any, /, *, axis: int | Sequence[int]) -> Tensor:
    """x reversed along `axis`."""

def RightShift(x: _Any, y: _Any, /) -> Tensor:
    """x with its bits moved down by y places, and its sign kept."""

def Round(x: _Any, /) -> Tensor:
    """The nearest whole number; halves go to the even one."""

def Rsqrt(x: _Any, /) -> Tensor:
    """1 / sqrt(x)."""

def ScatterAdd(base: _Any, indices: _Any, addend: _Any, /, *, axis: int = ...) -> Tensor:
    """`base` with `addend` added to its slices along `axis` at `indices`, once for each time that they are named."""

def ScatterUpdate(base: _Any, indices: _Any, values: _Any, /, *, axis: int = ..., distinct: bool = ...) -> Tensor:
    """`base` with `values` at `indices` along `axis`. Of repeats the last stays; `distinct` promises there are none."""

def SelectV2(condition: _Any, x: _Any, y: _Any, /) -> Tensor:
    """x where the condition holds, y elsewhere."""

Select = SelectV2

def SelfAdjointEigV2(matrix: _Any, /) -> tuple[Tensor, ...]:
    """A Hermitian matrix's eigenvalues, rising, and its eigenvectors as columns, from its lower triangle."""

def Shape(x: _Any, /) -> Tensor:
    """The shape of x, as int32."""

def Sigmoid(x: _Any, /) -> Tensor:
    """1 / (1 + exp(-x))."""

def Sign(x: _Any, /) -> Tensor:
    """-1, 0 or 1."""

def SignBit(x: _Any, /) -> Tensor:
    """Whether the sign bit of x is set, as it is in -0.0."""

def Sin(x: _Any, /) -> Tensor:
    """The sine."""

def Sinh(x: _Any, /) -> Tensor:
    """The hyperbolic sine."""

def Size(x: _Any, /) -> Tensor:
    """The number of elements in x, as int32."""

def Slice(x: _Any, /, *, begin: int | Sequence[int], size: int | Sequence[int]) -> Tensor:
    """The block of `size` at `begin`. A size of -1 runs to the end."""

def Softmax(logits: _Any, /) -> Tensor:
    """exp(logits), scaled to sum to 1 along the last axis."""

def SoftmaxCrossEntropyWithLogits(logits: _Any, labels: _Any, /) -> tuple[Tensor, ...]:
    """Each row's loss against a row of label weights, and softmax(logits) - labels."""

def Softplus(x: _Any, /) -> Tensor:
    """log(1 + exp(x)), without overflow."""

def SparseSoftmaxCrossEntropyWithLogits(logits: _Any, labels: _Any, /) -> tuple[Tensor, ...]:
    """Each row's loss against a class index, and that loss's gradient. A label out of range fails."""

def Split(x: _Any, /, *, axis: int = ..., num_split: int) -> tuple[Tensor, ...]:
    """x cut into `num_split` equal parts along `axis`."""

def Sqrt(x: _Any, /) -> Tensor:
    """The square root."""

def Square(x: _Any, /) -> Tensor:
    """x * x."""

def SquaredDifference(x: _Any, y: _Any, /) -> Tensor:
    """(x - y) squared."""

def Squeeze(x: _Any, /, *, axis: int | Sequence[int] | None = ...) -> Tensor:
    """x without the axes in `axis`, or without all axes of size 1."""

def StopGradient(x: _Any, /) -> Tensor:
    """x, with no gradient."""

def StridedSlice(
    x: _Any, /, *, begin: Sequence[int | None], end: Sequence[int | None], strides: Sequence[int | None] | None = ...
) -> Tensor:
    """`x[begin:end:strides]` on the leading axes, as in Python. A null is an open end."""

def Sub(x: _Any, y: _Any, /) -> Tensor:
    """x - y."""

def Sum(x: _Any, /, *, axis: int | Sequence[int] | None = ..., keep_dims: bool = ...) -> Tensor:
    """The sum over `axis`, or over all axes."""

def Svd(matrix: _Any, /) -> tuple[Tensor, ...]:
    """The singular values s, falling, and a column of u and of v for each: matrix = u diag(s) v^H."""

def Tan(x: _Any, /) -> Tensor:
    """The tangent."""

def Tanh(x: _Any, /) -> Tensor:
    """The hyperbolic tangent."""

def Tile(x: _Any, /, *, multiples: int | Sequence[int]) -> Tensor:
    """x repeated along each axis."""

def Transpose(x: _Any, /, *, perm: int | Sequence[int] | None = ...) -> Tensor:
    """x with its axes in the order `perm`, or reversed."""

def Unpack(x: _Any, /, *, axis: int = ...) -> tuple[Tensor, ...]:
    """The slices of x along `axis`, each without that axis."""

def UnsortedSegmentSum(data: _Any, segment_ids: _Any, /, *, num_segments: int) -> Tensor:
    """Row i is the sum of the data whose id is i. Negative ids are left out; one too large fails."""

def Xlog1py(x: _Any, y: _Any, /) -> Tensor:
    """x * log(1 + y), and 0 where x is 0."""

def Xlogy(x: _Any, y: _Any, /) -> Tensor:
    """x * log(y), and 0 where x is 0."""

def ZerosLike(x: _Any, /) -> Tensor:
    """Zeros of x's dtype and shape."""
