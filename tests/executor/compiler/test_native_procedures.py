"""Linear algebra, special functions, products, running sums and draws in native code, against independent answers."""

import itertools
import math

import mpmath
import numpy as np
import pytest
from plans import native, run, traced, with_gradients
from scipy import linalg

from tapewire.executor.compiler.routines import plan_for
from tapewire.executor.ops.notation import op
from tapewire.wire.errors import InvalidArgumentError

rng = np.random.default_rng(0)
FLAGS = list(itertools.product([False, True], repeat=2))


def wholly_native(function, *inputs):
    """Its results, from generated code alone."""
    plan = native(traced(function, *inputs))
    assert plan.program.wholly_native
    plan._fallback = None
    return run(plan, inputs)


@pytest.mark.parametrize(
    "batch, size, columns, dtype",
    [
        ((), 1, 1, "f8"),
        ((2, 3), 3, 2, "f4"),
        ((900,), 6, 1, "f8"),
        ((), 4, 99, "f8"),
        ((2,), 23, 1, "f8"),
        ((), 40, 7, "f8"),
    ],
)
def test_factorisations_and_solves(batch, size, columns, dtype):
    a = rng.normal(size=(*batch, size, size))
    a += np.sign(a) * 2 * size * (np.eye(size) / 2 + np.roll(np.eye(size), 1, 0))  # so that rows are swapped
    a, sides = a.astype(dtype), rng.normal(size=(size, columns)).astype(dtype)
    definite = a @ a.mT

    def function(a, definite, sides):
        return [
            op("Cholesky", definite),
            *op("LogMatrixDeterminant", a),
            op("_LogDeterminantSlope", a),
            op("_Triangle", a, lower=False, diagonal=0.5),
            *(op("MatrixInverse", a, adjoint=adjoint) for adjoint in (False, True)),
            *(op("MatrixSolve", a, sides, adjoint=adjoint) for adjoint in (False, True)),
            *(op("MatrixTriangularSolve", a, sides, lower=lower, adjoint=adjoint) for lower, adjoint in FLAGS),
        ]

    inverse = np.linalg.inv(a)
    triangles = [np.linalg.inv(np.tril(a) if lower else np.triu(a)) for lower, _ in FLAGS]
    wanted = [np.linalg.cholesky(definite), *np.linalg.slogdet(a), inverse.mT, np.triu(a) * (1 - np.eye(size) / 2)]
    wanted += [inverse, inverse.mT, inverse @ sides, inverse.mT @ sides]
    wanted += [(x.mT if adjoint else x) @ sides for x, (_, adjoint) in zip(triangles, FLAGS, strict=True)]
    for found, expected in zip(wholly_native(function, a, np.tril(definite), sides), wanted, strict=True):
        assert found.dtype == dtype
        np.testing.assert_allclose(found, expected, 0, 200 * np.finfo(dtype).eps * np.abs(expected).max())


@pytest.mark.parametrize("size", [3, 14])
def test_singular_and_indefinite_matrices_end_as_in_the_kernels(size):
    good, sides = np.eye(size) + 0.1, np.ones((size, 1))
    low_rank = rng.normal(size=(size, size - 1)) @ rng.normal(size=(size - 1, size))
    zero_row = good * (np.arange(size) != 1)[:, None]
    for name, inputs, bad in [
        ("MatrixInverse", [], [low_rank, zero_row]),
        ("MatrixSolve", [sides], [low_rank, zero_row]),
        ("MatrixTriangularSolve", [sides], [zero_row]),
    ]:
        plan = native(traced(lambda *terms, name=name: op(name, *terms), np.stack([good, good]), *inputs))
        for matrix in bad:
            with pytest.raises(InvalidArgumentError, match=rf"{name}: the matrix at \[1\] is singular"):
                run(plan, [np.stack([good, matrix]), *inputs])

    def unfailing(a):
        return [op("Cholesky", a), *op("LogMatrixDeterminant", a), op("_LogDeterminantSlope", a)]

    batch = np.stack([good, zero_row, -good])
    for found, wanted in zip(
        wholly_native(unfailing, batch), run(plan_for(traced(unfailing, batch)), [batch]), strict=True
    ):
        np.testing.assert_allclose(found, wanted, 1e-13)


def test_an_ill_conditioned_solve_stays_native():
    a = linalg.hilbert(8)
    (found,) = wholly_native(lambda a, b: op("MatrixSolve", a, b), a, a.sum(1, keepdims=True))
    np.testing.assert_allclose(found, 1, 1e-5)


def test_gamma_functions_near_their_zeros_and_poles():
    x = np.array([1e-9, 0.3, 1 + 1e-9, 2 - 1e-7, 3.7, 11.5, 80, 1e7, -0.25, -3 + 1e-9, -20.4])
    orders = [1, 2, 3, 8]

    def functions(x):
        return [op("Lgamma", x), op("Digamma", x), *(op("_Polygamma", x, order=n) for n in orders)]

    with mpmath.workdps(40):
        wanted = [[mpmath.loggamma(v).real for v in x], *([mpmath.psi(n, v) for v in x] for n in [0, *orders])]
    np.testing.assert_allclose(wholly_native(functions, x), np.array(wanted, float), 2e-14)
    edges = np.array([0, -0.0, -2, math.inf, -math.inf, math.nan], np.float32)
    np.testing.assert_array_equal(wholly_native(functions, edges), run(plan_for(traced(functions, edges)), [edges]))


@pytest.mark.parametrize("shape, axis", [((6,), None), ((3, 2500), 1), ((1300, 4, 3), (0, 2))])
def test_a_product_does_not_overflow_on_the_way(shape, axis):
    half = rng.integers(0, 900, shape)
    along = 0 if axis is None else np.ravel(axis)[0]
    powers = np.split(half, 2, along)[0]
    plain = rng.choice([-1, 1], shape) * np.exp(rng.normal(size=shape) / 9)
    x = np.ldexp(plain, np.concatenate([powers, -powers], along))
    (found,) = wholly_native(lambda x: op("Prod", x, axis=axis), x)
    np.testing.assert_allclose(found, plain.prod(axis), 1e-13)


def test_the_slopes_of_a_product_with_a_zero():
    x = np.array([1e200, 1e200, 3, 0, 1e-150, 1e-250, -2, 1, 1, 5])
    value, slopes = wholly_native(with_gradients(lambda x: op("Prod", x)), x)
    np.testing.assert_allclose([value, *slopes], [0, *(-30 * (x == 0))], 1e-14)


@pytest.mark.parametrize("shape, axis, dtype", [((5000,), 0, "f4"), ((3, 70, 37), 1, "f8"), ((4, 20), 1, "i4")])
def test_long_running_sums_are_those_of_the_kernel(shape, axis, dtype):
    def sums(x):
        return [op("Cumsum", x, axis=axis, exclusive=exclusive, reverse=reverse) for exclusive, reverse in FLAGS]

    x = (rng.normal(size=shape) * 9).astype(dtype)
    np.testing.assert_array_equal(wholly_native(sums, x), run(plan_for(traced(sums, x)), [x]), strict=True)


@pytest.mark.parametrize("key", [[0, 0, 0], [-5, 2**62, 77]])
def test_draws_are_those_of_numpy_bit_for_bit(key):
    key = np.array(key)
    cases = list(itertools.product(["RandomUniform", "RandomNormal"], ["float32", "float64"], [1, 20_001]))
    found = wholly_native(lambda key: [op(name, key, shape=[n], dtype=dtype) for name, dtype, n in cases], key)
    for draws, (name, dtype, count) in zip(found, cases, strict=True):
        generator = np.random.Generator(np.random.Philox(key=key[:2].view(np.uint64), counter=int(key[2]) << 192))
        wanted = (generator.random if name == "RandomUniform" else generator.standard_normal)(count, dtype)
        np.testing.assert_array_equal(draws, wanted, strict=True)


@pytest.mark.parametrize("size", [40, 100, 300])
@pytest.mark.parametrize("side", ["left", "right", "shifted"])
def test_a_product_with_an_identity_is_left_out_but_spreads_nan_as_it_would(size, side):
    x = np.random.default_rng(0).normal(size=(size, 50))
    x[3, 4], x[5, 6], x[7, 6], x[8, 9] = np.inf, np.inf, -np.inf, np.nan
    offset = int(side == "shifted")

    def product(x):
        positions = x._op("Range", (), {"limit": size, "dtype": "int64"})
        units = (positions.reshape(size, 1) + offset == positions).astype(x.dtype)
        return op("MatMul", x, units, transpose_a=True) if side == "right" else units @ x

    plan = native(traced(product, x))
    with np.errstate(all="ignore"):
        wanted = (np.eye(size, k=offset)[:, :, None] * x).sum(axis=1)
    np.testing.assert_array_equal(run(plan, [x])[0], wanted.T if side == "right" else wanted)
    kernels = [type(getattr(step, "kernel", None)).__name__ for step in plan.program.instructions]
    assert side == "shifted" or (plan.program.wholly_native and "MatrixProduct" not in kernels)


@pytest.mark.parametrize("piece", range(3))
def test_a_check_of_a_stack_sees_each_of_its_pieces(piece):
    rows = list(np.ones((3, 100)))
    plan = native(traced(lambda *xs: op("CheckNumerics", op("Pack", *(x * 2 for x in xs), axis=1)), *rows))
    np.testing.assert_array_equal(run(plan, rows)[0], np.full((100, 3), 2))
    rows[piece][99] = np.inf
    with pytest.raises(InvalidArgumentError):
        run(plan, rows)


@pytest.mark.parametrize(("lower", "adjoint"), FLAGS)
def test_a_triangular_solve_is_shared_by_its_right_hand_sides(lower, adjoint):
    a, sides = rng.normal(size=(60, 60)) + 20 * np.eye(60), rng.normal(size=(60, 203))
    plan = native(traced(lambda a, b: op("MatrixTriangularSolve", a, b, lower=lower, adjoint=adjoint), a, sides))
    assert plan.program.instructions[0].kernel.chunks > 1
    wanted = linalg.solve_triangular(a, sides, lower=lower, trans=int(adjoint))
    np.testing.assert_allclose(run(plan, [a, sides])[0], wanted, atol=1e-14)
    a[59, 59] = 0
    with pytest.raises(InvalidArgumentError, match="singular"):
        run(plan, [a, sides])
