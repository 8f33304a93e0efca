"""A host on the service: ops go into a trace in their stable forms, and branches and loops become graphs."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tapewire.executor.compiler.passes.stable.stabilizer import Stabilizer
from tapewire.executor.ir.graph import Graph
from tapewire.executor.ir.graph_ops import bind_if, bind_while
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.executor.runtime.runs import Updates
from tapewire.frontends.formula.lowering.host import Body, Host
from tapewire.gradients.functions.static import AskingTracer
from tapewire.gradients.functions.tracing import Trace
from tapewire.gradients.implicit.closures import Closure
from tapewire.gradients.transforms.graphs import scan
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import TapewireError
from tapewire.wire.limits import FIXED


class _Scope(NamedTuple):
    """Where ops go: the trace itself, or a body."""

    tracer: AskingTracer
    stabilizer: Stabilizer
    outer: "_Scope | None" = None

    @property
    def plain(self) -> Dispatcher:
        return Dispatcher(self.tracer, self.stabilizer.recorders)


class Switch(Dispatcher):
    """The dispatcher of all a host's tensors, which sends each op to the scope that is open.

    An op that may fail is given a kernel that says where in its source it stands. Native code leaves it to that kernel
    to say why a check failed, so this costs it nothing.
    """

    __slots__ = ("locate", "scope")

    def __init__(self, scope: _Scope, locate: Callable[[], Callable[[TapewireError], TapewireError]]) -> None:
        super().__init__(scope.tracer)
        self.scope, self.locate = scope, locate

    def enter(self, scope: _Scope) -> None:
        self.scope, self.backend = scope, scope.tracer

    def apply(self, bound: BoundOp, inputs: list[Handle], updates: Updates = ()) -> list[Handle]:
        if bound.may_fail and not bound.op.runs_graphs and not bound.op.mapped:
            kernel, bound = bound.kernel, copy.copy(bound)
            bound.made_kernel = functools.partial(_with_place, kernel, self.locate())
        return self.scope.stabilizer.apply(bound, inputs, updates)


def _with_place(kernel: Callable[..., Any], locate: Callable[..., TapewireError], *inputs: Any, **out: Any) -> Any:
    try:
        return kernel(*inputs, **out)
    except TapewireError as error:
        raise locate(error) from None


class GraphHost(Host):
    """What formulas and ONNX models share. Close it once the function is traced.

    `locate` is asked as an op is issued. It gives what adds that place to the op's error.
    """

    switch: type[Switch] = Switch

    def __init__(self, trace: Trace, locate: Callable[[], Callable[[TapewireError], TapewireError]]) -> None:
        self.trace = trace
        self._scopes = [_Scope(trace.tracer, trace.stabilizer)]
        self.dispatcher = self.switch(self._scopes[0], locate)

    def close(self) -> None:
        del self.dispatcher.locate
        while len(self._scopes) > 1:
            self._scopes.pop().stabilizer.close()

    @property
    def in_body(self) -> bool:
        return self.dispatcher.scope is not self._scopes[0]

    def tensor(self, literal: Any) -> Term:
        return Term(self.dispatcher, self.dispatcher.op("Identity", literal))

    def constant(self, array: Array) -> Term:
        return Term(self.dispatcher, self.dispatcher.constant(array))

    def open(self, arguments: Sequence[Spec]) -> Body:
        outer = self.dispatcher.scope
        tracer = AskingTracer(outer.tracer.result)
        placeholders = [tracer.placeholder(spec) for spec in arguments]
        tracer.hidden.update(placeholders)
        self._scopes.append(_Scope(tracer, Stabilizer(tracer, outer.stabilizer), outer))
        return Body(self._terms(placeholders), self._scopes[-1])

    @contextmanager
    def inside(self, body: Body) -> Iterator[None]:
        outer = self.dispatcher.scope
        self.dispatcher.enter(body.scope)
        try:
            yield
        finally:
            self.dispatcher.enter(outer)

    def branch(self, condition: Any, then: Body, otherwise: Body) -> list[Any]:
        sides = [closure_of(then), closure_of(otherwise)]
        captured = list(dict.fromkeys(x for side in sides for x in side.captured))
        graphs = []
        for graph, own in sides:  # what only the other side reads gets slots that nothing reads
            slots = dict(zip(own, graph.inputs, strict=True))
            others = [x for x in captured if x not in slots]
            slots |= {x: len(graph.specs) + i for i, x in enumerate(others)}
            specs, inputs = [*graph.specs, *(x.spec for x in others)], [slots[x] for x in captured]
            graphs.append(Graph(specs, inputs, graph.constants, graph.steps, graph.outputs, graph.footprint))
        return self._terms(self.dispatcher.scope.plain.apply(bind_if(*graphs), [condition.handle, *captured]))

    def scan(self, body: Body, carries: Sequence[Any], rows: Sequence[Any]) -> list[Any]:
        graph, captured = closure_of(body)
        inputs = [*(x.handle for x in (*carries, *rows)), *captured]
        return self._terms(scan(self.dispatcher.scope.plain, graph, inputs, len(carries), len(rows), len(rows[0])))

    def repeat(self, body: Body, carries: Sequence[Any]) -> list[Any]:
        graph, captured = closure_of(body)
        bound = bind_while(graph, FIXED.max_loop_turns)
        return self._terms(self.dispatcher.scope.plain.apply(bound, [*(x.handle for x in carries), *captured])[:-1])

    def _terms(self, handles: Sequence[Handle]) -> list[Any]:
        return [Term(self.dispatcher, handle) for handle in handles]


def closure_of(body: Body) -> Closure:
    graph = body.scope.tracer.graph([x.handle for x in body.results])
    return Closure(graph, list(body.scope.tracer.captured))
