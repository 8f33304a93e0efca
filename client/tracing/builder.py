"""Runs Python code on placeholders, and defines what it did as a function on the service."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

from tapewire.client.dispatch.builder import OPAQUE, CallerState, CommandBuilder
from tapewire.client.dispatch.session import Session
from tapewire.client.tensor import Tensor, kind_of
from tapewire.client.trees import Structure, leaves_of
from tapewire.executor.ops.connectivity import OpLog, upstream
from tapewire.executor.ops.record import OPS
from tapewire.executor.ops.spec import Spec
from tapewire.wire import commands


class Guarded(Protocol):
    """Something that a trace builds in, and that Python may change afterwards."""

    # What is built in. The trace holds good while this is the same object.
    source: object
    # The trace that set it, if one did.
    origin: CommandBuilder | None


class FunctionBuilder(CommandBuilder):
    """The body of a function being traced. It owns the placeholders for the parameters, and all that the body uses.

    A tensor of the context is *captured*: used by its id. One of an enclosing trace is *lifted* to a parameter.
    """

    def __init__(self, session: Session, prefix: str = "_") -> None:
        super().__init__(prefix)
        self.session = session
        self.parent = session.state.get().builder
        self.parallel = self.parent.parallel
        self.params: list[Tensor] = []
        # By key: the context's tensors that it uses, itself or through a call.
        self.captured: dict[int, Tensor] = {}
        # By key: the enclosing traces' tensors that it uses, and the parameters that stand for them.
        self.lifted: dict[int, Tensor] = {}
        self.lifted_params: dict[int, Tensor] = {}
        # The functions that it calls must stay defined until it is.
        self.callees: list[RemoteFunction] = []
        # The settings that it, or a function that it calls, has built in; and the source of each.
        self.guards: dict[Guarded, object] = {}
        # All its ops, from which a call's tapes learn which inputs each result depends on.
        self.log = OpLog()
        # Each is told of the variables that a command may have updated.
        self.on_write: list[Callable[[Sequence[Tensor]], None]] = []

    def __enter__(self) -> Self:
        """For a `with` block in which it is defined, or given up."""
        return self

    def __exit__(self, *_: object) -> None:
        # A body and its tensors are a cycle, which must not keep the context's tensors and functions alive.
        self.captured, self.lifted, self.callees = {}, {}, []

    def sync_tapes(self, state: CallerState) -> None:
        super().sync_tapes(state)
        self.active.append(self.log)

    def guard(self, sources: Mapping[Guarded, object]) -> None:
        self.guards |= {setting: source for setting, source in sources.items() if setting.origin is not self}

    def rebound(self, tensor: Tensor, old: Tensor) -> None:
        self.params = [old if x is tensor else x for x in self.params]

    def wrote(self, variables: Sequence[Tensor]) -> None:
        for callback in self.on_write:
            callback(variables)

    def writes(self) -> bool:
        return any(OPS[name].updates for name in self._op_names()) or any(callee.writes for callee in self.callees)

    def draws(self) -> bool:
        return any(OPS[name].draws for name in self._op_names()) or any(callee.draws for callee in self.callees)

    def _op_names(self) -> Iterator[str]:
        """But for the plain ops, which are text already, and neither write nor draw."""
        return (command.op for command in self.commands if type(command) is commands.Op)

    def param(self, spec: Spec, kind: type[Tensor] = Tensor, name: str | None = None) -> Tensor:
        self.parallel |= bool(spec.shards)
        self.params.append(kind(self.session, self, name or f"_arg{len(self.params)}", spec))
        return self._followed(self.params[-1])

    def _followed(self, tensor: Tensor) -> Tensor:
        self.log.seen[tensor._key] = True
        return tensor

    def capture(self, tensor: Tensor) -> Tensor:
        if tensor._builder is self.session.batch:
            return self._followed(self.captured.setdefault(tensor._key, tensor))
        if tensor._key not in self.lifted:
            self.lifted[tensor._key] = tensor if tensor._builder is self.parent else self.parent.capture(tensor)
            self.lifted_params[tensor._key] = kind_of(tensor)(self.session, self, self.take_id(), tensor._spec)
        return self._followed(self.lifted_params[tensor._key])

    def run(self, function: Callable[[], Any]) -> "TraceResult":
        """A number among the results is made a tensor."""
        session = self.session
        with session.within(CallerState(self)):
            leaves, structure = leaves_of(function())
            results = [session.operand(session.as_tensor(x)) for x in leaves]
        return TraceResult(self, results, structure)


class TraceResult(NamedTuple):
    """A traced body, the tensors that it returned, and how those were nested."""

    body: FunctionBuilder
    results: list[Tensor]
    structure: Structure

    @property
    def specs(self) -> list[Spec]:
        return [result._spec for result in self.results]


def lifted_by(*parts: TraceResult) -> dict[int, Tensor]:
    """The enclosing traces' tensors that any of these use: all will take them, in this order."""
    return {key: outer for part in parts for key, outer in part.body.lifted.items()}


class RemoteFunction:
    """One trace, defined as a function on the service for as long as Python holds this. `issue_call` calls it."""

    def __init__(
        self,
        traced: TraceResult,
        lifted: dict[int, Tensor],
        position: int | None = None,
        carried: bool = False,
        gradient: "RemoteFunction | None" = None,
        transparent: bool = False,
        tangent: "RemoteFunction | None" = None,
        checkpoint: bool = False,
    ) -> None:
        """The `lifted` parameters go at `position`, or last. If `carried`, they are returned there too.

        A `transparent` function is called plainly, so its gradients go just where its own ops lead.
        """
        body, batch = traced.body, traced.body.session.batch
        self._batch = batch
        self.name: str = next(batch.function_names)
        rule = gradient or tangent
        self.captured: dict[int, Tensor] = body.captured | (rule.captured if rule else {})
        self.guards, self.writes, self.draws = body.guards, body.writes(), body.draws()
        extra = [body.lifted_params[key].id if key in body.lifted else body.take_id() for key in lifted]
        # For each result, the positions of the inputs it depends on: the parameters, then the captured tensors.
        own = [x._key if x is not None else 0 for x in (*body.params, *map(body.lifted_params.get, lifted))]
        reached = [upstream(body.log.entries, [result._key]) for result in traced.results] if transparent else []
        self.depends = [[i for i, key in enumerate([*own, *self.captured]) if key in keys] for keys in reached]
        params, returns = [x.id for x in body.params], [x.id for x in traced.results]
        at = len(params) if position is None else position
        params[at:at] = extra
        if carried:
            returns[at:at] = extra
        rules = {"gradient": gradient and gradient.name, "tangent": tangent and tangent.name, "checkpoint": checkpoint}
        with body.session.lock:
            batch.define(name=self.name, params=params, body=body.commands, returns=returns, **rules)

    def is_current(self) -> bool:
        """False once a setting that it built in has changed, or the `trainable` of a variable, and so its key."""
        same_keys = all(x._key == key for key, x in self.captured.items())
        return same_keys and all(setting.source is source for setting, source in self.guards.items())

    def __del__(self) -> None:
        self._batch.dropped.append(commands.DropFunction(name=self.name))


def issue_call(
    session: Session, op: str, operands: Sequence[Tensor], specs: Sequence[Spec], attrs: dict[str, Any]
) -> list[Tensor]:
    """An op that runs functions, which are given in `attrs` as `RemoteFunction`."""
    functions = [value for value in attrs.values() if isinstance(value, RemoteFunction)]
    builder = session.state.get().builder
    operands = [x if x._builder is builder else builder.capture(x) for x in operands]
    captured = [x for function in functions for x in function.captured.values()]
    if isinstance(builder, FunctionBuilder):
        builder.callees += functions
        for function in functions:
            builder.guard(function.guards)
        captured = [builder.capture(x) for x in captured]
    named = {name: value.name if isinstance(value, RemoteFunction) else value for name, value in attrs.items()}
    with session.lock:
        results = session.write_op(op, operands, named, specs, None)
        for log in builder.active:
            keys = [x._key if x._spec.is_float else 0 for x in (*operands, *captured)]
            for result, positions in zip(results, functions[0].depends, strict=False):
                log.note(OPAQUE, [keys[i] for i in positions], [result._key])
            if not functions[0].depends:
                log.note(OPAQUE, keys, [result._key for result in results])
    if any(function.writes for function in functions):
        builder.wrote(captured)
    return results
