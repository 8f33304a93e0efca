"""Makes one branch or loop of two that do the same work.

A derivative rule issues the forward loop again, with more results. Merged with the first, it costs only those.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from tapewire.executor.compiler.passes.loops.tidying import Simplify
from tapewire.executor.ir.graph import Graph, Step
from tapewire.executor.ir.graph_ops import CALL, IF, TURNS, bind_if, loop_of
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import Spec


class Merged(NamedTuple):
    """One op for two. `first` and `second` are the positions of their outputs among its own."""

    bound: BoundOp
    reads: Sequence[int]
    first: Sequence[int]
    second: Sequence[int]


def kinship(step: Step) -> list[Hashable]:
    """Two steps are worth a try if they have one of these keys in common: they go the same way, from the same value."""
    if step.bound.op is IF:
        return [(IF, step.inputs[0], slot) for slot in step.inputs[1:]]
    loop = loop_of(step.bound)
    trips: list[Hashable] = [("length", loop.length, loop.length is TURNS)]
    if loop.is_while:
        trips = [("while", step.inputs[0], loop.max_iterations), *(("count", slot) for slot in step.outputs[-1:])]
    elif loop.length is None:
        trips = [("count", step.inputs[-1])]
    return [(trip, loop.reverse, slot) for trip in trips for slot in step.inputs[: loop.carries]]


def operands(step: Step) -> Sequence[int]:
    """What must be there before a step that this one joins. That leaves out a count, which the two share."""
    return step.inputs if step.bound.op is IF else step.inputs[: len(loop_of(step.bound).body.inputs)]


def merged(first: Step, second: Step, simplify: Simplify) -> Merged | None:
    """For steps that are akin. The second's outputs are not looked at."""
    return _merged_ifs(first, second, simplify) if first.bound.op is IF else _merged_loops(first, second, simplify)


def _numbered(keys: Iterable[Hashable]) -> list[int]:
    """For each key, the position at which it first comes."""
    seen: dict[Hashable, int] = {}
    return [seen.setdefault(key, i) for i, key in enumerate(keys)]


def _side_by_side(graphs: Sequence[Graph], picks: Sequence[Sequence[int]], inputs: Sequence[Spec]) -> Graph:
    """Calls each graph on its picks of the inputs, and gives all the results."""
    specs, steps = list(inputs), []
    for graph, reads in zip(graphs, picks, strict=True):
        call = BoundOp(CALL, {"graph": graph, "custom": None}, graph.input_specs)
        steps.append(Step(call, tuple(reads), tuple(range(len(specs), len(specs) + len(graph.outputs)))))
        specs += graph.output_specs
    return Graph(specs, range(len(inputs)), {}, steps, range(len(inputs), len(specs)))


def _with_ends(graph: Graph, inputs: Iterable[int], outputs: Iterable[int]) -> Graph:
    return graph.with_ends([graph.inputs[i] for i in inputs], [graph.outputs[k] for k in outputs])


def _positions(kept: Iterable[int]) -> Mapping[int, int]:
    return {old: new for new, old in enumerate(kept)}


def _merged_ifs(first: Step, second: Step, simplify: Simplify) -> Merged:
    reads, specs = [*first.inputs[1:], *second.inputs[1:]], first.bound.inputs[1:] + second.bound.inputs[1:]
    same, split, count = _numbered(reads), len(first.inputs) - 1, len(first.outputs)
    pairs = zip(first.bound.attrs.values(), second.bound.attrs.values(), strict=True)
    then, otherwise = (simplify(_side_by_side(pair, [same[:split], same[split:]], specs)) for pair in pairs)
    equal = _numbered(zip(then.outputs, otherwise.outputs, strict=True))
    inputs, outputs = sorted(set(same)), _positions(sorted({*range(count), *equal}))
    bound = bind_if(_with_ends(then, inputs, outputs), _with_ends(otherwise, inputs, outputs))
    return Merged(
        bound, [first.inputs[0], *(reads[i] for i in inputs)], range(count), [outputs[k] for k in equal[count:]]
    )


def _merged_loops(first: Step, second: Step, simplify: Simplify) -> Merged | None:
    """Carries that start alike are taken to be equal, until the bodies show that they go apart."""
    a, b = loop_of(first.bound), loop_of(second.bound)
    starts = set(first.inputs[: a.carries]), set(second.inputs[: b.carries])
    if not (a.is_while or starts[0] <= starts[1] or starts[1] <= starts[0]):
        return None
    # Inputs and outputs are numbered through both bodies.
    split, count = len(a.body.inputs), len(a.body.outputs)
    reads, specs = [*operands(first), *operands(second)], a.body.input_specs + b.body.input_specs
    carries = [*range(a.carries), *range(split, split + b.carries)]
    following = dict(zip(carries, [*range(a.carries), *range(count, count + b.carries)], strict=True))
    rows = [*range(a.carries, a.carries + a.rows), *range(split + b.carries, split + b.carries + b.rows)]
    kinds = dict.fromkeys(carries, "carry") | dict.fromkeys(rows, "row")
    same = _numbered((kinds.get(i), slot) for i, slot in enumerate(reads))
    while True:
        body = simplify(_side_by_side([a.body, b.body], [same[:split], same[split:]], specs))
        refined = _numbered((n, i in following and body.outputs[following[i]]) for i, n in enumerate(same))
        if refined == same:
            break
        same = refined
    ours, theirs = set(same[: a.carries]), set(same[split : split + b.carries])
    if b.is_while and same[split] != 0:
        return None
    if not (ours & theirs if a.is_while else ours <= theirs or theirs <= ours):
        return None

    carried = sorted({*range(a.carries), *theirs})
    cut = sorted({same[i] for i in rows})
    inputs = [*carried, *cut, *sorted({n for i, n in enumerate(same) if i not in kinds})]
    stacked = [*range(a.carries, count), *range(count + b.carries, len(body.outputs))]
    equal = dict(zip(stacked, (stacked[n] for n in _numbered(body.outputs[k] for k in stacked)), strict=True))
    outputs = _positions([*(following[i] for i in carried), *sorted({*range(a.carries, count), *equal.values()})])
    equal |= {following[i]: following[same[i]] for i in carries}
    bound = a._replace(body=_with_ends(body, inputs, outputs), carries=len(carried), rows=len(cut)).bound()
    return Merged(
        bound,
        [*(reads[i] for i in inputs), *first.inputs[split:]],
        [*(outputs[k] for k in range(count)), *[len(outputs)] * a.is_while],
        [*(outputs[equal[k]] for k in range(count, len(body.outputs))), *[len(outputs)] * b.is_while],
    )
