"""Where a gradient can flow through recorded ops, and why it cannot.

The service asks this of its tapes. The client asks it of its own notes, so it knows a null without waiting.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import msgspec

from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import Spec
from tapewire.wire.pauses import paced
from tapewire.wire.replies import NullReason


class Entry(msgspec.Struct, gc=False):
    """One op as a tape saw it. Tensors appear by their keys, so an entry keeps alive only what it has `saved`."""

    bound: BoundOp
    # A bit for each watched input that a gradient can reach from the outputs.
    differentiable_inputs: int
    inputs: Sequence[int]
    outputs: Sequence[int]
    # On the service, if a gradient can pass: the op's `BoundRule`, and the tensors that this will need.
    rule: Any = None
    saved: Sequence[Any] = ()


class OpLog:
    """The ops that touched watched tensors, in order. A negative key is a trainable variable's."""

    def __init__(
        self, entries: list[Entry] | None = None, seen: dict[int, bool] | None = None, watches_variables: bool = True
    ) -> None:
        self.watches_variables = watches_variables
        self.entries = entries or []
        # True for a tensor that a gradient can leave; False for one that only descends from such a one.
        self.seen = seen or {}

    def watches(self, key: int) -> bool:
        return (key < 0 and self.watches_variables) or self.seen.get(key, False)

    def follow(self, bound: BoundOp, inputs: Sequence[int], outputs: Sequence[int]) -> int | None:
        """Marks an op's outputs, and gives its entry's bits; or None if it needs no entry."""
        seen = self.seen
        differentiable, bit = None, 1
        for key in inputs:
            state = (key < 0 and self.watches_variables) or seen.get(key)
            if state is not None:
                differentiable = (differentiable or 0) | (state and bit)
            bit <<= 1
        if differentiable is not None:
            differentiable &= bound.differentiable_inputs
            for key in outputs:
                seen[key] = differentiable != 0
        return differentiable

    def note(self, bound: BoundOp, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Adds an entry that keeps nothing."""
        if (differentiable := self.follow(bound, inputs, outputs)) is not None:
            self.entries.append(Entry(bound, differentiable, inputs, outputs))


def upstream(entries: Sequence[Entry], targets: Iterable[int]) -> set[int]:
    """The keys that the targets' gradients reach."""
    reached = set(targets)
    for entry in paced(reversed(entries)):
        if not reached.isdisjoint(entry.outputs):
            for i, key in enumerate(entry.inputs):
                if entry.differentiable_inputs >> i & 1:
                    reached.add(key)
    return reached


def explain_null(
    entries: Sequence[Entry], targets: Collection[int], source: int, spec: Spec, watched: bool
) -> NullReason:
    if not spec.is_float:
        return NullReason("integer", f"the source is {spec.dtype}, and only floats have gradients.")
    if not watched:
        return NullReason("not_watched", "the tape was not watching the source, or anything it came from.")
    # For each tensor computed from the source, the first op on the way that lets no gradient through.
    cut_at: dict[int, BoundOp | None] = {source: None}
    for entry in entries:
        cuts = [
            cut_at[key] or (None if entry.differentiable_inputs >> i & 1 else entry.bound)
            for i, key in enumerate(entry.inputs)
            if key in cut_at
        ]
        if cuts:
            cut_at.update(dict.fromkeys(entry.outputs, None if None in cuts else cuts[0]))
    for target in targets:
        if bound := cut_at.get(target):
            name = bound.op.name.lstrip("_")
            why = "whose result is not a float" if bound.op.differentiable else "which is not differentiable"
            if bound.op.differentiable and any(result.is_float for result in bound.outputs):
                why = "which passes no gradient to that input"
            return NullReason("cut", f"the path from the source is cut at {name}, {why}.", name)
    return NullReason("unrelated", "the targets were not computed from the source while the tape recorded.")
