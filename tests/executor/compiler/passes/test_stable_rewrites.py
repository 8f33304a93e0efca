"""A formula means its mathematics: textbook spellings, at points where they overflow or cancel, against mpmath."""

import functools
import random

import numpy as np
import pytest
from precise import DIGITS, derivatives

import tapewire.client as tw

# A formula, and points for x. The data is below.
SPELLINGS = {
    "log(1 + exp(x))": [800, -40, 0.3],
    "log(exp(-x) + 1) / 2": [-800, 40],
    "u = exp(x); v = u + 1; log(v)": [800, -40],
    "log1p(exp(x))": [800],
    "log(2 + 2*exp(x))": [800, -3],
    "log(0.25 + exp(x))": [800, -800, 1],
    "log(1 + 10^x)": [400, -20],
    "log(1 + a*exp(x))": [800, -40, 0.3],
    "log(exp(x) + exp(-2*x) + 1)": [800, -800, 0.5],
    "log(exp(x) + exp(a*x))": [-800, 800],
    "log(exp(x) - 1)": [800, 1e-12, 2],
    "log(exp(a*x) - exp(x))": [800],
    "log(1 - exp(-x))": [1e-14, 50, 0.7],
    "log(-expm1(-x))": [1e-14, 50],
    "log1p(-exp(-x))": [1e-14, 50],
    "log(1 + x)": [3e-13, 5],
    "log(1 - x^2)": [1e-9],
    "log(1 + x + x^2/2)": [1e-14],
    "log(1 - x + 1e-20*a)": [1],
    "log(sum(exp(x*t)))": [900, -900],
    "z = x*t; max(z) + log(sum(exp(z - max(z))))": [900, 0.5],
    "z = x*m; p = max(z, axis=1); (log(sum(exp(z - p[:, None]), axis=1)) + p) @ t[:2]": [700, -0.5],
    "z = x*m[:, :2]; p = max(z, axis=1); (log(sum(exp(z - p), axis=1)) + p) @ t[:2]": [7, -0.5],
    "log(mean(exp(x*t)))": [900],
    "log(1 + sum(exp(x*t)))": [900, -50],
    "log(sum(w*exp(x*t)))": [900, -900],
    "log(w @ exp(x*t))": [900],
    "log(sum((1 - y)*exp(x*t)))": [900, -900],
    "log(sum(exp(x*m), axis=1)) @ t[:2]": [700, -700],
    "sum(log(0.3*exp(-(t - x)^2/2) + 0.7*exp(-(t + x)^2/8)))": [90],
    "sum(log(w*exp(-(t - x)^2/2)/sqrt(2*pi) + (1 - w)*exp(-(t + x)^2/2)/a))": [60],
    "log(exp(-x^2/(2*a^2)) / (a*sqrt(2*pi)))": [200],
    "log(prod(exp(-(t - x)^2/2)/a))": [50],
    "log(prod(x*t))": [1e-150, 1e150],
    "log(sigmoid(x))": [-800, 40],
    "log(1/(1 + exp(-x)))": [-800, 40],
    "log(1 - 1/(1 + exp(-x)))": [800, -40],
    "p = exp(x)/(1 + exp(x)); log(p/(1 - p))": [800, -800],
    "p = sigmoid(x*t); sum(y*log(p) + (1 - y)*log(1 - p))": [400, -400],
    "p = sigmoid(x*t); sum(log(p^y * (1 - p)^(1 - y)))": [400],
    "p = sigmoid(x*t); sum(log(y*p + (1 - y)*(1 - p)))": [400],
    "p = sigmoid(x*t); sum(log(where(y > 0, p, 1 - p)))": [400],
    "p = sigmoid(x*t); sum(xlogy(1 - y, 1 - p))": [400],
    "log(softplus(x))": [-800, 2],
    "log(softmax(x*t)[0])": [900, -40],
    "sum(log(softmax(x*m, axis=0))[0])": [900],
    "z = x*t; log(exp(z[2])/sum(exp(z)))": [900, -900, 40],
    "z = x*t; z[2] - log(sum(exp(z)))": [900, 40],
    "z = x*t; p = exp(z)/sum(exp(z)); -sum(p*log(p))": [900, 30],
    "z = x*m; sum(w*exp(z)/sum(exp(z), axis=1)[:, None])": [900, 20],
    "sum(t*exp(-t/x))/sum(exp(-t/x))": [1e-3 / 0.75, 0.3],
    "log(cosh(x))": [900, -900, 1e-9, 0.8],
    "log((exp(x) + exp(-x))/2)": [900, 1e-9],
    "log(sinh(x))": [900, 0.1],
    "log(1 - tanh(x)^2)": [400, 1e-9],
    "log(1 + tanh(x))": [-400, 3],
    "log(1 - cos(x))": [1e-9],
    "log(erfc(x))": [40, 13, 2, -3],
    "log(0.5*(1 + erf(x/sqrt(2))))": [-60, -8, 9],
    "log(1 - 0.5*erfc(-x))": [30, -6],
    "log(erf(x + 1) - erf(x))": [9, -10, 0.1],
    "f = 0.5 + 0.5*erf(x + 1); g = 0.5 + 0.5*erf(x); f - g": [9, -10],
    "log(sigmoid(x + 1) - sigmoid(x))": [45, -45],
    "exp(x) - 1": [1e-12, -50],
    "-1 + exp(x)": [1e-12],
    "a - a*exp(-x)": [1e-12],
    "exp(x) + x - 1": [1e-12],
    "1 - (1 - exp(-x))": [50],
    "1 - (1 - x)": [1e-20],
    "1 - sigmoid(x)": [45],
    "2*sigmoid(x) - 1": [1e-12],
    "1 - tanh(x)": [25],
    "1 - erf(x)": [7],
    "1 - cos(x)": [1e-9],
    "cosh(x) - 1": [1e-9],
    "(exp(x) - exp(-x))/2": [1e-12, 3],
    "x - log(1 + exp(x))": [45, -45],
    "(1 + x)^a - 1": [1e-13, 3],
    "1 - (1 - x)^1000": [1e-15],
    "sqrt(1 + x) - 1": [1e-14, 8],
    "1/sqrt(1 - x^2) - 1": [1e-8],
    "sqrt(x^2 + 1) - x": [1e9, -2],
    "sqrt(x + 1) - sqrt(x)": [1e15],
    "(-x + sqrt(x^2 - 4*a))/2": [1e9, -5],
    "log(x + sqrt(x*x + 1))": [-1e9],
    "v = x + t; mean(v^2) - mean(v)^2 + x": [1e9],
    "1/(1 + exp(-x))": [-800, 45],
    "exp(x)/(1 + exp(x))": [800, 45],
    "exp(x)*(1/(exp(x) + 1))": [800],
    "exp(-x)/(1 + exp(-x))^2": [-400, 400],
    "exp(x)/(exp(x) + exp(a*x))": [500, -500],
    "exp(x)/(exp(x) + exp(2*x) + exp(-x))": [400],
    "a/(1 + 3*exp(-x))": [-700, 45],
    "a*exp(x)/(a + 2*(exp(x) - 1))": [3, -700],
    "1e300/(1 + a*exp(x))": [711],
    "(exp(x) - exp(-x))/(exp(x) + exp(-x))": [800, 1e-12, 25],
    "(exp(2*x) - 1)/(exp(2*x) + 1)": [800, 1e-12, 25],
    "sinh(x)/cosh(x)": [800],
    "cosh(x)/cosh(a*x)": [400],
    "exp(x)*exp(-a*x)": [800],
    "exp(x^2)*erfc(x)": [30, 2],
    "x^3/(exp(x) - 1)": [720, 1e-9, 2],
    "x^2*exp(x)/(exp(x) - 1)^2": [400, 0.5],
    "(1 - exp(-x*a))/x": [1e-12, 0.01, 4],
    "log(1 + a*x)/x": [1e-12, 0.01],
    "sin(a*x)/x": [1e-9, 0.02, 2],
    "(a^x - 1)/x": [1e-12, 3],
    "sqrt(a^2*exp(-x))": [1000],
    "exp(-x)^a": [-300],
    "sqrt(x^2 + (a*x)^2)": [3e200, 3e-200, 3],
    "sqrt(sum((x*t)^2))": [1e200, 1e-200],
    "v = x*t; (v @ v)^0.5": [1e200],
    "sqrt(mean(w*(x*t)^2)/a + x*x)": [1e-200, 2],
    "x/sqrt(1 + x^2)": [0.5],
    "0.1*(x - 25)/(1 - exp((25 - x)/10))": [25 + 1e-12, 3],
    "(1 - exp(-x)) - (1 - exp(-a*x))": [50, 1e-12],
    "mean((x + t)*(x + y)) - mean(x + t)*mean(x + y) + x": [1e9],
    "(1 + x/n)^n": [1, -3],
    "1 - prod(1 - x*t)": [1e-18, 0.1, 2],
    "v = x + t; sum(v^2)/3 - (sum(v)/3)^2 + x": [1e9],
    "sinh(x)/exp(x)": [1e19],
    "exp(-x)*x^(100*t[1])/exp(lgamma(100*t[1] + 1))": [800, 190],
    "sum(log(x*y + w*(1 - y))*w*(x*y + w*(1 - y)))": [0.3],
    # One element overflows, where the curve has levelled off.
    "sum(exp(-exp(x*far)))": [1],
    "sum(1 - exp(-a*exp(x*far)))": [1],
    "sum(1/(1 + exp(x*far))^(a/100))": [1],
    "sum(1/(1 + (far/x)^(100*a)))": [1.01],
    "sum(exp(-(far/x)^(100*a)))": [1.01],
    # These are right as written, and a rewrite must not make them less so.
    "mean((x*t)^2) - mean(2*x*t)^2": [1],
    "sum(log(1 - y + y*exp(-x*t)))": [36, 1e-12, 900],
    "sum(log((1 - y) + y*sigmoid(x*t)))": [-40],
    "sum(log(abs(1 - y - sigmoid(x*t))))": [-40, 40],
    "(exp(x) - exp(2*x - 50)) + 1 + x": [50.5],
    "(1e11*a*exp(-x))^(20*a)": [27],
    "(x*exp(1 - x))^(500*a)": [2],
    "r = sqrt(sum((x*t)^2)); (1e60*a/r)^6 + (r/(1e60*a))^4": [1e60],
    "u = x/(1e-60*a); u^6/(1 + exp(-u)) + log(u^6*exp(-u))": [2e-60],
    "u = 1e-60*a*x/(1e-60*t[1]); u^8*exp(u)/(exp(u) - 1)^2": [2],
    "sum((1 - y)*exp(x*t))/sum(exp(1.5*x + t))": [400],
    "sqrt(sum((1 - y)*(x^t)^2))": [1e60],
    "lgamma(x)": [1 + 2e-10, 2 - 1e-12, 0.95, 2.09],
}
DATA = {"a": 1.5, "t": [1.0, 2.0, 3.5], "w": [0.2, 0.3, 0.5], "y": [1.0, 0.0, 1.0], "m": [[1, 2, 3], [-1, 0.5, 2]]}
DATA |= {"n": 1e15, "far": [1.0, 1000.0]}


@functools.cache
def exact(expr, x):
    return derivatives(expr, {"x": x, **DATA}, ["x"], 100 if "lgamma" in expr or "far" in expr else DIGITS)


def value_and_slope(ctx, expr, x, dtype="float64"):
    data = {name: ctx.tensor(np.array(value, dtype)) for name, value in DATA.items()}
    both = ctx.value_and_grad(ctx.formula(expr, "x", **data))
    return [part.numpy() for part in both(ctx.tensor(np.array(x, dtype)))]


@pytest.mark.parametrize("expr", SPELLINGS)
def test_a_textbook_spelling_is_right(either_tier, expr):
    for x in SPELLINGS[expr]:
        found = value_and_slope(either_tier, expr, x)
        np.testing.assert_allclose(found, exact(expr, x), rtol=1e-10, atol=np.finfo(float).tiny, err_msg=f"at {x}")


@pytest.mark.parametrize(
    ("expr", "x"),
    [
        ("log(1 + exp(x))", 100),
        ("log(1 + a*exp(x))", 100),
        ("log(1 - tanh(x)^2)", 60),
        ("log(0.5*(1 + erf(x)))", -12),
        ("sum(w*exp(x*t))/sum(exp(x))", 3),
        ("sum(log(w*exp(-(t - x)^2) + exp(-x^2)))", 20),
        ("(1 - exp(-x*a))/x", 1e-4),
        ("sqrt(sum((x*t)^2))", 1e25),
        ("h = 1e-33*a; k = 1e-23*a; u = h*x/(k*300); u^3/(exp(u) - 1)", 1e13),
        ("sum(log(1 - y + y*exp(x*t)))", -15),
    ],
)
def test_in_float32(either_tier, expr, x):
    expected = derivatives(expr, {name: np.float32(value) for name, value in {"x": x, **DATA}.items()}, ["x"], 400)
    found = value_and_slope(either_tier, expr, x, "float32")
    assert [part.dtype for part in found] == ["float32"] * 2
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def random_formula(rng, depth):
    if depth == 0:
        return rng.choice(["x", "x", "a", "t", "x*t", "1", "2", "0.5"])
    a, b = (random_formula(rng, rng.randrange(depth)) for _ in range(2))
    forms = [
        *("({a} + {b})", "({a} - {b})", "({a}*{b})", "({a}/{b})", "(1 + {a})", "(1 - {a})", "({a} - 1)", "-{a}"),
        *("exp({a})", "exp({a})", "(1 + exp({a}))", "(exp({a}) + exp({b}))", "(exp({a}) - exp(-{a}))", "2^{a}"),
        *("log({a})", "log({a})", "log1p({a})", "sqrt({a})", "sqrt({a}^2 + {b}^2)", "({a})^2", "({a})^{b}"),
        *("sigmoid({a})", "tanh({a})", "erf({a})", "erfc({a})", "cos({a})", "cosh({a})", "sin({a})", "abs({a})"),
        *("sum(t*0.5 + {a})", "mean(exp(t*{a}))", "(t + {a})[1]", "prod(w*{a})", "softmax(t*{a})", "(w @ (t*{a}))"),
    ]
    return rng.choice(forms).format(a=a, b=b)


@pytest.mark.parametrize("seed", range(4))
def test_at_an_ordinary_point_a_rewrite_changes_nothing(blocking, seed):
    """Eager ops are never rewritten, so they are the reference."""
    ctx, rng, compared = blocking, random.Random(seed), 0
    data = {name: ctx.tensor(np.array(value, float)) for name, value in DATA.items()}
    functions = {name: getattr(tw, name) for name in tw.__all__}
    for _ in range(150):
        expr = f"sum(x + {random_formula(rng, 4)})".replace("^", "**")
        x = ctx.tensor(rng.uniform(-1.2, 1.2))
        with np.errstate(all="ignore"), ctx.tape(x) as tape:
            try:
                value = eval(expr, functions | data | {"x": x})
            except (ZeroDivisionError, TypeError, OverflowError):  # Python's own, on plain numbers
                continue
        expected = np.array([value.numpy(), tape.gradient(value, x).numpy()])
        if (abs(expected) < 1e4).all():
            found = [part.numpy() for part in ctx.value_and_grad(ctx.formula(expr, "x", **data))(x)]
            np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-9, err_msg=f"{expr} at {x.numpy()}")
            compared += 1
    assert compared > 75


def test_eager_ops_are_each_what_they_say_however_often_they_run(blocking):
    x = blocking.tensor(800.0)
    assert [float(tw.log(1 + tw.exp(x))) for _ in range(8)] == [np.inf] * 8


def test_a_pattern_reaches_across_functions(blocking):
    ctx = blocking
    probability, loss = ctx.function(lambda z: 1 / (1 + tw.exp(-z))), ctx.function(lambda p: -tw.log(1 - p))
    value, slope = ctx.value_and_grad(lambda z: loss(probability(z)))(ctx.tensor(800.0))
    assert (float(value), float(slope)) == (800, 1)


def test_a_tensor_inside_a_pattern_still_has_its_gradient(blocking):
    ctx = blocking

    @ctx.function
    def slopes(z):
        with ctx.tape(z) as tape:
            p = tw.sigmoid(z)
            loss = tw.log(p)
        return tape.gradient(loss, [p, z])

    assert [float(g) for g in slopes(ctx.tensor(0.0))] == [2, 0.5]


def test_what_a_tape_did_not_record_stays_a_constant(blocking):
    ctx = blocking
    w = ctx.variable(0.0)

    @ctx.function
    def slope():
        before = tw.exp(w)
        with ctx.tape() as tape:
            loss = tw.log(1 + before) + 3 * w
        return tape.gradient(loss, w)

    assert float(slope()) == 3


def test_replicas_get_the_same_forms(url):
    with tw.connect_blocking(url, replicas=2) as ctx:
        softplus = ctx.function(lambda z: tw.log(1 + tw.exp(z)))
        assert [x.numpy().tolist() for x in tw.shards(softplus(ctx.shard(np.array([800.0, 900.0]))))] == [[800], [900]]
