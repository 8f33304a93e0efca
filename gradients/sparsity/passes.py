"""Issues the passes of a colouring, and gathers the entries from their results. These are ops like any others."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapewire.executor.ir.graph import Tracer
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.spec import spec
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.sparsity.colouring import PassCounts
from tapewire.gradients.transforms.graphs import scan
from tapewire.gradients.transforms.jacobians import Differentiator, Handles, MaybeHandles
from tapewire.wire.dtypes import FLOAT64, INT64
from tapewire.wire.pauses import paced


class Seeding(NamedTuple):
    """A `Colouring` whose arrays are tensors: constants, or inputs so that one graph serves many patterns."""

    counts: PassCounts
    columns: Handle
    rows: Handle
    places: Handle


def jacobian_entries(of_tape: Differentiator, targets: Handles, sources: Handles, seeding: Seeding) -> Handle:
    """The value at each of the `places`. The rows are the targets' elements, end to end."""
    dispatcher, places = of_tape.dispatcher, Term(of_tape.dispatcher, seeding.places)
    dtype = np.result_type(*(x.spec.dtype for x in sources)) if sources else FLOAT64
    entries = Term(dispatcher, dispatcher.full(spec(dtype, places.shape), 0))
    forward = _Passes(lambda of, seeds: of.pushforwards(targets, sources, seeds), sources, targets, seeding.columns)
    reverse = _Passes(lambda of, seeds: of.pullbacks(targets, sources, seeds), targets, sources, seeding.rows)
    for passes, count in zip((forward, reverse), seeding.counts, strict=True):
        if count:
            entries = passes.in_chunks(of_tape, count, places, entries)
            places = places - count * passes.result_size
    return entries.handle


def hessian_entries(of_tape: Differentiator, target: Handle, sources: Handles, seeding: Seeding) -> Handle:
    with of_tape.recorded_gradient(target, sources) as (gradients, second):
        return jacobian_entries(second, _or_zeros(second, gradients, sources), sources, seeding)


def hessian_allows_forward(of_tape: Differentiator, target: Handle, sources: Handles) -> bool:
    with of_tape.recorded_gradient(target, sources) as (gradients, second):
        return second.allows_forward(_or_zeros(second, gradients, sources), sources)


def _or_zeros(of_tape: Differentiator, gradients: MaybeHandles, sources: Handles) -> list[Handle]:
    return [g or of_tape.dispatcher.full(x.spec, 0) for g, x in zip(gradients, sources, strict=True)]


class _Passes(NamedTuple):
    """The passes in one direction, from seeds for the `seeded` tensors to results for the `reached` ones."""

    run: Callable[[Differentiator, Handles], MaybeHandles]
    seeded: Handles
    reached: Handles
    colours: Handle

    @property
    def result_size(self) -> int:
        return sum(x.spec.size for x in self.reached)

    def in_chunks(self, of_tape: Differentiator, count: int, places: Term, entries: Term) -> Term:
        """All passes' seeds and results at once may be far more than the entries, so a loop takes some at a time."""
        dispatcher = of_tape.dispatcher
        most = max(of_tape.chunk_bytes // FLOAT64.itemsize, places.size) // (self.colours.spec.size + self.result_size)
        chunks = -(-count // max(most, 1))
        length = -(-count // chunks)
        if chunks == 1:
            return self._chunk(of_tape, 0, length, places, entries)
        inner = Dispatcher(tracer := Tracer())
        carried, first = (Term(inner, tracer.placeholder(x)) for x in (entries.handle.spec, spec(INT64, ())))
        updated = self._chunk(of_tape._replace(dispatcher=inner), first, length, Term(inner, places.handle), carried)
        body = tracer.graph([updated.handle])
        firsts = dispatcher.op("Range", limit=chunks * length, delta=length, dtype="int64")
        return Term(dispatcher, scan(dispatcher, body, [entries.handle, firsts, *tracer.captured], 1, 1, chunks)[0])

    def _chunk(self, of_tape: Differentiator, first: Any, length: int, places: Term, entries: Term) -> Term:
        """The entries, with those from pass `first` on replaced. Later chunks mend those past this one."""
        dispatcher = of_tape.dispatcher
        numbers = Term(dispatcher, dispatcher.op("Range", limit=length, dtype="int64")).reshape(length, 1) + first
        colours, bounds = (
            Term(dispatcher, self.colours),
            itertools.pairwise(starts_of([x.spec.size for x in self.seeded])),
        )
        seeds = [
            (numbers == colours[start:end]).astype(x.spec.dtype).reshape(length, *x.spec.shape).handle
            for x, (start, end) in zip(paced(self.seeded), bounds, strict=True)
        ]
        parts = [
            Term(dispatcher, found or dispatcher.full(x.spec.stacked(length), 0)).reshape(length, x.spec.size)
            for found, x in zip(self.run(of_tape, seeds), self.reached, strict=True)
        ]
        results = (op("ConcatV2", *parts, axis=1) if len(parts) > 1 else parts[0]).reshape(-1)
        here = places - first * self.result_size
        found = op("GatherV2", results, op("ClipByValue", here, 0, results.size - 1)).astype(entries.dtype)
        return op("SelectV2", here >= 0, found, entries)  # type: ignore[no-any-return]


def starts_of(sizes: Sequence[int]) -> list[int]:
    """Of tensors that lie end to end, and then the end of the last."""
    return list(itertools.accumulate(sizes, initial=0))
