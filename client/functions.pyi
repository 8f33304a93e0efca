# Made from the op table by `make generate`.
import builtins
from collections.abc import Sequence
from typing import Any as _Any

from tapewire.client.tensor import Tensor

__all__ = [  # noqa: RUF022
    "abs",
    "acos",
    "acosh",
    "all",
    "angle",
    "any",
    "arange",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "argmax",
    "argmin",
    "argsort",
    "array",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "attention",
    "avg_pool",
    "batch_norm",
    "bernoulli_logit_lpmf",
    "bernoulli_lpmf",
    "beta_binomial_lpmf",
    "beta_lpdf",
    "betainc",
    "bincount",
    "binomial_logit_lpmf",
    "binomial_lpmf",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "broadcast_arrays",
    "broadcast_to",
    "categorical_logit_lpmf",
    "cauchy_lccdf",
    "cauchy_lcdf",
    "cauchy_lpdf",
    "cbrt",
    "ceil",
    "cho_solve",
    "cholesky",
    "clip",
    "concatenate",
    "conj",
    "conv",
    "conv_transpose",
    "convolve",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "cross",
    "cumprod",
    "cumsum",
    "det",
    "diag",
    "diagonal",
    "diff",
    "digamma",
    "dirichlet_lpdf",
    "dot",
    "double_exponential_lpdf",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "einsum",
    "elu",
    "erf",
    "erfc",
    "erfcx",
    "erfinv",
    "exp",
    "exp2",
    "expand_dims",
    "expm",
    "expm1",
    "exponential_lccdf",
    "exponential_lcdf",
    "exponential_lpdf",
    "eye",
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "flip",
    "floor",
    "full",
    "gamma",
    "gamma_lccdf",
    "gamma_lcdf",
    "gamma_lpdf",
    "gammainc",
    "gammaincc",
    "gelu",
    "hfft",
    "hypot",
    "i0",
    "i1",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "imag",
    "interp",
    "inv",
    "inv_gamma_lpdf",
    "invert",
    "irfft",
    "irfft2",
    "irfftn",
    "isfinite",
    "isin",
    "isinf",
    "isnan",
    "kron",
    "layer_norm",
    "lbeta",
    "lchoose",
    "left_shift",
    "lgamma",
    "linspace",
    "ln",
    "log",
    "log10",
    "log1mexp",
    "log1p",
    "log2",
    "log_ndtr",
    "log_sigmoid",
    "log_softmax",
    "logaddexp",
    "logdet",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logistic_lccdf",
    "logistic_lcdf",
    "logistic_lpdf",
    "logit",
    "lognormal_lccdf",
    "lognormal_lcdf",
    "lognormal_lpdf",
    "logsumexp",
    "lstm_cell",
    "lstsq",
    "matmul",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "meshgrid",
    "min",
    "minimum",
    "moveaxis",
    "multi_normal_cholesky_lpdf",
    "multi_normal_lpdf",
    "ndtr",
    "ndtri",
    "neg_binomial_2_log_lpmf",
    "neg_binomial_2_lpmf",
    "nextafter",
    "nonzero",
    "norm",
    "normal_lccdf",
    "normal_lcdf",
    "normal_lpdf",
    "ones",
    "ones_like",
    "outer",
    "pad",
    "pinv",
    "poisson_log_lpmf",
    "poisson_lpmf",
    "polyval",
    "power",
    "prod",
    "qr",
    "ravel",
    "real",
    "reciprocal",
    "relu",
    "repeat",
    "reshape",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
    "right_shift",
    "roll",
    "round",
    "rsqrt",
    "searchsorted",
    "sigmoid",
    "sign",
    "signbit",
    "silu",
    "sin",
    "sinc",
    "sinh",
    "slogdet",
    "softmax",
    "softplus",
    "solve",
    "solve_triangular",
    "sort",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "stop_gradient",
    "student_t_lccdf",
    "student_t_lcdf",
    "student_t_lpdf",
    "sum",
    "svd",
    "swapaxes",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tensordot",
    "tile",
    "top_k",
    "trace",
    "transpose",
    "tril",
    "triu",
    "trunc",
    "uniform_lpdf",
    "unique",
    "unstack",
    "var",
    "vecdot",
    "weibull_lccdf",
    "weibull_lcdf",
    "weibull_lpdf",
    "where",
    "xlog1py",
    "xlogy",
    "zeros",
    "zeros_like",
]

def abs(x: _Any) -> Tensor:
    """The absolute value. Its slope at 0 is 0."""

def acos(x: _Any) -> Tensor:
    """The inverse cosine."""

def acosh(x: _Any) -> Tensor:
    """The inverse hyperbolic cosine."""

def all(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ..., keepdims: bool = ...) -> Tensor:
    """Whether every element is true."""

def angle(x: _Any) -> Tensor:
    """The angle from the positive real axis, in radians from -pi to pi."""

def any(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ..., keepdims: bool = ...) -> Tensor:
    """Whether some element is true."""

def arange(start: _Any, stop: _Any = ..., step: _Any = ..., dtype: _Any = ...) -> Tensor:
    """The numbers from start up to, but without, stop. A single argument is the stop, and the start is then 0."""

def arccos(x: _Any) -> Tensor:
    """The inverse cosine."""

def arccosh(x: _Any) -> Tensor:
    """The inverse hyperbolic cosine."""

def arcsin(x: _Any) -> Tensor:
    """The inverse sine."""

def arcsinh(x: _Any) -> Tensor:
    """The inverse hyperbolic sine."""

def arctan(x: _Any) -> Tensor:
    """The inverse tangent."""

def arctan2(x1: _Any, x2: _Any) -> Tensor:
    """The angle of the point (x2, x1)."""

def arctanh(x: _Any) -> Tensor:
    """The inverse hyperbolic tangent."""

def argmax(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ..., keepdims: bool = ...) -> Tensor:
    """The position of the first largest element."""

def argmin(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ..., keepdims: bool = ...) -> Tensor:
    """The position of the first smallest element."""

def argsort(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ..., descending: _Any = ...) -> Tensor:
    """The positions that would sort x along an axis. Equal elements keep their order, and NaN counts as largest."""

def array(x: _Any, dtype: _Any = ...) -> Tensor:
    """A tensor from nested lists of numbers or tensors."""

def asin(x: _Any) -> Tensor:
    """The inverse sine."""

def asinh(x: _Any) -> Tensor:
    """The inverse hyperbolic sine."""

def atan(x: _Any) -> Tensor:
    """The inverse tangent."""

def atan2(x1: _Any, x2: _Any) -> Tensor:
    """The angle of the point (x2, x1)."""

def atanh(x: _Any) -> Tensor:
    """The inverse hyperbolic tangent."""

def attention(query: _Any, key: _Any, value: _Any, mask: _Any = ..., causal: _Any = ..., scale: _Any = ...) -> Tensor:
    """softmax(query @ key.mT * scale) @ value, on [..., position, feature]. The scale defaults to 1 / sqrt(features).

    A bool mask is true where a query may see a key, and a float mask is added to the scores. With `causal`, query i
    sees the keys up to i. A query that sees none gives zeros.
    """

def avg_pool(x: _Any, window: _Any, stride: _Any = ..., padding: _Any = ...) -> Tensor:
    """The mean of each window over x [batch, *positions, channels]. Padding is not counted."""

def batch_norm(
    x: _Any,
    scale: _Any = ...,
    offset: _Any = ...,
    mean: _Any = ...,
    variance: _Any = ...,
    momentum: _Any = ...,
    epsilon: _Any = ...,
) -> Tensor:
    """Normalises each channel, the last axis: by `mean` and `variance` if they are given, or else by the batch's own.

    For training, give `momentum` too: the batch's own are used, and the two variables move that far towards them.
    Each replica uses its own shard's, and mirrored variables move towards the replicas' average.
    """

def bernoulli_logit_lpmf(k: _Any, alpha: _Any) -> Tensor:
    """bernoulli_lpmf, with the chance sigmoid(alpha)."""

def bernoulli_lpmf(k: _Any, theta: _Any) -> Tensor:
    """The log probability of 0 or 1, where 1 has the chance theta."""

def beta_binomial_lpmf(k: _Any, n: _Any, alpha: _Any, beta: _Any) -> Tensor:
    """binomial_lpmf, with a chance that is drawn from beta(alpha, beta)."""

def beta_lpdf(y: _Any, alpha: _Any, beta: _Any) -> Tensor:
    """The beta log density, with the shapes alpha and beta."""

def betainc(a: _Any, b: _Any, x: _Any) -> Tensor:
    """The regularised incomplete beta function."""

def bincount(x: _Any, weights: _Any = ..., minlength: _Any = ...) -> Tensor:
    """How often each whole number from 0 occurs in x, or the sum of its weights.

    Where x is not known ahead, as in a loop, the length is minlength and a larger x fails.
    """

def binomial_logit_lpmf(k: _Any, n: _Any, alpha: _Any) -> Tensor:
    """binomial_lpmf, with the chance sigmoid(alpha)."""

def binomial_lpmf(k: _Any, n: _Any, theta: _Any) -> Tensor:
    """The log probability of k successes in n trials, each with the chance theta."""

def bitwise_and(x1: _Any, x2: _Any) -> Tensor:
    """The bits that are set in both integers."""

def bitwise_or(x1: _Any, x2: _Any) -> Tensor:
    """The bits that are set in either integer."""

def bitwise_xor(x1: _Any, x2: _Any) -> Tensor:
    """The bits that are set in just one of them."""

def broadcast_arrays(*operands: _Any) -> tuple[Tensor, ...]:
    """Each tensor, repeated to fill the shape that they broadcast to."""

def broadcast_to(x: _Any, shape: builtins.int | Sequence[builtins.int]) -> Tensor:
    """x repeated to fill a shape."""

def categorical_logit_lpmf(k: _Any, beta: _Any) -> Tensor:
    """The log probability of the class k, counted from 0, where softmax(beta) along the last axis gives the chances."""

def cauchy_lccdf(y: _Any, mu: _Any, sigma: _Any) -> Tensor:
    """The log probability of more than y, under cauchy_lpdf."""

def cauchy_lcdf(y: _Any, mu: _Any, sigma: _Any) -> Tensor:
    """The log probability of at most y, under cauchy_lpdf."""

def cauchy_lpdf(y: _Any, mu: _Any, sigma: _Any) -> Tensor:
    """Cauchy's log density, with the location mu and the scale sigma."""

def cbrt(x: _Any) -> Tensor:
    """The cube root, also of a negative number."""

def ceil(x: _Any) -> Tensor:
    """The smallest whole number not below x."""

def cho_solve(L: _Any, b: _Any) -> Tensor:
    """solve(L @ conj(L).T, b), given the lower triangle L from cholesky."""

def cholesky(a: _Any, upper: _Any = ...) -> Tensor:
    """The lower triangle L with L @ conj(L).T = a, or conj(L).T. It is NaN unless a is positive definite."""

def clip(x: _Any, min: _Any = ..., max: _Any = ...) -> Tensor:
    """x, held between the bounds. Either may be None."""

def complex(real: _Any, imag: _Any) -> Tensor:
    """real + 1j * imag, where an infinity in one part leaves the other as it is."""

def concatenate(arrays: Sequence[_Any], axis: builtins.int | Sequence[builtins.int] | None = ...) -> Tensor:
    """Tensors joined along an axis they have."""

def conj(x: _Any) -> Tensor:
    """The complex conjugate."""

def conv(
    x: _Any, kernel: _Any, stride: _Any = ..., padding: _Any = ..., dilation: _Any = ..., groups: _Any = ...
) -> Tensor:
    """Slides a kernel [*window, channels / groups, outputs] over x [batch, *positions, channels], unflipped.

    Padding is "VALID", "SAME", a number, or a number or a [before, after] pair for each axis of positions.
    """

def conv_transpose(
    x: _Any,
    kernel: _Any,
    stride: _Any = ...,
    padding: _Any = ...,
    dilation: _Any = ...,
    groups: _Any = ...,
    output_padding: _Any = ...,
) -> Tensor:
    """The adjoint of conv, with a kernel [*window, outputs / groups, channels]. A stride enlarges x.

    Padding is cut from the result, and `output_padding` lengthens its far end. "SAME" gives `stride` times the size.
    """

def convolve(a: _Any, v: _Any, mode: _Any = ...) -> Tensor:
    """The convolution of two vectors. The mode 'same' keeps the longer one's length, and 'valid' only full overlaps."""

def copysign(x1: _Any, x2: _Any) -> Tensor:
    """The size of x1 with the sign of x2."""

def cos(x: _Any) -> Tensor:
    """The cosine."""

def cosh(x: _Any) -> Tensor:
    """The hyperbolic cosine."""

def count_nonzero(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ..., keepdims: bool = ...) -> Tensor:
    """How many elements are true or not zero."""

def cross(a: _Any, b: _Any, axis: builtins.int | Sequence[builtins.int] | None = ...) -> Tensor:
    """The cross product of vectors of 3 elements. Of vectors of 2, its only component."""

def cumprod(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ...) -> Tensor:
    """Running products along an axis, or along the flattened tensor."""

def cumsum(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ...) -> Tensor:
    """Running sums along an axis, or along the flattened tensor."""

def det(a: _Any) -> Tensor:
    """The determinant. Its first and second derivatives are right at a singular matrix too."""

def diag(x: _Any, k: _Any = ...) -> Tensor:
    """A matrix with this vector on its k-th diagonal; or, of a matrix, that diagonal."""

def diagonal(x: _Any, offset: _Any = ..., axis1: _Any = ..., axis2: _Any = ...) -> Tensor:
    """The diagonal of two axes, as a new last axis. A positive offset is above the main one."""

def diff(
    x: _Any,
    n: _Any = ...,
    axis: builtins.int | Sequence[builtins.int] | None = ...,
    prepend: _Any = ...,
    append: _Any = ...,
) -> Tensor:
    """The differences of neighbours along an axis, taken n times, with any values put at the ends first."""

def digamma(x: _Any) -> Tensor:
    """The derivative of Lgamma."""

def dirichlet_lpdf(y: _Any, alpha: _Any) -> Tensor:
    """Dirichlet's log density of shares that sum to 1 along the last axis."""

def dot(a: _Any, b: _Any) -> Tensor:
    """The sum of products over a's last axis and b's last but one: a @ b, for vectors and matrices."""

def double_exponential_lpdf(y: _Any, mu: _Any, sigma: _Any) -> Tensor:
    """Laplace's log density, with the location mu and the scale sigma."""

def eig(a: _Any) -> tuple[Tensor, Tensor]:
    """A square matrix's eigenvalues, in no particular order, and its eigenvectors as columns. Both are complex."""

def eigh(a: _Any, UPLO: _Any = ...) -> tuple[Tensor, Tensor]:
    """A symmetric or Hermitian matrix's rising eigenvalues, and eigenvectors as columns. It reads one triangle."""

def eigvals(a: _Any) -> Tensor:
    """A square matrix's eigenvalues, as complex numbers in no particular order."""

def eigvalsh(a: _Any, UPLO: _Any = ...) -> Tensor:
    """A symmetric or Hermitian matrix's eigenvalues, rising."""

def einsum(subscripts: _Any, *operands: _Any) -> Tensor:
    """Sums of products in Einstein's notation, such as einsum('ij,j->i', A, x)."""

def elu(x: _Any) -> Tensor:
    """x above 0, exp(x) - 1 elsewhere."""

def erf(x: _Any) -> Tensor:
    """The error function."""

def erfc(x: _Any) -> Tensor:
    """1 - erf(x), accurate for large x."""

def erfcx(x: _Any) -> Tensor:
    """exp(x^2) * erfc(x), without overflow."""

def erfinv(x: _Any) -> Tensor:
    """The inverse of the error function."""

def exp(x: _Any) -> Tensor:
    """e to the power x."""

def exp2(x: _Any) -> Tensor:
    """2 to the power x."""

def expand_dims(x: _Any, axis: builtins.int | Sequence[builtins.int] | None) -> Tensor:
    """x with a new axis of size 1 at each given place."""

def expm(a: _Any) -> Tensor:
    """The matrix exponential."""

def expm1(x: _Any) -> Tensor:
    """exp(x) - 1, accurate near 0."""

def exponential_lccdf(y: _Any, beta: _Any) -> Tensor:
    """The log probability of more than y, under exponential_lpdf."""

def exponential_lcdf(y: _Any, beta: _Any) -> Tensor:
    """The log probability of at most y, under exponential_lpdf."""

def exponential_lpdf(y: _Any, beta: _Any) -> Tensor:
    """The exponential log density, with the rate beta."""

def eye(n: _Any, m: _Any = ..., k: _Any = ..., dtype: _Any = ...) -> Tensor:
    """The identity matrix; or n rows and m columns, with ones on the k-th diagonal above the main one."""

def fft(x: _Any, n: _Any = ..., axis: builtins.int | Sequence[builtins.int] | None = ..., norm: _Any = ...) -> Tensor:
    """The discrete Fourier transform of x, cut or padded to n points. norm is 'backward', 'ortho' or 'forward'."""

def fft2(x: _Any, s: _Any = ..., axes: Sequence[builtins.int] | None = ..., norm: _Any = ...) -> Tensor:
    """fftn along the last two axes."""

def fftfreq(n: _Any, d: _Any = ...) -> Tensor:
    """The frequency of each element of an fft of n points that are d apart, or 1. The negative ones come last."""

def fftn(x: _Any, s: _Any = ..., axes: Sequence[builtins.int] | None = ..., norm: _Any = ...) -> Tensor:
    """fft along all axes, or along the given ones, cut or padded to the sizes s."""

def fftshift(x: _Any, axes: Sequence[builtins.int] | None = ...) -> Tensor:
    """A spectrum with the frequency 0 moved to the middle of all axes, or of the given ones."""

def flip(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ...) -> Tensor:
    """x reversed along all axes, or along the given ones."""

def float(x: _Any) -> Tensor:
    """x as floats: a comparison becomes 0 or 1."""

def floor(x: _Any) -> Tensor:
    """The largest whole number not above x."""

def full(shape: builtins.int | Sequence[builtins.int], fill_value: _Any, dtype: _Any = ...) -> Tensor:
    """One value throughout, or a tensor broadcast to the shape."""

def gamma(x: _Any) -> Tensor:
    """The gamma function."""

def gamma_lccdf(y: _Any, alpha: _Any, beta: _Any) -> Tensor:
    """The log probability of more than y, under gamma_lpdf."""

def gamma_lcdf(y: _Any, alpha: _Any, beta: _Any) -> Tensor:
    """The log probability of at most y, under gamma_lpdf."""

def gamma_lpdf(y: _Any, alpha: _Any, beta: _Any) -> Tensor:
    """The gamma log density, with the shape alpha and the rate beta."""

def gammainc(a: _Any, x: _Any) -> Tensor:
    """The regularised lower incomplete gamma function."""

def gammaincc(a: _Any, x: _Any) -> Tensor:
    """1 - gammainc(a, x), accurate where that is small."""

def gelu(x: _Any, approximate: _Any = ...) -> Tensor:
    """x times the normal distribution function of x, or with `approximate` the usual tanh form of that."""

def hfft(x: _Any, n: _Any = ..., axis: builtins.int | Sequence[builtins.int] | None = ..., norm: _Any = ...) -> Tensor:
    """The real spectrum, of n points, of a signal with Hermitian symmetry whose first half is x."""

def hypot(x1: _Any, x2: _Any) -> Tensor:
    """sqrt(x1^2 + x2^2), without overflow. Its slope at the origin is 0."""

def i0(x: _Any) -> Tensor:
    """The modified Bessel function of the first kind and order 0."""

def i1(x: _Any) -> Tensor:
    """The modified Bessel function of the first kind and order 1."""

def ifft(x: _Any, n: _Any = ..., axis: builtins.int | Sequence[builtins.int] | None = ..., norm: _Any = ...) -> Tensor:
    """The inverse of fft."""

def ifft2(x: _Any, s: _Any = ..., axes: Sequence[builtins.int] | None = ..., norm: _Any = ...) -> Tensor:
    """The inverse of fft2."""

def ifftn(x: _Any, s: _Any = ..., axes: Sequence[builtins.int] | None = ..., norm: _Any = ...) -> Tensor:
    """The inverse of fftn."""

def ifftshift(x: _Any, axes: Sequence[builtins.int] | None = ...) -> Tensor:
    """The inverse of fftshift."""

def ihfft(x: _Any, n: _Any = ..., axis: builtins.int | Sequence[builtins.int] | None = ..., norm: _Any = ...) -> Tensor:
    """The inverse of hfft."""

def imag(x: _Any) -> Tensor:
    """The imaginary part."""

def int(x: _Any) -> Tensor:
    """x as int64, rounded towards 0. It has no gradient."""

def interp(x: _Any, xp: _Any, fp: _Any, left: _Any = ..., right: _Any = ...) -> Tensor:
    """The broken line through the points (xp, fp), at x. xp rises; beyond its ends the line is level."""

def inv(a: _Any) -> Tensor:
    """The inverse. A singular matrix fails. To apply it to something, solve is quicker and more accurate."""

def inv_gamma_lpdf(y: _Any, alpha: _Any, beta: _Any) -> Tensor:
    """The inverse gamma log density, with the shape alpha and the scale beta."""

def invert(x: _Any) -> Tensor:
    """The integer x with every bit flipped."""

def irfft(x: _Any, n: _Any = ..., axis: builtins.int | Sequence[builtins.int] | None = ..., norm: _Any = ...) -> Tensor:
    """The inverse of rfft: a real signal of n points. Give n if that is odd."""

def irfft2(x: _Any, s: _Any = ..., axes: Sequence[builtins.int] | None = ..., norm: _Any = ...) -> Tensor:
    """The inverse of rfft2."""

def irfftn(x: _Any, s: _Any = ..., axes: Sequence[builtins.int] | None = ..., norm: _Any = ...) -> Tensor:
    """The inverse of rfftn. Give s if its last size is odd."""

def isfinite(x: _Any) -> Tensor:
    """Whether x is neither NaN nor infinite."""

def isin(x: _Any, members: _Any, invert: _Any = ...) -> Tensor:
    """Whether each element of x is among the members, or with invert=True whether it is not."""

def isinf(x: _Any) -> Tensor:
    """Whether x is infinite."""

def isnan(x: _Any) -> Tensor:
    """Whether x is NaN."""

def kron(a: _Any, b: _Any) -> Tensor:
    """The Kronecker product: a block a[i, j] * b for each element of a."""

def layer_norm(
    x: _Any,
    scale: _Any = ...,
    offset: _Any = ...,
    axis: builtins.int | Sequence[builtins.int] | None = ...,
    epsilon: _Any = ...,
) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) along these axes, times `scale`, plus `offset`."""

def lbeta(a: _Any, b: _Any) -> Tensor:
    """The logarithm of the beta function, accurate also where one argument is huge."""

def lchoose(n: _Any, k: _Any) -> Tensor:
    """The logarithm of the binomial coefficient, also for real n and k."""

def left_shift(x1: _Any, x2: _Any) -> Tensor:
    """The integer x1 with its bits moved up by x2 places."""

def lgamma(x: _Any) -> Tensor:
    """log |gamma(x)|."""

def linspace(start: _Any, stop: _Any, num: _Any = ..., endpoint: _Any = ...) -> Tensor:
    """num evenly spaced numbers from start to stop, along a new first axis. It has a gradient for both ends."""

def ln(x: _Any) -> Tensor:
    """The natural logarithm."""

def log(x: _Any) -> Tensor:
    """The natural logarithm."""

def log10(x: _Any) -> Tensor:
    """The logarithm to base 10."""

def log1mexp(x: _Any) -> Tensor:
    """log(1 - exp(x)) for x below 0, accurate near 0 and far from it."""

def log1p(x: _Any) -> Tensor:
    """log(1 + x), accurate near 0."""

def log2(x: _Any) -> Tensor:
    """The logarithm to base 2."""

def log_ndtr(x: _Any) -> Tensor:
    """The logarithm of the standard normal distribution function."""

def log_sigmoid(x: _Any) -> Tensor:
    """log(sigmoid(x)), accurate in both tails."""

def log_softmax(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ...) -> Tensor:
    """x - logsumexp(x) along an axis."""

def logaddexp(x1: _Any, x2: _Any) -> Tensor:
    """log(exp(x1) + exp(x2)), without overflow."""

def logdet(a: _Any) -> Tensor:
    """log(det(a)), without overflow. It is NaN where a real determinant is negative."""

def logical_and(x1: _Any, x2: _Any) -> Tensor:
    """Whether both are true or not zero."""

def logical_not(x: _Any) -> Tensor:
    """Whether x is false or zero."""

def logical_or(x1: _Any, x2: _Any) -> Tensor:
    """Whether either is true or not zero."""

def logical_xor(x1: _Any, x2: _Any) -> Tensor:
    """Whether just one of them is true or not zero."""

def logistic_lccdf(y: _Any, mu: _Any, sigma: _Any) -> Tensor:
    """The log probability of more than y, under logistic_lpdf."""

def logistic_lcdf(y: _Any, mu: _Any, sigma: _Any) -> Tensor:
    """The log probability of at most y, under logistic_lpdf."""

def logistic_lpdf(y: _Any, mu: _Any, sigma: _Any) -> Tensor:
    """The logistic log density, with the location mu and the scale sigma."""

def logit(x: _Any) -> Tensor:
    """log(x / (1 - x)), the inverse of sigmoid."""

def lognormal_lccdf(y: _Any, mu: _Any, sigma: _Any) -> Tensor:
    """The log probability of more than y, under lognormal_lpdf."""

def lognormal_lcdf(y: _Any, mu: _Any, sigma: _Any) -> Tensor:
    """The log probability of at most y, under lognormal_lpdf."""

def lognormal_lpdf(y: _Any, mu: _Any, sigma: _Any) -> Tensor:
    """The log density of a y whose logarithm is normal(mu, sigma)."""

def logsumexp(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ..., keepdims: bool = ...) -> Tensor:
    """log(sum(exp(x))), without overflow."""

def lstm_cell(x: _Any, h: _Any, c: _Any, input_weights: _Any, state_weights: _Any, bias: _Any = ...) -> Tensor:
    """The next (h, c). The columns of the weights are the input, forget, cell and output gates, in that order."""

def lstsq(a: _Any, b: _Any) -> Tensor:
    """The x that brings a @ x nearest to b; of several, the shortest. Only x is returned."""

def matmul(a: _Any, b: _Any) -> Tensor:
    """a @ b: a vector is a row on the left and a column on the right, and leading axes broadcast."""

def matrix_power(a: _Any, n: _Any) -> Tensor:
    """a multiplied by itself n times. A negative n raises the inverse."""

def matrix_rank(a: _Any, rtol: _Any = ...) -> Tensor:
    """How many singular values exceed rtol times the largest: by default the longer side times the dtype's epsilon."""

def matrix_transpose(x: _Any) -> Tensor:
    """Each matrix transposed: x with its last two axes exchanged."""

def max(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ..., keepdims: bool = ...) -> Tensor:
    """The largest element. To compare two tensors, use maximum."""

def max_pool(x: _Any, window: _Any, stride: _Any = ..., padding: _Any = ...) -> Tensor:
    """The largest element of each window over x [batch, *positions, channels]. The stride defaults to the window."""

def maximum(x1: _Any, x2: _Any) -> Tensor:
    """The larger of the two. A tie shares the gradient evenly."""

def mean(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ..., keepdims: bool = ...) -> Tensor:
    """The mean."""

def meshgrid(*operands: _Any, indexing: _Any = ...) -> tuple[Tensor, ...]:
    """For each vector, its value at every point of the grid that they span.

    The first varies along the columns and the second down the rows. With indexing='ij', each along its own axis.
    """

def min(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ..., keepdims: bool = ...) -> Tensor:
    """The smallest element. To compare two tensors, use minimum."""

def minimum(x1: _Any, x2: _Any) -> Tensor:
    """The smaller of the two. A tie shares the gradient evenly."""

def moveaxis(x: _Any, source: _Any, destination: _Any) -> Tensor:
    """x with some axes moved to other places. The rest keep their order."""

def multi_normal_cholesky_lpdf(y: _Any, mu: _Any, L: _Any) -> Tensor:
    """multi_normal_lpdf with the covariance L @ L.T. It reads L's lower triangle, whose diagonal must be positive."""

def multi_normal_lpdf(y: _Any, mu: _Any, Sigma: _Any) -> Tensor:
    """The multivariate normal log density, with a covariance that is symmetric and positive definite."""

def ndtr(x: _Any) -> Tensor:
    """The standard normal distribution function."""

def ndtri(x: _Any) -> Tensor:
    """The inverse of the standard normal distribution function."""

def neg_binomial_2_log_lpmf(k: _Any, eta: _Any, phi: _Any) -> Tensor:
    """neg_binomial_2_lpmf, with the mean exp(eta)."""

def neg_binomial_2_lpmf(k: _Any, mu: _Any, phi: _Any) -> Tensor:
    """The negative binomial log probability, with the mean mu and the variance mu + mu^2 / phi."""

def nextafter(x1: _Any, x2: _Any) -> Tensor:
    """The float next to x1 in the direction of x2."""

def nonzero(x: _Any, size: _Any = ..., fill_value: _Any = ...) -> tuple[Tensor, ...]:
    """For each axis, the positions of the elements that are true or not zero, row after row.

    Their number must be known ahead, unless a size is given. They are then cut to that, or filled up with fill_value.
    """

def norm(
    x: _Any, ord: _Any = ..., axis: builtins.int | Sequence[builtins.int] | None = ..., keepdims: bool = ...
) -> Tensor:
    """The root of the sum of squares, whose slope at 0 is 0; or another of NumPy's norms of a vector or a matrix."""

def normal_lccdf(y: _Any, mu: _Any, sigma: _Any) -> Tensor:
    """The log probability of more than y, under normal_lpdf."""

def normal_lcdf(y: _Any, mu: _Any, sigma: _Any) -> Tensor:
    """The log probability of at most y, under normal_lpdf."""

def normal_lpdf(y: _Any, mu: _Any, sigma: _Any) -> Tensor:
    """The normal log density, with the mean mu and the standard deviation sigma."""

def ones(shape: builtins.int | Sequence[builtins.int], dtype: _Any = ...) -> Tensor:
    """Ones, given a length or a tuple of sizes."""

def ones_like(x: _Any, dtype: _Any = ...) -> Tensor:
    """Ones of x's shape and dtype."""

def outer(a: _Any, b: _Any) -> Tensor:
    """The matrix of every product a[i] * b[j]."""

def pad(x: _Any, pad_width: _Any, mode: _Any = ..., constant_values: _Any = ...) -> Tensor:
    """x with a border: one width, (before, after), or such a pair for each axis.

    The mode may also be 'edge', 'wrap', 'reflect' or 'symmetric'.
    """

def pinv(a: _Any, rtol: _Any = ...) -> Tensor:
    """The Moore-Penrose inverse. The singular values that matrix_rank does not count are taken as 0."""

def poisson_log_lpmf(k: _Any, alpha: _Any) -> Tensor:
    """poisson_lpmf, with the mean exp(alpha)."""

def poisson_lpmf(k: _Any, rate: _Any) -> Tensor:
    """Poisson's log probability of the count k, with this mean."""

def polyval(p: _Any, x: _Any) -> Tensor:
    """The polynomial with the coefficients p, highest power first, at x."""

def power(x1: _Any, x2: _Any) -> Tensor:
    """x1 to the power x2."""

def prod(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ..., keepdims: bool = ...) -> Tensor:
    """The product."""

def qr(a: _Any, mode: _Any = ...) -> _Any:
    """Q, with orthonormal columns, and the upper triangle R, where a = Q @ R.

    The mode 'complete' makes Q square, and 'r' gives R alone.
    """

def ravel(x: _Any) -> Tensor:
    """The elements as a vector, row after row."""

def real(x: _Any) -> Tensor:
    """The real part."""

def reciprocal(x: _Any) -> Tensor:
    """1 / x."""

def relu(x: _Any) -> Tensor:
    """max(x, 0). Its slope at 0 is 0."""

def repeat(x: _Any, repeats: _Any, axis: builtins.int | Sequence[builtins.int] | None = ...) -> Tensor:
    """Each element, repeated in its place: all equally often, or each by its own count."""

def reshape(x: _Any, shape: builtins.int | Sequence[builtins.int]) -> Tensor:
    """The same elements in another shape, in which one size may be -1."""

def rfft(x: _Any, n: _Any = ..., axis: builtins.int | Sequence[builtins.int] | None = ..., norm: _Any = ...) -> Tensor:
    """The fft of a real x, at the n // 2 + 1 frequencies from 0 up."""

def rfft2(x: _Any, s: _Any = ..., axes: Sequence[builtins.int] | None = ..., norm: _Any = ...) -> Tensor:
    """rfftn along the last two axes."""

def rfftfreq(n: _Any, d: _Any = ...) -> Tensor:
    """The frequency of each element of an rfft of n points that are d apart, or 1."""

def rfftn(x: _Any, s: _Any = ..., axes: Sequence[builtins.int] | None = ..., norm: _Any = ...) -> Tensor:
    """fftn of a real x, with only the frequencies from 0 up along the last of the axes."""

def right_shift(x1: _Any, x2: _Any) -> Tensor:
    """The integer x1 with its bits moved down by x2 places."""

def roll(x: _Any, shift: _Any, axis: builtins.int | Sequence[builtins.int] | None = ...) -> Tensor:
    """x shifted along an axis, or as if flat. What leaves at the end comes back at the start."""

def round(x: _Any) -> Tensor:
    """The nearest whole number; halves go to the even one."""

def rsqrt(x: _Any) -> Tensor:
    """1 / sqrt(x)."""

def searchsorted(a: _Any, v: _Any, side: _Any = ...) -> Tensor:
    """Where each v belongs in the sorted vector a: before equal elements, or with side='right' after them."""

def sigmoid(x: _Any) -> Tensor:
    """1 / (1 + exp(-x))."""

def sign(x: _Any) -> Tensor:
    """-1, 0 or 1."""

def signbit(x: _Any) -> Tensor:
    """Whether x has a minus sign, as -0.0 does."""

def silu(x: _Any) -> Tensor:
    """x * sigmoid(x), also called swish."""

def sin(x: _Any) -> Tensor:
    """The sine."""

def sinc(x: _Any) -> Tensor:
    """sin(pi * x) / (pi * x), and 1 at 0."""

def sinh(x: _Any) -> Tensor:
    """The hyperbolic sine."""

def slogdet(a: _Any) -> tuple[Tensor, Tensor]:
    """The sign of the determinant, and the logarithm of its size."""

def softmax(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ...) -> Tensor:
    """exp(x) / sum(exp(x)) along an axis, without overflow."""

def softplus(x: _Any) -> Tensor:
    """log(1 + exp(x)), without overflow."""

def solve(a: _Any, b: _Any) -> Tensor:
    """The x with a @ x = b, where b is a vector or a matrix. A singular a fails."""

def solve_triangular(a: _Any, b: _Any, trans: _Any = ..., lower: _Any = ..., unit_diagonal: _Any = ...) -> Tensor:
    """solve, reading only a's upper triangle, or its lower. With trans=1, a is transposed; with 2, conjugated too."""

def sort(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ..., descending: _Any = ...) -> Tensor:
    """x in rising order along an axis, or in falling order. Each element takes its gradient with it."""

def sqrt(x: _Any) -> Tensor:
    """The square root."""

def square(x: _Any) -> Tensor:
    """x * x."""

def squeeze(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ...) -> Tensor:
    """x without its axes of size 1, or without the given ones."""

def stack(arrays: Sequence[_Any], axis: builtins.int | Sequence[builtins.int] | None = ...) -> Tensor:
    """Tensors of one shape, along a new axis."""

def std(
    x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ..., ddof: _Any = ..., keepdims: bool = ...
) -> Tensor:
    """The square root of var. Where all elements are equal, its slope is 0."""

def stop_gradient(x: _Any) -> Tensor:
    """x, with no gradient."""

def student_t_lccdf(y: _Any, nu: _Any, mu: _Any, sigma: _Any) -> Tensor:
    """The log probability of more than y, under student_t_lpdf."""

def student_t_lcdf(y: _Any, nu: _Any, mu: _Any, sigma: _Any) -> Tensor:
    """The log probability of at most y, under student_t_lpdf."""

def student_t_lpdf(y: _Any, nu: _Any, mu: _Any, sigma: _Any) -> Tensor:
    """Student's log density, with nu degrees of freedom, the location mu and the scale sigma."""

def sum(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ..., keepdims: bool = ...) -> Tensor:
    """The sum of all elements, or along some axes."""

def svd(a: _Any, full_matrices: _Any = ..., compute_uv: _Any = ...) -> _Any:
    """U, the singular values s, falling, and Vt, where a = (U * s) @ Vt.

    For that product of a matrix that is not square, give full_matrices=False. compute_uv=False gives s alone.
    """

def swapaxes(x: _Any, axis1: _Any, axis2: _Any) -> Tensor:
    """x with two of its axes exchanged."""

def take(x: _Any, indices: _Any, axis: builtins.int | Sequence[builtins.int] | None = ...) -> Tensor:
    """The elements at these positions of the flattened x, or the slices along an axis."""

def take_along_axis(x: _Any, indices: _Any, axis: builtins.int | Sequence[builtins.int] | None = ...) -> Tensor:
    """From each row along an axis, the elements at that row's own positions, such as those that argsort gives."""

def tan(x: _Any) -> Tensor:
    """The tangent."""

def tanh(x: _Any) -> Tensor:
    """The hyperbolic tangent."""

def tensordot(a: _Any, b: _Any, axes: Sequence[builtins.int] | None = ...) -> Tensor:
    """The sum of products over so many of a's last axes and b's first, or over a pair of lists of axes."""

def tile(x: _Any, reps: _Any) -> Tensor:
    """The whole of x, repeated along each axis."""

def top_k(x: _Any, k: _Any, axis: builtins.int | Sequence[builtins.int] | None = ...) -> Tensor:
    """The k largest elements along an axis, largest first, and their positions. Of equal ones the earlier is first."""

def trace(x: _Any, offset: _Any = ..., axis1: _Any = ..., axis2: _Any = ...) -> Tensor:
    """The sum of a diagonal."""

def transpose(x: _Any, axes: Sequence[builtins.int] | None = ...) -> Tensor:
    """x with its axes in the given order, or reversed."""

def tril(x: _Any, k: _Any = ...) -> Tensor:
    """Each matrix with zeros above its k-th diagonal."""

def triu(x: _Any, k: _Any = ...) -> Tensor:
    """Each matrix with zeros below its k-th diagonal."""

def trunc(x: _Any) -> Tensor:
    """x rounded towards 0, in its own dtype."""

def uniform_lpdf(y: _Any, alpha: _Any, beta: _Any) -> Tensor:
    """The uniform log density, from alpha to beta."""

def unique(
    x: _Any,
    return_index: _Any = ...,
    return_inverse: _Any = ...,
    return_counts: _Any = ...,
    equal_nan: _Any = ...,
    size: _Any = ...,
    fill_value: _Any = ...,
) -> _Any:
    """The distinct elements, rising. A value's gradient goes to the first element that has it.

    On request also where each first occurs, which of them each element of x is, and how often each occurs. Their
    number must be known ahead, unless a size is given, as for nonzero.
    """

def unstack(x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ...) -> tuple[Tensor, ...]:
    """The slices of x along an axis, each without that axis."""

def var(
    x: _Any, axis: builtins.int | Sequence[builtins.int] | None = ..., ddof: _Any = ..., keepdims: bool = ...
) -> Tensor:
    """The variance, divided by the count less ddof. R's var has ddof=1."""

def vecdot(a: _Any, b: _Any, axis: builtins.int | Sequence[builtins.int] | None = ...) -> Tensor:
    """The dot products of the vectors along an axis, with a conjugated. The other axes broadcast."""

def weibull_lccdf(y: _Any, alpha: _Any, sigma: _Any) -> Tensor:
    """The log probability of more than y, under weibull_lpdf."""

def weibull_lcdf(y: _Any, alpha: _Any, sigma: _Any) -> Tensor:
    """The log probability of at most y, under weibull_lpdf."""

def weibull_lpdf(y: _Any, alpha: _Any, sigma: _Any) -> Tensor:
    """Weibull's log density, with the shape alpha and the scale sigma."""

def where(condition: _Any, x: _Any, y: _Any) -> Tensor:
    """x where the condition is true or not zero, y elsewhere."""

def xlog1py(x1: _Any, x2: _Any) -> Tensor:
    """x1 * log(1 + x2), and 0 where x1 is 0."""

def xlogy(x1: _Any, x2: _Any) -> Tensor:
    """x1 * log(x2), and 0 where x1 is 0."""

def zeros(shape: builtins.int | Sequence[builtins.int], dtype: _Any = ...) -> Tensor:
    """Zeros, given a length or a tuple of sizes."""

def zeros_like(x: _Any, dtype: _Any = ...) -> Tensor:
    """Zeros of x's shape and dtype."""
