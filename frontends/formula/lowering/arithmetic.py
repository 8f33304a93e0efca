"""Operators and the library's functions, on tensors and on numbers and lists that are still untyped."""

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tapewire.executor.ops.binding import bind
from tapewire.executor.ops.notation import Operand, first_tensor, op, with_floats_kept
from tapewire.executor.ops.parallel import require_readable
from tapewire.executor.ops.spec import spec_of
from tapewire.frontends.formula.lowering.host import Host
from tapewire.frontends.formula.lowering.signatures import Role, bind_arguments, roles_of
from tapewire.frontends.formula.lowering.values import Lazy, Sizes, describe
from tapewire.library.functions import FUNCTIONS
from tapewire.library.static import static
from tapewire.wire.dtypes import BOOL, COMPLEX128, FLOAT64, Array, DType, real_dtype, with_precision
from tapewire.wire.errors import InvalidArgumentError
from tapewire.wire.json.literals import read_value
from tapewire.wire.limits import FIXED, LIMITS
from tapewire.wire.pauses import paced, pause

_UNARY: dict[str, Callable[..., Any]] = {
    "-": operator.neg,
    "+": operator.pos,
    "~": operator.invert,
    "√": FUNCTIONS["sqrt"],
}
_BINARY: dict[str, Callable[..., Any]] = {
    symbol: functools.partial(op, name)
    for symbol, name in {
        "+": "AddV2",
        "-": "Sub",
        "*": "Mul",
        "/": "RealDiv",
        "//": "FloorDiv",
        "%": "FloorMod",
        "**": "Pow",
        "^": "Pow",
        "&": "LogicalAnd",
        "|": "LogicalOr",
        "==": "Equal",
        "!=": "NotEqual",
        "<": "Less",
        "<=": "LessEqual",
        ">": "Greater",
        ">=": "GreaterEqual",
    }.items()
} | {"@": FUNCTIONS["matmul"]}
# These take a comparison as it is. To any other function, and to arithmetic, it is the number 0 or 1.
_LOGIC = frozenset(["&", "|", "~", "all", "any"])
_COUNTING = frozenset(["sum", "cumsum", "prod"])
_CHOOSING = frozenset(
    [
        *("where", "maximum", "minimum", "max", "min", "argmax", "argmin", "transpose", "reshape", "stop_gradient"),
        *("ravel", "squeeze", "expand_dims", "flip", "roll", "tile", "repeat", "take", "sort", "array"),
        *("diag", "diagonal", "tril", "triu"),
    ]
)


# The dtypes of tensors that are made from plain numbers.
_UNTYPED = (FLOAT64, COMPLEX128)


class _NotANumberError(Exception):
    """What was taken for arithmetic on plain numbers makes a tensor after all."""


class _WrittenNumber(Operand):
    """Computes at once, for arithmetic on plain numbers, whose result must stay untyped like a literal."""

    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        self.array = array
        self._spec = spec_of(array)

    def _known_value(self) -> Array:
        return self.array

    def _op(self, name: str, operands: Sequence[Any], attrs: Mapping[str, Any] | None) -> Any:
        binding = bind(name, [x._spec if isinstance(x, _WrittenNumber) else x for x in operands], attrs)
        if binding.bound.op.multiple or binding.bound.outputs[0].size != 1:
            raise _NotANumberError
        arrays = {i: x.array for i, x in enumerate(operands) if isinstance(x, _WrittenNumber)}
        arrays |= {i: array for i, _, array in binding.constants}
        inputs = [arrays[i].astype(spec.dtype) for i, spec in enumerate(binding.bound.inputs)]
        with np.errstate(all="ignore"):
            return _WrittenNumber(binding.bound.kernel(*inputs))


class Arithmetic:
    """Computes with one evaluation's values, and remembers which tensors stand for truths or for plain numbers."""

    def __init__(self, host: Host, inputs: Sequence[Any]) -> None:
        self._host = host
        self.float = _float_dtype(inputs, FLOAT64)
        # A list can hold another many times over, by name; this is how large each really is, and how deep.
        self._extents: dict[int, tuple[int, int, Any]] = {}
        # What was computed from comparisons alone: sums and products of them, and counts.
        self._truths: set[Operand] = set()
        # Counters and other plain numbers that a loop has made float64 tensors. They widen no narrower float.
        self._weak: set[Operand] = set()
        # For scalars that are sums or products: the operator and its operands. They show a moving slice's length.
        self.origins: dict[Operand, tuple[str, Sequence[Any]]] = {}

    def weak(self, x: Operand) -> Operand:
        if self.float != FLOAT64:
            self._weak.add(x)
        return x

    def is_weak(self, x: Any) -> bool:
        return x in self._weak if isinstance(x, Operand) else self.float != FLOAT64 and not isinstance(x, bool)

    def measured(self, items: Any) -> Any:
        inner = [self._extents.get(id(item), (1, 0, None)) for item in items]
        entries, depth = 1 + sum(size for size, _, _ in inner), 1 + max((d for _, d, _ in inner), default=0)
        if entries > FIXED.max_list_entries:
            raise InvalidArgumentError(f"a list's entries are past {FIXED.named('max_list_entries')}.")
        if depth > LIMITS.rank:
            raise InvalidArgumentError(f"a list's axes are past --max-rank, which is {LIMITS.rank}.")
        self._extents[id(items)] = (entries, depth, items)
        return items

    def data(self, value: Any) -> Any:
        """A tensor, a number, or lists of numbers. A list with tensors in it is stacked."""
        if isinstance(value, Operand | float | int | complex):
            return value
        if isinstance(value, list | tuple):
            pause()
            items = [self.data(item) for item in paced(value)]
            if any(isinstance(item, Operand) for item in items):
                return self._keeping_weak(functools.partial(op, "Pack"), items)
            return items
        if isinstance(value, Lazy):
            return value.made()
        raise InvalidArgumentError(f"expected a number or a tensor, but found {describe(value)}.")

    def tensor(self, value: Any) -> Any:
        value = self.data(value)
        return value if isinstance(value, Operand) else self._host.tensor(value)

    def untyped_tensor(self, value: Any) -> Any:
        """A tensor that, if it is made from plain numbers, widens no other."""
        if isinstance(value := self.data(value), Operand):
            return value
        made = self._host.tensor(value)
        return made if made.dtype == BOOL else self.weak(made)

    def truth(self, value: Any) -> Any:
        """A bool if it is known now, and otherwise a bool scalar."""
        if value is None or isinstance(value, int | float | complex | str):
            return bool(value)
        x = self.tensor(value)
        require_readable("a condition", x._spec)
        if x.size != 1:
            raise InvalidArgumentError(
                f"a condition must be one value, but this has shape {list(x.shape)}; write any(...) or all(...), or "
                "for each element where(condition, a, b), (a) & (b), (a) | (b) or ~(a)."
            )
        x = x.reshape(()) if x.ndim else x
        return x if x.dtype == BOOL else x != 0

    def negation(self, value: Any) -> Any:
        truth = self.truth(value)
        return not truth if isinstance(truth, bool) else ~truth

    def operate(self, symbol: str, *operands: Any) -> Any:
        kinds = set(map(type, operands))
        if symbol == "+" and Sizes in kinds and kinds <= {Sizes, tuple} and len(operands) == 2:
            return Sizes(self.measured((*operands[0], *operands[1])))
        result = self._apply(symbol, (_UNARY if len(operands) == 1 else _BINARY)[symbol], operands)
        if symbol in "+-*" and isinstance(result, Operand) and not result.ndim:
            self.origins[result] = (symbol, operands)
        return result

    def compare(self, symbols: Sequence[str], operands: Sequence[Any]) -> Any:
        tests = [self._test(symbol, *operands[i : i + 2]) for i, symbol in enumerate(symbols)]
        return functools.reduce(lambda a, b: self._compute(_BINARY["&"], [a, b]), tests)

    def _test(self, symbol: str, a: Any, b: Any) -> Any:
        if symbol.startswith("is"):
            if a is not None and b is not None:
                raise InvalidArgumentError("`is` compares with None; write == to compare values.")
            return (a is b) == (symbol == "is")
        if symbol in ("==", "!=") and isinstance(a, str) and isinstance(b, str):
            return (a == b) == (symbol == "==")
        return self._compute(_BINARY[symbol], [a, b])

    def call(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """One of the library's functions."""
        function = FUNCTIONS[name]
        bound, roles = bind_arguments(name, function, arguments, keywords), roles_of(function)
        given, data = bound.arguments, list[str]()
        for key, value in given.items():
            if roles[key] is Role.OPTION:
                given[key] = _option(value, f"{name}: {key!r}")
            elif roles[key] is Role.TENSORS:
                given[key] = self._tensors(name, value)
            elif not isinstance(value, str) and (value is not None or roles[key] is Role.DATA):
                data.append(key)
        if name == "where" and not isinstance(given["condition"], bool):
            given["condition"] = self.tensor(given["condition"])
        if not data and first_tensor(list(given.values())) is None:  # it makes a tensor from sizes
            data = list(given)[:1]

        def with_data(*values: Any) -> Any:
            given.update(zip(data, values, strict=True))
            return function(*bound.args, **bound.kwargs)

        if not data:
            return with_data()
        values = [self.data(given[key]) for key in data]
        result = self._apply(name, with_data, values)
        is_made = first_tensor(values) is None and isinstance(result, Operand) and result.dtype in _UNTYPED
        return self.weak(result) if is_made else tuple(result) if isinstance(result, tuple) else result

    def _tensors(self, name: str, value: Any) -> list[Any]:
        value = value.made() if isinstance(value, Lazy) else value
        if isinstance(value, Operand) and value.ndim and len(value):  # such as a comprehension
            return list(op("Unpack", value))
        if not isinstance(value, list | tuple) or not value:
            raise InvalidArgumentError(f"{name} takes a list of tensors.")
        items = [self.data(item) for item in value]
        return items if any(isinstance(item, Operand) for item in items) else [self.tensor(items[0]), *items[1:]]

    def _apply(self, name: str, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """An operator or a function, with comparisons as the kind of value that it works on."""
        values = [self.data(operand) for operand in operands]
        truths = [isinstance(x, Operand) and (x.dtype == BOOL or x in self._truths) for x in values]
        if name in _LOGIC:
            values = [x != 0 if is_truth and x.dtype != BOOL else x for x, is_truth in zip(values, truths, strict=True)]
        elif name not in _CHOOSING and name not in _COUNTING:
            dtype = _float_dtype([x for x, is_truth in zip(values, truths, strict=True) if not is_truth], self.float)
            values = [
                _as_number(x, dtype) if is_truth or not isinstance(x, Operand) else x
                for x, is_truth in zip(values, truths, strict=True)
            ]
        result = self._compute(function, values)
        if all(truths) and (name in _COUNTING or name in ("+", "*")):
            self._truths.add(result)
        return result

    def _compute(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        values = [self.data(operand) for operand in operands]
        if any(isinstance(value, Operand) for value in values):
            return self._keeping_weak(function, with_floats_kept(values))
        if not any(isinstance(value, list) for value in values):
            with contextlib.suppress(_NotANumberError):
                result = function(_WrittenNumber(read_value(values[0])), *values[1:])
                if isinstance(result, _WrittenNumber):
                    return result.array.tolist()
        return function(self.tensor(values[0]), *values[1:])

    def _keeping_weak(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        if not self._weak or not any(isinstance(x, Operand) and x in self._weak for x in values):
            return function(*values)
        typed = [x for x in values if isinstance(x, Operand) and x not in self._weak and x._spec.is_float]
        if typed:
            dtype = _float_dtype(typed, FLOAT64)
            return function(*(narrowed(x, dtype) if isinstance(x, Operand) and x in self._weak else x for x in values))
        result = function(*values)
        return self.weak(result) if isinstance(result, Operand) and result.dtype in _UNTYPED else result


def narrowed(x: Operand, precision: DType) -> Any:
    """In this float dtype, or if x is complex, with parts of it."""
    return x.astype(with_precision(x.dtype, precision))


def _option(value: Any, what: str) -> Any:
    """An axis, a size or a flag, as plain Python. Arithmetic gives floats, so whole ones become ints again."""
    if isinstance(value, Lazy):
        value = value.made()
    if isinstance(value, Operand):
        value = static(value, what).tolist()
    if isinstance(value, list | tuple):
        items = [_option(item, what) for item in paced(value)]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, int | float | str | None):
        raise InvalidArgumentError(f"{what} cannot be {describe(value)}.")
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _float_dtype(values: Sequence[Any], otherwise: DType) -> DType:
    dtypes = {real_dtype(x.dtype) for x in values if isinstance(x, Operand) and x._spec.is_float}
    return np.result_type(*dtypes) if dtypes else otherwise


def _as_number(x: Any, dtype: DType) -> Any:
    if isinstance(x, Operand):
        return x if x.dtype == dtype else x.astype(dtype)
    return [_as_number(item, dtype) for item in x] if isinstance(x, list) else int(x) if isinstance(x, bool) else x
