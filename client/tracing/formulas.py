"""Formulas as Python functions. They are parsed here, so their shapes are known without asking the service.

A plain formula is traced like any Python function. One with control flow, or whose shapes follow from its arguments'
values, is defined on the service as text, and only sketched here.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tapewire.client.dispatch.session import Session
from tapewire.client.tensor import Tensor, WeakTensor, kind_of
from tapewire.client.tracing.builder import RemoteFunction, issue_call
from tapewire.client.tracing.function import Function
from tapewire.client.tracing.sketches import Argument, ResultSpecs, SketchHost
from tapewire.client.values import as_array
from tapewire.executor.ops.notation import op, packed
from tapewire.frontends.formula.formula import Formula
from tapewire.frontends.formula.lowering.host import Host
from tapewire.library.static import UnknownValueError
from tapewire.wire.dtypes import FLOAT64, Array, DType, real_dtype, with_precision
from tapewire.wire.errors import InvalidArgumentError


class _PlainHost(Host):
    """Issues a plain formula's ops in a context."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def tensor(self, literal: Any) -> Any:
        return self._session.issue("Identity", (literal,), None)

    def constant(self, array: Array) -> Any:
        return self._session.upload(array)

    def require(self, ok: Any, why: str) -> None:
        raise UnknownValueError("only the service can check a value as it runs.")


class RemoteFormula(RemoteFunction):
    """A formula that is defined on the service for as long as Python holds this. It captures nothing."""

    def __init__(self, session: Session, expr: str, params: Sequence[str]) -> None:
        self._batch, self.name = session.batch, next(session.batch.function_names)
        self.captured, self.guards, self.depends, self.writes, self.draws = {}, {}, [], False, False
        with session.lock:
            session.batch.define(name=self.name, params=list(params), expr=expr)


class FormulaFunction(Function):
    """Made by `Context.formula`."""

    def __init__(self, session: Session, expr: str, params: Sequence[str], bound: Mapping[str, Any]) -> None:
        self._formula = formula = checked_formula(expr, [*params, *bound])
        self._params = params
        self._bound = {name: _bound(session, value) for name, value in bound.items()}
        self._remote: RemoteFormula | None = None
        self._specs = ResultSpecs(session, lambda sketches: formula.evaluate(SketchHost(), sketches))
        fixed = {name: x.tensor if isinstance(x, Argument) else x for name, x in self._bound.items()}

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            return _one_or_all(formula.evaluate(_PlainHost(session), {**fixed, **_named(params, args, kwargs)}))

        super().__init__(session, evaluate)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._formula.is_plain:
            with contextlib.suppress(UnknownValueError):
                return super().__call__(*args, **kwargs)
        session, given = self._session, _named(self._params, args, kwargs) | self._bound
        arguments = _arguments(session, {name: given[name] for name in dict.fromkeys([*self._params, *self._bound])})
        specs = self._specs.of(arguments)
        self._remote = self._remote or RemoteFormula(session, self._formula.program.text, list(arguments))
        results = issue_call(session, "Call", [x.tensor for x in arguments.values()], specs, {"function": self._remote})
        # The service may know a condition that is not known here, and so give the scalar of one side as it is.
        return _one_or_all(
            [op("BroadcastTo", x, shape=x.shape) if x.ndim and not x._spec.shards else x for x in results]
        )


def checked_formula(expr: str, given: Sequence[str]) -> Formula:
    """One that calls only what exists, and needs no names but those `given`."""
    formula = Formula(expr, given)
    formula.called()
    for node in formula.free_names():
        if not formula.may_be_missing(node):
            raise formula.undefined(node)
    return formula


def _one_or_all(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _named(params: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    given = {**dict(zip(params, args, strict=False)), **kwargs}
    if len(args) + len(kwargs) != len(params) or given.keys() != set(params):
        raise InvalidArgumentError(f"the formula takes {', '.join(params) or 'nothing'}, each once.")
    return given


def _bound(session: Session, value: Any) -> Any:
    """A list of numbers takes its neighbours' dtype, as it does when it is an argument."""
    if isinstance(value := packed(value), Tensor | int | float | complex):
        return value
    array = as_array(value, None)
    return Argument(session.upload(array, kind=kind_of(value)), array)


def _arguments(session: Session, given: Mapping[str, Any]) -> dict[str, Argument]:
    """Python's numbers and lists take the dtype of the float tensors beside them."""
    found = {name: x if isinstance(x, Argument) else _bound(session, x) for name, x in given.items()}
    found = {name: Argument(x, None) if isinstance(x, Tensor) else x for name, x in found.items()}
    tensors = [x.tensor for x in found.values() if isinstance(x, Argument)]
    floats = [real_dtype(x.dtype) for x in tensors if x._spec.is_float and not isinstance(x, WeakTensor)]
    dtype = np.result_type(*floats) if floats else FLOAT64
    return {name: _narrowed(session, x, dtype) for name, x in found.items()}


def _narrowed(session: Session, x: Any, dtype: DType) -> Argument:
    if not isinstance(x, Argument):
        array = as_array(x, None)
        is_exact = isinstance(x, float | complex) or abs(x) <= 2 ** np.finfo(dtype).nmant
        x = Argument(
            session.upload(array, kind=kind_of(array.item()) if is_exact and array.dtype.kind in "fc" else Tensor),
            array,
        )
    if not isinstance(x.tensor, WeakTensor) or not x.tensor.NARROWEST.itemsize <= dtype.itemsize < 8:
        return x  # type: ignore[no-any-return]
    dtype = with_precision(x.tensor.dtype, dtype)
    return Argument(x.tensor.astype(dtype), None if x.array is None else x.array.astype(dtype))
