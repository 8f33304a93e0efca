"""Sampling, against distributions whose moments are known."""

import threading

import numpy as np
import pytest
from scipy import special, stats
from support import answer, do, problem


def request(expr, inputs, **fields):
    return {"expr": expr, "inputs": inputs, "wrt": list(inputs), "seed": 1, "warmup": 300, "draws": 500} | fields


def sample(http, expr, inputs, **fields):
    return answer(http.post("/v1/sample", json=request(expr, inputs, **fields), timeout=60))


def assert_moments(summary, mean, sd):
    assert (np.abs(np.subtract(summary["mean"], mean)) < 4 * np.divide(sd, np.sqrt(summary["ess_bulk"]))).all()
    np.testing.assert_allclose(summary["sd"], sd, rtol=0.15)


def test_each_kind_of_bound_is_the_support(http):
    lower, upper = ["-Infinity", 1, "-Infinity", -0.5, 2], ["Infinity", "Infinity", -1, 3, 2]
    # At the default target_accept, some seeds give a divergence.
    fields = {"lower": {"x": lower}, "upper": {"x": upper}, "target_accept": 0.9}
    reply = sample(http, "-sum(x^2) / 2", {"x": [0, 1, -1, 3, 2]}, **fields)
    draws, exact = np.array(reply["draws"]["x"]), stats.truncnorm(np.float64(lower[:4]), np.float64(upper[:4]))
    assert draws.shape == (4, 500, 5) and (draws[..., 4] == 2).all() and reply["warnings"] == []
    summary = {field: np.float64(values[:4]) for field, values in reply["summary"]["x"].items()}
    assert_moments(summary, exact.mean(), exact.std())
    np.testing.assert_allclose([summary[q] for q in ("q5", "q50", "q95")], exact.ppf([[0.05], [0.5], [0.95]]), atol=0.2)


def test_correlations_are_learnt(http):
    """With a diagonal mass matrix, there are far fewer effective draws."""
    reply = sample(http, "normal_lpdf(a, 1, 2) + normal_lpdf(b, a, 0.01)", {"a": 0, "b": 0})
    assert_moments(reply["summary"]["b"], 1, 2)
    assert reply["summary"]["b"]["ess_bulk"] > 1200 and reply["warnings"] == []


def test_scales_far_apart_and_a_reported_statement(http):
    expr = "ratio = [a / b, b]\nnormal_lpdf(a, 3e6, 1e5) + normal_lpdf(b, 2e-6, 1e-8)"
    reply = sample(http, expr, {"a": 1, "b": 1}, report=["ratio"])
    assert_moments(reply["summary"]["a"], 3e6, 1e5)
    assert_moments(reply["summary"]["b"], 2e-6, 1e-8)
    a, b, ratio = (np.array(reply["draws"][name]) for name in ("a", "b", "ratio"))
    np.testing.assert_allclose(ratio, np.stack([a / b, b], -1), rtol=1e-14)


def test_no_chain_starts_up_a_cliff(http):
    """With a flat prior on its logarithm, a Poisson rate has a gamma distribution."""
    reply = sample(http, "poisson_log_lpmf(30, 2000 * b)", {"b": 0})
    assert_moments(reply["summary"]["b"], special.digamma(30) / 2000, special.polygamma(1, 30) ** 0.5 / 2000)
    assert reply["summary"]["b"]["ess_bulk"] > 400


def test_a_gradient_that_needs_its_masks_in_half_of_the_space(http):
    reply = sample(http, "where(x > 0, -sqrt(x)^4 / 2, -x^2 / 2)", {"x": 1})
    assert reply["divergences"] == 0
    assert_moments(reply["summary"]["x"], 0, 1)


def test_a_point_where_the_function_fails_has_no_density(http):
    reply = sample(http, "8 * log(cholesky([[1, r], [r, 1]])[1, 1])", {"r": 0.1}, draws=1000)
    assert reply["divergences"] > 0
    assert_moments(reply["summary"]["r"], 0, stats.beta(5, 5, -1, 2).std())


def test_a_density_with_a_flat_top(http):
    reply = sample(http, "-maximum(abs(x) - 1, 0)^2 / 2", {"x": 1.5}, draws=1000)
    tails = np.sqrt(2 * np.pi)
    assert_moments(reply["summary"]["x"], 0, np.sqrt((2 / 3 + 2 * tails + 4) / (2 + tails)))


def test_the_seed_in_the_answer_gives_the_same_draws_to_the_last_bit(http):
    asked = {"expr": "-sum(log1p(exp(x)) + cumsum(x)^2)", "inputs": {"x": [0.5] * 40}, "warmup": 50, "draws": 20}
    first, other = (sample(http, **asked, seed=None) for _ in range(2))
    assert sample(http, **asked, seed=first["seed"]) == first
    assert other["draws"] != first["draws"]


def test_a_function_of_a_context_and_a_single_chain(caller):
    caller.run(do("function", name="f", params=["x"], expr="-(x - 3)^2 / 8"))
    reply = answer(caller.post("/functions/f/sample", inputs={"x": 0}, wrt="x", chains=1, seed=2, keep_draws=False))
    assert "draws" not in reply and reply["summary"]["x"]["r_hat"] < 1.02
    assert_moments(reply["summary"]["x"], 3, 2)


@pytest.mark.parametrize(
    ("expr", "inputs", "fields", "said"),
    [
        ("logaddexp(-(x / 0.002 - 50)^2, -(x / 0.002 + 50)^2)", {"x": 0}, {"chains": 8}, "r_hat is over 1.01 for `x`"),
        ("log(x) - 9 * x", {"x": 1}, {}, "ended in a divergence"),
        ("-x^2", {"x": 1}, {"draws": 3}, "fewer than 8 draws"),
        ("y = log(x)\n-x^2", {"x": 1}, {"report": "y"}, "At some draws, `y`"),
    ],
)
def test_warnings(http, expr, inputs, fields, said):
    assert said in " ".join(sample(http, expr, inputs, **fields)["warnings"])


@pytest.mark.parametrize(
    ("expr", "inputs", "fields", "code", "said"),
    [
        ("s = log(x)\ns - x", {"x": -1}, {}, "INVALID_ARGUMENT", "`s`"),
        ("-x^2 + 0 * y", {"x": 1, "y": 1}, {}, "INVALID_ARGUMENT", "flat in `y`"),
        ("-x^2", {"x": [1, 2]}, {}, "INVALID_ARGUMENT", "must be a scalar"),
        ("-x^2", {"x": 1}, {"warmup": 0}, "INVALID_ARGUMENT", "warmup"),
        ("-x^2", {"x": 1}, {"draws": 10**9, "chains": 200}, "RESOURCE_EXHAUSTED", "draws of 1 elements"),
    ],
)
def test_mistakes(http, expr, inputs, fields, code, said):
    assert said in problem(http.post("/v1/sample", json=request(expr, inputs, **fields)), code)["detail"]


def test_a_cancel_ends_a_gradient_that_would_never_end(caller):
    expr = "t = 0.0\nwhile x > 1 and t >= 0:\n    t += 1\n-x^2 + 0 * t"
    caller.run(do("function", name="f", params=["x"], expr=expr))
    canceller = threading.Timer(1, caller.post, ["/cancel"])
    canceller.start()
    problem(caller.post("/functions/f/sample", inputs={"x": 0}, wrt="x", warmup=100_000), "CANCELLED")
    canceller.join()
    assert answer(caller.post("/functions/f/sample", inputs={"x": 0}, wrt="x", upper={"x": 0.5}, draws=10))["summary"]
