"""Where commands are written, and which tapes record them."""

import dataclasses
import heapq
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from tapewire.client.tensor import Tensor
from tapewire.executor.ops.connectivity import OpLog, upstream
from tapewire.executor.ops.record import OPS, BoundOp
from tapewire.executor.ops.spec import spec
from tapewire.wire import commands
from tapewire.wire.dtypes import FLOAT64


def _unseen_op() -> BoundOp:
    bound = BoundOp(dataclasses.replace(OPS["Call"], infer=lambda: [spec(FLOAT64, ())]), {}, [])
    bound.differentiable_inputs = -1
    return bound


# Stands for an op whose inside only the service knows. A gradient may pass to any of its inputs.
OPAQUE = _unseen_op()
# Stands for whatever was done to arrays between two tensors. A gradient ought to pass, and cannot.
_THROUGH_NUMPY = _unseen_op()


class IdPool:
    """Always gives the lowest free id, so that a repeated step is the same bytes each time."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._free: list[str] = []
        self._made = 0

    def take(self) -> str:
        if self._free:
            return heapq.heappop(self._free)
        self._made += 1
        return f"{self._prefix}{self._made}"

    def in_use(self) -> set[str]:
        return {f"{self._prefix}{n}" for n in range(1, self._made + 1)}.difference(self._free)

    def give_back(self, name: str) -> None:
        heapq.heappush(self._free, name)


class TapeLog(OpLog):
    """The client's copy of what a tape holds: which tensors reach which. A `Tape` owns it, and each op adds to it."""

    def __init__(self, watches_variables: bool) -> None:
        super().__init__(watches_variables=watches_variables)
        self.tape_id = ""
        # By key, the tensors that it was told to watch. For one that was written to since: the value that it had then.
        self.sources: dict[int, Tensor | None] = {}
        # The keys of the watched tensors that NumPy has converted.
        self.converted: set[int] = set()
        # Whether its `with` block is open, and it can still give a gradient.
        self.is_active = False

    def clear(self) -> None:
        self.entries, self.seen, self.sources, self.converted = [], {}, {}, set()

    def watch(self, tensors: Sequence[Tensor]) -> None:
        for x in tensors:
            self.seen[x._key], self.sources[x._key] = True, None

    def note_return(self, tensor: Tensor) -> None:
        """This tensor was made from an array, which may have been computed from those that NumPy converted."""
        if self.converted and tensor._spec.is_float:
            self.note(_THROUGH_NUMPY, sorted(self.converted), [tensor._key])

    def passes_through_numpy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> bool:
        if not self.converted:
            return False
        reached = upstream(self.entries, [y._key for y in targets])
        returns = (x for x in self.entries if x.bound is _THROUGH_NUMPY and x.outputs[0] in reached)
        return not upstream(self.entries, (key for x in returns for key in x.inputs)).isdisjoint(
            x._key for x in sources
        )

    def uses(self) -> Counter[int]:
        """By key, how many of the recorded ops took each tensor. An update has no outputs, and does not count."""
        return Counter(key for entry in self.entries if entry.outputs for key in entry.inputs)


class CallerState(NamedTuple):
    """One task's or thread's view: where its ops go, and the logs of the tapes whose blocks it is in."""

    builder: "CommandBuilder"
    tapes: Sequence[TapeLog] = ()

    def records(self, tensor: Tensor) -> bool:
        """Whether a gradient could flow from ops that use this tensor now."""
        return tensor._spec.is_float and any(x.is_active and x.watches(tensor._key) for x in self.tapes)


class CommandBuilder:
    """A list of commands being written, with the ids and tapes that they define. `Session` and `Tape` write to it.

    It is either the connection's next batch (`BatchBuilder`), or a function being traced (`FunctionBuilder`).
    """

    # Whether it is the body of a function of parallel tensors, in which each replica draws its own numbers.
    parallel = False

    def __init__(self, prefix: str) -> None:
        self.commands: list[Any] = []
        self.ids = IdPool(f"{prefix}t")
        self.tape_ids = IdPool(f"{prefix}tape")
        # The logs that the next op belongs on, as worked out for `state`.
        self.state: CallerState | None = None
        self.active: list[OpLog] = []
        # The tapes that the service knows, by id, and whether each is recording there.
        self.tapes: dict[str, bool] = {}

    def sync_tapes(self, state: CallerState) -> None:
        """Pauses and resumes the service's tapes, so that they record just what this caller's tapes should."""
        self.state = state
        wanted = {x.tape_id: x for x in state.tapes if x.is_active}
        self.active = list(wanted.values())
        for name, recording in self.tapes.items():
            if recording != (name in wanted):
                self.commands.append(commands.Pause(tape=name) if recording else commands.Resume(tape=name))
                self.tapes[name] = not recording

    def drop_tape(self, name: str) -> None:
        self.commands.append(commands.DropTape(tape=name))
        del self.tapes[name]
        self.tape_ids.give_back(name)
        self.state = None

    def take_id(self) -> str:
        return self.ids.take()

    def capture(self, tensor: Tensor) -> Tensor:
        """What stands here for a tensor that was made elsewhere."""
        raise NotImplementedError

    def rebound(self, tensor: Tensor, old: Tensor) -> None:
        """`tensor` was written to, and `old` now stands for what it did."""

    def wrote(self, variables: Sequence[Tensor]) -> None:
        """The last command may have updated these."""

    def readable(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        """For a trace that can give values: the context's tensors that hold those of these."""
        return None
