import numpy as np
import pytest
from scipy.special import j0, j1

import tapewire.client as tw


def value_and_slope(ctx, f, x):
    with ctx.tape(x) as tape:
        y = f(x)
    return y, tape.gradient(y, x)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("source", ["numpy", "service"])
def test_both_passes_see_one_mask(blocking, source, traced):
    rng, calls = np.random.default_rng(0), []

    @tw.custom_gradient
    def dropout(x):
        calls.append(x.shape)
        noise = rng.random(x.shape) if source == "numpy" else tw.ops.RandomUniform(shape=x.shape, dtype="float64")
        keep = (noise > 0.5) * 1.0
        return x * keep, lambda g: g * keep

    def run(x):
        return value_and_slope(blocking, dropout, x)

    y, slope = blocking.read((blocking.function(run) if traced else run)(blocking.tensor(np.ones(80))))
    assert y.tolist() == slope.tolist() and 0 < y.sum() < 80 and len(calls) == 1


@tw.custom_gradient
def bessel(x):
    return j0(np.asarray(x * 1)), lambda g: -g * j1(x.numpy())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("nested", [False, True])
def test_the_body_may_compute_in_numpy(blocking, nested):
    @tw.custom_gradient
    def outer(x):
        return bessel(x) + 0, lambda g: -g * j1(x.numpy())

    at = np.array([0.5, 2.0])
    x = blocking.variable(at)
    before = blocking.stats()["tensors"]
    y, slope = value_and_slope(blocking, lambda x: (outer if nested else bessel)(2 * x), x)
    np.testing.assert_allclose(blocking.read([y, slope]), [j0(2 * at), -2 * j1(2 * at)])
    assert blocking.stats()["tensors"] == before + 2


@pytest.mark.parametrize("nested", [False, True])
def test_a_draw_that_was_read_and_a_write_happen_once(blocking, nested):
    calls, seen = blocking.variable(0.0, trainable=False), []

    @tw.custom_gradient
    def noisy(x):
        calls.assign_add(1)
        noise = tw.ops.RandomNormal(shape=x.shape, dtype="float64")
        seen.append(noise.numpy())
        return x * noise, lambda g: 2 * g * noise

    f = tw.custom_gradient(lambda x: (noisy(x), lambda g: 2 * g * seen[0])) if nested else noisy
    y, slope = value_and_slope(blocking, f, blocking.tensor(np.ones(3)))
    np.testing.assert_equal(blocking.read([y, slope, calls]), [seen[0], 2 * seen[0], 1])


@pytest.mark.parametrize("does", ["nothing", "read", "write"])
def test_second_derivatives_pass_through_what_the_forward_pass_kept(blocking, does):
    count = blocking.variable(0.0, trainable=False)

    @tw.custom_gradient
    def softplus(x):
        e = tw.exp(x)
        {"nothing": list, "read": e.numpy, "write": lambda: count.assign_add(1)}[does]()
        return tw.log(1 + e), lambda g: g * (1 - 1 / (1 + e))

    x, p = blocking.tensor(0.3), 1 / (1 + np.exp(-0.3))
    found = value_and_slope(blocking, lambda x: value_and_slope(blocking, softplus, x)[1], x)
    np.testing.assert_allclose(blocking.read(found), [p, p * (1 - p)])


def test_what_it_closes_over_has_its_derived_gradient_or_is_refused(blocking):
    w, x = blocking.variable(3.0), blocking.tensor(2.0)
    with blocking.tape(x) as tape:
        y = tw.custom_gradient(lambda x: (w * float(x) * x, lambda g: g * 7))(x)
        with pytest.raises(tw.InvalidArgumentError, match="as arguments"):
            tw.custom_gradient(lambda x: (w.assign(3) or w * x, lambda g: g))(x)
    assert blocking.read(tape.gradient(y, [x, w])) == [7, 4]


def test_gradients_pair_with_parameters_and_keys(blocking):
    @tw.custom_gradient
    def f(z, a, p):
        return z + a + p["w"] + p["b"], lambda g: (g, 2 * g, {"b": 4 * g, "w": 3 * g})

    z, a, w, b = sources = [blocking.tensor(1.0) for _ in range(4)]
    with blocking.tape(sources) as tape:
        y = f(p={"w": w, "b": b}, a=a, z=z)
    assert blocking.read(tape.gradient(y, sources)) == [1, 2, 3, 4]
    with pytest.raises(tw.InvalidArgumentError, match="keys"):
        f(z, a, {"w": w, "b": b, "c": z})


def test_what_has_no_value_cannot_be_read(blocking):
    x = blocking.tensor(1.0)
    with pytest.raises(tw.FailedPreconditionError, match="use tensor ops"):
        tw.custom_gradient(lambda x: (x.numpy(), lambda g: g.numpy()))(x)
    with pytest.raises(tw.FailedPreconditionError, match="outside other traces"):
        blocking.function(bessel)(x)


@pytest.mark.parametrize("does", ["nothing", "trace", "read", "write", "call"])
def test_a_rule_may_give_the_gradients_of_variables(blocking, does):
    w, b, count = blocking.variable(3.0), blocking.variable(1.0), blocking.variable(0.0, trainable=False)
    affine = blocking.function(lambda x: b + w * x) if does == "call" else lambda x: b + w * x

    @tw.custom_gradient
    def f(x):
        {"read": x.numpy, "write": lambda: count.assign_add(1)}.get(does, list)()

        def rule(g, variables=None):
            assert [v.id for v in variables] == [w.id, b.id]
            return g * w * 10, [g * x * 100, None]

        return affine(x), rule

    def run(x):
        with blocking.tape(x) as tape:
            y = f(x)
            total = y + w
        return y, *tape.gradient(total, [x, w, b])

    assert blocking.read((blocking.function(run) if does == "trace" else run)(blocking.tensor(2.0))) == (7, 30, 201, 0)


def test_a_rule_that_takes_variables_must_answer_for_all(blocking):
    w, x, c = blocking.variable(3.0), blocking.tensor(2.0), blocking.tensor(4.0)
    with pytest.raises(tw.InvalidArgumentError, match="each of the 1 variable"):
        tw.custom_gradient(lambda x: (w * x, lambda g, variables: g))(x)
    with blocking.tape(c), pytest.raises(tw.InvalidArgumentError, match="as arguments"):
        tw.custom_gradient(lambda x: (w * x * c, lambda g, variables: (g, [g])))(x)
    for rule in (lambda g, variables=None: g * 7, lambda g, variables: (g * 7, [])):
        assert value_and_slope(blocking, tw.custom_gradient(lambda x, rule=rule: (x, rule)), x)[1].item() == 7
