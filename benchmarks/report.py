"""The results, as a Markdown table and as a chart."""

import statistics
from typing import NamedTuple

from benchmarks.rows import Row

TABLE_HEAD = (
    "| Work | Tapewire | Peer | Ratio (range) | Target | First answer, ours and the peer's | Other peers |\n"
    "|---|--:|---|--:|--:|--:|---|"
)


def _duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


class Result(NamedTuple):
    row: Row
    # For each contender, its median step in each turn, in seconds; or its time for each of several problems.
    turns: dict
    # For each contender, the seconds to its first answer, with tracing and any compilation that it waits for.
    firsts: dict | None = None

    def time(self, contender):
        return _duration(statistics.median(self.turns[contender]))

    @property
    def ratios(self):
        return [
            ours / theirs for ours, theirs in zip(self.turns["Tapewire"], self.turns[self.row.peers[0]], strict=True)
        ]

    @property
    def ratio(self):
        return statistics.median(self.ratios)

    @property
    def missed(self):
        return self.row.target is not None and self.ratio > self.row.target

    def line(self):
        row = self.row
        peer, *others = (f"{name} {self.time(name)}" for name in row.peers)
        ratio = f"**{self.ratio:.2f}**"
        if len(self.ratios) > 1:
            ratio += f" ({min(self.ratios):.2f} to {max(self.ratios):.2f})"
        target = "" if row.target is None else f"{row.target:.2g}{', missed' * self.missed}"
        cells = [row.title, self.time("Tapewire"), peer, ratio, target, self._first_answers(), ", ".join(others)]
        return f"| {' | '.join(cells)} |"

    def _first_answers(self):
        if self.firsts is None:
            return ""
        ours, theirs, target = self.firsts["Tapewire"], self.firsts[self.row.peers[0]], self.row.first_target
        times = f"{_duration(ours)}, {_duration(theirs)}"
        if target is None:
            return times
        return f"{times}: **{ours / theirs:.2f}**, target {target:.2g}{', missed' * (ours / theirs > target)}"


class Skipped(NamedTuple):
    row: Row
    why: str

    def line(self):
        return f"| {self.row.title} | | {self.row.peers[0]} | skipped: {self.why} | | | |"


def draw(results, path):
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    matplotlib.rcParams["svg.fonttype"] = "none"
    shown = [result for result in reversed(results) if isinstance(result, Result) and result.row.target is not None]
    labels = [f"{result.row.title}\nagainst {result.row.peers[0]}" for result in shown]
    figure, axes = pyplot.subplots(figsize=(9, 0.48 * len(shown) + 1), layout="constrained")
    bars = axes.barh(labels, [r.ratio for r in shown], color=["#c8553d" if r.missed else "#2a7f9e" for r in shown])
    axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.scatter(
        [result.row.target for result in shown], labels, marker="|", s=260, color="black", label="target", zorder=3
    )
    axes.axvline(1, color="grey", linestyle=":", label="the peer")
    axes.set_xlabel("Tapewire's time, as a ratio to the peer's (less is faster)")
    axes.tick_params(axis="y", labelsize=8)
    axes.legend(loc="upper right")
    figure.savefig(path, metadata={"Date": None, "Creator": None})
