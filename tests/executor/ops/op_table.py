"""A row for each op, which `test_op_table.py` puts through every generic test."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import op_references as plain
from scipy import linalg, special

DTYPES = [np.dtype(name) for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "f2", "f4", "f8")]
# These have their rows in `test_complex_operands.py`.
COMPLEX_ONLY = ("Complex", "Real", "Imag", "Conj", "Angle", "ComplexAbs", "FFT", "IFFT", "RFFT", "IRFFT", "Eig")


class Sample:
    """An input is a shape, to be drawn from the row's domain; a function of (rng, dtype); or a fixed array."""

    def __init__(self, *inputs, **attrs):
        self.inputs, self.attrs = inputs, attrs

    def arrays(self, row, dtype):
        rng = np.random.default_rng(zlib.crc32(repr((self.attrs, len(self.inputs))).encode()))
        makers = (within(*row.domain)(*x) if isinstance(x, tuple) else x for x in self.inputs)
        return [np.asarray(x(rng, np.dtype(dtype)) if callable(x) else x) for x in makers]


class Row(NamedTuple):
    # Takes the inputs and attributes. Floats come as float64, as does everything if the result is a float.
    reference: Callable
    # The first is also differentiated a third time.
    samples: list[Sample]
    # Of 64 KiB or more, and so run by the threads, in pooled buffers.
    large: list[Sample]
    # Each with words that its error must hold.
    invalid: list[tuple[Sample, str]]
    # The result's dtype, given the operands'; None if they are refused.
    gives: Callable
    domain: tuple[float, float] = (-3, 3)
    # Its input stands for a symmetric matrix, so only symmetric changes are checked.
    symmetric: bool = False


def within(low, high):
    def drawing(*shape):
        def draw(rng, dtype):
            if dtype.kind == "f":
                return rng.uniform(low, high, shape).astype(dtype)
            least = max(np.ceil(low), 0) if dtype.kind != "i" else np.ceil(low)
            return rng.integers(least, max(np.floor(high), least) + 1, shape).astype(dtype)

        return draw

    return drawing


def flags(*shape):
    return lambda rng, _: rng.random(shape) < 0.5


def indices(size, *shape, low=0, dtype="int32"):
    return lambda rng, _: rng.integers(low, size, shape).astype(dtype)


def regular(*shape, symmetric=False):
    """Well conditioned; positive definite if symmetric."""

    def draw(rng, dtype):
        x = within(-1, 1)(*shape)(rng, dtype).astype(float)
        diagonal = np.eye(shape[-1]) * min(2 * shape[-1] + 1, 100)
        signs = 1 if symmetric or dtype.kind in "bu" else rng.choice([-1, 1], shape[:-1])[..., None]
        x = (x + x.mT if symmetric else x) + diagonal * signs
        return (np.broadcast_to(diagonal, shape) if dtype.kind == "b" else x).astype(dtype)

    return draw


def unusual(*shape):
    values = [np.nan, np.inf, -np.inf, 0, 1]
    return lambda rng, dtype: rng.choice(values if dtype.kind == "f" else [0, 1], shape).astype(dtype)


def same(dtype):
    return dtype


def numbers(dtype):
    return None if dtype.kind == "b" else dtype


def floats(dtype):
    return np.exp(np.zeros(0, dtype)).dtype


def fractions(dtype):
    return dtype if dtype.kind == "f" else np.dtype("float64")


def counts(dtype):
    return np.dtype("int64") if dtype.kind == "b" else dtype


def only(kind):
    return lambda dtype: dtype if dtype.kind in kind else None


def shifted(dtype):
    return np.dtype("int8") if dtype.kind == "b" else only("iu")(dtype)


def always(name):
    return lambda _: np.dtype(name)


S = Sample
BIG = (301, 257)
positive, small = within(1, 3), within(0.1, 0.9)
TABLE: dict[str, Row] = {}


def row(name, *fields, **named_fields):
    assert name not in TABLE
    TABLE[name] = Row(*fields, **named_fields)


def unary(name, reference, gives=floats, domain=(-3, 3), more=()):
    samples = [S((2, 3)), S(()), S((0, 2)), *more]
    row(name, reference, samples, [S(BIG)], [(S((2,), (2,)), "takes 1 input")], gives, domain)


def binary(name, reference, gives=same, x=None, y=None, invalid=()):
    x, y = (draw or within(-3, 3) for draw in (x, y))
    shapes = [((2, 1), (3,)), ((), ()), ((2, 2), (2, 2)), ((), (2,)), ((0, 2), (1, 2)), ((1, 2, 1), ())]
    large = [S(x(*BIG), y(*BIG)), S(x(301, 1), y(257)), S(x(), y(1, 70_000))]
    invalid = [(S(x(2), y(3)), "[2] [3] broadcast"), *invalid]
    row(name, reference, [S(x(*a), y(*b)) for a, b in shapes], large, invalid, gives)


def reduction(name, reference, gives, domain=(-3, 3)):
    samples = [
        *(S((2, 3, 2), axis=[0, -1]), S((5,)), S(()), S((2, 3), axis=-1, keep_dims=True), S((2, 3), axis=[])),
        *(S((2, 1, 3), axis=[2, 0], keep_dims=True), S((0, 2), axis=1), S((0, 2), axis=0), S((1, 2), axis=0)),
    ]
    large = [S((3, 23_000), axis=0), S(BIG), S((83, 50, 16), axis=[0, 1]), S((22_000, 3), axis=1, keep_dims=True)]
    invalid = [(S((2, 3), axis=2), "axis range"), (S((2, 3), axis=[1, -1]), "twice")]
    row(name, reference, samples, large, invalid, gives, domain)


unary("Abs", np.abs, numbers)
unary("Neg", lambda x: 0 - x, numbers)
unary("Sign", lambda x: 1 * (x > 0) - (x < 0), numbers)
unary("Square", lambda x: x * x, numbers)
unary("Floor", np.floor, numbers)
unary("Ceil", np.ceil, numbers)
unary("Round", np.round, numbers)
unary("Relu", lambda x: x * (x > 0), numbers)
unary("Relu6", lambda x: np.clip(x, 0, 6), numbers, (-4, 10))
unary("Exp", np.exp)
unary("Expm1", lambda x: np.exp(x) - 1)
unary("Log", np.log, domain=(0.1, 4))
unary("Log1p", lambda x: np.log(1 + x), domain=(-0.9, 4))
unary("Sqrt", lambda x: x**0.5, domain=(0.1, 4))
unary("Rsqrt", lambda x: x**-0.5, domain=(0.1, 4))
unary("Reciprocal", lambda x: 1 / x, domain=(0.1, 4))
unary("Sin", np.sin)
unary("Cos", np.cos)
unary("Tan", np.tan, domain=(-1.4, 1.4))
unary("Asin", np.arcsin, domain=(-0.9, 0.9))
unary("Acos", np.arccos, domain=(-0.9, 0.9))
unary("Atan", np.arctan)
unary("Sinh", np.sinh)
unary("Cosh", np.cosh)
unary("Tanh", np.tanh)
unary("Sigmoid", special.expit)
unary("Softplus", lambda x: np.logaddexp(0, x))
unary("Erf", lambda x: 2 * special.ndtr(x * 2**0.5) - 1)
unary("Erfc", lambda x: 2 * special.ndtr(-x * 2**0.5))
unary("Lgamma", np.vectorize(plain.log_gamma, [float]), domain=(0.1, 5), more=[S(within(-2.9, -2.1)(2))])
unary("Digamma", special.psi, domain=(0.1, 5))
unary("Log2", lambda x: np.log(x) / np.log(2), domain=(0.1, 4))
unary("Log10", lambda x: np.log(x) / np.log(10), domain=(0.1, 4))
unary("Cbrt", lambda x: np.sign(x) * abs(x) ** (1 / 3))
unary("Asinh", lambda x: np.log(x + np.hypot(x, 1)))
unary("Acosh", lambda x: np.log(x + np.sqrt(x * x - 1)), domain=(1.1, 4))
unary("Atanh", lambda x: np.log((1 + x) / (1 - x)) / 2, domain=(-0.9, 0.9))
unary("Gamma", lambda x: np.exp(special.gammaln(x)), domain=(0.1, 5))
unary("Erfinv", lambda x: special.ndtri((x + 1) / 2) / 2**0.5, domain=(-0.9, 0.9))
unary("Erfcx", lambda x: np.exp(x * x) * special.erfc(x), domain=(-1, 5))
unary("LogNdtr", lambda x: np.log(special.ndtr(x)), domain=(-7, 2))
unary("Ndtri", lambda x: special.erfinv(2 * x - 1) * 2**0.5, domain=(0, 0.9))
unary("BesselI0", lambda x: special.iv(0, x))
unary("BesselI1", lambda x: special.iv(1, x))
unary("Elu", lambda x: np.maximum(x, 0) + np.exp(np.minimum(x, 0)) - 1)
unary("LeakyRelu", lambda x, alpha=0.2: np.maximum(x, 0) + alpha * np.minimum(x, 0), more=[S((4,), alpha=-2)])
unary("IsNan", lambda x: x != x, always("bool"), more=[S(unusual(9))])
unary("IsInf", lambda x: abs(x) == np.inf, always("bool"), more=[S(unusual(9))])
unary("IsFinite", lambda x: abs(x) < np.inf, always("bool"), more=[S(unusual(9))])
unary("LogicalNot", lambda x: x == 0, only("b"))
unary("Identity", lambda x: x, same)
unary("StopGradient", lambda x: x, same)
unary("ZerosLike", np.zeros_like, same)
unary("OnesLike", np.ones_like, same)
unary("Shape", np.shape, always("int32"))
unary("Size", np.size, always("int32"))
unary("Rank", np.ndim, always("int32"))
row(
    "Cast",
    lambda x, dtype: np.trunc(x) if "int" in dtype else x,
    [S((2, 3), dtype="float64"), S((), dtype="int8"), S((0,), dtype="float16"), S((4,), dtype="bool")],
    [S(BIG, dtype="float32"), S(BIG, dtype="int64")],
    [(S((2,), dtype="float33"), "float32"), (S((2,)), "dtype required")],
    same,
)
row(
    "CheckNumerics",
    lambda x, message="": x,
    [S((2, 3), message="m"), S(()), S((0,))],
    [S(BIG)],
    [(S(np.array([1, np.nan]), message="loss"), "loss NaN"), (S(np.array(-np.inf)), "Infinity")],
    floats,
)

BY_ZERO = [(S(np.array([1, 2]), np.array([1, 0])), "zero")]
binary("AddV2", np.add)
binary("Sub", np.subtract, numbers)
binary("Mul", np.multiply)
binary("RealDiv", np.divide, fractions, y=positive)
binary("DivNoNan", np.divide, fractions, y=positive)
binary("FloorDiv", lambda x, y: np.floor(x / y), numbers, y=positive, invalid=BY_ZERO)
binary("FloorMod", lambda x, y: x - np.floor(x / y) * y, numbers, y=positive, invalid=BY_ZERO)
binary("Pow", np.power, numbers, positive, within(0, 3), [(S(np.array(2), np.array(-1)), "negative")])
binary("Maximum", lambda x, y: np.where(x > y, x, y))
binary("Minimum", lambda x, y: np.where(x < y, x, y))
binary("SquaredDifference", lambda x, y: (x - y) * (x - y), numbers)
binary("Atan2", lambda y, x: np.angle(x + 1j * y), floats)
binary("Xlogy", special.xlogy, floats, y=positive)
binary("Xlog1py", special.xlog1py, floats, y=positive)
binary("LogRisingFactorial", lambda x, k: np.log(special.poch(x, k)), floats, within(1, 20), positive)


def incomplete(name, reference, shapes, **attrs):
    """Near 0, where the series are short. `tests/library` tries the other regions."""
    x = within(0.02, 0.03)
    samples = [S(*[positive()] * shapes, x(*shape), **attrs) for shape in [(), (0, 2)]]
    row(name, reference, samples, [S(*[positive()] * shapes, x(16_400), **attrs)], [(S((2,)), "takes inputs")], floats)


incomplete("Igamma", lambda a, x: 1 - special.gammaincc(a, x), 1)
incomplete("Igammac", lambda a, x: 1 - special.gammainc(a, x), 1)
incomplete("LogIgamma", lambda a, x: np.log(special.gammainc(a, x)), 1)
incomplete("LogStudentT", lambda nu, t: np.log(special.stdtr(nu, t)), 1)
incomplete("Betainc", lambda a, b, x: 1 - special.betainc(b, a, 1 - x), 2)
binary("ReluGrad", lambda g, x: g * (x > 0))
binary("Equal", np.equal, always("bool"))
binary("NotEqual", np.not_equal, always("bool"))
binary("Less", np.less, always("bool"))
binary("LessEqual", np.less_equal, always("bool"))
binary("Greater", np.greater, always("bool"))
binary("GreaterEqual", np.greater_equal, always("bool"))
binary("LogicalAnd", np.minimum, only("b"))
binary("LogicalOr", np.maximum, only("b"))
binary("BitwiseAnd", lambda x, y: ~(~x | ~y), only("biu"))
binary("BitwiseOr", lambda x, y: ~(~x & ~y), only("biu"))
binary("BitwiseXor", lambda x, y: (x | y) & ~(x & y), only("biu"))
unary("Invert", lambda x: x == 0 if x.dtype == bool else -1 - x.astype(int), only("biu"))
binary("LeftShift", lambda x, y: x * 2**y, shifted, y=within(0, 3))
binary("RightShift", lambda x, y: x // 2**y, shifted, y=within(0, 3))
unary("SignBit", lambda x: np.copysign(1, x) < 0, always("bool"), more=[S(unusual(9))])
binary("NextAfter", np.nextafter, floats)
row(
    "SelectV2",
    np.where,
    [S(flags(2, 3), (3,), (2, 1)), S(flags(), (), ()), S(flags(0), (), (2, 0)), S(flags(4), (), ())],
    [S(flags(*BIG), BIG, BIG), S(flags(257), (), BIG)],
    [(S((2,), (2,), (2,)), "condition bool"), (S(flags(2), (3,), ()), "broadcast")],
    same,
)
row(
    "ClipByValue",
    np.clip,
    [S((3, 3), within(-2, -1)(3), positive()), S((), (), ()), S((0,), (), ()), S((6,), (6,), (6,))],
    [S(BIG, BIG, BIG)],
    [(S((2,), (3,), ()), "broadcast")],
    numbers,
)
row(
    "AddN",
    lambda *xs: sum(xs),
    [S((2, 2), (2, 2), (2, 2)), S(()), S((), ()), S((0,), (0,), (0,))],
    [S(BIG, BIG), S(BIG, BIG, BIG), S(BIG)],
    [(S((2,), (1,)), "match"), (S(), "at least 1")],
    numbers,
)

reduction("Sum", plain.reduction(np.sum), counts)
reduction("Mean", plain.mean, fractions)
reduction("Prod", plain.reduction(np.prod), counts, (0.9, 1.1))
reduction("Max", plain.extreme(np.max, 0), same)
reduction("Min", plain.extreme(np.min, 1), same)
reduction("All", plain.reduction(np.all), only("b"))
reduction("Any", plain.reduction(np.any), only("b"))
reduction("LogSumExp", lambda x, **attrs: np.log(plain.reduction(np.sum)(np.exp(x), **attrs)), floats)
reduction("EuclideanNorm", lambda x, **attrs: np.sqrt(TABLE["Sum"].reference(x * x, **attrs)), fractions)
row(
    "ArgSort",
    lambda x, axis=-1: np.apply_along_axis(lambda v: sorted(range(len(v)), key=v.__getitem__), axis, x),
    [S((2, 3)), S((4, 2), axis=0), S((1,))],
    [S((100, 170))],
    [(S((2, 3), axis=2), "axis range")],
    always("int64"),
)
for _name, _sign in (("ArgMax", -1.0), ("ArgMin", 1.0)):
    row(
        _name,
        lambda x, axis=0, sign=_sign: np.argsort(sign * x, axis, kind="stable").take(0, axis),
        [S((3, 4)), S((5,)), S((2, 3, 4), axis=-2), S((0, 2), axis=1)],
        [S((3, 20_000)), S(BIG, axis=1)],
        [(S((0, 2)), "empty"), (S(()), "scalar")],
        always("int64"),
    )
row(
    "Cumsum",
    plain.cumsum,
    [S((2, 3), axis=-1, exclusive=e, reverse=r) for e in (False, True) for r in (False, True)]
    + [S((4,)), S((0, 2), exclusive=True), S((1,), exclusive=True)],
    [S(BIG), S(BIG, axis=1, exclusive=True, reverse=True)],
    [(S(()), "scalar")],
    counts,
)

row(
    "MatMul",
    plain.product,
    [
        *(S((2, 3), (3, 2)), S((3, 2), (3, 1), transpose_a=True), S((2, 3), (1, 3), transpose_b=True)),
        *(S((3, 2), (4, 3), transpose_a=True, transpose_b=True), S((2, 0), (0, 3)), S((0, 2), (2, 3))),
    ],
    [S(BIG, (257, 300)), S((257, 100), (400, 257), transpose_a=True, transpose_b=True)],
    [(S((2, 3), (4, 5)), "3 columns 4 rows"), (S((2,), (2, 2)), "rank 2")],
    numbers,
)
row(
    "BatchMatMulV2",
    plain.product,
    [S((2, 1, 2, 3), (2, 3, 1)), S((2, 3, 2), (2, 3), adj_x=True, adj_y=True), S((0, 2, 2), (2, 2))],
    [S((5, 1, 90, 70), (3, 80, 70), adj_y=True), S((2, 1, 9001, 3), (2, 9001, 2), adj_x=True)],
    [(S((2, 2, 2), (3, 2, 2)), "broadcast"), (S((2,), (2, 2)), "rank")],
    numbers,
)
row(
    "Einsum",
    lambda *xs, equation: np.einsum(equation, *xs),
    [
        S((2, 3), (3, 2), (2, 2), equation="ij,jk,kl->li"),
        *(S((2, 3), (3, 2), equation="ba, aC"), S((3, 3), equation="ii"), S((2, 3, 2), equation="iji->ji")),
        *(S((2, 2, 2), (2,), equation="iii,i->i"), S((2, 3), (4,), equation="ij,k->i"), S((), (2,), equation=",i")),
        *(S((2, 1, 3), (2, 3), equation="...i,...i->..."), S((2, 3, 2), equation="i...j"), S((), equation="->")),
        *(S((2, 1), (2, 3), equation="ij,ij->j"), S((2, 1), (3,), equation="ij,j->i"), S((1, 1), equation="ii->i")),
        *(S((2, 0), (0, 3), equation="ij,jk"), S((0, 2), (2,), equation="ij,j"), S((2, 3, 2), equation="i...i")),
        *(S((2,), (2,), (2,), (3,), equation="i,i,i,j->j"), S((2, 2, 3), (3, 2, 2), equation="iij,jkk->ki")),
    ],
    [S((9, 60, 50), (9, 70, 50), equation="bik,bjk->jbi"), S(BIG, equation="ij->ji"), S((200, 200), equation="ii")],
    [
        (S((2, 3), (4, 2), equation="ij,jk"), "'j' 4 3"),
        (S((2, 3), equation="ii"), "'i' match"),
        (S((2, 3), equation="i"), "each axis"),
        (S((2,), equation="i,i"), "2 terms 1 inputs"),
        (S((2,), equation="i->j"), "letters"),
        (S((2,), equation="i->ii"), "once"),
        (S((2,), equation="i.->"), "letters"),
        (S((2, 2), equation="...i->i"), "'...'"),
    ],
    numbers,
)

NOT_SQUARE = [(S((2, 3)), "square"), (S((3,)), "rank")]
ROUNDED_SINGULAR = np.array([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6], [0.7, 0.8, 0.9]])
SOLVES = [
    *(S(regular(3, 3), (3, 2)), S(regular(2, 2, 2), (2, 1), adjoint=True), S(regular(2, 2), (2, 1, 2, 2))),
    *(S(regular(1, 1), (1, 1)), S(regular(0, 0), (0, 2)), S(regular(2, 2), (2, 0)), S(regular(0, 2, 2), (2, 1))),
]
LARGE_SOLVES = [S(regular(150, 150), (150, 130), adjoint=True), S(regular(60, 20, 20), (60, 20, 15))]
BAD_SOLVES = [(S((2, 3), (2, 1)), "square"), (S((2, 2), (3, 1)), "rows"), (S((2, 2), (2,)), "rank")]
row(
    "Cholesky",
    lambda x: plain.each_matrix(lambda a: linalg.cholesky(a).T, x),
    [S(regular(*shape, symmetric=True)) for shape in [(3, 3), (2, 2, 2), (1, 1), (0, 0), (0, 2, 2)]],
    [S(regular(150, 150, symmetric=True))],
    NOT_SQUARE,
    fractions,
    symmetric=True,
)
row(
    "MatrixInverse",
    plain.inverse,
    [S(regular(3, 3)), S(regular(2, 2, 2), adjoint=True), S(regular(1, 1)), S(regular(0, 0))],
    [S(regular(150, 150)), S(regular(60, 20, 20), adjoint=True)],
    [*NOT_SQUARE, (S(np.array([np.eye(2), np.ones((2, 2))])), "[1] singular"), (S(ROUNDED_SINGULAR), "singular")],
    fractions,
)
row(
    "MatrixSolve",
    plain.solve,
    SOLVES,
    LARGE_SOLVES,
    [*BAD_SOLVES, (S(np.ones((2, 2)), (2, 1)), "singular"), (S(ROUNDED_SINGULAR, (3, 1)), "singular")],
    fractions,
)
row(
    "MatrixTriangularSolve",
    plain.triangular_solve,
    SOLVES + [S(regular(3, 3), (3, 1), lower=False, adjoint=adjoint) for adjoint in (False, True)],
    [*LARGE_SOLVES, S(regular(150, 150), (2, 150, 1), lower=False, adjoint=True)],
    [*BAD_SOLVES, (S(np.array([[1.0, 2], [3, 0]]), (2, 1)), "singular")],
    fractions,
)


def spread(*shape):
    """Its singular values are far apart, and so are the eigenvalues of its lower triangle."""

    def draw(rng, dtype):
        x = within(-0.5, 0.5)(*shape)(rng, dtype) + np.eye(*shape[-2:]) * np.arange(2, 2 + 3 * shape[-1], 3)
        return x.astype(dtype)

    return draw


def each_of(function, *cores):
    """A function of one matrix, with results of these core shapes, as one of a batch."""
    return lambda x: _listed(np.vectorize(function, signature=f"(m,n)->{','.join(cores)}")(x))


def _listed(found):
    return list(found) if isinstance(found, tuple) else found


def thin_svd(a):
    left, values, right = linalg.svd(a, full_matrices=False)
    return values, left, right.T


for _name, _reference, _shapes in [
    ("SelfAdjointEigV2", each_of(lambda a: linalg.eigh(a, driver="evd"), "(m)", "(m,m)"), [(2, 2), (1, 2, 2)]),
    ("Svd", each_of(thin_svd, "(k)", "(m,k)", "(n,k)"), [(2, 2), (1, 2, 3)]),
    ("Qr", each_of(lambda a: linalg.qr(a, mode="economic"), "(m,k)", "(k,n)"), [(2, 1), (1, 2, 3)]),
    ("MatrixPseudoInverse", each_of(linalg.pinv, "(n,m)"), [(2, 1), (1, 2, 3)]),
    ("MatrixDeterminant", each_of(linalg.det, "()"), [(2, 2), (2, 1, 1)]),
]:
    _samples = [S(spread(*shape)) for shape in _shapes], [S(spread(65, 16, 16))], [(S((3,)), "rank")]
    row(_name, _reference, *_samples, fractions, symmetric=_name == "SelfAdjointEigV2")
row(
    "MatrixExponential",
    lambda x: sum(np.linalg.matrix_power(x, k) / special.factorial(k) for k in range(30)),
    [S((1, 2, 2)), S((0, 0))],
    [S(within(-0.05, 0.05)(130, 130))],
    [(S((2, 3)), "square")],
    fractions,
    (-1, 1),
)
row(
    "LogMatrixDeterminant",
    plain.log_determinant,
    [S(regular(3, 3)), S(regular(3, 2, 2)), S(regular(0, 0)), S(regular(0, 2, 2))],
    [S(regular(150, 150)), S(regular(8200, 2, 2))],
    NOT_SQUARE,
    fractions,
)

row(
    "IdentityN",
    lambda *xs: list(xs),
    [S((2,), (), (0, 1)), S((2,))],
    [S(BIG, (2,))],
    [(S(), "at least 1")],
    same,
)
row(
    "Reshape",
    lambda x, shape: x.reshape(shape),
    [S((2, 3), shape=[3, -1]), S((), shape=[1, 1]), S((1,), shape=[]), S((0, 2), shape=[-1, 4])],
    [S(BIG, shape=[257, 301])],
    [(S((2, 3), shape=[4]), "6 elements"), (S((2, 3), shape=[-1, -1]), "at most one")],
    same,
)
row(
    "Transpose",
    lambda x, perm=None: np.transpose(x, perm),
    [S((2, 3, 2), perm=[1, -1, 0]), S((2, 3)), S(()), S((0, 2))],
    [S(BIG)],
    [(S((2, 3), perm=[0]), "each axis"), (S((2, 3), perm=[0, 0]), "twice")],
    same,
)
row(
    "ExpandDims",
    np.expand_dims,
    [S((2, 3), axis=-1), S((), axis=0), S((0,), axis=-2)],
    [S(BIG, axis=1)],
    [(S((2,), axis=2), "range")],
    same,
)
row(
    "Squeeze",
    lambda x, axis=None: np.squeeze(x, axis),
    [S((1, 2, 1)), S((1, 2, 1), axis=-1), S(()), S((0, 1))],
    [S((301, 1, 257))],
    [(S((2, 1), axis=0), "size 2")],
    same,
)
row(
    "BroadcastTo",
    lambda x, shape: x + np.zeros(shape, x.dtype),
    [S((2, 1), shape=[2, 2, 3]), S((), shape=[]), S((1,), shape=[0]), S((2,), shape=[1, 2])],
    [S((257,), shape=BIG), S(BIG, shape=[2, *BIG])],
    [(S((2,), shape=[3]), "broadcast")],
    same,
)
row(
    "ConcatV2",
    lambda *xs, axis=0: np.concatenate(xs, axis),
    [S((2, 1), (2, 0), (2, 2), axis=-1), S((2,)), S((0, 2), (0, 2))],
    [S(BIG, (301, 3), axis=1)],
    [(S((2, 1), (2, 2)), "axis 0"), (S((), ()), "scalar")],
    same,
)
row(
    "Pack",
    lambda *xs, axis=0: np.stack(xs, axis),
    [S((2, 3), (2, 3), axis=-2), S((), ()), S((0,))],
    [S(BIG, BIG, axis=-1)],
    [(S((2,), (3,)), "match")],
    same,
)
row(
    "Split",
    lambda x, num_split, axis=0: np.split(x, num_split, axis),
    [S((2, 4), axis=-1, num_split=2), S((3,), num_split=1), S((0, 2), num_split=2)],
    [S((301, 256), axis=1, num_split=2), S((20, 1000), num_split=20)],
    [(S((3,), num_split=2), "divide")],
    same,
)
row(
    "Unpack",
    lambda x, axis=0: list(np.moveaxis(x, axis, 0)),
    [S((2, 3), axis=-1), S((2,)), S((2, 0))],
    [S((20_000, 2), axis=1)],
    [(S(()), "scalar")],
    same,
)
row(
    "Slice",
    plain.block,
    [S((3, 4), begin=[1, 1], size=[-1, 2]), S((), begin=[], size=[]), S((2,), begin=[2], size=[0])],
    [S(BIG, begin=[1, 2], size=[290, 200]), S(BIG, begin=[1, 2], size=[2, 2])],
    [(S((3,), begin=[2], size=[2]), "range"), (S((3, 2), begin=[0], size=[1]), "each axis")],
    same,
)
row(
    "StridedSlice",
    plain.strided,
    [
        *(S((3, 4), begin=[None, -1], end=[2, None], strides=[1, -2]), S((3, 2), begin=[-9], end=[9])),
        *(S((3,), begin=[2], end=[1]), S((), begin=[], end=[])),
    ],
    [S(BIG, begin=[None, 1], end=[None, None], strides=[-1, 2])],
    [(S((3,), begin=[0], end=[1], strides=[0]), "holds a 0"), (S((3,), begin=[0, 0], end=[1, 1]), "rank")],
    same,
)
row(
    "GatherV2",
    lambda x, positions, axis=0: np.take(x, positions.astype(int), axis),
    [
        *(S((2, 3), indices(3, 2, 3), axis=-1), S((3,), indices(3)), S((3, 2), indices(3, 0))),
        *(S((3, 2), indices(3, 5, dtype="uint8")), S((3, 0), indices(3, 2)), S((3,), indices(3, 4, dtype="f4"))),
    ],
    [S(BIG, indices(257, 300), axis=1), S((5, 3), indices(5, 20_000))],
    [(S((3,), np.array([0, 3])), "indices[1] range"), (S((3,), np.array(-1)), "range"), (S((3,), 0.5), "whole")],
    same,
)
SCATTERS = [
    *(S((2, 3), indices(3, 2, 2), (2, 2, 2), axis=1), S((3,), indices(3), ()), S((3, 2), indices(3, 0), (0, 2))),
    S((3, 2), indices(3, 5, dtype="uint8"), (5, 2)),
]
BAD_SCATTERS = [(S((3,), np.array([0, 3]), (2,)), "indices[1] range"), (S((3, 2), np.array([0]), (2,)), "[2] [1, 2]")]
SEEN_OTHERWISE = [S((2, 3), indices(9, 7, low=-2), (7,), shape=[6], drop=True)]
for _name, _reference, _gives in [
    ("ScatterAdd", plain.scatter(np.add), same),
    ("ScatterUpdate", plain.scatter(lambda old, new: new), same),
    ("ResourceScatterAdd", plain.scatter(np.add), numbers),
    ("ResourceScatterUpdate", plain.scatter(lambda old, new: new), same),
]:
    _samples = SCATTERS + SEEN_OTHERWISE * _name.startswith("Resource")
    row(_name, _reference, _samples, [S(BIG, indices(301, 40), (40, 257))], BAD_SCATTERS, _gives)
row(
    "UnsortedSegmentSum",
    plain.segment_sum,
    [
        *(S((6, 2), indices(3, 6, low=-1), num_segments=4), S((2, 2), indices(2, 2, 2), num_segments=2)),
        *(S((2,), indices(2), num_segments=2), S((0, 2), indices(2, 0), num_segments=2)),
        S((), np.array(-1), num_segments=0),
    ],
    [S(BIG, indices(200, 301, low=-1), num_segments=200)],
    [(S((2,), np.array([0, 2]), num_segments=2), "range"), (S((2,), np.array([0]), num_segments=2), "begins")],
    numbers,
)
row(
    "Pad",
    lambda x, paddings: np.pad(x, paddings) if x.ndim else x,
    [S((2, 2), paddings=[[1, 0], [2, 1]]), S((0,), paddings=[[1, 1]]), S((), paddings=[])],
    [S(BIG, paddings=[[0, 3], [2, 1]])],
    [(S((2, 2), paddings=[[1, 1]]), "1 pairs"), (S((2,), paddings=[[-1, 0]]), "at least 0")],
    same,
)
row(
    "Tile",
    lambda x, multiples: np.tile(x, multiples),
    [S((2, 2), multiples=[2, 3]), S((), multiples=[]), S((2, 1), multiples=[0, 2]), S((2,), multiples=[1])],
    [S(BIG, multiples=[1, 2]), S(BIG, multiples=[1, 1])],
    [(S((2, 2), multiples=[2]), "1 entries")],
    same,
)
row(
    "ReverseV2",
    np.flip,
    [S((2, 3), axis=[-1]), S((2, 2), axis=[0, 1]), S((0,), axis=[0]), S((), axis=[])],
    [S(BIG, axis=[1])],
    [(S((2,), axis=[1]), "range")],
    same,
)
row(
    "OneHot",
    lambda positions, depth, dtype="": positions[..., None] == np.arange(depth),
    [S(indices(3, 2, 4, low=-1), depth=3), S(indices(2), depth=2, dtype="bool"), S(indices(2, 0), depth=2)],
    [S(indices(257, 301, low=-1), depth=257, dtype="int8")],
    [(S(np.array([3]), depth=3), "range"), (S(np.array([True]), depth=3), "bool")],
    always("float64"),
)
row(
    "Fill",
    lambda value, shape: np.full(shape, value),
    [S((), shape=[2, 3]), S((), shape=[]), S((), shape=[0])],
    [S((), shape=BIG)],
    [(S((2,), shape=[2]), "rank 0"), (S((), shape=[-1]), "at least 0")],
    same,
)
row(
    "Range",
    lambda limit, start=0, delta=1, dtype="": np.arange(start, limit, delta),
    [S(limit=4), S(start=1, limit=0, delta=-0.25, dtype="float32"), S(limit=0), S(start=-3, limit=4, dtype="int8")],
    [S(limit=70_000, delta=3, dtype="int32")],
    [(S(limit=1, delta=0), "never"), (S(limit=-1), "never"), (S(limit=300, dtype="uint8"), "uint8")],
    always("float64"),
)

row(
    "BiasAdd",
    np.add,
    [S((2, 2, 3), (3,)), S((2,), (2,)), S((0, 2), (2,))],
    [S(BIG, (257,)), S((64, 8, 8, 16), (16,)), S((20_000,), (20_000,))],
    [(S((2, 3), (2,)), "[3]"), (S((), ()), "rank")],
    numbers,
)
row(
    "BiasAddGrad",
    lambda x: x.sum(tuple(range(x.ndim - 1))),
    [S((2, 2, 3)), S((2,)), S((0, 2))],
    [S(BIG), S((63, 8, 9, 16)), S((2, 20_000))],
    [(S(()), "rank")],
    numbers,
)
for _name, _reference in (("Softmax", lambda x: np.exp(plain.log_softmax(x))), ("LogSoftmax", plain.log_softmax)):
    _samples = [S((2, 3)), S((4,)), S((2, 2, 1)), S((0, 2)), S((2, 0))]
    row(_name, _reference, _samples, [S(BIG)], [(S(()), "rank")], floats)
row(
    "SoftmaxCrossEntropyWithLogits",
    plain.cross_entropy,
    [S((2, 3), within(0, 1)(2, 3)), S((3,), within(0, 1)(3)), S((0, 2), (0, 2)), S((2, 1, 2), within(0, 1)(2, 1, 2))],
    [S(BIG, small(*BIG)), S((20_000, 2), small(20_000, 2))],
    [(S((2, 3), (2, 2)), "match"), (S((2, 0), (2, 0)), "no classes")],
    floats,
)
row(
    "SparseSoftmaxCrossEntropyWithLogits",
    lambda logits, labels: plain.cross_entropy(logits, labels[..., None] == np.arange(logits.shape[-1])),
    [S((2, 3), indices(3, 2)), S((3,), indices(3)), S((0, 2), indices(2, 0)), S((2, 2, 2), indices(2, 2, 2))],
    [S(BIG, indices(257, 301)), S((20_000, 2), indices(2, 20_000, dtype="f8"))],
    [(S((2, 3), np.array([0, 3])), "labels[1] range"), (S((2, 3), np.array([0])), "[2]")],
    floats,
)


def moves(down, across, padding):
    return {"strides": [1, down, across, 1], "padding": padding}


row(
    "Conv2D",
    plain.conv2d,
    [
        *(S((1, 3, 4, 2), (2, 3, 2, 2), **moves(2, 1, "SAME")), S((2, 3, 5, 1), (2, 2, 1, 2))),
        *(S((1, 5, 4, 1), (1, 2, 1, 1), **moves(3, 3, "VALID")), S((1, 2, 2, 1), (5, 4, 1, 1), padding="SAME")),
        *(S((0, 3, 3, 1), (2, 2, 1, 2)), S((1, 2, 2, 0), (1, 1, 0, 2)), S((1, 2, 2, 1), (1, 1, 1, 0))),
        *(S((1, 0, 2, 1), (2, 2, 1, 1), padding="SAME"), S((1, 2, 3, 2), (1, 1, 2, 1), **moves(1, 2**62, "SAME"))),
        S((1, 4, 3, 4), (2, 2, 2, 4), **moves(2, 1, "EXPLICIT"), explicit_paddings=[4, 0, 0, 1], dilations=[2, 1]),
        S((2, 2, 4, 2), (1, 2, 1, 2), padding="SAME", dilations=[1, 3]),
    ],
    [
        S((64, 8, 8, 1), (3, 3, 1, 16), padding="SAME"),
        S((3, 45, 50, 24), (5, 3, 24, 20), **moves(1, 2, "SAME")),
        S((1, 3, 900, 40), (3, 3, 40, 20), padding="SAME"),
    ],
    [
        (S((1, 3, 3, 2), (2, 2, 1, 1)), "[height, width, 2, outputs]"),
        (S((3, 3, 1), (2, 2, 1, 1)), "rank 4"),
        (S((1, 3, 3, 1), (4, 2, 1, 1)), "fit SAME"),
        (S((1, 3, 3, 1), (2, 2, 1, 1), strides=[2, 1, 1, 1]), "strides"),
        (S((1, 3, 3, 1), (2, 2, 1, 1), padding="same"), "SAME"),
        (S((1, 3, 3, 1), (2, 2, 1, 1), padding="EXPLICIT"), "explicit_paddings"),
        (S((1, 3, 3, 1), (2, 2, 1, 1), dilations=3), "dilated fit"),
    ],
    numbers,
)
row(
    "Conv2DTranspose",
    plain.conv2d_transpose,
    [
        S((1, 2, 2, 2), (2, 3, 1, 2), shape=[1, 3, 4, 1], **moves(2, 2, "SAME")),
        S((2, 1, 2, 2), (2, 2, 1, 2), shape=[2, 3, 3, 2], dilations=[2, 1]),
        S((1, 4, 1, 1), (1, 2, 2, 1), shape=[1, 2, 1, 2], padding="EXPLICIT", explicit_paddings=[2, 0, 0, 1]),
        S((0, 2, 2, 2), (2, 2, 1, 2), shape=[0, 3, 3, 1]),
    ],
    [S((16, 14, 14, 16), (3, 3, 8, 16), shape=[16, 16, 16, 8])],
    [(S((1, 2, 2, 1), (2, 2, 1, 1), shape=[1, 4, 4, 1]), "[1, 3, 3, 1]")],
    numbers,
)
for _name, _function, _gives in (("MaxPool", np.max, numbers), ("AvgPool", np.mean, fractions)):
    row(
        _name,
        plain.pool(_function),
        [
            S((1, 3, 4, 2), ksize=[1, 2, 3, 1], **moves(1, 2, "SAME")),
            S((2, 4, 5, 1), ksize=[1, 2, 2, 1], **moves(2, 2, "VALID")),
            S((1, 5, 5, 1), ksize=[1, 5, 4, 1], **moves(1, 1, "VALID")),
            S((1, 5, 2, 1), ksize=[1, 1, 10**9, 1], **moves(3, 1, "SAME")),
            S((1, 3, 2, 1), ksize=[1, 3, 2, 1], **moves(2, 1, "EXPLICIT"), explicit_paddings=[2, 1, 0, 1]),
            S((0, 2, 2, 1), ksize=[1, 2, 2, 1], **moves(2, 2, "VALID")),
            S((1, 0, 2, 1), ksize=[1, 2, 2, 1], **moves(1, 1, "SAME")),
        ],
        [
            S((64, 8, 8, 16), ksize=[1, 2, 2, 1], **moves(2, 2, "VALID")),
            S((3, 45, 50, 24), ksize=[1, 5, 4, 1], **moves(1, 2, "SAME")),
        ],
        [
            (S((1, 3, 3, 1), ksize=[1, 4, 1, 1], strides=1), "fit SAME"),
            (S((1, 3, 3, 1), ksize=2, strides=1, padding="EXPLICIT", explicit_paddings=[2, 0, 0, 0]), "nothing but"),
            (S((3, 3, 1), ksize=2, strides=2), "rank 4"),
            (S((1, 3, 3, 2), ksize=[1, 1, 1, 2], strides=1), "ksize"),
            (S((1, 3, 3, 1), ksize=2, strides=0), "at least 1"),
        ],
        _gives,
    )

for _name, _reference, _gives in (
    ("Assign", lambda x, y: np.broadcast_to(y, x.shape), same),
    ("AssignAdd", np.add, numbers),
    ("AssignSub", np.subtract, numbers),
):
    _invalid = [(S((2,), (2, 2)), "broadcast"), (S((2,), np.float32(1)), "float32 Cast")]
    row(_name, _reference, [S((2, 3), (3,)), S((), ()), S((0,), ())], [S(BIG, BIG), S(BIG, ())], _invalid, _gives)
row(
    "ApplyGradientDescent",
    lambda var, alpha, delta: var - alpha * delta,
    [S((2, 3), (), (2, 3)), S((), (), ()), S((0,), (), (0,))],
    [S(BIG, (), BIG)],
    [(S((2,), (2,), (2,)), "alpha rank 0")],
    only("f"),
)
row(
    "ApplyMomentum",
    plain.momentum,
    [S(x, x, small(), x, small(), use_nesterov=flag) for x in [(2, 3), (), (0,)] for flag in (False, True)],
    [S(BIG, BIG, small(), BIG, small(), use_nesterov=True)],
    [(S((2,), (3,), (), (2,), ()), "match")],
    only("f"),
)
row(
    "ApplyAdam",
    plain.adam,
    [S(x, x, positive(*x), *[small()] * 6, x) for x in [(2, 3), (), (0,)]],
    [S(BIG, BIG, positive(*BIG), *[small()] * 6, BIG)],
    [(S((2,), (2,), (2,), (2,), *[()] * 5, (2,)), "beta1_power rank 0")],
    only("f"),
)
row(
    "ApplyAdamW",
    lambda var, *x: plain.adam(var * (1 - x[4] * x[-2]), *x[:-2], x[-1]),
    [S(x, x, positive(*x), *[small()] * 7, x) for x in [(2, 3), (), (0,)]],
    [S(BIG, BIG, positive(*BIG), *[small()] * 7, BIG)],
    [(S((2,), (2,), (2,), *[()] * 6, (2,), (2,)), "weight_decay rank 0")],
    only("f"),
)
