"""From an ONNX file to a checked graph, and the tensors that a function of it must capture."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from tapewire.executor.ops.spec import Spec
from tapewire.frontends.onnx import protos
from tapewire.frontends.onnx.checking import check_model, may_draw
from tapewire.frontends.onnx.exporters import exporter_of
from tapewire.frontends.onnx.outline import MOST_INLINE_BYTES, Outline, Payload, reference
from tapewire.frontends.onnx.source import OnnxSource
from tapewire.frontends.onnx.weights import untie_merged, weights_of
from tapewire.wire.commands import Param
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import ResourceExhaustedError, located, shown
from tapewire.wire.limits import FIXED
from tapewire.wire.pauses import paced

_DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "external_data", "data_location")
_FIELD_TYPES = {"float_data": TensorProto.FLOAT, "double_data": TensorProto.DOUBLE}
# Left free in an id, for a number that tells it from another.
_SUFFIX_LENGTH = 8


class Weight(NamedTuple):
    """A tensor that is kept beside the graph: one that may be trained, or any that is large."""

    name: str
    spec: Spec
    is_variable: bool
    # Perhaps still in the file, and in its dtype.
    data: Array


class Imported(NamedTuple):
    """A model that has been read. In `model`, each of the `weights` is external data, located by its position."""

    model: bytes
    params: list[Param]
    outputs: list[str]
    weights: list[Weight]
    draws: bool
    # For whoever trains it.
    warnings: list[str]

    @property
    def weight_bytes(self) -> int:
        return sum(weight.spec.nbytes for weight in self.weights)

    def arrays(self) -> list[Array]:
        """Copies, which are aligned, and do not keep the file."""
        return [np.array(weight.data, weight.spec.dtype) for weight in self.weights]

    def source(self, name: str, taken: Collection[str] = ()) -> OnnxSource:
        """For a function of this name. Its weights get ids that start with that, and are not `taken`."""
        params, ids, counts = {param.name for param in self.params}, dict[str, None](), dict[str, int]()
        for weight in paced(self.weights):
            own = re.sub(r"[^A-Za-z0-9_.-]", "_", weight.name[-FIXED.max_id_length // 2 :])
            found = stem = f"{name[: FIXED.max_id_length - _SUFFIX_LENGTH - len(own) - 1]}.{own}"
            while found in taken or found in ids or found in params:
                counts[stem] = counts.get(stem, 1) + 1
                found = f"{stem}-{counts[stem]}"
            ids[found] = None
        return OnnxSource(name=name, params=[*self.params], returns=self.outputs, onnx=self.model, weights=list(ids))


def read_model(outline: Outline, trainable: bool) -> Imported:
    """It copies no large tensor."""
    model = protos.parse(outline.model)
    model.ClearField("training_info")
    check_model(model)
    params = list(map(protos.param_of, paced(protos.inputs_of(model.graph))))
    exporter = exporter_of(model)
    if trainable:
        untie_merged(model.graph, exporter)
    # A tensor's message is the same object for as long as it is held.
    learnt = {id(tensor): tensor for tensor in weights_of(model, exporter)}
    weights, masks = list[Weight](), _Masks()
    room = FIXED.max_onnx_graph_bytes - len(outline.model)
    for tensor, node in protos.tensors_of(model):
        name = tensor.name if node is None or id(tensor) in learnt else next(iter(node.output), "")
        with located(f"the tensor {shown(name)}"):
            payload = _payload_of(tensor, outline.payloads)
            data = protos.array_of(tensor) if payload is None else protos.view_of(tensor, payload.data)
        is_weight = id(tensor) in learnt and (not masks.holds(data, payload) if trainable else data.size > 1)
        is_large = payload is not None or (data.nbytes > MOST_INLINE_BYTES and _is_data(node))
        if not (is_large or is_weight):
            continue
        for field in _DATA_FIELDS:
            tensor.ClearField(field)
        if is_weight or _is_data(node):
            tensor.MergeFrom(reference(len(weights)))
            weights.append(Weight(name, protos.spec_of_tensor(tensor), trainable and is_weight, data))
        elif (room := room - data.nbytes) >= 0:
            tensor.raw_data = data.tobytes()
        else:
            raise ResourceExhaustedError(f"the model's attributes are past {FIXED.named('max_onnx_graph_bytes')}.")
    warnings = exporter.warnings([x.name for x in weights if x.is_variable]) if trainable else []
    outputs = [output.name for output in model.graph.output]
    return Imported(model.SerializeToString(), params, outputs, weights, may_draw(model), warnings)


class _Masks:
    """The tensors that hold -inf. An exporter may not say that they are no parameters, and decay would make NaN."""

    def __init__(self) -> None:
        self._found: dict[int, bool] = {}

    def holds(self, data: Array, payload: Payload | None) -> bool:
        """Any number of weights may share a payload, which is read once."""
        if payload is None or id(payload) not in self._found:
            self._found[id(payload)] = bool(data.size and data.min() == -np.inf)
        return self._found[id(payload)]


def _payload_of(tensor: TensorProto, payloads: list[Payload]) -> Payload | None:
    if not protos.is_external(tensor):
        return None
    payload = payloads[protos.position_of(tensor, len(payloads))]
    has_more = tensor.raw_data or tensor.float_data or tensor.double_data
    if has_more or _FIELD_TYPES.get(payload.field, tensor.data_type) != tensor.data_type:
        raise protos.unfilled(tensor)
    return payload


def _is_data(node: NodeProto | None) -> bool:
    """Any other node reads its tensors while it is traced, so they go back into the graph."""
    return node is None or (node.op_type == "Constant" and not protos.domain_of(node))
