"""Python functions that run on the service as one op."""

import functools
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cachetools import FIFOCache

from tapewire.client.dispatch.session import Session
from tapewire.client.tensor import Tensor, kind_of
from tapewire.client.tracing.builder import FunctionBuilder, RemoteFunction, TraceResult, issue_call, lifted_by
from tapewire.client.trees import Structure, flatten, rebuild
from tapewire.client.values import as_array
from tapewire.client.variable import Variable
from tapewire.executor.ops.spec import Spec
from tapewire.wire.errors import InvalidArgumentError

_SIGNATURES = 64


class CallArguments:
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
            if type(leaf) is Tensor:
                self.inputs.append(leaf)
                signature.append((kind := Tensor, leaf._spec))
            elif isinstance(leaf, Variable):
                signature.append(leaf._key)
            elif isinstance(leaf, Tensor | np.ndarray | np.generic | float | complex | list):
                self.inputs.append(leaf if isinstance(leaf, Tensor) else session.upload(as_array(leaf, None)))
                kind = kind_of(leaf)
                signature.append((kind, self.inputs[-1]._spec))
            elif isinstance(leaf, Hashable):
                signature.append((type(leaf), leaf))
            else:
                raise InvalidArgumentError(f"a traced function cannot take a {type(leaf).__name__}, which has no hash.")
            self.kinds.append(kind)
        self.signature = tuple(signature)

    def trace(self, function: Callable[..., Any]) -> TraceResult:
        body = FunctionBuilder(self.session)
        params = iter(
            [body.param(x._spec, kind) for x, kind in zip(self.inputs, filter(None, self.kinds), strict=True)]
        )
        leaves = (next(params) if kind else leaf for leaf, kind in zip(self.leaves, self.kinds, strict=True))
        args, *kwargs = rebuild(self.structure, leaves)
        return body.run(lambda: function(*args, **(kwargs[0] if kwargs else {})))


@dataclass(slots=True)
class _CachedTrace:
    """What a call with a known signature needs: the function to name, and the specs and nesting of its results."""

    remote: RemoteFunction
    specs: list[Spec]
    structure: Structure
    # The session's revision when it was last known to be current.
    revision: int


class Function:
    """Made by `Context.function`, and called like the Python function that it wraps.

    That runs once for each signature, and so do its side effects. The last 64 traces are kept.
    """

    def __init__(self, session: Session, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._session = session
        self._function = function
        # A look-up changes nothing in a FIFO cache, so threads need the lock only to add to it.
        self._traces: FIFOCache[Hashable, _CachedTrace] = FIFOCache(_SIGNATURES)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, it is traced for each instance."""
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        specs = () if kwargs else tuple([x._spec if type(x) is Tensor else None for x in args])
        only_tensors = not kwargs and None not in specs
        arguments = None if only_tensors else CallArguments(self._session, args, kwargs)
        signature, inputs = (specs, args) if arguments is None else (arguments.signature, arguments.inputs)
        try:
            trace = self._traces[signature]
        except KeyError:
            trace = None
        if trace is not None and trace.revision != self._session.revision:
            if trace.remote.is_current():
                trace.revision = self._session.revision
            else:
                trace = None
        if trace is None:
            traced = (arguments or CallArguments(self._session, args, kwargs)).trace(self._function)
            lifted = lifted_by(traced)
            with traced.body:
                remote = RemoteFunction(traced, lifted, transparent=True)
            trace = _CachedTrace(remote, traced.specs, traced.structure, self._session.revision)
            inputs = [*inputs, *lifted.values()]
            if not lifted:  # else it closed over tensors of the trace that is under way, and ends with that
                with self._session.lock:
                    self._traces[signature] = trace
        results = issue_call(self._session, "Call", inputs, trace.specs, {"function": trace.remote})
        return rebuild(trace.structure, iter(results))
