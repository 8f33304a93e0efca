"""Laplace's approximation: random effects u, integrated out of exp(-f(x, u)) around their mode.

Minus the log of the integral is f + log(det H) / 2 - n log(2 pi) / 2, where H is f's Hessian in u. Its gradient is
exact: that of log(det H) is a third derivative of f, weighted by the inverse of H, and the mode moves with x.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tapewire.executor.ops.spec import spec_of
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.functions.tracing import STREAM
from tapewire.gradients.sparsity.colouring import PassCounts, coloured
from tapewire.gradients.sparsity.elements import Budget
from tapewire.gradients.sparsity.passes import Seeding, hessian_entries
from tapewire.gradients.sparsity.patterns import Dependencies, Pattern, index_inputs
from tapewire.gradients.tape import GradientTape
from tapewire.gradients.transforms.jacobians import Differentiator
from tapewire.solvers.fitting.descent import Point
from tapewire.solvers.fitting.elimination import Elimination, Factor
from tapewire.solvers.host import Host
from tapewire.solvers.objective import Asked, Flattened, Objective, Recording
from tapewire.solvers.unknowns import Unknowns
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InvalidArgumentError

_NEWTON_STEPS, _HALVINGS = 100, 30
# The mode is found when a step would gain less than this: it is then within 1e-8 of its standard errors.
_NO_GAIN = 1e-16
# A difference's step: at most and at least these parts of an unknown's size, and else a part of the minimum's width.
_DIFFERENCE, _SHORTEST, _PART_OF_WIDTH = 1e-4, 1e-12, 0.01
_STEPS_TRIED = 6


def _value(call: Recording) -> list[Handle]:
    call.require_scalar()
    return [call.value]


@dataclass(frozen=True)
class _Expansion:
    """Issues the value, its gradient in u and the entries of H. The extras are a colouring's arrays."""

    counts: PassCounts

    def __call__(self, call: Recording) -> list[Handle]:
        u, of_tape = call.vectors[1], call.of_tape
        gradient = call.or_zeros(of_tape.gradient([call.value], [u])[0], u.spec.size)
        return [call.value, gradient, hessian_entries(of_tape, call.value, [u], Seeding(self.counts, *call.extras[:3]))]


@dataclass(frozen=True)
class _Pullback:
    """Issues the gradients of the sum of an expansion's parts, of which the last two extras weight the last two."""

    expansion: _Expansion

    def __call__(self, call: Recording) -> list[Handle]:
        tracer, tape = call.of_tape.dispatcher.backend, GradientTape()
        for x in call.vectors:
            tape.watch(x)
        recording = Dispatcher(tracer, [tape])
        value, *parts = call.again(self.expansion, recording, call.extras[:3])
        pairs = zip(parts, call.extras[3:], strict=True)
        total = recording.op("AddN", value, *(recording.op("Sum", recording.op("Mul", *pair)) for pair in pairs))
        of_tape = Differentiator(Dispatcher(tracer), tape, call.of_tape.mode, call.of_tape.chunk_bytes)
        found = of_tape.gradient([total], call.vectors)
        return [value, *(call.or_zeros(g, x.spec.size) for g, x in zip(found, call.vectors, strict=True))]


class Mode(NamedTuple):
    """The random effects' mode for some x, the value there, and H."""

    u: Array
    value: float
    factor: Factor


class Laplace:
    """The marginal function of the fixed unknowns. Its Hessian is by differences of its exact gradient."""

    precision = 1e-7

    def __init__(self, host: Host, fixed: Unknowns, random: Unknowns) -> None:
        self._fixed, self._random = fixed, random
        groups, starts = (fixed.names, random.names), (fixed.start, random.start)
        pattern = _pattern(host, groups, starts)
        rows = np.repeat(np.arange(random.layout.size), np.diff(pattern.matrix.indptr))
        self._on_diagonal = rows == pattern.matrix.indices
        if (absent := np.bincount(rows[self._on_diagonal], minlength=random.layout.size) == 0).any():
            raise InvalidArgumentError(
                f"the value is not curved in {random.layout.listed(absent)}, so it cannot be integrated out; give "
                "every random effect a density, as in - sum(normal_lpdf(u, 0, tau))."
            )
        self._elimination = Elimination(rows, pattern.matrix.indices.astype(np.int64), len(absent), host.budget.nbytes)
        host.reserve("the factors of the random effects' Hessian", self._elimination.nbytes)
        colouring = coloured(pattern, allows_forward=False)
        self._colours, expansion = colouring[1:], _Expansion(colouring.counts)
        self._expansion = Objective(host, Asked(expansion, groups), *starts, *self._colours)
        weights = np.zeros(len(absent)), np.zeros(len(rows))
        self._pullback = Objective(host, Asked(_Pullback(expansion), groups), *starts, *self._colours, *weights)
        self.facts = self._expansion.facts
        # Each search for the mode starts from that of the best point so far.
        self._least, self._guess = math.inf, random.start
        # Along each fixed unknown, one over the root of the latest curvature.
        self._widths = np.full(fixed.layout.size, math.inf)

    def start(self, x: Array) -> Point:
        self._expansion.at_start(x, self._guess, *self._colours)
        if (point := self.at(x)) is None:
            raise InvalidArgumentError(
                f"at the start, the value has no minimum in {' and '.join(self._random.names)} to expand around. It "
                "must be minus a log density, in which every random effect has a density of its own."
            )
        return point

    def at(self, x: Array) -> Point | None:
        if (mode := self.mode(x)) is None:
            return None
        u, factor = mode.u, mode.factor
        value = mode.value + (factor.log_determinant() - len(u) * math.log(2 * math.pi)) / 2
        weights = factor.selected_inverse() / 2
        if (direct := self._pullback(x, u, *self._colours, np.zeros(len(u)), weights)) is None:
            return None
        if (total := self._pullback(x, u, *self._colours, -factor.solve(direct[2]), weights)) is None:
            return None
        if value < self._least:
            self._least, self._guess = value, u
        return Point(x, value, total[1])

    def mode(self, x: Array) -> Mode | None:
        """By Newton's method."""
        u = self._guess
        found = self._expansion(x, u, *self._colours)
        for _ in range(_NEWTON_STEPS):
            if found is None:
                return None
            value, gradient, entries = float(found[0]), found[1], found[2]
            exact = self._elimination.factored(entries)
            if (factor := exact or self._damped(entries)) is None:
                return None
            step = -factor.solve(gradient)
            if (gain := -gradient @ step) <= _NO_GAIN or (np.abs(step) <= 1e-13 * np.abs(u).max()).all():
                return exact and Mode(u, value, exact)
            for halvings in range(_HALVINGS):
                found = self._expansion(x, trial := u + step / 2**halvings, *self._colours)
                # The last gains are lost in the value's rounding, but show in the gradient.
                if found is not None and (
                    found[0] < value or (gain < 1e-6 and found[1] @ found[1] < gradient @ gradient)
                ):
                    break
                if gain < 1e-10:
                    return exact and Mode(u, value, exact)
            else:
                return None
            u = trial
        return None

    def _damped(self, entries: Array) -> Factor | None:
        size = np.abs(entries).max()
        trials = (
            self._elimination.factored(entries + self._on_diagonal * size * 10.0**power) for power in range(-6, 5)
        )
        return next(filter(None, trials), None)

    def hessian(self, point: Point) -> Array | None:
        pairs = [self._beside(point, i) for i in range(len(point.x))]
        return np.array([(b.gradient - a.gradient) / ((b.x - a.x).sum() or math.inf) for a, b in pairs])

    def slopes_of_mode(self, point: Point) -> Array:
        """How each random effect's mode moves with each fixed unknown."""
        columns = []
        for i in range(len(point.x)):
            ends = [side.x for side in self._beside(point, i)]
            low, high = (mode.u if (mode := self.mode(x)) else math.nan * self._guess for x in ends)
            columns.append((high - low) / ((ends[1] - ends[0]).sum() or math.inf))
        return np.transpose(columns)

    def _beside(self, point: Point, i: int) -> list[Point]:
        """A little to either side; or the point itself, where a bound or a failure is in the way.

        A start says little of an unknown's scale, so the step is checked against the curvature that it finds.
        """
        size, direction = abs(point.x[i]), np.arange(len(point.x)) == i
        longest = _DIFFERENCE * max(size, self._fixed.typical[i] / 100)

        def suited() -> float:
            return float(np.clip(_PART_OF_WIDTH * self._widths[i], _SHORTEST * size, longest))

        for _ in range(_STEPS_TRIED):
            step = suited()
            sides = (point.x + sign * step * direction for sign in (-1, 1))
            low, high = (((self._fixed.bounds.clip(x) == x).all() and self.at(x)) or point for x in sides)
            if low is high and np.less(*self._fixed.bounds)[i]:
                self._widths[i] = step
                continue
            rise = abs(high.gradient[i] - low.gradient[i])
            self._widths[i] = math.sqrt((high.x[i] - low.x[i]) / rise) if rise else math.inf
            if step / 4 <= suited() <= step * 4:
                break
        return [low, high]


def _pattern(host: Host, groups: tuple[tuple[str, ...], ...], starts: Sequence[Array]) -> Pattern:
    """It holds for any value of the unknowns, and any random draws."""
    function = host.function
    graph = host.plan(function.derived(Flattened, Asked(_value, groups)), [spec_of(x) for x in starts]).graph
    captured = [None if capture is STREAM else x for capture, x in zip(function.captures, host.captured, strict=True)]
    values, source = [*host.arguments, None, None, *captured], len(host.arguments) + 1
    data = {i: x for i in index_inputs(graph, [source]) if (x := values[i]) is not None}
    return Dependencies(graph, [source], data, Budget(host.budget.nbytes), second_order=True).hessian()
