"""Compares a function's derivatives with central differences in float64.

No one step suits every function, so each element is tried at three scales. At each, two differences give an
extrapolated estimate and a bound on its error, and the estimate with the smallest bound is the one compared.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapewire.executor.dispatcher import Term
from tapewire.executor.handles import Handle
from tapewire.executor.ops.notation import op
from tapewire.gradients.functions.definition import Definition
from tapewire.gradients.functions.evaluation import Evaluation, Wanted, single_value
from tapewire.gradients.functions.tracing import Trace, Traceable
from tapewire.gradients.graphs import scan
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError, shown, suggestion
from tapewire.wire.replies import Checked, WorstElement

MAX_DERIVATIVES = 250_000
_OFFSETS = [1.0, -1.0, 0.5, -0.5]
_SCALES = 3


class Check(Traceable):
    """Gives the value, then for each name its Jacobian, the steps taken, and the values there."""

    def __init__(self, function: Definition, wrt: Sequence[str]) -> None:
        super().__init__(function.name, function.captures)
        self._function = function.widened()
        self._wrt = tuple(wrt)

    def emit(self, trace: Trace) -> tuple[list[Handle], Any]:
        plain, names = trace.dispatcher, self._function.param_names
        for name in self._wrt:
            if name not in names:
                raise InvalidArgumentError(f"there is no parameter {shown(name)} to check{suggestion(name, names)}")
        point = [plain.op("Cast", x, dtype="float64") if x.spec.is_float else x for x in trace.arguments]
        captured = trace.values()
        call = Evaluation.of(self._function, Wanted(self._wrt)).specialised(tuple(x.spec for x in point))
        value, *jacobians = call.issue(plain, point, trace)
        if (count := sum(jacobian.spec.size for jacobian in jacobians)) > MAX_DERIVATIVES:
            raise ResourceExhaustedError(f"{count} derivatives are past the checker's limit of {MAX_DERIVATIVES}.")
        results = [value]
        for name, jacobian in zip(self._wrt, jacobians, strict=True):
            results += [jacobian, *self._probe(trace, [*point, *captured], names.index(name))]
        return results, call.facts

    def _probe(self, trace: Trace, given: list[Handle], position: int) -> list[Handle]:
        x = Term(trace.dispatcher, given[position]).reshape(-1, 1, 1)
        size = abs(x)
        coarse = op("Maximum", size, 1) * 1e-4
        fine = op("SelectV2", size > 0, op("Minimum", size, 1) * 1e-5, 1e-9)
        steps = op("ConcatV2", coarse, coarse * 1e-2, fine, axis=1)
        moved = (x + steps * _OFFSETS).reshape(-1)
        rows = x._op("Range", (), {"limit": moved.size, "dtype": "int64"}) // (_SCALES * len(_OFFSETS))

        count = len(given) - len(self.captures)
        inner = Trace(
            [
                rows.handle.spec.with_shape(()),
                moved.handle.spec.with_shape(()),
                *(h.spec for h in given[:count]),
            ],
            self.captures,
        )
        row, there, *point = (Term(inner.dispatcher, handle) for handle in inner.arguments)
        here = row._op("Range", (), {"limit": x.size, "dtype": "int64"}).reshape(point[position].shape) == row
        point[position] = op("SelectV2", here, there, point[position])
        value = single_value(inner, inner.dispatcher, self._function, [term.handle for term in point])
        (values,) = scan(
            trace.dispatcher,
            inner.tracer.graph([value]),
            [rows.handle, moved.handle, *given],
            0,
            2,
            moved.size,
        )
        return [moved.handle, values]


def _estimate(moved: Array, values: Array, outputs: int) -> tuple[Array, Array]:
    """The derivatives and their error bounds, as [outputs, inputs]."""
    epsilon = np.finfo(values.dtype if values.dtype.kind == "f" else np.float64).eps
    x = moved.reshape(-1, _SCALES, len(_OFFSETS), 1)
    f = values.astype(np.float64).reshape(*x.shape[:3], outputs)
    wide, narrow = ((f[:, :, i] - f[:, :, i + 1]) / (x[:, :, i] - x[:, :, i + 1]) for i in (0, 2))
    bound = np.abs(wide - narrow) + 8 * epsilon * np.abs(f).max(2) / (x[:, :, 2] - x[:, :, 3])
    bound[~np.isfinite(bound)] = np.inf
    best = bound.argmin(1)[:, None]
    return np.take_along_axis(narrow + (narrow - wide) / 3, best, 1)[:, 0].T, bound.min(1).T


def verdict(wrt: Sequence[str], nulls: Sequence[bool], arrays: Sequence[Array], rtol: float, atol: float) -> Checked:
    value, worst, worst_ratio, worst_null = arrays[0], None, -1.0, False
    for n, (name, null) in enumerate(zip(wrt, nulls, strict=True)):
        jacobian, moved, values = arrays[1 + 3 * n : 4 + 3 * n]
        if jacobian.size == 0:
            continue
        with np.errstate(all="ignore"):
            numeric, bound = _estimate(moved, values, value.size)
            analytic = np.reshape(jacobian, numeric.shape)
            error = np.abs(analytic - numeric)
            # A null gradient claims exactly zero, so it gets no allowance but the estimate's own error.
            tolerance = 2 * bound + (0 if null else atol + rtol * np.abs(numeric))
            ratio = np.where(error == 0, 0, error / tolerance)
        ratio[np.isnan(ratio) | np.isinf(bound)] = np.inf
        at = np.unravel_index(ratio.argmax(), ratio.shape)
        if ratio[at] > worst_ratio:
            worst_ratio, worst_null = ratio[at], null
            index = list(map(int, np.unravel_index(ratio.argmax(), jacobian.shape))) if jacobian.ndim else []
            figures = (np.asarray(array[at]) for array in (analytic, numeric, error, tolerance))
            worst = WorstElement(name, index[value.ndim :], index[: value.ndim], *figures)
    if worst is None:
        return Checked(True, "there are no derivatives to compare.", None)
    found = "null" if worst_null else f"{worst.analytic:.10g}"
    detail = (
        f"the derivatives {'agree' if worst_ratio <= 1 else 'disagree'}; the worst, for {worst.input}{worst.index}, "
        f"is {found} against a central difference of {worst.numeric:.10g}."
    )
    return Checked(bool(worst_ratio <= 1), detail, worst)
