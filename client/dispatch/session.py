"""A connection's working state: checks each op, names its outputs, and buffers its command."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Raw, Struct, json

from tapewire.client.dispatch.store import Store
from tapewire.client.tensor import Mirrored, Tensor, WeakTensor
from tapewire.client.values import json_literal, plain
from tapewire.client.variable import MirroredVariable, Variable, VariableSlice
from tapewire.client.warning import warn
from tapewire.executor.ops.binding import bind, cached_binding
from tapewire.executor.ops.notation import with_floats_kept
from tapewire.executor.ops.parallel import COLLECTIVES, collective_attrs, not_mirrored, not_replicated, require_replicas
from tapewire.executor.ops.random import KEY
from tapewire.executor.ops.record import OPS, BoundOp, Role
from tapewire.executor.ops.spec import Spec, parallel
from tapewire.wire import commands
from tapewire.wire.dtypes import FLOAT64, real_dtype, with_precision
from tapewire.wire.errors import InvalidArgumentError

_encode = json.Encoder().encode


class _PlainOp(Struct, tag_field="do", tag="op", omit_defaults=True, gc=False):
    """A `commands.Op` that is quicker to make."""

    op: str
    inputs: list[Any]
    outputs: tuple[str]
    attrs: dict[str, Any] | None = None


class Session(Store):
    """The client's half of one connection. Tensors, tapes, traces and `Context` all call it.

    It checks each op against the op table, which gives the results' shapes without asking the service, and writes
    the command to the caller's current builder.
    """

    def __deepcopy__(self, memo: object) -> "Session":
        """A copy of an optimiser belongs to the same connection."""
        return self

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

    def is_source(self, tensor: Tensor) -> bool:
        """Whether one of this caller's tapes is recording, and was told to watch it."""
        return any(log.is_active and tensor._key in log.sources for log in self.state.get().tapes)

    def is_paused_source(self, tensor: Tensor) -> bool:
        """Whether a tape was told to watch it, and is in its block, but does not record this caller's ops."""
        with self.lock:
            others = [log for log in self.watching if log not in self.state.get().tapes]
        return any(log.is_active and tensor._key in log.sources for log in others)

    def rebind(self, tensor: Tensor, new: Tensor) -> None:
        """Makes the object `tensor` stand for `new`, as `x[i] = v` does."""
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


def _signature(operands: Sequence[Any]) -> list[Any]:
    return [x._spec if isinstance(x, Tensor) else x for x in operands]


def _narrowed(operands: list[Any], roles: Sequence[Role]) -> list[Any]:
    """With each traced Python number in the precision of the float tensors beside it, where it fits and is no index."""
    values = {i: x for i, (x, role) in enumerate(zip(operands, roles, strict=False)) if role is not Role.INDEX}
    typed = [x for x in values.values() if isinstance(x, Tensor) and not isinstance(x, WeakTensor) and x._spec.is_float]
    dtype = real_dtype(np.result_type(*(x.dtype for x in typed))) if typed else FLOAT64
    fits = [i for i, x in values.items() if isinstance(x, WeakTensor) and x.NARROWEST.itemsize <= dtype.itemsize < 8]
    return [x.astype(with_precision(x.dtype, dtype)) if i in fits else x for i, x in enumerate(operands)]
