"""Draws the README's chart."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Bar:
    name: str
    seconds: float
    peer: str
    peer_seconds: float

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds

    @property
    def label(self) -> str:
        unit, scale = ("ms", 1e3) if self.seconds > 1e-3 else ("us", 1e6)
        ours, theirs = (
            f"{scale * each:,.{int(scale * each < 100)}f}"
            for each in (self.seconds, self.peer_seconds)
        )
        return f"{self.ratio:.1f}x  ({ours} {unit}; {self.peer} {theirs})"


def draw(panels: dict[str, list[Bar]], path: Path) -> None:
    import matplotlib

    matplotlib.use("svg")
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tickwise", "font.size": 10})
    heights = [len(bars) for bars in panels.values()]
    figure = plt.figure(figsize=(7.5, 1.4 + 0.27 * sum(heights)), layout="constrained")
    column = figure.subplots(len(panels), height_ratios=heights, squeeze=False)[:, 0]
    for axes, (title, bars) in zip(column, panels.items(), strict=True):
        ranked = sorted(bars, key=lambda bar: bar.ratio)
        drawn = axes.barh([b.name for b in ranked], [b.ratio for b in ranked], 0.7, color="#2a6fb0")
        axes.bar_label(drawn, [bar.label for bar in ranked], padding=4, fontsize=9)
        axes.axvline(1, color="#999999", linewidth=1)
        axes.set_xlim(0, 1.8 * ranked[-1].ratio)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
    column[-1].set_xlabel("times as fast as the fastest peer, per step")
    figure.savefig(path, metadata={"Date": None, "Creator": None})
