"""The host of a formula on the service: its ops go into a trace in their stable forms, and its bodies become graphs."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tapewire.executor.compiler.passes.stable.stabilizer import Stabilizer
from tapewire.executor.ir.graph import Graph, Tracer
from tapewire.executor.ir.graph_ops import bind_call, bind_if, bind_while
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import Spec, derivative_spec
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.executor.runtime.runs import Updates
from tapewire.frontends.formula import habits, syntax
from tapewire.frontends.formula.lowering.host import Body, Host
from tapewire.frontends.formula.lowering.indexing import FROM_ZERO
from tapewire.frontends.formula.syntax import Program, SyntaxNode
from tapewire.gradients.functions.interpreter.calls import arguments_for
from tapewire.gradients.functions.static import AskingTracer
from tapewire.gradients.functions.tracing import Trace
from tapewire.gradients.implicit.closures import Closure
from tapewire.gradients.implicit.ode import OdeOptions, ode
from tapewire.gradients.implicit.quadrature import integrate
from tapewire.gradients.implicit.roots import minimize, root
from tapewire.gradients.masks.step import Mode
from tapewire.gradients.transforms.batching.batcher import Batchable
from tapewire.gradients.transforms.batching.chunks import mapped
from tapewire.gradients.transforms.graphs import replayed, scan
from tapewire.gradients.transforms.jacobians import Differentiator
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InvalidArgumentError, TapewireError
from tapewire.wire.limits import FIXED
from tapewire.wire.pauses import paced

_SOLVERS: dict[str, Callable[..., Handle]] = {"ode": ode, "root": root, "minimize": minimize, "integrate": integrate}


class _Scope(NamedTuple):
    """Where ops go: the trace itself, or a body."""

    tracer: AskingTracer
    stabilizer: Stabilizer
    outer: "_Scope | None" = None

    @property
    def plain(self) -> Dispatcher:
        return Dispatcher(self.tracer, self.stabilizer.recorders)


class _Switch(Dispatcher):
    """The dispatcher of all a formula's tensors, which sends each op to the scope that is open.

    An op that may fail is given a kernel that says where in the text it stands. Native code leaves it to that kernel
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


def _located(program: Program, node: SyntaxNode, error: TapewireError) -> TapewireError:
    return program.locate(node, syntax.with_remedy(error, FROM_ZERO if isinstance(node, syntax.Index) else None))


class TraceHost(Host):
    """Close it once the formula is traced."""

    def __init__(self, trace: Trace, program: Program, functions: Sequence[str]) -> None:
        self.trace, self.functions = trace, functions
        self.warnings: list[str] = []
        self._program = program
        self._sources: dict[Handle, Handle] = {}
        self._scopes = [_Scope(trace.tracer, trace.stabilizer)]
        self.dispatcher = _Switch(self._scopes[0], lambda: functools.partial(_located, program, self.node))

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

    def observe(self, node: SyntaxNode, value: Any, operands: Sequence[Any]) -> Any:
        if len(self.warnings) < habits.MOST_WARNINGS:
            self.warnings += filter(None, [habits.column_beside_vector(self._program, node, operands)])
        return value

    def call(self, name: str, arguments: Sequence[Any]) -> list[Term]:
        function = self.trace.function(name)
        handles = arguments_for(function, [x.handle if isinstance(x, Term) else x for x in arguments])
        ask = self.trace.asking(function, handles, tracer=self.dispatcher.scope.tracer)
        try:
            call = function.specialised(tuple(x.spec for x in handles), ask)
        except TapewireError as error:  # its line and column are those of another text
            raise type(error)(error.detail, status=error.status) from None
        if call.written and self.in_body:
            raise InvalidArgumentError(
                f"{name} writes a variable or draws random numbers, so a formula can call it only outside its loops, "
                "branches and transforms; use the ops While, Scan or If."
            )
        return self._terms(call.issue(self.dispatcher, handles, self.trace))

    def require(self, ok: Any, why: str) -> None:
        self.fail_unless(ok, self._program.locate(self.node, InvalidArgumentError(why)).detail)

    def fail_unless(self, ok: Term, message: str) -> None:
        self.dispatcher.scope.plain.op("_Require", ok.handle, ok.handle, 0.0, message=message.replace("{}", "{ }"))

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

    def runs_over(self, arguments: Sequence[Any], sources: Sequence[Any]) -> None:
        self._sources.update((x.handle, source.handle) for x, source in zip(arguments, sources, strict=True))

    def follows_data(self, x: Any) -> bool:
        handles, scope = [x.handle], self.dispatcher.scope
        while scope.outer is not None:
            handles = [self._sources.get(leaf, leaf) for leaf in scope.tracer.part(handles)[1]]
            if not scope.tracer.hidden.isdisjoint(handles):
                return False
            scope = scope.outer
        # A question whose answer is the same for any values, so that the plan does not depend on them.
        leaves, question = scope.tracer.part(handles)[1], Tracer()
        for leaf in leaves:
            question.placeholder(leaf.spec)
        return scope.tracer.result(question.graph([Dispatcher(question).op("Identity", 0.0)]), leaves) is not None

    def branch(self, condition: Any, then: Body, otherwise: Body) -> list[Any]:
        sides = [_closure(then), _closure(otherwise)]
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
        graph, captured = _closure(body)
        inputs = [*(x.handle for x in (*carries, *rows)), *captured]
        return self._terms(scan(self.dispatcher.scope.plain, graph, inputs, len(carries), len(rows), len(rows[0])))

    def repeat(self, body: Body, carries: Sequence[Any]) -> list[Any]:
        graph, captured = _closure(body)
        bound = bind_while(graph, FIXED.max_loop_turns)
        return self._terms(self.dispatcher.scope.plain.apply(bound, [*(x.handle for x in carries), *captured])[:-1])

    def each(self, body: Body, rows: Sequence[Any], at_once: bool) -> list[Any]:
        """A batch is quicker than a loop, but its ops no longer know their places in the text."""
        graph, captured = _closure(body)
        # A row that is not read gives only a length, so the result can be known ahead without it.
        read = {slot for step in paced(graph.steps) for slot in step.inputs}.union(graph.outputs)
        rows = [x if slot in read else x.full(x._spec, 0) for x, slot in zip(rows, graph.inputs, strict=False)]
        if graph.may_fail and not at_once:
            return self.scan(body, [], rows)
        inputs = [*(Batchable(x.handle, True) for x in rows), *(Batchable(x, False) for x in captured)]
        return self._terms(mapped(self.dispatcher.scope.plain, graph, inputs, self.trace.chunk_bytes))

    def derivative(self, body: Body, x: Any, order: int) -> Any:
        (graph, captured), tracer = _closure(body), Tracer()
        plain, inputs = Dispatcher(tracer), [tracer.placeholder(spec) for spec in graph.input_specs]
        tape, (source, *_), (target,) = replayed(tracer, graph, inputs, [True, *[False] * len(captured)])
        of_tape = Differentiator(plain, tape, Mode.MASKED, self.trace.chunk_bytes)
        if order == 2:
            (found,) = of_tape.hessian(target, [source])
        elif target.spec.rank or target.spec.is_complex:
            (found,) = of_tape.jacobian(target, [source], "auto")
        else:
            (found,) = of_tape.gradient([target], [source])
        found = found or plain.full(derivative_spec(target.spec, *[source.spec] * order), 0)
        return self._terms(self.dispatcher.scope.plain.apply(bind_call(tracer.graph([found])), [x.handle, *captured]))[
            0
        ]

    def solve(
        self, name: str, trace: Callable[[Sequence[Spec]], Body], given: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        title = f"{name}, at {self._program.place(self.node)} of the formula"
        arguments = [*(x.handle for x in given), *([OdeOptions(**options)] if options else [])]
        found = _SOLVERS[name](self.dispatcher.scope.plain, lambda specs: _closure(trace(specs)), *arguments, title)
        return Term(self.dispatcher, found)

    def _terms(self, handles: Sequence[Handle]) -> list[Any]:
        return [Term(self.dispatcher, handle) for handle in handles]


def _closure(body: Body) -> Closure:
    graph = body.scope.tracer.graph([x.handle for x in body.results])
    return Closure(graph, list(body.scope.tracer.captured))
