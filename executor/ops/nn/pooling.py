"""MaxPool and AvgPool, and the linear maps that their gradients are made of."""

import math
from typing import Any

import numpy as np

from tapewire.executor.ops import attrs
from tapewire.executor.ops.families import on_kernels
from tapewire.executor.ops.math.reductions import accumulator, value_range
from tapewire.executor.ops.nn.windows import PADDINGS, SPATIAL, Sweep, WindowBlock, blocks, by_images, sweeps
from tapewire.executor.ops.record import BoundOp, Kernel, define, fractions, numbers
from tapewire.executor.ops.shapes import like_input, of_shape, require_rank
from tapewire.executor.ops.spec import Spec
from tapewire.wire.dtypes import Array, DType, Shape
from tapewire.wire.errors import InvalidArgumentError

# Up to here, a NumPy call for each position in the window beats one reduction over all of them.
_FEW_TAPS = 16
_MOVES = {"ksize": SPATIAL, "strides": SPATIAL, **PADDINGS}
_MOVES_AND_SHAPE = {**_MOVES, "shape": attrs.integers(0)}


def _infer(images: Spec, ksize: Shape, **moves: Any) -> Spec:
    require_rank("input", images, 4, 4)
    rows, columns = sweeps(images.shape, ksize[1:3], moves)
    sides = moves["explicit_paddings"] or ()
    if any(side >= ksize[1 + i // 2] or (side and not images.shape[1 + i // 2]) for i, side in enumerate(sides)):
        raise InvalidArgumentError(
            f"with the paddings {list(sides)}, a window of {list(ksize[1:3])} would hold nothing but padding."
        )
    return images.with_shape((images.shape[0], rows.steps, columns.steps, images.shape[3]))


def _sweeps(bound: BoundOp, images: Spec) -> tuple[Sweep, Sweep]:
    rows, columns = sweeps(images.shape, bound.attrs["ksize"][1:3], bound.attrs)
    return rows.trimmed(), columns.trimmed()


@on_kernels
def _window_op(
    name: str, doc: str, inputs: str, infer: Any, kernel: Kernel, ns_per_tap: float, adds: bool = False, **fields: Any
) -> None:
    """An op that calls `kernel(block, out, *inputs)` for each block, after zeroing `out` if it `adds` to it."""
    names = inputs.split()

    def images_of(bound: BoundOp) -> Spec:
        """What the windows slide over."""
        return bound.inputs[names.index("input")] if "input" in names else bound.outputs[0]

    def make(bound: BoundOp) -> Kernel:
        (result,), images = bound.outputs, images_of(bound)
        moves = _sweeps(bound, images)

        def by_blocks(*arrays: Array, out: Array | None = None) -> Array:
            if out is None:
                out = np.empty(result.shape, result.dtype)
            if adds:
                out[...] = 0
            if images.size:
                for block in blocks(len(out), images.shape[3], *moves):
                    kernel(block, out, *arrays)
            return out

        return by_blocks

    def cost(bound: BoundOp) -> float:
        images = images_of(bound)
        taps = math.prod(sweep.window * sweep.steps for sweep in _sweeps(bound, images))
        return 15_000 + ns_per_tap * taps * images.shape[0] * images.shape[3]

    def temporaries(bound: BoundOp) -> float:
        images = images_of(bound)
        moves = _sweeps(bound, images)
        finds_nan = images.size if "pooled" in names else 0
        one_window = images.shape[3] * math.prod(sweep.window for sweep in moves)  # it may be past a block's usual size
        return 32 * (one_window + max(sweep.steps for sweep in moves)) + finds_nan

    fields = {"attrs": _MOVES, "temporaries": temporaries, **fields}
    define(name, doc, inputs, infer, make, cost=cost, split=by_images(*range(len(names))), **fields)


def _taps(block: WindowBlock, images: Array, padding: Any = 0) -> Array:
    """The windows as one contiguous [tap, n, h, w, channel], which NumPy runs through at full speed."""
    windows = block.windows(images, padding)
    if windows.shape[5] > 1:  # moving a pixel as one element saves a short inner loop for each
        windows = windows.view(f"V{windows.shape[5] * windows.itemsize}")
    return np.ascontiguousarray(windows).view(images.dtype).reshape(-1, *windows.shape[2:5], images.shape[3])


@_window_op("MaxPool", "input", _infer, ns_per_tap=0.3, dtypes=numbers)
def _maximum(block: WindowBlock, out: Array, images: Array) -> None:
    """The largest element in each window of `ksize`. In a tie, the first gets the gradient."""
    lowest, _ = value_range(images.dtype)
    np.maximum.reduce(_taps(block, images, lowest), 0, out=out[block.place])


def _winners(block: WindowBlock, images: Array, pooled: Array) -> Any:
    """For each window, true at the first tap that holds its maximum."""
    peaks = pooled[block.place]
    hits: Array = _taps(block, images, math.nan) == peaks
    if math.isnan(peaks.max()):
        hits |= _taps(block, np.isnan(images))
    if len(hits) > _FEW_TAPS:
        return np.equal.outer(np.arange(len(hits)), hits.argmax(0))
    taken = hits[0].copy()
    for tap in hits[1:]:
        np.greater(tap, taken, out=tap)
        taken |= tap
    return hits


def _masked(values: Array, mask: Array) -> Any:
    """By the bits, so that an infinity that is left out gives 0 and not NaN."""
    return np.multiply(values.view(f"i{values.itemsize}"), mask)


@_window_op("_MaxPoolScatter", "gradients input pooled", like_input(1), ns_per_tap=1.3, adds=True)
def _scatter(block: WindowBlock, out: Array, gradients: Array, images: Array, pooled: Array) -> None:
    """Each window's gradient, added where `input` has that window's maximum."""
    values = _masked(gradients[block.place], _winners(block, images, pooled)).view(out.dtype)
    block.add_windows(out, values.reshape(block.rows.window, block.columns.window, *values.shape[1:]))


@_window_op("_MaxPoolGather", "values input pooled", like_input(2), ns_per_tap=1.3)
def _gather(block: WindowBlock, out: Array, values: Array, images: Array, pooled: Array) -> None:
    """The values where `input` has each window's maximum: the adjoint of _MaxPoolScatter."""
    bits = _masked(_taps(block, values), _winners(block, images, pooled))
    out[block.place] = np.bitwise_or.reduce(bits, 0).view(out.dtype)


def _counts(block: WindowBlock, dtype: DType) -> Any:
    """Padding is left out of an average."""
    rows, columns = block.rows.covered()[block.place[1]], block.columns.covered()[block.place[2]]
    return (rows[:, None, None] * columns[:, None]).astype(dtype)


@_window_op("AvgPool", "input", _infer, ns_per_tap=0.5, dtypes=fractions)
def _average(block: WindowBlock, out: Array, images: Array) -> None:
    """The mean of each window of `ksize`. Padding is not counted."""
    taps = _taps(block, images)
    wide = accumulator(out.dtype, len(taps))
    out[block.place] = np.add.reduce(taps, 0, wide) / _counts(block, wide)


@_window_op("_AvgPoolSpread", "gradients", of_shape, ns_per_tap=0.7, adds=True, attrs=_MOVES_AND_SHAPE)
def _spread(block: WindowBlock, out: Array, gradients: Array) -> None:
    """The adjoint of AvgPool, for an input of `shape`."""
    window = (block.rows.window, block.columns.window)
    shares = gradients[block.place] / _counts(block, accumulator(out.dtype, math.prod(window)))
    block.add_windows(out, np.broadcast_to(shares, (*window, *shares.shape)))
