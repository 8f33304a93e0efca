"""Native code without masks gives what the masked graph does, or hands the call over."""

import math

import numpy as np
import pytest
from plans import run, traced, with_gradients
from random_graphs import smooth_case

from tapewire.executor.compiler import policy
from tapewire.executor.compiler.native.compilation import compiled
from tapewire.executor.compiler.passes.stable.stabilizer import Stabilizer
from tapewire.executor.compiler.routines import plan_for
from tapewire.executor.compiler.tiers import BACKGROUND, TieredPlan
from tapewire.executor.ops.notation import op
from tapewire.executor.runtime.dispatcher import Term
from tapewire.executor.runtime.kernels import Budget

root_where_positive = with_gradients(lambda x: op("Sum", op("SelectV2", x > 0, op("Sqrt", x), 0)))


def hopeful(graph):
    """The plan, and a list that grows whenever it hands a call over."""
    plain, misses = plan_for(graph), []
    return compiled(plain, exact=lambda: misses.append(1) or plain), misses


def test_masks_are_left_out_until_one_matters():
    plan, misses = hopeful(traced(root_where_positive, np.ones(2)))
    assert not any("_Masked" in loop for loop in plan.fused_ops())
    np.testing.assert_array_equal(run(plan, [np.array([4.0, 16])])[1], [0.25, 0.125])
    assert not misses
    np.testing.assert_array_equal(run(plan, [np.array([4.0, -1])])[1], [0.25, 0])
    assert misses


@pytest.mark.parametrize(
    "hide",
    [
        lambda g: op("Exp", -abs(g)),
        lambda g: 1 / (g + 1),
        lambda g: g < 1,
        lambda g: (g + 1)[1:],
        lambda g: op("Cast", g, dtype="int32"),
        lambda g: op("MatrixInverse", op("Reshape", op("Exp", -abs(g)), shape=[2, 1, 1])),
    ],
)
def test_an_infinity_is_noticed_though_no_output_shows_it(hide):
    inputs = [np.array([math.inf, 2]), np.array([False, True])]
    graph = traced(lambda x, mask: hide(op("_Masked", x, mask)), *inputs)
    plan, misses = hopeful(graph)
    np.testing.assert_array_equal(run(plan, inputs), run(plan_for(graph), inputs))
    assert misses


def test_a_variable_is_updated_in_place_only_once_and_from_the_masked_gradient():
    def step(x):
        return op("AssignSub", x, root_where_positive(x)[1])

    x = np.resize([4.0, -1], 20_000)
    plan, misses = hopeful(traced(step, x))
    assert plan.overwrites == ((0, 0),)
    run(plan, [x], outs={0: x})
    np.testing.assert_array_equal(x, np.resize([3.75, -1], 20_000))
    assert misses


@pytest.mark.parametrize("seed", range(8))
def test_random_gradients_agree(seed):
    graph, inputs = smooth_case(3000 + seed, seed % 4 == 0)
    for found, wanted in zip(run(hopeful(graph)[0], inputs), run(plan_for(graph), inputs), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-9 * max(1, np.abs(wanted).max()))


def test_a_function_that_keeps_needing_its_masks_gets_code_with_them(monkeypatch):
    monkeypatch.setattr(policy, "_mode", "hot")
    x = np.array([4.0, -1])
    tiers = TieredPlan(plan_for(traced(root_where_positive, x)))
    for has_masks in (False, True):
        with np.errstate(all="ignore"):
            for _ in range(21):
                np.testing.assert_array_equal(tiers.current().call([x])[1], [0.25, 0])
                BACKGROUND.drain()
        assert any("_Masked" in loop for loop in tiers.current().fused_ops()) == has_masks


def test_masks_that_are_needed_only_now_and_then_stay_out(monkeypatch):
    monkeypatch.setattr(policy, "_mode", "always")
    usual, rare = np.array([4.0, 1]), np.array([4.0, -1])
    tiers = TieredPlan(plan_for(traced(root_where_positive, rare)))

    def has_masks_after(points):
        with np.errstate(all="ignore"):
            for x in points:
                np.testing.assert_array_equal(tiers.current().call([x])[1], [0.25, 0.5 * (x[1] > 0)])
        return any("_Masked" in loop for loop in tiers.current().fused_ops())

    assert not has_masks_after([rare, *[usual] * 19] * 30)
    assert has_masks_after([rare] * 20)
    assert not has_masks_after([usual] * 500)


def test_an_attempt_is_given_up_at_a_failed_check():
    x = np.array([4.0, -1])
    plan, misses = hopeful(traced(root_where_positive, x))
    assert plan.attempt([x], [None] * 2, None, Budget(1, 0)) is None and not misses
    np.testing.assert_array_equal(plan.attempt([abs(x)], [None] * 2, None, Budget(1, 0))[1], [0.25, 0.5])


@pytest.mark.parametrize(("dtype", "far"), [(np.float32, 1e25), (np.float64, 1e170)])
def test_a_norm_does_without_its_unit_until_a_size_is_extreme(dtype, far):
    def weighted_norm(x, weights):
        stable = Stabilizer(x.dispatcher.backend)
        x, weights = Term(stable, x.handle), Term(stable, weights.handle)
        return op("Sqrt", op("Sum", weights * op("Square", x)))

    plan, misses = hopeful(traced(weighted_norm, np.ones(2, dtype), np.ones(2, dtype)))
    assert "_Binade" not in {name for loop in plan.fused_ops() for name in loop}
    largest = float(np.finfo(dtype).max)
    for size, weight, missed in [(1, 1, 0), (0, 1, 0), (far, 1, 1), (1 / far, 1, 2), (100, largest / 64, 3)]:
        (found,) = run(plan, [np.array([3 * size, 4 * size], dtype), np.full(2, weight, dtype)])
        assert (found, len(misses)) == (pytest.approx(5 * size * weight**0.5, rel=1e-6, abs=0), missed)
