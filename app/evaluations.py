"""The `/grad` and `/check` requests: a function run at a point, with nothing stored or recorded."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapewire.app.context import Context
from tapewire.executor.dispatcher import Dispatcher
from tapewire.executor.engine import Lane
from tapewire.executor.handles import CONSTANT_KEY, Handle
from tapewire.executor.ops.parallel import require_readable
from tapewire.executor.ops.spec import spec_of
from tapewire.gradients.functions.checker import Check, verdict
from tapewire.gradients.functions.definition import Definition, formula_of
from tapewire.gradients.functions.evaluation import Evaluation, Wanted
from tapewire.gradients.functions.tracing import Specialised, Traceable
from tapewire.gradients.names import Names
from tapewire.wire import commands
from tapewire.wire.dtypes import DTYPES, Array, DType
from tapewire.wire.errors import InvalidArgumentError, TapewireError, shown, suggestion
from tapewire.wire.literals import convert, is_boolean, read_literal, read_value
from tapewire.wire.parsing import as_literal
from tapewire.wire.replies import ModelOutputs

Question = commands.Grad | commands.FormulaGrad | commands.Check | commands.FormulaCheck


class Started(NamedTuple):
    lane: Lane
    results: list[Handle]
    reply: Callable[[Sequence[Array]], Any]


def start(context: Context, names: Names, command: Question) -> Started:
    points = command.points if isinstance(command, commands.Evaluation) else None
    if points is not None and not points:
        raise InvalidArgumentError("'points' is empty; give at least one, or leave it out.")
    varying = list(points[0]) if points else []
    function = _function(context, command, list(dict.fromkeys([*command.inputs, *varying])))
    reader = _Reader(names, function, command)
    lane = Lane(context.engine)
    arguments = [
        reader.stacked(Dispatcher(lane), name, points) if points and name in varying else reader.input(name)
        for name in function.param_names
    ]
    wrt = tuple(dict.fromkeys(command.wrt))
    if isinstance(command, commands.Comparison):
        wrt = wrt or tuple(name for name, x in zip(function.param_names, arguments, strict=True) if x.spec.is_float)
        work: Traceable = function.uses.get((Check, wrt), lambda: Check(function, wrt))
    else:
        along = None if command.direction is None else tuple(command.direction)
        stacked = tuple(i for i, name in enumerate(function.param_names) if name in varying) if points else ()
        if points and not stacked:
            raise InvalidArgumentError("each of the 'points' must give at least one input.")
        output = command.output if isinstance(command, commands.Grad) else None
        wanted = Wanted(wrt, command.hessian, along, command.output_gradient is not None, stacked, output)
        arguments += [reader.read(f"direction[{name!r}]", x) for name, x in (command.direction or {}).items()]
        if wanted.weighted:
            arguments.append(reader.read("output_gradient", command.output_gradient))
        work = Evaluation.of(function, wanted)
    call, results = issue(work, arguments, lane, context)
    if isinstance(command, commands.Comparison):
        return Started(lane, results, lambda arrays: verdict(wrt, call.facts, arrays, command.rtol, command.atol))
    return Started(lane, results, lambda arrays: wanted.reply(iter(arrays)))


def start_call(context: Context, names: Names, command: commands.Grad) -> Started:
    """All the outputs of a function that writes no variable."""
    function, lane = _function(context, command, list(command.inputs)), Lane(context.engine)
    arguments = list(map(_Reader(names, function, command).input, function.param_names))
    return Started(lane, issue(function, arguments, lane, context)[1], lambda arrays: ModelOutputs(list(arrays)))


def issue(work: Traceable, arguments: list[Handle], lane: Lane, context: Context) -> tuple[Specialised, list[Handle]]:
    call = work.specialised(tuple([x.spec for x in arguments]))
    for result in call.site.outputs:
        require_readable("a value to answer with", result)
    lane.admit(call.site, [], [])
    return call, call.issue(Dispatcher(lane), arguments, context)


def _function(context: Context, command: Question, given: list[str]) -> Definition:
    if isinstance(command, commands.FormulaGrad | commands.FormulaCheck):
        expr = command.expr
        context.settings.require("max_formula_length", len(expr), "characters in a formula")
        return context.formulas.get((expr, *given), lambda: formula_of(expr, given))
    function = context.function(command.name)
    for name in given:
        if name not in function.param_names:
            hint = suggestion(name, function.param_names)
            raise InvalidArgumentError(f"the function {function.name!r} has no parameter {shown(name)}{hint}")
    return function


class _Reader:
    def __init__(self, names: Names, function: Definition, command: Question) -> None:
        self._command = command
        self._function = function
        self._names = None if isinstance(command, commands.FormulaGrad | commands.FormulaCheck) else names
        self._dtype = command.dtype if isinstance(command, commands.FormulaGrad) else None

    def input(self, name: str) -> Handle:
        if name not in self._command.inputs:
            raise InvalidArgumentError(f"'inputs' lacks {name!r}, which the function {self._function.name!r} takes.")
        return self.read(name, self._command.inputs[name], self._dtype_for(name))

    def stacked(self, dispatcher: Dispatcher, name: str, points: Sequence[Mapping[str, Any]]) -> Handle:
        for i, point in enumerate(points):
            if point.keys() != points[0].keys():
                raise InvalidArgumentError(
                    f"points[{i}] gives {shown(list(point))}, but points[0] {shown(list(points[0]))}."
                )
        rows = [
            self.read(f"points[{i}][{name!r}]", point[name], self._dtype_for(name)) for i, point in enumerate(points)
        ]
        try:
            return dispatcher.op("Pack", *rows)
        except TapewireError as error:
            raise error.within(f"the points' values of {name!r}") from None

    def read(self, place: str, operand: Any, dtype: DType | None = None) -> Handle:
        if dtype is not None and self._dtype and is_boolean(operand):
            dtype = None
        try:
            if type(operand) is str and self._names is not None:
                return self._names.tensor(operand)
            if type(operand) is np.ndarray:  # a long list, which was read as it arrived
                array = convert(operand, dtype or operand.dtype)
            elif type(operand) is dict:
                array = read_literal(as_literal(operand), dtype)
            else:
                array = read_value(operand, dtype)
        except TapewireError as error:
            raise error.within(f"input {shown(place)}") from None
        return Handle(spec_of(array), CONSTANT_KEY, array)

    def _dtype_for(self, name: str) -> DType | None:
        declared = self._function.dtype_of(self._function.param_names.index(name)) or self._dtype
        if declared is None or (isinstance(self._command, commands.Comparison) and "float" in declared):
            return None
        return DTYPES[declared]
