"""Python functions that run on the service as one op."""

import functools
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapewire.client.ambient import session_of
from tapewire.client.session import Session
from tapewire.client.tape import Tape
from tapewire.client.tensor import Tensor, Variable, kind_of
from tapewire.client.tracing import Body, Defined, Traced, issue_call, lifted_by
from tapewire.client.trees import flatten, leaves_of, rebuild
from tapewire.client.values import as_array
from tapewire.executor.ops.spec import Spec
from tapewire.wire.errors import InvalidArgumentError

_SIGNATURES = 64


class Arguments:
    """A call's arguments. Tensors, arrays, floats and lists of numbers are inputs of the traced function.

    Anything else, such as a variable or an int, is built into the trace, and is part of its signature.
    """

    def __init__(self, session: Session, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.session = session
        self.leaves: list[Any] = []
        self.structure = flatten((args, kwargs) if kwargs else (args,), self.leaves)
        self.inputs: list[Tensor] = []
        self.kinds: list[type[Tensor] | None] = []
        signature: list[Any] = [self.structure]
        for leaf in self.leaves:
            kind: type[Tensor] | None = None
            if isinstance(leaf, Variable):
                signature.append(leaf._key)
            elif isinstance(leaf, Tensor | np.ndarray | np.generic | float | list):
                kind = kind_of(leaf)
                self.inputs.append(leaf if isinstance(leaf, Tensor) else session.upload(as_array(leaf, None)))
                signature.append((kind, self.inputs[-1]._spec))
            elif isinstance(leaf, Hashable):
                signature.append((type(leaf), leaf))
            else:
                raise InvalidArgumentError(f"a traced function cannot take a {type(leaf).__name__}, which has no hash.")
            self.kinds.append(kind)
        self.signature = tuple(signature)

    def trace(self, function: Callable[..., Any]) -> Traced:
        body = Body(self.session)
        params = iter(
            [body.param(x._spec, kind) for x, kind in zip(self.inputs, filter(None, self.kinds), strict=True)]
        )
        leaves = (next(params) if kind else leaf for leaf, kind in zip(self.leaves, self.kinds, strict=True))
        args, *kwargs = rebuild(self.structure, leaves)
        return body.run(lambda: function(*args, **(kwargs[0] if kwargs else {})))


class _Plan(NamedTuple):
    defined: Defined
    specs: list[Spec]
    structure: Any


class Function:
    """Made by `Context.function`. It is traced once for each signature, so its Python side effects are too."""

    def __init__(self, session: Session, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._session = session
        self._function = function
        self._plans: OrderedDict[Hashable, _Plan] = OrderedDict()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, it is traced for each instance."""
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        specs = () if kwargs else tuple([x._spec if type(x) is Tensor else None for x in args])
        only_tensors = not kwargs and None not in specs
        plan, inputs = self._plans.get(specs) if only_tensors else None, list(args)
        if plan is None:
            arguments = Arguments(self._session, args, kwargs)
            signature = specs if only_tensors else arguments.signature
            plan, inputs = self._plans.get(signature), arguments.inputs
        if plan is None:
            traced = arguments.trace(self._function)
            lifted = lifted_by(traced)
            plan, inputs = (
                _Plan(Defined(traced, lifted, transparent=True), traced.specs, traced.structure),
                [*inputs, *lifted.values()],
            )
            if not lifted:  # else it closed over tensors of the trace that is under way, and ends with that
                self._plans[signature] = plan
                if len(self._plans) > _SIGNATURES:
                    self._plans.popitem(last=False)
        results = issue_call(self._session, "Call", inputs, plan.specs, {"function": plan.defined})
        return rebuild(plan.structure, iter(results))


def value_and_grad(session: Session, function: Callable[..., Any], argnums: int | Sequence[int]) -> Callable[..., Any]:
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    def both(*args: Any, **kwargs: Any) -> Any:
        sources = args[argnums] if isinstance(argnums, int) else tuple(args[i] for i in positions)
        with Tape(session, [sources], persistent=False) as tape:
            value = function(*args, **kwargs)
        if not isinstance(value, Tensor) or value.shape:
            raise InvalidArgumentError(f"value_and_grad needs a function that returns one scalar, but got {value!r}.")
        return value, tape.gradient(value, sources, unconnected="zero")

    traced = Function(session, both)

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        given, stays = list(args), session.tracing
        for i in positions:
            if not -len(args) <= i < len(args):
                raise InvalidArgumentError(f"argnums names argument {i}, but {len(args)} came by position.")
            leaves, structure = leaves_of(args[i])
            stays |= any(isinstance(x, Tensor) for x in leaves)
            given[i] = rebuild(structure, (x if isinstance(x, Tensor) else _as_floats(x) for x in leaves))
        results = traced(*given, **kwargs)
        if stays:
            return results
        leaves, structure = leaves_of(results)
        return session.read(leaves, None, lambda arrays: rebuild(structure, (array[()] for array in arrays)))

    return call


def _as_floats(value: Any) -> Any:
    array = as_array(value, None, copy=False)
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def custom_gradient(function: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """A decorator for a function that returns its result and a function for its gradient.

    The latter takes the gradient of each result, and returns that of each tensor argument, or None.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        session = session_of(leaves_of((args, kwargs))[0])
        # A variable is an argument like any other here, and a float is a setting.
        leaves, structure = leaves_of((args, kwargs))
        positions = [i for i, x in enumerate(leaves) if isinstance(x, Tensor | np.ndarray)]
        inputs = [session.operand(leaves[i]) for i in positions]

        def trace(then: Callable[[Body, Any, Callable[..., Any]], Any]) -> Traced:
            body = Body(session)
            params = {i: body.param(x._spec, kind_of(x)) for i, x in zip(positions, inputs, strict=True)}
            given, named = rebuild(structure, (params.get(i, x) for i, x in enumerate(leaves)))
            return body.run(lambda: then(body, *function(*given, **named)))

        def gradients(body: Body, _: Any, gradient: Callable[..., Any]) -> list[Any]:
            params = body.params[:]
            found = gradient(*(body.param(spec) for spec in forward.specs))
            found = list(found) if isinstance(found, tuple | list) else [found]
            if len(found) != len(params):
                raise InvalidArgumentError(
                    f"the custom gradient returns {len(found)} gradient(s) for {len(params)} tensor(s)."
                )
            return [_checked(i, g, x) for i, (g, x) in enumerate(zip(found, params, strict=True))]

        forward = trace(lambda body, result, gradient: result)
        backward = trace(gradients)
        if lifted_by(forward, backward):
            raise InvalidArgumentError(
                "a function with a custom gradient must take the traced tensors it uses as arguments."
            )
        rule = Defined(backward, {})
        defined = Defined(forward, {}, gradient=rule)
        return rebuild(
            forward.structure, iter(issue_call(session, "Call", inputs, forward.specs, {"function": defined}))
        )

    return call


def _checked(position: int, gradient: Any, param: Tensor) -> Any:
    if gradient is None:
        return param._op("ZerosLike", (param,), None)
    if not isinstance(gradient, Tensor) or (param._spec.is_float and gradient._spec is not param._spec):
        found = gradient._spec if isinstance(gradient, Tensor) else type(gradient).__name__
        raise InvalidArgumentError(
            f"the custom gradient gives {found} for argument {position}, which is {param._spec}."
        )
    return gradient
