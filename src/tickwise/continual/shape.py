"""Changes the shape of each frame."""

from typing import Any

from torch import Tensor, nn

from tickwise.continual._base._errors import require
from tickwise.continual._base._layers import Stateless


class Reshape(Stateless, nn.Module):
    """`shape` is that of a frame, batch included. Clips keep time on axis 2."""

    def __init__(self, *shape: Any, contiguous: bool = False) -> None:
        super().__init__()
        self.shape = tuple(shape[0] if len(shape) == 1 and not isinstance(shape[0], int) else shape)
        is_shape = self.shape and all(isinstance(size, int) for size in self.shape)
        require(is_shape, f"expected sizes, or one sequence of them, got {shape}")
        self.contiguous = contiguous

    def forward(self, input: Tensor) -> Tensor:
        y = input.movedim(2, 0).reshape(input.shape[2], *self.shape).movedim(0, 2)
        return y.contiguous() if self.contiguous else y

    def forward_step(self, input: Tensor, update_state: bool = True) -> Tensor:
        y = input.reshape(self.shape)
        return y.contiguous() if self.contiguous else y

    def extra_repr(self) -> str:
        return f"{self.shape}" + ", contiguous=True" * self.contiguous
