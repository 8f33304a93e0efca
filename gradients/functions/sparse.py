"""What a `/grad` request with `sparse` works out before it runs: the patterns and colourings of its matrices."""

import hashlib
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tapewire.executor.ir.graph import Graph, Tracer
from tapewire.executor.ops.spec import spec_of
from tapewire.executor.overhead import Cache, Footprint
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle, new_key
from tapewire.gradients.functions.definition import Definition
from tapewire.gradients.functions.evaluation import Wanted, recorded
from tapewire.gradients.functions.tracing import STREAM, Trace, Traceable
from tapewire.gradients.masks.step import Mode
from tapewire.gradients.sparsity.blocks import Block, BlockedMatrix
from tapewire.gradients.sparsity.colouring import PassCounts
from tapewire.gradients.sparsity.elements import Budget
from tapewire.gradients.sparsity.passes import hessian_allows_forward
from tapewire.gradients.sparsity.patterns import Dependencies, index_inputs
from tapewire.gradients.transforms.jacobians import Differentiator
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import UnimplementedError
from tapewire.wire.json.encoding import byte_chunks
from tapewire.wire.pauses import paced, pause
from tapewire.wire.replies import Evaluated, SparseBlock

_REMEMBERED_LAYOUTS = 8


class Layout:
    """Where the entries of a request's Jacobian, and perhaps its Hessian, are, and how an `Evaluator` gets them."""

    def __init__(self, matrices: Sequence[BlockedMatrix]) -> None:
        self._matrices = matrices
        self._footprint = Footprint(sum(matrix.nbytes for matrix in matrices))

    def forget(self) -> None:
        """It has no cycles."""

    @property
    def counts(self) -> tuple[PassCounts, ...]:
        return tuple(matrix.colouring.counts for matrix in self._matrices)

    def arguments(self) -> list[Handle]:
        """The last that the evaluator takes."""
        return [Handle(spec_of(x), CONSTANT_KEY, x) for matrix in self._matrices for x in matrix.colouring[1:]]

    def by_blocks(self, results: Sequence[Array]) -> Iterator[Array]:
        """The evaluator's results, with each matrix's entries cut into those of its blocks."""
        yield results[0]
        for matrix, entries in zip(self._matrices, results[1:], strict=False):
            yield from (entries[..., block.span].astype(block.dtype, copy=False) for block in paced(matrix.blocks))
        yield from results[1 + len(self._matrices) :]

    def describe(self, reply: Evaluated) -> None:
        """Puts a whole block in the place of each block's values."""
        blocks: Iterator[Block] = itertools.chain.from_iterable(matrix.blocks for matrix in self._matrices)
        for row in paced([reply.gradients, *(reply.hessian or {}).values()]):
            for name, block in zip(row, blocks, strict=False):
                row[name] = SparseBlock(list(block.shape), block.rows, block.columns, row[name])


class Differentiation(NamedTuple):
    """The facts of a `Differentiated` function. Positions are among the inputs of its graph."""

    sources: list[int]
    # For the Jacobian, and then the Hessian if that is wanted.
    allows_forward: list[bool]
    # Tells apart the graphs of one signature, whose shapes within may follow from different values.
    serial: int

    def layout(self, graph: Graph, data: Mapping[int, Array], room: int) -> Layout:
        """The slow part, which may run on any thread. It may take `room` bytes."""
        specs, second_order = [graph.input_specs[i] for i in self.sources], len(self.allows_forward) > 1
        found = Dependencies(graph, self.sources, data, Budget(room), second_order)
        matrices = [BlockedMatrix.of(found.jacobian(), [graph.output_specs[0].size], specs, self.allows_forward[0])]
        if second_order:
            matrices.append(BlockedMatrix.of(found.hessian(), [x.size for x in specs], specs, self.allows_forward[1]))
        return Layout(matrices)


class Differentiated(Traceable):
    """Just the tensor that a request differentiates, from an `Evaluator`'s arguments. It is never run.

    Its graph gives the patterns, and it keeps the `layouts` that were last used.
    """

    def __init__(self, function: Definition, wanted: Wanted) -> None:
        super().__init__(function.name, function.captures, function.chunk_bytes)
        self._function, self._wanted = function, wanted
        self.layouts: Cache[Hashable, Layout] = Cache(_REMEMBERED_LAYOUTS)

    def forget(self) -> None:
        super().forget()
        self.layouts.forget()

    def emit(self, trace: Trace) -> tuple[list[Handle], Any]:
        positions = {x: i for i, x in enumerate([*trace.arguments, *trace.values()])}
        call = recorded(trace, self._function, self._wanted, trace.arguments)
        if any(x.spec.is_complex for x in (call.target, *call.sources)):
            raise UnimplementedError(
                "'sparse' needs a real value and real inputs in 'wrt', though what lies between may be complex; use "
                "their real and imaginary parts, or leave 'sparse' out."
            )
        aside = Differentiator(Dispatcher(Tracer()), call.tape, Mode.UNMASKED, self.chunk_bytes)
        allows_forward = [aside.allows_forward([call.target], call.sources)]
        if self._wanted.hessian:
            allows_forward.append(hessian_allows_forward(aside, call.target, call.sources))
        return [call.target], Differentiation([positions[x] for x in call.sources], allows_forward, new_key())

    def index_data(self, graph: Graph, facts: Differentiation) -> list[int]:
        """The positions of the inputs whose values decide the patterns. Random draws never do."""
        first_capture = len(graph.inputs) - len(self.captures)
        return [
            i
            for i in index_inputs(graph, facts.sources)
            if not graph.input_specs[i].shards and (i < first_capture or self.captures[i - first_capture] is not STREAM)
        ]


def fingerprint(graph: Graph, data: Mapping[int, Array]) -> Hashable:
    """All that a layout of this graph depends on."""
    digest = hashlib.sha256()
    for array in data.values():
        for chunk in byte_chunks(array):
            pause()
            digest.update(chunk)
    return graph.input_specs, tuple(data), digest.digest()
