"""What the table's rows cannot say: drift, memory, failures by value, conventions and random draws."""

import tracemalloc

import numpy as np
import pytest
from op_driver import applied, literal, stored
from op_table import TABLE
from scipy import linalg, stats
from support import do, op, problem

from tapewire.executor.ops.binding import bind
from tapewire.executor.ops.record import OPS
from tapewire.executor.ops.spec import spec_of
from tapewire.executor.runtime.kernels import run_kernel

COUNT = 1_000_003


def tenths(*shape):
    return np.full(shape, 0.1, np.float32)


def run_directly(name, *arrays, **attrs):
    return run_kernel(
        bind(name, [spec_of(x) for x in arrays], attrs).bound, arrays, [None, None][: 1 + OPS[name].multiple]
    )[0]


def gradients(driver, name, arrays, seed, **attrs):
    xs = [f"x{i}" for i in range(len(arrays))]
    found = [f"d{x}" for x in xs]
    commands = [*stored(xs, arrays), do("tape", id="t", watch=xs), applied(name, xs, ["y"], attrs)]
    gradient = do("gradient", tape="t", targets=["y"], sources=xs, output_gradients=[literal(seed)], outputs=found)
    return driver.results([*commands, gradient], found)


DRIFTING = {
    "Sum down": lambda: run_directly("Sum", tenths(COUNT, 2), axis=0) / COUNT,
    "Sum of all": lambda: run_directly("Sum", tenths(COUNT)) / COUNT,
    "Sum in the middle": lambda: run_directly("Sum", tenths(2, COUNT, 2), axis=1) / COUNT,
    "Sum of a view": lambda: run_directly("Sum", np.broadcast_to(tenths(2), (COUNT, 2)), axis=0) / COUNT,
    "Mean": lambda: run_directly("Mean", tenths(COUNT, 2), axis=0),
    "Cumsum": lambda: run_directly("Cumsum", tenths(COUNT))[-1] / COUNT,
    "BiasAddGrad": lambda: run_directly("BiasAddGrad", tenths(COUNT, 2)) / COUNT,
    "AddN": lambda: run_directly("AddN", *[tenths(2)] * 5000) / 5000,
    "Einsum": lambda: run_directly("Einsum", tenths(COUNT, 2), equation="ij->j") / COUNT,
    "Einsum of two": lambda: run_directly("Einsum", tenths(COUNT), tenths(COUNT) * 10, equation="i,i") / COUNT,
    "MatMul to a column": lambda: run_directly("MatMul", tenths(COUNT, 2).T, tenths(COUNT, 1) * 10) / COUNT,
    "MatMul of vectors": lambda: run_directly("MatMul", tenths(1, COUNT), tenths(COUNT, 1) * 10) / COUNT,
    "MatMul": lambda: run_directly("MatMul", tenths(2, COUNT), tenths(COUNT, 2) * 10) / COUNT,
    "a small MatMul": lambda: run_directly("MatMul", tenths(2, 200_000), tenths(200_000, 2) * 10) / 200_000,
    "segments": lambda: run_directly("UnsortedSegmentSum", tenths(COUNT, 2), np.zeros(COUNT), num_segments=1) / COUNT,
    "scatter": lambda: run_directly("ScatterAdd", tenths(1) * 0, np.zeros(COUNT), tenths(COUNT), axis=0) / COUNT,
    "AvgPool": lambda: run_directly("AvgPool", tenths(1, 1000, 1000, 2), ksize=1000, strides=1),
    "LogSumExp": lambda: (
        run_directly("LogSumExp", -tenths(COUNT, 2) * (np.arange(COUNT) > 0)[:, None], axis=0)
        * (0.1 / np.log1p((COUNT - 1) * np.exp(-0.1)))
    ),
    "filter gradient": lambda: (
        run_directly("_Conv2DFilter", tenths(100, 100, 100, 1), tenths(100, 100, 100, 1) * 10, shape=[1, 1, 1, 1]) / 1e6
    ),
}


@pytest.mark.parametrize("case", DRIFTING)
def test_float32_sums_do_not_drift(case):
    np.testing.assert_allclose(DRIFTING[case](), 0.1, rtol=1e-5)


def test_float16_sums_pass_its_own_limits():
    ones = np.ones((5000, 2), np.float16)
    assert run_directly("Sum", ones, axis=0).tolist() == [5000, 5000]
    assert run_directly("Mean", ones * 100).item() == 100
    assert run_directly("Cumsum", ones)[-1].tolist() == [5000, 5000]


@pytest.mark.parametrize("name", TABLE)
def test_extreme_values_raise_no_warning(driver, name):
    """The service turns a warning into a failure, of a kind that no input may cause."""
    row, record = TABLE[name], OPS[name]
    extremes = np.array([0, -1, np.inf, 1e308, -np.inf, 5e-324, np.nan, -1e308])
    if row.gives(extremes.dtype) is None:
        extremes = extremes > 0
    for sample in (row.samples[0], row.large[0]):
        arrays = [np.resize(extremes, x.shape) if x.dtype == float else x for x in sample.arrays(row, extremes.dtype)]
        xs = [f"x{sample in row.large}{i}" for i in range(len(arrays))]
        commands = [*stored(xs, arrays, record.updates), applied(name, xs, None, sample.attrs), do("sync")]
        reply = driver.post("/batch", commands=commands)
        if not reply.is_success:
            assert record.may_fail
            problem(reply, "INVALID_ARGUMENT", name)


def test_many_lookups_share_one_dense_gradient(driver):
    rows, width, lookups = 50_000, 32, 60
    driver.run(op("Fill", [1.0], "table", shape=[rows, width]), do("tape", id="t", watch=["table"]))
    driver.run(*(op("GatherV2", ["table", [i, 7, 7]], f"row{i}") for i in range(lookups)))
    before = driver.stats()
    targets = [f"row{i}" for i in range(lookups)]
    driver.run(do("gradient", tape="t", targets=targets, sources=["table"], outputs=["g"]))
    after = driver.stats()
    assert sum(after[key] - before[key] for key in ("allocations", "pool_hits")) <= 2
    assert after["bytes_peak"] <= 3.5 * rows * width * 8
    (sums,) = driver.results([op("Sum", ["g"], "sums", axis=1)], ["sums"])
    np.testing.assert_array_equal(sums, width * np.bincount([*range(lookups), *[7] * 2 * lookups], minlength=rows))


@pytest.mark.parametrize("shape", [(1, 200, 200, 8), (625, 8, 8, 8), (1, 1, 40_000, 8)])
def test_windows_take_bounded_scratch(shape):
    x, filters, same = tenths(*shape), tenths(5, 5, 8, 8), {"padding": "SAME", "strides": 1}
    for name, inputs, attrs in [
        ("Conv2D", [x, filters], same),
        ("_Conv2DFilter", [x, x], same | {"shape": filters.shape}),
        ("_MaxPoolScatter", [x, x, x], same | {"ksize": 4}),
    ]:
        tracemalloc.start()
        run_directly(name, *inputs, **attrs)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < x.nbytes + (4 << 20), name


@pytest.mark.parametrize("size", [2, 5])
def test_max_pool_gives_a_tie_to_the_first(driver, size):
    window = {"ksize": size, "strides": size}
    for value in (3, -np.inf, np.nan):
        x = np.full((1, size, size, 1), value, float)
        (found,) = gradients(driver, "MaxPool", [x], np.full((1, 1, 1, 1), np.inf), **window)
        assert found.ravel().tolist() == [np.inf] + [0] * (size * size - 1)
    (found,) = gradients(
        driver, "MaxPool", [x[:, :1, :1] * 0 - np.inf], np.ones((1, 1, 1, 1)), padding="SAME", **window
    )
    assert found.item() == 1


def test_an_indefinite_matrix_gives_nan_and_spares_its_batch(driver):
    matrices = np.array([[[4.0, 99], [2, 5]], [[1, 2], [2, 1]]])
    factors = driver.apply("Cholesky", matrices)
    np.testing.assert_array_equal(factors, [[[2, 0], [1, 2]], [[np.nan, 0], [np.nan, np.nan]]])
    (found,) = gradients(driver, "Cholesky", [matrices], np.ones((2, 2, 2)))
    np.testing.assert_array_equal(found[0], found[0].T)
    assert np.isfinite(found[0]).all()
    assert np.isnan(found[1]).all()


@pytest.mark.parametrize("size", [2, 40])
def test_a_triangular_solve_reads_one_triangle(driver, size):
    lower = np.tril(np.ones((size, size)))
    found = driver.apply("MatrixTriangularSolve", np.where(lower, 1, np.nan), np.ones((size, 1)))
    np.testing.assert_array_equal(found, np.eye(size, 1))


def test_bad_scaling_and_bad_conditioning_are_not_singularity(driver):
    scales = np.array([1e-150, 1, 1e150])
    for matrix, inverse in [
        (linalg.hilbert(3) * scales, linalg.invhilbert(3) / scales[:, None]),
        (linalg.hilbert(3) * scales[:, None], linalg.invhilbert(3) / scales),
        (linalg.hilbert(10), linalg.invhilbert(10)),
    ]:
        np.testing.assert_allclose(driver.apply("MatrixInverse", matrix), inverse, rtol=1e-3)
        np.testing.assert_allclose(driver.apply("MatrixSolve", matrix, np.eye(len(matrix))), inverse, rtol=1e-3)


def test_matrices_of_lower_rank_are_refused(driver):
    rng = np.random.default_rng(0)
    for size in (2, 3, 4, 6, 10, 30) * 5:
        matrix = literal(rng.normal(size=(size, size - 1)) @ rng.normal(size=(size - 1, size)))
        reply = driver.post("/ops", op="MatrixSolve", inputs=[matrix, literal(np.ones((size, 1)))], fetch=True)
        problem(reply, "INVALID_ARGUMENT", "MatrixSolve", "singular")


def test_a_singular_determinant_has_no_failure_and_can_be_masked(driver):
    commands = [
        *stored(["x"], [np.array([np.eye(2) * 2, np.ones((2, 2))])]),
        do("tape", id="t", watch=["x"]),
        op("LogMatrixDeterminant", ["x"], "sign log"),
        do("gradient", tape="t", targets=["log"], sources=["x"], output_gradients=[[1, 0]], outputs=["g"]),
    ]
    sign, log, found = driver.results(commands, ["sign", "log", "g"])
    assert (sign.tolist(), log.tolist()) == ([1, 0], [pytest.approx(np.log(4)), -np.inf])
    np.testing.assert_array_equal(found, [np.eye(2) / 2, np.zeros((2, 2))])


def test_einsum_of_many_operands(driver):
    letters, matrices = "abcdefghijklmnopqrstu", np.random.default_rng(0).uniform(size=(20, 3, 3))
    equation = ",".join(letters[i : i + 2] for i in range(20))
    found = driver.apply("Einsum", *matrices, equation=equation)
    np.testing.assert_allclose(found, np.linalg.multi_dot(matrices), rtol=1e-12)


def test_an_einsum_too_large_on_the_way_is_refused(driver):
    commands = [op("Fill", [1.0], "x", shape=[1000, 1000]), op("Einsum", ["x"] * 6, equation="ab,ac,ad,bc,bd,cd")]
    problem(driver.post("/batch", commands=commands), "RESOURCE_EXHAUSTED", "Einsum", "bytes")


def test_division_and_logarithm_that_excuse_zero(driver):
    x, y = np.array([0.0, 3]), np.array([0.0, 0])
    assert driver.apply("DivNoNan", x, y).tolist() == [0, 0]
    assert driver.apply("Xlogy", x, y).tolist() == [0, -np.inf]
    assert [g.tolist() for g in gradients(driver, "DivNoNan", [x, y], np.ones(2))] == [[0, 0], [0, 0]]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(("name", "law"), [("RandomUniform", "uniform"), ("RandomNormal", "norm")])
def test_random_draws(driver, name, law, dtype):
    seeded = [driver.apply(name, shape=[200, 200], dtype=dtype, seed=seed) for seed in (1, 1, 2)]
    free = [driver.apply(name, shape=[50], dtype=dtype) for _ in range(2)]
    assert (seeded[0].dtype, seeded[0].shape) == (dtype, (200, 200))
    assert np.array_equal(*seeded[:2])
    assert not np.array_equal(*seeded[1:])
    assert not np.array_equal(*free)
    assert stats.kstest(seeded[0].ravel().astype(float), law).pvalue > 1e-3
    assert law == "norm" or seeded[0].max() < 1
    assert [driver.apply(name, shape=shape, dtype=dtype).shape for shape in ([], [0, 2])] == [(), (0, 2)]
    problem(driver.post("/ops", op=name, attrs={"shape": [2], "dtype": "int32"}), "INVALID_ARGUMENT", name, "float")
