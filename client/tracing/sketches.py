"""Works out the specs of the results of a formula or an ONNX model without running it, as the service will."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from cachetools import FIFOCache

from tapewire.client.dispatch.session import Session
from tapewire.client.tensor import Tensor
from tapewire.executor.ops.binding import bind
from tapewire.executor.ops.control import solver_dtype, solver_result
from tapewire.executor.ops.notation import Operand
from tapewire.executor.ops.spec import Spec, derivative_spec, spec, spec_of
from tapewire.frontends.formula.lowering.host import Body, Host
from tapewire.frontends.formula.syntax import with_remedy
from tapewire.library.static import UnknownValueError
from tapewire.wire.dtypes import Array

_SIGNATURES = 64


class Sketch(Operand):
    """A tensor's spec, and how to compute its value if a shape depends on that. `compute` takes those of `inputs`."""

    __slots__ = ("_compute", "_inputs", "_value")

    def __init__(self, spec: Spec, compute: Callable[..., Any] | None = None, inputs: Sequence["Sketch"] = ()) -> None:
        self._spec, self._compute, self._inputs = spec, compute, inputs
        self._value: Array | None = None

    def _op(self, name: str, operands: Sequence[Any], attrs: Mapping[str, Any] | None) -> Any:
        binding = bind(name, [x._spec if isinstance(x, Sketch) else x for x in operands], attrs)
        bound, inputs = binding.bound, list(operands)
        for position, _, array in binding.constants:
            inputs[position] = known(array)

        def computing(k: int) -> Callable[..., Any]:
            def compute(*arrays: Array) -> Any:
                results = bound.kernel(*(np.asarray(x, s.dtype) for x, s in zip(arrays, bound.inputs, strict=True)))
                return results[k] if bound.op.multiple else results

            return compute

        results = [Sketch(x, computing(k), inputs) for k, x in enumerate(bound.outputs)]
        return tuple(results) if bound.op.multiple else results[0]

    def _known_value(self) -> Array | None:
        pending = [self]
        while pending:
            x = pending[-1]
            if waiting := [y for y in x._inputs if y._compute is not None]:
                pending += waiting
                continue
            pending.pop()
            if x._compute is not None and all(y._value is not None for y in x._inputs) and not x._spec.shards:
                with np.errstate(all="ignore"):
                    x._value = x._compute(*(y._value for y in x._inputs))
            x._compute, x._inputs = None, ()
        return self._value


def known(array: Array) -> Sketch:
    return Sketch(spec_of(array), lambda: array)


class SketchHost(Host):
    """A host that issues nothing. What comes out of a branch, a loop or a solver has no known value."""

    def tensor(self, literal: Any) -> Any:
        return known(np.zeros(()))._op("Identity", (literal,), None)

    def constant(self, array: Array) -> Any:
        return known(array)

    def require(self, ok: Operand, why: str) -> None:
        pass

    def open(self, arguments: Sequence[Spec]) -> Body:
        return Body([Sketch(x) for x in arguments])

    def inside(self, body: Body) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def runs_over(self, arguments: Sequence[Operand], sources: Sequence[Operand]) -> None:
        pass

    def follows_data(self, x: Operand) -> bool:
        """The service decides, as only it knows what is differentiated."""
        return True

    def branch(self, condition: Operand, then: Body, otherwise: Body) -> list[Any]:
        return [Sketch(x._spec) for x in then.results]

    def scan(self, body: Body, carries: Sequence[Operand], rows: Sequence[Operand]) -> list[Any]:
        stacks = [Sketch(x._spec.stacked(len(rows[0]))) for x in body.results[len(carries) :]]
        return self.repeat(body, carries) + stacks

    def repeat(self, body: Body, carries: Sequence[Operand]) -> list[Any]:
        return [Sketch(x._spec) for x in carries]

    def each(self, body: Body, rows: Sequence[Any], at_once: bool) -> list[Any]:
        return [Sketch(x._spec.stacked(len(rows[0]))) for x in body.results]

    def derivative(self, body: Body, x: Operand, order: int) -> Any:
        return Sketch(derivative_spec(body.results[0]._spec, *[x._spec] * order))

    def solve(
        self, name: str, trace: Callable[[Sequence[Spec]], Body], given: Sequence[Operand], options: Mapping[str, Any]
    ) -> Any:
        first = given[0]._spec
        dtype = solver_dtype(*(x._spec for x in (given if name == "integrate" else given[:1])))
        start, time = spec(dtype, first.shape), spec(dtype, ())
        results = [x._spec for x in trace([time, start] if name == "ode" else [start]).results]
        shape = solver_result(name, results, {"integrate": None, "minimize": ()}.get(name, first.shape))
        return Sketch(
            start.with_shape({"integrate": shape, "ode": (given[-1].size, *first.shape)}.get(name, first.shape))
        )


class Argument(NamedTuple):
    """A tensor, and its value if Python gave that."""

    tensor: Tensor
    array: Array | None

    def value(self) -> Array | None:
        return self.tensor._known_value() if self.array is None else self.array


class _Sketched(NamedTuple):
    """The specs of a function's results, and the values that they were found with."""

    specs: list[Spec]
    values: dict[str, Array | None]

    def holds_for(self, arguments: Mapping[str, Argument]) -> bool:
        return all(np.array_equal(value, arguments[name].value()) for name, value in self.values.items())  # type: ignore[arg-type]


class ResultSpecs:
    """Those of a function that is not traced here. `sketch` runs it on sketches, once for each signature."""

    def __init__(self, session: Session, sketch: Callable[[dict[str, Sketch]], Sequence[Operand]]) -> None:
        self._session, self._sketch = session, sketch
        self._sketches: FIFOCache[tuple[Spec, ...], _Sketched] = FIFOCache(_SIGNATURES)

    def of(self, arguments: Mapping[str, Argument]) -> list[Spec]:
        signature = tuple(x.tensor._spec for x in arguments.values())
        if (found := self._sketches.get(signature)) is not None and found.holds_for(arguments):
            return found.specs
        values: dict[str, Array | None] = {}

        def value(name: str) -> Array | None:
            return values.setdefault(name, arguments[name].value())

        sketches = {name: Sketch(x.tensor._spec, functools.partial(value, name)) for name, x in arguments.items()}
        try:
            specs = [x._spec for x in self._sketch(sketches)]
        except UnknownValueError as error:
            raise with_remedy(error, "in Python, give such an input as a number or a NumPy array") from None
        with self._session.lock:
            self._sketches[signature] = _Sketched(specs, values)
        return specs
