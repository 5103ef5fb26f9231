"""Drops the first frames."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tickwise.continual._base._errors import require
from tickwise.continual._base._layers import Position, Windowed
from tickwise.ir import Window
from tickwise.targets.torch.history import Slide


class Skip(Windowed, nn.Module):
    _aliases_input = True
    _state_tensors = 1

    def __init__(self, steps: int) -> None:
        super().__init__()
        require(steps > 0, f"steps: expected 1 or more, got {steps}")
        self.steps = self._first_step = int(steps)

    @property
    def delay(self) -> int:
        return 0

    @cached_property
    def _slide(self) -> Slide:
        return Slide(Window(start=self.steps))

    def forward(self, input: Tensor) -> Tensor:
        return input[:, :, self.steps :]

    def _over(self, span: Tensor, at: Position) -> Tensor:
        return span

    def get_state(self) -> Any:
        return (torch.tensor(self._state[1] if self._state else 0),)

    def set_state(self, state: Any) -> None:
        self._store(None if state is None else (None, int(state[0])))

    def extra_repr(self) -> str:
        return str(self.steps)
