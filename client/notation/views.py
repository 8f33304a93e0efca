"""NumPy's views, on tensors whose values never change.

A slice, a reshape or a transpose of a tensor remembers where it came from. A write to it makes a new value for the
first of its ancestors that Python still holds, and then takes the views of that again. None keeps another alive.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from tapewire.client.notation.indexing import is_basic, read, written
from tapewire.executor.ops.notation import Operand, op
from tapewire.wire.dtypes import Shape
from tapewire.wire.errors import FailedPreconditionError

_RESHAPES = frozenset(["Reshape", "ExpandDims", "Squeeze"])
VIEW_OPS = _RESHAPES | {"Transpose", "ReverseV2", "StridedSlice", "Real", "Imag"}
# In an op's place, for an index in which scalar tensors stand for integers.
_INDEX = "index"
# How many dropped ancestors are looked past for one that is held. An index leaves one or two.
_NEAR = 4


class Writer(Protocol):
    """What a write needs of the `Session`."""

    def rebind(self, tensor: Any, new: Any) -> None: ...
    def is_source(self, tensor: Any) -> bool: ...
    def is_paused_source(self, tensor: Any) -> bool: ...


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
        found = read(parent, self.index()) if self.op == _INDEX else op(self.op, parent, **self.attrs)
        found._view = None
        return found

    def put_into(self, parent: Any, value: Any) -> Any:
        match self.op:
            case "Reshape":
                return value.reshape(parent.shape)
            case "Real":
                return op("Complex", value, op("Imag", parent))
            case "Imag":
                return op("Complex", op("Real", parent), value)
            case "Transpose" if (order := self.attrs.get("perm")) is not None:
                return op("Transpose", value, perm=sorted(range(value.ndim), key=lambda i: order[i] % value.ndim))
            case "Transpose" | "ReverseV2":
                return op(self.op, value, **self.attrs)
        return written(parent, self.index(), value, "set")

    def index(self) -> Any:
        if self.op == _INDEX:
            return self.attrs["items"]
        begin, end = self.attrs["begin"], self.attrs["end"]
        return tuple(map(slice, begin, end, self.attrs.get("strides") or [1] * len(end)))

    def is_apart_from(self, sibling: "View", shape: Shape) -> bool:
        """Whether both are slices of their parent, which has this shape, and lie side by side along some axis."""
        if not self.op == sibling.op == "StridedSlice":
            return False
        for size, *cuts in zip(shape, self.index(), sibling.index(), strict=False):
            a, b = (range(size)[cut] for cut in cuts)
            if a and b and (max(a[0], a[-1]) < min(b[0], b[-1]) or max(b[0], b[-1]) < min(a[0], a[-1])):
                return True
        return False


def view_of(x: Any) -> View:
    if x._view is None:
        x._view = View(x)
    return x._view  # type: ignore[no-any-return]


def _long_axes(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def link_result(parent: Any, child: Any, name: str, attrs: Mapping[str, Any] | None) -> None:
    """Notes that `child` is the result of one of the `VIEW_OPS`, unless NumPy would have copied."""
    is_contiguous, before, after = view_of(parent).is_contiguous, parent._spec.shape, child._spec.shape
    if name in _RESHAPES:
        if is_contiguous or _long_axes(before) == _long_axes(after):
            link_reshaped(parent, child)
    elif name == "StridedSlice" and is_contiguous and attrs and set(attrs.get("strides") or ()) <= {1}:
        rest = next((axis + 1 for axis, size in enumerate(after) if size > 1), len(after))
        _link(parent, child, name, attrs, before[rest:] == after[rest:])
    else:
        _link(parent, child, name, attrs or {}, False)


def link_reshaped(parent: Any, child: Any) -> None:
    _link(parent, child, "Reshape", {"shape": child._spec.shape}, view_of(parent).is_contiguous)


def link_part(parent: Any, part: Any, index: Any) -> None:
    """Makes `parent[index]` a view just where NumPy's is one, whatever the ops that it took."""
    if is_basic(index) and (part._spec.rank or index is ...):
        if part._view is None:  # it is all of the tensor
            link_reshaped(parent, part)
        return
    part._view = None
    items = index if type(index) is tuple else (index,)
    if part._spec.rank and all(_is_integer(item) or is_basic(item) for item in items):
        now = tuple(+item if _is_integer(item) else item for item in items)
        is_row = all(_is_integer(item) or type(item) is int for item in items)
        _link(parent, part, _INDEX, {"items": now}, is_row and view_of(parent).is_contiguous)


def _is_integer(item: Any) -> bool:
    """Such as an argmax, or a loop's counter, which in NumPy would be no array."""
    return isinstance(item, Operand) and not item._spec.rank and item.dtype.kind != "b"


def _link(parent: Any, child: Any, name: str, attrs: Mapping[str, Any], is_contiguous: bool) -> None:
    above = view_of(parent)
    view = child._view = View(child)
    view.parent, view.op, view.attrs = above, name, attrs
    view.is_contiguous, view.in_place = is_contiguous, above.in_place
    # What Python has dropped is forgotten as more comes, so that neither `x = x[1:]` nor `x[i]` in a loop adds up.
    ancestor = above.parent
    for _ in range(_NEAR):
        if ancestor is None or ancestor.tensor() is not None:
            break
        ancestor = ancestor.parent
    if ancestor is None:
        above.parent = None
    if len(above.children) >= 8 and len(above.children).bit_count() == 1:
        above.children = [ref for ref in above.children if ref() is not None]
    if child._builder is parent._builder:  # else it is a trace's, during which the parent cannot be written to
        above.children.append(weakref.ref(view))


def write_through(x: Any, change: Callable[[Any], Any], writer: Writer) -> None:
    """Gives x the `change` of its value, and with it all that shares its elements."""
    line = view_of(x).lineage()
    # A view may have been taken before a tape began, so it is taken again. A gradient by the view itself needs it kept.
    values: list[Any] = [line[0].tensor()]
    for view in line[1:]:
        values.append(view.tensor() if _holds(view, writer.is_source) else view.taken_from(values[-1]))
    reached = _reached(line, [value.shape for value in values])
    if any(_holds(view, writer.is_paused_source) for view in (line[0], *reached)):
        raise FailedPreconditionError(
            "a tape watches this tensor but is paused, so the write would cut off its gradient; write while the tape "
            "records, or after its block."
        )
    if any(_holds(view, writer.is_source) and view not in line for view in reached):
        raise FailedPreconditionError(
            "this write would change a view that a tape is watching, and cut off its gradient; watch the tensor that "
            "the view comes from, or a .copy() of the view."
        )
    new = change(values[-1])
    for view, parent in zip(line[:0:-1], values[-2::-1], strict=True):
        new = view.put_into(parent, new)
    new._view = None
    writer.rebind(values[0], new)
    current: dict[View | None, Any] = {line[0]: values[0]}
    for view in reached:
        current[view] = view.taken_from(current[view.parent])
        if (held := view.tensor()) is not None:
            writer.rebind(held, current[view])
            current[view] = held


def _holds(view: View, test: Callable[[Any], bool]) -> bool:
    return (held := view.tensor()) is not None and test(held)


def _reached(line: Sequence[View], shapes: Sequence[Shape]) -> list[View]:
    """The views under the first of a lineage that a write to its last may change, each after its parent."""
    steps = {above: (below, shape) for above, below, shape in zip(line, line[1:], shapes, strict=False)}
    found = [line[0]]
    for above in found:
        children = filter(None, [ref() for ref in above.children])
        found += [view for view in children if above not in steps or not view.is_apart_from(*steps[above])]
    return found[1:]
