"""Functions that bring their own gradient."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from tapewire.client.dispatch.current import session_of
from tapewire.client.tensor import Tensor
from tapewire.client.tracing.builder import RemoteFunction, TraceResult, issue_call, lifted_by
from tapewire.client.tracing.readable import ReadableBuilder
from tapewire.client.trees import Structure, TreeDef, leaves_of, map_leaves, paired, rebuild
from tapewire.client.variable import Variable
from tapewire.executor.ops.connectivity import upstream
from tapewire.executor.ops.notation import op
from tapewire.wire.errors import InvalidArgumentError


def custom_gradient(function: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """A decorator for a function that returns its result and a function for its gradient.

    The latter takes the gradient of each result, and returns that of each tensor argument, or None. Both run once
    for each call. On a blocking connection, outside a trace, the function may read its tensors and use NumPy.

    If the gradient's function has a parameter `variables`, it is given the trainable variables that the function
    used, and returns a pair: the arguments' gradients, and a list of theirs.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Gradients come in the order of the parameters, however the arguments were passed.
        names = [name for name in dict.fromkeys([*signature.parameters, *kwargs]) if name in kwargs]
        leaves, structure = leaves_of((*args, *(kwargs[name] for name in names)))
        session = session_of(leaves)
        # A variable is an argument like any other here, and a float is a setting.
        is_input = [isinstance(x, Tensor | np.ndarray) for x in leaves]
        inputs = [session.operand(x) for x, wanted in zip(leaves, is_input, strict=True) if wanted]
        with ReadableBuilder(session, inputs) as body:
            params = iter(body.params)
            given = rebuild(
                structure, (next(params) if wanted else x for x, wanted in zip(leaves, is_input, strict=True))
            )
            named = dict(zip(names, given[len(args) :], strict=True))
            forward, backward, variables = _trace(
                body, lambda: function(*given[: len(args)], **named), _of_tensors(given)
            )
            inputs += variables
            if lifted_by(backward):
                raise InvalidArgumentError(
                    "a function with a custom gradient must take the traced tensors it uses as arguments."
                )
            if body.can_run and (forward.body.writes() or (body.has_run and forward.body.draws())):
                results = _call_on_results(body, inputs, forward, backward)
            else:
                results = _call(inputs, forward, backward)
        return rebuild(forward.structure, iter(results))

    return call


def _of_tensors(arguments: Sequence[Any]) -> Structure:
    """The structure of the arguments that hold tensors. Any setting among those is None."""
    parts = []
    for leaves, structure in map(leaves_of, arguments):
        if any(isinstance(x, Tensor) for x in leaves):
            parts.append(leaves_of(rebuild(structure, (x if isinstance(x, Tensor) else None for x in leaves)))[1])
    return TreeDef(tuple, tuple(parts))


def _trace(
    body: ReadableBuilder, function: Callable[[], Any], arguments: Structure
) -> tuple[TraceResult, TraceResult, list[Variable]]:
    """The forward pass; the backward pass, which repeats the forward ops and then goes on with its own; and the
    variables whose gradients that gives, which both take as further parameters."""
    params, rules, variables = body.params[:], [], list[Variable]()

    def result() -> Any:
        both = function()
        if not isinstance(both, tuple | list) or len(both) != 2 or not callable(both[1]):
            raise InvalidArgumentError("a function with a custom gradient must return its result and a function.")
        rules.append(both[1])
        if _takes_variables(both[1]):
            variables.extend(_trainable(body))
        # The derived gradient of what it closes over must not be added to the rule's.
        return map_leaves(_constant, both[0]) if variables else both[0]

    def gradients() -> list[Tensor]:
        seeds, of_variables = list(map(body.param, forward.specs)), list[Any]()
        if _takes_variables(rules[0]):
            found, of_variables = _split(rules[0](*seeds, variables=list(variables)), len(variables))
        else:
            found = rules[0](*seeds)
        found = paired(arguments, found, "the custom gradient's result")
        return [
            *(_checked(f"argument {i}", g, x) for i, (g, x) in enumerate(zip(found, params, strict=True))),
            *(_checked(f"variable {i}", g, x) for i, (g, x) in enumerate(zip(of_variables, variables, strict=True))),
        ]

    forward = body.run(result)
    for variable in variables:
        body.unused_param(variable._spec)
    forward = forward._replace(body=body.end_forward())
    return forward, body.run(gradients), variables


def _takes_variables(rule: Callable[..., Any]) -> bool:
    try:
        return "variables" in inspect.signature(rule).parameters
    except ValueError:  # some built-ins have no signature
        return False


def _trainable(body: ReadableBuilder) -> list[Variable]:
    """Those that the forward pass has used, in the order in which they were made."""
    keys = sorted((key for key in body.captured if key < 0), reverse=True)
    if keys and any(key > 0 and body.is_watched(x) for key, x in body.captured.items()):
        raise InvalidArgumentError(
            "this custom gradient takes `variables`, so it is the whole gradient, and the function must take the other "
            "watched tensors that it uses as arguments."
        )
    return [cast(Variable, body.captured[key]) for key in keys]


def _constant(x: Any) -> Any:
    return op("StopGradient", x) if isinstance(x, Tensor) else x


def _split(found: Any, count: int) -> tuple[Any, list[Any]]:
    """The arguments' gradients, and the variables'. With no variables, the former alone will do."""
    is_pair = isinstance(found, tuple | list) and len(found) == 2 and isinstance(found[1], tuple | list)
    if is_pair and len(found[1]) == count:
        return found[0], list(found[1])
    if count:
        raise InvalidArgumentError(
            f"the custom gradient takes `variables`, so it must return a pair: the arguments' gradients, and a list "
            f"with one for each of the {count} variable(s)."
        )
    return found, []


def _checked(what: str, gradient: Any, param: Tensor) -> Any:
    if gradient is None:
        return op("ZerosLike", param)
    if not isinstance(gradient, Tensor) or (param._spec.is_float and gradient._spec is not param._spec):
        found = gradient._spec if isinstance(gradient, Tensor) else type(gradient).__name__
        raise InvalidArgumentError(f"the custom gradient gives {found} for {what}, which is {param._spec}.")
    return gradient


def _call(inputs: Sequence[Tensor], forward: TraceResult, backward: TraceResult) -> list[Tensor]:
    remote = RemoteFunction(forward, {}, gradient=RemoteFunction(backward, {}))
    return issue_call(forward.body.session, "Call", inputs, forward.specs, {"function": remote})


def _call_on_results(
    body: ReadableBuilder, inputs: list[Tensor], forward: TraceResult, backward: TraceResult
) -> list[Tensor]:
    """For forward ops that must not be repeated, as they write or draw. The call only hands on their results."""
    reached = upstream(body.log.entries, [x._key for x in forward.results])
    if any(key in reached and body.is_watched(x) for key, x in forward.body.captured.items()):
        raise InvalidArgumentError(
            "this function with a custom gradient writes a variable, or both draws and reads, so it must take the "
            "watched tensors and variables that it uses as arguments."
        )
    results = [op("StopGradient", x) for x in body.computed(forward.results)]
    count, specs = len(inputs), [x._spec for x in (*inputs, *results)]
    # Both passes take new parameters. To the backward ops, the old ones are now tensors of the context.
    handing_on, rest = body.with_commands([], specs), body.with_commands(body.backward_commands(), specs)
    ignored = rest.run(lambda: [op("ZerosLike", x) for x in rest.params[count:]]).results
    rest.params += body.params[count:]
    return _call(
        [*inputs, *results],
        TraceResult(handing_on, handing_on.params[count:], forward.structure),
        TraceResult(rest, [*backward.results, *ignored], None),
    )
