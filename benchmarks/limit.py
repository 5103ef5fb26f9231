"""The physical floor of a step.

It is the slower of the step's multiply-adds and one read of its float32 weights, and ignores
activations, state traffic and the call itself. `python limit.py` prints it for each workload.
"""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn
from workloads import WORKLOADS, WindowAttention, Workload

REPEATS = 50


@functools.cache
def probes() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "limit.so")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        flags += shlex.split(os.environ.get("TICKWISE_CFLAGS", ""))
        subprocess.run(
            ["cc", *flags, Path(__file__).with_name("limit.c"), "-o", library], check=True
        )
        return ctypes.CDLL(str(library))


def multiply_adds(work: Workload, steps: int = 4) -> int:
    """Multiply-adds per step, counted over an offline run."""
    counts = []

    def count(layer: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        if isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)):
            counts.append(output.numel() * layer.weight[0].numel())
        elif isinstance(layer, nn.ConvTranspose1d):
            counts.append(inputs[0].numel() * layer.weight[0].numel())
        elif isinstance(layer, nn.GRU):
            counts.append(
                inputs[0][..., 0].numel()
                * sum(w.numel() for w in layer.parameters() if w.dim() == 2)
            )
        elif isinstance(layer, WindowAttention):
            counts.append(2 * layer.window * output.numel())

    model = work.model()
    for layer in model.modules():
        layer.register_forward_hook(count)
    model(work.signal(steps * work.chunk))
    return sum(counts) // steps


def floor_seconds(work: Workload, weight_bytes: int | None = None, threads: int = 1) -> float:
    products = multiply_adds(work)
    floats = (
        weight_bytes // 4 if weight_bytes else sum(w.numel() for w in work.model().parameters())
    )
    repeats = max(1, min(REPEATS, 10**8 // max(products, floats)))
    repeats *= 1 if threads == 1 else 8  # to hide the time that it takes to wake them
    parts = [torch.ones(floats // threads) for _ in range(threads)]  # torch aligns to 64 bytes

    def multiply(_: torch.Tensor) -> None:
        probes().multiply_add(ctypes.c_long(repeats * products // threads))

    def read(part: torch.Tensor) -> None:
        probes().read_all(*map(ctypes.c_long, (part.data_ptr(), len(part), repeats)))

    with ThreadPoolExecutor(threads) as helpers:
        each = helpers.map if threads > 1 else map
        jobs = (lambda: [*each(multiply, parts)], lambda: [*each(read, parts)])
        return max(min(timeit.repeat(job, number=1, repeat=20)) for job in jobs) / repeats


if __name__ == "__main__":
    for name, workload in WORKLOADS.items():
        count, floor = multiply_adds(workload), floor_seconds(workload)
        print(f"{name:12} {count:12,} multiply-adds {1e6 * floor:8.1f} us")
