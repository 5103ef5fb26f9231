"""tickwise beside its peers and the hardware's floor, on one thread, called from Python.

`python benchmarks/run.py [WORKLOAD ...]` prints the table. A run of all workloads also draws the
README's chart. docs/performance.md says what to install.
"""

import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peers
import torch
from limit import floor_seconds
from peers import Step
from workloads import WORKLOADS, Workload

import tickwise as tw
from tickwise.cli import silero
from tickwise.runtime.explain import table

CHART = Path(__file__).parents[1] / "docs" / "speed.svg"
SILERO = {
    f"silero{suffix}": Workload(silero.pretrained, (streams, silero.HOP), 1, 0)
    for suffix, streams in (("", 1), ("-256", 256))
}


@dataclass(frozen=True)
class Result:
    name: str
    seconds: float
    peers: dict[str, float]
    floor: float | None
    p99: float
    error: float

    @property
    def ratio(self) -> float:
        return min(self.peers.values()) / self.seconds


def compiled(work: Workload) -> tw.Program:
    example = work.signal(4 * work.chunk, streams=1)
    return tw.compile(work.model(), example, time_dim=work.time_dim, chunk=work.chunk)


def tickwise_step(work: Workload) -> Step:
    if work.step_shape[0] == 1:
        return compiled(work).stream().push
    pool = compiled(work).pool()
    ids = [pool.open() for _ in range(work.step_shape[0])]
    return lambda x: pool.push(ids, x)[:, 0]


def step_times(step: Step, x: np.ndarray, seconds: float = 1.0) -> np.ndarray:
    stamps = [time.perf_counter()]
    while stamps[-1] - stamps[0] < seconds:
        step(x)
        stamps.append(time.perf_counter())
    return np.diff(stamps)


def measure(name: str, work: Workload) -> Result:
    ours = tickwise_step(work)
    error = peers.error(ours, work)
    if name in SILERO:
        rivals = {"onnxruntime": silero.MakersStream(work.step_shape[0]).push}
    else:
        rivals = peers.working_peers(work)
        if "window" in rivals and work.step_shape[0] == 1:
            rivals["window"](work.signal(work.window).numpy())
    times = peers.race({"tickwise": ours, **rivals}, work)
    p99 = float(np.quantile(step_times(ours, work.signal(work.chunk).numpy()), 0.99))
    floor = None if name in SILERO else floor_seconds(work)
    return Result(name, times.pop("tickwise"), times, floor, p99, error)


def microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1e6 * seconds:,.{int(seconds < 1e-4)}f}"


def report(results: list[Result]) -> str:
    header = [
        "us per step",
        "tickwise",
        "p99",
        *peers.PEERS,
        "floor",
        "vs peer",
        "vs floor",
        "error",
    ]
    rows = [
        [
            r.name,
            *map(microseconds, (r.seconds, r.p99, *map(r.peers.get, peers.PEERS), r.floor)),
            f"{r.ratio:.1f}x",
            "-" if r.floor is None else f"{r.seconds / r.floor:.1f}x",
            f"{r.error:.0e}",
        ]
        for r in results
    ]
    lines = [table(header, rows, right=range(1, len(header))), ""]
    ratios = {r.name: r.ratio for r in results if r.name in WORKLOADS}
    single = [ratio for name, ratio in ratios.items() if WORKLOADS[name].step_shape[0] == 1]
    for title, values in (("single-stream workloads", single), ("workloads", ratios.values())):
        if values:
            mean = statistics.geometric_mean(values)
            lines.append(f"geometric mean of {len(values)} {title}: {mean:.1f}x the fastest peer")
    return "\n".join(lines)


def draw(results: list[Result]) -> None:
    import matplotlib

    matplotlib.use("svg")
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tickwise", "font.size": 10})
    figure, axes = plt.subplots(figsize=(7.5, 3.6), layout="constrained")
    ranked = sorted(results, key=lambda r: r.ratio)
    bars = axes.barh([r.name for r in ranked], [r.ratio for r in ranked], 0.7, color="#2a6fb0")
    labels = [
        f"{r.ratio:.1f}x  ({microseconds(r.seconds)} us; {min(r.peers, key=r.peers.__getitem__)} "
        f"{microseconds(min(r.peers.values()))})"
        for r in ranked
    ]
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.axvline(1, color="#999999", linewidth=1)
    axes.set_xlim(0, 1.6 * ranked[-1].ratio)
    axes.set_xlabel("times as fast as the fastest peer, per step, on one thread")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    torch.set_num_threads(1)
    everything = WORKLOADS | SILERO
    if unknown := set(sys.argv[1:]) - set(everything):
        sys.exit(f"no such workload: {', '.join(unknown)}; choose from {', '.join(everything)}")
    measured = [measure(name, everything[name]) for name in sys.argv[1:] or everything]
    print(report(measured))
    if not sys.argv[1:]:
        draw(measured)
