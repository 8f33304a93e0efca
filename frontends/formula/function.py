"""A formula as a function of the service."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, NoReturn

import msgspec

from tapewire.executor.runtime.dispatcher import Term
from tapewire.executor.runtime.handles import Handle
from tapewire.frontends.formula import habits
from tapewire.frontends.formula.formula import Formula, is_builtin
from tapewire.frontends.formula.tracing import TraceHost
from tapewire.gradients.functions.definition import Definition, Finder
from tapewire.gradients.functions.interpreter.names import UnknownTensorError
from tapewire.gradients.functions.tracing import Trace, value_of
from tapewire.gradients.transforms.batching.chunks import MOST_CHUNK_BYTES
from tapewire.wire import commands
from tapewire.wire.errors import InvalidArgumentError, NotFoundError, shown, suggestion


class FormulaDefinition(Definition):
    """A function that was given as `expr`. The facts of its plans are its warnings."""

    # The names whose last values follow its results.
    reported: Sequence[str] = ()

    def _bind(self, find: Finder, known: Mapping[str, Definition]) -> bool:
        own = self.source.name
        # Its own name is there to be refused as recursion, unless that is a built-in's.
        functions = [*(name for name in known if name != own), *[own] * bool(own and not is_builtin(own))]
        self.formula = formula = Formula(self.source.expr or "", self.param_names, functions)
        called = formula.called()
        for node in formula.free_names():
            try:
                self.named[node.name] = find(node.name)
            except NotFoundError as error:
                if not formula.may_be_missing(node):
                    raise formula.undefined(node, error.near if isinstance(error, UnknownTensorError) else ()) from None
        self.called = [name for name in called if self._callee(name, known)]
        return False

    def reporting(self, names: Sequence[str]) -> "FormulaDefinition":
        """The same function, with the last values of some of `formula.assigned` as further results."""
        for name in names:
            if name not in self.formula.assigned:
                hint = suggestion(name, self.formula.assigned)
                raise InvalidArgumentError(f"the formula has no statement {shown(name)} to report{hint}")
        return self.derived(_reporting, tuple(names))

    def _trace(self, trace: Trace, given: Mapping[str, Handle]) -> tuple[list[Handle], Any]:
        host = TraceHost(trace, self.formula.program, self.called)
        results = self.evaluate(host, given)
        warnings = itertools.chain(habits.warnings(self.formula.program), dict.fromkeys(host.warnings))
        return results, list(itertools.islice(warnings, habits.MOST_WARNINGS))

    def evaluate(self, host: TraceHost, given: Mapping[str, Handle]) -> list[Handle]:
        captured = {name: value_of(host.trace.local(capture)) for name, capture in self.named.items()}
        terms = {name: Term(host.dispatcher, handle) for name, handle in {**captured, **given}.items()}
        with closing(host):
            return [term.handle for term in self.formula.evaluate(host, terms, self.reported)]


def _reporting(function: FormulaDefinition, names: Sequence[str]) -> FormulaDefinition:
    source = msgspec.structs.replace(function.source, gradient=None, tangent=None)
    other = function.with_source(source)
    other.reported = names
    return other


def formula_of(expr: str, params: Iterable[str], chunk_bytes: int = MOST_CHUNK_BYTES) -> Definition:
    """A formula that comes with no context, and so can use only its parameters."""

    def undefined(name: str) -> NoReturn:
        raise NotFoundError(name)

    return FormulaDefinition(commands.Function(name="", params=[*params], expr=expr), undefined, {}, 0, chunk_bytes)
