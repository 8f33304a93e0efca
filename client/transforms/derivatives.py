"""Derivatives of Python functions. Each call has its own tape, which watches copies of the chosen arguments.

The copies keep an inner derivative apart from an outer one, and an argument from another use of the same tensor.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from tapewire.client.dispatch.current import session_of
from tapewire.client.dispatch.session import Session
from tapewire.client.tape import Tape
from tapewire.client.tensor import Tensor
from tapewire.client.transforms.arguments import Argnums, as_tensors, positions_of, require_callable
from tapewire.client.trees import leaves_of, paired, rebuild
from tapewire.executor.ops.notation import conjugated, op, real_part
from tapewire.wire.errors import InvalidArgumentError

Transformed: TypeAlias = Callable[..., Any]


class _Recording:
    """One call of a function under a tape. `sources` and `targets` are the leaves of its chosen arguments and value."""

    def __init__(
        self,
        what: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        argnums: Argnums,
        has_aux: bool,
        persistent: bool = False,
    ) -> None:
        self.session = session = session_of(leaves_of((tuple(args), kwargs))[0])
        positions, given = positions_of(what, "argnums", argnums, len(args)), list(args)
        for i in positions:
            leaves, structure = leaves_of(args[i])
            given[i] = rebuild(structure, iter(_float_copies(session, f"{what}: argument {i}", leaves)))
        chosen = tuple(given[i] for i in positions)
        self.sources, self.source_structure = leaves_of(chosen if isinstance(argnums, Sequence) else chosen[0])
        with Tape(session, self.sources, persistent) as self.tape:
            value = function(*given, **kwargs)
        self.aux: tuple[Any, ...] = ()
        if has_aux:
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise InvalidArgumentError(
                    f"{what}: with has_aux=True the function must return a pair of its value and anything else, but it "
                    f"returned {_described(value)}."
                )
            value, self.aux = value[0], (value[1],)
        leaves, self.target_structure = leaves_of(value)
        self.targets = as_tensors(session, f"{what}: the function's value", leaves)

    @property
    def value(self) -> Any:
        return rebuild(self.target_structure, iter(self.targets))

    def by_source(self, leaves: Sequence[Tensor]) -> Any:
        return rebuild(self.source_structure, iter(leaves))

    def with_aux(self, result: Any) -> Any:
        return (result, *self.aux) if self.aux else result


def _float_copies(session: Session, place: str, leaves: Sequence[Any]) -> list[Tensor]:
    tensors = as_tensors(session, place, leaves)
    for x in tensors:
        if not x._spec.is_float:
            raise InvalidArgumentError(f"{place} holds {x._spec}, and only floats have derivatives; cast it first.")
    return [op("Identity", x) for x in tensors]


def _described(value: Any) -> str:
    if isinstance(value, tuple | list | dict):
        return f"a {type(value).__name__} of {len(value)}"
    return str(value._spec) if isinstance(value, Tensor) else repr(value)[:40]


def _differentiated(what: str, function: Transformed, argnums: Argnums, has_aux: bool, with_value: bool) -> Transformed:
    @functools.wraps(require_callable(what, function), updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        run = _Recording(what, function, args, kwargs, argnums, has_aux)
        if run.target_structure is not None or run.value.shape or run.value.dtype.kind != "f":
            raise InvalidArgumentError(
                f"{what} needs a function that returns one float scalar, but it returned {_described(run.value)}. "
                "Sum it or take its real part, or use tw.jacrev; for further results, use has_aux=True."
            )
        gradients = run.by_source(run.tape.gradient(run.value, run.sources, unconnected="zero"))
        return (run.with_aux(run.value), gradients) if with_value else run.with_aux(gradients)

    return call


def grad(fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Transformed:
    """A function that gives the gradient of the scalar `fun`, shaped as the argument or arguments in `argnums`.

    With `has_aux`, `fun` returns a pair of its value and anything else, and the result is `(gradient, aux)`.
    """
    return _differentiated("grad", fun, argnums, has_aux, with_value=False)


def value_and_grad(fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Transformed:
    """Like `grad`, for a function that gives `(value, gradient)`; or with `has_aux`, `((value, aux), gradient)`."""
    return _differentiated("value_and_grad", fun, argnums, has_aux, with_value=True)


def jvp(fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> Any:
    """Forward mode: `fun(*primals)`, and how that moves as the primals move along `tangents`; then any `aux`."""
    if not all(isinstance(x, tuple | list) for x in (primals, tangents)) or len(primals) != len(tangents):
        raise InvalidArgumentError(
            "jvp: primals and tangents must be tuples with an entry for each argument, as in jvp(f, (x,), (v,)), but "
            f"they are {_described(primals)} and {_described(tangents)}."
        )
    run = _Recording("jvp", require_callable("jvp", fun), primals, {}, range(len(primals)), has_aux)
    directions = paired(run.source_structure, tuple(tangents), "jvp: tangents", or_in_order=False)
    moved = run.tape.jvp(run.targets, run.sources, tuple(directions), unconnected="zero")
    return run.value, rebuild(run.target_structure, iter(moved)), *run.aux


def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> Any:
    """Reverse mode: `fun(*primals)`, and its pullback; then any `aux`.

    The pullback takes a cotangent shaped as the value, and gives a tuple with one for each primal.
    """
    run = _Recording("vjp", require_callable("vjp", fun), primals, {}, range(len(primals)), has_aux, persistent=True)
    session, home = run.session, run.session.state.get()

    def pullback(cotangent: Any) -> Any:
        seeds = tuple(paired(run.target_structure, cotangent, "vjp: the cotangent", or_in_order=False))
        if session.state.get().builder is home.builder:
            return run.by_source(run.tape.gradient(run.targets, run.sources, seeds, unconnected="zero"))
        # A tape cannot enter a trace, but its Jacobians can. Running `fun` again might give other values.
        with session.within(home):
            rows = [run.tape.jacobian(y, run.sources, unconnected="zero") for y in run.targets]
            # They stand for the pullback only if that is linear, and forward mode is refused where it is not.
            probes = run.tape.jvp(run.targets, run.sources, tuple(run.sources), unconnected="zero")
        weights = run.tape._like(seeds, run.targets, leaves_of(run.targets)[1], "vjp: the cotangent")
        linear = functools.partial(_times_jacobians, rows, probes)
        return run.by_source(vjp(linear, *run.sources)[1](weights))

    return run.value, pullback, *run.aux


def _times_jacobians(rows: Sequence[Sequence[Tensor]], likes: Sequence[Tensor], *vectors: Tensor) -> list[Any]:
    """A linear function, whose pullback leaves out the rows that have no weight, even if they are not finite."""

    def times(jacobian: Tensor, v: Tensor, y: Tensor) -> Any:
        return jacobian @ v if y._spec.is_complex else real_part(conjugated(jacobian) @ v)

    def total(row: Sequence[Tensor], y: Tensor) -> Any:
        terms = (times(j.reshape(y.size, v.size), v.reshape(v.size, 1), y) for j, v in zip(row, vectors, strict=True))
        return sum((term.reshape(y.shape).astype(y.dtype) for term in terms), op("ZerosLike", y))

    return list(map(total, rows, likes))


def _jacobian(
    what: str, function: Transformed, argnums: Argnums, has_aux: bool, mode: Literal["auto", "forward", "reverse"]
) -> Transformed:
    def blocks(run: _Recording, target: Tensor) -> Any:
        if not target._spec.is_float:
            raise InvalidArgumentError(
                f"{what}: the function's value holds {target._spec}, and only floats have derivatives; return it as "
                "aux, with has_aux=True."
            )
        if mode == "forward" or target.shape or target._spec.is_complex:
            return run.by_source(run.tape.jacobian(target, run.sources, unconnected="zero", mode=mode))
        return run.by_source(run.tape.gradient(target, run.sources, unconnected="zero"))

    @functools.wraps(require_callable(what, function), updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        run = _Recording(what, function, args, kwargs, argnums, has_aux, persistent=True)
        return run.with_aux(rebuild(run.target_structure, iter([blocks(run, y) for y in run.targets])))

    return call


def jacfwd(fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Transformed:
    """A function that gives the Jacobian of `fun` by forward mode, which suits few inputs and many outputs.

    It is nested as the value and then as the arguments. A block has an output's shape followed by an input's.
    """
    return _jacobian("jacfwd", fun, argnums, has_aux, "forward")


def jacrev(fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Transformed:
    """Like `jacfwd`, by reverse mode, which suits many inputs and few outputs."""
    return _jacobian("jacrev", fun, argnums, has_aux, "reverse")


def hessian(fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Transformed:
    """A function that gives the second derivatives of `fun`: the Jacobian of its Jacobian."""
    return _jacobian("hessian", _jacobian("hessian", fun, argnums, has_aux, "auto"), argnums, has_aux, "auto")
