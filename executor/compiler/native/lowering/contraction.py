"""A sum of products of two tensors whose axes have labels, which every matrix product and convolution comes down to."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from tapewire.executor.compiler.native.lowering.affine import Affine, along, fixed
from tapewire.executor.compiler.native.lowering.builder import Builder
from tapewire.executor.compiler.native.lowering.rules import total
from tapewire.executor.compiler.native.lowering.tensors import LazyTensor
from tapewire.executor.compiler.native.procedures.product_code import Axis
from tapewire.executor.compiler.native.procedures.products import MatrixProduct, merged
from tapewire.executor.ops.spec import spec

# Loops along a shorter axis cost more than a copy that merges it with the others.
_SHORT_AXIS = 6
# In nanoseconds an element: to read a result across its rows, and to copy an operand.
_TURNING_COST, _COPYING_COST = 1.0, 0.5


class Labelled(NamedTuple):
    """A tensor, and a letter for each of its axes that is longer than 1."""

    tensor: LazyTensor
    labels: str

    @classmethod
    def of(cls, tensor: LazyTensor, labels: str) -> "Labelled":
        """Given a letter for every axis."""
        return cls(tensor, "".join(label for label, n in zip(labels, tensor.shape, strict=True) if n != 1))

    def viewed(self, b: Builder, labels: str, sizes: Mapping[str, int]) -> LazyTensor:
        """With an axis for each of these labels."""
        axes, rank = map(labels.index, self.labels), len(labels)
        index = tuple(fixed(0, rank) if n == 1 else along(next(axes), rank) for n in self.tensor.shape)
        return b.view(self.tensor, tuple(sizes[label] for label in labels), index)

    def step(self, label: str) -> int:
        """Of a tensor in memory."""
        layout: Affine = self.tensor.detail
        steps = (step for step, n in zip(layout.steps, self.tensor.shape, strict=True) if n != 1)
        return dict(zip(self.labels, steps, strict=True)).get(label, 0)


class Contraction(NamedTuple):
    """`left` has no label of `columns`, and `right` none of `rows`. Those of `depth` are summed."""

    left: Labelled
    right: Labelled
    batch: str
    rows: str
    depth: str
    columns: str
    sizes: Mapping[str, int]

    def size(self, labels: str) -> int:
        return math.prod(self.sizes[label] for label in labels)

    @property
    def result(self) -> str:
        return self.batch + self.rows + self.columns

    def as_sum(self, b: Builder, order: str) -> Labelled:
        """As a plain loop over the labels in this order, which fuses with what is around it."""
        terms = b.map("Mul", self.left.viewed(b, order, self.sizes), self.right.viewed(b, order, self.sizes))
        summed = total(b, terms, [order.index(label) for label in self.depth])
        return Labelled.of(summed, order)

    def in_memory(self, b: Builder) -> "Contraction":
        left, right = (x._replace(tensor=b.in_memory(x.tensor)) for x in (self.left, self.right))
        return self._replace(left=left, right=right)

    def better_way_round(self, b: Builder, last: str) -> "Contraction":
        """It or its transpose, for operands in memory. The result will be read along the label `last`."""

        def cost(way: Contraction) -> float:
            copies_left, copies_right = way._copies()
            copied = copies_left * way.left.tensor.size + copies_right * way.right.tensor.size
            turned = way.size(way.result) * (last in way.rows)
            return way.product(b).cost + _COPYING_COST * copied + _TURNING_COST * turned

        transpose = self._replace(left=self.right, right=self.left, rows=self.columns, columns=self.rows)
        return min(self, transpose, key=cost)

    def _axes(self, labels: str) -> tuple[Axis, ...]:
        return merged(Axis(self.sizes[label], self.left.step(label), self.right.step(label)) for label in labels)

    def _copies(self) -> tuple[bool, bool]:
        """Whether the left and the right operand are better laid out afresh."""
        rows, depth, columns = map(self._axes, (self.rows, self.depth, self.columns))
        short_rows, short_depth = (len(axes) > 1 and axes[-1].size < _SHORT_AXIS for axes in (rows, depth))
        return short_rows or short_depth, short_depth or len(columns) > 1

    def product(self, b: Builder) -> MatrixProduct:
        """For operands in memory. Until they are laid out for it, only its cost is right."""
        batch, rows, depth, columns = map(self._axes, (self.batch, self.rows, self.depth, self.columns))
        across = columns[-1]._replace(size=self.size(self.columns))
        return MatrixProduct(self.left.tensor.dtype, batch, rows, depth, across, b.host)

    def as_product(self, b: Builder) -> Labelled:
        """For operands in memory."""

        def copied(x: Labelled, order: str) -> Labelled:
            order = "".join(label for label in order if label in x.labels)
            return Labelled(b.contiguous(x.viewed(b, order, self.sizes)), order)

        copies_left, copies_right = self._copies()
        left = copied(self.left, self.batch + self.rows + self.depth) if copies_left else self.left
        right = copied(self.right, self.batch + self.depth + self.columns) if copies_right else self.right
        product = self._replace(left=left, right=right).product(b)
        shape = (product.tiling.pieces, *(self.sizes[label] for label in self.result))
        (pieces,) = b.task(product, [left.tensor, right.tensor], [spec(product.dtype, shape)])
        rank, layout = len(self.result), pieces.detail
        parts = [
            b.load(pieces.memory, shape[1:], layout._replace(offset=i * layout.steps[0], steps=layout.steps[-rank:]))
            for i in range(shape[0])
        ]
        while len(parts) > 1:
            parts = [*parts[2:], b.map("AddV2", *parts[:2])]
        return Labelled.of(parts[0], self.result)
