"""A sum of products over a loop's turns becomes one product after it, unless something else reads the sum."""

import itertools

import numpy as np
import pytest
from plans import applied, native, run, traced, with_gradients

from tapewire.executor.compiler.native.compilation import compiled
from tapewire.executor.compiler.passes.loops.products import products_after_loops
from tapewire.executor.compiler.passes.simplify import runnable
from tapewire.executor.compiler.routines import plan_for
from tapewire.executor.ir.graph_ops import SCAN, bind_scan
from tapewire.executor.ops.notation import op
from tapewire.wire.errors import InvalidArgumentError

rng = np.random.default_rng(0)
START, LEFT, RIGHT = rng.normal(size=(50, 60)), rng.normal(size=(7, 50, 3)), rng.normal(size=(7, 3, 60))


def summing(step, left=LEFT, right=RIGHT):
    scan = bind_scan(traced(step, START, left[0], right[0]), 1, 2, len(left), reverse=True)
    return traced(lambda *inputs: applied(scan, *inputs), START, left, right)


def is_rewritten(graph):
    return products_after_loops(plan_for(graph).graph, runnable) is not plan_for(graph).graph


@pytest.mark.parametrize(("flip_a", "flip_b"), list(itertools.product([False, True], repeat=2)))
def test_the_sum_is_the_same(flip_a, flip_b):
    left, right = (x.swapaxes(1, 2).copy() if flip else x for x, flip in ((LEFT, flip_a), (RIGHT, flip_b)))
    graph = summing(lambda total, a, b: op("MatMul", a, b, transpose_a=flip_a, transpose_b=flip_b) + total, left, right)
    assert is_rewritten(graph)
    np.testing.assert_allclose(run(native(graph), [START, left, right])[0], START + (LEFT @ RIGHT).sum(0), atol=1e-13)


@pytest.mark.parametrize(
    "step",
    [
        lambda total, a, b: [total + a @ b, op("Sum", total)],
        lambda total, a, b: [(new := total + a @ b), op("Sum", new)],
        lambda total, a, b: [(new := total + a @ b), new],
        lambda total, a, b: [total + (term := a @ b), term],
        lambda total, a, b: total * 0.5 + a @ b,
    ],
)
def test_a_sum_that_is_read_or_scaled_stays_in_its_loop(step):
    assert not is_rewritten(summing(step))


def test_a_check_of_the_sum_still_fails():
    def step(total, a, b):
        op("CheckNumerics", new := total + a @ b)
        return new

    graph, left = summing(step), LEFT.copy()
    left[4, 0, 0] = np.inf
    assert is_rewritten(graph)
    with pytest.raises(InvalidArgumentError):
        run(native(graph), [START, left, RIGHT])


@pytest.mark.parametrize("batch", [(), (4,)])
def test_a_recurrent_network_has_one_forward_loop_and_its_weights_gradient_follows_the_backward_one(batch):
    w, xs = rng.normal(size=(128, 128)) / 20, rng.normal(size=(9, *batch, 128))

    def loss(w, xs):
        body = traced(lambda h, x, w: [(new := op("Tanh", h @ w + x)), op("Sum", new * new)], xs[0], xs[0], w)
        return op("Sum", applied(bind_scan(body, 1, 1, 9), xs[0], xs, w)[1])

    graph = traced(with_gradients(loss), w, xs)
    assert is_rewritten(graph) and sum(step.bound.op is SCAN for step in plan_for(graph).graph.steps) == 2
    plan = compiled(plan_for(graph), exact=lambda: pytest.fail("no mask is needed"))
    assert plan.program.wholly_native
    for found, wanted in zip(run(plan, [w, xs]), run(plan_for(graph), [w, xs]), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-12)
