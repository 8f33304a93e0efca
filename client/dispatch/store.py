"""Puts tensors and variables into the context, and reads their values back."""

import contextvars
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from anyio.from_thread import BlockingPortal

from tapewire.client.dispatch.builder import CallerState, CommandBuilder, TapeLog
from tapewire.client.dispatch.sender import Sender
from tapewire.client.tensor import Tensor, TensorOwner
from tapewire.client.transport.channel import SOCKET_BYTES, Channel
from tapewire.client.values import as_array, plain
from tapewire.client.variable import MirroredVariable, Variable
from tapewire.executor.ops.binding import bind
from tapewire.executor.ops.notation import packed
from tapewire.executor.ops.spec import Spec, parallel, spec, spec_of
from tapewire.wire import automatic_ids, commands
from tapewire.wire.dtypes import DTYPES, Array
from tapewire.wire.errors import AlreadyExistsError, FailedPreconditionError, InvalidArgumentError
from tapewire.wire.replies import ListedTensor


class Store(Sender, TensorOwner):
    """The part of a `Session` that moves data. It owns the connection's variables, and each caller's `state`."""

    # `Context` sets it.
    namespace: Callable[[str | None], Any]

    def __init__(
        self, channel: Channel, limits: Mapping[str, int], owner: object, portal: BlockingPortal | None, replicas: int
    ) -> None:
        super().__init__(channel, limits, owner, portal)
        self.replicas = replicas
        self.state = contextvars.ContextVar("tapewire state", default=CallerState(self.batch))  # noqa: B039
        self._named: dict[str, Variable] = {}
        # Every variable that Python holds, by id.
        self.variables: weakref.WeakValueDictionary[str, Variable] = weakref.WeakValueDictionary()
        # By the stem of their names: each live `OptimizerState` of a named variable, and all that there have been.
        self.optimizer_states: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.optimizer_stems_used: set[str] = set()
        # Counts the changes to what a trace may have built in, so that a call need only compare one number.
        self.revision = 0
        # The logs of the tapes that were told to watch some tensor.
        self.watching: weakref.WeakSet[TapeLog] = weakref.WeakSet()

    def builder(self) -> CommandBuilder:
        """Where this caller's next command goes, set up for it. Hold the lock while writing there."""
        state = self.state.get()
        builder = state.builder
        if builder is self.batch and (caller := self.caller()) is not self.batch.caller:
            self.batch.switch(caller)
        if state is not builder.state:
            builder.sync_tapes(state)
        return builder

    @property
    def tracing(self) -> bool:
        return self.state.get().builder is not self.batch

    @property
    def current_builder(self) -> CommandBuilder:
        return self.state.get().builder

    @property
    def can_wait(self) -> bool:
        """Whether this caller could have a value now, without `await`."""
        is_open = self.outbox is not None and self.channel.failure is None
        return is_open and not self.on_event_loop() and not self.tracing

    @contextmanager
    def within(self, state: CallerState) -> Iterator[None]:
        outer = self.state.get()
        self.state.set(state)
        try:
            yield
        finally:
            self.state.set(outer)

    def untraced(self) -> AbstractContextManager[None]:
        """The block's ops go to the context now, unseen by any trace or tape."""
        return self.within(CallerState(self.batch))

    def operand(self, x: Any) -> Any:
        """A tensor that this caller's builder can name, or an untyped literal."""
        if isinstance(x, np.ndarray | np.generic):
            x = self.upload(as_array(x, None))
        elif isinstance(x, list | tuple):
            x = plain(packed(x))
        elif isinstance(x, str):
            raise InvalidArgumentError(f"an op's input must be a tensor, an array or a number, but one is {x[:40]!r}.")
        if isinstance(x, Tensor) and x._builder is not (builder := self.state.get().builder):
            return builder.capture(x)
        return x

    def as_tensor(self, value: Any, dtype: Any = None) -> Tensor:
        """A tensor as it is; anything else uploaded, in `dtype` if that is given."""
        return value if isinstance(value, Tensor) else self.upload(as_array(value, dtype))

    def upload(
        self,
        array: Array,
        name: str | None = None,
        trainable: bool | None = None,
        mirrored: bool = False,
        kind: type[Tensor] = Tensor,
    ) -> Tensor:
        """A variable, or a `kind` of tensor if `trainable` is None. The array must not change until it is sent."""
        with self.lock:
            if not self.batch.has_room(array.nbytes):
                self.flush()
            self.batch.switch(self.caller())
            if trainable is None:
                tensor = self._new_tensor(spec_of(array), name, kind)
            else:
                tensor = self._new_variable(spec_of(array), name, trainable, mirrored, reuse=False)
            is_variable, is_trainable = trainable is not None, trainable is not False
            self.batch.upload(tensor.id, array, variable=is_variable, trainable=is_trainable, mirrored=mirrored)
            tensor._remember(array)
            self.flush_if_full()
        return tensor

    def variable_from(
        self, source: Tensor, name: str | None, trainable: bool, mirrored: bool = False, reuse: bool = False
    ) -> Variable:
        """With `reuse`, a variable of this name that the context already has keeps its value."""
        source = self.operand(source)
        tensor_spec = source._spec
        if mirrored and tensor_spec.shards:
            tensor_spec = bind("_Agreed", [tensor_spec], {"what": ""}).bound.outputs[0]
        with self.lock:
            variable = self._new_variable(tensor_spec, name, trainable, mirrored, reuse)
            self._declare(variable, source, reuse)
        return variable

    def scratch_variable(self, source: Tensor, mirrored: bool = False) -> Variable:
        """One for the client's own ends, which no checkpoint assigns."""
        with self.lock:
            name = self.batch.take_variable_id(automatic_ids.SCRATCH)
            variable = (MirroredVariable if mirrored else Variable)(self, self.batch, name, source._spec, True, False)
            self._declare(variable, source, reuse=False)
        return variable

    def set_trainable(self, variable: Variable, trainable: bool) -> None:
        if self.tracing:
            raise InvalidArgumentError("a traced function runs its Python once, so set `trainable` outside it.")
        key = variable._key
        if any(x.is_active and (key in x.seen or key in x.uses()) for x in self.state.get().tapes):
            raise FailedPreconditionError("a tape is recording this variable; set `trainable` outside its block.")
        variable._trainable, variable._key = trainable, -key if variable._spec.is_float else key
        self.revision += 1
        self._declare(variable, variable, reuse=True)

    def _declare(self, variable: Variable, source: Tensor, reuse: bool) -> None:
        """Has the service make the variable from `source`; or with `reuse`, if it exists, only set `trainable`."""
        flags: dict[str, Any] = {"trainable": variable.trainable, "mirrored": variable.mirrored, "reuse": reuse}
        with self.lock:
            self.batch.switch(self.caller())
            self.batch.commands.append(commands.Tensor(id=variable.id, source=source.id, variable=True, **flags))

    def _new_tensor(self, tensor_spec: Spec, name: str | None, kind: type[Tensor]) -> Tensor:
        given = self.batch.take_id() if name is None else self._checked_name(name)
        return kind(self, self.batch, given, tensor_spec, name is None)

    def _new_variable(
        self, tensor_spec: Spec, name: str | None, trainable: bool, mirrored: bool, reuse: bool
    ) -> Variable:
        if name is None:
            given = self.batch.take_variable_id(automatic_ids.VARIABLE)
        else:
            given = name if reuse else self._checked_name(name)
        kind = MirroredVariable if mirrored else Variable
        variable = self.variables[given] = kind(self, self.batch, given, tensor_spec, name is None, trainable)
        if name is not None and not reuse:
            self._named[name] = variable
        return variable

    def adopt_variable(self, name: str, tensor_spec: Spec, owned: bool) -> Variable:
        """One that the service has just made, under an id of its own choosing. With replicas it is mirrored."""
        kind = MirroredVariable if self.replicas else Variable
        variable = self.variables[name] = kind(self, self.batch, name, tensor_spec, owned, True)
        if not owned:
            self._named[name] = variable
        return variable

    def _checked_name(self, name: str) -> str:
        if name in self._named:
            raise AlreadyExistsError(f"{name!r} is a variable; update it with assign.")
        return commands.check_id(name, "name")

    def named(self, listed: ListedTensor) -> Tensor:
        """One object for each variable, so that tapes know it as one."""
        tensor_spec = spec(DTYPES[listed.dtype], listed.shape)
        if listed.shards:
            tensor_spec = parallel([tensor_spec.with_shape(shape) for shape in listed.shards])
        if not listed.variable:
            return Tensor(self, self.batch, listed.id, tensor_spec, owned=False)
        known = self.variables.get(listed.id)
        wanted = tensor_spec, listed.trainable, listed.mirrored
        if known is None or (known._spec, known.trainable, known.mirrored) != wanted:
            known = self._new_variable(tensor_spec, listed.id, listed.trainable, listed.mirrored, reuse=True)
            self._named[listed.id] = known
        return known

    def read(self, tensors: Sequence[Tensor], timeout_s: float | None, then: Callable[[list[Array]], Any]) -> Any:
        """Gives `then` of the tensors' values, or an awaitable of that."""
        batch = self.batch
        if (builder := self.state.get().builder) is not batch and (computed := builder.readable(tensors)):
            with self.untraced():
                return self.read(computed, timeout_s, then)
        if builder is not batch or [x for x in tensors if x._session is self and x._builder is not batch]:
            raise FailedPreconditionError(
                "a tensor has no value while a function is being traced; return it from the function, and use "
                "tw.cond or tw.while_loop in place of Python's `if` and `while`. A function with a custom gradient can "
                "read its tensors on a blocking connection, outside other traces."
            )
        if self.replicas and any(x._spec.shards for x in tensors):
            raise InvalidArgumentError("a parallel tensor has a value on each replica; read tw.shards(tensor).")

        keys = [x._key for x in tensors]

        def deliver(arrays: list[Array]) -> Any:
            for tensor, key, array in zip(tensors, keys, arrays, strict=True):
                if tensor._key == key:  # else it was written to meanwhile
                    tensor._remember(array)
            return then(arrays)

        reads = [commands.Read(id=x.id) for x in tensors if x._builder is batch and x._spec.nbytes <= SOCKET_BYTES]
        if len(reads) == len(tensors):
            return self.round_trip(reads, timeout_s, deliver)
        # A large value is fetched by a request of its own, by when it may have been assigned or written to.
        kept = [self._snapshot(x) if _is_large(x) else x for x in map(self.operand, tensors)]

        async def with_large(small: list[Array]) -> Any:
            found = iter(small)
            return deliver([await self._download(x, timeout_s) if _is_large(x) else next(found) for x in kept])

        return self.round_trip(reads, timeout_s, with_large)

    def _snapshot(self, x: Tensor) -> Tensor:
        if isinstance(x, Variable):
            return self.scratch_variable(x)
        with self.untraced():
            return +x

    async def _download(self, tensor: Tensor, timeout_s: float | None) -> Array:
        is_direct = self.channel.socket is not None and self.channel.socket.kind == "websocket"
        return await self.http.download(f"{self.path}/tensors/{tensor.id}", tensor._spec, timeout_s, is_direct)


def _is_large(tensor: Tensor) -> bool:
    return tensor._spec.nbytes > SOCKET_BYTES
