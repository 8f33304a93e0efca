"""Matches a call's arguments to a built-in's parameters, and says what each parameter takes."""

import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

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


def split(operands: Sequence[Any], keywords: Sequence[str]) -> tuple[Sequence[Any], dict[str, Any]]:
    """A call's operands, as its arguments and its keywords."""
    count = len(operands) - len(keywords)
    return operands[:count], dict(zip(keywords, operands[count:], strict=True))
