"""Defines a model on the service, and has it fitted, minimised or sampled there."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

import msgspec
import numpy as np

from tapewire.client.dispatch.session import Session
from tapewire.client.estimation.results import Estimates, Posterior, result_of
from tapewire.client.tensor import Tensor
from tapewire.client.tracing.formulas import RemoteFormula, checked_formula
from tapewire.client.tracing.publishing import NamedFunction
from tapewire.client.values import as_array, json_literal, plain
from tapewire.frontends.formula import syntax
from tapewire.wire import commands
from tapewire.wire.errors import InvalidArgumentError, located, shown, suggestion
from tapewire.wire.replies import Progress

# A formula, or a Python function that takes the unknowns and the data by name.
Model: TypeAlias = str | Callable[..., Any]


class Options(TypedDict, total=False):
    """The keywords that `fit`, `minimize` and `sample` share."""

    lower: Mapping[str, Any]
    upper: Mapping[str, Any]
    report: Sequence[str]
    progress: Callable[[Progress], object] | None
    timeout_s: float | None


def estimate(
    session: Session,
    kind: type[commands.Fit | commands.Minimize | commands.Sample],
    model: Model,
    start: Mapping[str, Any],
    data: Any,
    options: Options,
    **fields: Any,
) -> Any:
    """`fields` are the command's own, or None for the service's default."""
    if session.tracing:
        raise InvalidArgumentError("a fit or a sampler cannot be traced; inside a function, use tw.minimize.")
    if not isinstance(start, Mapping) or not start:
        raise InvalidArgumentError("`start` must map each unknown's name to its start, like {'a': 1.0, 'b': [0, 0]}.")
    fields = _checked(kind, options, fields)
    data = {} if data is None else data
    if both := [name for name in start if name in data]:
        raise InvalidArgumentError(f"{shown(both[0])} is in both `start` and `data`; is it an unknown, or is it known?")
    for name in fields.get("random", ()):
        if name not in start:
            raise InvalidArgumentError(
                f"`random` names {shown(name)}, which is not in `start`{suggestion(name, start)}"
            )
    with session.untraced():
        unknowns = {name: _tensor(session, name, x, "float64") for name, x in start.items()}
        function, inputs = (_formula if isinstance(model, str) else _traced)(session, model, unknowns, data)
    command = kind(name=function.name, inputs={name: x.id for name, x in inputs.items()}, wrt=list(start), **fields)
    result = Posterior if kind is commands.Sample else Estimates
    timeout_s, listener = options.get("timeout_s"), options.get("progress")
    return session.long_trip(command, timeout_s, listener, lambda replies: result_of(result, replies[0]))


def _checked(kind: type[commands.Estimation], options: Options, own: Mapping[str, Any]) -> dict[str, Any]:
    """The command's fields. A mistake in one raises at the caller's line."""
    for name in options:
        if name not in Options.__annotations__:
            hint = suggestion(name, [*Options.__annotations__, *own])
            raise InvalidArgumentError(f"{kind.__name__.lower()} has no option {name!r}{hint}")
    fields: dict[str, Any] = plain({**own, "report": options.get("report")})
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}
    for name, value in fields.items():
        try:
            fields[name] = msgspec.convert([value] if isinstance(value, str) else value, types[name])
        except msgspec.ValidationError as error:
            raise InvalidArgumentError(f"{name} cannot be {shown(value)}: {error}.") from None
    for side, bounds in (("lower", options.get("lower")), ("upper", options.get("upper"))):
        if not isinstance(bounds, Mapping | None):
            raise InvalidArgumentError(f"`{side}` must map unknowns' names to their bounds, like {{'sigma': 0}}.")
        fields[side] = {name: _literal(f"{side}[{shown(name)}]", x) for name, x in (bounds or {}).items()}
    return fields


def _literal(place: str, bound: Any) -> Any:
    with located(place):
        return json_literal(as_array(bound, "float64").tolist())


def _tensor(session: Session, name: str, value: Any, dtype: str | None = None) -> Tensor:
    with located(f"input {shown(name)}"):
        tensor: Tensor = session.operand(session.as_tensor(value, dtype))
    return tensor if dtype is None or tensor.dtype == dtype else tensor.astype(dtype)


def _formula(session: Session, expr: Any, unknowns: Mapping[str, Tensor], data: Any) -> tuple[Any, dict[str, Tensor]]:
    """Only the data that it names is sent, so a table may have other columns, and text in them."""
    names = [name for name in data if isinstance(name, str)]
    nodes = checked_formula(expr, [*unknowns, *names]).program.nodes()
    used = {node.name for node in nodes if isinstance(node, syntax.Name)}
    inputs = {**unknowns, **{name: _tensor(session, name, data[name]) for name in names if name in used}}
    return RemoteFormula(session, expr, list(inputs)), inputs


def _traced(session: Session, model: Any, unknowns: Mapping[str, Tensor], data: Any) -> tuple[Any, dict[str, Tensor]]:
    """Arrays and lists among the data become tensors. Anything else is passed as it is, and built into the trace."""
    if not callable(model):
        raise InvalidArgumentError(f"the model must be a formula or a function, but it is a {type(model).__name__}.")
    known = {name: _tensor(session, name, x) if _is_array(x) else x for name, x in data.items()}
    specs = {name: x._spec for name, x in unknowns.items()}
    return NamedFunction(session, lambda **params: model(**params, **known), specs), dict(unknowns)


def _is_array(value: Any) -> bool:
    return isinstance(value, list) or (hasattr(value, "__array__") and not isinstance(value, np.generic))
