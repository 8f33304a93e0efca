"""A function of flat vectors, with its derivatives: their graphs, and calls of them on a driver's thread."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tapewire.executor.compiler.routines import routine_for
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.spec import spec_of
from tapewire.executor.runtime.buffers import aligned_bytes
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.executor.runtime.kernels import Routine, finish, unless
from tapewire.frontends.formula.function import FormulaDefinition
from tapewire.gradients.functions.definition import Definition
from tapewire.gradients.functions.evaluation import single_value
from tapewire.gradients.functions.tracing import ConcreteFunction, Trace, Traceable
from tapewire.gradients.masks.step import Mode
from tapewire.gradients.tape import GradientTape
from tapewire.gradients.transforms.jacobians import Differentiator
from tapewire.solvers.host import BadStartError, Host
from tapewire.solvers.unknowns import Layout
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InvalidArgumentError, shown
from tapewire.wire.pauses import pause


class Recording(NamedTuple):
    """The function's call on a tape, whose sources are the vectors of unknowns."""

    of_tape: Differentiator
    value: Handle
    vectors: Sequence[Handle]
    # What the graph takes after those.
    extras: Sequence[Handle]
    # Issues a call of another emitter's graph, on the same vectors and these extras.
    again: Callable[["Emitter", Dispatcher, Sequence[Handle]], list[Handle]]

    def or_zeros(self, found: Handle | None, *shape: int) -> Handle:
        return found or self.of_tape.dispatcher.full(self.vectors[0].spec.with_shape(shape), 0)

    def require_scalar(self) -> None:
        if self.value.spec.rank:
            raise InvalidArgumentError(
                f"the value must be a scalar, but it has shape {list(self.value.spec.shape)}; sum it, or use fit "
                "if these are residuals."
            )


# Issues the results of a graph.
Emitter: TypeAlias = Callable[[Recording], Sequence[Handle]]


def with_value(call: Recording) -> list[Handle]:
    return [call.value]


def with_gradient(call: Recording) -> list[Handle]:
    call.require_scalar()
    (x,) = call.vectors
    return [call.value, call.or_zeros(call.of_tape.gradient([call.value], [x])[0], x.spec.size)]


def with_hessian(call: Recording) -> list[Handle]:
    (x,) = call.vectors
    return [call.value, call.or_zeros(call.of_tape.hessian(call.value, [x])[0], x.spec.size, x.spec.size)]


def with_jacobian(call: Recording) -> list[Handle]:
    """The value as a vector, and a matrix for each vector of unknowns."""
    size, blocks = call.value.spec.size, call.of_tape.jacobian(call.value, call.vectors, "auto")
    found = (call.or_zeros(block, size, x.spec.size) for block, x in zip(blocks, call.vectors, strict=True))
    reshape = call.of_tape.dispatcher.op
    matrices = [reshape("Reshape", y, shape=(size, x.spec.size)) for y, x in zip(found, call.vectors, strict=True)]
    return [reshape("Reshape", call.value, shape=size), *matrices]


class Asked(NamedTuple):
    """Which graph of a function."""

    emitter: Emitter
    # The parameters that each vector stands for.
    groups: tuple[tuple[str, ...], ...]
    # Statements of a formula, which end to end are then the value.
    reported: tuple[str, ...] = ()
    mode: Mode = Mode.UNMASKED
    # Whether the value is residuals, of which a complex one counts as two.
    residuals: bool = False


class Facts(NamedTuple):
    # Of the reported statements.
    layout: Layout
    # What the function itself warns of.
    warnings: list[str]


class Flattened(Traceable):
    """Takes the function's arguments, a vector in place of each group of them, and then any extras."""

    def __init__(self, function: Definition, asked: Asked) -> None:
        super().__init__(function.name, function.captures, function.chunk_bytes)
        self._function, self._asked = function.widened(), asked

    def emit(self, trace: Trace) -> tuple[list[Handle], Any]:
        function, asked, tape = self._function, self._asked, GradientTape()
        given = dict(zip(function.param_names, trace.arguments, strict=False))
        rest = trace.arguments[len(given) :]
        vectors, recording = rest[: len(asked.groups)], Dispatcher(trace.tracer, [tape])
        for vector, names in zip(vectors, asked.groups, strict=True):
            tape.watch(vector)
            layout = Layout({name: given[name].spec.shape for name in names})
            flat = Term(recording, vector)
            given |= {name: flat[layout.spans[name]].reshape(layout.shapes[name]).handle for name in names}
        if asked.reported:
            results = _statements(trace, recording, function, list(given.values()), asked.reported)
            for name, x in zip(asked.reported, results, strict=True):
                _require_real(f"the reported {shown(name)}", x)
            facts = Facts(Layout({name: x.spec.shape for name, x in zip(asked.reported, results, strict=True)}), [])
            value = op("ConcatV2", *(Term(recording, x).astype("float64").reshape(-1) for x in results)).handle
        else:
            value, warnings = single_value(trace, recording, function, list(given.values()))
            if asked.residuals and value.spec.is_complex:
                value = recording.op("Pack", recording.op("Real", value), recording.op("Imag", value))
            _require_real("the value", value)
            value, facts = recording.op("Cast", value, dtype="float64"), Facts(Layout({}), warnings or [])
        of_tape = Differentiator(trace.dispatcher, tape, asked.mode, self.chunk_bytes)
        again = functools.partial(self._again, trace)
        return list(asked.emitter(Recording(of_tape, value, vectors, rest[len(vectors) :], again))), facts

    def _again(self, trace: Trace, emitter: Emitter, dispatcher: Dispatcher, extras: Sequence[Handle]) -> list[Handle]:
        other = self._function.derived(Flattened, self._asked._replace(emitter=emitter))
        arguments = [*trace.arguments[: len(self._function.params) + len(self._asked.groups)], *extras]
        return trace.specialised(other, arguments).issue(dispatcher, arguments, trace)


def _require_real(what: str, x: Handle) -> None:
    if x.spec.is_complex:
        raise InvalidArgumentError(f"{what} must be real, but it is complex; take its real, its imag or its abs.")


def _statements(
    trace: Trace, dispatcher: Dispatcher, function: Definition, arguments: Sequence[Handle], names: Sequence[str]
) -> list[Handle]:
    if not isinstance(function, FormulaDefinition):
        raise InvalidArgumentError("'report' names statements of a formula, but this function has a body of commands.")
    return trace.specialised(function.reporting(names), arguments).issue(dispatcher, arguments, trace)[-len(names) :]


class Plan:
    """One graph, with the data that it is called on. It owns its scratch, so each thread needs its own."""

    def __init__(
        self,
        host: Host,
        concrete: ConcreteFunction,
        routine: Routine | None = None,
        check: Callable[[], None] = pause,
    ) -> None:
        """With no `routine`, each call takes the best there is. `check` may hold a call up, or end it by raising."""
        self._routine, self._check = routine, check
        self.facts: Facts = concrete.facts
        self.results = concrete.graph.output_specs[: concrete.returns]
        self._bound, self._host = concrete.bound, host
        self._before, self._after = ([np.asarray(x, order="C") for x in xs] for xs in (host.arguments, host.captured))
        self._arena = aligned_bytes(0)
        # A search keeps a few results, and works on copies of them.
        host.reserve("the derivatives", 4 * sum(x.nbytes for x in self.results) + routine_for(self._bound).temporaries)

    def inputs(self, *vectors: Array) -> list[Array]:
        return [*self._before, *vectors, *self._after]

    def __call__(self, *vectors: Array) -> list[Array]:
        self._check()
        routine, inputs = self._routine or routine_for(self._bound), self.inputs(*vectors)
        if routine.simple:
            return routine.call(inputs)[: len(self.results)]
        if routine.scratch > self._arena.size:
            self._host.reserve("the function's intermediates", routine.scratch - self._arena.size)
            self._arena = aligned_bytes(routine.scratch)
        outs = [np.empty(x.shape, x.dtype) if x.large else None for x in self._bound.outputs]
        work = unless(routine.run(inputs, outs, self._arena, self._host.budget), self._check, keep_inputs=False)  # type: ignore[arg-type]
        return (finish(work) or [])[: len(self.results)]


class Objective:
    """Calls a graph whose first result is the function's value, and whose others are derivatives.

    Masks change nothing that is finite, so they are traced only once a derivative turns out to need them.
    """

    def __init__(self, host: Host, asked: Asked, *like: Array) -> None:
        """`like` are arrays with the specs of those that it will be called on."""
        self._host, self._asked, self._specs = host, asked, [spec_of(x) for x in like]
        self._plan = self._traced(asked)
        self._masked: Plan | None = None
        self.facts, self.results = self._plan.facts, self._plan.results

    def _traced(self, asked: Asked) -> Plan:
        return Plan(self._host, self._host.plan(self._host.function.derived(Flattened, asked), self._specs))

    def strictly(self, *vectors: Array) -> list[Array]:
        """A failure, as of a solver or a lookup, is raised."""
        found = self._plan(*vectors)
        if self._plan is not self._masked and not are_finite(found[1:]) and are_finite(found[:1]):
            self._masked = self._masked or self._traced(self._asked._replace(mode=Mode.MASKED))
            if are_finite(found := self._masked(*vectors)):
                self._plan = self._masked
        return found

    def at_start(self, *vectors: Array) -> list[Array]:
        if not are_finite(found := self.strictly(*vectors)):
            raise BadStartError("the value or its gradient is not finite at the start.")
        return found

    def __call__(self, *vectors: Array) -> list[Array] | None:
        """None at a point where the function fails, or a result is not finite. A search takes such a step back."""
        try:
            found = self.strictly(*vectors)
        except InvalidArgumentError:
            return None
        return found if are_finite(found) else None


def are_finite(arrays: Sequence[Array]) -> bool:
    return all(np.isfinite(x).all() if x.ndim else math.isfinite(x) for x in arrays)
