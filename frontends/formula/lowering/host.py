"""Where a formula's ops go."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from tapewire.executor.ops.notation import Operand
from tapewire.executor.ops.spec import Spec
from tapewire.frontends.formula.syntax import SyntaxNode
from tapewire.wire.dtypes import Array


@dataclass
class Body:
    """A side of a branch, a turn of a loop, or a function under a transform. It may read any tensor made outside it."""

    arguments: list[Any]
    # The host's own record of it.
    scope: Any = None
    results: list[Any] = field(default_factory=list)


class Host:
    """A trace on the service, or the client. One that takes only plain formulas need not go beyond `observe`."""

    # The context's functions that the formula calls.
    functions: Collection[str] = ()
    # The piece whose ops are being issued.
    node: SyntaxNode

    def tensor(self, literal: Any) -> Any:
        raise NotImplementedError

    def constant(self, array: Array) -> Any:
        raise NotImplementedError

    def observe(self, node: SyntaxNode, value: Any, operands: Sequence[Any]) -> Any:
        """Sees each node's value, and gives it back."""
        return value

    def call(self, name: str, arguments: Sequence[Any]) -> Sequence[Operand]:
        """One of `functions`."""
        raise NotImplementedError

    def require(self, ok: Operand, why: str) -> None:
        """Has the formula fail, as it runs, unless the scalar is true."""
        raise NotImplementedError

    def open(self, arguments: Sequence[Spec]) -> Body:
        raise NotImplementedError

    def inside(self, body: Body) -> AbstractContextManager[None]:
        """The block's ops go to the body. It may be entered again."""
        raise NotImplementedError

    def runs_over(self, arguments: Sequence[Operand], sources: Sequence[Operand]) -> None:
        """Notes that these arguments of a body are the rows of those tensors, or count up from them."""
        raise NotImplementedError

    def follows_data(self, x: Operand) -> bool:
        """Whether it follows from counters and from inputs that are not differentiated, and from nothing else."""
        raise NotImplementedError

    def branch(self, condition: Operand, then: Body, otherwise: Body) -> list[Any]:
        raise NotImplementedError

    def scan(self, body: Body, carries: Sequence[Operand], rows: Sequence[Operand]) -> list[Any]:
        """The body takes the carries and a row of each of the others, and gives the next carries.

        Any further results are stacked, and follow the last carries.
        """
        raise NotImplementedError

    def repeat(self, body: Body, carries: Sequence[Operand]) -> list[Any]:
        """Replaces the carries by the body's results, while the first is true."""
        raise NotImplementedError

    def each(self, body: Body, rows: Sequence[Operand], at_once: bool) -> list[Any]:
        """The body's results for each row, stacked. Unless `at_once`, the host may take the rows in turn."""
        raise NotImplementedError

    def derivative(self, body: Body, x: Operand, order: int) -> Any:
        """The Jacobian, or the Hessian, of a body of one argument and one result."""
        raise NotImplementedError

    def solve(
        self, name: str, trace: Callable[[Sequence[Spec]], Body], given: Sequence[Operand], options: Mapping[str, Any]
    ) -> Any:
        """`trace` gives the solver's function for arguments of some specs."""
        raise NotImplementedError
