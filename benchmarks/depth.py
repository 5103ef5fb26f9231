"""Compile time and memory at ten times the workloads' depth, with an empty cache.

`python benchmarks/depth.py`
"""

import multiprocessing
import os
import resource
import tempfile
import time

import torch
import workloads
from torch import nn

import tickwise as tw
from tickwise.runtime.explain import table

# Each makes the workload's model this many times as deep.
DEEPENED = {
    "tcn": lambda times: nn.Sequential(
        *(layer for _ in range(times) for layer in (workloads.tcn(), nn.Conv1d(12, 40, 1)))
    ),
    "keyword": lambda times: workloads.keyword(depth=5 * times),
    "denoiser": lambda times: nn.Sequential(*(workloads.Denoiser() for _ in range(times))),
    "amp": lambda times: nn.Sequential(*(workloads.Amp() for _ in range(times))),
    "transformer": lambda times: workloads.transformer(depth=4 * times),
}


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(name: str, times: int) -> tuple[float, float]:
    """Seconds for all of `tw.compile`, and how far it raises the process's peak memory."""
    torch.set_num_threads(1)
    work, model = workloads.WORKLOADS[name], DEEPENED[name](times).eval()
    with tempfile.TemporaryDirectory() as os.environ["TICKWISE_CACHE"]:
        tw.compile(nn.Conv1d(1, 1, 2), torch.zeros(1, 1, 9))  # loads the libraries
        before, start = peak_megabytes(), time.perf_counter()
        tw.compile(model, work.signal(4 * work.chunk), time_dim=work.time_dim, chunk=work.chunk)
        return time.perf_counter() - start, peak_megabytes() - before


if __name__ == "__main__":
    rows = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        for name in DEEPENED:
            (short, small), (long, large) = (fresh.apply(measure, (name, n)) for n in (1, 10))
            figures = f"{short:.1f} {long:.1f} {long / short:.1f}x {small:.0f} {large:.0f}"
            rows.append([name, *figures.split()])
    header = ["", "seconds", "at 10x", "ratio", "MB", "at 10x"]
    print(table(header, rows, right=range(1, len(header))))
