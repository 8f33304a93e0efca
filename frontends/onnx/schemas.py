"""What ONNX says of an operator in one opset, and how it is run here: by a function of ours, or by its own."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, defs, helper

from tapewire.executor.ops.notation import Operand
from tapewire.frontends.onnx.operators.table import OPERATORS
from tapewire.frontends.onnx.protos import domain_of
from tapewire.wire.errors import InvalidArgumentError, UnimplementedError, shown

# The operators here follow ONNX up to these opsets. A later revision of one may mean something else.
NEWEST = {"": 29, "ai.onnx.ml": 5}
# It has a defining function, which needs what is not supported.
_NOT_EXPANDED = {"Pack"}
# Operators that ONNX lacks but exporters write, each with one whose schema suits it. Keras's exact GELU has an Erfc.
_UNOFFICIAL = {("", "Erfc"): "Erf"}
_KINDS = {"float": "f", "double": "f", "bfloat": "f", "int": "i", "uint": "i", "bool": "b"}


class _Input(NamedTuple):
    name: str
    is_optional: bool
    # Inputs that share this have one element type.
    group: str | None
    # "f", "i" and "b" for tensors of floats, integers and bool, and "s" for a sequence.
    kinds: frozenset[str]


def _kind_named(type_name: str) -> str:
    outer, _, inner = type_name.partition("(")
    return {"seq": "s", "tensor": _KINDS.get(inner.rstrip(")0123456789"), "")}.get(outer, "")


def _kind_of(value: Any) -> str:
    return value.dtype.kind.replace("u", "i") if isinstance(value, Operand) else "s"


class Schema:
    """One revision of one operator. It has an `operator` if that is written here, and is otherwise expanded."""

    def __init__(self, schema: defs.OpSchema, name: str) -> None:
        self._schema = schema
        self.version = schema.since_version
        operator = OPERATORS.get((schema.domain, name))
        self.operator = operator if operator and operator.since <= self.version <= NEWEST[schema.domain] else None
        has_function = bool(schema.function_opset_versions or schema.context_dependent_function_opset_versions)  # type: ignore[attr-defined]
        self.is_supported = self.operator is not None or (has_function and schema.name not in _NOT_EXPANDED)
        attributes = schema.attributes
        self.attribute_types = {name: int(x.type) for name, x in attributes.items()}  # type: ignore[call-overload]
        self.required = [name for name, x in attributes.items() if x.required]
        self.defaults = {name: x.default_value for name, x in attributes.items() if x.default_value.type}
        self.input_counts = range(schema.min_input, schema.max_input + 1)
        self.output_counts = range(schema.min_output, schema.max_output + 1)
        self._has_many_outputs = any(x.option == defs.OpSchema.FormalParameterOption.Variadic for x in schema.outputs)
        allowed = {x.type_param_str: x.allowed_type_strs for x in schema.type_constraints}
        self._inputs = [
            _Input(
                x.name,
                x.option == defs.OpSchema.FormalParameterOption.Optional,
                x.type_str if x.is_homogeneous else None,
                frozenset(map(_kind_named, allowed.get(x.type_str, [x.type_str]))),
            )
            for x in schema.inputs
        ]

    def wanted_outputs(self, node: NodeProto) -> int:
        """An optional output with no name need not be computed. But one of a Split's still takes its share."""
        if self._has_many_outputs:
            return len(node.output)
        return max((position + 1 for position, name in enumerate(node.output) if name), default=0)

    def check_inputs(self, values: Sequence[Any]) -> None:
        """Floats of any width will do, since a fit widens them."""
        groups: dict[str, Operand] = {}
        for position, value in enumerate(values):
            formal = self._inputs[min(position, len(self._inputs) - 1)]
            if value is None:
                if not formal.is_optional:
                    raise InvalidArgumentError(f"its input {formal.name} is required.")
            elif (kind := _kind_of(value)) not in formal.kinds:
                given = "a sequence" if kind == "s" else value.dtype
                raise InvalidArgumentError(f"its input {formal.name} cannot be {given}.")
            elif kind != "s" and formal.group is not None:
                first = groups.setdefault(formal.group, value)
                if first.dtype != value.dtype and not first.dtype.kind == "f" == kind:
                    raise InvalidArgumentError(f"its inputs must agree, but they are {first.dtype} and {value.dtype}.")

    def expansion(
        self, node: NodeProto, attributes: Mapping[str, AttributeProto], inputs: Sequence[Any], opset: int
    ) -> FunctionProto:
        """Its defining function, which may depend on the node's attributes and its inputs' types."""
        schema: Any = self._schema
        versions = sorted(schema.context_dependent_function_opset_versions or schema.function_opset_versions)
        version = max((x for x in versions if x <= opset), default=versions[0])
        if not schema.has_context_dependent_function:
            return _function_in(schema.get_function_with_opset_version(version))
        call = NodeProto(op_type=node.op_type, input=node.input, output=node.output)
        for name, attribute in attributes.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        types = [_type_of(x).SerializeToString() for x in inputs]
        try:
            text = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
        except Exception as error:  # its C++ raises several kinds
            raise InvalidArgumentError(f"ONNX does not define it for these inputs: {shown(str(error))}") from None
        return _function_in(text)


def _function_in(text: bytes) -> FunctionProto:
    function: FunctionProto = FunctionProto.FromString(text)
    if not function.node:
        raise InvalidArgumentError("ONNX does not define it for these inputs and attributes.")
    return function


def _type_of(value: Any) -> TypeProto:
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(next(iter(value), None)))
    if value is None:
        return TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def schema_of(node: NodeProto, opsets: Mapping[str, int]) -> Schema:
    if (domain := domain_of(node)) not in opsets:
        raise InvalidArgumentError(f"the model imports no opset of the domain {shown(domain or 'ai.onnx')}.")
    return _supported(domain, node.op_type, opsets[domain])


@functools.lru_cache(1024)
def _supported(domain: str, name: str, opset: int) -> Schema:
    title = shown(f"{domain}.{name}" if domain else name)
    if not defs.has(official := _UNOFFICIAL.get((domain, name), name), domain):
        raise UnimplementedError(f"the operator {title} is not supported.")
    if not 0 < opset <= (newest := defs.onnx_opset_version()):
        raise UnimplementedError(f"opset {opset} is not supported; the installed package onnx knows 1 to {newest}.")
    if not defs.has(official, opset, domain):
        raise UnimplementedError(f"the operator {title} is not in opset {opset}.")
    if not (schema := Schema(defs.get_schema(official, opset, domain), name)).is_supported:
        within = f" in opset {opset}" * ((domain, name) in OPERATORS)
        raise UnimplementedError(f"the operator {title} is not supported{within}.")
    return schema


def coverage() -> dict[str, dict[str, Schema]]:
    """The latest revision of every operator that ONNX has, by domain and name."""
    found: dict[str, dict[str, Schema]] = {}
    for schema in sorted(defs.get_all_schemas(), key=lambda x: (x.domain, x.name)):
        found.setdefault(schema.domain, {})[schema.name] = Schema(schema, schema.name)
    return found
