"""Large, thin and long models, rounded weights and threads, each beside its peers."""

import functools
import timeit
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import peers
from limit import floor_seconds
from workloads import FRAMES, LARGE, LONG, THIN, Workload

import tickwise as tw
from tickwise.runtime.explain import table

EVERYTHING = LARGE | FRAMES | THIN | LONG
RIVALS = {"onnxruntime": peers.onnxruntime, "openvino": peers.openvino}
ROUNDED = {"language": ("float16", "int8"), "speech": ("int8",)}
THREADED = ("language", "codec", "camera", "resnet18")
CHARTED = (
    *LARGE,
    *FRAMES,
    "language, int8",
    "speech, int8",
    "codec, 2 threads",
    "camera, 2 threads",
)


@dataclass(frozen=True)
class Row:
    name: str
    seconds: float
    peers: dict[str, float]
    floor: float | None = None
    error: float | None = None
    peer_error: float | None = None
    one_thread: float | None = None
    slowest: float | None = None

    @property
    def ratio(self) -> float:
        return min(self.peers.values()) / self.seconds


def rivals(work: Workload, threads: int = 1) -> dict[str, peers.Step]:
    return {name: make(work, threads) for name, make in RIVALS.items()}


def filled(program: tw.Program, work: Workload, threads: int = 1) -> peers.Step:
    """A stream whose windows are full, since the peers always compute all of theirs."""
    stream = program.stream(threads=threads)
    stream.push(work.signal(min(work.window, 300 * work.chunk)).numpy())
    return stream.push


def slowest_step(program: tw.Program, work: Workload) -> float:
    """Over two windows. Each step counts with its best of five runs, to leave out interruptions."""
    x, runs = work.signal(work.chunk).numpy(), []
    for _ in range(5):
        step = functools.partial(program.stream().push, x)
        step()
        runs.append(timeit.repeat(step, number=1, repeat=2 * work.window // work.chunk))
    return float(np.min(runs, axis=0).max())


def measure(name: str) -> Iterator[Row]:
    work = EVERYTHING[name]
    race = functools.partial(peers.race, work=work, rounds=7, seconds=0.06)
    model, steps = work.model(), 2 if name in FRAMES else 8
    for weights in ("exact", *ROUNDED.get(name, ())):
        options = {"time_dim": work.time_dim, "chunk": work.chunk, "weights": weights}
        program = tw.compile(model, work.signal(4 * work.chunk), **options)
        if weights == "exact":
            others, exact, peer_error = rivals(work), program, None
        else:
            others = {"onnxruntime int8": peers.onnxruntime(work, int8=True)}
            peer_error = peers.error(others["onnxruntime int8"], work, steps)
        error = peers.error(program.stream().push, work, steps)
        times = race({"": filled(program, work), **others})
        floor = floor_seconds(work, program.weight_bytes if weights != "exact" else None)
        label = name if weights == "exact" else f"{name}, {weights}"
        slowest = slowest_step(program, work) if name in LONG else None
        yield Row(label, times.pop(""), times, floor, error, peer_error, slowest=slowest)
    if name in THREADED:
        ours = {"one": filled(exact, work), "two": filled(exact, work, 2)}
        # Long rounds, since a peer's threads go on spinning for a while after its turn.
        times = race(ours | rivals(work, 2), rounds=4, seconds=0.3)
        one, two = times.pop("one"), times.pop("two")
        yield Row(f"{name}, 2 threads", two, times, floor_seconds(work, threads=2), one_thread=one)


def report(rows: list[Row]) -> str:
    def shown(value: float | None, form: str) -> str:
        return "-" if value is None else form.format(value)

    header = ["us per step", "tickwise", *RIVALS, "vs peer", "vs floor"]
    header += ["vs 1 thread", "error", "peer's"]
    cells = [
        [
            row.name,
            f"{1e6 * row.seconds:,.1f}",
            *(shown(times.get(name), "{:,.1f}") for name in RIVALS),
            f"{row.ratio:.2f}x",
            shown(row.floor and row.seconds / row.floor, "{:.2f}x"),
            shown(row.one_thread and row.one_thread / row.seconds, "{:.2f}x"),
            shown(row.error, "{:.0e}"),
            shown(row.peer_error, "{:.0e}"),
        ]
        for row in rows
        for times in [{name.split()[0]: 1e6 * seconds for name, seconds in row.peers.items()}]
    ]
    spikes = (f"slowest step of {r.name}: {1e6 * r.slowest:.0f} us" for r in rows if r.slowest)
    return "\n".join([table(header, cells, right=range(1, len(header))), *spikes])
