"""A context's functions, by name, and how they are shown."""

from collections.abc import Callable

import msgspec
from cachetools import FIFOCache

from tapewire.executor.compiler.passes.flatten import flattened
from tapewire.executor.compiler.passes.simplify import simplified
from tapewire.executor.compiler.routines import fused_ops
from tapewire.executor.runtime.buffers import Ledger
from tapewire.gradients.functions.definition import Definition
from tapewire.gradients.functions.tracing import STREAM, Capture, ConcreteFunction
from tapewire.wire import commands
from tapewire.wire.errors import NotFoundError, TapewireError, located, shown, suggestion
from tapewire.wire.pauses import pause
from tapewire.wire.replies import FunctionInfo, PlanInfo

_REMEMBERED_REFUSALS = 256


class FunctionTable:
    """A function holds its captures while it has a name. Its callers hold them too, as their own."""

    def __init__(self, ledger: Ledger, definition_of: Callable[..., Definition]) -> None:
        self._definition_of = definition_of
        self.by_name: dict[str, Definition] = {}
        self._ledger = ledger
        self._refused: FIFOCache[str, TapewireError] = FIFOCache(_REMEMBERED_REFUSALS)

    def define(self, source: commands.Function, find: Callable[[str], Capture]) -> Definition:
        commands.check_id(source.name, "function name")
        with located(f"function {source.name!r}"):
            definition = self._definition_of(source, find, self.by_name)
        definition.check_early()
        if (replaced := self.by_name.get(source.name)) is not None:
            for owner in (*replaced.uses.values(), replaced):  # a turn each, since freeing a long graph takes one
                pause()
                owner.plans.forget()
        pause()
        self._ledger.require(f"the function {source.name!r}", definition.nbytes, replaced.nbytes if replaced else 0)
        pause()
        self.add(definition)
        pause()
        return definition

    def add(self, definition: Definition) -> None:
        for capture in _held(definition):
            capture.hold()
        if definition.name in self.by_name:
            self.drop(definition.name)
        self.by_name[definition.name] = definition
        self._refused.pop(definition.name, None)
        self._ledger.promise(definition.nbytes)

    def refuse(self, name: str, error: TapewireError) -> None:
        """For a definition whose sender has not waited: its calls must fail for the same reason."""
        if name in self.by_name:
            self.drop(name)
        self._refused[name] = error

    def find(self, name: str) -> Definition:
        if name in self._refused:
            raise self._refused[name].with_fields()
        if name not in self.by_name:
            raise NotFoundError(f"there is no function {shown(name)}{suggestion(name, self.by_name)}")
        return self.by_name[name]

    def drop(self, name: str) -> None:
        if self._refused.pop(name, None):
            return
        for capture in _held(self.find(name)):
            capture.drop()
        dropped = self.by_name.pop(name)
        self._ledger.promise(-dropped.nbytes)
        dropped.forget()

    def clear(self) -> None:
        for name in list(self.by_name):
            self.drop(name)


def _held(definition: Definition) -> list[Capture]:
    return [capture for capture in definition.captures if capture is not STREAM]


def plans_of(definition: Definition) -> list[ConcreteFunction]:
    """Its calls, then the evaluations and loops built on it."""
    owners = [definition, *definition.uses.values()]
    return [plan for owner in owners for plan in owner.plans.values()]


def describe(definition: Definition, with_plans: bool = True) -> FunctionInfo:
    source = definition.source
    plans = [_describe_plan(plan) for plan in plans_of(definition)] if with_plans else []
    body = None if source.body is None else msgspec.to_builtins(source.body)
    return FunctionInfo(
        source.name,
        definition.params,
        list(definition.named),
        plans,
        source.expr,
        body,
        source.returns,
        source.gradient,
        source.tangent,
        source.checkpoint or None,
        definition.variables(),
    )


def _describe_plan(plan: ConcreteFunction) -> PlanInfo:
    graph = plan.graph
    signature = graph.input_specs[: len(graph.inputs) - len(plan.captures)]
    ops = [step.bound.op.name for step in simplified(flattened(graph)).steps]
    return PlanInfo(
        list(map(repr, signature)), list(map(repr, graph.output_specs[: plan.returns])), ops, fused_ops(graph)
    )
