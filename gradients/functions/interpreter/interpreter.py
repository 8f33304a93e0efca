"""Runs an op command: a plain op, an update of a variable, a random draw, or a call of a function."""

from collections.abc import Callable, Sequence
from typing import Any

from tapewire.executor.ops.binding import cached_binding, check_attrs, public_op
from tapewire.executor.ops.control import CONTROL_OPS
from tapewire.executor.ops.random import KEY, seeded_key
from tapewire.executor.ops.record import BoundOp, OpDef
from tapewire.executor.runtime.buffers import Ledger
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle, ResourceVariable
from tapewire.gradients import rules  # noqa: F401
from tapewire.gradients.functions.interpreter.calls import arguments_for, callee
from tapewire.gradients.functions.interpreter.names import Names
from tapewire.gradients.functions.interpreter.replicas import ReplicaRules
from tapewire.gradients.functions.interpreter.tapes import Tapes
from tapewire.gradients.functions.tracing import Environment
from tapewire.gradients.indexed_slices import IndexedSlices
from tapewire.wire import commands
from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError, shown
from tapewire.wire.pauses import pause

# Ids and their tensors; or their `IndexedSlices`, if the command fetches nothing.
Results = tuple[Sequence[str], Sequence[Any]]

_WIDE_OP = 256


class Interpreter:
    """Turns ids into tensors, checks a command, sends its op to the dispatcher, and binds the results to new ids.

    It owns a table of names and some tapes. `running.run_command` is the way in.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        names: Names,
        environment: Environment,
        replicas: ReplicaRules,
        ledger: Ledger | None = None,
    ) -> None:
        self.dispatcher = dispatcher
        self.names = names
        self.tapes = Tapes(names, self.dispatcher, ledger, environment.captured_keys)
        self.environment = environment
        self.replicas = replicas

    def op(self, command: commands.Op) -> Results:
        """This is the hot path. A call seen before, of a small plain op, takes only this method."""
        names, attrs = self.names, command.attrs
        by_id = names.by_id
        inputs = []
        signature = []
        for x in command.inputs:
            if type(x) is str:
                handle = by_id.get(x)
                if type(handle) is not Handle:
                    public_op(command.op)  # an unknown op is the likelier mistake, so it is named first
                    if type(handle) is IndexedSlices and (done := self._on_slices(command, handle)):
                        return done
                    handle = names.tensor(x)
                inputs.append(handle)
                signature.append(handle.spec)
            else:
                inputs.append(x)
                signature.append(x)
        binding = known[0] if (known := cached_binding(command.op, signature, attrs)) else None
        ids = command.outputs
        if (
            binding is None
            or not binding.plain
            or command.release
            or self.tapes.overdrawn
            or ids is None
            or len(ids) != 1
            or type(old := by_id.get(ids[0])) is not Handle
            or old.spec is not binding.bound.outputs[0]
        ):
            return self._any_op(command, inputs, signature)
        if binding.constants:
            self.dispatcher.prepare(binding, inputs)
        outputs = self.dispatcher.apply(binding.bound, inputs)
        by_id[ids[0]] = outputs[0]  # small, and the same size as what it replaces: no count changes
        return ids, outputs

    def _any_op(self, command: commands.Op, inputs: list[Any], signature: list[Any]) -> Results:
        op = public_op(command.op)
        if self.tapes.overdrawn:
            self.tapes.require_room()
        if op.name in CONTROL_OPS:
            return self._call(command, op, inputs)
        variables = [self._variable(op, command, i) for i in range(min(op.updates, len(inputs)))]
        if len({variable.key for variable in variables}) < len(variables):
            raise InvalidArgumentError(f"{op.name}: the same variable is given twice.")
        binding = self.replicas.bind(op, command, signature)
        bound = binding.bound
        self.replicas.check(self.names, command, bound, bound.outputs[op.updates :])
        if variables:
            self.replicas.check_update(binding, variables[0])
        ids = self.names.for_outputs(command.outputs, len(bound.outputs) - op.updates, op.name)
        if len(ids) + len(inputs) > _WIDE_OP:  # a batch gives way only after so many commands
            pause()
        self.admit(bound, [x for x in inputs if type(x) is Handle], ids, command.release, lambda: variables)
        if op.draws:
            seed = check_attrs(op, command.attrs or {})["seed"]
            key = self.environment.draw() if seed is None else Handle(KEY, CONSTANT_KEY, seeded_key(seed))
            inputs = [self.replicas.keys(self.dispatcher, bound, key)]
        self.dispatcher.prepare(binding, inputs)
        for position, spec, array in binding.constants:
            if spec.large:  # a view could keep it, so it must be counted like any tensor
                inputs[position] = self.environment.adopt(array)
        if variables:
            updates = tuple((i, i) for i in range(len(variables)))
            for variable, value in zip(variables, self.dispatcher.backend.apply(bound, inputs, updates), strict=True):
                variable.advance(value)
            return self.bind_results([], [], command.release)
        return self.bind_results(ids, self.dispatcher.apply(bound, inputs), command.release)

    def _on_slices(self, command: commands.Op, slices: IndexedSlices) -> Results | None:
        """None if the op needs the slices made into a tensor."""
        op, backend, by_id = public_op(command.op), self.dispatcher.backend, self.names.by_id
        if command.fetch or (command.attrs and not op.updates):
            return None
        operands: list[Any] = [
            x if type(x) is not str else slices if by_id.get(x) is slices else self.names.find(x)
            for x in command.inputs
        ]
        self.names.require_releasable(command.release)
        name = op.name
        if op.updates:
            self.names.for_outputs(command.outputs, 0, name)
        if slices.optimize(op, operands, command.attrs, backend):
            return self.bind_results([], [], command.release)
        if command.attrs:
            return None
        if len(operands) == 1 and (summary := slices.summary(name, backend)):
            return self.bind_results(self.names.for_outputs(command.outputs, 1, name), [summary], command.release)
        if update := slices.update(name, operands, backend):
            operands[0].advance(backend.apply(*update, ((0, 0),))[0])
            return self.bind_results([], [], command.release)
        if scaled := slices.scaled(name, operands, self.dispatcher):
            ids = self.names.for_outputs(command.outputs, 1, name)
            replaced = any(type(by_id.get(x)) is IndexedSlices for x in (*ids, *(command.release or ())))
            self.environment.require(name, 0 if replaced else slices.spec.nbytes, self.names.held_by(ids))
            return self.bind_results(ids, [scaled], command.release)
        return None

    def _call(self, command: commands.Op, op: OpDef, inputs: list[Any]) -> Results:
        function = callee(op, command.attrs or {}, self.environment.function)
        arguments = arguments_for(function, inputs)
        signature = self.replicas.signature(function, inputs, arguments)
        call = function.specialised(signature, self.environment.asking(function, arguments))
        self.replicas.check(self.names, command, call.bound, call.bound.outputs[: call.returns], call.captures)
        ids = self.names.for_outputs(command.outputs, call.returns, op.name)
        self.admit(call.bound, [], ids, command.release, call.written_variables)
        arguments = self.replicas.arguments(self.dispatcher, call.bound, arguments)
        return self.bind_results(ids, call.issue(self.dispatcher, arguments, self.environment), command.release)

    def _variable(self, op: OpDef, command: commands.Op, position: int) -> ResourceVariable:
        given = command.inputs[position]
        found = self.names.find(given) if type(given) is str else None
        if not isinstance(found, ResourceVariable):
            raise InvalidArgumentError(
                f"{op.name}: input {position} must be a variable, but {shown(given)} is not one; "
                'create it with "variable": true.'
            )
        return found

    def admit(
        self,
        bound: BoundOp,
        inputs: Sequence[Handle],
        ids: Sequence[str],
        release: list[str] | None = None,
        updated: Callable[[], Sequence[ResourceVariable]] = list,
    ) -> None:
        """What the op lets go of, and what tapes no longer need, is worked out only if memory is short."""
        self.names.require_releasable(release)
        admit = self.dispatcher.backend.admit
        try:
            admit(bound, inputs, ())
        except ResourceExhaustedError:
            leaving = self.names.held_by([*ids, *(release or ())]) + [variable.value for variable in updated()]
            try:
                admit(bound, inputs, leaving)
            except ResourceExhaustedError:
                self.tapes.sweep()
                admit(bound, inputs, leaving)

    def bind_results(
        self, ids: Sequence[str], outputs: Sequence[Handle | IndexedSlices], release: list[str] | None = None
    ) -> Results:
        for handle in outputs:
            handle.hold()
        if release:
            self.names.release(release)
        for name, handle in zip(ids, outputs, strict=True):
            self.names.bind(name, handle)
            handle.drop()
        return ids, outputs

    def close(self) -> None:
        self.tapes.clear()
        self.names.clear()
