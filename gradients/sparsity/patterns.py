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


class Dependencies:
    """How a graph's first output depends on the inputs at the positions `sources`. It gives the patterns.

    `data` holds the values of `index_inputs`, by position. The patterns hold for any value of one that is left out.
    Only with `second_order` is there a Hessian's.
    """

    def __init__(
        self, graph: Graph, sources: Sequence[int], data: Mapping[int, Array], budget: Budget, second_order: bool
    ) -> None:
        self._elements = elements = ElementGraph(budget)
        self._walk = walk = Walk(elements, NESTED, second_order)
        given = [Known(elements.new(graph.input_specs[i].shape)) for i in sources]
        # The sources' nodes are those from 1 to this.
        self._columns = elements.count - 1
        inputs = [Known(None, data.get(i)) for i in range(len(graph.inputs))]
        for i, source in zip(sources, given, strict=True):  # one tensor may be a source under two names
            inputs[i] = walk.merged([inputs[i], source], graph.input_specs[i])
        budget.check(graph.output_specs[0].size)
        with np.errstate(all="ignore"):
            nodes = walk.through(graph, inputs)[0].nodes
        self._outputs = (no_nodes(graph.output_specs[0].shape) if nodes is None else nodes).reshape(-1)

    def jacobian(self) -> Pattern:
        tails, heads = self._elements.links()
        return Pattern(self._reaching(self._outputs, tails, heads, self._elements.layers()))

    def hessian(self) -> Pattern:
        """Of any weighted sum of the output's elements.

        Two sources have an entry if each reaches one side of a couple whose owner reaches the output. That is a path
        from the first to the couple, across it, and on through a mirror image of the graph to the second.
        """
        if not self._walk.second_order:
            raise ValueError("a Hessian's pattern needs second_order=True")
        elements, mirror = self._elements, np.int32(self._elements.count)
        (tails, heads), (owners, left, right), layers = elements.links(), elements.couples(), elements.layers()
        used = reached_from(self._outputs, heads, tails, elements.count)[owners]
        left, right = left[used], right[used]
        needed = reached_from(np.concatenate([left, right]), heads, tails, elements.count)[heads]
        tails, heads = tails[needed], heads[needed]
        half = self._reaching(
            np.arange(1, self._columns + 1, dtype=np.int32) + mirror,
            np.concatenate([tails, left, heads + mirror]),
            np.concatenate([heads, right + mirror, tails + mirror]),
            np.concatenate([layers, layers + mirror]),
        )
        elements.budget.take(2 * half.nnz)
        return Pattern((half + half.T).tocsr(), symmetric=not self._walk.custom_calls)

    def _reaching(self, rows: Nodes, tails: Nodes, heads: Nodes, layers: Array) -> "csr_array[Any]":
        """Which sources reach each of `rows` by these links. A network numbers its targets right after its sources."""
        columns, count = self._columns, np.int32(len(rows))
        tails, heads, rows = (nodes - np.int32(1) + count * (nodes > columns) for nodes in (tails, heads, rows))
        present, targets = rows >= 0, np.arange(columns, columns + count, dtype=np.int32)
        network = Network(
            np.concatenate([tails, rows[present]]),
            np.concatenate([heads, targets[present]]),
            np.concatenate([np.zeros(count, np.int32), layers[1:]]),
            columns,
            len(rows),
        )
        matrix = reachability(network.without_cycles() if self._elements.has_cycles else network, self._elements.budget)
        matrix.sum_duplicates()
        return matrix
