"""How a bound op's kernel, or a routine of many kernels, is run on arrays."""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from tapewire.executor.ops.arrays.views import RequirementError
from tapewire.executor.ops.record import BoundOp, Part, View
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.buffers import Pool
from tapewire.executor.runtime.peers import Owner, Peers
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InternalError, ResourceExhaustedError, TapewireError

T = TypeVar("T")
# Work that never waits. It yields parts to be run side by side; whichever thread finishes the last part carries on
# with it. Or it yields a `peers.Wakeup`. Or it stops, so that others get a turn and it can be cancelled: it yields
# None if its inputs are untouched, and `BETWEEN_KERNELS` if it may have written over one.
Work: TypeAlias = Generator[list[Part] | None, None, T]
Outs: TypeAlias = Sequence[Array | None]

BETWEEN_KERNELS: list[Part] = []
# How long work goes on between two stops, kernels permitting.
TIME_SLICE_S = 0.002

# Waking a second thread pays from about here.
_SPLIT_COST = 250_000
_PART_COST = 20_000_000
_MAX_PARTS = 64


class Budget(NamedTuple):
    threads: int
    # What a routine may allocate for needs that only show as it runs.
    nbytes: int
    pool: Pool | None = None
    # Only on a cluster, for a context with replicas.
    peers: Peers | None = None
    owner: Owner = lambda array: None
    # The `Stacks` of the plan that is running, if its loops keep any.
    stacks: Any = None

    def borrowed(self, what: str, nbytes: int) -> AbstractContextManager[None]:
        return nullcontext() if self.pool is None else self.pool.borrowed(what, nbytes)


class Routine(Protocol):
    """Runs a graph, or a loop over one."""

    # Rough nanoseconds; infinite if that depends on values.
    cost: float
    # The bytes of arena that `run` needs.
    scratch: int
    # The most bytes that it allocates beside those: its small values, and its kernels' own temporaries.
    temporaries: int
    # (input, output) pairs that may be one array; a failure leaves such an input untouched.
    overwrites: tuple[tuple[int, int], ...]
    # Whether `call` may be used: no large tensor, and nothing that needs to yield.
    simple: bool

    def fused_ops(self) -> list[list[str]]:
        """The ops of each native loop."""

    def call(self, inputs: Sequence[Array]) -> list[Array]: ...

    def run(self, inputs: Sequence[Array], outs: Outs, arena: Array | None, budget: Budget) -> Work[list[Array]]:
        """A large result is written to its entry of `outs`. A small one shares no large array's memory."""


def aliases_input(bound: BoundOp, output: int, dense: bool) -> bool:
    """Whether this output is a view. `dense` describes the input of the same position."""
    view = bound.op.view
    return view is not None and bound.outputs[output].large and (dense or view is not View.RESHAPED)


def part_count(cost: float, threads: int) -> int:
    """Enough parts for every thread, and for other contexts to get a turn during a very long kernel."""
    if cost < _SPLIT_COST:
        return 1
    return threads * int(min(1 + cost / (_PART_COST * threads), _MAX_PARTS))


def run_kernel(bound: BoundOp, inputs: Sequence[Array], outs: Outs) -> list[Array]:
    op = bound.op
    if op.view is View.RESHAPED and outs[0] is not None:  # NumPy's own reshape would make a second copy
        np.copyto(outs[0].reshape(inputs[0].shape), inputs[0])
        return [outs[0]]
    if op.view is not None or all(out is None for out in outs):
        returned = bound.kernel(*inputs)
    else:
        returned = bound.kernel(*inputs, out=outs if op.multiple else outs[0])
    results = list(returned) if op.multiple else [returned]
    for k, out in enumerate(outs):
        if out is not None:
            if results[k] is not out:
                np.copyto(out, results[k])
                results[k] = out
        elif op.view is not None and bound.inputs[k].large and not bound.outputs[k].large:
            results[k] = results[k].copy()
    return results


def compute(bound: BoundOp, inputs: Sequence[Array], outs: Outs, threads: int) -> Work[list[Array]]:
    """`run_kernel`, shared between threads if it is long enough."""
    if bound.op.split is not None and outs[0] is not None:
        count = part_count(bound.cost, threads)
        if count > 1:
            yield bound.op.split(bound, inputs, outs[0], count)
            return [outs[0]]
    return run_kernel(bound, inputs, outs)


def finish(work: Work[T]) -> T:
    """Runs work to its end on this thread."""
    try:
        parts = next(work)
        while True:
            try:
                for part in parts or ():
                    part()
            except Exception as error:
                parts = work.throw(error)
            else:
                parts = next(work)
    except StopIteration as done:
        result: T = done.value
        return result


def unless(work: Work[T], stop: Callable[[], bool], keep_inputs: bool = True) -> Work[T | None]:
    """The work, given up for None if `stop` holds at one of its stops."""
    try:
        parts = next(work)
        while not ((parts is None or (parts is BETWEEN_KERNELS and not keep_inputs)) and stop()):
            try:
                yield parts
            except Exception as error:
                parts = work.throw(error)
            else:
                parts = next(work)
    except StopIteration as done:
        result: T = done.value
        return result
    work.close()
    return None


def failure(bound: BoundOp, error: Exception) -> TapewireError:
    """What a kernel raised, naming its op. A routine's error already names the op inside it."""
    name = bound.op.name.lstrip("_")
    if isinstance(error, TapewireError):
        return (
            error.with_fields() if bound.op.runs_graphs or isinstance(error, RequirementError) else error.within(name)
        )
    if isinstance(error, MemoryError):
        return ResourceExhaustedError(f"{name}: the machine has no memory left for it.")
    return InternalError(f"{name}: the kernel raised {type(error).__name__}: {error}")


def view_of(block: Array | None, spec: Spec, offset: int = 0) -> Array:
    return np.ndarray(spec.stored_shape, spec.dtype, block, offset)
