"""NumPy's methods and remaining operators. Each is one of the library's functions."""

from collections.abc import Callable, Sequence
from typing import Any, Self, cast

from tapewire.client.notation.indexing import At
from tapewire.executor.ops.notation import Operand, op
from tapewire.library import bits
from tapewire.library.functions import FUNCTIONS
from tapewire.library.operands import Axes, Sizes, integer, truth


def _both_ways(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return lambda self, other: function(self, other), lambda self, other: function(other, self)


def _logical_or_bitwise(name: str, bitwise: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """Bools are by far the commonest case, and go straight to their op."""

    def is_bool(x: Any) -> bool:
        return type(x) is bool or (isinstance(x, Operand) and x.dtype.kind == "b")

    def function(a: Any, b: Any) -> Any:
        return op(name, a, b) if is_bool(a) and is_bool(b) else bitwise(a, b)

    return _both_ways(function)


class ArrayMethods(Operand):
    """What a `Tensor` has beyond the operators that formulas and gradient rules share."""

    __slots__ = ()

    __and__, __rand__ = _logical_or_bitwise("LogicalAnd", bits.bitwise_and)
    __or__, __ror__ = _logical_or_bitwise("LogicalOr", bits.bitwise_or)
    __xor__, __rxor__ = _both_ways(bits.bitwise_xor)
    __lshift__, __rlshift__ = _both_ways(bits.left_shift)
    __rshift__, __rrshift__ = _both_ways(bits.right_shift)
    __divmod__, __rdivmod__ = _both_ways(lambda a, b: (a // b, a % b))

    def __invert__(self) -> Self:
        return self._call("invert")

    def __round__(self, ndigits: int | None = None) -> Self:
        return self.round(ndigits or 0)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Self:
        return cast(Self, FUNCTIONS[name](self, *args, **kwargs))

    def _in(self, dtype: Any, name: str, *args: Any, **kwargs: Any) -> Self:
        """With a dtype, the function takes x in that, and answers in it."""
        if dtype is None:
            return self._call(name, *args, **kwargs)
        return self.astype(dtype)._call(name, *args, **kwargs).astype(dtype)

    @property
    def at(self) -> At:
        """For a new tensor with a part changed, as in JAX: `x.at[index].set(values)`.

        It also has `add`, `subtract`, `multiply`, `divide`, `power`, `min`, `max` and `get`.
        """
        return At(self)

    @property
    def mT(self) -> Self:
        """Each matrix transposed: the tensor with its last two axes exchanged."""
        return self._call("matrix_transpose")

    @property
    def real(self) -> Self:
        """The real part."""
        return self._call("real") if self._spec.is_complex else self[...]

    @property
    def imag(self) -> Self:
        """The imaginary part."""
        return self._call("imag")

    def conj(self) -> Self:
        """The complex conjugate."""
        return self._call("conj")

    conjugate = conj

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of all its elements."""
        return self.size * self.itemsize

    def copy(self) -> Self:
        """Another tensor with the value as of now. It takes no memory, and passes gradients on."""
        return +self

    def transpose(self, *axes: int | Sequence[int] | None) -> Self:
        """The tensor with its axes in the given order, or reversed."""
        return self._call("transpose", axes[0] if len(axes) == 1 else axes or None)

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        """The tensor with two axes exchanged."""
        return self._call("swapaxes", axis1, axis2)

    def squeeze(self, axis: Axes = None) -> Self:
        """The tensor without its axes of size 1, or without the given ones."""
        return +self if axis == () else self._call("squeeze", axis)

    def flatten(self) -> Self:
        """The elements as a vector, row after row."""
        return +self.ravel()

    def ravel(self) -> Self:
        """The same as `flatten`, but a view where it can be."""
        return self._call("ravel")

    def sum(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Self:
        """The sum of all elements, or along some axes."""
        return self._in(dtype, "sum", axis, keepdims)

    def prod(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Self:
        """The product."""
        return self._in(dtype, "prod", axis, keepdims)

    def mean(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Self:
        """The mean."""
        return self._in(dtype, "mean", axis, keepdims)

    def var(self, axis: Axes = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Self:
        """The variance, divided by the count less `ddof`."""
        return self._in(dtype, "var", axis, ddof, keepdims)

    def std(self, axis: Axes = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Self:
        """The square root of `var`."""
        return self._in(dtype, "std", axis, ddof, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        """The smallest element."""
        return self._call("min", axis, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        """The largest element."""
        return self._call("max", axis, keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Self:
        """The position of the first smallest element."""
        return self._call("argmin", axis, keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Self:
        """The position of the first largest element."""
        return self._call("argmax", axis, keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        """Whether every element is true or not zero."""
        return cast(Self, FUNCTIONS["all"](truth(self), axis, keepdims))

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        """Whether some element is true or not zero."""
        return cast(Self, FUNCTIONS["any"](truth(self), axis, keepdims))

    def cumsum(self, axis: int | None = None, dtype: Any = None) -> Self:
        """Running sums along an axis, or along the flattened tensor."""
        return self._in(dtype, "cumsum", axis)

    def cumprod(self, axis: int | None = None, dtype: Any = None) -> Self:
        """Running products along an axis, or along the flattened tensor."""
        return self._in(dtype, "cumprod", axis)

    def clip(self, min: Any = None, max: Any = None) -> Self:
        """The elements, held between the bounds. Either may be None."""
        return self._call("clip", min, max)

    def round(self, decimals: int = 0) -> Self:
        """The elements, rounded to so many decimal places. Halves go to the even digit."""
        places = integer(decimals, "decimals")
        if places < 0:
            return ((self / 10.0**-places)._call("round") * 10.0**-places).astype(self.dtype)  # type: ignore[no-any-return]
        if places == 0 or self.dtype.kind in "iu":
            return self._call("round")
        return (self * 10.0**places)._call("round") / 10.0**places  # type: ignore[no-any-return]

    def dot(self, other: Any) -> Self:
        """The product with a vector or a matrix, as by `tw.dot`."""
        return self._call("dot", other)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Self:
        """The diagonal of two axes, as a new last axis."""
        return self._call("diagonal", offset, axis1, axis2)

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Self:
        """The sum of a diagonal."""
        return self._call("trace", offset, axis1, axis2)

    def take(self, indices: Any, axis: int | None = None) -> Self:
        """The elements at these positions of the flattened tensor, or the slices along an axis."""
        return self._call("take", indices, axis)

    def repeat(self, repeats: Sizes, axis: int | None = None) -> Self:
        """Each element, repeated in its place."""
        return self._call("repeat", repeats, axis)

    def argsort(self, axis: int | None = -1) -> Self:
        """The positions that would sort it along an axis."""
        return self._call("argsort", axis)

    def nonzero(self) -> tuple[Self, ...]:
        """For each axis, the positions of the elements that are not zero. It waits for their number."""
        return cast(tuple[Self, ...], FUNCTIONS["nonzero"](self))
