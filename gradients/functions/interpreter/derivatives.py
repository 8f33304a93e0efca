"""The commands that ask a tape for derivatives."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

from tapewire.executor.compiler.passes.hints import Unmasked
from tapewire.executor.ir.graph import Graph, Tracer
from tapewire.executor.ir.graph_ops import bind_call
from tapewire.executor.ops.binding import bind_op
from tapewire.executor.ops.connectivity import OpLog
from tapewire.executor.ops.parallel import not_replicated, require_readable
from tapewire.executor.ops.spec import Spec, spec_of
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle
from tapewire.gradients.backward import Path, Steps, find_path, given, ones, walk
from tapewire.gradients.functions.interpreter.interpreter import Interpreter
from tapewire.gradients.functions.interpreter.names import Names
from tapewire.gradients.functions.replicas import replicated
from tapewire.gradients.indexed_slices import IndexedSlices, lookups_only
from tapewire.gradients.masks.step import Hazard, Mode
from tapewire.gradients.tape import GradientTape, release
from tapewire.gradients.totals import Totals
from tapewire.gradients.transforms.graphs import PartialGraph
from tapewire.gradients.transforms.jacobians import MaybeHandles
from tapewire.gradients.transforms.queries import DerivativeQuery, Kind
from tapewire.wire import commands
from tapewire.wire.errors import InvalidArgumentError, located, shown
from tapewire.wire.json.literals import read_literal
from tapewire.wire.json.parsing import as_literal
from tapewire.wire.replies import NullReason

_FREED_PER_TURN = 2048
# Ops that cost less than this on average are too small for masks to matter, beside the time to trace them again.
_TRACING_COST = 2000


class Derived(NamedTuple):
    """A derivative command's answers, as they were bound."""

    ids: Sequence[str]
    handles: MaybeHandles
    reasons: list[NullReason | None]


def derive(interpreter: Interpreter, command: commands.Derivative) -> Steps[Derived]:
    names, dispatcher, kind = interpreter.names, interpreter.dispatcher, cast(Kind, command.__struct_config__.tag)
    tape = interpreter.tapes.usable(command.tape)
    targets, sources = ([names.tensor(x) for x in ids] for ids in (command.targets, command.sources))
    if kind not in ("gradient", "jvp") and len(targets) != 1:
        raise InvalidArgumentError(f"{kind} takes one target, but {len(targets)} came.")
    if kind in ("hessian", "hvp") and targets[0].spec.rank:
        raise InvalidArgumentError(f"{kind} needs a scalar target, but its shape is {list(targets[0].spec.shape)}.")
    # A copy of the log, as explaining a null needs the entries' keys after the tape has been spent.
    query = DerivativeQuery(kind, OpLog(tape.entries, tape.seen, tape.watches_variables), targets, sources)
    specs = query.specs()
    if command.fetch:
        require_readable(f"a result of {kind} to fetch", *specs)
    ids = names.for_outputs(command.outputs, len(specs), kind)
    interpreter.environment.require(kind, sum(spec.nbytes for spec in specs), names.held_by(ids))

    with interpreter.tapes.differentiating(tape, command.record), _dropping() as found:
        if isinstance(command, commands.Gradient):
            found[:], token = yield from _eager_gradient(interpreter, command, tape, query)
        else:
            found[:] = _traced(interpreter, command, query, ids)
            token = _token(dispatcher, targets)
            if not tape.persistent:
                tape.close()
        fill = command.unconnected == "zero"
        reasons = [None if handle or fill else query.explain(i, found) for i, handle in enumerate(found)]
        results: list[Any] = []
        for handle, spec in zip(found, specs, strict=True):
            value = handle or (dispatcher.full(spec, 0) if fill else None)
            if isinstance(value, Handle):
                # Always a new tensor, as one rule's result may be another's; and one that fails if a target does.
                value = dispatcher.op("_After", value, token) if token else dispatcher.op("Identity", value)
            results.append(value)
        nulls = [name for name, result in zip(ids, results, strict=True) if not result and name in names.by_id]
        named = {name: result for name, result in zip(ids, results, strict=True) if result}
        interpreter.bind_results(list(named), list(named.values()), nulls)
    while tape.spent and len(query.tape.entries) > _FREED_PER_TURN:
        del query.tape.entries[-_FREED_PER_TURN:]
        yield
    return Derived(ids, results, reasons)


@contextmanager
def _dropping() -> Iterator[list[Handle | IndexedSlices | None]]:
    """A list for held tensors. They are dropped even if the queue refuses an op meanwhile."""
    held: list[Handle | IndexedSlices | None] = []
    try:
        yield held
    finally:
        for handle in filter(None, held):
            handle.drop()


def _eager_gradient(
    interpreter: Interpreter, command: commands.Gradient, tape: GradientTape, query: DerivativeQuery
) -> Steps[tuple[list[Handle | IndexedSlices | None], Handle | None]]:
    """The gradients, each held once, and a token if a target may yet fail. It frees what the tape saved as it goes."""
    dispatcher, targets, sources = interpreter.dispatcher, query.targets, query.sources
    weights = [None] * len(targets) if command.output_gradients is None else command.output_gradients
    seeds = _directions(interpreter.names, "output_gradients", weights, targets)
    wanted = {source.key for source in sources if source.spec.is_float}
    path = yield from find_path(tape.entries, [target.key for target in targets], wanted)
    token = _token(dispatcher, targets)
    # A table's lookups are left off the path: their indices, and their results' gradients, are its gradient.
    may_stay_slices = not (command.fetch or dispatcher.recorders or dispatcher.backend.strictly_ordered)
    tables = lookups_only(path, targets, sources) if may_stay_slices else {}
    if lookups := {entry.outputs[0]: entry.saved[0] for entries in tables.values() for entry in entries}:
        path = [step for step in path if step.entry.outputs[0] not in lookups]
    for indices in lookups.values():
        indices.hold()
    if not tape.persistent:
        _spend(tape, path)
    totals = Totals(dispatcher)

    def result(source: Handle) -> Handle | IndexedSlices | None:
        keys = (entry.outputs[0] for entry in tables.get(source.key, ()))
        parts = [(lookups[key], gradient) for key in keys if (gradient := totals.get(key))]
        return IndexedSlices.joined(source.spec, parts, token, dispatcher.backend) if parts else totals.get(source.key)

    try:
        for target, seed in zip(targets, seeds, strict=True):
            if target.spec.is_float:
                start = given(dispatcher, _as(dispatcher, seed, target)) if seed else ones(dispatcher, target)
                totals.seed(target.key, start)
        hazards = dict.fromkeys([*wanted, *lookups], Hazard.NONE)
        yield from walk(path, totals, hazards, Mode.MASKED, past_pole=False, consume=not tape.persistent)
        found = [result(source) for source in sources]
        for handle in filter(None, found):
            handle.hold()
    finally:
        totals.close()
        for indices in lookups.values():
            indices.drop()
    return found, token


def _spend(tape: GradientTape, path: Path) -> None:
    """Releases what is off the path. The walk releases the rest as it goes."""
    entries = tape.take_entries()
    if len(path) < len(entries):
        on_path = {id(step.entry) for step in path}
        release(entry for entry in entries if id(entry) not in on_path)


def _traced(
    interpreter: Interpreter, command: commands.Derivative, query: DerivativeQuery, ids: Sequence[str]
) -> MaybeHandles:
    """The answers, each held once. They are one graph, so their size is checked before anything is computed."""
    directions: MaybeHandles = []
    if isinstance(command, commands.Jvp | commands.Hvp):
        directions = _directions(interpreter.names, "tangents", command.tangents, query.sources)
    elif isinstance(command, commands.Jacobian):
        query = query._replace(direction=command.mode)

    def traced(mode: Mode) -> tuple[PartialGraph, list[Handle]]:
        tracer = Tracer()
        inner = Dispatcher(tracer)
        pairs = zip(directions, query.sources, strict=False)
        tangents = [_as(inner, tangent, x) if tangent else inner.full(x.spec, 0) for tangent, x in pairs]
        asked = query._replace(moved=query.sources, tangents=tangents)
        return PartialGraph.of(tracer, asked.trace(inner, interpreter.environment.chunk_bytes, mode)), tracer.captured

    graph, inputs = traced(Mode.MASKED)
    if not directions and _is_worth_unmasking(graph.graph):
        (unmasked, present), read = traced(Mode.UNMASKED)
        places = {handle: i for i, handle in enumerate(inputs)}
        if present == graph.present and places.keys() >= set(read):
            graph.graph.notes[Unmasked] = Unmasked(unmasked, [places[handle] for handle in read])
    interpreter.dispatcher.backend.admit(bind_call(graph.graph), [], interpreter.names.held_by(ids))
    found = graph.call(interpreter.dispatcher, inputs)
    for handle in filter(None, found):
        handle.hold()
    return found


def _is_worth_unmasking(graph: Graph) -> bool:
    return bool(graph.outputs) and not graph.parallel and graph.cost > _TRACING_COST * graph.size


def _token(dispatcher: Dispatcher, targets: Sequence[Handle]) -> Handle | None:
    unsure = [target for target in targets if target.waiters is not None or target.error is not None]
    if not unsure:
        return None
    return dispatcher.backend.apply(bind_op("_Done", [target.spec for target in unsure]), unsure)[0]


def _as(dispatcher: Dispatcher, direction: Handle, like: Handle) -> Handle:
    if like.spec.shards:
        direction = replicated(dispatcher, direction, len(like.spec.shards))
    return direction if direction.spec is like.spec else dispatcher.op("Cast", direction, dtype=like.spec.dtype_name)


def _directions(names: Names, field: str, operands: Sequence[Any], likes: Sequence[Handle]) -> MaybeHandles:
    """Output gradients or tangents: an id, a literal or null for each tensor, in that tensor's shape."""
    if len(operands) != len(likes):
        raise InvalidArgumentError(f"'{field}' must have {len(likes)} entries, but it has {len(operands)}.")
    return [
        None if operand is None else _direction(names, f"{field}[{i}]", operand, like.spec)
        for i, (operand, like) in enumerate(zip(operands, likes, strict=True))
    ]


def _direction(names: Names, place: str, operand: Any, like: Spec) -> Handle:
    with located(place):
        if isinstance(operand, str):
            handle = names.tensor(operand)
        else:
            array = read_literal(as_literal(operand), like.dtype if like.is_float else None)
            handle = Handle(spec_of(array), CONSTANT_KEY, array)
        if like.shards and not handle.spec.shards and isinstance(operand, str):
            raise not_replicated(shown(operand))
        if not like.shards:
            require_readable("it", handle.spec)
        for k in range(len(like.shards) or 1):
            if (shape := handle.spec.on(k).shape) != like.on(k).shape:
                raise InvalidArgumentError(f"the shape is {list(shape)}, but must be {list(like.on(k).shape)}.")
    return handle
