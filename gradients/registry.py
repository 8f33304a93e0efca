"""The table of gradient rules.

A rule is a function for each input, and its parameters' names declare what it needs:

    g        the gradient of the first output       gs       those of all outputs, None where absent
    x, y, z  the first three inputs                 inputs   all of them
    out, aux the first two outputs                  outputs  all of them
    bound    attributes, dtypes and shapes          i        this input's position

A tape keeps just the tensors that the functions of the watched inputs name. For an op of any number of
inputs, the last function serves the rest. A function that names `needs` (a bool for each input) instead
answers for all inputs at once, with a list. So does one that names `request`, for an op that runs graphs;
its `gs` and its answers are cotangents, which carry masks. None, as a function or a result, is no gradient.

Most ops get a tangent rule from their family (`forward/families.py`). One that is written out is a single function,
for all outputs. It names `t`, the first input's tangent, or `ts`, and otherwise only what the gradient rule keeps.

The gradient by a complex z is df/dx + i df/dy. A *holomorphic* op's rule just multiplies by the derivative, as it does
for real numbers, and `HolomorphicRule` conjugates the gradient on its way in and out.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from tapewire.executor.ops.notation import conjugated
from tapewire.executor.ops.notes import cached_in_notes
from tapewire.executor.ops.record import OPS, BoundOp, OpDef
from tapewire.executor.runtime.dispatcher import Term
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle
from tapewire.wire.errors import InvalidArgumentError
from tapewire.wire.pauses import paced

Partial: TypeAlias = Callable[..., Any]

# `BoundRule.partials` lays out a rule's arguments in this order, then the tensors that were kept.
ARGUMENTS = ("g", "gs", "bound", "i", "needs", "inputs", "outputs", "request")
# A guess at the Python objects around the arrays of one tape entry.
ENTRY_BYTES = 512
_MANY_INPUTS = 1024
_INPUTS, _OUTPUTS = ("x", "y", "z"), ("out", "aux")


class AddInto(NamedTuple):
    """A gradient that is zero almost everywhere, given as the way to add it to a running total."""

    add: Callable[[Term], Term]


class Rule(NamedTuple):
    """An op's VJP: for each input, a function from the outputs' gradients to that input's."""

    partials: Sequence[Partial | None]
    # Raises what the rule would raise, before a tape is spent on it: (bound op, outputs reached, needs).
    check: Callable[[BoundOp, Sequence[bool], Sequence[bool]], object] | None
    # Whether a tape keeps the inputs that it does not watch, for the masks to look at.
    keeps_data: bool


RULES: dict[OpDef, Rule] = {}
TANGENT_RULES: dict[OpDef, Partial] = {}
# What stands in for an op's rule on complex operands, where that is written for real ones alone.
COMPLEX_RULES: dict[OpDef, Rule] = {}
HOLOMORPHIC: set[OpDef] = set()
# Stands in the table for every op that is run on each replica.
MAPPED = dataclasses.replace(OPS["Identity"], name="_Mapped")


def define(op: str | OpDef, *partials: Partial | None, check: Any = None, keeps_data: bool = False) -> None:
    record = OPS[op] if isinstance(op, str) else op
    if record in RULES:
        raise ValueError(f"the gradient of {record.name} is defined twice")
    if not record.differentiable:
        raise ValueError(f"{record.name} is declared not differentiable")
    for name in (name for partial in partials if partial for name in _parameters(partial)):
        if name not in ARGUMENTS + _INPUTS + _OUTPUTS:
            raise ValueError(f"the gradient of {record.name} has the unknown parameter {name}")
    RULES[record] = Rule(partials, check, keeps_data)


def define_complex(op: str, *partials: Partial) -> None:
    COMPLEX_RULES[OPS[op]] = Rule(partials, None, False)


def define_tangent(op: str | OpDef, rule: Partial) -> None:
    TANGENT_RULES[OPS[op] if isinstance(op, str) else op] = rule


def tangent_rule(bound: BoundOp) -> Partial | None:
    return TANGENT_RULES.get(MAPPED if bound.op.mapped else bound.op)


def _parameters(partial: Partial) -> Sequence[str]:
    code = inspect.unwrap(partial).__code__
    return code.co_varnames[: code.co_argcount]  # type: ignore[no-any-return]


class BoundRule:
    """A rule, worked out for one bound op and one set of watched inputs: what a tape saves, and what to call."""

    def __init__(self, bound: BoundOp, differentiable: int) -> None:
        self.bound = bound
        self.rule = RULES.get(MAPPED if bound.op.mapped else bound.op)
        if bound.is_complex:
            self.rule = COMPLEX_RULES.get(bound.op, self.rule)
        self.may_refuse = self.rule is None or self.rule.check is not None
        partials = self.rule.partials if self.rule else [None]
        watched = enumerate(paced(flags(differentiable, len(bound.inputs))))
        chosen = {i: partials[min(i, len(partials) - 1)] for i, is_watched in watched if is_watched}
        named = {name for partial in set(chosen.values()) if partial for name in _parameters(partial)}
        self.joint = not named.isdisjoint(("needs", "request"))
        self.wants_lists = not named.isdisjoint(("inputs", "outputs"))
        self.kept_inputs = _positions(named, _INPUTS, "inputs", len(bound.inputs))
        if self.rule and self.rule.keeps_data:
            self.kept_inputs = [i for i in range(len(bound.inputs)) if i not in chosen]
        self.kept_outputs = _positions(named, _OUTPUTS, "outputs", len(bound.outputs))
        kept = [bound.inputs[i] for i in self.kept_inputs] + [bound.outputs[k] for k in self.kept_outputs]
        self.keeps_large = any(spec.large for spec in kept)
        self.weight = ENTRY_BYTES + sum(spec.nbytes for spec in kept)
        self.small_bytes = sum(spec.nbytes for spec in kept if not spec.large)
        places = {name: place for place, name in enumerate(ARGUMENTS)}
        start = len(places)
        for names, positions in ((_INPUTS, self.kept_inputs), (_OUTPUTS, self.kept_outputs)):
            places |= {names[i]: start + n for n, i in enumerate(positions) if i < len(names)}
            start += len(positions)
        self._places = places
        # (input, function, what picks its arguments)
        self.calls = [(i, f, _picker([places[name] for name in _parameters(f)])) for i, f in paced(chosen.items()) if f]

    def has_partial(self, i: int) -> bool:
        return self.rule is not None and self.rule.partials[min(i, len(self.rule.partials) - 1)] is not None

    def call(self, function: Partial, kept: Sequence[Term], given: Mapping[str, Any]) -> Any:
        """Runs a function whose parameters name what is `given`, or what this rule keeps."""
        count = len(self.kept_inputs)
        known = {"bound": self.bound, "inputs": kept[:count], "outputs": kept[count:], **given}
        names = _parameters(function)
        return function(
            *(known[name] if name in known else kept[self._places[name] - len(ARGUMENTS)] for name in names)
        )

    def check(self, reached: Sequence[bool], needs: int) -> None:
        """Raises what `partials` would, given which outputs a gradient reaches."""
        bound = self.bound
        if self.rule is None:
            raise InvalidArgumentError(
                f"the gradient must pass through {bound.op.name}, which has no gradient rule; "
                "put StopGradient after it to treat it as not differentiable."
            )
        if self.rule.check:
            present = [here and spec.is_float for here, spec in zip(reached, bound.outputs, strict=True)]
            self.rule.check(bound, present, flags(needs, len(bound.inputs)))

    def partials(
        self, gs: Sequence[Any], kept: Sequence[Term], needs: int, request: Any = None
    ) -> Iterator[tuple[int, Any]]:
        """Runs the rule: each needed input that gets a gradient, and that gradient, still broadcast."""
        arguments: list[Any] = [gs[0], gs, self.bound, 0, None, None, None, request, *kept]
        if self.wants_lists:
            arguments[5:7] = kept[: len(self.kept_inputs)], kept[len(self.kept_inputs) :]
        joint = None
        for i, partial, pick in self.calls if len(self.calls) < _MANY_INPUTS else paced(self.calls):
            if not needs >> i & 1:
                continue
            if self.joint:
                if joint is None:
                    arguments[4] = flags(needs, len(self.bound.inputs))
                    joint = partial(*pick(arguments))
                gradient = joint[i]
            else:
                arguments[3] = i
                gradient = partial(*pick(arguments))
            if gradient is not None:
                yield i, gradient


class HolomorphicRule(BoundRule):
    """Of a holomorphic op on complex operands, whose gradient is that of its output times the conjugate derivative."""

    def partials(
        self, gs: Sequence[Any], kept: Sequence[Term], needs: int, request: Any = None
    ) -> Iterator[tuple[int, Any]]:
        found = super().partials([conjugated(g) for g in gs], kept, needs, request)
        return ((i, conjugated(gradient)) for i, gradient in found)


def flags(bits: int, count: int) -> list[bool]:
    """Read from the digits, since a shift for each would be quadratic in an op's inputs."""
    return [digit == "1" for digit in f"{bits:0{count}b}"[::-1][:count]]


def literal_value(handle: Handle) -> float | None:
    """The value of a real number that was written out; None for any other tensor."""
    return real_value(handle.array) if handle.key == CONSTANT_KEY and handle.spec.rank == 0 else None


def real_value(scalar: Any) -> float | None:
    """None if it has an imaginary part."""
    if scalar.dtype.kind != "c":
        return float(scalar)
    return None if scalar.imag else float(scalar.real)


def _picker(places: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))


def _positions(named: set[str], singles: Sequence[str], every: str, count: int) -> Sequence[int]:
    return range(count) if every in named else [i for i, name in enumerate(singles) if name in named]


@cached_in_notes
def bind_rule(bound: BoundOp, differentiable: int) -> BoundRule:
    return (HolomorphicRule if bound.is_complex and bound.op in HOLOMORPHIC else BoundRule)(bound, differentiable)
