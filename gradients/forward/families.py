"""Tangent rules by family. An op's family is its pattern in `masks/table.py`.

A tangent's mask is false at the elements that its direction cannot move.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any, TypeAlias

from tapewire.executor.ops.math.reductions import reduced_axes
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.gradients.backward import backward, summed_to
from tapewire.gradients.forward.products import product_term
from tapewire.gradients.masks.algebra import Mask, Tangent, any_along, both, either, masked, negated, nonzero, with_rank
from tapewire.gradients.masks.patterns import Batched, Elementwise, Linear, LinearByRows, Masking, Pattern, Reduction
from tapewire.gradients.masks.products import Contraction
from tapewire.gradients.masks.step import Mode, PathStep, TangentRequest
from tapewire.gradients.masks.table import Nested
from tapewire.gradients.registry import flags, tangent_rule
from tapewire.gradients.tape import GradientTape

Tangents: TypeAlias = Sequence[Tangent | None]
Terms: TypeAlias = Sequence[Term | None]


@functools.singledispatch
def pushed(pattern: Pattern, step: PathStep, ts: Tangents) -> Tangents:
    """The tangents of an op's outputs, from those of its inputs, of which at least one is there."""
    return [None if value is None else Tangent(value) for value in _own(step, ts) or _transposed(step, _values(ts))]


def _values(ts: Tangents) -> list[Term | None]:
    return [t and t.value for t in ts]


def _present(ts: Tangents) -> list[tuple[int, Tangent]]:
    return [(i, t) for i, t in enumerate(ts) if t is not None]


def _listed(found: Any) -> list[Any]:
    return [found] if isinstance(found, Term) else list(found)


def _own(step: PathStep, ts: Tangents) -> list[Term | None] | None:
    """What the op's own tangent rule gives, if it has one."""
    rule, values = tangent_rule(step.bound), _values(ts)
    return None if rule is None else _listed(step.call(rule, t=values[0], ts=values))


def _transposed(step: PathStep, ts: Terms) -> list[Term | None]:
    """The gradient rule is linear in its gradients, so its own gradient for them is the tangent rule."""
    with closing(GradientTape()) as tape:
        recording = Dispatcher(step.dispatcher.backend, [tape])
        gs = [Term(recording, recording.full(x, 1)) if x.is_float else None for x in step.bound.outputs]
        keys = [g.handle.key for g in gs if g is not None]
        tape.seen.update(dict.fromkeys(keys, True))
        kept = [Term(recording, handle) for handle in step.kept]
        seeds = [
            (summed_to(step.bound, gradient, step.bound.inputs[i]).handle.key, Tangent(t))  # type: ignore[union-attr]
            for i, gradient in step.bound_rule.partials(gs, kept, step.needs)
            if (t := ts[i]) is not None
        ]
        found = iter(backward(step.dispatcher, tape.entries, seeds, keys, Mode.UNMASKED))
    handles = [None if g is None else next(found) for g in gs]
    return [None if handle is None else Term(step.dispatcher, handle) for handle in handles]


def _total(terms: Iterable[Tangent], like: Spec) -> Tangents:
    values, masks = zip(*terms, strict=True)
    total = functools.reduce(Term.__add__, values)
    if total.handle.spec is not like:
        total = op("BroadcastTo", total, shape=like.shape)
    return [Tangent(total, functools.reduce(either, masks))]


@pushed.register
def _elementwise(pattern: Elementwise, step: PathStep, ts: Tangents) -> Tangents:
    """Its Jacobians are diagonal, so each gradient rule is a tangent rule too. A rule of its own gets one tangent."""
    sloped = pattern.hazard(step.bound, step.literals)

    def term(i: int, t: Tangent) -> Tangent:
        alone = [t if j == i else None for j in range(len(ts))]
        value, mask = (_own(step, alone) or [step.partial(i, t.value)])[0], t.mask
        assert value is not None
        if step.mode is Mode.MASKED and pattern.gate is not None:
            mask = both(mask, pattern.gate(step, i))
        return Tangent(masked(value, t.mask) if sloped else value, mask)

    return _total((term(i, t) for i, t in _present(ts)), step.bound.outputs[0])


@pushed.register
def _masking(pattern: Masking, step: PathStep, ts: Tangents) -> Tangents:
    """What it cleans out of a value, it cleans out of that value's tangent."""
    assert ts[0] is not None
    return [Tangent(op(step.bound.op.name, ts[0].value, step.input(1)), ts[0].mask)]


def _same_op(step: PathStep, ts: Tangents) -> list[Term | None]:
    """A linear op on the tangents, with zeros for absent ones, and with the inputs that steer it as they were."""
    if (found := _own(step, ts)) is not None:
        return found
    like = next(t.value for t in ts if t is not None)
    if not all(step.is_operand(i) or step.keeps(i) for i in range(len(ts))):
        return [like]  # its gradient needs no steering, so only the base of an addition moves

    def operand(i: int, t: Tangent | None, spec: Spec) -> Term:
        if t is not None:
            return t.value
        return like.full(spec.with_dtype(like.dtype), 0) if step.is_operand(i) else step.recorded_input(i)

    operands = [operand(i, *pair) for i, pair in enumerate(zip(ts, step.bound.inputs, strict=True))]
    return _listed(like._op(step.bound.op.name, operands, step.bound.attrs or None))


@pushed.register
def _linear(pattern: Linear, step: PathStep, ts: Tangents) -> Tangents:
    """The same op moves the tangents, and their masks."""
    if step.bound.op.name == "Mean" and ts[0] is not None and not step.bound.inputs[0].size:  # NaN, but it stands still
        return [Tangent(op("Sum", ts[0].value, **step.bound.attrs))]
    values = _same_op(step, ts)
    leaves_zeros = pattern.pads or any(
        step.is_operand(i) if t is None else t.mask is not True for i, t in enumerate(ts)
    )
    if step.mode is Mode.UNMASKED or not leaves_zeros:
        return [None if value is None else Tangent(value) for value in values]
    pairs = zip(ts, step.bound.inputs, strict=True)
    marks = _same_op(step, [t and Tangent(pattern.indicator(step, t.mask, spec)) for t, spec in pairs])
    return [None if x is None or m is None else Tangent(x, nonzero(m)) for x, m in zip(values, marks, strict=True)]


@pushed.register
def _reduction(pattern: Reduction, step: PathStep, ts: Tangents) -> Tangents:
    """The gradient rule gives each element's slope."""
    assert ts[0] is not None
    (t, mask), attrs, axes = ts[0], step.bound.attrs, reduced_axes(step.bound)
    slopes = step.partial(0, t.full(step.bound.outputs[0], 1))
    if step.mode is Mode.MASKED:
        mask = both(mask, either(slopes != 0, not pattern.selects and negated(step.infinite(0))))
    total = op("Sum", op("_Weighted", t, slopes) if pattern.selects else masked(t * slopes, mask), **attrs)
    if isinstance(mask, Term):
        mask = any_along(with_rank(mask, t.ndim), axes)
        mask = mask if attrs["keep_dims"] else mask.reshape([n for a, n in enumerate(mask.shape) if a not in axes])
    return [Tangent(total, mask)]


@pushed.register
def _batched(pattern: Batched, step: PathStep, ts: Tangents) -> Tangents:
    """A problem's results move if any of its inputs does. Infinite data stands still."""
    ts = [t and Tangent(masked(t.value, negated(step.infinite(i))), t.mask) for i, t in enumerate(ts)]
    rank = max(x.rank for x in step.bound.inputs)
    batch = rank - pattern.core_rank
    moves: Mask = False
    for _, (_, mask) in _present(ts):
        moves = either(moves, mask if isinstance(mask, bool) else any_along(with_rank(mask, rank), range(batch, rank)))

    def result(value: Term) -> Tangent:
        mask = moves if isinstance(moves, bool) else moves.reshape(moves.shape[:batch] + (1,) * (value.ndim - batch))
        if step.mode is Mode.MASKED and step.bound.op.name == "Softmax" and ts[0] is not None:
            # A logit of -inf takes its class out, unless it leaves there infinitely fast, as log(0) does.
            mask = both(mask, (step.input(0) != -math.inf) | ~op("IsFinite", ts[0].value))
        return Tangent(masked(value, mask), mask)

    if isinstance(pattern, LinearByRows):
        values = _same_op(step, ts)
    else:
        values = _own(step, ts) or _transposed(step, _values(ts))
    return [None if value is None else result(value) for value in values]


@pushed.register
def _contraction(pattern: Contraction, step: PathStep, ts: Tangents) -> Tangents:
    return _total((product_term(pattern, step, i, t) for i, t in _present(ts)), step.bound.outputs[0])


@pushed.register
def _nested(pattern: Nested, step: PathStep, ts: Tangents) -> Tangents:
    request = TangentRequest.of(ts, flags(step.needs, len(ts)), step.mode, max(step.upstream.values()))
    found: Tangents = step.call(tangent_rule(step.bound), ts=ts, request=request)
    return found
