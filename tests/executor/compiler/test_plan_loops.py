"""Loops and large values, in plain and native plans, against NumPy."""

import numpy as np
import pytest
from plans import applied, native, run, started, traced

from tapewire.executor.compiler.routines import plan_for
from tapewire.executor.ir.graph_ops import bind_if, bind_scan, bind_while
from tapewire.executor.ops.notation import op
from tapewire.executor.runtime.kernels import finish
from tapewire.wire.errors import InvalidArgumentError

SIZE = 10_000
either_plan = pytest.mark.parametrize("make", [plan_for, native])
rng = np.random.default_rng(0)

# Each maps two carries and a row to the next carries and a value to stack, for terms and arrays alike.
TURNS = {
    "in place": lambda a, b, x: [a * 0.5 + x, b - a, a + b],
    "swapped": lambda a, b, x: [b, a, x],
    "shifted": lambda a, b, x: [a[::-1] + x, b[::-1], b],
    "the same twice": lambda a, b, x: [a + b, a + b, a + b],
    "from the row": lambda a, b, x: [x, a * 2, b],
}


def whole_numbers(*shape):
    return rng.integers(-9, 9, shape).astype(np.float64)


@either_plan
@pytest.mark.parametrize("size", [3, SIZE])
@pytest.mark.parametrize("length, reverse", [(0, False), (1, False), (4, True), (5, False)])
@pytest.mark.parametrize("turn", TURNS.values(), ids=TURNS)
def test_a_scan_hands_its_carries_on(turn, length, reverse, size, make):
    inputs = a, b, rows = whole_numbers(size), whole_numbers(size), whole_numbers(length, size)
    bound = bind_scan(traced(turn, a, b, a), 2, 1, length, reverse)
    stacked, before = np.empty_like(rows), [x.copy() for x in inputs]
    for i in range(length)[:: -1 if reverse else 1]:
        a, b, stacked[i] = turn(a, b, rows[i])
    found = run(make(traced(lambda *terms: applied(bound, *terms), *inputs)), inputs)
    for x, y in zip([*found, *inputs], [a, b, stacked, *before], strict=True):
        np.testing.assert_array_equal(x, y)


def counting_down(limit):
    def function(count, x):
        body = traced(lambda going, count, x: [count > 1, count - 1, x[::-1] * 2 + 1], count > 0, count, x)
        return applied(bind_while(body, limit), count > 0, count, x)[2:]

    return function


@either_plan
@pytest.mark.parametrize("size", [3, SIZE])
def test_a_while_runs_up_to_its_limit(size, make):
    start = x = whole_numbers(size)
    plan = make(traced(counting_down(3), np.array(0), x))
    for count in range(4):
        found, turns = run(plan, [np.array(count), start])
        np.testing.assert_array_equal(found, x)
        assert turns == count
        x = x[::-1] * 2 + 1
    with pytest.raises(InvalidArgumentError, match="max_iterations, which is 3"):
        run(plan, [np.array(4), start])


@either_plan
@pytest.mark.parametrize("size", [3, SIZE])
def test_only_the_branch_taken_can_fail(size, make):
    x = np.full(size, np.nan)
    bound = bind_if(
        traced(lambda x: op("CheckNumerics", x) + 1, x), traced(lambda x: op("IsNan", x).astype("float64"), x)
    )
    plan = make(traced(lambda *terms: applied(bound, *terms), np.array(True), x))
    np.testing.assert_array_equal(run(plan, [np.array(False), x])[0], np.ones(size))
    with pytest.raises(InvalidArgumentError, match="NaN"):
        run(plan, [np.array(True), x])


def test_nested_native_loops_pause_and_resume_where_they_were():
    zero = np.array(0)
    halve, triple = traced(lambda n: n // 2, zero), traced(lambda n: n * 3 + 1, zero)

    def step(going, n):
        (n,) = applied(bind_if(halve, triple), op("Equal", n % 2, 0), n)
        return [n > 1, n]

    def turn(total, start):
        *_, steps = applied(bind_while(traced(step, start > 1, start), 1000), start > 1, start)
        return [total + steps, steps]

    starts = np.arange(1, 20_001)
    bound = bind_scan(traced(turn, zero, zero), 1, 1, len(starts))
    plan = native(traced(lambda *terms: applied(bound, *terms), zero, starts))
    assert plan.program.wholly_native
    assert len(list(started(plan, [zero, starts]))) > 3

    wanted, n = np.zeros_like(starts), starts
    while (n > 1).any():
        wanted += n > 1
        n = np.where(n == 1, 1, np.where(n % 2, 3 * n + 1, n // 2))
    total, steps = finish(started(plan, [zero, starts]))
    np.testing.assert_array_equal(steps, wanted)
    assert total == wanted.sum()


def test_the_plain_layout_reuses_memory_along_a_chain():
    def chain(x):
        for _ in range(20):
            x = x[::-1] + 1
        return x

    x = whole_numbers(SIZE)
    plan = plan_for(traced(chain, x))
    assert plan.scratch <= 2 * x.nbytes
    np.testing.assert_array_equal(run(plan, [x])[0], x + 20)


@either_plan
def test_an_output_takes_an_input_s_place_only_when_nothing_needs_it(make):
    x = whole_numbers(SIZE)
    assert make(traced(lambda x: x + 1, x)).overwrites == ((0, 0),)
    assert make(traced(lambda x: x[::-1] + x, x)).overwrites == ()
    plan, infinite = make(traced(lambda x: [x + 1, op("CheckNumerics", op("Sum", x))], x)), np.append(x[1:], np.inf)
    given = infinite.copy()
    with pytest.raises(InvalidArgumentError, match="Infinity"):
        run(plan, [given], outs={k: given for _, k in plan.overwrites})
    np.testing.assert_array_equal(given, infinite)


@either_plan
def test_many_like_variables_are_each_updated_in_place(make):
    arrays = [whole_numbers(SIZE) for _ in range(60)]
    plan = make(traced(lambda *ws: [op("AssignSub", w, w * 0.5) for w in ws[::-1]], *arrays))
    assert {(59 - k, k) for k in range(60)} <= set(plan.overwrites)
    assert len(plan.overwrites) <= 2 * 60
    halves = [x / 2 for x in arrays[::-1]]
    np.testing.assert_array_equal(run(plan, arrays, outs=dict(enumerate(arrays[::-1]))), halves)


@pytest.mark.parametrize("widths", [(1, 300), (300, 1), (1, 300, 1), (1, 1, 300), (300, 1, 1)])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_state_joined_to_its_boundaries_is_one_loop(widths, axis):
    pieces = [np.moveaxis(whole_numbers(width, 3), 0, axis) for width in widths]
    plan = native(traced(lambda *x: op("ConcatV2", *x, axis=axis)[::-1] * 2, *pieces))
    assert len(plan.program.instructions) == 1
    np.testing.assert_array_equal(run(plan, pieces)[0], np.concatenate(pieces, axis)[::-1] * 2)
