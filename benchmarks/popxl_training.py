"""The training step of `examples/digits.py` beside eager PyTorch's, on one thread.

PyTorch takes the replicas' samples as one batch, with the faster of its default and its fused Adam.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from behaviour import best

from tickwise.runtime.explain import table

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import digits

STEPS = 40
# Layer widths, samples per replica, replicas.
CASES = [
    (digits.WIDTHS, 16, 2),
    (digits.WIDTHS, 32, 1),
    ((100, 150, 50, 7), 24, 1),
    ((784, 256, 256, 10), 64, 1),
]


def eager(
    weights: Sequence[np.ndarray], images: np.ndarray, labels: np.ndarray, fused: bool
) -> Callable[[], list[float]]:
    own = [torch.tensor(w.T.copy(), requires_grad=True) for w in weights]
    adam = torch.optim.Adam(own, digits.LEARNING_RATE, digits.BETAS, digits.EPSILON, fused=fused)
    batches = [
        (torch.from_numpy(x).flatten(0, -2), torch.from_numpy(y).flatten().long())
        for x, y in zip(images, labels, strict=True)
    ]

    def step(x: torch.Tensor, y: torch.Tensor) -> float:
        for matrix, bias in zip(own[:-2:2], own[1:-2:2], strict=True):
            x = F.relu(F.linear(x, matrix, bias))
        loss = F.cross_entropy(F.linear(x, *own[-2:]), y)
        adam.zero_grad()
        loss.backward()
        adam.step()
        return loss.item()

    return lambda: [step(*batch) for batch in batches]


def measure(widths: Sequence[int], batch: int, replicas: int) -> list[str]:
    rng = np.random.default_rng(0)
    weights, shape = digits.first_weights(widths, rng), (STEPS, *[replicas] * (replicas > 1), batch)
    images = rng.standard_normal((*shape, widths[0]), np.float32)
    labels = rng.integers(widths[-1], size=shape, dtype=np.int32)
    single, looped = (digits.Trainer(weights, batch, steps, replicas) for steps in (1, STEPS))
    feeds = [{single.images: x, single.labels: y} for x, y in zip(images, labels, strict=True)]
    whole = {looped.images: images, looped.labels: labels}
    jobs: dict[str, Callable[[], object]] = {
        "default": eager(weights, images, labels, fused=False),
        "fused": eager(weights, images, labels, fused=True),
        "single": lambda: [single.session.run(feed)[single.losses] for feed in feeds],
        "looped": lambda: looped.session.run(whole)[looped.losses],
    }
    with single.session, looped.session:
        expected, *others = (np.reshape(job(), (STEPS, -1)).mean(1) for job in jobs.values())
        for losses in others:  # later steps drift apart, as they do between PyTorch's own two
            np.testing.assert_allclose(losses[:5], expected[:5], rtol=1e-3)
        times = {name: seconds / STEPS * 1e6 for name, seconds in best(jobs, 1).items()}
    peer = min(times["default"], times["fused"])
    ours = [f"{times[name]:.1f} ({peer / times[name]:.1f}x)" for name in ("single", "looped")]
    return ["-".join(map(str, widths)), f"{replicas} x {batch}", f"{peer:.1f}", *ours]


if __name__ == "__main__":
    torch.set_num_threads(1)
    header = ("layers", "samples", "PyTorch", "a run per step", f"{STEPS} steps per run")
    print("Microseconds per training step")
    print(table(header, [measure(*case) for case in CASES], right=(2, 3, 4)))
