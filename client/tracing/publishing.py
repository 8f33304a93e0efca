"""Turns a Python function into one whose parameters have names and shapes, as a model's must."""

from collections.abc import Callable, Mapping
from typing import Any

from tapewire.client.dispatch.session import Session
from tapewire.client.tensor import Tensor
from tapewire.client.tracing.builder import FunctionBuilder, RemoteFunction
from tapewire.client.values import as_array
from tapewire.executor.ops.spec import Spec, spec_of
from tapewire.wire import commands


class NamedFunction:
    """A traced function whose parameters have the caller's names. It is defined for as long as Python holds this.

    It only calls the trace, since those names could hide tensors that the trace captures.
    """

    name = ""

    def __init__(self, session: Session, function: Callable[..., Any], specs: Mapping[str, Spec]) -> None:
        with FunctionBuilder(session) as body:
            params = {commands.check_id(key, "parameter name"): body.param(spec) for key, spec in specs.items()}
            traced = body.run(lambda: function(**params))
            self._inner = RemoteFunction(traced, {})
        results = [f"output.{i}" for i in range(len(traced.results))]
        named = [commands.Param(name=key, dtype=x.dtype_name, shape=list(x.shape)) for key, x in specs.items()]
        call = commands.Op(op="Call", inputs=list(specs), attrs={"function": self._inner.name}, outputs=results)
        with session.lock:
            self._batch, self.name = session.batch, next(session.batch.function_names)
            session.batch.define(self.name, params=named, body=[call], returns=results)

    def __del__(self) -> None:
        if self.name:  # else the trace failed
            self._batch.dropped.append(commands.DropFunction(name=self.name))


def publish(session: Session, context: str, name: str, function: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
    commands.check_id(name, "model name")
    specs = {key: x._spec if isinstance(x, Tensor) else spec_of(as_array(x, None, False)) for key, x in inputs.items()}
    named = NamedFunction(session, function, specs)

    async def request(_: object) -> None:
        await session.http.json("PUT", f"/v1/models/{name}", commands.Publish(context=context, function=named.name))

    return session.round_trip([], None, request)
