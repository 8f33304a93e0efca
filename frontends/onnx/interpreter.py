"""Walks a model's graph for one signature, and issues its ops to a host.

A value is a tensor, a list of tensors for a sequence, or None for an input that is left out.
"""

import functools
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from tapewire.executor.ops.notation import Operand, require_even
from tapewire.frontends.formula.lowering.host import Host
from tapewire.frontends.onnx import protos
from tapewire.frontends.onnx.checking import callee_key, check_node, local_functions
from tapewire.frontends.onnx.operators.node import Node, Subgraph
from tapewire.frontends.onnx.operators.table import Operator
from tapewire.frontends.onnx.schemas import schema_of
from tapewire.library.operands import as_dtype
from tapewire.wire.dtypes import FLOAT64, Array, DType
from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError, TapewireError, UnimplementedError, shown
from tapewire.wire.limits import FIXED
from tapewire.wire.pauses import paced, pause

# What Python and NumPy raise where an operator meets ranks or lengths that ONNX does not allow.
_MISFITS = (ValueError, TypeError, IndexError, ArithmeticError)


class _Scope(NamedTuple):
    """What the nodes of one graph or function can see."""

    values: ChainMap[str, Any]
    opsets: Mapping[str, int]
    # Those of the function that it is in.
    attributes: Mapping[str, AttributeProto]
    depth: int = 0

    def inner(self, **changes: Any) -> "_Scope":
        if self.depth >= FIXED.max_block_depth:
            raise InvalidArgumentError(f"functions and bodies nest deeper than {FIXED.named('max_block_depth')}.")
        return self._replace(**changes, depth=self.depth + 1)


def _steps_of(node: NodeProto, inputs: Sequence[Any]) -> int:
    """One, unless it has many inputs or outputs, long sequences, or long attributes."""
    values = len(inputs) + len(node.output) + sum(len(x) for x in inputs if isinstance(x, list))
    numbers = sum(len(x.ints) + len(x.floats) + len(x.strings) + len(x.t.raw_data) for x in node.attribute)
    return 1 + (values + len(node.attribute)) // 16 + numbers // 1024


class Interpreter:
    """One trace of a model that has been checked. If it is `wide`, all its floats are float64, as a fit needs.

    `draw` gives the next key of the random stream. `folded` gives a tensor's value if the host has that at hand, with
    no question to the function's caller.
    """

    def __init__(
        self,
        model: ModelProto,
        host: Host,
        weights: Sequence[Operand],
        draw: Callable[[], Operand],
        wide: bool = False,
        folded: Callable[[Any], Array | None] = lambda _: None,
    ) -> None:
        self._model, self._host, self._weights, self._wide = model, host, weights, wide
        self._draw, self._folded = draw, folded
        self._functions = local_functions(model)
        self._steps = 0
        # The node whose ops are being issued.
        self.node = NodeProto()

    def run(self, arguments: Sequence[Operand]) -> list[Any]:
        for argument in arguments:
            require_even(argument, "the shape that the model is traced for")
        graph, scope = self._model.graph, _Scope(ChainMap(), protos.opsets_of(self._model.opset_import), {})
        results = self._graph(graph, scope, list(map(self._widened, arguments)))
        for position, output in enumerate(paced(graph.output)):
            if not isinstance(result := results[position], Operand):
                raise UnimplementedError(f"the output {shown(output.name)} is no tensor, as a function's must be.")
            code = output.type.tensor_type.elem_type
            if code and (declared := self._dtype(code)).kind == "f" == result.dtype.kind:
                results[position] = as_dtype(result, declared)
        return results

    def _dtype(self, code: int) -> DType:
        dtype = protos.dtype_of(code)
        return FLOAT64 if self._wide and dtype.kind == "f" else dtype

    def _widened(self, x: Operand) -> Any:
        return as_dtype(x, FLOAT64) if self._wide and x.dtype.kind == "f" else x

    def _tensor(self, tensor: TensorProto) -> Any:
        if protos.is_external(tensor):
            return self._widened(self._weights[protos.position_of(tensor, len(self._weights))])
        return self._widened(self._host.constant(protos.array_of(tensor)))

    def _graph(self, graph: GraphProto, outer: _Scope, arguments: Sequence[Any]) -> list[Any]:
        names = [value.name for value in protos.inputs_of(graph)]
        if len(names) != len(arguments):
            raise InvalidArgumentError(
                f"the graph {shown(graph.name)} takes {len(names)} inputs, not {len(arguments)}."
            )
        self._spend(1 + len(names) + len(graph.initializer) + len(graph.output))
        values = {tensor.name: self._tensor(tensor) for tensor in paced(graph.initializer)}
        scope = outer.inner(values=outer.values.new_child(values | dict(zip(names, arguments, strict=True))))
        self._nodes(graph.node, scope)
        return [scope.values[output.name] for output in paced(graph.output)]

    def _function(
        self, function: FunctionProto, outer: _Scope, arguments: Sequence[Any], given: Mapping[str, AttributeProto]
    ) -> list[Any]:
        self._spend(len(function.input) + len(function.output) + len(function.attribute_proto))
        scope = outer.inner(
            values=ChainMap(dict.fromkeys(function.input) | dict(zip(function.input, arguments, strict=False))),
            opsets={**outer.opsets, **protos.opsets_of(function.opset_import)},
            attributes={x.name: x for x in function.attribute_proto} | dict(given),
        )
        self._nodes(function.node, scope)
        return [scope.values.get(name) for name in function.output]

    def _spend(self, steps: int) -> None:
        pause()
        self._steps += steps
        if self._steps > FIXED.max_onnx_steps:
            raise ResourceExhaustedError(f"the model, once expanded, is past {FIXED.named('max_onnx_steps')}.")

    def _nodes(self, nodes: Iterable[NodeProto], scope: _Scope) -> None:
        for node in nodes:
            inputs = [scope.values.get(name) if name else None for name in node.input]
            self._spend(_steps_of(node, inputs))
            outer, self.node = self.node, node
            try:
                results = self._node(node, inputs, scope)
                for position, name in enumerate(node.output):
                    if name and position >= len(results):
                        raise InvalidArgumentError(f"it gives {len(results)} output(s), and so not {shown(name)}.")
                scope.values.update(zip(node.output, results, strict=False))
            except TapewireError as error:
                raise error.within(protos.title_of(node)) from None
            finally:
                self.node = outer

    def _node(self, node: NodeProto, inputs: list[Any], scope: _Scope) -> Sequence[Any]:
        found = ((x.name, scope.attributes.get(x.ref_attr_name) if x.ref_attr_name else x) for x in node.attribute)
        attributes = {name: attribute for name, attribute in found if attribute is not None}
        if (function := self._functions.get(callee_key(node))) is not None:
            return self._function(function, scope, inputs, attributes)
        schema = schema_of(node, scope.opsets)
        check_node(node, attributes, schema)
        schema.check_inputs(inputs)
        if schema.operator is None:
            function = schema.expansion(node, attributes, inputs, scope.opsets[protos.domain_of(node)])
            return self._function(function, scope, inputs, schema.defaults | attributes)
        values = {
            name: self._attribute(schema.operator, name, attribute, scope)
            for name, attribute in (schema.defaults | attributes).items()
            if name in schema.operator.attributes
        }
        use = Node(self._host, schema.version, schema.wanted_outputs(node), self._dtype, self._folded, self._draw)
        try:
            return schema.operator.apply(use, inputs, values)
        except _MISFITS as error:
            specs = [x._spec if isinstance(x, Operand) else x for x in inputs]
            raise InvalidArgumentError(f"its attributes and its inputs, {shown(specs)}, do not fit: {error}.") from None

    def _attribute(self, operator: Operator, name: str, attribute: AttributeProto, scope: _Scope) -> Any:
        if attribute.type == AttributeProto.GRAPH:
            return Subgraph(functools.partial(self._graph, attribute.g, scope), len(attribute.g.output))
        if attribute.type == AttributeProto.TENSOR:
            return self._tensor(attribute.t) if operator.takes_tensor(name) else protos.array_of(attribute.t)
        return protos.plain_value(attribute)
