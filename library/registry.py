"""The table of functions, and their listing.

A parameter annotated `Any` takes data: a tensor, a number or a list. Any other decides a shape (`static.py`).
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from tapewire.wire.replies import LibraryFunction

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}
_SUBJECTS: dict[str, str] = {}


def subject(title: str) -> Callable[[F], F]:
    """A decorator that adds a function to the table, to be listed under this title. A trailing `_` is dropped."""

    def register(function: F) -> F:
        name = function.__name__ = function.__qualname__ = function.__name__.removesuffix("_")
        if name in FUNCTIONS:
            raise ValueError(f"the function {name} is defined twice")
        FUNCTIONS[name], _SUBJECTS[name] = function, title
        return function

    return register


def is_elementwise(name: str) -> bool:
    """Whether its arguments broadcast, and each element of its result follows from those in the same place."""
    return _SUBJECTS[name] in ("Elementwise", "Densities", "Distribution functions")


def named(function: F, name: str, doc: str) -> F:
    """For a function that a family makes."""
    function.__name__, function.__doc__ = name, doc
    return function


def described(name: str, function: Callable[..., Any], doc: str | None, title: str) -> LibraryFunction:
    """A function's entry in `GET /v1/library`, from its signature and its docstring."""
    parameters = inspect.signature(function).parameters.values()
    shown = ", ".join(str(parameter.replace(annotation=parameter.empty)) for parameter in parameters)
    return LibraryFunction(name, f"{name}({shown})", " ".join((doc or "").split()), title)


def descriptions() -> list[LibraryFunction]:
    return [described(name, function, function.__doc__, _SUBJECTS[name]) for name, function in FUNCTIONS.items()]
