"""Named tensors as one flat vector, and the bounds on its elements."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapewire.solvers.host import Host
from tapewire.wire.dtypes import FLOAT64, Array, Shape
from tapewire.wire.errors import InvalidArgumentError, located, shown, suggestion
from tapewire.wire.json.literals import read_literal
from tapewire.wire.json.parsing import as_literal

_MOST_NAMED = 8


class Layout:
    """Where each of some named tensors lies in a flat vector."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes = dict(shapes)
        starts = list(itertools.accumulate(map(math.prod, shapes.values()), initial=0))
        self.spans = {name: slice(*ends) for name, ends in zip(shapes, itertools.pairwise(starts), strict=True)}
        self.size = starts[-1]

    def __add__(self, other: "Layout") -> "Layout":
        return Layout(self.shapes | other.shapes)

    def joined(self, arrays: Mapping[str, Array]) -> Array:
        return np.concatenate([np.zeros(0), *(np.ravel(arrays[name]) for name in self.shapes)], dtype=FLOAT64)

    def split(self, flat: Array) -> dict[str, Array]:
        """Along the last axis."""
        return {
            name: flat[..., self.spans[name]].reshape(flat.shape[:-1] + shape) for name, shape in self.shapes.items()
        }

    def blocks(self, matrix: Array) -> dict[str, dict[str, Array]]:
        return {
            name: self.split(matrix[self.spans[name]].reshape(*shape, self.size)) for name, shape in self.shapes.items()
        }

    def label(self, position: int) -> str:
        name = next(name for name, span in self.spans.items() if position < span.stop)
        index = np.unravel_index(position - self.spans[name].start, self.shapes[name])
        return f"{name}[{', '.join(map(str, index))}]" if index else name

    def listed(self, chosen: Array) -> str:
        """The elements where a bool vector is true, in words."""
        positions = np.flatnonzero(chosen)
        labels = [f"`{self.label(i)}`" for i in positions[:_MOST_NAMED]]
        if len(positions) > _MOST_NAMED:
            labels.append(f"{len(positions) - _MOST_NAMED} more")
        return " and ".join(filter(None, [", ".join(labels[:-1]), *labels[-1:]]))


class Bounds(NamedTuple):
    lower: Array
    upper: Array

    def clip(self, x: Array) -> Array:
        return np.minimum(np.maximum(x, self.lower), self.upper)


class Unknowns(NamedTuple):
    """What a request solves for."""

    layout: Layout
    start: Array
    bounds: Bounds

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.layout.shapes)

    @property
    def typical(self) -> Array:
        """Each element's size, as far as its start tells."""
        return np.where(self.start == 0, 1, np.abs(self.start))

    def sizes(self, x: Array) -> Array:
        return np.maximum(np.abs(x), self.typical)


def unknowns_of(
    host: Host, field: str, names: Sequence[str], lower: Mapping[str, Any], upper: Mapping[str, Any]
) -> Unknowns:
    """`field` is where the request has the names. Their `inputs` are the start. A repeated name counts once."""
    inputs = dict(zip(host.function.param_names, host.arguments, strict=True))
    for name in names:
        if name not in inputs:
            raise InvalidArgumentError(f"'{field}' names {shown(name)}, which is no input{suggestion(name, inputs)}")
        if inputs[name].dtype.kind == "b":
            raise InvalidArgumentError(f"'{field}' names {shown(name)}, which is bool; an unknown must be a number.")
        if inputs[name].dtype.kind == "c":
            raise InvalidArgumentError(
                f"'{field}' names {shown(name)}, which is complex; an unknown must be real, so write it as a + 1j * b."
            )
    layout = Layout({name: inputs[name].shape for name in names})
    if not layout.size:
        raise InvalidArgumentError(f"'{field}' must name the unknowns, but it has none with any element.")
    start, bounds = layout.joined(inputs), Bounds(_bound("lower", lower, layout), _bound("upper", upper, layout))
    if not np.isfinite(start).all():
        raise InvalidArgumentError(f"the start of {layout.listed(~np.isfinite(start))} is not finite.")
    if (crossed := bounds.lower > bounds.upper).any():
        raise InvalidArgumentError(f"the lower bound of {layout.listed(crossed)} is above the upper one.")
    if (outside := bounds.clip(start) != start).any():
        i = int(outside.argmax())
        raise InvalidArgumentError(
            f"`{layout.label(i)}` starts at {start[i]:g}, outside its bounds of {bounds.lower[i]:g} and "
            f"{bounds.upper[i]:g}; give it a start between them in 'inputs'."
        )
    return Unknowns(layout, start, bounds)


def _bound(field: str, given: Mapping[str, Any], layout: Layout) -> Array:
    flat = np.full(layout.size, -math.inf if field == "lower" else math.inf)
    for name, literal in given.items():
        if name not in layout.shapes:
            hint = suggestion(name, layout.shapes)
            raise InvalidArgumentError(f"'{field}' names {shown(name)}, which is not in 'wrt'{hint}")
        shape = layout.shapes[name]
        with located(f"{field}[{shown(name)}]"):
            array = read_literal(as_literal(literal), FLOAT64)
            if np.isnan(array).any():
                raise InvalidArgumentError('a bound cannot be NaN; for none, give "Infinity" or "-Infinity".')
            try:  # R writes a number as a list of one
                flat[layout.spans[name]] = np.broadcast_to(
                    array.reshape(()) if array.size == 1 else array, shape
                ).ravel()
            except ValueError:
                raise InvalidArgumentError(
                    f"the shape {list(array.shape)} does not broadcast to {list(shape)}."
                ) from None
    return flat
