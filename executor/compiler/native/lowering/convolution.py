"""Lowering rules of Conv2D and its adjoints. The windows are a view of the padded images.

The labels are n, h, w for the batch, rows and columns; i, j for the taps; g, c, o for the group, channel and output.
"""

import itertools
import math
from typing import NamedTuple

from tapewire.executor.compiler.native.lowering.affine import Affine, dense
from tapewire.executor.compiler.native.lowering.builder import Builder
from tapewire.executor.compiler.native.lowering.contraction import Contraction, Labelled
from tapewire.executor.compiler.native.lowering.moves import cut, padded
from tapewire.executor.compiler.native.lowering.rules import rule
from tapewire.executor.compiler.native.lowering.tensors import LazyTensor
from tapewire.executor.ops.nn.convolution import Geometry, geometry
from tapewire.executor.ops.nn.windows import Sweep
from tapewire.executor.ops.record import BoundOp

# With fewer columns than this, vectors are better laid along the groups.
_FEW_COLUMNS = 4
_MOST_PHASES = 16
# The kernel stores little padding, and so takes the cases whose padding dwarfs their images.
_MOST_PADDED = 16


def _reach(sweep: Sweep) -> int:
    return (sweep.steps - 1) * sweep.stride + sweep.span


def _suits(found: Geometry) -> bool:
    plane = max(math.prod(x.shape[1:3]) for x in (found.images, found.maps))
    padded_plane = math.prod(max(_reach(sweep), sweep.before) for sweep in (found.rows, found.columns))
    return found.maps.dtype.kind == "f" and padded_plane <= _MOST_PADDED * (plane + 16)


def _windows(b: Builder, images: LazyTensor, rows: Sweep, columns: Sweep, groups: int) -> Labelled:
    sides = [(max(sweep.before, 0), max(_reach(sweep) - sweep.before - sweep.size, 0)) for sweep in (rows, columns)]
    whole = b.shared(("padded", images, *sides), lambda: b.contiguous(padded(b, images, [(0, 0), *sides, (0, 0)])))
    (count, _, _, channels), (n, h, w, c) = whole.shape, whole.detail.steps
    start = whole.detail.offset + max(-rows.before, 0) * h + max(-columns.before, 0) * w
    shape = (count, rows.steps, columns.steps, rows.window, columns.window, groups, channels // groups)
    steps = (n, h * rows.stride, w * columns.stride, h * rows.dilation, w * columns.dilation, c * shape[-1], c)
    return Labelled.of(b.load(whole.memory, shape, Affine(start, steps)), "nhwijgc")


def _grouped(b: Builder, x: LazyTensor, groups: int) -> LazyTensor:
    return b.reshape(b.contiguous(x), (*x.shape[:3], groups, x.shape[3] // groups))


def _summed(b: Builder, windows: Labelled, other: Labelled, rows: str, depth: str, outputs: int) -> LazyTensor:
    """As [*rows, group, output]."""
    sizes = dict(zip("nhwijgc", windows.tensor.shape, strict=True)) | {"o": outputs}
    contraction = Contraction(windows, other, "g", rows, depth, "o", sizes)
    is_depthwise = outputs < min(_FEW_COLUMNS, sizes["g"])
    found = contraction.as_sum(b, "nhwijcgo") if is_depthwise else contraction.as_product(b)
    return found.viewed(b, rows + "go", sizes)


@rule("Conv2D")
def _to_maps(b: Builder, bound: BoundOp, images: LazyTensor, filters: LazyTensor) -> LazyTensor | None:
    if not _suits(found := geometry(bound)):
        return None
    filters = _grouped(b, filters, found.groups)
    windows = _windows(b, images, found.rows, found.columns, found.groups)
    return _summed(b, windows, Labelled.of(filters, "ijcgo"), "nhw", "ijc", filters.shape[-1])


@rule("_Conv2DFilter")
def _to_filter(b: Builder, bound: BoundOp, images: LazyTensor, maps: LazyTensor) -> LazyTensor | None:
    if not _suits(found := geometry(bound)):
        return None
    maps = _grouped(b, maps, found.groups)
    windows = _windows(b, images, found.rows, found.columns, found.groups)
    return _summed(b, windows, Labelled.of(maps, "nhwgo"), "ijc", "nhw", maps.shape[-1])


class _Phase(NamedTuple):
    """Every stride-th pixel along an axis. The same few taps reach them all, so they are a convolution of the maps."""

    pixels: range
    # Last to first. Empty if no tap reaches these pixels.
    taps: range
    sweep: Sweep


def _phases(sweep: Sweep) -> list[_Phase]:
    found, period = [], sweep.stride // math.gcd(sweep.stride, sweep.dilation)
    for start in range(min(sweep.stride, sweep.size)):
        pixels, padded_start = range(start, sweep.size, sweep.stride), start + sweep.before
        first = next((tap for tap in range(period) if (padded_start - tap * sweep.dilation) % sweep.stride == 0), None)
        taps = range(0) if first is None else range(first, sweep.window, period)[::-1]
        before = (taps[0] * sweep.dilation - padded_start) // sweep.stride if taps else 0
        back = Sweep(sweep.steps, len(taps), 1, before, len(pixels), period * sweep.dilation // sweep.stride)
        found.append(_Phase(pixels, taps, back))
    return found


@rule("Conv2DTranspose")
def _to_images(b: Builder, bound: BoundOp, maps: LazyTensor, filters: LazyTensor) -> LazyTensor | None:
    found = geometry(bound)
    if not _suits(found) or found.rows.stride * found.columns.stride > _MOST_PHASES:
        return None
    (count, height, width, _), groups = found.images.shape, found.groups
    filters, shape = _grouped(b, filters, groups), (count, height, width, groups, found.filters.shape[2])
    (_, (n, h, w, *rest)), pieces = dense(shape), []
    for rows, columns in itertools.product(_phases(found.rows), _phases(found.columns)):
        if rows.taps and columns.taps:
            taps = Labelled.of(cut(b, filters, [rows.taps, columns.taps, *map(range, filters.shape[2:])]), "ijogc")
            piece = _summed(b, _windows(b, maps, rows.sweep, columns.sweep, groups), taps, "nhw", "ijc", shape[-1])
        else:
            piece = b.number(0, maps.dtype, (count, len(rows.pixels), len(columns.pixels), *shape[3:]))
        steps = (n, h * rows.pixels.step, w * columns.pixels.step, *rest)
        pieces.append((piece, Affine(rows.pixels.start * h + columns.pixels.start * w, steps)))
    return pieces[0][0] if pieces[0][0].shape == shape else b.assemble(shape, pieces)
