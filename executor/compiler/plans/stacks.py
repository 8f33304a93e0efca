"""Memory for what a loop saves in each iteration, where the number of iterations only shows as it runs."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.kernels import Budget, T, Work
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import ResourceExhaustedError

_FIRST_BYTES = 64 << 10


class Record(NamedTuple):
    """A loop keeps all its stacks in one block, with a record for each iteration. This is where each row is in one."""

    offsets: Sequence[int]
    nbytes: int

    @classmethod
    def of(cls, rows: Sequence[Spec]) -> "Record":
        *offsets, nbytes = itertools.accumulate((-(-row.nbytes // 8) * 8 for row in rows), initial=0)
        return cls(offsets, max(nbytes, 8))


class Stacks:
    """The blocks of one run of a plan, by address. They count against the memory limit until `close`.

    A stack never leaves the graph that made it. Between steps it is three numbers, so that native code can pass it
    too: its block's address, its row's offset in a record, and the record's size.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._outer: Stacks | None = budget.stacks
        self._blocks: dict[int, tuple[Array, ExitStack]] = {}

    @property
    def nbytes(self) -> int:
        """With those of the plans around this one."""
        return sum(block.size for block, _ in self._blocks.values()) + (self._outer.nbytes if self._outer else 0)

    def grown(self, address: int, record: Record, iterations: int) -> tuple[int, int]:
        """The address of a block that holds at least this many records, and how many it holds.

        It replaces the block at `address`, unless that is 0, and begins with its contents.
        """
        needed, room = iterations * record.nbytes, self._budget.nbytes - self.nbytes
        if needed > room:
            raise ResourceExhaustedError(
                f"While: the gradient of {iterations} iterations needs {needed} bytes, but the memory "
                f"limit (memory_limit_bytes, or --memory-limit) leaves {max(room, 0)}."
            )
        old, old_loan = self._blocks.get(address) or (np.empty(0, np.uint8), ExitStack())
        capacity = max(needed, min(max(2 * old.size, _FIRST_BYTES), room)) // record.nbytes
        with ExitStack() as loan:
            loan.enter_context(self._budget.borrowed("the gradient of While", capacity * record.nbytes))
            block = np.empty(capacity * record.nbytes, np.uint8)
            block[: old.size] = old
            self._blocks[found := block.ctypes.data] = block, loan.pop_all()
        self._blocks.pop(address, None)
        old_loan.close()
        return found, capacity

    def rows(self, stack: Sequence[int] | Array, row: Spec, count: int) -> Array:
        """The first `count` rows of a stack."""
        address, offset, stride = map(int, stack)
        if count == 0 or row.size == 0:
            return np.empty((count, *row.shape), row.dtype)
        block = self._blocks[address][0]
        strides = np.ndarray(row.shape, row.dtype, block).strides
        return np.ndarray((count, *row.shape), row.dtype, block, offset, (stride, *strides))

    def close(self) -> None:
        while self._blocks:
            self._blocks.popitem()[1][1].close()


def with_stacks(run: Callable[[Budget], Work[T]], budget: Budget) -> Work[T]:
    with closing(Stacks(budget)) as stacks:
        return (yield from run(budget._replace(stacks=stacks)))
