"""Amplifier files beside NeuralAmpModelerCore's `benchmodel`, and the cost of `set` and `fork`.

    python benchmarks/live.py CHECKOUT BENCHMODEL

CHECKOUT is a clone of sdatkinson/NeuralAmpModelerCore, for its example models. BENCHMODEL is that
project's tool, built with `-Ofast -march=native`.
"""

import argparse
import re
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tickwise.runtime.explain import table

BLOCK, ROUNDS = 64, 25
BENCHMODEL_BLOCKS = 1500
MODELS = {
    "A1 standard": ("wavenet_a1_standard.nam", None),
    "A2": ("A2.nam", None),
    "A2 slim": ("A2.nam", 0.0),
}


class ConditionedTcn(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.knobs = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 32), nn.ReLU())
        self.convs = nn.ModuleList(
            nn.Conv1d(width if n else 1, width, 5, dilation=4**n) for n in range(4)
        )
        self.films = nn.ModuleList(nn.Linear(32, 2 * width) for _ in self.convs)
        self.head = nn.Conv1d(width, 1, 1)

    def forward(self, x: torch.Tensor, knobs: torch.Tensor) -> torch.Tensor:
        for conv, film in zip(self.convs, self.films, strict=True):
            scale, shift = film(self.knobs(knobs))[..., None].chunk(2, 1)
            x = F.leaky_relu(conv(F.pad(x, (4 * conv.dilation[0], 0))) * scale + shift)
        return self.head(x)


class Mix(nn.Module):
    def forward(self, *signals: torch.Tensor) -> torch.Tensor:
        return sum(signals).tanh()


def microseconds(call: Callable[[], object], count: int = BENCHMODEL_BLOCKS) -> float:
    return timeit.timeit(call, number=count) / count * 1e6


def in_c(program: tw.Program) -> list[str]:
    """What `live.c` prints."""
    with tempfile.TemporaryDirectory() as folder:
        program.export_c(folder, "model")
        sources = [Path(__file__).with_suffix(".c"), "model.c"]
        subprocess.run(
            ["cc", "-O2", "-march=native", "-I.", *sources, "-lm"], cwd=folder, check=True
        )
        return subprocess.check_output(["./a.out"], cwd=folder, text=True).split()


def amplifier(path: Path, slim: float | None, benchmodel: Path, x: np.ndarray) -> list[str]:
    program = tw.compile(path, slim=slim)
    processor, out, ours, theirs = program.processor(block=BLOCK), x.copy(), [], []
    command = [benchmodel, *["--slim", str(slim)] * (slim is not None), path]
    for _ in range(ROUNDS):
        milliseconds = re.findall(r"([\d.]+)ms", subprocess.check_output(command, text=True))[-1]
        theirs.append(float(milliseconds) * 1000 / BENCHMODEL_BLOCKS)
        ours.append(microseconds(lambda: processor.process(x, out=out)))
    # A shared machine changes its speed, so each round is compared with its own neighbour.
    peer, own, ratio = map(np.median, (theirs, ours, np.divide(theirs, ours)))
    return [f"{peer:.1f}", f"{own:.1f}", f"{ratio:.2f}x", *in_c(program)]


def calls(x: np.ndarray) -> dict[str, Callable[[], object]]:
    knobs, example = np.zeros((1, 2), np.float32), torch.zeros(1, 1, 1024)
    inputs = example, torch.zeros(1, 2)
    program = tw.compile(
        ConditionedTcn(), inputs, time_dim=(2, None), chunk=BLOCK, sample_rate=48000
    )
    stream, out = program.stream(knobs), x.copy()
    own, other = (program.processor(knobs, host_rate=rate) for rate in (48000, 44100))
    one, two = (tw.compile(Mix(), (example,) * n, chunk=BLOCK).stream() for n in (1, 2))
    return {
        "push": lambda: stream.push(x),
        "set": lambda: stream.set(knobs),
        f"fork ({program.state_bytes:,} bytes)": stream.fork,
        "process": lambda: own.process(x, out=out),
        "process at 44.1 kHz": lambda: other.process(x, out=out),
        "an idle model, one input": lambda: one.push(x),
        "an idle model, two inputs": lambda: two.push(x, x),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("benchmodel", type=Path)
    options = parser.parse_args()
    x = np.random.default_rng(0).uniform(-0.5, 0.5, (1, 1, BLOCK)).astype(np.float32)
    folder = options.checkout / "example_models"
    rows = [
        [name, *amplifier(folder / file, slim, options.benchmodel, x)]
        for name, (file, slim) in MODELS.items()
    ]
    header = "model", "NAM us", "tickwise us", "ratio", "C median", "99.9%", "first", "page faults"
    print(table(header, rows, range(1, 8)), end="\n\n")
    each = calls(x)
    times = np.median([[*map(microseconds, each.values())] for _ in range(ROUNDS)], 0)
    rows = [[name, f"{time:.1f}"] for name, time in zip(each, times, strict=True)]
    print(table(("call on a conditioned TCN", "us"), rows, (1,)))


if __name__ == "__main__":
    main()
