"""One evaluation of a formula: its names, and what the files of this folder share."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tapewire.executor.ops.spec import Spec
from tapewire.frontends.formula.flow import Flows, Later
from tapewire.frontends.formula.lowering.arithmetic import Arithmetic
from tapewire.frontends.formula.lowering.host import Body, Host
from tapewire.frontends.formula.lowering.values import ABSENT
from tapewire.frontends.formula.syntax import Block, Program, SyntaxNode
from tapewire.wire.errors import ResourceExhaustedError
from tapewire.wire.limits import FIXED

# A jump is kept in names that no formula can spell, so that branches and loops carry it like any other value. The rest
# of the turn is skipped after any jump, the loop is left after `break` or `return`, and `return` sets the result.
SKIPPING, LEAVING, RESULT = "(skipping)", "(leaving)", "(result)"
NO_JUMP = {SKIPPING: False, LEAVING: False, RESULT: ABSENT}


class Frame:
    """The names of the formula, or of one call of a function. Each open branch or turn writes to a layer of its own."""

    def __init__(self, names: Mapping[str, Any], parent: "Frame | None", closed_over: Collection[str] = ()) -> None:
        self._layers: list[dict[str, Any]] = [{**NO_JUMP, **names}]
        self.parent = parent
        # The names that its functions read, and so must outlast every branch and loop.
        self.closed_over = closed_over

    def own(self, name: str) -> Any:
        for layer in reversed(self._layers):
            if name in layer:
                return layer[name]
        return ABSENT

    def find(self, name: str) -> Any:
        found = self.own(name)
        return self.parent.find(name) if found is ABSENT and self.parent is not None else found

    def update(self, names: Mapping[str, Any]) -> None:
        self._layers[-1].update(names)

    @contextmanager
    def layer(self) -> Iterator[dict[str, Any]]:
        """What the block assigns goes to this dict, and is undone at its end."""
        self._layers.append({})
        try:
            yield self._layers[-1]
        finally:
            self._layers.pop()


class State:
    """`Evaluation` fills in the last four methods, through which branches and loops run the code inside them."""

    def __init__(self, program: Program, host: Host, names: Mapping[str, Any]) -> None:
        self.program, self.host = program, host
        self.arithmetic = Arithmetic(host, list(names.values()))
        host.node = program.statements[-1]
        self.flows = Flows()
        self.frame = Frame(names, None)
        self.open_loops = 0
        self._open_bodies = 0

    @property
    def in_body(self) -> bool:
        return self._open_bodies > 0

    @contextmanager
    def inside(self, body: Body) -> Iterator[None]:
        if self._open_bodies >= FIXED.max_block_depth:
            raise ResourceExhaustedError(
                f"loops, branches and transforms nest deeper than {FIXED.named('max_block_depth')}."
            )
        node = self.host.node
        self._open_bodies += 1
        try:
            with self.host.inside(body):
                yield
        finally:
            self._open_bodies -= 1
            self.host.node = node

    @contextmanager
    def opened(self, arguments: Sequence[Spec] = ()) -> Iterator[Body]:
        body = self.host.open(arguments)
        with self.inside(body):
            yield body

    @contextmanager
    def within(self, frame: Frame) -> Iterator[None]:
        outer, self.frame = self.frame, frame
        try:
            yield
        finally:
            self.frame = outer

    def is_live(self, name: str, later: Later) -> bool:
        return name in NO_JUMP or name in self.frame.closed_over or later.reads(self.flows, name)

    def evaluate(self, node: SyntaxNode) -> Any:
        raise NotImplementedError

    def run(self, block: Block, later: Later) -> None:
        raise NotImplementedError

    def assign(self, target: SyntaxNode, value: Any) -> None:
        raise NotImplementedError

    def step(self) -> None:
        """Counts work that the length of the text does not bound."""
        raise NotImplementedError
