"""A tape: the record of ops on watched tensors, with only what their gradient rules will need."""

from collections.abc import Iterable, Sequence

from tapewire.executor.handles import Handle
from tapewire.executor.ops.flow import Entry, Trail
from tapewire.executor.ops.record import Site
from tapewire.gradients.registry import recipe_for


class Tape(Trail):
    """An entry's last field is None if no gradient passes through it, else its recipe and kept tensors."""

    def __init__(self, persistent: bool = False) -> None:
        super().__init__()
        self.persistent = persistent
        self.paused = False
        self.spent = False
        # Roughly the bytes recorded since the last sweep, plus those that survived it.
        self.weight = 0

    def watch(self, handle: Handle) -> None:
        self.seen[handle.key] = True

    def record(self, site: Site, inputs: list[Handle], outputs: list[Handle]) -> None:
        keys = (inputs[0].key, inputs[1].key) if len(inputs) == 2 else [handle.key for handle in inputs]
        output_keys = (outputs[0].key,) if len(outputs) == 1 else [handle.key for handle in outputs]
        flows = self.follow(site, keys, output_keys)
        if flows:
            recipe = site.notes.get(flows) or recipe_for(site, flows)
            kept = []
            for i in recipe.kept_inputs:
                kept.append(inputs[i])
            for k in recipe.kept_outputs:
                kept.append(outputs[k])
            if recipe.keeps_large:
                for handle in kept:
                    handle.hold()
            self.entries.append((site, flows, keys, output_keys, (recipe, kept)))
            self.weight += recipe.weight
        elif flows is not None:
            self.entries.append((site, 0, keys, output_keys, None))
            self.weight += 512

    def take_entries(self) -> list[Entry]:
        """Spends the tape. The caller must now release the entries."""
        entries, self.entries, self.seen = self.entries, [], {}
        self.spent, self.weight = True, 0
        return entries

    def close(self) -> None:
        release(self.take_entries())

    def small_bytes(self) -> int:
        """The kept tensors that no buffer accounts for."""
        return sum(saved[0].small_bytes for *_, saved in self.entries if saved)


def release(entries: Iterable[Entry]) -> None:
    for entry in entries:
        if entry[4] and entry[4][0].keeps_large:
            for handle in entry[4][1]:
                handle.drop()


def sweep(tapes: Sequence[Tape], named: Iterable[int]) -> None:
    """Forgets the entries that can no longer lie on the way to any target.

    The tapes are swept together, as one's backward pass may hand what it kept to another.
    """
    live, known = set(named), -1
    while len(live) != known:
        known = len(live)
        for tape in tapes:
            for _, _, inputs, outputs, _ in reversed(tape.entries):
                if not live.isdisjoint(outputs):
                    live.update(inputs, outputs)
        if len(tapes) == 1:
            break
    for tape in tapes:
        kept = [entry for entry in tape.entries if not live.isdisjoint(entry[3])]
        if len(kept) < len(tape.entries):
            release(entry for entry in tape.entries if live.isdisjoint(entry[3]))
            tape.entries = kept
            tape.seen = {key: state for key, state in tape.seen.items() if key in live}
        tape.weight = sum(saved[0].weight if saved else 512 for *_, saved in kept)
