"""Operators that make tensors, or move their elements without looking any up."""

import itertools
import math
from typing import Any, Literal

import numpy as np
from onnx import TensorProto

from tapewire.executor.ops.notation import op
from tapewire.frontends.onnx.operators.node import Node, axes_of, number, numbers, one_each
from tapewire.frontends.onnx.operators.registry import ElementType, Fixed, operator
from tapewire.library import shapes
from tapewire.library.operands import along, as_dtype, axis_in, offsets, positions, require_rank, select
from tapewire.wire.dtypes import BOOL, FLOAT16, FLOAT32, INT64, checked_shape
from tapewire.wire.errors import InvalidArgumentError, shown
from tapewire.wire.pauses import paced


@operator("Constant")
def _constant(
    *,
    node: Node,
    value: Any = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Any:
    floats = node.dtype(TensorProto.FLOAT)
    given = [(value, None), (value_float, floats), (value_floats, floats), (value_int, INT64), (value_ints, INT64)]
    if len(found := [pair for pair in given if pair[0] is not None]) != 1:
        raise InvalidArgumentError(f"it must have one value, but it has {len(found)}.")
    return node.constant(*found[0])


@operator("ConstantOfShape")
def _constant_of_shape(shape: Fixed, *, node: Node, value: Any = None) -> Any:
    scalar = node.constant(0, node.dtype(TensorProto.FLOAT)) if value is None else value.reshape(())
    return op("BroadcastTo", scalar, shape=numbers(shape, "the shape"))


@operator("Range")
def _range(start: Fixed, limit: Fixed, delta: Fixed, *, stash_type: int = 1) -> Any:
    first, end, step = (number(x, what) for x, what in ((start, "start"), (limit, "limit"), (delta, "delta")))
    if not step:
        raise InvalidArgumentError("delta is 0.")
    count = max(math.ceil((end - first) / step) if isinstance(step, float) else -((first - end) // step), 0)
    counter = positions(start, checked_shape([count])[0], FLOAT32 if start.dtype == FLOAT16 else INT64)
    counter = counter if start.dtype == FLOAT16 else as_dtype(counter, start.dtype)
    return as_dtype(start.reshape(()) + counter * delta.reshape(()), start.dtype)


@operator("EyeLike")
def _eye_like(x: Fixed, *, node: Node, k: int, dtype: ElementType = 0) -> Any:
    require_rank(x, "the input", 2, 2)
    return (offsets(x, *x.shape) == k).astype(node.dtype(dtype) if dtype else x.dtype)


@operator("Identity")
def _identity(x: Any) -> Any:
    return x


@operator("Shape")
def _shape(x: Fixed, *, node: Node, start: int = 0, end: int | None = None) -> Any:
    return node.constant(x.shape[start:end], INT64)


@operator("Size")
def _size(x: Fixed, *, node: Node) -> Any:
    return node.constant(x.size, INT64)


@operator("Reshape", since=5)
def _reshape(x: Any, shape: Fixed, *, allowzero: int = 0) -> Any:
    sizes = numbers(shape, "the shape")
    if not allowzero and 0 in sizes[x.ndim :]:
        raise InvalidArgumentError(f"a 0 in the shape {shown(sizes)} copies a size that {list(x.shape)} lacks.")
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(sizes)])


@operator("Flatten")
def _flatten(x: Any, *, axis: int) -> Any:
    axis = axis if axis == x.ndim else axis_in(x.ndim, axis)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def _squeeze(x: Any, axes: Fixed = None) -> Any:
    if axes is None:
        return op("Squeeze", x)
    return op("Squeeze", x, axis=gone) if (gone := axes_of(x.ndim, axes)) else x


@operator("Unsqueeze")
def _unsqueeze(x: Any, axes: Fixed) -> Any:
    rank = x.ndim + len(given := numbers(axes, "axes"))
    added, sizes = set(axes_of(rank, given)), iter(x.shape)
    return x.reshape([1 if axis in added else next(sizes) for axis in range(rank)])


@operator("Transpose")
def _transpose(x: Any, *, perm: list[int] | None = None) -> Any:
    return op("Transpose", x, perm=perm)


@operator("Expand")
def _expand(x: Any, shape: Fixed) -> Any:
    wanted = np.broadcast_shapes(x.shape, checked_shape(numbers(shape, "the shape")))
    return x if wanted == x.shape else op("BroadcastTo", x, shape=wanted)


@operator("Tile", since=6)
def _tile(x: Any, repeats: Fixed) -> Any:
    return op("Tile", x, multiples=numbers(repeats, "repeats"))


@operator("Concat", since=4)
def _concat(*inputs: Any, axis: int) -> Any:
    return op("ConcatV2", *inputs, axis=axis)


def pieces(x: Any, axis: int, sizes: list[int]) -> list[Any]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise InvalidArgumentError(f"an axis of {x.shape[axis]} cannot be split into {shown(sizes)}.")
    if len(sizes) > 1 and len(set(sizes)) == 1:  # whose gradient is one Concat
        return list(op("Split", x, axis=axis, num_split=len(sizes)))
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [along(x, axis, slice(*pair)) for pair in paced(ends)]


@operator("Split", since=2)
def _split(x: Any, split: Fixed = None, *, node: Node, axis: int, num_outputs: int = 0) -> tuple[Any, ...]:
    axis = axis_in(x.ndim, axis)
    if not (sizes := numbers(split, "split")):
        if num_outputs not in (0, node.outputs):
            raise InvalidArgumentError(f"num_outputs is {num_outputs}, but it has {node.outputs}.")
        each = -(-x.shape[axis] // node.outputs)
        sizes = [max(min(each, x.shape[axis] - each * i), 0) for i in range(node.outputs)]
    return tuple(pieces(x, axis, sizes))


@operator("Slice")
def _slice(x: Any, starts: Fixed, ends: Fixed, axes: Fixed = None, steps: Fixed = None) -> Any:
    count = len(firsts := numbers(starts, "starts"))
    given = (
        one_each(axes_of(x.ndim, range(count) if axes is None else axes), count, "axes"),
        firsts,
        one_each(numbers(ends, "ends"), count, "ends"),
        one_each(numbers(steps, "steps") or [1] * count, count, "steps"),
    )
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(*given, strict=True):
        # Going backwards from before the start, Python takes nothing, and ONNX starts at the first element.
        size = x.shape[axis]
        taken = range(size)[max(start, -size) : end : step]
        start, step = (taken.start, taken.step) if len(taken) > 1 else (sum(taken), 1)
        end = start + len(taken) * step
        index[axis] = slice(None) if taken == range(size) else slice(start, end if end >= 0 else None, step)
    return x[tuple(index)]


@operator("Pad", since=2)
def _pad(
    x: Any,
    pads: Fixed,
    value: Fixed = None,
    axes: Fixed = None,
    *,
    node: Node,
    mode: Literal["constant", "reflect", "edge", "wrap"],
) -> Any:
    padded = axes_of(x.ndim, range(x.ndim) if axes is None else axes)
    sides = one_each(numbers(pads, "pads"), 2 * len(padded), "pads")
    given = {axis: sides[i :: len(padded)] for i, axis in enumerate(padded)}
    widths = [given.get(axis, [0, 0]) for axis in range(x.ndim)]
    if mode == "constant":
        return bordered(node, x, widths, None if value is None or getattr(value, "size", 1) == 0 else value)
    return shapes.pad(_cropped(x, widths), np.maximum(widths, 0).tolist(), mode) if x.ndim else x


def _cropped(x: Any, widths: list[list[int]]) -> Any:
    """A negative width cuts."""
    return x[tuple(slice(-before if before < 0 else None, after if after < 0 else None) for before, after in widths)]


def bordered(node: Node, x: Any, widths: list[list[int]], value: Any = None) -> Any:
    """x with so many of a value, or of zeros, before and after each axis."""
    added = [[max(width, 0) for width in pair] for pair in widths]
    if any(map(any, added)):
        inside, x = x, op("Pad", x, paddings=added)
        scalar = node.constant(0 if value is None else value, x.dtype).reshape(())
        if value is not None and node.folded(scalar) != 0:
            shape = [size if any(pair) else 1 for size, pair in zip(inside.shape, added, strict=True)]
            x = select(op("Pad", node.filled(shape, True, BOOL), paddings=added), x, scalar)
    return _cropped(x, widths)


@operator("Trilu")
def _trilu(x: Any, k: Fixed = None, *, upper: int) -> Any:
    require_rank(x, "the input", 2)
    return (shapes.triu if upper else shapes.tril)(x, 0 if k is None else number(k, "k"))


@operator("DepthToSpace")
def _depth_to_space(x: Any, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    require_rank(x, "the input", 4, 4)
    (batch, channels, height, width), block = x.shape, blocksize
    depth = channels // block**2
    if mode == "DCR":
        blocks = op("Transpose", x.reshape(batch, block, block, depth, height, width), perm=[0, 3, 4, 1, 5, 2])
    else:
        blocks = op("Transpose", x.reshape(batch, depth, block, block, height, width), perm=[0, 1, 4, 2, 5, 3])
    return blocks.reshape(batch, depth, height * block, width * block)


@operator("SpaceToDepth")
def _space_to_depth(x: Any, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    require_rank(x, "the input", 4, 4)
    (batch, channels, height, width), block = x.shape, blocksize
    blocks = x.reshape(batch, channels, height // block, block, width // block, block)
    moved = op("Transpose", blocks, perm=[0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return moved.reshape(batch, channels * block**2, height // block, width // block)
