"""Finds where on a path masks and pins can matter, from the ops alone, and computes just those pins."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Set

from tapewire.executor.runtime.dispatcher import Dispatcher, QuietDispatcher, Term
from tapewire.gradients.masks.step import Hazard, Mode, PathEntry, PathStep, Pin, Pinnable, is_ordinary
from tapewire.gradients.masks.table import pattern_of
from tapewire.gradients.registry import literal_value

_ENTRIES_PER_TURN = 128


def starts_masks(step: PathEntry) -> bool:
    """Whether the op selects, or meets data other than ordinary numbers."""
    entry = step.entry
    if pattern_of(entry.bound).selects:
        return True
    if step.needs != entry.bound.differentiable_inputs:
        for place, i in enumerate(entry.rule.kept_inputs):
            if not step.needs >> i & 1 and not is_ordinary(literal_value(entry.saved[place])):
                return True
    return False


class Survey:
    """The steps of one pass, by the key of their first output. It holds their pins until `close`."""

    def __init__(self, dispatcher: Dispatcher, mode: Mode) -> None:
        self.steps: dict[int, PathStep] = {}
        self._dispatcher = dispatcher
        self._quiet = QuietDispatcher(dispatcher.backend)
        self._mode = mode
        self._pins: dict[int, Pin] = {}
        self._pinnable: dict[int, Pinnable] = {}

    def take(
        self,
        path: Sequence[PathEntry],
        sources: Mapping[int, Hazard],
        targets: Iterable[int],
        past_pole: bool,
    ) -> Iterator[None]:
        """`sources` has the hazard that lies before each. It yields, so that others get turns."""
        yield from self._look_forward(path, sources)
        wanted: set[int] = set()
        yield from self._look_back(dict.fromkeys(targets, past_pole), wanted)
        yield from self._find_pins(wanted)

    def take_all(self, path: Sequence[PathEntry], sources: Mapping[int, Hazard]) -> Generator[None, None, None]:
        """For forward mode, which reads every pin. It traces, and a plan drops those that change nothing."""
        yield from self._look_forward(path, sources)
        yield from self._find_pins(self._pinnable.keys())

    def pin(self, key: int) -> Pin | None:
        return self._pins.get(key)

    def _find_pins(self, wanted: Set[int]) -> Iterator[None]:
        for count, step in enumerate(self.steps.values(), 1):
            if count % _ENTRIES_PER_TURN == 0:
                yield
            step.pins = {
                i: pin for i in step.moving if step.pinnable[i] and (pin := self._pins.get(step.input_keys[i]))
            }
            if not wanted.isdisjoint(step.output_keys):
                pins = pattern_of(step.bound).pins(step) if step.moving else [Pin(True)] * len(step.output_keys)
                for key, pin in zip(step.output_keys, pins, strict=True):
                    self._pins[key] = pin
                    for mask in _tensors(pin):
                        mask.handle.hold()

    def _look_forward(self, path: Sequence[PathEntry], sources: Mapping[int, Hazard]) -> Iterator[None]:
        hazards, pinnable = dict(sources), self._pinnable
        for count, on_path in enumerate(path, 1):
            if count % _ENTRIES_PER_TURN == 0:
                yield
            step = PathStep(on_path.entry, on_path.needs, self._dispatcher, self._quiet, self._mode)
            self.steps[step.output_keys[0]] = step
            pattern = pattern_of(step.bound)
            own = pattern.hazard(step.bound, step.literals)
            step.upstream = {i: hazards.get(step.input_keys[i], Hazard.NONE) for i in step.moving}
            if self._mode is not Mode.UNMASKED:
                worst = max([own, *step.upstream.values()])
                hazards.update((key, max(worst, sources.get(key, worst))) for key in step.output_keys)
            step.pinnable = {i: pinnable.get(step.input_keys[i], Pinnable.NO) for i in step.moving}
            if self._mode is Mode.MASKED and (found := pattern.pinnable(step) if step.moving else Pinnable.FINITE):
                pinnable.update((key, found) for key in step.output_keys if key not in sources)

    def _look_back(self, past_pole: dict[int, bool], wanted: set[int]) -> Iterator[None]:
        """Adds the keys of the tensors whose pins are needed to `wanted`."""
        for count, step in enumerate(reversed(self.steps.values()), 1):
            if count % _ENTRIES_PER_TURN == 0:
                yield
            if not (reached := [past_pole[key] for key in step.output_keys if key in past_pole]):
                continue
            pattern = pattern_of(step.bound)
            step.past_pole = any(reached)
            passed = step.past_pole or pattern.hazard(step.bound, step.literals) is Hazard.POLE
            for i in step.moving:
                key = step.input_keys[i]
                past_pole[key] = passed or past_pole.get(key, False)
            read = pattern.pins_read(step) if wanted.isdisjoint(step.output_keys) else step.moving
            wanted.update(step.input_keys[i] for i in read if step.pinnable.get(i))

    def release(self, keys: Iterable[int]) -> None:
        """For tensors whose readers have all been passed."""
        for key in keys:
            for mask in _tensors(self._pins.pop(key, ())):
                mask.handle.drop()

    def close(self) -> None:
        self.release(list(self._pins))


def _tensors(masks: Iterable[object]) -> list[Term]:
    return [mask for mask in masks if isinstance(mask, Term)]
