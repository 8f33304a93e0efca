"""Gives each buffer of a program its place in the frame, and finds the inputs that an output may replace."""

import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tapewire.executor.compiler.native.lowering.tensors import Allocation
from tapewire.executor.compiler.native.nests.instructions import Copy, Instruction, Interpreted, Launch, NativeProgram
from tapewire.executor.compiler.native.pacing import yield_gil
from tapewire.executor.compiler.plans.layout import aligned
from tapewire.executor.compiler.plans.overwrites import offered
from tapewire.executor.ir.graph import Graph


class _FrameLayout:
    """A first-fit allocator of offsets. `size` ends up as the most bytes that were ever needed."""

    def __init__(self) -> None:
        self.size = 0
        # (start, end) of each gap, in order.
        self._gaps: list[tuple[int, int]] = []

    def take(self, nbytes: int) -> int:
        for i, (start, end) in enumerate(self._gaps):
            if end - start >= nbytes or end == self.size:
                self._gaps[i : i + 1] = [(start + nbytes, end)] * (start + nbytes < end)
                break
        else:
            start = self.size
        self.size = max(self.size, start + nbytes)
        return start

    def give(self, start: int, nbytes: int) -> None:
        end, gaps = start + nbytes, self._gaps
        i = bisect.bisect(gaps, (start, end))
        if i < len(gaps) and gaps[i][0] == end:
            end = gaps.pop(i)[1]
        if i and gaps[i - 1][1] == start:
            i -= 1
            start = gaps.pop(i)[0]
        gaps.insert(i, (start, end))


def _room(buffer: Allocation) -> int:
    return aligned(max(buffer.nbytes, 1))


def place(
    graph: Graph, instructions: Sequence[Instruction], inputs: Sequence[Allocation], outputs: Sequence[Allocation]
) -> NativeProgram:
    first: dict[Allocation, int] = {}
    last: dict[Allocation, int] = {}
    for i, instruction in enumerate(instructions):
        for buffer in (*instruction.reads, *instruction.writes):
            first.setdefault(buffer, i)
            last[buffer] = i
    starts = _started_early(instructions, outputs, first, last)
    ending = defaultdict(list)
    for buffer, i in last.items():
        if not buffer.given and buffer.output is None:
            ending[i].append(buffer)

    frame = _FrameLayout()
    for i, instruction in enumerate(instructions):
        yield_gil()
        spent = dict.fromkeys(ending[i])
        new = dict.fromkeys(b for b in instruction.writes if first[b] == i and b.output is None)
        for read, written in instruction.shares:
            if read in spent and written in new:
                written.offset = read.offset
                del spent[read], new[written]
        for buffer in new:
            buffer.offset = frame.take(_room(buffer))
        for buffer in spent:
            frame.give(buffer.offset, _room(buffer))

    # An input must come back untouched from a failure, or from a loop that is cancelled.
    safe = 1 + max((i for i, instruction in enumerate(instructions) if _may_stop(instruction)), default=-1)
    shares = {pair for i, step in enumerate(instructions) for pair in step.shares if first[pair[1]] == i}

    continued = frozenset(
        (read.input, written.output)
        for read, written in shares
        if read.input is not None and written.output is not None and starts[written.output] is written
    )

    def may_share(i: int, k: int) -> bool:
        return last.get(inputs[i], -1) + ((i, k) not in continued) <= first[starts[k]]

    overwrites = offered(graph, lambda i, k: safe <= first[starts[k]] and may_share(i, k))
    return NativeProgram(instructions, inputs, outputs, frame.size, overwrites, may_share, continued)


def _started_early(
    instructions: Sequence[Instruction],
    outputs: Sequence[Allocation],
    first: Mapping[Allocation, int],
    last: Mapping[Allocation, int],
) -> list[Allocation]:
    """Moves a buffer into an output that is only that buffer changed in place. Gives the first to be in each output."""
    starts = list(outputs)
    for i in reversed(range(len(instructions))):
        for read, written in () if isinstance(instructions[i], Launch) else instructions[i].shares:
            ends_here = last[read] == i == first[written] and not read.given and read.output is None
            if ends_here and written.output is not None and starts[written.output] is written:
                read.output, starts[written.output] = written.output, read
    return starts


def _may_stop(instruction: Instruction) -> bool:
    if isinstance(instruction, Interpreted):
        return instruction.bound.may_fail or instruction.routine is not None
    return not isinstance(instruction, Launch | Copy)
