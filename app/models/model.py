"""One model in memory."""

from asyncio import Future
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

import numpy as np

from tapewire.app.concurrency import Disconnect
from tapewire.app.contexts.invocation import Invocation, invoke
from tapewire.app.contexts.state import ContextState
from tapewire.app.storage.loading import load
from tapewire.app.storage.reading import Contents
from tapewire.executor.ops.parallel import ReplicasError
from tapewire.executor.ops.spec import Spec, spec
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle
from tapewire.frontends.onnx.source import OnnxSource
from tapewire.gradients.functions.definition import Definition
from tapewire.gradients.functions.static import from_tensors
from tapewire.gradients.functions.tracing import STREAM, ConcreteFunction, value_of
from tapewire.library.static import UnknownValueError
from tapewire.wire.commands import Param
from tapewire.wire.dtypes import DTYPES
from tapewire.wire.errors import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError, shown
from tapewire.wire.replies import ModelInfo, ModelInput, ModelOutput

# Unloads models, which can be read again, so that they do not keep one that is wanted from running.
MakeRoom = Callable[[], Awaitable[None]]
# An image of one pixel is too small for most networks.
_FREE_SIZES = (1, 32, 256)


class Model:
    """A function, read from its file into a context of its own, which no route can reach or change.

    The catalog and each request `hold` it, and the last to `drop` it ends the context.
    """

    def __init__(
        self,
        contents: Contents,
        size: int,
        context: ContextState,
        close: Callable[[], Future[None]],
        make_room: MakeRoom,
    ) -> None:
        """`size` is that of its file. `close` ends the context, and is the caller's to call if this raises."""
        if (count := sum(record.named for record in contents.manifest.functions)) != 1:
            raise InvalidArgumentError(
                f"a model's file holds one function, but this one has {count}; "
                "load it into a context as a checkpoint, and publish a function from there."
            )
        self.context = context
        try:
            self.function = context.function(load(contents, context).functions[0])
            self.inputs, self.outputs = _signature(self.function)
        except ReplicasError:  # the remedy that it gives is for a context
            raise InvalidArgumentError(
                "a model has no replicas, so its function may use mirrored variables, but no parallel tensor or op."
            ) from None
        self.size = size
        # Its source and its small tensors are memory too, though no buffer counts them.
        self._uncounted = max(size - context.ledger.promised, 0)
        context.ledger.require("the model", self._uncounted)
        context.ledger.promise(self._uncounted)
        self._close = close
        self._make_room = make_room
        self._users = 1

    def describe(self, name: str) -> ModelInfo:
        inputs = zip(self.function.params, self.inputs, strict=True)
        return ModelInfo(
            name,
            self.size,
            [ModelInput(param.name, x.dtype_name, x.shape, _free_axes(param) or None) for param, x in inputs],
            [ModelOutput(x.dtype_name, x.shape) for x in self.outputs],
        )

    def hold(self) -> None:
        self._users += 1

    def drop(self) -> Future[None] | None:
        """A model that has been replaced or deleted still finishes the requests that hold it."""
        self._users -= 1
        if self._users:
            return None
        self.context.ledger.promise(-self._uncounted)
        return self._close()

    async def answer(
        self,
        start: Callable[[], Invocation],
        cleanup: AsyncExitStack,
        timeout_s: float | None,
        disconnect: Disconnect | None,
    ) -> Any:
        """The reply, whose buffers stay as they are until `cleanup` closes."""
        with suppress(ResourceExhaustedError):
            return await invoke(self.context, start, cleanup, timeout_s, disconnect)
        await self._make_room()
        return await invoke(self.context, start, cleanup, timeout_s, disconnect)


def _free_axes(param: Param) -> list[int]:
    return [axis for axis, size in enumerate(param.shape or ()) if size is None]


def _signature(function: Definition) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
    """Its inputs and outputs. An ONNX model's free sizes get the first value that it can run with."""
    *fewer, most = dict.fromkeys(_declared_inputs(function, size) for size in _FREE_SIZES)
    for inputs in fewer:
        with suppress(InvalidArgumentError):
            return inputs, _checked_outputs(function, inputs)
    return most, _checked_outputs(function, most)


def _declared_inputs(function: Definition, free_size: int) -> tuple[Spec, ...]:
    """A first axis that is free is taken for a batch, of one."""
    inputs = []
    for param in function.params:
        if param.shape is None or (None in param.shape and not isinstance(function.source, OnnxSource)):
            raise InvalidArgumentError(
                f"a model's sizes are fixed, so the parameter {shown(param.name)} of the function {function.name!r} "
                'must declare its whole shape, as in {"name": "x", "shape": [3]}; a scalar\'s is [].'
            )
        shape = [(free_size if axis else 1) if size is None else size for axis, size in enumerate(param.shape)]
        inputs.append(spec(DTYPES[param.dtype or "float64"], shape))
    return tuple(inputs)


def _traced(function: Definition, inputs: tuple[Spec, ...]) -> ConcreteFunction:
    """An input may decide a shape within the function, but not an output's. Two samples are taken to show that."""

    def at(arguments: Sequence[Handle | None]) -> ConcreteFunction:
        return function.specialised(inputs, from_tensors([*arguments, *map(value_of, function.captures)]))

    try:
        return at([None] * len(inputs))
    except UnknownValueError:
        samples = ([Handle(x, CONSTANT_KEY, np.broadcast_to(x.dtype.type(n), x.shape)) for x in inputs] for n in (1, 2))
        first, second = map(at, samples)
        if first.bound.outputs != second.bound.outputs:
            raise
        return first


def _checked_outputs(function: Definition, inputs: tuple[Spec, ...]) -> tuple[Spec, ...]:
    """A model must give the same answer for the same inputs, or its derivatives would be of another function."""
    call, title = _traced(function, inputs), f"the function {function.name!r}"
    if written := call.written_variables():
        raise InvalidArgumentError(f"{title} writes the variable {written[0].name!r}, but a model never changes.")
    if STREAM in function.captures:
        raise InvalidArgumentError(
            f"{title} draws random numbers with no seed, but a model's value and derivatives must agree from call "
            "to call; give the op a 'seed', or make the draws an input."
        )
    if not call.returns:
        raise InvalidArgumentError(f"{title} returns nothing, and a model needs an output.")
    for capture in function.captures:
        if (error := value_of(capture).error) is not None:
            raise FailedPreconditionError(f"{title} uses a tensor that failed: {error.detail}")
    return tuple(call.graph.output_specs[: call.returns])
