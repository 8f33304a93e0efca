"""The host of a formula on the service, with its calls, transforms and solvers."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tapewire.executor.ir.graph import Tracer
from tapewire.executor.ir.graph_ops import bind_call
from tapewire.executor.ops.spec import Spec, derivative_spec
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.frontends.formula import habits, syntax
from tapewire.frontends.formula.graph_host import GraphHost, closure_of
from tapewire.frontends.formula.lowering.host import Body
from tapewire.frontends.formula.lowering.indexing import FROM_ZERO
from tapewire.frontends.formula.syntax import Program, SyntaxNode
from tapewire.gradients.functions.interpreter.calls import arguments_for
from tapewire.gradients.functions.tracing import Trace
from tapewire.gradients.implicit.ode import OdeOptions, ode
from tapewire.gradients.implicit.quadrature import integrate
from tapewire.gradients.implicit.roots import minimize, root
from tapewire.gradients.masks.step import Mode
from tapewire.gradients.transforms.batching.batcher import Batchable
from tapewire.gradients.transforms.batching.chunks import mapped
from tapewire.gradients.transforms.graphs import replayed
from tapewire.gradients.transforms.jacobians import Differentiator
from tapewire.wire.errors import InvalidArgumentError, TapewireError
from tapewire.wire.pauses import paced

_SOLVERS: dict[str, Callable[..., Handle]] = {"ode": ode, "root": root, "minimize": minimize, "integrate": integrate}


def _located(program: Program, node: SyntaxNode, error: TapewireError) -> TapewireError:
    return program.locate(node, syntax.with_remedy(error, FROM_ZERO if isinstance(node, syntax.Index) else None))


class TraceHost(GraphHost):
    """Close it once the formula is traced."""

    def __init__(self, trace: Trace, program: Program, functions: Sequence[str]) -> None:
        super().__init__(trace, lambda: functools.partial(_located, program, self.node))
        self.functions = functions
        self.warnings: list[str] = []
        self._program = program
        self._sources: dict[Handle, Handle] = {}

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

    def each(self, body: Body, rows: Sequence[Any], at_once: bool) -> list[Any]:
        """A batch is quicker than a loop, but its ops no longer know their places in the text."""
        graph, captured = closure_of(body)
        # A row that is not read gives only a length, so the result can be known ahead without it.
        read = {slot for step in paced(graph.steps) for slot in step.inputs}.union(graph.outputs)
        rows = [x if slot in read else x.full(x._spec, 0) for x, slot in zip(rows, graph.inputs, strict=False)]
        if graph.may_fail and not at_once:
            return self.scan(body, [], rows)
        inputs = [*(Batchable(x.handle, True) for x in rows), *(Batchable(x, False) for x in captured)]
        return self._terms(mapped(self.dispatcher.scope.plain, graph, inputs, self.trace.chunk_bytes))

    def derivative(self, body: Body, x: Any, order: int) -> Any:
        (graph, captured), tracer = closure_of(body), Tracer()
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
        found = _SOLVERS[name](self.dispatcher.scope.plain, lambda specs: closure_of(trace(specs)), *arguments, title)
        return Term(self.dispatcher, found)
