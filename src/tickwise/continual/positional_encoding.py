"""Positions that repeat, so that a stream never runs out of them."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from tickwise.continual._base._layers import Stateful


class _FixedTable(nn.Module):
    """Smooth waves that each close on themselves after `rows` positions."""

    pattern: Tensor

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        half = max(columns // 2, 1)
        periods = torch.linspace(rows ** (1 / half), rows, half).int().tolist()
        waves = []
        for column in range(columns):
            period = periods[min(column // 3 * 3 + 1, half - 1)]
            hundredths = torch.arange(rows) * math.ceil(rows / period) * period * 100 // rows
            at = hundredths.double() / 100
            phase = 2 * math.pi * min(half - column, 0) / half
            angle = 2 * math.pi / period * (at % (2 * period) - period).abs() + phase
            waves.append(angle.cos() if column % 2 else angle.sin())
        table = torch.stack(waves, 1)
        table = torch.stack([table.roll(shift, 0) for shift in range(-2, 3)]).mean(0)
        self.register_buffer("pattern", (table - table.mean(0)).float())

    def forward(self, rows: Tensor) -> Tensor:
        return self.pattern[rows]


class RecyclingPositionalEncoding(Stateful, nn.Module):
    """Adds row `(index + t) % num_embeds` of a table to frame `t` of `(B, E, T)`.

    Steps advance the index by the frames seen, and `forward` by `forward_update_index_steps`.
    """

    _state_tensors = 1

    def __init__(
        self,
        embed_dim: int,
        num_embeds: int,
        learned: bool = True,
        forward_update_index_steps: int = 1,
    ) -> None:
        super().__init__()
        self.pe = (nn.Embedding if learned else _FixedTable)(num_embeds, embed_dim)
        self.num_embeds, self.forward_update_index_steps = num_embeds, forward_update_index_steps

    def _added(self, clip: Tensor, index: Any) -> Tensor:
        rows = (torch.arange(clip.shape[2], device=clip.device) + index) % self.num_embeds
        encoding: Tensor = self.pe(rows)
        return clip + encoding.t()

    def forward(self, input: Tensor, update_index_steps: int | None = None) -> Tensor:
        index = self._state or 0
        output = self._added(input, index)
        steps = (
            self.forward_update_index_steps if update_index_steps is None else update_index_steps
        )
        self._store((index + steps) % self.num_embeds)
        return output

    def _advance(self, clip: Any, state: Any, end: bool) -> tuple[Any, Any]:
        if clip is None:
            return None, state
        return self._added(clip, state or 0), ((state or 0) + clip.shape[2]) % self.num_embeds

    def _whole(self, clip: Tensor) -> Tensor:
        return self._added(clip, 0)

    def _masked(self, frame: Tensor, valid: Tensor, state: Any) -> tuple[Any, Tensor, Any]:
        output = self._added(frame.unsqueeze(2), state[0]).squeeze(2)
        return output, valid, [(state[0] + valid.long()) % self.num_embeds]

    def get_state(self) -> Any:
        return None if self._state is None else (torch.tensor(self._state),)

    def set_state(self, state: Any) -> None:
        self._store(None if state is None else int(state[0]))
