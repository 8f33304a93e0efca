"""Every function of the namespace against array-api-strict: signatures, values, dtypes, special cases and slopes."""

import inspect
import itertools
import re

import array_api_strict as strict
import numpy as np
import pytest
from scipy import special

import tapewire.client as tw
from tapewire.client.array_api.table import EXTENSIONS

rng = np.random.default_rng(0)
DATA = {
    "u": rng.normal(size=3),
    "v": rng.normal(size=5),
    "A": rng.normal(size=(3, 3)),
    "T": rng.normal(size=(5, 3)),
    "B": rng.normal(size=(2, 3, 3)),
    "Z": rng.normal(size=(3, 3)) + 1j * rng.normal(size=(3, 3)),
    "g": np.array([2, 0, 2, 1, 4]),
    "h": np.array([[7, -3, 1], [0, 5, -8]], np.int8),
    "m": np.array([True, False, True]),
}
DATA["S"] = DATA["B"] @ DATA["B"].mT + np.eye(3)
UNARY = [name for name, entry in EXTENSIONS[""].items() if entry.part == "Elementwise" and name != "clip"]
BINARY = [name for name in UNARY if len(inspect.signature(getattr(strict, name)).parameters) == 2]
UNARY = [name for name in UNARY if name not in BINARY]

# Their derivatives by the float data are compared too.
SMOOTH = [
    "asarray(A, copy=True); from_dlpack(A); astype(A, complex128); tril(T, k=-1); triu(B, k=1); meshgrid(u, v)",
    "meshgrid(u, v, u, indexing='ij'); broadcast_arrays(u, T); broadcast_to(u, (2, 3)); concat([A, T])",
    "flip(B, axis=1)",
    "concat([A, u], axis=None); expand_dims(A, axis=(0, -1)); moveaxis(B, (0, 1), (-1, 0)); permute_dims(B, (2, 0, 1))",
    "repeat(A, 2); repeat(v, g); reshape(B, (3, -1)); roll(T, (1, -1), axis=(0, 1)); squeeze(B[:1, ...], 0)",
    "squeeze(B[:1, ...], ()); stack([u, u], axis=1); tile(u, (2, 2)); unstack(B, axis=1); take(T, g, axis=0)",
    "take_along_axis(T, argsort(T), axis=-1); where(m, A, 0.5); where(m, u, A); sort(T, axis=0, descending=True)",
    "clip(T, -0.5, 0.5); clip(T, min=u); clip(T, max=0.1); clip(T); unique_all(T); diff(T, n=2, axis=0, prepend=A)",
    "cumulative_sum(v); cumulative_sum(T, axis=-1, include_initial=True); max(B, axis=(0, 2), keepdims=True)",
    "cumulative_prod(T, axis=0, include_initial=True); min(T); mean(Z, axis=0); prod(B, axis=1); sum(T, axis=())",
    "std(T, axis=0, correction=1); var(B, correction=0.5, keepdims=True); sum(Z); prod(Z, axis=0)",
    "matmul(B, u); matrix_transpose(B); tensordot(B, A); tensordot(B, T, axes=([1], [1])); vecdot(Z, u); vecdot(u, Z)",
    "linalg.cholesky(S + S.mT); linalg.cholesky(S + S.mT, upper=True); linalg.cross(T, u); linalg.det(B)",
    "linalg.diagonal(B, offset=1); linalg.eigh(A + A.T).eigenvectors ** 2; linalg.eigvalsh(Z + conj(Z.T))",
    "linalg.inv(Z); linalg.matmul(A, Z); linalg.matrix_power(B, -2); linalg.matrix_transpose(T); linalg.outer(u, v)",
    "linalg.matrix_norm(B); linalg.matrix_norm(B, ord='nuc', keepdims=True); linalg.matrix_norm(T, ord=-inf)",
    "linalg.pinv(T); linalg.pinv(B, rtol=0.4); linalg.pinv(Z, rtol=0.4); linalg.qr(T); linalg.slogdet(B)",
    "linalg.qr(T, mode='complete').R; linalg.solve(B, u); linalg.solve(Z, B); linalg.svdvals(Z); linalg.svd(T).Vh ** 2",
    "linalg.svd(T, full_matrices=False).U ** 2; linalg.tensordot(u, v, axes=0); linalg.trace(B, offset=-1)",
    "linalg.vecdot(A, A.T, axis=-2); linalg.vector_norm(Z); linalg.vector_norm(B, axis=(2, 0), ord=3, keepdims=True)",
    "linalg.vector_norm(T, axis=1, ord=inf); linalg.eigvals(B); linalg.eigvals(Z); abs(linalg.eig(A).eigenvectors)",
    "fft.fft(Z, n=4, axis=0); fft.ifft(Z, norm='ortho'); fft.fftn(Z); fft.ifftn(Z, s=(2, 4), axes=(0, 1))",
    "fft.rfft(T, axis=0, norm='forward'); fft.irfft(Z, n=5); fft.rfftn(B); fft.irfftn(Z); fft.hfft(Z); fft.ihfft(v)",
    "fft.fftshift(T); fft.ifftshift(T, axes=0); A[m]; T[T > 0]; u[m[0]]; B[1, 1:, None, ::-1]; A[g % 3, g % 2]",
]
STEPWISE = [
    "asarray([1, 2]); asarray(True); asarray([[1.5], [2]]); asarray(1j); asarray(g, dtype=float32); asarray([])",
    "arange(4); arange(1, 2, 0.25); arange(5, 0, -2, dtype=int8); arange(3, 1); eye(2, 4, k=1); eye(2, dtype=bool)",
    "linspace(0, 1, 7); linspace(2, 3, 4, endpoint=False, dtype=float32); linspace(0, 1j, 3); linspace(0, 1, 0)",
    "arange(3, dtype=complex64); arange(2**60, 2**60 + 2); eye(2, dtype=complex64); linspace(0, 9, 4, dtype=int8)",
    "zeros(3); ones((2, 0), dtype=int16); empty((2, 3)).shape; full((2,), 3); full(2, True); full((), 1.5j)",
    "full(2, nan, dtype=float32); full(1, 2**62 + 1); full_like(h, 2); zeros_like(h); ones_like(Z, dtype=bool)",
    "empty_like(A).shape; astype(T, int32); astype(g, bool); astype(m, float32); broadcast_shapes((2, 1), (3,))",
    "can_cast(int8, int16); can_cast(T, complex128); can_cast(float64, float32); isdtype(int8, 'integral')",
    "isdtype(float32, (bool, 'complex floating')); result_type(h, uint8) == int16",
    "result_type(float32, 1j) == complex64",
    "finfo(float32).eps; finfo(complex64).bits; finfo(T).smallest_normal > 0; iinfo(h).min; iinfo(uint8).max",
    "argmax(T); argmin(B, axis=1, keepdims=True); argmax(T, keepdims=True); count_nonzero(h, axis=0); nonzero(h)",
    "searchsorted(sort(v), T); searchsorted(g, g, side='right', sorter=argsort(g)); searchsorted(sort(g), 2)",
    "argsort(g, descending=True); argsort(T, axis=0); isin(g, h); isin(2, g); isin(h, g)",
    "unique_all(g); unique_counts(h % 3); unique_inverse(h % 3); sort(unique_values(g)); unique_all(m)",
    "unique_all(round(Z)); unique_all(g[:0]); unique_counts(asarray([nan, 0.0, nan, -0.0])); unique_inverse(u[0])",
    "all(h); any(h, axis=0, keepdims=True); all(T[:0, :]); any(Z); sum(h); sum(h, dtype=int8); prod(h, axis=0)",
    "cumulative_sum(h, axis=1); cumulative_prod(h, axis=1, dtype=int8, include_initial=True); max(h); diff(h)",
    "linalg.matrix_rank(B); linalg.matrix_rank(linalg.outer(v, u)); linalg.trace(h); matmul(h, h.T); vecdot(h, h)",
    "linalg.pinv(linalg.outer(v, u)); linalg.vector_norm(u, ord=0); linalg.matrix_rank(B, rtol=asarray([0.1, 0.9]))",
    "fft.fftfreq(5, d=0.5); fft.rfftfreq(6, dtype=float32); clip(h, -2, 300); clip(u, max=nan); where(m, h, 1)",
    "h & 3; 3 | h; h ^ h[0, :]; ~h; h << 1; 64 >> abs(h); m ^ True; m & m; False | m; ~m",
    "7 // (g + 1); h % 3; 2**g; +h; -h",
]


@pytest.fixture(scope="module")
def xp(url):
    with tw.connect_blocking(url) as ctx:
        yield ctx.tensor(0.0).__array_namespace__()


def evaluated(call, xp, data):
    names = {name: getattr(xp, name) for name in xp.__all__}
    found = eval(call, names | {name: xp.asarray(x) for name, x in data.items() if re.search(rf"\b{name}\b", call)})
    return list(found) if isinstance(found, tuple | list) else [found]


def assert_same(found, expected, context, tolerance=1e-11):
    assert len(found) == len(expected), context
    for a, b in zip(found, expected, strict=True):
        assert isinstance(a, tw.Tensor) == hasattr(b, "__array_namespace__"), context
        a, b = np.asarray(a), np.asarray(b)
        np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=str(context), strict=True)


def test_every_function_has_the_standards_signature_and_is_tried(xp):
    words = set(re.findall(r"[\w.]+", " ".join(SMOOTH + STEPWISE))) | {*UNARY, *BINARY, "__array_namespace_info__"}
    for extension in ("", "linalg", "fft"):
        ours, theirs = (getattr(module, extension, module) for module in (xp, strict))
        for name in EXTENSIONS[extension]:
            assert f"{extension}.{name}".lstrip(".") in words
            a, b = (inspect.signature(getattr(module, name)).parameters.values() for module in (ours, theirs))
            assert [(p.name, p.kind) for p in a] == [(p.name, p.kind) for p in b], name


@pytest.mark.parametrize("text", SMOOTH + STEPWISE)
def test_values_and_dtypes(xp, text):
    narrow = {name: x.astype({"f": "f4", "c": "c8"}.get(x.dtype.kind, x.dtype)) for name, x in DATA.items()}
    for call in text.split("; "):
        assert_same(evaluated(call, xp, DATA), evaluated(call, strict, DATA), call)
        if text in SMOOTH or "pinv" in call:
            assert_same(evaluated(call, xp, narrow), evaluated(call, strict, narrow), call, 2e-4)


def assert_slope(xp, calls, data):
    """Along a line through the data, in both modes, against differences of the reference."""
    moves = {name: np.cos(np.arange(x.size) ** 2 + i).reshape(x.shape) for i, (name, x) in enumerate(data.items())}
    moves = {name: x * (1 + 0.5j) if name == "Z" else x for name, x in moves.items() if data[name].dtype.kind in "fc"}

    def along(xp, t):
        used = {name: x for name, x in data.items() if re.search(rf"\b{name}\b", " ".join(calls))}
        used |= {name: xp.asarray(x) + t * xp.asarray(moves[name]) for name, x in used.items() if name in moves}
        results = [y for call in calls for y in evaluated(call, xp, used)]
        flat = xp.concat([xp.astype(y, xp.complex128) for y in results], axis=None)
        return xp.concat([xp.real(flat), xp.imag(flat)])

    expected = np.asarray(along(strict, 1e-6) - along(strict, -1e-6)) / 2e-6
    weights, t = np.sin(np.arange(len(expected)) + 1.0), xp.asarray(0.0)
    np.testing.assert_allclose(tw.jvp(lambda t: along(xp, t), (t,), (1.0,))[1], expected, 1e-5, 1e-6, err_msg=calls)
    np.testing.assert_allclose(tw.grad(lambda t: along(xp, t) @ weights)(t), expected @ weights, 1e-5, err_msg=calls)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", SMOOTH)
def test_slopes(xp, text):
    assert_slope(xp, text.split("; "), DATA)


def accepted(name, *arrays):
    """The reference's answer, or None for dtypes that the standard leaves open."""
    try:
        with np.errstate(all="ignore"):
            return getattr(strict, name)(*(strict.asarray(x) if isinstance(x, np.ndarray) else x for x in arrays))
    except (TypeError, ValueError):
        return None


SPECIAL = np.array([0.0, -0.0, 1, -1, 0.5, -2.5, 3, 1e30, np.inf, -np.inf, np.nan, -np.nan])
WHOLE = np.array([1, 2, 7, 100, -1, -5])


def samples(name):
    divides = name in ("floor_divide", "remainder", "pow", "bitwise_left_shift", "bitwise_right_shift")
    yield from (SPECIAL, SPECIAL.astype("f4"), DATA["Z"][0], DATA["Z"][0].astype("c8"), DATA["m"])
    yield from (WHOLE[: 3 if divides else 4].astype("u1"), (WHOLE[:3] if divides else np.append(WHOLE, 0)).astype("i1"))


@pytest.mark.parametrize("name", UNARY + BINARY)
def test_elementwise_special_cases_and_promotion(xp, name):
    cases = [(x,) for x in samples(name)]
    if name in BINARY:
        cases = [(a[:, None], b) for a, b in itertools.product(samples(name), repeat=2)]
        cases += [pair[::order] for x in samples(name) for pair in [(x, 2), (x, 0.5), (x, True)] for order in (1, -1)]
    tried = [(given, answer) for given in cases if (answer := accepted(name, *given)) is not None]
    found = [getattr(xp, name)(*given) for given, _ in tried]
    assert found
    for y, (given, expected) in zip(found, tried, strict=True):
        y, expected = y.numpy(), np.asarray(expected)
        np.testing.assert_allclose(y, expected, 2e-6, err_msg=repr(given), strict=True)
        if y.dtype.kind == "f" and name not in ("maximum", "minimum"):  # which zero these choose is open
            signed = ~np.isnan(y) | (name == "copysign")
            np.testing.assert_array_equal(np.signbit(y)[signed], np.signbit(expected)[signed], err_msg=repr(given))


def test_elementwise_slopes(xp):
    data = {"x": np.array([0.3, 0.8]), "y": np.array([1.4, -0.7]), "Z": DATA["Z"][0]}
    calls = [
        f"{name}({x}{' + 1' * (name == 'acosh')})"
        for name in UNARY
        for x in "xZ"
        if accepted(name, data[x]) is not None
    ]
    calls += [f"{name}(x, y)" for name in BINARY if accepted(name, data["x"], data["y"]) is not None]
    assert_slope(xp, calls, data)


@pytest.mark.parametrize("name", EXTENSIONS["special"])
def test_special_functions_are_scipys(xp, name):
    points = np.array([0, 1, -1, 0.5, -2.5, 3, np.inf, -np.inf, np.nan])
    given = np.meshgrid(*[points] * getattr(getattr(special, name), "nin", 1))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(getattr(xp.special, name)(*given), getattr(special, name)(*given), 1e-13, 1e-15)


def test_a_spread_with_no_freedom_left_is_nan(xp):
    x = xp.asarray([1.0, 2.0])
    assert np.isnan([float(xp.var(x, correction=2)), float(xp.std(x, correction=3)), float(xp.mean(x[:0]))]).all()


def test_inspection_devices_and_dlpack(xp):
    info, x = xp.__array_namespace_info__(), xp.asarray([1.0, 2.0])
    assert info.devices() == (info.default_device(),) == (x.device,) and x.to_device(x.device) is x
    assert info.default_dtypes()["real floating"] == x.dtype and info.capabilities()["data-dependent shapes"]
    assert list(info.dtypes(kind=("bool", "real floating"))) == ["bool", "float32", "float64"]
    assert x.__array_namespace__(api_version="2023.12") is xp and xp.asarray(x, copy=False) is x
    assert np.from_dlpack(x).tolist() == xp.from_dlpack(strict.asarray([1.0, 2.0])).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        ("asarray([1], copy=False)", ValueError, "copy"),
        ("asarray(u, dtype=float32, copy=False)", ValueError, "copy"),
        ("zeros(2, device='gpu')", ValueError, "device"),
        ("zeros(2, dtype='uint32')", ValueError, "not a dtype"),
        ("squeeze(A, 0)", ValueError, "size 3"),
        ("expand_dims(A, 5)", IndexError, "out of range"),
        ("max(u[:0])", ValueError, "no elements"),
        ("cumulative_sum(A)", ValueError, "axis"),
        ("nonzero(u[0])", ValueError, "rank"),
        ("u[3]", IndexError, "out of range"),
        ("v[m]", IndexError, "mask"),
        ("u.__array_namespace__(api_version='1999.12')", ValueError, "2025.12"),
    ],
)
def test_a_mistake_is_both_the_standards_error_and_ours(xp, call, kind, words):
    with pytest.raises(kind, match=words) as caught:
        evaluated(call, xp, DATA)
    assert isinstance(caught.value, tw.InvalidArgumentError)


def test_each_connection_creates_in_its_own_context(xp, blocking):
    mine, x = xp.ones(2), blocking.tensor([1.0, 2.0])
    assert (mine + xp.eye(2)[0] + xp.fft.fftfreq(2) + xp.arange(2) + xp.asarray(x)).tolist() == [3, 3.5]
    assert (x.__array_namespace__().ones(2) + x).tolist() == [2, 3]
