"""Matches a call's arguments to a function's parameters, and says what each of a built-in's takes."""

import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tapewire.frontends.formula.syntax import Function, normal
from tapewire.wire.errors import InvalidArgumentError, shown, suggestion

_SYNONYMS = {"keep_dims": "keepdims", "a_min": "min", "a_max": "max"}
_signature = functools.cache(inspect.signature)


class Role(enum.Enum):
    """Read from a parameter's annotation and default."""

    # `Any`, or no annotation and no default: a tensor or numbers.
    DATA = enum.auto()
    # `Any = None`
    DATA_OR_NONE = enum.auto()
    # `Sequence[Any]`, or `*operands`
    TENSORS = enum.auto()
    # Anything else: a size, an axis or a flag, whose value is read ahead.
    OPTION = enum.auto()


@functools.cache
def roles_of(function: Callable[..., Any]) -> dict[str, Role]:
    def role(parameter: inspect.Parameter) -> Role:
        if parameter.kind is parameter.VAR_POSITIONAL or parameter.annotation == Sequence[Any]:
            return Role.TENSORS
        if parameter.annotation is Any:
            return Role.DATA_OR_NONE if parameter.default is None else Role.DATA
        return Role.DATA if parameter.annotation is parameter.default is parameter.empty else Role.OPTION

    return {name: role(parameter) for name, parameter in _signature(function).parameters.items()}


def bind_arguments(
    name: str, function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> inspect.BoundArguments:
    signature = _signature(function)
    named = {word if word in signature.parameters else _SYNONYMS.get(word, word): x for word, x in keywords.items()}
    for word in named:
        if word not in signature.parameters:
            raise InvalidArgumentError(f"{name} has no argument {shown(word)}{suggestion(word, signature.parameters)}")
    try:
        return signature.bind(*arguments, **named)
    except TypeError as error:
        raise InvalidArgumentError(f"{name}({', '.join(signature.parameters)}): {error}.") from None


def bind_parameters(
    function: Function, defaults: Sequence[Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """For a function of the formula's own."""
    names = function.parameters
    title = f"{function.name}({', '.join(names)[:200]})"
    if len(arguments) > len(names):
        raise InvalidArgumentError(f"{title} takes {len(names)} argument(s), but {len(arguments)} came.")
    given, spelled = dict(zip(names, arguments, strict=False)), {normal(name): name for name in names}
    for word, value in keywords.items():
        if (name := spelled.get(normal(word))) is None:
            raise InvalidArgumentError(f"{title} has no argument {shown(word)}{suggestion(word, names)}")
        if name in given:
            raise InvalidArgumentError(f"{title} is given {shown(word)} twice.")
        given[name] = value
    given = dict(zip(names[len(names) - len(defaults) :], defaults, strict=True)) | given
    if missing := [name for name in names if name not in given]:
        raise InvalidArgumentError(f"{title} lacks its argument {shown(missing[0])}.")
    return {name: given[name] for name in names}


def split(operands: Sequence[Any], keywords: Sequence[str]) -> tuple[Sequence[Any], dict[str, Any]]:
    """A call's operands, as its arguments and its keywords."""
    count = len(operands) - len(keywords)
    return operands[:count], dict(zip(keywords, operands[count:], strict=True))
