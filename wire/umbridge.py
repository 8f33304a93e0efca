"""The bodies of UM-Bridge 1.0, whose replies may have no keys but these."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tapewire.wire.errors import NotFoundError, TapewireError, UnimplementedError

ROOT = "/umbridge"
# The C++ client drops a URL's path, so each endpoint also answers without the ROOT.
ENDPOINTS = frozenset(
    "/Info /ModelInfo /InputSizes /OutputSizes /Evaluate /Gradient /ApplyJacobian /ApplyHessian".split()  # noqa: SIM905
)

_VECTOR = {"type": "array", "items": {"type": "number"}}
Vector = Annotated[Any, Meta(extra_json_schema=_VECTOR)]
Vectors = Annotated[Any, Meta(extra_json_schema={"type": "array", "items": _VECTOR})]
Index = Annotated[Any, Meta(description="Counted from 0.", extra_json_schema={"type": "integer", "minimum": 0})]


def is_its_path(path: str) -> bool:
    return path in ENDPOINTS or path.startswith(ROOT + "/")


class UmNamed(Struct, rename="camel", kw_only=True):
    """Other fields, `config` among them, are ignored."""

    name: str


class UmEvaluate(UmNamed):
    """A flat vector for each input."""

    input: Vectors


class UmGradient(UmEvaluate):
    out_wrt: Index
    in_wrt: Index
    sens: Vector


class UmJacobian(UmEvaluate):
    out_wrt: Index
    in_wrt: Index
    vec: Vector


class UmHessian(UmEvaluate):
    out_wrt: Index
    in_wrt1: Index
    in_wrt2: Index
    sens: Vector
    vec: Vector


class UmInfo(Struct, rename="camel"):
    protocol_version: float
    models: list[str]


class UmSupport(Struct, rename="pascal"):
    evaluate: bool
    gradient: bool
    apply_jacobian: bool
    apply_hessian: bool


class UmModelInfo(Struct):
    support: UmSupport


class UmInputSizes(Struct, rename="camel"):
    input_sizes: list[int]


class UmOutputSizes(Struct, rename="camel"):
    output_sizes: list[int]


class UmOutputs(Struct):
    output: Vectors


class UmProduct(Struct):
    output: Vector


class UmFault(Struct):
    type: Literal["InvalidInput", "ModelNotFound", "UnsupportedFeature", "InvalidOutput"]
    message: str


class UmError(Struct):
    error: UmFault


def refusal(error: TapewireError) -> UmError:
    """The protocol has only four types, so the status and the message say the rest."""
    message = error.problem()["detail"]
    if isinstance(error, NotFoundError) and error.status == 400:
        return UmError(UmFault("ModelNotFound", message))
    if isinstance(error, NotFoundError | UnimplementedError):
        return UmError(UmFault("UnsupportedFeature", message))
    return UmError(UmFault("InvalidInput" if error.status < 500 else "InvalidOutput", message))
