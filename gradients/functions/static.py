"""Values that decide shapes. A trace asks its caller for them, and its plan holds only for the same answers.

A *question* is the part of the trace that computes such a value from some of the function's inputs. The caller either
computes it from real tensors, or, if it is a trace too, makes it a question of its own. "Not known" is an answer like
any other: a formula's `range(n)` then becomes a While.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tapewire.executor.ir.graph import Graph, Tracer
from tapewire.executor.ir.graph_ops import CALL, COUNTED, IF, loop_of
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.overhead import Footprint
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.executor.runtime.handles import Handle
from tapewire.executor.runtime.kernels import run_kernel
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import ResourceExhaustedError, TapewireError
from tapewire.wire.limits import FIXED
from tapewire.wire.pauses import pause

_WHAT = "a value that decides a shape"


class Question(NamedTuple):
    """A graph of one result, and where its inputs are among a function's arguments and captures."""

    graph: Graph
    positions: Sequence[int]


# None if the value is known only when the function runs.
Ask: TypeAlias = Callable[[Question], Array | None]
Answer: TypeAlias = Array | TapewireError | None


class PendingValueError(Exception):
    """A question needs a tensor that is not computed yet. Wait for it, and try again: nothing has changed."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle


class Reading(NamedTuple):
    """A question that a plan was traced with, and its answer."""

    question: Question
    answer: Answer
    footprint: Footprint

    def agrees(self, other: "Reading") -> bool:
        ours, theirs = self.answer, other.answer
        if isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
            return ours.tobytes() == theirs.tobytes()
        return type(ours) is type(theirs)


def read(ask: Ask | None, question: Question) -> Reading:
    try:
        value = ask(question) if ask else None
    except TapewireError as error:  # a trace may go another way because of it, so it is an answer too
        return Reading(question, error.with_fields(), Footprint())
    return Reading(question, value, Footprint(0 if value is None else value.nbytes))


class Interview:
    """Puts a trace's questions to its caller, and keeps the answers. It begins with those that were had `ahead`."""

    def __init__(self, ask: Ask | None, ahead: Sequence[Reading]) -> None:
        self.readings: list[Reading] = []
        # Of the trace's inputs. The random stream has none, as its draws never decide a shape.
        self.positions: dict[Handle, int] = {}
        self._ask, self._ahead = ask, ahead

    def __call__(self, graph: Graph, inputs: Sequence[Handle]) -> Array | None:
        if not all(x in self.positions for x in inputs):
            return None
        count, question = len(self.readings), Question(graph, [self.positions[x] for x in inputs])
        self.readings.append(self._ahead[count] if count < len(self._ahead) else read(self._ask, question))
        if isinstance(answer := self.readings[-1].answer, TapewireError):
            raise answer.with_fields()
        return answer


def from_tensors(inputs: Sequence[Handle | None]) -> Ask:
    """For a call on real tensors: its arguments, then its captures. None stands for one that is not known."""

    def ask(question: Question) -> Array | None:
        handles = [x for i in question.positions if (x := inputs[i]) is not None]
        if len(handles) < len(question.positions):
            return None
        for handle in handles:
            if handle.waiters is not None:
                raise PendingValueError(handle)
            if handle.error is not None:
                raise handle.error.with_fields()
        return _computed(question.graph, [handle.array for handle in handles])

    return ask


class AskingTracer(Tracer):
    """A tracer that can tell the values of its tensors, by asking `outside` about the inputs that they follow from."""

    def __init__(self, outside: Callable[[Graph, Sequence[Handle]], Array | None]) -> None:
        super().__init__()
        self.outside = outside
        # Inputs whose values must decide nothing, as they are differentiated or change from turn to turn.
        self.hidden: set[Handle] = set()
        self._values: dict[Handle, Array | None] = {}

    def value(self, handle: Handle) -> Array | None:
        if (constant := super().value(handle)) is not None:
            return constant
        if handle not in self._values:
            self._values[handle] = self.result(None, [handle])
        return self._values[handle]

    def result(self, graph: Graph | None, inputs: Sequence[Handle]) -> Array | None:
        """What a graph gives for some of this trace's tensors. With no graph, the value of the one tensor."""
        part, leaves = self.part(inputs)
        if not self.hidden.isdisjoint(leaves) or any(x.shards for step in part.steps for x in step.bound.outputs):
            return None
        if any(x.spec.shards for x in leaves):
            return None
        tracer = Tracer()
        dispatcher = Dispatcher(tracer)
        results = part.replay(dispatcher, [tracer.placeholder(x.spec) for x in leaves])
        whole = tracer.graph(graph.replay(dispatcher, results) if graph else results)
        return self.outside(whole, leaves) if leaves else _computed(whole, [])


def _computed(graph: Graph, inputs: Sequence[Array]) -> Array:
    """A copy, since a large input's memory may be written again."""
    with np.errstate(all="ignore"):
        return np.array(_Computation().results(graph, inputs)[0])


class _Computation:
    """Runs a question's graph where it is asked, op by op and with pauses. So its work is limited."""

    def __init__(self) -> None:
        self._work = 0.0

    def results(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        values, footprint = graph.constants | dict(zip(graph.inputs, inputs, strict=True)), Footprint()
        for bound, reads, writes in graph.steps:
            pause()
            footprint.grow(bound.temporaries + sum(x.nbytes for x in bound.outputs), _WHAT)
            values.update(zip(writes, self._op(bound, [values[slot] for slot in reads]), strict=True))
        return [values[slot] for slot in graph.outputs]

    def _op(self, bound: BoundOp, inputs: list[Array]) -> list[Array]:
        if not bound.op.runs_graphs:
            self._spend(bound.cost)
            return run_kernel(bound, inputs, [None] * len(bound.outputs))
        if bound.op is CALL:
            return self.results(bound.attrs["graph"], inputs)
        if bound.op is IF:
            return self.results(bound.attrs["then" if inputs[0] else "otherwise"], inputs[1:])
        if bound.op is COUNTED:
            return self.results(bound.attrs["family"](int(inputs[0])), inputs[1:])
        loop = loop_of(bound)
        state, cut = inputs[: loop.carries], inputs[loop.carries : loop.carries + loop.rows]
        stacks = [np.empty(x.shape, x.dtype) for x in bound.outputs[loop.carries :]] if loop.stacked else []
        turn, length = 0, loop.length or 0
        while state[0] if loop.is_while else turn < length:
            pause()
            self._spend(1000)
            i = length - 1 - turn if loop.reverse else turn
            found = self.results(loop.body, [*state, *(x[i] for x in cut), *inputs[loop.carries + loop.rows :]])
            state, turn = found[: loop.carries], turn + 1
            for stack, row in zip(stacks, found[loop.carries :], strict=True):
                stack[i] = row
        return [*state, *stacks, *[np.array(turn, np.int64)] * loop.is_while]

    def _spend(self, nanoseconds: float) -> None:
        self._work += nanoseconds
        if self._work > FIXED.max_shape_work_s * 1e9:
            raise ResourceExhaustedError(
                f"{_WHAT} takes more work than {FIXED.named('max_shape_work_s')}; compute it first, and pass it in."
            )
