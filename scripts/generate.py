"""Writes the files that come from the op table, the routes and the docstrings. Run it with `make generate`."""

import functools
import inspect
import json
import subprocess
import sys
from pathlib import Path

import array_api_strict

import tapewire.client as tw
from tapewire.app.http.application import Application
from tapewire.app.settings import Settings
from tapewire.client.array_api.namespace import CONSTANTS
from tapewire.client.array_api.table import EXTENSIONS, VERSIONS
from tapewire.executor.ops.control import CONTROL_OPS
from tapewire.executor.ops.listing import list_ops
from tapewire.executor.ops.record import OPS
from tapewire.frontends.formula.listing import list_library
from tapewire.frontends.onnx.schemas import NEWEST, coverage
from tapewire.library.functions import FUNCTIONS
from tapewire.wire.dtypes import DTYPES

ROOT = Path(__file__).parent.parent
NOTICE = "Made from the op table by `make generate`."
STUB_HEAD = f"""# {NOTICE}
from collections.abc import Sequence
from typing import Any as _Any

from tapewire.client.tensor import Tensor
"""
ATTR_TYPES = {
    "dtype": "_Any",
    "list[int]": "int | Sequence[int]",
    "list[int | None]": "Sequence[int | None]",
    "list[list[int]]": "Sequence[Sequence[int]]",
}
FUNCTION_TYPES = {
    "axis": "builtins.int | Sequence[builtins.int] | None",
    "axes": "Sequence[builtins.int] | None",
    "shape": "builtins.int | Sequence[builtins.int]",
    "keepdims": "bool",
    "arrays": "Sequence[_Any]",
}
RESULT_TYPES = {"slogdet": "tuple[Tensor, Tensor]", "eigh": "tuple[Tensor, Tensor]", "svd": "_Any", "qr": "_Any"}
RESULT_TYPES |= dict.fromkeys(["broadcast_arrays", "meshgrid", "nonzero", "unstack"], "tuple[Tensor, ...]")
RESULT_TYPES |= {"eig": "tuple[Tensor, Tensor]", "unique": "_Any"}
REFERENCE_GROUPS = {
    "Connecting": ["connect", "connect_blocking", "BlockingContext"],
    "Working in a context": ["Context"],
    "Tensors and variables": ["Tensor", "Variable"],
    "Taking derivatives": ["Tape", "custom_gradient"],
    "Tracing, branches and loops": ["Function", "cond", "while_loop", "scan"],
    "Importing models": ["OnnxFunction"],
    "Transforming functions": [
        *("grad", "value_and_grad", "jvp", "vjp", "jacfwd", "jacrev", "hessian"),
        *("vmap", "custom_jvp", "checkpoint"),
    ],
    "Solving equations": ["ode", "root", "minimize", "integrate"],
    "Fitting and sampling": ["Estimates", "Posterior", "Progress"],
    "Training": ["SGD", "Momentum", "Adam", "AdamW", "global_norm", "clip_by_global_norm", "schedules", "dropout"],
    "Working across replicas": ["replicate", "all_reduce", "shards"],
}


def ops_page():
    lines = [
        "# Ops",
        "",
        f"<!-- {NOTICE} -->",
        "",
        "Names and meanings are those of TensorFlow's `tf.raw_ops`, but what TensorFlow passes as small constant",
        "tensors are attributes here, so every shape is known when an op is queued. `GET /v1/ops` gives this table",
        "as JSON, and in Python each op is `tw.ops.<Name>`. `*inputs` stands for any number of inputs.",
        "[Derivatives](derivatives.md) has the conventions at ties and zeros.",
        "",
        "| Op | Inputs | Attributes | Gradient | Result |",
        "|---|---|---|---|---|",
    ]
    for op in list_ops().ops:
        name = op.name + "".join(f", {alias}" for alias in op.aliases)
        attrs = ", ".join(f"`{a.name}`" if a.required else f"`{a.name}={json.dumps(a.default)}`" for a in op.attrs)
        inputs = ", ".join(f"`{name}`" for name in op.inputs)
        doc = op.doc.replace("|", "\\|").replace("*", "\\*")
        lines.append(f"| {name} | {inputs} | {attrs} | {'yes' if op.differentiable else 'no'} | {doc} |")
    return "\n".join(lines) + "\n"


def ops_stub():
    text = STUB_HEAD
    for op in list_ops().ops:
        if op.name in CONTROL_OPS:
            continue
        record = OPS[op.name]
        params = [f"{name}: _Any" for name in op.inputs]
        if op.inputs and not record.variadic:
            params.append("/")
        if op.attrs and not record.variadic:
            params.append("*")
        for attr in op.attrs:
            kind = ATTR_TYPES.get(attr.type, attr.type) + " | None" * (not attr.required and attr.default is None)
            params.append(f"{attr.name}: {kind}" + ("" if attr.required else " = ..."))
        result = "None" if record.updates else "tuple[Tensor, ...]" if record.multiple else "Tensor"
        text += f'\ndef {op.name}({", ".join(params)}) -> {result}:\n    """{op.doc}"""\n'
        text += "".join(f"\n{alias} = {op.name}\n" for alias in op.aliases)
    return text


def functions_stub():
    """It defines `float` and `int`, so it names Python's own through their module."""
    text = STUB_HEAD.replace("from collections", "import builtins\nfrom collections", 1)
    text += f"\n__all__ = [  # noqa: RUF022\n{str(tw.functions.__all__)[1:]}\n"
    for name, function in sorted(FUNCTIONS.items()):
        signature = inspect.signature(function)
        params = [
            f"{'*' * (p.kind is p.VAR_POSITIONAL)}{p.name}: {FUNCTION_TYPES.get(p.name, '_Any')}"
            + ("" if p.default is p.empty else " = ...")
            for p in signature.parameters.values()
        ]
        result = RESULT_TYPES.get(name, "Tensor")
        text += f'\ndef {name}({", ".join(params)}) -> {result}:\n    """{function.__doc__}"""\n'
    return text


def library_page():
    blocks = [
        "# Library reference",
        "<!-- Made from the docstrings by `make generate`. -->",
        "Every function that a [formula](formulas.md) can call. `GET /v1/library` gives this list as JSON.\n"
        "[The library](library.md) has examples, the conventions and the limits.",
    ]
    subjects = {}
    for entry in list_library().functions:
        doc = entry.doc.replace("|", "\\|").replace("*", "\\*")
        subjects.setdefault(entry.subject, []).append(f"| `{entry.signature}` | {doc} |")
    for title, rows in subjects.items():
        blocks += [f"## {title}", "\n".join(["| Function | Result |", "|---|---|", *rows])]
    return "\n\n".join(blocks) + "\n"


def onnx_page():
    blocks = [
        "# ONNX operators",
        "<!-- Made from the table of operators by `make generate`. -->",
        f"The operators that [an imported model](onnx.md) can use, up to opset {NEWEST['']} and `ai.onnx.ml` "
        f"{NEWEST['ai.onnx.ml']}. One that is *expanded*\nruns as the function by which ONNX defines it. "
        "A number is the first opset whose revision is supported, where an\nearlier one is not. "
        "[Some attributes and modes](onnx.md#what-is-refused) are refused.",
    ]
    for domain, schemas in coverage().items():
        kinds = {"Supported": [], "Expanded": [], "Not supported": []}
        for name, schema in schemas.items():
            kind = "Supported" if schema.operator else "Expanded" if schema.is_supported else "Not supported"
            since = schema.operator.since if schema.operator else 1
            kinds[kind].append(name + f" ({since})" * (since > 1))
        rows = [f"| {kind} | {len(names)} | {', '.join(names)} |" for kind, names in kinds.items() if names]
        blocks += [f"## {domain or 'ai.onnx'}", "\n".join(["| | Count | Operators |", "|---|--:|---|", *rows])]
    return "\n\n".join(blocks) + "\n"


def call_text(name, function):
    """A signature without `self` and the annotations, most of which are `Any`."""
    signature, empty = inspect.signature(function), inspect.Parameter.empty
    params = [p.replace(annotation=empty) for p in signature.parameters.values() if p.name != "self"]
    return f"{name}{signature.replace(parameters=params, return_annotation=empty)}"


def docstring(name, thing):
    if not thing.__doc__:
        raise ValueError(f"{name} is public, so it needs a docstring")
    return inspect.cleandoc(thing.__doc__)


def reference_entries(name):
    """A function; or a class, and then the members that it does not share with a class listed before it."""
    thing = functools.reduce(getattr, name.split("."), tw)
    if inspect.ismodule(thing):
        yield from (block for member in thing.__all__ for block in reference_entries(f"{name}.{member}"))
        return
    is_called = not inspect.isclass(thing) or hasattr(thing, "step") or name.islower()
    yield f"### `{call_text(f'tw.{name}', thing) if is_called else f'tw.{name}'}`"
    yield docstring(name, thing)
    if name == "connect":
        yield "[Connecting](python.md#connecting) has all the options."
    bases = [base for base in getattr(thing, "__mro__", ()) if base is thing or base.__name__ not in tw.__all__]
    inherited = {member for base in getattr(thing, "__mro__", ()) if base not in bases for member in dir(base)}
    for member in dict.fromkeys(member for base in bases for member in vars(base)):
        value = inspect.getattr_static(thing, member)
        if member[0] != "_" and member not in inherited and (inspect.isfunction(value) or isinstance(value, property)):
            title = call_text(f"{name}.{member}", value) if inspect.isfunction(value) else f"{name}.{member}"
            yield f"#### `{title}`"
            yield docstring(title, value)


def python_reference():
    errors = [name for name in sorted(tw.__all__) if name.endswith("Error")]
    grouped = [name for names in REFERENCE_GROUPS.values() for name in names]
    if unplaced := set(tw.__all__) - {*grouped, *errors, *tw.functions.__all__, "ops"}:
        raise ValueError(f"add {sorted(unplaced)} to REFERENCE_GROUPS")
    blocks = [
        "# Python reference",
        "<!-- Made from the docstrings by `make generate`. -->",
        "Every public name of `import tapewire.client as tw`. [Python](python.md) is the guide, with examples.",
    ]
    for title, names in REFERENCE_GROUPS.items():
        blocks += [f"## {title}", *(block for name in names for block in reference_entries(name))]
    blocks += [
        "## Computing",
        "The functions of [the library](library.md) are `tw.sum`, `tw.solve`, `tw.normal_lpdf` and so on. They take\n"
        "tensors, arrays, numbers and nested lists. Every op in [Ops](ops.md), but for those that run functions, is\n"
        "also `tw.ops.<Name>(*inputs, **attributes)`. One with several outputs returns a tuple.",
        "## Handling errors",
        "[Errors](errors.md) says when each is raised.",
        "| Class | Meaning |\n|---|---|\n"
        + "\n".join(f"| `tw.{name}` | {docstring(name, getattr(tw, name))} |" for name in errors),
    ]
    return "\n\n".join(blocks) + "\n"


def arrays_page():
    """Only the page's end is generated."""
    mark = "<!-- The rest is made from the namespace by `make generate`. -->"
    parts = {"Constants": list(CONSTANTS), "Dtypes": list(DTYPES)}
    for names in EXTENSIONS.values():
        for name, entry in names.items():
            parts.setdefault(entry.part, []).append(name)
    ours = {*CONSTANTS, *DTYPES, *EXTENSIONS[""], *EXTENSIONS, "__array_api_version__"}
    theirs = {name for name in array_api_strict.__all__ if "strict" not in name.lower()} - {"Device", "__version__"}
    missing = sorted(theirs - ours)
    for extension in ("linalg", "fft"):
        names = set(getattr(array_api_strict, extension).__all__) - EXTENSIONS[extension].keys()
        missing += [f"{extension}.{name}" for name in sorted(names)]
    rows = [f"| {title} | {' '.join(f'`{name}`' for name in sorted(names))} |" for title, names in parts.items()]
    blocks = [
        (ROOT / "docs/arrays.md").read_text().partition(mark)[0] + mark,
        f"Of version {VERSIONS[-1]}, the namespace lacks only {', '.join(f'`{name}`' for name in missing)}.",
        "\n".join(["| Part | Names |", "|---|---|", *rows]),
    ]
    return "\n\n".join(blocks) + "\n"


def formatted(path, text):
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", path]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True, cwd=ROOT).stdout


def generated():
    stubs = {"client/ops.pyi": ops_stub(), "client/functions.pyi": functions_stub()}
    return {
        "openapi/openapi.json": json.dumps(Application(Settings()).openapi(), indent=1) + "\n",
        "docs/ops.md": ops_page(),
        "docs/library-reference.md": library_page(),
        "docs/onnx-operators.md": onnx_page(),
        "docs/arrays.md": arrays_page(),
        "docs/python-reference.md": python_reference(),
        **{path: formatted(path, text) for path, text in stubs.items()},
    }


if __name__ == "__main__":
    for name, content in generated().items():
        (ROOT / name).write_text(content)
