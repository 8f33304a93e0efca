"""A connection's working state: checks each op, names its outputs, and buffers its command."""

import contextvars
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from anyio.from_thread import BlockingPortal
from msgspec import Raw, Struct, json

from tapewire.client.dispatch.builder import CallerState, CommandBuilder, TapeLog
from tapewire.client.dispatch.sender import Sender
from tapewire.client.tensor import Mirrored, MirroredVariable, Tensor, Variable, VariableSlice, WeakTensor
from tapewire.client.transport.channel import SOCKET_BYTES, Channel
from tapewire.client.values import as_array, json_literal, plain
from tapewire.client.warning import warn
from tapewire.executor.ops.binding import bind, cached_binding
from tapewire.executor.ops.notation import packed, with_floats_kept
from tapewire.executor.ops.parallel import COLLECTIVES, collective_attrs, not_mirrored, not_replicated, require_replicas
from tapewire.executor.ops.random import KEY
from tapewire.executor.ops.record import OPS, BoundOp, Role
from tapewire.executor.ops.spec import Spec, parallel, spec, spec_of
from tapewire.wire import automatic_ids, commands
from tapewire.wire.dtypes import DTYPES, FLOAT64, Array, real_dtype, with_precision
from tapewire.wire.errors import AlreadyExistsError, FailedPreconditionError, InvalidArgumentError
from tapewire.wire.replies import ListedTensor

_encode = json.Encoder().encode


class _PlainOp(Struct, tag_field="do", tag="op", omit_defaults=True, gc=False):
    """A `commands.Op` that is quicker to make."""

    op: str
    inputs: list[Any]
    outputs: tuple[str]
    attrs: dict[str, Any] | None = None


class Session(Sender):
    """The client's half of one connection. Tensors, tapes, traces and `Context` all call it.

    It checks each op against the op table, which gives the results' shapes without asking the service, and writes
    the command to the caller's current builder. It owns that choice (`state`), and the connection's variables.
    """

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

    def __deepcopy__(self, memo: object) -> "Session":
        """A copy of an optimiser belongs to the same connection."""
        return self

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

    def records(self, tensor: Tensor) -> bool:
        return self.state.get().records(tensor)

    def note_conversion(self, tensor: Tensor) -> None:
        """Code that knows of no tape has taken this tensor's value."""
        if not self.records(tensor):
            return
        for log in self.state.get().tapes:
            if log.is_active and log.watches(tensor._key):
                log.converted.add(tensor._key)
        warn(
            "a tensor that a tape is recording was turned into a NumPy array, so no gradient will flow through "
            "what is computed from it. Use the tw functions to keep the gradient; or say that a constant is "
            "meant, with x.numpy() or tw.stop_gradient(x)."
        )

    def rebind(self, tensor: Tensor, new: Tensor) -> None:
        """Makes the object `tensor` stand for `new`, as `x[i] = v` does."""
        if tensor._builder is not new._builder:
            raise InvalidArgumentError(
                "a traced function runs its Python once, so it cannot write to a tensor from outside it; use a "
                "variable, or x.at[index].set(values)."
            )
        if not tensor._owned:
            raise InvalidArgumentError(f"the named tensor {tensor.id!r} cannot change; write to x.copy().")
        with self.lock:
            tensor._swap(old := new)
            if isinstance(tensor, WeakTensor | Mirrored) and not isinstance(tensor, VariableSlice):
                tensor.__class__, old.__class__ = type(old), type(tensor)  # type: ignore[assignment]
            tensor._builder.rebound(tensor, old)
            for log in self.watching:
                if old._key in log.sources:
                    first = log.sources.pop(old._key)
                    log.sources[tensor._key] = old if first is None else first
            self.revision += 1  # a function may have captured it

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

    def issue(self, name: str, operands: Sequence[Any], attrs: Mapping[str, Any] | None) -> Any:
        """This is the hot path. A call seen before, of a small plain op, ends here."""
        state = self.state.get()
        builder = state.builder
        inputs, keys, signature = [], [], []
        for x in operands:
            kind = type(x)
            if (kind is Tensor or kind is Variable or kind is VariableSlice) and x._builder is builder:
                inputs.append(x.id)
                keys.append(x._key)
                signature.append(x._spec)
            elif (kind is float or kind is int) and x and x - x == 0:  # a finite number other than zero
                inputs.append(x)
                keys.append(0)
                signature.append(x)
            else:
                return self._issue_any(name, operands, attrs)
        known = cached_binding(name, signature, attrs)
        if not known or not (binding := known[0]).plain:
            return self._issue_any(name, operands, attrs)
        with self.lock:
            if state is not builder.state or self.caller() is not self.batch.caller:
                self.builder()
            result = Tensor(self, builder, builder.take_id(), binding.bound.outputs[0])
            # As text at once: a long step's worth of lists would keep Python's collector busy.
            builder.commands.append(Raw(_encode(_PlainOp(name, inputs, (result.id,), plain(attrs) if attrs else None))))
            for log in builder.active:
                log.note(binding.bound, keys, (result._key,))
            if len(builder.commands) >= self.batch.block_end:
                self.flush_if_full()
        return result

    def _issue_any(self, name: str, given: Sequence[Any], raw_attrs: Mapping[str, Any] | None) -> Any:
        op, attrs = OPS[name], plain(raw_attrs or {})
        operands = [self.operand(x) for x in given]
        weak = [x for x in operands if isinstance(x, WeakTensor)]
        if weak:
            operands = _narrowed(operands, [role for _, role in op.roles(len(operands))])
        if not op.updates:
            operands = list(with_floats_kept(operands))
        for position, x in enumerate(operands[: op.updates]):
            if not isinstance(x, Variable):
                raise InvalidArgumentError(f"{name}: input {position} must be a variable; make it with ctx.variable.")
        if self.replicas or name in COLLECTIVES or attrs.get("parallel") is True:
            bound, kind = self._bind_among_replicas(name, given, operands, attrs)
        else:
            bound, kind = bind(name, [KEY] * op.draws + _signature(operands), attrs).bound, Tensor
        untyped = bool(weak) and len(weak) == sum(isinstance(x, Tensor) for x in operands) and name != "Cast"
        if untyped and name not in COLLECTIVES:
            kind = type(max(weak, key=lambda x: x.NARROWEST.itemsize))
        results = self.write_op(name, operands, attrs, bound.outputs[op.updates :], bound, kind)
        if op.updates:
            return self.state.get().builder.wrote(operands[: op.updates])
        return tuple(results) if op.multiple else results[0]

    def _bind_among_replicas(
        self, name: str, given: Sequence[Any], operands: list[Any], attrs: dict[str, Any]
    ) -> tuple[BoundOp, type[Tensor]]:
        """The bound op, and its results' class. It adds to `operands` and `attrs` what the service needs said."""
        op, keys = OPS[name], []
        if op.draws:
            if attrs.setdefault("parallel", self.state.get().builder.parallel and "seed" not in attrs) is True:
                require_replicas(f"{name}: 'parallel'", self.replicas)
            keys = [parallel([KEY] * self.replicas) if attrs["parallel"] is True else KEY]
        checked = collective_attrs(name, len(operands), attrs, self.replicas) if name in COLLECTIVES else attrs
        binding = bind(name, keys + _signature(operands), checked)
        bound = binding.bound
        if op.updates and binding.casts and not (bound.op.mapped or operands[0].mirrored):
            raise not_mirrored(name)
        for i in bound.attrs["implicit"] if bound.op.mapped else ():
            if isinstance(given[i], Mirrored | WeakTensor) or not isinstance(given[i], Tensor):
                operands[i] = self.issue("Replicate", [operands[i]], None)
            elif type(operands[i]) is not MirroredVariable:
                raise not_replicated(f"{name}: input {i}")
        common = [isinstance(x, Mirrored | MirroredVariable | WeakTensor) for x in given if isinstance(x, Tensor)]
        return bound, Mirrored if common and all(common) and name not in COLLECTIVES else Tensor

    def write_op(
        self,
        name: str,
        operands: Sequence[Any],
        attrs: dict[str, Any],
        outputs: Sequence[Spec],
        bound: BoundOp | None,
        kind: type[Tensor] = Tensor,
    ) -> list[Tensor]:
        """Without a `bound`, the caller notes the op on the active logs itself, under the lock."""
        inputs = [x.id if isinstance(x, Tensor) else json_literal(x) for x in operands]
        with self.lock:
            builder = self.builder()
            results = [
                (kind if spec.is_float or kind is Mirrored else Tensor)(self, builder, builder.take_id(), spec)
                for spec in outputs
            ]
            builder.commands.append(
                commands.Op(op=name, inputs=inputs, attrs=attrs or None, outputs=[x.id for x in results])
            )
            if bound is not None:
                for log in builder.active:
                    log.note(bound, [getattr(x, "_key", 0) for x in operands], [x._key for x in results])
            self.flush_if_full()
        return results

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

    def copy_named(self, source: Tensor, name: str) -> Tensor:
        """The same tensor under a name, through an op that tapes record."""
        if self.tracing:
            raise InvalidArgumentError(
                "a traced tensor cannot have a name; return it from the function, and name that."
            )
        source = self.operand(source)
        with self.lock:
            builder, bound = self.builder(), bind("Identity", [source._spec], None).bound
            tensor = self._new_tensor(source._spec, name, Tensor)
            builder.commands.append(commands.Op(op="Identity", inputs=[source.id], outputs=[tensor.id]))
            for log in builder.active:
                log.note(bound, [source._key], [tensor._key])
        return tensor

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

        def deliver(arrays: list[Array]) -> Any:
            for tensor, array in zip(tensors, arrays, strict=True):
                tensor._remember(array)
            return then(arrays)

        reads = [commands.Read(id=x.id) for x in tensors if x._builder is batch and x._spec.nbytes <= SOCKET_BYTES]
        if len(reads) == len(tensors):
            return self.round_trip(reads, timeout_s, deliver)
        # A large value is fetched by a request of its own, by when a variable may have moved on.
        kept = [self.operand(x) for x in tensors]
        kept = [self.scratch_variable(x) if isinstance(x, Variable) and _is_large(x) else x for x in kept]

        async def with_large(small: list[Array]) -> Any:
            found = iter(small)
            return deliver([await self._download(x, timeout_s) if _is_large(x) else next(found) for x in kept])

        return self.round_trip(reads, timeout_s, with_large)

    async def _download(self, tensor: Tensor, timeout_s: float | None) -> Array:
        is_direct = self.channel.socket is not None and self.channel.socket.kind == "websocket"
        return await self.http.download(f"{self.path}/tensors/{tensor.id}", tensor._spec, timeout_s, is_direct)


def _is_large(tensor: Tensor) -> bool:
    return tensor._spec.nbytes > SOCKET_BYTES


def _signature(operands: Sequence[Any]) -> list[Any]:
    return [x._spec if isinstance(x, Tensor) else x for x in operands]


def _narrowed(operands: list[Any], roles: Sequence[Role]) -> list[Any]:
    """With each traced Python number in the precision of the float tensors beside it, where it fits and is no index."""
    values = {i: x for i, (x, role) in enumerate(zip(operands, roles, strict=False)) if role is not Role.INDEX}
    typed = [x for x in values.values() if isinstance(x, Tensor) and not isinstance(x, WeakTensor) and x._spec.is_float]
    dtype = real_dtype(np.result_type(*(x.dtype for x in typed))) if typed else FLOAT64
    fits = [i for i, x in values.items() if isinstance(x, WeakTensor) and x.NARROWEST.itemsize <= dtype.itemsize < 8]
    return [x.astype(with_precision(x.dtype, dtype)) if i in fits else x for i, x in enumerate(operands)]
