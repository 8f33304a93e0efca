"""`if` in all its spellings. Both sides are traced, and the one that is taken runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tapewire.frontends.formula.lowering.forms import (
    Form,
    MismatchError,
    describe_form,
    form_of,
    has_grown,
    joined,
    rebuilt,
    settled,
    tensors_of,
)
from tapewire.frontends.formula.lowering.host import Body
from tapewire.frontends.formula.lowering.state import NO_JUMP, RESULT, State
from tapewire.frontends.formula.lowering.values import ABSENT, UNUSED, Partial
from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError, TapewireError, shown

Action = Callable[[], None]
_VALUE = "(value)"


class _Side(NamedTuple):
    body: Body
    assigned: dict[str, Any]
    # The settled value and the form of each name that is handed over.
    values: dict[str, Any]
    forms: dict[str, Form]


def branch(state: State, truth: Any, then: Action, otherwise: Action, is_live: Callable[[str], bool]) -> None:
    """Runs one of two actions. Of the names that they assign, those that are live get the values of the one taken.

    Sides that cannot be one op, as their shapes differ or one is refused, need the condition's value ahead.
    """
    if isinstance(truth, bool):
        return then() if truth else otherwise()
    try:
        sides = [_traced(state, action) for action in (then, otherwise)]
        names = dict.fromkeys(name for side in sides for name in side.assigned)
        forms = {name: _agreed(state, name, sides) for name in names if is_live(name)}
        grown = [(name, side) for name, form in forms.items() for side in sides if has_grown(side.forms[name], form)]
        for name, side in grown:
            _require_spreadable(state, name, side, forms[name])
    except ResourceExhaustedError:
        raise
    except TapewireError:
        if (known := truth._known_value()) is None:
            raise
        return then() if known else otherwise()
    if grown and (known := truth._known_value()) is not None:
        return then() if known else otherwise()
    for side in sides:
        with state.inside(side.body):
            side.body.results = list(tensors_of(state, list(forms.values()), [side.values[name] for name in forms]))
    results = iter(state.host.branch(truth, sides[0].body, sides[1].body))
    return state.frame.update({name: rebuilt(state, forms.get(name, ABSENT), results) for name in names})


def choose(state: State, truth: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """The same for two values."""

    def setting(value: Callable[[], Any]) -> Action:
        return lambda: state.frame.update({_VALUE: value()})

    with state.frame.layer() as assigned:
        branch(state, truth, setting(then), setting(otherwise), lambda _: True)
    return assigned[_VALUE]


def unless(state: State, flag: str, action: Action, is_live: Callable[[str], bool]) -> None:
    """Runs the action unless a jump has set this flag."""

    def afresh() -> None:
        state.frame.update(NO_JUMP)
        action()

    branch(state, state.frame.own(flag), lambda: None, afresh, is_live)


def _traced(state: State, action: Action) -> _Side:
    with state.opened() as body, state.frame.layer() as assigned:
        action()
    return _Side(body, assigned, {}, {})


def _agreed(state: State, name: str, sides: list[_Side]) -> Form:
    for side in sides:
        value, result = (side.assigned.get(key, state.frame.own(key)) for key in (name, RESULT))
        has_returned = result is not ABSENT and not isinstance(result, Partial)
        with state.inside(side.body):
            side.values[name] = UNUSED if value is ABSENT and has_returned else settled(state, value)
        side.forms[name] = form_of(state, side.values[name])
    try:
        return joined(state, *(side.forms[name] for side in sides))
    except MismatchError as mismatch:
        raise _disagreement(name, mismatch.args[0], mismatch.args[1], "they must have one shape") from None


def _require_spreadable(state: State, name: str, side: _Side, form: Form) -> None:
    """A scalar is repeated to the other side's shape only if it is 0, or is what a loop started from."""
    value = side.values[name]
    if not (isinstance(value, int | float | complex) and value == 0) and not (
        state.open_loops and name not in side.assigned
    ):
        remedy = "give both one shape, as with full(shape, value), or use where(condition, a, b)"
        raise _disagreement(name, "a scalar", describe_form(form), remedy)


def _disagreement(name: str, first: str, second: str, remedy: str) -> TapewireError:
    what = {_VALUE: "the value", RESULT: "what is returned"}.get(name) or shown(name)
    return InvalidArgumentError(f"{what} is {first} in one branch, but {second} in the other; {remedy}.")
