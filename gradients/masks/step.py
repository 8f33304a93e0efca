"""A tape's entry as the patterns see it: its kept tensors, and what the survey found out about it."""

import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from tapewire.executor.ops.connectivity import Entry
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.masks.algebra import Cotangent, Mask, Tangent
from tapewire.gradients.registry import BoundRule, flags, literal_value


class Hazard(enum.IntEnum):
    """How an op's slope can fail to be finite. Each level includes those before it."""

    NONE = 0
    # Where an input is not finite, as with missing data.
    SLOPE = 1
    OVERFLOW = 2
    # At an ordinary point, as the square root's does at 0.
    POLE = 3


class Pinnable(enum.IntEnum):
    """What a tensor's pin could hold, as far as the graph alone tells."""

    NO = 0
    FINITE = 1
    INFINITE = 2


class Pin(NamedTuple):
    """The elements of a tensor that the sources cannot move, and what is known of their values."""

    fixed: Mask
    infinite: Mask = False
    # Products with an exact zero, which IEEE arithmetic may have made NaN.
    zero: Mask = False


class Mode(enum.Enum):
    MASKED = "an ordinary pass"
    # A Jacobian traced this way is for running, and not for differentiating again.
    UNMASKED = "IEEE arithmetic alone, for a caller that asks again if the answer is not finite"


class GradientRequest(NamedTuple):
    """What is asked of the gradient of a graph. Each of the four lists has an entry for each output, or input."""

    present: tuple[bool, ...]
    masked: tuple[bool, ...]
    needs: tuple[bool, ...]
    # The worst hazard between the sources and each input. With none, its gradient needs no mask.
    upstream: tuple[Hazard, ...]
    mode: Mode = Mode.MASKED
    # Whether the incoming gradients have passed a pole, and so may be infinite.
    past_pole: bool = False

    @classmethod
    def plain(cls, present: Sequence[bool], needs: Sequence[bool], mode: Mode = Mode.MASKED) -> "GradientRequest":
        """No masks come in, and none go out."""
        return cls(tuple(present), (False,) * len(present), tuple(needs), (Hazard.NONE,) * len(needs), mode)


class TangentRequest(NamedTuple):
    """What is asked of the tangents of a graph. Each of the three lists has an entry for each input."""

    present: tuple[bool, ...]
    masked: tuple[bool, ...]
    # The inputs that depend on a source, even one that this direction does not move. Any other is data.
    needs: tuple[bool, ...]
    mode: Mode
    # The worst hazard that the tangents have passed.
    upstream: Hazard = Hazard.NONE

    @classmethod
    def of(cls, ts: Sequence[Tangent | None], needs: Sequence[bool], mode: Mode, upstream: Hazard) -> "TangentRequest":
        present, with_mask = [t is not None for t in ts], [t is not None and t.mask is not True for t in ts]
        return cls(tuple(present), tuple(with_mask), tuple(needs), mode, upstream)


def is_ordinary(value: float | None) -> bool:
    return value is not None and 0 < abs(value) < math.inf


class PathEntry(msgspec.Struct, gc=False):
    """A tape's entry that lies between the sources and the targets."""

    entry: Entry
    # A bit for each input that depends on a source.
    needs: int


class PathStep:
    """An entry of the path, with what the patterns ask about it.

    Gradients go through `dispatcher`, so that an outer tape records them. Masks and pins go through `quiet`.
    """

    def __init__(self, entry: Entry, needs: int, dispatcher: Dispatcher, quiet: Dispatcher, mode: Mode) -> None:
        self.bound, self.input_keys, self.output_keys = entry.bound, entry.inputs, entry.outputs
        self.bound_rule: BoundRule = entry.rule
        self.needs = needs
        self.dispatcher = dispatcher
        self.quiet = quiet
        self.mode = mode
        self.kept: Sequence[Handle] = entry.saved
        self._inputs = dict(zip(entry.rule.kept_inputs, entry.saved, strict=False))
        # The inputs that get a gradient. Any other is data here.
        needed = flags(needs, len(self.bound.inputs))
        self.moving = [i for i, _, _ in entry.rule.calls if needed[i]]
        self.literals = {i: value for i, x in self._inputs.items() if (value := literal_value(x)) is not None}
        # The survey fills these in, by input.
        self.upstream: dict[int, Hazard] = {}
        self.pinnable: dict[int, Pinnable] = {}
        self.pins: dict[int, Pin] = {}
        self.past_pole = False

    def keeps(self, i: int) -> bool:
        return i in self._inputs

    def input(self, i: int) -> Term:
        return Term(self.quiet, self._inputs[i])

    def recorded_input(self, i: int) -> Term:
        return Term(self.dispatcher, self._inputs[i])

    def result(self) -> Term:
        """The first output, computed again if only the inputs were kept."""
        if 0 in self.bound_rule.kept_outputs:
            return Term(self.quiet, self.kept[len(self._inputs)])
        return Term(self.quiet, self.quiet.apply(self.bound, list(self._inputs.values()))[0])

    @property
    def knows_result(self) -> bool:
        return 0 in self.bound_rule.kept_outputs or len(self._inputs) == len(self.bound.inputs)

    def is_data(self, i: int) -> bool:
        """Whether input i is kept data that may hold zeros or infinities."""
        ordinary = is_ordinary(self.literals.get(i))
        return self.mode is Mode.MASKED and not self.needs >> i & 1 and self.keeps(i) and not ordinary

    def fixed(self, i: int) -> Mask:
        if i not in self.moving:
            return True
        return self.pins[i].fixed if i in self.pins else False

    def infinite(self, i: int) -> Mask:
        return self.pins[i].infinite if i in self.pins else False

    def zero(self, i: int) -> Mask:
        return self.pins[i].zero if i in self.pins else False

    def partials(
        self, gs: Sequence[Any], inputs: Mapping[int, Term] | None = None, request: GradientRequest | None = None
    ) -> Iterator[tuple[int, Any]]:
        """What the rule gives each moving input, with `inputs` in place of some that were kept."""
        kept = [Term(self.dispatcher, handle) for handle in self.kept]
        for i, term in (inputs or {}).items():
            kept[self.bound_rule.kept_inputs.index(i)] = term
        return self.bound_rule.partials(gs, kept, self.needs, request)

    def partial(self, i: int, g: Term) -> Any:
        """g times the slope by input i, for forward mode: what the rule gives that input, with no conjugate."""
        kept = [Term(self.dispatcher, handle) for handle in self.kept]
        return next(BoundRule.partials(self.bound_rule, [g], kept, 1 << i))[1]

    def call(self, rule: Any, **given: Any) -> Any:
        """Runs a tangent rule."""
        return self.bound_rule.call(rule, [Term(self.dispatcher, handle) for handle in self.kept], given)

    def is_operand(self, i: int) -> bool:
        """Whether a gradient could reach input i. Any other input only steers the op."""
        return bool(self.bound.differentiable_inputs >> i & 1) and self.bound_rule.has_partial(i)

    def request(self, gs: Sequence[Cotangent | None]) -> GradientRequest:
        positions = range(len(self.bound.inputs))
        return GradientRequest(
            tuple(g is not None for g in gs),
            tuple(g is not None and g.mask is not True for g in gs),
            tuple(flags(self.needs, len(positions))),
            tuple(self.upstream.get(i, Hazard.NONE) for i in positions),
            self.mode,
            self.past_pole,
        )
