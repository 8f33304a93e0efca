"""Tells a model's weights from its other constants, which training must leave alone."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from tapewire.frontends.onnx import protos
from tapewire.frontends.onnx.checking import FunctionKey, callee_key, local_functions
from tapewire.frontends.onnx.operators.table import OPERATORS
from tapewire.wire.errors import InvalidArgumentError
from tapewire.wire.limits import FIXED
from tapewire.wire.pauses import paced

# What torch.export writes of a model's parameters, and what its optimiser writes of a tensor that it has computed.
_SIGNATURE, _FOLDED_FROM = "pkg.torch.export.ExportedProgram.graph_signature", "pkg.onnxscript.optimizer.folded_from"
_STATISTICS = slice(3, 5)


def weights_of(model: ModelProto) -> Iterator[TensorProto]:
    """The float initializers that an output follows from as data, unless their exporter says otherwise.

    Then come the coefficients that a linear model has as attributes, which this makes tensors.
    """
    graph, is_constant = model.graph, _exporters_constants(model)
    reached = _Flow(local_functions(model)).reached(graph.node, (output.name for output in graph.output))
    chosen = [
        tensor
        for tensor in paced(graph.initializer)
        if tensor.name in reached and protos.dtype_of(tensor.data_type).kind == "f" and tensor.name not in is_constant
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

    def __init__(self, functions: Mapping[FunctionKey, FunctionProto]) -> None:
        self._functions = functions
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
        operator = OPERATORS.get(key[:2])
        return (name for position, name in enumerate(node.input) if operator is None or operator.is_data(position))


def _exporters_constants(model: ModelProto) -> set[str]:
    """Two exporters make initializers of the numbers in a network's code, such as an epsilon or a mask."""
    graph = model.graph
    if model.producer_name == "tf2onnx":
        return {tensor.name for tensor in paced(graph.initializer) if not tensor.dims}
    signature = {entry.key: entry.value for entry in graph.metadata_props}.get(_SIGNATURE, "")
    roles = {name: role for role, name in re.findall(r"\b(PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*?)'", signature)}
    origins = {
        value.name: re.findall(r"'(.*?)'", entry.value)
        for value in paced(graph.value_info)
        for entry in value.metadata_props
        if entry.key == _FOLDED_FROM
    }

    def is_constant(tensor: TensorProto) -> bool:
        if "PARAMETER" in map(roles.get, [tensor.name, *origins.get(tensor.name, ())]):
            return False
        return tensor.name in roles or tensor.name in origins or math.prod(tensor.dims) == 1

    return {tensor.name for tensor in paced(graph.initializer) if signature and is_constant(tensor)}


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
