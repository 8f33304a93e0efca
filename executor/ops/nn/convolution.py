"""Conv2D and its two adjoints, as matrix products of unfolded windows.

A filter with fewer channels than the images splits the channels and the outputs into groups, which do not meet.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tapewire.executor.ops import attrs
from tapewire.executor.ops.arrays.building import filled
from tapewire.executor.ops.math.matmul import multiply
from tapewire.executor.ops.nn.windows import PADDINGS, SPATIAL, Sweep, WindowBlock, blocks, by_images, sweeps
from tapewire.executor.ops.record import BoundOp, Kernel, copies, define, numbers
from tapewire.executor.ops.shapes import of_shape, require_rank
from tapewire.executor.ops.spec import Spec
from tapewire.wire.dtypes import FLOAT16, FLOAT32, FLOAT64, Array, Shape
from tapewire.wire.errors import InvalidArgumentError


class Geometry(NamedTuple):
    """The three tensors of a convolution, whichever of them the op computes."""

    images: Spec
    filters: Spec
    maps: Spec
    rows: Sweep
    columns: Sweep

    @property
    def groups(self) -> int:
        return self.images.shape[3] // self.filters.shape[2] if self.filters.shape[2] else 1


def geometry(bound: BoundOp) -> Geometry:
    specs = (*bound.inputs, *bound.outputs)
    order = {"Conv2D": (0, 1, 2), "Conv2DTranspose": (2, 1, 0), "_Conv2DFilter": (0, 2, 1)}[bound.op.name]
    images, filters, maps = (specs[i] for i in order)
    return Geometry(images, filters, maps, *sweeps(images.shape, filters.shape[:2], bound.attrs))


def _infer(images: Spec, filters: Spec, **moves: Any) -> Spec:
    require_rank("input", images, 4, 4)
    require_rank("filter", filters, 4, 4)
    channels, (_, _, in_group, outputs) = images.shape[3], filters.shape
    is_grouped = 0 < in_group < channels and channels % in_group == 0 and outputs % (channels // in_group) == 0
    if not (in_group == channels or is_grouped) or 0 in filters.shape[:2]:
        raise InvalidArgumentError(
            f"'filter' has shape {list(filters.shape)}, but must be [height, width, {channels}, outputs], "
            f"at least 1 high and wide, for images of shape {list(images.shape)}. For n groups, it has "
            f"{channels} / n channels, and n divides its outputs."
        )
    rows, columns = sweeps(images.shape, filters.shape[:2], moves)
    return images.with_shape((images.shape[0], rows.steps, columns.steps, outputs))


def _infer_transpose(maps: Spec, filters: Spec, shape: Shape, **moves: Any) -> Spec:
    if len(shape) != 4:
        raise InvalidArgumentError(f"'shape' must be [batch, height, width, channels], but it is {list(shape)}.")
    images = maps.with_shape(shape)
    if (wanted := _infer(images, filters, **moves).shape) != maps.shape:
        raise InvalidArgumentError(
            f"'input' has shape {list(maps.shape)}, but Conv2D turns images of shape {list(shape)} into {list(wanted)}."
        )
    return images


def _dense(x: Array) -> Array:
    """As BLAS needs it."""
    return np.ascontiguousarray(x, FLOAT32 if x.dtype == FLOAT16 else x.dtype)


def _by_group(x: Array, groups: int) -> Array:
    """[group, all but the last axis, the group's part of that]."""
    return x.reshape(-1, groups, x.shape[-1] // groups).swapaxes(0, 1)


def _patches(block: WindowBlock, images: Array, groups: int) -> Array:
    """For each group, a row for each window. It is copied in whichever order has the longer contiguous runs."""
    windows = block.windows(images)
    height, width, _, _, steps, channels = windows.shape
    windows, depth = windows.reshape(*windows.shape[:5], groups, -1), height * width * channels // groups
    if channels == groups and steps > width:
        return _dense(np.moveaxis(windows, 5, 0)).reshape(groups, depth, -1).mT
    return _dense(windows.transpose(5, 2, 3, 4, 0, 1, 6)).reshape(groups, -1, depth)


def _convolving(result: Spec, moves: Sequence[Sweep], groups: int) -> Kernel:
    def kernel(images: Array, filters: Array, out: Array | None = None) -> Array:
        if out is None:
            out = np.empty(result.shape, result.dtype)
        if filters.size == 0:
            return filled(result, 0, out)
        weights = _by_group(_dense(filters), groups)
        for block in blocks(len(images), images.shape[3], *moves):
            target, patches = out[block.place], _patches(block, images, groups)
            if groups == 1 and target.flags.c_contiguous and target.dtype == weights.dtype:
                np.matmul(patches, weights, out=_by_group(target, groups))
            else:
                target[...] = (patches @ weights).swapaxes(0, 1).reshape(target.shape)
        return out

    return kernel


def _to_maps(bound: BoundOp) -> Kernel:
    found = geometry(bound)
    return _convolving(found.maps, (found.rows, found.columns), found.groups)


def _to_images(bound: BoundOp) -> Kernel:
    found = geometry(bound)
    result, moves, groups = found.images, (found.rows, found.columns), found.groups
    if max(bound.attrs["strides"]) == 1 and groups == 1 and found.maps.shape[3] <= 4 * result.shape[3]:
        # Then it is a convolution with the filter flipped, and unfolding is quicker than adding into windows.
        back = [m._replace(size=m.steps, before=m.span - 1 - m.before, steps=m.size) for m in moves]
        convolve = _convolving(result, back, 1)
        return lambda maps, filters, out=None: convolve(maps, filters[::-1, ::-1].mT, out)

    def kernel(maps: Array, filters: Array, out: Array | None = None) -> Array:
        out = filled(result, 0, out)
        if filters.size == 0:
            return out
        weights = np.moveaxis(_dense(filters).reshape(*filters.shape[:3], groups, -1), 2, 4)
        total = out if out.dtype == weights.dtype else np.zeros(out.shape, weights.dtype)
        for block in blocks(len(out), max(out.shape[3], filters.shape[3] // moves[0].window), *moves):
            part = _dense(maps[block.place])
            values = (_by_group(part, groups) @ weights).swapaxes(2, 3)
            block.add_windows(total, values.reshape(*filters.shape[:2], *part.shape[:3], -1))
        return out if total is out else filled(result, total, out)

    return kernel


def _to_filter(bound: BoundOp) -> Kernel:
    found = geometry(bound)
    result, groups = found.filters, found.groups

    def kernel(images: Array, maps: Array, out: Array | None = None) -> Array:
        total = np.zeros(result.shape, FLOAT64)
        if result.size:
            sums = _by_group(total, groups)
            for block in blocks(len(images), images.shape[3], found.rows, found.columns):
                sums += multiply(_patches(block, images, groups).mT, _by_group(_dense(maps[block.place]), groups))
        return filled(result, total, out)

    return kernel


def _cost(bound: BoundOp, per_unfolded: float = 0.7) -> float:
    found = geometry(bound)
    filters, maps = found.filters, found.maps
    per_term = 0.006 * max(maps.dtype.itemsize, 4) if maps.is_float else 1.0
    per_window = per_term * filters.size + per_unfolded * math.prod(filters.shape[:3]) * found.groups
    return 20_000 + math.prod(maps.shape[:3]) * per_window + maps.size / 4


def _temporaries(bound: BoundOp) -> float:
    """A block's product is as large as the tensor if its windows are small and its channels many."""
    filters = geometry(bound).filters
    return 32 * filters.size + copies(3 if filters.dtype == FLOAT16 else 1)(bound)


_MOVES = {"strides": SPATIAL.optional(1), **PADDINGS, "dilations": SPATIAL.optional(1)}

define(
    "Conv2D",
    "Slides `filter` [height, width, channels / groups, outputs], unflipped, over the NHWC images in `input`.",
    "input filter",
    _infer,
    _to_maps,
    attrs=_MOVES,
    dtypes=numbers,
    cost=_cost,
    temporaries=_temporaries,
    split=by_images(0),
)
define(
    "Conv2DTranspose",
    "The adjoint of Conv2D with the same `filter` and attributes, for images of this `shape`.",
    "input filter",
    _infer_transpose,
    _to_images,
    attrs={"shape": attrs.integers(0), **_MOVES},
    dtypes=numbers,
    cost=lambda bound: 30_000 + _cost(bound, 1),
    temporaries=_temporaries,
    split=by_images(0),
)
define(
    "_Conv2DFilter",
    "The adjoint of Conv2D in its filter, which has `shape`.",
    "input gradients",
    of_shape,
    _to_filter,
    attrs={**_MOVES, "shape": attrs.integers(0)},
    cost=_cost,
    temporaries=_temporaries,
)
