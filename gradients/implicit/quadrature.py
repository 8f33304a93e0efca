"""Integrals, by adaptive Gauss-Kronrod panels. A derivative is another integral, with its own error control.

The range is cut in the middle, and each half is walked from its end, with x - end growing as s^2. So a singularity
at either end is met where numbers are dense, and is softened; and an infinite end is brought in as 1 / s^2.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from tapewire.executor.ir.graph import Graph
from tapewire.executor.ops.control import solver_dtype
from tapewire.executor.ops.notation import op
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
    vjp,
)
from tapewire.gradients.implicit.marching import Progress, error_ratio
from tapewire.gradients.transforms.batching.batcher import batched_graph
from tapewire.gradients.transforms.custom import Flags
from tapewire.wire.errors import InvalidArgumentError
from tapewire.wire.limits import FIXED

# Kronrod's 15 nodes on [-1, 1], from the outside in, with their weights; and Gauss's weights for every other one.
_NODES = (0.9914553711208126, 0.9491079123427585, 0.8648644233597691, 0.7415311855993945, 0.5860872354676911,
          0.4058451513773972, 0.20778495500789848, 0.0)  # fmt: skip
_KRONROD = (0.022935322010529224, 0.06309209262997856, 0.10479001032225019, 0.14065325971552592, 0.1690047266392679,
            0.19035057806478542, 0.20443294007529889, 0.20948214108472782)  # fmt: skip
_GAUSS = (0, 0.1294849661688697, 0, 0.27970539148927664, 0, 0.3818300505051189, 0, 0.4179591836734694)
_POINTS = [(1 - x) / 2 for x in _NODES] + [(1 + x) / 2 for x in _NODES[-2::-1]]
_RULES = (np.array([_KRONROD, np.subtract(_KRONROD, _GAUSS)])[:, [*range(8), *range(6, -1, -1)]] / 2).tolist()
_ORDER, _LONGEST_PANEL = 14, 0.125
# A panel's error, as a part of the largest that its element of the integral has been; or of the largest element.
_TOLERANCES = {"float64": (1e-10, 1e-15), "float32": (1e-5, 1e-6)}


class _March(NamedTuple):
    running: Any
    # A row for each half.
    totals: Any
    peaks: Any
    done: Any
    length: Any
    steps: Any


def integrate(dispatcher: Dispatcher, tracing: Tracing, a: Handle, b: Handle, name: str = "integrate") -> Handle:
    """The integral of f from a to b, in the shape of f's result. Failures begin with `name`."""
    if a.spec.rank or b.spec.rank:
        raise InvalidArgumentError(
            f"{name}: the limits must be scalars, but their shapes are {list(a.spec.shape)} and {list(b.spec.shape)}; "
            "use vmap for several integrals."
        )
    limits = [Term(dispatcher, x).astype(solver_dtype(a.spec, b.spec)) for x in (a, b)]
    f, params = closure_of(dispatcher, tracing, specs_of(limits[:1]), None, name)
    found: Handle = _integral(f, name, *limits, *params).handle
    return found


def _integral(f: Graph, name: str, *inputs: Term) -> Any:
    """`inputs` are the limits, and what f closes over."""
    if not f.output_specs[0].size:
        return inputs[0].full(f.output_specs[0], 0)
    graph = traced(functools.partial(_solve, f, name), specs_of(inputs))
    rules = functools.partial(_gradient, f, name), functools.partial(_tangent, f, name)
    return issue(bind_solver(graph, *rules), *inputs)[0]


def _at_limit(f: Graph, limit: Term, params: Terms) -> Any:
    return choose(op("IsInf", limit), 0, call(f, choose(op("IsInf", limit), 0, limit), *params)[0])


def _gradient(f: Graph, name: str, inputs: Terms, g: Term, needs: Flags) -> MaybeTerms:
    params, wanted = inputs[2:], [x for x, needed in zip(inputs[2:], needs[2:], strict=True) if needed]

    def integrand(x: Term, g: Term, *given: Term) -> list[Term]:
        """The value comes first, as a scale beside which a slope may be nothing but rounding."""
        slopes = vjp(f, [x, *given], g, [False, *needs[2:]])[1:]
        triples = zip(slopes, given, needs[2:], strict=True)
        parts = [y.full(y.handle.spec, 0) if slope is None else slope for slope, y, needed in triples if needed]
        value = op("Sum", abs(g * call(f, x, *given)[0]))
        return [op("ConcatV2", *(part.astype(x.dtype).reshape(-1) for part in (op("StopGradient", value), *parts)))]

    found: list[Term | None] = [
        op("Sum", g * _at_limit(f, limit, params)) * sign if needed else None
        for limit, sign, needed in zip(inputs, (-1, 1), needs, strict=False)
    ]
    if not wanted:
        return found + [None] * len(params)
    flat = _integral(traced(integrand, specs_of([inputs[0], g, *params])), name, *inputs[:2], g, *params)
    cuts = itertools.pairwise(itertools.accumulate((x.size for x in wanted), initial=1))
    parts = (flat[start:end].reshape(x.shape).astype(x.dtype) for (start, end), x in zip(cuts, wanted, strict=True))
    return found + [next(parts) if needed else None for needed in needs[2:]]


def _tangent(f: Graph, name: str, inputs: Terms, tangents: MaybeTerms) -> Term:
    params, moving = inputs[2:], [t for t in tangents[2:] if t is not None]

    def integrand(x: Term, *given: Term) -> list[Term]:
        directions = iter(given[len(params) :])
        ts = [None, *(None if t is None else next(directions) for t in tangents[2:])]
        (value,), (slope,) = jvp(f, [x, *given[: len(params)]], ts)
        return [op("Pack", op("StopGradient", value), slope)]

    triples = zip(inputs, (-1, 1), tangents, strict=False)
    terms = [op("_Masked", _at_limit(f, x, params) * (t * sign), t != 0) for x, sign, t in triples if t is not None]
    if moving:
        graph = traced(integrand, specs_of([inputs[0], *params, *moving]))
        terms.append(_integral(graph, name, *inputs, *moving)[1])
    return functools.reduce(Term.__add__, terms)  # type: ignore[no-any-return]


def _solve(f: Graph, name: str, a: Term, b: Term, *params: Term) -> list[Term]:
    result, ends = f.output_specs[0], op("Pack", a, b)
    finite = op("IsFinite", ends)
    # Beside one infinite end, the middle is a step towards it from the other.
    middle = choose(op("All", finite), a / 2 + b / 2, op("Sum", choose(finite, ends, op("Sign", ends))))
    nothing = a.full(result.with_shape((2, result.size)), 0)
    zero, steps = constant(a, 0), constant(a, 0, "int64")
    first = _March(a != b, nothing, nothing, choose(a != b, zero, 1), zero + _LONGEST_PANEL, steps)
    last = repeat(functools.partial(_try_panel, f), first, [ends.reshape(2, 1), middle, *params])
    total = (last.totals[0] - last.totals[1]).reshape(result.shape)
    # Of the two halves, the one where the function is larger, or not finite, is the likelier cause.
    places, _ = _mapped((last.done + last.length).astype(a.dtype), ends, middle)
    values = abs(call(_at_each(f, 2), places, *params)[0].reshape(2, -1))
    sizes = op("Max", choose(op("IsNan", values), np.inf, values), axis=1)
    place = choose(sizes[0] >= sizes[1], places[0], places[1])
    many = f"{name}: its panels are past {FIXED.named('max_integral_panels')}, as its function swings too fast."
    stuck = f"{name}: it does not converge near {{}}, where its function is not finite, or grows too fast."
    total = required(total, (last.done == 1) | (last.steps < FIXED.max_integral_panels), many, place)
    return [required(total, last.done == 1, stuck, place)]


def _at_each(f: Graph, count: int) -> Graph:
    return batched_graph(f, (True, *[False] * (len(f.inputs) - 1)), count, (True,)).graph


def _mapped(s: Term, ends: Term, middle: Term) -> tuple[Any, Any]:
    """The points at s on the ways from the ends to the middle, and their slopes."""
    infinite, sign = op("IsInf", ends), op("Sign", ends)
    points = choose(infinite, middle + sign * (1 / (s * s) - 1), ends + (middle - ends) * (s * s))
    return points, choose(infinite, sign * -2 / (s * s * s), (middle - ends) * (s * 2))


def _try_panel(f: Graph, state: _March, ends: Term, middle: Term, *params: Term) -> _March:
    progress, dtype = Progress(state.done, state.length), middle.dtype
    points, slopes = _mapped((progress.done + progress.step * _POINTS).astype(dtype), ends, middle)
    (values,) = call(_at_each(f, points.size), points.reshape(-1), *params)
    values = op("_Weighted", slopes.reshape(2, -1, 1), values.reshape(2, len(_POINTS), -1))
    sums = (constant(middle, _RULES, dtype) @ values) * progress.step.astype(dtype)
    totals = state.totals + sums[:, 0]
    # Even a rejected panel shows the scale, which a start like x^0.1 would otherwise never get.
    peaks = op("Maximum", state.peaks, choose(op("IsFinite", totals), abs(totals), 0))
    own, shared = _TOLERANCES[dtype.name]
    tolerance = own * op("Max", peaks, axis=0) + shared * op("Max", peaks)
    accepted, progress = progress.after(error_ratio(sums[:, 1], totals, lambda _: tolerance), _ORDER, _LONGEST_PANEL)
    running = progress.can_go_on & (state.steps + 1 < FIXED.max_integral_panels)
    return _March(running, choose(accepted, totals, state.totals), peaks, *progress, state.steps + 1)
