"""The primitives that tell replicas apart. Their machine has no time, and axis 0 counts them."""

from __future__ import annotations

import numpy as np

from tickwise.ir import FLOAT, Node, Role
from tickwise.ops.primitives.base import Primitive, Run, torch


class Replicas(Primitive):
    """Every replica's value, on a new axis 1."""

    name, role, stored = "replicas", Role.VIEW, False

    def evaluate(self, node: Node, operands: list[torch.Tensor], run: Run) -> list[torch.Tensor]:
        return [operands[0].expand(run.replicas, *node.inputs[0].frame)[None]]


class ReplicaIndex(Primitive):
    name, stored = "replica_index", False

    def evaluate(self, node: Node, operands: list[torch.Tensor], run: Run) -> list[torch.Tensor]:
        return [torch.arange(run.replicas)]


def _mix(z: np.ndarray) -> np.ndarray:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ z >> shift) * np.uint64(factor)
    return np.asarray(z ^ z >> 31)


class Noise(Primitive):
    """SplitMix64 from a seed of two uint32 words: floats in [0, 1), or random uint32."""

    name, stored = "noise", False

    def reference(self, node: Node, seed: torch.Tensor) -> torch.Tensor:
        words = seed.numpy().astype(np.uint64)
        positions = np.arange(1, node.output.frame[0] + 1, dtype=np.uint64)
        key = _mix(words[:, :1] << 32 | words[:, 1:])
        bits = _mix(key + positions * np.uint64(0x9E3779B97F4A7C15)) >> 32
        y = (bits >> 8) * 2.0**-24 if node.output.dtype == FLOAT else bits
        return torch.from_numpy(y.astype(node.output.dtype))
