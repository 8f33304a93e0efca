"""Brief native code runs within its command. Whatever stands in its way sends it through the queue instead."""

import asyncio
import math

import numpy as np
import pytest

from tapewire.executor.ir.graph import Tracer
from tapewire.executor.ir.graph_ops import bind_call
from tapewire.executor.ops.spec import spec_of
from tapewire.executor.runtime.buffers import Ledger, Pool
from tapewire.executor.runtime.engine import Engine, Lane
from tapewire.executor.runtime.inline import PASS_S, Attemptable, RunTimes
from tapewire.executor.runtime.runner import Runner

X = np.arange(20_000.0)


class Doubling(Attemptable):
    cost, scratch, temporaries, overwrites, simple = 1000, 100_000, 0, (), False

    def __init__(self, inline_s=1e-3, passes=True):
        self.inline_s, self.passes = inline_s, passes

    def attempt(self, inputs, outs, arena, budget):
        assert arena.size >= self.scratch
        return [np.multiply(inputs[0], 2, out=outs[0])] if self.passes else None

    def run(self, inputs, outs, arena, budget):
        yield None
        return [np.multiply(inputs[0], 2, out=outs[0])]


@pytest.fixture
def runner():
    runner = Runner(1)
    yield runner
    runner.close()


def called(runner, routine, limit=1 << 30, updates=()):
    engine, tracer = Engine(Ledger(Pool(1 << 30), limit), runner, lambda bound: routine), Tracer()
    x = engine.adopt(X.copy())
    x.hold()
    (y,) = Lane(engine).apply(bind_call(tracer.graph([tracer.placeholder(spec_of(X))])), [x], updates)
    return engine, y


async def settled(engine, y):
    y.hold()
    engine.pump()
    await (engine.drained() or asyncio.sleep(0))
    np.testing.assert_array_equal(y.array, 2 * X)
    assert engine.ledger.live == 2 * X.nbytes


async def test_a_large_result_is_there_at_once_and_lasts_while_it_is_held(runner):
    engine, y = called(runner, Doubling())
    assert y.array is not None and not engine.scheduler.submitted
    await settled(engine, y)
    y.drop()
    assert engine.ledger.live == X.nbytes


async def test_a_result_that_nothing_holds_is_freed_but_not_while_its_command_is_paused(runner):
    engine, _ = called(runner, Doubling())
    for engine.frozen, tensors in ((True, 2), (False, 1)):
        engine.pump()
        assert engine.ledger.live == tensors * X.nbytes


@pytest.mark.parametrize(
    ("routine", "options"),
    [(Doubling(math.inf), {}), (Doubling(), {"limit": 2 * X.nbytes}), (Doubling(), {"updates": ((0, 0),)})],
    ids=["long", "no room", "large variable"],
)
async def test_other_calls_are_queued(runner, routine, options):
    engine, y = called(runner, routine, **options)
    assert y.array is None
    await settled(engine, y)


async def test_a_failed_attempt_goes_to_a_kernel_thread(runner):
    engine, y = called(runner, Doubling(passes=False))
    await settled(engine, y)
    assert [event["args"]["ended on"] for event in engine.timeline.export() if event["ph"] == "X"] == [
        "tapewire-kernel-0"
    ]


async def test_all_contexts_share_one_allowance_for_each_pass_of_the_loop(runner):
    runner.loop_allowance.spend(PASS_S)
    engine, y = called(runner, Doubling())
    assert y.array is None
    await settled(engine, y)
    assert called(runner, Doubling())[1].array is not None


@pytest.mark.parametrize(
    ("cost", "is_shareable", "alone_s", "shared_s", "is_inline"),
    [
        (math.inf, False, 1e-3, 1e-3, True),
        (math.inf, False, 1, 1, False),
        (5e6, False, 1e-3, 1e-3, True),
        (1.2e6, True, 4e-4, 3e-4, True),
        (1.2e6, True, 1.2e-3, 2e-4, False),
        (1e5, True, 1e-2, 1e-3, False),
    ],
)
def test_calls_settle_where_they_are_quicker_whatever_the_estimate(cost, is_shareable, alone_s, shared_s, is_inline):
    times, agreed = RunTimes(cost, is_shareable), 0
    for _ in range(1000):
        attempted = times.inline_s() <= PASS_S
        times.add(*((alone_s, 1) if attempted else (shared_s, 8)))
        agreed += attempted == is_inline
    assert agreed > 950
