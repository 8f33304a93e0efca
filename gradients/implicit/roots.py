"""Roots and minima. Where f(x, p) = 0, dx/dp = -(df/dx)^-1 df/dp. A minimum is a root of the gradient."""

import functools
from collections.abc import Callable

from tapewire.executor.ir.graph import Graph
from tapewire.executor.ops.control import solver_dtype
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.implicit.closures import (
    MaybeTerms,
    Terms,
    Tracing,
    bind_solver,
    closure_of,
    issue,
    jvp,
    linearised,
    specs_of,
    traced,
    vjp,
)
from tapewire.gradients.implicit.newton import Linearisation, find_minimum, find_root
from tapewire.gradients.transforms.custom import Flags
from tapewire.wire.errors import InvalidArgumentError


def root(dispatcher: Dispatcher, tracing: Tracing, x0: Handle, name: str = "root") -> Handle:
    """The x near x0 where f(x) = 0. Failures begin with `name`."""
    start = _start(dispatcher, x0, name)
    f, params = closure_of(dispatcher, tracing, specs_of([start]), start.shape, name)
    return _solution(f, functools.partial(find_root, f, name), [start, *params])


def minimize(dispatcher: Dispatcher, tracing: Tracing, x0: Handle, name: str = "minimize") -> Handle:
    """The x near x0 where the scalar f(x) is least."""
    start = _start(dispatcher, x0, name)
    f, params = closure_of(dispatcher, tracing, specs_of([start]), (), name)
    slope = traced(lambda *inputs: linearised(f, inputs, [0])[1:], f.input_specs)
    return _solution(slope, functools.partial(find_minimum, f, slope, name), [start, *params])


def _start(dispatcher: Dispatcher, x0: Handle, name: str) -> Term:
    if not x0.spec.size:
        raise InvalidArgumentError(f"{name}: the start has shape {list(x0.spec.shape)}, so there is nothing to find.")
    return Term(dispatcher, x0).astype(solver_dtype(x0.spec))


def _solution(f: Graph, search: Callable[..., Terms], inputs: Terms) -> Handle:
    """The rules issue this very Call for the solution. A plan runs it once, and higher derivatives follow."""

    def gradient(given: Terms, g: Term, needs: Flags) -> MaybeTerms:
        (x,), params = issue(solver, *given), given[1:]
        adjoint = -Linearisation(f, x, params).solved(g, transposed=True)
        return [g.full(g.handle.spec, 0) if needs[0] else None, *vjp(f, [x, *params], adjoint, [False, *needs[1:]])[1:]]

    def tangent(given: Terms, tangents: MaybeTerms) -> Term:
        (x,), params = issue(solver, *given), given[1:]
        _, (moved,) = jvp(f, [x, *params], [None, *tangents[1:]])
        return -Linearisation(f, x, params).solved(moved)  # type: ignore[no-any-return]

    solver = bind_solver(traced(search, specs_of(inputs)), gradient, tangent)
    found: Handle = issue(solver, *inputs)[0].handle
    return found
