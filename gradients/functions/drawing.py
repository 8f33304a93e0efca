"""Draws a function's graph, as a list of nodes or in Graphviz's DOT language."""

from collections.abc import Sequence
from typing import Any

from tapewire.executor.compiler.passes.simplify import simplified
from tapewire.executor.ir.graph import Graph
from tapewire.executor.ops.spec import Spec, spec
from tapewire.gradients.functions.definition import Definition
from tapewire.gradients.functions.table import plans_of
from tapewire.gradients.functions.tracing import Signature
from tapewire.wire.dtypes import DTYPES
from tapewire.wire.errors import FailedPreconditionError, TapewireError
from tapewire.wire.replies import Node

_DOT_SHAPES = {"input": "ellipse", "constant": "plaintext", "op": "box", "output": "ellipse"}


def draw(definition: Definition) -> str:
    """For the shapes it was last used with; before any use, for the declared ones or a guess."""
    names = {capture: name for name, capture in definition.named.items()}
    captured = [names.get(capture, getattr(capture, "name", "captured")) for capture in definition.captures]
    if (used := definition.plans.latest()) is not None:
        return _as_dot(definition.name, nodes_of(used.graph, definition.param_names + captured))
    failure = None
    for signature in _signatures(definition):
        try:
            graph = definition.specialised(signature).graph
            return _as_dot(definition.name, nodes_of(graph, definition.param_names + captured))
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
    return [*used, *guessed]


def nodes_of(graph: Graph, input_names: Sequence[str]) -> list[Node]:
    """The graph as it runs."""
    graph = graph if graph.parallel else simplified(graph)
    nodes: list[Node] = []
    made_by: dict[int, int] = {}

    def add(kind: Any, label: str, reads: Sequence[int], writes: Sequence[int], specs: Sequence[Spec]) -> None:
        sources = [made_by[slot] for slot in reads]
        made_by.update(dict.fromkeys(writes, len(nodes)))
        nodes.append(Node(kind, label, sources, [x.dtype_name for x in specs], [x.shape for x in specs]))

    for slot, name in zip(graph.inputs, input_names, strict=True):
        add("input", name, (), [slot], [graph.specs[slot]])
    for slot, array in graph.constants.items():
        add("constant", "constant" if array.ndim else str(array), (), [slot], [graph.specs[slot]])
    for bound, reads, writes in graph.steps:
        add("op", bound.op.name, reads, writes, bound.outputs)
    for position, slot in enumerate(graph.outputs):
        add("output", f"output {position}", [slot], (), [graph.specs[slot]])
    return nodes


def _as_dot(name: str, nodes: Sequence[Node]) -> str:
    lines = [f"digraph {_quoted(name)} {{"]
    for index, node in enumerate(nodes):
        specs = [f"{dtype}{list(shape)}" for dtype, shape in zip(node.dtypes[:4], node.shapes, strict=False)]
        lines.append(f"  n{index} [shape={_DOT_SHAPES[node.kind]}, label={_quoted(node.label, *specs)}];")
        lines += [f"  n{source} -> n{index};" for source in node.reads]
    return "\n".join([*lines, "}", ""])


def _quoted(*lines: object) -> str:
    escaped = (str(line).replace("\\", "\\\\").replace('"', '\\"').replace("\n", " ") for line in lines)
    return '"' + "\\n".join(escaped) + '"'
