"""Jacobians, Hessians and their products with vectors, from a tape's entries.

A pass along the tape, traced once, is a graph that is linear in its seeds. Mapped over the unit vectors, a backward
pass gives a Jacobian's rows, and a forward pass its columns.

A real value's Jacobian by a complex z holds df/dx + i df/dy. A complex value's holds its ordinary derivative, which by
a complex source exists only if the value is holomorphic.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

from tapewire.executor.compiler.passes.hints import INTERLEAVED
from tapewire.executor.ir.graph import Tracer
from tapewire.executor.ir.graph_ops import bind_call
from tapewire.executor.ops.connectivity import OpLog
from tapewire.executor.ops.notation import real_part
from tapewire.executor.ops.parallel import require_readable
from tapewire.executor.ops.spec import derivative_spec
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.backward import backward, given, ones
from tapewire.gradients.forward.walk import tangents
from tapewire.gradients.masks.step import Mode
from tapewire.gradients.tape import GradientTape
from tapewire.gradients.transforms.batching.batcher import Batchable, moved
from tapewire.gradients.transforms.batching.chunks import mapped
from tapewire.gradients.transforms.custom import NotLinearError
from tapewire.gradients.transforms.graphs import PartialGraph, spread
from tapewire.gradients.transforms.holomorphy import is_holomorphic
from tapewire.gradients.transforms.units import by_position, unrolled
from tapewire.wire.errors import InvalidArgumentError
from tapewire.wire.pauses import paced

Handles = Sequence[Handle]
MaybeHandles = list[Handle | None]
# A larger seed has a pass of its own, which leaves out the ops that it does not reach.
_SMALL_SEED = 256
_TARGET_OR_SOURCE = "the target or a source of a Jacobian or a Hessian"


class _LinearMap(NamedTuple):
    """A graph from some seeds, then the `fixed` tensors, to derivatives."""

    graph: PartialGraph
    fixed: Handles

    def on_both_parts(self, is_reverse: bool) -> "_LinearMap":
        """For complex seeds, whose unit vectors are 1 and i: a real result of the second is the first's imaginary part.

        A complex result of the first is a holomorphic derivative, which a backward pass gives conjugated.
        """
        graph, present = self.graph
        specs = graph.input_specs[: len(graph.inputs) - len(self.fixed)]
        if not any(x.is_complex for x in specs):
            return self
        ops = Dispatcher(tracer := Tracer())
        inputs = [tracer.placeholder(spec) for spec in graph.input_specs]
        turned = [ops.op("Mul", x, 1j) if x.spec.is_complex else ops.full(x.spec, 0) for x in inputs[: len(specs)]]

        def joined(first: Handle, second: Handle) -> Handle:
            if first.spec.is_complex:
                return ops.op("Conj", first) if is_reverse else first
            return ops.op("Complex", first, second)

        results = map(joined, graph.replay(ops, inputs), graph.replay(ops, turned + inputs[len(specs) :]))
        return _LinearMap(PartialGraph(tracer.graph(list(results)), present), self.fixed)


class Differentiator(NamedTuple):
    """Issues the ops of each kind of derivative from one tape's entries, through a dispatcher that traces."""

    dispatcher: Dispatcher
    tape: OpLog
    mode: Mode
    # The most that a batch of passes may take.
    chunk_bytes: int

    def gradient(self, targets: Handles, sources: Handles) -> MaybeHandles:
        seeds = [(target.key, ones(self.dispatcher, target)) for target in targets if target.spec.is_float]
        return backward(self.dispatcher, self.tape.entries, seeds, [source.key for source in sources], self.mode)

    def jvp(self, targets: Handles, sources: Handles, directions: Handles) -> MaybeHandles:
        forward = self._forward(targets, sources, sources)
        forward.graph.graph.notes[INTERLEAVED] = True
        return forward.graph.call(self.dispatcher, [*directions, *forward.fixed])

    def allows_forward(self, targets: Handles, sources: Handles) -> bool:
        try:
            self._forward(targets, sources, sources)
        except NotLinearError:
            return False
        return True

    def pushforwards(self, targets: Handles, sources: Handles, directions: Handles) -> MaybeHandles:
        """The targets' tangents for many of the sources'. All are stacked along a new first axis."""
        return self._on_each(self._forward(targets, sources, sources), directions)

    def pullbacks(self, targets: Handles, sources: Handles, weights: Handles) -> MaybeHandles:
        """The sources' gradients for many of the targets'. All are stacked along a new first axis."""
        return self._on_each(self._reverse(targets, sources), weights)

    def jacobian(self, target: Handle, sources: Handles, direction: str) -> MaybeHandles:
        require_readable(_TARGET_OR_SOURCE, *(x.spec for x in (target, *sources)))
        if target.spec.is_complex:
            self._require_holomorphic(target, sources)
        reverse = self._reverse([target], sources)
        moving = list(itertools.compress(sources, reverse.graph.present))
        if direction == "forward" or (direction == "auto" and sum(x.spec.size for x in moving) < target.spec.size):
            try:
                columns = iter(self._columns(target, sources, moving))
                return [next(columns) if here else None for here in reverse.graph.present]
            except NotLinearError:
                if direction == "forward":
                    raise
        (rows,) = self._on_every_unit(reverse.on_both_parts(is_reverse=True), axis=0)
        return [block and self._shaped(block, target, source) for block, source in zip(rows, sources, strict=True)]

    def hessian(self, target: Handle, sources: Handles) -> MaybeHandles:
        """Block (a, b) is at a * len(sources) + b. It is null only if a source has no gradient at all."""
        require_readable(_TARGET_OR_SOURCE, *(x.spec for x in (target, *sources)))
        if target.spec.is_complex:
            return self._hessian_of_complex(target, sources)
        if any(x.spec.is_complex for x in sources):
            raise InvalidArgumentError(
                "a real value's second derivatives by a complex tensor do not fit one Hessian; make it x + 1j * y and "
                "differentiate for x and y, or ask for the Hessian's product with a direction."
            )
        blocks: MaybeHandles = []
        with self.recorded_gradient(target, sources) as (gradients, second):
            rows = second._by_groups(list(filter(None, gradients)), lambda some: second._reverse(some, sources), axis=0)
            for a, gradient in zip(sources, gradients, strict=True):
                row = rows.pop(0) if gradient else [None] * len(sources)
                for b, other, block in paced(zip(sources, gradients, row, strict=True)):
                    found = block and self._shaped(block, a, b)
                    zeros = b.spec.with_shape(a.spec.shape + b.spec.shape)
                    blocks.append(gradient and other and (found or self.dispatcher.full(zeros, 0)))
        return blocks

    def hvp(self, target: Handle, sources: Handles, moving: Handles, directions: Handles) -> MaybeHandles:
        """How the sources' gradients change as the tensors in `moving` go along their directions."""
        if target.spec.is_complex:
            raise InvalidArgumentError("hvp needs a real value, but this one is complex; take its real or its imag.")
        with self.recorded_gradient(target, [*sources, *moving]) as (gradients, second):
            pairs = zip(gradients[len(sources) :], directions, strict=True)
            seeds = [(g.key, given(self.dispatcher, tangent, self.mode)) for g, tangent in pairs if g]
            found = backward(self.dispatcher, second.tape.entries, seeds, [s.key for s in sources], self.mode)
        triples = zip(gradients, found, sources, strict=False)
        return [gradient and (product or self.dispatcher.full(x.spec, 0)) for gradient, product, x in triples]

    @contextmanager
    def recorded_gradient(self, target: Handle, sources: Handles) -> Iterator[tuple[MaybeHandles, "Differentiator"]]:
        """A scalar's gradients, and what differentiates them: the tape, continued through their computation."""
        with self._continued() as (recording, continued):
            seeds = [(target.key, ones(self.dispatcher, target))] if target.spec.is_float else []
            found = backward(recording, self.tape.entries, seeds, [s.key for s in sources], self.mode)
            yield found, self._replace(tape=OpLog(self.tape.entries + continued.entries))

    @contextmanager
    def _continued(self) -> Iterator[tuple[Dispatcher, GradientTape]]:
        """A dispatcher, and the new tape that records its ops. That watches all that this tape has seen."""
        with closing(GradientTape()) as continued:
            continued.seen = self.tape.seen.copy()
            yield Dispatcher(self.dispatcher.backend, [continued]), continued

    def _require_holomorphic(self, target: Handle, sources: Handles) -> None:
        for source in paced(sources):
            if source.spec.is_complex and not is_holomorphic(self.tape.entries, target.key, source.key):
                raise InvalidArgumentError(
                    "a complex value has a Jacobian by a complex tensor only if it is holomorphic, but this one "
                    "passes through conj, abs, real, imag or the like; differentiate its real and its imag apart, or "
                    "make the tensor x + 1j * y and differentiate for x and y."
                )

    def _hessian_of_complex(self, target: Handle, sources: Handles) -> MaybeHandles:
        """The Jacobians of its Jacobians."""
        with self._continued() as (recording, continued):
            firsts = self._replace(dispatcher=recording).jacobian(target, sources, "reverse")
            second = self._replace(tape=OpLog(self.tape.entries + continued.entries))
            rows = [second.jacobian(first, sources, "auto") if first else [None] * len(sources) for first in firsts]
        return [
            first and other and (block or self.dispatcher.full(derivative_spec(first.spec, b.spec), 0))
            for first, row in zip(firsts, rows, strict=True)
            for b, other, block in zip(sources, firsts, row, strict=True)
        ]

    def _reverse(self, targets: Handles, sources: Handles) -> _LinearMap:
        tracer = Tracer()
        dispatcher = Dispatcher(tracer)
        seeds = [(target.key, tracer.placeholder(target.spec)) for target in targets]
        floats = [(key, given(dispatcher, seed, self.mode)) for key, seed in seeds if seed.spec.is_float]
        found = backward(dispatcher, self.tape.entries, floats, [source.key for source in sources], self.mode)
        return _LinearMap(PartialGraph.of(tracer, found), tracer.captured)

    def _forward(self, targets: Handles, sources: Handles, moving: Handles) -> _LinearMap:
        """From the tangents of those sources that are `moving`."""
        tracer = Tracer()
        dispatcher = Dispatcher(tracer)
        seeds = [(source.key, tracer.placeholder(source.spec)) for source in moving]
        floats = [(key, given(dispatcher, seed, self.mode)) for key, seed in seeds if seed.spec.is_float]
        keys = [target.key for target in targets]
        found = tangents(dispatcher, self.tape.entries, floats, [x.key for x in sources], keys, self.mode)
        results = [found[key].value.handle if key in found else None for key in keys]
        return _LinearMap(PartialGraph.of(tracer, results), tracer.captured)

    def _columns(self, target: Handle, sources: Handles, moving: Handles) -> MaybeHandles:
        def block(columns: Handle | None, source: Handle) -> Handle:
            wanted = derivative_spec(target.spec, source.spec)
            if columns is None:
                return self.dispatcher.full(wanted, 0)
            found = Term(self.dispatcher, columns)  # complex, if it shared its pass with a complex source
            return self._shaped(
                (found if wanted.is_complex else real_part(found)).astype(wanted.dtype).handle, target, source
            )

        def linear(some: Handles) -> _LinearMap:
            return self._forward([target], sources, some).on_both_parts(is_reverse=False)

        found = self._by_groups(moving, linear, axis=-1)
        return [block(columns, source) for (columns,), source in zip(found, moving, strict=True)]

    def _shaped(self, block: Handle, target: Handle, source: Handle) -> Handle:
        return self.dispatcher.op("Reshape", block, shape=target.spec.shape + source.spec.shape)

    def _by_groups(self, seeded: Handles, linear: Callable[[Handles], _LinearMap], axis: int) -> list[MaybeHandles]:
        """For each seeded tensor, the results for its unit vectors. The small ones share a pass."""
        small = [i for i, x in enumerate(seeded) if x.spec.size <= _SMALL_SEED]
        groups = [small, *([i] for i, x in enumerate(seeded) if x.spec.size > _SMALL_SEED)]
        maps = [(group, linear([seeded[i] for i in group])) for group in groups if group]
        found = {i: x for group, one in maps for i, x in zip(group, self._on_every_unit(one, axis), strict=True)}
        return [found[i] for i in range(len(seeded))]

    def _on_each(self, linear: _LinearMap, seeds: Handles) -> MaybeHandles:
        inputs = [*(Batchable(x, True) for x in seeds), *(Batchable(x, False) for x in linear.fixed)]
        return spread(mapped(self.dispatcher, linear.graph.graph, inputs, self.chunk_bytes), linear.graph.present)

    def _on_every_unit(self, linear: _LinearMap, axis: int) -> list[MaybeHandles]:
        """For each seed, the results for its unit vectors in turn, stacked along a new first axis, or last."""
        dispatcher, (graph, present) = self.dispatcher, linear.graph
        seeds = graph.input_specs[: len(graph.inputs) - len(linear.fixed)]
        cuts = list(itertools.pairwise(itertools.accumulate((seed.size for seed in seeds), initial=0)))
        count, width = cuts[-1][1], len(graph.outputs)
        if len(seeds) == 1 == count:
            results = linear.graph.call(dispatcher, [dispatcher.full(seeds[0], 1), *linear.fixed])
            return [[result and dispatcher.op("ExpandDims", result, axis=axis) for result in results]]
        if self.mode is Mode.UNMASKED and all(x.size for x in seeds) and (each := unrolled(graph, seeds)):
            found = dispatcher.apply(bind_call(each), list(linear.fixed))
            packs = ([found[k::width][start:end] for k in range(width)] for start, end in cuts)
            return [spread([dispatcher.op("Pack", *parts, axis=axis) for parts in pack], present) for pack in packs]
        positions = dispatcher.op("Range", limit=count, dtype="int64")
        results = self._on_each(_LinearMap(PartialGraph(by_position(graph, seeds), present), linear.fixed), [positions])

        def part(result: Handle, start: int, end: int) -> Handle:
            rows = Term(dispatcher, result)
            return moved(rows[start:end] if len(seeds) > 1 else rows, 0, axis % rows.ndim).handle

        return [[result and part(result, *cut) for result in results] for cut in cuts]
