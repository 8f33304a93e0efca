"""What a file's exporter has left in it about which tensors were parameters. ONNX itself does not say."""

import math
import re
from collections import Counter
from collections.abc import Collection

from onnx import ModelProto, TensorProto

from tapewire.wire.errors import shown
from tapewire.wire.pauses import paced

# What torch.export writes of a model's parameters, and what its optimiser writes of a tensor that it has computed.
_SIGNATURE, _FOLDED_FROM = "pkg.torch.export.ExportedProgram.graph_signature", "pkg.onnxscript.optimizer.folded_from"
_ROLE = re.compile(r"\b(PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'")
# PyTorch's older exporter names a module's tensors by their paths, and what it computes like `onnx::Conv_7` or `12`.
_PATH = re.compile(r"[^\W\d][\w.]*")
# A simplifier makes initializers of its Constant nodes, which keep these names.
_CONSTANT_NODE = re.compile(r"\bConstant(_\d{1,9})?_output_0$")


def _is_lone(tensor: TensorProto) -> bool:
    return math.prod(tensor.dims[:64]) == 1


class Exporter:
    """One that says nothing. Then every float initializer that is used as data is a weight."""

    # Whether it never lets a number in the network's code pass for a weight.
    tells_numbers_apart = False

    def is_constant(self, tensor: TensorProto) -> bool:
        """Whether an initializer was no parameter, but an epsilon, say, or a mask."""
        return bool(_CONSTANT_NODE.search(tensor.name))

    def has_merged(self, name: str) -> bool:
        """Whether an Identity of an initializer, with this result, was a tensor of its own with equal values."""
        return False

    def warnings(self, weights: Collection[str]) -> list[str]:
        """Where training these initializers is not training the network that was exported."""
        return []


class _Tf2onnx(Exporter):
    def is_constant(self, tensor: TensorProto) -> bool:
        return not tensor.dims


class _Skl2onnx(Exporter):
    def is_constant(self, tensor: TensorProto) -> bool:
        return _is_lone(tensor) and not tensor.name.startswith(("coef", "intercept"))


class _TorchScript(Exporter):
    """PyTorch's older exporter. It does not tell buffers from parameters."""

    tells_numbers_apart = True

    def is_constant(self, tensor: TensorProto) -> bool:
        return super().is_constant(tensor) or not (tensor.dims or _PATH.fullmatch(tensor.name))

    def has_merged(self, name: str) -> bool:
        """A parameter that modules share has one path. But each use of it may be transposed, under a made-up name."""
        return bool(_PATH.fullmatch(name))


class _TorchExport(Exporter):
    """PyTorch's default exporter."""

    tells_numbers_apart = True

    def __init__(self, model: ModelProto, signature: str) -> None:
        self._roles = {found[2]: found[1] for found in paced(_ROLE.finditer(signature))}
        self._origins = {
            value.name: entry.value.split("'")[1::2]
            for value in paced(model.graph.value_info)
            for entry in value.metadata_props
            if entry.key == _FOLDED_FROM
        }

    def _parameters_in(self, name: str) -> set[str]:
        return {x for x in (name, *self._origins.get(name, ())) if self._roles.get(x) == "PARAMETER"}

    def is_constant(self, tensor: TensorProto) -> bool:
        name = tensor.name
        return not self._parameters_in(name) and (name in self._roles or name in self._origins or _is_lone(tensor))

    def warnings(self, weights: Collection[str]) -> list[str]:
        copies = Counter(parameter for name in paced(weights) for parameter in self._parameters_in(name))
        lost = [name for name, role in self._roles.items() if role == "PARAMETER" and not copies[name]]
        faults = {
            "have no variables of their own, as the exporter has merged, folded or dropped them": lost,
            "are each in several variables, which will move apart": [name for name, n in copies.items() if n > 1],
        }
        remedy = "To train the network as PyTorch would, export it with optimize=False."
        return [f"The parameters {shown(names)} {fault}. {remedy}" for fault, names in faults.items() if names]


def exporter_of(model: ModelProto) -> Exporter:
    if signature := next((entry.value for entry in model.graph.metadata_props if entry.key == _SIGNATURE), ""):
        return _TorchExport(model, signature)
    return {"pytorch": _TorchScript, "tf2onnx": _Tf2onnx, "skl2onnx": _Skl2onnx}.get(model.producer_name, Exporter)()
