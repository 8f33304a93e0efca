"""The library's functions on complex numbers, and its Fourier transforms, against NumPy and SciPy."""

import numpy as np
import pytest
from scipy import linalg

import tapewire.client as tw
from tapewire.library.functions import FUNCTIONS

rng = np.random.default_rng(0)
SHAPES = {"u": 3, "v": 5, "long": 20, "A": (3, 3), "T": (4, 3), "B": (2, 3, 4)}
DATA = {name: rng.normal(size=shape) + 1j * rng.normal(size=shape) for name, shape in SHAPES.items()}
DATA |= {"H": DATA["A"] @ DATA["A"].conj().T + np.eye(3), "x": rng.normal(size=5), "X": rng.normal(size=(2, 3, 4))}
OURS = {name: getattr(tw, name) for name in FUNCTIONS}
REFERENCES = {
    **{
        name: getattr(module, name) for module in (np.linalg, np, np.fft) for name in FUNCTIONS if hasattr(module, name)
    },
    "complex": lambda real, imag: real + 1j * imag,
    "solve_triangular": linalg.solve_triangular,
    "cho_solve": lambda factor, b: linalg.cho_solve((factor, True), b),
    "lstsq": lambda a, b: np.linalg.lstsq(a, b)[0],
    "logdet": lambda a: np.log(np.linalg.det(a)),
    "expm": linalg.expm,
}
CALLS = [
    "real(v); imag(v); conj(v); angle(v); abs(v); sign(v); real(x); imag(x); conj(x); angle(x); complex(x, x[0])",
    "x * 1j; 2j + v; v ** 2; 1j ** x; exp2(v); where(x > 0, v, 1j); array([1, 2j]) * x[0].astype('float64') != 0",
    "fft(v); ifft(x); fft(B, 5, 1, 'ortho'); ifft(B, n=2, norm='forward'); rfft(x); rfft(X, 5, axis=0)",
    "irfft(v); irfft(B, 7, 1, 'ortho'); hfft(v); hfft(v, 5, norm='forward'); ihfft(x); ihfft(X, 3, 1, 'ortho')",
    "fft2(B); ifft2(B, (2, 5)); fftn(B); ifftn(B, (3, -1), (0, 1)); rfft2(X); rfftn(X, (3, 5), (2, 0), 'ortho')",
    "irfft2(B); irfftn(B, (3, 5), (0, 2)); fftshift(B); ifftshift(B, 1); fftshift(v); ifftshift(x)",
    "var(B, axis=1); std(B, axis=(0, 2), ddof=1, keepdims=True); mean(B, 0); prod(v); cumsum(v); cumprod(v); diff(v)",
    "norm(B); norm(v, 1); norm(v, 0); norm(T, axis=0, keepdims=True); norm(T, 2); norm(T, 'nuc'); norm(v, 3)",
    "dot(v, v); outer(u, v); kron(A, T); cross(u, u[::-1]); trace(A); tril(A); diag(u); A @ u; roll(v, 2)",
    "solve(A, u); solve(A, x[:3]); inv(A); det(A); logdet(A); lstsq(T, v[:4]); matrix_power(A, -2); expm(A)",
    "solve_triangular(A, u, 1); solve_triangular(A, u, 'C', True); cholesky(H, upper=True); cho_solve(cholesky(H), u)",
    "eigvalsh(H); eigh(H, 'U')[0]; abs(eigh(H, 'U')[1]); svd(T, compute_uv=False); qr(T)[0]; slogdet(A)[0]",
    "polyval(u, x); convolve(v, u); convolve(long, long, 'same'); linspace(u[0], 2j, 4); pad(v, 1, constant_values=1j)",
]


@pytest.mark.parametrize("text", CALLS)
def test_values_and_dtypes(blocking, text):
    for narrow, tolerance in ((False, 1e-11), (True, 1e-4)):
        data = {
            name: x.astype(x.dtype.char.replace("d", "f").replace("D", "F")) if narrow else x
            for name, x in DATA.items()
        }
        tensors = {name: blocking.tensor(x) for name, x in data.items()}
        for call in text.split("; "):
            found, expected = eval(call, OURS | tensors).numpy(), eval(call, REFERENCES | DATA)
            np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=call)
            single = {"f": "float32", "c": "complex64", "b": "bool"}[expected.dtype.kind]
            assert (found.dtype, found.shape) == (single if narrow else expected.dtype, expected.shape), call


def test_factors_multiply_back(blocking):
    left, values, right = tw.svd(blocking.tensor(DATA["T"]))
    np.testing.assert_allclose(((left[:, :3] * values) @ right).numpy(), DATA["T"])
    np.testing.assert_allclose((tw.conj(left).T @ left).numpy(), np.eye(4), atol=1e-14)
    values, vectors = tw.eigh(blocking.tensor(DATA["H"]), "U")
    np.testing.assert_allclose(((vectors * values) @ tw.conj(vectors).T).numpy(), DATA["H"])


@pytest.mark.parametrize("n", [1, 4, 5])
def test_frequencies(blocking, n):
    for name in ("fftfreq", "rfftfreq"):
        np.testing.assert_allclose(OURS[name](n).numpy(), REFERENCES[name](n), strict=True)
        np.testing.assert_allclose(OURS[name](n, blocking.tensor(0.1)).numpy(), REFERENCES[name](n, 0.1), strict=True)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        *((f"{name}(v)", "real") for name in ("max", "sort", "floor", "erf", "float", "softmax", "rfft", "logit")),
        *(("v < 1", "Less"), ("x < 1j", "Less"), ("v % 2", "FloorMod"), ("normal_lpdf(v, 0, 1)", "real")),
        *(("x[v]", "real"), ("zeros(2j)", "whole"), ("var(x, ddof=1j)", "real"), ("v.astype('int32')", "imaginary")),
        *(("fft(v, 0)", "from 1 up"), ("fft(v, norm='none')", "ortho"), ("fft(v[:0])", "empty"), ("fft(v[0])", "axis")),
        *(("irfft(v[:1])", "length"), ("fftn(B, (1, 2), (0,))", "2 sizes"), ("rfftn(x[0])", "one axis")),
    ],
)
def test_refusals(blocking, call, words):
    with pytest.raises(tw.InvalidArgumentError, match=words):
        eval(call, OURS | {name: blocking.tensor(DATA[name]) for name in ("v", "x", "B")})
