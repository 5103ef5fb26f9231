"""Random numbers as a function of a key of two words, by SplitMix64."""

from __future__ import annotations

import numpy as np

from tickwise.ir import FLOAT, INDEX, Node, Tensor
from tickwise.ops.primitives.base import Primitive, need, torch


def _mix(z: np.ndarray) -> np.ndarray:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ z >> shift) * np.uint64(factor)
    return np.asarray(z ^ z >> 31)


class Noise(Primitive):
    """From two uint32 words: floats in [0, 1), or integers of 32 random bits."""

    name, stored = "noise", False

    def joined(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.asarray(first << 32 | second)

    def reference(self, node: Node, seed: torch.Tensor) -> torch.Tensor:
        words = seed.numpy(force=True).astype(np.uint64)
        positions = np.arange(1, node.output.frame[0] + 1, dtype=np.uint64)
        key = _mix(self.joined(words[:, :1], words[:, 1:]))
        bits = _mix(key + positions * np.uint64(0x9E3779B97F4A7C15)) >> 32
        y = (bits >> 8) * 2.0**-24 if node.output.dtype == FLOAT else bits
        return torch.from_numpy(y.astype(node.output.dtype)).to(seed.device)


class Draw(Noise):
    """The same from two int64 words: a stream's seed, and the place of the draw."""

    name, stored = "draw", True

    def joined(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.asarray(_mix(first) + second)

    def check(self, node: Node, key: Tensor) -> None:
        y = node.output
        need((key.frame, key.dtype) == ((2,), INDEX), "its key must be two int64 words")
        need(len(y.frame) == 1 and y.dtype in (FLOAT, INDEX), "it gives a row of float32 or int64")
