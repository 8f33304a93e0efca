"""`custom_jvp`: a function that brings its own tangent rule.

A rule may call its own function, as that of exp does, and the service refuses recursion. So such a function is defined
several times over, each copy's rule calling the next copy. That is right up to as many derivatives as there are copies,
and the last copy's rule fails.
"""

import contextvars
import functools
import inspect
import math
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tapewire.client.dispatch.builder import CommandBuilder
from tapewire.client.dispatch.current import session_of
from tapewire.client.dispatch.session import Session
from tapewire.client.tensor import Tensor, kind_of
from tapewire.client.tracing.builder import FunctionBuilder, RemoteFunction, TraceResult, issue_call, lifted_by
from tapewire.client.transforms.arguments import Argnums, as_tensors, positions_of, require_callable
from tapewire.client.transforms.derivatives import jvp
from tapewire.client.trees import Structure, leaves_of, paired, rebuild
from tapewire.executor.ops.connectivity import upstream
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.spec import Spec
from tapewire.wire.errors import InvalidArgumentError

_MOST_ORDERS = 6


class _Defined(NamedTuple):
    """A custom function on the service, and what a call of it needs."""

    remote: RemoteFunction
    lifted: dict[int, Tensor]
    specs: list[Spec]
    structure: Structure
    # The arguments that are built in. It is found again by their identities, so they must stay alive.
    settings: list[Any]


@dataclass(eq=False)
class _RuleTrace:
    """What a custom function needs to know if it is called while a rule is being traced.

    It is also a guard on any `ctx.function` that the rule traces, which must not keep a copy that serves fewer orders.
    """

    # How many derivatives it must be good for.
    orders: int
    # The copies that the outermost call has defined so far.
    copies: dict[tuple[Any, ...], _Defined] = field(default_factory=dict)
    # What the rule's calls of custom functions have given.
    results: list[Tensor] = field(default_factory=list)
    source: object = None
    origin: CommandBuilder | None = None


_rule_trace: contextvars.ContextVar[_RuleTrace | None] = contextvars.ContextVar("tapewire rule", default=None)


class custom_jvp:
    """A decorator for a function whose derivatives, in both modes, come from the rule given to `defjvp`.

    The arguments in `nondiff_argnums` reach the function just as they are, and the rule takes them first.
    """

    def __init__(self, fun: Callable[..., Any], nondiff_argnums: Argnums = ()) -> None:
        functools.update_wrapper(self, require_callable("custom_jvp", fun), updated=())
        self._function = fun
        self._name = getattr(fun, "__name__", "the function")
        self._nondiff = nondiff_argnums
        self._rule: Callable[..., Any] | None = None

    def defjvp(self, jvp: Callable[..., Any]) -> Callable[..., Any]:
        """Sets the rule, and returns it. It maps tuples `primals, tangents` to a pair of the value and its tangent.

        The tangent must be linear in `tangents`. The rule may call the function itself.
        """
        self._rule = require_callable("defjvp", jvp)
        return jvp

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._rule is None:
            raise InvalidArgumentError(f"custom_jvp: {self._name} has no rule yet; give it one with defjvp.")
        call, outer = _Call(self, self._rule, self._by_position(args, kwargs)), _rule_trace.get()
        defined = call.defined(outer or _RuleTrace(_MOST_ORDERS))
        inputs = [*call.inputs, *defined.lifted.values()]
        results = issue_call(call.session, "Call", inputs, defined.specs, {"function": defined.remote})
        if outer is not None:
            outer.results += results
            if isinstance(builder := call.session.state.get().builder, FunctionBuilder):
                builder.guard({outer: outer.source})
        return rebuild(defined.structure, iter(results))

    def _by_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """With the defaults, since the rule takes them all."""
        try:
            signature = inspect.signature(self._function)
        except ValueError:  # some built-ins have none
            signature = inspect.signature(lambda *args: None)
        bound = signature.bind(*args, **kwargs)
        if by_name := [name for name in kwargs if name not in signature.parameters] or [
            name for name in kwargs if signature.parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
        ]:
            raise InvalidArgumentError(
                f"custom_jvp: {self._name} takes {by_name[0]!r} only by name, so its rule could not be given it."
            )
        bound.apply_defaults()
        return bound.args


class _Call:
    """One call's arguments, and the traces of the function and its rule on them."""

    def __init__(self, owner: custom_jvp, rule: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._owner, self._rule, self._args = owner, rule, args
        self._what = f"custom_jvp: the rule of {owner._name}"
        self.session: Session = session_of(leaves_of(args)[0])
        self._static = sorted(positions_of("custom_jvp", "nondiff_argnums", owner._nondiff, len(args)))
        leaves, self._structure = leaves_of(tuple(x for i, x in enumerate(args) if i not in self._static))
        self.inputs = as_tensors(
            self.session, f"custom_jvp: the arguments of {owner._name}, but for nondiff_argnums,", leaves
        )
        # A number takes its neighbours' dtype, as it would without the decorator.
        self._kinds = [kind_of(float(x) if type(x) is int else x) for x in leaves]

    def defined(self, within: _RuleTrace) -> _Defined:
        settings = [self._args[i] for i in self._static]
        specs = [x._spec for x in self.inputs]
        key = (self._owner, within.orders, self._structure, *self._kinds, *specs, *map(id, settings))
        if key in within.copies:
            return within.copies[key]
        with FunctionBuilder(self.session) as body:
            primals = self._params(body)
            value = body.run(lambda: self._owner._function(*self._with_settings(primals)))
            rule = self._traced_rule(value, within)
            with rule.body:
                lifted = lifted_by(value, rule)
                remote = RemoteFunction(value, lifted, tangent=self._tangent_function(value, rule, lifted))
        defined = _Defined(remote, lifted, value.specs, value.structure, settings)
        if not lifted:  # else it belongs to one trace
            within.copies[key] = defined
        return defined

    def _params(self, body: FunctionBuilder) -> Any:
        return rebuild(
            self._structure, iter([body.param(x._spec, kind) for x, kind in zip(self.inputs, self._kinds, strict=True)])
        )

    def _with_settings(self, primals: Sequence[Any]) -> list[Any]:
        remaining = iter(primals)
        return [x if i in self._static else next(remaining) for i, x in enumerate(self._args)]

    def _traced_rule(self, value: TraceResult, within: _RuleTrace) -> TraceResult:
        """Most rules call their function only for the value that they must return, and so need no further copies."""
        if not within.orders:
            return self._run(lambda *_: self._refusal(value), _RuleTrace(0))
        tangents = functools.partial(self._tangents, value)
        rule = self._run(tangents, calls := _RuleTrace(0, within.copies))
        used = upstream(rule.body.log.entries, [t._key for t in rule.results])
        if within.orders == 1 or all(y._builder is rule.body and y._key not in used for y in calls.results):
            return rule
        with rule.body:
            return self._run(tangents, _RuleTrace(within.orders - 1, within.copies))

    def _run(self, tangents: Callable[[Any, Any], list[Tensor]], calls: _RuleTrace) -> TraceResult:
        body, token = FunctionBuilder(self.session), _rule_trace.set(calls)
        calls.origin = body
        try:
            return body.run(functools.partial(tangents, self._params(body), self._params(body)))
        finally:
            _rule_trace.reset(token)
            calls.source = object()
            self.session.revision += 1

    def _tangents(self, value: TraceResult, primals: Any, tangents: Any) -> list[Tensor]:
        both = self._rule(*(self._args[i] for i in self._static), primals, tangents)
        if not isinstance(both, tuple | list) or len(both) != 2:
            raise InvalidArgumentError(f"{self._what} must return a pair of the value and its tangent.")
        found = paired(value.structure, both[1], f"{self._what}: the tangent", or_in_order=False)
        return [self._like(tangent, spec) for tangent, spec in zip(found, value.specs, strict=True)]

    def _like(self, tangent: Any, spec: Spec) -> Any:
        if tangent is None or not spec.is_float:
            return self._filled(spec, 0)
        tangent = self.session.as_tensor(tangent)
        if tangent.shape != spec.shape:
            raise InvalidArgumentError(f"{self._what} gives the tangent {tangent._spec} for the value {spec}.")
        return tangent if tangent.dtype == spec.dtype else tangent.astype(spec.dtype)

    def _filled(self, spec: Spec, value: Any) -> Any:
        scalar = value if isinstance(value, Tensor) else self.session.issue("Identity", (value,), None)
        return op("BroadcastTo", scalar.astype(spec.dtype), shape=spec.shape)

    def _refusal(self, value: TraceResult) -> list[Tensor]:
        """Tangents that fail if they are ever computed. They follow the given ones, so that reverse mode fails too."""
        message = f"{self._what} uses custom functions' values, which serves {_MOST_ORDERS} derivatives and no more"
        failure = self.session.issue("CheckNumerics", (math.nan,), {"message": message})
        body = self.session.state.get().builder
        assert isinstance(body, FunctionBuilder)
        total = sum(op("Sum", t) * failure for t in body.params[len(self.inputs) :] if t._spec.is_float)
        return [self._filled(spec, total if spec.is_float else 0) for spec in value.specs]

    def _tangent_function(self, value: TraceResult, rule: TraceResult, lifted: dict[int, Tensor]) -> RemoteFunction:
        """What the function closed over in a trace is a further input, whose part of the tangent is derived."""
        count = len(self.inputs)
        written = RemoteFunction(rule, lifted, count)
        if not lifted:
            return written
        plain, session = RemoteFunction(value, lifted), self.session
        with FunctionBuilder(session) as body:
            primals, tangents = ([body.param(x._spec) for x in (*self.inputs, *lifted.values())] for _ in range(2))
            moving = [
                i for i, key in enumerate(lifted, count) if key in value.body.lifted and primals[i]._spec.is_float
            ]

            def called(*closed_over: Tensor) -> list[Tensor]:
                given = dict(enumerate(primals)) | dict(zip(moving, closed_over, strict=True))
                return issue_call(session, "Call", list(given.values()), value.specs, {"function": plain})

            def total() -> list[Tensor]:
                found = issue_call(session, "Call", primals + tangents[:count], value.specs, {"function": written})
                if not moving:
                    return found
                derived = jvp(called, [primals[i] for i in moving], [tangents[i] for i in moving])[1]
                return [a + b if a._spec.is_float else a for a, b in zip(found, derived, strict=True)]

            return RemoteFunction(body.run(total), {})
