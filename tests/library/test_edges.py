"""Supports, impossible parameters, singular points and mistakes, as formulas on both kinds of plan."""

import numpy as np
import pytest
from numpy import inf, nan
from scipy import special, stats

import tapewire.client as tw
from tapewire.library.functions import FUNCTIONS


@pytest.fixture
def grad(http):
    def ask(expr, wrt="x", **inputs):
        body = {"expr": expr, "inputs": inputs, "wrt": wrt.split(), "hessian": bool(wrt)}
        reply = http.post("/v1/grad", json=body).json()
        assert "value" in reply, reply
        found = [reply["value"], *([reply["gradients"][wrt], reply["hessian"][wrt][wrt]] if wrt else [])]
        return [np.array(x, float) for x in found]

    return ask


VALUES = {
    -inf: "lognormal_lpdf(0, 0, 1); exponential_lpdf(-1, 1); gamma_lpdf(0, 2, 1); gamma_lpdf(inf, 2, 1); "
    "inv_gamma_lpdf(0, 1, 1); beta_lpdf(1.5, 2, 2); beta_lpdf(1, 2, 2); weibull_lpdf(-1, 1, 1); uniform_lpdf(3, 0, 1); "
    "dirichlet_lpdf([0.5, 0.6], [1, 1]); dirichlet_lpdf([-1, 2], [1, 1]); bernoulli_lpmf(2, 0.5); "
    "bernoulli_lpmf(1, 0); "
    "bernoulli_logit_lpmf(0.5, 0); binomial_lpmf(4, 3, 0.5); binomial_logit_lpmf(-1, 3, 0); poisson_lpmf(1, 0); "
    "beta_binomial_lpmf(4, 3, 1, 1); poisson_lpmf(1.5, 1); poisson_log_lpmf(-1, 0); neg_binomial_2_lpmf(-1, 1, 1); "
    "categorical_logit_lpmf(2, [0, 0]); gamma_lcdf(-1, 2, 1); gamma_lccdf(inf, 2, 1); weibull_lcdf(0, 2, 1); "
    "exponential_lcdf(0, 1); student_t_lcdf(-inf, 3, 0, 1); cauchy_lpdf(inf, 0, 1); logistic_lpdf(-inf, 0, 1); "
    "poisson_lpmf(2, inf); poisson_log_lpmf(2, inf); "
    "logaddexp(-inf, -inf); log1mexp(0); logit(0); lchoose(3, 4); lchoose(3, -1); logdet([[1, 2], [2, 4]])",
    nan: "normal_lpdf(0, 0, 0); lognormal_lpdf(-1, 0, -1); student_t_lpdf(0, -1, 0, 1); gamma_lpdf(-1, -1, 1); "
    "gamma_lpdf(nan, 1, 1); beta_lpdf(0.5, 0, 1); uniform_lpdf(0, 1, 1); uniform_lpdf(nan, 0, 1); poisson_lpmf(0, -1); "
    "bernoulli_lpmf(0, 2); bernoulli_lpmf(1, 2); binomial_lpmf(0, 0, 2); binomial_lpmf(1, 2.5, 0.5); "
    "poisson_lpmf(nan, 1); neg_binomial_2_lpmf(1, 1, 0); dirichlet_lpdf([0.5, 0.5], [1, -1]); gamma_lccdf(-1, 2, -1); "
    "multi_normal_lpdf([0, 0], 0, [[1, 2], [2, 1]]); multi_normal_lpdf([0, 0], 0, [[1, 0.5], [0, 1]]); "
    "multi_normal_cholesky_lpdf([0, 0], 0, [[1, 0], [0, 0]]); categorical_logit_lpmf(nan, [0, 0]); "
    "student_t_lcdf(0, 0, 0, 1); weibull_lccdf(0, -1, 1); logdet([[-1]]); eigvalsh([[nan, 0], [0, 1]])[1]; log1mexp(1)",
    0: "poisson_lpmf(0, 0); poisson_log_lpmf(0, -inf); bernoulli_lpmf(0, 0); bernoulli_logit_lpmf(1, inf); "
    "binomial_lpmf(3, 3, 1); binomial_logit_lpmf(0, 3, -inf); neg_binomial_2_lpmf(0, 0, 2); gamma_lpdf(0, 1, 1); "
    "beta_lpdf(0, 1, 1); weibull_lpdf(0, 1, 1); uniform_lpdf(1, 0, 1); gamma_lccdf(0, 2, 1); weibull_lcdf(inf, 2, 1); "
    "lognormal_lccdf(-1, 0, 1); student_t_lcdf(inf, 3, 0, 1); xlog1py(0, -1); lchoose(5, 5); logaddexp(0, -inf)",
}


@pytest.mark.parametrize("expected", VALUES)
@pytest.mark.parametrize("ctx_name", ["formula", "python"])
def test_values_at_the_edges(grad, blocking, ctx_name, expected):
    calls = VALUES[expected].split("; ")
    if ctx_name == "formula":
        (found,) = grad(f"[{', '.join(calls)}]", "", nan={"value": "NaN"})
    else:
        names = {name: getattr(tw, name) for name in FUNCTIONS} | {"inf": inf, "nan": nan}
        found = tw.stack([eval(call, names) for call in calls]).numpy()
    assert [call for call, x in zip(calls, found, strict=True) if not np.array_equal(x, expected, equal_nan=True)] == []


@pytest.mark.parametrize(
    ("expr", "x", "slope", "curvature"),
    [
        ("poisson_lpmf(0, x)", 0, -1, 0),
        ("binomial_lpmf(0, 3, x)", 0, -3, -3),
        ("gamma_lpdf(-1, x, x)", 2, 0, 0),
        ("normal_lpdf(1, 0, x)", -1, nan, nan),
        (
            "y = [0, -1]\nsum(gamma_lccdf(y, x, x) + weibull_lccdf(y, x, x) + lognormal_lccdf(y, x, x))",
            2,
            0,
            0,
        ),
        ("sum(normal_lcdf([inf], x, x) + student_t_lcdf([inf], x, x, x) + gamma_lcdf([inf], x, x))", 2, 0, 0),
        ("log(exp(lognormal_lpdf(-1, x, x)) + x)", 2, 0.5, -0.25),
        ("gammainc(x, 0) + gammaincc(x, 0) + betainc(x, x, 0) + betainc(x, x, 1)", 2, 0, 0),
        ("log(2 * det(x * eye(200)))", 100, 2, -0.02),
        ("log(gamma(x + 1) / gamma(x))", 500, 1 / 500, -1 / 500**2),
        ("log(gammaincc(1, x))", 900, -1, 0),
        ("polyval(ones(300), x)", 0.5, 4, 16),
        ("gammainc(1, x)", 0, 1, -1),
        ("norm([x, x]) + hypot(x, 0) + std([x, 0])", 0, 0, nan),
        ("sum(cumprod([x, 2, x, x]))", 0, 3, 4),
        ("det([[x, 0, 0], [0, x, 0], [0, 0, 3]])", 0, 0, 6),
        ("det([[1 + x, 2], [2, 4 + x]])", 0, 5, 2),
        ("eigvalsh(diag([1, 1, 3]) + x * ones((3, 3)))[2]", 0, 1, 2),
        ("svd(diag([3, 1, 1]) + x * ones((3, 3)), compute_uv=False)[0]", 0, 1, 2),
        ("sum(eigvalsh([[1, x], [x, 1]])^2)", 0, 0, nan),
        ("sum((eigvalsh([[1, x], [x, 1]]) - 1)^2)", 0, 0, nan),
        ("w, V = eigh([[1, x], [x, 1]])\n((V * log(w)) @ V.T)[0, 1]", 0, nan, nan),
        ("w, V = eigh([[1, x], [x, 1]])\n((V * sqrt(w)) @ V.T)[0, 1]", 1e-15, nan, nan),
        ("sum(qr([[1, 1], [1, 1 + x], [1, 1]])[0])", 0, nan, nan),
    ],
)
def test_derivatives_at_singular_points(grad, expr, x, slope, curvature):
    np.testing.assert_allclose(grad(expr, x=x)[1:], [slope, curvature], atol=1e-14)


def test_an_eigenvector_has_a_slope_although_other_values_are_repeated(grad):
    slope = grad("V = eigh(diag([1, 1, 3]) + x * ones((3, 3)))[1]\nV[0, 2] * V[2, 2]", x=0)[1]
    assert slope == pytest.approx(0.5)


def test_tails_far_beyond_underflow(grad):
    expr = "[student_t_lcdf(-y, 3, 0, 1), student_t_lpdf(y, 3, 0, 1), cauchy_lpdf(y, 0, 1), gamma_lccdf(1e5, 1, 1)]"
    log_t, scale = np.log(1e200), stats.t.logpdf(0, 3) + 2 * np.log(3)
    expected = [scale - np.log(3) - 3 * log_t, scale - 4 * log_t, -np.log(np.pi) - 2 * log_t, -1e5]
    np.testing.assert_allclose(grad(expr, "", y=1e200)[0], expected, rtol=1e-13)


def test_native_code_agrees(native_url, http):
    """The last point is beyond what native code computes, so there the plain plan takes the call."""
    expr = """
M = outer(x, [1, -2, 0.5]) + eye(3)
special = log2(x) + log10(x) + cbrt(x) + asinh(x) + acosh(x + 1) + atanh(x / 9) + gamma(x) + erfinv(x / 9) + i1(x)
special += erfcx(4 * x) + log_ndtr(-5 * x) + ndtri(x / 9) + xlog1py(x, x) + lbeta(x, 20 * x) + hypot(x, 1) + i0(x)
tails = gamma_lccdf(t * x, 2.5, 1) + student_t_lcdf(-t * x, 300, 0, 1) + gammainc(2, x) + betainc(2, 3, x / 9)
sum(special + tails) + det(M) + sum(expm(M)) + sum(qr(M[:, :2])[0]) + sum(qr(M[:2])[1])
"""
    for t in (1.0, 900.0):
        body = {"expr": expr, "inputs": {"x": [0.3, 0.9, 2.0], "t": t}, "wrt": "x"}
        plain, native = (http.post(f"{url}/v1/grad", json=body).json() for url in ("", native_url))
        assert native["value"] == pytest.approx(plain["value"], rel=1e-12)
        np.testing.assert_allclose(native["gradients"]["x"], plain["gradients"]["x"], rtol=1e-11)


@pytest.mark.parametrize(
    ("expr", "words"),
    [
        ("zeros(-1)", "size -1"),
        ("eye(2.5)", "whole 2.5"),
        ("arange(0, 1, 0)", "step"),
        ("sort(v, 1)", "axis range"),
        ("repeat(v, [1, 2])", "3 counts"),
        ("pad(v, 1, 'mirror')", "reflect mirror"),
        ("pad(v, None)", "pad_width number"),
        ("bincount(v - 2)", "-1"),
        ("interp(1, v, [1, 2])", "[3] [2]"),
        ("cross(v, [1, 2])", "3 2"),
        ("norm(v, 'fro')", "fro"),
        ("lstsq(eye(2), v)", "2 rows"),
        ("multi_normal_lpdf(v, 0, eye(2))", "Sigma [2, 2]"),
    ],
)
def test_a_mistake_is_named(http, expr, words):
    reply = http.post("/v1/grad", json={"expr": expr, "inputs": {"v": [1, 2, 3]}}).json()
    assert reply["code"] == "INVALID_ARGUMENT"
    assert all(word in reply["detail"].split("`")[-1] for word in words.split()), reply


def test_the_listing_has_every_function_with_a_sentence(http):
    listed = {entry["name"]: entry for entry in http.get("/v1/library").json()["functions"]}
    assert {*FUNCTIONS, "ode", "len"} <= listed.keys()
    assert all(entry["doc"].endswith(".") for entry in listed.values())
    assert listed["root"]["signature"] == "root(f, x0)"


def test_a_graph_is_drawn_for_the_values_that_decide_its_shapes(http):
    body = {"expr": "ones(n) * x", "shapes": {"n": [], "x": []}}
    assert http.post("/v1/graph", json=body).status_code == 400
    assert http.post("/v1/graph", json=body | {"values": {"n": 3}}).json()["nodes"][-1]["shapes"] == [[3]]


def test_a_star_import_leaves_python_s_float_and_int():
    names = {}
    exec("from tapewire.client import *", names)
    assert {"float", "int"}.isdisjoint(names) and names["zeros"] is tw.zeros


async def test_functions_without_tensors_in_a_traced_function(ctx):
    f = ctx.function(lambda x, scale: tw.normal_lpdf(x, 0, scale) + tw.ndtr(tw.float(tw.arange(2)).astype(x.dtype)))
    found = await f(np.ones(2, "float32"), 2.0)
    np.testing.assert_allclose(found, np.float32(stats.norm.logpdf(1, 0, 2) + special.ndtr([0, 1])), 1e-6, strict=True)


def test_what_is_made_from_numbers_widens_no_float32_formula(http):
    expr = "x * zeros(2) + linspace(0, 1, 2) + full(2, 1.5) + diag([1, 2]) + normal_lpdf(0, 0, 1) + float(x > 0)"
    body = {"expr": expr, "inputs": {"x": [1, 2]}, "dtype": "float32"}
    assert http.post("/v1/grad?encoding=base64", json=body).json()["value"]["dtype"] == "float32"


def test_a_mask_that_is_moved_is_still_a_mask(grad):
    assert grad("sum(y[flip(y > 2)]) + sum(y[roll(y > 2, 2)])", "", y=[1, 2, 4])[0] == 3


def test_student_s_with_infinite_degrees_of_freedom_is_the_normal(grad):
    calls = [f"student_t_{kind}(x, inf, 1, 2) / normal_{kind}(x, 1, 2)" for kind in ("lpdf", "lcdf", "lccdf")]
    (found,) = grad(f"[{', '.join(calls)}]", "", x=[-60, -3, 0.5, 1, 2, 9])
    np.testing.assert_allclose(found, 1, rtol=1e-11)
