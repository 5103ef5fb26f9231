"""This checkout beside another, in one run: each workload's step and compile time, as ratios.

`python benchmarks/against.py OTHER_CHECKOUT [WORKLOAD ...]`. Each side has a process of its own,
and they take turns on one core. Both use this checkout's workloads.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

COMPILES, ROUNDS, SECONDS = 12, 10, 0.02


def serve(checkout: str, pipe) -> None:
    """A name asks for a compile from an empty cache, and None for a round of steps."""
    sys.path.insert(0, str(Path(checkout, "src")))
    import small
    import torch
    from workloads import THIN

    assert Path(small.tw.__file__).is_relative_to(checkout)
    torch.set_num_threads(1)
    pipe.send(list(workloads := small.EVERYTHING | THIN))
    while True:
        if name := pipe.recv():
            work = workloads[name]
            with tempfile.TemporaryDirectory() as os.environ["TICKWISE_CACHE"]:
                start = time.perf_counter()
                step, x = small.tickwise_step(work), work.signal(work.chunk).numpy()
                step(x)
                pipe.send(time.perf_counter() - start)
        else:
            pipe.send(statistics.median(small.step_times(step, x, SECONDS)))


def ask(pipes, message) -> list[float]:
    return [pipe.send(message) or pipe.recv() for pipe in pipes]


def main(other: str, *names: str) -> None:
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    context, pipes = multiprocessing.get_context("spawn"), []
    for checkout in (Path(other).resolve(), Path(__file__).resolve().parents[1]):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(str(checkout), theirs), daemon=True).start()
        pipes.append(ours)
    every, _ = (pipe.recv() for pipe in pipes)
    print(f"{'':12}{'step, us':>12}{'ratio':>8}{'compile, s':>12}{'ratio':>8}")
    for name in names or every:
        compiles, steps = [], []
        for _ in range(COMPILES):  # each lays memory out anew
            compiles.append(ask(pipes, name))
            steps += [ask(pipes, None) for _ in range(ROUNDS)]
        step = statistics.median(ours for _, ours in steps)
        ratio = statistics.median(ours / theirs for theirs, ours in steps)
        theirs, ours = map(min, zip(*compiles, strict=True))
        print(
            f"{name:12}{1e6 * step:12.1f}{ratio:8.3f}{ours:12.2f}{ours / theirs:8.2f}", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
