"""From a `sample` request to its answer."""

import contextlib
import secrets

import numpy as np

from tapewire.solvers.host import Host
from tapewire.solvers.reported import Reported
from tapewire.solvers.sampling.chains import bytes_needed, load_libraries, trajectories
from tapewire.solvers.sampling.density import Density
from tapewire.solvers.sampling.summary import statistics_of, warnings_of
from tapewire.solvers.sampling.support import Support
from tapewire.solvers.unknowns import unknowns_of
from tapewire.wire import commands
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InvalidArgumentError
from tapewire.wire.pauses import pause
from tapewire.wire.replies import Progress, Sampled

_ELEMENTS_AT_ONCE = 1 << 16


def sample(host: Host, request: commands.Sampling) -> Sampled:
    unknowns = unknowns_of(host, "wrt", request.wrt, request.lower, request.upper)
    reported = Reported(host, request.report, [unknowns], with_errors=False)
    layout, count = unknowns.layout + reported.layout, request.chains * request.draws
    host.reserve(f"{count} draws of {layout.size} elements", 8 * count * layout.size)
    host.reserve("the chains", bytes_needed(request, unknowns.layout.size))
    host.report(Progress("compiling", 0))
    density = Density(host, unknowns)
    load_libraries()
    # R's integers hold such a seed.
    seed = secrets.randbits(31) if request.seed is None else request.seed
    found = trajectories(host, density, request, seed)
    rows = _answered(found.positions.reshape(count, -1), density.support, reported)
    draws = rows.reshape(request.chains, request.draws, layout.size)
    statistics = statistics_of(host, draws)
    warnings = warnings_of(found, statistics, layout) + density.facts.warnings
    kept = layout.split(draws) if request.keep_draws else None
    return Sampled(statistics.by_name(layout), int(found.divergences.sum()), warnings, seed, kept)


def _answered(positions: Array, support: Support, reported: Reported) -> Array:
    """A row for each draw: the unknowns, and then the reported statements, which are NaN where they fail."""
    count, size = positions.shape
    rows, step = np.empty((count, size + reported.layout.size)), 1 + _ELEMENTS_AT_ONCE // size
    for start in range(0, count, step):
        pause()
        rows[start : start + step, :size] = support.constrained(positions[start : start + step])
    for row in rows if reported.layout.size else ():
        row[size:] = np.nan
        with contextlib.suppress(InvalidArgumentError):
            row[size:] = reported.at(row[:size])[0]
    return rows
