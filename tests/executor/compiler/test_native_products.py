"""Products and convolutions in native code, in every way that they are cut up, and loops that threads share."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from plans import applied, native, run, started, traced, with_gradients

from tapewire.executor.compiler.native import teams
from tapewire.executor.compiler.native.host import this_host
from tapewire.executor.compiler.routines import plan_for
from tapewire.executor.ir.graph_ops import bind_scan
from tapewire.executor.ops.notation import op
from tapewire.wire.errors import InvalidArgumentError

HOSTS = [this_host(), this_host()._replace(vector_bytes=32, vector_registers=16)]


def whole_numbers(*shape, dtype=np.float32):
    """Their sums are exact in any order."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize("host", HOSTS, ids=["this", "narrow"])
@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("ki,kj->ij", (1301, 131), (1301, 37)),
        ("ki,kj->ij", (70, 200), (70, 301)),
        ("aik,akj->aij", (2, 19, 301), (2, 301, 128)),
        ("ik,jk->ij", (401, 611), (21, 611)),
        ("bki,bkj->ij", (9, 50, 130), (9, 50, 20)),
        ("akib,bjak->jib", (7, 40, 30, 2), (2, 19, 7, 40)),
        ("aikc,kcj->aij", (20, 3, 2, 9), (2, 9, 70)),
    ],
)
def test_ragged_products(equation, left, right, host):
    for dtype in (np.float32, np.float64):
        inputs = [whole_numbers(*shape, dtype=dtype) for shape in (left, right)]
        plan = native(traced(lambda a, b: op("Einsum", a, b, equation=equation), *inputs), host)
        assert plan.program.wholly_native
        np.testing.assert_array_equal(run(plan, inputs)[0], np.einsum(equation, *inputs, optimize=True), strict=True)


@pytest.mark.parametrize("seed", range(14))
def test_convolutions_and_their_gradients_agree_with_the_kernels(seed):
    draw = random.Random(seed)
    groups, channels, outputs = draw.choice([(1, 3, 17), (1, 20, 1), (2, 4, 5), (9, 1, 1), (5, 1, 2), (1, 40, 70)])
    moves = {name: [draw.randint(1, 3), draw.randint(1, 2)] for name in ("strides", "dilations")}
    moves |= {"padding": "EXPLICIT", "explicit_paddings": [draw.randint(0, 4) for _ in range(4)]}
    images = whole_numbers(draw.choice([1, 6]), draw.randint(7, 12), draw.randint(7, 20), groups * channels)
    inputs = [images, whole_numbers(draw.randint(1, 3), draw.randint(1, 4), channels, groups * outputs)]

    def loss(images, filters):
        maps = op("Conv2D", images, filters, **moves)
        return op("Sum", maps * op("StopGradient", op("Sign", maps)))

    graph = traced(with_gradients(loss, 2), *inputs)
    plan = native(graph, HOSTS[seed % 2])
    assert plan.program.wholly_native
    for found, wanted in zip(run(plan, inputs), run(plan_for(graph), inputs), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


def test_a_shared_operands_gradient_is_never_built_for_each_member():
    x, w = whole_numbers(8, 2, 50), whole_numbers(50, 90)
    for loss, shared in [
        (lambda w, x: x @ w, w),
        (lambda w, x: op("BatchMatMulV2", w, x, adj_y=True), w.T),
        (lambda w, x: op("MatrixSolve", w, op("Transpose", x, perm=[0, 2, 1])), np.eye(50, dtype=np.float32)),
    ]:
        graph = traced(with_gradients(lambda w, x, loss=loss: op("Sum", op("Sin", loss(w, x)))), shared, x)
        assert max(spec.size for spec in graph.specs) == shared.size


@contextlib.contextmanager
def recurrence(steps, reverse=False):
    """A loop whose carries trade places, and which checks each row."""
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=shape) for shape in [(24, 160), (24, 160), (steps, 160), (160, 160)]]

    def step(h, before, x, w):
        return [(new := op("Tanh", h @ w / 20 + before / 2 + op("CheckNumerics", x))), h, op("Sum", new, axis=0)]

    scan = bind_scan(traced(step, *inputs[:2], inputs[2][0], inputs[3]), 2, 1, steps, reverse)
    plan = native(traced(lambda *terms: applied(scan, *terms), *inputs))
    assert any(map(teams.is_shared_loop, plan.program.instructions))

    def on_threads(inputs):
        work, stops = started(plan, inputs, threads=3), 0
        try:
            while True:
                stops += (parts := next(work)) is None
                list(pool.map(lambda part: part(), parts or ()))
        except StopIteration as end:
            return end.value, stops

    with ThreadPoolExecutor(3) as pool:
        yield plan, inputs, on_threads


@pytest.mark.parametrize("reverse", [False, True])
def test_threads_share_the_iterations_of_a_scan_and_can_be_stopped(reverse, monkeypatch):
    monkeypatch.setattr(teams, "ROUND_COST", 20_000)
    with recurrence(60, reverse) as (plan, inputs, on_threads):
        h, before, xs, w = inputs
        for x in xs[:: -1 if reverse else 1]:
            h, before = np.tanh(h @ w / 20 + before / 2 + x), h
        alone = run(plan, inputs, threads=1)
        np.testing.assert_allclose(alone[:2], [h, before], atol=1e-12)
        np.testing.assert_allclose(alone[2][0 if reverse else -1], h.sum(0), atol=1e-11)
        for _ in range(5):
            found, stops = on_threads(inputs)
            assert stops > 1 and all(map(np.array_equal, found, alone))


def test_a_failed_check_ends_a_shared_scan():
    with recurrence(60) as (_, inputs, on_threads):
        inputs[2][17, 3] = np.inf
        with pytest.raises(InvalidArgumentError, match="CheckNumerics"):
            on_threads(inputs)
