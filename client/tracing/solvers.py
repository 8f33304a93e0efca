"""Solvers that run on the service. Their functions are traced, and may close over tensors, which get derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

from tapewire.client.dispatch.current import session_of
from tapewire.client.tensor import Tensor
from tapewire.client.tracing.builder import FunctionBuilder, RemoteFunction, issue_call, lifted_by
from tapewire.executor.ops.control import solver_dtype, solver_result
from tapewire.executor.ops.notation import first_tensor, packed
from tapewire.executor.ops.spec import Spec, spec


def ode(f: Callable[..., Any], y0: Any, t: Any, rtol: float = 1e-8, atol: float = 1e-10, stiff: bool = False) -> Tensor:
    """Solves `y' = f(t, y)` with `y(t[0]) = y0`, by adaptive steps: a row for each t, which never decreases."""
    y0, t = _tensors(y0, t)
    state = y0._spec.with_dtype(solver_dtype(y0._spec))
    rows = state.stacked(t.shape[0] if t.ndim else 0)
    return _solve(
        "Ode", f, [y0, t], [state.with_shape(()), state], state.shape, rows, rtol=rtol, atol=atol, stiff=stiff
    )


def root(f: Callable[..., Any], x0: Any) -> Tensor:
    """The x near `x0` where `f(x) = 0`."""
    (x0,) = _tensors(x0)
    x = x0._spec.with_dtype(solver_dtype(x0._spec))
    return _solve("Root", f, [x0], [x], x.shape, x)


def minimize(f: Callable[..., Any], x0: Any) -> Tensor:
    """The x near `x0` where the scalar `f(x)` is least."""
    (x0,) = _tensors(x0)
    x = x0._spec.with_dtype(solver_dtype(x0._spec))
    return _solve("Minimize", f, [x0], [x], (), x)


def integrate(f: Callable[..., Any], a: Any, b: Any) -> Tensor:
    """The integral of `f` from `a` to `b`, by adaptive quadrature. A limit may be infinite."""
    limits = _tensors(a, b)
    return _solve("Integrate", f, limits, [spec(solver_dtype(*(x._spec for x in limits)), ())], None, None)


def _tensors(*values: Any) -> list[Tensor]:
    session = session_of([first_tensor(values)])
    return [session.as_tensor(packed(value)) for value in values]


def _solve(
    name: str,
    f: Callable[..., Any],
    inputs: Sequence[Tensor],
    arguments: Sequence[Spec],
    shape: tuple[int, ...] | None,
    result: Spec | None,
    **attrs: Any,
) -> Tensor:
    """f takes `arguments` and gives `shape`. Without a `result`, the solver's is like f's."""
    session = session_of(inputs)
    with FunctionBuilder(session) as body:
        given = [body.param(x) for x in arguments]
        traced = body.run(lambda: session.as_tensor(packed(f(*given))))
        found = solver_result(name.lower(), traced.specs, shape)
        lifted = lifted_by(traced)
        attrs["function"] = RemoteFunction(traced, lifted)
    result = result or spec(arguments[0].dtype, found)
    return issue_call(session, name, [*inputs, *lifted.values()], [result], attrs)[0]
