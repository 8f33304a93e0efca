"""A mistake in a formula is answered with its place and a remedy, and no formula breaks or stalls the service."""

import random

import pytest
from fuzzing import has_a_value
from support import answer

from tapewire.app.service import running
from tapewire.app.settings import Settings

INPUTS = {"x": [0.5, -1.5, 2.0], "m": [[1.0, 2.0, 3.0], [4.0, 5.0, 7.0]], "g": [1, 2, 3], "s": 0.25, "n": 2}
NESTED = "def f(u):\n" + "".join(f"  if u > {i}: return {i}\n" for i in range(60)) + "f(s)"
DOUBLING = "def f0(u): return u\n" + "".join(f"def f{i + 1}(u): return f{i}(f{i}(u))\n" for i in range(30)) + "f30(1)"


def grad(http, expr):
    return http.post("/v1/grad", json={"expr": expr, "inputs": INPUTS, "wrt": ["x", "s"]})


@pytest.mark.parametrize(
    ("expr", "place", "words"),
    [
        ("t = 0\nfor v in x:\nt += v\nt", (3, 1), "indent the lines"),
        ("t = 0\nfor v in x:\n    t += v\n  t += 1\nt", (4, 3), "not indented like"),
        ("t = 0\nfor v in x\n    t += v\nt", (2, 11), "with a colon"),
        ("for (i in 1:n) {\n}", (1, 16), "for i in range(n)"),
        ("for i in 1:n\n  t = i\nt", (1, 12), "for i in range(n)"),
        ("if s > 0:\n  t = 1\nelse if s < 0:\n  t = 2\nt", (3, 6), "elif"),
        ("x ~ normal(0, 1)", (1, 3), "normal_lpdf"),
        ("normal_lpdf(x | 0, 1)", (1, 1), "a comma"),
        ("target += s; target", (1, 1), "starts at 0"),
        ("np.exp(x)", (1, 4), "name alone"),
        ("chol(m %*% m)", (1, 9), "@"),
        ("chol(m)", (1, 1), "cholesky"),
        ("dpois(g, s)", (1, 1), "poisson_lpmf"),
        ("h = []\nfor v in x:\n  h.append(v)\nh", (3, 5), "comprehension"),
        ("def f(u):\n  u + 1\nf(s)", (2, 3), "`return`"),
        ("def f(u, k):\n  return u\nf(s)", (3, 1), "lacks its argument 'k'"),
        ("def f(u):\n  return u @ m\n2 * f(x)", (2, 12), "within the call at line 3, column 5"),
        ("f = lambda u: h(u)\nh = lambda u: f(u)\nf(s)", (2, 15), "recursion"),
        ("a, b = x\na", (1, 1), "3 values cannot be unpacked into 2"),
        ("2 * grad", (1, 5), "not defined"),
        ("if x > 0:\n  t = 1\nt", (1, 1), "any(...)"),
        ("t = x\nfor v in x:\n  t = t[1:]\nt", (2, 1), "keep its shape"),
        ("x if s > 0 else 1", (1, 3), "full(shape, value)"),
        ("sum(x[x > 0])", (1, 6), "where"),
        ("[v for v in x if v > 0]", (1, 1), "sum(...)"),
        ("t = 0\nfor i in range(3):\n  t += sum(x[:i] * g)\nt", (3, 18), "arange(len(x)) < i"),
        ("t = 0\nfor i in range(3):\n  t += sum(m[:, :i])\nt", (3, 13), "arange(len(x)) < t"),
        ("t = 0\nfor v in x:\n  t += sum(g[g > v])\nt", (3, 13), "where"),
        ("t = 0\nfor i in range(3):\n  t += x[:i] @ x[i:]\nt", (3, 14), "one length"),
        ("t = 0\nfor i in range(3):\n  t += max(x[:i])\nt", (3, 8), "is empty"),
        ("t = 0\nfor i in range(3):\n  t += x[:i][0]\nt", (3, 13), "out of range"),
        ("if s > 1:\n  t = 1\nt", (3, 1), "'t' has no value"),
        ("1 + root(lambda u: u^2 + s, 1)", (1, 5), "root, at column 5"),
        ("x[3]", (1, 2), "count from 0"),
        ("sum(x[g])", (1, 6), "count from 0"),
        ("t = 0\nfor i in range(1, 4):\n  t += x[i]\nt", (3, 9), "count from 0"),
        ("for i in range(4):\n  x[i] = s\nx", (2, 4), "count from 0"),
        ("for i in range(1e11):\n  s += 1\ns", (1, 10), "max_loop_turns"),
        (
            NESTED,
            (50, 3),
            "max_block_depth",
        ),
        ("x[:sum(zeros(1e10))]", (1, 2), "decides a shape"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_mistake_has_a_place_and_a_remedy(http, expr, place, words):
    found = grad(http, expr).json()
    assert words in found["detail"]
    assert (found["line"], found["column"]) == place
    assert f"column {place[1]}" in found["detail"]


@pytest.mark.parametrize(
    ("expr", "words"),
    [
        ("def f(u):\n  if u > 1: return u\nf(s)", "f ends without a value"),
        ("t = 0\nfor i in range(3):\n  t += sum(x[i-1:i+1])\nt", "must stay within its axis"),
        ("t = 0\nfor i in range(s):\n  t += 1\nt", "must be whole"),
        (DOUBLING, "max_formula_steps"),
    ],
    ids=lambda value: value[:30],
)
def test_what_shows_only_as_it_runs_fails(http, expr, words):
    assert words in grad(http, expr).json()["detail"]


@pytest.mark.parametrize(
    ("expr", "sentence"),
    [
        ("t = 0\nfor v in x:\n  r = 2 * v\n  t += log(r)\nt", "`t += log(r)`, at line 4, column 5, is NaN."),
        ("def f(u):\n  return 1 + log(u)\nf(s) + f(-s)", "`log(u)`, at line 2, column 14, is NaN."),
        ("f = lambda u: 2 * sqrt(u)\nf(s) + f(s - 0.25)", "The slope of `sqrt(u)`, at line 1, column 19, is infinite."),
        ("for i in range(2):\n  s = sqrt(s - 0.25 + i)\ns", "The slope of `for i in range(2)`, at line 1, column 1"),
    ],
)
def test_a_warning_quotes_the_piece(http, expr, sentence):
    assert answer(grad(http, expr))["warnings"][0].startswith(sentence)


def test_a_fault_in_a_context_s_function_is_placed_at_its_call(caller):
    for name, expr in [("inner", "v[5]"), ("outer", "w = 2 * v\n1 + inner(w)")]:
        answer(caller.http.put(f"{caller.path}/functions/{name}", json={"params": ["v"], "expr": expr}))
    found = caller.post("/functions/outer/grad", inputs={"v": [1]}).json()
    assert (found["line"], found["column"]) == (2, 5)
    assert "function 'inner': the formula, at column 2" in found["detail"]


ATOMS = ["x", "m", "g", "s", "n", "t", "u", "i", "f", "0", "1", "2", "-1", "0.5", "None", "True", "'a'", "[]", "sin"]
EXPRESSIONS = [
    *(f"({{}} {symbol} {{}})" for symbol in ("+", "*", "-", "/", ">", "==", "and", "or", "is", "@")),
    *(f"{name}({{}})" for name in ("sum", "len", "f", "range", "enumerate", "reversed", "exp", "grad(f)", "vmap(f)")),
    *("(not {})", "({} if {} else {})", "{}[{}]", "{}[{}:{}]", "x[{}]", "({}, {})", "[{}, {}]", "({}).shape"),
    *("x[:i]", "m[i:]", "x[g == i]"),
    *("(lambda u: {})", "[{} for i in {}]", "sum({} for u in {} if {})", "[{} for u in x if {}]", "zip({}, {})"),
]
SIMPLE = ["t = {}", "u = {}", "t += {}", "x[{}] = {}", "m[{}] *= {}", "t, u = {}", "f = lambda u: {}"]
HEADERS = ["if {}:", "if s > 0:", "for i in {}:", "for i in range(n):", "for u in x:", "for i, u in {}:", "def f(u):"]
NOISE = [*"()[],:;=\n\t '\"", " if ", " for ", "else:", "    ", "return ", "lambda", "break"]


def random_expression(rng, depth):
    if depth == 0 or rng.random() < 0.35:
        return rng.choice(ATOMS[:8] * 3 + ATOMS)
    return rng.choice(EXPRESSIONS).format(*(random_expression(rng, depth - 1) for _ in range(3)))


def random_block(rng, indent="", jumps=()):
    for _ in range(rng.randint(1, 2)):
        parts = [random_expression(rng, 2) for _ in range(2)]
        if len(indent) > 2 or rng.random() < 0.5:
            yield indent + rng.choice([*SIMPLE, *jumps]).format(*parts)
            continue
        header = rng.choice(HEADERS)
        yield indent + header.format(*parts)
        inner = {"def": ["return {}"] * 4, "for": [*jumps, "break", "continue"]}.get(header[:3], jumps)
        yield from random_block(rng, indent + " ", inner)
        if header.startswith("if") and rng.random() < 0.5:
            yield indent + "else:"
            yield from random_block(rng, indent + " ", jumps)


async def fuzz(seed, count):
    """How many programs had a value. Any other outcome must be a clean refusal."""
    rng, valid = random.Random(seed), 0
    async with running(Settings(memory_limit=1 << 28, compile="never")) as service:
        for _ in range(count):
            lines = ["t = u = i = 0", "f = lambda u: s * u", *random_block(rng), random_expression(rng, 1)]
            expr = "\n".join(lines)
            if rng.random() < 0.15:
                at = rng.randrange(len(expr))
                expr = expr[:at] + rng.choice(NOISE) + expr[at + rng.randint(0, 1) :]
            valid += await has_a_value(service, expr, INPUTS, timeout_s=20)
    return valid


async def test_fuzzed_programs_give_a_value_or_a_clean_refusal():
    assert await fuzz(seed=0, count=500) > 50
