"""The standard's functions, by extension and by name.

A first parameter called `session` is filled in by the namespace. A positional one annotated `Tensor` gets a tensor
whatever was given, and one annotated `TensorOrNumber` may also get a Python number, but not all of them.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tapewire.client.tensor import Tensor
from tapewire.wire.errors import InvalidArgumentError

F = TypeVar("F", bound=Callable[..., Any])
TensorOrNumber: TypeAlias = Tensor | complex

VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


class Entry(NamedTuple):
    function: Callable[..., Any]
    # The heading under which the manual lists it.
    part: str


# The main namespace is the extension "".
EXTENSIONS: dict[str, dict[str, Entry]] = defaultdict(dict)


class ArgumentError(InvalidArgumentError, ValueError, IndexError):
    """Code for the standard expects a ValueError, or for an axis an IndexError. Like NumPy's AxisError, it is both."""


def part(title: str, extension: str = "") -> Callable[[F], F]:
    """A decorator that adds a function to the table."""

    def register(function: F) -> F:
        EXTENSIONS[extension][function.__name__] = Entry(function, title)
        return function

    return register


def named(function: F, name: str) -> F:
    """For a function that a family makes."""
    function.__name__ = function.__qualname__ = name
    return function
