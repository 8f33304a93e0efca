"""The one path that every op takes: check, infer, run or trace, record."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from tapewire.executor.ops.binding import Binding, bind, bind_op, cached_binding
from tapewire.executor.ops.notation import Operand
from tapewire.executor.ops.parallel import bind_mapped
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import Spec, spec_of
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle
from tapewire.executor.runtime.runs import Updates
from tapewire.wire.dtypes import Array


class Backend(Protocol):
    """Where ops go: a lane of an engine, or a trace."""

    # Whether an op's outcome depends on the failures before it, so that none may be put off until later.
    strictly_ordered: bool

    def apply(self, bound: BoundOp, inputs: list[Handle], updates: Updates = ()) -> list[Handle]: ...

    def admit(self, bound: BoundOp, inputs: Sequence[Handle], leaving: Sequence[Handle]) -> None: ...

    def value(self, handle: Handle) -> Array | None:
        """A tensor's value, for a shape to depend on. None if it is known only when the ops run."""


class Recorder(Protocol):
    def record(self, bound: BoundOp, inputs: list[Handle], outputs: list[Handle]) -> None: ...


class Dispatcher:
    """Hands an op to its backend, which runs, queues or traces it, and then shows it to the recording tapes."""

    __slots__ = ("backend", "recorders")

    def __init__(self, backend: Backend, recorders: Sequence[Recorder] = ()) -> None:
        self.backend = backend
        self.recorders = recorders

    def apply(self, bound: BoundOp, inputs: list[Handle], updates: Updates = ()) -> list[Handle]:
        outputs = self.backend.apply(bound, inputs, updates)
        for recorder in self.recorders:
            recorder.record(bound, inputs, outputs)
        return outputs

    def prepare(self, binding: Binding, operands: list[Any]) -> list[Handle]:
        """Turns the literals among `operands` into tensors, and promotes the rest, in place."""
        for position, spec, array in binding.constants:
            operands[position] = Handle(spec, CONSTANT_KEY, array)
        for position, cast in binding.casts:
            operands[position] = self.apply(cast, [operands[position]])[0]
        return operands

    def op(self, name: str, *operands: Any, **attrs: Any) -> Handle:
        """An op of one output. Each operand is a handle or a literal."""
        binding = bind(name, [x.spec if type(x) is Handle else x for x in operands], attrs)
        return self.apply(binding.bound, self.prepare(binding, list(operands)))[0]

    def constant(self, array: Array) -> Handle:
        return self.op("Identity", Handle(spec_of(array), CONSTANT_KEY, array))

    def full(self, spec: Spec, value: int) -> Handle:
        """A constant that takes no memory, however large it is."""
        scalar = Handle(spec.with_shape(()), CONSTANT_KEY, spec.dtype.type(value))
        if spec.shards:
            bound_ops = [bind_op("BroadcastTo", [scalar.spec], shape=shard.shape) for shard in spec.shards]
            return self.apply(bind_mapped(bound_ops, [scalar.spec]), [scalar])[0]
        return self.op("BroadcastTo", scalar, shape=spec.shape)


class QuietDispatcher(Dispatcher):
    """For tensors that no tape needs, such as masks. An op that also takes another's tensor goes through that one.

    Otherwise the order of an op's operands would decide whether the tapes see it.
    """

    __slots__ = ()

    def for_operands(self, operands: Sequence[Any]) -> Dispatcher:
        return next((x.dispatcher for x in operands if type(x) is Term and x.dispatcher is not self), self)


class Term(Operand):
    """A handle with operators, for gradient rules and formulas."""

    __slots__ = ("dispatcher", "handle")

    def __init__(self, dispatcher: Dispatcher, handle: Handle) -> None:
        self.dispatcher = dispatcher
        self.handle = handle
        self._spec = handle.spec

    def _op(self, name: str, operands: Sequence[Any], attrs: Mapping[str, Any] | None) -> Any:
        inputs, signature = [], []
        for x in operands:
            if type(x) is Term:
                inputs.append(x.handle)
                signature.append(x._spec)
            else:
                inputs.append(x)
                signature.append(x)
        binding = known[0] if (known := cached_binding(name, signature, attrs)) else bind(name, signature, attrs)
        dispatcher = self.dispatcher
        if type(dispatcher) is QuietDispatcher:
            dispatcher = dispatcher.for_operands(operands)
        if binding.constants or binding.casts:
            dispatcher.prepare(binding, inputs)
        outputs = dispatcher.apply(binding.bound, inputs)
        if binding.bound.op.multiple:
            return tuple(Term(dispatcher, handle) for handle in outputs)
        return Term(dispatcher, outputs[0])

    def _known_value(self) -> Array | None:
        return self.dispatcher.backend.value(self.handle)

    def full(self, spec: Spec, value: int) -> "Term":
        return Term(self.dispatcher, self.dispatcher.full(spec, value))
