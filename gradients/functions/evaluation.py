"""A function's value and derivatives at a point, or at many, as one graph."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tapewire.executor.ops.notation import conjugated, op, real_part
from tapewire.executor.ops.parallel import require_readable
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.functions.definition import Definition
from tapewire.gradients.functions.tracing import Trace, Traceable, value_of
from tapewire.gradients.masks.step import Mode
from tapewire.gradients.sparsity.colouring import PassCounts
from tapewire.gradients.sparsity.passes import Seeding, hessian_entries, jacobian_entries
from tapewire.gradients.tape import GradientTape
from tapewire.gradients.transforms.batching.batcher import Batchable
from tapewire.gradients.transforms.batching.chunks import mapped
from tapewire.gradients.transforms.jacobians import Differentiator
from tapewire.gradients.transforms.queries import DerivativeQuery, Kind
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InvalidArgumentError, shown, suggestion
from tapewire.wire.pauses import paced
from tapewire.wire.replies import Evaluated

_ARRAYS_OF_A_COLOURING = 3


class Wanted(NamedTuple):
    """What a `/grad` request asks for, apart from the numbers."""

    wrt: tuple[str, ...]
    hessian: bool = False
    # The names that have a direction, if one was given.
    along: tuple[str, ...] | None = None
    weighted: bool = False
    # The parameters that have a value for each point, along their first axis.
    stacked: tuple[int, ...] = ()
    # Which of the function's outputs, if it may have several.
    output: int | None = None
    mode: Mode = Mode.MASKED
    # For a sparse answer: the passes of the Jacobian, and then of the Hessian if that is wanted.
    passes: tuple[PassCounts, ...] = ()

    def reply(self, arrays: Iterator[Array]) -> Evaluated:
        reply = Evaluated(next(arrays), {name: next(arrays) for name in self.wrt})
        if self.hessian:
            reply.hessian = {a: {b: next(arrays) for b in self.wrt} for a in self.wrt}
        if self.along is not None:
            reply.jvp = next(arrays)
            reply.hvp = dict(zip(self.wrt, arrays, strict=False)) or None
        return reply


def single_value(
    trace: Trace, dispatcher: Dispatcher, function: Definition, arguments: Sequence[Handle], output: int | None = None
) -> tuple[Handle, Any]:
    """With the function's facts."""
    call = trace.specialised(function, arguments)
    if output is None and call.returns != 1:
        remedy = "; with /grad, choose one by 'output', from 0" if call.returns and function.name else ""
        raise InvalidArgumentError(
            f"a gradient needs a function of one output, but this one has {call.returns}{remedy}."
        )
    if output is not None and output >= call.returns:
        raise InvalidArgumentError(f"'output' is {output}, but the function has {call.returns}, counted from 0.")
    if written := call.written_variables():
        raise InvalidArgumentError(
            f"the function {function.name!r} writes the variable {written[0].name!r}, and this request must "
            "change nothing; run it with Call."
        )
    require_readable("the function's value", call.bound.outputs[output or 0])
    return call.issue(dispatcher, arguments, trace)[output or 0], call.facts


def source_named(trace: Trace, function: Definition, given: Mapping[str, Handle], name: str) -> Handle:
    """A parameter, or a tensor or variable that the function names."""
    if name not in given and name not in function.named:
        known = [*given, *function.named]
        raise InvalidArgumentError(f"there is no input {shown(name)} to differentiate for{suggestion(name, known)}")
    source = given[name] if name in given else value_of(trace.local(function.named[name]))
    require_readable(shown(name), source.spec)
    if not source.spec.is_float:
        raise InvalidArgumentError(f"{shown(name)} is {source.spec.dtype}, and only floats have gradients.")
    return source


class Recorded(NamedTuple):
    """A function's call on a tape. The `target` is its value, weighted and summed if there is an output gradient."""

    tape: GradientTape
    value: Handle
    target: Handle
    sources: list[Handle]
    moved: list[Handle]
    tangents: list[Handle]
    facts: Any


class EvaluatorFacts(NamedTuple):
    """Which of the gradients are null, and what the function itself warns of."""

    nulls: list[bool]
    warnings: list[str]


def recorded(trace: Trace, function: Definition, wanted: Wanted, arguments: Sequence[Handle]) -> Recorded:
    """The arguments are the parameters, then the directions, then the output gradient."""
    plain = trace.dispatcher
    given = dict(zip(function.param_names, arguments, strict=False))
    extras = arguments[len(given) :]
    sources = [source_named(trace, function, given, name) for name in paced(wanted.wrt)]
    moved = [source_named(trace, function, given, name) for name in wanted.along or ()]
    tangents = [
        _like(plain, f"direction[{name!r}]", t, x)
        for name, t, x in zip(wanted.along or (), extras, moved, strict=False)
    ]
    tape = GradientTape()
    for source in sources + moved:
        tape.watch(source)
    recording = Dispatcher(trace.tracer, [tape])
    trace.tracer.hidden.update(sources + moved)
    value, facts = single_value(trace, recording, function, list(given.values()), wanted.output)
    target = value
    if wanted.weighted:
        weights = _like(plain, "output_gradient", extras[-1], value)
        target = op("Sum", real_part(conjugated(Term(recording, weights)) * Term(recording, value))).handle
    if wanted.hessian and target.spec.rank:
        raise InvalidArgumentError(
            f"a Hessian needs a scalar value, but this one has shape {list(value.spec.shape)}; "
            "sum it, or give an output_gradient."
        )
    return Recorded(tape, value, target, sources, moved, tangents, facts)


class Evaluator(Traceable):
    """A function together with its derivatives. It takes what `recorded` does, then the arrays of any colourings.

    A sparse Jacobian, or Hessian, is one result: the vector of its entries.
    """

    def __init__(self, function: Definition, wanted: Wanted) -> None:
        super().__init__(function.name, function.captures, function.chunk_bytes)
        self._function = function
        self._wanted = wanted

    def emit(self, trace: Trace) -> tuple[list[Handle], Any]:
        return self._at_each_point(trace) if self._wanted.stacked else self._at_one_point(trace)

    def _at_each_point(self, trace: Trace) -> tuple[list[Handle], Any]:
        stacked, given = self._wanted.stacked, [*trace.arguments, *trace.values()]
        rows = [x.spec.row() if i in stacked else x.spec for i, x in enumerate(trace.arguments)]
        ask = trace.asking(self, [None if i in stacked else x for i, x in enumerate(trace.arguments)])
        call = self._function.derived(Evaluator, self._wanted._replace(stacked=())).specialised(tuple(rows), ask)
        # Every point sees the same random draws, so that they are values of one function.
        body = call.graph.with_ends(call.graph.inputs, call.graph.outputs[: call.returns])
        inputs = [Batchable(x, i in stacked) for i, x in enumerate(given)]
        return mapped(trace.dispatcher, body, inputs, self.chunk_bytes), call.facts

    def _at_one_point(self, trace: Trace) -> tuple[list[Handle], Any]:
        wanted, plain = self._wanted, trace.dispatcher
        count = len(trace.arguments) - _ARRAYS_OF_A_COLOURING * len(wanted.passes)
        call = recorded(trace, self._function, wanted, trace.arguments[:count])
        tape, value, target, sources, moved, tangents, warnings = call
        results, queries = [value], []
        is_real_scalar = not (target.spec.rank or target.spec.is_complex)
        if wanted.passes:
            of_tape, arrays = Differentiator(plain, tape, wanted.mode, self.chunk_bytes), trace.arguments[count:]
            seedings = [
                Seeding(n, *arrays[_ARRAYS_OF_A_COLOURING * k :][:_ARRAYS_OF_A_COLOURING])
                for k, n in enumerate(wanted.passes)
            ]
            results.append(jacobian_entries(of_tape, [target], sources, seedings[0]))
            results += [hessian_entries(of_tape, target, sources, seeding) for seeding in seedings[1:]]
        else:
            kinds: list[Kind] = ["jacobian" if sources and not is_real_scalar else "gradient", "hessian"]
            queries = [DerivativeQuery(kind, tape, [target], sources) for kind in kinds[: 1 + wanted.hessian]]
        if wanted.along is not None:
            queries.append(DerivativeQuery("jvp", tape, [value], moved, moved, tangents))
            if is_real_scalar:
                queries.append(DerivativeQuery("hvp", tape, [target], sources, moved, tangents))
        answers = [query.trace(plain, self.chunk_bytes, wanted.mode) for query in queries]
        for query, found in zip(queries, answers, strict=True):
            results += [handle or plain.full(spec, 0) for handle, spec in zip(found, query.specs(), strict=True)]
        return results, EvaluatorFacts([x is None for found in answers[:1] for x in found], warnings or [])


def _like(dispatcher: Dispatcher, place: str, given: Handle, like: Handle) -> Handle:
    require_readable(place, given.spec)
    if given.spec.shape != like.spec.shape:
        raise InvalidArgumentError(
            f"{place} has shape {list(given.spec.shape)}, but must have {list(like.spec.shape)}."
        )
    return dispatcher.op("Cast", given, dtype=like.spec.dtype_name if like.spec.is_float else "float64")
