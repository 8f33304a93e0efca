"""The functions that belong to the language, and not to the library: for loops, the transforms and the solvers."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tapewire.executor.ops.notation import Operand, op
from tapewire.executor.ops.spec import Spec
from tapewire.frontends.formula.lowering.arithmetic import narrowed
from tapewire.frontends.formula.lowering.forms import form_of, rebuilt, settled, tensors_of
from tapewire.frontends.formula.lowering.host import Body
from tapewire.frontends.formula.lowering.iteration import Counting, counting, items_of, zipped
from tapewire.frontends.formula.lowering.state import State
from tapewire.frontends.formula.lowering.values import FunctionValue, Lazy, describe
from tapewire.library.static import static, whole
from tapewire.wire.errors import InvalidArgumentError

# Each takes the evaluation's state, and then what a formula passes.
BUILTINS: dict[str, Callable[..., Any]] = {}
# Those whose first argument is a function.
HIGHER_ORDER = ("grad", "jacobian", "hessian", "vmap", "ode", "root", "minimize", "integrate")


def _builtin(function: Callable[..., Any]) -> Callable[..., Any]:
    BUILTINS[function.__name__.lstrip("_")] = function
    return function


@functools.cache
def as_called(name: str) -> Callable[..., Any]:
    """For its signature as a formula sees it."""
    return functools.partial(BUILTINS[name], None)


@_builtin
def _len(state: State, x: Any) -> Any:
    """The size of the first axis."""
    if not isinstance(x, list | tuple | Lazy) and not (isinstance(x, Operand) and x.ndim):
        raise InvalidArgumentError(f"{describe(x)} has no length; x.size counts the elements of any tensor.")
    return items_of(state, x).count


@_builtin
def _range(state: State, start: Any, stop: Any = None, step: Any = 1) -> Any:
    """The whole numbers from start up to, but without, stop. With one argument, from 0."""
    return counting(state, 0, start, step) if stop is None else counting(state, start, stop, step)


@_builtin
def _zip(state: State, first: Any, *others: Any) -> Any:
    """For a loop: tuples of the rows of several tensors, until the shortest ends."""
    return zipped(state, [items_of(state, x) for x in (first, *others)])


@_builtin
def _enumerate(state: State, x: Any, start: Any = 0) -> Any:
    """For a loop: each row with its number."""
    items = items_of(state, x)
    if not isinstance(start := whole(start, "enumerate: start"), int):
        raise InvalidArgumentError("enumerate: start must be one whole number.")
    return zipped(state, [Counting(state, items.count, start, 1), items])


@_builtin
def _reversed(state: State, x: Any) -> Any:
    """For a loop: the rows from the last to the first."""
    return items_of(state, x).reversed()


@_builtin
def _grad(state: State, f: Any) -> Any:
    """The function that gives the gradient of the scalar f by its first argument."""
    return _transformed("grad", f, functools.partial(_derivative, state, "grad"))


@_builtin
def _jacobian(state: State, f: Any) -> Any:
    """The function that gives the Jacobian of f by its first argument: f's shape, then that argument's."""
    return _transformed("jacobian", f, functools.partial(_derivative, state, "jacobian"))


@_builtin
def _hessian(state: State, f: Any) -> Any:
    """The function that gives the Hessian of the scalar f by its first argument."""
    return _transformed("hessian", f, functools.partial(_derivative, state, "hessian"))


@_builtin
def _vmap(state: State, f: Any, in_axes: Any = 0) -> Any:
    """The function that calls f on every row of its arguments at once. None in `in_axes` shares an argument."""
    return _transformed("vmap", f, functools.partial(_mapped, state, in_axes))


@_builtin
def _ode(state: State, f: Any, y0: Any, t: Any, rtol: Any = 1e-8, atol: Any = 1e-10, stiff: Any = False) -> Any:
    """Solves y' = f(t, y) with y(t[0]) = y0, by adaptive steps, and gives a row for each t."""
    options = {"rtol": _number(rtol, "rtol"), "atol": _number(atol, "atol"), "stiff": bool(_number(stiff, "stiff"))}
    return _solved(state, "ode", f, [y0, t], options)


@_builtin
def _root(state: State, f: Any, x0: Any) -> Any:
    """The x near x0 where f(x) = 0."""
    return _solved(state, "root", f, [x0], {})


@_builtin
def _minimize(state: State, f: Any, x0: Any) -> Any:
    """The x near x0 where the scalar f(x) is least."""
    return _solved(state, "minimize", f, [x0], {})


@_builtin
def _integrate(state: State, f: Any, a: Any, b: Any) -> Any:
    """The integral of f from a to b, by adaptive quadrature. A limit may be infinite."""
    return _solved(state, "integrate", f, [a, b], {})


def _function(name: str, f: Any) -> FunctionValue:
    if not isinstance(f, FunctionValue):
        raise InvalidArgumentError(f"{name} takes a function first, but {describe(f)} came; write `lambda x: ...`.")
    return f


def _transformed(name: str, f: Any, call: Callable[..., Any]) -> FunctionValue:
    function = _function(name, f)

    def checked(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if not arguments:
            raise InvalidArgumentError(f"{name}(f) takes its first argument by position.")
        return call(function, arguments, keywords)

    return FunctionValue(f"{name} of {function.name[:64]}", checked)


def _floats(state: State, value: Any) -> Any:
    x = state.arithmetic.untyped_tensor(value)
    return x if x._spec.is_float and not state.arithmetic.is_weak(x) else narrowed(x, state.arithmetic.float)


def _derivative(
    state: State, name: str, f: FunctionValue, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    x = _floats(state, arguments[0])
    with state.opened([x._spec]) as body:
        body.results = [_floats(state, f.call([*body.arguments, *arguments[1:]], keywords))]
    if name != "jacobian" and body.results[0].ndim:
        raise InvalidArgumentError(
            f"{name} needs a function with a scalar value, but this one gives {describe(body.results[0])}; "
            "sum it, or use jacobian(f) or vmap(grad(f))."
        )
    return state.host.derivative(body, x, 2 if name == "hessian" else 1)


def _mapped(state: State, in_axes: Any, f: FunctionValue, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    axes = in_axes if isinstance(in_axes, list | tuple) else [in_axes] * len(arguments)
    if len(axes) != len(arguments) or all(axis is None for axis in axes):
        raise InvalidArgumentError(f"vmap: in_axes needs an axis or None for each of {len(arguments)} argument(s).")
    cut = {i: _axis_first(state, arguments[i], axis) for i, axis in enumerate(axes) if axis is not None}
    if len({x.shape[0] for x in cut.values()}) > 1:
        lengths = [x.shape[0] for x in cut.values()]
        raise InvalidArgumentError(f"vmap: its arguments must have one length, but they have {lengths}.")
    with state.opened([x._spec.row() for x in cut.values()]) as body:
        rows = dict(zip(cut, body.arguments, strict=True))
        value = settled(state, f.call([rows.get(i, x) for i, x in enumerate(arguments)], keywords))
        form = form_of(state, value, loose=True)
        body.results = list(tensors_of(state, [form], [value]))
    return rebuilt(state, form, iter(state.host.each(body, list(cut.values()), at_once=True)))


def _axis_first(state: State, value: Any, axis: Any) -> Any:
    x, axis = state.arithmetic.tensor(value), whole(axis, "vmap: in_axes")
    if axis not in range(-x.ndim, x.ndim):
        raise InvalidArgumentError(f"vmap: {describe(x)} has no axis {axis}; share it with in_axes=(0, None).")
    axis %= x.ndim
    return op("Transpose", x, perm=[axis, *(i for i in range(x.ndim) if i != axis)]) if axis else x


def _number(value: Any, name: str) -> float:
    if (found := static(value, f"ode: {name}")).ndim or found.dtype.kind == "c":
        raise InvalidArgumentError(f"ode: {name} must be one number, and real.")
    return float(found)


def _solved(state: State, name: str, f: Any, given: Sequence[Any], options: Mapping[str, Any]) -> Any:
    function = _function(name, f)

    def trace(specs: Sequence[Spec]) -> Body:
        with state.opened(specs) as body:
            body.results = [state.arithmetic.tensor(function.call(body.arguments, {}))]
        return body

    return state.host.solve(name, trace, [_floats(state, x) for x in given], options)
