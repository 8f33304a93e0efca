"""Nested tuples, lists and dicts of tensors, taken apart and put together again."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from tapewire.client.tensor import Tensor


def _is_numbers(value: Any) -> bool:
    return type(value) is list and bool(value) and all(isinstance(x, int | float) or _is_numbers(x) for x in value)


def flatten(tree: Any, leaves: list[Any]) -> Hashable:
    """Adds the leaves to `leaves`, and gives the structure. A list of plain numbers is one leaf."""
    if isinstance(tree, Tensor | np.ndarray):
        leaves.append(tree)
    elif isinstance(tree, tuple | list) and not _is_numbers(tree):
        return type(tree), tuple([flatten(item, leaves) for item in tree])
    elif isinstance(tree, dict):
        keys = tuple(sorted(tree, key=str))
        return dict, tuple([flatten(tree[key], leaves) for key in keys]), keys
    elif tree is None:
        return ()
    else:
        leaves.append(tree)
    return None


def rebuild(structure: Any, leaves: Iterator[Any]) -> Any:
    if not structure:
        return next(leaves) if structure is None else None
    kind, items = structure[0], [rebuild(item, leaves) for item in structure[1]]
    if kind is dict:
        return dict(zip(structure[2], items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def leaves_of(tree: Any) -> tuple[list[Any], Hashable]:
    leaves: list[Any] = []
    return leaves, flatten(tree, leaves)
