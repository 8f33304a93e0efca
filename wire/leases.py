"""Lends a large block of memory, and takes it back once nothing can read it.

Fresh memory costs a page fault for every page, which is more than moving the same bytes over loopback.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tapewire.wire.dtypes import Array

# The allocator reuses smaller blocks by itself.
LEASED_BYTES = 16 << 20


class _Lease:
    """The base of the lent array, and so kept alive by every view of it."""

    def __init__(self, block: Array, nbytes: int, give_back: Callable[[Array], None]) -> None:
        self.__array_interface__ = block[:nbytes].__array_interface__
        self._block = block
        self._give_back = give_back

    def __del__(self) -> None:
        self._give_back(self._block)


def lend(block: Array, nbytes: int, give_back: Callable[[Array], None]) -> Array:
    """The start of a block of bytes. `give_back` may be called on any thread, in the middle of anything."""
    return np.asarray(_Lease(block, nbytes, give_back))


@functools.cache
def reuse_chunk_memory() -> None:
    """glibc maps fresh pages for each chunk of a transfer, until it has once seen a larger block freed."""
    np.empty(LEASED_BYTES // 2, np.uint8)


def is_lent(array: Array) -> bool:
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return isinstance(owner, _Lease)
