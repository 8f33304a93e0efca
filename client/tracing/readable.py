"""A trace whose tensors can be read, by running its commands so far on the real arguments."""

import copy
from collections.abc import Sequence
from typing import Any

from tapewire.client.dispatch.builder import CallerState
from tapewire.client.dispatch.session import Session
from tapewire.client.tensor import Tensor, kind_of
from tapewire.client.tracing.builder import FunctionBuilder
from tapewire.executor.ops.spec import Spec
from tapewire.wire import commands
from tapewire.wire.errors import FailedPreconditionError


class ReadableBuilder(FunctionBuilder):
    """The body of a function with a custom gradient: its forward ops, and then its backward ops.

    Its ids are unique in the context, so its commands can also be sent as they are. Those of the forward pass are,
    as far as a read needs them. It is for a `with` block, at whose end what they made is released.
    """

    def __init__(self, session: Session, inputs: Sequence[Tensor]) -> None:
        super().__init__(session, next(session.batch.body_prefixes))
        self._outer = session.state.get()
        self._inputs = list(inputs)
        parent = self.parent
        # False inside an ordinary trace, where the arguments have no values.
        self.can_run: bool = parent is session.batch or (isinstance(parent, ReadableBuilder) and parent._is_forward())
        self.has_run = False
        self._sent = 0
        # Once the forward pass is complete, a body of just that; and the ids that it had made.
        self._forward: FunctionBuilder | None = None
        self._forward_ids: set[str] = set()
        for x in inputs:
            self.param(x._spec, kind_of(x))

    def __exit__(self, *_: object) -> None:
        if self.has_run:
            self._send_forward()
            with self.session.lock:
                builder = self.session.builder()
                builder.commands += [commands.DropTape(tape=name) for name in (self._forward or self).tapes]
                if ids := self._forward_ids if self._forward else self.ids.in_use():
                    builder.commands.append(commands.Release(ids=sorted(ids)))
        # A body and its tensors are a cycle, which must not keep the context's tensors and the tapes alive.
        self.can_run, self._inputs, self._outer = False, [], CallerState(self.parent)
        self._forward, self.captured, self.callees = None, {}, []

    def param(self, spec: Spec, kind: type[Tensor] = Tensor, name: str | None = None) -> Tensor:
        return super().param(spec, kind, self.take_id())

    def unused_param(self, spec: Spec) -> None:
        """One that no command names, and so needs no id in the context."""
        super().param(spec)

    def end_forward(self) -> FunctionBuilder:
        self._forward, self._forward_ids = self.with_commands(self.commands, []), self.ids.in_use()
        self._forward.params = self.params[:]
        return self._forward

    def backward_commands(self) -> list[Any]:
        assert self._forward is not None
        return self.commands[len(self._forward.commands) :]

    def with_commands(self, written: Sequence[Any], params: Sequence[Spec]) -> FunctionBuilder:
        """Another body, which holds on to all that this one uses so far."""
        other = FunctionBuilder(self.session)
        other.commands, other.captured, other.tapes = list(written), dict(self.captured), dict(self.tapes)
        other.ids, other.callees, other.guards = self.ids, self.callees[:], self.guards
        for spec in params:
            other.param(spec)
        return other

    def is_watched(self, tensor: Tensor) -> bool:
        return self._outer.records(tensor)

    def readable(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        if not self.can_run or self.session.portal is None:
            return None
        if self._forward and any(x._builder is self and x.id not in self._forward_ids for x in tensors):
            raise FailedPreconditionError(
                "the function for a custom gradient is traced, so what it is given and computes has no value; "
                "use tensor ops on it. It may read the tensors of the forward pass, and mix in arrays."
            )
        with self.session.within(self._outer):
            computed = self.computed(tensors)
        return self.parent.readable(computed) if isinstance(self.parent, FunctionBuilder) else computed

    def computed(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Runs the forward ops so far, and gives what stands for these tensors in the enclosing builder."""
        self._send_forward()
        if isinstance(self.parent, ReadableBuilder):
            with self.session.within(self.parent._outer):
                self.parent.computed([])
        return [Tensor(self.session, self.parent, x.id, x._spec, False) if x._builder is self else x for x in tensors]

    def _is_forward(self) -> bool:
        return self.can_run and self._forward is None

    def _send_forward(self) -> None:
        with self.session.lock:
            builder, written = self.session.builder(), (self._forward or self).commands
            if not self.has_run:
                for x, param in zip(self._inputs, self.params, strict=False):
                    builder.commands.append(commands.Op(op="Identity", inputs=[x.id], outputs=[param.id]))
            if isinstance(builder, FunctionBuilder):
                builder.captured |= self.captured
                builder.callees += self.callees
            for command in written[self._sent :]:
                builder.commands.append(copy.copy(command) if isinstance(command, commands.Op) else command)
                self.session.flush_if_full()
            self.has_run, self._sent = True, len(written)
