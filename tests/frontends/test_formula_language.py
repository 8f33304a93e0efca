"""Formulas mean what the same text means to Python and NumPy, and no text breaks the parser."""

import random

import numpy as np
import pytest
from fuzzing import has_a_value
from scipy import special
from support import answer, problem

from tapewire.app.service import running
from tapewire.app.settings import Settings
from tapewire.library.functions import FUNCTIONS

INPUTS = {"x": [0.5, -1.5, 2.0], "m": [[1.0, 2.0, 3.0], [4.0, 5.0, 7.0]], "s": 0.25}
NUMPY = vars(np) | {name: getattr(special, name) for name in ("logsumexp", "softmax", "log_softmax", "xlogy", "erf")}


@pytest.mark.parametrize(
    "expr",
    [
        "-s**2 + 2**-s - 2**3**2 * 1_0e-1 / .5 // 3 % 7",
        "m @ x + (x @ m.T)[::-1] + x @ x",
        "m[1, ::2] * m[:, -1] + m[..., None, 1][0]",
        "x[[2, 0, 0]] + m[[0, 1, 1], [2, 0, -1]]",
        "where((x > 0) & ~(x >= 2), x, -inf)",
        "sum(x > 0) + mean(m, 0) * pi + max(m, axis=(0, 1), keepdims=True)",
        "softmax(m, axis=0) + log_softmax(m, axis=-1) + logsumexp(m, axis=1, keepdims=True)",
        "cumsum(m)[2:5] + clip(x, 0, None) + clip(x, -1, 1) + arctan(x) + xlogy(s, m[0])",
        "concatenate([x, [s, 1], reshape(m, -1)]) + stack([s, s], axis=0)[0]",
        "transpose(reshape(m, (3, 1, 2)), (1, 2, 0)) * [1, 2, 3]",
        "(s +  # a comment\n 1) * \\\n 2",
    ],
)
def test_meaning(http, expr):
    found = answer(http.post("/v1/grad", json={"expr": expr, "inputs": INPUTS}))["value"]
    expected = eval(expr, NUMPY | {name: np.array(value) for name, value in INPUTS.items()})
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(np.array(found, float), expected, rtol=1e-12)


def test_statements_chains_and_untyped_constants(http):
    expr = "\n a = 2^-1 * x; x = a + sqrt(2)\r\n where(1 < x < 2, x, 0)\n"
    found = answer(http.post("/v1/grad?encoding=base64", json={"expr": expr, "inputs": INPUTS, "dtype": "float32"}))
    assert (found["value"]["dtype"], found["value"]["shape"]) == ("float32", [3])
    long_sum = " + ".join(["s"] * 5000)
    assert answer(http.post("/v1/grad", json={"expr": long_sum, "inputs": INPUTS, "wrt": "s"}))["gradients"] == {
        "s": 5000
    }


@pytest.mark.parametrize(
    ("expr", "words"),
    [
        ("1 + expp(x)", ["column 5", "'exp'"]),
        ("alpha = 1\n2 * alpah", ["line 2, column 5", "'alpha'"]),
        ("sum(x", ["column 6", "')'"]),
        ("2 x", ["column 3", "operator"]),
        ("x $ 2", ["column 3", "'$'"]),
        ("sum(x, axsi=0)", ["column 1", "'axis'"]),
        ("s + x @ m", ["column 7", "MatMul"]),
        ("x[3]", ["column 2", "out of range"]),
        ("a = 1", ["must end with an expression"]),
        ("(" * 201 + "1" + ")" * 201, ["200"]),
    ],
)
def test_an_error_points_at_its_column(http, expr, words):
    reply = http.post("/v1/grad", json={"expr": expr, "inputs": INPUTS})
    problem(reply, "NOT_FOUND" if reply.status_code == 404 else "INVALID_ARGUMENT", *words)


def test_nesting_up_to_the_limit_is_accepted(http):
    expr = "1 < 2 | 3 & 4 + 5 * abs(" * 199 + "s" + ")" * 199
    problem(http.post("/v1/grad", json={"expr": expr, "inputs": INPUTS}), "INVALID_ARGUMENT", "LogicalAnd")
    assert (
        answer(http.post("/v1/grad", json={"expr": "1 * abs(" * 200 + "s" + ")" * 200, "inputs": INPUTS}))["value"]
        == 0.25
    )


ATOMS = ["x", "m", "s", "0", "1", "-1", "2.5", "1e300", "inf", "nan", "True", "None", "...", "[]", "()", "[0, 1]"]
ATOMS += ["1j", "(x + 2j)"]
SYMBOLS = ["+", "-", "*", "/", "//", "%", "**", "^", "@", "<", "==", "&", "|"]
NOISE = [*"()[],:;=.~#\\\n'\"\0é²", "1e", "axis=", ".T", "a = ", "lambda", "\ud800"]


def random_formula(rng, depth):
    def inner():
        return random_formula(rng, depth - 1)

    if depth == 0 or rng.random() < 0.2:
        return rng.choice(ATOMS[:3] * 4 + ATOMS)
    forms = [
        lambda: f"({inner()} {rng.choice(SYMBOLS)} {inner()})",
        lambda: f"{rng.choice(sorted(FUNCTIONS))}({', '.join(inner() for _ in range(rng.choice([1, 1, 1, 2, 2, 3])))})",
        lambda: f"{rng.choice(sorted(FUNCTIONS))}({inner()}, {rng.choice(['axis', 'keepdims', 'shape'])}={inner()})",
        lambda: f"{inner()}[{rng.choice(['', ':', '::', '0, ', '..., '])}{inner()}]",
        lambda: rng.choice(["[{}, {}]", "({}, {})", "-{} + ~{}", "a = {}; a * {}"]).format(inner(), inner()),
    ]
    return rng.choice(forms)()


async def fuzz(seed, count):
    """How many formulas had a value. Any other outcome must be a clean refusal."""
    rng, valid = random.Random(seed), 0
    async with running(Settings(memory_limit=1 << 28)) as service:
        for _ in range(count):
            expr = random_formula(rng, rng.randint(1, 3))
            if rng.random() < 0.2:
                at = rng.randrange(len(expr))
                expr = expr[:at] + rng.choice(NOISE) + expr[at + rng.randint(0, 1) :]
            valid += await has_a_value(service, expr, INPUTS)
    return valid


async def test_fuzzed_formulas_give_a_value_or_a_clean_refusal():
    assert await fuzz(seed=0, count=4000) > 500


@pytest.mark.parametrize(
    "expr", ["u * 2.0", "u - 128.0", "u // 2", "2.0 ** -i", "i * 1e9 * 10", "prod(u) + sum(u)", "u[(1, 0),]"]
)
def test_integer_tensors_mix_with_numbers_as_in_numpy(http, expr):
    arrays = {"u": np.array([200, 90], np.uint8), "i": np.array([0, 2], np.int32)}
    inputs = {name: {"value": array.tolist(), "dtype": array.dtype.name} for name, array in arrays.items()}
    assert (
        answer(http.post("/v1/grad", json={"expr": expr, "inputs": inputs}))["value"]
        == eval(expr, NUMPY | arrays).tolist()
    )


def test_booleans_stay_booleans_beside_a_dtype(http):
    request = {
        "expr": "where(m & m, x, 0) + where([1, 0], 1, 2)",
        "inputs": {"m": [True, False], "x": 5},
        "dtype": "float32",
    }
    assert answer(http.post("/v1/grad", json=request))["value"] == [6, 2]
