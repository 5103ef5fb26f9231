"""Whether anything grows or drifts in a long life, and how compiling scales with depth.

`python benchmarks/soak.py [pushes | opens | age | depth]`. The status is 1 if a check fails.
"""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import workloads
from torch import nn

import tickwise as tw
from tickwise.runtime.explain import table

PUSHES, OPENS, LOOP = 10_000_000, 1_000_000, 1000
FLAT_BYTES = 1 << 20


class Small(nn.Module):
    """Has pending input, a history and a carry, and forgets its past within one loop."""

    def __init__(self) -> None:
        super().__init__()
        self.conv, self.rnn = workloads.causal(2, 8, 6, stride=2), nn.GRU(8, 4, batch_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.rnn(nn.functional.avg_pool1d(self.conv(x), 5, 1).mT)[0].mT


def resident_bytes(field: str = "VmRSS") -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def report(what: str, grown: int, error: float) -> bool:
    print(f"{what}: memory grew by {grown:,} bytes, and the last result is off by {error:.1e}")
    return grown < FLAT_BYTES and error < 1e-4


def pushes() -> bool:
    model, x = Small().eval(), torch.randn(1, 2, LOOP)
    stream, frames = tw.compile(model, x, chunk=1).stream(), np.split(x.numpy(), LOOP, -1)
    for loop in range(PUSHES // LOOP):
        results = [stream.push(frame) for frame in frames]
        if loop == 10:
            before = resident_bytes()
    grown, found = resident_bytes() - before, np.concatenate(results, -1)
    expected = model(x.repeat(1, 1, 2))[..., -found.shape[-1] :].numpy()
    return report(f"{PUSHES:,} pushes", grown, np.abs(found - expected).max())


def opens() -> bool:
    model, x = Small().eval(), torch.randn(1, 2, 20)
    pool, chunks = tw.compile(model, x, chunk=20).pool(), x.repeat(100, 1, 1).numpy()
    for round in range(OPENS // 100):
        ids = [pool.open() for _ in range(100)]
        found = pool.push(ids, chunks)[-1]
        for id in ids:
            pool.close(id)
        if round == 10:
            before = resident_bytes()
    grown = resident_bytes() - before
    return report(f"{OPENS:,} opens and closes", grown, np.abs(found - model(x).numpy()).max())


def age() -> bool:
    model, x = workloads.causal(1, 1, 3, dilation=5), torch.randn(1, 1, 1 << 16)
    stream, chunk = tw.compile(model, x, chunk=384).stream(), x.numpy()
    for count in range((1 << 16) + 1):
        found = stream.push(chunk)
        if count == 10:
            before = resident_bytes()
    grown, expected = resident_bytes() - before, model(x.repeat(1, 1, 2))[..., 1 << 16 :].numpy()
    return report("2^32 frames and more", grown, np.abs(found - expected).max())


def deep_tcn(times: int) -> nn.Module:
    layers = [workloads.tcn() for _ in range(times)]
    return nn.Sequential(layers[0][0], *(block for net in layers for block in net[1:-1]))


DEEP = {
    "tcn": deep_tcn,
    "keyword": lambda times: workloads.keyword(depth=5 * times),
    "transformer": lambda times: workloads.transformer(depth=4 * times),
}


def compile_once(name: str, times: str) -> None:
    """Prints the CPU seconds, the compiler's included, and the peak bytes added to this process."""
    work, model = workloads.WORKLOADS[name], DEEP[name](int(times)).eval()
    compile = functools.partial(tw.compile, time_dim=work.time_dim, chunk=work.chunk)
    compile(nn.ReLU(), x := work.signal(8))  # loads what torch loads on first use
    before, start = resident_bytes(), sum(os.times()[:4])
    program = compile(model, x)
    seconds = sum(os.times()[:4]) - start
    print(seconds, resident_bytes("VmHWM") - before)
    torch.testing.assert_close(program(x), y := model(x), rtol=0, atol=1e-4 * y.abs().max().item())


def depth() -> bool:
    rows = []
    for name in DEEP:
        costs = []
        for times in ("1", "10"):
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, __file__, "compile", name, times]
                text = subprocess.check_output(command, env=os.environ | {"TICKWISE_CACHE": cache})
            costs.append([float(number) for number in text.split()])
        (seconds, nbytes), (more_seconds, more_bytes) = costs
        rows.append((name, more_seconds / seconds, more_bytes / nbytes))
    cells = [(name, f"{slower:.1f}x", f"{larger:.1f}x") for name, slower, larger in rows]
    print(table(("ten times as deep", "compile time", "memory"), cells, right=(1, 2)))
    return all(max(ratios) < 20 for _, *ratios in rows)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    if sys.argv[1:2] == ["compile"]:
        sys.exit(compile_once(*sys.argv[2:]))
    runs = {run.__name__: run for run in (pushes, opens, age, depth)}
    passed = [runs[name]() for name in sys.argv[1:] or runs]
    sys.exit(not all(passed))
