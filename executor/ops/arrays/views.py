"""Ops whose output is a view of their input, so that they move no data."""

import functools
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tapewire.executor.ops import attrs
from tapewire.executor.ops.arrays.building import filled
from tapewire.executor.ops.record import BoundOp, Kernel, Role, View, define, floats, per_element, with_attrs
from tapewire.executor.ops.shapes import require_broadcast_to
from tapewire.executor.ops.spec import Spec
from tapewire.wire.dtypes import Array, Shape
from tapewire.wire.errors import InvalidArgumentError

Bounds = tuple[int | None, ...]


class RequirementError(InvalidArgumentError):
    """What `_Require` raises. Its message names its own cause, so no op's name goes before it."""


def unmet(message: str, at: float) -> RequirementError:
    """A message that begins with a place in a formula gives it as fields too, as the formula's other errors do."""
    place = re.match(r"[\w ]+, at (?:line (\d+), )?column (\d+)", message)
    fields: dict[str, Any] = {"line": int(place[1] or 1), "column": int(place[2])} if place else {}
    return RequirementError(message.replace("{}", f"{at:.10g}"), **fields)


def _same(x: Any, *_: Any, **__: Any) -> Any:
    return x


def _all(*inputs: Any) -> Any:
    return inputs


def _check_numerics(x: Array, message: str) -> Array:
    # The extremes show NaN and infinities without an array of flags.
    parts = (x.real, x.imag) if x.dtype.kind == "c" else (x,)
    if x.size and not all(math.isfinite(part.min()) and math.isfinite(part.max()) for part in parts):
        found = [word for word, test in (("NaN", np.isnan), ("Infinity", np.isinf)) if test(x).any()]
        raise InvalidArgumentError(f"{message[:400]}: the tensor had {' and '.join(found)} values.")
    return x


def _require(x: Array, ok: Array, at: Array, message: str) -> Array:
    if not ok.all():
        raise unmet(message, np.broadcast_to(at, ok.shape)[~ok].min())
    return x


def _infer_reshape(x: Spec, shape: Shape) -> Spec:
    known = math.prod(size for size in shape[:64] if size != -1)
    if shape.count(-1) == 1 and known and x.size % known == 0:
        return x.with_shape([x.size // known if size == -1 else size for size in shape])
    if -1 in shape or known != x.size:
        raise InvalidArgumentError(
            f"the {x.size} elements of shape {list(x.shape)} cannot take the shape {list(shape[:64])}, "
            "in which at most one size may be -1."
        )
    return x.with_shape(shape)


def _infer_expand_dims(x: Spec, axis: int) -> Spec:
    return x.with_shape((*x.shape[:axis], 1, *x.shape[axis:]))


def _infer_squeeze(x: Spec, axis: tuple[int, ...] | None) -> Spec:
    gone = axis or [i for i, size in enumerate(x.shape) if size == 1]
    for i in gone:
        if x.shape[i] != 1:
            raise InvalidArgumentError(f"axis {i} of the shape {list(x.shape)} has size {x.shape[i]}, not 1.")
    return x.with_shape([size for i, size in enumerate(x.shape) if i not in gone])


def _infer_transpose(x: Spec, perm: tuple[int, ...] | None) -> Spec:
    if perm is not None and len(perm) != x.rank:
        raise InvalidArgumentError(f"'perm' {list(perm)} must name each axis of the shape {list(x.shape)}.")
    return x.with_shape(x.shape[::-1] if perm is None else [x.shape[axis] for axis in perm])


def _infer_broadcast_to(x: Spec, shape: Shape) -> Spec:
    require_broadcast_to("x", x.shape, shape)
    return x.with_shape(shape)


def _broadcast_to(bound: BoundOp) -> Kernel:
    result = bound.outputs[0]
    if result.large:
        return lambda x: np.broadcast_to(x, result.shape)
    return functools.partial(filled, result)  # quicker than making the view, and quicker to compute with


def strided_index(x: Spec, begin: Bounds, end: Bounds, strides: Bounds | None) -> tuple[slice, ...]:
    steps = (1,) * len(begin) if strides is None else strides
    if not len(begin) == len(end) == len(steps) <= x.rank:
        raise InvalidArgumentError(
            f"'begin', 'end' and 'strides' have {len(begin)}, {len(end)} and {len(steps)} entries; "
            f"they need the same number, at most the rank of the shape {list(x.shape)}."
        )
    if 0 in steps:
        raise InvalidArgumentError(f"'strides' {list(steps)} holds a 0.")
    return tuple(map(slice, begin, end, steps))


def _infer_strided(x: Spec, begin: Bounds, end: Bounds, strides: Bounds | None) -> Spec:
    index = strided_index(x, begin, end, strides)
    cut = [len(range(size)[part]) for size, part in zip(x.shape, index, strict=False)]
    return x.with_shape([*cut, *x.shape[len(index) :]])


def _infer_slice(x: Spec, begin: Shape, size: Shape) -> Spec:
    if not len(begin) == len(size) == x.rank:
        raise InvalidArgumentError(f"'begin' and 'size' need an entry for each axis of {list(x.shape)}.")
    sizes = [whole - start if n == -1 else n for whole, start, n in zip(x.shape, begin, size, strict=True)]
    if any(n < 0 or start + n > whole for whole, start, n in zip(x.shape, begin, sizes, strict=True)):
        raise InvalidArgumentError(
            f"'begin' {list(begin)} and 'size' {list(size)} are out of range for the shape {list(x.shape)}."
        )
    return x.with_shape(sizes)


def view_index(bound: BoundOp) -> tuple[slice, ...]:
    """The NumPy index of a Slice, StridedSlice or ReverseV2."""
    x, result = bound.inputs[0], bound.outputs[0]
    if "size" in bound.attrs:
        return tuple(slice(start, start + n, 1) for start, n in zip(bound.attrs["begin"], result.shape, strict=True))
    if "axis" in bound.attrs:
        return tuple(slice(None, None, -1 if axis in bound.attrs["axis"] else 1) for axis in range(x.rank))
    return strided_index(x, **bound.attrs)


def _reshape(bound: BoundOp) -> Kernel:
    shape = bound.outputs[0].shape
    return lambda x: x.reshape(shape)


def _slice(bound: BoundOp) -> Kernel:
    return operator.itemgetter(view_index(bound))


def _alias(name: str, doc: str, inputs: str | Mapping[str, Role], kernel: Kernel = _same, **fields: Any) -> None:
    """An op whose result is its input, unchanged."""
    defaults: dict[str, Any] = {"infer": _same, "cost": per_element(0)}
    define(name, doc, inputs, kernel=with_attrs(kernel), view=View.SAME, **(defaults | fields))


def _reshaping(name: str, doc: str, infer: Any, view: View = View.SAME, **op_attrs: attrs.Attr) -> None:
    define(name, doc, "x", infer, _reshape, view=view, attrs=op_attrs, cost=per_element(0))


def _strided(name: str, doc: str, infer: Any, make: Callable[[BoundOp], Kernel] = _slice, **op_attrs: Any) -> None:
    define(name, doc, "x", infer, make, view=View.STRIDED, attrs=op_attrs, cost=per_element(0))


STRIDED_ATTRS: dict[str, Any] = {"begin": attrs.BOUNDS, "end": attrs.BOUNDS, "strides": attrs.BOUNDS.optional()}
_SOME_AXES = attrs.AXES.optional()
_transpose = with_attrs(lambda x, perm: x.transpose(perm))

_alias("Identity", "x, as a new tensor.", "x")
_alias("StopGradient", "x, with no gradient.", "x", differentiable=False)
_alias("IdentityN", "Each input, as a new tensor.", {"*inputs": Role.FREE}, _all, infer=_all, multiple=True)
_alias("_After", "x, once the other input is computed. It fails if that does.", {"x": Role.FREE, "other": Role.FREE})
_alias(
    "CheckNumerics",
    "x, unless it holds NaN or an infinity: then it fails with `message`. Its gradient is checked too.",
    "x",
    _check_numerics,
    attrs={"message": attrs.TEXT.optional("check failed")},
    dtypes=floats,
    cost=per_element(0.5),
    may_fail=True,
)
_alias(
    "_Require",
    "x, if `ok` holds everywhere. Else it fails with `message`, in which {} stands for the least `at` where not.",
    {"x": Role.FREE, "ok": Role.CONDITION, "at": Role.FREE},
    _require,
    attrs={"message": attrs.TEXT},
    may_fail=True,
)
_reshaping(
    "Reshape",
    "The same elements in another shape, in which one size may be -1.",
    _infer_reshape,
    View.RESHAPED,
    shape=attrs.integers(-1),
)
_reshaping("ExpandDims", "x with a new axis of size 1.", _infer_expand_dims, axis=attrs.NEW_AXIS)
_reshaping("Squeeze", "x without the axes in `axis`, or without all axes of size 1.", _infer_squeeze, axis=_SOME_AXES)
_strided(
    "Transpose", "x with its axes in the order `perm`, or reversed.", _infer_transpose, _transpose, perm=_SOME_AXES
)
_strided("BroadcastTo", "x repeated to fill `shape`.", _infer_broadcast_to, _broadcast_to, shape=attrs.integers(0))
_strided(
    "Slice",
    "The block of `size` at `begin`. A size of -1 runs to the end.",
    _infer_slice,
    begin=attrs.integers(0),
    size=attrs.integers(-1),
)
_strided(
    "StridedSlice",
    "`x[begin:end:strides]` on the leading axes, as in Python. A null is an open end.",
    _infer_strided,
    **STRIDED_ATTRS,
)
_strided("ReverseV2", "x reversed along `axis`.", _same, axis=attrs.AXES)
