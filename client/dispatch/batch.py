"""The commands that have not been sent yet, and the release of whatever Python has dropped."""

import itertools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from cachetools import LRUCache

from tapewire.client.dispatch.builder import CommandBuilder
from tapewire.client.tensor import Tensor
from tapewire.wire import automatic_ids, commands, frames
from tapewire.wire.dtypes import NAMES, Array
from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError

# A frame is cut between steps if it can be, so that the service sees each step whole and can reuse its plan.
_FULL_COMMANDS = 2048
_OVERFULL_COMMANDS = 131_072
_FULL_BYTES = 1 << 20
_BLOCK_COMMANDS = 100
_REMEMBERED_BLOCKS = 16_384
# Generous for one command's text.
_COMMAND_BYTES = 512
_encode = msgspec.json.Encoder().encode


class BatchBuilder(CommandBuilder):
    """The connection's next batch, which `Sender` takes to send.

    It owns the ids that the connection has given out, the data to be uploaded, and the lane of each caller. A lane is
    the service's queue for one task or thread.
    """

    def __init__(self, owner: object, limits: Mapping[str, int]) -> None:
        self._prefix = prefix = automatic_ids.new_prefix()
        super().__init__(prefix)
        # A frame that the service refuses whole ends the connection, so frames keep well within its limits.
        self._body_limit = limits["max_body_bytes"]
        most = min(limits["max_batch_commands"] // 2, self._body_limit // (2 * _COMMAND_BYTES))
        self._overfull_commands = min(_OVERFULL_COMMANDS, most)
        self._full_commands = min(_FULL_COMMANDS, most)
        self._block = min(_BLOCK_COMMANDS, most)
        # How many commands there will be when the next block is complete.
        self.block_end = self._block
        self._blocks_seen: LRUCache[int, None] = LRUCache(_REMEMBERED_BLOCKS)
        self._is_novel = False
        self.caller: object = None
        # Finalisers may run at any point and on any thread, so they only append to these. A string is a tensor's id.
        self.dropped_small: list[str] = []
        self.dropped: list[str | commands.DropTape | commands.DropFunction] = []
        self.function_names = (f"{prefix}f{n}" for n in itertools.count(1))
        self._functions: set[str] = set()
        self.body_prefixes = (f"{prefix}b{n}." for n in itertools.count(1))
        self._variables: set[str] = set()
        self._variable_numbers = itertools.count(1)
        self._data: list[frames.Bytes] = []
        self._data_bytes = 0
        # Dropped, but still bound on the service: most are rebound before a release is needed.
        self._unreleased: set[str] = set()
        self._lanes: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary(
            {} if owner is None else {owner: ""}
        )
        self._lane_names = (f"{prefix}lane{n}" for n in itertools.count(1))
        self._lane = ""

    def switch(self, caller: object) -> None:
        """Each task has its own lane, and so its own failures, `sync` and `cancel`."""
        self.caller = caller
        if (lane := self.lane_of(caller)) != self._lane:
            self.commands.append(commands.Lane(name=lane))
            self._lane = lane

    def lane_of(self, caller: object) -> str:
        if caller is None:  # a callback of the event loop
            return ""
        if caller not in self._lanes:
            self._lanes[caller] = next(self._lane_names)
        return self._lanes[caller]

    def take_id(self) -> str:
        dropped = self.dropped_small
        if len(dropped) == 1 and not self.dropped:  # a chain of ops frees one id for each that it needs
            return dropped.pop()
        if dropped or self.dropped:
            self.collect()
        name = self.ids.take()
        self._unreleased.discard(name)
        return name

    def take_variable_id(self, kind: str) -> str:
        """It is never used again, so that in a checkpoint it can only mean this variable."""
        self.collect()
        name = f"{self._prefix}{kind}{next(self._variable_numbers)}"
        self._variables.add(name)
        return name

    def collect(self) -> None:
        """Takes up what the finalisers have left."""
        while self.dropped_small:
            name = self.dropped_small.pop()
            self._unreleased.add(name)
            self.ids.give_back(name)
        while self.dropped:
            dropped = self.dropped.pop()
            if isinstance(dropped, str):
                self._release_now(dropped)
            elif isinstance(dropped, commands.DropTape):
                self.drop_tape(dropped.tape)
            else:
                self._functions.remove(dropped.name)
                self.commands.append(dropped)

    def define(self, name: str, **fields: Any) -> None:
        """Defines a function, which stays until a `DropFunction` for it is among the `dropped`."""
        self._functions.add(name)
        self.commands.append(commands.Function(name=name, **fields))

    def own(self, function: str, variables: Iterable[str]) -> None:
        """For those that a request of its own has made. They too end with the connection."""
        self._functions.add(function)
        self._variables.update(variables)

    def capture(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor._builder, BatchBuilder):
            raise InvalidArgumentError(
                f"the tensor {tensor.id} belongs to another connection; read it, and upload it here."
            )
        raise InvalidArgumentError(
            "a tensor from inside a traced function is used after that function; return it from the function instead."
        )

    def upload(self, name: str, array: Array, **flags: Any) -> None:
        """The array goes as a part of the next frame, and must not change until that is sent."""
        dtype, shape = NAMES[array.dtype], list(array.shape)
        self.commands.append(commands.Tensor(id=name, dtype=dtype, shape=shape, part=len(self._data), **flags))
        self._data.append(frames.array_bytes(array))
        self._data_bytes += array.nbytes

    def is_full(self) -> bool:
        count = len(self.commands)
        if self.tapes:
            return count >= self._overfull_commands or not self.has_room(0) or self._data_bytes >= 16 * _FULL_BYTES
        return count >= self._full_commands or not self.has_room(0) or self._data_bytes >= _FULL_BYTES

    def ends_novel_block(self) -> bool:
        """A step that has not come before can reuse no plan, so it had better be sent while it is being written."""
        if len(self.commands) < self.block_end:
            return False
        block = hash(_encode(self.commands[self.block_end - self._block :]))
        self.block_end = len(self.commands) + self._block
        self._is_novel |= block not in self._blocks_seen
        self._blocks_seen[block] = None
        return self._is_novel

    def has_room(self, nbytes: int) -> bool:
        """Whether this much more data keeps the frame within half the limit. What no frame could hold is refused."""
        if nbytes and nbytes + 4 * _COMMAND_BYTES > self._body_limit:
            raise ResourceExhaustedError(
                f"a tensor of {nbytes} bytes does not fit the service's --max-body-bytes, which is {self._body_limit}."
            )
        return self._data_bytes + nbytes <= self._body_limit // 2

    def take(self, waiting: list[Any], midway: bool = False) -> list[frames.Bytes]:
        """Everything so far, then `waiting`, as a batch and then its data. Taken `midway`, it changes no later id."""
        self.block_end = self._block
        if not midway:
            self._is_novel = False
            self.collect()
            if self._unreleased:
                self.commands.append(commands.Release(ids=sorted(self._unreleased)))
                self._unreleased.clear()
        parts = [_encode(commands.Batch(commands=self.commands + waiting)), *self._data]
        self.commands, self._data, self._data_bytes = [], [], 0
        self.caller, self._lane = None, ""
        return parts

    def release_all(self) -> None:
        """Leaves a context that lives on with nothing of this connection's but what it named."""
        self.collect()
        for name in list(self.tapes):
            self.drop_tape(name)
        self.commands += [commands.DropFunction(name=name) for name in sorted(self._functions)]
        self._unreleased.update(self.ids.in_use(), self._variables)

    def _release_now(self, name: str) -> None:
        """On the op that read it, if that was the last command, so that the op may take its buffer."""
        last = self.commands[-1] if self.commands else None
        if type(last) is commands.Op and name in last.inputs:
            last.release = [*(last.release or ()), name]
        else:
            self.commands.append(commands.Release(ids=[name]))
        if name in self._variables:
            self._variables.remove(name)
        else:
            self.ids.give_back(name)
