"""An ONNX model as a function of the service."""

import functools
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from tapewire.executor.overhead import Footprint
from tapewire.executor.runtime.dispatcher import Term
from tapewire.executor.runtime.handles import Handle, ResourceVariable
from tapewire.frontends.onnx import protos
from tapewire.frontends.onnx.checking import check_model, may_draw
from tapewire.frontends.onnx.interpreter import Interpreter
from tapewire.frontends.onnx.outline import parsed_bytes
from tapewire.frontends.onnx.source import OnnxSource
from tapewire.frontends.onnx.tracing import OnnxHost, folded
from tapewire.gradients.functions.definition import Definition, Finder
from tapewire.gradients.functions.tracing import Trace, value_of
from tapewire.wire.dtypes import FLOAT64
from tapewire.wire.errors import InvalidArgumentError, TapewireError, located, shown
from tapewire.wire.pauses import paced, pause
from tapewire.wire.replies import ModelVariable


class OnnxDefinition(Definition):
    """It captures the model's weights, and holds the rest of it as protobuf's messages."""

    source: OnnxSource

    def _bind(self, find: Finder, known: Mapping[str, Definition]) -> bool:
        self._footprint = Footprint()
        self._footprint.grow(parsed_bytes(self.source.onnx), "the model's graph")
        self._model = protos.parse(self.source.onnx)
        pause()
        check_model(self._model)
        self._declared = list(map(protos.param_of, paced(protos.inputs_of(self._model.graph))))
        if [param.name for param in self._declared] != self.param_names:
            raise InvalidArgumentError("its params are not the inputs of its graph.")
        self.named = {name: find(name) for name in paced(self.source.weights)}
        # What the file calls each weight.
        self._titles: dict[str, str] = {}
        for tensor, _ in protos.tensors_of(self._model):
            with located(f"the tensor {shown(tensor.name)}"):
                if protos.is_external(tensor):
                    name = self.source.weights[protos.position_of(tensor, len(self.source.weights))]
                    self._titles[name] = tensor.name
                    if self.named[name].spec is not (wanted := protos.spec_of_tensor(tensor)):
                        raise InvalidArgumentError(f"it is {wanted}, but {shown(name)} is {self.named[name].spec}.")
        return may_draw(self._model)

    @functools.cached_property
    def nbytes(self) -> int:
        """Its graph, and the small weights, which no buffer counts."""
        return len(self.source.onnx) + sum(x.spec.nbytes for x in self.named.values() if not x.spec.large)

    def variables(self) -> list[ModelVariable]:
        return [
            ModelVariable(name, x.spec.dtype_name, x.spec.shape, self._titles.get(name, ""))
            for name, x in paced(self.named.items())
            if isinstance(x, ResourceVariable) and x.trainable
        ]

    def _trace(self, trace: Trace, given: Mapping[str, Handle]) -> tuple[list[Handle], Any]:
        def locate() -> Callable[[TapewireError], TapewireError]:
            return functools.partial(TapewireError.within, place=protos.title_of(interpreter.node))

        # Only a fit or a check gives float64 where the model declares less.
        pairs = zip(self._declared, given.values(), strict=True)
        wide = any(x.spec.dtype == FLOAT64 and param.dtype != "float64" for param, x in pairs)
        with closing(OnnxHost(trace, locate)) as host:
            captured = (value_of(trace.local(self.named[name])) for name in paced(self.source.weights))
            weights = [Term(host.dispatcher, x) for x in captured]
            interpreter = Interpreter(self._model, host, weights, host.draw, wide, folded)
            results = interpreter.run([Term(host.dispatcher, x) for x in given.values()])
        return [trace.dispatcher.op("Identity", x.handle) for x in results], None
