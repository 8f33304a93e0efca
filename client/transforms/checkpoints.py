"""`checkpoint`: a call whose intermediates are computed again for its gradient, and so need not be kept."""

import functools
from collections.abc import Callable
from typing import Any

from tapewire.client.dispatch.current import session_of
from tapewire.client.tracing.builder import RemoteFunction, issue_call, lifted_by
from tapewire.client.tracing.function import CallArguments
from tapewire.client.transforms.arguments import Argnums, positions_of, require_callable
from tapewire.client.trees import leaves_of, rebuild


def checkpoint(fun: Callable[..., Any], *, static_argnums: Argnums = ()) -> Callable[..., Any]:
    """The same function, of which a gradient keeps only the arguments. The backward pass runs it again.

    It is traced at each call, as by `ctx.function`. The arguments in `static_argnums` reach it just as they are.
    """

    @functools.wraps(require_callable("checkpoint", fun), updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        static = positions_of("checkpoint", "static_argnums", static_argnums, len(args))
        session = session_of(leaves_of((args, kwargs))[0])
        arguments = CallArguments(session, tuple(None if i in static else x for i, x in enumerate(args)), kwargs)
        traced = arguments.trace(
            lambda *given, **named: fun(*(args[i] if i in static else x for i, x in enumerate(given)), **named)
        )
        with traced.body:
            lifted = lifted_by(traced)
            remote = RemoteFunction(traced, lifted, transparent=True, checkpoint=True)
        results = issue_call(session, "Call", [*arguments.inputs, *lifted.values()], traced.specs, {"function": remote})
        return rebuild(traced.structure, iter(results))

    return call
