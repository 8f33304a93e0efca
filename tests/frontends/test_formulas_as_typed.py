"""Formulas as people type and paste them: comparisons as numbers, other alphabets, warnings and hints."""

import numpy as np
import pytest
from support import answer, do, problem

INPUTS = {"x": [-1.0, 0.5, 2.0], "s": 3.0}


def ask(http, expr, inputs=INPUTS, query="", **fields):
    return http.post(f"/v1/grad{query}", json={"expr": expr, "inputs": inputs, **fields})


@pytest.mark.parametrize(
    ("expr", "value"),
    [
        ("(x > 0) + (x > 1)", [0, 1, 2]),
        ("(x > 0) - (x < 0)", [-1, 1, 1]),
        ("-(x > 1)", [0, 0, -1]),
        ("exp(x > 1)", [1, 1, np.e]),
        ("(x > 0) @ (x > 1) + (x > 0) @ (x > 0)", 3),
        ("2^-(x > 0)", [1, 0.5, 0.5]),
        ("abs(x > 0) + sqrt(sum(x > 0))", np.add([0, 1, 1], 2**0.5)),
        ("s / sum(x > 0) + mean(x > 1)", 1.5 + 1 / 3),
        ("s * ((1 < 2) + (1 < 3))", 6),
        ("where(~((x > 0) * (x < 1)) & (x > 0), x, 0)", [0, 0, 2]),
        ("x[sum(x < 1)]", 2),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_comparison_is_a_number_of_the_formulas_dtype(http, expr, value, dtype):
    assert answer(ask(http, expr, query="?encoding=base64", dtype=dtype))["value"]["dtype"] == dtype
    np.testing.assert_allclose(answer(ask(http, expr, dtype=dtype))["value"], value, rtol=1e-6)


def test_a_comparison_or_a_count_on_its_own_stays_one(http):
    assert [ask(http, expr).json()["value"] for expr in ("x > 1", "sum(x > 0)")] == [[False, False, True], 2]
    assert type(ask(http, "sum(x > 0)").json()["value"]) is int


@pytest.mark.parametrize(
    ("expr", "inputs", "value"),
    [
        ("2 × π · r² − 1", {"r": 3}, 18 * np.pi - 1),
        ("−r² + r⁻¹ ÷ 2 – 1.5×10⁻³", {"r": 2}, -3.7515),
        ("(r + 1)³ ⋅ 2^r² + 1e−1", {"r": 1}, 16.1),
        ("√r + √(r + 5)\u00a0+ (r ≤ 4) + (r ≠ 4) + 1/∞", {"r": 4}, 6),
        ("Größe * масса + 長さ + लंबाई", {"Größe": 2, "масса": 3, "長さ": 4, "लंबाई": 5}, 15),
        ("\N{MICRO SIGN} + \N{INCREMENT}t + x₁ + e\u0301", {"μ": 1, "Δt": 2, "x1": 4, "é": 8}, 15),
        ("π + r²", {"π": 1, "r²": 2, "r": 10}, 3),
        ("½ * r² + ¾", {"r": 3}, 5.25),
        ("R² = 1 - r²; R² + 1", {"r": 3}, -7),
    ],
)
def test_a_formula_pasted_from_a_document(http, expr, inputs, value):
    reply = answer(ask(http, expr, inputs, wrt=list(inputs)))
    assert (reply["value"], list(reply["gradients"])) == (pytest.approx(value), list(inputs))


def test_a_dot_in_a_heading_stays_out_of_its_name(caller):
    answer(caller.http.put(f"{caller.path}/columns", content="T (N·m)\n1\n3\n", headers={"content-type": "text/csv"}))
    caller.run(do("function", name="f", params=[], expr="sum(T_N_m)"))
    assert answer(caller.post("/functions/f/grad"))["value"] == 4


def test_a_column_headed_pi_wins_over_the_constant(caller):
    answer(caller.http.put(f"{caller.path}/columns", content="π,r\n1,2\n3,4\n", headers={"content-type": "text/csv"}))
    caller.run(do("function", name="f", params=[], expr="sum(π · r²)"))
    assert answer(caller.post("/functions/f/grad"))["value"] == 52


@pytest.mark.parametrize(
    ("expr", "fields", "words"),
    [
        ("u = s + 1\nv = sqrt(u - 5)\nu * v", {}, ["`sqrt(u - 5)`", "line 2, column 5", "NaN"]),
        ("sum(where(x > 0, log(x), 0)) + acos(s)", {}, ["`acos(s)`"]),
        ("1/(1 + 1/(s - 3)) + exp(300*s)", {}, ["`exp(300*s)`", "infinite"]),
        ("log(1 + exp(300*s)) + 1/(s - 3)", {}, ["`1/(s - 3)`"]),
        ("s * y", {"inputs": {"s": 1, "y": [1, "NaN"]}}, ["input `y`", "NaN"]),
        ("u = s - 3; v = 2*u; exp(s) + sin(sqrt(v))", {"wrt": "s"}, ["slope of `sqrt(v)`", "infinite"]),
        ("cos((s - 3)^0.5) * s", {"wrt": "s"}, ["slope of `(s - 3)^0.5`", "NaN"]),
        ("s * sqrt(s - 3)", {"direction": {"s": 1}}, ["slope of `sqrt(s - 3)`"]),
        ("s^2 + (s - 3)^1.5", {"wrt": "s", "hessian": True}, ["second derivative of `(s - 3)^1.5`"]),
        ("s + log(a)", {"points": [{"a": 1}, {"a": -1}]}, ["points[1]", "`log(a)`"]),
        ("log(-1)", {}, ["`log(-1)`"]),
        ("sum(max(x, 0))", {}, ["`max(x, 0)`", "maximum"]),
        ("s <- 2*x", {}, ["`s <- 2*x`", "assign"]),
        ("h = []\nfor v in x:\n  h += [v * s]\nsum(h)", {}, ["`h += [v * s]`", "does not append"]),
        ("h = [s]\nfor v in x:\n  h = h + [v]\nsum(h)", {}, ["`h = h + [v]`", "does not append"]),
        ("y = s\n + sum(x)", {}, ["y is not used", "brackets"]),
        ("sum((x - y)^2)", {"inputs": {"x": [1, 2], "y": [[1], [2]]}}, ["`x - y`", "[:, 0]"]),
    ],
)
def test_a_warning_quotes_the_piece(http, expr, fields, words):
    for _ in range(2):
        (warning,) = answer(ask(http, expr, **fields))["warnings"]
        assert all(word in warning for word in words), warning


@pytest.mark.parametrize(
    "expr",
    ["sum(where(x > 0, sqrt(x), 0))", "max(x, axis=0)", "sum(x<-0.5) * s", "sum(x[:, None] - x)", "y = s\n-y"],
)
def test_a_sound_formula_has_no_warnings(http, expr):
    assert list(answer(ask(http, expr, wrt=["x", "s"]))) == ["value", "gradients"]


def test_a_function_is_explained_with_the_values_it_had(caller):
    caller.run(
        do("tensor", id="w", value=[-1.0] * 20_000, variable=True),
        do("function", name="f", params=["s"], expr="s * sum(log(w))"),
        do("function", name="g", params=["s"], body=[do("op", op="Log", inputs=["s"], outputs=["y"])], returns=["y"]),
    )
    first, _, second = caller.run(
        do("grad", name="f", inputs={"s": 1}, wrt=["w"]),
        do("op", op="Assign", inputs=["w", 1]),
        do("grad", name="g", inputs={"s": -1}),
    )
    assert "`log(w)`" in first["warnings"][0]
    assert second["warnings"] == ["The value is NaN."]


@pytest.mark.parametrize(
    ("expr", "hint"),
    [
        ("2x", "write * to multiply"),
        ("(s + 1)(s - 1)", "write * to multiply"),
        ("s(s + 1)", "write s*(...)"),
        ("2πs", "write * to multiply"),
        ("2*πs", "write π*s"),
        ("sin x", "write sin(...)"),
        ("sin²(x)", "sin(x)^2"),
        ("y <- 2*x; sum(y)", "assign with ="),
        ("y <- 2*x", "assign with ="),
        ("f(x) = x^2", "right-hand side"),
        ("x %*% x", "@"),
        ("x .* x", "leave out the dot"),
        ("np.exp(x)", "name alone"),
        ("x.sum()", "no methods"),
        ("x.copy()", "leave it out"),
        ("assert s > 0; s", "no checks"),
        ("|x| + 1", "abs(x)"),
        ("x > 0 and x < 1", "(a) & (b)"),
        ("x > 0 && x < 1", "(a) & (b)"),
        ("x > 0 & x < 1", "brackets"),
        ("where(x + 1 = 0, 1, 2)", "=="),
        ("s!", "factorial"),
        ("e^x", "exp(x)"),
        ("max(x, s)", "maximum(a, b)"),
        ("log(x, 2)", "log(base)"),
        ("sum(exp(x)", "'(' at column 4 is never closed"),
        ("x + 1; x + 2", "name = ..."),
    ],
)
def test_a_hint_fits_the_error(http, expr, hint):
    reply = ask(http, expr)
    problem(reply, "NOT_FOUND" if reply.status_code == 404 else "INVALID_ARGUMENT", hint)


@pytest.mark.parametrize("expr", ["x +", "x + * 2", "x)", "1 000", "x $ 2"])
def test_where_nothing_shows_what_was_meant_there_is_no_hint(http, expr):
    assert ";" not in problem(ask(http, expr), "INVALID_ARGUMENT")["detail"]
