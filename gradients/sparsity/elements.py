"""The graph of which elements of tensors depend directly on which."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tapewire.executor.overhead import Footprint
from tapewire.wire.dtypes import Array, Shape
from tapewire.wire.errors import ResourceExhaustedError
from tapewire.wire.limits import FIXED

# For each element of a tensor, the int32 number of its node. 0 is for an element that depends on no source.
Nodes: TypeAlias = Array

# What a link or an entry takes, with the copies that are made while it is worked on.
_ENTRY_BYTES = 80
_NO_NODES = np.zeros(0, np.int32)


class Budget:
    """Bounds the work on one pattern by the memory that there is `room` for, and counts that while it lives."""

    def __init__(self, room: int) -> None:
        self.most = min(room // _ENTRY_BYTES, FIXED.max_sparse_entries)
        self._footprint = Footprint()

    def check(self, entries: int) -> None:
        if entries > self.most:
            is_capped = self.most == FIXED.max_sparse_entries
            limit = FIXED.named("max_sparse_entries") if is_capped else f"the {self.most} that the memory limit allows"
            raise ResourceExhaustedError(
                f"the sparsity pattern needs about {entries} entries or more, which is past {limit}. Where the matrix "
                "is dense, ask for its product with a vector, by 'direction' or 'output_gradient'."
            )

    def take(self, entries: int) -> None:
        """For this many at once."""
        if (more := entries * _ENTRY_BYTES - self._footprint.nbytes) > 0:
            self.check(entries)
            self._footprint.grow(more, "the sparsity pattern")


class Mark(NamedTuple):
    """How far an `ElementGraph` had got: in nodes, in layers, and in each of its lists."""

    nodes: int
    layers: int
    batches: int
    links: int
    couples: int


def no_nodes(shape: Shape) -> Nodes:
    return np.broadcast_to(np.int32(0), shape)


def compact(nodes: Nodes) -> Nodes:
    """With one element along each axis that is only broadcast."""
    return nodes[tuple(slice(None if stride else 1) for stride in nodes.strides)] if 0 in nodes.strides else nodes


class ElementGraph:
    """Rules add to it, and `reachability` reads it. A *link* leads from a node to one that depends on it.

    Elements that are only moved or mapped keep their nodes. A sum is one node that all its terms link to, so the graph
    is about as large as the tensors are, however dense their Jacobians. For second derivatives, a *couple* says that
    some node, its owner, has a mixed derivative by two others. Nodes that were made together form a *layer*.
    """

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.count = 1
        self.has_cycles = False
        self._layer_count = 1
        self._layers = [np.zeros(1, np.int32)]
        self._links: list[Sequence[Nodes]] = []
        self._couples: list[Sequence[Nodes]] = []
        self._size = 0

    def new(self, shape: Shape) -> Nodes:
        self._grow(size := math.prod(shape))
        self._layers.append(np.full(size, self._layer_count, np.int32))
        self._layer_count += 1
        self.count += size
        return np.arange(self.count - size, self.count, dtype=np.int32).reshape(shape)

    def link(self, tails: Nodes, heads: Nodes) -> None:
        """Each of `heads` depends on its element of `tails`. They broadcast."""
        self._links.append(self._tuples(tails, heads))

    def couple(self, owners: Nodes, left: Nodes, right: Nodes) -> None:
        self._couples.append(self._tuples(owners, left, right))

    def copied(self, nodes: Nodes) -> Nodes:
        """New nodes that depend on these."""
        self.link(nodes, result := self.new(nodes.shape))
        return result

    def merged(self, *parts: Nodes) -> Nodes:
        """Nodes that depend on their element of each part, in the least shape that broadcasts to them all."""
        result = compact(parts[0])
        for part in map(compact, parts[1:]):
            self.budget.check(np.broadcast(result, part).size)
            joint = (result != part) & (np.minimum(result, part) > 0)
            first, result = result, np.asarray(np.maximum(result, part))
            if count := int(np.count_nonzero(joint)):
                result[joint] = self.new((count,))
                heads = result * joint
                self.link(first, heads)
                self.link(part, heads)
        return result

    def reduced(self, nodes: Nodes, axes: Sequence[int]) -> Nodes:
        """Nodes that depend on all along these axes, which are left with size 1."""
        narrow, along = compact(nodes), {axis % nodes.ndim for axis in axes}
        shape = tuple(1 if axis in along else size for axis, size in enumerate(narrow.shape))
        if shape != narrow.shape:
            self.link(narrow, narrow := self.new(shape))
        return np.broadcast_to(narrow, [1 if axis in along else size for axis, size in enumerate(nodes.shape)])

    def whole(self, nodes: Nodes) -> Nodes:
        """One node that depends on them all."""
        return self.reduced(nodes, range(nodes.ndim)).reshape(())

    def mark(self) -> Mark:
        return Mark(self.count, self._layer_count, len(self._layers), len(self._links), len(self._couples))

    def size_since(self, mark: Mark) -> int:
        return (
            self.count - mark.nodes + sum(len(x[0]) for x in self._links[mark.links :] + self._couples[mark.couples :])
        )

    def reverse_since(self, mark: Mark) -> None:
        self._links[mark.links :] = [pair[::-1] for pair in self._links[mark.links :]]

    def repeat_since(self, mark: Mark, copies: int) -> "Repeated":
        """All that was added since the mark, `copies` times in all. Older nodes are shared by the copies."""
        self._grow(self.size_since(mark) * (copies - 1))
        repeated = Repeated(mark.nodes, self.count - mark.nodes, copies)
        layers = Repeated(mark.layers, self._layer_count - mark.layers, copies)
        self._layers[mark.batches :] = [layers.of(np.concatenate([_NO_NODES, *self._layers[mark.batches :]])).ravel()]
        for batches, start in (self._links, mark.links), (self._couples, mark.couples):
            batches[start:] = [[repeated.of(nodes).ravel() for nodes in batch] for batch in batches[start:]]
        self.count, self._layer_count = repeated.end, layers.end
        return repeated

    def layers(self) -> Array:
        return np.concatenate(self._layers)

    def links(self) -> list[Nodes]:
        """The tails, and the heads."""
        return _joined(self._links, 2)

    def couples(self) -> list[Nodes]:
        """The owners, and the two sides."""
        return _joined(self._couples, 3)

    def _tuples(self, *columns: Nodes) -> list[Nodes]:
        """Flat, and without those in which a node is 0."""
        self.budget.check(self._size + np.broadcast(*columns).size)
        present = columns[0] > 0
        for column in columns[1:]:
            present = present & (column > 0)
        found = [(x if x.shape == present.shape else np.broadcast_to(x, present.shape))[present] for x in columns]
        self._grow(len(found[0]) + 2)  # even an empty batch takes room
        return found

    def _grow(self, size: int) -> None:
        self._size += size
        self.budget.take(self._size)


class Repeated(NamedTuple):
    """A run of `width` numbers from `start`, of which there are `copies` end to end."""

    start: int
    width: int
    copies: int

    @property
    def end(self) -> int:
        return self.start + self.width * self.copies

    def of(self, nodes: Nodes) -> Nodes:
        """What stands for these in each copy, along a new first axis."""
        shifts = np.arange(self.copies, dtype=np.int32) * np.int32(self.width)
        return nodes + np.multiply.outer(shifts, nodes >= self.start)  # type: ignore[no-any-return]


def _joined(batches: Sequence[Sequence[Nodes]], columns: int) -> list[Nodes]:
    return [np.concatenate([_NO_NODES, *(batch[i] for batch in batches)]) for i in range(columns)]
