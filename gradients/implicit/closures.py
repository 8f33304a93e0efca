"""A user's function as a graph, and the means to write a solver's loops and rules around it."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tapewire.executor.compiler.passes.simplify import simplified
from tapewire.executor.ir.graph import Graph, Tracer
from tapewire.executor.ir.graph_ops import bind_call, bind_while
from tapewire.executor.ops.control import solver_result
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.parallel import require_readable
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.backward import given
from tapewire.gradients.masks.algebra import Cotangent
from tapewire.gradients.masks.step import GradientRequest, Hazard, Mode, TangentRequest
from tapewire.gradients.transforms.batching.chunks import MOST_CHUNK_BYTES
from tapewire.gradients.transforms.bodies import inlined
from tapewire.gradients.transforms.custom import CustomRule, CustomRules, Flags
from tapewire.gradients.transforms.graphs import PartialGraph, pull_back, replayed
from tapewire.gradients.transforms.jacobians import Differentiator
from tapewire.gradients.transforms.tangents import push_forward
from tapewire.wire.dtypes import FLOAT64

Terms: TypeAlias = Sequence[Term]
MaybeTerms: TypeAlias = Sequence[Term | None]
State = TypeVar("State", bound=tuple[Any, ...])
# Solvers count their own steps, so that they can say what went wrong.
_UNLIMITED = 2**62


class Closure(NamedTuple):
    """A function, traced. Its graph takes the arguments, and then what it closes over."""

    graph: Graph
    captured: Sequence[Handle]


# Traces the user's function for arguments of these specs.
Tracing: TypeAlias = Callable[[Sequence[Spec]], Closure]


def closure_of(
    dispatcher: Dispatcher, tracing: Tracing, arguments: Sequence[Spec], shape: tuple[int, ...] | None, name: str
) -> tuple[Graph, list[Term]]:
    """The function's graph, with one result of this shape in its last argument's dtype; and what it closes over.

    A complex tensor among those comes as its two parts, so that a solver's rules meet only real numbers.
    """
    graph, captured = tracing(arguments)
    require_readable(f"what the function of {name} reads or gives", *graph.input_specs, *graph.output_specs)

    def conformed(*inputs: Term) -> list[Any]:
        given = iter(inputs)
        joined = [op("Complex", next(given), next(given)) if x.is_complex else next(given) for x in graph.input_specs]
        results = call(graph, *joined)
        found = solver_result(name, specs_of(results), shape)
        whole = op("Pack", *results) if len(results) > 1 else results[0]
        dtype = arguments[-1].dtype
        return [(whole if whole.dtype == dtype else whole.astype(dtype)).reshape(found)]

    outer = [part for x in captured for part in _real_parts(Term(dispatcher, x))]
    return inlined(traced(conformed, [*arguments, *specs_of(outer)])), outer


def _real_parts(x: Term) -> list[Term]:
    return [op("Real", x), op("Imag", x)] if x._spec.is_complex else [x]


def specs_of(terms: Iterable[Term]) -> list[Spec]:
    return [x.handle.spec for x in terms]


def traced(function: Callable[..., Iterable[Term]], specs: Iterable[Spec]) -> Graph:
    """The graph of a function of terms, which uses no others than it is given."""
    tracer = Tracer()
    dispatcher = Dispatcher(tracer)
    return tracer.graph([y.handle for y in function(*(Term(dispatcher, tracer.placeholder(x)) for x in specs))])


def issue(bound: BoundOp, *inputs: Term) -> list[Any]:
    dispatcher = inputs[0].dispatcher
    return [Term(dispatcher, y) for y in dispatcher.apply(bound, [x.handle for x in inputs])]


def call(graph: Graph, *inputs: Term) -> list[Any]:
    return issue(bind_call(graph), *inputs)


def undifferentiated(function: Callable[..., Iterable[Term]], *inputs: Term) -> list[Any]:
    """The function's results, with no derivatives. It is one op to the transforms, which need not trace it again."""
    graph = simplified(traced(function, specs_of(inputs)))
    return issue(bind_call(graph, CustomRules()), *(op("StopGradient", x) for x in inputs))


def constant(beside: Term, value: Any, dtype: Any = FLOAT64) -> Any:
    return beside._op("Identity", ({"value": value, "dtype": str(dtype)},), None)


def repeat(turn: Callable[..., State], state: State, fixed: Terms) -> State:
    """Replaces a named tuple of terms by `turn(state, *fixed)`, while its first field is true."""
    kind, count = type(state), len(state)
    body = traced(lambda *xs: turn(kind(*xs[:count]), *xs[count:]), specs_of([*state, *fixed]))
    return kind(*issue(bind_while(body, _UNLIMITED), *state, *fixed)[:count])


def choose(condition: Term, then: Any, otherwise: Any) -> Any:
    return op("SelectV2", condition, then, otherwise)


def required(x: Term, ok: Term, message: str, at: Term) -> Any:
    """x, unless the solver has failed. `{}` in the message stands for `at`."""
    return op("_Require", x, ok, at.astype(FLOAT64), message=message)


def _tracer(dispatcher: Dispatcher) -> Tracer:
    assert isinstance(dispatcher.backend, Tracer)
    return dispatcher.backend


def linearised(graph: Graph, inputs: Terms, positions: Sequence[int]) -> list[Any]:
    """A graph's one result, then its Jacobian for each of these inputs."""
    dispatcher = inputs[0].dispatcher
    watched = [i in positions for i in range(len(inputs))]
    tape, known, (result,) = replayed(_tracer(dispatcher), graph, [x.handle for x in inputs], watched)
    sources = [known[i] for i in positions]
    blocks = Differentiator(dispatcher, tape, Mode.MASKED, MOST_CHUNK_BYTES).jacobian(result, sources, "auto")
    zeros = (x.spec.with_shape(result.spec.shape + x.spec.shape) for x in sources)
    found = [block or dispatcher.full(spec, 0) for block, spec in zip(blocks, zeros, strict=True)]
    return [Term(dispatcher, x) for x in (result, *found)]


def vjp(graph: Graph, inputs: Terms, gradient: Term, needs: Sequence[bool]) -> list[Any]:
    """For a graph of one result: the gradient of each needed input, or None."""
    dispatcher, request = inputs[0].dispatcher, GradientRequest.plain([True], needs)
    found = pull_back(_tracer(dispatcher), graph, [x.handle for x in inputs], [Cotangent(gradient)], request)
    return [g and Term(dispatcher, g.value.handle) for g in found]


def jvp(graph: Graph, inputs: Terms, tangents: MaybeTerms, mode: Mode = Mode.MASKED) -> tuple[list[Any], list[Any]]:
    """The graph's results, and their tangents. A tangent's zeros stand still."""
    dispatcher = inputs[0].dispatcher
    ts = [None if t is None else given(dispatcher, t.handle, mode) for t in tangents]
    request = TangentRequest.of(ts, [t is not None for t in ts], mode, Hazard.NONE)
    results, found = push_forward(_tracer(dispatcher), graph, [x.handle for x in inputs], ts, request)
    moved = [t.value.handle if t else dispatcher.full(y.spec, 0) for t, y in zip(found, results, strict=True)]
    return [Term(dispatcher, y) for y in results], [Term(dispatcher, t) for t in moved]


def bind_solver(
    graph: Graph, gradient: Callable[[Terms, Term, Flags], MaybeTerms], tangent: Callable[[Terms, MaybeTerms], Term]
) -> BoundOp:
    """A Call of a graph of one result, with these rules. Each is given the inputs, and then its seeds."""

    def custom(specs: Sequence[Spec], rule: Callable[[Terms, MaybeTerms, Flags], MaybeTerms]) -> CustomRule:
        @functools.cache
        def trace(_: Graph, present: Flags, needs: Flags) -> PartialGraph:
            tracer = Tracer()
            dispatcher = Dispatcher(tracer)
            inputs = [Term(dispatcher, tracer.placeholder(x)) for x in graph.input_specs]
            pairs = zip(specs, present, strict=True)
            seeds = [Term(dispatcher, tracer.placeholder(x)) if here else None for x, here in pairs]
            return PartialGraph.of(tracer, [None if y is None else y.handle for y in rule(inputs, seeds, needs)])

        return trace

    backward = custom(graph.output_specs, lambda inputs, gs, needs: gradient(inputs, gs[0], needs))  # type: ignore[arg-type]
    return bind_call(graph, CustomRules(backward, custom(graph.input_specs, lambda xs, ts, _: [tangent(xs, ts)])))
