"""Checks what a transform is given."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tapewire.client.dispatch.session import Session
from tapewire.client.tensor import Tensor
from tapewire.wire.errors import InvalidArgumentError

Argnums: TypeAlias = int | Sequence[int]


def require_callable(what: str, function: Any) -> Callable[..., Any]:
    if not callable(function):
        raise InvalidArgumentError(f"{what} takes a function first, but got a {type(function).__name__}.")
    return function  # type: ignore[no-any-return]


def positions_of(what: str, option: str, argnums: Argnums, count: int) -> list[int]:
    """Counted from 0, among `count` arguments."""
    try:
        given = list(map(operator.index, argnums if isinstance(argnums, Sequence) else [argnums]))
    except TypeError:
        raise InvalidArgumentError(f"{what}: {option} must be an int or a tuple of ints, not {argnums!r}.") from None
    for i in given:
        if not -count <= i < count:
            raise InvalidArgumentError(f"{what}: {option} names argument {i}, but {count} came by position.")
    positions = [i % count for i in given]
    if len(set(positions)) < len(positions):
        raise InvalidArgumentError(f"{what}: {option} is {argnums!r}, which names an argument twice.")
    return positions


def as_tensors(session: Session, place: str, leaves: Sequence[Any]) -> list[Tensor]:
    for leaf in leaves:
        if not isinstance(leaf, Tensor | np.ndarray | np.generic | int | float | complex | list):
            raise InvalidArgumentError(
                f"{place} must be tensors, arrays or numbers, in tuples, lists and dicts; but it holds a "
                f"{type(leaf).__name__}."
            )
    return [session.as_tensor(leaf) for leaf in leaves]
