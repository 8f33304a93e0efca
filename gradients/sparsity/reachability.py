"""Which sources reach which targets in a graph of elements, found by eliminating the nodes between them.

To eliminate a node is to link each of its tails to each of its heads. The cheapest go first, as in Markowitz's rule, so
a sum of many terms is not expanded until it is known to lead somewhere. Each round takes many nodes, no two of them
neighbours, in one sparse product. A chain thus shrinks by a fraction in each round.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tapewire.gradients.sparsity.elements import Budget, Nodes
from tapewire.wire.dtypes import Array
from tapewire.wire.pauses import pause

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# How many rows are looked at, to see early that a pattern is hopelessly dense.
_SAMPLED_ROWS = 15


def matrix_of(rows: Array, columns: Array, shape: tuple[int, int]) -> "csr_array[Any]":
    """True at these places, each of which is stored once, in order."""
    from scipy.sparse import csr_array

    pause()
    return csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


def reached_from(starts: Nodes, tails: Nodes, heads: Nodes, count: int) -> Array:
    """For each of `count` nodes, whether links lead to it from one of the starts."""
    from scipy.sparse.csgraph import breadth_first_order

    root = np.full(len(starts), count, np.int32)
    links = matrix_of(np.concatenate([tails, root]), np.concatenate([heads, starts]), (count + 1, count + 1))
    found = np.zeros(count + 1, bool)
    found[breadth_first_order(links, count, return_predecessors=False)] = True
    return found[:count]


class Network(NamedTuple):
    """Links between nodes. The first `sources` have no tails, the next `targets` no heads, and the rest are *inner*."""

    tails: Nodes
    heads: Nodes
    # The layer of each node.
    layers: Array
    sources: int
    targets: int

    @property
    def ends(self) -> int:
        return self.sources + self.targets

    def among(self, kept: Array) -> "Network":
        """With only these of the inner nodes, numbered anew."""
        kept[: self.ends] = True
        numbers, links = np.cumsum(kept, dtype=np.int32) - np.int32(1), kept[self.tails] & kept[self.heads]
        return self._replace(
            tails=numbers[self.tails[links]], heads=numbers[self.heads[links]], layers=self.layers[kept]
        )

    def pruned(self) -> "Network":
        """Without the nodes that lead to no target."""
        targets = np.arange(self.sources, self.ends, dtype=np.int32)
        return self.among(reached_from(targets, self.heads, self.tails, len(self.layers)))

    def reversed(self) -> "Network":
        numbers = np.arange(len(self.layers), dtype=np.int32)
        numbers[: self.ends] = np.roll(numbers[: self.ends], self.sources)
        return Network(numbers[self.heads], numbers[self.tails], self.layers, self.targets, self.sources)

    def without_cycles(self) -> "Network":
        """The nodes of a cycle all depend on the same sources, so one of them stands for the rest."""
        from scipy.sparse.csgraph import connected_components

        count = len(self.layers)
        cycles, labels = connected_components(matrix_of(self.tails, self.heads, (count, count)), connection="strong")
        standing_for = np.empty(cycles, np.int32)
        standing_for[labels] = np.arange(count)
        tails, heads = standing_for[labels[self.tails]], standing_for[labels[self.heads]]
        return self._replace(tails=tails[tails != heads], heads=heads[tails != heads])


def reachability(network: Network, budget: Budget) -> "csr_array[Any]":
    """A row for each target, and a column for each source. The network must have no cycles."""
    network = network.reversed().pruned().reversed().pruned()
    random = np.random.default_rng(0)
    ends, shape = network.ends, (network.targets, network.sources)
    found = matrix_of(network.heads[:0], network.tails[:0], shape)
    unsampled = 2 * len(network.tails)
    while True:
        direct = (network.tails < ends) & (network.heads < ends)
        if direct.any():
            found = found + matrix_of(network.heads[direct] - network.sources, network.tails[direct], shape)
            network = network._replace(tails=network.tails[~direct], heads=network.heads[~direct])
        if len(network.layers) == ends:
            return found
        chosen, fill = _cheapest(network, random)
        if (size := found.nnz + len(network.tails) + fill) > unsampled:
            budget.check(_typical_size(network, random))
            unsampled = 4 * size
        # Many nodes may make the same links, but there is at most one for each pair.
        pairs = (len(network.layers) - network.sources) * (len(network.layers) - network.targets)
        budget.take(size - fill + min(fill, pairs))
        network = _eliminated(network, chosen)


def _cheapest(network: Network, random: np.random.Generator) -> tuple[Array, int]:
    """The inner nodes that are cheaper to eliminate than their inner neighbours, and the most links that will make.

    Among those that cost about the same, whole layers go together. That keeps a stencil's steps from getting mixed.
    """
    tails, heads, layers, _, _ = network
    count, ends = len(layers), network.ends
    cost = np.bincount(tails, minlength=count)[ends:] * np.bincount(heads, minlength=count)[ends:]

    def shuffled(numbers: Array) -> Array:
        return (numbers.astype(np.uint32) * np.uint32(random.integers(1 << 32) | 1)) >> np.uint32(19)

    grade = ((np.frexp(cost)[1] + 1) // 3).astype(np.uint32)
    rank = grade << np.uint32(26) | shuffled(layers[ends:]) << np.uint32(13) | shuffled(np.arange(count - ends))
    inner = (tails >= ends) & (heads >= ends)
    before, after = tails[inner], heads[inner]
    chosen = np.arange(count) >= ends
    chosen[np.where(rank[before - ends] > rank[after - ends], before, after)] = False
    return chosen, int(cost[chosen[ends:]].sum())


def _eliminated(network: Network, chosen: Array) -> Network:
    tails, heads, count = network.tails, network.heads, len(network.layers)
    entering, leaving, shape = chosen[heads], chosen[tails], (count, count)
    kept = ~(entering | leaving)
    bypasses = matrix_of(heads[leaving], tails[leaving], shape) @ matrix_of(heads[entering], tails[entering], shape)
    links = (matrix_of(heads[kept], tails[kept], shape) + bypasses).tocoo()
    return network._replace(tails=links.col, heads=links.row).among(~chosen)


def _typical_size(network: Network, random: np.random.Generator) -> int:
    """Half the rows are about as full as the median of a few, so the pattern has at least about this many entries."""
    from scipy.sparse.csgraph import breadth_first_order

    count = len(network.layers)
    backwards = matrix_of(network.heads, network.tails, (count, count)).astype(np.float64)
    sizes = []
    for row in random.integers(network.sources, network.ends, _SAMPLED_ROWS):
        pause()
        sizes.append(np.count_nonzero(breadth_first_order(backwards, row, return_predecessors=False) < network.sources))
    return int(np.median(sizes)) * network.targets // 2
