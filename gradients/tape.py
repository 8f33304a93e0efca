"""A tape: the record of ops on watched tensors, with only what their gradient rules will need."""

from collections.abc import Iterable, Sequence

from tapewire.executor.ops.connectivity import Entry, OpLog
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.registry import ENTRY_BYTES, bind_rule
from tapewire.wire.pauses import paced, pause


class GradientTape(OpLog):
    """Records the ops that touch watched tensors, for `backward.py` to walk in reverse.

    A dispatcher calls `record` after each op. The tape holds the large tensors that it saved, until `release`.
    """

    def __init__(self, persistent: bool = False, watches_variables: bool = True) -> None:
        super().__init__(watches_variables=watches_variables)
        self.persistent = persistent
        self.paused = False
        self.spent = False
        # Roughly the bytes recorded since the last sweep, plus those that survived it.
        self.weight = 0
        # As of the last sweep, the kept bytes that no buffer accounts for.
        self.small_bytes = 0
        self.keeps_large = False

    def watch(self, handle: Handle) -> None:
        self.seen[handle.key] = True

    def record(self, bound: BoundOp, inputs: list[Handle], outputs: list[Handle]) -> None:
        """It runs for every op, and on one or two items a plain loop is twice as quick as a comprehension."""
        input_keys, output_keys = [], []
        for handle in inputs:
            input_keys.append(handle.key)
        for handle in outputs:
            output_keys.append(handle.key)
        differentiable = self.follow(bound, input_keys, output_keys)
        if differentiable:
            rule = bind_rule(bound, differentiable)
            saved = []
            for i in rule.kept_inputs:
                saved.append(inputs[i])
            for k in rule.kept_outputs:
                saved.append(outputs[k])
            if rule.keeps_large:
                self.keeps_large = True
                for handle in saved:
                    handle.hold()
            self.entries.append(Entry(bound, differentiable, input_keys, output_keys, rule, saved))
            self.weight += rule.weight
        elif differentiable is not None:  # kept only to explain why a gradient is null
            self.entries.append(Entry(bound, 0, input_keys, output_keys))
            self.weight += ENTRY_BYTES

    def take_entries(self) -> list[Entry]:
        """Spends the tape. The caller must now release the entries."""
        entries, self.entries, self.seen = self.entries, [], {}
        self.spent, self.weight, self.small_bytes = True, 0, 0
        return entries

    def close(self) -> None:
        release(self.take_entries())


def release(entries: Iterable[Entry]) -> None:
    for entry in entries:
        if entry.rule and entry.rule.keeps_large:
            for handle in entry.saved:
                handle.drop()


def sweep(tapes: Sequence[GradientTape], named: Iterable[int]) -> None:
    """Forgets the entries that can no longer lie on the way to any target.

    The tapes are swept together, as one's backward pass may hand what it kept to another.
    """
    live, known = set(named), -1
    while len(live) != known:
        known = len(live)
        for tape in tapes:
            pause()
            for entry in paced(reversed(tape.entries)):
                if not live.isdisjoint(entry.outputs):
                    live.update(entry.inputs, entry.outputs)
        if len(tapes) == 1:
            break
    for tape in tapes:
        pause()
        kept, dead = list[Entry](), list[Entry]()
        for entry in paced(tape.entries):
            (dead if live.isdisjoint(entry.outputs) else kept).append(entry)
        weight = sum(entry.rule.weight if entry.rule else ENTRY_BYTES for entry in paced(kept))
        small_bytes = sum(ENTRY_BYTES + (entry.rule.small_bytes if entry.rule else 0) for entry in paced(kept))
        seen = {key: flows for key, flows in paced(tape.seen.items()) if key in live} if dead else tape.seen
        tape.entries, tape.seen, tape.weight, tape.small_bytes = kept, seen, weight, small_bytes
        release(dead if tape.keeps_large else ())
