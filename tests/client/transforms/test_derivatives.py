"""grad, jvp, vjp and the Jacobians, against closed forms."""

import collections
import gc
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import answer

import tapewire.client as tw

rng = np.random.default_rng(0)
Pair = collections.namedtuple("Pair", "left right")


def forward(f):
    return lambda x: tw.jvp(f, (x,), (1.0,))[1]


def pulled(f):
    return lambda x: tw.vjp(f, x)[1](1.0)[0]


def mapped(f):
    return lambda x: tw.vmap(tw.grad(f))(tw.ops.Mul(x, [1.0, 2.0]))[0]


def checkpointed(f):
    return tw.grad(tw.checkpoint(f))


DERIVATIVES = [tw.grad, forward, pulled, mapped, checkpointed, tw.jacfwd]


@pytest.mark.parametrize("traced", [False, True])
def test_any_two_nest_without_confusion(blocking, traced):
    for outer, inner in list(itertools.product(DERIVATIVES, repeat=2))[:: 5 if traced else 1]:
        # The inner derivative is 3 x^3, at y = x.
        both = outer(lambda x, inner=inner: x * inner(lambda y: x * y**3)(x))
        assert float((blocking.function(both) if traced else both)(2.0)) == 96, (outer, inner)


async def test_trees_argnums_keywords_and_aux(ctx):
    def f(p, n, q, *, scale):
        return scale * p["w"].left * tw.sum(q) ** n, {"n": n, "twice": 2 * q}

    p = {"w": Pair(3.0, np.float32(1)), "nothing": None}
    (value, aux), (dq, dp) = tw.value_and_grad(f, (-1, 0), has_aux=True)(p, 2, np.array([1.0, 3.0]), scale=0.5)
    assert aux["n"] == 2 and dp["nothing"] is None and dp["w"].right.dtype == np.float32
    found = await ctx.read([value, aux["twice"], dq, *dp["w"]])
    assert [x.tolist() for x in found] == [24, [2, 6], [12, 12], 8, 0]


def test_an_argument_is_apart_from_other_uses_of_its_tensor_or_variable(blocking):
    w = blocking.variable(3.0)
    assert float(tw.grad(lambda a: a * w)(w)) == 3
    assert [float(g) for g in tw.grad(lambda a, b: a * b**2, (0, 1))(w, w)] == [9, 18]
    with blocking.tape() as tape:
        slope = tw.grad(lambda x: w**2 * x**2)(5.0)
    assert float(tape.gradient(slope, w)) == 60


def test_python_may_branch_on_values_outside_a_trace(blocking):
    assert [float(tw.grad(lambda x: x**2 if x > 0 else 7)(x)) for x in (3.0, -1.0)] == [6, 0]


def test_inside_control_flow(blocking):
    def descent(a):
        slope = tw.grad(lambda x: (x - a**2) ** 2)
        return tw.while_loop(lambda x: abs(slope(x)) > 1e-12, lambda x: x - 0.4 * slope(x), 0 * a)

    assert_allclose(blocking.read(tw.value_and_grad(descent)(3.0)), [9, 6])
    x = blocking.tensor([1.0, 2.0])
    assert_allclose(tw.scan(lambda c, row: (c, forward(tw.sin)(row)), 0.0, x)[1].numpy(), np.cos([1, 2]))


@pytest.mark.parametrize("jacobian", [tw.jacfwd, tw.jacrev])
def test_jacobians_are_nested_as_the_value_and_then_the_arguments(blocking, jacobian):
    a, x = rng.normal(size=(2, 3)), rng.normal(size=3)
    found, aux = jacobian(lambda a, x: ({"y": a @ x, "s": tw.sum(x), "c": 1.0}, "aux"), (0, 1), has_aux=True)(a, x)
    found = blocking.read(found)
    assert aux == "aux"
    assert_allclose(found["y"][0], np.eye(2)[:, :, None] * x)
    assert_allclose(found["y"][1], a)
    assert_allclose(found["s"][1], np.ones(3))
    assert found["s"][0].tolist() == found["c"][0].tolist() == np.zeros((2, 3)).tolist()


def test_hessians_of_trees_and_of_vectors(blocking):
    found = blocking.read(tw.hessian(lambda p: p["a"] * tw.sum(p["b"] ** 2))({"a": 3.0, "b": np.array([1.0, 2.0])}))
    assert [found[i][j].tolist() for i in "ab" for j in "ab"] == [0, [2, 4], [2, 4], [[6, 0], [0, 6]]]
    found, aux = tw.hessian(lambda x: (x * x[0], 5), has_aux=True)(np.ones(2))
    assert (found.numpy().tolist(), aux) == ([[[2, 0], [0, 0]], [[0, 1], [1, 0]]], 5)


def test_a_pullback_serves_again_and_inside_other_transforms(blocking):
    a, x = rng.normal(size=(3, 3)), rng.normal(size=3)
    _, pullback, aux = tw.vjp(lambda x: ({"y": tw.matmul(a, x)}, 1), x, has_aux=True)
    assert aux == 1
    for row in range(2):
        assert_allclose(pullback({"y": np.eye(3)[row]})[0].numpy(), a[row])
    assert_allclose(tw.vmap(pullback)({"y": np.eye(3)})[0].numpy(), a)
    assert_allclose(tw.grad(lambda x: tw.sum(tw.vmap(tw.vjp(tw.sin, x)[1])(np.eye(3))[0]))(x).numpy(), -np.sin(x))


def test_a_pullback_in_a_later_trace_gives_what_it_does_outside_or_refuses(url):
    @tw.custom_gradient
    def clipped(x):
        return x, lambda g: tw.clip(g, -1, 1)

    with tw.connect_blocking(url):
        (rows,) = tw.vmap(tw.vjp(tw.sqrt, np.array([0.0, 4.0]))[1])(np.array([[0.0, 2.0]]))
        assert rows.numpy().tolist() == [[0, 0.5]]
        with pytest.raises(tw.UnimplementedError, match="call vjp inside"):
            tw.vmap(tw.vjp(clipped, 1.0)[1])(np.array([3.0]))[0].numpy()


def test_missing_data_spoils_only_its_own_entry_of_a_jacobian(blocking):
    a = np.array([[1, np.nan, 0], [np.inf, 2, 3]])
    np.testing.assert_array_equal(tw.jacfwd(lambda x: tw.matmul(a, x))(np.ones(3)).numpy(), a)


@pytest.mark.parametrize("outer", [tw.jacfwd, tw.jacrev])
def test_an_infinite_tangent_of_a_product_has_no_finite_derivative(blocking, outer):
    found = outer(tw.jacfwd(lambda x: tw.matmul(np.eye(2), tw.sqrt(x))))(np.array([0.0, 1.0])).numpy()
    assert found[:, 0, 0].tolist() == [-np.inf, 0]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: tw.grad(3), "takes a function"),
        (lambda: tw.grad(tw.sin)(np.ones(2)), r"one float scalar, but it returned float64\[2\]"),
        (lambda: tw.grad(lambda x: (x, x))(1.0), "a tuple of 2.*has_aux"),
        (lambda: tw.grad(tw.sin, has_aux=True)(1.0), "must return a pair"),
        (lambda: tw.grad(tw.sum)(np.arange(2)), r"argument 0 holds int64\[2\]"),
        (lambda: tw.grad(tw.sum)("x"), "holds a str"),
        (lambda: tw.grad(tw.sin, 1)(1.0), "argnums names argument 1"),
        (lambda: tw.grad(tw.sin, (0, -1))(1.0), "twice"),
        (lambda: tw.jvp(tw.sin, 1.0, 1.0), "must be tuples"),
        (lambda: tw.jvp(tw.sin, (np.ones(2),), (np.ones(3),)), r"shape \(3,\)"),
        (lambda: tw.vjp(lambda x: {"a": x}, 1.0)[1]({"b": 1.0}), "keys"),
        (lambda: tw.jacrev(lambda x: x > 0)(1.0), "bool"),
    ],
)
def test_a_mistake_is_named(blocking, mistake, words):
    with pytest.raises(tw.InvalidArgumentError, match=words):
        mistake()


def test_a_loop_of_calls_leaves_nothing_behind(blocking, http):
    @tw.custom_jvp
    def exp(x):
        return tw.exp(x)

    exp.defjvp(lambda p, t: (exp(*p), exp(*p) * t[0]))

    def step():
        w = blocking.tensor(np.ones(3))
        inner = tw.checkpoint(lambda x: tw.cond(x > 0, lambda: exp(x * w[0]), lambda: x))
        tw.vjp(tw.vmap(tw.grad(inner)), w)[1](w)
        tw.hessian(tw.sum)(w)

    gc.disable()
    try:
        step()
        step()
        blocking.sync()
    finally:
        gc.enable()
    assert answer(http.get(f"/v1/contexts/{blocking.id}/functions"))["functions"] == []
    assert blocking.stats()["tensors"] == 0
