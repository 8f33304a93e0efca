"""Lets a backward loop read all of a big carry that each turn changes only in part, without a copy for each turn.

The forward loop stacks what each write replaces. The backward loop carries the tensor too, and puts that back.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tapewire.executor.compiler.passes.loops.in_place import writes_a_part
from tapewire.executor.ir.graph import Graph, Step, Tracer
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.executor.runtime.handles import Handle
from tapewire.wire.pauses import paced


class UndoLog(NamedTuple):
    """The writes, last first, that lead from one carry of a body to its next value."""

    # The carry's position, and its slot.
    carry: int
    slot: int
    writes: Sequence[Step]


def undo_logs(graph: Graph, carries: Sequence[tuple[int, int, int]]) -> list[UndoLog]:
    """For those of the carries, each a (position, slot, slot of the next value), that only indexed writes change."""
    makers = {slot: step for step in paced(graph.steps) for slot in step.outputs}
    logs = []
    for position, start, slot in carries:
        writes = []
        while (step := makers.get(slot)) and (step.bound.op.name == "Reshape" or _can_be_undone(step)):
            writes += [step] * _can_be_undone(step)
            slot = step.inputs[0]
        if slot == start and writes:
            logs.append(UndoLog(position, start, writes))
    return logs


def _can_be_undone(step: Step) -> bool:
    return step.bound.op.name in ("ScatterAdd", "ScatterUpdate") and writes_a_part(step.bound)


def logged_slots(logs: Sequence[UndoLog]) -> list[int]:
    """The base and the indices of each write."""
    return [slot for log in logs for write in log.writes for slot in write.inputs[:2]]


def with_log(forward: Graph, logs: Sequence[UndoLog]) -> Graph:
    """For a body whose last outputs are `logged_slots`. Each base gives way to the part of it that is replaced."""
    tracer, writes = Tracer(), [write for log in logs for write in log.writes]
    ops = Dispatcher(tracer)
    outputs = forward.replay(ops, [tracer.placeholder(spec) for spec in forward.input_specs])
    for k, write in zip(range(len(outputs) - 2 * len(writes), len(outputs), 2), writes, strict=True):
        outputs[k] = ops.op("GatherV2", outputs[k], outputs[k + 1], axis=write.bound.attrs["axis"])
    return tracer.graph(outputs)


def undoing(backward: Graph, logs: Sequence[UndoLog], carries: int, logged: Sequence[Spec]) -> Graph:
    """For a body that takes the logs' tensors after its carries. They become carries, which the logs' rows follow."""
    tracer, specs, end = Tracer(), backward.input_specs, carries + len(logs)
    ops = Dispatcher(tracer)
    state = [tracer.placeholder(spec) for spec in specs[:end]]
    rows = iter([tracer.placeholder(spec) for spec in logged])
    restored: list[Handle] = []
    for log, following in zip(logs, state[carries:], strict=True):
        x = following
        for write in log.writes:
            old, indices, base = next(rows), next(rows), ops.op("Reshape", x, shape=write.bound.inputs[0].shape)
            x = ops.op("ScatterUpdate", base, indices, old, **write.bound.attrs)
        restored.append(ops.op("Reshape", x, shape=following.spec.shape))
    outputs = backward.replay(ops, [*state[:carries], *restored, *(tracer.placeholder(spec) for spec in specs[end:])])
    return tracer.graph([*outputs[:carries], *restored, *outputs[carries:]])
