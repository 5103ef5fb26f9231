"""The recent frames of a tensor, with its padding around the signal."""

import torch
from torch import Tensor

from tickwise.ir import Fill


def with_edges(history: Tensor, axis: int, oldest: int, frames: int, fill: Fill) -> Tensor:
    """`history` starts at frame `oldest`; what lies outside 0 to `frames` becomes padding."""
    stop = oldest + history.shape[axis]
    if fill is None or (oldest >= 0 and stop <= frames):
        return history
    index = torch.arange(oldest, stop, device=history.device)
    if isinstance(fill, float):
        outside = (index < 0) | (index >= frames)
        return history.masked_fill(outside.reshape(-1, *[1] * (history.ndim - axis - 1)), fill)
    source = index.clamp(0, max(frames - 1, 0))
    if fill == "reflect":
        source = 2 * source - index
    available = (source >= oldest) & (source < stop)
    return history.index_select(axis, torch.where(available, source, index) - oldest)
