"""What the draws say of each unknown, and whether to trust it."""

from typing import NamedTuple

import numpy as np

from tapewire.solvers.host import Host
from tapewire.solvers.sampling.chains import MAX_TREE_DEPTH, Trajectories
from tapewire.solvers.unknowns import Layout
from tapewire.wire.dtypes import Array
from tapewire.wire.pauses import pause
from tapewire.wire.replies import Progress, Summary

# The thresholds of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021).
_MOST_R_HAT, _LEAST_ESS_PER_CHAIN = 1.01, 100
# Each half of each chain needs four.
_LEAST_DRAWS = 8


class Statistics(NamedTuple):
    """The fields of a `Summary`, each a vector over all the elements."""

    mean: Array
    sd: Array
    q5: Array
    q50: Array
    q95: Array
    ess_bulk: Array
    r_hat: Array

    def by_name(self, layout: Layout) -> dict[str, Summary]:
        fields = [layout.split(field) for field in self]
        return {name: Summary(*(field[name] for field in fields)) for name in layout.shapes}


def statistics_of(host: Host, draws: Array) -> Statistics:
    """`draws` is by chain, draw and element."""
    table = np.full((len(Statistics._fields), draws.shape[-1]), np.nan)
    for i, column in enumerate(table.T):
        pause()
        host.report(Progress("summarising", i, draws.shape[-1]))
        x = np.ascontiguousarray(draws[..., i])
        column[:5] = x.mean(), x.std(ddof=1) if x.size > 1 else np.nan, *np.quantile(x, [0.05, 0.5, 0.95])
        if x.shape[1] >= _LEAST_DRAWS and np.isfinite(x).all() and x.min() < x.max():
            column[5:] = _diagnostics(x)
    return Statistics(*table)


def _diagnostics(x: Array) -> tuple[float, float]:
    from arviz_stats.base import array_stats

    # A single chain's halves are compared with each other.
    several = x if len(x) > 1 else x[0, x.size % 2 :].reshape(2, -1)
    return array_stats.ess(x, method="bulk"), array_stats.rhat(several, method="rank")


def warnings_of(found: Trajectories, statistics: Statistics, layout: Layout) -> list[str]:
    chains, length, size = found.positions.shape
    total, said = chains * length, []
    if divergences := found.divergences.sum():
        said.append(
            f"{divergences} of {total} draws ended in a divergence, so the summary may be biased. Raise "
            "target_accept, give the support in lower and upper, or write the model in other unknowns."
        )
    if length < _LEAST_DRAWS:
        said.append(f"With fewer than {_LEAST_DRAWS} draws in a chain, there is no ess_bulk and no r_hat.")
    elif (stuck := found.stuck).any():
        said.append(f"{stuck.sum()} of {chains} chains never moved, so the draws are not from this distribution.")
    if (apart := statistics.r_hat > _MOST_R_HAT).any():
        said.append(
            f"r_hat is over {_MOST_R_HAT} for {layout.listed(apart)} (at most {statistics.r_hat[apart].max():.4g}): "
            "the chains disagree. Run longer; if it stays, the distribution may have several modes, or be improper."
        )
    if (few := statistics.ess_bulk < _LEAST_ESS_PER_CHAIN * chains).any():
        said.append(
            f"ess_bulk is under {_LEAST_ESS_PER_CHAIN * chains} for {layout.listed(few)} (at least "
            f"{statistics.ess_bulk[few].min():.0f}), so the summary is rough. Take more draws."
        )
    if found.cut_short > 0.01 * total:
        said.append(
            f"{found.cut_short} of {total} draws were cut short at {2**MAX_TREE_DEPTH - 1} steps, so the chains move "
            "slowly. Some unknowns may be strongly correlated, or not determined."
        )
    if (broken := ~np.isfinite(statistics.mean) & (np.arange(layout.size) >= size)).any():
        said.append(f"At some draws, {layout.listed(broken)} could not be computed, or was not finite.")
    return said
