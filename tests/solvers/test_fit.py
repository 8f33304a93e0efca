"""Least squares against SciPy's curve_fit and closed forms, and what it says when there is no good answer."""

import numpy as np
import pytest
from scipy import optimize
from support import answer, problem

close = np.testing.assert_allclose
LINE = {
    "expr": "a * x + b - y",
    "inputs": {"a": 0, "b": 0, "x": [1, 2, 3, 4], "y": [1.1, 1.9, 3.2, 3.9]},
    "wrt": ["a", "b"],
}


def numbers(value):
    return np.array(value, object).astype(float)


def fit(http, **request):
    return answer(http.post("/v1/fit", json=request))


# Each has its truth, a poor start, its x and its noise.
CURVES = {
    "b[0] * (1 - exp(-b[1] * x))": ([214, 0.55], [1, 1], np.array([1.0, 2, 3, 5, 7, 10]), 10),
    "b[0] * exp(b[1] / (x + b[2]))": ([0.0056, 6181, 345], [2, 400_000, 25_000], np.arange(50.0, 130, 5), 2),
    "b[0] * (b[1] + x)**(-1 / b[2])": ([-2523, 46.7, 0.93], [-2000, 50, 0.8], np.linspace(7, 12, 150), 0.002),
    "b[0] / (1 + exp(b[1] - b[2] * x))": ([72, 2.6, 0.067], [100, 1, 0.1], np.linspace(9, 79, 9), 1),
    "b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4])": (
        [0.375, 1.94, -1.46, 0.0129, 0.0221],
        [0.5, 1.5, -1, 0.01, 0.02],
        np.arange(0.0, 330, 10),
        0.001,
    ),
    "b[0] * x / (b[1] + x)": ([3e9, 2e-9], [1e9, 1e-8], np.geomspace(1e-10, 1e-7, 12), 1e8),
}


@pytest.mark.parametrize("model", CURVES)
def test_a_curve_from_a_poor_start(http, model):
    truth, start, x, noise = CURVES[model]

    def curve(x, *scaled):
        return eval(model, {"exp": np.exp, "b": np.multiply(scaled, truth), "x": x})

    y = curve(x, *np.ones(len(truth))) + np.random.default_rng(0).normal(0, noise, len(x))
    best, covariance = optimize.curve_fit(
        curve, x, y, np.ones(len(truth)), method="trf", jac="cs", ftol=1e-15, gtol=None
    )
    found = fit(http, expr=f"{model} - y", inputs={"b": start, "x": x.tolist(), "y": y.tolist()}, wrt="b")
    assert (found["converged"], found["warnings"], found["dof"]) == (True, [], len(x) - len(truth))
    close(found["solution"]["b"], best * truth, 1e-5)
    close(found["covariance"]["b"]["b"], covariance * np.outer(truth, truth), 1e-3)


def test_residuals_that_vanish(http):
    x = np.linspace(0, 1, 20)
    inputs = {"a": 1, "k": 1, "c": 1, "x": x.tolist(), "y": (3 * np.exp(-2 * x)).tolist()}
    found = fit(http, expr="a * exp(-k * x) + c - y", inputs=inputs, wrt=["a", "k", "c"])
    assert (found["converged"], found["warnings"]) == (True, [])
    close(list(found["solution"].values()), [3, 2, 0], atol=1e-12)


def test_a_product_is_determined_though_its_factors_are_not(http):
    request = {"expr": "slope = a * c\nslope * x + b - y", "wrt": ["a", "c", "b"], "report": "slope"}
    found = fit(http, **request, inputs=LINE["inputs"] | {"a": 1, "c": 2})
    best, covariance = np.polyfit(LINE["inputs"]["x"], LINE["inputs"]["y"], 1, cov=True)
    close([found["solution"][name] for name in ("slope", "b")], best)
    close(
        numbers([found["std_errors"][name] for name in ("a", "c", "slope", "b")]),
        [np.nan] * 2 + [*np.diag(covariance) ** 0.5],
    )
    assert "`a` and `c`" in found["warnings"][0]


@pytest.mark.parametrize("bounds", [{"upper": {"a": 0.5}}, {"lower": {"a": 0.5}, "upper": {"a": 0.5}}])
def test_an_unknown_on_its_bound_is_fixed_there(http, bounds):
    found = fit(http, **LINE | bounds | {"inputs": LINE["inputs"] | {"a": 0.5 * len(bounds) - 0.5}})
    rest = np.array(LINE["inputs"]["y"]) - 0.5 * np.array(LINE["inputs"]["x"])
    assert (found["converged"], found["solution"]["a"], found["std_errors"]["a"]) == (True, 0.5, "NaN")
    close([found["solution"]["b"], found["std_errors"]["b"]], [rest.mean(), rest.std(ddof=1) / 2])
    assert "`a` ended on a bound" in found["warnings"][0]


def test_a_start_on_a_bound_leaves_it(http):
    close(fit(http, **LINE, lower={"a": 0})["solution"]["a"], 0.97)


def test_a_small_estimate_is_not_on_its_bound(http):
    x, y = np.array(LINE["inputs"]["x"]) * 1e9, LINE["inputs"]["y"]
    found = fit(http, **LINE | {"inputs": {"a": 1, "b": 0, "x": x.tolist(), "y": y}}, lower={"a": 0})
    assert (found["converged"], found["warnings"]) == (True, [])
    close(list(found["std_errors"].values()), np.diag(np.polyfit(x, y, 1, cov=True)[1]) ** 0.5)


@pytest.mark.parametrize(
    ("expr", "start", "fields", "solution"),
    [
        ("exp(-k * t) - 0.5^t", 1000, {}, np.log(2)),
        ("k^2 * t - 4 * t", 0, {"lower": {"k": 0}}, 2),
        ("[k, 1 - k^2] + 0 * t", 0, {}, 0.5**0.5),
    ],
)
def test_a_start_with_no_slope_is_left(http, expr, start, fields, solution):
    found = fit(http, expr=expr, inputs={"k": start, "t": [1, 2]}, wrt="k", **fields)
    assert (found["converged"], found["warnings"]) == (True, [])
    close(found["solution"]["k"], solution, 1e-6)


def test_a_sum_of_squares_in_one_unknown_gets_a_hint(http):
    found = fit(http, **LINE | {"expr": "sum((a * x + b - y)^2)", "wrt": "a"})
    assert "leave out the sum" in found["warnings"][-1]


def test_running_out_of_iterations_is_an_answer(http):
    inputs = {"a": 1, "k": 1, "x": [1, 2, 3, 5], "y": [109, 149, 149, 191]}
    found = fit(http, expr="a * (1 - exp(-k * x)) - y", inputs=inputs, wrt=["a", "k"], max_iterations=2)
    assert (found["converged"], found["iterations"]) == (False, 2)
    assert "max_iterations" in found["message"]


def test_missing_data_that_is_masked(http):
    inputs = LINE["inputs"] | {"x": [1, "NaN", 3, 4]}
    found = fit(http, **LINE | {"expr": "where(isnan(x), 0, a * x + b - y)", "inputs": inputs})
    close(list(found["solution"].values()), np.polyfit([1, 3, 4], [1.1, 3.2, 3.9], 1))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"wrt": []}, ["'wrt'", "unknowns"]),
        ({"wrt": ["aa"]}, ["'aa'", "no input"]),
        ({"lower": {"x": 0}}, ["'x'", "not in 'wrt'"]),
        ({"lower": {"a": 1}}, ["`a` starts at 0", "outside"]),
        ({"lower": {"a": 1}, "upper": {"a": -1}}, ["above the upper"]),
        ({"lower": {"a": [0, 0]}}, ["lower", "broadcast"]),
        ({"report": ["slope"]}, ["no statement 'slope'"]),
        ({"expr": "sum((a * x + b - y)^2)"}, ["residuals", "minimize"]),
        ({"expr": "rate = sqrt(a)\nrate * x + b - y"}, ["not finite at the start", "sqrt(a)", "`rate`"]),
    ],
)
def test_a_mistake_is_named(http, change, words):
    problem(http.post("/v1/fit", json=LINE | change), "INVALID_ARGUMENT", *words)


def test_a_saddle_is_not_taken_for_a_solution(http):
    """From 1 and 1, the first step lands on 0 and 0, where the Jacobian vanishes."""
    x, y = np.array([0, 1, 2, 3, 4, 6]), np.array([10.1, 6, 3.8, 2.1, 1.4, 0.5])
    for start in (0, 1):
        inputs = {"a": start, "b": start, "x": x.tolist(), "y": y.tolist()}
        found = fit(http, expr="a * b * x - y", inputs=inputs, wrt=["a", "b"])
        close(found["solution"]["a"] * found["solution"]["b"], x @ y / (x @ x), 1e-6)
