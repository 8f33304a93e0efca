"""Refuses what can be known to be wrong or unsupported in a model without any shapes."""

import graphlib
from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from tapewire.frontends.onnx import protos
from tapewire.frontends.onnx.operators.random import ALWAYS_DRAWING
from tapewire.frontends.onnx.operators.table import Operator
from tapewire.frontends.onnx.schemas import Schema, schema_of
from tapewire.wire.errors import InvalidArgumentError, TapewireError, UnimplementedError, located, shown
from tapewire.wire.pauses import paced, pause

FunctionKey: TypeAlias = tuple[str, str, str]

_READ_TYPES = {getattr(AttributeProto, x) for x in "FLOAT INT STRING TENSOR GRAPH FLOATS INTS STRINGS".split()}  # noqa: SIM905
_NAMED_AT_ONCE = 10


def local_functions(model: ModelProto) -> dict[FunctionKey, FunctionProto]:
    return {(protos.domain_of(x), x.name, x.overload): x for x in paced(model.functions)}


def callee_key(node: NodeProto) -> FunctionKey:
    return protos.domain_of(node), node.op_type, node.overload


def check_model(model: ModelProto) -> None:
    """All that is unsupported is named at once, so that nobody mends one operator only to meet the next."""
    checker, opsets = _Checker(local_functions(model)), protos.opsets_of(model.opset_import)
    checker.graph(model.graph, ChainMap(), opsets)
    for node in protos.nodes_within(model.graph.node):
        if any(attribute.ref_attr_name for attribute in node.attribute):
            raise InvalidArgumentError(f"{protos.title_of(node)} refers to a function's attribute, but is in none.")
    for function in checker.called(model.graph):
        with located(f"the model's function {shown(function.name)}"):
            if any(x.ref_attr_name or x.type == AttributeProto.GRAPH for x in paced(function.attribute_proto)):
                raise UnimplementedError("a graph or a reference as an attribute's default is not supported.")
            known = ChainMap(dict.fromkeys(function.input))
            checker.nodes(function.node, known, opsets | protos.opsets_of(function.opset_import))
            _require_known(function.output, known)
    if checker.unsupported:
        raise UnimplementedError(" ".join(list(checker.unsupported)[:_NAMED_AT_ONCE]))
    if not model.graph.output:
        raise InvalidArgumentError("the model's graph has no outputs.")
    for output in paced(model.graph.output):
        with located(f"the output {shown(output.name)}"):
            if output.type.HasField("optional_type") or output.type.sequence_type.elem_type.HasField("tensor_type"):
                raise UnimplementedError("it is a sequence or optional, and a function gives only tensors.")
            if output.type.tensor_type.elem_type:
                protos.dtype_of(output.type.tensor_type.elem_type)


def may_draw(model: ModelProto) -> bool:
    """Whether it has a random operator, or a Dropout whose training_mode is a constant that is true."""
    flags = {
        tensor.name if node is None else next(iter(node.output), ""): tensor
        for tensor, node in protos.tensors_of(model)
        if tensor.data_type == TensorProto.BOOL and not protos.is_external(tensor)
    }
    true = {name for name, tensor in paced(flags.items()) if protos.array_of(tensor).any()}
    return any(
        node.op_type in ALWAYS_DRAWING or (node.op_type == "Dropout" and not true.isdisjoint(node.input[2:]))
        for node in protos.nodes_of(model)
    )


def _require_distinct(names: Iterable[str], what: str) -> None:
    if repeated := [name for name, count in Counter(paced(names)).items() if count > 1]:
        raise InvalidArgumentError(f"two {what} are named {shown(repeated[0])}.")


def _require_known(names: Iterable[str], known: Mapping[str, None]) -> None:
    for name in paced(names):
        if name not in known:
            raise InvalidArgumentError(f"{shown(name)} is read, but no input, initializer or earlier node gives it.")


class _Checker:
    def __init__(self, functions: Mapping[FunctionKey, FunctionProto]) -> None:
        self._functions = functions
        # Sentences, each once.
        self.unsupported: dict[str, None] = {}

    def called(self, graph: GraphProto) -> list[FunctionProto]:
        """The model's own functions that the graph reaches."""
        calls: dict[FunctionKey, set[FunctionKey]] = {}
        waiting = self._callees(graph.node)
        while waiting:
            pause()
            if (key := waiting.pop()) not in calls:
                calls[key] = self._callees(self._functions[key].node)
                waiting |= calls[key]
        try:
            return [self._functions[key] for key in graphlib.TopologicalSorter(calls).static_order()]
        except graphlib.CycleError as cycle:
            raise InvalidArgumentError(f"the model's function {shown(cycle.args[1][0][1])} calls itself.") from None

    def _callees(self, nodes: Iterable[NodeProto]) -> set[FunctionKey]:
        return {key for node in protos.nodes_within(nodes) if (key := callee_key(node)) in self._functions}

    def graph(self, graph: GraphProto, outer: ChainMap[str, None], opsets: Mapping[str, int]) -> None:
        if graph.sparse_initializer:
            raise UnimplementedError("sparse initializers are not supported.")
        _require_distinct((x.name for x in graph.initializer), "initializers")
        known = outer.new_child(dict.fromkeys(x.name for x in paced([*graph.input, *graph.initializer])))
        self.nodes(graph.node, known, opsets)
        _require_known((output.name for output in graph.output), known)

    def nodes(self, nodes: Iterable[NodeProto], known: ChainMap[str, None], opsets: Mapping[str, int]) -> None:
        for node in nodes:
            pause()
            try:
                _require_known(filter(None, node.input), known)
                _require_distinct((x.name for x in node.attribute), "attributes")
                for graph in protos.subgraphs_of(node):
                    self.graph(graph, known, opsets)
                self._node(node, opsets)
                for name in filter(None, paced(node.output)):
                    if name in known.maps[0]:
                        raise InvalidArgumentError(f"it gives {shown(name)}, which already has a value.")
                    known[name] = None
            except TapewireError as error:
                raise error.within(protos.title_of(node)) from None

    def _node(self, node: NodeProto, opsets: Mapping[str, int]) -> None:
        try:
            if (function := self._functions.get(callee_key(node))) is None:
                check_node(node, {x.name: x for x in paced(node.attribute)}, schema_of(node, opsets))
            elif protos.subgraphs_of(node):
                raise UnimplementedError(f"a graph as an attribute of {shown(function.name)} is not supported.")
            elif len(node.input) > len(function.input) or len(node.output) > len(function.output):
                raise InvalidArgumentError("it has more inputs or outputs than the function that it calls.")
        except UnimplementedError as error:
            self.unsupported[error.detail] = None


def check_node(node: NodeProto, attributes: Mapping[str, AttributeProto], schema: Schema) -> None:
    """An attribute that refers to one of a function's has no value yet. It is checked again once it has."""
    for what, names, counts in ("in", node.input, schema.input_counts), ("out", node.output, schema.output_counts):
        if len(names) not in counts:
            raise InvalidArgumentError(f"it has {len(names)} {what}put(s), and its operator cannot.")
    for name in schema.required:
        if name not in attributes:
            raise InvalidArgumentError(f"its attribute {name!r} is required.")
    for name, attribute in attributes.items():
        if name not in schema.attribute_types:
            raise InvalidArgumentError(f"its operator has no attribute {shown(name)} in the model's opset.")
        operator = schema.operator
        # Coefficients that are to be trained have been made tensors.
        is_weight = operator is not None and operator.learns(name) and attribute.type == AttributeProto.TENSOR
        if attribute.type != schema.attribute_types[name] and not is_weight:
            kind = AttributeProto.AttributeType.Name(schema.attribute_types[name])
            raise InvalidArgumentError(f"its attribute {name!r} must be of type {kind}.")
        if attribute.type not in _READ_TYPES or (operator is not None and name not in operator.attributes):
            raise UnimplementedError(f"the attribute {name!r} of {node.op_type} is not supported.")
        if operator is not None and not attribute.ref_attr_name:
            _check_value(node.op_type, operator, name, attribute)


def _check_value(op_type: str, operator: Operator, name: str, attribute: AttributeProto) -> None:
    if operator.is_element_type(name) and attribute.i:
        with located(op_type):
            protos.dtype_of(attribute.i)
    if choices := operator.choices(name):
        given = protos.plain_value(attribute)
        for value in paced(given if isinstance(given, list) else [given]):
            if value not in choices:
                raise UnimplementedError(
                    f"{op_type} with {name}={shown(value)} is not supported; it may be {', '.join(map(str, choices))}."
                )
