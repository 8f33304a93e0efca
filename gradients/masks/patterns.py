"""How masks go back, and pins go forward, through each family of ops."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tapewire.executor.ops.math.reductions import reduced_shape
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.masks.algebra import (
    Cotangent,
    Mask,
    any_along,
    both,
    either,
    in_full,
    masked,
    negated,
    nonzero,
    unbroadcast,
    with_rank,
)
from tapewire.gradients.masks.step import Hazard, PathStep, Pin, Pinnable, is_ordinary
from tapewire.gradients.registry import AddInto

Cotangents: TypeAlias = Sequence[Cotangent | None]
# The numbers among an op's inputs that are written out, by position.
Literals: TypeAlias = Mapping[int, float]
ByInput: TypeAlias = Callable[[PathStep, int], Term]


class Contribution(NamedTuple):
    """What a rule adds to the gradient of one input, before either part is summed over broadcast axes."""

    position: int
    value: Term | AddInto
    mask: Mask | AddInto


class Pattern:
    """Which output elements of an op depend on which input elements. Here, all may on all."""

    # Whether masks can start at it with no data involved.
    selects = False

    def hazard(self, bound: BoundOp, literals: Literals) -> Hazard:
        return Hazard.POLE

    def backward(self, step: PathStep, gs: Cotangents) -> Iterator[Contribution]:
        return (Contribution(i, value, True) for i, value in step.partials(_values(gs)))

    def pins_read(self, step: PathStep) -> Iterable[int]:
        """The inputs whose pins `backward` reads."""
        return ()

    def pinnable(self, step: PathStep) -> Pinnable:
        return Pinnable.NO

    def pins(self, step: PathStep) -> list[Pin]:
        """Of the outputs, for a step that is pinnable."""
        raise NotImplementedError


def _values(gs: Cotangents) -> list[Term | None]:
    return [g and g.value for g in gs]


@dataclass(frozen=True)
class Elementwise(Pattern):
    """Each element depends on the input elements that broadcast to it."""

    slope: Hazard | Callable[[Literals], Hazard] = Hazard.SLOPE
    # Where the op lets input i through, if it chooses; its rule gives 0 elsewhere.
    gate: ByInput | None = None
    # The least hazard upstream for which the gate is worth a mask.
    gate_from: Hazard = Hazard.SLOPE
    # Of two inputs: what the other multiplies input i by. Where that one is fixed, 0 or inf here hides input i.
    factor: ByInput | None = None
    # Of two inputs: whether the other is added to input i, so that a fixed infinity hides it.
    adds: bool = False
    # The inputs in which a zero makes the result zero.
    proportional_to: tuple[int, ...] = ()

    @property
    def selects(self) -> bool:  # type: ignore[override]
        return self.gate is not None

    def hazard(self, bound: BoundOp, literals: Literals) -> Hazard:
        return self.slope if isinstance(self.slope, Hazard) else self.slope(literals)

    def backward(self, step: PathStep, gs: Cotangents) -> Iterator[Contribution]:
        assert gs[0] is not None
        g, reached = gs[0]
        sloped = self.hazard(step.bound, step.literals)
        for i, value in step.partials([g]):
            passes = self._passes(step, i, Term(step.quiet, g.handle))
            mask = both(reached, passes)
            if sloped or passes is not True:
                value = masked(value, mask)
            if self.gate is not None and step.upstream[i] >= self.gate_from:
                mask = both(mask, self.gate(step, i))
            yield Contribution(i, value, mask)

    def _may_hide(self, step: PathStep, i: int) -> bool:
        """Whether the other input could hide input i."""
        if self.factor is None and not self.adds:
            return False
        least = Pinnable.INFINITE if self.adds else Pinnable.FINITE
        if self.adds and math.isfinite(step.literals.get(1 - i, math.inf)):
            return False
        return step.is_data(1 - i) or step.pinnable.get(1 - i, Pinnable.NO) >= least

    def _passes(self, step: PathStep, i: int, g: Term) -> Mask:
        """An infinity hides an input only where the gradient has levelled off: `x + inf` still has slope 1."""
        if not self._may_hide(step, i):
            return True
        if self.factor is not None:
            passes = either(negated(step.fixed(1 - i)), op("_PassesFactor", g, self.factor(step, i)))
            return both(passes, negated(self._zero(step, 1 - i)))
        if step.is_data(1 - i):
            found: Term = op("_PassesTerm", g, step.input(1 - i))
            return found
        return either(negated(step.infinite(1 - i)), abs(g) > 0)

    def _zero(self, step: PathStep, i: int) -> Mask:
        return i in self.proportional_to and step.zero(i)

    def pins_read(self, step: PathStep) -> Iterable[int]:
        return [1 - i for i in step.moving if self._may_hide(step, i)]

    def pinnable(self, step: PathStep) -> Pinnable:
        if any(self._may_hide(step, i) for i in step.moving):
            return Pinnable.INFINITE
        inherited = [step.pinnable[i] for i in step.moving]
        if self.gate is None and not all(inherited):
            return Pinnable.NO
        steep = self.hazard(step.bound, step.literals) is Hazard.POLE
        return Pinnable.INFINITE if steep else max([Pinnable.FINITE, *inherited])

    def pins(self, step: PathStep) -> list[Pin]:
        fixed: Mask = True
        hidden: Mask = False
        infinite: Mask = False
        zero: Mask = False
        for i in step.moving:
            gate = True if self.gate is None else self.gate(step, i)
            fixed = both(fixed, either(step.fixed(i), negated(gate)))
            infinite = either(infinite, both(step.infinite(i), gate))
            zero = either(zero, self._zero(step, i))
            if self._may_hide(step, i):
                by_zero, by_infinity = self._hidden(step, i)
                zero = either(zero, 1 - i in self.proportional_to and by_zero)
                hidden, infinite = either(hidden, either(by_zero, by_infinity)), either(infinite, by_infinity)
        fixed = either(either(fixed, hidden), zero)
        # An op that keeps too little to know its result is linear in what moves, and so passes infinities on.
        return [Pin(fixed, both(fixed, op("IsInf", step.result()) if step.knows_result else infinite), zero)]

    def _hidden(self, step: PathStep, i: int) -> tuple[Mask, Mask]:
        """Where the other input hides input i by a zero, and where by an infinity."""
        if self.factor is None:
            return False, op("IsInf", step.input(1 - i)) if step.is_data(1 - i) else step.infinite(1 - i)
        factor, fixed = self.factor(step, i), step.fixed(1 - i)
        return both(fixed, factor == 0), both(fixed, op("IsInf", factor))


class Masking(Elementwise):
    """The ops `_Masked` and `_AlreadyMasked`. Their slope is 1 everywhere."""

    def backward(self, step: PathStep, gs: Cotangents) -> Iterator[Contribution]:
        assert gs[0] is not None
        yield Contribution(0, *gs[0])


@dataclass(frozen=True)
class Linear(Pattern):
    """It moves elements or adds them up, with positive weights. So its own rule, run on a mask, moves the mask."""

    # Whether it can leave input elements out.
    selects: bool = False
    # Whether it can fill output elements with zeros.
    pads: bool = False
    takes_bools: bool = True

    def hazard(self, bound: BoundOp, literals: Literals) -> Hazard:
        return Hazard.NONE

    def indicator(self, step: PathStep, mask: Mask, like: Any) -> Term:
        full = Term(step.quiet, in_full(mask, like, step.quiet).handle)
        return full if self.takes_bools else full.astype(like.dtype)

    def backward(self, step: PathStep, gs: Cotangents) -> Iterator[Contribution]:
        masks: dict[int, Any] = {}
        if any(step.upstream.values()) and (self.selects or any(g is None or g.mask is not True for g in gs)):
            pairs = zip(gs, step.bound.outputs, strict=True)
            masks = dict(step.partials([g and self.indicator(step, g.mask, spec) for g, spec in pairs]))
        for i, value in step.partials(_values(gs)):
            mask = masks.get(i, True)
            yield Contribution(i, value, nonzero(mask) if isinstance(mask, Term) else mask)

    def pinnable(self, step: PathStep) -> Pinnable:
        if step.bound.op.updates or any(x.shards for x in step.bound.inputs + step.bound.outputs):
            return Pinnable.NO
        joins_data = any(x.is_float and not step.needs >> i & 1 for i, x in enumerate(step.bound.inputs))
        return max([Pinnable(self.pads or joins_data), *step.pinnable.values()])

    def pins(self, step: PathStep) -> list[Pin]:
        moved = self._forward(step, lambda i: negated(step.fixed(i)))
        if Pinnable.INFINITE not in step.pinnable.values():
            return [Pin(~mask) for mask in moved]
        infinite = self._forward(step, step.infinite)
        return [Pin(~mask | hit, hit) for mask, hit in zip(moved, infinite, strict=True)]

    def _forward(self, step: PathStep, mask_of: Callable[[int], Mask]) -> list[Term]:
        """The output elements that the marked input elements go into. Its rule keeps only what steers it."""
        operands = [
            step.input(i) if step.keeps(i) and i not in step.moving else self.indicator(step, mask_of(i), spec)
            for i, spec in enumerate(step.bound.inputs)
        ]
        found = op(step.bound.op.name, *operands, **step.bound.attrs)
        return [nonzero(x) for x in (found if isinstance(found, tuple) else [found])]


class Writing(Linear):
    """It changes a part of its first input. Unless that has a pin it makes none, which would cost the whole's size."""

    def pinnable(self, step: PathStep) -> Pinnable:
        return super().pinnable(step) if step.pinnable.get(0, Pinnable.FINITE) else Pinnable.NO


@dataclass(frozen=True)
class Reduction(Pattern):
    """It is not linear. Each result depends on all the elements that it reduces, or on the extreme ones."""

    selects: bool = False

    def hazard(self, bound: BoundOp, literals: Literals) -> Hazard:
        return Hazard.SLOPE

    def backward(self, step: PathStep, gs: Cotangents) -> Iterator[Contribution]:
        assert gs[0] is not None
        g, mask = gs[0]
        aligned = reduced_shape(step.bound.inputs[0].shape, step.bound.attrs["axis"], True)
        if mask is not True:
            mask = in_full(mask, step.bound.outputs[0], step.quiet).reshape(aligned)
        for i, value in step.partials([g]):
            value = masked(value, mask)
            if self.selects and step.upstream[i]:
                extreme = step.result().reshape(aligned)
                mask = both(mask, (step.input(0) == extreme) | op("IsNan", extreme))
            yield Contribution(i, value, mask)


@dataclass(frozen=True)
class Batched(Pattern):
    """It mixes the last few axes of its inputs, and treats those before them as separate problems."""

    core_rank: int
    slope: Hazard = Hazard.SLOPE

    def hazard(self, bound: BoundOp, literals: Literals) -> Hazard:
        return self.slope

    def backward(self, step: PathStep, gs: Cotangents) -> Iterator[Contribution]:
        rank = max(x.rank for x in step.bound.inputs) - self.core_rank
        reached: Mask = False
        for g, spec in zip(gs, step.bound.outputs, strict=True):
            mask = False if g is None else g.mask
            if isinstance(mask, Term):
                mask = any_along(with_rank(mask, spec.rank), range(rank, spec.rank))
                mask = mask.reshape(mask.shape[:rank] + (1,) * self.core_rank)
            reached = either(reached, mask)
        for i, value in step.partials(_values(gs), request=self.request(step, gs, reached)):
            yield Contribution(i, masked(value, unbroadcast(reached, value.shape)), reached)

    def request(self, step: PathStep, gs: Cotangents, reached: Mask) -> Any:
        """What its rule is told: which problems reach the target. One that adds them up must mask them first."""
        return reached


class Spectral(Batched):
    """It gives values, and matrices with a column for each. Its rule is told which columns reach the target."""

    def request(self, step: PathStep, gs: Cotangents, reached: Mask) -> list[Mask]:
        rank = step.bound.inputs[0].rank
        values, *vectors = (False if g is None else g.mask for g in gs)
        row = with_rank(values, rank - 1)[..., None, :] if isinstance(values, Term) else values
        return [row, *(any_along(with_rank(x, rank), [rank - 2]) if isinstance(x, Term) else x for x in vectors)]


class LinearByRows(Batched):
    """Each row of the result is a linear function of that row of the first input."""

    def pinnable(self, step: PathStep) -> Pinnable:
        return min(step.pinnable[0], Pinnable.FINITE)

    def pins(self, step: PathStep) -> list[Pin]:
        moved = in_full(negated(step.fixed(0)), step.bound.inputs[0], step.quiet)
        return [Pin(~any_along(moved, [moved.ndim - 1]))]


def scales(literals: Literals) -> Hazard:
    """Of a product."""
    return Hazard.NONE if any(map(is_ordinary, literals.values())) else Hazard.SLOPE
