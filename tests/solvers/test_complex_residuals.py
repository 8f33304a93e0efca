"""An impedance spectrum, fitted and sampled, against SciPy on its real and imaginary parts."""

import json

import numpy as np
import pytest
from scipy import optimize
from support import answer, problem

from tapewire.app.cli import main

MODEL = "Rs + Rp / (1 + Rp * Q * (2j * pi * f)^n)"
START = {"Rs": 10.0, "Rp": 100.0, "Q": 1e-4, "n": 0.9}
F = np.geomspace(0.1, 1e5, 25)


def impedance(rs, rp, q, n):
    return rs + rp / (1 + rp * q * (2j * np.pi * F) ** n)


Z = impedance(20, 250, 2e-5, 0.8) + np.random.default_rng(0).normal(size=(25, 2)) @ [1, 1j]


@pytest.fixture(scope="module")
def expected():
    found, covariance = optimize.curve_fit(
        lambda _, *p: impedance(*p).view(float), F, Z.view(float), [20, 250, 2e-5, 0.8], xtol=1e-14, ftol=1e-14
    )
    return found, np.sqrt(np.diag(covariance))


def assert_estimates(reply, expected):
    assert reply["converged"] and reply["dof"] == 2 * len(F) - 4
    np.testing.assert_allclose(list(reply["solution"].values()), expected[0], 1e-6)
    np.testing.assert_allclose(list(reply["std_errors"].values()), expected[1], 1e-3)


def request(expr, **fields):
    data = {"f": F.tolist(), "Z": {"value": Z.real.tolist(), "imag": Z.imag.tolist()}}
    return {"expr": expr, "inputs": START | data, "wrt": list(START)} | fields


def test_fit_from_json(http, expected):
    assert_estimates(answer(http.post("/v1/fit", json=request(f"{MODEL} - Z"))), expected)


def test_fit_from_a_file_with_two_columns(url, tmp_path, capfd, expected):
    np.savetxt(path := tmp_path / "z.csv", np.c_[F, Z.real, Z.imag], delimiter=",", header="f,real,imag", comments="")
    starts = [f"--start={name}={x}" for name, x in START.items()]
    main(["fit", f"{MODEL} - (real + 1j * imag)", "--data", str(path), *starts, "--json", "--url", url])
    assert_estimates(json.loads(capfd.readouterr().out), expected)


@pytest.mark.slow
def test_minimize_and_sample(blocking, expected):
    data, squares = {"f": F, "Z": Z}, f"sum(abs({MODEL} - Z)^2)"
    start = dict(zip(START, expected[0] * 1.05, strict=True))
    found = blocking.minimize(squares, start, data)
    np.testing.assert_allclose(list(found.solution.values()), expected[0], 1e-5)
    others = {name: x for name, x in found.solution.items() if name != "Rs"}
    draws = blocking.sample(f"-{squares} / 2", {"Rs": 19}, data | others, chains=2, warmup=100, seed=1).draws["Rs"]
    assert (draws.mean(), draws.std()) == pytest.approx((expected[0][0], len(F) ** -0.5), abs=0.03)


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("fit", request("Z - Rs", wrt=["Z"]), "a + 1j * b"),
        ("fit", request(f"model = {MODEL}; model - Z", report=["model"]), "'model' must be real"),
        ("minimize", request(f"sum(({MODEL} - Z)^2)"), "value must be real"),
        ("sample", request(f"-sum(({MODEL} - Z)^2)"), "value must be real"),
    ],
)
def test_refusals(http, route, body, words):
    problem(http.post(f"/v1/{route}", json=body), "INVALID_ARGUMENT", words)
