"""Sliding windows over NHWC images, which convolution and pooling share."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapewire.executor.ops import attrs
from tapewire.executor.ops.record import BoundOp, Part
from tapewire.executor.ops.tiles import tiles
from tapewire.wire.dtypes import Array, Shape
from tapewire.wire.errors import InvalidArgumentError

# Windows are unfolded a block at a time, so scratch stays near this many elements whatever the input.
_BLOCK_ELEMENTS = 1 << 18
_ALL = slice(None)


def _spatial(value: Any, rank: int | None) -> tuple[int, ...]:
    sizes = attrs.integers(1).parse(value, rank)
    if len(sizes) in (1, 2):
        return (1, sizes[0], sizes[-1], 1)
    if len(sizes) != 4 or sizes[0] != 1 or sizes[3] != 1:
        raise InvalidArgumentError(
            f"must be [1, height, width, 1], [height, width] or one number, but it is {list(sizes[:8])}."
        )
    return tuple(sizes)


def _sides(value: Any, rank: int | None) -> tuple[int, ...]:
    sizes = attrs.integers(0).parse(value, rank)
    if len(sizes) == 8 and not any(sizes[:2] + sizes[6:]):  # TensorFlow's, with the batch and the channels
        return tuple(sizes[2:6])
    if len(sizes) != 4:
        raise InvalidArgumentError(f"must be [top, bottom, left, right], but it is {list(sizes[:9])}.")
    return tuple(sizes)


SPATIAL = attrs.Attr("list[int]", _spatial)
PADDINGS = {
    "padding": attrs.choice("VALID", "SAME", "EXPLICIT").optional("VALID"),
    "explicit_paddings": attrs.Attr("list[int]", _sides).optional(),
}


class Sweep(NamedTuple):
    """How a window moves along one axis. The first window begins `before` elements ahead of the image."""

    size: int
    window: int
    stride: int
    before: int
    steps: int
    dilation: int = 1

    @property
    def span(self) -> int:
        """From a window's first tap to its last."""
        return (self.window - 1) * self.dilation + 1

    def trimmed(self) -> "Sweep":
        """Without the ends of the window that only ever cover padding."""
        skipped = max(self.before - (self.steps - 1) * self.stride, 0) // self.dilation
        window = min(self.window, -(-(self.size + self.before) // self.dilation)) - skipped
        return self._replace(window=max(window, 1), before=self.before - skipped * self.dilation)

    def covered(self) -> Array:
        """How many of the image's elements each window holds."""
        starts = np.arange(self.steps) * self.stride - self.before
        return np.minimum(starts + self.window, self.size) - np.maximum(starts, 0)

    def reach(self, steps: slice) -> tuple[slice, slice, int]:
        """What these steps read of the image, where that lies in their padded span, and the span's length."""
        start = steps.start * self.stride - self.before
        length = (steps.stop - steps.start - 1) * self.stride + self.span
        first = max(start, 0)
        last = max(min(start + length, self.size), first)
        return slice(first, last), slice(first - start, last - start), length

    @property
    def has_gaps(self) -> bool:
        """Whether it skips pixels, within a window or between two."""
        return self.dilation > 1 or self.stride > self.window

    def lines(self, steps: slice) -> list[tuple[slice, slice, slice]]:
        """(taps, steps from the first of these, pixels) that cover what they read. Each has one tap, or one step."""
        start, count = steps.start * self.stride - self.before, steps.stop - steps.start
        if self.window <= count:
            found = (_within(self.size, start + i * self.dilation, self.stride, count) for i in range(self.window))
            return [(slice(i, i + 1), *line) for i, line in enumerate(found) if line]
        found = (_within(self.size, start + i * self.stride, self.dilation, self.window) for i in range(count))
        return [(line[0], slice(i, i + 1), line[1]) for i, line in enumerate(found) if line]


def _within(size: int, start: int, step: int, count: int) -> tuple[slice, slice] | None:
    """Which of `count` evenly spaced positions lie in an axis of this size, and where."""
    first, last = max(-(start // step), 0), min(-((start - size) // step), count)
    return (slice(first, last), slice(start + first * step, start + last * step, step)) if first < last else None


def sweeps(image: Shape, window: Sequence[int], moves: Mapping[str, Any]) -> tuple[Sweep, Sweep]:
    """`moves` are the op's attributes."""
    padding, sides = moves["padding"], moves["explicit_paddings"]
    if (padding == "EXPLICIT") != (sides is not None):
        raise InvalidArgumentError("'explicit_paddings' and the padding \"EXPLICIT\" must be given together.")

    def sweep(axis: int) -> Sweep:
        size, stride, taps = image[axis], moves["strides"][axis], window[axis - 1]
        dilation = moves["dilations"][axis] if "dilations" in moves and taps > 1 else 1
        span = (taps - 1) * dilation + 1
        before, after = sides[2 * axis - 2 : 2 * axis] if sides else (0, 0)
        if padding == "SAME":
            steps = -(-size // stride)
            before = max((steps - 1) * stride + span - size, 0) // 2
        elif span <= before + size + after:
            steps = (before + size + after - span) // stride + 1
        else:
            raise InvalidArgumentError(
                f"a window of {list(window)}{' when dilated' * (dilation > 1)} does not fit in the images of shape "
                f'{list(image)}; make it smaller, or use the padding "SAME".'
            )
        return Sweep(size, taps, stride if steps > 1 else 1, before, steps, dilation)

    return sweep(1), sweep(2)


class WindowBlock(NamedTuple):
    """Some images, rows and columns of the result. Windows are [tap row, tap column, n, h, w, channel]."""

    place: tuple[slice, slice, slice]
    rows: Sweep
    columns: Sweep

    def windows(self, images: Array, padding: Any = 0) -> Array:
        """For reading: it may be a view."""
        source, inside, span = self._placed(images)
        if source.shape == span:
            return self._unfolded(np.ascontiguousarray(source))
        padded = np.full(span, padding, images.dtype)
        padded[inside] = source
        return self._unfolded(padded)

    def add_windows(self, images: Array, values: Array) -> None:
        """The adjoint of `windows`: adds each value to the pixel that its window would have read."""
        target, inside, span = self._placed(images)
        direct = target.shape == span and target.flags.c_contiguous
        padded = target if direct else np.zeros(span, images.dtype)
        windows = self._unfolded(padded)
        for (i, h), (j, w) in itertools.product(_apart(self.rows, windows, 0), _apart(self.columns, windows, 1)):
            cut = windows[i, j, :, h, w]
            np.add(cut, values[i, j, :, h, w], out=cut)
        if not direct:
            target += padded[inside]

    def _placed(self, images: Array) -> tuple[Array, tuple[slice, ...], Shape]:
        rows, inner_rows, height = self.rows.reach(self.place[1])
        columns, inner_columns, width = self.columns.reach(self.place[2])
        part = images[self.place[0], rows, columns]
        return part, (_ALL, inner_rows, inner_columns), (len(part), height, width, images.shape[3])

    def _shape(self, images: Array) -> Shape:
        return (self.rows.window, self.columns.window, *(cut.stop - cut.start for cut in self.place), images.shape[3])

    def _unfolded(self, padded: Array) -> Array:
        n, h, w, c = padded.strides
        strides = (h, w, n, h * self.rows.stride, w * self.columns.stride, c)
        return np.ndarray(self._shape(padded), padded.dtype, padded, 0, strides)


class _BlockWithGaps(WindowBlock):
    """Its padded span could be of any size, so it copies only the pixels that it reads."""

    def windows(self, images: Array, padding: Any = 0) -> Array:
        windows = np.full(self._shape(images), padding, images.dtype)
        for part, pixels in self._paired(windows, images):
            part[...] = pixels
        return windows

    def add_windows(self, images: Array, values: Array) -> None:
        for part, pixels in self._paired(values, images):
            pixels += part

    def _paired(self, windows: Array, images: Array) -> Iterator[tuple[Array, Array]]:
        """Views of the windows, and of the pixels that they stand for."""
        lines = itertools.product(self.rows.lines(self.place[1]), self.columns.lines(self.place[2]))
        for (i, h, rows), (j, w, columns) in lines:
            part = windows[i, j, :, h, w].transpose(2, 0, 3, 1, 4, 5)
            yield part, images[self.place[0], rows, columns].reshape(part.shape)


def _apart(sweep: Sweep, windows: Array, axis: int) -> list[tuple[slice, slice]]:
    """(taps, steps) that cover an axis, in few pieces, none of which holds a pixel twice."""
    steps = windows.shape[3 + axis]
    if -(-sweep.window // sweep.stride) <= steps:
        return [(slice(tap, tap + sweep.stride), _ALL) for tap in range(0, sweep.window, sweep.stride)]
    return [(_ALL, slice(step, step + 1)) for step in range(steps)]


def blocks(count: int, channels: int, rows: Sweep, columns: Sweep) -> Iterator[WindowBlock]:
    """Blocks that cover the result for `count` images, each of one window at least."""
    per_window = rows.window * columns.window * channels
    places = tiles((count, rows.steps, columns.steps), _BLOCK_ELEMENTS // max(per_window, 1))
    kind = _BlockWithGaps if rows.has_gaps or columns.has_gaps else WindowBlock
    return (kind(place, rows, columns) for place in places)


def by_images(*batched: int) -> Callable[[BoundOp, Sequence[Array], Array, int], list[Part]]:
    """Splits a kernel that fills `out` along the batch, which the inputs at these positions have."""

    def split(bound: BoundOp, inputs: Sequence[Array], out: Array, count: int) -> list[Part]:
        step = -(-len(out) // count)
        cuts = [slice(start, start + step) for start in range(0, len(out), step)]
        return [
            functools.partial(
                bound.kernel, *(x[cut] if i in batched else x for i, x in enumerate(inputs)), out=out[cut]
            )
            for cut in cuts
        ]

    return split
