"""Makes a function from its source, whichever language that is in."""

from collections.abc import Mapping

from tapewire.frontends.formula.function import FormulaDefinition
from tapewire.frontends.onnx.source import OnnxSource
from tapewire.gradients.functions.definition import BodyDefinition, Definition, Finder
from tapewire.wire import commands
from tapewire.wire.errors import InvalidArgumentError


def onnx_definition() -> type[Definition]:
    """The first call loads the package `onnx`, so it belongs on a thread."""
    from tapewire.frontends.onnx.definition import OnnxDefinition

    return OnnxDefinition


def definition_of(
    source: commands.Function, find: Finder, known: Mapping[str, Definition], replicas: int, chunk_bytes: int
) -> Definition:
    if isinstance(source, OnnxSource):
        return onnx_definition()(source, find, known, replicas, chunk_bytes)
    if (source.expr is None) == (source.body is None):
        raise InvalidArgumentError("a function needs either 'expr', or 'body' with 'returns'.")
    if (source.body is None) != (source.returns is None):
        raise InvalidArgumentError("'returns' goes with 'body', and lists the ids of the results.")
    kind = BodyDefinition if source.expr is None else FormulaDefinition
    return kind(source, find, known, replicas, chunk_bytes)
