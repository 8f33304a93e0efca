"""A function as a caller defined it: checked and bound once, then traced for each signature."""

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, Self, TypeAlias

import msgspec

from tapewire.executor.ops.binding import check_call, public_op
from tapewire.executor.ops.control import CONTROL_OPS, check_arguments
from tapewire.executor.ops.parallel import COLLECTIVES
from tapewire.executor.ops.spec import spec
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.backward import run_through
from tapewire.gradients.functions.body import future_sources, outside_names
from tapewire.gradients.functions.custom import custom_gradient, custom_tangent
from tapewire.gradients.functions.interpreter.interpreter import Interpreter
from tapewire.gradients.functions.interpreter.names import Names
from tapewire.gradients.functions.interpreter.replicas import ReplicaRules
from tapewire.gradients.functions.interpreter.running import run_command
from tapewire.gradients.functions.tracing import STREAM, Capture, Trace, Traceable
from tapewire.gradients.transforms.batching.chunks import MOST_CHUNK_BYTES
from tapewire.gradients.transforms.custom import CustomRules
from tapewire.library.static import UnknownValueError
from tapewire.wire import commands
from tapewire.wire.dtypes import DTYPES
from tapewire.wire.errors import InvalidArgumentError, NotFoundError, TapewireError, located, shown, suggestion
from tapewire.wire.limits import FIXED
from tapewire.wire.pauses import pause
from tapewire.wire.replies import ModelVariable

# Gives the context's tensor of a name.
Finder: TypeAlias = Callable[[str], Capture]


class Definition(Traceable):
    """A function's parameters, captures and callees, whatever it is written in. It may call those `known`."""

    def __init__(
        self,
        source: commands.Function,
        find: Finder,
        known: Mapping[str, "Definition"],
        replicas: int = 0,
        chunk_bytes: int = MOST_CHUNK_BYTES,
    ) -> None:
        self.source = source
        self.replicas = replicas
        self.params = [commands.Param(name=p) if isinstance(p, str) else p for p in source.params]
        self.param_names = [param.name for param in self.params]
        if len(set(self.param_names)) != len(self.params):
            raise InvalidArgumentError(f"'params' holds a name twice: {shown(self.param_names)}.")
        self.callees: dict[str, Definition] = {}
        # Whether masks have been seen to mend one of its answers, so that later ones use them from the start.
        self.needs_masks = False
        self.named: dict[str, Capture] = {}
        draws = self._bind(find, known)
        self.gradient = None if source.gradient is None else self._callee(source.gradient, known)
        self.tangent = None if source.tangent is None else self._callee(source.tangent, known)
        self.depth: int = 1 + max((callee.depth for callee in self.callees.values()), default=0)
        if self.depth > FIXED.max_call_depth:
            raise InvalidArgumentError(f"calls nest deeper than {FIXED.named('max_call_depth')}.")
        inherited = [capture for callee in self.callees.values() for capture in callee.captures]
        super().__init__(source.name, [*self.named.values(), *inherited, *[STREAM] * draws], chunk_bytes)
        self.functions = dict(self.callees)
        self.collective |= any(callee.collective for callee in self.callees.values()) or any(
            isinstance(command, commands.Op) and command.op in COLLECTIVES for command in source.body or ()
        )
        if self.gradient is not None and len(self.gradient.params) <= len(self.params):
            raise InvalidArgumentError(
                f"the gradient {self.gradient.name!r} must take the {len(self.params)} input(s), then the output "
                f"gradients, but it has {len(self.gradient.params)} parameter(s)."
            )
        if self.tangent is not None and len(self.tangent.params) != 2 * len(self.params):
            raise InvalidArgumentError(
                f"the tangent {self.tangent.name!r} must take the {len(self.params)} input(s), then their tangents, "
                f"but it has {len(self.tangent.params)} parameter(s)."
            )

    def dtype_of(self, position: int) -> str | None:
        return self.params[position].dtype if position < len(self.params) else None

    def custom_rules(self, returns: int) -> CustomRules | None:
        gradient = None if self.gradient is None else custom_gradient(self, self.gradient, returns)
        tangent = None if self.tangent is None else custom_tangent(self, self.tangent, returns)
        rules = CustomRules(gradient, tangent, bool(self.source.checkpoint))
        return rules if any(rules) else None

    @functools.cached_property
    def nbytes(self) -> int:
        """About what its text takes as Python objects."""
        return 4 * len(msgspec.json.encode(self.source))

    def variables(self) -> list[ModelVariable] | None:
        """Those that came with it, if it was imported."""
        return None

    def calls(self, name: str) -> bool:
        return name in self._reached

    @functools.cached_property
    def _reached(self) -> set[str]:
        return set(self.callees).union(*(callee._reached for callee in self.callees.values()))

    def widened(self) -> "Definition":
        """The same function, with its float parameters free to be float64."""
        params = [msgspec.structs.replace(p, dtype=None) if "float" in (p.dtype or "") else p for p in self.params]
        if params == self.params:
            return self
        return self.with_source(msgspec.structs.replace(self.source, params=params))

    def with_source(self, source: commands.Function) -> Self:
        """Another function, which takes from outside what this one does."""

        def find(name: str) -> Capture:
            if name not in self.named:
                raise NotFoundError(f"there is no tensor {shown(name)}.")
            return self.named[name]

        return type(self)(source, find, self.callees, self.replicas, self.chunk_bytes)

    def emit(self, trace: Trace) -> tuple[list[Handle], Any]:
        try:
            check_arguments(self.params, [argument.spec for argument in trace.arguments])
            return self._trace(trace, dict(zip(self.param_names, trace.arguments, strict=True)))
        except TapewireError as error:
            raise (error.within(f"function {self.name!r}") if self.name else error) from None

    def _bind(self, find: Finder, known: Mapping[str, "Definition"]) -> bool:
        """Fills `named` and `callees` with what it takes from outside, and says whether it draws random numbers."""
        raise NotImplementedError

    def _trace(self, trace: Trace, given: Mapping[str, Handle]) -> tuple[list[Handle], Any]:
        raise NotImplementedError

    def _callee(self, name: str, known: Mapping[str, "Definition"]) -> "Definition":
        if name == self.source.name or (name in known and known[name].calls(self.source.name)):
            raise InvalidArgumentError(f"calling {name!r} would be recursion, which is refused; use While or Scan.")
        if name not in known:
            raise NotFoundError(f"there is no function {shown(name)}{suggestion(name, known)}")
        self.callees[name] = known[name]
        return known[name]

    def check_early(self) -> None:
        """With every shape declared, faults that depend on shapes are found now, and not at the first call."""
        params: list[Any] = self.params
        # With replicas, a declaration does not say whether the argument will be parallel.
        if self.replicas or any(p.shape is None or None in p.shape for p in params):
            return
        faults = []
        # An undeclared dtype can only be guessed. A fault that is the same for two guesses is not due to that.
        for guess in ("float64", "float32"):
            try:
                self.specialised(tuple(spec(DTYPES[p.dtype or guess], p.shape) for p in params))
                return
            except UnknownValueError:  # its shapes follow from values, which come with the call
                return
            except TapewireError as error:
                faults.append(error)
        if faults[0].detail == faults[1].detail:
            raise faults[0]


class BodyDefinition(Definition):
    """A function that was given as commands."""

    def _bind(self, find: Finder, known: Mapping[str, Definition]) -> bool:
        draws = False
        for name in self.param_names:
            commands.check_id(name, "parameter name")
        for place, command, names in outside_names(self.source, self.param_names):
            pause()
            with located(place):
                if isinstance(command, commands.Op):
                    op = public_op(command.op)
                    with located(op.name):
                        attrs = check_call(op, len(command.inputs) + (op.name in CONTROL_OPS), command.attrs or {})
                    draws |= op.draws and attrs["seed"] is None
                    for attr, value in attrs.items():
                        if op.attrs[attr].type == "function":
                            self._callee(value, known)
                self.named |= {name: find(name) for name in names}
        return draws

    def _trace(self, trace: Trace, given: Mapping[str, Handle]) -> tuple[list[Handle], Any]:
        outside = Names()
        for name, capture in self.named.items():
            outside.bind(name, trace.local(capture))
        stabilizer = trace.stabilizer
        rules = ReplicaRules(self.replicas, parallel_draws=any(x.spec.shards for x in given.values()), in_body=True)
        interpreter = Interpreter(stabilizer, Names(parent=outside), trace, rules)
        for name, handle in given.items():
            interpreter.names.bind(name, handle)
        body = self.source.body or ()
        for index, (command, sources) in enumerate(zip(body, future_sources(body), strict=True)):
            pause()
            with located(f"command {index}"):
                with stabilizer.paused() if isinstance(command, commands.Derivative) else nullcontext():
                    run_through(run_command(interpreter, command))
                if isinstance(command, commands.Tape | commands.Watch | commands.Pause | commands.Resume):
                    stabilizer.forget()
                for name in filter(interpreter.names.by_id.__contains__, sources):
                    stabilizer.seal(interpreter.names.tensor(name))
        return [interpreter.names.tensor(name) for name in self.source.returns or ()], None
