"""Branches and loops that run on the service. Their functions are traced, and may close over tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapewire.client.dispatch.current import session_of
from tapewire.client.dispatch.session import Session
from tapewire.client.replicas import replicate
from tapewire.client.tensor import Tensor, kind_of
from tapewire.client.tracing.builder import FunctionBuilder, RemoteFunction, TraceResult, issue_call, lifted_by
from tapewire.client.tracing.function import CallArguments
from tapewire.client.trees import Structure, TreeDef, conformed, leaves_of, rebuild
from tapewire.executor.ops.spec import Spec, parallel
from tapewire.wire.dtypes import real_dtype
from tapewire.wire.errors import InvalidArgumentError


def _number_as(session: Session, value: Any, like: Spec) -> Tensor:
    tensor = session.as_tensor(value, like.dtype)
    return replicate(tensor) if like.shards else tensor


def _trace(
    session: Session,
    function: Callable[..., Any],
    structure: Structure,
    carries: Sequence[Spec],
    rows: Sequence[tuple[Spec, type[Tensor]]] = (),
) -> TraceResult:
    body = FunctionBuilder(session)
    arguments = rebuild(structure, iter([*map(body.param, carries), *(body.param(*row) for row in rows)]))
    return body.run(lambda: function(*arguments))


def _require_condition(what: str, specs: Sequence[Spec]) -> None:
    if len(specs) != 1 or specs[0].size != 1 or specs[0].dtype.kind != "b":
        raise InvalidArgumentError(f"{what} must be one bool scalar, but it is {list(specs)}.")


def _following(condition: Spec, specs: Sequence[Spec]) -> list[Spec]:
    """What comes of a parallel condition is parallel."""
    return [parallel([x] * len(condition.shards)) if condition.shards and not x.shards else x for x in specs]


def _trace_with_carries(
    what: str, session: Session, initial: list[Any], trace: Callable[[list[Spec]], TraceResult], whole: bool
) -> tuple[list[Tensor], TraceResult]:
    """A carry that starts as a Python number takes the dtype that the body returns for it, and its replicas."""
    floats = [real_dtype(x.dtype) for x in initial if isinstance(x, Tensor) and x._spec.is_float]
    guesses = {int: "int64", float: np.result_type(*floats) if floats else None}
    carries = [session.as_tensor(x, guesses.get(type(x))) for x in initial]
    for _ in range(len(carries) + 1):
        traced = trace([x._spec for x in carries])
        returned = traced.specs if whole else traced.specs[: len(carries)]
        if returned == [x._spec for x in carries]:
            return carries, traced
        if len(returned) == len(carries):
            carries = [
                _number_as(session, x, spec) if isinstance(x, int | float | complex | list) else carry
                for x, carry, spec in zip(initial, carries, returned, strict=True)
            ]
    raise InvalidArgumentError(
        f"{what}: the carries are {[x._spec for x in carries]}, but the body returns {returned} for them; "
        "they must stay the same in number, dtype and shape."
    )


def cond(condition: Any, then: Callable[..., Any], otherwise: Callable[..., Any], *operands: Any) -> Any:
    """`then(*operands)` if the condition holds, else `otherwise(*operands)`. Only that one runs."""
    session = session_of([condition, *leaves_of(operands)[0]])
    arguments = CallArguments(session, operands, {})
    inputs = [session.as_tensor(condition), *arguments.inputs]
    _require_condition("cond: the condition", [inputs[0]._spec])
    first = arguments.trace(then)
    what = "cond: the branches must agree, so the second one's result"
    second = arguments.trace(lambda *given: conformed(first.structure, otherwise(*given), what))
    if (first.specs, first.structure) != (second.specs, second.structure):
        raise InvalidArgumentError(
            f"cond: one branch returns {first.specs} and the other {second.specs}; they must agree in structure, "
            "dtype and shape."
        )
    lifted = lifted_by(first, second)
    with first.body, second.body:
        branches = {"then": RemoteFunction(first, lifted), "else": RemoteFunction(second, lifted)}
    specs = _following(inputs[0]._spec, first.specs)
    return rebuild(first.structure, iter(issue_call(session, "If", [*inputs, *lifted.values()], specs, branches)))


def while_loop(
    condition: Callable[..., Any], body: Callable[..., Any], initial: Any, max_iterations: int = 1_000_000
) -> Any:
    """Replaces the carries by `body(*carries)` while `condition(*carries)` holds, and returns the last.

    `initial` is a tuple or list of carries, or a single one. Reaching `max_iterations` is a failure.
    """
    several = isinstance(initial, tuple | list)
    leaves, structure = leaves_of(tuple(initial) if several else (initial,))
    session = session_of(leaves)

    def next_carries(*carries: Any) -> Any:
        return conformed(structure, body(*carries), "while_loop: the carries must stay the same, so the body's result")

    carries, step = _trace_with_carries(
        "while_loop", session, leaves, lambda specs: _trace(session, next_carries, structure, specs), True
    )
    test = _trace(session, condition, structure, step.specs)
    _require_condition("while_loop: the condition", test.specs)
    lifted = lifted_by(test, step)
    with test.body, step.body:
        attrs = {
            "cond": RemoteFunction(test, lifted),
            "body": RemoteFunction(step, lifted, carried=True),
            "max_iterations": int(max_iterations),
        }
    inputs = [*carries, *lifted.values()]
    specs = _following(test.specs[0], [x._spec for x in inputs])
    results = rebuild(structure, iter(issue_call(session, "While", inputs, specs, attrs)))
    return results if several else results[0]


def scan(body: Callable[[Any, Any], tuple[Any, Any]], initial: Any, xs: Any) -> tuple[Any, Any]:
    """Runs `carry, y = body(carry, x)` for each row x of `xs`. Returns the last carry, and the ys stacked."""
    (leaves, carry_structure), (arrays, row_structure) = leaves_of(initial), leaves_of(xs)
    session = session_of([*leaves, *arrays])
    kinds, arrays = list(map(kind_of, arrays)), [session.as_tensor(x) for x in arrays]
    if not arrays or any(not x.shape or x.shape[0] != arrays[0].shape[0] or x.shape[0] is None for x in arrays):
        raise InvalidArgumentError(f"scan: xs must be tensors of one length, but they are {[x._spec for x in arrays]}.")
    rows = [(x._spec.row(), kind) for x, kind in zip(arrays, kinds, strict=True)]

    def pair(carry: Any, x: Any) -> tuple[Any, Any]:
        result = body(carry, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InvalidArgumentError("scan: the body must return the next carry, and a value to stack or None.")
        return conformed(carry_structure, result[0], "scan: the next carry"), result[1]

    structure = TreeDef(tuple, (carry_structure, row_structure))
    carries, step = _trace_with_carries(
        "scan", session, leaves, lambda specs: _trace(session, pair, structure, specs, rows), False
    )
    lifted, count = lifted_by(step), len(carries)
    inputs = [*carries, *lifted.values()]
    stacked = [spec.stacked(len(arrays[0])) for spec in step.specs[count:]]
    with step.body:
        attrs = {"body": RemoteFunction(step, lifted, count, carried=True), "num_carry": len(inputs)}
    results = issue_call(session, "Scan", inputs + arrays, [x._spec for x in inputs] + stacked, attrs)
    return rebuild(step.structure, iter(results[:count] + results[len(inputs) :]))  # type: ignore[no-any-return]
