"""The backward pass: one walk along a tape's entries, issuing each rule's ops like any others."""

from collections.abc import Collection, Generator, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from tapewire.executor.dispatcher import Dispatcher, Term
from tapewire.executor.handles import Handle
from tapewire.executor.ops.flow import Entry, upstream
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import Site
from tapewire.executor.ops.spec import Spec
from tapewire.gradients.registry import AddInto, Recipe
from tapewire.gradients.tape import release
from tapewire.wire.errors import InternalError, InvalidArgumentError

T = TypeVar("T")
# A computation on the event loop that offers, at each yield, to let other contexts run.
Steps: TypeAlias = Generator[Any, None, T]
# An entry, and a bit for each input that depends on a source.
Path: TypeAlias = list[tuple[Entry, int]]

_ENTRIES_PER_TURN = 128


def run_through(steps: Steps[T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as done:
        result: T = done.value
        return result


def find_path(entries: Sequence[Entry], targets: Iterable[int], sources: Iterable[int]) -> Steps[Path]:
    """The entries between the sources and the targets. It refuses a path that no gradient could take."""
    live = set(sources)
    path: Path = []
    needs_care = False
    for count, entry in enumerate(entries, 1):
        if count % (4 * _ENTRIES_PER_TURN) == 0:
            yield
        _, flows, inputs, outputs, saved = entry
        needs, bit = 0, 1
        for key in inputs:
            if key in live:
                needs |= bit
            bit <<= 1
        if needs & flows:
            live.update(outputs)
            path.append((entry, needs & flows))
            recipe = saved[0]
            if recipe.keeps_large or recipe.rule is None or recipe.rule.check:
                needs_care = True
    if not needs_care:  # the walk skips what no gradient reaches, and nothing big is held meanwhile
        return path
    reached = upstream([entry for entry, _ in path], targets)
    path = [(entry, needs) for entry, needs in path if not reached.isdisjoint(entry[3])]
    for (site, _, _, outputs, (recipe, _)), needs in path:
        if recipe.rule is None:
            raise InvalidArgumentError(
                f"the gradient must pass through {site.op.name}, which has no gradient rule; "
                "put StopGradient after it to treat it as not differentiable."
            )
        if recipe.rule.check:
            present = [key in reached and spec.is_float for key, spec in zip(outputs, site.outputs, strict=True)]
            recipe.rule.check(site, present, _flags(needs, len(site.inputs)))
    return path


def _flags(bits: int, count: int) -> list[bool]:
    return [bool(bits >> i & 1) for i in range(count)]


class Totals:
    """The gradient so far of each tensor, by key. Contributions are summed as they come."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.terms: dict[int, Term] = {}

    def add(self, key: int, contribution: Term | AddInto, spec: Spec) -> None:
        old = self.terms.get(key)
        if isinstance(contribution, AddInto):
            new = contribution.add(old if old is not None else Term(self.dispatcher, self.dispatcher.full(spec, 0)))
        else:
            new = contribution if old is None else old + contribution
        self.terms[key] = new
        if spec.large:
            new.handle.hold()
            if old is not None:
                old.handle.drop()

    def seed(self, key: int, gradient: Handle) -> None:
        self.add(key, Term(self.dispatcher, gradient), gradient.spec)

    def get(self, key: int) -> Handle | None:
        return self.terms[key].handle if key in self.terms else None

    def close(self) -> None:
        while self.terms:
            self.terms.popitem()[1].handle.drop()


def walk(path: Path, totals: Totals, sources: Collection[int], consume: bool = False) -> Steps[None]:
    """Empties `path`, leaving the sources' gradients in `totals`. With `consume`, frees entries as it goes."""
    terms = totals.terms
    try:
        while path:
            if len(path) % _ENTRIES_PER_TURN == 0:
                yield
            entry, needs = path[-1]
            site, _, inputs, outputs, (recipe, kept) = entry
            if len(outputs) == 1:
                gradient = terms.get(outputs[0]) if outputs[0] in sources else terms.pop(outputs[0], None)
                if gradient is not None:
                    _apply_rule(site, recipe, kept, [gradient], needs, inputs, totals)
                    if gradient.handle.buffer is not None and outputs[0] not in sources:
                        gradient.handle.drop()
            elif any(key in terms for key in outputs):
                _apply_rule(site, recipe, kept, [terms.get(key) for key in outputs], needs, inputs, totals)
                for key in outputs:
                    if key not in sources and (spent := terms.pop(key, None)) is not None:
                        spent.handle.drop()
            path.pop()
            if consume and recipe.keeps_large:
                release([entry])
    finally:
        if consume:
            release(entry for entry, _ in path)


def _apply_rule(
    site: Site,
    recipe: Recipe,
    kept: list[Handle],
    gradients: list[Term | None],
    needs: int,
    inputs: Sequence[int],
    totals: Totals,
) -> None:
    arguments: list[Any] = [gradients[0], gradients, site, 0, None, None, None]
    for handle in kept:
        arguments.append(Term(totals.dispatcher, handle))
    if recipe.wants_lists:
        split = 7 + len(recipe.kept_inputs)
        arguments[5:7] = arguments[7:split], arguments[split:]
    joint = None
    for i, partial, pick in recipe.calls:
        if not needs >> i & 1:
            continue
        if recipe.joint:
            if joint is None:
                arguments[4] = _flags(needs, len(inputs))
                joint = partial(*pick(arguments))
            contribution = joint[i]
        else:
            arguments[3] = i
            contribution = partial(*pick(arguments))
        spec = site.inputs[i]
        if type(contribution) is Term:
            if contribution.handle.spec is not spec:
                contribution = _unbroadcast(site, contribution, spec)
            if not spec.large and inputs[i] not in totals.terms:  # the usual case, with nothing to add or hold
                totals.terms[inputs[i]] = contribution
                continue
        if contribution is not None:
            totals.add(inputs[i], contribution, spec)


def _unbroadcast(site: Site, gradient: Term, spec: Spec) -> Term:
    """Sums a gradient over the axes along which its input was broadcast."""
    extra = gradient.ndim - spec.rank
    if extra >= 0:
        padded = (1,) * extra + spec.shape
        axes = [axis for axis, size in enumerate(padded) if size != gradient.shape[axis] or axis < extra]
        if all(padded[axis] == 1 for axis in axes):
            gradient = op("Sum", gradient, axis=axes, keep_dims=len(axes) > extra)
            if gradient.ndim != spec.rank:
                gradient = gradient.reshape(spec.shape)
    if gradient.handle.spec is not spec:
        raise InternalError(f"the gradient rule of {site} gave {gradient.handle.spec} for an input of {spec}.")
    return gradient


def backward(
    dispatcher: Dispatcher,
    entries: Sequence[Entry],
    seeds: Sequence[tuple[int, Handle]],
    sources: Sequence[int],
) -> list[Handle | None]:
    """A whole pass at once, for a dispatcher that traces and so holds no memory."""
    totals = Totals(dispatcher)
    for key, seed in seeds:
        totals.seed(key, seed)
    path = run_through(find_path(entries, [key for key, _ in seeds], sources))
    run_through(walk(path, totals, set(sources)))
    found = [totals.get(key) for key in sources]
    totals.close()
    return found
