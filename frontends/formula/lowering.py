"""Gives each node of a formula's tree its meaning, by issuing ops."""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from tapewire.executor.ops.binding import bind
from tapewire.executor.ops.notation import Operand, op, with_floats_kept
from tapewire.executor.ops.spec import spec_of
from tapewire.frontends.formula import syntax
from tapewire.frontends.formula.syntax import SyntaxNode
from tapewire.library.functions import FUNCTIONS
from tapewire.wire.dtypes import BOOL, FLOAT64, Array, DType
from tapewire.wire.errors import InvalidArgumentError, shown, suggestion
from tapewire.wire.json.literals import read_value
from tapewire.wire.limits import FIXED, LIMITS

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
_SYNONYMS = {"keep_dims": "keepdims", "a_min": "min", "a_max": "max"}
# The parameters of the formula functions that take numbers as data, and not as an axis or a shape.
_DATA = frozenset(["x", "y", "x1", "x2", "a", "b", "condition", "min", "max"])
# These take a comparison as it is. To any other function, and to arithmetic, it is the number 0 or 1.
_LOGIC = frozenset(["&", "|", "~", "all", "any"])
_COUNTING = frozenset(["sum", "cumsum", "prod"])
_CHOOSING = frozenset(
    ["where", "maximum", "minimum", "max", "min", "argmax", "argmin", "transpose", "reshape", "stop_gradient"]
)


class FormulaScope(Protocol):
    """Where a formula's ops go: a trace on the service, or a context in the client."""

    def tensor(self, literal: Any) -> Operand: ...

    def call(self, name: str, arguments: Sequence[Any]) -> Sequence[Operand]: ...

    def observe(self, node: SyntaxNode, value: Any, operands: Sequence[Any]) -> Any:
        """Sees each node's value, and gives it back."""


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
        arrays = {i: x.array for i, x in enumerate(operands) if isinstance(x, _WrittenNumber)}
        arrays |= {i: array for i, _, array in binding.constants}
        inputs = [arrays[i].astype(spec.dtype) for i, spec in enumerate(binding.bound.inputs)]
        with np.errstate(all="ignore"):
            return _WrittenNumber(binding.bound.kernel(*inputs))


def bind_arguments(name: str, operands: Sequence[Any], keywords: Sequence[str]) -> dict[str, Any]:
    signature = _signature(name)
    named = [_SYNONYMS.get(word, word) for word in keywords]
    for word in named:
        if word not in signature.parameters:
            raise InvalidArgumentError(f"{name} has no argument {shown(word)}{suggestion(word, signature.parameters)}")
    split = len(operands) - len(named)
    try:
        return signature.bind(*operands[:split], **dict(zip(named, operands[split:], strict=True))).arguments
    except TypeError as error:
        raise InvalidArgumentError(f"{name}({', '.join(signature.parameters)}): {error}.") from None


@functools.cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(FUNCTIONS[name])


class Lowering:
    """One evaluation of a formula. A node's value is a tensor, or a number or list that is still untyped."""

    def __init__(self, host: FormulaScope, names: dict[str, Any]) -> None:
        self._host = host
        self._names = names
        self._float = _float_dtype(list(names.values()), FLOAT64)
        # A list can hold another many times over, by name; this is how large each really is, and how deep.
        self._extents: dict[int, tuple[int, int, Any]] = {}
        # What was computed from comparisons alone: sums and products of them, and counts.
        self._truths: set[Operand] = set()

    def value(self, node: SyntaxNode, operands: list[Any]) -> Any:
        match node:
            case syntax.Constant():
                return node.value
            case syntax.Name():
                return self._names[node.name]
            case syntax.Assignment():
                self._names[node.name] = operands[0]
                return None
            case syntax.Elements():
                return self._measured(node.kind(operands))
            case syntax.Operation():
                return self._apply(node.symbol, (_UNARY if len(operands) == 1 else _BINARY)[node.symbol], operands)
            case syntax.Compare():
                tests = [self._compute(_BINARY[symbol], operands[i : i + 2]) for i, symbol in enumerate(node.symbols)]
                return functools.reduce(lambda a, b: self._compute(_BINARY["&"], [a, b]), tests)
            case syntax.Index():
                items = tuple(self._data(item) if isinstance(item, list | tuple) else item for item in operands[1:])
                is_whole = type(operands[1]) is tuple and not node.has_comma
                return self.tensor(operands[0])[operands[1] if is_whole else items]
            case syntax.Call():
                return self._call(node.name, node.keywords, operands)
        return slice(*operands)

    def tensor(self, value: Any) -> Operand:
        value = self._data(value)
        return value if isinstance(value, Operand) else self._host.tensor(value)

    def _measured(self, items: Any) -> Any:
        inner = [self._extents.get(id(item), (1, 0, None)) for item in items]
        entries, depth = 1 + sum(size for size, _, _ in inner), 1 + max((d for _, d, _ in inner), default=0)
        if entries > FIXED.max_list_entries:
            raise InvalidArgumentError(f"a list's entries are past {FIXED.named('max_list_entries')}.")
        if depth > LIMITS.rank:
            raise InvalidArgumentError(f"a list's axes are past --max-rank, which is {LIMITS.rank}.")
        self._extents[id(items)] = (entries, depth, items)
        return items

    def _data(self, value: Any) -> Any:
        """A list with tensors in it is stacked."""
        if isinstance(value, list | tuple):
            items = [self._data(item) for item in value]
            return op("Pack", *items) if any(isinstance(item, Operand) for item in items) else items
        if not isinstance(value, Operand | float | int):
            raise InvalidArgumentError(f"expected a number or a tensor, but found {value}.")
        return value

    def _apply(self, name: str, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """An operator or a function, with comparisons as the kind of value that it works on."""
        values = [self._data(operand) for operand in operands]
        truths = [isinstance(x, Operand) and (x.dtype == BOOL or x in self._truths) for x in values]
        if name in _LOGIC:
            values = [x != 0 if is_truth and x.dtype != BOOL else x for x, is_truth in zip(values, truths, strict=True)]
        elif name not in _CHOOSING and name not in _COUNTING:
            dtype = _float_dtype([x for x, is_truth in zip(values, truths, strict=True) if not is_truth], self._float)
            values = [
                _as_number(x, dtype) if is_truth or not isinstance(x, Operand) else x
                for x, is_truth in zip(values, truths, strict=True)
            ]
        result = self._compute(function, values)
        if all(truths) and (name in _COUNTING or name in ("+", "*")):
            self._truths.add(result)
        return result

    def _compute(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        values = [self._data(operand) for operand in operands]
        if any(isinstance(value, Operand) for value in values):
            return function(*with_floats_kept(values))
        if any(isinstance(value, list) for value in values):
            return function(self.tensor(values[0]), *values[1:])
        return function(_WrittenNumber(read_value(values[0])), *values[1:]).array.tolist()

    def _call(self, name: str, keywords: Sequence[str], operands: list[Any]) -> Any:
        if name not in FUNCTIONS:
            results = self._host.call(name, [self._data(operand) for operand in operands])
            return results[0] if len(results) == 1 else tuple(results)
        arguments = bind_arguments(name, operands, keywords)
        data = [
            key for key, value in arguments.items() if key in _DATA and (value is not None or key not in ("min", "max"))
        ]
        for key in arguments.keys() - data - {"arrays"}:
            _require_plain(name, key, arguments[key])
        if "arrays" in arguments:
            if not isinstance(arguments["arrays"], list | tuple) or not arguments["arrays"]:
                raise InvalidArgumentError(f"{name} takes a list of tensors.")
            arrays = [self._data(item) for item in arguments.pop("arrays")]
            if not any(isinstance(item, Operand) for item in arrays):
                arrays[0] = self.tensor(arrays[0])
            return FUNCTIONS[name](arrays, **arguments)
        if name == "where" and not isinstance(condition := self._data(arguments["condition"]), Operand | bool):
            arguments["condition"] = self.tensor(condition)
        values = [arguments[key] for key in data]
        return self._apply(
            name, lambda *given: FUNCTIONS[name](**arguments | dict(zip(data, given, strict=True))), values
        )


def _float_dtype(values: Sequence[Any], otherwise: DType) -> DType:
    dtypes = {x.dtype for x in values if isinstance(x, Operand) and x.dtype.kind == "f"}
    return np.result_type(*dtypes) if dtypes else otherwise


def _as_number(x: Any, dtype: DType) -> Any:
    if isinstance(x, Operand):
        return x if x.dtype == dtype else x.astype(dtype)
    return [_as_number(item, dtype) for item in x] if isinstance(x, list) else int(x) if isinstance(x, bool) else x


def _require_plain(function: str, name: str, value: Any) -> None:
    if any(
        not isinstance(item, float | int | None) for item in (value if isinstance(value, list | tuple) else [value])
    ):
        raise InvalidArgumentError(f"{function}: '{name}' must be written out in numbers, as shapes are known ahead.")
