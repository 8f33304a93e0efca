"""Minimisation and Laplace's approximation, against closed forms and dense linear algebra."""

import threading

import numpy as np
import pytest
from scipy import optimize, sparse, special
from support import Caller, answer, do, problem

from tapewire.solvers.fitting.elimination import Elimination

close = np.testing.assert_allclose


def minimize(http, expr, wrt, inputs, **fields):
    inputs = {name: np.asarray(value).tolist() for name, value in inputs.items()}
    return answer(http.post("/v1/minimize", json={"expr": expr, "inputs": inputs, "wrt": wrt.split(), **fields}))


def test_a_likelihood_with_unknowns_of_very_different_scales(http):
    rng = np.random.default_rng(0)
    design = np.stack([np.ones(50), 2000 + np.arange(50), rng.normal(0, 1e-6, 50), rng.normal(0, 1e6, 50)], 1)
    y = design @ [-40, 0.02, 1e6, 1e-6] + rng.normal(size=50)
    expr = "variance = s^2\nsum((y - X @ b)^2) / (2 * variance) + 50 * log(s)"
    inputs = {"X": design, "y": y, "b": np.zeros(4), "s": 1}
    found = minimize(http, expr, "b s", inputs, lower={"s": 0}, errors=True, report="variance")
    scales = np.linalg.norm(design, axis=0)
    best, (squares,), *_ = np.linalg.lstsq(design / scales, y)
    assert (found["converged"], found["warnings"]) == (True, [])
    close(found["solution"]["b"], best / scales, 1e-8)
    close(
        found["covariance"]["b"]["b"],
        np.linalg.inv((design / scales).T @ (design / scales)) / np.outer(scales, scales) * squares / 50,
        1e-6,
    )
    close([found["solution"]["variance"], found["std_errors"]["variance"]], np.array([1, 0.2]) * squares / 50)


@pytest.mark.parametrize(
    ("expr", "start", "solution"),
    [
        ("100 * (x[1] - x[0]^2)^2 + (1 - x[0])^2", [-1.2, 1], [1, 1]),
        ("1e-20 * (x - 3)^2", 0, 3),
        ("1e9 + (x - 3)^2", 0, 3),
        ("(x - 2)^4", 0, 2),
        ("x^2", 5, 0),
        ("cos(x) + x / 1e9", 0, -np.pi),
        ("1e6 * x - log(x)", 1, 1e-6),
        ("x[0]^2 + (x[1]^2 - 1)^2", [1, 0], [0, 1]),
        ("x^6 - x^4", 0, (2 / 3) ** 0.5),
        ("(exp(-x) - 0.5)^2", 1000, np.log(2)),
        ("root(lambda u: u^2 - x, 1) + 0.0001 / x", 9, (2e-4) ** (2 / 3)),
    ],
)
def test_it_finds_the_minimum(http, expr, start, solution):
    found = minimize(http, expr, "x", {"x": start})
    assert found["converged"], found
    close(np.abs(found["solution"]["x"]), np.abs(solution), 1e-5, 1e-12)


@pytest.mark.parametrize(
    ("expr", "start"),
    [
        ("x", 0),
        ("-x^2", 1),
        ("exp(x)", 0),
        ("abs(x - 0.3) + x / 3", 1),
        ("sum(x)", [0] * 500),
        ("x[0]^2 + x[1]", [1, 1]),
        ("x^3", 0),
    ],
)
def test_it_does_not_claim_a_minimum_where_the_gradient_is_not_small(http, expr, start):
    found = minimize(http, expr, "x", {"x": start})
    assert not found["converged"] and len(found["warnings"]) == 1, found


def test_a_corner_is_not_taken_for_a_plateau(http):
    assert "corner in `x`" in minimize(http, "1 + abs(x - 1)", "x", {"x": 1})["warnings"][0]
    assert "cannot determine `x`" in minimize(http, "abs(x) + abs(x - 2)", "x", {"x": 1})["warnings"][0]


def test_a_small_estimate_is_not_on_its_bound(http):
    found = minimize(http, "25e9 * r - 25 * log(r)", "r", {"r": 1}, lower={"r": 0}, errors=True)
    assert (found["converged"], found["warnings"]) == (True, [])
    close([found["solution"]["r"], found["std_errors"]["r"]], [1e-9, 2e-10], 1e-6)


def test_a_crest_on_a_bound_is_left(http):
    close(minimize(http, "(x^2 - 1)^2", "x", {"x": 0}, lower={"x": 0})["solution"]["x"], 1)


def test_bounds_among_many_unknowns(http):
    target = np.linspace(-1, 1, 1000)
    weights = np.geomspace(1e-4, 1e4, 1000)
    found = minimize(http, "sum(w * (x - t)^2)", "x", {"x": np.ones(1000), "t": target, "w": weights}, lower={"x": 0})
    assert found["converged"]
    close(found["solution"]["x"], np.maximum(target, 0), atol=1e-5)
    assert "492 more" in found["warnings"][0]


def _pattern(kind, rng):
    rows = np.arange(600)
    factors = {
        "one factor": [rows // 3],
        "nested": [rows // 2, 300 + rows // 20],
        "crossed": [rng.integers(0, 250, 600), 250 + rng.integers(0, 80, 600)],
        "a chain": [rows, rows + 1],
    }[kind]
    design = sparse.coo_array(
        (rng.normal(size=600 * len(factors)), (np.tile(rows, len(factors)), np.concatenate(factors)))
    )
    return sparse.csr_array(design.T @ design + sparse.eye_array(design.shape[1]))


@pytest.mark.parametrize("kind", ["one factor", "nested", "crossed", "a chain"])
def test_elimination_agrees_with_dense_algebra(kind):
    rng = np.random.default_rng(0)
    matrix = _pattern(kind, rng)
    dense = matrix.toarray()
    rows, columns = np.nonzero(dense)
    elimination = Elimination(rows, columns, len(dense), 1 << 30)
    factor, side = elimination.factored(dense[rows, columns]), rng.normal(size=len(dense))
    assert elimination.levels
    close(factor.log_determinant(), np.linalg.slogdet(dense)[1])
    close(factor.solve(side), np.linalg.solve(dense, side), atol=1e-12)
    close(factor.selected_inverse(), np.linalg.inv(dense)[rows, columns], atol=1e-12)
    assert elimination.factored((dense - 1.5 * np.eye(len(dense)) * dense.diagonal().min())[rows, columns]) is None


def test_crossed_effects_of_a_logistic_model(http):
    rng = np.random.default_rng(1)
    g, h = rng.integers(0, 70, 700), rng.integers(0, 8, 700)
    y = rng.random(700) < special.expit(0.5 + rng.normal(size=70)[g] + rng.normal(size=8)[h])
    design = np.hstack([np.eye(70)[g], np.eye(8)[h]])

    def laplace(x):
        spreads, u = np.repeat(x[1:], [70, 8]), np.zeros(78)
        for _ in range(9):
            p = special.expit(x[0] + design @ u)
            hessian = design.T * (p * (1 - p)) @ design + np.diag(spreads**-2.0)
            u -= np.linalg.solve(hessian, design.T @ (p - y) + u / spreads**2)
        logits = x[0] + design @ u
        joint = np.sum(np.logaddexp(0, logits) - y * logits) + np.sum((u / spreads) ** 2 / 2 + np.log(spreads))
        return joint + np.linalg.slogdet(hessian)[1] / 2

    expr = """z = m + u[g] + v[h]
sum(softplus(z) - y * z) + sum((u / s[0])^2 / 2 + log(s[0])) + sum((v / s[1])^2 / 2 + log(s[1])) + 39 * log(2 * pi)"""
    inputs = {"m": 0, "s": [1, 1], "u": np.zeros(70), "v": np.zeros(8), "g": g, "h": h, "y": y.astype(float)}
    found = minimize(http, expr, "m s", inputs, random=["u", "v"], lower={"s": 0}, errors=True)
    x = np.array([found["solution"]["m"], *found["solution"]["s"]])
    assert (found["converged"], len(found["solution"]["v"])) == (True, 8)
    close(found["value"], laplace(x), 1e-12)

    def slope(x):
        return np.array([(laplace(x + step) - laplace(x - step)) / 2e-4 for step in np.eye(3) * 1e-4])

    close(slope(x), 0, atol=1e-5)
    errors = np.diag(np.linalg.inv(optimize.approx_fprime(x, slope, 1e-4))) ** 0.5
    close([found["std_errors"]["m"], *found["std_errors"]["s"]], errors, 1e-3)


GROUPED = "mean = m + u\nsum((y - mean[:, None])^2) / 2 + sum((u / tau)^2 / 2 + log(tau))"


def test_a_reported_random_effect_has_its_own_uncertainty_too(http):
    y = np.random.default_rng(0).normal(size=(30, 4)) + np.linspace(-3, 3, 30)[:, None]
    inputs = {"y": y, "m": 0, "u": np.zeros(30), "tau": 2}
    found = minimize(http, GROUPED, "m", inputs, random="u", errors=True, report="mean")
    joint = np.linalg.inv(np.block([[120, np.full(30, 4)], [np.full((30, 1), 4), np.eye(30) * 4.25]]))
    close(found["std_errors"]["mean"], np.sqrt(joint[0, 0] + 2 * joint[0, 1:] + joint.diagonal()[1:]), 1e-6)


def test_a_variance_that_vanishes_ends_on_its_bound(http):
    inputs = {"y": np.tile([1.0, -1], (20, 2)), "m": 1, "u": np.zeros(20), "tau": 1}
    found = minimize(http, GROUPED, "m tau", inputs, random="u", lower={"tau": 0}, errors=True)
    assert (found["converged"], found["std_errors"]["tau"]) == (True, "NaN"), found
    close(found["std_errors"]["m"], 80**-0.5, 1e-5)


@pytest.mark.parametrize("unit", [10, 100])
def test_a_variance_vanishes_in_any_units(http, unit):
    y = np.random.default_rng(0).normal(size=(20, 4))
    expr = "-sum(normal_lpdf(y, u[:, None], s)) - sum(normal_lpdf(u, 0, tau))"
    inputs = {"y": unit * (y - y.mean(1, keepdims=True) / 2), "s": 1, "tau": 1, "u": np.zeros(20)}
    found = minimize(http, expr, "s tau", inputs, random="u", lower={"s": 0, "tau": 0})
    assert found["converged"] and "`tau` ended on a bound" in found["warnings"][0]


def test_a_correlation_ends_on_its_bound(http):
    """At 1, where this density is undefined, the model is one with a single effect."""
    rng, x = np.random.default_rng(0), np.arange(6.0)
    noise = rng.normal(size=(20, 6))
    noise -= np.polyval(np.polyfit(x, noise.T, 1), x[:, None]).T
    inputs = {"y": rng.normal(size=(20, 1)) * (1 + x / 5) + noise, "x": x, "s": 1, "t": [1, 1], "u": np.zeros(20)}
    common = "-sum(normal_lpdf(y, u[:, None] + v[:, None] * x, s)) - sum(normal_lpdf(u, 0, t[0]))"
    single = minimize(http, f"v = t[1] / t[0] * u\n{common}", "s t", inputs, random="u", errors=True)
    expr = f"{common} - sum(normal_lpdf(v, r * t[1] / t[0] * u, t[1] * sqrt(1 - r^2)))"
    fields = {"random": ["u", "v"], "lower": {"s": 0, "t": 0, "r": -1}, "upper": {"r": 1}, "errors": True}
    found = minimize(http, expr, "s t r", inputs | {"r": 0, "v": np.zeros(20)}, **fields)
    assert found["converged"] and "`r` ended on a bound" in found["warnings"][0]
    for field in ("solution", "std_errors"):
        close(found[field]["t"], single[field]["t"], 1e-3)


def test_errors_with_random_effects_follow_a_predictors_units(http):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10, 4))
    expr = "z = b * x + u[:, None]\nsum(exp(z) - y * z) + sum(u^2)"
    inputs = {"y": rng.poisson(np.exp(x)), "b": 0, "u": np.zeros(10)}
    plain, large = (minimize(http, expr, "b", inputs | {"x": x * unit}, random="u", errors=True) for unit in (1, 1e8))
    close(large["std_errors"]["b"] * 1e8, plain["std_errors"]["b"], 1e-5)


def test_a_random_effect_with_no_density_is_named(http):
    request = {"expr": "(m - 1)^2 + u[0]^2", "inputs": {"m": 0, "u": [0, 0]}, "wrt": "m", "random": "u"}
    problem(http.post("/v1/minimize", json=request), "INVALID_ARGUMENT", "`u[1]`", "density")


def test_a_timeout_or_a_cancel_ends_it_and_frees_its_memory(http, caller):
    caller.run(do("function", name="f", params=["x"], expr="sum(cumsum(cumsum(x - 1))^2)"))
    slow = {"inputs": {"x": [0] * 30_000}, "wrt": "x", "max_iterations": 10**9}
    problem(caller.post("/functions/f/minimize?timeout_s=0.3", **slow), "DEADLINE_EXCEEDED")
    canceller = threading.Timer(0.5, caller.post, ["/cancel"])
    canceller.start()
    problem(caller.post("/functions/f/minimize", **slow), "CANCELLED")
    canceller.join()


def test_a_covariance_past_the_memory_limit_is_refused(http):
    context = Caller(http, memory_limit_bytes=20 << 20)
    context.run(do("function", name="f", params=["x"], expr="sum((x - 1)^2)"))
    request = {"inputs": {"x": [0] * 20_000}, "wrt": "x"}
    problem(context.post("/functions/f/minimize", **request, errors=True), "RESOURCE_EXHAUSTED", "covariance")
    for _ in range(4):  # each takes 8 MB, and gives it back
        assert answer(context.post("/functions/f/minimize", **request))["converged"]
    http.delete(context.path)
