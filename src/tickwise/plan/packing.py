"""Recipes that say how weights lie in memory. They are followed only when a program is loaded."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from tickwise.ir import Tensor
from tickwise.ir.storage import Storage


class Recipe(Protocol):
    def pack(self, into: np.ndarray) -> None:
        """`into` is flat, zeroed, and of the buffer's size and dtype."""


@dataclass(frozen=True)
class AsIs:
    """In row-major order."""

    weight: Tensor = field(repr=False)

    def pack(self, into: np.ndarray) -> None:
        assert self.weight.value is not None
        into.reshape(self.weight.value.shape)[...] = self.weight.value


@dataclass(frozen=True)
class Panels:
    """A matrix in the order in which a register tile reads it.

    The outputs of each group are cut into panels. A panel holds its bias, then its weights for
    each run of `fold` inputs in turn, every one of these padded to whole vectors. The bias is
    always float32.
    """

    weight: Tensor = field(repr=False)
    bias: Tensor = field(repr=False)
    groups: int
    width: int  # outputs in a full panel
    fold: int
    lanes: int
    storage: Storage

    @property
    def _outputs(self) -> int:
        return self.weight.frame[0] // self.groups

    @property
    def _runs(self) -> int:
        return self.weight.frame_size // self.weight.frame[0] // self.fold

    def _vectors(self, width: int) -> int:
        return -(-width * self.fold // self.lanes)

    def panel_size(self, width: int) -> int:
        """In floats, for a panel of this many outputs."""
        return self._vectors(width) * (1 + -(-self._runs * self.storage.bits // 32)) * self.lanes

    @property
    def group_size(self) -> int:
        full, rest = divmod(self._outputs, self.width)
        return full * self.panel_size(self.width) + self.panel_size(rest)

    def pack(self, into: np.ndarray) -> None:
        assert self.weight.value is not None and self.bias.value is not None
        groups, fold = self.groups, self.fold
        weight = self.weight.value.reshape(groups, self._outputs, self._runs, fold)
        bias = self.bias.value.reshape(groups, -1)
        for start in range(0, self._outputs, self.width):
            width = min(self.width, self._outputs - start)
            padded = self._vectors(width) * self.lanes // fold
            first = np.zeros((groups, padded, fold), into.dtype)
            first[:, :width, 0] = bias[:, start : start + width]
            block = np.zeros((groups, self._runs, padded, fold), into.dtype)
            block[:, :, :width] = weight[:, start : start + width].swapaxes(1, 2)
            words = self.storage.encode(block).reshape(groups, -1)
            panel = into.reshape(groups, -1)[:, start // self.width * self.panel_size(self.width) :]
            panel[:, : padded * fold] = first.reshape(groups, -1)
            panel[:, padded * fold :].view(words.dtype)[:, : words.shape[1]] = words
