"""Routines for branches and loops. A loop yields between iterations, so it needs no thread of its own."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from tapewire.executor.compiler.plans.layout import aligned
from tapewire.executor.compiler.plans.replicas import SideBySide
from tapewire.executor.compiler.plans.stacks import Record, Stacks
from tapewire.executor.ir.graph import Graph
from tapewire.executor.ir.graph_ops import IF, SIDE_BY_SIDE, TURNS, loop_of
from tapewire.executor.ops.arrays.building import filled
from tapewire.executor.ops.record import INLINE_COST, BoundOp
from tapewire.executor.runtime.kernels import TIME_SLICE_S, Budget, Outs, Routine, Work, finish, view_of
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InternalError, InvalidArgumentError


class LoopBody(Routine, Protocol):
    """A plan, plain or native."""

    graph: Graph

    @property
    def loop_overwrites(self) -> tuple[tuple[int, int], ...]:
        """Like `overwrites`, for a caller that does not need its inputs back after a failure."""


def composite(bound: BoundOp, body_for: Callable[[Graph], LoopBody]) -> Routine:
    """For a branch, a loop, or replicas side by side."""
    if bound.op is SIDE_BY_SIDE:
        return SideBySide(bound, [body_for(share.graph) for share in bound.attrs["shares"]])
    if bound.op is IF:
        return Branch(bound, body_for(bound.attrs["then"]), body_for(bound.attrs["otherwise"]))
    return PythonLoop(bound, body_for(bound.attrs["body"]))


class _Composite:
    """A `Routine` for a graph op, which runs the plans of the graphs inside it."""

    # A failure may leave these inputs changed, so a plan offers none of its own inputs to such a step.
    overwrites: tuple[tuple[int, int], ...] = ()
    simple = False
    cost = math.inf
    scratch = 0

    def __init__(self, bound: BoundOp, *parts: Routine) -> None:
        self._bound = bound
        self._parts = parts
        self.temporaries = max((part.temporaries for part in parts), default=0)

    def fused_ops(self) -> list[list[str]]:
        return [loop for part in self._parts for loop in part.fused_ops()]

    def call(self, inputs: Sequence[Array]) -> list[Array]:
        return finish(self.run(inputs, [None] * len(self._bound.outputs), None, Budget(1, 0)))

    def run(self, inputs: Sequence[Array], outs: Outs, arena: Array | None, budget: Budget) -> Work[list[Array]]:
        raise NotImplementedError


class Branch(_Composite):
    """Runs an If: its first input chooses which of two plans gets the others."""

    def __init__(self, bound: BoundOp, then: LoopBody, otherwise: LoopBody) -> None:
        super().__init__(bound, then, otherwise)
        self._branches = (otherwise, then)
        self.cost = max(then.cost, otherwise.cost)
        self.scratch = max(then.scratch, otherwise.scratch)
        self.simple = then.simple and otherwise.simple
        self.overwrites = tuple((i + 1, k) for i, k in then.loop_overwrites if (i, k) in otherwise.loop_overwrites)

    def call(self, inputs: Sequence[Array]) -> list[Array]:
        return self._branches[bool(inputs[0])].call(inputs[1:])

    def run(self, inputs: Sequence[Array], outs: Outs, arena: Array | None, budget: Budget) -> Work[list[Array]]:
        return self._branches[bool(inputs[0])].run(inputs[1:], outs, arena, budget)


class PythonLoop(_Composite):
    """Runs any loop from Python. A carry is a value that each iteration hands to the next.

    A large carry alternates between its output and a second buffer, or stays put if the body can overwrite it.
    """

    def __init__(self, bound: BoundOp, body: LoopBody) -> None:
        super().__init__(bound, body)
        self._loop = loop = loop_of(bound)
        if loop.length is TURNS:
            raise InternalError("a Scan of a While's length was left where the count is not known.")
        self._body = body
        self._body_is_brief = body.simple and body.cost < TIME_SLICE_S * 1e9
        self._record = Record.of(loop.stacked)
        self.overwrites = tuple((i, k) for i, k in body.loop_overwrites if i == k < loop.carries)
        # By carry, the offset in the arena.
        self._second_buffers: dict[int, int] = {}
        self.scratch = body.scratch
        for k, spec in enumerate(bound.outputs[: loop.carries]):
            if spec.large and (k, k) not in self.overwrites:
                self._second_buffers[k] = aligned(self.scratch)
                self.scratch = self._second_buffers[k] + spec.nbytes
        if loop.length is not None:
            self.cost = (body.cost + 1000) * loop.length
            large = any(spec.large for spec in bound.inputs + bound.outputs)
            self.simple = body.simple and self.cost < INLINE_COST and not large

    def run(self, inputs: Sequence[Array], outs: Outs, arena: Array | None, budget: Budget) -> Work[list[Array]]:
        loop, body, carries = self._loop, self._body, self._loop.carries
        state, cut = list(inputs[:carries]), inputs[carries : carries + loop.rows]
        whole = list(inputs[carries + loop.rows : len(loop.body.inputs)])
        # How many rows the stacks have room for, and where they are if they can grow.
        stacks, capacity, address = list[Array](), 0, 0
        if loop.length is not None:
            count = capacity = loop.length
            pairs = zip(self._bound.outputs[carries:], outs[carries:], strict=True)
            stacks = [np.empty(spec.shape, spec.dtype) if out is None else out for spec, out in pairs]
        else:
            count = int(inputs[-1]) if loop.max_iterations is None else loop.max_iterations
            cut = [
                budget.stacks.rows(x, row, count) for x, row in zip(cut, loop.body.input_specs[carries:], strict=False)
            ]
        is_while, large_rows = loop.is_while, [spec.large for spec in loop.stacked]
        iteration, deadline = 0, time.perf_counter() + TIME_SLICE_S
        while state[0] if is_while else iteration < count:
            if iteration == count:
                raise too_many_iterations(count)
            if iteration == capacity and large_rows:
                stacks.clear()
                address, capacity = budget.stacks.grown(address, self._record, iteration + 1 if is_while else count)
                stacks = self._rows(budget.stacks, address, capacity)
            i = count - 1 - iteration if loop.reverse else iteration
            arguments = state + [x[i] for x in cut] + whole
            if self._body_is_brief:
                results = body.call(arguments)
            else:
                rows = [stack[i] if large else None for stack, large in zip(stacks, large_rows, strict=True)]
                results = yield from body.run(arguments, self._targets(iteration, outs, arena) + rows, arena, budget)
            state = results[:carries]
            for stack, large, row in zip(stacks, large_rows, results[carries:], strict=True):
                if not large:
                    stack[i] = row
            iteration += 1
            if time.perf_counter() > deadline:
                yield None
                deadline = time.perf_counter() + TIME_SLICE_S
        if loop.length is None:
            stacks = [np.array(stack, np.int64) for stack in self._stacks(address)]
        # A small carry may be a row of a large input, so it is copied too.
        triples = zip(self._bound.outputs, state, outs, strict=False)
        final = [x if x is out else filled(spec, x, out) for spec, x, out in triples]
        return final + stacks + [np.array(iteration, np.int64)] * is_while

    def _stacks(self, address: int) -> list[tuple[int, int, int]]:
        return [(address, offset, self._record.nbytes) for offset in self._record.offsets]

    def _rows(self, memory: Stacks, address: int, count: int) -> list[Array]:
        return [memory.rows(x, row, count) for x, row in zip(self._stacks(address), self._loop.stacked, strict=True)]

    def _targets(self, iteration: int, outs: Outs, arena: Array | None) -> list[Array | None]:
        targets = list(outs[: self._loop.carries])
        if iteration % 2:
            for k, offset in self._second_buffers.items():
                targets[k] = view_of(arena, self._bound.outputs[k], offset)
        return targets


def too_many_iterations(limit: int) -> InvalidArgumentError:
    return InvalidArgumentError(f"While: the condition is still true after max_iterations, which is {limit}.")
