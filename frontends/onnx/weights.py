"""Tells a model's weights from its other constants, which training must leave alone."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from tapewire.frontends.onnx import protos
from tapewire.frontends.onnx.checking import FunctionKey, callee_key, local_functions
from tapewire.frontends.onnx.exporters import Exporter
from tapewire.frontends.onnx.operators.table import OPERATORS
from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError
from tapewire.wire.limits import FIXED
from tapewire.wire.pauses import paced

_STATISTICS = slice(3, 5)


def weights_of(model: ModelProto, exporter: Exporter) -> Iterator[TensorProto]:
    """The float initializers that an output follows from as data, unless their exporter says otherwise.

    Then come the coefficients that a linear model has as attributes, which this makes tensors.
    """
    graph, flow = model.graph, _Flow(local_functions(model), exporter.tells_numbers_apart)
    reached = flow.reached(graph.node, (output.name for output in graph.output))
    chosen = [
        tensor
        for tensor in paced(graph.initializer)
        if tensor.name in reached and protos.dtype_of(tensor.data_type).kind == "f" and not exporter.is_constant(tensor)
    ]
    _untie_statistics(graph, {tensor.name: tensor for tensor in chosen})
    yield from chosen
    for node in paced(graph.node):
        operator = OPERATORS.get((protos.domain_of(node), node.op_type))
        for attribute in node.attribute if operator else ():
            if operator and operator.learns(attribute.name) and attribute.floats:
                name, array = f"{node.name or node.op_type}.{attribute.name}", np.array(attribute.floats, np.float32)
                tensor = numpy_helper.from_array(array, name)
                attribute.CopyFrom(AttributeProto(name=attribute.name, type=AttributeProto.TENSOR, t=tensor))
                yield attribute.t


class _Flow:
    """Follows data back from outputs. A size, a scale of Resize or a running mean is not data."""

    def __init__(self, functions: Mapping[FunctionKey, FunctionProto], with_settings: bool) -> None:
        self._functions, self._with_settings = functions, with_settings
        self._within: dict[FunctionKey, set[str]] = {}

    def reached(self, nodes: Iterable[NodeProto], outputs: Iterable[str], depth: int = 0) -> set[str]:
        if depth > FIXED.max_block_depth:
            raise InvalidArgumentError(f"functions and bodies nest deeper than {FIXED.named('max_block_depth')}.")
        names = set(outputs)
        for node in paced(reversed(list(nodes))):
            if not names.isdisjoint(node.output):
                names.update(filter(None, self._data_of(node, depth + 1)))
                for graph in protos.subgraphs_of(node):
                    names |= self.reached(graph.node, (output.name for output in graph.output), depth + 1)
        return names

    def _data_of(self, node: NodeProto, depth: int) -> Iterable[str]:
        if (function := self._functions.get(key := callee_key(node))) is not None:
            if key not in self._within:
                self._within[key] = self.reached(function.node, function.output, depth)
            return (name for name, own in zip(node.input, function.input, strict=False) if own in self._within[key])
        if (operator := OPERATORS.get(key[:2])) is None:
            return list(node.input)
        return (name for position, name in enumerate(node.input) if operator.is_data(position, self._with_settings))


def untie_merged(graph: GraphProto, exporter: Exporter) -> None:
    """Gives back their own initializers to tensors that only happened to be equal, as a new network's biases are."""
    given, room = {tensor.name: tensor for tensor in paced(graph.initializer)}, FIXED.max_onnx_graph_bytes
    for node in paced(graph.node):
        tensor = given.get(node.input[0]) if callee_key(node) == ("", "Identity", "") and node.input else None
        if tensor is None or protos.dtype_of(tensor.data_type).kind != "f" or not exporter.has_merged(node.output[0]):
            continue
        if (room := room - tensor.ByteSize()) < 0:
            raise ResourceExhaustedError(f"the model's equal weights are past {FIXED.named('max_onnx_graph_bytes')}.")
        graph.initializer.append(tensor)
        graph.initializer[-1].name, node.output[0] = node.output[0], ""


def _untie_statistics(graph: GraphProto, weights: Mapping[str, TensorProto]) -> None:
    """An exporter stores equal tensors once, and a new network's variances equal its scales. They get copies."""
    sources = {node.output[0]: node.input[0] for node in paced(graph.node) if node.op_type == "Identity" and node.input}
    taken = {name for node in protos.nodes_within(graph.node) for name in (*node.input, *node.output)}
    taken.update(x.name for x in paced([*graph.input, *graph.initializer]))
    copies: dict[str, str] = {}
    for node in paced(graph.node):
        for position in range(len(node.input))[_STATISTICS] if node.op_type == "BatchNormalization" else ():
            if (name := sources.get(node.input[position], node.input[position])) not in weights:
                continue
            if name not in copies:
                copies[name] = f"{name}.statistic"
                while copies[name] in taken:
                    copies[name] += "_"
                taken.add(copies[name])
                graph.initializer.append(weights[name])
                graph.initializer[-1].name = copies[name]
            node.input[position] = copies[name]
