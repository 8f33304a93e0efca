"""Nested tuples, lists and dicts of tensors: taken apart, put together again, and paired with one another."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from types import NoneType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tapewire.client.tensor import Tensor
from tapewire.wire.errors import InvalidArgumentError


class TreeDef(NamedTuple):
    """A container without its leaves. A dict has `keys`, in the caller's order, and a named tuple its fields."""

    kind: Any
    children: tuple["Structure", ...]
    keys: tuple[Hashable, ...] | None = None


# None is a leaf.
Structure: TypeAlias = TreeDef | None
# What Python's None is: a container of nothing.
_NOTHING = TreeDef(NoneType, ())
_ARRAYS, _SEQUENCES = (Tensor, np.ndarray), (tuple, list)


class _NestingError(InvalidArgumentError):
    """Two trees are nested differently, though their leaves may still pair up in order."""


def _is_numbers(value: Any) -> bool:
    return (
        type(value) is list
        and bool(value)
        and all(isinstance(x, int | float | complex) or _is_numbers(x) for x in value)
    )


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    """Adds the leaves to `leaves`, and gives the structure. A list of plain numbers is one leaf."""
    if isinstance(tree, _ARRAYS):
        leaves.append(tree)
    elif isinstance(tree, _SEQUENCES) and not _is_numbers(tree):
        return TreeDef(type(tree), tuple([flatten(item, leaves) for item in tree]), getattr(tree, "_fields", None))
    elif isinstance(tree, dict):
        kind = OrderedDict if isinstance(tree, OrderedDict) else dict
        return TreeDef(kind, tuple([flatten(item, leaves) for item in tree.values()]), tuple(tree))
    elif tree is None:
        return _NOTHING
    else:
        leaves.append(tree)
    return None


def rebuild(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    if structure.kind is NoneType:
        return None
    items = [next(leaves) if child is None else rebuild(child, leaves) for child in structure.children]
    if structure.keys is None:
        return structure.kind(items)
    if issubclass(structure.kind, dict):
        return structure.kind(zip(structure.keys, items, strict=True))
    return structure.kind(*items)


def leaves_of(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, flatten(tree, leaves)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = leaves_of(tree)
    return rebuild(structure, map(function, leaves))


def paired(structure: Structure, given: Any, what: str, or_in_order: bool = True) -> list[Any]:
    """What `given` has for each leaf of the structure: by key in dicts and named tuples, else by position.

    With `or_in_order`, tuples and lists that are nested in another way pair up with the leaves in order.
    """
    try:
        return list(_paired(structure, given, what))
    except _NestingError as error:
        values = _in_order(given)
        if not or_in_order or any(isinstance(value, dict) for value in values):
            raise InvalidArgumentError(error.detail) from None
    if len(values) != (count := _count(structure)):
        raise InvalidArgumentError(f"{what} must have {count} entries, but it has {len(values)}.")
    return values


def conformed(structure: Structure, given: Any, what: str) -> Any:
    """`given` in the structure's own containers and order. Only a dict can stand for a dict."""
    return rebuild(structure, iter(paired(structure, given, what, or_in_order=not _has_dict(structure))))


def _paired(structure: Structure, given: Any, place: str) -> Iterator[Any]:
    if structure is None:
        if not (isinstance(given, Tensor) or _is_plain(given)):
            raise _NestingError(f"{place} must be one tensor, but it is a {type(given).__name__}.")
        yield given
        return
    if structure.kind is NoneType and given is None:
        return
    is_dict, is_sequence = issubclass(structure.kind, dict), isinstance(given, tuple | list)
    items = given._asdict() if structure.keys is not None and hasattr(given, "_fields") else given
    if structure.keys is not None and isinstance(items, dict):
        if items.keys() != set(structure.keys):
            raise InvalidArgumentError(f"{place} must have the keys {list(structure.keys)}, but it has {list(items)}.")
        for key, child in zip(structure.keys, structure.children, strict=True):
            yield from _paired(child, items[key], f"{place}[{key!r}]")
    elif is_sequence and not is_dict and len(given) == len(structure.children):
        for i, child in enumerate(structure.children):
            yield from _paired(child, given[i], f"{place}[{i}]")
    elif not is_dict and len(structure.children) == 1:  # a tuple of one stands for its item, on either side
        yield from _paired(structure.children[0], given, place)
    elif is_sequence and len(given) == 1 and isinstance(given[0], dict):
        yield from _paired(structure, given[0], place)
    else:
        wanted = f"the keys {list(structure.keys or ())}" if is_dict else f"{len(structure.children)} items in order"
        found = f"a {type(given).__name__}" + (f" of {len(given)}" if is_sequence else "")
        raise _NestingError(f"{place} must have {wanted}, but it is {found}.")


def _is_plain(value: Any) -> bool:
    """Whether it is the data of one tensor, or None."""
    if not isinstance(value, tuple | list):
        return not isinstance(value, dict)
    return all(np.isscalar(x) or (isinstance(x, tuple | list) and _is_plain(x)) for x in value)


def _in_order(tree: Any) -> list[Any]:
    """None keeps its place, and dicts stay whole."""
    if not isinstance(tree, tuple | list):
        return [tree]
    return [leaf for item in tree for leaf in ([item] if _is_numbers(item) else _in_order(item))]


def _count(structure: Structure) -> int:
    return 1 if structure is None else sum(map(_count, structure.children))


def _has_dict(structure: Structure) -> bool:
    return structure is not None and (issubclass(structure.kind, dict) or any(map(_has_dict, structure.children)))
