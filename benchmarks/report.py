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
    # For each contender, its median step in each turn, in seconds.
    turns: dict
    # For each contender, the seconds to its first answer, with tracing and any compilation that it waits for.
    firsts: dict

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
        ratio = f"**{self.ratio:.2f}** ({min(self.ratios):.2f} to {max(self.ratios):.2f})"
        target = "" if row.target is None else f"{row.target:.2g}{', missed' * self.missed}"
        firsts = ", ".join(_duration(self.firsts[name]) for name in ("Tapewire", row.peers[0]))
        if row.first_target is not None:
            first = self.firsts["Tapewire"] / self.firsts[row.peers[0]]
            firsts += f": **{first:.2f}**, target {row.first_target:.2g}{', missed' * (first > row.first_target)}"
        return f"| {' | '.join([row.title, self.time('Tapewire'), peer, ratio, target, firsts, ', '.join(others)])} |"


def draw(results, path):
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    matplotlib.rcParams["svg.fonttype"] = "none"
    shown = [result for result in reversed(results) if result.row.target is not None]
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
