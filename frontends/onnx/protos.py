"""Reads ONNX's messages: models, tensors, types and attributes."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from tapewire.executor.ops.spec import Spec, spec
from tapewire.frontends.onnx.outline import malformed
from tapewire.wire.commands import Param
from tapewire.wire.dtypes import DTYPES, FLOAT32, NAMES, Array, DType, checked_shape
from tapewire.wire.errors import InvalidArgumentError, UnimplementedError, located, shown
from tapewire.wire.pauses import paced

_DTYPES = {int(helper.np_dtype_to_tensor_dtype(x)): x for x in DTYPES.values() if x.kind != "c"}
_DTYPES[TensorProto.BFLOAT16] = FLOAT32


def parse(model: bytes) -> ModelProto:
    """For an outline's model, and nothing larger."""
    try:
        found: ModelProto = ModelProto.FromString(model)
    except DecodeError:
        raise malformed("protobuf cannot read it") from None
    if not found.HasField("graph"):
        raise malformed("it holds no graph")
    return found


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code
        raise UnimplementedError(f"the element type {name} is not supported.")
    return _DTYPES[code]


def spec_of_tensor(tensor: TensorProto) -> Spec:
    return spec(dtype_of(tensor.data_type), checked_shape(tensor.dims))


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL or bool(tensor.external_data)


def position_of(tensor: TensorProto, count: int) -> int:
    """Which of `count` payloads or weights an external tensor stands for."""
    location = tensor.external_data[0].value if len(tensor.external_data) == 1 else ""
    if not (location.isascii() and location.isdecimal() and len(location) < 10 and int(location) < count):
        raise InvalidArgumentError("its data is external, or in several pieces, and either is refused.")
    return int(location)


def array_of(tensor: TensorProto) -> Array:
    """The data that a tensor holds itself."""
    wanted = spec_of_tensor(tensor)
    if is_external(tensor):  # onnx might open the file that it names
        raise InvalidArgumentError("its data is external, which is refused.")
    try:
        array = numpy_helper.to_array(tensor)
    except (ValueError, OverflowError):
        raise unfilled(tensor) from None
    return array != 0 if wanted.dtype.kind == "b" else np.array(array, wanted.dtype)


def view_of(tensor: TensorProto, data: memoryview) -> Array:
    """Raw data as the file has it, which may be unaligned, or bfloat16."""
    stored, shape = helper.tensor_dtype_to_np_dtype(tensor.data_type), spec_of_tensor(tensor).shape
    if len(data) != math.prod(shape) * stored.itemsize:
        raise unfilled(tensor)
    return np.frombuffer(data, np.uint8 if stored.kind == "b" else stored).reshape(shape)


def unfilled(tensor: TensorProto) -> InvalidArgumentError:
    return InvalidArgumentError(f"its data does not fill its shape, {list(tensor.dims)}, exactly.")


def param_of(value: ValueInfoProto) -> Param:
    """A symbolic size is free."""
    with located(f"the input {shown(value.name)}"):
        if (kind := value.type.WhichOneof("value")) != "tensor_type":
            raise UnimplementedError(f"it is of {kind or 'no type'}, and only a tensor_type is supported.")
        declared = value.type.tensor_type
        sizes = [x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else None for x in declared.shape.dim]
        checked_shape([size or 0 for size in sizes])
        dtype = NAMES[dtype_of(declared.elem_type)]
    return Param(name=value.name, dtype=dtype, shape=sizes if declared.HasField("shape") else None)


def inputs_of(graph: GraphProto) -> list[ValueInfoProto]:
    """Older files list the initializers among them."""
    given = {tensor.name for tensor in paced(graph.initializer)}
    return [value for value in paced(graph.input) if value.name not in given]


def opsets_of(imports: Iterable[Any]) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in paced(imports)}


def domain_of(proto: Any) -> str:
    domain: str = proto.domain
    return "" if domain == "ai.onnx" else domain


def title_of(node: NodeProto) -> str:
    return f"{node.op_type[:64]} node {shown(node.name or next(iter(node.output), ''))}"


def plain_value(attribute: AttributeProto) -> Any:
    """Of an attribute that is a number, a string or a list of those."""
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in paced(value)]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def nodes_within(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These, and those of their branches and bodies."""
    for node in paced(nodes):
        yield node
        for graph in subgraphs_of(node):
            yield from nodes_within(graph.node)


def subgraphs_of(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def nodes_of(model: ModelProto) -> Iterator[NodeProto]:
    for owner in (model.graph, *model.functions):
        yield from nodes_within(owner.node)


def tensors_of(model: ModelProto) -> Iterator[tuple[TensorProto, NodeProto | None]]:
    """Each tensor, and the node whose attribute it is, if it is no initializer."""
    yield from ((tensor, None) for tensor in paced(model.graph.initializer))
    for node in nodes_of(model):
        yield from ((x.t, node) for x in node.attribute if x.type == AttributeProto.TENSOR and not x.ref_attr_name)
        yield from ((tensor, None) for graph in subgraphs_of(node) for tensor in paced(graph.initializer))
    for function in paced(model.functions):
        yield from ((x.t, NodeProto()) for x in function.attribute_proto if x.type == AttributeProto.TENSOR)
