"""The entries of a graph's Jacobian and Hessian that can be other than 0, wherever its sources are."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tapewire.executor.ir.graph import Graph
from tapewire.gradients.sparsity.elements import Budget, ElementGraph, Nodes, no_nodes
from tapewire.gradients.sparsity.index_data import needed_inputs
from tapewire.gradients.sparsity.nested import NESTED
from tapewire.gradients.sparsity.reachability import Network, reachability, reached_from
from tapewire.gradients.sparsity.walk import Known, Walk
from tapewire.wire.dtypes import Array

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Pattern(NamedTuple):
    """A boolean matrix in canonical form. Its columns are the sources' elements, flattened and end to end."""

    matrix: "csr_array[Any]"
    # Whether the values are symmetric too. A Hessian's need not be if a function has a rule of its own.
    symmetric: bool = False


def index_inputs(graph: Graph, sources: Sequence[int]) -> list[int]:
    """The positions of the inputs whose values can change a pattern."""
    return sorted(needed_inputs(graph, frozenset(), frozenset(sources)).difference(sources))


def jacobian_pattern(graph: Graph, sources: Sequence[int], data: Mapping[int, Array], budget: Budget) -> Pattern:
    """Of the graph's first output, by the inputs at the positions `sources`.

    `data` holds the values of `index_inputs`, by position. The pattern holds for any value of one that is left out.
    """
    walk = Walk(ElementGraph(budget), NESTED)
    columns, rows = _traced(walk, graph, sources, data)
    tails, heads = walk.elements.links()
    return Pattern(_between(walk.elements, tails, heads, walk.elements.layers(), columns, rows))


def hessian_pattern(graph: Graph, sources: Sequence[int], data: Mapping[int, Array], budget: Budget) -> Pattern:
    """Of any weighted sum of the first output's elements. The arguments are those of `jacobian_pattern`.

    Two sources have an entry if each reaches one side of a couple whose owner reaches the output. That is a path from
    the first to the couple, across it, and on through a mirror image of the graph to the second.
    """
    walk = Walk(elements := ElementGraph(budget), NESTED, second_order=True)
    columns, outputs = _traced(walk, graph, sources, data)
    (tails, heads), (owners, left, right), mirror = elements.links(), elements.couples(), np.int32(elements.count)
    used = reached_from(outputs, heads, tails, elements.count)[owners]
    left, right = left[used], right[used]
    needed = reached_from(np.concatenate([left, right]), heads, tails, elements.count)[heads]
    tails, heads, layers = tails[needed], heads[needed], elements.layers()
    tails, heads = (
        np.concatenate([tails, left, heads + mirror]),
        np.concatenate([heads, right + mirror, tails + mirror]),
    )
    layers = np.concatenate([layers, layers + mirror])
    half = _between(elements, tails, heads, layers, columns, np.arange(1, columns + 1, dtype=np.int32) + mirror)
    budget.take(2 * half.nnz)
    return Pattern((half + half.T).tocsr(), symmetric=not walk.custom_calls)


def _traced(walk: Walk, graph: Graph, sources: Sequence[int], data: Mapping[int, Array]) -> tuple[int, Nodes]:
    """How many elements the sources have, whose nodes are the first; and the output's nodes."""
    given = [Known(walk.elements.new(graph.input_specs[i].shape)) for i in sources]
    inputs, columns = [Known(None, data.get(i)) for i in range(len(graph.inputs))], walk.elements.count - 1
    for i, source in zip(sources, given, strict=True):  # one tensor may be a source under two names
        inputs[i] = walk.merged([inputs[i], source], graph.input_specs[i])
    walk.elements.budget.check(graph.output_specs[0].size)
    with np.errstate(all="ignore"):
        nodes = walk.through(graph, inputs)[0].nodes
    return columns, (no_nodes(graph.output_specs[0].shape) if nodes is None else nodes).reshape(-1)


def _between(
    elements: ElementGraph, tails: Nodes, heads: Nodes, layers: Array, columns: int, rows: Nodes
) -> "csr_array[Any]":
    """Which of the nodes from 1 to `columns` reach each of `rows`."""
    shift, targets = np.int32(len(rows)), np.arange(columns + 1, columns + 1 + len(rows), dtype=np.int32)
    tails, heads, rows = (nodes + shift * (nodes > columns) for nodes in (tails, heads, rows))
    present = rows > 0
    network = Network(
        np.concatenate([tails, rows[present]]) - np.int32(1),
        np.concatenate([heads, targets[present]]) - np.int32(1),
        np.concatenate([np.zeros(len(rows), np.int32), layers[1:]]),
        columns,
        len(rows),
    )
    matrix = reachability(network.without_cycles() if elements.has_cycles else network, elements.budget)
    matrix.sum_duplicates()
    return matrix
