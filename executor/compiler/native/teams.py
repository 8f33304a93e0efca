"""Lets several threads go through a run of instructions together, with no return to Python in between.

The run is a list of phases, each of one or more chunks, and all the chunks are numbered in order. A thread takes the
next number once every earlier phase is finished. So it only ever waits for a chunk that another thread is computing,
one thread is enough, and one that comes late holds nobody up. If the wait is long, it leaves the rest to that other.
A Scan is the phases of its body, over and over.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

from tapewire.executor.compiler.native.llvm.entry import CHUNKS_DONE, NEXT_CHUNK, TEAM_STATUS
from tapewire.executor.compiler.native.llvm.ir import Cell, IrFunction, Module, Value
from tapewire.executor.compiler.native.nests.instructions import Assertion, ControlFlow, Copy, Instruction, Launch
from tapewire.executor.ir.graph_ops import SCAN
from tapewire.wire.dtypes import BOOL, INT64

# A thread returns to Python after about this much work. To gather the team again takes some 0.1 ms.
ROUND_COST = 5_000_000
# Waking a second thread pays once it can share this much.
_SHARE_COST = 80_000
# Within a loop, the threads are awake already. But the loop is a stage of its own, and gathers them afresh.
_ITERATION_SHARE_COST, _LOOP_SHARE_COST = 16_000, 800_000
# The others would spin for too long beside a launch that costs more, and cannot be shared.
_MOST_ALONE_COST = 150_000
# Each is some hundreds of microseconds: x86 has an instruction that slows a spinning thread down.
_SPINS, _SPINS_WITH_PAUSE = 500_000, 15_000


class Phase(NamedTuple):
    # Of the frame, a chunk's number and an iteration's. It returns 0 unless a check has failed.
    function: str
    chunks: int


class Repeat(NamedTuple):
    phases: Sequence[Phase]
    times: int


class Workload(NamedTuple):
    cost: float
    chunks: int
    # The most chunks in one phase: more threads than this would find nothing to do.
    widest: int


def chunks_of(instruction: Instruction) -> int:
    return instruction.kernel.chunks if isinstance(instruction, Launch) else 1


def suits_a_team(instruction: Instruction) -> bool:
    is_brief = chunks_of(instruction) > 1 or instruction.cost <= _MOST_ALONE_COST
    only_fails = isinstance(instruction, Assertion) and instruction.message is None
    return (isinstance(instruction, Launch | Copy) or only_fails) and is_brief


def _shareable_cost(run: Sequence[Instruction]) -> float:
    return sum(x.cost for x in run if chunks_of(x) > 1) if all(map(suits_a_team, run)) else 0


def repays_a_team(iteration_cost: float, turns: int) -> bool:
    return iteration_cost >= _ITERATION_SHARE_COST and iteration_cost * turns >= _LOOP_SHARE_COST


def is_shared_loop(instruction: Instruction) -> TypeGuard[ControlFlow]:
    if not isinstance(instruction, ControlFlow) or instruction.bound.op is not SCAN:
        return False
    cost = _shareable_cost(instruction.bodies[0].instructions)
    return cost >= instruction.bodies[0].cost / 2 and repays_a_team(cost, turns_of(instruction))


def turns_of(scan: ControlFlow) -> int:
    length: int = scan.bound.attrs["length"]
    return length


def is_shared(run: Sequence[Instruction]) -> bool:
    return _shareable_cost(run) >= _SHARE_COST or (len(run) == 1 and is_shared_loop(run[0]))


def workload(run: Sequence[Instruction]) -> Workload | None:
    """None for a run that is not shared."""
    if not is_shared(run):
        return None
    if is_shared_loop(scan := run[0]):
        chunks = [chunks_of(phase[0]) for phase in in_phases(scan.bodies[0].instructions)] + [1] * bool(scan.staged)
        return Workload(scan.cost, 1 + turns_of(scan) * sum(chunks), max(chunks))
    chunks = [chunks_of(phase[0]) for phase in in_phases(run)]
    return Workload(sum(x.cost for x in run), sum(chunks), max(chunks))


def in_phases(run: Sequence[Instruction]) -> list[list[Instruction]]:
    """A launch of several chunks is a phase, and so is all that lies between two such."""
    phases: list[list[Instruction]] = []
    for instruction in run:
        if not phases or chunks_of(instruction) > 1 or chunks_of(phases[-1][0]) > 1:
            phases.append([])
        phases[-1].append(instruction)
    return phases


def define_team(module: Module, name: str, repeats: Sequence[Repeat]) -> None:
    """A function of the frame, and of the most chunks that this call may take."""
    share = module.once(_define_share, functools.partial(_define_share, module))
    code = IrFunction(module, name, "i64", ["ptr", "i64"])
    allowance, first = Cell(Value(code, "%p1", INT64)), 0
    for phases, times in repeats:
        each = sum(phase.chunks for phase in phases)
        reached = (_read(code, NEXT_CHUNK) - first).binary("udiv", each) if times > 1 else 0
        with code.span(reached, times) as iteration:
            start = iteration * each + first
            for phase in phases:
                end = start + phase.chunks
                arguments = (f"ptr @{phase.function}", start, end, iteration, allowance.get())
                allowance.set(Value(code, code.call("i64", share, "ptr %p0", *arguments), INT64))
                code.leave_if(allowance.get().eq(0), "i64 0")
                start = end
        first += times * each
    code.emit("ret i64 0")


def _read(code: IrFunction, offset: int) -> Value:
    return code.value(f"load atomic i64, ptr {code.at('%p0', offset)} acquire, align 8", INT64)


def _define_share(module: Module, name: str) -> None:
    """Takes a thread's part in one phase. It returns how many more chunks that may take, or 0 if it is to leave."""
    code = IrFunction(module, name, "i64", ["ptr", "ptr", "i64", "i64", "i64", "i64"], "noinline")
    start, end, iteration, most = (Value(code, parameter, INT64) for parameter in code.parameters[2:])
    following, done, status = (code.at("%p0", offset) for offset in (NEXT_CHUNK, CHUNKS_DONE, TEAM_STATUS))
    allowance, spins = Cell(most), Cell(code.constant(_SPINS_WITH_PAUSE if module.host.is_x86 else _SPINS))

    def compute() -> None:
        returned = Value(code, code.call_target("i64", "%p1", "ptr %p0", number - start, iteration), INT64)
        code.either(returned.ne(0), lambda: code.emit(f"store atomic {returned}, ptr {status} release, align 8"), None)

    look, wait, take, work = (code.fresh() for _ in range(4))
    code.enter(look)
    number = _read(code, NEXT_CHUNK)
    code.leave_if(number >= end, allowance.get())
    code.branch(_read(code, CHUNKS_DONE) < start, wait, take)
    code.emit(f"{wait}:")
    if module.host.is_x86:
        code.call("void", "llvm.x86.sse2.pause")
    spins.set(spins.get() - 1)
    code.leave_if(spins.get().eq(0), "i64 0")
    code.emit(f"br label %{look}\n{take}:")
    exchanged = code.assign(f"cmpxchg ptr {following}, {number}, {number + 1} monotonic monotonic")
    code.branch(code.value(f"extractvalue {{i64, i1}} {exchanged}, 1", BOOL), work, look)
    code.emit(f"{work}:")
    code.either(_read(code, TEAM_STATUS).eq(0), compute, None)
    code.assign(f"atomicrmw add ptr {done}, i64 1 release")
    allowance.set(allowance.get() - 1)
    code.leave_if(allowance.get().eq(0), "i64 0")
    code.emit(f"br label %{look}")


def reset(frame: int) -> None:
    ctypes.memset(frame + NEXT_CHUNK, 0, TEAM_STATUS + 8 - NEXT_CHUNK)


def chunks_done(frame: int) -> int:
    return ctypes.c_int64.from_address(frame + CHUNKS_DONE).value


def status_of(frame: int) -> int:
    """Once every call has returned."""
    return ctypes.c_int64.from_address(frame + TEAM_STATUS).value
