"""The command that makes a tensor or a variable, from data or from another tensor."""

from tapewire.executor.ops.binding import bind_op
from tapewire.executor.ops.parallel import (
    require_replicas,
)
from tapewire.executor.runtime.handles import Handle, ResourceVariable
from tapewire.gradients import rules  # noqa: F401
from tapewire.gradients.functions.interpreter.interpreter import Interpreter
from tapewire.gradients.functions.interpreter.names import Names
from tapewire.wire import commands
from tapewire.wire.dtypes import DTYPES, Array
from tapewire.wire.errors import AlreadyExistsError, InvalidArgumentError
from tapewire.wire.json.literals import read_literal


def make_tensor(
    interpreter: Interpreter, command: commands.Tensor, data: Array | Handle | None = None
) -> tuple[str, Handle]:
    """`data` stands in for the command's literal, if that came as a file or in a frame, or is a trace's input."""
    names = (command.variable and interpreter.names.parent) or interpreter.names
    if command.reuse and (existing := _reused(interpreter, command, names)):
        return existing.name, existing.value
    (name,) = names.for_outputs(None if command.id is None else [command.id], 1, "a tensor")
    if command.mirrored:
        require_replicas("a mirrored variable", interpreter.replicas.count)
        if not command.variable:
            raise InvalidArgumentError("'mirrored' goes with \"variable\": true.")
    if isinstance(data, Handle):
        handle = data
    elif command.source is None:
        array = read_literal(command) if data is None else data
        interpreter.environment.require("the tensor", array.nbytes, names.held_by([name]))
        handle = interpreter.environment.adopt(array)
    else:
        handle = _copy(interpreter, command, name)
    if names is not interpreter.names and name in interpreter.names.by_id:
        interpreter.names.release([name])
    names.bind(
        name, ResourceVariable(name, handle, command.trainable, command.mirrored) if command.variable else handle
    )
    return name, handle


def _reused(interpreter: Interpreter, command: commands.Tensor, names: Names) -> ResourceVariable | None:
    if not command.variable or command.id is None or command.source is None:
        raise InvalidArgumentError("'reuse' goes with \"variable\": true, 'id' and 'from'.")
    variable = names.by_id.get(command.id)
    if not isinstance(variable, ResourceVariable):
        return None
    given = interpreter.names.tensor(command.source).spec
    if variable.spec is not (given.on(0) if command.mirrored else given):
        raise AlreadyExistsError(f"the variable {command.id!r} is {variable.spec}, and not {given}; release it first.")
    if variable.trainable != command.trainable:
        # Tapes keep its old value under the old key, so the new key needs a new handle.
        value = interpreter.environment.keep(bind_op("Identity", [variable.spec]), variable.value)
        variable.trainable = command.trainable
        variable.key = -variable.key if variable.spec.is_float else variable.key
        variable.advance(value)
    return variable


def _copy(interpreter: Interpreter, command: commands.Tensor, name: str) -> Handle:
    assert command.source is not None
    if any(data is not None for data in (command.value, command.imag, command.base64, command.part)):
        raise InvalidArgumentError("a tensor takes its data from a literal or from 'from', but both came.")
    source = interpreter.names.tensor(command.source)
    if (command.dtype and DTYPES[command.dtype] != source.spec.dtype) or command.shape not in (
        None,
        list(source.spec.shape),
    ):
        raise InvalidArgumentError(f"'from' keeps the source's {source.spec}; use Cast or Reshape to change it.")
    if command.mirrored and source.spec.shards:
        bound = bind_op("_Agreed", [source.spec], what="the value of a mirrored variable")
    else:
        bound = bind_op("Identity", [source.spec])
    interpreter.admit(bound, [source], [name])
    if command.variable:
        return interpreter.environment.keep(bound, source)
    return interpreter.dispatcher.apply(bound, [source])[0]
