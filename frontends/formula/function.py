"""A formula as a function of the service."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from tapewire.executor.runtime.dispatcher import Term
from tapewire.executor.runtime.handles import Handle
from tapewire.frontends.formula import habits
from tapewire.frontends.formula.formula import Formula
from tapewire.frontends.formula.parser import SYMBOLS
from tapewire.frontends.formula.syntax import Program, SyntaxNode
from tapewire.gradients.functions.definition import BodyDefinition, Definition, Finder
from tapewire.gradients.functions.interpreter.calls import arguments_for
from tapewire.gradients.functions.interpreter.names import UnknownTensorError
from tapewire.gradients.functions.tracing import Trace, value_of
from tapewire.gradients.transforms.batching.chunks import MOST_CHUNK_BYTES
from tapewire.wire import commands
from tapewire.wire.errors import NotFoundError


class FormulaDefinition(Definition):
    """A function that was given as `expr`. The facts of its plans are its warnings."""

    def _bind(self, find: Finder, known: Mapping[str, Definition]) -> bool:
        self.formula = formula = Formula(self.source.expr or "", self.param_names)
        for name in formula.called([*known, *filter(None, [self.source.name])]):
            self._callee(name, known)
        for node in formula.free_names():
            try:
                self.named[node.name] = find(node.name)
            except NotFoundError as error:
                if node.name not in SYMBOLS:
                    raise formula.undefined(node, error.near if isinstance(error, UnknownTensorError) else ()) from None
        return False

    def _trace(self, trace: Trace, given: Mapping[str, Handle]) -> tuple[list[Handle], Any]:
        host = TraceScope(trace, self.formula.program)
        results = self.evaluate(host, given)
        warnings = itertools.chain(habits.warnings(self.formula.program), host.warnings)
        return results, list(itertools.islice(warnings, habits.MOST_WARNINGS))

    def evaluate(self, host: "TraceScope", given: Mapping[str, Handle]) -> list[Handle]:
        captured = {name: value_of(host.trace.local(capture)) for name, capture in self.named.items()}
        terms = {name: Term(host.dispatcher, handle) for name, handle in {**captured, **given}.items()}
        return [term.handle for term in self.formula.evaluate(host, terms)]


class TraceScope:
    """Sends a formula's ops into a trace, in their stable forms."""

    def __init__(self, trace: Trace, program: Program) -> None:
        self.trace = trace
        self.dispatcher = trace.stabilizer
        self.warnings: list[str] = []
        self._program = program

    def tensor(self, literal: Any) -> Term:
        return Term(self.dispatcher, self.dispatcher.op("Identity", literal))

    def call(self, name: str, arguments: Sequence[Any]) -> list[Term]:
        function = self.trace.function(name)
        handles = arguments_for(function, [x.handle if isinstance(x, Term) else x for x in arguments])
        call = self.trace.specialised(function, handles)
        return [Term(self.dispatcher, handle) for handle in call.issue(self.dispatcher, handles, self.trace)]

    def observe(self, node: SyntaxNode, value: Any, operands: Sequence[Any]) -> Any:
        if len(self.warnings) < habits.MOST_WARNINGS:
            self.warnings += filter(None, [habits.column_beside_vector(self._program, node, operands)])
        return value


def definition_of(
    source: commands.Function, find: Finder, known: Mapping[str, Definition], replicas: int, chunk_bytes: int
) -> Definition:
    kind: Callable[..., Definition] = BodyDefinition if source.expr is None else FormulaDefinition
    return kind(source, find, known, replicas, chunk_bytes)


def formula_of(expr: str, params: Iterable[str], chunk_bytes: int = MOST_CHUNK_BYTES) -> Definition:
    """A formula that comes with no context, and so can use only its parameters."""

    def undefined(name: str) -> NoReturn:
        raise NotFoundError(name)

    return FormulaDefinition(commands.Function(name="", params=[*params], expr=expr), undefined, {}, 0, chunk_bytes)
