"""Initial value problems, by adaptive steps that end on each time that is asked for.

A derivative is that of the steps with their lengths held fixed, so a gradient's cost does not grow with the number of
parameters. Steps that suit the solution need not suit its derivatives: at an equilibrium any step would do. So for a
derivative the steps also follow a *probe*, the solution's tangent in one arbitrary direction, to the same tolerance.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from tapewire.executor.ir.graph import Graph
from tapewire.executor.ir.graph_ops import bind_scan
from tapewire.executor.ops.control import solver_dtype
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.implicit.closures import (
    MaybeTerms,
    Terms,
    Tracing,
    bind_solver,
    call,
    choose,
    closure_of,
    constant,
    issue,
    jvp,
    repeat,
    required,
    specs_of,
    traced,
    undifferentiated,
    vjp,
)
from tapewire.gradients.implicit.marching import Progress, error_ratio
from tapewire.gradients.implicit.steppers import EXPLICIT, STIFF
from tapewire.gradients.masks.step import Mode
from tapewire.gradients.transforms.batching.batcher import batched_graph
from tapewire.gradients.transforms.bodies import inlined
from tapewire.gradients.transforms.custom import Flags
from tapewire.wire.errors import InvalidArgumentError
from tapewire.wire.limits import FIXED

# As parts of the whole span of time. No step is longer, so that a quiet start does not hide a later pulse.
_FIRST_STEP, _LONGEST_STEP = 1e-5, 0.1
# A probe's elements are held to this part of its largest, as smaller ones may be what a cancellation left.
_PROBE_FLOOR = 1e-3


class OdeOptions(NamedTuple):
    rtol: float = 1e-8
    atol: float = 1e-10
    stiff: bool = False


class _March(NamedTuple):
    """The state between two of the times."""

    running: Any
    y: Any
    probe: Any
    done: Any
    length: Any
    steps: Any


def ode(
    dispatcher: Dispatcher, tracing: Tracing, y0: Handle, t: Handle, options: OdeOptions, name: str = "ode"
) -> Handle:
    """A row of y for each t, where y' = f(t, y) and y(t[0]) = y0. Failures begin with `name`."""
    if t.spec.rank != 1 or not t.spec.size or not y0.spec.size:
        raise InvalidArgumentError(
            f"{name}: t must be a list of times, of which the first is that of y0, and y0 must not be empty; "
            f"but their shapes are {list(t.spec.shape)} and {list(y0.spec.shape)}."
        )
    if not (0 <= options.rtol < 1 and 0 <= options.atol < np.inf and options.rtol + options.atol):
        raise InvalidArgumentError(
            f"{name}: rtol must be from 0 to below 1, and atol at least 0, and not both 0; "
            f"but they are {options.rtol} and {options.atol}."
        )
    dtype = solver_dtype(y0.spec)
    start, times = (Term(dispatcher, x).astype(dtype) for x in (y0, t))
    f, params = closure_of(dispatcher, tracing, [times.handle.spec.row(), start.handle.spec], start.shape, name)
    options = options._replace(rtol=max(options.rtol, 20 * float(np.finfo(dtype).eps)))
    problem = _Problem(f, specs_of([start, times, *params]), options, name)
    unprobed = problem.solution((False,) * len(problem.specs))
    found: Handle = issue(bind_solver(unprobed, problem.gradient, problem.tangent), start, times, *params)[0].handle
    return found


class _Problem:
    """Makes the graphs that solve one equation. They take y0, the times, and what f closes over."""

    def __init__(self, f: Graph, specs: list[Spec], options: OdeOptions, name: str) -> None:
        self.specs = specs
        self._f, self._options, self._name = f, options, name
        self._method = STIFF if options.stiff else EXPLICIT
        time, y, *params = f.input_specs
        self._step = inlined(traced(functools.partial(self._method.step, f), [time, y, time, *params]))

    def solution(self, probed: Flags) -> Graph:
        """Its steps also suit the derivatives for the inputs that are `probed`."""
        return traced(functools.partial(self._solve, probed), self.specs)

    def gradient(self, inputs: Terms, g: Term, needs: Flags) -> MaybeTerms:
        """A later time moves its row along the solution, and a later start moves y0 back along it."""
        moving = (needs[0] or needs[1], False, *needs[2:])
        graph = self.solution(moving)
        found = vjp(graph, inputs, g, moving)
        if needs[1]:
            slopes = self._slopes(graph, inputs)
            axes = list(range(1, g.ndim))
            first = -op("Sum", found[0] * slopes[0]).reshape(1)
            found[1] = op("Sum", op("_Masked", g * slopes, g != 0), axis=axes) + op(
                "Pad", first, paddings=[[0, len(g) - 1]]
            )
        return [x if needed else None for x, needed in zip(found, needs, strict=True)]

    def tangent(self, inputs: Terms, tangents: MaybeTerms) -> Term:
        of_start, of_times, *others = tangents
        graph = self.solution((of_start is not None or of_times is not None, False, *(t is not None for t in others)))
        if of_times is None:
            return jvp(graph, inputs, tangents)[1][0]  # type: ignore[no-any-return]
        shifts = of_times.reshape(-1, *[1] * inputs[0].ndim)
        along = op("_Masked", shifts * self._slopes(graph, inputs), shifts != 0)
        of_start = -along[0] if of_start is None else of_start - along[0]
        return jvp(graph, inputs, [of_start, None, *others])[1][0] + along  # type: ignore[no-any-return]

    def _slopes(self, solution: Graph, inputs: Terms) -> Any:
        times, params = inputs[1], inputs[2:]
        at_each = batched_graph(self._f, (True, True, *[False] * len(params)), len(times), (True,)).graph
        return call(at_each, times, call(solution, *inputs)[0], *params)[0]

    def _solve(self, probed: Flags, y0: Term, times: Term, *params: Term) -> list[Term]:
        ordered = op("IsFinite", times) & (times >= op("ConcatV2", times[:1], times[:-1]))
        complaint = f"{self._name}: t must be finite and never decrease, but it has {{}}."
        times = required(
            times, op("All", ordered), complaint, op("GatherV2", times, op("ArgMin", ordered.astype("int8"), axis=0))
        )
        first = y0.reshape(1, *y0.shape)
        if len(times) == 1:
            return [first]
        directions = [_direction(x) for x, here in zip(params, probed[2:], strict=True) if here]
        span = op("StopGradient", times[-1] - times[0]).astype("float64")
        probe = _direction(y0) if probed[0] else y0.full(y0.handle.spec, 0)
        state = [y0, probe, span * _FIRST_STEP, constant(y0, 0, "int64")]
        whole = [span * _LONGEST_STEP, *params, *directions]
        rows = [times[:-1], times[1:]]
        specs = [*specs_of(state), *(x.row() for x in specs_of(rows)), *specs_of(whole)]
        loop = bind_scan(traced(functools.partial(self._interval, probed), specs), len(state), 2, len(times) - 1)
        return [op("ConcatV2", first, issue(loop, *state, *rows, *whole)[-1])]

    def _interval(self, probed: Flags, *inputs: Term) -> list[Term]:
        """From one time to the next. It hands on a step's length as a time, and the count of steps beyond one each."""
        y, probe, h, steps, start, end, longest, *others = inputs
        width = end - start
        unit = op("StopGradient", width).astype("float64")
        # Across no time at all, one step of no length still has the right derivatives.
        length, longest = (choose(unit > 0, x / unit, 1) for x in (h, longest))
        first = _March(constant(y, True, "bool"), y, probe, constant(y, 0), length, steps)
        last = repeat(functools.partial(self._try_step, probed), first, [start, width, longest, *others])
        reached, name = start + width * last.done.astype(y.dtype), self._name
        remedy = "loosen rtol" if self._options.stiff else "if the equation is stiff, pass stiff=True"
        many = f"{name}: its steps are past {FIXED.named('max_ode_steps')}, at t = {{}}; {remedy}."
        stuck = (
            f"{name}: its steps shrank to nothing at t = {{}}, where the solution or its slope is not finite, or jumps."
        )
        y = required(last.y, (last.done == 1) | (last.steps < FIXED.max_ode_steps), many, reached)
        y = required(y, last.done == 1, stuck, reached)
        return [y, last.probe, choose(unit > 0, last.length * unit, h), last.steps - 1, y]

    def _try_step(self, probed: Flags, state: _March, start: Term, width: Term, longest: Term, *others: Term) -> _March:
        progress, params = Progress(state.done, state.length), others[: len(probed) - 2]
        t, h = start + width * progress.done.astype(width.dtype), width * progress.step.astype(width.dtype)
        judged = undifferentiated(functools.partial(self._judge, probed), t, h, longest, *state, *others)
        accepted, following = judged[0], _March._make(judged[1:])
        return following._replace(y=choose(accepted, call(self._step, t, state.y, h, *params)[0], state.y))

    def _judge(self, probed: Flags, t: Term, h: Term, longest: Term, *rest: Term) -> list[Term]:
        """Whether the step is accepted, and the next state but for y. A plan shares the step with `_try_step`."""
        count, (rtol, atol, _) = len(_March._fields), self._options
        state, params = _March._make(rest[:count]), rest[count : count + len(probed) - 2]
        inputs, probe = [t, state.y, h, *params], state.probe
        y, error = call(self._step, *inputs)
        ratio = error_ratio(error, y, lambda size: atol + rtol * op("Maximum", size, abs(state.y)))
        if any(probed):
            directions = iter(rest[count + len(params) :])
            tangents = [None, probe, None, *(next(directions) if here else None for here in probed[2:])]
            _, (probe, error) = jvp(self._step, inputs, tangents, Mode.UNMASKED)
            size = op("Maximum", abs(probe), abs(state.probe))
            missed = error_ratio(error, size, lambda size: atol + rtol * (size + _PROBE_FLOOR * op("Max", size)))
            # An infinite slope is no reason to fail. The probe goes on as if that step had not moved it.
            is_finite = op("IsFinite", missed)
            ratio, probe = op("Maximum", ratio, choose(is_finite, missed, 0)), choose(is_finite, probe, state.probe)
        accepted, progress = Progress(state.done, state.length).after(ratio, self._method.order, longest)
        running = progress.can_go_on & (state.steps + 1 < FIXED.max_ode_steps)
        return [accepted, *_March(running, state.y, choose(accepted, probe, state.probe), *progress, state.steps + 1)]


def _direction(x: Term) -> Any:
    """Arbitrary weights, each at least as large as its element, so that none is lost beside the others."""
    weights = 1.5 + op("Sin", x._op("Range", (), {"limit": x.size, "dtype": x.dtype.name}) * 2.4 + x.size)
    return op("StopGradient", op("Maximum", abs(x), 1) * weights.reshape(x.shape))
