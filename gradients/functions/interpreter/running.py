"""Runs one command on an interpreter. A request, a function's body and a repeated batch all come through here."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.backward import Steps
from tapewire.gradients.functions.interpreter.derivatives import derive
from tapewire.gradients.functions.interpreter.interpreter import Interpreter
from tapewire.gradients.functions.interpreter.tensors import make_tensor
from tapewire.wire import commands
from tapewire.wire.dtypes import Array
from tapewire.wire.replies import Created, Done, Gradients, Outputs, TensorInfo


class CommandResult(NamedTuple):
    """A command's reply and, if it could fetch, the reply's own list of tensors beside their handles."""

    reply: Any
    infos: list[Any] | None = None
    handles: Sequence[Handle | None] = ()


def run_command(
    interpreter: Interpreter, command: commands.Command, data: Array | Handle | None = None
) -> Steps[CommandResult]:
    """`data` is a tensor command's binary part. Only a long backward pass pauses."""
    match command:
        case commands.Op():
            ids, handles = interpreter.op(command)
            infos = tensor_infos(ids, handles)
            return CommandResult(Outputs(infos), infos, handles)
        case commands.Derivative():
            ids, handles, reasons = yield from derive(interpreter, command)
            infos = tensor_infos(ids, handles)
            return CommandResult(Gradients(infos, reasons if any(reasons) else None), infos, handles)
        case commands.Tensor():
            name, handle = make_tensor(interpreter, command, data)
            return CommandResult(tensor_infos([name], [handle])[0])
        case commands.Release():
            interpreter.names.release(command.ids if command.id is None else [*command.ids, command.id])
        case commands.Tape():
            watched = interpreter.names.watchable(command.watch)
            name = interpreter.tapes.start(command.id, watched, command.persistent, command.watch_accessed_variables)
            return CommandResult(Created(name))
        case commands.Watch():
            tape = interpreter.tapes.usable(command.tape)
            for handle in interpreter.names.watchable(command.ids):
                tape.watch(handle)
        case commands.Pause() | commands.Resume():
            interpreter.tapes.set_paused(command.tape, isinstance(command, commands.Pause))
        case commands.DropTape():
            interpreter.tapes.drop(command.tape)
    return CommandResult(Done())


def tensor_infos(ids: Sequence[str], handles: Sequence[Handle | None]) -> list[Any]:
    return [
        h and TensorInfo(name, h.spec.dtype_name, h.spec.shape, shards=h.spec.shard_shapes)
        for name, h in zip(ids, handles, strict=True)
    ]
