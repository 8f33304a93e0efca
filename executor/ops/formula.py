"""Gives a parsed formula its meaning, by issuing ops."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from tapewire.executor.ops.binding import bind
from tapewire.executor.ops.formula_parser import Instruction, parse_formula, place
from tapewire.executor.ops.functions import FUNCTIONS
from tapewire.executor.ops.notation import Operand, op, with_floats_kept
from tapewire.executor.ops.spec import spec_of
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InvalidArgumentError, TapewireError, shown, suggestion
from tapewire.wire.literals import read_value

CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan}
_UNARY: dict[str, Callable[..., Any]] = {"-": operator.neg, "+": operator.pos, "~": operator.invert}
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


class Host(Protocol):
    """Where a formula's ops go: a trace on the service, or a context in the client."""

    def tensor(self, literal: Any) -> Operand: ...

    def find(self, name: str) -> Any: ...

    def call(self, name: str, arguments: Sequence[Any]) -> Sequence[Operand]: ...


class _Number(Operand):
    """Computes at once, for arithmetic on plain numbers, whose result must stay untyped like a literal."""

    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        self.array = array
        self._spec = spec_of(array)

    def _op(self, name: str, operands: Sequence[Any], attrs: Mapping[str, Any] | None) -> Any:
        binding = bind(name, [x._spec if isinstance(x, _Number) else x for x in operands], attrs)
        arrays = {i: x.array for i, x in enumerate(operands) if isinstance(x, _Number)}
        arrays |= {i: array for i, _, array in binding.constants}
        inputs = [arrays[i].astype(spec.dtype) for i, spec in enumerate(binding.site.inputs)]
        with np.errstate(all="ignore"):
            return _Number(binding.site.kernel(*inputs))


class Formula:
    def __init__(self, text: str) -> None:
        self.text = text
        self._code = parse_formula(text)

    def free_names(self, params: Collection[str]) -> Iterator[tuple[str, str]]:
        """The names that it takes from outside, each with where it first stands."""
        known = {*params, *CONSTANTS}
        for kind, name, _, at in self._code:
            if kind == "load" and name not in known:
                yield name, self._place(at)
            if kind in ("load", "store"):
                known.add(name)

    def own_names(self) -> list[str]:
        return [*CONSTANTS, *(name for kind, name, _, _ in self._code if kind == "store")]

    def called(self, defined: Collection[str]) -> list[str]:
        """Those of the `defined` functions that it calls. Any other call is checked here."""
        found = []
        for kind, payload, count, at in self._code:
            if kind != "call":
                continue
            name, keywords = payload
            try:
                if name in FUNCTIONS:
                    _bind_arguments(name, [None] * count, keywords)
                elif name not in defined:
                    known = [*FUNCTIONS, *defined]
                    raise InvalidArgumentError(f"there is no function {shown(name)}{suggestion(name, known)}")
                elif keywords:
                    raise InvalidArgumentError(f"{name} takes its arguments by position, without names.")
                else:
                    found.append(name)
            except TapewireError as error:
                raise error.within(self._place(at)) from None
        return found

    def evaluate(self, host: Host, given: Mapping[str, Any]) -> list[Any]:
        """Its results: several, if it ends in a tuple."""
        machine = _Machine(host)
        names: dict[str, Any] = {**CONSTANTS, **given}
        stack: list[Any] = []
        at = 0
        try:
            for instruction in self._code:
                kind, payload, count, at = instruction
                operands = [stack.pop() for _ in range(count)][::-1]
                if kind == "store":
                    names[payload] = operands[0]
                elif kind == "load":
                    stack.append(names[payload] if payload in names else host.find(payload))
                else:
                    stack.append(machine.step(instruction, operands))
            results = stack[0] if type(stack[0]) is tuple else stack
            return [machine.tensor(result) for result in results]
        except TapewireError as error:
            raise error.within(self._place(at)) from None

    def _place(self, at: int) -> str:
        return f"the formula, at {place(self.text, at)}"


def _bind_arguments(name: str, operands: Sequence[Any], keywords: Sequence[str]) -> dict[str, Any]:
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


class _Machine:
    """A value on its stack is a tensor, or a number or list that is still untyped."""

    _MAX_LIST_ENTRIES = 1_000_000

    def __init__(self, host: Host) -> None:
        self._host = host
        # A list can hold another many times over, by name; this is how large each really is, and how deep.
        self._extents: dict[int, tuple[int, int, Any]] = {}

    def step(self, instruction: Instruction, operands: list[Any]) -> Any:
        kind, payload, _, _ = instruction
        match kind:
            case "value":
                return payload
            case "list" | "tuple":
                return self._measured(operands if kind == "list" else tuple(operands))
            case "slice":
                return slice(*operands)
            case "unary":
                return self._compute(_UNARY[payload], operands)
            case "binary":
                return self._compute(_BINARY[payload], operands)
            case "compare":
                tests = [self._compute(_BINARY[symbol], operands[i : i + 2]) for i, symbol in enumerate(payload)]
                return functools.reduce(lambda a, b: self._compute(_BINARY["&"], [a, b]), tests)
            case "index":
                items = [self._data(item) if isinstance(item, list | tuple) else item for item in operands[1:]]
                return self.tensor(operands[0])[
                    operands[1] if type(operands[1]) is tuple and not payload else tuple(items)
                ]
        return self._call(payload[0], payload[1], operands)

    def tensor(self, value: Any) -> Operand:
        value = self._data(value)
        return value if isinstance(value, Operand) else self._host.tensor(value)

    def _measured(self, items: Any) -> Any:
        inner = [self._extents.get(id(item), (1, 0, None)) for item in items]
        entries, depth = 1 + sum(size for size, _, _ in inner), 1 + max((d for _, d, _ in inner), default=0)
        if entries > self._MAX_LIST_ENTRIES or depth > 32:
            raise InvalidArgumentError(f"a list is past the limit of {self._MAX_LIST_ENTRIES} entries or 32 axes.")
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

    def _compute(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        values = [self._data(operand) for operand in operands]
        if any(isinstance(value, Operand) for value in values):
            return function(*with_floats_kept(values))
        if any(isinstance(value, list) for value in values):
            return function(self.tensor(values[0]), *values[1:])
        return function(_Number(read_value(values[0])), *values[1:]).array.tolist()

    def _call(self, name: str, keywords: list[str], operands: list[Any]) -> Any:
        if name not in FUNCTIONS:
            results = self._host.call(name, [self._data(operand) for operand in operands])
            return results[0] if len(results) == 1 else tuple(results)
        arguments = _bind_arguments(name, operands, keywords)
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
        return self._compute(lambda *given: FUNCTIONS[name](**arguments | dict(zip(data, given, strict=True))), values)


def _require_plain(function: str, name: str, value: Any) -> None:
    if any(
        not isinstance(item, float | int | None) for item in (value if isinstance(value, list | tuple) else [value])
    ):
        raise InvalidArgumentError(f"{function}: '{name}' must be written out in numbers, as shapes are known ahead.")
