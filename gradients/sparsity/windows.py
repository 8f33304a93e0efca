"""Dependency rules of convolution and pooling, on NHWC images."""

import numpy as np

from tapewire.executor.ops.nn.windows import sweeps
from tapewire.gradients.sparsity.elements import Nodes
from tapewire.gradients.sparsity.families import Operands
from tapewire.wire.dtypes import Shape


def _windows(x: Operands, images: Nodes, window: Shape) -> Nodes:
    """The nodes that each window covers, as [n, h, w, tap row, tap column, channel]. Padding has none."""
    moves = [sweep.trimmed() for sweep in sweeps(images.shape, window, x.bound.attrs)]
    x.graph.budget.check(
        len(images) * images.shape[3] * int(np.prod([m.steps * m.window for m in moves], dtype=object))
    )
    starts = [np.add.outer(np.arange(m.steps) * m.stride - m.before, np.arange(m.window) * m.dilation) for m in moves]
    rows, columns = (np.clip(start, -1, m.size) + 1 for start, m in zip(starts, moves, strict=True))
    padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])
    return padded[:, rows[:, None, :, None], columns[None, :, None, :]]


def _pooled(x: Operands, images: Nodes, window: Shape) -> Nodes:
    return x.graph.reduced(_windows(x, images, window), (3, 4))[:, :, :, 0, 0]


def _spread(x: Operands, maps: Nodes, window: Shape) -> Nodes:
    images = x.graph.new((*x.bound.outputs[0].shape[:3], maps.shape[3]))
    x.graph.link(maps[:, :, :, None, None], _windows(x, images, window))
    return images


def _bilinear(x: Operands, left: Nodes, right: Nodes) -> Nodes:
    return x.coupled(x.graph.merged(left, right), [(left, right)] if len(x.moving) == 2 else [])


def pools(x: Operands) -> Nodes:
    return _pooled(x, x.nodes[0], x.bound.attrs["ksize"][1:3])


def unpools(x: Operands) -> Nodes:
    return _spread(x, x.nodes[0], x.bound.attrs["ksize"][1:3])


def convolves(x: Operands) -> Nodes:
    images, filters = x.nodes
    return _bilinear(x, _pooled(x, x.graph.reduced(images, [3]), filters.shape[:2]), x.graph.reduced(filters, range(3)))


def convolves_back(x: Operands) -> Nodes:
    maps, filters = x.nodes
    by_channel = np.resize(x.graph.reduced(filters, (0, 1, 3)), x.bound.outputs[0].shape[3])  # the same in each group
    return _bilinear(x, _spread(x, x.graph.reduced(maps, [3]), filters.shape[:2]), by_channel)


def correlates(x: Operands) -> Nodes:
    images, maps = (x.graph.reduced(nodes, range(3)).reshape(-1) for nodes in x.nodes)
    if (in_group := x.bound.outputs[0].shape[2]) != len(images):
        by_group = images.reshape(-1, in_group).T
        return _bilinear(x, by_group.repeat(len(maps) // by_group.shape[1], axis=1), maps)
    return _bilinear(x, images[:, None], maps)
