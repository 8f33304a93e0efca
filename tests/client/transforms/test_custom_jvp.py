"""Functions with their own tangent rule. Their bodies have no derivative, so only the rule can serve."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapewire.client as tw


@tw.custom_jvp
def exp(x):
    return tw.exp(tw.stop_gradient(x))


@exp.defjvp
def _(primals, tangents):
    y = exp(*primals)
    return y, y * tangents[0]


sin = tw.custom_jvp(lambda x: tw.sin(tw.stop_gradient(x)))
cos = tw.custom_jvp(lambda x: tw.cos(tw.stop_gradient(x)))
sin.defjvp(lambda p, t: (sin(*p), cos(*p) * t[0]))
cos.defjvp(lambda p, t: (cos(*p), -sin(*p) * t[0]))


def forward(f):
    return lambda x: tw.jvp(f, (x,), (1.0,))[1]


def nth(derivative, f, order):
    return nth(derivative, derivative(f), order - 1) if order else f


@pytest.mark.parametrize("derivative", [tw.grad, forward])
def test_a_rule_that_uses_custom_values_is_right_at_higher_orders(blocking, derivative):
    assert_allclose([float(nth(derivative, f, 3)(0.5)) for f in (sin, exp)], [-np.cos(0.5), np.exp(0.5)])


def test_past_the_last_order_it_fails(url):
    with tw.connect_blocking(url):
        assert_allclose(float(nth(tw.grad, exp, 6)(0.5)), np.exp(0.5))
        with pytest.raises(tw.InvalidArgumentError, match="serves 6 derivatives"):
            float(nth(tw.grad, exp, 7)(0.5))


def test_a_rule_that_only_returns_its_functions_value_serves_any_order(blocking):
    f = tw.custom_jvp(lambda x: tw.stop_gradient(x) ** 2)
    f.defjvp(lambda p, t: (f(*p), tw.exp(p[0]) * t[0]))
    assert_allclose([float(nth(tw.grad, f, 7)(0.5)), float(nth(forward, f, 3)(0.5))], np.exp(0.5))


def test_a_traced_function_in_a_rule_is_not_left_with_fewer_orders(blocking):
    slope = blocking.function(exp)
    f = tw.custom_jvp(lambda x: tw.stop_gradient(x))
    f.defjvp(lambda p, t: (f(*p), slope(*p) * t[0]))
    x = blocking.tensor(0.5)
    assert_allclose([float(nth(tw.grad, f, 3)(x)), float(nth(tw.grad, slope, 2)(x))], np.exp(0.5))


def test_trees_settings_keywords_and_integers(blocking):
    def body(power, p, i, scale=2):
        return {"y": tw.stop_gradient(p["x"][i] ** power * scale), "i": i}

    f = tw.custom_jvp(body, nondiff_argnums=(0,))

    @f.defjvp
    def _(power, primals, tangents):
        (p, i, scale), (dp, _, _) = primals, tangents
        return f(power, *primals), {"i": None, "y": scale * power * p["x"][i] ** (power - 1) * dp["x"][i]}

    x = np.array([1, 2], np.float32)
    slopes = tw.vmap(tw.grad(lambda x, i: f(3, {"x": x}, i=i)["y"]), (None, 0))(x, np.array([1, 0]))
    assert slopes.numpy().tolist() == [[0, 24], [6, 0]] and slopes.dtype == np.float32


@pytest.mark.parametrize("traced", [False, True])
def test_what_it_closes_over_keeps_its_derived_gradient(blocking, traced):
    def loss(x, a, b):
        f = tw.custom_jvp(lambda x: a * x)
        f.defjvp(lambda p, t: (f(*p), b * t[0]))
        return f(x)

    slopes = tw.grad(loss, (0, 1, 2))
    assert [float(g) for g in (blocking.function(slopes) if traced else slopes)(2.0, 3.0, 5.0)] == [5, 2, 0]


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (None, "no rule yet"),
        (lambda p, t: t[0], "must return a pair"),
        (lambda p, t: (p[0], t[0][:1]), r"float64\[1\]"),
    ],
)
def test_a_mistaken_rule_is_named(blocking, rule, words):
    f = tw.custom_jvp(tw.sin)
    if rule:
        f.defjvp(rule)
    with pytest.raises(tw.InvalidArgumentError, match=words):
        f(np.ones(2))


def test_a_rule_may_take_its_tangent_from_forward_mode(blocking):
    a, x = np.array([[1.0, 0], [2, 3]]), np.array([0.5, -1])

    def plain(x):
        return tw.matmul(a, tw.exp(x))

    f = tw.custom_jvp(plain)
    f.defjvp(lambda primals, tangents: tw.jvp(plain, primals, tangents))
    assert_allclose(tw.jacrev(f)(x).numpy(), a * np.exp(x))
