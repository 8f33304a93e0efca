"""Takes out of a branch or a loop what is unchanged, what is the same in every turn, and what nothing reads."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from tapewire.executor.ir.graph import Graph, Step, Tracer
from tapewire.executor.ir.graph_ops import IF, bind_if, loop_of
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.wire.dtypes import Array
from tapewire.wire.pauses import paced

Simplify: TypeAlias = Callable[[Graph], Graph]
# A note on a branch or a loop that `tidied` has made: the function that simplified its graphs.
TIDY = "tidy"


@cached_in_notes
def tidied(bound: BoundOp, simplify: Simplify) -> Graph:
    """A graph that can stand in for the op."""
    return _tidied_if(bound, simplify) if bound.op is IF else _tidied_loop(bound, simplify)


def _tidied_if(bound: BoundOp, simplify: Simplify) -> Graph:
    """An input that both branches return goes around them."""
    tracer, (then, otherwise) = Tracer(), map(simplify, bound.attrs.values())
    inputs = [tracer.placeholder(spec) for spec in bound.inputs]
    results = dict(zip(zip(then.inputs, otherwise.inputs, strict=True), inputs[1:], strict=True))
    pairs = list(zip(then.outputs, otherwise.outputs, strict=True))
    chosen = [pair for pair in dict.fromkeys(pairs) if pair not in results]
    if len(chosen) < len(pairs):
        then, otherwise = (x.with_ends(x.inputs, [pair[i] for pair in chosen]) for i, x in enumerate((then, otherwise)))
    rest = bind_if(then, otherwise)
    rest.notes[TIDY] = simplify
    results.update(zip(chosen, tracer.apply(rest, inputs), strict=True))
    return tracer.graph([results[pair] for pair in pairs])


def _tidied_loop(bound: BoundOp, simplify: Simplify) -> Graph:
    """A carry that never changes is passed whole, and so is what the body derives from whole inputs alone."""
    tracer, loop = Tracer(), loop_of(bound)
    body, whole = simplify(loop.body), loop.carries + loop.rows
    inputs = [tracer.placeholder(spec) for spec in bound.inputs]
    given = dict(zip(body.inputs, inputs, strict=False))
    moving = [k for k in range(loop.carries) if body.outputs[k] != body.inputs[k] or (loop.is_while and k == 0)]
    changing = [*(body.inputs[k] for k in moving), *body.inputs[loop.carries : whole]]
    same = [slot for slot in body.inputs if slot not in set(changing)]

    fixed, before, inside = {*same, *body.constants}, [], []
    for step in paced(body.steps):
        # A loop that has no turn must not fail.
        if invariant := fixed.issuperset(step.inputs) and (loop.surely_turns or not step.bound.may_fail):
            fixed.update(step.outputs)
            before.append(step)
        if not invariant or step.bound.op.name == "BroadcastTo":  # free, and its readers can look through it
            inside.append(step)
    outputs = [*(body.outputs[k] for k in moving), *body.outputs[loop.carries :]]
    known = {*body.inputs, *body.constants, *(slot for step in inside for slot in step.outputs)}
    passed = sorted({slot for step in inside for slot in step.inputs}.union(outputs) - known)
    hoisted = Graph(body.specs, same, body.constants, before, passed)
    given.update(zip(passed, hoisted.replay(Dispatcher(tracer), [given[slot] for slot in same]), strict=True))

    if before or len(moving) < loop.carries:
        body = Graph(body.specs, [*changing, *same, *passed], body.constants, inside, outputs, body.footprint)
    rest = loop._replace(body=body, carries=len(moving)).bound()
    rest.notes[TIDY] = simplify
    results = tracer.apply(rest, [*(given[slot] for slot in body.inputs), *inputs[len(loop.body.inputs) :]])
    final = dict(zip(moving, results, strict=False))
    return tracer.graph([*(final.get(k, inputs[k]) for k in range(loop.carries)), *results[len(moving) :]])


def whole_inputs(bound: BoundOp) -> range:
    """The positions of the inputs that a branch, or every turn of a loop, gets as they are."""
    if bound.op is IF:
        return range(1, len(bound.inputs))
    loop = loop_of(bound)
    return range(loop.carries + loop.rows, len(loop.body.inputs))


def with_constants(bound: BoundOp, given: Mapping[int, Array]) -> BoundOp:
    """The op without these whole inputs, which its graphs hold instead."""

    def holding(graph: Graph, first: int) -> Graph:
        inputs = [slot for i, slot in enumerate(graph.inputs, first) if i not in given]
        constants = graph.constants | {graph.inputs[i - first]: array for i, array in given.items()}
        return Graph(graph.specs, inputs, constants, graph.steps, graph.outputs, graph.footprint)

    if bound.op is IF:
        return bind_if(*(holding(branch, 1) for branch in bound.attrs.values()))
    loop = loop_of(bound)
    return loop._replace(body=holding(loop.body, 0)).bound()


def pruned(step: Step, live: set[int], simplify: Simplify) -> Step:
    """Without the outputs that are not live, and then the inputs that it does not read."""
    return _pruned_if(step, live, simplify) if step.bound.op is IF else _pruned_loop(step, live, simplify)


def _keeping(graph: Graph, outputs: Sequence[int], simplify: Simplify) -> Graph:
    whole = len(outputs) == len(graph.outputs)
    return simplify(graph if whole else graph.with_ends(graph.inputs, [graph.outputs[k] for k in outputs]))


def _read_inputs(graph: Graph, outputs: Iterable[int]) -> set[int]:
    """The positions of the inputs that these outputs need, or a step that may fail."""
    live = {graph.outputs[k] for k in outputs}
    for step in paced(reversed(graph.steps)):
        if step.bound.may_fail or not live.isdisjoint(step.outputs):
            live.update(step.inputs)
    return {i for i, slot in enumerate(graph.inputs) if slot in live}


def _taking(graph: Graph, inputs: Sequence[int]) -> Graph:
    whole = len(inputs) == len(graph.inputs)
    return graph if whole else graph.with_ends([graph.inputs[i] for i in inputs], graph.outputs)


def _pruned_if(step: Step, live: set[int], simplify: Simplify) -> Step:
    wanted = [k for k, slot in enumerate(step.outputs) if slot in live]
    branches = [_keeping(branch, wanted, simplify) for branch in step.bound.attrs.values()]
    needed = sorted({i for branch in branches for i in _read_inputs(branch, range(len(wanted)))})
    reads = (step.inputs[0], *(step.inputs[i + 1] for i in needed))
    bound = bind_if(*(_taking(branch, needed) for branch in branches))
    return Step(bound, reads, tuple(step.outputs[k] for k in wanted))


def _pruned_loop(step: Step, live: set[int], simplify: Simplify) -> Step:
    loop = loop_of(step.bound)
    body, results = loop.body, len(loop.body.outputs)
    kept = {k for k in range(results) if step.outputs[k] in live or (loop.is_while and k == 0)}
    while more := {i for i in _read_inputs(body, kept) if i < loop.carries} - kept:
        kept |= more
    wanted = sorted(kept)
    body = _keeping(body, wanted, simplify)
    needed = sorted(_read_inputs(body, range(len(wanted))).union(k for k in wanted if k < loop.carries))
    carries = sum(k < loop.carries for k in wanted)
    rows = sum(loop.carries <= i < loop.carries + loop.rows for i in needed)
    bound = loop._replace(body=_taking(body, needed), carries=carries, rows=rows).bound()
    reads = (*(step.inputs[i] for i in needed), *step.inputs[len(body.inputs) :])
    return Step(bound, reads, (*(step.outputs[k] for k in wanted), *step.outputs[results:]))
