"""vmap, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapewire.client as tw

rng = np.random.default_rng(0)
A, B = rng.normal(size=(2, 3, 4)), rng.normal(size=(4, 3))


async def test_axes_as_ints_none_and_trees(ctx):
    def f(p, power, *, shift):
        return {"y": p["a"] * p["b"][0] ** power + shift, "shared": p["b"][1] * 2, "constant": 1.0}

    axes = {"shared": None, "y": -2, "constant": 0}
    found = tw.vmap(f, ({"b": [0, None], "a": -1}, None), axes)({"a": A, "b": (B, A)}, 2, shift=np.arange(4.0))
    found = await ctx.read(found)
    assert_allclose(found["y"], (A * B.T**2 + np.arange(4)).swapaxes(1, 2))
    assert_allclose(found["shared"], 2 * A)
    assert found["constant"].tolist() == [1] * 4


def test_nested_with_closures_over_slices_and_variables(blocking):
    w = blocking.variable(2.0)
    table = tw.vmap(lambda x: tw.vmap(lambda y: w * x - y)(B[0]))
    for function in table, blocking.function(table):
        with blocking.tape() as tape:
            found = function(B[1])
        assert_allclose(found.numpy(), 2 * B[1][:, None] - B[0])
        assert_allclose(float(tape.gradient(found, w)), 3 * B[1].sum())


def test_indices_empty_batches_and_draws(blocking):
    assert_allclose(tw.vmap(lambda table, i: table[i], [None, 0])(B, np.array([3, 0])).numpy(), B[[3, 0]])
    assert tw.vmap(tw.sum)(np.ones((0, 3))).numpy().shape == (0,)
    assert len(set(tw.vmap(lambda: tw.ops.RandomNormal(shape=[]), axis_size=5)().numpy())) == 5


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: tw.vmap(tw.maximum)(A, B), r"one size.*axis 0 of float64\[4, 3\]"),
        (lambda: tw.vmap(tw.sin)(1.0), "there are 0 axes"),
        (lambda: tw.vmap(tw.sin, None)(A), "no argument is cut"),
        (lambda: tw.vmap(tw.sin, (0, 0))(A), "1 item"),
        (lambda: tw.vmap(tw.sin, "0")(A), "must be an int"),
        (lambda: tw.vmap(lambda p: p["a"], ({"b": 0},))({"a": A}), r"keys \['a'\]"),
        (lambda: tw.vmap(tw.sum, out_axes=1)(A), "out_axes"),
        (lambda: tw.vmap(tw.sin, out_axes=None)(A), "differs between slices"),
        (lambda: tw.vmap(lambda _: 1.0, out_axes=None)(A[:0]), "no slice"),
        (lambda: tw.vmap(tw.floor, out_axes=None)(A).numpy(), "differs between slices"),
    ],
)
def test_a_mistake_is_named(url, mistake, words):
    with tw.connect_blocking(url), pytest.raises(tw.InvalidArgumentError, match=words):
        mistake()
