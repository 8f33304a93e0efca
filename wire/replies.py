"""Every reply body. Arrays stay arrays here; `json/encoding.py` decides how they are written."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

from tapewire.wire.commands import Param, Values, described_as
from tapewire.wire.dtypes import Array, DTypeName, Shape

Numbers = Annotated[Any, described_as("Numbers")]
Derivative = Annotated[Any, described_as("Derivative")]
Result = Annotated[Any, described_as("Result")]
Shards = Annotated[
    list[Shape] | None, Meta(description="Only of a parallel tensor: each replica's shape. `shape` is the first.")
]


class Reply(Struct, omit_defaults=True):
    pass


class Done(Reply):
    """The command was accepted."""


class _Described(Reply):
    id: str
    dtype: DTypeName
    shape: Shape


class TensorInfo(_Described):
    """A tensor, with its data if it was read or fetched. Only a complex one has `imag`."""

    value: Values | UnsetType = UNSET
    imag: Values | UnsetType = UNSET
    base64: str | UnsetType = UNSET
    shards: Shards = None


class ListedTensor(_Described):
    variable: bool
    trainable: bool
    mirrored: bool = False
    shards: Shards = None


class TensorList(Reply):
    tensors: list[ListedTensor]


class Fetched:
    """Stands in a reply for a TensorInfo with data, which arrives once the tensor is computed."""

    __slots__ = ("array", "info")
    array: Array

    def __init__(self, info: TensorInfo) -> None:
        self.info = info


class SkippedLine(Reply):
    """`text` is the start of the line."""

    line: int
    reason: Literal["blank", "header", "units", "text"]
    text: str


class SkippedColumn(Reply):
    column: int
    reason: Literal["blank", "row_names", "text"]
    name: str


class CsvReport(Reply):
    """How a CSV was read. Lines and columns count from 1, and `skipped` holds the first 20 skipped lines.

    `dropped_lines` holds the first 1000 lines that `?missing=drop` left out.
    """

    encoding: str
    separator: str
    decimal: str
    header: list[str] | None
    skipped: list[SkippedLine]
    skipped_count: int
    skipped_columns: list[SkippedColumn]
    dropped_lines: list[int] = field(default_factory=list)
    dropped_count: int = 0


class Uploaded(_Described):
    """A tensor that came as a file."""

    csv: CsvReport | None = None


class Column(_Described):
    """A column that was stored. A formula calls it `name`. For one of text, `levels[code]` is what a code means."""

    name: str
    heading: str | None = None
    unit: str | None = None
    levels: list[str] | None = None


class Columns(Reply):
    """A vector for each column that was read, in the order of `csv.header`."""

    tensors: list[Column]
    csv: CsvReport


class Outputs(Reply):
    outputs: list[TensorInfo]


class Created(Reply):
    id: str


class NullReason(Reply):
    """Why a derivative is null."""

    reason: Literal["not_watched", "integer", "cut", "unrelated"]
    detail: str
    op: str | None = None


class Gradients(Reply):
    """One entry for each derivative. If any is null, `reasons` says why at the same position."""

    gradients: list[TensorInfo | None]
    reasons: list[NullReason | None] | None = None


class SparseBlock(Reply):
    """A matrix between two flattened tensors: its entries by row and then column, counted from 0. The rest is 0."""

    shape: list[int]
    rows: Numbers
    cols: Numbers
    values: Numbers


class Evaluated(Reply):
    """`gradients[name]` has the value's shape followed by the input's. With `sparse`, each block is a SparseBlock."""

    value: Numbers
    gradients: dict[str, Derivative]
    hessian: dict[str, dict[str, Derivative]] | None = None
    jvp: Numbers = None
    hvp: dict[str, Numbers] | None = None
    # Where a NaN or an infinity arose, and what the formula probably meant otherwise.
    warnings: list[str] | None = None


class Estimated(Reply):
    """`covariance[a][b]` has a's shape followed by b's. An error with no meaning is NaN, and a warning says why."""

    solution: dict[str, Numbers]
    value: Numbers
    converged: bool
    message: str
    iterations: int
    warnings: list[str]
    std_errors: dict[str, Numbers] | None = None
    covariance: dict[str, dict[str, Numbers]] | None = None
    dof: (
        Annotated[int, Meta(description="Only of a fit: the residuals, less the unknowns that they determine.")] | None
    ) = None


class Summary(Reply):
    """Of one unknown's draws. Each field has the unknown's shape."""

    mean: Numbers
    sd: Numbers
    q5: Numbers
    q50: Numbers
    q95: Numbers
    ess_bulk: Numbers
    r_hat: Numbers


class Sampled(Reply):
    """`draws[name]` is by chain and draw, followed by the unknown's shape. `seed` gives the same draws again."""

    summary: dict[str, Summary]
    divergences: int
    warnings: list[str]
    seed: int
    draws: dict[str, Numbers] | None = None


class Progress(Reply):
    """How far a fit or a sampler has come. `total` is absent where it is not known."""

    stage: str
    done: int
    total: int | None = None
    value: float | None = None


class WorstElement(Reply):
    """The derivative that is furthest from its central difference, relative to the tolerance."""

    input: str
    index: list[int]
    output_index: list[int]
    analytic: Numbers
    numeric: Numbers
    error: Numbers
    tolerance: Numbers


class Checked(Reply):
    ok: bool
    detail: str
    worst: WorstElement | None


class Results(Reply):
    results: list[Result]


class Stats(Reply):
    """Byte and buffer figures count buffers of 64 KiB or more; `ops` counts kernels run."""

    tensors: int
    bytes_live: int
    bytes_peak: int
    ops: int
    pending: int
    forwarded: int
    pool_hits: int
    allocations: int


class ContextInfo(Reply, omit_defaults=False):
    """`epoch` is 0 in a new context, 1 in one restored from a save, and higher after each restart."""

    id: str
    mode: Literal["async", "sync"]
    on_error: Literal["isolate", "abort"]
    ttl_s: float | None
    memory_limit_bytes: int
    stats: Stats
    durable: bool = False
    epoch: int = 0
    replicas: int | None = None


class Device(Reply, omit_defaults=False):
    """Where a replica's heavy work runs. `worker` is its address on a cluster, and null in one process.

    The counts are of the pieces of work that ran away from the context's own worker, and the tensors sent for them.
    """

    name: str
    replica: int
    worker: str | None = None
    remote_runs: int = 0
    bytes_moved: int = 0


class DeviceList(Reply):
    devices: list[Device]


class ContextSummary(Reply, omit_defaults=False):
    """The figures are those of `Stats`. With a `problem`, it is a stored context that cannot be used."""

    id: str
    durable: bool
    epoch: int = 0
    bytes_live: int = 0
    ops: int = 0
    pending: int = 0
    forwarded: int = 0
    problem: dict[str, Any] | UnsetType = UNSET


class ContextList(Reply):
    contexts: list[ContextSummary]


class Loaded(Reply):
    """What a checkpoint held. `renamed` gives the ids of those tensors whose own names are not ids."""

    tensors: list[TensorInfo]
    functions: list[str]
    renamed: dict[str, str]
    unreached: Annotated[list[str], Meta(description="The context's variables for which it held nothing.")] = field(
        default_factory=list
    )


class SaveInfo(Reply):
    """`saved_at` is in RFC 3339, or null where the file system keeps no times."""

    name: str
    bytes: int
    saved_at: str | None


class SaveList(Reply):
    saves: list[SaveInfo]


class ListedModel(Reply):
    """`bytes` is the size of its file."""

    name: str
    bytes: int


class ModelList(Reply):
    models: list[ListedModel]


class ModelInput(Reply):
    """Along its `free_axes`, `evaluate` and `grad` take any size. UM-Bridge takes only that in `shape`."""

    name: str
    dtype: DTypeName
    shape: Shape
    free_axes: list[int] | None = None


class ModelOutput(Reply):
    dtype: DTypeName
    shape: Shape


class ModelInfo(ListedModel):
    inputs: list[ModelInput]
    outputs: list[ModelOutput]


class ModelOutputs(Reply):
    outputs: list[Numbers]


class PlanInfo(Reply):
    """A function traced for one signature. `fused` lists the ops of each native loop."""

    signature: list[str]
    returns: list[str]
    ops: list[str]
    fused: list[list[str]]


class ModelVariable(_Described):
    """A weight of an ONNX model. `name` is what the file calls it."""

    name: str


class FunctionInfo(Reply):
    name: str
    params: list[Param]
    captures: list[str]
    plans: list[PlanInfo]
    expr: str | None = None
    body: list[dict[str, Any]] | None = None
    returns: list[str] | None = None
    gradient: str | None = None
    tangent: str | None = None
    checkpoint: bool | None = None
    variables: list[ModelVariable] | None = None
    warnings: list[str] | None = None


class Node(Reply):
    """`label` is an input's name, an op's name or a scalar constant's value. `reads` are positions of earlier nodes."""

    kind: Literal["input", "constant", "op", "output"]
    label: str
    reads: list[int]
    dtypes: list[DTypeName]
    shapes: list[Shape]


class Drawing(Reply):
    """`names` are in the order of their first use. There are `nodes` only if shapes were given."""

    names: list[str]
    nodes: list[Node] | None = None


class FunctionList(Reply):
    functions: list[FunctionInfo]


class AttrInfo(Reply):
    name: str
    type: str
    required: bool
    default: Any = None


class OpInfo(Reply):
    """An input whose name starts with `*` stands for any number of them."""

    name: str
    doc: str
    inputs: list[str]
    attrs: list[AttrInfo]
    differentiable: bool
    aliases: list[str] = field(default_factory=list)


class OpList(Reply):
    ops: list[OpInfo]


class LibraryFunction(Reply):
    """`subject` is the heading that it is listed under."""

    name: str
    signature: str
    doc: str
    subject: str


class Library(Reply):
    functions: list[LibraryFunction]


class Timeline(Reply, rename="camel"):
    """In Chrome's trace event format."""

    trace_events: list[dict[str, Any]]


class Health(Reply):
    status: Literal["ok"]


class Problem(Reply):
    """RFC 9457. A batch's adds the failing command's `index` and the earlier `results`.

    `accepted` counts the commands that stand: a failed read or sync does not stop those after it.

    On a cluster, UNAVAILABLE has `may_have_run` if the worker died with the request in hand, and `lost` if the
    context died with it and will not come back.

    A mistake in a formula has the `line` and the `column` at which it stands, both counted from 1.
    """

    status: int
    title: str
    detail: str
    code: Annotated[str, described_as("Code")]
    index: int | None = None
    accepted: int | None = None
    results: list[Result] | None = None
    may_have_run: bool | None = None
    lost: bool | None = None
    line: int | None = None
    column: int | None = None
    part: Annotated[int, Meta(description="A binary part that a command named, and that did not come.")] | None = None
