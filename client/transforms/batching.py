"""`vmap`: a function of one slice, traced once and run on all slices by one Map."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from types import NoneType
from typing import Any

import numpy as np

from tapewire.client.dispatch.current import session_of
from tapewire.client.tensor import Tensor, kind_of
from tapewire.client.tracing.builder import FunctionBuilder, RemoteFunction, TraceResult, issue_call, lifted_by
from tapewire.client.transforms.arguments import as_tensors, require_callable
from tapewire.client.trees import Structure, leaves_of, rebuild
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.shapes import replaced
from tapewire.executor.ops.spec import Spec, parallel
from tapewire.wire.errors import InvalidArgumentError

_NOT_SHARED = "vmap: out_axes is None for a result that differs between slices; give it an axis"


def vmap(
    fun: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, axis_size: int | None = None
) -> Callable[..., Any]:
    """A function that calls `fun` on every slice of its arguments at once, and stacks the results.

    `in_axes` has the axis to cut along, or None to share: one for all arguments, or nested as far as wanted like
    them. Keyword arguments are cut along axis 0. `out_axes` says likewise where each result gets its new axis.
    `axis_size` is the number of slices, which is needed only if nothing is cut.
    """

    @functools.wraps(require_callable("vmap", fun), updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        (positional, arguments), (named, keywords) = leaves_of(args), leaves_of(kwargs)
        axes = [*_axis_of_each_leaf(in_axes, arguments, "in_axes"), *[0] * len(named)]
        session = session_of(leaves := positional + named)
        cut = {i: axis for i, axis in enumerate(axes) if axis is not None}
        inputs = as_tensors(session, "vmap: what is cut into slices", [leaves[i] for i in cut])
        along = [_within(axis, x.ndim, f"in_axes for {x._spec}") for axis, x in zip(cut.values(), inputs, strict=True)]
        size = _common_size(inputs, along, axis_size)
        if not inputs:
            inputs, along = [session.issue("Range", (), {"limit": size})], [0]
        # What is shared stays as it is, and the trace finds it as it finds a tensor that `fun` closes over.
        leaves = [
            session.as_tensor(x) if isinstance(x, np.ndarray) and i not in cut else x for i, x in enumerate(leaves)
        ]
        with FunctionBuilder(session) as body:
            slices = [body.param(_without(x._spec, axis), kind_of(x)) for x, axis in zip(inputs, along, strict=True)]
            given = iter(({**dict(enumerate(leaves)), **dict(zip(cut, slices, strict=False))}).values())
            traced = body.run(lambda: fun(*rebuild(arguments, given), **rebuild(keywords, given)))
            places = _places(traced, out_axes)
            lifted = lifted_by(traced)
            attrs = {
                "function": RemoteFunction(traced, lifted, transparent=True),
                "in_axes": along + [None] * len(lifted),
            }
        specs = [spec.stacked(size) for spec in traced.specs]
        results = issue_call(session, "Map", [*inputs, *lifted.values()], specs, attrs)
        return rebuild(traced.structure, map(_placed, results, places))

    return call


def _axis_of_each_leaf(axes: Any, structure: Structure, place: str) -> Iterator[int | None]:
    """An int or None holds for all the leaves under it."""
    if axes is None or (isinstance(axes, int | np.integer) and not isinstance(axes, bool)):
        if structure is None:
            yield None if axes is None else int(axes)
        for child in structure.children if structure else ():
            yield from _axis_of_each_leaf(axes, child, place)
        return
    if not isinstance(axes, tuple | list | dict):
        raise InvalidArgumentError(f"vmap: {place} must be an int, None, or a tuple, list or dict, not {axes!r}.")
    if structure is None or structure.kind is NoneType:
        raise InvalidArgumentError(f"vmap: {place} is {axes!r}, but stands for one tensor; give an int or None.")
    is_dict = issubclass(structure.kind, dict)
    keys: Sequence[Any] = (structure.keys or ()) if is_dict else range(len(structure.children))
    if is_dict != isinstance(axes, dict) or len(axes) != len(keys) or (is_dict and set(axes) != set(keys)):
        wanted = f"a dict with the keys {list(keys)}" if is_dict else f"{len(keys)} item(s) in order"
        raise InvalidArgumentError(f"vmap: {place} is {axes!r}, but stands for {wanted}; give an entry for each.")
    for key, child in zip(keys, structure.children, strict=True):
        yield from _axis_of_each_leaf(axes[key], child, f"{place}[{key!r}]")


def _within(axis: int, rank: int, what: str) -> int:
    if not -rank <= axis < rank:
        raise InvalidArgumentError(
            f"vmap: {what} is {axis}, but there are {rank} axes; None is for what all slices share."
        )
    return axis % rank


def _common_size(inputs: Sequence[Tensor], axes: Sequence[int], axis_size: int | None) -> int:
    sizes = {x.shape[axis] for x, axis in zip(inputs, axes, strict=True)} | ({axis_size} - {None})
    if not sizes:
        raise InvalidArgumentError(
            "vmap: no argument is cut into slices; give one an axis in in_axes, or give axis_size."
        )
    if len(sizes) > 1 or None in sizes:
        found = [f"axis {axis} of {x._spec}" for x, axis in zip(inputs[:8], axes, strict=False)]
        found += [f"axis_size={axis_size}"] * (axis_size is not None)
        raise InvalidArgumentError(f"vmap: the axes to cut along must have one size, but they are {', '.join(found)}.")
    return int(sizes.pop() or 0)


def _without(spec: Spec, axis: int) -> Spec:
    if spec.shards:
        return parallel([_without(shard, axis) for shard in spec.shards])
    return spec.with_shape(replaced(spec.shape, axis))


def _places(traced: TraceResult, out_axes: Any) -> list[int | None]:
    """Where each result's new axis goes."""
    axes = list(_axis_of_each_leaf(out_axes, traced.structure, "out_axes"))
    varying = {x._key for x in traced.body.params}
    for entry in traced.body.log.entries if None in axes else ():
        if entry.differentiable_inputs and not varying.isdisjoint(entry.inputs):
            varying.update(entry.outputs)
    if any(axis is None and y._key in varying for axis, y in zip(axes, traced.results, strict=True)):
        raise InvalidArgumentError(f"{_NOT_SHARED}.")
    return [
        axis and _within(axis, y.ndim + 1, f"out_axes for the stack of {y._spec}")
        for axis, y in zip(axes, traced.results, strict=True)
    ]


def _placed(stack: Tensor, axis: int | None) -> Any:
    if axis is not None:
        return op("Transpose", stack, perm=[*range(1, axis + 1), 0, *range(axis + 1, stack.ndim)]) if axis else stack
    if not len(stack):
        raise InvalidArgumentError("vmap: out_axes is None for a result, but there is no slice to take it from.")
    # The trace's log follows only derivatives, so what came of the slices in another way is caught by its values.
    first = stack[0]
    agree = op("All", (stack == first) | ((stack != stack) & (first != first)))
    checked = op("CheckNumerics", op("SelectV2", agree, 0.0, math.nan), message=_NOT_SHARED)
    return op("SelectV2", checked == 0, first, first)
