"""What a driver needs from the service that it runs in."""

from collections.abc import Sequence
from typing import Protocol

from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.kernels import Budget
from tapewire.gradients.functions.definition import Definition
from tapewire.gradients.functions.tracing import ConcreteFunction, Traceable
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InvalidArgumentError
from tapewire.wire.replies import Progress


class Host(Protocol):
    """Its methods are called on the driver's thread. `pause()` there ends a driver that is no longer wanted."""

    function: Definition
    # The values of its parameters, and of what it captured.
    arguments: Sequence[Array]
    captured: Sequence[Array]
    budget: Budget

    @property
    def cores(self) -> int:
        """How many threads may work for it between two of its pauses."""

    def plan(self, work: Traceable, extras: Sequence[Spec]) -> ConcreteFunction:
        """Traces work that takes the function's arguments, and then tensors with these specs."""

    def reserve(self, what: str, nbytes: int) -> None:
        """Counts memory against the limits until the driver ends, or refuses it."""

    def report(self, progress: Progress) -> None:
        """It is cheap, and may be called at every step."""


class BadStartError(InvalidArgumentError):
    """The value or the gradient is not finite at the start. The service finds out where."""
