"""Every op on complex operands: it refuses them, or its values, both modes of derivative and its batches are right."""

import numpy as np
import pytest
from op_table import COMPLEX_ONLY, TABLE, Row, S
from scipy import linalg

import tapewire.gradients.rules  # noqa: F401
from tapewire.executor.compiler.routines import plan_for
from tapewire.executor.ir.graph_ops import graph_of
from tapewire.executor.ops.binding import bind
from tapewire.executor.ops.complex_operands import takes_complex
from tapewire.executor.ops.connectivity import Entry
from tapewire.executor.ops.record import OPS, Role
from tapewire.executor.ops.spec import spec_of
from tapewire.executor.runtime.kernels import run_kernel
from tapewire.gradients.masks.step import GradientRequest, Mode, TangentRequest
from tapewire.gradients.registry import flags
from tapewire.gradients.transforms.batching.batcher import batched_graph
from tapewire.gradients.transforms.graphs import gradient_graph
from tapewire.gradients.transforms.holomorphy import is_holomorphic
from tapewire.gradients.transforms.tangents import tangent_graph
from tapewire.wire.errors import InvalidArgumentError


def adjoint_if(x, flag=True):
    return x.mT.conj() if flag else x


def dft(x, sign, norm="backward", n=None):
    """By its definition."""
    n = n or x.shape[-1]
    x = np.concatenate([x, np.zeros((*x.shape[:-1], n))], -1)[..., :n]
    power = {"backward": sign > 0, "ortho": 0.5, "forward": sign < 0}[norm]
    return x @ np.exp(sign * 2j * np.pi * np.outer(range(n), range(n)) / n) / n**power


def half_dft(x, fft_length=None, norm="backward"):
    whole = dft(x, -1, norm, fft_length)
    return whole[..., : whole.shape[-1] // 2 + 1]


def from_half(x, fft_length=None, norm="backward"):
    n = fft_length or 2 * x.shape[-1] - 2
    half = np.concatenate([x, np.zeros((*x.shape[:-1], n))], -1)[..., : n // 2 + 1]
    return dft(np.concatenate([half, half[..., (n - 1) // 2 : 0 : -1].conj()], -1), 1, norm).real


def turned(vectors, *others):
    """With the largest element of each of `vectors` positive."""
    largest = np.take_along_axis(vectors, abs(vectors).argmax(-2)[..., None, :], -2) if vectors.size else 1
    return [x * abs(largest) / largest for x in (*others, vectors)]


def eigh(x):
    values, vectors = np.linalg.eigh(x)
    return [values, *turned(vectors)]


def eig(x):
    values, vectors = np.linalg.eig(x)
    return [values, *turned(vectors)]


def svd(x):
    left, values, right = np.linalg.svd(x, full_matrices=False)
    return [values, *turned(adjoint_if(right), left)]


def triangular_solve(a, b, lower=True, adjoint=False):
    return np.linalg.solve(adjoint_if(np.tril(a) if lower else np.triu(a), adjoint), b)


PARTS = [S((2, 3)), S(()), S((0,))]
WHOLE = [S((2, 5)), S((4,), norm="ortho"), S((1,), norm="forward"), S((0, 3))]
HALF = [S((2, 5)), S((4,), norm="ortho"), *(S((4,), fft_length=n, norm="forward") for n in (1, 2, 3, 6, 7, 10))]
OWN_ROWS = {
    "Complex": (lambda x, y: x + 1j * y, [S((2, 1), (3,)), S((), ())]),
    "Real": (lambda x: (x + x.conj()).real / 2, PARTS),
    "Imag": (lambda x: (x / 1j).real, PARTS),
    "Conj": (lambda x: x.real - 1j * x.imag, PARTS),
    "Angle": (lambda x: np.log(x).imag, PARTS),
    "ComplexAbs": (lambda x: np.hypot(x.real, x.imag), PARTS),
    "FFT": (lambda x, **attrs: dft(x, -1, **attrs), WHOLE),
    "IFFT": (lambda x, **attrs: dft(x, 1, **attrs), WHOLE),
    "RFFT": (half_dft, HALF),
    "IRFFT": (from_half, HALF),
    "Eig": (eig, [S((2, 2)), S((2, 3, 3)), S((0, 0))]),
}
ROWS = TABLE | {name: Row(reference, samples, [], [], None) for name, (reference, samples) in OWN_ROWS.items()}
ROWS["Cast"] = Row(lambda x, dtype: x.astype(dtype), [S((3,), dtype="complex128"), S((), dtype="bool")], [], [], None)
# Where the table's reference is one for real numbers.
REFERENCES = {
    "Sign": lambda x: x / abs(x),
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "BatchMatMulV2": lambda x, y, adj_x=False, adj_y=False: adjoint_if(x, adj_x) @ adjoint_if(y, adj_y),
    "Cholesky": np.linalg.cholesky,
    "MatrixInverse": lambda x, adjoint=False: np.linalg.inv(adjoint_if(x, adjoint)),
    "MatrixSolve": lambda a, b, adjoint=False: np.linalg.solve(adjoint_if(a, adjoint), b),
    "MatrixTriangularSolve": triangular_solve,
    "LogMatrixDeterminant": lambda x: [np.linalg.det(x) / abs(np.linalg.det(x)), np.log(abs(np.linalg.det(x)))],
    "MatrixDeterminant": lambda x: np.linalg.eigvals(x).prod(-1),
    "MatrixPseudoInverse": np.linalg.pinv,
    "MatrixExponential": lambda x: linalg.expm(x) if x.size else x,
    "SelfAdjointEigV2": eigh,
    "Svd": svd,
    "Qr": lambda x: list(np.linalg.qr(x)),
}
OF_REALS = ["Complex", "RFFT"]
TAKING = [name for name in ROWS if takes_complex(OPS[name])] + OF_REALS
PURE = [name for name in TAKING if not OPS[name].updates]


def like(x, rng, size=1.0):
    found = rng.normal(size=x.shape) + (1j * rng.normal(size=x.shape) if x.dtype.kind == "c" else 0)
    return np.asarray(found * size)


def hermitian(x):
    return (x + adjoint_if(x)) / 2


def operands(name, sample, dtype="complex128"):
    """The sample's floats, with imaginary parts."""
    row, rng = ROWS[name], np.random.default_rng(0)
    arrays = sample.arrays(row, float)
    if name in OF_REALS:
        return [x.astype(np.finfo(dtype).dtype) for x in arrays]
    for i, (x, (_, role)) in enumerate(zip(arrays, OPS[name].roles(len(arrays)), strict=True)):
        if x.dtype.kind == "f" and role is not Role.INDEX:
            z = x + 1j * like(x, rng, 0.3 / max(x.size / 30, 1))
            arrays[i] = np.asarray(hermitian(z) if row.symmetric else z, dtype)
    return arrays


def run(graph, arrays):
    with np.errstate(all="ignore"):
        return [np.asarray(x) for x in plan_for(graph).call([np.asarray(x) for x in arrays])]


def test_each_complex_op_has_a_row():
    assert set(OWN_ROWS) == set(COMPLEX_ONLY)


@pytest.mark.parametrize("name", [name for name in ROWS if not takes_complex(OPS[name])])
def test_the_others_refuse_by_name(name):
    sample = ROWS[name].samples[0]
    specs = [spec_of(x).with_dtype(np.dtype(complex)) for x in sample.arrays(ROWS[name], float)]
    with pytest.raises(InvalidArgumentError, match=f"{name}: .* must be real"):
        bind(name, specs, sample.attrs if specs else sample.attrs | {"dtype": "complex64"})


def test_no_cast_or_index_drops_an_imaginary_part():
    z = spec_of(np.ones(2, complex))
    with pytest.raises(InvalidArgumentError, match=r"Cast: .* drop the imaginary part"):
        bind("Cast", [z], {"dtype": "float64"})
    with pytest.raises(InvalidArgumentError, match="GatherV2: input 'indices' must be real"):
        bind("GatherV2", [z, z], {})


@pytest.mark.parametrize("name", TAKING)
def test_values(name):
    row = ROWS[name]
    cases = [(sample, dtype) for sample in row.samples for dtype in ("complex128", "complex64")]
    for sample, dtype in cases + [(sample, "complex64") for sample in row.large[: name in ("Sum", "Cumsum", "AddN")]]:
        arrays = operands(name, sample, dtype)
        bound = bind(name, [spec_of(x) for x in arrays], sample.attrs).bound
        wide = [x.astype(np.promote_types(x.dtype, float)) if x.dtype.kind in "fc" else x for x in arrays]
        with np.errstate(all="ignore"):
            expected = REFERENCES.get(name, row.reference)(*wide, **sample.attrs)
            found = run_kernel(bound, [x[()] for x in arrays], [None] * len(bound.outputs))
        assert [spec_of(np.asarray(x)) for x in found] == list(bound.outputs), sample.attrs
        tolerance = 1e-11 if dtype == "complex128" else 2e-5
        for a, b in zip(found, expected if isinstance(expected, list) else [expected], strict=True):
            assert (a.dtype.kind == "c") == np.iscomplexobj(b) or not a.size, sample.attrs
            np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=f"{dtype} {sample.attrs}")


def orders(name):
    """Each sample's graph, then its gradient's; and for the first sample, that one's gradient."""
    rng = np.random.default_rng(1)
    for sample in ROWS[name].samples:
        arrays = operands(name, sample)
        bound = bind(name, [spec_of(x) for x in arrays], sample.attrs).bound
        graph, needs = graph_of(bound), flags(bound.differentiable_inputs, len(arrays))
        if any(x.large or not x.size for x in bound.inputs + bound.outputs):
            continue
        for order in range(3 if sample is ROWS[name].samples[0] else 2):
            if order and any(needs) and any(floats := [x.is_float for x in graph.output_specs]):
                seeds = [like(x, rng) for x in graph.output_specs if x.is_float]
                graph = gradient_graph(graph, GradientRequest.plain(floats, needs)).graph
                arrays, needs = arrays + seeds, needs + [True] * len(seeds)
            elif order:
                break
            yield graph, arrays, needs


@pytest.mark.parametrize("name", [name for name in PURE if OPS[name].differentiable and name not in OF_REALS])
def test_what_counts_as_holomorphic_obeys_cauchy_and_riemann(name):
    for sample in ROWS[name].samples[:4]:
        arrays = operands(name, sample)
        bound = bind(name, [spec_of(x) for x in arrays], sample.attrs).bound
        entry = Entry(bound, 0, range(len(arrays)), range(100, 100 + len(bound.outputs)))
        for i in (i for i, x in enumerate(bound.inputs[:2]) if x.is_complex and not x.large):
            step = like(arrays[i], np.random.default_rng(0), 1e-7)
            moved = ([*arrays[:i], arrays[i] + h * step, *arrays[i + 1 :]] for h in (0, 1, 1j))
            for key, here, along, across in zip(entry.outputs, *(run(graph_of(bound), x) for x in moved), strict=True):
                if here.dtype.kind in "fc" and np.isfinite(here).all() and is_holomorphic([entry], key, i):
                    np.testing.assert_allclose(across - here, 1j * (along - here), atol=1e-10)


@pytest.mark.parametrize(
    "name",
    [
        name if name in (*COMPLEX_ONLY, "Mul", "Pow", "MatrixSolve") else pytest.param(name, marks=pytest.mark.slow)
        for name in PURE
        if OPS[name].differentiable or name == "Sign"
    ],
)
def test_both_modes_agree_with_differences_in_both_parts(name):
    rng = np.random.default_rng(2)
    for graph, arrays, needs in orders(name):
        if not any(needs):
            continue
        ts = {i: like(arrays[i], rng) for i in np.flatnonzero(needs)}
        if ROWS[name].symmetric:
            ts[0] = hermitian(ts[0])
        above, below = (
            run(graph, [x + h * ts[i] if i in ts else x for i, x in enumerate(arrays)]) for h in (1e-6, -1e-6)
        )
        floats = [x.is_float for x in graph.output_specs]
        differences = {k: (above[k] - below[k]) / 2e-6 for k in np.flatnonzero(floats)}
        forward = tangent_graph(graph, TangentRequest(tuple(needs), (False,) * len(needs), tuple(needs), Mode.MASKED))
        tangents = dict(zip(np.flatnonzero(forward.present), run(forward.graph, [*arrays, *ts.values()]), strict=True))
        for k, difference in differences.items():
            np.testing.assert_allclose(tangents.get(k, 0), difference, 1e-5, 1e-6 * abs(difference).max(initial=1))
        weights = {k: like(above[k], rng) for k in differences}
        reverse = gradient_graph(graph, GradientRequest.plain(floats, needs))
        gradients = zip(np.flatnonzero(reverse.present), run(reverse.graph, [*arrays, *weights.values()]), strict=True)
        expected = sum(np.vdot(weight, tangents[k]).real for k, weight in weights.items() if k in tangents)
        assert sum(np.vdot(g, ts[i]).real for i, g in gradients) == pytest.approx(expected, rel=1e-9, abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*COMPLEX_ONLY, "Sign", "MatMul", "BatchMatMulV2", "MatrixSolve", "Svd"])
def test_a_batch_agrees_with_its_slices(name):
    for graph, arrays, _ in orders(name):
        for batched in {(True,) * len(arrays), *(tuple(i == j for j in range(len(arrays))) for i in range(2))}:
            given = [np.stack([x, 0.9 * x]) if here else x for x, here in zip(arrays, batched, strict=True)]
            each = [run(graph, [x[k] if here else x for x, here in zip(given, batched, strict=True)]) for k in range(2)]
            batch = batched_graph(graph, batched, 2, (True,) * len(graph.outputs)).graph
            for found, expected in zip(run(batch, given), map(np.stack, zip(*each, strict=True)), strict=True):
                np.testing.assert_allclose(found, expected, 1e-10, 1e-12, strict=True)


@pytest.mark.parametrize("side", [0.0, -0.0])
@pytest.mark.parametrize("name", ["Sqrt", "Log", "Asin", "Acos", "Acosh", "Atanh", "Asinh", "Atan"])
def test_on_a_branch_cut_the_slope_is_that_of_the_side_that_the_value_takes(name, side):
    along = 1j if name in ("Asinh", "Atan") else 1

    def on_cut(*places):
        return np.array([complex(side, x) if along == 1j else complex(x, side) for x in places])

    z, graph = on_cut(-2, 2), graph_of(bind(name, [spec_of(on_cut(0, 0))], {}).bound)
    (above,), (below,) = (run(graph, [on_cut(-2 + h, 2 + h)]) for h in (1e-6, -1e-6))
    (gradient,) = run(gradient_graph(graph, GradientRequest.plain([True], [True])).graph, [z, np.ones(2, complex)])
    np.testing.assert_allclose(gradient.conj() * along, (above - below) / 2e-6, 1e-7)


def test_tails_and_small_numbers():
    def value_and_slope(name, z):
        graph = graph_of(bind(name, [spec_of(np.array(z))], {}).bound)
        reverse = gradient_graph(graph, GradientRequest.plain([True], [True])).graph
        return run(graph, [z])[0].item(), run(reverse, [z, 1 + 0j])[0].conj().item()

    assert value_and_slope("Tanh", 900 + 900j) == (1, 0)
    assert value_and_slope("Tan", 1 + 30j)[1] == pytest.approx(np.cos(1 + 30j) ** -2, rel=1e-12, abs=0)
    for name in ("Log1p", "Expm1"):
        assert value_and_slope(name, 1e-20 + 1e-20j)[0] == pytest.approx(1e-20 + 1e-20j, rel=1e-12, abs=0)
    with pytest.raises(InvalidArgumentError, match="Infinity"):
        bind("CheckNumerics", [spec_of(np.ones(3, complex))], {}).bound.kernel(np.array([0, complex(1, np.inf), 2]))
