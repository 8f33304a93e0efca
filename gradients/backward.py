"""The backward pass: one walk along a tape's entries, issuing each rule's ops like any others."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from tapewire.executor.ops.connectivity import Entry, upstream
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.masks.algebra import Cotangent, unbroadcast
from tapewire.gradients.masks.step import Hazard, Mode, PathEntry, PathStep
from tapewire.gradients.masks.survey import Survey, starts_masks
from tapewire.gradients.masks.table import pattern_of
from tapewire.gradients.registry import AddInto
from tapewire.gradients.tape import release
from tapewire.gradients.totals import Totals
from tapewire.wire.errors import InternalError
from tapewire.wire.pauses import paced, pause

T = TypeVar("T")
# A computation on the event loop that offers, at each yield, to let other contexts run.
Steps: TypeAlias = Generator[Any, None, T]
Path: TypeAlias = list[PathEntry]

_ENTRIES_PER_TURN = 128


def run_through(steps: Steps[T]) -> T:
    try:
        while True:
            next(steps)
            pause()
    except StopIteration as done:
        result: T = done.value
        return result


def find_path(
    entries: Sequence[Entry], targets: Iterable[int], sources: Iterable[int], check: bool = True
) -> Steps[Path]:
    """The entries between the sources and the targets. It refuses a path that no gradient could take.

    Rules that trace a graph to find that out do so only with `check`. A pass that spends no tape can fail on its way.
    """
    live = set(sources)
    path: Path = []
    needs_care = False
    for count, entry in enumerate(entries, 1):
        if count % (4 * _ENTRIES_PER_TURN) == 0:
            yield
        needs, bit = 0, 1
        for key in entry.inputs:
            if key in live:
                needs |= bit
            bit <<= 1
        if needs := needs & entry.differentiable_inputs:
            live.update(entry.outputs)
            path.append(PathEntry(entry, needs))
            needs_care = needs_care or entry.rule.keeps_large or entry.rule.may_refuse
    if check and not needs_care:  # the walk skips what no gradient reaches, and nothing big is held meanwhile
        return path
    reached = upstream([step.entry for step in path], targets)
    path = [step for step in paced(path) if not reached.isdisjoint(step.entry.outputs)]
    for step in paced(path):
        if step.entry.rule.may_refuse and (check or step.entry.rule.rule is None):
            step.entry.rule.check([key in reached for key in step.entry.outputs], step.needs)
    return path


def walk(
    path: Path, totals: Totals, sources: Mapping[int, Hazard], mode: Mode, past_pole: bool, consume: bool = False
) -> Steps[None]:
    """Empties `path`, leaving the sources' gradients in `totals`. With `consume`, frees entries as it goes.

    A source's gradient gets a mask only if `sources` gives it a hazard, which is then of what lies before it.
    With `past_pole`, the pass continues one whose gradients may be infinite.
    """
    survey = Survey(totals.dispatcher, mode)
    steps = survey.steps
    try:
        if totals.has_masks or any(map(starts_masks, path)):
            yield from survey.take(path, sources, totals.terms, past_pole)
        while path:
            if len(path) % _ENTRIES_PER_TURN == 0:
                yield
            entry = path[-1].entry
            if steps:
                _apply_pattern(steps.pop(entry.outputs[0]), totals)
                survey.release(entry.outputs)
            else:
                _apply_rule(entry, path[-1].needs, totals)
            for key in entry.outputs:
                if key not in sources:
                    totals.discard(key)
            path.pop()
            if consume and entry.rule.keeps_large:
                release([entry])
    finally:
        survey.close()
        if consume:
            release(step.entry for step in path)


def _apply_rule(entry: Entry, needs: int, totals: Totals) -> None:
    """Adds what the gradients of an op's outputs give to those of its inputs."""
    gs = [*map(totals.terms.get, entry.outputs)]
    if gs[0] is not None or any(g is not None for g in gs):
        saved = []
        for handle in entry.saved:
            saved.append(Term(totals.dispatcher, handle))
        for i, gradient in entry.rule.partials(gs, saved, needs):
            spec = entry.bound.inputs[i]
            if type(gradient) is not Term or gradient.handle.spec is not spec:
                gradient = summed_to(entry.bound, gradient, spec)
            totals.add(entry.inputs[i], gradient, spec)


def _apply_pattern(step: PathStep, totals: Totals) -> None:
    """The same, on a path where some elements may be masked."""
    gs = [totals.cotangent(key) for key in step.output_keys]
    for i, gradient, mask in pattern_of(step.bound).backward(step, gs) if any(gs) and step.moving else ():
        spec = step.bound.inputs[i]
        if not step.upstream[i]:
            mask = True
        elif not isinstance(mask, AddInto):
            mask = unbroadcast(mask, spec.shape)
        totals.add(step.input_keys[i], summed_to(step.bound, gradient, spec), spec, mask)


def summed_to(bound: BoundOp, gradient: Term | AddInto, spec: Spec) -> Term | AddInto:
    """Sums a gradient over the axes along which its input was broadcast."""
    if isinstance(gradient, AddInto) or gradient.handle.spec is spec:
        return gradient
    extra = gradient.ndim - spec.rank
    if extra >= 0:
        padded = (1,) * extra + spec.shape
        axes = [axis for axis, size in enumerate(padded) if size != gradient.shape[axis] or axis < extra]
        if all(padded[axis] == 1 for axis in axes):
            total: Term = op("Sum", gradient, axis=axes, keep_dims=len(axes) > extra)
            gradient = total if total.ndim == spec.rank else total.reshape(spec.shape)
    if gradient.handle.spec is not spec:
        raise InternalError(f"the gradient rule of {bound} gave {gradient.handle.spec} for an input of {spec}.")
    return gradient


def cotangents(
    dispatcher: Dispatcher,
    entries: Sequence[Entry],
    seeds: Sequence[tuple[int, Cotangent]],
    sources: Mapping[int, Hazard],
    mode: Mode = Mode.MASKED,
    past_pole: bool = False,
) -> dict[int, Cotangent]:
    """A whole pass at once, for a dispatcher that traces and so holds no memory."""
    totals = Totals(dispatcher)
    for key, seed in seeds:
        totals.seed(key, seed)
    path = run_through(find_path(entries, [key for key, _ in seeds], sources, check=False))
    run_through(walk(path, totals, sources, mode, past_pole))
    found = {key: cotangent for key in sources if (cotangent := totals.cotangent(key))}
    totals.close()
    return found


def given(dispatcher: Dispatcher, seed: Handle, mode: Mode = Mode.MASKED) -> Cotangent:
    """An output gradient or a tangent is data, so its zeros are exact."""
    term = Term(dispatcher, seed)
    return Cotangent(term, mode is Mode.UNMASKED or term != 0)


def ones(dispatcher: Dispatcher, target: Handle) -> Cotangent:
    return Cotangent(Term(dispatcher, dispatcher.full(target.spec, 1)))


def backward(
    dispatcher: Dispatcher,
    entries: Sequence[Entry],
    seeds: Sequence[tuple[int, Cotangent]],
    sources: Sequence[int],
    mode: Mode = Mode.MASKED,
) -> list[Handle | None]:
    """The gradients of `cotangents`, for a caller that needs no masks."""
    found = cotangents(dispatcher, entries, seeds, dict.fromkeys(sources, Hazard.NONE), mode)
    return [found[key].value.handle if key in found else None for key in sources]
