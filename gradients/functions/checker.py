"""Compares a function's derivatives with central differences in float64.

No one step suits every function, so each element is tried on a ladder of them. On each rung, two differences
give an extrapolated estimate and a bound on its error. A derivative must match the best rung, or another
that has converged. A complex tensor is checked as a real one, with a last axis for its two parts.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import double
from tapewire.executor.ops.spec import Spec
from tapewire.executor.ops.tiles import tiles
from tapewire.executor.runtime.dispatcher import Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.functions.definition import Definition
from tapewire.gradients.functions.evaluation import Evaluator, Wanted, single_value
from tapewire.gradients.functions.tracing import Trace, Traceable
from tapewire.gradients.transforms.graphs import scan
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError, shown, suggestion
from tapewire.wire.limits import FIXED
from tapewire.wire.pauses import pause
from tapewire.wire.replies import Checked, WorstElement

_OFFSETS = [1.0, -1.0, 0.5, -0.5]
# Steps, as parts of max(|x|, 1); then as parts of |x|, for an x too small for those.
_STEPS = [10.0**-power for power in (3, 4.5, 6, 7.5, 9, 10.5, 12)]
_RELATIVE_STEPS = [10.0**-3.5, 1e-5]
_RUNGS = len(_STEPS) + len(_RELATIVE_STEPS)
# Relative errors within which a rung has found the slope roughly, and precisely.
_ROUGH, _PRECISE = 1e-3, 1e-7
_COMPARED_AT_ONCE = 1024


class GradientCheck(Traceable):
    """Gives the value, then for each name its Jacobian, its point, the points moved to, and the values there."""

    def __init__(self, function: Definition, wrt: Sequence[str]) -> None:
        super().__init__(function.name, function.captures)
        self._function = function.widened()
        self._wrt = tuple(wrt)

    def emit(self, trace: Trace) -> tuple[list[Handle], Any]:
        plain, names = trace.dispatcher, self._function.param_names
        for name in self._wrt:
            if name not in names:
                raise InvalidArgumentError(f"there is no parameter {shown(name)} to check{suggestion(name, names)}")
        point = [
            plain.op("Cast", x, dtype=double(x.spec.dtype).name) if x.spec.is_float else x for x in trace.arguments
        ]
        captured = trace.values()
        trace.tracer.hidden.update(trace.arguments[names.index(name)] for name in self._wrt)
        call = trace.specialised(self._function.derived(Evaluator, Wanted(self._wrt)), point)
        value, *jacobians = call.issue(plain, point, trace)
        if (count := sum(jacobian.spec.size for jacobian in jacobians)) > FIXED.max_checked_derivatives:
            raise ResourceExhaustedError(f"{count} derivatives are past {FIXED.named('max_checked_derivatives')}.")
        results = [_as_real(Term(plain, value)).handle]
        for position, jacobian in zip(map(names.index, self._wrt), jacobians, strict=True):
            by_parts = _real_jacobian(Term(plain, jacobian), value.spec, point[position].spec)
            results += [by_parts.handle, *self._probe(trace, [*point, *captured], position)]
        return results, call.facts.nulls

    def _probe(self, trace: Trace, given: list[Handle], position: int) -> list[Handle]:
        x = _as_real(Term(trace.dispatcher, given[position])).reshape(-1, 1, 1)
        size = abs(x)
        scales = (op("Maximum", size, 1), _STEPS), (op("SelectV2", size > 0, size, 1e-12), _RELATIVE_STEPS)
        steps = op("ConcatV2", *(scale * [[part] for part in parts] for scale, parts in scales), axis=1)
        moved = (x + steps * _OFFSETS).reshape(-1)
        rows = x._op("Range", (), {"limit": moved.size, "dtype": "int64"}) // (_RUNGS * len(_OFFSETS))

        count = len(given) - len(self.captures)
        inner = Trace(
            [
                rows.handle.spec.with_shape(()),
                moved.handle.spec.with_shape(()),
                *(h.spec for h in given[:count]),
            ],
            self.captures,
            ask=trace.asking(self, [None, None, *given[:count]]),
        )
        row, there, *point = (Term(inner.dispatcher, handle) for handle in inner.arguments)
        parts = _as_real(point[position])
        here = row._op("Range", (), {"limit": x.size, "dtype": "int64"}).reshape(parts.shape) == row
        parts = op("SelectV2", here, there, parts)
        point[position] = op("Complex", *op("Unpack", parts, axis=-1)) if given[position].spec.is_complex else parts
        value, _ = single_value(inner, inner.dispatcher, self._function, [term.handle for term in point])
        (values,) = scan(
            trace.dispatcher,
            inner.tracer.graph([_as_real(Term(inner.dispatcher, value)).handle]),
            [rows.handle, moved.handle, *given],
            0,
            2,
            moved.size,
        )
        return [x.handle, moved.handle, values]


def _as_real(x: Term, axis: int = -1) -> Term:
    found: Term = op("Pack", op("Real", x), op("Imag", x), axis=axis) if x._spec.is_complex else x
    return found


def _real_jacobian(jacobian: Term, value: Spec, source: Spec) -> Term:
    if value.is_complex and source.is_complex:
        # It is holomorphic, so along the imaginary axis its slope is i times that.
        return _as_real(op("Pack", jacobian, jacobian * 1j, axis=-1), value.rank)
    return _as_real(jacobian, value.rank if value.is_complex else -1)


class _Rungs(NamedTuple):
    """Each is [rung, output, input]."""

    estimate: Array
    # All the doubt about an estimate, and the part of it that comes from rounding the values.
    error: Array
    rounding: Array
    # How far the slopes on either side differ, beyond what curvature explains.
    kink: Array

    def trusted(self) -> Array:
        doubt = self.error + self.kink
        doubt[np.isnan(doubt)] = np.inf
        # A step too small to change the value gives a confident 0, so a rung that finds a slope goes first.
        found = doubt < _ROUGH * np.abs(self.estimate)
        best = np.where(found | ~found.any(0), doubt, np.inf).argmin(0)
        precise: Array = doubt < _PRECISE * np.abs(self.estimate)
        np.put_along_axis(precise, best[None], True, 0)
        return precise


def _climb(point: Array, value: Array, moved: Array, values: Array) -> _Rungs:
    epsilon = np.finfo(values.dtype if values.dtype.kind == "f" else np.float64).eps
    x = moved.reshape(point.size, _RUNGS, len(_OFFSETS), 1).transpose(2, 1, 3, 0) - point.reshape(-1)
    f = values.reshape(point.size, _RUNGS, len(_OFFSETS), value.size).transpose(2, 1, 3, 0).astype(np.float64, "C")
    step = x[2] - x[3]
    rounding = 8 * epsilon * np.abs(f).max(0) / step
    f -= value.reshape(-1, 1)
    wide, narrow = (f[0] - f[1]) / (x[0] - x[1]), (f[2] - f[3]) / step
    f /= x
    kink = np.abs(2 * (f[2] - f[3]) - (f[0] - f[1]))
    # Noise from cancellation inside the function can hide on one rung by chance, but shows on the finer ones.
    noise = np.abs(wide - narrow) * step
    finest_first = np.argsort(step, 0)
    so_far = np.fmax.accumulate(np.take_along_axis(np.where(np.isinf(noise), np.nan, noise), finest_first, 0), 0)
    noise = np.maximum(noise, np.take_along_axis(so_far, np.argsort(finest_first, 0), 0))
    return _Rungs(narrow + (narrow - wide) / 3, noise / step + rounding, rounding, kink)


def _compare(analytic: Array, largest: float, rungs: _Rungs, null: bool, rtol: float, atol: float) -> list[Array]:
    """For each derivative, on its best trusted rung: error over tolerance, estimate, error, tolerance, kink."""
    # A rung that has not converged confirms nothing, however wide its bound.
    doubt = np.minimum(2 * rungs.error, 2 * rungs.rounding + atol + _ROUGH * largest)
    # A null gradient claims exactly zero, so it gets no allowance but the estimate's own error.
    tolerance = doubt + (0 if null else atol + rtol * np.abs(rungs.estimate))
    error = np.abs(analytic - rungs.estimate)
    ratio = np.where(error == 0, 0, error / tolerance)
    ratio[np.isnan(ratio)] = np.inf
    rung = np.where(rungs.trusted(), np.minimum(ratio, 1e300), np.inf).argmin(0)[None]
    return [np.take_along_axis(array, rung, 0)[0] for array in (ratio, rungs.estimate, error, tolerance, rungs.kink)]


def verdict(wrt: Sequence[str], nulls: Sequence[bool], arrays: Sequence[Array], rtol: float, atol: float) -> Checked:
    value, worst, worst_ratio, worst_null, at_kink, skipped = arrays[0], None, -1.0, False, False, 0
    for n, (name, null) in enumerate(zip(wrt, nulls, strict=True)):
        jacobian, point, moved, values = arrays[1 + 4 * n : 5 + 4 * n]
        if jacobian.size == 0:
            continue
        analytic = np.reshape(jacobian, (value.size, point.size))
        largest = np.abs(analytic).max(initial=0, where=np.isfinite(analytic))
        flat, blocks = np.reshape(point, -1), []
        moved, values = moved.reshape(flat.size, -1), values.reshape(flat.size, -1)
        for (cut,) in tiles(flat.shape, _COMPARED_AT_ONCE // value.size):
            pause()
            with np.errstate(all="ignore"):
                rungs = _climb(flat[cut], value, moved[cut], values[cut])
                blocks.append(_compare(analytic[:, cut], largest, rungs, null, rtol, atol))
        ratio, *figures, kink = np.concatenate(blocks, -1)
        # No step moves an infinity, such as a masked logit.
        infinite = np.isinf(value).reshape(-1, 1) | np.isinf(point).reshape(-1)
        ratio[infinite], skipped = -1, skipped + int(infinite.sum())
        at = np.unravel_index(ratio.argmax(), ratio.shape)
        if ratio[at] > worst_ratio:
            worst_ratio, worst_null, at_kink = ratio[at], null, kink[at] >= figures[1][at] > 0
            index = list(map(int, np.unravel_index(ratio.argmax(), jacobian.shape))) if jacobian.ndim else []
            found = (np.asarray(array[at]) for array in (analytic, *figures))
            worst = WorstElement(name, index[value.ndim :], index[: value.ndim], *found)
    notes = f" {skipped} at an infinite input or value could not be compared." if skipped else ""
    if worst is None:
        return Checked(not skipped, f"there are no derivatives to compare.{notes}", None)
    agree = bool(worst_ratio <= 1)
    if at_kink and not agree:
        notes += " The function is not smooth there; check a point nearby."
    claimed = "null" if worst_null else f"{worst.analytic:.10g}"
    detail = (
        f"the derivatives {'agree' if agree else 'disagree'}; the worst, for {worst.input}{worst.index}, "
        f"is {claimed} against a central difference of {worst.numeric:.10g}.{notes}"
    )
    return Checked(agree, detail, worst)
