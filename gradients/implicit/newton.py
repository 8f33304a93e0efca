"""Damped Newton iterations, for a root and for a minimum. They are never differentiated."""

import functools
from typing import Any, NamedTuple

import numpy as np

from tapewire.executor.ir.graph import Graph
from tapewire.executor.ir.graph_ops import CALL
from tapewire.executor.ops.notation import op
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.implicit.closures import Terms, call, choose, constant, jvp, linearised, repeat, required
from tapewire.wire.limits import FIXED
from tapewire.wire.pauses import paced

_LEAST_DAMPING = 1e-12


def is_elementwise(f: Graph, moving: tuple[int, ...] = (0,)) -> bool:
    """Whether each result depends on just its own element of the moving inputs, so that its Jacobian is diagonal."""
    reached = {f.inputs[i] for i in moving}
    for bound, reads, writes in paced(f.steps):
        if own := tuple(i for i, slot in enumerate(reads) if slot in reached):
            if any(x.shape != bound.inputs[own[0]].shape for x in bound.outputs):
                return False
            if bound.op is CALL and bound.attrs["custom"] is None:
                if not is_elementwise(bound.attrs["graph"], own):
                    return False
            elif not (bound.op.elementwise or bound.op.name in ("Identity", "Reshape")):
                return False
            reached.update(writes)
    return True


class Linearisation:
    """A function's value and Jacobian at a point. An elementwise function is a separate equation for each element."""

    def __init__(self, f: Graph, x: Term, params: Terms) -> None:
        self._separate = is_elementwise(f)
        if self._separate:
            (self.value,), (slopes,) = jvp(f, [x, *params], [x.full(x.handle.spec, 1), *[None] * len(params)])
            self.inverse = 1 / slopes
        else:
            self.value, jacobian = linearised(f, [x, *params], [0])
            # It is transposed, and NaN where the Jacobian is singular.
            self.inverse = op("_LogDeterminantSlope", jacobian.reshape(x.size, x.size))

    def solved(self, side: Term, transposed: bool = False, inverse: Term | None = None) -> Any:
        inverse = self.inverse if inverse is None else inverse
        if self._separate:
            return side * inverse
        return op("MatMul", side.reshape(1, -1), inverse, transpose_b=transposed).reshape(side.shape)

    def largest(self, x: Term) -> Any:
        """The size of x, for each separate problem."""
        return abs(x) if self._separate else op("Max", abs(x))


def _thresholds(x: Term) -> tuple[float, float, float]:
    """A step that has converged, and one that may be all rounding, as parts of x; and a size that counts as 0."""
    eps = float(np.finfo(x.dtype).eps)
    return eps**0.7, eps**0.5, 50 * eps


class _RootSearch(NamedTuple):
    """The best point so far, its inverse Jacobian and Newton's step from it, and the share of that to try next."""

    running: Any
    x: Any
    inverse: Any
    step: Any
    damping: Any
    found: Any
    turns: Any


def find_root(f: Graph, name: str, x0: Term, *params: Term) -> list[Term]:
    here = Linearisation(f, x0, params)
    found = here.largest(here.value) == 0
    full = found.astype(x0.dtype) * 0 + 1
    first = _RootSearch(~op("All", found), x0, here.inverse, _step(here, x0), full, found, constant(x0, 0, "int64"))
    last = repeat(functools.partial(_try_root, f), first, [x0, *params])
    worst = op("ArgMin", op("BroadcastTo", last.found, shape=x0.shape).astype("int8").reshape(-1), axis=0)
    complaint = (
        f"{name}: it found no zero. It ended {'at' if x0.size == 1 else 'with an element at'} {{}}, where the function "
        "is flat, not finite or no longer falling towards 0; try another start."
    )
    return [required(last.x, op("All", last.found), complaint, op("GatherV2", last.x.reshape(-1), worst))]


def _step(here: Linearisation, x: Term) -> Any:
    """Newton's. Where the Jacobian is singular, as often at a start of 0, a nudge instead."""
    step = -here.solved(here.value)
    uneven = 2 + op("Sin", x._op("Range", (), {"limit": x.size, "dtype": x.dtype.name})).reshape(x.shape)
    return choose(op("IsFinite", here.largest(step)), step, choose(x == 0, 1, abs(x)) * uneven * 1e-3)


def _try_root(f: Graph, state: _RootSearch, x0: Term, *params: Term) -> _RootSearch:
    """A trial is kept if the old Jacobian sees a shorter step left from there, which no scaling of f changes."""
    x = state.x + state.step * state.damping
    here, (converged, noise, nothing) = Linearisation(f, x, params), _thresholds(x)
    largest, length = here.largest, here.largest(state.step)
    was_regular = op("IsFinite", largest(here.solved(state.step, inverse=state.inverse)))
    is_regular = op("IsFinite", largest(here.solved(here.value)))
    left = largest(here.solved(here.value, inverse=state.inverse))
    kept = ~state.found & choose(was_regular, left < length, is_regular)
    # Near a root each step doubles the digits, so the last one is the error of the point before it.
    is_short = was_regular & (largest(op("Maximum", abs(state.step) - abs(x) * converged, 0)) == 0)
    is_noise = was_regular & (length <= (largest(x) + largest(x0)) * noise + nothing)
    is_exact = (largest(here.value) == 0) & (is_regular | is_noise)  # and not an underflow far from any root
    stalled = is_noise & (left >= length) & (state.damping == 1)
    found = state.found | (kept & (is_short | is_exact)) | stalled
    damping = choose(kept, op("Minimum", state.damping * 4, 1), state.damping / 2)
    running = op("Any", ~found) & op("All", found | (damping > _LEAST_DAMPING)) & (state.turns < FIXED.max_newton_steps)
    pairs = (x, state.x), (here.inverse, state.inverse), (_step(here, x), state.step)
    return _RootSearch._make([running, *(choose(kept, *pair) for pair in pairs), damping, found, state.turns + 1])


class _Descent(NamedTuple):
    """The best point so far, and how much is added to its Hessian's diagonal for the next trial."""

    running: Any
    x: Any
    value: Any
    gradient: Any
    hessian: Any
    shift: Any
    found: Any
    turns: Any


def find_minimum(f: Graph, slope: Graph, name: str, x0: Term, *params: Term) -> list[Term]:
    """`slope` is f's gradient."""
    yes, turns = constant(x0, True, "bool"), constant(x0, 0, "int64")
    first = _Descent._make([yes, x0, *_expansion(f, slope, x0, params), constant(x0, 0, x0.dtype), ~yes, turns])
    last = repeat(functools.partial(_try_descent, f, slope), first, [x0, *params])
    complaint = (
        f"{name}: it found no minimum. It ended at the value {{}}, where the function is flat, still falling, not "
        "finite or not smooth; try another start."
    )
    return [required(last.x, last.found, complaint, last.value)]


def _expansion(f: Graph, slope: Graph, x: Term, params: Terms) -> list[Any]:
    gradient, hessian = linearised(slope, [x, *params], [0])
    return [call(f, x, *params)[0], gradient.reshape(-1, 1), hessian.reshape(x.size, x.size)]


def _try_descent(f: Graph, slope: Graph, state: _Descent, x0: Term, *params: Term) -> _Descent:
    """Levenberg's damping. A Hessian that is not positive definite gives NaN, and so a larger shift."""

    def largest(x: Term) -> Any:
        return op("Max", abs(x))

    positions, (converged, noise, nothing) = x0._op("Range", (), {"limit": x0.size}), _thresholds(x0)
    factor = op("Cholesky", state.hessian + choose(positions[:, None] == positions, state.shift, 0))
    half = op("MatrixTriangularSolve", factor, state.gradient)
    step = -op("MatrixTriangularSolve", factor, half, adjoint=True).reshape(x0.shape)
    reach = op("Maximum", largest(state.x), 1)
    # At a maximum or a saddle there is no slope to follow.
    is_stuck = (largest(state.gradient) == 0) & (state.shift > 0)
    uneven = 2 + op("Sin", positions.astype(x0.dtype)).reshape(x0.shape)
    x = state.x + choose(is_stuck, uneven * reach * 1e-3, step)
    value, gradient, hessian = _expansion(f, slope, x, params)
    # Near the minimum the value no longer changes, and the gradient still does.
    is_level = value <= state.value + abs(state.value) * nothing
    is_noise = largest(step) <= (largest(x) + largest(x0)) * noise + nothing
    is_better = (value < state.value) | ((is_level | is_noise) & (largest(gradient) < largest(state.gradient)))
    kept = op("IsFinite", value) & op("IsFinite", largest(hessian)) & (is_better | is_stuck)
    is_short = op("All", abs(step) <= abs(x) * converged)
    found = (state.shift == 0) & op("IsFinite", state.value) & (is_short | (is_noise & ~kept))
    least = largest(state.gradient) / reach * 1e-3 + largest(state.hessian) * 1e-9
    # Only a step with no shift can show that the search has ended.
    is_flat = (state.shift < least) | (largest(gradient) == 0)
    has_settled = (is_noise & ~is_stuck & (state.shift > 0)) | (kept & is_flat)
    shift = choose(has_settled, 0, choose(kept, state.shift / 8, op("Maximum", state.shift * 4, least)))
    running = ~found & (state.turns < FIXED.max_newton_steps) & op("IsFinite", shift) & (kept | (shift != state.shift))
    pairs = zip((x, value, gradient, hessian), state[1:5], strict=True)
    return _Descent._make([running, *(choose(kept, *pair) for pair in pairs), shift, found, state.turns + 1])
