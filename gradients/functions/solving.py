"""The ops Ode, Root, Minimize and Integrate: a solver around a function, whose further arguments follow its own."""

from collections.abc import Sequence
from typing import Any

from tapewire.executor.ir.graph_ops import graph_of
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.functions.tracing import STREAM, Trace, Traceable
from tapewire.gradients.implicit.closures import Closure
from tapewire.gradients.implicit.ode import OdeOptions, ode
from tapewire.gradients.implicit.quadrature import integrate
from tapewire.gradients.implicit.roots import minimize, root
from tapewire.wire.errors import InvalidArgumentError

# With the inputs that each takes before its function's further arguments.
SOLVERS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "Ode": (ode, ("y0", "t")),
    "Root": (root, ("x0",)),
    "Minimize": (minimize, ("x0",)),
    "Integrate": (integrate, ("a", "b")),
}


class SolverFunction(Traceable):
    """One of those ops, with its function and its options."""

    def __init__(self, function: Traceable, name: str, *options: Any) -> None:
        super().__init__(name, function.captures, function.chunk_bytes)
        self._function = function
        self._options = [OdeOptions(*options)] if options else []

    def emit(self, trace: Trace) -> tuple[list[Handle], Any]:
        solver, names = SOLVERS[self.name]
        own, further = trace.arguments[: len(names)], trace.arguments[len(names) :]
        if len(own) < len(names):
            raise InvalidArgumentError(f"{self.name}: takes {' and '.join(names)} first, but {len(own)} input(s) came.")

        def tracing(specs: Sequence[Spec]) -> Closure:
            ask = trace.asking(self, [*[None] * len(specs), *further])
            call = self._function.specialised((*specs, *(x.spec for x in further)), ask)
            if call.written_variables() or STREAM in self.captures:
                raise InvalidArgumentError(
                    f"{self.name}: {self._function.name!r} writes a variable or draws without a seed, but a solver "
                    "needs it to give the same result each time."
                )
            return Closure(graph_of(call.bound), [*further, *trace.values()])

        return [solver(trace.dispatcher, tracing, *own, *self._options, self.name.lower())], None
