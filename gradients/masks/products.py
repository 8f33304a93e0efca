"""Masks through matrix products, Einsum and convolutions.

An infinity or a NaN in one operand spoils a whole row of the result, and a product adds rows up. So where a row of
the result is masked, the operand's row is cleaned before the rule multiplies by it, and so is that row's gradient.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tapewire.executor.ops.math.einsum import read_equation
from tapewire.executor.ops.nn.convolution import geometry
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import spec
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.masks.algebra import Mask, any_along, both, either, in_full, masked, negated, with_rank
from tapewire.gradients.masks.patterns import Contribution, Cotangents, Literals, Pattern
from tapewire.gradients.masks.step import Hazard, PathStep, Pin, Pinnable
from tapewire.wire.dtypes import FLOAT32

# A label for each axis, as in Einsum. None is an axis that lines up with no other.
Axes: TypeAlias = Sequence[Hashable]


class Labels(NamedTuple):
    inputs: Sequence[Axes]
    result: Axes


def matmul_labels(bound: BoundOp) -> Labels:
    def labelled(shape: Sequence[int], last: str) -> Axes:
        return [*(axis - len(shape) if size != 1 else None for axis, size in enumerate(shape[:-2])), *last]

    (a, b), (flip_a, flip_b) = bound.inputs, bound.attrs.values()
    inputs = labelled(a.shape, "ki" if flip_a else "ik"), labelled(b.shape, "jk" if flip_b else "kj")
    return Labels(inputs, labelled(bound.outputs[0].shape, "ij"))


def einsum_labels(bound: BoundOp) -> Labels:
    equation = read_equation(bound.attrs["equation"], bound.inputs)
    inputs = []
    for term, x in zip(equation.terms, bound.inputs, strict=True):
        letters = (letter if term.count(letter) == 1 else None for letter in term)
        inputs.append([None if size == 1 else next(letters) for size in x.shape])
    return Labels(inputs, equation.result)


def convolution_labels(bound: BoundOp) -> Labels:
    images = ("n", None, None, "c" if geometry(bound).groups == 1 else None)
    maps, filters = ("n", None, None, "o"), (None, None, images[3], "o")
    return {
        "Conv2D": Labels((images, filters), maps),
        "Conv2DTranspose": Labels((maps, filters), images),
        "_Conv2DFilter": Labels((images, maps), filters),
    }[bound.op.name]


def projected(mask: Mask, source: Axes, target: Axes) -> Mask:
    """A mask for `target`, true where some element of `source` with the same shared labels is."""
    if isinstance(mask, bool):
        return mask
    shared = [label for label in target if label is not None and label in source]
    mask = any_along(with_rank(mask, len(source)), (axis for axis, label in enumerate(source) if label not in shared))
    order = [source.index(label) for label in shared]
    sizes = dict(zip(source, mask.shape, strict=True))
    if order != sorted(order):
        mask = op("Transpose", mask, perm=order + [axis for axis in range(len(source)) if axis not in order])
    assert isinstance(mask, Term)
    return mask.reshape([sizes[label] if label in shared else 1 for label in target])


@dataclass(frozen=True)
class Contraction(Pattern):
    """Each result is a sum of products, with a factor from every input."""

    labels: Callable[[BoundOp], Labels]

    def hazard(self, bound: BoundOp, literals: Literals) -> Hazard:
        return Hazard.SLOPE

    def _with_zeros(self, step: PathStep) -> list[int]:
        """The operands that may hold exact zeros."""
        return [j for j in range(len(step.bound.inputs)) if step.is_data(j) or (step.pinnable.get(j) and step.keeps(j))]

    def hiding(self, step: PathStep, i: int) -> list[int]:
        """Those whose zeros are worth a mask for input i. A zero in data hides no NaN, as the result has it too."""
        return [
            j
            for j in self._with_zeros(step)
            if j != i and step.upstream[i] >= (Hazard.OVERFLOW if step.is_data(j) else Hazard.SLOPE)
        ]

    def pins_read(self, step: PathStep) -> Iterable[int]:
        return self._with_zeros(step) if step.past_pole else [j for i in step.moving for j in self.hiding(step, i)]

    def _nonzero(self, step: PathStep, j: int) -> Mask:
        return either(negated(step.fixed(j)), step.input(j) != 0)

    def indicator(self, step: PathStep, j: int, hides: bool) -> Term:
        """Ones in the place of operand j, but for its exact zeros if it `hides`."""
        like = step.bound.inputs[j]
        return in_full(self._nonzero(step, j) if hides else True, like, step.quiet).astype(like.dtype)

    def _unfixed(self, step: PathStep) -> Mask:
        """The results that are not a sum of exact zeros."""
        labels = self.labels(step.bound)
        found: Mask = True
        for j in self._with_zeros(step):
            found = both(found, projected(self._nonzero(step, j), labels.inputs[j], labels.result))
        return found

    def _reached_inputs(self, step: PathStep, reached: Mask) -> list[Mask]:
        """For each input, the rows that go into some result that is reached."""
        labels = self.labels(step.bound)
        return [projected(reached, labels.result, axes) for axes in labels.inputs]

    def backward(self, step: PathStep, gs: Cotangents) -> Iterator[Contribution]:
        assert gs[0] is not None
        g, reached = gs[0]
        if step.past_pole:
            g = masked(g, self._unfixed(step))
        rows = self._reached_inputs(step, reached)
        others = (j for j in range(len(rows)) if any(i != j for i in step.moving))
        for i, value in step.partials([g], {j: masked(step.recorded_input(j), rows[j]) for j in others}):
            mask = self._mask(step, i, reached, rows[i]) if step.upstream[i] else self._own_mask(step, i, rows[i])
            yield Contribution(i, masked(value, mask), mask)

    def _own_mask(self, step: PathStep, i: int, rows: Mask) -> Mask:
        """For an input whose mask no one else reads. Its masked rows still meet the infinities of another operand.

        A network's activations have only slopes behind them, and are not worth a pass over each weight's gradient.
        """
        hazards = {step.upstream.get(j) for j in range(len(step.bound.inputs)) if j != i}
        return rows if isinstance(rows, Term) and rows.size > 1 and hazards - {Hazard.SLOPE} else True

    def _mask(self, step: PathStep, i: int, reached: Mask, rows: Mask) -> Mask:
        labels, hiding = self.labels(step.bound), self.hiding(step, i)
        if hiding and reached is not True and step.upstream[i] >= Hazard.OVERFLOW:
            # Which zeros meet which masked results takes a product of its own.
            result = step.bound.outputs[0]
            indicators = {j: self.indicator(step, j, j in hiding) for j in step.bound_rule.kept_inputs}
            seed = Term(step.quiet, in_full(reached, result, step.quiet).handle).astype(result.dtype)
            counts: Term = next(count for k, count in step.partials([seed], indicators) if k == i)
            return counts != 0  # type: ignore[no-any-return]
        for j in hiding:
            rows = both(rows, projected(self._nonzero(step, j), labels.inputs[j], labels.inputs[i]))
        return rows

    def pinnable(self, step: PathStep) -> Pinnable:
        return Pinnable.FINITE if self._with_zeros(step) else Pinnable.NO

    def pins(self, step: PathStep) -> list[Pin]:
        return [Pin(negated(self._unfixed(step)))]


class Convolution(Contraction):
    """Conv2D or its transpose. A pixel goes only into the windows around it, and only into its own group."""

    def _reached_inputs(self, step: PathStep, reached: Mask) -> list[Mask]:
        images, filters = super()._reached_inputs(step, reached)
        found = geometry(step.bound)
        if isinstance(reached, Term) and found.filters.size and found.images.size:
            reached = Term(step.quiet, with_rank(reached, 4).handle)
            if reached.shape[1:3] != (1, 1) or (found.groups > 1 and reached.shape[3] > 1):
                images = _reached_pixels(step.bound, reached)
        return [images, filters]


def _reached_pixels(bound: BoundOp, reached: Term) -> Any:
    """The adjoint op carries the mask back, with a channel for each group."""
    (pixels, filters), (result,), groups = bound.inputs, bound.outputs, geometry(bound).groups
    if reached.shape[3] > 1:
        reached = op("Any", reached.reshape(*reached.shape[:3], groups, -1), axis=4)
    marks = op("BroadcastTo", reached.astype(FLOAT32), shape=(*result.shape[:3], groups))
    taps, shape = marks.full(spec(FLOAT32, (*filters.shape[:2], 1, groups)), 1), (*pixels.shape[:3], groups)
    moves = {name: value for name, value in bound.attrs.items() if name != "shape"}
    if bound.op.name == "Conv2D":
        read = op("Conv2DTranspose", marks, taps, shape=shape, **moves) != 0
    else:
        read = op("Conv2D", marks, taps, **moves) != 0
    if groups == 1:
        return read
    return op("BroadcastTo", read[..., None], shape=(*shape, pixels.shape[3] // groups)).reshape(pixels.shape)
