"""What a kernel allocates stays within what its op declares, and tiles change no result."""

import tracemalloc

import numpy as np
import pytest
from scipy import special

from tapewire.executor.ops.binding import bind
from tapewire.executor.ops.record import OPS, OpDef, Role
from tapewire.executor.ops.spec import spec_of
from tapewire.executor.runtime.kernels import aliases_input, run_kernel
from tapewire.gradients import rules  # noqa: F401

TILES_BYTES = 10 << 20
WIDE, ROW, NARROW, SQUARE = (1000, 2000), (1, 2_000_000), (1_000_000, 2), (2000, 24, 24)
IMAGES, POOLED, WINDOW = (2, 300, 300, 8), (2, 150, 150, 8), {"ksize": 2, "strides": 2}
REDUCTIONS = ["Sum", "Mean", "Prod", "Max", "Min", "All", "Any", "LogSumExp", "ArgMax", "ArgMin", "Cumsum"]
FACTORISATIONS = ["Cholesky", "MatrixInverse", "_LogDeterminantSlope", "LogMatrixDeterminant"]
REDUCTIONS += ["EuclideanNorm", "ArgSort"]
FACTORISATIONS += ["MatrixDeterminant", "MatrixExponential", "MatrixPseudoInverse", "_Cofactors"]
FACTORISATIONS += ["Qr", "Eig", "SelfAdjointEigV2", "Svd"]

# (op, the inputs' shapes, attributes)
CALLS = [
    *((name, [shape], {"axis": axis}) for name in REDUCTIONS for shape, axis in [(WIDE, 0), (NARROW, 1)]),
    *((name, [shape], {}) for name in ["Softmax", "LogSoftmax"] for shape in [WIDE, ROW]),
    *((name, [WIDE], {}) for name in ["ZerosLike", "OnesLike", "Shape", "Size", "Rank", "_Done", "BiasAddGrad"]),
    *((name, [WIDE, WIDE], {}) for name in ["_Balance", "_Recenter", "Assign", "ConcatV2", "Pack", "AddN", "Xlogy"]),
    *((name, [SQUARE], {}) for name in FACTORISATIONS),
    *((name, [SQUARE, SQUARE], {}) for name in ["MatrixSolve", "MatrixTriangularSolve", "BatchMatMulV2"]),
    *((name, [(3,)], {"shape": WIDE, "dtype": "same"}) for name in ["RandomUniform", "RandomNormal"]),
    *((name, [IMAGES], WINDOW) for name in ["MaxPool", "AvgPool"]),
    *(("SoftmaxCrossEntropyWithLogits", [shape, shape], {}) for shape in [WIDE, ROW]),
    *(("SparseSoftmaxCrossEntropyWithLogits", [shape, shape[:1]], {}) for shape in [ROW, NARROW]),
    *((name, [WIDE], {}) for name in ["FFT", "IFFT", "RFFT", "IRFFT"]),
    ("_ComplexBatchMatMul", [SQUARE, SQUARE], {"adj_x": True, "adj_y": True}),
    ("AddN", [WIDE] * 3, {}),
    ("BiasAdd", [WIDE, WIDE[1:]], {}),
    ("_Exponents", [WIDE], {}),
    ("_Triangle", [SQUARE], {"lower": True}),
    ("ApplyMomentum", [WIDE, WIDE, (), WIDE, ()], {}),
    ("ApplyAdam", [WIDE] * 3 + [()] * 6 + [WIDE], {}),
    ("ApplyAdamW", [WIDE] * 3 + [()] * 7 + [WIDE], {}),
    *((f"ResourceScatter{x}", [(5,), (500_000,), (500_000,)], {"drop": True}) for x in ["Add", "Update"]),
    ("_TouchedRows", [(1000,), WIDE, (5, 2000), (5, 2000)], {}),
    ("Fill", [()], {"shape": WIDE}),
    ("Range", [], {"limit": 2_000_000}),
    ("Reshape", [WIDE], {"shape": [-1]}),
    ("Split", [WIDE], {"num_split": 2}),
    ("Unpack", [NARROW], {"axis": 1}),
    ("Pad", [WIDE], {"paddings": [[1, 1], [1, 1]]}),
    ("Tile", [(500, 1000)], {"multiples": [2, 2]}),
    ("MatMul", [WIDE, (2000, 3)], {}),
    ("MatMul", [ROW, (2_000_000, 1)], {}),
    ("Einsum", [WIDE, WIDE], {"equation": "ij,ij->ji"}),
    ("Einsum", [(100, 100, 200), (100, 3)], {"equation": "ijk,jl->lki"}),
    ("GatherV2", [WIDE, (1000,)], {}),
    ("GatherV2", [(10,), (500_000,)], {}),
    ("OneHot", [(500_000,)], {"depth": 3}),
    ("UnsortedSegmentSum", [WIDE, (1000,)], {"num_segments": 5}),
    ("ScatterAdd", [(5,), (500_000,), (500_000,)], {"axis": 0}),
    ("ScatterUpdate", [(5,), (500_000,), (500_000,)], {"axis": 0}),
    ("_CofactorsSlope", [SQUARE, SQUARE], {}),
    ("_AssignAddRows", [(5, 2000), (1000,), WIDE], {}),
    ("_SliceAdd", [WIDE, WIDE], {"begin": [0], "end": [1000], "strides": [1]}),
    ("Conv2D", [IMAGES, (3, 3, 8, 8)], {}),
    ("Conv2DTranspose", [POOLED, (2, 2, 8, 8)], {"shape": IMAGES, "strides": 2}),
    ("_Conv2DFilter", [IMAGES, POOLED], {"shape": (2, 2, 8, 8), "strides": 2}),
    ("MaxPool", [IMAGES], {"ksize": 300, "strides": 300}),
    ("_MaxPoolScatter", [POOLED, IMAGES, POOLED], WINDOW),
    ("_MaxPoolGather", [IMAGES, IMAGES, POOLED], WINDOW),
    ("_AvgPoolSpread", [POOLED], WINDOW | {"shape": IMAGES}),
]
NOISE = np.random.default_rng(0).random(4_000_000)


def run(name, arrays, **attrs):
    """The results, and the most that was allocated on the way beyond what the op declares."""
    bound = bind(name, list(map(spec_of, arrays)), attrs).bound
    owned = [y.large and not aliases_input(bound, k, False) for k, y in enumerate(bound.outputs)]
    outs = [np.empty(y.shape, y.dtype) if own else None for y, own in zip(bound.outputs, owned, strict=True)]
    assert bound.kernel
    tracemalloc.start()
    try:
        with np.errstate(all="ignore"):
            return run_kernel(bound, arrays, outs), tracemalloc.get_traced_memory()[1] - bound.temporaries
    finally:
        tracemalloc.stop()


def operand(name, role, shape, dtype):
    """It is no contiguous array, as kernels copy those least."""
    if name.startswith("Random"):
        return np.zeros(shape, np.int64)
    x = NOISE[: 2 * np.prod(shape, dtype=int)].reshape(*shape, 2)
    if shape == SQUARE:
        x = x + 30 * np.eye(shape[-1])[..., None]
    return (x < 2 if name in ("All", "Any") else (x * 2).astype("i4") if role is Role.INDEX else x.astype(dtype))[
        ..., 0
    ]


@pytest.mark.parametrize(("name", "shapes", "attrs"), CALLS, ids=[call[0] for call in CALLS])
def test_a_kernel_allocates_no_more_than_it_declares(name, shapes, attrs):
    dtypes = ["float16", "float64", *["float32"] * (name in ("Sum", "Cumsum", "MatMul"))]
    for dtype in ["complex128"] if name == "_ComplexBatchMatMul" else dtypes:
        roles = OPS[name].roles(len(shapes))
        arrays = [operand(name, role, shape, dtype) for (_, role), shape in zip(roles, shapes, strict=True)]
        given = {key: dtype if value == "same" else value for key, value in attrs.items()}
        assert run(name, arrays, **given)[1] <= TILES_BYTES, dtype


def test_every_op_that_declares_less_than_the_default_is_measured():
    in_tiles = OPS["Xlogy"].split
    declaring = {op.name for op in OPS.values() if op.temporaries is not OpDef.temporaries and op.split is not in_tiles}
    assert declaring <= {name for name, _, _ in CALLS}


SHAPES = [(300_000,), (3, 150_000), (150_000, 3), (70, 60, 50)]


@pytest.mark.parametrize("shape", SHAPES)
def test_tiled_reductions_agree_with_scipy(shape):
    x = (20 * NOISE[: np.prod(shape)].reshape(shape) - 10).astype(np.float32)
    x.flat[[5, -5]], wide = 11, x.astype(float)
    wide.flat[[5, -5]] = 11
    for axis in range(len(shape)):
        drift = 1e-4 if shape[axis] <= 128 else 1e-9  # so short a sum is taken in float32
        np.testing.assert_allclose(run("LogSumExp", [x], axis=axis)[0][0], special.logsumexp(wide, axis), 1e-6, 1e-6)
        np.testing.assert_allclose(run("Cumsum", [x], axis=axis)[0][0], wide.cumsum(axis), 1e-6, drift)
        behind = np.flip(np.flip(wide, axis).cumsum(axis), axis) - wide
        np.testing.assert_allclose(
            run("Cumsum", [x], axis=axis, exclusive=True, reverse=True)[0][0], behind, 1e-6, drift
        )
        np.testing.assert_allclose(run("Mean", [wide * 1e307], axis=axis)[0][0], wide.mean(axis) * 1e307, 1e-12, 1e293)
    np.testing.assert_allclose(run("LogSumExp", [wide])[0][0], special.logsumexp(wide), 1e-14)
    np.testing.assert_allclose(run("Softmax", [wide])[0][0], special.softmax(wide, -1), 1e-12)
    labels = np.arange(x.size // shape[-1]).reshape(shape[:-1]) % 3
    (losses, slopes), _ = run("SparseSoftmaxCrossEntropyWithLogits", [wide, labels])
    chosen = labels[..., None] == np.arange(shape[-1])
    np.testing.assert_allclose(losses, -special.log_softmax(wide, -1)[chosen].reshape(labels.shape), 1e-12, 1e-15)
    np.testing.assert_allclose(slopes, special.softmax(wide, -1) - chosen, 1e-12, 1e-15)


@pytest.mark.parametrize("special_value", [np.inf, -np.inf, np.nan])
def test_a_tiled_log_sum_exp_treats_extremes_as_a_small_one_does(special_value):
    x = np.zeros((3, 100_000))
    x[0], x[1, -1] = special_value, special_value
    expected = [run("LogSumExp", [row])[0][0] for row in x]
    np.testing.assert_allclose(run("LogSumExp", [x], axis=1)[0][0], expected, 1e-15)


@pytest.mark.parametrize(
    ("left", "right"),
    [((1500, 900), (900, 3)), ((3, 900), (900, 1500)), ((2, 700_000), (700_000, 2)), ((9, 1, 300, 400), (2, 400, 5))],
)
def test_a_product_of_large_views_agrees_with_one_of_copies(left, right):
    a, b = (operand("", Role.OPERAND, shape, "float64") for shape in (left, right))
    np.testing.assert_allclose(run("BatchMatMulV2", [a, b])[0][0], a.copy() @ b.copy(), 1e-12)


def test_a_tiled_optimiser_step_is_the_same_as_row_by_row():
    state = [operand("", Role.OPERAND, (5, 60_000), "float32") + k for k in range(3)]
    scalars = list(np.float32([0.9, 0.99, 0.1, 0.9, 0.99, 1e-7]))
    whole, _ = run("ApplyAdam", [*state, *scalars, state[0][0]])
    rows = [run("ApplyAdam", [*(x[i] for x in state), *scalars, state[0][0]])[0] for i in range(5)]
    np.testing.assert_array_equal(whole, np.swapaxes(rows, 0, 1))
