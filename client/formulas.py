"""Formulas as Python functions. They are parsed here, so their shapes are known without asking the service."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from tapewire.client.session import Session
from tapewire.executor.ops.formula import Formula
from tapewire.executor.ops.notation import Operand
from tapewire.wire.errors import InvalidArgumentError, NotFoundError, shown, suggestion


class _Host:
    """Every name is given beforehand, so there is nothing more to find or call."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def find(self, name: str) -> NoReturn:
        raise NotFoundError(f"the name {shown(name)} is not defined.")

    def tensor(self, literal: Any) -> Operand:
        return self._session.issue("Identity", (literal,), None)  # type: ignore[no-any-return]

    def call(self, name: str, arguments: Sequence[Any]) -> NoReturn:
        raise InvalidArgumentError(f"there is no function {shown(name)}.")


def as_python(session: Session, expr: str, params: Sequence[str], bound: Mapping[str, Any]) -> Callable[..., Any]:
    formula = Formula(expr)
    formula.called(())
    for name, place in formula.free_names([*params, *bound]):
        known = [*params, *bound, *formula.own_names()]
        raise NotFoundError(f"{place}: the name {shown(name)} is not defined{suggestion(name, known)}")

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(params, args, strict=False)) | kwargs
        if len(args) + len(kwargs) != len(params) or given.keys() != set(params):
            raise InvalidArgumentError(f"the formula takes {', '.join(params) or 'nothing'}, each once.")
        results = formula.evaluate(_Host(session), {**bound, **given})
        return results[0] if len(results) == 1 else tuple(results)

    return evaluate
