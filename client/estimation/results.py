"""What `fit`, `minimize` and `sample` give."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tapewire.client.estimation.tables import Labels, Table, formatted, number, rows_of
from tapewire.wire.errors import FailedPreconditionError, InvalidArgumentError

_STATISTICS = ("mean", "sd", "q5", "q50", "q95", "ess_bulk", "r_hat")


class _Printed:
    def _table(self, labels: Labels) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._table({}).text()

    def _repr_html_(self) -> str:
        return self._table({}).html()


@dataclass(frozen=True, eq=False, repr=False)
class Estimates(_Printed):
    """What `Context.fit` and `Context.minimize` give. It prints as a table, with its warnings.

    `solution[name]`, `std_errors[name]` and `covariance[a][b]` are arrays, or NumPy numbers for scalars; the last two
    are None if errors were not asked for. It also has `value`, `converged`, `message`, `iterations`, `warnings`
    and, for a fit, `dof`.
    """

    solution: dict[str, Any]
    value: float
    converged: bool
    message: str
    iterations: int
    warnings: list[str]
    std_errors: dict[str, Any] | None = None
    covariance: dict[str, dict[str, Any]] | None = None
    dof: int | None = None

    def intervals(self, level: float = 0.95) -> dict[str, tuple[Any, Any]]:
        """The ends of a confidence interval for each name that has an error: by Student's t for a fit, else normal."""
        from scipy.special import ndtri, stdtrit

        if self.std_errors is None:
            raise FailedPreconditionError("intervals need errors; give minimize errors=True.")
        if not 0 < level < 1:
            raise InvalidArgumentError(f"the level must be between 0 and 1, like 0.95, but it is {level}.")
        factor = ndtri((1 + level) / 2) if self.dof is None else stdtrit(self.dof, (1 + level) / 2)
        return {
            name: (self.solution[name] - factor * error, self.solution[name] + factor * error)
            for name, error in self.std_errors.items()
        }

    def _table(self, labels: Labels) -> Table:
        def cells(x: float, error: float | None = None, *ends: float) -> list[str]:
            if error is None:
                return [number(x)]
            return [number(x, error), formatted(error, ".3g"), *(number(end, error) for end in ends)]

        columns = {name: [x] for name, x in self.solution.items()}
        headings = ["estimate"]
        if self.std_errors is not None:
            headings += ["std error", "2.5%", "97.5%"]
            for name, ends in self.intervals().items():
                columns[name] += [self.std_errors[name], *ends]
        if self.dof is None:
            value = f"The value is {self.value:.10g}"
        else:
            value = f"The sum of squares is {self.value:.6g} on {self.dof} degree(s) of freedom"
        notes = [f"{value}, after {self.iterations} iteration(s).", self.message]
        return Table(headings, rows_of(columns, cells, labels), notes, self.warnings)


@dataclass(frozen=True, eq=False, repr=False)
class Posterior(_Printed):
    """What `Context.sample` gives. It prints as a table, with its warnings.

    `summary[name]` is a dict of `mean`, `sd`, `q5`, `q50`, `q95`, `ess_bulk` and `r_hat`. `draws[name]` is an array by
    chain and draw. It also has `divergences`, `warnings`, and the `seed` that gives the same draws again.
    """

    summary: dict[str, dict[str, Any]]
    divergences: int
    warnings: list[str]
    seed: int
    draws: dict[str, Any] | None = None

    def to_arviz(self) -> Any:
        """The draws, as the `posterior` group of ArviZ's InferenceData. ArviZ must be installed."""
        if self.draws is None:
            raise FailedPreconditionError("there are no draws to convert; sample without keep_draws=False.")
        return importlib.import_module("arviz").convert_to_inference_data(self.draws)

    def _table(self, labels: Labels) -> Table:
        def cells(mean: float, sd: float, q5: float, q50: float, q95: float, ess: float, r_hat: float) -> list[str]:
            quantiles = (number(x, sd) for x in (q5, q50, q95))
            return [number(mean, sd), formatted(sd, ".3g"), *quantiles, formatted(ess, ".0f"), formatted(r_hat, ".3f")]

        columns = {name: [found[field] for field in _STATISTICS] for name, found in self.summary.items()}
        notes = [f"{self.divergences} divergence(s). The seed is {self.seed}."]
        return Table(_STATISTICS, rows_of(columns, cells, labels), notes, self.warnings)


def result_of(kind: Any, reply: Mapping[str, Any]) -> Any:
    """A later release of the service may answer more fields."""
    return kind(**{field: _unboxed(x) for field, x in reply.items() if field in kind.__dataclass_fields__})


def _unboxed(x: Any) -> Any:
    if isinstance(x, dict):
        return {key: _unboxed(item) for key, item in x.items()}
    return x[()] if isinstance(x, np.ndarray) and not x.ndim else x
