"""Cuts a program into the stages that Python starts one after another.

A stage is an interpreted op, a Scan that a team of threads shares, or a short run of the rest, which a team may share.
"""

import itertools
from collections.abc import Iterator, Sequence

from tapewire.executor.compiler.native import teams
from tapewire.executor.compiler.native.nests.instructions import ControlFlow, Instruction, Interpreted
from tapewire.executor.ir.graph_ops import IF
from tapewire.executor.runtime.kernels import TIME_SLICE_S

# LLVM takes more than twice as long for a function that is twice as long.
_MAX_RUN = 400


def in_stages(instructions: Sequence[Instruction]) -> list[Sequence[Instruction]]:
    stages: list[Sequence[Instruction]] = []
    for _, group in itertools.groupby(instructions, teams.suits_a_team):
        for run in _short_runs(list(group)):
            if stages and _can_be_one_stage(stages[-1], run):
                stages[-1] = [*stages[-1], *run]
            else:
                stages.append(run)
    return stages


def _cost(run: Sequence[Instruction]) -> float:
    """A loop stops by itself."""
    return sum(x.cost for x in run if not isinstance(x, ControlFlow) or x.bound.op is IF)


def _stands_alone(instruction: Instruction) -> bool:
    return isinstance(instruction, Interpreted) or teams.is_shared_loop(instruction)


def _short_runs(instructions: Sequence[Instruction]) -> Iterator[list[Instruction]]:
    run: list[Instruction] = []
    cost = 0.0
    for instruction in instructions:
        is_full = len(run) == _MAX_RUN or cost > TIME_SLICE_S * 1e9
        if run and (is_full or _stands_alone(instruction) or _stands_alone(run[0])):
            yield run
            run, cost = [], 0.0
        run.append(instruction)
        cost += _cost([instruction])
    yield run


def _can_be_one_stage(first: Sequence[Instruction], second: Sequence[Instruction]) -> bool:
    if len(first) + len(second) > _MAX_RUN or _stands_alone(first[0]) or _stands_alone(second[0]):
        return False
    if teams.is_shared(first) or teams.is_shared(second):
        return teams.is_shared(both := [*first, *second]) and _cost(both) <= 2 * teams.ROUND_COST
    return _cost(first) <= TIME_SLICE_S * 1e9
