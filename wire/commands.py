"""Every request body. Routes, batches, streams and function bodies all decode into these."""

import re
import typing
from typing import Annotated, Any, TypeAlias

from msgspec import Meta, Struct, field

from tapewire.wire.dtypes import DTypeName
from tapewire.wire.errors import InvalidArgumentError, TapewireError, shown

ID_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
is_id = re.compile(ID_PATTERN).fullmatch


def described_as(name: str) -> Meta:
    """Gives a field that msgspec does not check the OpenAPI schema of that name."""
    return Meta(extra_json_schema={"$ref": f"#/components/schemas/{name}"})


# A tensor's id, or a literal.
Operand = Annotated[Any, described_as("Operand")]
# A number, a boolean or nested lists.
Values = Annotated[Any, described_as("Values")]
Unconnected = typing.Literal["none", "zero"]


def check_id(name: str, what: str = "id") -> str:
    if not is_id(name):
        raise InvalidArgumentError(f"{shown(name)} is not a valid {what}, which must match {ID_PATTERN}.")
    return name


class Body(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Literal(Body):
    """A tensor's data: `value` (nested, or flat with `shape`), or little-endian bytes in `base64`.

    Complex data has its real parts in `value`, and its imaginary parts, laid out alike, in `imag`.
    """

    value: Values = None
    imag: Values = None
    base64: str | None = None
    dtype: DTypeName | None = None
    shape: list[int] | None = None
    order: typing.Literal["C", "F"] = "C"


class Tensor(Literal, tag_field="do", tag="tensor"):
    """Stores a literal, or the tensor named by `from`, as a tensor or a variable."""

    id: str | None = None
    source: str | None = field(default=None, name="from")
    variable: bool = False
    trainable: bool = True
    mirrored: Annotated[bool, Meta(description="The variable has one value, which every replica can read.")] = False
    reuse: Annotated[
        bool, Meta(description="If the variable exists, with this dtype and shape, only `trainable` is set.")
    ] = False
    part: Annotated[int, Meta(ge=0, description="In a binary frame, the part with the data.")] | None = None


class _Command(Body, tag_field="do"):
    pass


class Read(_Command, tag="read"):
    """Waits for a tensor and answers its value."""

    id: str


class Release(_Command, tag="release"):
    """Drops names, so that their memory can be reused."""

    ids: list[str] = field(default_factory=list)
    id: str | None = None


class Op(_Command, tag="op"):
    """Queues an op. Ids in `release` are dropped as it is queued, so it may overwrite their buffers."""

    op: str
    inputs: list[Operand] = field(default_factory=list)
    attrs: dict[str, Any] | None = None
    outputs: list[str] | None = None
    release: list[str] | None = None
    fetch: bool = False


class Tape(_Command, tag="tape"):
    """Starts a tape, which records ops on the tensors in `watch` and on trainable variables."""

    id: str | None = None
    watch: list[str] = field(default_factory=list)
    persistent: bool = False
    watch_accessed_variables: Annotated[bool, Meta(description="If false, it watches no variable unasked.")] = True


class Watch(_Command, tag="watch"):
    """Has a tape follow more tensors."""

    tape: str
    ids: list[str]


class Pause(_Command, tag="pause"):
    """Stops a tape recording."""

    tape: str


class Resume(_Command, tag="resume"):
    """Has a paused tape record again."""

    tape: str


class DropTape(_Command, tag="drop_tape"):
    """Deletes a tape and releases what it kept."""

    tape: str


class Derivative(_Command, kw_only=True):
    tape: str
    targets: list[str]
    sources: list[str]
    outputs: list[str] | None = None
    unconnected: Unconnected = "none"
    fetch: bool = False
    record: Annotated[bool, Meta(description="A persistent tape that is recording also records this work.")] = False


class Gradient(Derivative, tag="gradient"):
    """The gradient of the targets' sum for each source, weighted by `output_gradients` if given."""

    output_gradients: list[Operand] | None = None


class Jvp(Derivative, tag="jvp"):
    """Forward mode: how each target moves when the sources move along `tangents`."""

    tangents: list[Operand]


class Hvp(Derivative, tag="hvp"):
    """The Hessian of one scalar target times `tangents`, for each source."""

    tangents: list[Operand]


class Jacobian(Derivative, tag="jacobian"):
    """The Jacobian of one target for each source: the target's shape followed by the source's."""

    mode: typing.Literal["auto", "forward", "reverse"] = "auto"


class Hessian(Derivative, tag="hessian"):
    """The Hessian of one scalar target, as a block for each pair of sources, row by row."""


class Sync(_Command, tag="sync"):
    """Waits for earlier work, reports its first failure, and clears them all."""


class Cancel(_Command, tag="cancel"):
    """Ends this caller's queued and looping work as CANCELLED; with `all`, that of every scope and lane."""

    all: bool = False


class Lane(_Command, tag="lane"):
    """Gives the rest of a batch failures, `sync` and `cancel` of its own, but the same ids and tapes."""

    name: str


class Malformed(Struct):
    """Stands in a batch for a command that could not be read, so that the ones before it still run."""

    error: TapewireError


class Param(Body):
    """A function's parameter. A null in `shape` is an axis of any size."""

    name: str
    dtype: DTypeName | None = None
    shape: list[Annotated[int, Meta(ge=0)] | None] | None = None


BodyCommand: TypeAlias = (
    Op | Tensor | Release | Tape | Watch | Pause | Resume | DropTape | Gradient | Jvp | Hvp | Jacobian | Hessian
)


class Function(_Command, tag="function"):
    """Defines a function by a formula (`expr`), or by commands (`body`) and the ids it `returns`.

    `gradient` and `tangent` name functions that replace its derived rules. With `checkpoint`, a backward pass computes
    its intermediates again, and they are not kept meanwhile.
    """

    name: str
    params: list[str | Param] = field(default_factory=list)
    expr: str | None = None
    body: list[BodyCommand] | None = None
    returns: list[str] | None = None
    gradient: str | None = None
    tangent: str | None = None
    checkpoint: bool = False


class DropFunction(_Command, tag="drop_function"):
    """Deletes a function. Functions that call it, and tapes that recorded it, keep working."""

    name: str


class Point(Body, kw_only=True):
    inputs: dict[str, Operand] = field(default_factory=dict)
    wrt: list[str] = field(default_factory=list)


class Evaluation(Point, kw_only=True):
    hessian: bool = False
    sparse: Annotated[bool, Meta(description="Answers each Jacobian and Hessian block as a SparseBlock.")] = False
    direction: Annotated[dict[str, Operand], Meta(description="Adds `jvp` and `hvp` along it.")] | None = None
    output_gradient: Annotated[Operand, Meta(description="Weights the value before differentiating.")] = None
    points: (
        Annotated[list[dict[str, Operand]], Meta(description="Each adds to `inputs`; answers are stacked.")] | None
    ) = None


class Grad(Evaluation, tag_field="do", tag="grad"):
    """Evaluates a function, with its derivatives for the names in `wrt`."""

    name: str
    output: Annotated[int, Meta(ge=0, description="Which output, from 0, if there are several.")] | None = None


class FormulaGrad(Evaluation):
    """Evaluates a formula, with its derivatives for the names in `wrt`. `dtype` is for untyped inputs."""

    expr: str
    dtype: DTypeName | None = None


class FormulaGraph(Body):
    """A formula to look at. With `shapes`, one for each of its names, it is traced in float64."""

    expr: str
    shapes: dict[str, list[Annotated[int, Meta(ge=0)]]] | None = None
    values: Annotated[dict[str, Operand], Meta(description="Of the names that decide sizes or masks.")] | None = None


class Comparison(Point, kw_only=True):
    rtol: Annotated[float, Meta(ge=0)] = 1e-6
    atol: Annotated[float, Meta(ge=0)] = 1e-9


class Check(Comparison, tag_field="do", tag="check"):
    """Compares a function's derivatives with central differences in float64."""

    name: str


class FormulaCheck(Comparison):
    """Compares a formula's derivatives with central differences in float64."""

    expr: str


class Estimation(Point, kw_only=True):
    """`wrt` names the unknowns, and their `inputs` are the start."""

    lower: Annotated[dict[str, Operand], Meta(description="Bounds on unknowns, which broadcast.")] = field(
        default_factory=dict
    )
    upper: dict[str, Operand] = field(default_factory=dict)
    report: Annotated[list[str], Meta(description="Statements of the formula, answered as if they were unknowns.")] = (
        field(default_factory=list)
    )


class LeastSquares(Estimation, kw_only=True):
    max_iterations: Annotated[int, Meta(ge=1, le=10**12)] = 1000


class Fit(LeastSquares, tag_field="do", tag="fit"):
    """Makes the sum of the squares of a function's residuals least, and gives the unknowns' errors."""

    name: str


class FormulaFit(LeastSquares):
    """Makes the sum of the squares of a formula's residuals least, and gives the unknowns' errors."""

    expr: str


class Minimization(Estimation, kw_only=True):
    max_iterations: Annotated[int, Meta(ge=1, le=10**12)] = 10_000
    errors: Annotated[bool, Meta(description="Adds errors from the inverse Hessian, as for a likelihood.")] = False
    random: Annotated[list[str], Meta(description="Inputs to integrate out, by Laplace's approximation.")] = field(
        default_factory=list
    )


class Minimize(Minimization, tag_field="do", tag="minimize"):
    """Finds where a function's scalar value is least."""

    name: str


class FormulaMinimize(Minimization):
    """Finds where a formula's scalar value is least."""

    expr: str


class Sampling(Estimation, kw_only=True):
    chains: Annotated[int, Meta(ge=1, le=256)] = 4
    warmup: Annotated[int, Meta(ge=1, le=10**9, description="Of each chain: draws that tune it, and go.")] = 1000
    draws: Annotated[int, Meta(ge=1, le=10**9, description="Of each chain.")] = 1000
    target_accept: Annotated[float, Meta(gt=0, lt=1)] = 0.8
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    keep_draws: Annotated[bool, Meta(description="If false, the answer has the summary alone.")] = True


class Sample(Sampling, tag_field="do", tag="sample"):
    """Draws from the distribution whose log density is a function's value, with NUTS."""

    name: str


class FormulaSample(Sampling):
    """Draws from the distribution whose log density is a formula's value, with NUTS."""

    expr: str


Command: TypeAlias = (
    BodyCommand | Read | Sync | Cancel | Lane | Function | DropFunction | Grad | Check | Fit | Minimize | Sample
)
# These need no context, and only a route of their own can send them.
FormulaCommand: TypeAlias = FormulaGrad | FormulaCheck | FormulaFit | FormulaMinimize | FormulaSample
# What a context runs.
Runnable: TypeAlias = Command | FormulaCommand | Malformed


class Batch(Body):
    """Commands that run in order, with no other caller's between them."""

    commands: list[Command]


class NewContext(Body):
    """Creates a context: a namespace of tensors, tapes and functions with its own queue."""

    id: str | None = None
    mode: typing.Literal["async", "sync"] = "async"
    on_error: typing.Literal["isolate", "abort"] = "isolate"
    ttl_s: Annotated[float, Meta(gt=0)] | None = None
    memory_limit_bytes: Annotated[int, Meta(gt=0, le=2**63 - 1)] | None = None
    durable: Annotated[bool, Meta(description="Never expires, and is kept under `--data-dir` at each sync.")] = False
    restore: Annotated[str, Meta(description="The name of a save to start from.")] | None = None
    replicas: Annotated[int, Meta(ge=1, description="How many parts each parallel tensor has.")] | None = None


class Save(Body):
    """Keeps a context's checkpoint under a name."""

    name: str


class Publish(Body):
    """Publishes a context's function as a model."""

    context: str
    function: str


class ModelInputs(Body):
    """A literal for each of a model's inputs."""

    inputs: dict[str, Operand] = field(default_factory=dict)
