"""A request for derivatives from a tape. Tape commands and `/grad` both come down to these."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tapewire.executor.ops.connectivity import OpLog, explain_null
from tapewire.executor.ops.spec import Spec, derivative_spec
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.masks.step import Mode
from tapewire.gradients.transforms.jacobians import Differentiator
from tapewire.wire.replies import NullReason

Kind = Literal["gradient", "jacobian", "jvp", "hessian", "hvp"]


class DerivativeQuery(NamedTuple):
    """Which derivative, of which targets, for which sources. Its answers are a flat list, where None is a null."""

    kind: Kind
    tape: OpLog
    targets: Sequence[Handle]
    sources: Sequence[Handle]
    # For a jvp or an hvp: the tensors that move, and how.
    moved: Sequence[Handle] = ()
    tangents: Sequence[Handle] = ()
    # For a Jacobian: "forward", "reverse" or "auto".
    direction: str = "auto"

    def specs(self) -> list[Spec]:
        """Of the answers."""
        if self.kind == "jacobian":
            return [derivative_spec(self.targets[0].spec, x.spec) for x in self.sources]
        if self.kind == "hessian":
            return [derivative_spec(self.targets[0].spec, a.spec, b.spec) for a in self.sources for b in self.sources]
        return [x.spec for x in (self.targets if self.kind == "jvp" else self.sources)]

    def trace(self, dispatcher: Dispatcher, chunk_bytes: int, mode: Mode = Mode.MASKED) -> list[Handle | None]:
        """Issues the ops of the answers, through a dispatcher that traces."""
        of_tape, targets, sources = Differentiator(dispatcher, self.tape, mode, chunk_bytes), self.targets, self.sources
        match self.kind:
            case "gradient":
                return of_tape.gradient(targets, sources)
            case "jacobian":
                return of_tape.jacobian(targets[0], sources, self.direction)
            case "jvp":
                return of_tape.jvp(targets, self.moved, self.tangents)
            case "hessian":
                return of_tape.hessian(targets[0], sources)
            case "hvp":
                return of_tape.hvp(targets[0], sources, self.moved, self.tangents)

    def explain(self, position: int, found: Sequence[object]) -> NullReason:
        """Why the answer at this position is null."""
        targets, sources = self.targets, self.sources
        if self.kind == "jvp":
            targets = [targets[position]]
        elif self.kind == "hessian":
            row, column = divmod(position, len(sources))
            sources = [sources[row if found[row * (len(sources) + 1)] is None else column]]
        else:
            sources = [sources[position]]
        keys = [target.key for target in targets]
        reasons = [explain_null(self.tape.entries, keys, s.key, s.spec, self.tape.watches(s.key)) for s in sources]
        return max(reasons, key=lambda why: why.reason == "cut", default=NullReason("unrelated", "there is no source."))
