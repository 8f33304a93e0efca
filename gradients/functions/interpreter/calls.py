"""Resolves a command of an op that runs functions, such as Call or While, to one function and its arguments."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tapewire.executor.ops.binding import check_attrs, read_near
from tapewire.executor.ops.record import OpDef
from tapewire.executor.ops.spec import spec_of
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle
from tapewire.gradients.functions.control import IfFunction, ScanFunction, WhileFunction
from tapewire.gradients.functions.mapping import MapFunction
from tapewire.gradients.functions.solving import SOLVERS, SolverFunction
from tapewire.gradients.functions.tracing import Traceable
from tapewire.wire.dtypes import BOOL, DTYPES, real_dtype
from tapewire.wire.errors import TapewireError
from tapewire.wire.json.literals import is_boolean, read_literal
from tapewire.wire.json.parsing import as_literal

_BUILT_ON_FUNCTIONS: dict[str, Callable[..., Traceable]] = {
    "If": IfFunction,
    "While": WhileFunction,
    "Scan": ScanFunction,
    "Map": MapFunction,
}


def callee(op: OpDef, raw_attrs: Mapping[str, Any], find: Callable[[str], Traceable]) -> Traceable:
    try:
        if op.name == "Call" and len(raw_attrs) == 1 and type(name := raw_attrs.get("function")) is str:
            return find(name)
        attrs = check_attrs(op, raw_attrs)
        parts = [find(value) if op.attrs[name].type == "function" else value for name, value in attrs.items()]
    except TapewireError as error:
        raise error.within(op.name) from None
    first: Traceable = parts[0]
    if op.name == "Call":
        return first
    if op.name in SOLVERS:
        return first.derived(SolverFunction, op.name, *parts[1:])
    return first.derived(_BUILT_ON_FUNCTIONS[op.name], *parts[1:])


def arguments_for(function: Traceable, operands: Sequence[Any]) -> list[Handle]:
    return [x if type(x) is Handle else _literal(function, operands, i) for i, x in enumerate(operands)]


def _literal(function: Traceable, operands: Sequence[Any], position: int) -> Handle:
    """It takes its parameter's dtype, or else that of the tensors beside it."""
    try:
        literal = as_literal(operands[position])
        if declared := function.dtype_of(position):
            array = read_literal(literal, DTYPES[declared])
        else:
            specs = [x.spec for x in operands if type(x) is Handle]
            # Beside floats, integers are labels, indices or counters, which say nothing of a number's width.
            dtypes = [real_dtype(spec.dtype) for spec in specs if spec.is_float] or [spec.dtype for spec in specs]
            array = read_near(
                literal, BOOL if is_boolean(literal.value) else functools.reduce(np.promote_types, dtypes, BOOL)
            )
    except TapewireError as error:
        raise error.within(f"{function.name}: input {position}") from None
    return Handle(spec_of(array), CONSTANT_KEY, array)
