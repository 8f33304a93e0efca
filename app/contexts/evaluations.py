"""The `/grad` and `/check` requests: a function run at a point, with nothing stored or recorded."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tapewire.app.contexts.invocation import Invocation, Stages, one_call
from tapewire.app.contexts.sparse import layout_for
from tapewire.app.contexts.state import ContextState
from tapewire.executor.ops.arrays.views import RequirementError
from tapewire.executor.ops.spec import spec_of
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.executor.runtime.engine import Lane
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle
from tapewire.frontends.formula.diagnosis import OPAQUE, Diagnosis, Fault, Tripwired
from tapewire.frontends.formula.function import FormulaDefinition, formula_of
from tapewire.gradients.functions.checker import GradientCheck, verdict
from tapewire.gradients.functions.definition import Definition
from tapewire.gradients.functions.evaluation import Evaluator, Wanted
from tapewire.gradients.functions.interpreter.names import Names
from tapewire.gradients.masks.step import Mode
from tapewire.wire import commands
from tapewire.wire.dtypes import DTYPES, Array, complex_dtype
from tapewire.wire.errors import InvalidArgumentError, TapewireError, located, shown, suggestion
from tapewire.wire.json.literals import is_boolean, read_literal, read_value
from tapewire.wire.json.parsing import as_literal
from tapewire.wire.pauses import paced
from tapewire.wire.replies import Checked, Evaluated, ModelOutputs

Question = commands.Grad | commands.FormulaGrad | commands.Check | commands.FormulaCheck

_MANY_RESULTS = 512


def start(context: ContextState, names: Names | None, command: Question) -> Invocation:
    """`names` are the tensors that the inputs of a named function may refer to."""
    points = command.points if isinstance(command, commands.Evaluation) else None
    if points is not None and not points:
        raise InvalidArgumentError("'points' is empty; give at least one, or leave it out.")
    varying = list(points[0]) if points else []
    function = _function(context, command, list(dict.fromkeys([*command.inputs, *varying])))
    reader = _InputReader(names, function, command)
    lane = Lane(context.engine)
    # An input that varies has its rows for now.
    arguments: list[Any] = [
        reader.rows(name, points) if points and name in varying else reader.read(name, command.inputs[name])
        for name in function.param_names
    ]
    wrt = tuple(dict.fromkeys(command.wrt))
    if isinstance(command, commands.Comparison):
        return Invocation(context, lane, function, arguments, functools.partial(_checked, function, wrt, command))
    along = None if command.direction is None else tuple(command.direction)
    stacked = tuple(i for i, name in enumerate(function.param_names) if name in varying) if points else ()
    if points and not stacked:
        raise InvalidArgumentError("each of the 'points' must give at least one input.")
    output = command.output if isinstance(command, commands.Grad) else None
    wanted = Wanted(wrt, command.hessian, along, command.output_gradient is not None, stacked, output)
    arguments += [reader.read("", x, f"direction[{name!r}]") for name, x in (command.direction or {}).items()]
    if wanted.weighted:
        arguments.append(reader.read("", command.output_gradient, "output_gradient"))
    for i in stacked:  # last of all, as a result that nothing holds yet would not outlast a pause
        with located(f"the points' values of {function.param_names[i]!r}"):
            arguments[i] = Dispatcher(lane).op("Pack", *arguments[i])
    stages = functools.partial(_evaluated, function, wanted, command.sparse and bool(wrt))
    return Invocation(context, lane, function, arguments, stages)


def start_call(context: ContextState, names: Names, command: commands.Grad) -> Invocation:
    """All the outputs of a function that writes no variable."""
    function, arguments = function_and_arguments(context, names, command)
    return Invocation(context, Lane(context.engine), function, arguments, one_call(function, ModelOutputs))


def function_and_arguments(
    context: ContextState, names: Names | None, command: commands.Point
) -> tuple[Definition, list[Handle]]:
    function = _function(context, command, list(command.inputs))
    reader = _InputReader(names, function, command)
    return function, [reader.read(name, command.inputs[name]) for name in function.param_names]


def what_is_not_finite(function: Definition, wrt: Sequence[str], run: Invocation) -> Stages[str]:
    """The sentence that `/grad` would warn with."""
    floats = (name for name, x in zip(function.param_names, run.arguments, strict=True) if x.spec.is_float)
    wanted = Wanted(tuple(name for name in floats if name in wrt))
    reply = yield from _evaluated(function.widened(), wanted, False, run, by_name=True)
    return "".join((reply.warnings or [])[:1])


def _checked(
    function: Definition, wrt: tuple[str, ...], command: commands.Comparison, run: Invocation
) -> Stages[Checked]:
    """With no `wrt`, it checks every float parameter that decides no shape."""
    if not wrt:
        readings = (yield from run.specialised(function.widened(), run.arguments)).readings
        deciding = {i for reading in readings for i in reading.question.positions}
        pairs = enumerate(zip(function.param_names, run.arguments, strict=True))
        wrt = tuple(name for i, (name, x) in pairs if x.spec.is_float and i not in deciding)
    arrays = yield from run.call(function.derived(GradientCheck, wrt))
    return verdict(wrt, run.facts, arrays, command.rtol, command.atol)


def _evaluated(
    function: Definition, wanted: Wanted, sparse: bool, run: Invocation, by_name: bool = False
) -> Stages[Evaluated]:
    """Masks change nothing that is finite, so the plan without them is tried first."""
    point = [x.spec.row() if i in wanted.stacked else x.spec for i, x in enumerate(run.arguments)]
    arguments, layout = run.arguments, (yield from layout_for(run, function, wanted, point)) if sparse else None
    if layout is not None:
        arguments, wanted = arguments + layout.arguments(), wanted._replace(passes=layout.counts)
    hopeful = bool(wanted.wrt or wanted.along) and not function.needs_masks
    arrays = yield from run.call(
        function.derived(Evaluator, wanted._replace(mode=Mode.UNMASKED) if hopeful else wanted), arguments
    )
    finite = _are_finite(arrays)
    if hopeful and not finite and not _are_finite(arrays[1:]):
        del arrays
        run.release_results()
        arrays = yield from run.call(function.derived(Evaluator, wanted), arguments)
        finite = function.needs_masks = _are_finite(arrays)
    reply = wanted.reply(layout.by_blocks(arrays) if layout else iter(arrays))
    habits = run.facts.warnings
    faults = [] if finite else [(yield from _explained(run, function, wanted, reply, by_name))]
    reply.warnings = faults + habits or None
    if layout is not None:
        layout.describe(reply)
    return reply


def _are_finite(arrays: Sequence[Array]) -> bool:
    return all(map(_is_finite, arrays if len(arrays) < _MANY_RESULTS else paced(arrays)))


def _is_finite(array: Array) -> bool:
    return bool(np.isfinite(array).all())


def _explained(run: Invocation, function: Definition, wanted: Wanted, reply: Evaluated, by_name: bool) -> Stages[str]:
    """A sentence about the first part of the reply that is not finite, and perhaps one that names its statement."""
    seconds = [block for row in (reply.hessian or {}).values() for block in row.values()]
    orders = [[reply.value], [*reply.gradients.values(), reply.jvp], [*seconds, *(reply.hvp or {}).values()]]
    order, array = next((n, x) for n, parts in enumerate(orders) for x in parts if x is not None and not _is_finite(x))
    arguments, where = run.arguments[: len(function.params)], ""
    if wanted.stacked:
        row = next(i for i, part in enumerate(array) if not _is_finite(part))
        array, where, pick = array[row], f"At points[{row}]: ", Dispatcher(run.lane).op
        arguments = [run.keep(pick("GatherV2", x, row)) if i in wanted.stacked else x for i, x in enumerate(arguments)]
    fault = Fault(order, bool(np.isnan(array).any()))
    if not isinstance(function, FormulaDefinition) or not Diagnosis.suits(function):
        return where + fault.in_general()
    question = (fault, tuple(dict.fromkeys(wanted.wrt + (wanted.along or ()))), wanted.output or 0)
    diagnosis = function.derived(Diagnosis, *question)
    try:
        flags = yield from run.call(diagnosis, arguments)
    except TapewireError:  # for want of memory, say. The answer stands without it.
        return where + fault.in_general()
    node = diagnosis.culprit(run.facts, flags[0].tolist() if flags else ())
    if isinstance(node, OPAQUE) and not order:
        try:
            yield from run.call(function.derived(Tripwired, fault), arguments)
        except RequirementError as tripped:
            return where + tripped.detail
        except TapewireError:
            pass
    return where + diagnosis.sentence(node) + diagnosis.statement(node) * by_name


def _function(context: ContextState, command: Any, given: list[str]) -> Definition:
    if isinstance(command, commands.FormulaCommand):
        expr = command.expr
        if (formula := context.formulas.get((expr, *given))) is None:
            context.settings.require("max_formula_length", len(expr), "characters in a formula")
            formula = context.formulas.add((expr, *given), formula_of(expr, given, context.chunk_bytes))
        return formula
    function = context.function(command.name)
    for name in given:
        if name not in function.param_names:
            hint = suggestion(name, function.param_names)
            raise InvalidArgumentError(f"the function {function.name!r} has no parameter {shown(name)}{hint}")
    for name in function.param_names:
        if name not in given:
            raise InvalidArgumentError(f"'inputs' lacks {name!r}, which the function {function.name!r} takes.")
    return function


class _InputReader:
    """Makes a tensor of each literal or id in a request, in the dtype that its parameter calls for."""

    def __init__(self, names: Names | None, function: Definition, command: commands.Point) -> None:
        self._names = None if isinstance(command, commands.FormulaCommand) else names
        self._common = command.dtype if isinstance(command, commands.FormulaGrad) else None
        declared = {param.name: dtype for param in function.params if (dtype := param.dtype or self._common)}
        widens = isinstance(command, commands.Comparison | commands.Estimation)  # these compute in float64
        self._dtypes = {name: DTYPES[x] for name, x in declared.items() if not (widens and "float" in x)}

    def rows(self, name: str, points: Sequence[Mapping[str, Any]]) -> list[Handle]:
        for i, point in enumerate(points):
            if point.keys() != points[0].keys():
                raise InvalidArgumentError(
                    f"points[{i}] gives {shown(list(point))}, but points[0] {shown(list(points[0]))}."
                )
        return [self.read(name, point[name], f"points[{i}][{name!r}]") for i, point in enumerate(paced(points))]

    def read(self, name: str, operand: Any, place: str = "") -> Handle:
        """`name` is its parameter's, if it has one, and `place` is where it stands if that is not in `inputs`."""
        dtype = None if self._common and is_boolean(operand) else self._dtypes.get(name)
        if self._common and dtype is not None and type(operand) is dict and operand.get("imag") is not None:
            dtype = complex_dtype(dtype)
        try:
            if type(operand) is str and self._names is not None:
                return self._names.tensor(operand)
            array = read_literal(as_literal(operand), dtype) if type(operand) is dict else read_value(operand, dtype)
        except TapewireError as error:
            raise error.within(f"input {shown(place or name)}") from None
        return Handle(spec_of(array), CONSTANT_KEY, array)
