"""ONNX models as Python functions. The service runs them; they are read here too, so that shapes are known at once."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx
import msgspec

from tapewire.client.dispatch.session import Session
from tapewire.client.tensor import Tensor, WeakTensor
from tapewire.client.tracing.builder import RemoteFunction, issue_call
from tapewire.client.tracing.sketches import Argument, ResultSpecs, Sketch, SketchHost, known
from tapewire.client.values import as_array
from tapewire.client.variable import Variable
from tapewire.client.warning import warn
from tapewire.executor.ops.control import check_arguments
from tapewire.executor.ops.notation import packed
from tapewire.executor.ops.random import KEY
from tapewire.executor.ops.spec import spec
from tapewire.frontends.formula.lowering.host import Body
from tapewire.frontends.onnx.source import MEDIA_TYPE
from tapewire.wire import commands
from tapewire.wire.dtypes import DTYPES
from tapewire.wire.errors import InvalidArgumentError, located, shown
from tapewire.wire.replies import FunctionInfo

if TYPE_CHECKING:
    from tapewire.frontends.onnx.reading import Imported


class _ModelHost(SketchHost):
    def branch(self, condition: Any, then: Body, otherwise: Body) -> list[Any]:
        """Exporters branch on shapes to work out others, so the side that is taken may be asked for its values."""

        def chosen(k: int) -> Callable[[Any], Any]:
            return lambda is_true: (then if is_true else otherwise).results[k]._known_value()

        return [Sketch(x._spec, chosen(k), [condition]) for k, x in enumerate(then.results)]


class _RemoteModel(RemoteFunction):
    """A model that is defined on the service. If it `is_owned`, that is for as long as Python holds this."""

    def __init__(self, session: Session, name: str, variables: Sequence[Variable], is_owned: bool, draws: bool) -> None:
        self._batch, self.name, self._variables, self._is_owned = session.batch, name, variables, is_owned
        self.guards, self.depends, self.writes, self.draws = {}, [], False, draws

    @property
    def captured(self) -> dict[int, Tensor]:  # type: ignore[override]
        """A variable's key changes with its `trainable`."""
        return {x._key: x for x in self._variables}

    def __del__(self) -> None:
        if self._is_owned:
            super().__del__()


class OnnxFunction:
    """Made by `Context.load_onnx`. Call it with the model's `inputs`, in order or by name.

    It gives a tensor, or a tuple of them in the order of its `outputs`. Arrays and lists take the dtypes that the model
    declares. `variables` lists the trainable weights, and `weights` has the same by the names in the file.
    """

    def __init__(self, session: Session, info: FunctionInfo, imported: "Imported", is_owned: bool) -> None:
        self.inputs = [param.name for param in info.params]
        self.outputs = info.returns or []
        listed = info.variables or []
        with session.lock:
            self.variables = [session.adopt_variable(x.id, spec(DTYPES[x.dtype], x.shape), is_owned) for x in listed]
            if is_owned:
                session.batch.own(info.name, (x.id for x in listed))
        self.weights = {x.name: variable for x, variable in zip(listed, self.variables, strict=True)}
        self._session, self._params = session, info.params
        self._remote = _RemoteModel(session, info.name, list(self.variables), is_owned, imported.draws)
        self._specs = ResultSpecs(session, _sketching(imported))

    def __repr__(self) -> str:
        return f"OnnxFunction(inputs={self.inputs}, outputs={self.outputs})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(self.inputs, args, strict=False)), **kwargs}
        if len(args) + len(kwargs) != len(self.inputs) or given.keys() != set(self.inputs):
            raise InvalidArgumentError(f"the model takes {shown(self.inputs)}, each once.")
        arguments = {param.name: self._argument(param, given[param.name]) for param in self._params}
        inputs = [argument.tensor for argument in arguments.values()]
        check_arguments(self._params, [x._spec for x in inputs])
        results = issue_call(self._session, "Call", inputs, self._specs.of(arguments), {"function": self._remote})
        return results[0] if len(results) == 1 else tuple(results)

    def _argument(self, param: commands.Param, value: Any) -> Argument:
        if isinstance(value := packed(value), Tensor):
            return Argument(value.astype(param.dtype) if isinstance(value, WeakTensor) else value, None)
        with located(f"the input {shown(param.name)}"):
            array = as_array(value, param.dtype)
        return Argument(self._session.upload(array), array)


def _sketching(imported: "Imported") -> Callable[[Mapping[str, Sketch]], list[Any]]:
    """It keeps no float weight, which decides no shape, and so does not keep the file."""
    from tapewire.frontends.onnx import protos
    from tapewire.frontends.onnx.interpreter import Interpreter

    model = protos.parse(imported.model)
    weights = [Sketch(x.spec) if x.spec.is_float else known(x.data.astype(x.spec.dtype)) for x in imported.weights]
    return lambda arguments: Interpreter(model, _ModelHost(), weights, lambda: Sketch(KEY)).run(
        list(arguments.values())
    )


def load_onnx(session: Session, model: str | os.PathLike[str] | bytes, trainable: bool, name: str | None) -> Any:
    from tapewire.frontends.onnx.outline import outline_of
    from tapewire.frontends.onnx.reading import read_model

    if session.tracing:
        raise InvalidArgumentError("a traced function runs its Python once, so load its models before it.")
    if not isinstance(model, str | os.PathLike | bytes):
        raise InvalidArgumentError(f"a model is a path, or the bytes of a file, but {type(model).__name__} came.")
    data = model if isinstance(model, bytes) else Path(model).read_bytes()
    imported = read_model(outline_of(memoryview(data)), trainable)
    for warning in imported.warnings:
        warn(warning)
    with session.lock:
        given = next(session.batch.function_names) if name is None else commands.check_id(name, "name")

    async def request(_: object) -> OnnxFunction:
        reply: httpx.Response = await session.http.request(
            "PUT",
            f"{session.path}/functions/{given}",
            content=data,
            params={"trainable": str(bool(trainable)).lower()},
            media_type=MEDIA_TYPE,
        )
        return OnnxFunction(session, msgspec.json.decode(reply.content, type=FunctionInfo), imported, name is None)

    return session.round_trip([], None, request)
