"""When a plan is compiled, what serves meanwhile, and what becomes of its code."""

import gc
import subprocess
import sys
import threading

import httpx
import numpy as np
import pytest
from plans import applied, native, traced
from support import Caller, answer, serving

from tapewire.executor.compiler import policy, tiers
from tapewire.executor.compiler.native import compilation
from tapewire.executor.compiler.native.llvm import jit
from tapewire.executor.compiler.routines import fused_ops, plan_for, routine_for
from tapewire.executor.compiler.tiers import BACKGROUND
from tapewire.executor.ir.graph_ops import bind_call, bind_scan, bind_while
from tapewire.executor.ops.notation import op
from tapewire.executor.runtime.kernels import Budget, finish

X = np.arange(4.0)


@pytest.fixture(autouse=True)
def hot_mode():
    before = policy.current_mode()
    policy.set_mode("hot")
    yield
    BACKGROUND.drain()
    policy.set_mode(before)


def scaling(factor=3.0):
    return traced(lambda x: x * factor + 1, X)


def call(graph, times):
    for _ in range(times):
        np.testing.assert_array_equal(routine_for(bind_call(graph)).call([X])[0], X * 3 + 1)


def fused_after(graph, calls):
    call(graph, calls)
    BACKGROUND.drain()
    return fused_ops(graph)


def test_a_plan_is_compiled_once_it_is_hot_and_not_for_being_asked_about():
    graph = scaling()
    for _ in range(100):
        routine_for(bind_call(graph))
    assert fused_after(graph, 0) == []
    assert fused_after(graph, 30) == [["Mul", "AddV2"]]
    call(graph, 1)


@pytest.mark.parametrize("mode, calls, fused", [("always", 1, [["Mul", "AddV2"]]), ("never", 50, [])])
def test_the_mode_overrides_the_meter(mode, calls, fused):
    policy.set_mode(mode)
    assert fused_after(scaling(), calls) == fused


def test_calls_go_on_while_the_compiler_is_busy(monkeypatch):
    may_finish, compiled = threading.Event(), compilation.compiled
    monkeypatch.setattr(compilation, "compiled", lambda *arguments: may_finish.wait(60) and compiled(*arguments))
    graph = scaling()
    call(graph, 100)
    assert fused_ops(graph) == []
    may_finish.set()
    assert fused_after(graph, 0)


def test_a_failure_to_compile_is_logged_once_and_leaves_the_plain_plan(monkeypatch, caplog):
    monkeypatch.setattr(jit, "optimised", lambda *_: 1 / 0)
    graph = traced(lambda x: (x + x + x) + 1, X)
    assert fused_after(graph, 30) == fused_after(graph, 30) == []
    assert caplog.text.count("failed to compile") == 1


def test_a_graph_past_the_limit_stays_plain(monkeypatch):
    monkeypatch.setattr(compilation, "MAX_STEPS", 1)
    assert fused_after(scaling(), 30) == []


def test_a_plan_that_found_no_room_tries_again_later(monkeypatch):
    graph = traced(lambda x: (x * 2 + x) + 1, X)
    with monkeypatch.context() as patch:
        patch.setattr(jit, "MAX_LIVE_LINES", 0)
        assert fused_after(graph, 30) == []
    assert fused_after(graph, 6000)


def test_a_plan_that_would_gain_nothing_stays_plain():
    x = np.ones(4, np.float16)
    graph = traced(lambda x: op("Exp", x) + x, x)
    for _ in range(30):
        routine_for(bind_call(graph)).call([x])
    BACKGROUND.drain()
    assert not hasattr(routine_for(bind_call(graph)), "program")


def test_equal_plans_share_their_code_and_it_goes_with_the_last():
    native(scaling())
    gc.collect()
    before = jit.live_lines()
    first = native(scaling(7.25))
    with_one = jit.live_lines()
    second = native(scaling(7.25))
    assert jit.live_lines() == with_one > before
    del first
    gc.collect()
    jit.free_unused()
    np.testing.assert_array_equal(second.call([X])[0], X * 7.25 + 1)
    del second
    gc.collect()
    assert jit.live_lines() == before


def test_a_long_loop_moves_to_native_code_within_its_first_call():
    turns, zero = 20_000_000, np.array(0)
    bound = bind_while(traced(lambda going, n: [n + 1 < turns, n + 1], np.array(True), zero), turns)
    graph = traced(lambda n: applied(bound, n < turns, n)[1], zero)
    work = routine_for(bind_call(graph)).run([zero], [None], None, Budget(1, 1 << 20))
    while not fused_ops(graph):
        next(work)
        BACKGROUND.drain()
    next(work)
    assert "NativePlan" in work.gi_yieldfrom.__qualname__
    assert finish(work) == [turns]


def test_a_long_loop_that_idles_for_its_code_still_yields_and_ends_without_it(monkeypatch):
    may_finish = threading.Event()
    monkeypatch.setattr(compilation, "compiled", lambda *arguments: may_finish.wait(60) and None)
    monkeypatch.setattr(tiers, "_COMPILING_S", 0.001)
    monkeypatch.setattr(tiers, "_STARTING_S", 0)
    zero = np.array(0)
    bound = bind_scan(traced(lambda n: n + 1, zero), 1, 0, 10_000)
    work = routine_for(bind_call(traced(lambda n: applied(bound, n), zero))).run([zero], [None], None, Budget(1, 0))
    try:
        assert [next(work), next(work)] == [None, None]
        assert finish(work) == [10_000]
    finally:
        may_finish.set()


def test_a_loop_that_began_in_a_draft_ends_in_the_finished_code_with_the_same_bits():
    start = np.linspace(-1, 1, 37)
    bound = bind_scan(traced(lambda y: op("Sin", y) * 1.25 + op("Exp", -y * y), start), 1, 0, 100_003)
    graph = traced(lambda y: applied(bound, y), start)
    plan = compilation.compiled(plan_for(graph), draft=True)
    work = plan.run([start], [None], None, Budget(1, 0))
    assert next(work) is None and plan._code.is_draft
    plan.finish_compiling()
    assert not plan._code.is_draft
    np.testing.assert_array_equal(finish(work), finish(plan.run([start], [None], None, Budget(1, 0))))


def test_llvm_is_not_loaded_at_start():
    code = (
        "import sys, tapewire.app.cli.serve, tapewire.executor.compiler.routines; sys.exit('llvmlite' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_service_shows_what_it_fused():
    with serving("--compile", "always") as service, httpx.Client(base_url=service.url, trust_env=False) as http:
        caller = Caller(http)
        answer(http.put(f"{caller.path}/functions/f", json={"params": ["x"], "expr": "sum(exp(x) * x)"}))
        caller.run({"do": "op", "op": "Call", "inputs": [[0.0, 1.0]], "outputs": ["y"], "attrs": {"function": "f"}})
        assert caller.read("y") == pytest.approx(np.e)
        (plan,) = answer(caller.get("/functions/f"))["plans"]
        assert plan["fused"] == [["Exp", "Mul", "Sum"]]
