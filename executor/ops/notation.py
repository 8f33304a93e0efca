"""NumPy's operators and indexing in terms of ops, shared by client tensors, formulas and gradient rules."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from tapewire.executor.ops.spec import Spec
from tapewire.executor.ops.subscripts import Subscript, as_operand, checked, is_lookup, selection
from tapewire.wire.dtypes import BOOL, INT64, Array, DType, Shape, complex_dtype
from tapewire.wire.errors import InvalidArgumentError, shown
from tapewire.wire.json.literals import holds_complex, read_value


def _binary(name: str) -> tuple[Any, Any]:
    return (
        lambda self, other: self._op(name, (self, other), None),
        lambda self, other: self._op(name, (other, self), None),
    )


class Operand:
    """Anything that can stand as an op's input and knows how to issue more ops."""

    __slots__ = ("_spec",)
    _spec: Spec
    # Has `array * tensor` come to `__rmul__`.
    __array_ufunc__ = None
    # Whether it stands for a Python number, and so takes its neighbours' float dtype.
    _is_weak = False

    def _op(self, name: str, operands: Sequence[Any], attrs: Mapping[str, Any] | None) -> Any:
        raise NotImplementedError

    def _known_value(self) -> Array | None:
        """Its value, if that can be had before any op runs. `library.static` is the way to ask."""
        return None

    @property
    def shape(self) -> Shape:
        """The size of each axis. For a parallel tensor, that on each replica, or None where they differ."""
        return _common_shape(self._spec) if self._spec.uneven else self._spec.shape

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of its elements."""
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        """How many axes it has."""
        return self._spec.rank

    @property
    def size(self) -> int:
        """How many elements it has."""
        require_even(self, "its size")
        return self._spec.size

    @property
    def T(self) -> Self:
        """The tensor with its axes reversed."""
        return op("Transpose", self)  # type: ignore[no-any-return]

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """The same elements in another shape, in which one size may be -1."""
        return op("Reshape", self, shape=shape[0] if len(shape) == 1 else shape)  # type: ignore[no-any-return]

    def astype(self, dtype: Any) -> Self:
        """The same values in another dtype."""
        return op("Cast", self, dtype=np.dtype(dtype).name)  # type: ignore[no-any-return]

    __add__, __radd__ = _binary("AddV2")
    __sub__, __rsub__ = _binary("Sub")
    __mul__, __rmul__ = _binary("Mul")
    __truediv__, __rtruediv__ = _binary("RealDiv")
    __floordiv__, __rfloordiv__ = _binary("FloorDiv")
    __mod__, __rmod__ = _binary("FloorMod")
    __pow__, __rpow__ = _binary("Pow")
    __and__, __rand__ = _binary("LogicalAnd")
    __or__, __ror__ = _binary("LogicalOr")
    __lt__ = _binary("Less")[0]
    __le__ = _binary("LessEqual")[0]
    __gt__ = _binary("Greater")[0]
    __ge__ = _binary("GreaterEqual")[0]
    __eq__ = _binary("Equal")[0]
    __ne__ = _binary("NotEqual")[0]
    __hash__ = object.__hash__

    def __neg__(self) -> Self:
        return self._op("Neg", (self,), None)  # type: ignore[no-any-return]

    def __pos__(self) -> Self:
        """The value as of now, which for a variable is another tensor. It ends whatever may issue no op."""
        return self

    def __abs__(self) -> Self:
        return self._op("Abs", (self,), None)  # type: ignore[no-any-return]

    def __invert__(self) -> Self:
        return self._op("LogicalNot", (self,), None)  # type: ignore[no-any-return]

    def __matmul__(self, other: Any) -> Self:
        return matmul(self, other)  # type: ignore[no-any-return]

    def __rmatmul__(self, other: Any) -> Self:
        return matmul(other, self)  # type: ignore[no-any-return]

    def __getitem__(self, index: Any) -> Self:
        return _index(self, subscript_of(self, index))  # type: ignore[no-any-return]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar tensor has no length")
        if self.shape[0] is None:
            require_even(self, "its length")
        return self.shape[0]

    def __iter__(self) -> Any:
        now = +self
        return (now[i] for i in range(len(now)))


def _common_shape(x: Spec) -> Any:
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(s.shape for s in x.shards), strict=True))


def require_even(x: Operand, what: str) -> None:
    if x._spec.uneven:
        raise InvalidArgumentError(f"the tensor is {x._spec}, so {what} is not the same on every replica.")


def constant(beside: Operand, name: str, *literals: Any, **attrs: Any) -> Any:
    """The result of an op on literals, on every replica if `beside` is."""
    made, replicas = beside._op(name, literals, attrs or None), len(beside._spec.shards)
    return op("Replicate", made, replicas=replicas) if replicas else made


def op(name: str, *operands: Any, **attrs: Any) -> Any:
    """Any op by name, issued through the first operand that is a tensor."""
    for operand in operands:
        if isinstance(operand, Operand):
            return operand._op(name, operands, attrs or None)
    if first_tensor(operands) is not None:
        return op(name, *map(packed, operands), **attrs)
    raise InvalidArgumentError(f"{name}: at least one input must be a tensor, to say where the op runs.")


def first_tensor(value: Any) -> Any:
    """The first tensor in nested lists and tuples, or None."""
    if not isinstance(value, list | tuple):
        return value if isinstance(value, Operand) else None
    if set(map(type, value)) <= {float, int}:  # a long list of data is passed over at C's speed
        return None
    return next((found for item in value if (found := first_tensor(item)) is not None), None)


def packed(value: Any) -> Any:
    """Nested lists that hold tensors become one tensor, through ops that tapes record. All else stays as it is."""
    if isinstance(value, list | tuple) and first_tensor(value) is not None:
        return op("Pack", *map(packed, value))
    return value


def with_floats_kept(operands: Sequence[Any]) -> Sequence[Any]:
    """Beside integers only, `2.0` is a float, as in NumPy. As an untyped literal it would become an integer."""
    tensors = [x for x in operands if isinstance(x, Operand)]
    if not tensors or any(x._spec.is_float for x in tensors):
        return operands
    return [{"value": x, "dtype": "float64"} if _has_float(x) and not holds_complex(x) else x for x in operands]


def _has_float(value: Any) -> bool:
    return any(map(_has_float, value)) if isinstance(value, list | tuple) else isinstance(value, float)


def conjugated(x: Any) -> Any:
    """It issues no op for a real tensor."""
    return op("Conj", x) if x._spec.is_complex else x


def real_part(x: Any) -> Any:
    """It issues no op for a real tensor."""
    return op("Real", x) if x._spec.is_complex else x


def matmul(a: Any, b: Any) -> Any:
    """`a @ b`: a vector is a row on the left and a column on the right, and leading axes broadcast."""
    if not (isinstance(a, Operand) and isinstance(b, Operand)):
        a, b = packed(a), packed(b)
        a = a if isinstance(a, Operand) else _beside(b, a)
        b = b if isinstance(b, Operand) else _beside(a, b)
    if a.ndim == 2 == b.ndim:
        return a._op("MatMul", (a, b), None)
    if 0 in (a.ndim, b.ndim):
        raise InvalidArgumentError(f"@ needs vectors or matrices, but the shapes are {a.shape} and {b.shape}.")
    left, right = _reshaped(a, [1, *a.shape]) if a.ndim == 1 else a, _reshaped(b, [*b.shape, 1]) if b.ndim == 1 else b
    product = op("MatMul" if left.ndim == 2 == right.ndim else "BatchMatMulV2", left, right)
    added = [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]
    return op("Squeeze", product, axis=added) if added else product


def _beside(tensor: Any, literal: Any) -> Any:
    if not isinstance(tensor, Operand):
        raise InvalidArgumentError("@: at least one side must be a tensor, to say where the op runs.")
    if isinstance(literal, list | tuple) and tensor._spec.is_float:
        dtype = complex_dtype(tensor.dtype) if holds_complex(literal) else tensor.dtype
        literal = {"value": literal, "dtype": dtype.name}
    return constant(tensor, "Identity", literal)


def _reshaped(x: Any, shape: list[Any]) -> Any:
    if shape.count(None) > 1:
        require_even(x, "the size of more than one axis")
    return x.reshape([-1 if size is None else size for size in shape])


def resized(x: Any, length: int) -> Any:
    """Its last axis cut to this length, or padded with zeros."""
    if length > x.shape[-1]:
        return op("Pad", x, paddings=[*[(0, 0)] * (x.ndim - 1), (0, length - x.shape[-1])])
    return x if length == x.shape[-1] else x[..., :length]


def by_rows(function: Callable[[Any], Any], x: Any, axes: tuple[int, ...]) -> Any:
    """Applies a function of the last axis to all these axes as one."""
    if axes == (x.ndim - 1,):
        return function(x)
    order = [axis for axis in range(x.ndim) if axis not in axes] + list(axes)
    moved = op("Transpose", x, perm=order)
    rows = function(moved.reshape((*moved.shape[: x.ndim - len(axes)], math.prod(x.shape[axis] for axis in axes))))
    return op("Transpose", rows.reshape(moved.shape), perm=[order.index(axis) for axis in range(x.ndim)])


def _whole(value: Any) -> int:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise InvalidArgumentError(f"an index or a slice bound must be a whole number, but one is {shown(value)}.")
    return operator.index(value)


def subscript_of(x: Any, index: Any) -> Subscript:
    items = index if type(index) is tuple else (index,)
    used = sum(item is not None and item is not ... for item in items)
    if used > x.ndim or sum(item is ... for item in items) > 1:
        raise InvalidArgumentError(f"{used} indices came for the shape {list(x.shape)}; that is too many.")
    entries: list[Any] = []
    sizes = enumerate(x.shape)
    for item in items if any(item is ... for item in items) else (*items, ...):
        for entry in [slice(None)] * (x.ndim - used) if item is ... else [item]:
            entries.append(None if entry is None else _entry(x, entry, *next(sizes)))
    # NumPy counts an integer as a lookup once there is another; that decides the order of the axes.
    picking = [i for i, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))]
    return Subscript(entries, not picking or picking[-1] - picking[0] < len(picking))


def _entry(x: Any, item: Any, axis: int, size: int | None) -> Any:
    if isinstance(item, slice):
        bounds = [v if v is None else _whole(v) for v in (item.start, item.stop, item.step)]
        if bounds[2] == 0:
            raise InvalidArgumentError("a slice's step cannot be 0.")
        return slice(*bounds)
    if size is None:
        require_even(x, f"the range of an index along axis {axis}")
    elif type(item) is int and -size <= item < size:
        return item % size
    if isinstance(item, Operand | list | tuple | np.ndarray):
        return _positions(packed(item), size or 0)
    return int(_positions(_whole(item), size or 0))


def _looks_up_little(x: Any, entries: Sequence[Any]) -> bool:
    """Whether tensors pick so little of x that nothing should be cut out of it first."""
    if x._spec.shards or any(isinstance(entry, Operand) and entry._spec.shards for entry in entries):
        return False
    pairs = zip((entry for entry in entries if entry is not None), x.shape, strict=True)
    picks = [(entry.size, size) for entry, size in pairs if isinstance(entry, Operand)]
    return bool(picks) and 8 * math.prod(count for count, _ in picks) <= math.prod(size for _, size in picks)


def _index(x: Any, subscript: Subscript) -> Any:
    if _looks_up_little(x, subscript.entries):
        part = selection(functools.partial(constant, x), x.shape, subscript)
        found = op("GatherV2", x if x.shape == part.merged else x.reshape(part.merged), part.positions, axis=part.axis)
        return found if found.shape == part.shape else found.reshape(part.shape)
    whole, cuts = x, list[slice]()
    shape: list[Any] = []
    lookups: dict[int, Any] = {}
    for entry in subscript.entries:
        if entry is None:
            shape.append(1)
        elif isinstance(entry, int):
            cuts.append(slice(entry, entry + 1))
        else:
            size = x.shape[len(cuts)]
            if is_lookup(entry):
                lookups[len(shape)] = entry
            cuts.append(entry if isinstance(entry, slice) else slice(None))
            shape.append(size and len(range(size)[cuts[-1]]))
    if any(cut != slice(None) for cut in cuts):
        begin, end, steps = zip(
            *((cut.start, cut.stop, 1 if cut.step is None else cut.step) for cut in cuts), strict=True
        )
        x = op("StridedSlice", x, begin=begin, end=end, strides=steps)
    if list(x.shape) != shape:
        x = _reshaped(x, shape)
    return _look_up(x, lookups, subscript.adjacent) if lookups else +x if x is whole else x


def _positions(index: Any, size: int) -> Any:
    """Indices with the negative ones counted from the end."""
    is_tensor = isinstance(index, Operand)
    literal = index.tolist() if isinstance(index, np.ndarray) else index
    if (index if is_tensor else read_value(literal)).dtype == BOOL:
        raise InvalidArgumentError("a bool mask cannot index, as shapes must be known ahead; use where().")
    if is_tensor:
        wide = index if index._spec.is_float else index.astype(INT64)
        return op("SelectV2", (wide < 0) & (wide >= -size), wide + size, wide)
    positions = read_value(literal, INT64)
    if (outside := positions[(positions < -size) | (positions >= size)]).size:
        raise InvalidArgumentError(f"the index {outside[0]} is out of range for an axis of size {size}.")
    # An empty array loses its shape as a list.
    return (positions.reshape(index.shape) if isinstance(index, np.ndarray) else positions) % max(size, 1)


def _look_up(x: Any, lookups: dict[int, Any], adjacent: bool) -> Any:
    axes = list(lookups)
    if len(axes) == 1 and adjacent:
        return op("GatherV2", x, as_operand(lookups[axes[0]]), axis=axes[0])
    # Several lookups pair up element by element: they are one lookup along their axes flattened.
    require_even(x, "the layout that several lookups need")
    flat: Any = 0
    for axis, lookup in lookups.items():
        flat = flat * x.shape[axis] + checked(functools.partial(constant, x), lookup, x.shape[axis])
    others = [axis for axis in range(x.ndim) if axis not in axes]
    place = axes[0] if adjacent else 0
    before, after = others[:place], others[place:]
    merged = [
        *(x.shape[a] for a in before),
        math.prod(x.shape[a] for a in axes),
        *(x.shape[a] for a in after),
    ]
    return op("GatherV2", op("Transpose", x, perm=before + axes + after).reshape(merged), flat, axis=place)
