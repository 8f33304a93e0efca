"""Dependency rules: for each family of ops, the nodes of the results, given those of the inputs.

A rule may link more than is needed, and never less. What it gives need only broadcast to the result's shape.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tapewire.executor.ops.math.einsum import Equation, distinct, read_equation
from tapewire.executor.ops.math.reductions import reduced_axes
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.ops.record import BoundOp, Role
from tapewire.executor.ops.shapes import checked_indices, replaced, whole_numbers
from tapewire.executor.runtime.kernels import run_kernel
from tapewire.gradients.sparsity.elements import ElementGraph, Nodes, compact, no_nodes
from tapewire.wire.dtypes import INT32, Array
from tapewire.wire.pauses import paced

# A product of up to this many terms gets a couple for each. A larger one shares them among its results.
_FEW_TERMS = 1 << 18


class Operands(NamedTuple):
    """One op as its rule sees it."""

    graph: ElementGraph
    bound: BoundOp
    nodes: Sequence[Nodes]
    # The positions of the inputs that depend on a source.
    moving: Sequence[int]
    # An index's value, where it follows from data that is not differentiated.
    values: Sequence[Array | None]
    second_order: bool

    def merged(self) -> Nodes:
        return self.graph.merged(*(self.nodes[i] for i in self.moving))

    def coupled(self, result: Nodes, pairs: Iterable[tuple[Nodes, Nodes]]) -> Nodes:
        """The result, with a mixed second derivative by each pair. It gets new nodes, as it may go unused."""
        if self.second_order and (pairs := list(pairs)):
            result = self.graph.copied(compact(result))
            for left, right in pairs:
                self.graph.couple(result, compact(left), compact(right))
        return result

    def curved(self, result: Nodes) -> Nodes:
        """The result, with second derivatives by all that it depends on."""
        return self.coupled(result, [(result, result)])


Rule: TypeAlias = Callable[[Operands], Nodes | list[Nodes]]


def elementwise(x: Operands) -> Nodes:
    return x.curved(x.merged())


def piecewise_linear(x: Operands) -> Nodes:
    """Elementwise, with no second derivative. Whichever piece holds at the point, it depends on every input."""
    return x.merged()


def with_couples(*pairs: tuple[int, int]) -> Rule:
    """Elementwise, with second derivatives by just these pairs of inputs."""
    return lambda x: x.coupled(x.merged(), [(x.nodes[i], x.nodes[j]) for i, j in pairs if {i, j} <= {*x.moving}])


def passes_through(x: Operands) -> list[Nodes]:
    """Each result is the input in its position."""
    return list(x.nodes[: len(x.bound.outputs)])


def moves(x: Operands) -> list[Nodes]:
    """Each element of a result is one of the inputs', or 0. So the op's own kernel moves the nodes."""
    bound = _on_nodes(x.bound)
    inputs: list[Any] = [x.values[i] if i in index_positions(bound) else nodes for i, nodes in enumerate(x.nodes)]
    return run_kernel(bound, inputs, [None] * len(bound.outputs))


@cached_in_notes
def _on_nodes(bound: BoundOp) -> BoundOp:
    specs = [x if i in index_positions(bound) else x.with_dtype(INT32) for i, x in enumerate(bound.inputs)]
    return BoundOp(bound.op, bound.attrs, specs)


def triangle(x: Operands) -> Nodes:
    return np.tril(x.nodes[0]) if x.bound.attrs["lower"] else np.triu(x.nodes[0])


def sums(x: Operands) -> Nodes:
    """A reduction with no second derivative."""
    return x.graph.reduced(x.nodes[0], reduced_axes(x.bound)).reshape(x.bound.outputs[0].shape)


def reduces(x: Operands) -> Nodes:
    return x.curved(sums(x))


def sums_to_last_axis(x: Operands) -> Nodes:
    return x.graph.reduced(x.nodes[0], range(x.nodes[0].ndim - 1)).reshape(-1)


def mixes_rows(x: Operands) -> Nodes:
    """Each result depends linearly on the whole of its row."""
    return x.graph.reduced(x.nodes[0], [-1])


def accumulates(x: Operands) -> Nodes:
    """Each result links to the one before, so the graph is no larger than the tensor."""
    attrs, result = x.bound.attrs, x.graph.new(x.nodes[0].shape)
    terms, totals = (np.moveaxis(y, attrs["axis"], 0)[:: -1 if attrs["reverse"] else 1] for y in (x.nodes[0], result))
    x.graph.link(totals[:-1], totals[1:])
    x.graph.link(*((terms[:-1], totals[1:]) if attrs["exclusive"] else (terms, totals)))
    return result


def batched(core: int) -> Rule:
    """Within the last `core` axes of the inputs, everything depends on everything."""

    def rule(x: Operands) -> list[Nodes]:
        cores = [x.graph.reduced(x.nodes[i], range(-core, 0)) for i in x.moving]
        nodes = x.curved(x.graph.merged(*cores))
        batch = nodes.shape[:-core]
        return [nodes.reshape(batch + (1,) * (spec.rank - len(batch))) for spec in x.bound.outputs]

    return rule


def solves(x: Operands) -> Nodes:
    """A column of the result depends on the matrix, and linearly on its own column of the right side."""
    matrix = x.graph.reduced(x.nodes[0], (-2, -1))
    result = x.graph.merged(matrix, x.graph.reduced(x.nodes[1], (-2,)))
    return x.coupled(result, [(matrix, result)])


def all_on_all(x: Operands) -> list[Nodes]:
    """The last resort, which is right for any op."""
    return [x.curved(x.graph.merged(*(x.graph.whole(x.nodes[i]) for i in x.moving)))] * len(x.bound.outputs)


def gathers(x: Operands) -> Nodes | list[Nodes]:
    """An index that is not known may pick any element along the axis."""
    table, axis = x.nodes[0], x.bound.attrs["axis"]
    if x.values[1] is None:
        return x.graph.reduced(table, [axis]).reshape(replaced(table.shape, axis, *[1] * x.bound.inputs[1].rank))
    return moves(x)


def _at(axis: int, indices: Array) -> Any:
    return (*[slice(None)] * axis, indices)


def _added_at(graph: ElementGraph, base: Nodes, indices: Array | None, addend: Nodes, axis: int) -> Nodes:
    """`addend` has a slice along the axis for each index. New nodes are made only where they land."""
    if indices is None:
        return graph.merged(base, graph.reduced(addend, [axis]))
    result = np.array(base)
    places, which = np.unique(indices, return_inverse=True)
    result[_at(axis, places)] = totals = graph.copied(base[_at(axis, places)])
    graph.link(addend, totals[_at(axis, which)])
    return result


def scatters(x: Operands) -> Nodes:
    (base, _, addend), indices, axis = x.nodes, x.values[1], x.bound.attrs["axis"]
    places = None if indices is None else checked_indices("indices", indices, base.shape[axis]).reshape(-1)
    return _added_at(x.graph, base, places, addend.reshape(replaced(base.shape, axis, x.bound.inputs[1].size)), axis)


def overwrites(x: Operands) -> Nodes | list[Nodes]:
    return scatters(x) if x.values[1] is None else moves(x)


def sums_segments(x: Operands) -> Nodes:
    shape, ids = x.bound.outputs[0].shape, x.values[1]
    rows = x.nodes[0].reshape(x.bound.inputs[1].size, *shape[1:])
    if ids is not None:
        ids = whole_numbers("segment_ids", ids).reshape(-1)
        rows, ids = rows[ids >= 0], checked_indices("segment_ids", ids[ids >= 0], shape[0])
    return _added_at(x.graph, no_nodes(shape), ids, rows, 0)


def adds_to_slice(index_of: Callable[[BoundOp], Sequence[slice]]) -> Rule:
    def rule(x: Operands) -> Nodes:
        result, index = np.array(x.nodes[0]), tuple(index_of(x.bound))
        result[index] = x.graph.merged(result[index], x.nodes[1])
        return result

    return rule


def contracts(equation_of: Callable[[BoundOp], str]) -> Rule:
    """Each result is a sum of products, with a factor from every input, as in Einsum."""

    def rule(x: Operands) -> Nodes:
        equation = read_equation(equation_of(x.bound), x.bound.inputs)
        terms, labels = equation.terms, equation.result
        result = x.graph.merged(*(_projected(x.graph, equation, x.nodes[i], terms[i], labels) for i in x.moving))
        for i, j in paced(itertools.combinations(x.moving, 2)) if x.second_order else ():
            axes = distinct(terms[i] + terms[j])
            if equation.size(axes) > _FEW_TERMS:
                axes = "".join(label for label in axes if label in terms[i] and label in terms[j])
            kept = "".join(label for label in labels if label in axes)
            owners = x.graph.new(tuple(equation.shape(kept)))
            sides = (owners, kept), (x.nodes[i], terms[i]), (x.nodes[j], terms[j])
            x.graph.couple(*(_projected(x.graph, equation, nodes, term, axes) for nodes, term in sides))
            result = x.graph.merged(result, _projected(x.graph, equation, owners, kept, labels))
        return result

    return rule


def _projected(graph: ElementGraph, equation: Equation, nodes: Nodes, term: str, labels: str) -> Nodes:
    """Nodes with an axis for each of `labels`, reduced along the term's other axes."""
    kept = [label for label in labels if label in term]
    order = distinct([*kept, *term])
    arranged = np.einsum(nodes.reshape(equation.shape(term)), [order.index(x) for x in term], [*range(len(order))])
    reduced = graph.reduced(np.asarray(arranged), range(len(kept), len(order)))
    return reduced.reshape([equation.sizes[label] if label in term else 1 for label in labels])


def matmul_equation(bound: BoundOp) -> str:
    flip_a, flip_b = bound.attrs.values()
    return f"...{'ki' if flip_a else 'ik'},...{'jk' if flip_b else 'kj'}->...ij"


@cached_in_notes
def index_positions(bound: BoundOp) -> list[int]:
    """The inputs whose values a rule may read."""
    roles = () if bound.op.elementwise else bound.op.roles(len(bound.inputs))
    return [i for i, (_, role) in enumerate(roles) if role is Role.INDEX]
