import argparse
import asyncio
import contextlib
import os
import statistics
import time

import numpy as np

import benchmarks
from benchmarks import memory, report
from benchmarks.processes import Contender, server, tapewire_server
from benchmarks.rows import ROWS

WARM_UP_S, TURN_S, REST_S = 2.0, 0.3, 0.1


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
        return Contender({"TF in-process": "tensorflow", "PyTorch": "torch", "jax.jit": "jax"}[name], None)


def measure(row, contenders, turns):
    names = ["Tapewire", *row.peers]
    ours, *theirs = (contenders[name].prepare(row.work, row.arguments) for name in names)
    for name, answer in zip(row.peers, theirs, strict=True):
        message = f"{row.label}: the answers differ from those of {name}"
        np.testing.assert_allclose(ours, answer, rtol=1e-4, atol=1e-6 * np.abs(answer).max(), err_msg=message)
    for name in names:
        contenders[name].time(WARM_UP_S)
    medians = {name: [] for name in names}
    for _ in range(turns):
        for name in names:
            time.sleep(REST_S)  # a peer's threads spin for a while after their work
            medians[name].append(statistics.median(contenders[name].time(TURN_S)))
    return report.Result(row, medians)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=benchmarks.__doc__)
    parser.add_argument("--only", default="", help="only the rows whose label holds this text, or 'memory'")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--chart", help="an SVG file to draw the ratios in")
    options = parser.parse_args()
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    results = []
    print(report.TABLE_HEAD)
    with Contenders() as contenders:
        for row in ROWS:
            if options.only in row.label:
                results.append(measure(row, contenders, options.turns))
                print(results[-1].line(), flush=True)
    if options.only in ("", "memory"):
        print("", asyncio.run(memory.over_training()), asyncio.run(memory.over_a_chain()), sep="\n")
    if options.chart:
        report.draw(results, options.chart)


if __name__ == "__main__":
    main()
