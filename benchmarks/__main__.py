import argparse
import asyncio
import contextlib
import os
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import benchmarks
from benchmarks import estimation, memory, report
from benchmarks.processes import Contender, server, tapewire_server
from benchmarks.rows import GROUPS

# A peer's threads spin for a while after their work.
REST_S = 0.1
# The modules in `contenders/` of the peers that need no server.
MODULES = {
    "TF in-process": "tensorflow",
    "PyTorch": "torch",
    "jax.jit": "jax",
    "Diffrax": "diffrax",
    "SciPy with jax.jit": "scipy",
    "lme4": "lme4",
    "NumPyro": "numpyro",
}


class Pace(NamedTuple):
    """How long a row is timed, and how the steps of a turn become one figure."""

    warm_up_s: float
    turns: int
    turn_s: float | None
    summary: Callable


class Contenders(contextlib.ExitStack):
    """Each is started when it is first needed."""

    def __init__(self):
        super().__init__()
        self._started = {}

    def __getitem__(self, name):
        if name not in self._started:
            self._started[name] = self.enter_context(contextlib.closing(self._start(name)))
        return self._started[name]

    def _start(self, name):
        match name:
            case "Tapewire":
                return Contender("tapewire", "http://" + self.enter_context(tapewire_server())[0])
            case "bare route":
                return Contender("bare", "http://" + self.enter_context(server("benchmarks.contenders.bare"))[0])
            case "TF remote":
                return Contender("tensorflow", self.enter_context(server("benchmarks.contenders.tensorflow"))[0])
        return Contender(MODULES[name], None)


def compare(row, ours, theirs, peer):
    """Each side is a list of steps' answers, and an answer is a list of arrays."""
    message = f"{row.title}: the answers differ from those of {peer}"
    for found, wanted in zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True):
        margin = row.tolerance / 100 * np.abs(wanted).max()
        np.testing.assert_allclose(found, wanted, rtol=row.tolerance, atol=margin, err_msg=message)


def measure(row, contenders, pace):
    """The row's results, a line of the table each."""
    if pace.turn_s is None:
        return getattr(estimation, row.work)(row, contenders)
    names = row.contenders
    answers, firsts = {}, {}
    for name in names:
        answers[name], (firsts[name], *_) = contenders[name].prepare(row.work, row.arguments)
        contenders[name].time(pace.warm_up_s)
    for name in row.peers:
        compare(row, answers["Tapewire"], answers[name], name)
    turns = {name: [] for name in names}
    for _ in range(pace.turns):
        for name in names:
            time.sleep(REST_S)
            turns[name].append(pace.summary(contenders[name].time(pace.turn_s)))
    return [report.Result(row, turns, firsts)]


def read_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=benchmarks.__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], help="the rows whose label or group holds one of these texts, or 'memory'"
    )
    parser.add_argument("--size", type=int, help="another size, for the rows that have one")
    parser.add_argument("--quick", action="store_true", help="for tuning: short turns, and the fastest step of each")
    parser.add_argument("--turns", type=int, help="7, or 3 if quick")
    parser.add_argument("--chart", help="an SVG file to draw the ratios in")
    return parser.parse_args()


def main():
    options = read_options()
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    results = []
    with Contenders() as contenders:
        for group in GROUPS:
            rows = [row for row in group.rows if any(x in row.title or x in group.title for x in options.only)]
            if options.quick:
                pace = Pace(group.warm_up_s / 2, options.turns or 3, group.turn_s and 0.1, min)
            else:
                pace = Pace(group.warm_up_s, options.turns or 7, group.turn_s, statistics.median)
            if rows:
                print(f"\n## {group.title}\n\n{report.TABLE_HEAD}")
            for row in rows:
                for result in measure(row.resized(options.size) if options.size else row, contenders, pace):
                    results.append(result)
                    print(result.line(), flush=True)
    if {"", "memory"}.intersection(options.only):
        print("", asyncio.run(memory.over_training()), asyncio.run(memory.over_a_chain()), sep="\n")
        print("", memory.over_networks(), sep="\n")
    if options.chart:
        report.draw(results, options.chart)


if __name__ == "__main__":
    main()
