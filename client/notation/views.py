"""NumPy's views, on tensors whose values never change.

A slice, a reshape or a transpose of a tensor remembers where it came from. A write to it makes a new value for the
first of its ancestors that Python still holds, and then takes every view of that again. None keeps another alive.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from tapewire.client.notation.indexing import written
from tapewire.executor.ops.notation import op
from tapewire.wire.dtypes import Shape

VIEW_OPS = frozenset(["Reshape", "ExpandDims", "Squeeze", "Transpose", "ReverseV2", "StridedSlice"])
# How many dropped ancestors are looked past for one that is held. An index leaves one or two.
_NEAR = 4
_KEEPING_ORDER = ("Reshape", "ExpandDims", "Squeeze")


class View:
    """One tensor's place among those that NumPy would hold in one buffer. The tensor owns it, as its `_view`."""

    __slots__ = ("__weakref__", "attrs", "children", "in_place", "is_contiguous", "op", "parent", "tensor")

    def __init__(self, tensor: Any) -> None:
        self.tensor = weakref.ref(tensor)
        # The op that makes it from its parent.
        self.parent: View | None = None
        self.op = ""
        self.attrs: Mapping[str, Any] = {}
        self.children: list[weakref.ref[View]] = []
        self.is_contiguous = True
        # Whether `+=` writes to it, as it does to what the array API made.
        self.in_place = False

    def lineage(self) -> list["View"]:
        """From the first ancestor that is still held, down to itself."""
        line = [self]
        while line[-1].parent is not None:
            line.append(line[-1].parent)
        while line[-1].tensor() is None:
            line.pop()
        return line[::-1]

    def taken_from(self, parent: Any) -> Any:
        found = op(self.op, parent, **self.attrs)
        found._view = None
        return found

    def put_into(self, parent: Any, value: Any) -> Any:
        if self.op in _KEEPING_ORDER:
            return value.reshape(parent.shape)
        if self.op == "StridedSlice":
            begin, end = self.attrs["begin"], self.attrs["end"]
            return written(
                parent, tuple(map(slice, begin, end, self.attrs.get("strides") or [1] * len(end))), value, "set"
            )
        if (order := self.attrs.get("perm")) is not None:
            return op("Transpose", value, perm=sorted(range(value.ndim), key=lambda i: order[i] % value.ndim))
        return op(self.op, value, **self.attrs)


def view_of(x: Any) -> View:
    if x._view is None:
        x._view = View(x)
    return x._view  # type: ignore[no-any-return]


def _long_axes(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def link(parent: Any, child: Any, name: str, attrs: Mapping[str, Any] | None) -> None:
    """Notes that `child` is this op's result, unless NumPy would have copied."""
    above, before, after = view_of(parent), parent._spec.shape, child._spec.shape
    if name == "Reshape" and not above.is_contiguous and _long_axes(before) != _long_axes(after):
        return
    view = child._view = View(child)
    view.parent, view.op, view.attrs, view.in_place = above, name, attrs or {}, above.in_place
    view.is_contiguous = above.is_contiguous and name in _KEEPING_ORDER
    if name == "StridedSlice" and above.is_contiguous and set(view.attrs.get("strides") or ()) <= {1}:
        rest = next((axis + 1 for axis, size in enumerate(after) if size > 1), len(after))
        view.is_contiguous = before[rest:] == after[rest:]
    # What Python has dropped is forgotten as more comes, so that neither `x = x[1:]` nor `x[i]` in a loop adds up.
    ancestor = above.parent
    for _ in range(_NEAR):
        ancestor = ancestor.parent if ancestor is not None and ancestor.tensor() is None else ancestor
    if ancestor is None:
        above.parent = None
    if len(above.children) >= 8 and len(above.children).bit_count() == 1:
        above.children = [ref for ref in above.children if ref() is not None]
    above.children.append(weakref.ref(view))


def write_through(x: Any, new: Any, rebind: Callable[[Any, Any], None]) -> None:
    """Gives x a new value, and with it all that shares its elements. `rebind` does so for one tensor."""
    top, *below = view_of(x).lineage()
    values = [top.tensor()]
    for view in below[:-1]:
        values.append(view.taken_from(values[-1]))
    for view, parent in zip(below[::-1], values[::-1], strict=False):
        new = view.put_into(parent, new)
    new._view = None
    rebind(values[0], new)
    pending = [(top, values[0])]
    while pending:
        above, value = pending.pop()
        for view in filter(None, [ref() for ref in above.children]):
            part, tensor = view.taken_from(value), view.tensor()
            if tensor is not None and tensor._builder is part._builder:
                rebind(tensor, part)
                part = tensor
            pending.append((view, part))
