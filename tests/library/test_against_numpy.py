"""The functions of arrays and matrices, with NumPy's and SciPy's usual arguments."""

import types

import numpy as np
import pytest
from scipy import linalg, special, stats

import tapewire.client as tw
from tapewire.library.functions import FUNCTIONS

rng = np.random.default_rng(0)
DATA = {
    "u": rng.normal(size=3),
    "v": rng.normal(size=5),
    "long": rng.normal(size=41),
    "A": rng.normal(size=(3, 3)),
    "T": rng.normal(size=(5, 3)),
    "B": rng.normal(size=(2, 3, 3)),
    "g": np.array([2, 0, 2, 1, 4]),
}
DATA["S"] = DATA["B"] @ DATA["B"].mT + np.eye(3)


def multi_normal(y, mu, covariance):
    density = np.vectorize(lambda d, c: stats.multivariate_normal.logpdf(d, cov=c), signature="(n),(n,n)->()")
    return density(y - mu, covariance)


REFERENCES = {
    **{
        name: getattr(module, name)
        for module in (special, np, np.linalg)
        for name in FUNCTIONS
        if hasattr(module, name)
    },
    **{name: getattr(np, name) for name in ("cross", "diagonal", "trace", "outer", "matmul", "tensordot")},
    "expm": linalg.expm,
    "solve_triangular": linalg.solve_triangular,
    "cho_solve": lambda factor, b: linalg.cho_solve((factor, True), b),
    "lstsq": lambda a, b: np.linalg.lstsq(a, b)[0],
    "logdet": lambda a: np.log(np.linalg.det(a)),
    "float": np.float64,
    "int": np.int64,
    "multi_normal_lpdf": multi_normal,
    "multi_normal_cholesky_lpdf": lambda y, mu, factor: multi_normal(y, mu, np.tril(factor) @ np.tril(factor).mT),
    "dirichlet_lpdf": lambda y, alpha: stats.dirichlet.logpdf(y.T, alpha),
    "categorical_logit_lpmf": lambda k, beta: (special.log_softmax(beta, -1) * np.eye(3)[k]).sum(-1),
    "softmax": lambda x: special.softmax(x, -1),
}
# These are smooth in the float data, so their derivatives are compared too.
SMOOTH = [
    "full((2, 3), u); linspace(u[0], u[1], 4); linspace(u, 2, 3, endpoint=False); array([u[0], 1])",
    "var(B); var(B, axis=(0, 2), ddof=1, keepdims=True); std(v); std(T, 0, ddof=1)",
    "cumprod(v); cumprod(T, axis=1); cumprod(T * [1, 0, 1]); diff(v, 2); diff(T, axis=0, prepend=0, append=A)",
    "sort(v); sort(B, axis=1); sort(A, axis=None); flip(B); flip(B, (0, -1)); roll(T, 4); roll(T, (1, -1), (0, 1))",
    "tile(u, (2, 2)); tile(A, 2); repeat(A, 2); repeat(A, [2, 0, 1], axis=1); take(A, [8, -2]); take(T, g, axis=0)",
    "pad(u, 2); pad(A, ((0, 1), (2, 0)), constant_values=(7, 8)); pad(u, (4, 5), 'reflect'); pad(u, 4, 'symmetric')",
    "pad(A, 1, 'edge'); pad(u, 4, 'wrap'); ravel(B); squeeze(B[:1, :, :1]); expand_dims(u, (0, -1))",
    "diag(u); diag(u, -2); diag(T, 1); diag(T, -3); diagonal(B, 1, 2, 1); trace(T); trace(B, 0, 1, 2)",
    "tril(T, -1); triu(B, 1); triu(u); bincount(g, v); bincount(g, weights=v, minlength=7)",
    "interp(v, [-1, 0, 0.5], u); interp(A, sort(long), long, left=3); polyval(v, A); polyval([1, 0, 2], u)",
    "convolve(u, v); convolve(v, u[:2], 'same'); convolve(u, v, 'valid'); convolve(long, long[:18], 'same')",
    "dot(u, u); dot(T, u); dot(2, u); dot(A, B); dot(B, u); outer(u, T); cross(T, u); cross(A, A.T, axis=0)",
    "kron(A, T); kron(u, A); einsum('bij,j->bi', B, u); einsum('ii', A)",
    "norm(B); norm(u, 1); norm(u, 3); norm(u, inf); norm(T, -inf, 0, True); norm(T, 'fro'); norm(T, 1); norm(T, inf)",
    "norm(T, 2); norm(B, 'nuc', (1, 2)); norm(B, -2, (2, 0), True)",
    "det(B); logdet(S); slogdet(B)[1]; inv(B); solve(A, u); solve(B, u); solve(A, T.T); cholesky(S + S.transposed)",
    "solve_triangular(A, u); solve_triangular(A, T.T, 'T', True); solve_triangular(A, u, unit_diagonal=True)",
    "cho_solve(A, u); cho_solve(A, T.T); lstsq(T, v); lstsq(T.T, A); matrix_power(B, 5); matrix_power(A, -2)",
    "expm(B); eigvalsh(S + S.transposed); eigh(A + A.T)[1] ** 2",
    "svd(T, compute_uv=False); svd(T, False)[0] ** 2; svd(T.T, False)[2] ** 2; svd(B)[2] ** 2",
    "svd(T)[0][:, 3:] @ svd(T)[0][:, 3:].T; qr(T)[0]; qr(T.T)[1]; qr(B, 'r'); qr(T[:4], 'complete')[0] ** 2",
    "moveaxis(B, 0, -1); swapaxes(B, 0, 1); matrix_transpose(B); unstack(T, axis=1)[2]; broadcast_to(u, (2, 3))",
    "broadcast_arrays(u, T)[0]; meshgrid(u, v)[0]; meshgrid(u, v, u, indexing='ij')[1]; unique(T); reciprocal(u)",
    "take_along_axis(T, argsort(T, 0)[:2], 0); take_along_axis(T, g, None); copysign(T, u); nextafter(u, 9.0)",
    "vecdot(T, u); vecdot(A, A.T, axis=0); tensordot(B, A); tensordot(B, T, ([1], [1])); tensordot(u, v, 0)",
    "pinv(T); pinv(B, rtol=1e-3); pinv(T, rtol=0.7)",
    "multi_normal_lpdf(T, u, S[0] + S[0].T); multi_normal_lpdf(u, 0, S + S.transposed)",
    "multi_normal_cholesky_lpdf(T, u, S[1]); dirichlet_lpdf(softmax(T), exp(u))",
    "categorical_logit_lpmf(g % 3, T); categorical_logit_lpmf(g % 3, u); categorical_logit_lpmf(1, T)",
]
STEPWISE = [
    "zeros(3); ones((2, 0)); zeros(shape=2, dtype='int32'); full(2, 1.5); eye(3); eye(2, 4, k=1); zeros_like(g)",
    "ones_like(u); arange(4); arange(1, 2, 0.25); arange(5, 0, -2); arange(3, 1); linspace(0, 1, 7); linspace(2, 3, 1)",
    "argsort(long); argsort(T, axis=0); searchsorted(sort(long), A); searchsorted([0, 2, 2], g, 'right')",
    "searchsorted(sort(long), [nan, -inf, inf]); bincount(g); bincount(g[:0], minlength=2); int(v * 3); float(v > 0)",
    "diff(v > 0); cumprod(g + 1); tril(A > 0); diag(g); trace(outer(g, g)); polyval(g, g); convolve(g, g); var(g)",
    "matrix_power(outer(g, g), 2); matrix_power(A, 0); norm(g, 0); norm(u[:0]); det(A[:0, :0]); diagonal(A, 5)",
    "nonzero(T > 0)[0]; nonzero(B > 0)[1]; nonzero(g)[0]; nonzero(T[:0])[1]; count_nonzero(T > 0, 0); unique(g[:0])",
    "unique(g, True)[1]; unique(g, False, True)[1]; unique(g, return_counts=True)[1]; unique(where(v > 0, nan, v))",
    "isin(g, [2, 4]); isin(g, arange(2, 60)); isin(long, long[:20], invert=True); argmax(T, 0, keepdims=True)",
    "bitwise_and(g, 3); bitwise_or(g, g[::-1]); bitwise_xor(v > 0, g > 1); invert(g); left_shift(g, 2); trunc(v * 3)",
    "right_shift(9, g); logical_and(g, v > 0); logical_or(g, 0); logical_xor(g, v); logical_not(g); signbit(v * 0)",
    "matrix_rank(outer(v, u)); matrix_rank(B, rtol=0.5); hypot([inf, 1, nan], [nan, nan, -inf])",
    "lstsq(outer(v, u), v); interp([-1, 0, 1], [0], [4]); interp(g, [0, 1, 2, 4], [1, inf, 2, 3]); log10(1000.0)",
]


def calls(text):
    return text.replace("S.transposed", "transpose(S, (0, 2, 1))").split("; ")


def evaluated(call, functions, data):
    return eval(call, {"inf": np.inf, "nan": np.nan, **functions, **data})


OURS = {name: getattr(tw, name) for name in FUNCTIONS}


@pytest.mark.parametrize("text", SMOOTH + STEPWISE)
def test_values(blocking, text):
    data = {name: blocking.tensor(x) for name, x in DATA.items()}
    for call in calls(text):
        found = evaluated(call, OURS, data).numpy()
        np.testing.assert_allclose(found, evaluated(call, REFERENCES, DATA), 1e-11, 1e-12, err_msg=call, strict=True)


@pytest.mark.parametrize("text", SMOOTH)
def test_float32_stays(blocking, text):
    data = {name: blocking.tensor(x.astype("float32") if name != "g" else x) for name, x in DATA.items()}
    assert {call for call in calls(text) if evaluated(call, OURS, data).dtype != "float32"} == set()


@pytest.mark.parametrize("text", SMOOTH)
def test_two_derivatives_in_both_modes(blocking, text):
    """Along a line through the data, against differences of the references."""
    moves = {name: np.cos(np.arange(x.size) ** 2).reshape(x.shape) for name, x in DATA.items() if name != "g"}

    def along(library, t):
        data = DATA | {name: t * move + DATA[name] for name, move in moves.items() if name in text}
        results = [library.ravel(evaluated(call, vars(library), data)) for call in calls(text)]
        return library.concatenate(results)

    h = 2e-4
    at = [along(types.SimpleNamespace(**REFERENCES), k * h) for k in range(-2, 3)]
    first, second = np.dot([1, -8, 0, 8, -1], at) / (12 * h), np.dot([-1, 16, -30, 16, -1], at) / (12 * h * h)
    weights, t = np.sin(np.arange(len(first)) + 1.0), blocking.tensor(0.0)

    def ours(t):
        return along(types.SimpleNamespace(**OURS), t)

    def slope(t):
        return tw.jvp(ours, (t,), (1.0,))[1]

    backward = tw.value_and_grad(tw.grad(lambda t: ours(t) @ weights))(t)
    for found, expected in zip(
        [*tw.jvp(slope, (t,), (1.0,)), *backward], [first, second, first @ weights, second @ weights], strict=True
    ):
        np.testing.assert_allclose(found.numpy(), expected, rtol=1e-5, atol=1e-5 * max(1, abs(at[2]).max()))
