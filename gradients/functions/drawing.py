"""Draws a function's graph in Graphviz's DOT language."""

from collections.abc import Sequence

from tapewire.executor.compiler.simplify import simplified
from tapewire.executor.graph import Graph
from tapewire.executor.ops.spec import spec
from tapewire.gradients.functions.definition import Definition
from tapewire.gradients.functions.library import plans_of
from tapewire.gradients.functions.tracing import Signature
from tapewire.wire.dtypes import DTYPES
from tapewire.wire.errors import FailedPreconditionError, TapewireError


def draw(definition: Definition) -> str:
    """For the shapes it was last used with; before any use, for the declared ones or a guess."""
    names = {capture: name for name, capture in definition.named.items()}
    captured = [names.get(capture, getattr(capture, "name", "captured")) for capture in definition.captures]
    failure = None
    for signature in _signatures(definition):
        try:
            return as_dot(definition.name, definition.specialised(signature).graph, definition.param_names + captured)
        except TapewireError as error:
            failure = failure or error
    raise FailedPreconditionError(f"to draw {definition.name!r}, declare its shapes or call it first ({failure})")


def _signatures(definition: Definition) -> list[Signature]:
    used = [plan.graph.input_specs[: len(definition.params)] for plan in plans_of(definition)]
    guessed = [
        tuple(
            spec(
                DTYPES[p.dtype or "float64"],
                guess if p.shape is None else [2 if n is None else n for n in p.shape],
            )
            for p in definition.params
        )
        for guess in ((), (8,), (8, 8))
    ]
    return [*reversed(definition.plans.entries), *used, *guessed]


def _quoted(*lines: object) -> str:
    escaped = (str(line).replace("\\", "\\\\").replace('"', '\\"').replace("\n", " ") for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def as_dot(name: str, graph: Graph, input_names: Sequence[str]) -> str:
    """The graph as it runs, in Graphviz's language."""
    graph = simplified(graph)
    lines = [f"digraph {_quoted(name)} {{", "  node [shape=box];"]
    made_by = {slot: f"v{slot}" for slot in [*graph.inputs, *graph.constants]}
    for slot, label in zip(graph.inputs, input_names, strict=True):
        lines.append(f"  v{slot} [shape=ellipse, label={_quoted(label, graph.specs[slot])}];")
    for slot, array in graph.constants.items():
        lines.append(f"  v{slot} [shape=plaintext, label={_quoted(graph.specs[slot] if array.ndim else array)}];")
    for index, (site, reads, writes) in enumerate(graph.steps):
        lines.append(f"  op{index} [label={_quoted(site.op.name, *site.outputs[:4])}];")
        lines += [f"  {made_by[slot]} -> op{index};" for slot in reads]
        made_by |= dict.fromkeys(writes, f"op{index}")
    for k, slot in enumerate(graph.outputs):
        lines += [
            f"  out{k} [shape=ellipse, label={_quoted(f'output {k}')}];",
            f"  {made_by[slot]} -> out{k};",
        ]
    return "\n".join([*lines, "}", ""])
