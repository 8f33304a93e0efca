"""Turns anything that can issue ops into a graph, once per signature.

What a function uses from its context (tensors, variables, the random stream) are its captures. They are
further inputs of its graph, and the new values of those it writes are further outputs. So a graph is pure,
and a call writes all its variables or none.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from tapewire.executor.compiler.passes.stable.stabilizer import Stabilizer
from tapewire.executor.ir.graph import CACHED, Graph
from tapewire.executor.ir.graph_ops import bind_call
from tapewire.executor.ops.random import KEY, NEXT_DRAW
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import Spec
from tapewire.executor.overhead import Cache
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.executor.runtime.handles import Handle, ResourceVariable, new_key
from tapewire.executor.runtime.runs import Updates
from tapewire.gradients.functions.static import Ask, AskingTracer, Interview, Question, Reading, read
from tapewire.gradients.transforms.batching.chunks import MOST_CHUNK_BYTES
from tapewire.gradients.transforms.custom import CustomRules
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import FailedPreconditionError, NotFoundError, shown

Capture: TypeAlias = Handle | ResourceVariable
Signature: TypeAlias = tuple[Spec, ...]

# Captured by whatever draws without a seed. Each call from outside gives it a fresh key.
STREAM = ResourceVariable("(random stream)", Handle(KEY, new_key()), trainable=False)

T = TypeVar("T", bound="Traceable")

_PLANS_PER_FUNCTION = 32


class Environment(Protocol):
    """What an interpreter needs from the context it runs in, or from the trace that stands in for one."""

    # The most that a batch of slices, in a Map or a Jacobian, may take.
    chunk_bytes: int

    def function(self, name: str) -> "Traceable": ...

    def local(self, capture: Capture) -> Capture:
        """What stands for a function's capture here."""

    def draw(self) -> Handle:
        """The next key of the random stream."""

    def asking(self, function: "Traceable", arguments: Sequence[Handle | None]) -> Ask:
        """What answers the function's questions, for a call on these arguments. None is one that is not known."""

    def adopt(self, array: Array) -> Handle: ...

    def captured_keys(self) -> Iterable[int]:
        """Of all the tensors and variables that functions hold."""

    def keep(self, identity: BoundOp, source: Handle) -> Handle:
        """A copy that belongs to the context, and so outlasts the scope that asks for it."""

    def require(self, what: str, nbytes: int, leaving: Sequence[Handle]) -> None: ...


class Trace:
    """A graph under construction, with a stand-in for each capture. `ask` gives the values that decide shapes."""

    def __init__(
        self,
        signature: Sequence[Spec],
        captures: Sequence[Capture],
        functions: Mapping[str, "Traceable"] | None = None,
        chunk_bytes: int = MOST_CHUNK_BYTES,
        ask: Ask | None = None,
        ahead: Sequence[Reading] = (),
    ) -> None:
        self.chunk_bytes = chunk_bytes
        self._interview = Interview(ask, ahead)
        self.tracer = AskingTracer(self._interview)
        self.dispatcher = Dispatcher(self.tracer)
        # For a function's own ops, as its caller wrote them.
        self.stabilizer = Stabilizer(self.tracer)
        self.arguments = [self.tracer.placeholder(spec) for spec in signature]
        self._functions = functions or {}
        self._first = {capture: self.tracer.placeholder(capture.spec) for capture in captures}
        self._locals = {
            capture: ResourceVariable(capture.name, first, capture.trainable, capture.mirrored)
            if isinstance(capture, ResourceVariable)
            else first
            for capture, first in self._first.items()
        }
        inputs = enumerate([*self.arguments, *self._first.values()])
        self._interview.positions = {x: i for i, x in inputs if x is not self._first.get(STREAM)}

    def asking(
        self,
        function: "Traceable",
        arguments: Sequence[Handle | None],
        in_loop: bool = False,
        tracer: AskingTracer | None = None,
    ) -> Ask:
        """In a loop, a variable may have another value at each turn. `tracer` is that of a body within this trace."""

        def ask(question: Question) -> Array | None:
            captures = map(self.local, function.captures)
            inputs = [*arguments, *(None if in_loop and type(x) is ResourceVariable else value_of(x) for x in captures)]
            known = [x for i in question.positions if (x := inputs[i]) is not None]
            if len(known) < len(question.positions):
                return None
            return (tracer or self.tracer).result(question.graph, known)

        return ask

    def specialised(self, function: "Traceable", arguments: Sequence[Handle]) -> "ConcreteFunction":
        return function.specialised(tuple(x.spec for x in arguments), self.asking(function, arguments))

    def function(self, name: str) -> "Traceable":
        if name not in self._functions:
            raise NotFoundError(f"there is no function {shown(name)}.")
        return self._functions[name]

    def local(self, capture: Capture) -> Capture:
        if capture is STREAM and capture not in self._locals:
            raise FailedPreconditionError("this trace has no random stream to draw from.")
        return self._locals[capture]

    def draw(self) -> Handle:
        stream = self.local(STREAM)
        assert isinstance(stream, ResourceVariable)
        key = stream.value
        stream.advance(self.dispatcher.op("AddV2", key, NEXT_DRAW))
        return key

    def captured_keys(self) -> Iterable[int]:
        return (local.key for local in self._locals.values())

    def adopt(self, array: Array) -> Handle:
        return self.dispatcher.constant(array)

    def keep(self, identity: BoundOp, source: Handle) -> Handle:
        return self.tracer.apply(identity, [source])[0]

    def require(self, what: str, nbytes: int, leaving: Sequence[Handle]) -> None:
        """Memory is checked when the graph is called."""

    def values(self) -> list[Handle]:
        """Of all the captures, as of now."""
        return [value_of(local) for local in self._locals.values()]

    def written(self) -> list[int]:
        pairs = zip(self.values(), self._first.values(), strict=True)
        return [i for i, (value, first) in enumerate(pairs) if value is not first]

    def finish(self, results: Sequence[Handle], custom: Any = None, facts: Any = None) -> "ConcreteFunction":
        written, values = self.written(), self.values()
        graph = self.tracer.graph([*results, *(values[i] for i in written)])
        updates = tuple((len(self.arguments) + i, len(results) + k) for k, i in enumerate(written))
        bound, readings = bind_call(graph, custom), self._interview.readings
        return ConcreteFunction(bound, list(self._first), len(results), written, updates, facts, readings)

    def call(self, function: "Traceable", arguments: Sequence[Handle]) -> list[Handle]:
        return self.specialised(function, arguments).issue(self.dispatcher, arguments, self)


def value_of(capture: Capture) -> Handle:
    return capture.value if isinstance(capture, ResourceVariable) else capture


class ConcreteFunction(NamedTuple):
    """A function for one signature. Its bound op takes the arguments, then the captures."""

    bound: BoundOp
    captures: Sequence[Capture]
    returns: int
    # The captures whose new values follow the returned ones.
    written: Sequence[int]
    updates: Updates
    # Whatever else the tracing found out.
    facts: Any = None
    # The values that decided its shapes. It holds for no others.
    readings: Sequence[Reading] = ()

    @property
    def graph(self) -> Graph:
        graph: Graph = self.bound.attrs["graph"]
        return graph

    def forget(self) -> None:
        self.bound.notes.clear()
        self.graph.forget()

    def written_variables(self) -> list[ResourceVariable]:
        written = (self.captures[i] for i in self.written)
        return [capture for capture in written if isinstance(capture, ResourceVariable) and capture is not STREAM]

    def issue(self, dispatcher: Dispatcher, arguments: Sequence[Handle], where: Environment) -> list[Handle]:
        captures = list(map(where.local, self.captures))
        outputs = dispatcher.apply(self.bound, [*arguments, *map(value_of, captures)], self.updates)
        return self.write_back(outputs, captures)

    def write_back(self, outputs: list[Handle], captures: Sequence[Capture]) -> list[Handle]:
        """Gives the variables among the captures their new values. The other outputs are the results."""
        for i, value in zip(self.written, outputs[self.returns :], strict=True):
            variable = captures[i]
            assert isinstance(variable, ResourceVariable)
            variable.advance(value)
        return outputs[: self.returns]


class _Variant(NamedTuple):
    """Tells apart the plans of one signature that were traced with different answers."""

    signature: Signature
    serial: int


class Traceable:
    """A function, or something made of functions. A subclass says how to `emit` its ops; this caches their graphs."""

    def __init__(self, name: str, captures: Sequence[Capture], chunk_bytes: int = MOST_CHUNK_BYTES) -> None:
        self.name = name
        self.chunk_bytes = chunk_bytes
        # Tells it from an earlier function of the same name, without keeping that alive.
        self.serial = new_key()
        self.captures = list(dict.fromkeys(captures))
        self.functions: dict[str, Traceable] = {}
        # Whether it, or a function that it calls, is written for replicas: it has a collective or a mirrored variable.
        self.collective = any(isinstance(capture, ResourceVariable) and capture.mirrored for capture in captures)
        # By signature; or, for those that have readings, by a `_Variant`.
        self.plans: Cache[Hashable, ConcreteFunction] = Cache(_PLANS_PER_FUNCTION)
        # The captures' keys when the plans were made. A variable's changes with `trainable`, as a plan's tapes must.
        self._keys = [capture.key for capture in self.captures]
        # The loops, branches and evaluations that are built on this function.
        self.uses: Cache[Any, Any] = Cache(_PLANS_PER_FUNCTION)

    def forget(self) -> None:
        """Empties its caches, which are cycles."""
        self.uses.forget()
        self.plans.forget()

    def dtype_of(self, position: int) -> str | None:
        """The dtype that this argument is declared to have."""
        return None

    def emit(self, trace: Trace) -> tuple[list[Handle], Any]:
        """Issues the ops on `trace.arguments`, and gives the results and any facts about them."""
        raise NotImplementedError

    def custom_rules(self, returns: int) -> CustomRules | None:
        return None

    def derived(self, kind: Callable[..., T], *arguments: Any) -> T:
        """`kind(self, *arguments)`, made once, so that its plans are too."""
        key = (kind, *arguments)
        found: T = self.uses.get(key) or self.uses.add(key, kind(self, *arguments))
        return found

    def specialised(self, signature: Signature, ask: Ask | None = None) -> ConcreteFunction:
        """Without `ask`, no input's value is known."""
        if (keys := [capture.key for capture in self.captures]) != self._keys:
            self.plans.forget()
            self._keys, self.plans = keys, Cache(_PLANS_PER_FUNCTION)
        plans = self.plans  # the keys may change while the trace is paused
        readings: list[Reading] = []
        if (found := plans.get(signature) or _agreeing(plans, signature, ask, readings)) is None:
            trace = Trace(signature, self.captures, self.functions, self.chunk_bytes, ask, readings)
            with closing(trace.stabilizer):
                results, facts = self.emit(trace)
            found = trace.finish(results, self.custom_rules(len(results)), facts)
            found = plans.add(_Variant(signature, new_key()) if found.readings else signature, found)
            found.graph.notes[CACHED] = True
        return found


def _agreeing(
    plans: Cache[Hashable, ConcreteFunction], signature: Signature, ask: Ask | None, readings: list[Reading]
) -> ConcreteFunction | None:
    """The plan whose questions all get the same answers again. What is asked on the way is added to `readings`.

    Tracing is deterministic, so the plans that have had the same answers so far ask the same question next.
    """
    left = [(key, plan) for key, plan in plans.items() if type(key) is _Variant and key.signature == signature]
    while left:
        (key, first), asked = left[0], len(readings)
        if asked == len(first.readings):
            return plans.get(key) or first
        readings.append(read(ask, first.readings[asked].question))
        left = [(key, plan) for key, plan in left if plan.readings[asked].agrees(readings[-1])]
    return None
