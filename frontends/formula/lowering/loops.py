"""`for` and `while`, as a Scan where the number of turns is known ahead, and otherwise as a While.

A loop carries the names that it assigns and that are read again, by a later turn or after it. Its body is traced until
their forms settle. If a scalar turns into a larger tensor, the first turn is taken out of the loop, so that it sees
the scalar.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tapewire.executor.ops.spec import Spec
from tapewire.frontends.formula import syntax
from tapewire.frontends.formula.flow import Later
from tapewire.frontends.formula.lowering.branches import branch, choose, unless
from tapewire.frontends.formula.lowering.forms import (
    Fixed,
    Form,
    MismatchError,
    form_of,
    has_grown,
    joined,
    rebuilt,
    settled,
    slots_of,
    tensors_of,
)
from tapewire.frontends.formula.lowering.host import Body
from tapewire.frontends.formula.lowering.iteration import Items, is_ragged, is_written, items_of
from tapewire.frontends.formula.lowering.state import LEAVING, RESULT, SKIPPING, State
from tapewire.frontends.formula.lowering.values import ABSENT, Partial
from tapewire.library.static import UnknownValueError
from tapewire.wire.errors import InvalidArgumentError, shown

# A Scan's counter is a tensor with a row for each turn. A longer range is counted by a While, which needs none.
_LONGEST_SCAN = 1 << 24


class _FirstTurnDiffersError(Exception):
    """The forms that a loop starts from do not last beyond its first turn."""


def run_loop(state: State, node: syntax.Loop, later: Later, items: Items | None = None) -> None:
    if node.target is not None and items is None:
        items = items_of(state, state.evaluate(node.operands[0]))
    state.open_loops += 1
    try:
        _Loop(state, node, later, items).run()
    finally:
        state.open_loops -= 1
    result = state.frame.own(RESULT)
    has_returned = result.is_set if isinstance(result, Partial) else result is not ABSENT
    state.frame.update({SKIPPING: has_returned, LEAVING: has_returned})


class _Loop:
    """One loop statement. A `while` has no items."""

    def __init__(self, state: State, node: syntax.Loop, later: Later, items: Items | None) -> None:
        self._state, self._node, self._items = state, node, items
        flow = state.flows.of_turn(node)
        self._later = Later((), 0, later, flow.reads, later.may_skip or bool(flow.jumps - {"return"}))
        self._may_leave = bool(flow.jumps - {"continue"})
        self._carried = [*filter(self._is_live, flow.writes), *[RESULT] * ("return" in flow.jumps)]
        self._dropped = dict.fromkeys(flow.writes, ABSENT)

    def _is_live(self, name: str) -> bool:
        return self._state.is_live(name, self._later)

    def run(self) -> None:
        items = self._items
        if items is not None and is_ragged(items):
            return self._unroll(items)
        try:
            return self._from(0)
        except UnknownValueError:  # an item may be a size
            if items is None or not is_written(items):
                raise
        return self._unroll(items)

    def _unroll(self, items: Items) -> None:
        for turn in range(items.fixed_count()):
            unless(self._state, LEAVING, lambda: self._turn(turn), self._is_live)  # noqa: B023

    def _from(self, first: int) -> None:
        """The turns from this one on."""
        state, items = self._state, self._items
        if (running := self._test(first)) is False:
            return
        is_counted = items is not None and isinstance(items.count, int) and items.count <= _LONGEST_SCAN
        try:
            self._scan(items, first) if items and is_counted and not self._may_leave else self._repeat(running, first)
            return
        except _FirstTurnDiffersError:
            pass

        def peeled() -> None:
            self._turn(first)
            unless(state, LEAVING, lambda: self._from(first + 1), self._is_live)

        branch(state, running, peeled, lambda: None, self._is_live)

    def _test(self, turn: Any) -> Any:
        """Whether this turn is taken."""
        if self._items is not None:
            return turn < self._items.count
        return self._state.arithmetic.truth(self._state.evaluate(self._node.operands[0]))

    def _turn(self, turn: Any, item: Any = ABSENT) -> None:
        if self._items is not None and self._node.target is not None:
            self._state.assign(self._node.target, self._items.at(turn) if item is ABSENT else item)
        self._state.run(self._node.body, self._later)

    def _scan(self, items: Items, first: int) -> None:
        columns = items.columns(first, items.count)

        def turn(rows: Sequence[Any]) -> list[Any]:
            self._state.host.runs_over(rows, columns)
            self._turn(None, items.item(iter(rows)))
            return []

        body, forms, start, ends = self._traced([], [x._spec.row() for x in columns], turn)
        self._finish(forms, self._state.host.scan(body, start, columns))
        for name, end in zip(self._carried, ends, strict=True):  # there was a turn, which set these
            if isinstance(value := self._state.frame.own(name), Partial) and not isinstance(end, Partial):
                self._state.frame.update({name: value.value})

    def _repeat(self, running: Any, first: int) -> None:
        state = self._state
        own = [state.arithmetic.tensor(running)]
        if self._items is not None:
            own.append(state.host.tensor({"value": first, "dtype": "int64"}))

        def turn(given: Sequence[Any]) -> list[Any]:
            state.host.runs_over(given[1:], own[1:])
            self._turn(given[-1])
            following = [x + 1 for x in given[1:]]
            goes_on = choose(state, state.frame.own(LEAVING), lambda: False, lambda: self._test(*following or [None]))
            return [state.arithmetic.tensor(goes_on), *following]

        body, forms, start, _ = self._traced([x._spec for x in own], [], turn)
        self._finish(forms, state.host.repeat(body, own + start)[len(own) :])

    def _traced(
        self, own: Sequence[Spec], rows: Sequence[Spec], turn: Callable[[Sequence[Any]], list[Any]]
    ) -> tuple[Body, list[Form], list[Any], list[Any]]:
        """A body of the loop's `own` carries, those of the names, and the rows; the names' forms; the tensors that
        they start from; and their values at the end of a turn."""
        state, names = self._state, self._carried
        starts = [settled(state, state.frame.own(name)) for name in names]
        forms = [form_of(state, value, loose=True) for value in starts]
        while True:
            specs = [slot.spec for slot in slots_of(forms)]
            with state.opened([*own, *specs, *rows]) as body, state.frame.layer():
                carries = iter(body.arguments[len(own) :])
                state.frame.update({name: rebuilt(state, x, carries) for name, x in zip(names, forms, strict=True)})
                state.frame.update({RESULT: ABSENT})
                body.results = turn([*body.arguments[: len(own)], *carries])
                ends = [settled(state, state.frame.own(name)) for name in names]
                wider = [self._joined(*three) for three in zip(names, forms, ends, strict=True)]
                if wider == forms:
                    body.results += tensors_of(state, forms, ends)
                    break
            forms = wider
        return body, forms, list(tensors_of(state, forms, starts)), ends

    def _joined(self, name: str, before: Form, value: Any) -> Form:
        try:
            found = joined(self._state, before, after := form_of(self._state, value, loose=True))
        except MismatchError as mismatch:
            if before == Fixed(None):
                raise _FirstTurnDiffersError from None
            raise _changed(name, *mismatch.args) from None
        if has_grown(before, found):
            raise _FirstTurnDiffersError
        if has_grown(after, found):
            raise _changed(name, "a tensor", "a scalar")
        return found

    def _finish(self, forms: Sequence[Form], results: Sequence[Any]) -> None:
        tensors = iter(results)
        carried = {name: rebuilt(self._state, form, tensors) for name, form in zip(self._carried, forms, strict=True)}
        self._state.frame.update(self._dropped | carried)


def _changed(name: str, before: str, after: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{shown(name)} is {before} before a turn of this loop, but {after} after it; a name that a loop changes must "
        "keep its shape, so start from zeros(n) and assign its parts, or use a comprehension."
    )
