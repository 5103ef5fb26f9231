"""Models that fit in a core's cache, beside their peers on one thread. run.py prints the table."""

import statistics
import time
from dataclasses import dataclass

import numpy as np
import peers
from limit import floor_seconds
from peers import Step
from workloads import WORKLOADS, Workload

import tickwise as tw
from tickwise.cli import silero
from tickwise.runtime.explain import table

SILERO = {
    f"silero{suffix}": Workload(silero.pretrained, (streams, silero.HOP), 1, 0)
    for suffix, streams in (("", 1), ("-256", 256))
}
EVERYTHING = WORKLOADS | SILERO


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


def measure(name: str) -> Result:
    ours = tickwise_step(work := EVERYTHING[name])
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
