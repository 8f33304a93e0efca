"""Makes a function of an ONNX file, all or nothing."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from tapewire.app.concurrency import off_loop
from tapewire.app.contexts.actor import Actor
from tapewire.app.contexts.state import ContextState
from tapewire.executor.runtime.engine import freed_bytes
from tapewire.executor.runtime.handles import ResourceVariable
from tapewire.frontends.definitions import onnx_definition
from tapewire.gradients.functions.table import describe
from tapewire.gradients.functions.tracing import Capture, value_of
from tapewire.wire.commands import check_id
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import located
from tapewire.wire.pauses import paced
from tapewire.wire.replies import FunctionInfo

if TYPE_CHECKING:
    from tapewire.frontends.onnx.reading import Imported


async def import_onnx(actor: Actor, name: str, file: memoryview, trainable: bool) -> FunctionInfo:
    """Each stage runs on a thread, once the memory limit is known to have room for what it makes."""
    check_id(name, "function name")
    await off_loop(onnx_definition)
    from tapewire.frontends.onnx.outline import outline_of
    from tapewire.frontends.onnx.reading import read_model

    pool = actor.context.ledger.pool
    with located(f"function {name!r}"):
        outline = await off_loop(outline_of, file)
        with pool.reserved("the model's graph", outline.nbytes):
            imported = await off_loop(read_model, outline, trainable)
        with pool.reserved("a copy of the model's weights", imported.weight_bytes):
            arrays = await off_loop(imported.arrays)
    return await actor.call(lambda context: _define(context, name, imported, arrays))


def _define(context: ContextState, name: str, imported: "Imported", arrays: Sequence[Array]) -> FunctionInfo:
    """The variables that came with a model of this name give their ids up. Any other id is left alone."""
    names, known = context.root.interpreter.names, context.functions.by_name
    context.settings.require("max_functions", len(known) + (name not in known), "functions")
    replaced = known[name].named if name in known and known[name].variables() is not None else {}
    source = imported.source(name, {key for key, held in paced(names.by_id.items()) if held is not replaced.get(key)})
    rebound = {key for key, weight in zip(source.weights, imported.weights, strict=True) if weight.is_variable}
    leaving = [value_of(x) for key, x in replaced.items() if key in rebound or key not in names.by_id]
    context.ledger.require(f"the weights of {name!r}", imported.weight_bytes, freed_bytes(leaving))
    captures: dict[str, Capture] = {}
    mirrored = bool(context.replicas)
    try:
        for key, weight, array in paced(zip(source.weights, imported.weights, arrays, strict=True)):
            value = context.engine.adopt(array)
            # Only a mirrored variable can be read by every replica, so with replicas the constants are such too.
            is_constant = not (weight.is_variable or mirrored)
            captures[key] = value if is_constant else ResourceVariable(key, value, weight.is_variable, mirrored)
            captures[key].hold()
        definition = context.functions.define(source, captures.__getitem__)
        for key in rebound:
            names.bind(key, captures[key])
    finally:
        for capture in captures.values():
            capture.drop()
    return msgspec.structs.replace(describe(definition, with_plans=False), warnings=imported.warnings or None)
