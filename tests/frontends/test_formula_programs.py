"""Functions, loops, branches and assignments mean what the same text means to Python and NumPy."""

import inspect
import math
import random
import textwrap

import numpy as np
import pytest
from support import answer

INPUTS = {
    "x": [0.7, 1.3, 0.4],
    "y": [0.5, -1.5, 2.0, 0.25, -0.75, 1.0],
    "A": [[1.0, 2.0, 0.5], [-1.0, 0.3, 4.0], [2.0, -2.0, 1.5]],
    "g": [2, 0, 0, 1, 2, 2],
    "n": 4,
}


def in_python(text, x):
    """The tests' own text, run by Python itself. Lists that a formula would stack are given to `array`."""
    names = {name: value for name, value in vars(np).items() if name not in ("sum", "prod")}
    names |= {"sum": lambda v: sum(v) if inspect.isgenerator(v) else np.sum(v), "prod": math.prod}
    names |= {name: np.array(value) for name, value in (INPUTS | {"x": x}).items()}
    *statements, last = text.replace("^", "**").splitlines()
    exec("\n".join(statements), names)
    return np.asarray(eval(last, names), float)


PROGRAMS = {
    "keywords": """
        def f(a, b=2, c=x[0]):
            'a docstring'
            return a^b * c, a
        p, q = f(x[1], c=x[2])
        p + q + f(2)[0]
    """,
    "closures": """
        def make(k):
            return lambda u: k * u + z
        z = x[1]
        fs = [make(x[0]), sin, make(2)]
        s = x[2]
        for f in fs:
            s = f(s)
        s + fs[0](1)
    """,
    "early returns": """
        def f(v):
            if v < 0: return -v * x[0]
            w = v^2
            if w > 1:
                if w > 3: return x[1]
                w += x[2]
            return w * x[0]
        [f(v) for v in y]
    """,
    "return from loops": """
        def first(c):
            for i in range(3):
                for v in y:
                    if v * x[i] > c:
                        return i, v * x[i]
            return -1, x[2]
        [first(2)[0], first(2)[1], first(9)[1]]
    """,
    "break and continue": """
        s = 0
        for i, v in enumerate(y):
            if v < 0:
                continue
            r = v * x[0]
            s = s * x[1] + r
            if s > 2: break
        s + i
    """,
    "while true": """
        r = x[0]
        k = 0
        while True:
            new = cos(r) * x[1] / 2
            k += 1
            if k >= 9 or r > 5:
                break
            r = new
        new
    """,
    "elif": """
        s = 0
        for v in y:
            if v < -1: s += x[0]
            elif not v > 0 and v != 7: s *= x[1]
            elif v > 1:
                pass
            else:
                s -= v * x[2]
        s
    """,
    "short circuits": """
        i = 0
        while i < len(y) and y[i] < 9 * x[0]:
            i += 1
        (x[0] if i > 2 else x[i]) * (0 or x[1]) + i
    """,
    "steps": """
        s = 0
        for i in range(n + 1, -1, -2):
            s = s * x[0] + y[i] * 2.0^-i
        for i in reversed(range(1, n)):
            for j in range(i, 0, -1):
                s = s * x[1] + j / i
        for i in range(0):
            s = 0
        s
    """,
    "zip": """
        s = 1
        for k, (a, b) in enumerate(zip(y, y[1:]), 1):
            s, t = s * x[0] + a * k, b
        for p, q, r in A:
            s += p * q * r * x[1]
        s * t
    """,
    "a scalar start": """
        s = 1
        u = 2
        for row in A:
            s, u = sum(array(s * u)) * row * x / 9, s
        s + u
    """,
    "a start in a branch": """
        s = 0
        for row in A:
            if row[0] > 1.5 * x[0]:
                s += row * x
        s
    """,
    "none": """
        def f(v, w=None):
            return v if w is None else v * w
        last = None
        for v in y:
            last = f(v * x[0], last)
        last
    """,
    "writes": """
        D = zeros((3, 3))
        for i in range(3):
            D[i][i] = x[i]
            D[i, :] += A[i] * x[0]
            D[-1, i] *= x[1]
        D[0, 1], D[1, 0] = D[1, 0], D[0, 1]
        D[1:, 0] -= x[:2]
        D
    """,
    "masks": """
        z = y * x[0]
        z[z < 0] = x[1]
        z[y > 0.9] *= x[2]
        z[g == 0] = x[:2]
        sum(z^2) + sum((A * x)[A > 1]) + sum(A[A[0] > 0.7, 1:])
    """,
    "windows": """
        s = 0
        k = n - 1
        for t in range(k, len(y) + 1):
            s = s * x[0] + x @ y[t-k:t]
        for i in range(2):
            s += sum((A * x)[i:i+2, 1-i:3-i]^2 * A[:2, :2]) + y[i*k:(i+1)*k] @ x + A[i:i+2, i] @ x[1:]
        s
    """,
    "parts that grow": """
        s = 0
        up = arange(6.0)
        for i in range(1, 6):
            s += sum(log((up[i] - up[:i]) * x[0])) + max(y[i:] * x[1])^2 + prod(y[i:0:-2] * x[2])
            s += y[:i][::-1] @ exp(up[1:i+1] * x[0]) + mean(sin(x[g[-i:]])) + y[:i+9][-1] * len(y[i:])
            s += sum(y[i:][:i] * x[1]) + (y[:i] is None)
        s
    """,
    "triangles": """
        L = A * x
        for i in range(3):
            L[i, :i] = L[i, :i]^2 + dot(L[i, i:], x[i:]) * A[:i, 1]
            x[i:] *= sum(mean(L[:i+1] @ A, axis=0))
        L * x
    """,
    "groups": """
        z = y * x[0]
        for j in range(3):
            z[g == j] = z[g == j]^2 - mean(y[g != j] * x[j])
        z + sum([sum(v * x[j] for v in z[g == j]) + sum(z[g == j] > 0) for j in range(3)])
    """,
    "several targets": """
        A[0, 1] = A[1, 0] = b = x[0]^2
        c = d, e = x[1], b
        A * d + e + c[0]
    """,
    "comprehensions": """
        array([a * b for a in x for b in y if b > 0]) + sum(x[i] * x[j] for i in range(3) for j in range(i))
    """,
    "filtered sums": """
        sum([v * x[0] for v in y if v * x[1] > 0.5]) + prod(x[j] for j in range(3) if j != 1)
    """,
    "generators": """
        sum(x[k] * y^k for k in range(3)) + sum(y * v for v in x if v > 0.5) + sum([y * v for v in x])
    """,
    "sizes": """
        m, k = A.shape
        sum([sum(y[:j] * x[0]) for j in [1, 2, 5]]) + m * k * x.size + A.ndim + len(y[n:])
    """,
    "layers": """
        h = x
        for W, b in [(A[:2], 1), (A[:1, :2], x[0])]:
            h = tanh(W @ h / 5 + b)
        h
    """,
    "shapes by an input": """
        if n > 3:
            v = x
        else:
            v = A
        sum(exp(v)) + sum(exp(array(0.0) if n == 4 else x))
    """,
    "a name on some paths": """
        for v in y:
            if v * x[0] > 1:
                found = v * x[1]
        found
    """,
}


def check(http, text):
    x = np.array(INPUTS["x"])
    found = answer(http.post("/v1/grad", json={"expr": text, "inputs": INPUTS, "wrt": "x"}))
    expected = in_python(text, x)
    assert np.shape(found["value"]) == expected.shape
    np.testing.assert_allclose(found["value"], expected, rtol=1e-12)
    slopes = [(in_python(text, x + h) - in_python(text, x - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(found["gradients"]["x"], np.stack(slopes, -1), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", PROGRAMS)
def test_value_and_gradient(http, name):
    check(http, textwrap.dedent(PROGRAMS[name]).strip())


def value_of(http, expr, **request):
    return answer(http.post("/v1/grad", json={"expr": expr} | request))["value"]


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        ("lambda * in + for - if", 2 * 3 + 5 - 7),
        ("y[lambda:][0] + y[:lambda][0]", 4),
        ("if - 1", 6),
        ("while = def = not - 1\n    return = while * 2\n  return + def", 30),
        ("gamma(gamma) + beta", 6 + 1),
        ("sum = 2; sum(y) * sum", 12),
        ("for in in y:\n  if in > lambda:\n    for += in\nfor", 8),
        ("[lambda for k in range(2)][0] if lambda else 0", 2),
    ],
)
def test_no_word_is_reserved(http, expr, expected):
    inputs = {"lambda": 2, "in": 3, "for": 5, "if": 7, "not": 11, "gamma": 4, "beta": 1, "y": [1, 2, 3]}
    assert value_of(http, expr, inputs=inputs) == pytest.approx(expected)


def test_a_context_s_function_wins_over_a_new_builtin(caller):
    for name, expr in [
        ("norm", "10 * v"),
        ("grad", "v + 1"),
        ("exp", "-1"),
        ("f", "vmap(norm)([v])[0] + grad(exp(v))"),
    ]:
        answer(caller.http.put(f"{caller.path}/functions/{name}", json={"params": ["v"], "expr": expr}))
    found = answer(caller.http.post(f"{caller.path}/functions/f/grad", json={"inputs": {"v": 2}}))
    assert found["value"] == pytest.approx(21 + np.exp(2))


def test_an_assignment_changes_no_other_name(http):
    expr = "def f(u):\n  u[0] = 9\n  return u\nb = a\nb[[1, 1]] += 1\n[a, b, f(a), a]"
    assert value_of(http, expr, inputs={"a": [1, 2]}) == [[1, 2], [1, 4], [9, 2], [1, 2]]


def test_stable_forms_reach_into_bodies_and_through_functions(http):
    expr = "def soft(e):\n  return log(1 + e)\np = sigmoid(z)\ns = 0\nfor i in range(2):\n  if i > 0:\n"
    expr += "    s += log(1 - p[i])\n  s += 2 * soft(exp(z[i]))\ns"
    found = answer(http.post("/v1/grad", json={"expr": expr, "inputs": {"z": [800, 900]}, "wrt": "z"}))
    assert found == {"value": 2500, "gradients": {"z": [2, 1]}}


def test_transforms_nest_and_close_over_names(http):
    expr = "def f(u, k=1):\n  s = 0\n  for i in range(3):\n    s += a * k * u^3 / 3\n  return s\n"
    expr += "[grad(grad(f))(2), hessian(f)(2, k=2), sum(vmap(grad(f), (0, None))([1, 2], 3)), jacobian(sin)([0])[0, 0]]"
    found = answer(http.post("/v1/grad", json={"expr": expr, "inputs": {"a": 2}, "wrt": "a"}))
    np.testing.assert_allclose([found["value"], found["gradients"]["a"]], [[24, 48, 90, 1], [12, 24, 45, 0]])


def test_counters_and_plain_numbers_keep_float32(http):
    expr = "s = 0\nh = zeros(3)\nfor i in range(3):\n  s += i * x[i] / (i + 1)\n  h[i] = s\nh * [k for k in range(3)]"
    request = {"expr": expr, "inputs": {"x": [1, 2, 3]}, "dtype": "float32"}
    assert answer(http.post("/v1/grad?encoding=base64", json=request))["value"]["dtype"] == "float32"


def random_block(rng, depth, in_loop):
    """Statements on the scalars a, b and c, with jumps wherever they may stand."""

    def value():
        form = rng.choice(["{} * x[0] + 0.1", "sin({} + {})", "{} - x[1] * y[i]", "x[2]", "2"])
        return form.format(*rng.choices("abc", k=2))

    def condition():
        return rng.choice([f"{value()} > 0.51", f"i > 0 and {value()} < 0.93", "n > 3", "i == 1"])

    for _ in range(rng.randint(1, 3)):
        kind = rng.choice(["=", "+=", "if", "if", "jump", "for", "for"][: 7 if depth else 2])
        if kind == "jump":
            yield f"if {condition()}: {rng.choice([f'return {value()}', *['break', 'continue'] * 2 * in_loop])}"
        elif kind in ("if", "for"):
            headers = [f"if {condition()}:", "else:"][: rng.randint(1, 2)]
            for header in headers if kind == "if" else [f"for i in range({rng.choice(['3', 'i', 'n - 2'])}):"]:
                yield header
                yield from ("  " + line for line in random_block(rng, depth - 1, in_loop or kind == "for"))
        else:
            yield f"{rng.choice('abc')} {kind} {value()}"


@pytest.mark.parametrize("seed", range(8))
def test_random_control_flow(http, seed):
    lines = ["i = 2", *random_block(random.Random(seed), 3, False), "return a + 2 * b + i"]
    check(http, "def f(a, b, c):\n" + "".join(f"  {line}\n" for line in lines) + "f(x[0], 0, y[0])")


def test_a_mask_that_moves_follows_each_request_s_data(http):
    expr = "[mean(y[g == j]) for j in range(2)]"
    for g, expected in [([0, 0, 1], [1.5, 6]), ([0, 1, 1], [1, 4])]:
        assert value_of(http, expr, inputs={"y": [1, 2, 6], "g": g}, wrt="y") == expected


def test_a_risk_set_s_sum_does_not_overflow(http):
    expr = "sum([z[i] - log(sum(exp(z[i:]))) for i in range(3)])"
    found = answer(http.post("/v1/grad", json={"expr": expr, "inputs": {"z": [3000, 1000, 2000]}, "wrt": "z"}))
    assert found == {"value": -1000, "gradients": {"z": [0, 1, -1]}}


def test_the_python_client_takes_parts_that_move(blocking):
    f = blocking.formula("[mean(y[g == j]) + sum(y[:j]) for j in range(2)]", "y", "g")
    y = blocking.tensor([1.0, 2.0, 3.0])
    with blocking.tape(y) as tape:
        found = f(y, blocking.tensor([0, 1, 1]))
    assert found.numpy().tolist() == [1, 3.5]
    assert tape.gradient(found, y).numpy().tolist() == [2, 0.5, 0.5]
