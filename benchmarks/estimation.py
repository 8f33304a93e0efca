"""Times whole fits and samplers. Each is too long for turns, and only its first run compiles.

Each contender first rehearses on a trivial model, so that no time includes the import of a library.
"""

import statistics

import numpy as np
from arviz_stats.base import array_stats

from benchmarks.contenders import lme4
from benchmarks.problems import posteriors, regressions
from benchmarks.report import Result, Skipped

# Of each posterior: one that compiles, and then those that do not.
RUNS = 3
EFFECTIVE_DRAWS = 1000
# In Monte Carlo standard errors of the difference.
MOST_APART = 5


def _side_by_side(row, contenders, steps, **arguments):
    """For each contender, its answers and their times."""
    return {name: contenders[name].prepare(row.work, row.arguments | arguments, steps) for name in row.contenders}


def _first_fits(row, contenders, **arguments):
    """Each contender's seconds. An answer is the estimates, their standard errors, and anything else to compare."""
    runs = _side_by_side(row, contenders, 1, **arguments)
    (ours,), (theirs,) = (run.answers for run in runs.values())
    message = f"{row.title} {arguments}: the answers differ from those of {row.peers[0]}"
    np.testing.assert_allclose((ours[0] - theirs[0]) / ours[1], 0, atol=row.tolerance, err_msg=message)
    np.testing.assert_allclose(ours[1][: len(theirs[1])], theirs[1], rtol=row.tolerance, err_msg=message)
    np.testing.assert_allclose(ours[2:], theirs[2:], rtol=1e-4, err_msg=message)
    return {name: run.times[0] for name, run in runs.items()}


def regression(row, contenders):
    _side_by_side(row, contenders, 1, name="rehearsal")
    times = [_first_fits(row, contenders, name=name) for name in regressions.CURVES]
    yield Result(row, {name: [sum(each[name] for each in times)] for name in row.contenders})


def mixed_model(row, contenders):
    if why := lme4.why_missing():
        yield Skipped(row, why)
        return
    _side_by_side(row, contenders, 1, size=20)
    yield Result(row, {name: [seconds] for name, seconds in _first_fits(row, contenders).items()})


def _by_element(answer):
    """For each element of the unknowns, its draws by chain."""
    return np.concatenate([x.reshape(*x.shape[:2], -1) for x in answer], axis=2).transpose(2, 0, 1)


def _compare_means(label, ours, theirs):
    errors = np.hypot(*(array_stats.mcse(x, method="mean") for x in (ours, theirs)))
    apart = (ours.mean(axis=(1, 2)) - theirs.mean(axis=(1, 2))) / errors
    np.testing.assert_allclose(apart, 0, atol=MOST_APART, err_msg=f"{label}: the means differ")


def posterior(row, contenders):
    """A line for each posterior, and then the medians over them, with compilation and without."""
    _side_by_side(row, contenders, 1, name="rehearsal")
    results = []
    for problem in posteriors.NAMES:
        label, runs = getattr(posteriors, problem)().label, _side_by_side(row, contenders, RUNS, name=problem)
        draws = {name: [_by_element(answer) for answer in run.answers] for name, run in runs.items()}
        for pair in zip(*draws.values(), strict=True):
            _compare_means(label, *pair)
        costs = {
            name: [
                seconds * EFFECTIVE_DRAWS / float(array_stats.ess(x, method="bulk").min())
                for seconds, x in zip(run.times, draws[name], strict=True)
            ]
            for name, run in runs.items()
        }
        line = row._replace(label=f"posterior: {label}", target=None, first_target=None)
        results.append(Result(line, {k: x[1:] for k, x in costs.items()}, {k: x[0] for k, x in costs.items()}))
        yield results[-1]
    firsts = {name: [result.firsts[name] for result in results] for name in row.contenders}
    yield Result(row._replace(label=f"{row.label}, with compilation", target=row.first_target), firsts)
    later = {name: [statistics.median(result.turns[name]) for result in results] for name in row.contenders}
    yield Result(row._replace(label=f"{row.label}, compiled already"), later)
