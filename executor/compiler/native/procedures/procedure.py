"""What the rest of the compiler knows of a procedure."""

import abc

from tapewire.executor.compiler.native.llvm.ir import Module


class Procedure(abc.ABC):
    """A generated function of its task's input pointers, then its output pointers, then the number of a chunk.

    Subclasses are frozen dataclasses, so that equal ones share their code. Threads may run the chunks side by side.
    """

    @property
    @abc.abstractmethod
    def cost(self) -> float:
        """Rough nanoseconds, for all the chunks."""

    @property
    def chunks(self) -> int:
        return 1

    @abc.abstractmethod
    def emit(self, module: Module, name: str) -> None:
        """Writes the function into the module."""


# Chunks depend on the work alone, never on the threads, so a sum is always added up in the same order.
CHUNK_COST = 25_000
SCAN_CHUNK_COST = 3_000
USUAL_CHUNKS = 16


def chunk_count(cost: float, items: int) -> int:
    """For work on this many independent items."""
    return max(1, min(items, USUAL_CHUNKS, int(cost // CHUNK_COST)))
