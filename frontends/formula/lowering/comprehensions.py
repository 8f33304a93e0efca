"""Comprehensions, which are tensors stacked on a new first axis."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapewire.executor.ops.notation import op
from tapewire.frontends.formula import syntax
from tapewire.frontends.formula.flow import Later, as_loops
from tapewire.frontends.formula.lowering.branches import choose
from tapewire.frontends.formula.lowering.iteration import Items, is_ragged, is_written, items_of
from tapewire.frontends.formula.lowering.loops import run_loop
from tapewire.frontends.formula.lowering.state import Frame, State
from tapewire.frontends.formula.lowering.values import UNUSED, FunctionValue, stacked_shape
from tapewire.library.static import UnknownValueError, static
from tapewire.wire.errors import InvalidArgumentError

# What each starts from, and how it takes in an element. They need no tensor of all the elements, and so no shape.
REDUCTIONS = {"sum": (0, "+"), "prod": (1, "*")}
_TOTAL, _REDUCE = "(total)", "(reduce)"


def comprehension(state: State, node: syntax.Comprehension, first: Items | None = None) -> Any:
    """`first` are the items of its first clause, if they are at hand."""
    with state.within(Frame({}, state.frame)):
        items = first or items_of(state, state.evaluate(node.clauses[0].items))
        if not is_ragged(items):
            try:
                return _stacked(state, node, items)
            except (UnknownValueError, _NoTensorError):  # an item may be a size, and an element a function
                if not is_written(items):
                    raise
        return state.arithmetic.measured(_unrolled(state, node.element, node.clauses, items))


def reduced(state: State, name: str, node: syntax.Comprehension) -> Any:
    """`sum` or `prod` of a comprehension, whose conditions and ranges may then depend on anything."""
    items = items_of(state, state.evaluate(node.clauses[0].items))
    if len(node.clauses) == 1 and not node.clauses[0].conditions and isinstance(items.count, int):
        return state.arithmetic.call(
            name, [comprehension(state, node, items)], {"axis": 0} if node.is_generator else {}
        )
    start, symbol = REDUCTIONS[name]
    element = node.element if node.is_generator else syntax.Call(node.span, [node.element], _REDUCE, ())
    loop = as_loops(node, syntax.Assignment(node.span, [element], [syntax.Name(node.span, (), _TOTAL)], symbol))
    assert isinstance(loop, syntax.Loop)
    reduce = FunctionValue(name, functools.partial(state.arithmetic.call, name))
    with state.within(Frame({_TOTAL: start, _REDUCE: reduce}, state.frame)):
        run_loop(state, loop, Later(at_end=[_TOTAL]), items)
        return state.frame.own(_TOTAL)


class _NoTensorError(InvalidArgumentError):
    pass


def _stacked(state: State, node: syntax.Comprehension, items: Items) -> Any:
    def element() -> Any:
        value = state.evaluate(node.element)
        if isinstance(value, list | tuple | FunctionValue) and stacked_shape(value) is None:
            raise _NoTensorError("each element of a comprehension must be a tensor, or a list that is one.")
        return state.arithmetic.untyped_tensor(value)

    if not any(clause.conditions for clause in node.clauses):
        return _table(state, node.clauses, items, element, UNUSED)
    kept = _table(state, node.clauses, items, lambda: True, False)
    try:
        positions = np.flatnonzero(static(kept, "the condition of a comprehension"))
    except UnknownValueError as error:
        remedy = "put sum(...) right around the comprehension, or use where(condition, a, b)"
        raise syntax.with_remedy(error, remedy) from None
    return op("GatherV2", _table(state, node.clauses, items, element, UNUSED), state.host.constant(positions))


def _table(state: State, clauses: Sequence[syntax.Clause], items: Items, value: Callable[[], Any], left: Any) -> Any:
    """A row for every turn of the clauses together. One that a condition leaves out holds `left`."""
    (target, _, conditions), inner = clauses[0], clauses[1:]
    columns = items.columns(0, items.fixed_count())

    def rows() -> Any:
        return _table(state, inner, items_of(state, state.evaluate(inner[0].items)), value, left)

    def guarded(count: int) -> Any:
        if count == len(conditions):
            return rows() if inner else value()
        truth = state.arithmetic.truth(state.evaluate(conditions[count]))
        # As a tensor, so that both sides are traced and the element's shape is found.
        return choose(
            state, state.host.tensor(truth) if truth is False else truth, lambda: guarded(count + 1), lambda: left
        )

    with state.opened([x._spec.row() for x in columns]) as body, state.frame.layer():
        state.host.runs_over(body.arguments, columns)
        state.assign(target, items.item(iter(body.arguments)))
        found = guarded(0)
        body.results = [state.arithmetic.untyped_tensor(0 if found is UNUSED else found)]
    (table,) = state.host.each(body, columns, at_once=False)
    table = table.reshape(table.shape[0] * table.shape[1], *table.shape[2:]) if inner and table.ndim > 1 else table
    return state.arithmetic.weak(table) if state.arithmetic.is_weak(body.results[0]) else table


def _unrolled(state: State, element: syntax.SyntaxNode, clauses: Sequence[syntax.Clause], items: Items) -> list[Any]:
    (target, _, conditions), inner, found = clauses[0], clauses[1:], []
    for turn in range(items.fixed_count()):
        with state.within(Frame({}, state.frame)):
            state.assign(target, items.at(turn))
            truths = (state.arithmetic.truth(state.evaluate(condition)) for condition in conditions)
            if not all(static(truth, "the condition of a comprehension") for truth in truths):
                continue
            if inner:
                found += _unrolled(state, element, inner, items_of(state, state.evaluate(inner[0].items)))
            else:
                found.append(state.evaluate(element))
    return found
