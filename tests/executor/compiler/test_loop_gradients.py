"""Gradients of loops, and indexed writes in them, in plain and native plans."""

import os

import numpy as np
import pytest
from plans import applied, dirty, native, run, started, traced, with_gradients

from tapewire.executor.compiler.native import compilation
from tapewire.executor.compiler.native.nests.instructions import Launch
from tapewire.executor.compiler.routines import plan_for
from tapewire.executor.ir.graph import subgraphs
from tapewire.executor.ir.graph_ops import LOOPS, bind_if, bind_scan, bind_while
from tapewire.executor.ops.assignment import assigned, incremented
from tapewire.executor.ops.notation import op
from tapewire.executor.runtime.buffers import Pool
from tapewire.executor.runtime.kernels import Budget, finish
from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError

either_plan = pytest.mark.parametrize("make", [plan_for, native])


class Traced:
    """Loops and writes as ops. A body takes its counter, the carries and the other tensors, and gives the carries."""

    assigned, incremented = staticmethod(assigned), staticmethod(incremented)

    @staticmethod
    def repeat(count, body, carries, *others):
        """A Scan if the count is a number, and else a While."""
        zero, size = carries[0]._op("Identity", [{"value": 0, "dtype": "int64"}], None), len(carries)
        if isinstance(count, int):
            graph = traced(lambda t, *rest: [t + 1, *body(t, *rest)], zero, *carries, *others)
            return applied(bind_scan(graph, 1 + size, 0, count), zero, *carries, *others)[1:]
        given = [count > 0, zero, *carries, count, *others]
        graph = traced(lambda _, t, *x: [t + 1 < x[size], t + 1, *body(t, *x[:size], *x[size + 1 :])], *given)
        return applied(bind_while(graph, 10**9), *given)[2:-1]

    @staticmethod
    def choose(condition, then, otherwise, *given):
        return applied(bind_if(traced(then, *given), traced(otherwise, *given)), condition, *given)


class InNumpy:
    """The same on complex arrays, whose imaginary parts give derivatives."""

    @staticmethod
    def assigned(x, index, value):
        x = x.copy()
        x[index] = value
        return x

    @staticmethod
    def incremented(x, index, value):
        x = x.copy()
        np.add.at(x, index, value)
        return x

    @staticmethod
    def repeat(count, body, carries, *others):
        for t in range(count):
            carries = body(np.int64(t), *carries, *others)
        return carries

    @staticmethod
    def choose(condition, then, otherwise, *given):
        return (then if condition else otherwise)(*given)


def recurrence(k, count, p, h, y):
    def turn(t, h, p, y):
        return [k.assigned(h, t + 1, p[0] * h[t] + p[1] * y[t])]

    return k.repeat(count, turn, [h], p, y)[0][5]


def read_after_the_write(k, count, p, h, y):
    def turn(t, h, total, p, y):
        new = k.incremented(h, t, p[0] * total)
        return [new, total * 0.5 + h[t] * new[t] * y[t + 1]]

    return k.repeat(count, turn, [h, p[1]], p, y)[1]


def through_reshapes(k, count, p, h, y):
    def turn(t, h, p, y):
        value = h.reshape(-1)[t] * y.reshape(-1, 2)[t, 1] + h[t, 0] * p[0]
        return [k.assigned(k.incremented(h, (t + 1, slice(None)), value), (t, 1), p[1])]

    return k.repeat(count, turn, [h.reshape(-1, 2)], p, y)[0][5, 0]


def in_a_branch(k, count, p, h, y):
    def write(t, h, p, y):
        return [k.assigned(h, t + 1, h[t] * y[t] + p[0] * h[0])]

    def turn(t, h, p, y):
        return k.choose(t % 3 != 1, write, lambda t, h, p, y: [h], t, h, p, y)

    return k.repeat(count, turn, [h], p, y)[0][4] * p[1]


def repeated_indices_and_slices(k, count, p, h, y):
    def turn(t, h, p, y):
        h = k.assigned(h, t + np.array([2, 1, 2]), h[t + np.array([0, 1, 2])] * p[0])
        return [k.assigned(k.incremented(h, t + np.array([1, 1]), y[t] * p[1]), slice(0, 2), h[3:5])]

    (h,) = k.repeat(count, turn, [h], p, y)
    return h[5] * h[1]


def nested(k, count, p, h, y):
    def cell(j, h, i, p, y):
        return [k.assigned(h, (i + 1, j + 1), h[i, j + 1] * p[0] + h[i + 1, j] * y[i + j])]

    def row(i, h, p, y):
        return k.repeat(3, cell, [h], i, p, y)

    return k.repeat(count, row, [h.reshape(-1, 4)], p, y)[0][5, 3] * p[1]


MODELS = [recurrence, read_after_the_write, through_reshapes, in_a_branch, repeated_indices_and_slices, nested]


def read_by_a_while(k, count, p, h, y):
    def turn(t, h, p, y):
        (total,) = k.repeat(t + 1, lambda j, total, h, y: [total * 0.5 + h[j] * y[j]], [p[1]], h, y)
        return [k.assigned(h, t + 1, total * p[0])]

    return k.repeat(count, turn, [h], p, y)[0][5]


def slope_along(model, count, point, direction):
    return model(InNumpy, count, *(x + 1e-30j * d for x, d in zip(point, direction, strict=True))).imag / 1e-30


@pytest.mark.parametrize("as_while", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_indexed_writes_have_the_right_gradient_and_touch_only_their_part(model, as_while):
    rng, size = np.random.default_rng(0), 80_000
    point, direction = ([rng.normal(size=n) for n in (2, size, size)] for _ in range(2))
    inputs = [*point, np.array(6)]
    graph = traced(with_gradients(lambda *x: model(Traced, x[3] if as_while else 6, *x[:3]), 3), *inputs)
    plain = plan_for(graph)
    compiled, optimistic = native(graph), compilation.compiled(plain, exact=lambda: plain)
    for plan in (plain, compiled, optimistic):
        value, *gradients = run(plan, inputs)
        assert value == pytest.approx(model(InNumpy, 6, *point), rel=1e-12)
        found = sum(g @ d for g, d in zip(gradients, direction, strict=True))
        assert found == pytest.approx(slope_along(model, 6, point, direction), rel=1e-10)

    assert compiled.program.wholly_native
    steps = [*compiled.program.instructions, *optimistic.program.instructions]
    bodies = [body for step in steps for body in getattr(step, "bodies", ())]
    inside = [step for body in bodies for step in body.walk()]
    assert max(step.cost for step in inside if isinstance(step, Launch)) < 200
    assert all(getattr(step, "staged_bytes", 0) < 200 for step in compiled.program.walk())
    # A copy would need a place to go.
    assert all(body.frame_bytes < size for body in bodies)
    loops = [step for step in plain.graph.steps if step.bound.op in LOOPS]
    assert len(loops) == 2
    assert all(plain.planner.routine_of(step.bound).scratch == 0 for step in loops)


@pytest.mark.parametrize("model", [recurrence, in_a_branch, nested, read_by_a_while])
def test_second_derivatives_through_writes(model):
    rng = np.random.default_rng(1)
    point, direction = ([rng.normal(size=n) for n in (2, 40, 40)] for _ in range(2))

    def slope(p, h, y, count):
        return op("Sum", with_gradients(lambda *x: model(Traced, x[3], *x[:3]))(p, h, y, count)[1] * [1.0, 0.0])

    _, *gradients = run(plan_for(traced(with_gradients(slope, 3), *point, np.array(6))), [*point, np.array(6)])
    first, step = [np.array([1.0, 0.0]), np.zeros(40), np.zeros(40)], 1e-5
    ends = [[x + sign * step * d for x, d in zip(point, direction, strict=True)] for sign in (1, -1)]
    wanted = (slope_along(model, 6, ends[0], first) - slope_along(model, 6, ends[1], first)) / (2 * step)
    assert sum(g @ d for g, d in zip(gradients, direction, strict=True)) == pytest.approx(wanted, rel=1e-6)


@either_plan
@pytest.mark.parametrize("as_while", [False, True])
def test_a_carry_that_is_read_whole_is_restored_and_not_stacked(make, as_while):
    rng = np.random.default_rng(2)
    point, direction = ([rng.normal(size=n) for n in (2, 10_000, 10_000)] for _ in range(2))
    inputs, room = [*point, np.array(30)], 6 * point[1].nbytes
    plan = make(
        traced(with_gradients(lambda *x: read_by_a_while(Traced, x[3] if as_while else 30, *x[:3]), 3), *inputs)
    )
    assert plan.scratch < room
    outs = [None, None, np.empty(10_000), np.empty(10_000)]
    _, *gradients = finish(plan.run(inputs, outs, dirty(plan.scratch), Budget(1, room)))
    found = sum(g @ d for g, d in zip(gradients, direction, strict=True))
    assert found == pytest.approx(slope_along(read_by_a_while, 30, point, direction), rel=1e-10)


def power(x, count):
    return Traced.repeat(count, lambda t, y, x: [y * x], [x * 0 + 1], x)[0]


def derivative(function):
    return lambda *terms: with_gradients(function)(*terms)[1]


@either_plan
def test_one_plan_serves_every_count_to_third_order(make):
    x = np.array(1.00001)
    plan = make(traced(with_gradients(derivative(derivative(power))), x, np.array(0)))
    for n in (5, 0, 1, 9000 if make is native else 50, 3):
        second, third = run(plan, [x, np.array(n)])
        assert second == pytest.approx(n * (n - 1) * x ** (n - 2), rel=1e-9)
        assert third == pytest.approx(n * (n - 1) * (n - 2) * x ** (n - 3), rel=1e-9)


@either_plan
def test_a_while_s_gradient_inside_loops_and_the_gradient_of_that(make):
    def series(x, count):
        def term(t, total, x):
            return [total + derivative(power)(x, t)]

        return Traced.repeat(2, lambda _, total, x, n: Traced.repeat(n, term, [total], x), [x * 0], x, count)[0]

    x = np.array(0.9)
    plan = make(traced(with_gradients(series), x, np.array(0)))
    assert make is plan_for or plan.program.wholly_native
    for count in (7, 0, 12):
        n = np.arange(count)
        wanted = [2 * np.sum(n * x ** (n - 1)), 2 * np.sum(n * (n - 1) * x ** (n - 2))]
        np.testing.assert_allclose(run(plan, [x, np.array(count)]), wanted, rtol=1e-12)


@either_plan
@pytest.mark.parametrize("size", [500, 10_000])
def test_the_history_is_counted_and_refused_past_the_limit(make, size):
    x, pool = np.full(size, 1.001), Pool(1 << 30)
    plan = make(traced(with_gradients(lambda x, n: op("Sum", power(x, n))), x, np.array(0)))

    def work(count):
        outs = [None, np.empty(size) if size > 8192 else None]
        return plan.run([x, np.array(count)], outs, dirty(plan.scratch), Budget(1, 100 * x.nbytes, pool))

    np.testing.assert_allclose(finish(work(50))[1], 50 * x**49)
    with pytest.raises(ResourceExhaustedError, match=r"While: the gradient of \d+ iterations .* memory limit"):
        finish(work(101))
    assert pool.in_use == 0


def test_a_native_gradient_can_be_given_up_and_frees_its_history():
    x, pool = np.array(1.0), Pool(1 << 30)
    plan = native(traced(with_gradients(power), x, np.array(0)))
    work = plan.run([x, np.array(10**8)], [None, None], dirty(plan.scratch), Budget(1, 1 << 30, pool))
    next(work)
    assert 0 < pool.in_use < 1 << 24
    work.close()
    assert pool.in_use == 0


@either_plan
def test_a_write_out_of_range_fails_and_leaves_the_input(make):
    inputs = p, h, y = [np.ones(2), np.ones(10_000), np.ones(10_000)]
    plan = make(traced(lambda p, h, y: Traced.repeat(3, lambda t, h: [assigned(h, t * 5000, 7)], [h]), *inputs))
    with pytest.raises(InvalidArgumentError, match="10000, which is out of range"):
        finish(started(plan, inputs, outs={k: inputs[i] for i, k in plan.overwrites}))
    assert all((x == 1).all() for x in (p, h, y))


@either_plan
def test_loops_that_start_alike_and_go_apart_are_not_confused(make):
    def loops(x, rate):
        first = Traced.repeat(4, lambda t, a, b, r: [a + b, b * r], [x, x], rate)
        second = Traced.repeat(4, lambda t, a, b, r: [a + b, b * r + t.astype("float64") // 2], [x, x], rate)
        return [*first, *second, *Traced.repeat(4, lambda t, b, r: [b * r], [x], rate)]

    inputs = [np.array(1.0), np.array(2.0)]
    np.testing.assert_array_equal(run(make(traced(loops, *inputs)), inputs), [16, 16, 17, 19, 16])


def test_a_loop_with_no_turn_does_not_run_what_is_taken_out_of_it():
    def loop(x, index, count):
        return Traced.repeat(count, lambda t, total, x, i: [total + x[i] * op("Sqrt", x[0])], [x[1]], x, index)[0]

    inputs = [np.array([0.0, 3.0]), np.array(7), np.array(0)]
    value, gradient = run(plan_for(traced(with_gradients(loop), *inputs)), inputs)
    assert (value, gradient.tolist()) == (3, [0, 1])


def test_a_product_is_saved_and_not_computed_again():
    def network(w, h):
        return op("Sum", Traced.repeat(5, lambda t, h, w: [op("Tanh", w @ h)], [h], w)[0])

    plan = plan_for(traced(with_gradients(network), np.eye(20), np.ones((20, 1))))
    bodies = [body for step in plan.graph.steps for body in subgraphs(step.bound)]
    assert [sum(step.bound.op.name == "MatMul" for step in body.steps) for body in bodies] == [1, 2]


def test_an_optimistic_loop_that_python_drives_falls_back_to_its_masks():
    def loop(x):
        def turn(t, y):
            return [op("SelectV2", y > 0, op("Sqrt", y), y)]

        return op("Sum", Traced.repeat(1, turn, [x])[0])

    x = np.resize([-1.0, 4.0], 1_000_000)
    plain = plan_for(traced(with_gradients(loop), x))
    plan = compilation.compiled(plain, exact=lambda: plain)
    assert not plan.program.has_native_control_flow
    np.testing.assert_array_equal(run(plan, [x])[1], np.resize([1, 0.25], x.size))


def random_block(k, rng, depth, size):
    """A function of a counter and (a, b, s, y) that gives the next (a, b, s). All its choices are made beforehand."""
    i, j, n = (int(x) for x in rng.integers(0, 4, 3))
    inner = [random_block(k, rng, depth - 1, size) for _ in range(2)] if depth else []
    statements = [
        lambda t, a, b, s, y: [k.assigned(a, t + i, a[t + j] * 0.5 + s * y[t]), b, s],
        lambda t, a, b, s, y: [k.incremented(a, t + i, b[t + j] * s), b, s + 0.1 * a[t + i]],
        lambda t, a, b, s, y: [k.assigned(a.reshape(-1, 2), t, b[i : i + 2] * s).reshape(size), b, s],
        lambda t, a, b, s, y: [a, k.incremented(b, slice(i, i + 3), a[j : j + 3] * b[1:4]), s],
        lambda t, a, b, s, y: [a, k.assigned(b, t + np.array([i, j, n]), a[n : n + 3]), s * 0.5 + b[t + j]],
        lambda t, a, b, s, y: [k.incremented(a, t + np.array([i, j]), (a * a[::-1] * y)[n] * 0.3), b, s],
        lambda t, a, b, s, y: [b, a, s],
        lambda t, a, b, s, y: [a, a, s * b[i]],
        lambda t, a, b, s, y: [a * 0.5 + y * b[t], b[::-1], s],
        lambda t, a, b, s, y: [y, k.assigned(y, t, a[i]), s * 0.5 + b.reshape(2, -1)[0, t] * a[t]],
    ]
    nests = [
        lambda t, *x: k.choose(t % 2 == i % 2, *inner, t, *x),
        lambda t, *x: k.choose(t >= i, inner[0], lambda t, a, b, s, y: [a, b, s], t, *x),
        lambda t, a, b, s, y: k.repeat(n, inner[0], [a, b, s], y),
        lambda t, a, b, s, y: k.repeat(t, inner[1], [a, b, s], y),
    ]
    pool = statements + nests * depth
    chosen = [pool[x] for x in rng.integers(0, len(pool), rng.integers(1, 4))]

    def block(t, a, b, s, y):
        for statement in chosen:
            a, b, s = statement(t, a, b, s, y)
        return [a, b, s]

    return block


@pytest.mark.parametrize("seed", range(6 * int(os.environ.get("TAPEWIRE_TEST_GRAPHS", "1"))))
def test_random_loops_agree_with_numpy(seed):
    size = (8, 64, 10_000)[seed % 3]

    def model(k, count, a, b, y):
        block = random_block(k, np.random.default_rng(seed), 1 + seed % 2, size)
        last_a, last_b, s = k.repeat(count, block, [a * 1.5, b, y[7]], y)
        return s + last_a[1] * last_a[2] + last_b[3] + last_a[0] * a[1]

    rng = np.random.default_rng(seed)
    point, direction = rng.uniform(-1, 1, (2, 3, size))
    inputs = [*point.copy(), np.array(3)]
    plain = plan_for(traced(with_gradients(lambda *x: model(Traced, x[3] if seed % 5 < 2 else 3, *x[:3]), 3), *inputs))
    for plan in (plain, compilation.compiled(plain, exact=(lambda: plain) if seed % 7 < 3 else None)):
        value, *gradients = run(plan, inputs)
        assert value == pytest.approx(model(InNumpy, 3, *point), rel=1e-9)
        assert np.sum(gradients * direction) == pytest.approx(slope_along(model, 3, point, direction), rel=1e-9)
        np.testing.assert_array_equal(inputs[:3], point)
